//! What a broker with its default settings costs while nothing happens.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tickspool_bench::LocalBroker;
use tickspool_client::{QueueOptions, Subscription};

use crate::backlog_clients::{self, Producer};
use crate::brokers::{Journal, at_most, process_counter, resident_mib};
use crate::rig::Rig;

const QUEUES: usize = 1000;
/// A new journal goes on preparing segments for a moment after its first messages.
pub(crate) const SETTLING: Duration = Duration::from_secs(5);

pub(crate) fn measure(rig: &Rig, duration: Duration) -> Result<()> {
    let folder = rig.folder()?;
    let broker = rig.start_on_default_cores(folder.path(), Journal::DEFAULT)?;
    Producer::connect(&broker, QUEUES)?.fill(2 * QUEUES as u64, &rig.control)?;
    // In each queue one message is held and one waits, so that every timer has something to watch.
    let options = QueueOptions::reader().subscribe(Subscription::all().max_unconfirmed_messages(1));
    let (mut client, _) = backlog_clients::open(&broker, LocalBroker::DOMAIN, QUEUES, &options)?;
    let mut rest = |duration| {
        let began = Instant::now();
        while began.elapsed() < duration {
            rig.control.check()?;
            std::thread::sleep(Duration::from_millis(100));
            client.poll()?;
        }
        anyhow::Ok(())
    };
    let use_so_far = |broker: &LocalBroker| {
        let cpu = broker.cpu_time().context("the broker has no CPU clock")?;
        anyhow::Ok((cpu, process_counter(broker, "io", "write_bytes")?, disk_bytes(&folder.path().join("data"))?))
    };
    await_quiet_disk(&broker, SETTLING, &mut rest)?;

    let (began, before) = (Instant::now(), use_so_far(&broker)?);
    rest(duration)?;
    let (elapsed, after) = (began.elapsed(), use_so_far(&broker)?);
    ensure!(
        std::iter::from_fn(|| client.next_message()).count() == QUEUES,
        "the consumer should hold one of each queue"
    );
    println!(
        "{elapsed:.0?} with {QUEUES} queues: {:.1?} of CPU; {:.0} MiB resident",
        after.0 - before.0,
        resident_mib(&broker)?
    );
    println!("{} bytes were written, and the data directory takes {}\n", after.1 - before.1, after.2);
    at_most("percent of one core", 100.0 * (after.0 - before.0).as_secs_f64() / elapsed.as_secs_f64(), 1.0);
    at_most("bytes by which the data directory grew", after.2 as f64 - before.2 as f64, 0.0);
    Ok(())
}

/// Calls `rest` with `quiet_time` until the broker has written nothing in the meantime.
pub(crate) fn await_quiet_disk(
    broker: &LocalBroker,
    quiet_time: Duration,
    mut rest: impl FnMut(Duration) -> Result<()>,
) -> Result<()> {
    loop {
        let written = process_counter(broker, "io", "write_bytes")?;
        rest(quiet_time)?;
        if process_counter(broker, "io", "write_bytes")? == written {
            return Ok(());
        }
    }
}

fn disk_bytes(path: &Path) -> Result<u64> {
    let metadata = path.metadata()?;
    if !metadata.is_dir() {
        return Ok(metadata.blocks() * 512);
    }
    std::fs::read_dir(path)?.map(|entry| disk_bytes(&entry?.path())).sum()
}
