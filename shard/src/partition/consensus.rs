//! The partition's Raft group. No `raft` type leaves this file, so none reaches the disk.
//!
//! The group has one voter. Every entry still passes through Raft on its way to the journal, and nothing at `quorum`
//! is answered until Raft calls it committed.

use std::collections::VecDeque;

use raft::eraftpb::{self, ConfState, MessageType, Snapshot};
use raft::{GetEntriesContext, RaftState, RawNode, StorageError};
use tickspool_core::{Entry, LogIndex, Place, RECORD_VERSION, Timestamp, Watermarks};
use tickspool_journal::{HardState, Journal, WriteMark};

/// The kind of entry that holds records of the store's. A new leader's first entry has none.
pub(super) const RECORDS: u8 = 0;
const VOTER: u64 = 1;

pub(super) struct Consensus {
    node: RawNode<Tail>,
    /// Each `Ready` that is not yet durable, with the point in the journal that makes it so.
    unpersisted: VecDeque<(u64, WriteMark)>,
}

impl Consensus {
    /// Takes up the log where the journal ends, and starts a term.
    pub(super) fn campaign(journal: &mut Journal, stored: HardState, time: Timestamp) -> Self {
        // Nobody can overrule a lone voter, so all that its disk holds is committed, whatever the last frame knew.
        let last = journal.durable();
        let hard_state =
            eraftpb::HardState { term: stored.term, vote: stored.vote, commit: last.index, ..Default::default() };
        let state = RaftState::new(hard_state, ConfState::from(([VOTER], [])));
        let tail = Tail { state, before: (last.index, last.term), entries: VecDeque::new() };
        let config =
            raft::Config { id: VOTER, applied: last.index, pre_vote: true, check_quorum: true, ..Default::default() };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let mut node = RawNode::new(&config, tail, &logger).expect("the settings are constant and valid");
        node.campaign().expect("a lone voter may campaign");
        let mut consensus = Self { node, unpersisted: VecDeque::new() };
        consensus.persist(journal, time);
        consensus
    }

    pub(super) fn term(&self) -> u64 {
        self.node.raft.term
    }

    /// Appends an entry to the log, and returns where its bytes will lie.
    pub(super) fn propose(&mut self, entry: &Entry, journal: &mut Journal) -> Place {
        // `RawNode::propose` would copy the bytes into a `Vec`.
        let entries = vec![eraftpb::Entry { data: entry.data.clone(), ..Default::default() }].into();
        let proposal =
            eraftpb::Message { msg_type: MessageType::MsgPropose, from: VOTER, entries, ..Default::default() };
        self.node.step(proposal).expect("a lone voter leads, and has no limit on what is uncommitted");
        let place = self.persist(journal, entry.time);
        assert_eq!(journal.last_index(), entry.index.0, "the dispatcher and the log disagree");
        place
    }

    /// Tells Raft what has become durable, and returns how far the log has come.
    pub(super) fn watermarks(&mut self, journal: &mut Journal) -> Watermarks {
        let durable = journal.durable();
        let persisted = std::iter::from_fn(|| self.unpersisted.pop_front_if(|(_, mark)| *mark <= durable.mark)).last();
        if let Some((number, _)) = persisted {
            self.node.on_persist_ready(number);
        }
        Watermarks {
            appended: LogIndex(journal.last_index()),
            durable: LogIndex(durable.index),
            committed: LogIndex(self.node.raft.raft_log.committed),
        }
    }

    /// Hands the journal what Raft has for it, and returns the place of the last entry.
    fn persist(&mut self, journal: &mut Journal, time: Timestamp) -> Place {
        let mut ready = self.node.ready();
        let mut place = Place(0);
        for entry in ready.entries() {
            let (index, term, data) = (entry.index, entry.term, entry.data.clone());
            let stored =
                tickspool_journal::Entry { index, term, kind: RECORDS, version: RECORD_VERSION, time: time.0, data };
            place = Place(journal.append(&stored).to_bits());
            // The store has applied it already, so Raft needs no more than its index and term back.
            self.node.mut_store().entries.push_back(eraftpb::Entry { index, term, ..Default::default() });
        }
        if let Some(state) = ready.hs() {
            journal.set_hard_state(HardState { term: state.term, vote: state.vote, commit: state.commit });
        }
        let applied = ready.take_committed_entries().last().map(|entry| entry.index);
        self.unpersisted.push_back((ready.number(), journal.write_mark()));
        self.node.advance_append_async(ready);
        if let Some(applied) = applied {
            self.node.advance_apply_to(applied);
            self.node.mut_store().forget_through(applied);
        }
        place
    }
}

/// The end of the log, as Raft reads it back: the entries that it has not yet handed over as committed.
struct Tail {
    state: RaftState,
    /// The index and term of the entry before the first.
    before: (u64, u64),
    entries: VecDeque<eraftpb::Entry>,
}

impl Tail {
    fn forget_through(&mut self, index: u64) {
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.index <= index) {
            self.before = (entry.index, entry.term);
        }
    }

    fn offset(&self, index: u64) -> raft::Result<usize> {
        let offset = index.checked_sub(self.before.0 + 1).ok_or(StorageError::Compacted)?;
        Ok(offset as usize)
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
        _: GetEntriesContext,
    ) -> raft::Result<Vec<eraftpb::Entry>> {
        let mut entries = self.entries.range(self.offset(low)?..self.offset(high)?).cloned().collect();
        raft::util::limit_size(&mut entries, max_size.into());
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        if index == self.before.0 {
            return Ok(self.before.1);
        }
        Ok(self.entries.get(self.offset(index)?).ok_or(StorageError::Unavailable)?.term)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.before.0 + self.entries.len() as u64)
    }

    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}
