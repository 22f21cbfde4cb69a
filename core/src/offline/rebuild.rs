//! The last pass of a salvage: copies the kept messages into new log entries, and makes the store that indexes them.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::checksums::{CHANGED, Candidate, is_intact};
use super::records::{QueueFacts, Source};
use crate::catalog::Catalog;
use crate::domain::Domain;
use crate::id::{Epoch, PartitionId, Place, QueueId, Sequence, Timestamp};
use crate::record::batch::{BatchWriter, Stamp};
use crate::record::codec::Malformed;
use crate::record::{Change, Structure};
use crate::store::Store;
use crate::store::archive::Archive;
use crate::store::last_values::LastValues;
use crate::store::queue::{Sequences, clip};

/// Small enough to leave little unused at the end of the smallest segment.
const ENTRY_BYTES_TARGET: usize = 64 << 10;

/// The new contents of one partition.
///
/// Take each [`next_entry`](Self::next_entry), append it to a new log and tell [`appended`](Self::appended) where it
/// went. Those entries hold messages and nothing else, so end with a checkpoint of [`finish`](Self::finish)'s store.
#[derive(Debug)]
pub struct Rebuild {
    partition: PartitionId,
    store: Store,
    queues: Vec<(QueueId, KeptQueue)>,
    uncopied: VecDeque<(Source, Range<Sequence>)>,
}

/// What is kept of one queue.
#[derive(Debug)]
pub(super) struct KeptQueue {
    pub(super) facts: QueueFacts,
    /// The sequences that an app or the outbox may still want.
    pub(super) wanted: Sequences,
    /// The messages that it retains, which are its newest, if its domain has retention.
    pub(super) retained: Option<Range<Sequence>>,
    pub(super) values: Option<LastValues>,
    /// Whether its next message starts a new epoch.
    pub(super) has_new_epoch: bool,
}

impl Rebuild {
    pub(super) fn new(partition: PartitionId, time: Timestamp) -> Self {
        Self {
            partition,
            store: Store { time, ..Store::without_cache() },
            queues: Vec::new(),
            uncopied: VecDeque::new(),
        }
    }

    pub(super) fn add_queue(&mut self, queue: QueueId, domain: Arc<Domain>, name: String, mut kept: KeptQueue) {
        let id = domain.id;
        if !self.store.domains.contains_key(&id) {
            self.store.restructure(Structure::Settings(domain));
        }
        self.store.restructure(Structure::Create { queue, domain: id, name });
        // The copies must not become last values, since those have been worked out already.
        self.store.last_values.remove(&queue);
        let mut copied = std::mem::take(&mut kept.wanted);
        if let Some(retained) = &kept.retained {
            // The checkpoint's archive knows the time from which nothing has been dropped.
            let is_usable =
                |it: &Archive| it.floor() == retained.start || (it.floor() < retained.start && !retained.is_empty());
            let start = if retained.is_empty() { retained.start } else { Sequence::FIRST };
            let new = kept.facts.feed.archive.take().filter(is_usable).unwrap_or(Archive::new(start, self.store.time));
            self.store.update_archive(queue, |archive, _| *archive = new);
            copied.extend((!retained.is_empty()).then(|| retained.clone()));
        }
        for (range, &source) in kept.facts.sources.iter() {
            self.uncopied.extend(copied.overlapping(range).map(|part| (source, clip(part, range))));
        }
        self.queues.push((queue, kept));
    }

    pub(super) fn agree_with(&mut self, catalog: &Rc<Catalog>) {
        for listing in catalog.domains.values() {
            self.store.restructure(Structure::Settings(Arc::clone(&listing.domain)));
        }
        let last = catalog.partitions[&self.partition].last_queue;
        if last.0 > 0 {
            self.store.retired.insert(QueueId(1)..QueueId(last.0 + 1));
        }
        self.queues.iter().for_each(|&(id, ..)| self.store.retired.remove(id..QueueId(id.0 + 1)));
        if self.partition == PartitionId::CATALOG {
            self.store.catalog = Rc::clone(catalog);
        }
    }

    /// The leader's time for the new entries.
    pub fn time(&self) -> Timestamp {
        self.store.time
    }

    /// The next entry. `read` gives so many bytes from a place in the damaged journal.
    ///
    /// # Errors
    /// A batch does not read as it did before. The disk is still failing.
    pub fn next_entry(&mut self, mut read: impl FnMut(Place, usize) -> Vec<u8>) -> Result<Option<Bytes>, Malformed> {
        let mut out = BytesMut::new();
        let fits = |out: &BytesMut, length| out.is_empty() || out.len() + length <= ENTRY_BYTES_TARGET;
        while let Some(&(source, _)) = self.uncopied.front().filter(|(source, _)| fits(&out, source.length as usize)) {
            let bytes = read(source.place, source.length as usize);
            let batch = Candidate::reread(&bytes)?;
            while let Some((_, part)) = self.uncopied.pop_front_if(|(next, _)| *next == source) {
                let mut writer = BatchWriter::new(&mut out);
                let messages = (batch.stamp().first.0..).map(Sequence).zip(batch.messages());
                let kept = messages.filter(|(sequence, message)| part.contains(sequence) && is_intact(message));
                kept.for_each(|(_, message)| writer.push(&message));
                if writer.count() != part.end - part.start {
                    return Err(CHANGED);
                }
                writer.finish(Stamp { first: part.start, ..batch.stamp() }, true);
                // Each part has a header of its own, so together they could outgrow the entry that they came in.
                if out.len() > ENTRY_BYTES_TARGET {
                    break;
                }
            }
        }
        Ok((!out.is_empty()).then(|| out.freeze()))
    }

    /// The entry is in the new log, where its bytes begin at `place`.
    pub fn appended(&mut self, entry: &[u8], place: Place) {
        self.store.apply(entry, self.store.time, place).expect("the entry was just made");
    }

    /// The store, once every entry has been appended.
    pub fn finish(self) -> Store {
        let mut store = self.store;
        for (id, KeptQueue { facts, retained, values, has_new_epoch, .. }) in self.queues {
            store.last_values.extend(values.map(|values| (id, values)));
            store.update_last_values(id, |_, _| {});
            store.update(id, |queue, _| (queue.history, queue.is_kept) = (facts.history, facts.is_kept));
            let queue = Rc::make_mut(store.queues.get_mut(&id).expect("it was created"));
            // The letters go first, or the confirms would free their messages.
            let letters = facts.outbox.into_iter().filter(|letter| facts.sources.contains_key(&letter.sequence));
            letters.for_each(|letter| queue.post_letter(letter));
            queue.last_letter = queue.last_letter.max(facts.last_letter);
            queue.letters_received = facts.letters_received;
            queue.next = facts.last + 1;
            // A new leader never continues an odd epoch, so making the last epoch odd starts a new one.
            let epoch = facts.epoch.or(queue.latest_epoch()).map(|epoch| Epoch(epoch.0 | u64::from(has_new_epoch)));
            if let Some(epoch) = epoch.filter(|&epoch| queue.latest_epoch() != Some(epoch)) {
                queue.epochs.push_back((queue.next, epoch));
            }
            let mut changes = vec![Change::Expire(facts.expired_below.max(Sequence::FIRST))];
            changes.extend(retained.map(|retained| Change::Trim(retained.start)));
            for (name, app) in facts.apps {
                let Some(slot) = queue.slot_of(&name) else { continue };
                let state = &mut queue.apps[usize::from(slot)];
                for (range, &count) in app.attempts.iter() {
                    state.attempts.extend(state.pending.overlapping(range).map(|part| (clip(part, range), count)));
                }
                changes.push(Change::Confirm(slot, Vec::from_iter(app.done)));
            }
            changes.iter().for_each(|change| store.change(id, change));
        }
        store
    }
}
