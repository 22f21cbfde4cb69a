//! The account of every message in a run: what was sent, what came back, and how late.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;

use crate::timeline::Recorder;
use crate::workload::OPEN_MESSAGES_MAX;
use crate::{Error, PropertyPlan, Topology, Workload, payload};

/// While it spins for a delivery, the generator reads its clock once for this many polls of a consumer.
const POLLS_PER_CLOCK_READ: usize = 16;

/// What became of a run's messages, warm-up included.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// Messages posted.
    pub sent: u64,
    /// Messages that the target accepted.
    pub acked: u64,
    /// Messages that the target refused.
    pub refused: u64,
    /// Deliveries due: one to each app or listener, for each message that is not refused and matches the filter.
    pub expected: u64,
    /// Deliveries, not counting duplicates.
    pub received: u64,
    /// Second deliveries to one app or listener, and second ACKs.
    pub duplicated: u64,
    /// Deliveries that reached a consumer after a later message of the same producer and queue.
    pub reordered: u64,
    /// Deliveries that match nothing that was sent to their queue.
    pub foreign: u64,
    /// Deliveries that were not due, because their message does not match the filter.
    pub filtered_out: u64,
    /// Deliveries of such messages all the same.
    pub unwanted: u64,
    /// Those left out that a queue should have kept, but that [a drain](crate::Clients::drain_filtered_out) did not get.
    pub filtered_out_lost: u64,
    /// Messages that were due, but so far behind schedule that the run ended without them.
    pub unsent: u64,
}

/// One delivery.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// When its message was due, since the run began.
    pub due_ns: u64,
    /// How long after that it came.
    pub latency_ns: u64,
}

#[derive(Debug)]
struct Entry {
    due_ns: u64,
    apps_served: u64,
    stream: u32,
    copies_awaited: u32,
    awaits_ack: bool,
}

impl Entry {
    #[inline]
    fn is_finished(&self) -> bool {
        !self.awaits_ack && self.copies_awaited == 0
    }
}

/// Where a [`Target`](crate::Target) reports what it reads. Call [`read_clock`](Self::read_clock) after each read from
/// the network, then report each ACK and delivery that the read held.
#[derive(Debug)]
pub struct Tracker {
    topology: Topology,
    properties: Arc<PropertyPlan>,
    size: usize,
    started: Instant,
    now_ns: u64,
    /// The time between the warm-up and the end.
    pub(crate) window_ns: Range<u64>,
    /// Until this time, the generator has nothing better to do in this turn than to wait for a delivery.
    pub(crate) spin_until_ns: u64,

    /// Every message from the oldest unfinished one, whose number is `first`.
    entries: VecDeque<Entry>,
    first: u64,
    pub(crate) in_flight: usize,
    /// For each reader, and each stream of its queue, one more than the highest number received.
    next_numbers: Vec<u64>,
    streams_per_queue: usize,

    pub(crate) counts: Counts,
    pub(crate) finished_in_window: u64,
    pub(crate) first_refusal: Option<String>,
    pub(crate) ack: Recorder,
    pub(crate) delivery: Recorder,
    pub(crate) lateness: Recorder,
    pub(crate) samples: Option<Vec<Sample>>,
}

impl Tracker {
    pub(crate) fn new(workload: &Workload, topology: Topology) -> Self {
        let streams_per_queue = topology.streams().len().div_ceil(workload.queues);
        let window_ns = workload.warmup.as_nanos() as u64..(workload.warmup + workload.duration).as_nanos() as u64;
        Self {
            properties: workload.properties.clone(),
            size: workload.size,
            now_ns: 0,
            window_ns: window_ns.clone(),
            spin_until_ns: 0,
            entries: VecDeque::with_capacity(workload.in_flight()),
            first: 0,
            in_flight: 0,
            next_numbers: vec![0; topology.readers().len() * streams_per_queue],
            streams_per_queue,
            topology,
            counts: Counts::default(),
            finished_in_window: 0,
            first_refusal: None,
            ack: Recorder::by_second(window_ns.clone()),
            delivery: Recorder::by_second(window_ns.clone()),
            lateness: Recorder::whole(window_ns),
            samples: workload.keeps_samples.then(Vec::new),
            started: Instant::now(),
        }
    }

    /// Sets the time of the reports that follow, and returns it as nanoseconds since the run began.
    #[inline]
    pub fn read_clock(&mut self) -> u64 {
        self.now_ns = self.started.elapsed().as_nanos() as u64;
        self.now_ns
    }

    /// The target accepted the message that `producer` posted after `earlier` others.
    #[inline]
    pub fn acked(&mut self, producer: usize, earlier: u64) {
        let Some(entry) = self.answer(producer, earlier) else { return };
        let (due_ns, finished) = (entry.due_ns, entry.is_finished());
        self.counts.acked += 1;
        if self.window_ns.contains(&due_ns) {
            self.ack.record(self.now_ns, self.now_ns.saturating_sub(due_ns));
        }
        if finished {
            self.finish();
        }
    }

    /// The target refused the message that `producer` posted after `earlier` others. The run then sends no more.
    #[cold]
    pub fn refused(&mut self, producer: usize, earlier: u64, cause: impl ToString) {
        let Some(entry) = self.answer(producer, earlier) else { return };
        let copies = std::mem::take(&mut entry.copies_awaited);
        self.counts.expected -= u64::from(copies);
        self.counts.refused += 1;
        self.in_flight -= 1;
        self.first_refusal.get_or_insert_with(|| cause.to_string());
    }

    /// A payload has reached `reader`, which is an index of [`Topology::readers`].
    #[inline]
    pub fn delivered(&mut self, reader: usize, payload: &[u8]) {
        let stamp = payload::read_stamp(payload).filter(|_| payload.len() == self.size);
        let Some((number, due_ns)) = stamp.filter(|&(number, _)| number < self.counts.sent) else {
            self.counts.foreign += 1;
            return;
        };
        if !self.is_wanted(number) {
            self.counts.unwanted += 1;
            return;
        }
        let Some(entry) = number.checked_sub(self.first).map(|index| &mut self.entries[index as usize]) else {
            self.counts.duplicated += 1;
            return;
        };
        let (stream, receiver) = (&self.topology.streams()[entry.stream as usize], &self.topology.readers()[reader]);
        if entry.due_ns != due_ns || stream.queue != receiver.queue {
            self.counts.foreign += 1;
            return;
        }
        // There can be too many listeners for a bit each, so a duplicate to a listener is found by its number.
        let app_bit = receiver.app.map_or(0, |app| 1 << app);
        let next_number = &mut self.next_numbers[reader * self.streams_per_queue + stream.rank];
        if entry.copies_awaited == 0 || entry.apps_served & app_bit != 0 || *next_number == number + 1 {
            self.counts.duplicated += 1;
            return;
        }
        self.counts.reordered += u64::from(number < *next_number);
        self.counts.received += 1;
        *next_number = (number + 1).max(*next_number);
        entry.apps_served |= app_bit;
        entry.copies_awaited -= 1;
        if self.window_ns.contains(&due_ns) {
            let latency_ns = self.now_ns.saturating_sub(due_ns);
            self.delivery.record(self.now_ns, latency_ns);
            if let Some(samples) = &mut self.samples {
                samples.push(Sample { due_ns, latency_ns });
            }
        }
        if entry.is_finished() {
            self.finish();
        }
    }

    /// Calls `poll_consumers` once, and then again while a delivery is awaited and the turn has time to spare.
    #[inline]
    pub(crate) fn spin_for_deliveries(
        &mut self,
        mut poll_consumers: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        loop {
            for _ in 0..POLLS_PER_CLOCK_READ.div_ceil(self.topology.consumers()) {
                poll_consumers(self)?;
                if self.counts.received == self.counts.expected || self.now_ns >= self.spin_until_ns {
                    return Ok(());
                }
            }
            self.read_clock();
        }
    }

    /// The last reading of the clock.
    #[inline]
    pub(crate) fn now_ns(&self) -> u64 {
        self.now_ns
    }

    /// Enters the next message.
    #[inline]
    pub(crate) fn sent(&mut self, stream: usize, due_ns: u64) {
        let copies = self.topology.streams()[stream].copies;
        let copies_awaited = if self.is_wanted(self.counts.sent) { copies } else { 0 };
        self.counts.filtered_out += u64::from(copies - copies_awaited);
        self.entries.push_back(Entry {
            due_ns,
            apps_served: 0,
            stream: stream as u32,
            copies_awaited,
            awaits_ack: true,
        });
        self.counts.sent += 1;
        self.counts.expected += u64::from(copies_awaited);
        self.in_flight += 1;
    }

    /// Forgets the finished messages at the front, and returns when the oldest unfinished one was due.
    #[inline]
    pub(crate) fn forget_finished(&mut self) -> Option<u64> {
        while self.entries.pop_front_if(|entry| entry.is_finished()).is_some() {
            self.first += 1;
        }
        self.entries.front().map(|entry| entry.due_ns)
    }

    /// How many more messages fit.
    #[inline]
    pub(crate) fn room(&self) -> usize {
        OPEN_MESSAGES_MAX - self.entries.len()
    }

    /// Grows with every answer that was awaited.
    #[inline]
    pub(crate) fn answers(&self) -> u64 {
        self.counts.acked + self.counts.refused + self.counts.received
    }

    #[inline]
    fn is_wanted(&self, number: u64) -> bool {
        self.properties.is_wanted(|| self.topology.turn(number))
    }

    /// Marks a post as answered, unless it already was.
    #[inline]
    fn answer(&mut self, producer: usize, earlier: u64) -> Option<&mut Entry> {
        let index = self.topology.message_number(producer, earlier).checked_sub(self.first);
        let Some(entry) = index.and_then(|index| self.entries.get_mut(index as usize)).filter(|e| e.awaits_ack) else {
            self.counts.duplicated += 1;
            return None;
        };
        entry.awaits_ack = false;
        Some(entry)
    }

    #[inline]
    fn finish(&mut self) {
        self.in_flight -= 1;
        self.finished_in_window += u64::from(self.window_ns.contains(&self.now_ns));
    }
}
