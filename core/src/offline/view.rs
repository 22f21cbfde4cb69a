//! A read-only look at a store's queues and messages.

use std::ops::RangeInclusive;

use tickspool_wire::admin::Retained;

use super::checksums::is_intact;
use crate::catalog::Binding;
use crate::domain::Mode;
use crate::id::{Epoch, QueueId, Sequence, Timestamp};
use crate::record;
use crate::record::batch::{Message, Stamp};
use crate::record::codec::Malformed;
use crate::request::BatchAddress;
use crate::store::queue::{Queue, Usage, count_of, only};
use crate::store::{Store, StoreLimits};

/// What one queue holds.
#[derive(Clone, Debug)]
pub struct QueueSummary {
    /// Its id on its partition.
    pub id: QueueId,
    /// Its URI.
    pub uri: String,
    /// Its domain's mode.
    pub mode: Mode,
    /// Whether its messages go to the journal at all.
    pub is_journaled: bool,
    /// Its pending messages.
    pub usage: Usage,
    /// The oldest of them, and when it arrived.
    pub oldest: Option<(Sequence, Timestamp)>,
    /// The sequence that its next message gets.
    pub next: Sequence,
    /// Each app, with the number of messages that it has yet to confirm.
    pub pending: Vec<(String, u64)>,
    /// The poison messages that have not reached their destination.
    pub dead_letters: usize,
    /// What a replay can read, if its domain has retention.
    pub retained: Option<Retained>,
    /// Its keys and their bytes, if it keeps last values on disk.
    pub last_values: Option<Usage>,
}

/// A message that is pending, retained or a last value.
#[derive(Clone, Copy)]
pub struct StoredMessage<'a> {
    /// Its place in its queue.
    pub sequence: Sequence,
    /// The epoch of that sequence.
    pub epoch: Epoch,
    /// When the broker took it.
    pub arrival: Timestamp,
    /// The message.
    pub message: Message<'a>,
    /// Whether a replay can read it.
    pub is_retained: bool,
    /// Whether it is known to be its key's last value. Only [`Store::last_values_of`] knows.
    pub is_last_value: bool,
    queue: &'a Queue,
}

impl<'a> StoredMessage<'a> {
    /// Each app that has yet to confirm it, with the deliveries to that app that have failed.
    pub fn pending(&self) -> impl Iterator<Item = (&'a str, u8)> {
        let apps = self.queue.settings().apps.iter().zip(&self.queue.apps);
        let waiting = apps.filter(|(_, state)| state.pending.contains(&self.sequence));
        waiting.map(|(app, state)| (app.name.as_str(), state.failures(self.sequence)))
    }
}

/// The names and the users in a catalog.
#[derive(Clone, Debug, Default)]
pub struct CatalogSummary {
    /// Each domain, alias and removed name, in order.
    pub names: Vec<(String, Binding)>,
    /// In order.
    pub users: Vec<String>,
}

impl Store {
    /// An empty store that caches no message, for a tool that reads each message at most once.
    pub fn without_cache() -> Self {
        Self::new(StoreLimits { cache_bytes_max: 0, history_bytes_max: 1 << 20 })
    }

    /// What the catalog holds, if this is its partition.
    pub fn catalog_summary(&self) -> CatalogSummary {
        CatalogSummary {
            names: self.catalog.names().map(|(name, binding)| (name.clone(), binding.clone())).collect(),
            users: self.users().iter().map(|(name, _)| name.clone()).collect(),
        }
    }

    /// Every queue, in order of URI.
    pub fn summaries(&self) -> Vec<QueueSummary> {
        let mut summaries: Vec<_> = self.queues.values().map(|queue| summary(queue)).collect();
        summaries.sort_by(|a, b| a.uri.cmp(&b.uri));
        summaries
    }

    /// A queue's pending batches in order, each with the time at which it arrived.
    pub fn batches_of(&self, queue: QueueId) -> impl Iterator<Item = (BatchAddress, Timestamp)> {
        let runs = self.queues.get(&queue).into_iter().flat_map(|queue| queue.runs.iter_from(Sequence::FIRST));
        runs.map(move |run| (run.address(queue), run.arrival))
    }

    /// A queue's stretches of retained batches in order, each with the times at which they arrived.
    pub fn retained_of(&self, queue: QueueId) -> impl Iterator<Item = (BatchAddress, RangeInclusive<Timestamp>)> {
        let archive = self.queues.get(&queue).and_then(|queue| queue.archive.as_ref());
        let extents = archive.into_iter().flat_map(|archive| archive.extents_from(Sequence::FIRST));
        extents.map(move |extent| (extent.address(queue), extent.first_arrival..=extent.last_arrival))
    }

    /// A queue's last values, oldest first.
    pub fn last_values_of(&self, queue: QueueId) -> Vec<StoredMessage<'_>> {
        let Some((queue, values)) = self.queues.get(&queue).zip(self.last_values.get(&queue)) else {
            return Vec::new();
        };
        let mut values = Vec::from_iter(values.iter().map(|value| {
            let (sequence, epoch, arrival, message) = (value.sequence, value.epoch, value.arrival, value.message());
            StoredMessage { sequence, epoch, arrival, message, is_retained: false, is_last_value: true, queue }
        }));
        values.sort_unstable_by_key(|value| value.sequence);
        values
    }

    /// The messages that `address` is kept for: those of a batch that are pending, or those of a stretch that are
    /// retained. For a stretch, `bytes` are what [`BatchAddress::extract`] gives.
    ///
    /// # Errors
    /// A batch fails its checksum, or a message its producer's CRC.
    pub fn messages_in<'a>(
        &'a self,
        address: BatchAddress,
        bytes: &'a [u8],
    ) -> Result<impl Iterator<Item = StoredMessage<'a>>, Malformed> {
        if address.extent.is_none() {
            address.verify(bytes)?;
        }
        let queue = self.queues.get(&address.queue).ok_or(Malformed("a batch of no queue"))?;
        if !record::batches(bytes).flat_map(|(_, batch)| batch.messages()).all(|message| is_intact(&message)) {
            return Err(Malformed("a message that fails its producer's CRC"));
        }
        let all = record::batches(bytes).flat_map(move |(_, batch)| {
            let Stamp { first, epoch, arrival, .. } = batch.stamp();
            (first.0..).map(Sequence).zip(batch.messages()).map(move |(sequence, message)| {
                let is_retained = queue.archive.as_ref().is_some_and(|archive| sequence >= archive.floor());
                StoredMessage { sequence, epoch, arrival, message, is_retained, is_last_value: false, queue }
            })
        });
        Ok(all.filter(move |stored| match address.extent {
            Some(_) => stored.is_retained,
            None => queue.first_wanted(&only(stored.sequence)).is_some(),
        }))
    }
}

fn summary(queue: &Queue) -> QueueSummary {
    let apps = queue.settings().apps.iter().zip(&queue.apps);
    let oldest = queue.runs.first().and_then(|run| Some((queue.first_wanted(&run.sequences())?.start, run.arrival)));
    QueueSummary {
        id: queue.id,
        uri: queue.uri(),
        mode: queue.settings().mode,
        is_journaled: queue.settings().is_journaled(),
        usage: queue.usage,
        oldest,
        next: queue.next,
        pending: apps.map(|(app, state)| (app.name.clone(), count_of(&state.pending))).collect(),
        dead_letters: queue.outbox.len(),
        retained: queue.archive.as_ref().map(|archive| archive.summary()),
        last_values: (queue.settings().keeps_last_values && queue.settings().is_journaled())
            .then_some(queue.values_usage),
    }
}
