//! Who holds a partition's replicas. Each change is a log entry that states the whole of it.
//!
//! ```text
//! | cluster id u128 | for each node: id u16, is removed u8, voter u64, learner u64 (0 for none) |
//! ```

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BufMut, Bytes};

use crate::peer::message::{NodeId, ReplicaId};

/// Removed nodes count too. A checkpoint has room for this many.
pub(super) const SEATS_MAX: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Membership {
    pub(super) cluster: u128,
    pub(super) seats: BTreeMap<NodeId, Seat>,
}

/// One node's place. While a new disk catches up, the seat has both the old voter and the new learner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Seat {
    pub(super) voter: Option<ReplicaId>,
    pub(super) learner: Option<ReplicaId>,
    /// It stays listed, so that it is not taken back just because the others were started with its address.
    pub(super) is_removed: bool,
}

impl Seat {
    pub(super) fn is_vacated(&self) -> bool {
        self.is_removed && self.voter.is_none() && self.learner.is_none()
    }
}

impl Membership {
    pub(super) fn of_voters(cluster: u128, voters: impl IntoIterator<Item = (NodeId, ReplicaId)>) -> Self {
        let seat = |(node, voter)| (node, Seat { voter: Some(voter), ..Seat::default() });
        Self { cluster, seats: voters.into_iter().map(seat).collect() }
    }

    /// In the order of their nodes.
    pub(super) fn voters(&self) -> impl Iterator<Item = (NodeId, ReplicaId)> + Clone {
        self.seats.iter().filter_map(|(&node, seat)| Some((node, seat.voter?)))
    }

    pub(super) fn learners(&self) -> impl Iterator<Item = (NodeId, ReplicaId)> + Clone {
        self.seats.iter().filter_map(|(&node, seat)| Some((node, seat.learner?)))
    }

    pub(super) fn replicas(&self) -> impl Iterator<Item = (NodeId, ReplicaId)> + Clone {
        self.voters().chain(self.learners())
    }

    pub(super) fn node_of(&self, replica: ReplicaId) -> Option<NodeId> {
        self.replicas().find(|&(_, known)| known == replica).map(|(node, _)| node)
    }

    pub(super) fn is_member(&self, node: NodeId) -> bool {
        self.seats.get(&node).is_some_and(|seat| !seat.is_removed)
    }

    pub(super) fn encode(&self) -> Bytes {
        let mut out = self.cluster.to_le_bytes().to_vec();
        for (node, seat) in &self.seats {
            out.put_u16_le(node.0);
            out.put_u8(seat.is_removed.into());
            out.put_u64_le(seat.voter.map_or(0, |replica| replica.0));
            out.put_u64_le(seat.learner.map_or(0, |replica| replica.0));
        }
        out.into()
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut membership = Self { cluster: bytes.try_get_u128_le().ok()?, seats: BTreeMap::new() };
        while !bytes.is_empty() {
            let (node, is_removed) = (NodeId(bytes.try_get_u16_le().ok()?), bytes.try_get_u8().ok()? != 0);
            let mut replica = || bytes.try_get_u64_le().ok().map(|id| (id != 0).then_some(ReplicaId(id)));
            membership.seats.insert(node, Seat { voter: replica()?, learner: replica()?, is_removed });
        }
        let has_voter = membership.voters().next().is_some();
        let ids = BTreeSet::from_iter(membership.replicas().map(|(_, replica)| replica));
        let are_ids_distinct = ids.len() == membership.replicas().count();
        (has_voter && are_ids_distinct && membership.seats.len() <= SEATS_MAX).then_some(membership)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_membership_has_its_golden_bytes_and_no_shorter_part_of_them_is_one() {
        let mut membership = Membership::of_voters(9, [(NodeId(1), ReplicaId(7))]);
        membership.seats.insert(NodeId(2), Seat { voter: None, learner: Some(ReplicaId(8)), is_removed: true });
        let seat = |head: [u8; 3], voter: u64, learner: u64| {
            [&head[..], &voter.to_le_bytes(), &learner.to_le_bytes()].concat()
        };
        let bytes = [9u128.to_le_bytes().to_vec(), seat([1, 0, 0], 7, 0), seat([2, 0, 1], 0, 8)].concat();
        assert_eq!(membership.encode(), bytes);
        assert_eq!(Membership::decode(&bytes), Some(membership));
        assert!(
            (0..bytes.len())
                .filter(|&length| length != 35)
                .all(|length| Membership::decode(&bytes[..length]).is_none())
        );
    }
}
