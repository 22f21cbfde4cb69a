//! The leader's end of a snapshot.

use bytes::Bytes;
use tickspool_core::{BatchAddress, Census, Checkpoint, Code, Notice, Store, Ticket};

use super::PATIENCE_NANOS;
use crate::partition::replica::storage::{Reader, Storage};
use crate::partition::site::Site;
use crate::peer::message::{NodeId, PeerMessage, ReplicaId, SnapshotAnswer, SnapshotHead, SnapshotPart};

/// What may be on its way: being read, in the network, or not yet durable at the other end.
const WINDOW_BYTES: u64 = 4 << 20;
const READS_MAX: usize = 32;
/// The rate may be made up after a pause of up to this long.
const BURST_NANOS: u64 = 10_000_000;
/// How long to wait for a commit that does not need the receiver.
const COMMIT_NANOS: u64 = 200_000_000;
const PROGRESS_NANOS: u64 = 5_000_000_000;

enum Step {
    Deciding,
    Offered,
    Slices,
    Batches,
    /// The last reads are in flight.
    Finishing,
    Ended,
}

pub(crate) struct Sender {
    pub(crate) id: Ticket,
    pub(crate) node: NodeId,
    head: SnapshotHead,
    step: Step,
    slices: Checkpoint,
    batches: Census,
    reads: usize,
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
        site: &mut Site,
    ) -> Self {
        storage.journal.write_by(0);
        let (end, now) = (storage.consensus.end_of_log(), site.now.monotonic);
        let head = SnapshotHead {
            to,
            leader_term: storage.consensus.term(),
            index: end.index,
            term: end.term,
            membership: end.membership,
            lineage: end.lineage,
            is_committed: false,
            live_bytes: store.live_bytes(),
            checkpoint_bytes: store.checkpoint_bytes(),
        };
        Self {
            id: site.draw_ticket(head.leader_term),
            node,
            head,
            step: Step::Deciding,
            slices: store.freeze(),
            batches: store.census(),
            reads: 0,
            sent_bytes: 0,
            received_bytes: 0,
            bytes_per_second,
            paused_until: now,
            heard_at: now,
            progress_due: now,
        }
    }

    /// Sends what it may. Returns false if the snapshot has to be given up.
    pub(crate) fn advance(&mut self, storage: &mut Storage, site: &mut Site) -> bool {
        let now = site.now.monotonic;
        if matches!(self.step, Step::Deciding) && storage.journal.durable().index >= self.head.index {
            self.head.is_committed = storage.consensus.committed() >= self.head.index;
            let is_decisive =
                now >= self.heard_at + COMMIT_NANOS && storage.consensus.would_commit(self.head.to, self.head.index);
            if self.head.is_committed || is_decisive {
                self.step = Step::Offered;
                self.send(SnapshotPart::Begin(self.head.clone()), site);
            }
        }
        while self.deadline().is_some_and(|due| due <= now) {
            let bytes = match self.step {
                Step::Slices => self.send_slice(site),
                Step::Batches => match self.batches.next() {
                    // Space ran short, and it was recycled. Starting again is better than refusing producers.
                    Some((address, _)) if storage.read(Reader::Snapshot(self.id), address).is_err() => return false,
                    Some((address, _)) => {
                        self.reads += 1;
                        address.length.into()
                    }
                    None => self.turn_to(Step::Finishing),
                },
                _ => {
                    self.send(SnapshotPart::End, site);
                    self.turn_to(Step::Ended)
                }
            };
            self.sent_bytes += bytes;
            self.paused_until =
                self.paused_until.max(now.saturating_sub(BURST_NANOS)) + bytes * 1_000_000_000 / self.bytes_per_second;
            self.heard_at = self.heard_at.max(self.paused_until);
        }
        now < self.heard_at + PATIENCE_NANOS
    }

    pub(crate) fn deadline(&self) -> Option<u64> {
        match self.step {
            Step::Slices | Step::Batches
                if self.sent_bytes < self.received_bytes + WINDOW_BYTES && self.reads < READS_MAX =>
            {
                Some(self.paused_until)
            }
            Step::Finishing if self.reads == 0 => Some(0),
            _ => None,
        }
    }

    pub(crate) fn batch_read(&mut self, address: BatchAddress, bytes: Bytes, site: &mut Site) {
        self.reads -= 1;
        self.send(SnapshotPart::Batch(address, bytes), site);
    }

    /// Returns false once the snapshot is over.
    pub(crate) fn hear(&mut self, answer: SnapshotAnswer, storage: &mut Storage, site: &mut Site) -> bool {
        let (node, now) = (self.node, site.now.monotonic);
        self.heard_at = self.heard_at.max(now);
        match answer {
            SnapshotAnswer::Received(bytes) => {
                self.received_bytes = self.received_bytes.saturating_add(bytes).min(self.sent_bytes)
            }
            SnapshotAnswer::Installed => {
                site.notify(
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
            self.step = Step::Slices;
        }
        if now >= self.progress_due {
            self.progress_due = now + PROGRESS_NANOS;
            let (done, all) =
                (self.received_bytes >> 20, (self.head.live_bytes + self.head.checkpoint_bytes).div_ceil(1 << 20));
            site.notify(
                Notice::info,
                Code::SnapshotProgress,
                format_args!("has sent node {node} {done} of about {all} MiB"),
            );
        }
        true
    }

    fn send_slice(&mut self, site: &mut Site) -> u64 {
        let Some(slice) = self.slices.next_slice() else { return self.turn_to(Step::Batches) };
        let bytes = slice.len() as u64;
        self.send(SnapshotPart::Slice(slice), site);
        bytes
    }

    /// That takes no bytes.
    fn turn_to(&mut self, step: Step) -> u64 {
        self.step = step;
        0
    }

    fn send(&self, part: SnapshotPart, site: &mut Site) {
        site.send(self.node, PeerMessage::Snapshot(self.id, part));
    }
}
