//! Joins the threads of a process with rings, and says what one shard sends another over them.

use std::collections::BTreeMap;

use tickspool_core::{NodeId, PartitionId, Reply, Request};

use crate::connection::Connection;
use crate::link::{Link, link};
use crate::message::{FromNode, ToNode};
use crate::peer::PeerRing;

/// From one shard to another.
pub(crate) enum ShardMessage<Socket> {
    Request(PartitionId, Request),
    /// For the session with this number.
    Reply(u64, PartitionId, Reply),
    /// A connection that moves to the shard of its first queue, with the bytes that it has not parsed yet.
    Move(Box<Connection<Socket>>),
}

pub(crate) type ShardLink<Socket> = Link<ShardMessage<Socket>, ShardMessage<Socket>>;

/// The node's end of its link to a shard.
pub type NodeLink<Socket> = Link<FromNode<Socket>, ToNode>;

/// One shard's ends of its links.
pub struct ShardLinks<Socket> {
    /// By shard of the same member, with none for this one.
    pub(crate) shards: Vec<Option<ShardLink<Socket>>>,
    pub(crate) replicas: BTreeMap<(PartitionId, NodeId), PeerRing>,
    pub(crate) node: Link<ToNode, FromNode<Socket>>,
}

/// Links each of a member's shards to every other, and to the node. Gives each shard's ends, and the node's.
pub fn connect_shards<S>(shard_count: u16, slots: usize) -> Vec<(ShardLinks<S>, NodeLink<S>)> {
    let mut all: Vec<(ShardLinks<S>, _)> = Vec::new();
    for _ in 0..shard_count {
        let mut shards = Vec::new();
        for (earlier, _) in &mut all {
            let (ours, theirs) = link(slots);
            shards.push(Some(ours));
            earlier.shards.push(Some(theirs));
        }
        shards.push(None);
        let (node, node_end) = link(slots);
        all.push((ShardLinks { shards, replicas: BTreeMap::new(), node }, node_end));
    }
    all
}

/// Links the replicas of each partition in the members of one process, which are as [`connect_shards`] gave them.
#[expect(clippy::type_complexity, reason = "it is a list of what `connect_shards` returns")]
pub fn connect_members<S>(
    members: &mut [(NodeId, Vec<(ShardLinks<S>, NodeLink<S>)>)],
    partition_count: u16,
    slots: usize,
) {
    for count in 1..members.len() {
        let (earlier, [later, ..]) = members.split_at_mut(count) else { break };
        for earlier in earlier {
            for partition in 0..partition_count {
                let (one, other) = link(slots);
                let nodes = (later.0, earlier.0);
                for (shards, node, ring) in [(&mut earlier.1, nodes.0, one), (&mut later.1, nodes.1, other)] {
                    let owner = usize::from(partition) % shards.len();
                    shards[owner].0.replicas.insert((PartitionId(partition), node), ring);
                }
            }
        }
    }
}
