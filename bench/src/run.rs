//! The generator: one thread that posts on schedule and polls for what comes back.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::units::grouped;
use crate::{
    Control, Counts, Error, Latency, Rate, Sample, Timeline, Topology, Tracker, Transport, Workload, Yielder, host,
    payload,
};

/// What one producer posts in a turn at most, so that reading is never put off for long.
const BATCH_MESSAGES_MAX: usize = 1024;
const BATCH_BYTES_MAX: usize = 128 << 10;
/// How long after the end of a run the messages that are overdue may still be sent.
const GRACE_NS: u64 = 1_000_000_000;
/// Over shared memory, a message that is older than this is waiting for a disk or a thread, and that may need the
/// generator's core. Only then does the generator yield, since a system call takes about as long as a delivery.
const SPIN_MAX_NS: u64 = 10_000;
/// Over shared memory, the generator starts no long wait this close to the next message's time, so as to post it on time.
const APPROACH_NS: u64 = 1_000;

/// A system under load, with a connection for each producer and consumer of a [`Topology`](crate::Topology).
pub trait Target {
    /// Buffers a message for `stream`, an index of [`Topology::streams`](crate::Topology::streams). False is
    /// back-pressure: the same message is offered again after a poll.
    fn post(&mut self, stream: usize, payload: &[u8]) -> Result<bool, Error>;

    /// Sends what is buffered, reads what has arrived, reports it and confirms it. It must not block.
    fn poll(&mut self, tracker: &mut Tracker) -> Result<(), Error>;

    /// The CPU time that the server has used so far, if that can be known.
    fn server_cpu_time(&self) -> Option<Duration> {
        None
    }
}

/// What a run measured. All but `counts` and `stolen` leave out the warm-up.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// What became of the messages.
    pub counts: Counts,
    /// Why the first refused message was refused.
    pub first_refusal: Option<String>,
    /// Messages that were both ACKed and delivered to all their readers, in each second. A message that the filter
    /// leaves out has no readers.
    pub messages_per_second: f64,
    /// From when a message was due to its ACK.
    pub ack: Latency,
    /// From when a message was due to each of its deliveries.
    pub delivery: Latency,
    /// The values of `ack`, by when the ACK came.
    pub ack_timeline: Timeline,
    /// The values of `delivery`, by when the delivery came.
    pub delivery_timeline: Timeline,
    /// From when a message was due to the turn that posted it. It is part of the other two, and empty at `Rate::Max`.
    pub lateness: Latency,
    /// The deliveries in `delivery`, as they came, if [`Workload::keeps_samples`] asked for them.
    pub samples: Vec<Sample>,
    /// The share of the generator's time spent in turns that posted or received something.
    pub generator_busy: f64,
    /// The server's CPU seconds in each second, if the target knows them.
    pub server_cores_used: Option<f64>,
    /// The CPU time that a hypervisor withheld from this machine, over all its cores and the whole run.
    pub stolen: Duration,
}

impl Outcome {
    /// The server's CPU time for each message, in nanoseconds.
    pub fn server_cpu_ns_per_message(&self) -> Option<f64> {
        self.server_cores_used.map(|cores| cores * 1e9 / self.messages_per_second).filter(|ns| ns.is_finite())
    }

    /// Each way in which the run broke the rule that every message is ACKed, and delivered once and in order.
    pub fn faults(&self) -> Vec<String> {
        let Counts { sent, acked, refused, expected, received, duplicated, reordered, foreign, .. } = self.counts;
        let refusal = format!("refused ({})", self.first_refusal.as_deref().unwrap_or_default());
        let faults = [
            (refused, refusal.as_str()),
            (sent - acked - refused, "never ACKed"),
            (expected - received, "never delivered"),
            (duplicated, "duplicated"),
            (reordered, "out of order"),
            (foreign, "received but never sent"),
            (self.counts.unwanted, "delivered in spite of the filter"),
            (self.counts.filtered_out_lost, "left out by the filter and then lost"),
        ];
        faults
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{} {what}", grouped(*count)))
            .collect()
    }
}

/// Sends a workload through a target that was set up for it, and waits for the last answers. It keeps its core busy.
pub fn run(workload: &Workload, target: &mut impl Target, control: &Control) -> Result<Outcome, Error> {
    let topology = workload.topology()?;
    let mut sender = Sender::new(workload, &topology);
    let stolen_before = host::stolen_time();
    let mut tracker = Tracker::new(workload, topology);
    let window_ns = tracker.window_ns.clone();
    let timeout_ns = workload.timeout.as_nanos() as u64;
    let (mut cpu_at_start, mut cpu_at_end) = (None, None);
    let (mut now_ns, mut answered_ns, mut busy_ns) = (0, 0, 0);
    let (mut yielder, mut is_spinning) = (Yielder::new(control), false);

    while tracker.in_flight > 0 || !sender.is_done(&tracker, now_ns) {
        control.check()?;
        for (edge_ns, sample) in [(window_ns.start, &mut cpu_at_start), (window_ns.end, &mut cpu_at_end)] {
            if sample.is_none() && now_ns >= edge_ns {
                *sample = Some((now_ns, target.server_cpu_time()));
            }
        }
        let (sent, answers) = (tracker.counts.sent, tracker.answers());
        let mut next_due_ns = u64::MAX;
        if !sender.is_done(&tracker, now_ns) {
            if is_spinning && tracker.in_flight == 0 {
                now_ns = sender.await_imminent_message(&mut tracker);
            }
            sender.post_batch(target, &mut tracker, now_ns)?;
            next_due_ns = sender.due_ns(tracker.counts.sent).unwrap_or(now_ns);
        }
        tracker.spin_until_ns =
            if is_spinning { next_due_ns.saturating_sub(APPROACH_NS).min(now_ns + SPIN_MAX_NS) } else { 0 };
        target.poll(&mut tracker)?;
        sender.record_lateness(sent, &mut tracker, now_ns);
        let oldest_due_ns = tracker.forget_finished();

        let turn_started_ns = std::mem::replace(&mut now_ns, tracker.read_clock());
        let answered = tracker.answers() != answers;
        let has_moved = answered || tracker.counts.sent != sent;
        if has_moved {
            control.sent.store(tracker.counts.sent, Relaxed);
            busy_ns += now_ns.min(window_ns.end).saturating_sub(turn_started_ns.max(window_ns.start));
        }
        is_spinning =
            workload.transport == Transport::Ipc && oldest_due_ns.is_none_or(|due_ns| now_ns < due_ns + SPIN_MAX_NS);
        if !is_spinning && yielder.end_turn(has_moved) {
            now_ns = tracker.read_clock();
        }
        if answered || tracker.in_flight == 0 {
            answered_ns = now_ns;
        } else if turn_started_ns.saturating_sub(answered_ns) > timeout_ns {
            break;
        }
    }

    let server_cores_used = cpu_at_start.and_then(|(start_ns, start)| {
        let (end_ns, end) = cpu_at_end.unwrap_or_else(|| (now_ns, target.server_cpu_time()));
        (end_ns > start_ns).then_some(end?.checked_sub(start?)?.as_nanos() as f64 / (end_ns - start_ns) as f64)
    });
    tracker.counts.unsent = sender.schedule.map_or(0, |schedule| schedule.messages - tracker.counts.sent);
    let (ack_timeline, delivery_timeline) = (tracker.ack.finish(), tracker.delivery.finish());
    Ok(Outcome {
        counts: tracker.counts,
        first_refusal: tracker.first_refusal,
        messages_per_second: tracker.finished_in_window as f64 / workload.duration.as_secs_f64(),
        ack: ack_timeline.total(),
        delivery: delivery_timeline.total(),
        ack_timeline,
        delivery_timeline,
        lateness: tracker.lateness.finish().total(),
        samples: tracker.samples.unwrap_or_default(),
        generator_busy: busy_ns as f64 / workload.duration.as_nanos() as f64,
        server_cores_used,
        stolen: host::stolen_time().zip(stolen_before).map_or(Duration::ZERO, |(now, then)| now.saturating_sub(then)),
    })
}

#[derive(Clone, Copy)]
struct Schedule {
    interval_ns: f64,
    messages: u64,
}

/// Decides when each message is due, and posts it.
struct Sender {
    /// There is none at the highest rate, where a message is due as soon as there is room for it.
    schedule: Option<Schedule>,
    in_flight_max: usize,
    batch_max: usize,
    streams: usize,
    next_stream: usize,
    burst: usize,
    posted_in_burst: usize,
    payload: Vec<u8>,
}

impl Sender {
    fn new(workload: &Workload, topology: &Topology) -> Self {
        let unlimited_unless_set = workload.in_flight_max.unwrap_or(usize::MAX);
        let (schedule, in_flight_max) = match workload.rate {
            Rate::PerSecond(rate) => {
                let messages =
                    ((workload.warmup + workload.duration).as_nanos() * u128::from(rate)).div_ceil(1_000_000_000);
                (Some(Schedule { interval_ns: 1e9 / rate as f64, messages: messages as u64 }), unlimited_unless_set)
            }
            Rate::Max => (None, workload.in_flight()),
        };
        let batch_max = workload.producers * (BATCH_BYTES_MAX / workload.size).clamp(1, BATCH_MESSAGES_MAX);
        let (streams, burst, payload) = (topology.streams().len(), topology.burst, payload::template(workload.size));
        Self {
            schedule,
            in_flight_max,
            batch_max: batch_max.max(burst),
            streams,
            next_stream: 0,
            burst,
            posted_in_burst: 0,
            payload,
        }
    }

    #[inline]
    fn is_done(&self, tracker: &Tracker, now_ns: u64) -> bool {
        tracker.counts.refused > 0
            || match self.schedule {
                Some(schedule) => {
                    tracker.counts.sent == schedule.messages || now_ns >= tracker.window_ns.end + GRACE_NS
                }
                None => now_ns >= tracker.window_ns.end,
            }
    }

    /// When the message with this number is due, if there is a schedule.
    #[inline]
    fn due_ns(&self, number: u64) -> Option<u64> {
        self.schedule.map(|schedule| (number as f64 * schedule.interval_ns) as u64)
    }

    /// If the next message is about to be due, watches nothing but the clock until it is. Returns the time.
    #[inline]
    fn await_imminent_message(&self, tracker: &mut Tracker) -> u64 {
        if let Some(due_ns) = self.due_ns(tracker.counts.sent).filter(|&ns| ns < tracker.now_ns() + APPROACH_NS) {
            while tracker.now_ns() < due_ns {
                tracker.read_clock();
            }
        }
        tracker.now_ns()
    }

    /// Records how late the messages from number `first` on were posted. It follows the poll, so that it delays none.
    #[inline]
    fn record_lateness(&self, first: u64, tracker: &mut Tracker, posted_ns: u64) {
        for due_ns in (first..tracker.counts.sent).map_while(|number| self.due_ns(number)) {
            if tracker.window_ns.contains(&due_ns) {
                tracker.lateness.record(posted_ns, posted_ns - due_ns);
            }
        }
    }

    #[inline]
    fn post_batch(&mut self, target: &mut impl Target, tracker: &mut Tracker, now_ns: u64) -> Result<(), Error> {
        let room = self.batch_max.min(self.in_flight_max - tracker.in_flight).min(tracker.room());
        // It ends where a burst does. The usual burst of one is spared the division.
        let room = if self.burst == 1 { room } else { room.saturating_sub((self.posted_in_burst + room) % self.burst) };
        let end = (tracker.counts.sent + room as u64).min(self.schedule.map_or(u64::MAX, |schedule| schedule.messages));
        for number in tracker.counts.sent..end {
            let due_ns = self.due_ns(number).unwrap_or(now_ns);
            if due_ns > now_ns {
                break;
            }
            payload::write_stamp(&mut self.payload, number, due_ns);
            if !target.post(self.next_stream, &self.payload)? {
                break;
            }
            tracker.sent(self.next_stream, due_ns);
            self.posted_in_burst += 1;
            if self.posted_in_burst == self.burst {
                self.posted_in_burst = 0;
                self.next_stream = if self.next_stream + 1 == self.streams { 0 } else { self.next_stream + 1 };
            }
        }
        Ok(())
    }
}
