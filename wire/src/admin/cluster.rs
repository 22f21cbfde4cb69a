//! A cluster's replicas and its clients.

use serde::{Deserialize, Serialize};

use super::address::ClientAddress;
use super::id::NodeId;

/// A cluster, as one node sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterStatus {
    /// Whether any one node could be stopped now.
    pub healthy: bool,
    /// If not, a sentence for each node and cause.
    pub problems: Vec<String>,
    /// In order.
    pub partitions: Vec<PartitionStatus>,
}

/// One partition's Raft group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartitionStatus {
    /// It rises with each election.
    pub term: u64,
    /// The node that serves the partition, if any does and this one can reach it.
    pub leader: Option<NodeId>,
    /// The last entry that this node knows a majority to have.
    pub committed: u64,
    /// In order.
    pub nodes: Vec<NodeReport>,
    /// The nodes that lack entries which the leader had a second or two ago.
    pub behind: Vec<NodeId>,
    /// The frames from other nodes that have failed their checksums here, since this process started.
    pub bad_frames: u64,
}

/// One node's part in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeReport {
    /// Which one.
    pub node: NodeId,
    /// Its part.
    pub standing: Standing,
    /// The last entry in its log, or `None` if its replica is down or out of reach.
    pub last_entry: Option<u64>,
    /// Whether it has no room for the log or has dropped its data, however far its log goes.
    pub needs_snapshot: bool,
    /// Why its replica is not trusted, if it is not.
    pub concern: Option<Concern>,
}

/// A node's part in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It counts towards a majority.
    Voter,
    /// It is catching up, and will vote afterwards.
    Learner,
    /// It has been removed, and still votes until that is safe to end.
    Leaving,
    /// It is connected, and is no member.
    Outsider,
}

/// Why a replica is not trusted. The second reason is the more serious.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Concern {
    /// Its directory has gone back in time, so it has forgotten votes and acknowledgements that it gave.
    OldCopy,
    /// Its log and another's hold different entries that both take to be committed.
    Diverged,
}

impl Concern {
    /// Whether a replica that is rebuilt for this may hold ACKed messages that no other has, and must keep its old data.
    pub fn keeps_data(self) -> bool {
        self == Self::Diverged
    }
}

/// One client's connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientInfo {
    /// The node that it is connected to.
    pub node: NodeId,
    /// Its end of the connection.
    pub address: ClientAddress,
    /// The name of its program, as it gave it.
    pub process: String,
    /// Its process id, likewise.
    pub pid: i32,
    /// Whom it has authenticated as.
    pub user: Option<String>,
    /// How long it has been connected.
    pub connected_seconds: u64,
    /// How many queues it has open.
    pub queue_count: usize,
    /// The URIs of the first ten.
    pub queues: Vec<String>,
}
