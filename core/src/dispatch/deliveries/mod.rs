//! The messages that this leader has pushed to one app, and who holds each.

mod sequence_map;

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use tickspool_wire::Guid;

pub(super) use self::sequence_map::SequenceMap;
use crate::id::{Sequence, Timestamp};

#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub(super) guid: Guid,
    pub(super) bytes: u32,
    pub(super) at: Timestamp,
    /// `None` once it has been taken back. It stays listed, since a confirm may yet name it by its GUID.
    pub(super) holder: Option<Holder>,
}

#[derive(Clone, Copy)]
pub(super) struct Holder {
    pub(super) consumer: u32,
    pub(super) window: u16,
}

#[derive(Default)]
pub(super) struct Deliveries {
    by_sequence: SequenceMap<Delivery>,
    /// Built at the first confirm that names no sequence, so our own client never pays for it. One GUID can stand
    /// for several messages, as when a producer repeats it after the deduplication window.
    by_guid: Option<HashTable<(Guid, Sequence)>>,
}

fn hash(guid: Guid) -> u64 {
    FxBuildHasher.hash_one(guid)
}

fn index(by_guid: &mut HashTable<(Guid, Sequence)>, guid: Guid, sequence: Sequence) {
    by_guid.insert_unique(hash(guid), (guid, sequence), |&(guid, _)| hash(guid));
}

fn unindex(by_guid: &mut Option<HashTable<(Guid, Sequence)>>, guid: Guid, sequence: Sequence) {
    if let Some(Ok(entry)) = by_guid.as_mut().map(|by_guid| by_guid.find_entry(hash(guid), |item| item.1 == sequence)) {
        entry.remove();
    }
}

impl Delivery {
    pub(super) fn is_held_by(&self, consumer: usize) -> bool {
        self.holder.is_some_and(|holder| holder.consumer as usize == consumer)
    }
}

impl Deliveries {
    #[inline(always)]
    pub(super) fn insert(&mut self, sequence: Sequence, delivery: Delivery) {
        if self.by_sequence.insert(sequence, delivery)
            && let Some(by_guid) = &mut self.by_guid
        {
            index(by_guid, delivery.guid, sequence);
        }
    }

    #[inline]
    pub(super) fn get_mut(&mut self, sequence: Sequence) -> Option<&mut Delivery> {
        self.by_sequence.get_mut(sequence)
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, sequence: Sequence) {
        if let Some(delivery) = self.by_sequence.remove(sequence) {
            unindex(&mut self.by_guid, delivery.guid, sequence);
        }
    }

    pub(super) fn is_held(&self, sequence: Sequence) -> bool {
        self.by_sequence.get(sequence).is_some_and(|delivery| delivery.holder.is_some())
    }

    /// The message that `consumer` means by `guid`: one that it holds before any other, and then the oldest.
    pub(super) fn find(&mut self, guid: Guid, consumer: usize) -> Option<Sequence> {
        let by_guid = self.by_guid.get_or_insert_with(|| {
            let mut by_guid = HashTable::new();
            self.by_sequence.iter_mut().for_each(|(sequence, delivery)| index(&mut by_guid, delivery.guid, sequence));
            by_guid
        });
        let candidates = by_guid.iter_hash(hash(guid)).filter(|item| item.0 == guid).map(|item| item.1);
        let is_held = |sequence| self.by_sequence.get(sequence).is_some_and(|it| it.is_held_by(consumer));
        candidates.min_by_key(|&sequence| (!is_held(sequence), sequence))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (Sequence, &mut Delivery)> {
        self.by_sequence.iter_mut()
    }

    pub(super) fn len(&self) -> usize {
        self.by_sequence.len()
    }

    /// Forgets the messages below `floor` that nobody holds.
    pub(super) fn forget_below(&mut self, floor: Sequence) {
        self.by_sequence.retain(|sequence, delivery| {
            let is_kept = sequence >= floor || delivery.holder.is_some();
            if !is_kept {
                unindex(&mut self.by_guid, delivery.guid, sequence);
            }
            is_kept
        });
    }

    pub(super) fn release_memory(&mut self) {
        if self.by_sequence.release_memory() {
            self.by_guid = None;
        }
    }
}
