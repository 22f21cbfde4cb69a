//! What a long retention costs: memory, the time to restart, and the time to find a message in it.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use tickspool_bench::LocalBroker;
use tickspool_bench::units::table;
use tickspool_client::{QueueOptions, Start, Until};

use super::clients::{self, DOMAIN, Replay};
use crate::backlog_clients;
use crate::brokers::{GIB, Journal, MIB, at_most, median, process_counter};
use crate::rig::Rig;

const JOURNAL: Journal = Journal::AsNeeded(48 * GIB);
const KEYS: u64 = 10_000;
const RESTARTS: usize = 5;
const SEEKS: usize = 200;
const BLOCK_BYTES: usize = 4096;

/// Posts go to two queues in turn, so that each message is a batch of its own.
pub(crate) fn memory(rig: &Rig, messages: u64) -> Result<()> {
    let sizes = [messages / 10, messages];
    let (short, long) = (memory_of(rig, sizes[0])?, memory_of(rig, sizes[1])?);
    let rows = sizes.into_iter().zip([short, long]).map(|(messages, [running, restarted, killed, stopped])| {
        let resident = [running, restarted].map(|bytes| format!("{:.1}", bytes / MIB as f64));
        [&[messages.to_string()], &resident[..], &[killed, stopped].map(|seconds| format!("{seconds:.3} s"))].concat()
    });
    let heading = ["messages", "resident MiB", "after a restart", "restart after kill -9", "after a stop"];
    println!("{}\n", table(heading, rows));
    let added = |index: usize| (long[index] - short[index]) / (sizes[1] - sizes[0]) as f64;
    at_most("bytes of memory for each further message", added(0), 1.0);
    at_most("the same after a restart", added(1), 1.0);
    at_most("restart after kill -9, long over short", long[2] / short[2], 1.5);
    at_most("restart after a stop, long over short", long[3] / short[3], 1.5);
    Ok(())
}

/// The resident bytes while running and after a restart, and the seconds to restart after `kill -9` and after a stop.
fn memory_of(rig: &Rig, messages: u64) -> Result<[f64; 4]> {
    let resident =
        |broker: &LocalBroker| Ok::<_, anyhow::Error>((process_counter(broker, "status", "VmRSS")? * 1024) as f64);
    let folder = rig.folder()?;
    let mut broker = clients::start(rig, folder.path(), JOURNAL)?;
    clients::fill(rig, &broker, messages, KEYS, 2)?;
    let running = resident(&broker)?;
    let mut restarts = [Vec::new(), Vec::new()];
    for (times, is_clean) in restarts.iter_mut().zip([false, true]) {
        for _ in 0..RESTARTS {
            if is_clean {
                broker.stop()?
            } else {
                drop(broker)
            }
            let began = Instant::now();
            broker = clients::start(rig, folder.path(), JOURNAL)?;
            let options = QueueOptions::reader().start(Start::Sequence(1)).until(Until::Sequence(1));
            Replay::open(&broker, &options)?.finish(1, &rig.control)?;
            times.push(began.elapsed().as_secs_f64());
        }
    }
    let [killed, stopped] = restarts.map(median);
    Ok([running, resident(&broker)?, killed, stopped])
}

/// A seek runs from the start of the open to the first message.
pub(crate) fn seek(rig: &Rig, messages: u64) -> Result<()> {
    let folder = rig.folder()?;
    let broker = clients::start(rig, folder.path(), JOURNAL)?;
    let began = SystemTime::now();
    clients::fill(rig, &broker, messages, KEYS, 1)?;
    let length = began.elapsed()?;
    rig.generate(|| {
        let (mut client, _) = backlog_clients::open(&broker, DOMAIN, 0, &QueueOptions::reader())?;
        let (mut seeks, mut reads, mut random) = (Vec::new(), Vec::new(), fastrand::Rng::with_seed(1));
        for _ in 0..SEEKS {
            // The last seek's reading ahead must not be in this one's way.
            std::thread::sleep(std::time::Duration::from_millis(20));
            reads.push(read_one_block(folder.path(), &mut random)?);
            let (time, asked) = (began + length.mul_f64(random.f64() * 0.99), Instant::now());
            let queue =
                client.start_open(backlog_clients::uri(DOMAIN, 0), QueueOptions::reader().start(Start::Time(time)))?;
            let mut first = None;
            backlog_clients::spin(&rig.control, || {
                first = client.next_message().transpose()?;
                Ok(first.is_none().then(|| client.poll()).transpose()?)
            })?;
            seeks.push(asked.elapsed().as_secs_f64());
            ensure!(
                first.and_then(|it| it.arrival()).is_some_and(|arrival| arrival >= time),
                "a seek found too early a message"
            );
            client.close_queue(queue)?;
            while client.next_update().is_some() || client.next_event().is_some() {}
        }
        let (seek, read) = (median(seeks), median(reads));
        println!("{:.0} µs to find a time in {messages} messages, and {:.0} µs to read 4 KiB", seek * 1e6, read * 1e6);
        at_most("ratio of the medians", seek / read, 10.0);
        Ok(())
    })
}

/// The seconds that it takes to read a block from somewhere in the journal.
fn read_one_block(folder: &Path, random: &mut fastrand::Rng) -> Result<f64> {
    let files = fs::read_dir(folder.join("data/partition-0"))?.collect::<Result<Vec<_>, _>>()?;
    let segments =
        Vec::from_iter(files.iter().filter(|file| file.file_name().as_encoded_bytes().starts_with(b"segment-")));
    let segment = random.choice(segments).context("the journal has no segment")?;
    let file = OpenOptions::new().read(true).custom_flags(libc::O_DIRECT).open(segment.path())?;
    let offset = random.u64(..file.metadata()?.len() / BLOCK_BYTES as u64) * BLOCK_BYTES as u64;
    let mut memory = vec![1; 2 * BLOCK_BYTES];
    let start = memory.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
    let began = Instant::now();
    file.read_exact_at(&mut memory[start..][..BLOCK_BYTES], offset)?;
    Ok(began.elapsed().as_secs_f64())
}
