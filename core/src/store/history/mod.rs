//! What one queue remembers so that it never stores a post twice.
//!
//! | A post has | The queue keeps | When the domain's [`Room`] is used up |
//! |---|---|---|
//! | a GUID of its producer's own series | ranges of that series | the oldest ranges go, and leave their high-water mark |
//! | any other GUID, such as a key's | the GUID | a new one is refused |
//! | a [`Step`](tickspool_wire::Step) | its producer's progress, for ever | a new producer is refused |
//!
//! Nothing is ever forgotten without a trace before its time. So a replica may trim and expire when it likes: at worst
//! it answers "cannot tell" where another would have known.

mod checkpoint;
mod producer;
mod room;
mod span;
mod table;
#[cfg(test)]
mod tests;

use tickspool_wire::{Guid, Progress};
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use self::checkpoint::{HISTORY_PARTS, restore_format_1_guids};
use self::producer::Producer;
pub(crate) use self::producer::Verdict;
pub(crate) use self::room::{HistorySize, Room};
use self::span::{Serial, Span};
use self::table::{Item, Slot, Table};
use crate::record::batch::{ProducerId, Stamp};

/// A producer's GUIDs expire in this many steps over the deduplication time, so that neighbours can share a span.
const EXPIRY_STEPS: u32 = 256;

#[derive(Clone, Copy, Debug)]
struct Key {
    guid: Guid,
    /// Milliseconds, in six little-endian bytes, which last for 8,000 years.
    expiry: [u8; 6],
}

impl Key {
    fn new(guid: Guid, expiry_ms: u64) -> Self {
        let [expiry @ .., _, _] = expiry_ms.to_le_bytes();
        Self { guid, expiry }
    }
}

impl Item for Key {
    const PER_BUCKET: usize = 192;

    fn hash(&self) -> u64 {
        xxh3_64(&self.guid.0)
    }

    fn due_ms(&self) -> u64 {
        let [a, b, c, d, e, f] = self.expiry;
        u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
    }
}

/// A named producer and its progress.
impl Item for (u64, Progress) {
    const PER_BUCKET: usize = 128;

    fn hash(&self) -> u64 {
        xxh3_64(&self.0.to_le_bytes())
    }

    fn due_ms(&self) -> u64 {
        u64::MAX
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    keys: Table<Key>,
    producers: Table<Producer>,
    progresses: Table<(u64, Progress)>,
    size: HistorySize,
    /// Whether the sweep that is under way has finished with the keys.
    has_swept_keys: bool,
}

impl History {
    #[inline]
    pub(crate) fn size(&self) -> HistorySize {
        self.size
    }

    /// Prepares to judge and remember the messages of one batch.
    pub(crate) fn for_batch(&mut self, stamp: &Stamp) -> BatchHistory<'_> {
        let now_ms = stamp.arrival.millis();
        // One more than it comes to, so that dropping the nanoseconds never shortens the window.
        let expiry_ms = now_ms + u64::from(stamp.remembered_ms) + 1;
        let span_expiry_ms = expiry_ms.next_multiple_of((stamp.remembered_ms / EXPIRY_STEPS).max(1).into());
        let own = self.find_producer(stamp.producer);
        BatchHistory { history: self, producer: stamp.producer, own, now_ms, expiry_ms, span_expiry_ms }
    }

    /// How far a named producer has come.
    pub(crate) fn progress(&self, producer: u64) -> Option<Progress> {
        self.find_progress(producer).map(|slot| self.progresses.get(slot).1)
    }

    pub(crate) fn set_progress(&mut self, producer: u64, progress: Progress) {
        match self.find_progress(producer) {
            Some(slot) => self.progresses.get_mut(slot).1 = progress,
            None => drop(self.progresses.insert((producer, progress))),
        }
        self.size.progresses = self.progresses.len();
    }

    /// The time before which a sweep would find nothing expired.
    pub(crate) fn due_ms(&self) -> u64 {
        self.keys.due_ms().min(self.producers.due_ms())
    }

    /// Frees what has expired, and trims each producer to `spans_kept` if that is given. Returns false if `budget`, a
    /// count of buckets, ran out first.
    pub(crate) fn sweep(&mut self, now_ms: u64, spans_kept: Option<usize>, budget: &mut usize) -> bool {
        self.has_swept_keys = self.has_swept_keys || self.keys.sweep(now_ms, budget, |key| key.due_ms() > now_ms);
        let spans_kept = spans_kept.filter(|&kept| self.size.spans > kept);
        let is_done = self.has_swept_keys
            && self.producers.sweep(spans_kept.map_or(now_ms, |_| u64::MAX), budget, |producer| {
                let before = producer.older_len();
                let is_kept = producer.forget_expired(now_ms);
                producer.trim(spans_kept.unwrap_or(usize::MAX));
                self.size.count_spans(before, if is_kept { producer.older_len() } else { 0 });
                is_kept
            });
        self.has_swept_keys &= !is_done;
        (self.size.keys, self.size.producers) = (self.keys.len(), self.producers.len());
        is_done
    }

    /// Adds the GUIDs that `other` remembers, for a salvage. It takes time in proportion to their number.
    pub(crate) fn absorb_guids(&mut self, other: &Self) {
        other.keys.iter().for_each(|&key| self.add_key(key));
        for producer in other.producers.iter() {
            let mut slot = self.find_producer(producer.id);
            for span in producer.spans() {
                span.serials().for_each(|serial| self.add_serial(producer.id, &mut slot, serial, span.expiry_ms));
            }
            slot.into_iter().for_each(|slot| self.producers.get_mut(slot).raise_floor(producer.floor));
        }
    }

    #[inline]
    fn find_producer(&self, id: ProducerId) -> Option<Slot> {
        self.producers.find(Producer::hash_of(id), |producer| producer.id == id)
    }

    fn find_key(&self, guid: Guid) -> Option<Slot> {
        self.keys.find(Key::new(guid, 0).hash(), |key| key.guid == guid)
    }

    fn find_progress(&self, producer: u64) -> Option<Slot> {
        self.progresses.find((producer, Progress::default()).hash(), |&(known, _)| known == producer)
    }

    fn add_key(&mut self, key: Key) {
        match self.find_key(key.guid) {
            Some(slot) if self.keys.get(slot).due_ms() >= key.due_ms() => {}
            Some(slot) => *self.keys.get_mut(slot) = key,
            None => drop(self.keys.insert(key)),
        }
        self.size.keys = self.keys.len();
    }

    fn add_producer(&mut self, id: ProducerId, span: Span) -> Slot {
        self.size.producers += 1;
        self.producers.insert(Producer::new(id, span))
    }

    /// `slot` is the producer's, and is filled in if the producer is new.
    #[inline(always)]
    fn add_serial(&mut self, id: ProducerId, slot: &mut Option<Slot>, serial: Serial, expiry_ms: u64) {
        match *slot {
            Some(slot) => self.change_producer(
                slot,
                #[inline(always)]
                |producer| producer.remember(serial, expiry_ms),
            ),
            None => *slot = Some(self.add_producer(id, Span::of(serial, expiry_ms))),
        }
    }

    #[inline(always)]
    fn change_producer(&mut self, slot: Slot, change: impl FnOnce(&mut Producer)) {
        let producer = self.producers.get_mut(slot);
        let before = producer.older_len();
        change(producer);
        if producer.older_len() != before {
            self.size.count_spans(before, producer.older_len());
        }
    }
}

/// A queue's history, for the messages of one batch.
pub(crate) struct BatchHistory<'a> {
    pub(crate) history: &'a mut History,
    producer: ProducerId,
    own: Option<Slot>,
    now_ms: u64,
    expiry_ms: u64,
    span_expiry_ms: u64,
}

impl BatchHistory<'_> {
    /// A GUID can come again from another connection than made it, so it is looked for among both kinds.
    #[inline(always)]
    pub(crate) fn judge(&self, guid: Guid) -> Verdict {
        let history = &*self.history;
        let is_live = |slot| history.keys.get(slot).due_ms() > self.now_ms;
        if !history.keys.is_empty() && history.find_key(guid).is_some_and(is_live) {
            return Verdict::Repeat;
        }
        let slot = if self.is_key(guid) { history.find_producer(guid.client_id()) } else { self.own };
        let Some(slot) = slot else { return Verdict::New };
        history.producers.get(slot).judge(Serial::of(guid), self.now_ms)
    }

    #[inline]
    pub(crate) fn is_key(&self, guid: Guid) -> bool {
        guid.client_id() != self.producer
    }

    /// Whether the queue has a history for the batch's producer.
    #[inline]
    pub(crate) fn knows_producer(&self) -> bool {
        self.own.is_some()
    }

    #[inline(always)]
    pub(crate) fn remember(&mut self, guid: Guid) {
        if self.is_key(guid) {
            self.history.add_key(Key::new(guid, self.expiry_ms));
        } else {
            self.history.add_serial(self.producer, &mut self.own, Serial::of(guid), self.span_expiry_ms);
        }
    }

    /// Trims the batch's producer by up to `count` spans, as far as it has more than `share`.
    pub(crate) fn trim(&mut self, count: usize, share: usize) {
        if let Some(slot) = self.own {
            self.history.change_producer(slot, |it| it.trim(share.max(it.older_len().saturating_sub(count))));
        }
    }
}
