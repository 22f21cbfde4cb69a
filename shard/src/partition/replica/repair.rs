//! When a replica sends a snapshot or takes one, and how blank replicas found a cluster.

use tickspool_core::{Code, Generation, Notice, Store};
use tickspool_journal::Entry;

use super::snapshot::{Installation, NO_ROOM, Receiver, Sender};
use super::{Ending, Phase, Replica};
use crate::partition::consensus::MEMBERSHIP;
use crate::partition::context::PartitionContext;
use crate::partition::membership::Membership;
use crate::peer::message::{Lane, NodeId, PeerMessage, SnapshotAnswer, SnapshotHead, SnapshotPart};

/// After a snapshot, its receiver's old status may still ask for one, so the next waits this long.
const SNAPSHOT_PAUSE_NANOS: u64 = 300_000_000;

impl Replica {
    pub(super) fn is_blank(&self) -> bool {
        self.storage.journal.last_index() == 0
            && self.storage.consensus.membership().is_none()
            && !self.plan.is_replacement
    }

    /// The first node writes the founding entry once it has seen that every node is blank. A wiped node can then never
    /// be one of a second founding, since that would need all the others too.
    pub(super) fn bootstrap_if_first(&mut self, context: &mut PartitionContext) {
        if !self.is_blank() || self.plan.nodes.first() != Some(&context.config.node) {
            return;
        }
        let blank = |&node| Some((node, context.peers.replica(node).filter(|status| status.is_blank)?.id));
        let Some(others) = self.plan.nodes[1..].iter().map(blank).collect::<Option<Vec<_>>>() else { return };
        let voters = others.into_iter().chain([(context.config.node, self.plan.replica())]);
        let data = Membership::of_voters(self.plan.member.incarnation, voters).encode();
        self.storage.journal.append(&Entry { index: 1, term: 1, kind: MEMBERSHIP, data, ..Entry::default() });
        context.notify(
            Notice::info,
            Code::ClusterFounded,
            format_args!("has founded a cluster of {} nodes", self.plan.nodes.len()),
        );
        self.close(Ending::Reopen, context);
    }

    /// Starts a snapshot for a replica that needs one. There is one at a time, which bounds their cost to clients.
    pub(super) fn offer_snapshot(&mut self, context: &mut PartitionContext) {
        let consensus = &mut self.storage.consensus;
        let behind = consensus.take_snapshot_needs();
        if self.sender.is_some() || !consensus.may_propose() || context.now.monotonic < self.snapshot_due {
            return;
        }
        let needy = consensus.membership().into_iter().flat_map(Membership::replicas).filter(|&(node, replica)| {
            let status = context.peers.status_of(replica).filter(|_| context.peers.is_open(node, Lane::Snapshot));
            status.is_some_and(|status| status.needs_snapshot || behind.contains(&replica))
        });
        // In turn, so that one which keeps refusing does not starve another.
        let Some(to) = needy.min_by_key(|&(node, _)| (Some(node) <= self.last_snapshot_to, node)) else { return };
        self.flush(context);
        self.last_snapshot_to = Some(to.0);
        self.sender = Some(Sender::new(to, self.role.store(), &mut self.storage, self.plan.repair_rate, context));
    }

    pub(super) fn take_snapshot_answer(
        &mut self,
        id: Generation,
        answer: SnapshotAnswer,
        context: &mut PartitionContext,
    ) {
        if self
            .sender
            .as_mut()
            .is_some_and(|sender| sender.id() == id && !sender.hear(answer, &mut self.storage, context))
        {
            self.end_sending(context);
        }
    }

    pub(super) fn take_snapshot_part(
        &mut self,
        from: NodeId,
        id: Generation,
        part: SnapshotPart,
        context: &mut PartitionContext,
    ) {
        let answer = match (&mut self.receiver, part) {
            (Some(receiver), part) if receiver.id == id => return receiver.take(part, context),
            (None, SnapshotPart::Begin(head)) => self.consider(from, id, head, context),
            (Some(_), SnapshotPart::Begin(_)) => {
                self.end_receiving("its sender has started another", context);
                Some(SnapshotAnswer::Refused)
            }
            _ => None,
        };
        answer.into_iter().for_each(|answer| context.send(from, PeerMessage::SnapshotAnswer(id, answer)));
    }

    pub(super) fn advance_snapshots(&mut self, context: &mut PartitionContext) {
        if self.sender.as_mut().is_some_and(|sender| !sender.advance(self.role.store(), &mut self.storage, context)) {
            self.end_sending(context);
        }
        let (term, journal) = (self.storage.consensus.term(), &mut self.storage.journal);
        if let Some(Err(reason)) = self.receiver.as_mut().map(|receiver| receiver.advance(term, journal, context)) {
            if reason == NO_ROOM {
                self.note_full(context);
            }
            self.end_receiving(&reason, context);
        }
    }

    pub(super) fn end_sending(&mut self, context: &PartitionContext) {
        self.sender = None;
        self.snapshot_due = context.now.monotonic + SNAPSHOT_PAUSE_NANOS;
    }

    /// Gives up a snapshot, unless all of it has come. A recovery is what forgets the part that was stored.
    pub(super) fn end_receiving(&mut self, reason: &str, context: &mut PartitionContext) {
        if self.receiver.as_ref().is_some_and(|receiver| receiver.installation() == Installation::Receiving) {
            context.notify(Notice::warning, Code::SnapshotAbandoned, format_args!("gave up a snapshot, as {reason}"));
            self.close(Ending::Reopen, context);
        }
    }

    /// Starts to take a snapshot, or returns what to say instead.
    fn consider(
        &mut self,
        from: NodeId,
        id: Generation,
        head: SnapshotHead,
        context: &mut PartitionContext,
    ) -> Option<SnapshotAnswer> {
        // A checkpoint needs a log that is committed, so only then can this replica make room by itself.
        let is_settled = self.storage.is_settled();
        if is_settled && self.storage.reclaimer.is_hurried() {
            return Some(SnapshotAnswer::Refused);
        }
        let (journal, consensus) = (&mut self.storage.journal, &self.storage.consensus);
        let is_current =
            head.to == consensus.replica() && head.leader_term == consensus.term() && !consensus.is_leader();
        let is_trusted = context.peers.replica(from).is_some();
        if !(is_current && is_trusted && self.phase == Phase::Running && self.storage.reclaimer.cancel(journal)) {
            return Some(SnapshotAnswer::Refused);
        }
        if !self.lacks_data && consensus.covers(head.index, head.term) {
            let is_durable = journal.durable().index >= head.index;
            return Some(if is_durable { SnapshotAnswer::Installed } else { SnapshotAnswer::Refused });
        }
        // The second figure allows for the worst of headers, padding and half-confirmed batches.
        let (least, most) = (
            head.live_bytes,
            head.live_bytes.saturating_add(head.checkpoint_bytes.saturating_mul(2)).saturating_mul(2),
        );
        let is_empty = self.lacks_data || journal.last_index() == 0;
        let may_empty = !is_empty && head.is_committed;
        // Retained messages are taken as far as they fit, with some room left for the log that follows.
        let (room, retained) = (journal.room(), head.retained_bytes.saturating_add(head.retained_bytes / 8));
        let fits_whole = room >= most.saturating_add(retained);
        let store = if !fits_whole && journal.room_is_coming() {
            return Some(SnapshotAnswer::Refused);
        } else if !fits_whole && !may_empty && is_settled && self.role.store().retained_bytes() > 0 {
            // What it retains now is older than what is coming, and is about to be replaced.
            context.report(self.role.store_mut().shed_down_to(0));
            self.storage.reclaimer.hurry();
            return Some(SnapshotAnswer::Refused);
        } else if fits_whole || (!may_empty && room >= least) {
            journal.set_checkpoint_estimate(head.checkpoint_bytes);
            Some(Store::new(self.plan.limits))
        } else if may_empty {
            // A majority without this replica has all that it has and more, so its data is of no use to anyone.
            context.notify(
                Notice::warning,
                Code::ReplicaEmptied,
                "is too far behind, and drops its stale data to make room for a snapshot",
            );
            None
        } else {
            self.note_full(context);
            return Some(SnapshotAnswer::Refused);
        };
        self.receiver = Some(Receiver::new(id, from, head, store, room.saturating_sub(most) / 9 * 8, context));
        None
    }
}
