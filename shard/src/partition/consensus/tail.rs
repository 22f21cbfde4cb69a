//! The part of the log that other replicas may still need: where each entry lies, and the newest in memory.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use raft::eraftpb::{Entry, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};
use tickspool_journal::{Journal, Position, SegmentId};

use super::checksums::LogChecksums;
use super::convert::{bare_entry, to_raft_entry};
use crate::peer::message::{LogEntry, ReplicaId};

/// Entries that were read back for a follower stay in memory up to this size.
const FETCHED_BYTES_MAX: usize = 8 << 20;
/// One read for a follower that is catching up. There is one at a time, which is what limits its cost to the others.
const FETCH_BYTES_MAX: u64 = 1 << 20;
/// What an entry takes in a frame beside its data.
const ENTRY_OVERHEAD_BYTES: u64 = 64;

struct Slot {
    term: u64,
    time: u64,
    position: Position,
    /// The size of the log up to and including this entry, from some origin.
    log_bytes: u64,
    length: u32,
    /// The journal does not check a read of part of a frame.
    checksum: u32,
    running_checksum: Option<u32>,
    kind: u8,
    version: u8,
    data: Option<Bytes>,
}

pub(crate) struct Tail {
    pub(super) state: RaftState,
    /// How much of the newest log stays in memory. `None` without peers: nothing that is committed is kept then.
    recent_bytes_max: Option<u64>,
    /// The index and term of the entry before the first.
    before: (u64, u64),
    before_log_bytes: u64,
    before_running_checksum: Option<u32>,
    /// As of the last entry. It is not kept without peers, which spares a lone broker a checksum of every entry.
    pub(super) checksums: LogChecksums,
    slots: VecDeque<Slot>,
    /// Entries from here on are in memory.
    recent_from: u64,
    /// Older ones that are too, with their sizes.
    fetched: VecDeque<(u64, usize)>,
    fetched_bytes: usize,
    /// What Raft has asked for and could not have.
    pub(super) wanted: RefCell<Wanted>,
}

#[derive(Default)]
pub(super) struct Wanted {
    pub(super) entries: VecDeque<(u64, GetEntriesContext)>,
    pub(super) snapshots: BTreeSet<ReplicaId>,
}

impl Tail {
    pub(crate) fn new(recent_bytes_max: Option<u64>) -> Self {
        Self {
            state: RaftState::default(),
            recent_bytes_max,
            before: (0, 0),
            before_log_bytes: 0,
            before_running_checksum: None,
            checksums: LogChecksums::default(),
            slots: VecDeque::new(),
            recent_from: 1,
            fetched: VecDeque::new(),
            fetched_bytes: 0,
            wanted: RefCell::default(),
        }
    }

    pub(super) fn is_shared(&self) -> bool {
        self.recent_bytes_max.is_some()
    }

    pub(super) fn start_after(&mut self, index: u64, term: u64, checksums: LogChecksums) {
        (self.before, self.recent_from) = ((index, term), index + 1);
        (self.before_running_checksum, self.checksums) = (checksums.checksum(), checksums);
    }

    /// An entry's term and running checksum, unless it is too old or has yet to come.
    pub(super) fn term_and_checksum(&self, index: u64) -> Option<(u64, Option<u32>)> {
        let before = (index == self.before.0).then_some((self.before.1, self.before_running_checksum));
        self.slot(index).map(|slot| (slot.term, slot.running_checksum)).or(before)
    }

    pub(super) fn time(&self, index: u64) -> Option<u64> {
        self.slot(index).map(|slot| slot.time)
    }

    pub(super) fn last(&self) -> (u64, u64) {
        (self.before.0 + self.slots.len() as u64, self.slots.back().map_or(self.before.1, |slot| slot.term))
    }

    /// Adds the next entry. One that a recovery has found is on disk already, and is not kept in memory.
    pub(super) fn push(&mut self, entry: &tickspool_journal::Entry, position: Position, is_recovered: bool) {
        let &tickspool_journal::Entry { index, term, kind, version, time, ref data } = entry;
        let (length, checksum) = (data.len() as u32, if self.is_shared() { tickspool_wire::crc32c(data) } else { 0 });
        let log_bytes = self.log_bytes_through(index - 1) + u64::from(length) + ENTRY_OVERHEAD_BYTES;
        let data = (self.is_shared() && !is_recovered).then(|| data.clone());
        if data.is_none() {
            self.recent_from = index + 1;
        }
        if self.is_shared() {
            self.checksums.push(entry, checksum);
        }
        let running_checksum = self.checksums.checksum();
        self.slots.push_back(Slot {
            term,
            time,
            position,
            log_bytes,
            length,
            checksum,
            running_checksum,
            kind,
            version,
            data,
        });
    }

    /// About how much log there is after `index`.
    pub(super) fn bytes_after(&self, index: u64) -> u64 {
        self.log_bytes_through(u64::MAX) - self.log_bytes_through(index)
    }

    /// Lets go of what is no longer worth its memory.
    pub(super) fn trim(&mut self, durable: u64, applied: u64) {
        let Some(bytes_max) = self.recent_bytes_max else { return self.forget_through(applied) };
        while self.recent_from <= durable && self.bytes_after(self.recent_from) > bytes_max {
            self.set_data(self.recent_from, None);
            self.recent_from += 1;
        }
    }

    /// Forgets the entries that are in segments before `segment`, as far as Raft is done with them and they are not
    /// in memory.
    pub(super) fn forget_before(&mut self, segment: SegmentId, applied: u64) {
        let gone = self.slots.partition_point(|slot| slot.position.segment() < segment) as u64;
        self.forget_through((self.before.0 + gone).min(applied).min(self.recent_from - 1));
    }

    /// The segment of the first entry after `index`, if that is still known.
    pub(super) fn segment_after(&self, index: u64) -> Option<SegmentId> {
        Some(self.slot(index + 1)?.position.segment())
    }

    /// The stretch of the journal to read for the entries from `first` on, and the last entry that it holds.
    /// If they have been recycled, they are forgotten, and Raft will ask for a snapshot.
    pub(super) fn plan_fetch(&mut self, first: u64, journal: &Journal, applied: u64) -> Option<(Position, usize, u64)> {
        let start = self.slot(first).filter(|slot| slot.data.is_none())?.position;
        let end_of = |slot: &Slot| slot.position.to_bits() + u64::from(slot.length) - start.to_bits();
        let more = (first + 1..self.recent_from).map_while(|index| Some((index, self.slot(index)?)));
        let more =
            more.take_while(|(_, slot)| slot.position.segment() == start.segment() && end_of(slot) <= FETCH_BYTES_MAX);
        let last = more.last().map_or(first, |(index, _)| index);
        let length = end_of(self.slot(last)?) as usize;
        if length == 0 {
            (first..=last).for_each(|index| self.set_data(index, Some(Bytes::new())));
        } else if journal.is_readable(start, length) {
            return Some((start, length, last));
        } else {
            self.forget_through(last.min(applied));
        }
        None
    }

    /// Takes the bytes of a fetch. Returns the position of an entry that is not what was written.
    pub(super) fn fetched(&mut self, start: Position, indexes: (u64, u64), bytes: &Bytes) -> Result<(), Position> {
        while self.fetched_bytes > FETCHED_BYTES_MAX
            && let Some((index, size)) = self.fetched.pop_front()
        {
            self.fetched_bytes -= size;
            self.set_data(index, None);
        }
        for index in indexes.0..=indexes.1 {
            let Some(slot) = self.slot(index) else { continue };
            let offset = (slot.position.to_bits() - start.to_bits()) as usize;
            let data = bytes.slice(offset..offset + slot.length as usize);
            if tickspool_wire::crc32c(&data) != slot.checksum {
                return Err(slot.position);
            }
            self.set_data(index, Some(data));
            let share = bytes.len() / (indexes.1 - indexes.0 + 1) as usize;
            self.fetched.push_back((index, share));
            self.fetched_bytes += share;
        }
        Ok(())
    }

    fn forget_through(&mut self, index: u64) {
        while self.before.0 < index
            && let Some(slot) = self.slots.pop_front()
        {
            (self.before, self.before_log_bytes) = ((self.before.0 + 1, slot.term), slot.log_bytes);
            self.before_running_checksum = slot.running_checksum;
        }
    }

    fn log_bytes_through(&self, index: u64) -> u64 {
        self.slot(index.min(self.last().0)).map_or(self.before_log_bytes, |slot| slot.log_bytes)
    }

    fn slot(&self, index: u64) -> Option<&Slot> {
        self.slots.get(index.checked_sub(self.before.0 + 1)? as usize)
    }

    fn set_data(&mut self, index: u64, data: Option<Bytes>) {
        if let Some(slot) = index.checked_sub(self.before.0 + 1).and_then(|offset| self.slots.get_mut(offset as usize))
        {
            slot.data = data;
        }
    }
}

impl raft::Storage for Tail {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.state.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        context: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        self.slot(low).ok_or(StorageError::Compacted)?;
        let slots = (low..high).map_while(|index| Some((index, self.slot(index)?)));
        // Only what is to be sent can wait for the disk. The store has applied the rest already.
        if !context.can_async() {
            return Ok(slots.map(|(index, slot)| bare_entry(index, slot.term, slot.kind)).collect());
        }
        let end_bytes = self.log_bytes_through(low - 1).saturating_add(max_size.into().unwrap_or(u64::MAX));
        let entries = slots.take_while(|&(index, slot)| index == low || slot.log_bytes <= end_bytes);
        let entries = entries.map_while(|(index, &Slot { term, kind, version, time, ref data, .. })| {
            Some(to_raft_entry(index, LogEntry { term, kind, version, time, data: data.clone()? }))
        });
        let entries: Vec<_> = entries.collect();
        if entries.is_empty() {
            let wanted = &mut self.wanted.borrow_mut().entries;
            // Raft asks again with each heartbeat, so a follower that shares an index with another is not forgotten.
            if !wanted.iter().any(|&(index, _)| index == low) {
                wanted.push_back((low, context));
            }
            return Err(StorageError::LogTemporarilyUnavailable.into());
        }
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match self.slot(index) {
            Some(slot) => Ok(slot.term),
            None if index == self.before.0 => Ok(self.before.1),
            None if index < self.before.0 => Err(StorageError::Compacted.into()),
            None => Err(StorageError::Unavailable.into()),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last().0)
    }

    /// A snapshot can be far larger than memory, so it is streamed beside Raft, which hears only of the result.
    fn snapshot(&self, _: u64, to: u64) -> raft::Result<Snapshot> {
        self.wanted.borrow_mut().snapshots.insert(ReplicaId(to));
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}
