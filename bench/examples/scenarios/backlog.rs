//! What a long backlog costs: memory, the time to restart, and the time to drain it.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use tickspool_bench::LocalBroker;
use tickspool_client::{QueueOptions, Subscription};

use crate::backlog_clients::{self, Consumer, Producer};
use crate::brokers::{Journal, MIB, at_least, at_most, median, process_counter};
use crate::rig::Rig;

const RESTARTS: usize = 3;

struct Figures {
    resident_bytes: f64,
    posts_per_second: f64,
    drained_per_second: f64,
    /// In seconds: after `kill -9`, and after a clean stop.
    restart: [f64; 2],
}

pub(crate) fn measure(rig: &Rig, messages: u64, queues: usize) -> Result<()> {
    let (short, long) = (measure_one(rig, messages / 10, queues)?, measure_one(rig, messages, queues)?);
    let rows = [(messages / 10, &short), (messages, &long)].map(|(messages, it)| {
        let counts = [messages as f64, it.resident_bytes / MIB as f64, it.posts_per_second, it.drained_per_second];
        [&counts.map(|count| format!("{count:.0}"))[..], &it.restart.map(|seconds| format!("{seconds:.3} s"))].concat()
    });
    let heading = ["messages", "resident MiB", "posted/s", "drained/s", "restart after kill -9", "after a stop"];
    println!("{}\n", tickspool_bench::units::table(heading, rows));
    // Both backlogs fill the cache and the deduplication history, so the difference leaves those out.
    let added_bytes = long.resident_bytes - short.resident_bytes;
    at_most("bytes of memory for each further message", added_bytes / (messages - messages / 10) as f64, 16.0);
    for (index, how) in ["kill -9", "a stop"].into_iter().enumerate() {
        at_most(&format!("restart after {how}, in seconds"), long.restart[index], 5.0);
        at_most(&format!("restart after {how}, long over short"), long.restart[index] / short.restart[index], 3.0);
    }
    at_least("drain rate over post rate", long.drained_per_second / long.posts_per_second, 1.0);
    Ok(())
}

fn measure_one(rig: &Rig, messages: u64, queues: usize) -> Result<Figures> {
    let folder = rig.folder()?;
    let mut broker = rig.start(folder.path(), Journal::DEFAULT)?;
    let (producer, began) = (Producer::connect(&broker, queues)?, Instant::now());
    rig.generate(|| producer.fill(messages, &rig.control))?;
    let posts_per_second = messages as f64 / began.elapsed().as_secs_f64();
    let resident_bytes = (process_counter(&broker, "status", "VmRSS")? * 1024) as f64;

    let mut restart = [Vec::new(), Vec::new()];
    for (times, is_clean) in restart.iter_mut().zip([false, true]) {
        for _ in 0..RESTARTS {
            if is_clean {
                broker.stop()?
            } else {
                drop(broker)
            }
            let began = Instant::now();
            broker = start_until_delivery(rig, folder.path())?;
            times.push(began.elapsed().as_secs_f64());
        }
    }
    let restart = restart.map(median);

    let began = Instant::now();
    let consumer = Consumer::connect(&broker, queues, Subscription::all(), 1)?;
    rig.generate(|| consumer.drain(messages, &rig.control))?;
    let drained_per_second = messages as f64 / began.elapsed().as_secs_f64();
    Ok(Figures { resident_bytes, posts_per_second, drained_per_second, restart })
}

/// A restart is over when a consumer has the oldest message, which it leaves in the queue.
fn start_until_delivery(rig: &Rig, folder: &Path) -> Result<LocalBroker> {
    let broker = rig.start(folder, Journal::DEFAULT)?;
    let options = QueueOptions::reader().subscribe(Subscription::all().max_unconfirmed_messages(1));
    let (mut client, _) = backlog_clients::open(&broker, LocalBroker::DOMAIN, 1, &options)?;
    backlog_clients::spin(&rig.control, || {
        Ok(client.next_message().transpose()?.is_none().then(|| client.poll()).transpose()?)
    })?;
    client.close()?;
    Ok(broker)
}
