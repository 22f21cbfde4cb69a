//! The broker's CPU time for each message of a feed, with 10 listeners that have a symbol each and with 1,000.

use anyhow::{Context, Result, ensure};
use tickspool_client::{QueueOptions, Subscription};

use super::clients::{self, DOMAIN, Symbols};
use crate::backlog_clients::{self, Producer};
use crate::brokers::{Journal, at_most, median};
use crate::rig::Rig;

const MESSAGES: u64 = 4_000_000;
const KEYS: u64 = 10_000;
const LISTENERS: [u64; 2] = [10, 1000];
/// The producer stays within this many messages of the listeners.
const BACKLOG_MAX: u64 = 65_536;

pub(crate) fn listeners(rig: &Rig, rounds: u32) -> Result<()> {
    for (what, is_all_wanted) in [("on a feed of 10,000 symbols", false), ("when every message has a listener", true)] {
        let mut ratios = Vec::new();
        for _ in 0..rounds {
            let [few, many] =
                LISTENERS.map(|listeners| cost(rig, listeners, if is_all_wanted { listeners } else { KEYS }));
            let (few, many) = (few?, many?);
            println!("{few:.0} ns a message with 10 listeners, {many:.0} ns with 1,000");
            ratios.push(many / few);
        }
        at_most(&format!("median ratio {what}"), median(ratios), 2.0);
        println!();
    }
    Ok(())
}

/// Each listener has a connection of its own.
fn cost(rig: &Rig, listeners: u64, keys: u64) -> Result<f64> {
    let (folder, symbols) = (rig.folder()?, Symbols::new(keys));
    let broker = clients::start(rig, folder.path(), Journal::DEFAULT)?;
    let cpu_time = || broker.cpu_time().context("cannot read the broker's CPU time");
    rig.generate(|| {
        let connect = |number| {
            let filter = Subscription::matching(format!("sym == {:?}", symbols.of(number)));
            Ok(backlog_clients::open(&broker, DOMAIN, 1, &QueueOptions::reader().subscribe(filter))?.0)
        };
        let mut clients = (0..listeners).map(connect).collect::<Result<Vec<_>>>()?;
        let (mut producer, mut received, mut turn) = (Producer::connect_to(&broker, DOMAIN, 1)?, 0, 0);
        let (wanted, before) = (MESSAGES / keys * listeners, cpu_time()?);
        backlog_clients::spin(&rig.control, || {
            let total = MESSAGES.min(received * keys / listeners + BACKLOG_MAX);
            let mut has_moved = producer.advance(total, |it, number| symbols.post(it, number))? == Some(true);
            // A few at a time, so that the producer is served as often among many listeners as among few.
            for _ in 0..LISTENERS[0] {
                turn = (turn + 1) % clients.len();
                has_moved |= clients[turn].poll()?;
                while let Some(message) = clients[turn].next_message().transpose()? {
                    let symbol = message.properties().get("sym").and_then(|value| value.as_str());
                    ensure!(symbol == Some(symbols.of(turn as u64)), "a listener got another's symbol");
                    received += 1;
                }
            }
            Ok((received < wanted || producer.acked < MESSAGES).then_some(has_moved))
        })?;
        Ok((cpu_time()? - before).as_nanos() as f64 / MESSAGES as f64)
    })
}
