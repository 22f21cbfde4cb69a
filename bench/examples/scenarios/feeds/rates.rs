//! The highest rates of a stored feed: live, as a replay, and as a snapshot.

use std::time::Instant;

use anyhow::Result;
use tickspool_bench::{LocalBroker, on_core};
use tickspool_client::{QueueOptions, Start, Subscription};

use super::clients::{self, DOMAIN, Replay, Symbols};
use super::rivals::Rivals;
use crate::backlog_clients::{self, Consumer, Producer};
use crate::brokers::{Journal, at_least, median};
use crate::rig::Rig;

const KEYS: u64 = 10_000;
const LIVE_MESSAGES: u64 = 8_000_000;
/// The producer stays within this many messages of its reader, so that the rate is one that can be sustained.
const BACKLOG_MAX: u64 = 32_768;
const REPLAY_MESSAGES: u64 = 10_000_000;
const SNAPSHOT_KEYS: u64 = 1_000_000;

/// Both kinds of run post the same messages, key included.
pub(crate) fn posting(rig: &Rig, rounds: u32) -> Result<()> {
    let mut ratios = Vec::new();
    for _ in 0..rounds {
        let queue = live_rate(rig, LocalBroker::DOMAIN, |broker| {
            let mut consumer = Consumer::connect(broker, 1, Subscription::all(), 1)?;
            Ok(move || Ok((consumer.poll(usize::MAX)?, consumer.received)))
        })?;
        let feed = live_rate(rig, DOMAIN, |broker| {
            let mut listener = Replay::open(broker, &QueueOptions::reader())?;
            Ok(move || Ok((listener.poll(usize::MAX)?, listener.received)))
        })?;
        println!("{queue:.0} messages a second through a priority queue, {feed:.0} through a feed of {KEYS} keys");
        ratios.push(feed / queue);
    }
    at_least("\nmedian ratio", median(ratios), 0.8);
    Ok(())
}

/// `connect` makes the reader's turn, which gives whether anything moved and how many messages it has had.
fn live_rate<Turn: FnMut() -> Result<(bool, u64)>>(
    rig: &Rig,
    domain: &str,
    connect: impl FnOnce(&LocalBroker) -> Result<Turn> + Send,
) -> Result<f64> {
    let (folder, symbols) = (rig.folder()?, Symbols::new(KEYS));
    let broker = clients::start(rig, folder.path(), Journal::DEFAULT)?;
    rig.generate(|| {
        let (mut producer, mut read, mut received) = (Producer::connect_to(&broker, domain, 1)?, connect(&broker)?, 0);
        rate(LIVE_MESSAGES, || {
            backlog_clients::spin(&rig.control, || {
                let total = LIVE_MESSAGES.min(received + BACKLOG_MAX);
                let has_posted = producer.advance(total, |it, number| symbols.post(it, number))? == Some(true);
                let has_received;
                (has_received, received) = read()?;
                Ok((received < LIVE_MESSAGES).then_some(has_posted || has_received))
            })
        })
    })
}

/// A replay never uses the broker's cache, and the journal is read with O_DIRECT, so every byte comes from the disk.
pub(crate) fn replay(rig: &Rig, rounds: u32, with_rivals: bool) -> Result<()> {
    on_core(rig.options.cores.first(), || Ok(replay_here(rig, rounds, with_rivals)))?
}

fn replay_here(rig: &Rig, rounds: u32, with_rivals: bool) -> Result<()> {
    let mut rivals = with_rivals.then(|| Rivals::start(rig)).transpose()?;
    let mut ratios = [const { Vec::new() }; 3];
    for _ in 0..rounds {
        let (posting, replaying) = fill_and_read(rig, REPLAY_MESSAGES, KEYS, Start::Oldest)?;
        let (_, snapshot) = fill_and_read(rig, SNAPSHOT_KEYS, SNAPSHOT_KEYS, Start::LastValues)?;
        print!(
            "messages a second: {posting:.0} posted with no reader, {replaying:.0} replayed, {snapshot:.0} in a snapshot"
        );
        ratios[0].push(replaying / posting);
        ratios[1].push(snapshot / replaying);
        if let Some(rivals) = &mut rivals {
            let (redis, jetstream) = rivals.replay_rates(rig)?;
            print!(", {redis:.0} by Redis's XRANGE, {jetstream:.0} from JetStream");
            ratios[2].push(replaying / redis.max(jetstream));
        }
        println!();
    }
    println!("\nmedian ratios:");
    let targets = [("replay over posting", 3.0), ("snapshot over replay", 1.0), ("replay over the faster rival", 10.0)];
    let measured = targets.into_iter().zip(ratios).filter(|(_, ratios)| !ratios.is_empty());
    measured.for_each(|((what, target), ratios)| at_least(what, median(ratios), target));
    Ok(())
}

/// Returns the rates of both.
fn fill_and_read(rig: &Rig, messages: u64, keys: u64, start: Start) -> Result<(f64, f64)> {
    let folder = rig.folder()?;
    let broker = clients::start(rig, folder.path(), Journal::DEFAULT)?;
    let posting = rate(messages, || clients::fill(rig, &broker, messages, keys, 1))?;
    // The journal is quiet again once it has prepared its next segments.
    std::thread::sleep(std::time::Duration::from_secs(3));
    let reading = rig.generate(|| rate(messages, || Replay::from(&broker, start)?.finish(messages, &rig.control)))?;
    Ok((posting, reading))
}

fn rate(messages: u64, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    work().map(|()| messages as f64 / began.elapsed().as_secs_f64())
}
