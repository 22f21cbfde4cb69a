//! What the node and a shard send each other.

use tickspool_core::query::{NodeQuestion, Query, QueryResult};
use tickspool_core::{NodeId, Notice, PartitionId, QueueId};
use tickspool_wire::control::Status;

use crate::access::{Login, NewClient, Secret, UserTable};
use crate::partition::{PartitionError, PartitionPlan, Report};
use crate::peer::Channel;

/// From the node to a shard.
pub enum FromNode<Socket> {
    /// A new client.
    Accept(Socket, NewClient),
    /// The answer to a [`ToNode::Authenticate`] from the session with this number.
    Authenticated(u64, Result<Login, &'static str>),
    /// The users from now on. Sessions that depend on a right which is gone are ended.
    Users(UserTable),
    /// A query, with the number that its [`ToNode::Answer`] is to have.
    Query(u64, ShardQuery),
    /// The answer to a [`ToNode::DomainWanted`] from this session and handle: the domain exists now, or why not.
    DomainFound((u64, u32), Result<(), Status>),
    /// The answer to a [`ToNode::Command`] from the session with this number.
    CommandDone(u64, String),
    /// A connection to another node that has passed the handshake. It takes the place of any other on its channel.
    Peer(Channel, Socket),
    /// Ask the leaders of the shard's partitions to add this node, or to remove it.
    ChangeMembership {
        /// Which node.
        node: NodeId,
        /// Whether it is to be a member.
        is_member: bool,
    },
    /// Close the replicas, go on serving clients through the other members, and answer [`ToNode::ReplicasClosed`].
    CloseReplicas,
    /// Open replicas again, with a plan for each of the shard's partitions, and answer [`ToNode::Ready`].
    OpenReplicas(Vec<PartitionPlan>),
    /// Push nothing more, and answer [`ToNode::Drained`] once no client holds a message.
    Drain,
    /// Hand over each partition that the shard leads, never lead again, and answer [`ToNode::Retired`].
    Retire,
    /// Close every connection, write out the journals, and answer [`ToNode::Stopped`].
    Stop,
}

/// What the node asks a shard.
#[derive(Debug)]
pub enum ShardQuery {
    /// A query for the partition's leader, wherever that is.
    Leader(PartitionId, Query),
    /// The next page of the partition's queues. There are none unless this shard leads it.
    OwnQueues(PartitionId, QueueId),
    /// The shard's own figures.
    Sample,
    /// The users in this shard's replica of the catalog.
    StoredUsers,
    /// A question about the shard's clients.
    Clients(NodeQuestion),
}

/// From a shard to the node, which does everything that may block.
#[derive(Debug)]
pub enum ToNode {
    /// Every partition of the shard has recovered, and can serve requests or hold them.
    Ready,
    /// A partition's replica cannot go on.
    Failed(PartitionId, PartitionError),
    /// A partition's group has changed.
    Report(PartitionId, Report),
    /// A connection to another node has ended, for this reason.
    PeerLost(Channel, String),
    /// An admin session has a command.
    Command {
        /// The session's number.
        session: u64,
        /// As the client sent it.
        text: String,
        /// Whether that is a typed command as JSON, and not words.
        is_typed: bool,
        /// Whom the session has authenticated as.
        login: Option<Login>,
    },
    /// A session says who it is.
    Authenticate {
        /// The session's number.
        session: u64,
        /// As the client sent it.
        user: String,
        /// Likewise, or `None` if the user is the one that its certificate names.
        password: Option<Secret>,
    },
    /// The answer to the query with this number.
    Answer(u64, QueryResult),
    /// No client of the shard holds a message.
    Drained,
    /// No request for the data directory is in flight, and none will be made.
    ReplicasClosed,
    /// The shard leads nothing.
    Retired,
    /// The shard has finished.
    Stopped,
    /// Log this.
    Notice(Notice),
    /// The catalog lacks this domain, and the node may have a file for it. An open names its session and handle.
    DomainWanted(String, Option<(u64, u32)>),
}
