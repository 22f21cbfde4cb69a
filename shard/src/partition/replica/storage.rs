//! A replica's journal, with the Raft log in it and the work that keeps it small.

use bytes::Bytes;
use slab::Slab;
use tickspool_core::{BatchAddress, Generation, Store};
use tickspool_journal::{Journal, Unreadable};

use crate::partition::consensus::Consensus;
use crate::partition::read::start_read;
use crate::partition::reclaim::Reclaimer;

/// What the journal may add to an entry: headers, and padding to a block.
pub(super) const ENTRY_OVERHEAD_BYTES: usize = 8 << 10;
/// The token of the one read that Raft may have in flight. The reclaimer's tokens have the next higher bit.
pub(super) const FETCH_TOKEN: u64 = 1 << 62;

/// Who wants a batch read back.
#[derive(Clone, Copy)]
pub(super) enum Reader {
    Dispatcher,
    /// The frozen store with this id.
    Frozen(Generation),
}

pub(super) struct Storage {
    pub(super) journal: Journal,
    pub(super) consensus: Consensus,
    pub(super) reclaimer: Reclaimer,
    /// By token. A read may outlast its reader.
    reads: Slab<(Reader, BatchAddress)>,
}

impl Storage {
    pub(super) fn new(journal: Journal, consensus: Consensus, reclaimer: Reclaimer) -> Self {
        Self { journal, consensus, reclaimer, reads: Slab::new() }
    }

    pub(super) fn read(&mut self, reader: Reader, address: BatchAddress) -> Result<(), Unreadable> {
        let slot = self.reads.vacant_entry();
        start_read(&mut self.journal, address, slot.key() as u64)?;
        slot.insert((reader, address));
        Ok(())
    }

    pub(super) fn finish_read(&mut self, token: u64) -> (Reader, BatchAddress) {
        self.reads.remove(token as usize)
    }

    /// Whether the journal's room will grow without anything more being confirmed.
    pub(super) fn may_free(&self, store: &Store) -> bool {
        self.journal.room_is_coming() || self.reclaimer.may_free(&self.journal, store)
    }

    /// Whether every entry is committed, and durable here too.
    pub(super) fn is_settled(&self) -> bool {
        let last = self.journal.last_index();
        self.consensus.committed() == last && self.journal.durable().index == last
    }

    pub(super) fn propose(&mut self, kind: u8, time: u64, data: Bytes) -> tickspool_core::Place {
        self.consensus.propose(kind, time, data, &mut self.journal)
    }
}
