//! What deduplication costs as a domain's history fills with keys and with producers.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tickspool_bench::LocalBroker;
use tickspool_client::{Post, QueueOptions};

use crate::backlog_clients::{self, PAYLOAD_BYTES, Producer};
use crate::brokers::{Journal, at_most, process_counter};
use crate::rig::Rig;

const MILLION: u64 = 1_000_000;
const KEYED_MILLIONS: u64 = 5;
const IN_FLIGHT_MAX: usize = 8192;
/// This many connections each post to this many queues, which makes a million pairs.
const CROWD: usize = 1000;

pub(crate) fn measure(rig: &Rig) -> Result<()> {
    let folder = rig.folder()?;
    // A small cache fills at once, so that the memory which grows is the history's.
    let small_cache = |options: &mut tickspool_bench::ServeOptions| options.arguments.push("--cache-bytes=1MiB".into());
    let broker = rig.start_with(folder.path(), Journal::DEFAULT, small_cache)?;
    let resident_bytes = || process_counter(&broker, "status", "VmRSS").map(|kib| kib as f64 * 1024.0);
    let plain_cost = || cost(&broker, 3 * MILLION, || Producer::connect(&broker, 1)?.fill(3 * MILLION, &rig.control));

    rig.generate(|| {
        let (plain_before, resident_before) = (plain_cost()?, resident_bytes()?);
        let mut keyed = Vec::new();
        for million in 0..KEYED_MILLIONS {
            let keys = million * MILLION..(million + 1) * MILLION;
            keyed.push(cost(&broker, MILLION, || post_keys(rig, &broker, keys, false))?);
        }
        let bytes_each = (resident_bytes()? - resident_before) / (KEYED_MILLIONS * MILLION) as f64;
        post_keys(rig, &broker, 0..KEYED_MILLIONS * MILLION, true)?;
        println!("ns for each keyed post, by the million: {keyed:.0?}; each was then found to be a duplicate");
        at_most("the last million over the first", keyed[keyed.len() - 1] / keyed[0], 1.5);
        println!("bytes of memory for each key: {bytes_each:.1}\n");

        let mut paired = Vec::new();
        for _ in 0..4 {
            paired.push(cost(&broker, MILLION / 4, || {
                (0..CROWD / 4).try_for_each(|_| post_to_each_queue(rig, &broker))
            })?);
        }
        println!("ns to open a queue and post as a new producer, by the quarter million: {paired:.0?}");
        at_most("the last quarter over the first", paired[3] / paired[0], 1.5);

        let plain_after = plain_cost()?;
        println!("\nns for each plain post: {plain_before:.0} at first, {plain_after:.0} beside all that history");
        at_most("the second over the first", plain_after / plain_before, 1.5);
        Ok(())
    })
}

/// The broker's CPU time for each of the `count` messages that `work` posts, in nanoseconds.
fn cost(broker: &LocalBroker, count: u64, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let cpu_time = || broker.cpu_time().context("cannot read the broker's CPU time");
    let before = cpu_time()?;
    work()?;
    Ok((cpu_time()? - before).as_nanos() as f64 / count as f64)
}

fn post_keys(rig: &Rig, broker: &LocalBroker, mut keys: Range<u64>, are_repeats: bool) -> Result<()> {
    // The keys have a queue to themselves, after those of the crowd.
    let (mut client, queues) = backlog_clients::open(broker, LocalBroker::DOMAIN, CROWD + 1, &QueueOptions::writer())?;
    backlog_clients::spin(&rig.control, || {
        for key in keys.by_ref().take(IN_FLIGHT_MAX - client.unacked()) {
            client.post(queues[CROWD], Post::new(&[b'.'; PAYLOAD_BYTES]).key(key.to_le_bytes()))?;
        }
        let has_moved = client.poll()?;
        while let Some(ack) = client.next_ack() {
            ack.result()?;
            ensure!(ack.is_duplicate() == are_repeats, "the broker misjudged a key");
        }
        Ok((!keys.is_empty() || client.unacked() > 0).then_some(has_moved))
    })?;
    Ok(client.close()?)
}

fn post_to_each_queue(rig: &Rig, broker: &LocalBroker) -> Result<()> {
    Producer::connect(broker, CROWD)?.fill(CROWD as u64, &rig.control)
}
