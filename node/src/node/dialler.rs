//! Decides when to dial the other nodes.
//!
//! The node with the higher id dials. So a node that joins later needs no other to be restarted with its address.

use std::collections::{BTreeMap, BTreeSet};

use tickspool_core::{NodeId, PartitionId};
use tickspool_shard::{Channel, Lane};

const UNREACHABLE_PAUSE_NANOS: u64 = 100_000_000;
const REFUSED_PAUSE_NANOS: u64 = 1_000_000_000;

/// Why a connection to another node was not made.
#[derive(Debug)]
pub struct DialFailure {
    /// The cause, as the broker's log shows it.
    pub reason: String,
    /// Whether the peer answered and refused the connection, which is unlikely to change soon.
    pub is_refusal: bool,
}

pub(super) struct Dialler(BTreeMap<NodeId, Peer>);

/// A node that this one dials. The connections to it are made one at a time.
struct Peer {
    missing: BTreeSet<Channel>,
    /// When to dial next. It is `None` while a connection is being made.
    due: Option<u64>,
}

impl Dialler {
    pub(super) fn new(own: NodeId, peers: &[NodeId], partition_count: u16) -> Self {
        let peer = |&node| {
            let channels = (0..partition_count)
                .map(PartitionId)
                .flat_map(|partition| Lane::ALL.map(|lane| Channel { partition, node, lane }));
            (node, Peer { missing: channels.collect(), due: Some(0) })
        };
        Self(peers.iter().filter(|&&node| node < own).map(peer).collect())
    }

    /// The next connection to make now.
    pub(super) fn poll(&mut self, now: u64) -> Option<Channel> {
        let peer =
            self.0.values_mut().find(|peer| !peer.missing.is_empty() && peer.due.is_some_and(|due| due <= now))?;
        peer.due = None;
        peer.missing.pop_first()
    }

    pub(super) fn deadline(&self) -> Option<u64> {
        self.0.values().filter(|peer| !peer.missing.is_empty()).filter_map(|peer| peer.due).min()
    }

    pub(super) fn finished(&mut self, channel: Channel, failure: Option<&DialFailure>, now: u64) {
        let pause = failure.map_or(0, |it| if it.is_refusal { REFUSED_PAUSE_NANOS } else { UNREACHABLE_PAUSE_NANOS });
        self.0.entry(channel.node).and_modify(|peer| peer.due = Some(now + pause));
        failure.into_iter().for_each(|_| self.lost(channel));
    }

    /// Schedules a lost connection to be made again, if this node is the one that dials.
    pub(super) fn lost(&mut self, channel: Channel) {
        self.0.entry(channel.node).and_modify(|peer| peer.missing.extend([channel]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lower_nodes_are_dialled_and_one_that_is_down_delays_no_other() {
        let (mut dialler, mut made) = (Dialler::new(NodeId(3), &[NodeId(1), NodeId(2), NodeId(4)], 2), Vec::new());
        while let Some(channel) = dialler.poll(0) {
            let failure = (channel.node == NodeId(1)).then(|| DialFailure { reason: String::new(), is_refusal: false });
            dialler.finished(channel, failure.as_ref(), 0);
            made.push(channel.node.0);
        }
        assert_eq!((made, dialler.deadline()), (vec![1, 2, 2, 2, 2, 2, 2], Some(UNREACHABLE_PAUSE_NANOS)));
    }
}
