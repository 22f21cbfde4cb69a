//! Clients that connect, open, post and leave without end, beside a steady feed.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use tickspool_bench::{Control, LocalBroker};
use tickspool_client::{Client, Config, QueueOptions};

use crate::brokers::{Journal, at_most, resident_mib};
use crate::paced::{Paced, percentiles};
use crate::rig::Rig;

const FEED_RATE: f64 = 1000.0;
const CHURNERS: u64 = 4;
const WAVES: u64 = 5;
const CALM: Duration = Duration::from_secs(10);

pub(crate) fn measure(rig: &Rig, rounds: u64) -> Result<()> {
    let folder = rig.folder()?;
    // These two fill up with any traffic. When they are small, what else grows can be seen.
    let flags = ["--cache-bytes=1MiB", "--deduplication-bytes=1MiB"];
    let broker = rig.start_with(folder.path(), Journal::DEFAULT, |it| it.arguments.extend(flags.map(Into::into)))?;
    let mut feed = Paced::connect(&broker, FEED_RATE)?;
    let mut watch = |what: &str, is_over: &(dyn Fn(Duration) -> bool + Sync)| {
        let began = Instant::now();
        let latency = rig.generate(|| feed.run_until(|| is_over(began.elapsed()), &rig.control))?.latency;
        let (memory, descriptors) = (resident_mib(&broker)?, descriptors(&broker)?);
        let (took, latency) = (began.elapsed(), percentiles(&latency));
        println!("{what:>14} {took:>6.1?}: {memory:.1} MiB, {descriptors} descriptors; the feed has {latency}");
        anyhow::Ok((memory, descriptors))
    };

    let before = watch("before", &|time| time >= CALM)?;
    let (address, share) = (broker.address(), rounds.div_ceil(WAVES * CHURNERS));
    for wave in 1..=WAVES {
        std::thread::scope(|scope| {
            let churners = Vec::from_iter((0..CHURNERS).map(|_| scope.spawn(|| churn(address, share, &rig.control))));
            let what = format!("{} rounds", wave * CHURNERS * share);
            watch(&what, &|_| churners.iter().all(|churner| churner.is_finished()))?;
            churners.into_iter().try_for_each(|churner| churner.join().expect("a churner does not panic"))
        })?;
    }
    let after = watch("after", &|time| time >= CALM)?;
    rig.generate(|| feed.finish(&rig.control))?;
    println!();
    at_most("descriptors more than before", after.1 as f64 - before.1 as f64, 0.0);
    at_most("MiB more than before", after.0 - before.0, 4.0);
    Ok(())
}

/// Each client takes its own message back, so that no backlog grows. Every other one leaves without a disconnect
/// request.
fn churn(address: SocketAddr, rounds: u64, control: &Control) -> Result<()> {
    let uri = format!("bmq://{}/churn-{:08x}", LocalBroker::DOMAIN, fastrand::u32(..));
    for round in 0..rounds {
        control.check()?;
        let mut client = Client::connect(Config::from(address).reconnect(false))?;
        let queue = client.open(&uri, QueueOptions::read_write())?;
        let guid = client.send(queue, "churn")?;
        loop {
            let message = client.receive()?;
            client.confirm(&message)?;
            if message.guid() == guid {
                break;
            }
        }
        if round % 2 == 1 {
            client.close()?;
        }
    }
    Ok(())
}

/// All but the journal's files, whose number follows the feed.
fn descriptors(broker: &LocalBroker) -> Result<usize> {
    let targets = std::fs::read_dir(format!("/proc/{}/fd", broker.process_id()))?.flatten();
    let targets = targets.filter_map(|entry| std::fs::read_link(entry.path()).ok());
    Ok(targets.filter(|target| !target.to_string_lossy().contains("/segment-")).count())
}
