//! What travels over links.

use tickspool_core::{DeadLetter, Notice, PartitionId, PeerRequest, Reply, Request};

use crate::connection::Connection;
use crate::partition::PartitionError;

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
    /// A new client, and the name that the log knows it by.
    Accept(Socket, String),
    /// The answer to a [`ToHost::ReadDomain`] or a [`ToHost::SaveLetter`].
    Answer(PartitionId, PeerRequest),
    /// Close every connection, write out the journals, and answer [`ToHost::Stopped`].
    Stop,
}

/// From a shard to the host, which does everything that may block.
#[derive(Debug)]
pub enum ToHost {
    /// Every partition of the shard has recovered and is leading.
    Ready,
    /// A partition cannot go on.
    Failed(PartitionId, PartitionError),
    /// The shard has finished.
    Stopped,
    /// Log this.
    Notice(Notice),
    /// Read this domain's file, and answer the catalog's partition with [`PeerRequest::DomainRead`].
    ReadDomain(String),
    /// Write this to a file, and give its source the [answer](DeadLetter::answer).
    SaveLetter(Box<DeadLetter>),
}
