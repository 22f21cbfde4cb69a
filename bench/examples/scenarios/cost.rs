//! The broker's CPU time for each message, which should not grow with what else it holds.

use std::time::Duration;

use anyhow::{Context, Result};
use tickspool_bench::{Clients, LocalBroker, Rate, Workload};
use tickspool_client::Subscription;

use crate::backlog_clients::{self, Consumer, Producer};
use crate::brokers::{Journal, at_most, median};
use crate::rig::Rig;

/// How many messages are timed behind the unmatched ones.
const MATCHED_MESSAGES: u64 = 3_000_000;

pub(crate) fn queues(rig: &Rig, rounds: u32, duration: Duration) -> Result<()> {
    compare("queues", [1_000, 10_000], rounds, 1.4, |queues| {
        let mut workload = Workload::default();
        (workload.rate, workload.queues, workload.duration) = (Rate::Max, queues as usize, duration);
        let folder = rig.folder()?;
        let broker = rig.start(folder.path(), Journal::DEFAULT)?;
        let outcome = rig.run(&workload, &mut Clients::connect_local(&broker, &workload, &rig.control)?)?;
        outcome.server_cpu_ns_per_message().context("no message was measured")
    })
}

pub(crate) fn unmatched(rig: &Rig, rounds: u32) -> Result<()> {
    compare("unmatched messages", [100_000, 1_000_000], rounds, 1.5, |unmatched| {
        let folder = rig.folder()?;
        let broker = rig.start(folder.path(), Journal::DEFAULT)?;
        rig.generate(|| cost_behind(rig, &broker, unmatched))
    })
}

/// Every other message is wanted, so each that stays behind is a range of its own, which is the costliest way to hold
/// it.
fn cost_behind(rig: &Rig, broker: &LocalBroker, unmatched: u64) -> Result<f64> {
    let mut producer = Producer::connect(broker, 1)?;
    let mut consumer = Consumer::connect(broker, 1, Subscription::matching("wanted"), 2)?;
    let mut pass = |posted: u64, wanted: u64| {
        let post = |producer: &mut Producer, number: u64| {
            let is_wanted = number.is_multiple_of(2) || number >= 2 * unmatched;
            producer.post(&[("wanted", is_wanted.into())])
        };
        backlog_clients::spin(&rig.control, || {
            let (posting, has_received) = (producer.advance(posted, post)?, consumer.poll(usize::MAX)?);
            Ok((posting.is_some() || consumer.received < wanted).then_some(has_received || posting == Some(true)))
        })?;
        consumer.stride = 1;
        broker.cpu_time().context("cannot read the broker's CPU time")
    };
    let before = pass(2 * unmatched, unmatched)?;
    let after = pass(2 * unmatched + MATCHED_MESSAGES, unmatched + MATCHED_MESSAGES)?;
    Ok((after - before).as_nanos() as f64 / MATCHED_MESSAGES as f64)
}

/// Measures both sizes in each round, so that a change in the machine's speed touches both.
fn compare(
    what: &str,
    [few, many]: [u64; 2],
    rounds: u32,
    target: f64,
    cost_ns: impl Fn(u64) -> Result<f64>,
) -> Result<()> {
    let mut ratios = Vec::new();
    for _ in 0..rounds {
        let (low, high) = (cost_ns(few)?, cost_ns(many)?);
        println!("{low:.0} ns a message with {few} {what}, {high:.0} ns with {many}");
        ratios.push(high / low);
    }
    at_most("\nmedian ratio", median(ratios), target);
    Ok(())
}
