//! The highest rate of eight competing workers, with order by key and without it.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tickspool_bench::LocalBroker;
use tickspool_client::{PollClient, QueueOptions, Subscription, Value};

use crate::backlog_clients::{self, Producer};
use crate::brokers::{Journal, at_least, median};
use crate::rig::Rig;

const WORKERS: usize = 8;
const KEYS: u64 = 10_000;
const WINDOW: u64 = 1024;
/// The producer stays within this many messages of the workers, so that the rate is one that can be sustained.
const BACKLOG_MAX: u64 = 32_768;

pub(crate) fn measure(rig: &Rig, rounds: u32, messages: u64) -> Result<()> {
    let mut ratios = Vec::new();
    for _ in 0..rounds {
        let (plain, keyed) = (rate(rig, false, messages)?, rate(rig, true, messages)?);
        ratios.push(keyed / plain);
    }
    at_least("\nmedian ratio of the rates", median(ratios), 0.7);
    Ok(())
}

/// Both kinds of run post the same messages, key included.
fn rate(rig: &Rig, orders_by_key: bool, messages: u64) -> Result<f64> {
    let folder = rig.folder()?;
    let broker = rig.start(folder.path(), Journal::DEFAULT)?;
    if orders_by_key {
        turn_order_on(rig, &broker, folder.path())?;
    }
    let symbols = Vec::from_iter((0..KEYS).map(|key| format!("S{key:04}.L")));
    let cpu_time = || broker.cpu_time().context("cannot read the broker's CPU time");
    rig.generate(|| {
        let (mut producer, mut workers) = (Producer::connect(&broker, 1)?, Workers::connect(&broker, orders_by_key)?);
        let post = |producer: &mut Producer, number: u64| {
            producer.post(&[("sym", Value::String(symbols[(number % KEYS) as usize].as_bytes()))])
        };
        let (began, cpu_before) = (Instant::now(), cpu_time()?);
        backlog_clients::spin(&rig.control, || {
            let has_posted = producer.advance(messages.min(workers.received + BACKLOG_MAX), post)? == Some(true);
            let has_received = workers.poll()?;
            Ok((workers.received < messages).then_some(has_posted || has_received))
        })?;
        let rate = messages as f64 / began.elapsed().as_secs_f64();
        let cpu_ns = (cpu_time()? - cpu_before).as_nanos() as f64 / messages as f64;
        let order = if orders_by_key { "with order by key" } else { "without it" };
        println!("{rate:.0} messages a second {order}, and {cpu_ns:.0} ns of the broker's CPU for each");
        Ok(rate)
    })
}

fn turn_order_on(rig: &Rig, broker: &LocalBroker, folder: &Path) -> Result<()> {
    let path = folder.join(format!("domains/{}.json", LocalBroker::DOMAIN));
    let mut file: serde_json::Value = serde_json::from_slice(&std::fs::read(&path)?)?;
    let parameters = &mut file["definition"]["parameters"];
    (parameters["key"], parameters["orderByKey"]) = ("sym".into(), true.into());
    std::fs::write(path, file.to_string())?;
    let mut reload = Command::new(&rig.options.program);
    let output =
        reload.args(["domain", "reload", LocalBroker::DOMAIN, "--broker", &broker.address().to_string()]).output()?;
    ensure!(output.status.success(), "the domain is not reloaded: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// They confirm what they get. Under order by key, they fail unless each key stays with one of them, in order.
struct Workers {
    clients: Vec<PollClient>,
    received: u64,
    checks_order: bool,
    /// For each key, the number of its next message, and the worker that got its last.
    expected: Vec<(u64, Option<usize>)>,
}

impl Workers {
    fn connect(broker: &LocalBroker, checks_order: bool) -> Result<Self> {
        let options = QueueOptions::reader().subscribe(Subscription::all().max_unconfirmed_messages(WINDOW));
        let clients = (0..WORKERS)
            .map(|_| Ok(backlog_clients::open(broker, LocalBroker::DOMAIN, 1, &options)?.0))
            .collect::<Result<_>>()?;
        Ok(Self { clients, received: 0, checks_order, expected: (0..KEYS).map(|first| (first, None)).collect() })
    }

    /// Returns whether anything moved.
    fn poll(&mut self) -> Result<bool> {
        let mut has_moved = false;
        for (worker, client) in self.clients.iter_mut().enumerate() {
            has_moved |= client.poll()?;
            while let Some(message) = client.next_message().transpose()? {
                let number = u64::from_le_bytes(*message.payload().first_chunk().context("a payload is cut short")?);
                let (next, owner) = &mut self.expected[(number % KEYS) as usize];
                let is_in_order = number == *next && *owner.get_or_insert(worker) == worker;
                ensure!(is_in_order || !self.checks_order, "message {number} is out of its key's order");
                *next += KEYS;
                self.received += 1;
                client.confirm(&message)?;
            }
        }
        Ok(has_moved)
    }
}
