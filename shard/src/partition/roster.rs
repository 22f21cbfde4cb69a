//! What one member knows of the others for one partition: which it can reach, and what they last said.

use std::collections::{BTreeMap, BTreeSet};

use crate::peer::message::{Lane, NodeId, ReplicaId, ReplicaStatus, Status};

/// A status this old, in ticks of our own, says nothing any more.
const STALE_TICKS: u32 = 40;

#[derive(Default)]
pub(super) struct Roster {
    open: BTreeSet<(NodeId, Lane)>,
    /// Each with its age in ticks.
    heard: BTreeMap<NodeId, (Status, u32)>,
}

impl Roster {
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

    pub(super) fn hear(&mut self, node: NodeId, status: Status) {
        self.heard.insert(node, (status, 0));
    }

    /// Whether the node has said that it holds this replica. If so, that counts as hearing from it.
    pub(super) fn vouch(&mut self, node: NodeId, replica: ReplicaId) -> bool {
        let heard = self.heard.get_mut(&node).filter(|(status, _)| status.replica.is_some_and(|it| it.id == replica));
        heard.map(|(_, age)| *age = 0).is_some()
    }

    pub(super) fn tick(&mut self) {
        self.heard.retain(|_, (_, age)| {
            *age += 1;
            *age < STALE_TICKS
        });
    }

    pub(super) fn status(&self, node: NodeId) -> Option<&Status> {
        self.heard.get(&node).map(|(status, _)| status)
    }

    pub(super) fn replica(&self, node: NodeId) -> Option<&ReplicaStatus> {
        self.heard.get(&node)?.0.replica.as_ref()
    }

    pub(super) fn status_of(&self, replica: ReplicaId) -> Option<&ReplicaStatus> {
        self.replica(self.node_of(replica)?)
    }

    pub(super) fn may_lead(&self, replica: ReplicaId) -> bool {
        let is_able = |status: &ReplicaStatus| status.id == replica && !status.needs_snapshot;
        self.heard.values().any(|(status, _)| !status.is_retiring && status.replica.as_ref().is_some_and(is_able))
    }

    pub(super) fn is_foreign(&self, node: NodeId, cluster: u128) -> bool {
        self.replica(node).and_then(|status| status.cluster).is_some_and(|theirs| theirs != cluster)
    }

    pub(super) fn heard_from(&self) -> impl Iterator<Item = NodeId> {
        self.heard.keys().copied()
    }

    pub(super) fn node_of(&self, replica: ReplicaId) -> Option<NodeId> {
        self.heard_from().find(|&node| self.replica(node).is_some_and(|status| status.id == replica))
    }
}
