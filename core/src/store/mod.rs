//! A partition's replicated state, which is a function of its log.
//!
//! Applying a record reads no clock and no configuration, and a record that names something unknown does nothing.
//! The leader makes each change as it decides on it, through the same functions that recovery replays it with.

pub(crate) mod archive;
pub(crate) mod checkpoint;
pub(crate) mod chunks;
mod deduplicator;
mod forgetting;
mod frames;
pub(crate) mod history;
pub(crate) mod last_values;
pub(crate) mod payloads;
pub(crate) mod queue;
pub(crate) mod relocate;
pub(crate) mod retention;
pub(crate) mod runs;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use rangemap::RangeSet;
use rustc_hash::FxHashMap;

pub(crate) use self::deduplicator::Deduplicator;
use self::forgetting::Schedule;
use self::history::{HistorySize, Room};
use self::last_values::{LastValues, VALUE_OVERHEAD_BYTES};
use self::payloads::Payloads;
use self::queue::{Queue, Usage};
use crate::catalog::{Catalog, Users};
use crate::domain::{Domain, Settings};
use crate::id::{DomainId, LogIndex, Place, QueueId, Sequence, Timestamp};
use crate::record::batch::{Batch, MESSAGE_HEADER_BYTES, Stamp};
use crate::record::codec::Malformed;
use crate::record::{self, Change, Record, Structure};

/// The memory that a partition may spend beyond its index.
#[derive(Clone, Copy, Debug)]
pub struct StoreLimits {
    /// For messages that the journal also holds.
    pub cache_bytes_max: u64,
    /// What this replica proposes for each domain's deduplication history when it leads. The log has the room in force.
    pub history_bytes_max: u64,
}

/// The queues of one partition.
#[derive(Debug)]
pub struct Store {
    /// Shared with a checkpoint that is being written, like the catalog. Whoever changes one copies it first.
    pub(crate) queues: FxHashMap<QueueId, Rc<Queue>>,
    pub(crate) catalog: Rc<Catalog>,
    /// For each queue whose domain keeps them.
    pub(crate) last_values: FxHashMap<QueueId, LastValues>,
    pub(crate) domains: BTreeMap<DomainId, DomainShare>,
    /// Ids are given out in order, so this has at most one range more than there are queues.
    pub(crate) retired: RangeSet<QueueId>,
    pub(crate) forgetting: Schedule,
    /// The queues that have given up their last retained message for room, which no record tells a leader of.
    pub(crate) shed_empty: BTreeSet<QueueId>,
    /// See [`StoreLimits::history_bytes_max`].
    pub(crate) history_bytes_proposed: u64,
    pub(crate) payloads: Payloads,
    /// The leader's time at the last entry.
    pub(crate) time: Timestamp,
}

/// A domain, and what its queues on this partition hold.
#[derive(Debug)]
pub(crate) struct DomainShare {
    pub(crate) domain: Arc<Domain>,
    pub(crate) usage: Usage,
    pub(crate) values_usage: Usage,
    /// What the batches that they retain take in the journal.
    pub(crate) retained_bytes: u64,
    pub(crate) history: HistorySize,
    /// The room for that history, once a leader has proposed it.
    pub(crate) history_bytes: Option<u64>,
}

/// Who may read a batch.
struct Kept {
    has_run: bool,
    is_feed: bool,
}

impl DomainShare {
    fn new(domain: Arc<Domain>) -> Self {
        let (usage, values_usage, history) = Default::default();
        Self { domain, usage, values_usage, retained_bytes: 0, history, history_bytes: None }
    }

    /// What counts against the domain's quota.
    pub(crate) fn charged(&self) -> Usage {
        let mut charged = self.usage;
        charged += self.values_usage;
        charged
    }

    /// A log of format 1 records no room, so this replica's own stands in until a leader has proposed one.
    fn room(&self, proposed_bytes: u64) -> Room {
        Room::of(self.history_bytes.unwrap_or(proposed_bytes))
    }
}

impl Store {
    /// A partition with nothing in it.
    pub fn new(limits: StoreLimits) -> Self {
        Self {
            queues: FxHashMap::default(),
            catalog: Rc::default(),
            last_values: FxHashMap::default(),
            domains: BTreeMap::new(),
            retired: RangeSet::new(),
            forgetting: Schedule::default(),
            shed_empty: BTreeSet::new(),
            history_bytes_proposed: limits.history_bytes_max,
            payloads: Payloads::new(limits.cache_bytes_max),
            time: Timestamp(0),
        }
    }

    /// The time of the last entry. The next leader's clock must not start below it.
    pub fn time(&self) -> Timestamp {
        self.time
    }

    /// The users, if this is the catalog's partition. A follower may have changes that are not committed yet.
    pub fn users(&self) -> &Arc<Users> {
        self.catalog.users()
    }

    /// The bytes that the journal must keep for the messages that are pending.
    pub fn live_bytes(&self) -> u64 {
        let journaled = self.domains.values().filter(|share| share.domain.settings.is_journaled());
        journaled.map(|share| share.usage.bytes + share.usage.messages * MESSAGE_HEADER_BYTES as u64).sum()
    }

    /// What the last values of all queues take in a checkpoint.
    pub(crate) fn last_values_bytes(&self) -> u64 {
        let usages = self.domains.values().map(|share| share.values_usage);
        usages.map(|usage| usage.bytes + usage.messages * VALUE_OVERHEAD_BYTES).sum()
    }

    /// Whether an in-memory queue holds a message, which a change of leader would lose.
    pub fn holds_unjournaled(&self) -> bool {
        self.domains.values().any(|share| !share.domain.settings.is_journaled() && share.charged().messages > 0)
    }

    /// Whether any stored message has outlived its TTL or its retention at `now`.
    pub fn would_expire(&self, now: Timestamp) -> bool {
        self.queues.values().any(|queue| queue.expired_below(now).or(queue.retention_floor(now)).is_some())
    }

    /// Leaves the store as its log alone would have made it.
    pub(crate) fn forget_unjournaled(&mut self) {
        let in_memory = self.queues.values().filter(|queue| !queue.settings().is_journaled());
        for id in Vec::from_iter(in_memory.map(|queue| queue.id)) {
            self.update(id, |queue, _| *queue = Queue::new(id, queue.name.clone(), Arc::clone(&queue.domain)));
            self.reset_last_values(id);
        }
        self.forgetting.retain(|id| self.queues.get(&id).is_some_and(|queue| queue.history.size().has_guids()));
        self.payloads.clear();
    }

    /// Applies an entry that is in the journal, where its bytes begin at `place`.
    ///
    /// # Errors
    /// The entry holds something that this build cannot read. The store is then of no further use.
    pub fn apply(&mut self, entry: &[u8], time: Timestamp, place: Place) -> Result<(), Malformed> {
        self.time = self.time.max(time);
        // A recovery replays hours of log without a turn in between.
        self.forget_expired_guids(self.time);
        for record in record::records(entry) {
            match record? {
                (span, Record::Put(batch)) => {
                    let stamp = batch.stamp();
                    if let Some((_, mut history, _)) = self.deduplicator(&stamp) {
                        batch.messages().for_each(|message| history.remember(message.guid));
                    }
                    self.append(&batch);
                    self.set_place(&batch, Place(place.0 + span.start as u64), entry.len() - span.start);
                }
                (_, Record::Change(queue, change)) => self.change(queue, &change),
                (_, Record::Structure(structure)) => self.restructure(structure),
            }
        }
        Ok(())
    }

    /// Notes where the journal put an entry that the leader has already applied, and caches its batches. Those of
    /// queues that can be read as feeds go to `to_feed` too.
    pub(crate) fn locate(
        &mut self,
        entry: &Bytes,
        index: LogIndex,
        time: Timestamp,
        place: Place,
        mut to_feed: impl FnMut(QueueId, &Bytes),
    ) {
        self.time = time;
        let mut charged = 0;
        for (span, batch) in record::batches(entry) {
            let (stamp, bytes) = (batch.stamp(), entry.slice(span.clone()));
            let Some(Kept { has_run, is_feed }) =
                self.set_place(&batch, Place(place.0 + span.start as u64), entry.len() - span.start)
            else {
                continue;
            };
            if is_feed {
                to_feed(stamp.queue, &bytes);
            }
            if has_run {
                let cost = (span.end - std::mem::replace(&mut charged, span.end)) as u64;
                self.payloads.cache_appended((stamp.queue, stamp.first), bytes, cost, index);
            }
        }
    }

    /// The settings of the batch's queue, its history and its last values.
    pub(crate) fn deduplicator(&mut self, stamp: &Stamp) -> Option<(&Settings, Deduplicator<'_>, Option<&LastValues>)> {
        let Queue { domain, history, .. } = Rc::make_mut(self.queues.get_mut(&stamp.queue)?);
        let share = self.domains.get_mut(&domain.id)?;
        let room = share.room(self.history_bytes_proposed);
        let values = domain.settings.keeps_last_values.then(|| self.last_values.get(&stamp.queue)).flatten();
        let history = Deduplicator::new(stamp, history, &mut share.history, room, &mut self.forgetting);
        Some((&domain.settings, history, values))
    }

    pub(crate) fn room_of(&self, share: &DomainShare) -> Room {
        share.room(self.history_bytes_proposed)
    }

    pub(crate) fn append(&mut self, batch: &Batch<'_>) {
        self.update(batch.stamp().queue, |queue, _| queue.append(batch));
        self.update_last_values(batch.stamp().queue, |values, name| values.update(batch, name));
    }

    pub(crate) fn change(&mut self, queue: QueueId, change: &Change<impl AsRef<[Range<Sequence>]>>) {
        self.update(queue, |queue, payloads| queue.change(change, payloads));
        if matches!(change, Change::DropValues) {
            self.reset_last_values(queue);
        }
    }

    pub(crate) fn restructure(&mut self, structure: Structure) {
        match structure {
            Structure::Settings(domain) => {
                let remembered_ms = self.domains.get(&domain.id).map(|share| share.domain.settings.deduplication_ms);
                if remembered_ms.is_some_and(|old_ms| old_ms == 0 || old_ms > domain.settings.deduplication_ms) {
                    self.forgetting.sweep_all_soon();
                }
                for id in self.queues_of(domain.id) {
                    let has_new_key = self.queues[&id].settings().last_value_key() != domain.settings.last_value_key();
                    let now = self.time;
                    self.update(id, |queue, payloads| queue.follow(Arc::clone(&domain), now, payloads));
                    if has_new_key {
                        self.reset_last_values(id);
                    }
                }
                let new = || DomainShare::new(Arc::clone(&domain));
                self.domains.entry(domain.id).or_insert_with(new).domain = Arc::clone(&domain);
            }
            Structure::HistoryRoom { domain, bytes } => {
                self.domains.entry(domain).and_modify(|share| share.history_bytes = Some(bytes));
            }
            Structure::Create { queue, domain, name } => {
                if let Some(share) = self.domains.get(&domain).filter(|_| !self.queues.contains_key(&queue)) {
                    self.queues.insert(queue, Rc::new(Queue::new(queue, name, Arc::clone(&share.domain))));
                    self.reset_last_values(queue);
                }
            }
            Structure::Retire(queue) => {
                self.reset_last_values(queue);
                self.last_values.remove(&queue);
                self.update(queue, |queue, _| (queue.history, queue.archive) = Default::default());
                self.queues.remove(&queue);
                self.shed_empty.remove(&queue);
                self.retired.insert(queue..QueueId(queue.0 + 1));
            }
            Structure::Catalog(record) => Rc::make_mut(&mut self.catalog).apply(record),
        }
    }

    pub(crate) fn queues_of(&self, domain: DomainId) -> Vec<QueueId> {
        self.queues.values().filter(|queue| queue.domain.id == domain).map(|queue| queue.id).collect()
    }

    /// The batch is at `place`, in an entry that goes on for `entry_bytes` from there.
    fn set_place(&mut self, batch: &Batch<'_>, place: Place, entry_bytes: usize) -> Option<Kept> {
        let Stamp { queue: id, first, .. } = batch.stamp();
        let queue = Rc::make_mut(self.queues.get_mut(&id)?);
        let has_run = queue.runs.set_place(first, place);
        let is_feed = queue.settings().is_feed();
        if queue.archive.is_some() {
            self.retain(batch, place, entry_bytes);
        }
        Some(Kept { has_run, is_feed })
    }

    /// Leaves the queue with no last value, and with a table for them if its domain keeps them.
    fn reset_last_values(&mut self, id: QueueId) {
        match self.queues.get(&id).filter(|queue| queue.settings().keeps_last_values) {
            Some(queue) => self.last_values.insert(id, LastValues::new(queue.next)),
            None => self.last_values.remove(&id),
        };
        self.update(id, |queue, _| queue.values_usage = Usage::default());
    }

    /// Changes a queue's last values, if it has any. `change` is also given the name of their key.
    pub(crate) fn update_last_values(&mut self, id: QueueId, change: impl FnOnce(&mut LastValues, &str)) {
        let Some(values) = self.last_values.get_mut(&id) else { return };
        let Some(name) = self.queues.get(&id).and_then(|queue| queue.settings().last_value_key()) else { return };
        change(values, name);
        let usage = values.usage();
        self.update(id, |queue, _| queue.values_usage = usage);
    }

    /// Changes a queue, and keeps its domain's totals in step.
    pub(crate) fn update(&mut self, queue: QueueId, change: impl FnOnce(&mut Queue, &mut Payloads)) {
        let Some(queue) = self.queues.get_mut(&queue).map(Rc::make_mut) else { return };
        let (usage_before, history_before) = (queue.usage, queue.history.size());
        let (values_before, retained_before) = (queue.values_usage, queue.retained_bytes());
        change(queue, &mut self.payloads);
        self.forgetting.note_change(queue.id, history_before, queue.history.size());
        if let Some(share) = self.domains.get_mut(&queue.domain.id) {
            share.usage += queue.usage;
            share.usage -= usage_before;
            share.values_usage += queue.values_usage;
            share.values_usage -= values_before;
            share.retained_bytes = share.retained_bytes + queue.retained_bytes() - retained_before;
            share.history += queue.history.size();
            share.history -= history_before;
        }
    }
}
