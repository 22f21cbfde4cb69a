//! Which peers a replica may work with, and whether it may take part itself.
//!
//! Raft assumes that a disk never goes back in time. A directory that is put back from a copy breaks that, so each
//! status is judged before any of Raft's messages pass:
//!
//! - A peer that has lost a start, a term or an entry which it was seen to have is an **old copy**. It is told so, and
//!   goes into quarantine: it neither votes nor takes entries until it is rebuilt.
//! - If no live peer could know, the old copy may have helped a second leader to commit other entries. Two replicas
//!   whose logs have **diverged** in that way exchange nothing more. The side with a majority goes on.
//!
//! Once logs have diverged the old copy has done its harm, and a quarantine could only leave both sides without a
//! majority. So a replica that knows of a divergence reports no peer as an old copy.

use std::collections::BTreeMap;

use tickspool_core::{Code, Notice};
use tickspool_journal::{HardState, Journal};

use super::storage::Storage;
use crate::partition::consensus::Consensus;
use crate::partition::context::PartitionContext;
use crate::partition::error::PartitionError;
use crate::partition::notes::{Notes, PEERS_MAX, PeerProgress};
use crate::peer::message::{Concern, NodeId, ReplicaHistory, ReplicaId, Start, Verdict};

/// The journal is given the latest notes this often. They reach the disk with its manifest's next update.
const NOTES_NANOS: u64 = 1_000_000_000;

pub(super) struct Trust {
    notes: Notes,
    notes_due: u64,
    /// Whether the present start is durable. A peer that heard of it sooner could take a crash for an old copy.
    is_start_durable: bool,
    /// The peers whose statuses the peer table holds.
    peers: BTreeMap<NodeId, Peer>,
}

struct Peer {
    replica: ReplicaId,
    start_id: u64,
    /// What this replica has found about the peer, and what the peer has found about this one.
    found: Option<Concern>,
    reported: Option<Concern>,
    is_quarantined: bool,
    can_spare_us: bool,
}

impl Peer {
    fn has_diverged(&self) -> bool {
        self.found.max(self.reported) == Some(Concern::Diverged)
    }

    fn concern(&self) -> Option<Concern> {
        let is_old_copy = self.is_quarantined || self.found == Some(Concern::OldCopy);
        if self.has_diverged() { Some(Concern::Diverged) } else { is_old_copy.then_some(Concern::OldCopy) }
    }
}

impl Trust {
    /// Records this process's start in a journal that has just recovered.
    pub(super) fn new(
        replica: ReplicaId,
        journal: &mut Journal,
        found: HardState,
        context: &mut PartitionContext,
    ) -> Result<Self, PartitionError> {
        let unknown = || PartitionError::Unreadable("the manifest holds unknown notes".to_owned());
        let mut notes = Notes::decode(journal.durable_notes()).ok_or_else(unknown)?;
        if context.config.has_peers {
            // A directory that is rebuilt in a running process must not pass for the same start.
            notes.add_start(context.config.seed ^ replica.0, found.term, journal.last_index());
        }
        let mut trust = Self { notes, notes_due: 0, is_start_durable: false, peers: BTreeMap::new() };
        if context.config.has_peers {
            trust.write_notes(journal);
        }
        trust.set_quarantine(trust.notes.quarantined_by, context);
        Ok(trust)
    }

    pub(super) fn is_start_durable(&self) -> bool {
        self.is_start_durable
    }

    pub(super) fn begin_turn(&mut self, journal: &mut Journal, context: &PartitionContext) {
        if !self.is_start_durable {
            let durable = Notes::decode(journal.durable_notes());
            self.is_start_durable = durable.is_some_and(|notes| notes.starts == self.notes.starts);
        }
        if context.now.monotonic >= self.notes_due {
            self.notes_due = context.now.monotonic + NOTES_NANOS;
            self.notes.clock = context.clock.settled_time().map_or(self.notes.clock, |time| time.0);
            journal.set_notes(self.notes.encode());
        }
    }

    /// Makes all that has been seen durable soon.
    pub(super) fn write_notes(&self, journal: &mut Journal) {
        journal.set_notes(self.notes.encode());
        journal.write_notes();
    }

    /// Forgets the peers that are no longer heard. They are judged again when they return.
    pub(super) fn tick(&mut self, context: &PartitionContext) {
        self.peers.retain(|&node, _| context.peers.status(node).is_some_and(|status| status.replica.is_some()));
    }

    /// Judges the status that the peer table holds for a node, and tells the peer table whether to trust it.
    pub(super) fn judge(&mut self, node: NodeId, storage: &mut Storage, context: &mut PartitionContext) {
        let Some(status) = context.peers.status(node) else { return };
        let Some((replica, theirs)) = status.replica.map(|it| it.id).zip(status.history.clone()) else { return };
        let Some(&start) = theirs.starts.last() else { return };
        if storage.consensus.cluster().is_some_and(|ours| context.peers.is_foreign(node, ours)) {
            return;
        }
        let earlier = self.peers.remove(&node).filter(|it| (it.replica, it.start_id) == (replica, start.id));
        let verdict =
            theirs.verdict.filter(|verdict| self.notes.starts.last().is_some_and(|own| own.id == verdict.start_id));
        let has_diverged = earlier.as_ref().is_some_and(|it| it.found == Some(Concern::Diverged))
            || theirs.commit_point.is_some_and(|it| storage.consensus.diverges_from(it, theirs.term));
        let mut peer = Peer {
            replica,
            start_id: start.id,
            found: has_diverged.then_some(Concern::Diverged),
            reported: verdict.and_then(|verdict| verdict.concern),
            is_quarantined: theirs.is_quarantined,
            can_spare_us: theirs.can_spare_recipient,
        };
        let may_report_old_copy = !peer.has_diverged() && !self.peers.values().any(Peer::has_diverged);
        if may_report_old_copy
            && self.notes.peer_progress.get(&replica).is_some_and(|seen| seen.is_forgotten_by(&theirs.starts))
        {
            peer.found = Some(Concern::OldCopy);
        } else if self.note_progress(replica, start, &theirs, &storage.consensus) {
            self.write_notes(&mut storage.journal);
        }
        if let Some(concern) = peer.concern().filter(|&it| earlier.as_ref().and_then(Peer::concern) != Some(it)) {
            raise_alarm(node, concern, context);
        }
        context.peers.set_trusted(node, peer.concern().or(peer.reported).is_none());
        let is_cleared =
            self.notes.quarantined_by == Some(replica) && verdict.is_some() && peer.reported != Some(Concern::OldCopy);
        self.peers.insert(node, peer);

        let quarantined_by = self.peers.values().find(|it| it.reported == Some(Concern::OldCopy) && !it.has_diverged());
        let quarantined_by = self.notes.quarantined_by.filter(|_| !is_cleared).or(quarantined_by.map(|it| it.replica));
        if quarantined_by != self.notes.quarantined_by {
            self.set_quarantine(quarantined_by, context);
            self.write_notes(&mut storage.journal);
        }
    }

    /// One of a peer's appends has shown that its log is not this one.
    pub(super) fn note_divergence(&mut self, node: NodeId, context: &mut PartitionContext) {
        if let Some(peer) = self.peers.get_mut(&node) {
            peer.found = Some(Concern::Diverged);
            raise_alarm(node, Concern::Diverged, context);
            context.peers.set_trusted(node, false);
        }
    }

    /// A leader hears of each acknowledgement, and so knows more than the peer's last status says.
    pub(super) fn note_acknowledgement(&mut self, replica: ReplicaId, term: u64, committed_index: u64) {
        if let Some(seen) = self.notes.peer_progress.get_mut(&replica) {
            (seen.term, seen.index) = (seen.term.max(term), seen.index.max(committed_index));
        }
    }

    pub(super) fn history(&self, recipient: NodeId, can_spare_recipient: bool, storage: &Storage) -> ReplicaHistory {
        let (consensus, durable) = (&storage.consensus, storage.journal.durable());
        ReplicaHistory {
            starts: self.notes.starts.clone(),
            term: consensus.term(),
            synced_term: durable.hard_state.term,
            synced_index: durable.index.min(consensus.committed()),
            commit_point: consensus.commit_point(),
            is_quarantined: self.notes.quarantined_by.is_some(),
            verdict: self.peers.get(&recipient).map(|peer| Verdict { start_id: peer.start_id, concern: peer.found }),
            can_spare_recipient,
        }
    }

    /// Why a peer is not trusted, if it is not.
    pub(super) fn concern_about(&self, node: NodeId) -> Option<Concern> {
        self.peers.get(&node)?.concern()
    }

    /// Why this replica has to be rebuilt, if it has. Of two that have diverged, that is the one without a majority.
    pub(super) fn own_concern(&self) -> Option<Concern> {
        let is_outvoted = self.peers.values().any(|peer| peer.has_diverged() && peer.can_spare_us);
        if is_outvoted { Some(Concern::Diverged) } else { self.notes.quarantined_by.map(|_| Concern::OldCopy) }
    }

    /// Whether another replica leads with a healthy majority that this one is no part of.
    pub(super) fn is_spared(&self) -> bool {
        self.peers.values().any(|peer| peer.can_spare_us)
    }

    /// Returns whether the start is one that had not been seen.
    fn note_progress(
        &mut self,
        replica: ReplicaId,
        start: Start,
        theirs: &ReplicaHistory,
        consensus: &Consensus,
    ) -> bool {
        let peer_progress = &mut self.notes.peer_progress;
        if peer_progress.get(&replica).is_some_and(|seen| seen.start_id == start.id) {
            self.note_acknowledgement(replica, theirs.synced_term, theirs.synced_index);
            return false;
        }
        if peer_progress.len() >= PEERS_MAX {
            peer_progress
                .retain(|&known, _| consensus.latest_membership().is_some_and(|it| it.node_of(known).is_some()));
        }
        let has_room = peer_progress.len() < PEERS_MAX || peer_progress.contains_key(&replica);
        let seen = PeerProgress {
            start_number: start.number,
            start_id: start.id,
            term: theirs.synced_term,
            index: theirs.synced_index,
        };
        peer_progress.extend(has_room.then_some((replica, seen)));
        has_room
    }

    fn set_quarantine(&mut self, quarantined_by: Option<ReplicaId>, context: &mut PartitionContext) {
        self.notes.quarantined_by = quarantined_by;
        context.peers.set_quarantined(quarantined_by.is_some());
        if quarantined_by.is_some() {
            let text = "has lost what its peers saw it hold, so its data directory is an old copy; it does not vote, \
                        and is rebuilt once the others have a healthy majority without it";
            context.notify(Notice::alarm, Code::OldCopy, text);
        }
    }
}

fn raise_alarm(node: NodeId, concern: Concern, context: &mut PartitionContext) {
    match concern {
        Concern::OldCopy => {
            let text = format_args!(
                "finds that node {node} runs on an old copy of its data directory, and does not count its vote"
            );
            context.notify(Notice::alarm, Code::OldCopy, text)
        }
        Concern::Diverged => {
            let text = format_args!(
                "and node {node} have committed different entries, as happens after a node has run on an old copy of its \
                 data; whichever lacks a majority keeps its data in a folder diverged-N, and is rebuilt"
            );
            context.notify(Notice::alarm, Code::ReplicasDiverged, text)
        }
    }
}
