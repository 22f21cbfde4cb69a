//! What one member knows of the others for one partition: which it can reach, and what they last said.

use std::collections::{BTreeMap, BTreeSet};

use crate::peer::message::{ClockReadings, Lane, NodeId, ReplicaId, ReplicaStatus, Status};

/// A peer's status is forgotten after this many of our own ticks.
const STALE_TICKS: u32 = 40;

/// [`replica`](Self::replica) and the methods built on it return only trusted replicas. So an untrusted replica exchanges
/// no Raft messages with this one, and counts towards no majority.
#[derive(Default)]
pub(super) struct PeerTable {
    open: BTreeSet<(NodeId, Lane)>,
    heard: BTreeMap<NodeId, Heard>,
    /// This member's own replica is an old copy, and works with nobody.
    is_quarantined: bool,
}

struct Heard {
    status: Status,
    /// When it came, on the monotonic clock.
    at: u64,
    age_ticks: u32,
    is_trusted: bool,
}

impl PeerTable {
    pub(super) fn set_open(&mut self, node: NodeId, lane: Lane, is_open: bool) {
        if is_open {
            self.open.insert((node, lane));
        } else {
            self.open.remove(&(node, lane));
        }
        if lane == Lane::Raft {
            self.heard.remove(&node);
        }
    }

    pub(super) fn is_open(&self, node: NodeId, lane: Lane) -> bool {
        self.open.contains(&(node, lane))
    }

    pub(super) fn reachable(&self) -> impl Iterator<Item = NodeId> {
        self.open_to(Lane::Raft)
    }

    pub(super) fn open_to(&self, lane: Lane) -> impl Iterator<Item = NodeId> {
        self.open.iter().filter(move |(_, open)| *open == lane).map(|&(node, _)| node)
    }

    /// The status is not trusted until it has been judged.
    pub(super) fn hear(&mut self, node: NodeId, status: Status, now: u64) {
        self.heard.insert(node, Heard { status, at: now, age_ticks: 0, is_trusted: false });
    }

    pub(super) fn set_trusted(&mut self, node: NodeId, is_trusted: bool) {
        self.heard.entry(node).and_modify(|heard| heard.is_trusted = is_trusted);
    }

    pub(super) fn set_quarantined(&mut self, is_quarantined: bool) {
        self.is_quarantined = is_quarantined;
    }

    /// Whether the node has said that it holds this replica, and is trusted. If so, that counts as hearing from it.
    pub(super) fn hear_replica(&mut self, node: NodeId, replica: ReplicaId) -> bool {
        let holds_it = self.replica(node).is_some_and(|status| status.id == replica);
        self.heard.get_mut(&node).filter(|_| holds_it).map(|heard| heard.age_ticks = 0).is_some()
    }

    pub(super) fn tick(&mut self) {
        self.heard.retain(|_, heard| {
            heard.age_ticks += 1;
            heard.age_ticks < STALE_TICKS
        });
    }

    /// What a node last said, whether or not it is trusted.
    pub(super) fn status(&self, node: NodeId) -> Option<&Status> {
        self.heard.get(&node).map(|heard| &heard.status)
    }

    /// What a node's clocks should read at this monotonic time. The time that its status took to come is left out, so
    /// they are never too high.
    pub(super) fn clocks(&self, node: NodeId, now: u64) -> Option<ClockReadings> {
        let heard = self.heard.get(&node)?;
        let (ClockReadings { wall, vote, log }, age) = (heard.status.clocks, now.saturating_sub(heard.at));
        Some(ClockReadings { wall: wall + age, vote: vote + age, log: log.map(|log| log + age) })
    }

    pub(super) fn replica(&self, node: NodeId) -> Option<&ReplicaStatus> {
        self.heard.get(&node).filter(|heard| heard.is_trusted && !self.is_quarantined)?.status.replica.as_ref()
    }

    pub(super) fn status_of(&self, replica: ReplicaId) -> Option<&ReplicaStatus> {
        self.replica(self.node_of(replica)?)
    }

    pub(super) fn may_lead(&self, replica: ReplicaId) -> bool {
        let is_able = |node| {
            self.status(node).is_some_and(|it| !it.is_retiring)
                && self.replica(node).is_some_and(|it| !it.needs_snapshot)
        };
        self.node_of(replica).is_some_and(is_able)
    }

    pub(super) fn is_foreign(&self, node: NodeId, cluster: u128) -> bool {
        self.status(node).and_then(|status| status.replica?.cluster).is_some_and(|theirs| theirs != cluster)
    }

    pub(super) fn heard_from(&self) -> impl Iterator<Item = NodeId> {
        self.heard.keys().copied()
    }

    pub(super) fn node_of(&self, replica: ReplicaId) -> Option<NodeId> {
        self.heard_from().find(|&node| self.replica(node).is_some_and(|status| status.id == replica))
    }
}
