//! A shard's links to the node and to the other shards of its member.

use tickspool_core::{Code, Notice, ShardId};

use crate::link::Link;
use crate::message::{FromNode, ToNode};
use crate::wiring::{ShardLink, ShardLinks, ShardMessage};

/// If the broker's log falls this far behind, notices are counted instead of sent.
const NOTICES_WAITING_MAX: usize = 4096;

pub(super) struct Links<Socket> {
    ends: ShardLinks<Socket>,
    /// How many messages have gone to other shards.
    hops: u64,
    notices_dropped: u64,
}

impl<Socket> Links<Socket> {
    pub(super) fn new(ends: ShardLinks<Socket>) -> Self {
        Self { ends, hops: 0, notices_dropped: 0 }
    }

    pub(super) fn hops(&self) -> u64 {
        self.hops
    }

    pub(super) fn send_to_shard(&mut self, shard: ShardId, message: ShardMessage<Socket>) {
        self.hops += 1;
        self.sibling(shard).expect("a shard does not send to itself").send(message);
    }

    pub(super) fn send_to_node(&mut self, message: ToNode) {
        if matches!(message, ToNode::Notice(_)) {
            if self.ends.node.overflow_len() >= NOTICES_WAITING_MAX {
                self.notices_dropped += 1;
                return;
            }
            if let count @ 1.. = std::mem::take(&mut self.notices_dropped) {
                let text = format!("{count} lines were dropped because the log could not keep up");
                self.ends.node.send(ToNode::Notice(Notice::warning(Code::LogOverflow, text)));
            }
        }
        self.ends.node.send(message);
    }

    pub(super) fn receive_from_node(&mut self) -> Option<FromNode<Socket>> {
        self.ends.node.receive()
    }

    pub(super) fn waiting_from(&mut self, shard: ShardId) -> usize {
        self.sibling(shard).map_or(0, |link| link.inbound_len())
    }

    pub(super) fn receive_from(&mut self, shard: ShardId) -> Option<ShardMessage<Socket>> {
        self.sibling(shard)?.receive()
    }

    /// Makes what was sent visible, and calls `wake` with each shard that has news, or with `None` for the node.
    pub(super) fn flush(&mut self, mut wake: impl FnMut(Option<ShardId>)) {
        for (shard, link) in (0..).map(ShardId).zip(&mut self.ends.shards) {
            if link.as_mut().is_some_and(Link::flush) {
                wake(Some(shard));
            }
        }
        if self.ends.node.flush() {
            wake(None);
        }
    }

    pub(super) fn has_mail(&self) -> bool {
        self.ends.node.inbound_len() > 0 || self.ends.shards.iter().flatten().any(|link| link.inbound_len() > 0)
    }

    /// Whether something has not fitted into a ring.
    pub(super) fn has_overflow(&self) -> bool {
        self.has_overflow_for_node() || self.ends.shards.iter().flatten().any(|link| link.overflow_len() > 0)
    }

    pub(super) fn has_overflow_for_node(&self) -> bool {
        self.ends.node.overflow_len() > 0
    }

    fn sibling(&mut self, shard: ShardId) -> Option<&mut ShardLink<Socket>> {
        self.ends.shards[usize::from(shard.0)].as_mut()
    }
}
