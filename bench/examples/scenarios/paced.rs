//! A feed whose rate can change while it runs. A message's latency counts from when it was due, however late it is
//! posted.

use std::time::{Duration, Instant};

use anyhow::Result;
use tickspool_bench::{Control, Latency, LocalBroker, Yielder};
use tickspool_client::{Error, Subscription};

use crate::backlog_clients::{Consumer, Producer};

const TURN_POSTS_MAX: u64 = 1024;
const NAP: Duration = Duration::from_micros(100);

/// From this message on, they are due at this rate.
struct Stage {
    first: u64,
    since: Instant,
    rate: f64,
}

pub(crate) struct Paced {
    producer: Producer,
    consumer: Consumer,
    stages: Vec<Stage>,
}

/// What happened in a stretch of time.
#[derive(Default)]
pub(crate) struct Stretch {
    /// Of the messages that were delivered in it.
    pub(crate) latency: Latency,
    /// Whether the client had no room for a message that was due.
    pub(crate) was_pushed_back: bool,
}

impl Paced {
    pub(crate) fn connect(broker: &LocalBroker, rate: f64) -> Result<Self> {
        let (producer, consumer) =
            (Producer::connect(broker, 1)?, Consumer::connect(broker, 1, Subscription::all(), 1)?);
        Ok(Self { producer, consumer, stages: vec![Stage { first: 0, since: Instant::now(), rate }] })
    }

    /// What is overdue stays due.
    pub(crate) fn set_rate(&mut self, rate: f64) {
        let since = Instant::now();
        self.stages.push(Stage { first: self.due_by(since), since, rate });
    }

    /// How long ago the oldest message without an ACK was due.
    pub(crate) fn ack_lag(&self) -> Duration {
        self.due_at(self.producer.acked).elapsed()
    }

    pub(crate) fn run_for(&mut self, duration: Duration, control: &Control) -> Result<Stretch> {
        let end = Instant::now() + duration;
        self.run_until(|| Instant::now() >= end, control)
    }

    pub(crate) fn run_until(&mut self, is_over: impl Fn() -> bool, control: &Control) -> Result<Stretch> {
        let (mut stretch, mut yielder) = (Stretch::default(), Yielder::new(control));
        while !is_over() {
            control.check()?;
            let has_moved = self.turn(&mut stretch)?;
            if !has_moved && self.is_slow() && !control.never_yields {
                std::thread::sleep(NAP);
            } else {
                yielder.end_turn(has_moved);
            }
        }
        Ok(stretch)
    }

    /// Posts no more, and waits until all that was posted has been ACKed and delivered.
    pub(crate) fn finish(self, control: &Control) -> Result<()> {
        let posted = self.producer.posted;
        self.producer.fill(posted, control)?;
        self.consumer.drain(posted, control)
    }

    fn turn(&mut self, stretch: &mut Stretch) -> Result<bool> {
        let (posted, received) = (self.producer.posted, self.consumer.received);
        for _ in posted..self.due_by(Instant::now()).min(posted + TURN_POSTS_MAX) {
            match self.producer.post(&[]) {
                Err(error) if matches!(error.downcast_ref(), Some(Error::Full)) => {
                    stretch.was_pushed_back = true;
                    break;
                }
                posted => posted?,
            }
        }
        let has_moved = self.producer.poll()? | self.consumer.poll(usize::MAX)?;
        let now = Instant::now();
        for number in received..self.consumer.received {
            stretch.latency.record(now.duration_since(self.due_at(number)).as_nanos() as u64);
        }
        Ok(has_moved)
    }

    /// A slow feed leaves the core to the work that goes on beside it, which adds up to a nap to each latency.
    fn is_slow(&self) -> bool {
        self.stages.iter().all(|stage| stage.rate * NAP.as_secs_f64() < 0.5)
    }

    fn due_by(&self, time: Instant) -> u64 {
        let Stage { first, since, rate } = self.stages[self.stages.len() - 1];
        first + (time.duration_since(since).as_secs_f64() * rate).ceil() as u64
    }

    fn due_at(&self, number: u64) -> Instant {
        let stage = self.stages.iter().rfind(|stage| stage.first <= number).expect("the first stage starts at 0");
        stage.since + Duration::from_secs_f64((number - stage.first) as f64 / stage.rate)
    }
}

pub(crate) fn percentiles(latency: &Latency) -> String {
    let [p50, p99, max] = [50.0, 99.0, 100.0].map(|at| latency.percentile(at));
    format!("p50 {p50:.1?}, p99 {p99:.1?}, max {max:.1?}")
}
