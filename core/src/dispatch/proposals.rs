//! The entries that the leader proposes for the log, and what waits for them to become durable.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{Bytes, BytesMut};

use crate::domain::Durability;
use crate::id::{LogIndex, QueueId, Sequence, Timestamp};
use crate::request::Output;

/// Entries are cut from buffers of this size, so that small ones do not cost an allocation each.
const BUFFER_BYTES: usize = 1 << 20;
/// Room for the usual small record.
const SMALL_RECORD_BYTES: usize = 256;
/// How long a decision that nobody waits for, such as a confirm, may go unwritten.
const WRITE_DELAY: Duration = Duration::from_millis(1);
/// With peers, decisions gather in one entry while this many have yet to reach the level that they wait for, up to
/// [`WRITE_DELAY`]. Each entry costs every replica a write and two messages, so entries must grow with the load.
const REPLICATED_ENTRIES_IN_FLIGHT_MAX: u64 = 2;
/// A draft that grows this large meanwhile shows a heavy load, under which it may gather for this much longer.
const BUSY_DRAFT_BYTES: usize = 32 << 10;
const BUSY_DELAY: Duration = Duration::from_millis(3);

/// The decisions of one turn.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The index that it must get.
    pub index: LogIndex,
    /// The leader's time.
    pub time: Timestamp,
    /// When its write is due, if nothing comes to wait for it sooner.
    pub write_by: Timestamp,
    /// Its records.
    pub data: Bytes,
}

/// How far the log has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Watermarks {
    /// The last entry in the leader's log.
    pub appended: LogIndex,
    /// The last that the leader has synced.
    pub durable: LogIndex,
    /// The last that a majority has synced.
    pub committed: LogIndex,
}

/// Something that must not happen before an entry is durable.
#[derive(Debug)]
pub(super) enum Deferred {
    Output(Output),
    Milestone(Milestone),
}

/// News for the dispatcher's own parts that a decision is durable.
#[derive(Debug)]
pub(super) enum Milestone {
    Stored(Stored),
    /// The queue's redrive with this number may be sent.
    RedriveCommitted {
        queue: QueueId,
        number: u64,
    },
    /// Some of the queue's key slots may be served under their new owners.
    KeyOwnersCommitted(QueueId),
    /// The queue's dead letters up to `number` may be sent.
    LetterCommitted {
        queue: QueueId,
        number: u64,
    },
}

/// A batch of posts is as durable as its domain asks.
#[derive(Debug)]
pub(super) struct Stored {
    pub(super) queue: QueueId,
    /// Consumers may see the queue's messages below this. `None` if the batch added none.
    pub(super) end: Option<Sequence>,
    /// How many posts are answered with success.
    pub(super) successes: u64,
    pub(super) arrival: Timestamp,
}

const LEVELS: [Durability; 3] = [Durability::Memory, Durability::Disk, Durability::Quorum];

pub(super) struct Proposals {
    watermarks: Watermarks,
    term_start: LogIndex,
    entry_bytes_target: usize,
    entries_in_flight_max: u64,
    draft: BytesMut,
    draft_write_by: Timestamp,
    sealed: VecDeque<Entry>,
    last_sealed: LogIndex,
    /// For each of [`LEVELS`], in the order of the log.
    waiting: [VecDeque<(LogIndex, Deferred)>; 3],
    /// What waits for a commit without asking for a write.
    patient: VecDeque<(LogIndex, Output)>,
    has_new_waiter: bool,
}

impl Proposals {
    pub(super) fn new(last: LogIndex, entry_bytes_target: usize, is_replicated: bool) -> Self {
        Self {
            entries_in_flight_max: if is_replicated { REPLICATED_ENTRIES_IN_FLIGHT_MAX } else { u64::MAX },
            watermarks: Watermarks { appended: last, durable: last, committed: last },
            term_start: last,
            entry_bytes_target,
            draft: BytesMut::new(),
            draft_write_by: Timestamp(0),
            sealed: VecDeque::new(),
            last_sealed: last,
            waiting: Default::default(),
            patient: VecDeque::new(),
            has_new_waiter: false,
        }
    }

    /// The last entry when this leader took over. Each term adds an entry before that, so no two leaders share it.
    pub(super) fn term_start(&self) -> LogIndex {
        self.term_start
    }

    pub(super) fn durable(&self) -> LogIndex {
        self.watermarks.durable
    }

    /// Whether something has begun to wait since entries were last taken, so that their write may be due sooner.
    pub(super) fn has_new_waiter(&self) -> bool {
        self.has_new_waiter
    }

    pub(super) fn advance(&mut self, watermarks: Watermarks) {
        self.watermarks = watermarks;
    }

    /// The buffer for a new decision of about `bytes`. It may be that of a new entry.
    pub(super) fn draft(&mut self, bytes: usize, now: Timestamp) -> &mut BytesMut {
        if self.draft.len() + bytes > self.entry_bytes_target {
            self.seal(now);
        }
        if self.draft.is_empty() {
            self.draft_write_by = now + WRITE_DELAY;
        }
        let bytes = bytes + SMALL_RECORD_BYTES;
        if self.draft.capacity() - self.draft.len() < bytes {
            self.draft.reserve(bytes.max(BUFFER_BYTES));
        }
        &mut self.draft
    }

    /// The buffer of the last decision, for more records that must share its fate in a crash.
    pub(super) fn same_entry(&mut self) -> &mut BytesMut {
        &mut self.draft
    }

    /// Holds `deferred` until all that was decided so far is durable at `level`, or hands it back if it is already.
    pub(super) fn defer(&mut self, level: Option<Durability>, deferred: Deferred) -> Option<Deferred> {
        let tail = self.tail();
        match level {
            Some(level) if tail > self.watermark(level) => {
                self.waiting[level as usize].push_back((tail, deferred));
                self.has_new_waiter = true;
                None
            }
            _ => Some(deferred),
        }
    }

    /// Holds `output` until all that was decided so far is committed, without asking for an earlier write.
    pub(super) fn defer_patiently(&mut self, output: Output) {
        self.patient.push_back((self.tail(), output));
    }

    pub(super) fn skip_index(&mut self) {
        assert_eq!(self.untaken_bytes(), 0, "an entry has been promised this index");
        self.last_sealed.0 += 1;
    }

    /// The weakest level goes first, so that the answer to a close follows the ACKs of every level.
    pub(super) fn take_released(&mut self) -> Option<Deferred> {
        let released = LEVELS.into_iter().find_map(|level| {
            let watermark = self.watermark(level);
            self.waiting[level as usize].pop_front_if(|(index, _)| *index <= watermark).map(|(_, deferred)| deferred)
        });
        let committed = self.watermark(Durability::Quorum);
        released.or_else(|| Some(Deferred::Output(self.patient.pop_front_if(|(index, _)| *index <= committed)?.1)))
    }

    pub(super) fn take_entry(&mut self, now: Timestamp, flush: bool) -> Option<Entry> {
        self.has_new_waiter = false;
        if flush || self.draft_due().is_some_and(|due| due <= now) {
            self.seal(now);
        }
        self.sealed.pop_front()
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        let is_released = self.patient.front().is_some_and(|&(index, _)| index <= self.watermark(Durability::Quorum));
        if self.sealed.is_empty() && !is_released { self.draft_due() } else { Some(Timestamp(0)) }
    }

    pub(super) fn untaken_bytes(&self) -> usize {
        self.draft.len() + self.sealed.iter().map(|entry| entry.data.len()).sum::<usize>()
    }

    pub(super) fn awaits_disk(&self) -> bool {
        let mut newest = self.waiting[Durability::Disk as usize..].iter().filter_map(VecDeque::back);
        newest.any(|&(index, _)| index > self.watermarks.durable)
    }

    fn draft_due(&self) -> Option<Timestamp> {
        let has_room = |level| self.last_sealed.0.saturating_sub(self.watermark(level).0) < self.entries_in_flight_max;
        let is_urgent = |level: Durability| {
            self.waiting[level as usize].back().is_some_and(|&(index, _)| index > self.last_sealed)
                && (level == Durability::Memory || has_room(level))
        };
        if self.draft.is_empty() {
            None
        } else if LEVELS.into_iter().any(is_urgent) {
            Some(Timestamp(0))
        } else if self.draft.len() >= BUSY_DRAFT_BYTES && !has_room(Durability::Quorum) {
            Some(self.draft_write_by + BUSY_DELAY)
        } else {
            Some(self.draft_write_by)
        }
    }

    fn seal(&mut self, now: Timestamp) {
        if !self.draft.is_empty() {
            self.last_sealed = self.tail();
            let data = self.draft.split().freeze();
            self.sealed.push_back(Entry { index: self.last_sealed, time: now, write_by: self.draft_write_by, data });
        }
    }

    /// The entry that has, or will have, the latest decision.
    pub(super) fn tail(&self) -> LogIndex {
        LogIndex(self.last_sealed.0 + u64::from(!self.draft.is_empty()))
    }

    pub(super) fn watermark(&self, level: Durability) -> LogIndex {
        match level {
            Durability::Memory => self.watermarks.appended,
            Durability::Disk => self.watermarks.durable,
            // A majority can have an entry before its leader does. Waiting for both keeps the levels in order.
            Durability::Quorum => self.watermarks.committed.min(self.watermarks.durable),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_peers_decisions_share_an_entry_until_a_commit_or_the_delay() {
        let mut proposals = Proposals::new(LogIndex(0), 1 << 20, true);
        let decide = |proposals: &mut Proposals, level| {
            proposals.draft(1, Timestamp(1)).extend_from_slice(b"x");
            proposals.defer(Some(level), Deferred::Output(Output::DomainWanted(String::new())));
            proposals.take_entry(Timestamp(1), false).map(|entry| entry.data.len())
        };
        assert_eq!([(); 4].map(|()| decide(&mut proposals, Durability::Quorum)), [Some(1), Some(1), None, None]);
        assert_eq!(proposals.deadline(), Some(Timestamp(1) + WRITE_DELAY));
        proposals.advance(Watermarks { appended: LogIndex(2), durable: LogIndex(2), committed: LogIndex(1) });
        assert_eq!([(); 2].map(|()| decide(&mut proposals, Durability::Quorum)), [Some(3), None]);
        assert_eq!(decide(&mut proposals, Durability::Memory), Some(2), "this level waits for no replica");
        proposals.draft(BUSY_DRAFT_BYTES, Timestamp(1)).resize(BUSY_DRAFT_BYTES, 0);
        assert_eq!(proposals.deadline(), Some(Timestamp(1) + WRITE_DELAY + BUSY_DELAY));
    }

    #[test]
    fn each_level_waits_for_its_own_watermark() {
        let mut proposals = Proposals::new(LogIndex(7), 1 << 10, false);
        let waiter = |level| Deferred::Output(Output::DomainWanted(format!("{level:?}")));
        assert!(
            proposals.defer(Some(Durability::Quorum), waiter(Durability::Quorum)).is_some(),
            "nothing is undecided"
        );
        proposals.draft(1, Timestamp(1)).extend_from_slice(b"x");
        assert!(LEVELS.into_iter().rev().all(|level| proposals.defer(Some(level), waiter(level)).is_none()));
        assert_eq!(proposals.take_entry(Timestamp(1), false).map(|entry| entry.index), Some(LogIndex(8)));

        for (level, [appended, durable, committed]) in
            LEVELS.into_iter().zip([[8, 7, 8], [8, 8, 7], [8, 8, 8]].map(|it| it.map(LogIndex)))
        {
            proposals.advance(Watermarks { appended, durable, committed });
            let released = Vec::from_iter(std::iter::from_fn(|| proposals.take_released()));
            assert_eq!(format!("{released:?}"), format!("{:?}", [waiter(level)]));
        }
    }
}
