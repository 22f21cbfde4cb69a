//! Reads out a store as it was at one entry of the log, while the live store moves on. Snapshots and backups use it.

use bytes::Bytes;
use tickspool_core::{Checkpoint, Generation, Store};
use tickspool_journal::Unreadable;

use super::storage::{Reader, Storage};
use crate::partition::context::PartitionContext;
use crate::partition::reclaim::PinnedBatches;

const READS_MAX: usize = 32;

/// Gives the slices of a checkpoint, and then reads each batch that the checkpoint names.
pub(super) struct FrozenStore {
    /// Marks its reads, which may outlast it.
    pub(super) id: Generation,
    /// The last entry that it includes. Nothing may be read before that entry is durable.
    pub(super) index: u64,
    slices: Checkpoint,
    /// `None` once every read has been started.
    batches: Option<PinnedBatches>,
    reads: usize,
}

pub(super) enum Piece {
    Slice(Bytes),
    /// A batch of this many bytes is being read. Call [`FrozenStore::read_finished`] when it has come.
    Reading(u64),
    /// There is nothing this time.
    Waiting,
    End,
}

impl FrozenStore {
    /// The store must match the log.
    pub(super) fn new(store: &Store, storage: &mut Storage, context: &mut PartitionContext) -> Self {
        storage.journal.write_by(0);
        Self {
            id: context.next_generation(storage.consensus.term()),
            index: storage.journal.last_index(),
            slices: store.freeze(),
            batches: Some(storage.reclaimer.pin(store)),
            reads: 0,
        }
    }

    /// Whether [`next_piece`](Self::next_piece) may be called before another read has finished.
    pub(super) fn is_ready(&self) -> bool {
        self.reads < if self.batches.is_some() { READS_MAX } else { 1 }
    }

    /// `current` is the store as it is now.
    ///
    /// # Errors
    /// The journal ran short of room, and has recycled the next pending batch in spite of the pin.
    pub(super) fn next_piece(&mut self, current: &Store, storage: &mut Storage) -> Result<Piece, Unreadable> {
        if let Some(slice) = self.slices.next_slice() {
            return Ok(Piece::Slice(slice));
        }
        let Some((address, _)) = self.batches.as_ref().and_then(|batches| batches.borrow_mut().next()) else {
            self.batches = None;
            return Ok(if self.reads == 0 { Piece::End } else { Piece::Waiting });
        };
        let mut read = |address| storage.read(Reader::Frozen(self.id), address).map(|()| address);
        let address = match read(address) {
            Ok(address) => address,
            // Pins give way whenever the journal is full, as it always is if a domain retains all that fits. Retained
            // messages that were only moved must still be sent, since a gap would cost the receiver all before it.
            Err(_) if address.extent.is_some() => match current.find_retained(address).map(read) {
                Some(Ok(moved)) => moved,
                _ => return Ok(Piece::Waiting),
            },
            Err(error) => return Err(error),
        };
        self.reads += 1;
        Ok(Piece::Reading(address.length.into()))
    }

    pub(super) fn read_finished(&mut self) {
        self.reads -= 1;
    }
}
