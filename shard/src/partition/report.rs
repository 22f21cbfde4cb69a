//! One replica's view of its group, for operators.

pub use tickspool_wire::admin::{NodeReport, Standing};

use super::replica::Replica;
use super::site::Site;
use crate::peer::message::{Concern, NodeId};

/// One replica's view of its partition's group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// `None` until the cluster has been founded, and has taken this replica in.
    pub cluster: Option<u128>,
    /// It rises with each election.
    pub term: u64,
    /// The node that serves the partition, if any does and this one can reach it.
    pub leader: Option<NodeId>,
    /// The last entry that this replica knows a majority to have.
    pub committed: u64,
    /// In order.
    pub nodes: Vec<NodeReport>,
    /// The frames from other nodes that have failed their checksums here, since this process started.
    pub bad_frames: u64,
    /// Why this replica has to be rebuilt, if it has.
    pub concern: Option<Concern>,
    /// Whether the partition has a leader and a healthy majority without this replica.
    pub is_dispensable: bool,
}

impl Report {
    pub(super) fn new(replica: &Replica, leader: Option<NodeId>, site: &Site) -> Self {
        let (consensus, own, trust) = (replica.consensus(), replica.status(), replica.trust());
        let membership = consensus.membership();
        let seats = membership.iter().flat_map(|membership| &membership.seats).filter(|(_, seat)| !seat.is_vacated());
        let mut nodes =
            Vec::from_iter(seats.map(|(&node, _)| node).chain(site.roster.heard_from()).chain([site.config.node]));
        nodes.sort_unstable();
        nodes.dedup();
        let report_on = |node| {
            let (found, concern) = match node == site.config.node {
                true => (Some(own), trust.own_concern()),
                false => (site.roster.status(node).and_then(|status| status.replica), trust.concern_about(node)),
            };
            let standing = match membership.and_then(|membership| membership.seats.get(&node)) {
                Some(seat) if seat.is_removed && !seat.is_vacated() => Standing::Leaving,
                Some(seat) if seat.is_removed => Standing::Outsider,
                Some(seat)
                    if seat.learner.is_none() && found.map_or(seat.voter.is_some(), |it| seat.voter == Some(it.id)) =>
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
        Self {
            cluster: consensus.cluster(),
            term: consensus.term(),
            leader,
            committed: consensus.committed(),
            nodes: nodes.into_iter().map(report_on).collect(),
            bad_frames: site.bad_frames,
            concern: trust.own_concern(),
            is_dispensable: replica.is_dispensable(site),
        }
    }

    /// Why a member with these reports should be rebuilt now. A member is rebuilt whole, so every one of its partitions
    /// must have a healthy majority without it.
    pub fn reason_to_rebuild(reports: &[Self]) -> Option<Concern> {
        let concern = reports.iter().filter_map(|report| report.concern).max();
        concern.filter(|_| reports.iter().all(|report| report.is_dispensable))
    }

    /// What the report says of one node.
    pub fn standing_of(&self, node: NodeId) -> Standing {
        self.nodes.iter().find(|known| known.node == node).map_or(Standing::Outsider, |known| known.standing)
    }
}
