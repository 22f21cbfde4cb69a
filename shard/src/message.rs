//! What travels over links.

use std::sync::Arc;

use tickspool_core::{Notice, PartitionId, PeerRequest, Reply, Request};

use crate::access::{Rights, Secret, Visitor};
use crate::connection::Connection;
use crate::partition::{PartitionError, PartitionPlan, Report};
use crate::peer::Channel;
use crate::peer::message::NodeId;
use crate::sample::{Finding, Inquiry};

/// From one shard to another. Only shards look inside.
pub struct ShardMessage<Socket>(pub(crate) Payload<Socket>);

pub(crate) enum Payload<Socket> {
    Request(PartitionId, Request),
    /// For the session with this number.
    Reply(u64, PartitionId, Reply),
    /// A connection that moves to the shard of its first queue, with the bytes that it has not parsed yet.
    Move(Box<Connection<Socket>>),
}

/// From the host to a shard.
pub enum FromHost<Socket> {
    /// A new client.
    Accept(Socket, Visitor),
    /// The answer to a [`ToHost::Authenticate`] from the session with this number.
    Authenticated(u64, Result<Arc<Rights>, &'static str>),
    /// A question, with the number that its [`ToHost::Found`] is to have.
    Inquiry(u64, Inquiry),
    /// The answer to a [`ToHost::ReadDomain`].
    Answer(PartitionId, PeerRequest),
    /// The answer to a [`ToHost::Command`] from the session with this number.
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
    /// Close the replicas, go on serving clients through the other members, and answer [`ToHost::ReplicasClosed`].
    CloseReplicas,
    /// Open replicas again, with a plan for each of the shard's partitions, and answer [`ToHost::Ready`].
    OpenReplicas(Vec<PartitionPlan>),
    /// Push nothing more, and answer [`ToHost::Drained`] once no client holds a message.
    Drain,
    /// Hand over each partition that the shard leads, never lead again, and answer [`ToHost::Retired`].
    Retire,
    /// Close every connection, write out the journals, and answer [`ToHost::Stopped`].
    Stop,
}

/// From a shard to the host, which does everything that may block.
#[derive(Debug)]
pub enum ToHost {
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
        /// What the session may do.
        rights: Arc<Rights>,
    },
    /// A session says who it is.
    Authenticate {
        /// The session's number.
        session: u64,
        /// As the client sent it.
        user: String,
        /// Likewise.
        password: Secret,
    },
    /// The answer to the inquiry with this number.
    Found(u64, Finding),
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
    /// Read this domain's file, and answer the catalog's partition with [`PeerRequest::DomainRead`].
    ReadDomain(String),
}
