//! How to open one partition's replica.

use tickspool_core::{PartitionId, StoreLimits};
use tickspool_journal::{MemberFile, OpenMode, Options};

use super::membership::Membership;
use crate::peer::message::{NodeId, ReplicaId};

/// How to open one partition's replica.
#[derive(Clone, Debug)]
pub struct PartitionPlan {
    /// The partition.
    pub id: PartitionId,
    /// The data directory's member file.
    pub member: MemberFile,
    /// Its journal's settings.
    pub journal: Options,
    /// The memory that its store may use.
    pub limits: StoreLimits,
    /// The nodes that this one was started with, itself included, in order. They found the cluster if all are blank,
    /// and otherwise join it by themselves.
    pub nodes: Vec<NodeId>,
    /// The directory takes the place of a damaged one. It is blank, but must not found an empty cluster.
    pub is_replacement: bool,
    /// The most bytes a second at which it sends a snapshot.
    pub repair_rate: u64,
}

impl PartitionPlan {
    pub(super) fn replica(&self) -> ReplicaId {
        ReplicaId::of(self.member.incarnation)
    }

    pub(super) fn mode(&self) -> OpenMode {
        if self.member.formatted { OpenMode::Existing } else { OpenMode::New }
    }

    /// A directory that was made without peers is a cluster of one from the start, and has no founding entry.
    pub(super) fn first_membership(&self) -> Option<Membership> {
        let only = (NodeId(self.member.member_id as u16), self.replica());
        (self.member.cluster_id != 0).then(|| Membership::of_voters(self.member.cluster_id, [only]))
    }
}
