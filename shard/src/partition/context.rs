//! What a replica works with besides its own state: the clock, the table of peers, and the queue of its output.

use std::collections::VecDeque;
use std::fmt::Display;

use tickspool_core::{Code, Generation, Notice, Output, PartitionId, Timestamp};

use super::clock::LeaderClock;
use super::error::PartitionError;
use super::peer_table::PeerTable;
use super::report::Report;
use crate::config::{Now, ShardConfig};
use crate::peer::Channel;
use crate::peer::message::{NodeId, PeerMessage};

pub(crate) enum Outgoing {
    Local(Output),
    Peer(NodeId, PeerMessage),
    /// For the node: the replica cannot go on.
    Failed(PartitionError),
    /// For the node: the replica's view of its group has changed.
    Report(Report),
    /// For the node: a connection to a peer has ended, for this reason.
    PeerLost(Channel, String),
}

/// The context outlasts the replica, which may be closed and opened again.
pub(super) struct PartitionContext {
    pub(super) partition: PartitionId,
    pub(super) config: ShardConfig,
    pub(super) now: Now,
    pub(super) clock: LeaderClock,
    pub(super) peers: PeerTable,
    /// The member is about to stop, and so gives up the lead and does not take it again.
    pub(super) is_retiring: bool,
    pub(super) outgoing: VecDeque<Outgoing>,
    /// The frames from peers that have failed their checksums.
    pub(super) bad_frames: u64,
    /// When a peer's bad frame or message may be logged again.
    peer_warning_due: u64,
    serial: u32,
}

impl PartitionContext {
    pub(super) fn new(partition: PartitionId, config: ShardConfig, now: Now) -> Self {
        let (peers, outgoing) = Default::default();
        let clock = LeaderClock::new(now, config.has_peers);
        Self {
            partition,
            config,
            now,
            clock,
            peers,
            is_retiring: false,
            outgoing,
            bad_frames: 0,
            peer_warning_due: 0,
            serial: 0,
        }
    }

    pub(super) fn send(&mut self, node: NodeId, message: PeerMessage) {
        self.outgoing.push_back(Outgoing::Peer(node, message));
    }

    pub(super) fn notify(&mut self, notice: fn(Code, String) -> Notice, code: Code, text: impl Display) {
        let text = match self.config.has_peers {
            true => format!("partition {} on node {} {text}", self.partition, self.config.node),
            false => format!("partition {} {text}", self.partition),
        };
        self.outgoing.push_back(Outgoing::Local(Output::Notice(notice(code, text))));
    }

    /// Passes on a notice that is complete as it is.
    pub(super) fn report(&mut self, notice: Option<Notice>) {
        self.outgoing.extend(notice.map(|notice| Outgoing::Local(Output::Notice(notice))));
    }

    /// Steers the clock by those of the voters.
    pub(super) fn adjust_clock(&mut self, voters: &[NodeId], logged: Timestamp, must_lead: bool) {
        let read = |&node: &NodeId| match node == self.config.node {
            true => Some(self.clock.readings()),
            false => self.peers.clocks(node, self.now.monotonic),
        };
        self.clock.consult(&Vec::from_iter(voters.iter().filter_map(read)), voters.len(), logged, must_lead);
    }

    /// Logs a warning about what a peer has sent, at most once a second.
    pub(super) fn warn_about_peer(&mut self, code: Code, text: impl Display) {
        if self.now.monotonic >= self.peer_warning_due {
            self.peer_warning_due = self.now.monotonic + 1_000_000_000;
            self.notify(Notice::warning, code, text);
        }
    }

    /// A number above all that this or any other leader has drawn, in this term or an earlier one.
    pub(super) fn next_generation(&mut self, term: u64) -> Generation {
        self.serial += 1;
        Generation(term << u32::BITS | u64::from(self.serial))
    }
}
