//! The broker's CPU time for each message of a feed, with 10 listeners that have a symbol each and with 1,000.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tickspool_client::{QueueOptions, Subscription};

use super::clients::{self, DOMAIN, Symbols};
use crate::backlog_clients::{self, Producer};
use crate::brokers::{Journal, at_most, median};
use crate::rig::Rig;

/// The producer stays within this many messages of the listeners.
const BACKLOG_MAX: u64 = 65_536;

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    messages: u64,
    per_second: f64,
    /// Otherwise only ten of the listeners' symbols are posted, so as many sockets are written to either way.
    wakes_all: bool,
}

const LOADS: [Load; 3] = [
    Load { name: "at 50,000 a second", messages: 150_000, per_second: 5e4, wakes_all: true },
    Load { name: "at the highest rate", messages: 2_000_000, per_second: 1e9, wakes_all: true },
    Load { name: "at the highest rate, in ten symbols", messages: 4_000_000, per_second: 1e9, wakes_all: false },
];

pub(crate) fn listeners(rig: &Rig, rounds: u32) -> Result<()> {
    for load in LOADS {
        let mut ratios = Vec::new();
        for _ in 0..rounds {
            let (few, many) = (cost(rig, 10, load)?, cost(rig, 1000, load)?);
            println!("{few:.0} ns a message with 10 listeners, {many:.0} ns with 1,000");
            ratios.push(many / few);
        }
        at_most(&format!("median ratio {}", load.name), median(ratios), 2.0);
        println!();
    }
    Ok(())
}

/// Each listener has a connection of its own, and each message is for one of them.
fn cost(rig: &Rig, listeners: u64, Load { messages, per_second, wakes_all, .. }: Load) -> Result<f64> {
    let (folder, symbols, busy) = (rig.folder()?, Symbols::new(listeners), if wakes_all { listeners } else { 10 });
    let broker = clients::start(rig, folder.path(), Journal::DEFAULT)?;
    let cpu_time = || broker.cpu_time().context("cannot read the broker's CPU time");
    rig.generate(|| {
        let connect = |number| {
            let filter = Subscription::matching(format!("sym == {:?}", symbols.of(number)));
            Ok(backlog_clients::open(&broker, DOMAIN, 1, &QueueOptions::reader().subscribe(filter))?.0)
        };
        let mut clients = (0..listeners).map(connect).collect::<Result<Vec<_>>>()?;
        let (mut producer, mut received) = (Producer::connect_to(&broker, DOMAIN, 1)?, 0);
        let (began, before) = (Instant::now(), cpu_time()?);
        backlog_clients::spin(&rig.control, || {
            let due = ((began.elapsed().as_secs_f64() * per_second) as u64).min(messages).min(received + BACKLOG_MAX);
            let mut has_moved = producer.advance(due, |it, number| symbols.post(it, number % busy))? == Some(true);
            // Only the listener of the next message is read, so the generator's work does not grow with the others.
            for _ in 0..(producer.acked - received).min(1024) {
                let client = &mut clients[(received % busy) as usize];
                let mut message = client.next_message();
                if message.is_none() && client.poll()? {
                    message = client.next_message();
                }
                let Some(message) = message.transpose()? else { break };
                ensure!(message.payload().starts_with(&received.to_le_bytes()), "a listener got another's message");
                (received, has_moved) = (received + 1, true);
            }
            Ok((received < messages).then_some(has_moved))
        })?;
        Ok((cpu_time()? - before).as_nanos() as f64 / messages as f64)
    })
}
