//! Who holds a partition's replicas. Each change is a log entry that states the whole of it.
//!
//! ```text
//! | cluster id u128 | for each node: id u16, is removed u8, voter u64, learner u64 (0 for none) |
//! ```

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BufMut, Bytes};

use crate::peer::message::{NodeId, ReplicaId};

/// The most nodes that a checkpoint has room for, removed ones included.
pub(super) const NODES_MAX: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Membership {
    pub(super) cluster: u128,
    pub(super) nodes: BTreeMap<NodeId, NodeReplicas>,
}

/// One node's replicas. While a new disk catches up, the node has both the old voter and the new learner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct NodeReplicas {
    pub(super) voter: Option<ReplicaId>,
    pub(super) learner: Option<ReplicaId>,
    /// A removed node stays listed, so that it does not rejoin just because the others were started with its address.
    pub(super) is_removed: bool,
}

impl NodeReplicas {
    pub(super) fn has_left(&self) -> bool {
        self.is_removed && self.voter.is_none() && self.learner.is_none()
    }
}

impl Membership {
    pub(super) fn of_voters(cluster: u128, voters: impl IntoIterator<Item = (NodeId, ReplicaId)>) -> Self {
        let replicas = |(node, voter)| (node, NodeReplicas { voter: Some(voter), ..NodeReplicas::default() });
        Self { cluster, nodes: voters.into_iter().map(replicas).collect() }
    }

    /// In the order of their nodes.
    pub(super) fn voters(&self) -> impl Iterator<Item = (NodeId, ReplicaId)> + Clone {
        self.nodes.iter().filter_map(|(&node, replicas)| Some((node, replicas.voter?)))
    }

    pub(super) fn learners(&self) -> impl Iterator<Item = (NodeId, ReplicaId)> + Clone {
        self.nodes.iter().filter_map(|(&node, replicas)| Some((node, replicas.learner?)))
    }

    pub(super) fn replicas(&self) -> impl Iterator<Item = (NodeId, ReplicaId)> + Clone {
        self.voters().chain(self.learners())
    }

    pub(super) fn node_of(&self, replica: ReplicaId) -> Option<NodeId> {
        self.replicas().find(|&(_, known)| known == replica).map(|(node, _)| node)
    }

    pub(super) fn is_member(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|replicas| !replicas.is_removed)
    }

    pub(super) fn encode(&self) -> Bytes {
        let mut out = self.cluster.to_le_bytes().to_vec();
        for (node, replicas) in &self.nodes {
            out.put_u16_le(node.0);
            out.put_u8(replicas.is_removed.into());
            out.put_u64_le(replicas.voter.map_or(0, |replica| replica.0));
            out.put_u64_le(replicas.learner.map_or(0, |replica| replica.0));
        }
        out.into()
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut membership = Self { cluster: bytes.try_get_u128_le().ok()?, nodes: BTreeMap::new() };
        while !bytes.is_empty() {
            let (node, is_removed) = (NodeId(bytes.try_get_u16_le().ok()?), bytes.try_get_u8().ok()? != 0);
            let mut replica = || bytes.try_get_u64_le().ok().map(|id| (id != 0).then_some(ReplicaId(id)));
            membership.nodes.insert(node, NodeReplicas { voter: replica()?, learner: replica()?, is_removed });
        }
        let has_voter = membership.voters().next().is_some();
        let ids = BTreeSet::from_iter(membership.replicas().map(|(_, replica)| replica));
        let are_ids_distinct = ids.len() == membership.replicas().count();
        (has_voter && are_ids_distinct && membership.nodes.len() <= NODES_MAX).then_some(membership)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_membership_has_its_golden_bytes_and_no_shorter_part_of_them_is_one() {
        let mut membership = Membership::of_voters(9, [(NodeId(1), ReplicaId(7))]);
        membership.nodes.insert(NodeId(2), NodeReplicas { voter: None, learner: Some(ReplicaId(8)), is_removed: true });
        let replicas = |head: [u8; 3], voter: u64, learner: u64| {
            [&head[..], &voter.to_le_bytes(), &learner.to_le_bytes()].concat()
        };
        let bytes = [9u128.to_le_bytes().to_vec(), replicas([1, 0, 0], 7, 0), replicas([2, 0, 1], 0, 8)].concat();
        assert_eq!(membership.encode(), bytes);
        assert_eq!(Membership::decode(&bytes), Some(membership));
        assert!(
            (0..bytes.len())
                .filter(|&length| length != 35)
                .all(|length| Membership::decode(&bytes[..length]).is_none())
        );
    }
}
