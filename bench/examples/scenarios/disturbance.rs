//! A live queue's latency while its shard does something else.
//!
//! A run of 10,000 messages a second is cut into slices of 10 ms, and each slice is labelled with what else went on in
//! it. Disturbed and calm slices then come from the same run, so the machine's own noise touches both.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, ensure};
use tickspool_bench::units::table;
use tickspool_bench::{Clients, Error, Latency, LocalBroker, Sample, Target, Tracker, Workload};
use tickspool_client::{Start, Subscription};

use crate::activity::{Activity, Watcher};
use crate::backlog_clients::{Consumer, Producer};
use crate::brokers::{GIB, Journal, MIB, at_least, at_most, process_counter};
use crate::feeds::{self, Replay};
use crate::rig::Rig;

const SLICE_NS: u64 = 10_000_000;
const P99_RATIO_MAX: f64 = 1.5;
const BACKLOG_MESSAGES: u64 = 10_000_000;
/// It holds the backlog and the log of two checkpoints, with no segment to prepare meanwhile.
const BACKLOG_JOURNAL: Journal = Journal::Preallocated(4 * GIB);

/// A reader beside the live queue works for half a second, and rests for as long.
fn is_working(slice: usize) -> bool {
    slice / 50 % 2 == 1
}

pub(crate) fn catch_up(rig: &Rig, duration: Duration) -> Result<()> {
    /// It shares the generator's thread, which must not keep a live message waiting.
    const TURN_MESSAGES_MAX: usize = 64;

    let folder = rig.folder()?;
    let broker = start_with_backlog(rig, folder.path())?;
    let mut consumer = Consumer::connect(&broker, 1, Subscription::all(), 1)?;
    let mut last_slice = 0;
    let run = Run::measure(rig, &broker, folder.path(), duration, |slice| {
        if is_working(slice) && consumer.received < BACKLOG_MESSAGES {
            consumer.poll(TURN_MESSAGES_MAX)?;
            last_slice = slice;
        }
        Ok(())
    })?;
    let worked = (0..=last_slice).filter(|&slice| is_working(slice)).count() as f64 * SLICE_NS as f64 / 1e9;
    println!("the consumer caught up by {:.0} messages a second\n", consumer.received as f64 / worked);
    run.compare("catching up", |slice| is_working(slice) && slice <= last_slice)
}

pub(crate) fn replay(rig: &Rig, duration: Duration) -> Result<()> {
    let run = beside_reader(rig, duration, (BACKLOG_MESSAGES, 10_000), Start::Oldest)?;
    run.compare_at((50.0, 1.5), |_| true, "beside a replay", is_working)
}

pub(crate) fn snapshot(rig: &Rig, duration: Duration) -> Result<()> {
    let run = beside_reader(rig, duration, (1_000_000, 1_000_000), Start::LastValues)?;
    run.compare_at((99.0, 2.0), |_| true, "beside a snapshot", is_working)
}

/// The reader of a feed of so many messages and keys starts again whenever it ends.
fn beside_reader(rig: &Rig, duration: Duration, (messages, keys): (u64, u64), start: Start) -> Result<Run> {
    let folder = rig.folder()?;
    let broker = feeds::start(rig, folder.path(), BACKLOG_JOURNAL)?;
    feeds::fill(rig, &broker, messages, keys, 1)?;
    let (mut reader, mut received) = (Replay::from(&broker, start)?.in_short_reads()?, 0);
    let run = Run::measure(rig, &broker, folder.path(), duration, |slice| {
        if reader.has_ended {
            received += std::mem::replace(&mut reader, Replay::from(&broker, start)?.in_short_reads()?).received;
        } else if is_working(slice) {
            reader.poll(256)?;
        }
        Ok(())
    })?;
    println!(
        "the reader took {:.0} messages a second",
        (received + reader.received) as f64 * 2.0 / duration.as_secs_f64()
    );
    Ok(run)
}

pub(crate) fn reclaim(rig: &Rig, duration: Duration) -> Result<()> {
    const BUDGET: u64 = 256 * MIB;
    let folder = rig.folder()?;
    let broker = rig.start(folder.path(), Journal::Preallocated(BUDGET))?;
    let written_before = process_counter(&broker, "io", "write_bytes")?;
    // A queue that nobody reads gets a message in each slice, so no segment can be recycled until it is compacted.
    let (mut slow, mut next_slice) = (Producer::connect(&broker, 1)?, 0);
    let run = Run::measure(rig, &broker, folder.path(), duration, |slice| {
        if slice >= next_slice {
            next_slice = slice + 1;
            slow.post(&[])?;
            slow.poll()?;
        }
        Ok(())
    })?;
    let written = process_counter(&broker, "io", "write_bytes")? - written_before;
    at_least("times that the journal was written over", written as f64 / BUDGET as f64 - 1.0, 3.0);
    let first = run.slices.iter().position(|&activity| activity == Activity::Background).unwrap_or(usize::MAX);
    run.compare("after reclaiming began", |slice| slice >= first)?;
    run.compare("reclaiming", |slice| run.is_near(slice, Activity::Background))
}

pub(crate) fn segment_changes(rig: &Rig, duration: Duration) -> Result<()> {
    let folder = rig.folder()?;
    let broker = rig.start(folder.path(), Journal::AsNeeded(96 * MIB))?;
    let (stop, stopped) = mpsc::channel::<()>();
    let mut file = File::create(folder.path().join("neighbour"))?;
    let neighbour = std::thread::spawn(move || {
        let block = vec![1; 256 << 10];
        while stopped.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
            file.write_all(&block).and_then(|()| file.sync_data())?;
        }
        Ok::<(), std::io::Error>(())
    });
    let run = Run::measure(rig, &broker, folder.path(), duration, |_| Ok(()))?;
    drop(stop);
    neighbour.join().expect("the neighbour does not panic")?;

    // A change in the midst of background writes cannot be told from them, so those slices count on neither side.
    let is_clear = |slice| !run.is_near(slice, Activity::Background);
    let is_change = |slice| run.slices.get(slice) == Some(&Activity::SegmentChange);
    let changes = (0..run.slices.len()).filter(|&slice| is_change(slice) && is_clear(slice)).count();
    at_least("segment changes", changes as f64, 100.0);
    run.compare_among(is_clear, "changing segments", is_change)
}

pub(crate) fn checkpoint(rig: &Rig, duration: Duration) -> Result<()> {
    let folder = rig.folder()?;
    let broker = start_with_backlog(rig, folder.path())?;
    let run = Run::measure(rig, &broker, folder.path(), duration, |_| Ok(()))?;
    run.compare("checkpointing", |slice| run.is_near(slice, Activity::Background))
}

pub(crate) fn growth(rig: &Rig, duration: Duration) -> Result<()> {
    let folder = rig.folder()?;
    let broker = rig.start(folder.path(), Journal::DEFAULT)?;
    let run = Run::measure(rig, &broker, folder.path(), duration, |_| Ok(()))?;
    run.compare("preparing segments", |slice| run.is_near(slice, Activity::Background))
}

fn start_with_backlog(rig: &Rig, folder: &Path) -> Result<LocalBroker> {
    let broker = rig.start(folder, BACKLOG_JOURNAL)?;
    let producer = Producer::connect(&broker, 1)?;
    rig.generate(|| producer.fill(BACKLOG_MESSAGES, &rig.control))?;
    Ok(broker)
}

/// The live queue's clients, with other work for the generator's thread between their turns.
struct Beside<Work> {
    clients: Clients,
    work: Work,
}

impl<Work: FnMut(usize) -> Result<()>> Target for Beside<Work> {
    fn post(&mut self, stream: usize, payload: &[u8]) -> Result<bool, Error> {
        self.clients.post(stream, payload)
    }

    fn poll(&mut self, tracker: &mut Tracker) -> Result<(), Error> {
        self.clients.poll(tracker)?;
        (self.work)((tracker.read_clock() / SLICE_NS) as usize).map_err(|cause| Error::System {
            action: "do the work beside the live queue".into(),
            cause: std::io::Error::other(cause),
        })
    }
}

struct Run {
    samples: Vec<Sample>,
    slices: Vec<Activity>,
}

impl Run {
    /// Times the live queue, and calls `work` with the present slice in each of the generator's turns.
    fn measure(
        rig: &Rig,
        broker: &LocalBroker,
        folder: &Path,
        duration: Duration,
        mut work: impl FnMut(usize) -> Result<()> + Send,
    ) -> Result<Self> {
        let mut workload = Workload::default();
        (workload.duration, workload.keeps_samples) = (duration, true);
        let clients = Clients::connect_local(broker, &workload, &rig.control)?;
        let (mut watcher, mut slices) = (Watcher::new(folder)?, Vec::new());
        let work = |slice| {
            if slices.len() < slice {
                slices.resize(slice, watcher.take()?);
            }
            work(slice)
        };
        let outcome = rig.run(&workload, &mut Beside { clients, work })?;
        println!("{duration:?} at 10,000 messages a second; the hypervisor withheld {:?}", outcome.stolen);
        Ok(Self { samples: outcome.samples, slices })
    }

    /// The slices on either side count too, as they hold the work that leads up to the writes and follows them.
    fn is_near(&self, slice: usize, activity: Activity) -> bool {
        (slice.saturating_sub(1)..=slice + 1).any(|near| self.slices.get(near) == Some(&activity))
    }

    fn compare(&self, what: &str, is_disturbed: impl Fn(usize) -> bool) -> Result<()> {
        self.compare_among(|_| true, what, is_disturbed)
    }

    fn compare_among(
        &self,
        counts: impl Fn(usize) -> bool,
        what: &str,
        is_disturbed: impl Fn(usize) -> bool,
    ) -> Result<()> {
        self.compare_at((99.0, P99_RATIO_MAX), counts, what, is_disturbed)
    }

    fn compare_at(
        &self,
        (percentile, ratio_max): (f64, f64),
        counts: impl Fn(usize) -> bool,
        what: &str,
        is_disturbed: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let mut sides = [Latency::default(), Latency::default()];
        for sample in &self.samples {
            let slice = (sample.due_ns / SLICE_NS) as usize;
            if counts(slice) {
                sides[usize::from(is_disturbed(slice))].record(sample.latency_ns);
            }
        }
        ensure!(sides.iter().all(|side| side.count() > 0), "the run needs time both {what} and not; raise --seconds");
        let rows = ["otherwise", what].into_iter().zip(&sides).map(|(name, side)| {
            let cells = [50.0, 90.0, 99.0, 99.9, 100.0].map(|at| side.percentile(at).as_micros().to_string());
            [&[name.to_owned(), side.count().to_string()], &cells[..]].concat()
        });
        println!("\n{}", table(["post to delivery, in µs", "messages", "p50", "p90", "p99", "p99.9", "max"], rows));
        let [calm, disturbed] = sides.map(|side| side.percentile(percentile).as_secs_f64());
        at_most(&format!("ratio of p{percentile}"), disturbed / calm, ratio_max);
        Ok(())
    }
}
