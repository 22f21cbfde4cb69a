//! The follower's end of a snapshot.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use tickspool_core::{BatchAddress, Checkpoint, Generation, Place, Store};
use tickspool_journal::{CheckpointMeta, Journal, SegmentId};

use super::{NO_ROOM, TIMEOUT_NANOS};
use crate::partition::context::PartitionContext;
use crate::peer::message::{NodeId, PeerMessage, SnapshotAnswer, SnapshotHead, SnapshotPart};

/// How far a snapshot has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Installation {
    /// The old log stands, and the replica still votes.
    Receiving,
    /// The checkpoint is being written. The replica must do nothing more until it has recovered.
    Writing,
}

pub(crate) struct Receiver {
    pub(crate) id: Generation,
    pub(crate) node: NodeId,
    head: SnapshotHead,
    /// `None` if the replica is only giving up its data, to make room for the leader's next attempt.
    store: Option<Store>,
    /// How much of what the sender retains this journal can take. `None` once the store has been cut down to that.
    retained_bytes_max: Option<u64>,
    /// What waits for a segment. The sender's window bounds it.
    inbox: VecDeque<SnapshotPart>,
    /// The size, as sent, of each batch that is on its way to the disk.
    unwritten: VecDeque<u64>,
    segments: BTreeSet<SegmentId>,
    installation: Installation,
    slices: Option<Checkpoint>,
    heard_at: u64,
}

impl Receiver {
    pub(crate) fn new(
        id: Generation,
        node: NodeId,
        head: SnapshotHead,
        store: Option<Store>,
        retained_bytes_max: u64,
        context: &mut PartitionContext,
    ) -> Self {
        let (inbox, unwritten, segments) = Default::default();
        let (installation, heard_at) = (Installation::Receiving, context.now.monotonic);
        let mut receiver = Self {
            id,
            node,
            head,
            store,
            retained_bytes_max: Some(retained_bytes_max),
            inbox,
            unwritten,
            segments,
            installation,
            slices: None,
            heard_at,
        };
        match receiver.store {
            Some(_) => receiver.answer(SnapshotAnswer::Received(0), context),
            None => receiver.inbox.push_back(SnapshotPart::End),
        }
        receiver
    }

    pub(crate) fn installation(&self) -> Installation {
        self.installation
    }

    pub(crate) fn take(&mut self, part: SnapshotPart, context: &PartitionContext) {
        self.heard_at = context.now.monotonic;
        self.inbox.push_back(part);
    }

    /// Stores what it can.
    ///
    /// # Errors
    /// The snapshot has to be given up, for this reason.
    pub(crate) fn advance(
        &mut self,
        term: u64,
        journal: &mut Journal,
        context: &mut PartitionContext,
    ) -> Result<(), String> {
        if self.installation == Installation::Receiving {
            if term != self.head.leader_term || context.now.monotonic >= self.heard_at + TIMEOUT_NANOS {
                return Err("its sender has gone".to_owned());
            }
            self.store_parts(journal, context)?;
        }
        if let Some(slices) = self.slices.as_mut().filter(|_| journal.wants_slice()) {
            match slices.next_slice() {
                Some(slice) => journal.write_slice(slice),
                None => {
                    journal.publish(std::mem::take(&mut self.segments));
                    self.slices = None;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn has_work(&self, journal: &Journal) -> bool {
        self.slices.is_some() && journal.wants_slice()
    }

    pub(crate) fn batch_durable(&mut self, context: &mut PartitionContext) {
        if let Some(bytes) = self.unwritten.pop_front() {
            self.answer(SnapshotAnswer::Received(bytes), context);
        }
    }

    /// Tells the sender how it ended.
    pub(crate) fn end(self, is_published: bool, context: &mut PartitionContext) {
        let is_installed = is_published && self.store.is_some();
        self.answer(if is_installed { SnapshotAnswer::Installed } else { SnapshotAnswer::Refused }, context);
    }

    fn store_parts(&mut self, journal: &mut Journal, context: &mut PartitionContext) -> Result<(), String> {
        while let Some(part) = self.inbox.pop_front() {
            if !matches!(part, SnapshotPart::Slice(_))
                && let Some((store, bytes_max)) = self.store.as_mut().zip(self.retained_bytes_max.take())
            {
                context.report(store.shed_down_to(bytes_max));
                store.expect_retained();
            }
            match (part, &mut self.store) {
                (SnapshotPart::Slice(slice), Some(store)) => {
                    store.restore(&slice).map_err(|error| error.to_string())?;
                    self.answer(SnapshotAnswer::Received(slice.len() as u64), context);
                }
                (SnapshotPart::Batch(address, bytes), Some(store)) if store.has_passed_retained(address) => {
                    self.answer(SnapshotAnswer::Received(bytes.len() as u64), context);
                }
                (SnapshotPart::Batch(address, bytes), _) => {
                    if !self.store_batch(address, &bytes, journal)? {
                        self.inbox.push_front(SnapshotPart::Batch(address, bytes));
                        break;
                    }
                }
                (SnapshotPart::End, store) => {
                    store.iter_mut().for_each(Store::end_retained);
                    let SnapshotHead { index, term, membership, checksums, .. } = self.head.clone();
                    journal.begin_snapshot(CheckpointMeta { index, term, membership, checksums });
                    (self.installation, self.slices) = (Installation::Writing, store.as_ref().map(Store::freeze));
                    if self.slices.is_none() {
                        journal.publish([]);
                    }
                    break;
                }
                _ => return Err("its parts are out of order".to_owned()),
            }
        }
        Ok(())
    }

    /// Returns false if it has to wait for a segment.
    fn store_batch(&mut self, address: BatchAddress, bytes: &Bytes, journal: &mut Journal) -> Result<bool, String> {
        let store = self.store.as_mut().ok_or("its parts are out of order")?;
        let kept =
            if address.extent.is_some() { address.extract(bytes).map(Some) } else { store.repack(address, bytes) };
        let kept = kept.map_err(|error| error.to_string())?.ok_or("it has a stray batch")?;
        if kept.len() > journal.entry_bytes_max() {
            return Err(
                "it has a message larger than this directory's segments; make it anew with a larger --journal-bytes"
                    .to_owned(),
            );
        }
        let Some(position) = journal.append_cold(kept.clone()) else {
            return if journal.room_is_coming() { Ok(false) } else { Err(NO_ROOM.to_owned()) };
        };
        // The checkpoint that names the new place is published only once the place is durable.
        store.adopt(address, &kept, Place(position.to_bits()));
        self.segments.insert(position.segment());
        self.unwritten.push_back(bytes.len() as u64);
        Ok(true)
    }

    fn answer(&self, answer: SnapshotAnswer, context: &mut PartitionContext) {
        context.send(self.node, PeerMessage::SnapshotAnswer(self.id, answer));
    }
}
