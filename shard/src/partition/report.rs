//! One replica's view of its group, for operators.

use tickspool_wire::admin::{Concern, NodeId};
pub use tickspool_wire::admin::{NodeReport, Standing};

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
