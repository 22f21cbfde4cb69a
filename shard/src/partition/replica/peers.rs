//! What a replica hears from the others, and what it tells them of itself.

use tickspool_core::{Code, Notice};

use super::storage::ENTRY_OVERHEAD_BYTES;
use super::{Replica, Role};
use crate::partition::context::PartitionContext;
use crate::partition::error::PartitionError;
use crate::partition::report::{NodeReport, Report, Standing};
use crate::peer::message::{Lane, LogEntry, NodeId, PeerMessage, RaftKind, RaftMessage, ReplicaHistory, ReplicaStatus};

/// A follower whose disk is this far behind turns entries away. The leader sends them again.
const UNWRITTEN_BYTES_MAX: u64 = 32 << 20;
const SMALL_APPEND_BYTES: u64 = 12 << 10;
const ENTRY_HEADER_BYTES_MAX: usize = 64;
/// A checkpoint of entries that will never be committed makes room seem to be coming for ever, so the wait is limited.
const ROOM_TIMEOUT_NANOS: u64 = 3_000_000_000;

impl Replica {
    pub(in crate::partition) fn status(&self) -> ReplicaStatus {
        let journal = &self.storage.journal;
        ReplicaStatus {
            id: self.plan.replica(),
            cluster: self.cluster(),
            is_blank: self.is_blank(),
            needs_snapshot: self.lacks_data || self.is_full,
            entry_bytes_max: journal.entry_bytes_max() as u32,
            last_index: journal.last_index(),
            room: journal.room(),
            may_free: self.receiver.is_some() || self.lacks_data || self.storage.may_free(self.role.store()),
        }
    }

    /// The history that this replica sends a peer, or `None` until its present start is durable.
    pub(in crate::partition) fn history(
        &self,
        recipient: NodeId,
        context: &PartitionContext,
    ) -> Option<ReplicaHistory> {
        let history = || self.trust.history(recipient, self.can_spare(recipient, context), &self.storage);
        self.trust.is_start_durable().then(history)
    }

    pub(in crate::partition) fn report(&self, leader: Option<NodeId>, context: &PartitionContext) -> Report {
        let (consensus, own, trust) = (&self.storage.consensus, self.status(), &self.trust);
        let membership = consensus.membership();
        let nodes =
            membership.iter().flat_map(|membership| &membership.nodes).filter(|(_, replicas)| !replicas.has_left());
        let mut nodes =
            Vec::from_iter(nodes.map(|(&node, _)| node).chain(context.peers.heard_from()).chain([context.config.node]));
        nodes.sort_unstable();
        nodes.dedup();
        let report_on = |node| {
            let (found, concern) = match node == context.config.node {
                true => (Some(own), trust.own_concern()),
                false => (context.peers.status(node).and_then(|status| status.replica), trust.concern_about(node)),
            };
            let standing = match membership.and_then(|membership| membership.nodes.get(&node)) {
                Some(replicas) if replicas.is_removed && !replicas.has_left() => Standing::Leaving,
                Some(replicas) if replicas.is_removed => Standing::Outsider,
                Some(replicas)
                    if replicas.learner.is_none()
                        && found.map_or(replicas.voter.is_some(), |it| replicas.voter == Some(it.id)) =>
                {
                    Standing::Voter
                }
                Some(_) => Standing::Learner,
                None => Standing::Outsider,
            };
            let (last_entry, needs_snapshot) =
                (found.map(|it| it.last_index), found.is_some_and(|it| it.needs_snapshot));
            NodeReport { node, standing, last_entry, needs_snapshot, concern }
        };
        Report {
            cluster: consensus.cluster(),
            term: consensus.term(),
            leader,
            committed: consensus.committed(),
            nodes: nodes.into_iter().map(report_on).collect(),
            bad_frames: context.bad_frames,
            concern: trust.own_concern(),
            is_dispensable: trust.is_spared() || self.can_spare(context.config.node, context),
        }
    }

    /// Decides whether to trust the status that has come from a node.
    pub(in crate::partition) fn judge(&mut self, node: NodeId, context: &mut PartitionContext) {
        self.trust.judge(node, &mut self.storage, context);
        let has_replica = context.peers.status(node).is_some_and(|status| status.replica.is_some());
        if has_replica && context.peers.replica(node).is_none() {
            self.end_snapshots_with(node, "its sender is not trusted", context);
        }
    }

    pub(in crate::partition) fn receive(
        &mut self,
        from: NodeId,
        message: PeerMessage,
        context: &mut PartitionContext,
    ) -> Result<(), PartitionError> {
        match (message, &mut self.role) {
            (PeerMessage::Raft(message), _) => return self.step(from, message, context),
            (PeerMessage::Receiving { term }, _) => {
                context
                    .peers
                    .replica(from)
                    .into_iter()
                    .for_each(|it| self.storage.consensus.hear_receiving(it.id, term));
            }
            (PeerMessage::Request(generation, request), _) => self.handle_relayed(from, generation, request, context),
            (PeerMessage::Change { node, is_member }, Role::Leading(leader)) => {
                leader.membership.request_change(node, is_member)
            }
            (PeerMessage::Snapshot(id, part), _) => self.take_snapshot_part(from, id, part, context),
            (PeerMessage::SnapshotAnswer(id, answer), _) => self.take_snapshot_answer(id, answer, context),
            _ => {}
        }
        Ok(())
    }

    pub(in crate::partition) fn lane_changed(
        &mut self,
        node: NodeId,
        lane: Lane,
        is_open: bool,
        context: &mut PartitionContext,
    ) {
        match (lane, is_open, &mut self.role) {
            (Lane::Clients, true, Role::Leading(leader)) => leader.begin_generation(node, &self.storage, context),
            (Lane::Clients, false, Role::Leading(leader)) if !leader.is_draining() => leader.dismiss(node),
            (Lane::Raft, false, _) => self.peer_gone(node, context),
            (Lane::Snapshot, false, _) => self.end_snapshots_with(node, "its connection broke", context),
            _ => {}
        }
    }

    /// A large message is arriving from a peer, and its heartbeats and statuses wait behind it.
    pub(in crate::partition) fn hear_bytes_from(&mut self, node: NodeId, context: &mut PartitionContext) {
        if let Some(replica) = context.peers.replica(node).map(|status| status.id)
            && context.peers.hear_replica(node, replica)
            && self.storage.consensus.hear_bytes_from(replica)
        {
            self.receiving_from = Some(node);
        }
    }

    /// A peer's replica has closed, or its connection has. the peer table must not have heard of that yet.
    pub(in crate::partition) fn peer_gone(&mut self, node: NodeId, context: &PartitionContext) {
        if let Some(status) = context.peers.replica(node) {
            self.storage.consensus.suspect(status.id);
            // This is the moment after which its directory could be put back from a copy.
            self.trust.write_notes(&mut self.storage.journal);
        }
    }

    pub(super) fn note_full(&mut self, context: &mut PartitionContext) {
        if !std::mem::replace(&mut self.is_full, true) {
            context.notify(
                Notice::alarm,
                Code::ReplicaFull,
                "has no room to keep up with its leader; consume messages, free disk space or raise --journal-bytes",
            );
        }
    }

    /// Whether this replica leads, and has a majority of voters that hold its log without counting this node's.
    fn can_spare(&self, node: NodeId, context: &PartitionContext) -> bool {
        let consensus = &self.storage.consensus;
        let is_healthy = |voter| {
            let follows =
                context.peers.status_of(voter).is_some_and(|it| !it.needs_snapshot) && consensus.matched(voter) > 0;
            follows || voter == consensus.replica()
        };
        let voters = consensus.membership().filter(|_| self.is_leading()).into_iter().flat_map(|it| it.voters());
        2 * voters.filter(|&(other, voter)| other != node && is_healthy(voter)).count() > consensus.voters().count()
    }

    fn end_snapshots_with(&mut self, node: NodeId, reason: &str, context: &mut PartitionContext) {
        if self.sender.as_ref().is_some_and(|sender| sender.node == node) {
            self.end_sending(context);
        } else if self.receiver.as_ref().is_some_and(|receiver| receiver.node == node) {
            self.end_receiving(reason, context);
        }
    }

    fn step(
        &mut self,
        from: NodeId,
        mut message: RaftMessage,
        context: &mut PartitionContext,
    ) -> Result<(), PartitionError> {
        let is_wanted = context.peers.hear_replica(from, message.from)
            && self.takes_part()
            && match message.kind {
                RaftKind::Append => self.may_reclaim(),
                RaftKind::TimeoutNow => self.may_campaign(context),
                _ => true,
            };
        if !is_wanted {
            return Ok(());
        }
        if self.storage.consensus.is_contradicted_by(&message) {
            self.trust.note_divergence(from, context);
            return Ok(());
        }
        let is_acknowledgement = message.kind == RaftKind::AppendResponse && !message.reject;
        let acknowledged = is_acknowledgement.then_some((message.from, message.term, message.index));
        self.trim_to_room(&mut message.entries, context);
        if message.term > self.storage.consensus.term() {
            self.flush(context);
        }
        let is_rival = message.kind == RaftKind::PreVote && self.may_campaign(context);
        let rivals_log = is_rival.then_some((message.index, message.log_term));
        let consensus = &mut self.storage.consensus;
        consensus.step(message)?;
        rivals_log.into_iter().for_each(|(index, term)| consensus.campaign_if_ahead_of(index, term));
        if let Some((replica, term, index)) =
            acknowledged.filter(|it| consensus.is_leader() && it.1 == consensus.term())
        {
            self.trust.note_acknowledgement(replica, term, index.min(consensus.committed()));
        }
        self.persist(context)
    }

    /// Drops from an append the entries that there is no room for. The append still carries the commit index, which the
    /// checkpoint that would make room may be waiting for.
    fn trim_to_room(&mut self, entries: &mut Vec<LogEntry>, context: &mut PartitionContext) {
        let (journal, now) = (&self.storage.journal, context.now.monotonic);
        if entries.is_empty() || journal.unwritten_bytes() >= UNWRITTEN_BYTES_MAX {
            return entries.clear();
        }
        // A follower cannot tell confirms from messages, so either may go into the reserve that is meant for confirms. But
        // compaction comes first, as it did on the leader, since it gains little in a journal with no slack at all.
        let awaits_compaction = !self.is_full && !journal.room_is_coming() && self.storage.may_free(self.role.store());
        let room = if awaits_compaction { journal.room().max(SMALL_APPEND_BYTES) } else { u64::MAX };
        let mut room = (room.min(journal.essential_room()) as usize).saturating_sub(ENTRY_OVERHEAD_BYTES);
        let fits = |entry: &&LogEntry| {
            let left = room.checked_sub(entry.data.len() + ENTRY_HEADER_BYTES_MAX);
            left.inspect(|&left| room = left).is_some() && entry.data.len() <= journal.entry_bytes_max()
        };
        entries.truncate(entries.iter().take_while(fits).count());
        if !entries.is_empty() {
            (self.is_full, self.lacks_room_since) = (false, None);
        } else if now >= *self.lacks_room_since.get_or_insert(now) + ROOM_TIMEOUT_NANOS
            || !self.storage.may_free(self.role.store())
        {
            self.note_full(context);
        }
    }
}
