//! What an operator can ask of a broker.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::address::ClientAddress;
use super::cluster::ClientInfo;
use super::id::{NodeId, PartitionId};
use super::user::UserChange;

/// An admin command. Each works through any node, and its doc names the [`Answer`](super::Answer) that it gets.
///
/// A command that only reads follows an alias to its domain. One that drops or moves messages must name the domain itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant's doc covers its fields")]
pub enum Command {
    /// The answering node's own settings: `Config`.
    ShowConfig,
    /// The figures of the answering node's shards: `Shards`.
    ShowShards,
    /// Each partition's leader and replicas: `Cluster`.
    ClusterStatus,
    /// Adds a node or removes one. Repeat it while the answer is `Pending`, until it is `Done`.
    ChangeMembership { node: NodeId, is_member: bool },
    /// The domains and aliases for which the caller has the admin right: `Domains`.
    ListDomains,
    /// A domain's settings and queues: `Domain`.
    DescribeDomain { domain: String },
    /// The settings in force, as the text of a domain file: `DomainFile`.
    ExportDomain { domain: String },
    /// Creates or changes a domain or an alias, from the text of a domain file: `DomainChange`.
    ApplyDomain { domain: String, file: String, consent: Consent },
    /// The same, from the answering node's own file for that name.
    ReloadDomain { domain: String, consent: Consent },
    /// Drops the messages of every queue in a domain: `Purged`.
    PurgeDomain { domain: String },
    /// Removes an alias, or a domain with its queues and their messages: `Removed`.
    RemoveDomain { domain: String },
    /// Tells the answering node that the file of a removed domain is deleted, so that a new one will count: `Done`.
    FinalizeRemoval { domain: String },
    /// The queues of one domain, or of all that the caller may see: `Queues`.
    ListQueues { domain: Option<String> },
    /// The queues that the answering node leads, which needs no majority: `Queues`.
    ListOwnQueues,
    /// A queue's consumers, and why its messages wait: `Queue`.
    DescribeQueue { domain: String, queue: String },
    /// Stored messages, which are not consumed: `Messages`. With `app`, only those that it has yet to confirm.
    Peek { domain: String, queue: String, app: Option<String>, start: PeekStart, count: u64, with_data: bool },
    /// Drops a queue's backlog, for one app or all: `Purged`.
    PurgeQueue { domain: String, queue: String, app: Option<String> },
    /// Returns some of a queue's dead letters to the queues and apps that gave up on them: `Redriven`. Start with no
    /// `sequences`, and repeat it with the answer's `rest` while there is one.
    Redrive { domain: String, queue: String, sequences: Option<Range<u64>> },
    /// Deletes a queue that is empty and has no client: `Deleted`.
    DeleteQueue { domain: String, queue: String },
    /// Collects now the queues that would be collected once they had been idle for long enough: `Collected`.
    CollectQueues,
    /// The users and their rights: `Users`.
    ListUsers,
    /// Adds, changes or removes a user: `UserChanged`.
    ChangeUser { user: String, change: UserChange, consent: Consent },
    /// The connections to every node: `Clients`.
    ListClients,
    /// Ends connections. What they held is delivered again, and no attempt is counted as failed: `Disconnected`.
    DisconnectClients(ClientSelector),
    /// Freezes every partition for a backup, which the caller gives a random id: `BackupBegun`.
    BeginBackup { id: u64 },
    /// A frozen partition's next chunk, after the `offset` bytes that the caller has: `BackupChunk`.
    ReadBackup { id: u64, partition: PartitionId, offset: u64 },
    /// Lets go of a backup, whether or not all of it was read: `Done`.
    EndBackup { id: u64 },
}

/// How far a command may go with a change that can lose messages or lock the last admin out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Consent {
    /// Change nothing, and say what would change.
    DryRun,
    /// Refuse such a change, and make any other.
    SafeOnly,
    /// Make it.
    Yes,
}

/// The first message of a [`Command::Peek`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeekStart {
    /// The one after this many. A negative number counts from the newest.
    Offset(i64),
    /// The first with this sequence or a later one.
    Sequence(u64),
}

/// Which connections to end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientSelector {
    /// The one from this address.
    Address(ClientAddress),
    /// All whose process has this name.
    Process(String),
}

impl ClientSelector {
    /// Whether it names this client.
    pub fn matches(&self, client: &ClientInfo) -> bool {
        match self {
            Self::Address(address) => client.address == *address,
            Self::Process(process) => client.process == *process,
        }
    }
}
