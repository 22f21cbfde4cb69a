//! What a broker answers to an admin command that succeeds.

use serde::{Deserialize, Serialize};

use super::backup::{BackupChunk, FrozenPartition};
use super::cluster::{ClientInfo, ClusterStatus};
use super::domain::{DomainChange, DomainInfo};
use super::id::NodeId;
use super::queue::{MessagePage, QueueDetail, QueueSummary, RedriveReport};
use super::stats::ShardSample;
use super::user::UserList;

/// The outcome of a [`Command`](super::Command). A change is committed before it is answered.
///
/// `unreached` names the nodes that did not answer in time. A change reaches those when they are back.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each command's doc explains its answer")]
pub enum Answer {
    Done,
    Pending { reason: String },
    Config(serde_json::Value),
    Shards(Vec<ShardSample>),
    Cluster(ClusterStatus),
    Domains(Vec<DomainInfo>),
    Domain { domain: DomainInfo, queues: Vec<QueueSummary> },
    DomainFile(String),
    DomainChange(DomainChange),
    Removed { name: String, alias_of: Option<String>, purged: u64 },
    Queues(Vec<QueueSummary>),
    Queue(Box<QueueDetail>),
    Messages(MessagePage),
    Purged(u64),
    Redriven(RedriveReport),
    Deleted { uri: String },
    Collected(u64),
    Users(UserList),
    UserChanged { user: String, unreached: Vec<NodeId> },
    Clients { clients: Vec<ClientInfo>, unreached: Vec<NodeId> },
    Disconnected { clients: Vec<ClientInfo>, unreached: Vec<NodeId> },
    BackupBegun(Vec<FrozenPartition>),
    BackupChunk(BackupChunk),
}
