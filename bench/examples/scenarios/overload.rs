//! Three nodes that are offered more than they can take, and then half of it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tickspool_bench::LocalCluster;

use crate::brokers::{GIB, at_least, at_most, resident_mib};
use crate::paced::{Paced, percentiles};
use crate::replication::{OVER_TCP, peak_rate};
use crate::rig::Rig;

const STEP: Duration = Duration::from_millis(250);
const CALM: Duration = Duration::from_secs(5);
/// The offered backlog has cleared once all that was due this long ago has its ACK.
const CLEARED_LAG: Duration = Duration::from_millis(100);
/// Latency is normal once a step's median is within this many times that before the overload.
const NORMAL_RATIO: u32 = 2;

pub(crate) fn measure(rig: &Rig, duration: Duration) -> Result<()> {
    let capacity = peak_rate(rig, OVER_TCP)?;
    println!("{OVER_TCP} take {capacity:.0} messages a second\n");
    let folder = rig.folder()?;
    let cluster = rig.start_cluster(folder.path(), OVER_TCP, 4 * GIB)?;
    let before = cluster.status(0)?;
    rig.generate(|| {
        let mut feed = Paced::connect(&cluster.nodes()[0], capacity / 2.0)?;
        feed.run_for(CALM, &rig.control)?;
        let normal = feed.run_for(CALM, &rig.control)?.latency;
        println!("at 50%: {}; {:.0?} MiB resident", percentiles(&normal), memory(&cluster)?);
        feed.set_rate(capacity * 1.5);
        overload(rig, &cluster, &mut feed, duration)?;
        feed.set_rate(capacity / 2.0);
        recover(rig, &mut feed, normal.percentile(50.0), duration * 10)?;
        feed.finish(&rig.control)
    })?;
    at_most("elections", cluster.status(0)?.elections_since(&before) as f64, 0.0);
    Ok(())
}

fn overload(rig: &Rig, cluster: &LocalCluster, feed: &mut Paced, duration: Duration) -> Result<()> {
    const PARTS: u32 = 6;
    let (mut totals, mut pushed_back) = (Vec::new(), 0);
    for part in 1..=PARTS {
        let stretch = feed.run_for(duration / PARTS, &rig.control)?;
        let (rate, memory) = (stretch.latency.count() as f64 / (duration / PARTS).as_secs_f64(), memory(cluster)?);
        println!(
            "at 150% for {:.0?}: {rate:.0} delivered a second, ACKs {:.1?} behind; {memory:.0?} MiB resident",
            duration * part / PARTS,
            feed.ack_lag()
        );
        totals.push(memory.iter().sum::<f64>());
        pushed_back += u32::from(stretch.was_pushed_back);
    }
    at_least("sixths of the overload in which the client reported that it was full", pushed_back.into(), 1.0);
    at_most("memory at the end of the overload, over that halfway", totals[5] / totals[2], 1.1);
    Ok(())
}

fn recover(rig: &Rig, feed: &mut Paced, normal_median: Duration, timeout: Duration) -> Result<()> {
    let eased = Instant::now();
    let mut step = |is_over: &dyn Fn(&Paced, Option<Duration>) -> bool| loop {
        ensure!(eased.elapsed() < timeout, "the nodes have not recovered after {timeout:?}");
        let latency = feed.run_for(STEP, &rig.control)?.latency;
        if is_over(feed, (latency.count() > 0).then(|| latency.percentile(50.0))) {
            return Ok(eased.elapsed());
        }
    };
    let cleared = step(&|feed, _| feed.ack_lag() < CLEARED_LAG)?;
    let recovered = step(&|_, median| median.is_some_and(|median| median <= normal_median * NORMAL_RATIO))?;
    println!("at 50% again, the offered backlog cleared after {cleared:.1?}");
    at_most("seconds from then until latency was normal", (recovered - cleared).as_secs_f64(), 5.0);
    println!("in the next {CALM:?}: {}", percentiles(&feed.run_for(CALM, &rig.control)?.latency));
    Ok(())
}

fn memory(cluster: &LocalCluster) -> Result<Vec<f64>> {
    cluster.nodes().iter().map(resident_mib).collect()
}
