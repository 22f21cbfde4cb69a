//! The rate of each delivery mode: how fast one consumer works through a backlog.

use std::path::Path;
use std::time::{Duration, Instant};

use serde::Serialize;
use tickspool_client::modes::{AtLeastOnce, AtMostOnce, Checkpointed, ExactlyOnce, FileLog, Job, OutputFile};
use tickspool_client::{Client, Config, Message, Post, QueueOptions};

use crate::{Control, Error, LocalBroker, Workload, payload, units};

/// Each mode's backlog is as many messages as fit both limits.
const BACKLOG_MESSAGES: usize = 1_000_000;
const BACKLOG_BYTES: usize = 256 << 20;
/// The posts that may await their ACK while a backlog is built.
const UNACKED_MAX: usize = 16_384;
const BATCH_MESSAGES: usize = 500;

/// A way of consuming. It returns once its [`Tally`] is done and all that it took is confirmed.
type Consume = fn(Config, &str, &Path, &mut Tally<'_>) -> Result<(), Error>;

const AT_MOST_ONCE: usize = 0;
const MODES: [(&str, Consume); 6] = [
    ("at most once", |broker, uri, _, tally| at_most_once(AtMostOnce::open(broker, uri)?, 1, tally)),
    ("at most once, 500 a call", |broker, uri, _, tally| {
        at_most_once(AtMostOnce::open(broker, uri)?, BATCH_MESSAGES, tally)
    }),
    ("at least once", |broker, uri, _, tally| at_least_once(AtLeastOnce::open(broker, uri)?, tally)),
    ("duplicates allowed", |broker, uri, _, tally| {
        let delay = Duration::from_millis(100);
        at_least_once(AtLeastOnce::with_duplicates_allowed(broker, uri, BATCH_MESSAGES, delay)?, tally)
    }),
    ("exactly once, to a file", exactly_once),
    ("checkpointed", checkpointed),
];

/// How fast each delivery mode consumed.
#[derive(Debug, Serialize)]
pub struct DeliveryRates {
    size: usize,
    durability: &'static str,
    modes: Vec<ModeRate>,
}

#[derive(Debug, Serialize)]
struct ModeRate {
    mode: &'static str,
    messages: u64,
    seconds: f64,
    per_second: f64,
}

impl ModeRate {
    /// `index` is that of the mode in [`MODES`].
    fn measure(
        index: usize,
        broker: &Config,
        folder: &Path,
        workload: &Workload,
        control: &Control,
    ) -> Result<Self, Error> {
        let (mode, consume) = MODES[index];
        let backlog = (BACKLOG_BYTES / workload.size).clamp(1, BACKLOG_MESSAGES) as u64;
        let uri = format!("bmq://{}/mode-{index}", LocalBroker::DOMAIN);
        let posted = fill(broker.clone(), &uri, backlog, workload, control)?;
        let mut tally = Tally { taken: 0, posted, began: Instant::now(), workload, control };
        consume(broker.clone(), &uri, folder, &mut tally)?;
        let (messages, seconds) = (tally.taken, tally.began.elapsed().as_secs_f64());
        Ok(Self { mode, messages, seconds, per_second: messages as f64 / seconds })
    }
}

impl DeliveryRates {
    /// Has each mode consume a backlog of `workload.size` messages, for up to `workload.duration`. The broker's domain
    /// must be a priority one at `quorum`. Logs and output go in `folder`.
    pub fn measure(broker: &Config, folder: &Path, workload: &Workload, control: &Control) -> Result<Self, Error> {
        let measure = |index| ModeRate::measure(index, broker, folder, workload, control);
        let modes = (0..MODES.len()).map(measure).collect::<Result<_, _>>()?;
        Ok(Self { size: workload.size, durability: "quorum", modes })
    }

    /// Measures only the mode that takes one message a call at most once, and returns its messages a second.
    pub fn at_most_once(broker: &Config, folder: &Path, workload: &Workload, control: &Control) -> Result<f64, Error> {
        Ok(ModeRate::measure(AT_MOST_ONCE, broker, folder, workload, control)?.per_second)
    }

    /// A table for people.
    pub fn text(&self) -> String {
        let rows = self.modes.iter().map(|ModeRate { mode, messages, seconds, per_second }| {
            [mode.to_string(), format!("{per_second:.0}"), messages.to_string(), format!("{seconds:.2}")]
        });
        let table = units::table(["mode", "messages/s", "messages", "seconds"], rows);
        format!("One consumer, on a backlog of {}-byte messages at {}\n\n{table}\n", self.size, self.durability)
    }

    /// The same for programs.
    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("the rates are plain data") + "\n"
    }
}

/// Posts up to `count` messages, within the workload's duration, and returns how many.
fn fill(broker: Config, uri: &str, count: u64, workload: &Workload, control: &Control) -> Result<u64, Error> {
    let mut client = Client::connect(broker.producer("bench"))?;
    let queue = client.open(uri, QueueOptions::writer())?;
    let (mut payload, began, mut posted) = (payload::template(workload.size), Instant::now(), 0);
    while posted < count && (posted == 0 || began.elapsed() < workload.duration) {
        control.check()?;
        for _ in 0..(count - posted).min(UNACKED_MAX as u64) {
            payload::write_stamp(&mut payload, posted, 0);
            client.post(queue, Post::new(&payload).number(posted))?;
            posted += 1;
        }
        client.wait_for_acks()?;
    }
    Ok(client.close().map(|()| posted)?)
}

/// Counts the messages that a mode hands over, and checks that each is the next.
struct Tally<'a> {
    taken: u64,
    posted: u64,
    began: Instant,
    workload: &'a Workload,
    control: &'a Control,
}

impl Tally<'_> {
    fn take(&mut self, message: &Message) -> Result<(), Error> {
        let number = payload::read_stamp(message.payload()).map(|(number, _)| number);
        self.taken += 1;
        if number == Some(self.taken - 1) { Ok(()) } else { Err(Error::Invalid("a mode lost or repeated a message")) }
    }

    /// Calls `step`, which tells whether it got any message, until the backlog or the time is used up.
    fn repeat(&mut self, mut step: impl FnMut(&mut Self, Duration) -> Result<bool, Error>) -> Result<(), Error> {
        while self.taken < self.posted && (self.taken == 0 || self.began.elapsed() < self.workload.duration) {
            self.control.check()?;
            if !step(self, self.workload.timeout)? {
                return Err(tickspool_client::Error::Timeout.into());
            }
        }
        Ok(())
    }
}

fn at_most_once(mut consumer: AtMostOnce, messages_max: usize, tally: &mut Tally<'_>) -> Result<(), Error> {
    tally.repeat(|tally, timeout| {
        let messages = consumer.receive_batch(messages_max, timeout)?;
        messages.iter().try_for_each(|message| tally.take(message)).map(|()| !messages.is_empty())
    })?;
    Ok(consumer.close()?)
}

fn at_least_once(mut consumer: AtLeastOnce, tally: &mut Tally<'_>) -> Result<(), Error> {
    tally.repeat(|tally, timeout| consumer.handle(timeout, |message| tally.take(message)))?;
    Ok(consumer.close()?)
}

fn exactly_once(broker: Config, uri: &str, folder: &Path, tally: &mut Tally<'_>) -> Result<(), Error> {
    let mut consumer = ExactlyOnce::open(broker, uri, OutputFile::open(folder.join("output"))?)?;
    tally.repeat(|tally, timeout| {
        let Some(mut batch) = consumer.receive(usize::MAX, timeout)? else { return Ok(false) };
        for message in batch.messages {
            tally.take(message)?;
            batch.transaction.append(message.payload());
        }
        Ok(batch.acknowledge().map(|()| true)?)
    })?;
    Ok(consumer.close()?)
}

fn checkpointed(broker: Config, uri: &str, folder: &Path, tally: &mut Tally<'_>) -> Result<(), Error> {
    let job = Job::new("count").batch_interval(Duration::from_millis(1));
    let mut stream: Checkpointed<usize> =
        Checkpointed::open(broker, uri, job, FileLog::open(folder.join("checkpoint"))?)?;
    tally.repeat(|tally, timeout| {
        stream.process(timeout, |count, batch| {
            *count += batch.messages.len();
            batch.messages.iter().try_for_each(|message| tally.take(message))
        })
    })?;
    Ok(stream.close()?)
}
