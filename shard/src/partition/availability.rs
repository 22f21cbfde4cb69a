//! Whether a member's clients have a leader that they can use, and for how long they have had none.
//!
//! An outage is counted from the last sign that the way to the leader worked, and not from when that way was given up,
//! which can be seconds later. Everything is counted in the member's own ticks, so that its own pause is no outage.

use std::collections::{BTreeMap, BTreeSet};

use crate::peer::message::{Lane, NodeId};

/// Clients are told of an outage after 900 ms. A frozen leader of three or five is replaced sooner than that.
const OUTAGE_TICKS_MIN: u64 = 36;
/// They are told again every 250 ms.
const REPEAT_TICKS: u64 = 10;
/// A peer that has been silent for 300 ms has missed several statuses and keepalives.
const RECENT_TICKS: u64 = 12;

#[derive(Default)]
pub(super) struct Availability {
    ticks: u64,
    /// The tick at which something last came over each lane. The start counts as such a time.
    heard_at: BTreeMap<(NodeId, Lane), u64>,
    /// For how long each peer says that it has heard nothing from us on the lane for clients.
    unheard_ticks: BTreeMap<NodeId, u64>,
    /// The peers that closed a working connection and have not been heard since. Their processes have most likely ended.
    gone: BTreeSet<NodeId>,
    outage_ticks: u64,
    /// How long it is since a majority of the voters were all heard.
    isolated_ticks: u64,
    notice_due: u64,
}

impl Availability {
    pub(super) fn hear(&mut self, node: NodeId, lane: Lane) {
        self.heard_at.insert((node, lane), self.ticks);
    }

    pub(super) fn hear_keepalive(&mut self, node: NodeId, silent_ticks: u64) {
        self.unheard_ticks.insert(node, silent_ticks);
    }

    /// A lane opens only once each end has heard the other on it.
    pub(super) fn lane_opened(&mut self, node: NodeId, lane: Lane) {
        self.hear(node, lane);
        if lane == Lane::Clients {
            self.unheard_ticks.remove(&node);
        }
        self.gone.remove(&node);
    }

    pub(super) fn lane_closed(&mut self, node: NodeId, lane: Lane) {
        let was_heard_by_it = self.unheard_ticks.get(&node).is_none_or(|&ticks| ticks < RECENT_TICKS);
        if lane == Lane::Raft && self.is_heard(node) && was_heard_by_it {
            self.gone.insert(node);
        }
    }

    pub(super) fn silent_ticks(&self, node: NodeId, lane: Lane) -> u64 {
        self.ticks - self.heard_at.get(&(node, lane)).unwrap_or(&0)
    }

    pub(super) fn is_heard(&self, node: NodeId) -> bool {
        self.silent_ticks(node, Lane::Raft) < RECENT_TICKS
    }

    /// Whether this node hears no majority, while enough of the other voters may be alive to make one without it.
    pub(super) fn may_be_cut_off(&self, own: NodeId, voters: &[NodeId]) -> bool {
        let others = voters.iter().filter(|&node| *node != own && !self.gone.contains(node));
        self.isolated_ticks >= RECENT_TICKS && 2 * others.count() > voters.len()
    }

    pub(super) fn is_served(&self) -> bool {
        self.outage_ticks < RECENT_TICKS
    }

    /// `leader` is the node that the relay sends to. Returns whether clients should be told of an outage now.
    pub(super) fn tick(&mut self, own: NodeId, leader: Option<NodeId>, voters: &[NodeId]) -> bool {
        self.ticks += 1;
        let silence = |&node: &NodeId| if node == own { 0 } else { self.silent_ticks(node, Lane::Raft) };
        let mut silences = Vec::from_iter(voters.iter().map(silence));
        silences.sort_unstable();
        self.isolated_ticks = silences.get(voters.len() / 2).copied().unwrap_or(0);
        self.outage_ticks = match leader {
            Some(node) if node == own => self.isolated_ticks,
            Some(node) => self.silent_ticks(node, Lane::Clients).max(*self.unheard_ticks.get(&node).unwrap_or(&0)),
            None => self.outage_ticks.saturating_add(1).max(self.isolated_ticks),
        };
        let is_due = self.outage_ticks >= OUTAGE_TICKS_MIN && self.ticks >= self.notice_due;
        if is_due {
            self.notice_due = self.ticks + REPEAT_TICKS;
        }
        is_due
    }
}
