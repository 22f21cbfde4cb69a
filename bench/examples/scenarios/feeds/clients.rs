//! A broker with a domain like `local.feed`, and the clients that fill and read it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tickspool_bench::{Control, LocalBroker};
use tickspool_client::{FeedEvent, PollClient, QueueOptions, Start, Until, Update};

use crate::backlog_clients::{self, PAYLOAD_BYTES, Producer};
use crate::brokers::Journal;
use crate::rig::Rig;

pub(super) const DOMAIN: &str = "feed";

/// Starts a broker that has the feed's domain beside its priority one.
pub(crate) fn start(rig: &Rig, folder: &Path, journal: Journal) -> Result<LocalBroker> {
    let limits = json!({ "messages": 1u64 << 32, "bytes": 1u64 << 40 });
    let parameters = json!({
        "mode": { "broadcast": {} },
        "storage": { "config": { "fileBacked": {} }, "queueLimits": limits, "domainLimits": limits },
        "consistency": { "strong": {} },
        "retention": {},
        "key": "sym",
        "lastValue": true,
    });
    fs::create_dir_all(folder.join("domains"))?;
    fs::write(
        folder.join(format!("domains/{DOMAIN}.json")),
        json!({ "definition": { "parameters": parameters } }).to_string(),
    )?;
    rig.start(folder, journal)
}

pub(super) struct Symbols(Vec<String>);

impl Symbols {
    pub(super) fn new(count: u64) -> Self {
        Self((0..count).map(|key| format!("S{key:06}.L")).collect())
    }

    /// The symbols come in a scattered order, as on a real feed. The factor is a prime, so each has its turn.
    pub(super) fn of(&self, number: u64) -> &str {
        &self.0[(number * 7919 % self.0.len() as u64) as usize]
    }

    pub(super) fn post(&self, producer: &mut Producer, number: u64) -> Result<()> {
        producer.post(&[("sym", self.of(number).into())])
    }
}

/// Posts `messages` with `keys` symbols to `queues` of the feed's in turn, as fast as they are ACKed.
pub(crate) fn fill(rig: &Rig, broker: &LocalBroker, messages: u64, keys: u64, queues: usize) -> Result<()> {
    let (symbols, mut producer) = (Symbols::new(keys), Producer::connect_to(broker, DOMAIN, queues)?);
    rig.generate(|| {
        backlog_clients::spin(&rig.control, || producer.advance(messages, |it, number| symbols.post(it, number)))
    })
}

/// Reads the feed's first queue, and fails unless each message is the one that was posted with its sequence.
pub(crate) struct Replay {
    client: PollClient,
    pub(crate) received: u64,
    pub(crate) has_ended: bool,
    /// The sequence of the last message outside a snapshot.
    pub(super) last: Option<u64>,
}

impl Replay {
    pub(crate) fn from(broker: &LocalBroker, start: Start) -> Result<Self> {
        Self::open(broker, &QueueOptions::reader().start(start).until(Until::Now))
    }

    pub(super) fn open(broker: &LocalBroker, options: &QueueOptions) -> Result<Self> {
        let (client, _) = backlog_clients::open(broker, DOMAIN, 1, options)?;
        Ok(Self { client, received: 0, has_ended: false, last: None })
    }

    /// Keeps each read of its socket short, for a reader that shares its thread with clients that are being timed.
    pub(crate) fn in_short_reads(self) -> Result<Self> {
        let socket = self.client.descriptor().context("the reader is not connected")?;
        rustix::net::sockopt::set_socket_recv_buffer_size(socket, 32 << 10)?;
        Ok(self)
    }

    /// Takes up to `messages_max` that have arrived, or else reads more. Returns whether anything moved.
    pub(crate) fn poll(&mut self, messages_max: usize) -> Result<bool> {
        for taken in 0..messages_max {
            match self.client.next_update().transpose()? {
                None => return Ok(self.client.poll()? || taken > 0),
                Some(Update::Event(_, FeedEvent::End)) => self.has_ended = true,
                Some(Update::Event(_, lost @ FeedEvent::Lost { .. })) => bail!("a reader was overtaken: {lost:?}"),
                Some(Update::Event(..)) => {}
                Some(Update::Message(message)) => {
                    let (payload, sequence) = (message.payload(), message.position().map_or(0, |it| it.sequence));
                    let is_right = payload.len() == PAYLOAD_BYTES && payload.starts_with(&(sequence - 1).to_le_bytes());
                    let is_next =
                        message.is_snapshot() || self.last.replace(sequence).is_none_or(|last| last + 1 == sequence);
                    ensure!(is_right && is_next, "message {sequence} of the feed is wrong or out of order");
                    self.received += 1;
                }
            }
        }
        Ok(true)
    }

    /// Reads to the end, which must come after `expected` messages.
    pub(super) fn finish(mut self, expected: u64, control: &Control) -> Result<()> {
        backlog_clients::spin(control, || (!self.has_ended).then(|| self.poll(usize::MAX)).transpose())?;
        ensure!(self.received == expected, "a replay gave {} messages in place of {expected}", self.received);
        Ok(())
    }
}
