//! The leader's end of a snapshot.

use bytes::Bytes;
use tickspool_core::{BatchAddress, Code, Generation, Notice, Store};

use super::TIMEOUT_NANOS;
use crate::partition::context::PartitionContext;
use crate::partition::replica::frozen::{FrozenStore, Piece};
use crate::partition::replica::storage::Storage;
use crate::peer::message::{NodeId, PeerMessage, ReplicaId, SnapshotAnswer, SnapshotHead, SnapshotPart};

/// What may be on its way: being read, in the network, or not yet durable at the other end.
const WINDOW_BYTES: u64 = 4 << 20;
/// The rate may be made up after a pause of up to this long.
const BURST_NANOS: u64 = 10_000_000;
/// How long to wait for a commit that does not need the receiver.
const COMMIT_NANOS: u64 = 200_000_000;
const PROGRESS_NANOS: u64 = 5_000_000_000;

enum Step {
    /// It waits for its last entry to be durable and committed.
    Waiting,
    Offered,
    Sending,
    Ended,
}

pub(crate) struct Sender {
    pub(crate) node: NodeId,
    head: SnapshotHead,
    step: Step,
    store: FrozenStore,
    sent_bytes: u64,
    received_bytes: u64,
    bytes_per_second: u64,
    paused_until: u64,
    heard_at: u64,
    progress_due: u64,
}

impl Sender {
    /// Freezes a store that matches the log.
    pub(crate) fn new(
        (node, to): (NodeId, ReplicaId),
        store: &Store,
        storage: &mut Storage,
        bytes_per_second: u64,
        context: &mut PartitionContext,
    ) -> Self {
        let (end, now) = (storage.consensus.end_of_log(), context.now.monotonic);
        let head = SnapshotHead {
            to,
            leader_term: storage.consensus.term(),
            index: end.index,
            term: end.term,
            membership: end.membership,
            checksums: end.checksums,
            is_committed: false,
            live_bytes: store.live_bytes(),
            retained_bytes: store.retained_bytes(),
            checkpoint_bytes: store.checkpoint_bytes(),
        };
        Self {
            node,
            head,
            step: Step::Waiting,
            store: FrozenStore::new(store, storage, context),
            sent_bytes: 0,
            received_bytes: 0,
            bytes_per_second,
            paused_until: now,
            heard_at: now,
            progress_due: now,
        }
    }

    pub(crate) fn id(&self) -> Generation {
        self.store.id
    }

    /// Sends what it may. Returns false if the snapshot has to be given up.
    pub(crate) fn advance(&mut self, store: &Store, storage: &mut Storage, context: &mut PartitionContext) -> bool {
        let now = context.now.monotonic;
        if matches!(self.step, Step::Waiting) && storage.journal.durable().index >= self.head.index {
            self.head.is_committed = storage.consensus.committed() >= self.head.index;
            let is_decisive =
                now >= self.heard_at + COMMIT_NANOS && storage.consensus.would_commit(self.head.to, self.head.index);
            if self.head.is_committed || is_decisive {
                self.step = Step::Offered;
                self.send(SnapshotPart::Begin(self.head.clone()), context);
            }
        }
        while self.deadline().is_some_and(|due| due <= now) {
            let bytes = match self.store.next_piece(store, storage) {
                Ok(Piece::Slice(slice)) => {
                    let bytes = slice.len() as u64;
                    self.send(SnapshotPart::Slice(slice), context);
                    bytes
                }
                Ok(Piece::Reading(bytes)) => bytes,
                Ok(Piece::Waiting) => break,
                Ok(Piece::End) => {
                    self.send(SnapshotPart::End, context);
                    self.step = Step::Ended;
                    break;
                }
                Err(_) => return false,
            };
            self.sent_bytes += bytes;
            self.paused_until =
                self.paused_until.max(now.saturating_sub(BURST_NANOS)) + bytes * 1_000_000_000 / self.bytes_per_second;
            self.heard_at = self.heard_at.max(self.paused_until);
        }
        now < self.heard_at + TIMEOUT_NANOS
    }

    pub(crate) fn deadline(&self) -> Option<u64> {
        let has_window = self.sent_bytes < self.received_bytes + WINDOW_BYTES;
        (matches!(self.step, Step::Sending) && has_window && self.store.is_ready()).then_some(self.paused_until)
    }

    pub(crate) fn batch_read(&mut self, address: BatchAddress, bytes: Bytes, context: &mut PartitionContext) {
        self.store.read_finished();
        // What lay between retained batches was counted when the read began, and is not sent.
        self.sent_bytes -= u64::from(address.length) - bytes.len() as u64;
        self.send(SnapshotPart::Batch(address, bytes), context);
    }

    /// Returns false once the snapshot is over.
    pub(crate) fn hear(
        &mut self,
        answer: SnapshotAnswer,
        storage: &mut Storage,
        context: &mut PartitionContext,
    ) -> bool {
        let (node, now) = (self.node, context.now.monotonic);
        self.heard_at = self.heard_at.max(now);
        match answer {
            SnapshotAnswer::Received(bytes) => {
                self.received_bytes = self.received_bytes.saturating_add(bytes).min(self.sent_bytes)
            }
            SnapshotAnswer::Installed => {
                context.notify(
                    Notice::info,
                    Code::SnapshotSent,
                    format_args!("has brought node {node} up to entry {}", self.head.index),
                );
                storage.consensus.snapshot_installed(self.head.to, self.head.index);
                return false;
            }
            SnapshotAnswer::Refused => return false,
        }
        if matches!(self.step, Step::Offered) {
            self.step = Step::Sending;
        }
        if now >= self.progress_due {
            self.progress_due = now + PROGRESS_NANOS;
            let (done, all) = (
                self.received_bytes >> 20,
                (self.head.live_bytes + self.head.retained_bytes + self.head.checkpoint_bytes).div_ceil(1 << 20),
            );
            context.notify(
                Notice::info,
                Code::SnapshotProgress,
                format_args!("has sent node {node} {done} of about {all} MiB"),
            );
        }
        true
    }

    fn send(&self, part: SnapshotPart, context: &mut PartitionContext) {
        context.send(self.node, PeerMessage::Snapshot(self.id(), part));
    }
}
