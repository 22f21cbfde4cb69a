//! The leader's decisions about its Raft group: which replicas vote, and which should lead.
//!
//! A new data directory has a new Raft id, and comes in by three steps. It is made a learner; once it keeps up, the
//! voter that it replaces goes; then it votes. Each step changes one voter at most, and needs a majority.

use std::collections::BTreeMap;

use crate::partition::consensus::Consensus;
use crate::partition::context::PartitionContext;
use crate::partition::membership::{Membership, NODES_MAX, NodeReplicas};
use crate::peer::message::{NodeId, ReplicaId};

const ROUND_TICKS: u32 = 4;
/// The first in the line of succession gets the lead back once it has kept up for this long. Before any client has come, at once.
const STEADY_ROUNDS: u32 = 30;
/// The log is kept for a follower that has been silent for up to this long, which covers a restart.
const SILENT_ROUNDS_MAX: u32 = 600;
/// A follower that is further behind may soon need log that is no longer in memory.
const LAG_BYTES_MAX: u64 = 4 << 20;

pub(super) enum Decision {
    Change(Membership, String),
    HandOver,
}

pub(super) struct MembershipController {
    ticks: u32,
    /// Where the log ended at the last round. A follower that has come this far keeps up.
    mark: u64,
    followers: BTreeMap<ReplicaId, Follower>,
    /// What operators have asked: whether each node is to be a member.
    requested: BTreeMap<NodeId, bool>,
    pub(super) has_had_clients: bool,
}

#[derive(Clone, Copy, Default)]
struct Follower {
    steady_rounds: u32,
    silent_rounds: u32,
}

impl MembershipController {
    pub(super) fn new(last_index: u64) -> Self {
        Self {
            ticks: 0,
            mark: last_index,
            followers: BTreeMap::new(),
            requested: BTreeMap::new(),
            has_had_clients: false,
        }
    }

    pub(super) fn request_change(&mut self, node: NodeId, is_member: bool) {
        if self.requested.len() < NODES_MAX {
            self.requested.insert(node, is_member);
        }
    }

    /// Whether a follower is catching up from log that a checkpoint would recycle.
    pub(super) fn wants_log_kept(&self, consensus: &Consensus) -> bool {
        self.followers.iter().any(|(&replica, follower)| {
            let matched = consensus.matched(replica);
            follower.silent_rounds < SILENT_ROUNDS_MAX
                && consensus.segment_after(matched).is_some()
                && consensus.bytes_after(matched) > LAG_BYTES_MAX
        })
    }

    /// `nodes` are those that this one was started with. `may_move` is false if handing over would lose messages.
    pub(super) fn tick(
        &mut self,
        consensus: &Consensus,
        nodes: &[NodeId],
        may_move: bool,
        context: &PartitionContext,
    ) -> Option<Decision> {
        self.ticks += 1;
        let membership = consensus.membership().filter(|_| self.ticks.is_multiple_of(ROUND_TICKS))?;
        self.observe(membership, consensus, context);
        if !consensus.may_change_membership() {
            return None;
        }
        if let Some((changed, what)) = self.next_change(membership, consensus, nodes, context) {
            self.mark += 1;
            return Some(Decision::Change(changed, what));
        }
        let rounds = if self.has_had_clients { STEADY_ROUNDS } else { 1 };
        let first = consensus.line_of_succession().next().filter(|&first| context.peers.may_lead(first));
        let is_owed = may_move && first.is_some_and(|first| self.steady_rounds(first) >= rounds);
        let is_leaving = !membership.is_member(context.config.node) && successor(consensus, context).is_some();
        (is_owed || is_leaving).then_some(Decision::HandOver)
    }

    fn observe(&mut self, membership: &Membership, consensus: &Consensus, context: &PartitionContext) {
        self.followers.retain(|&replica, _| membership.node_of(replica).is_some());
        for (_, replica) in membership.replicas().filter(|&(_, replica)| replica != consensus.replica()) {
            let (follower, is_heard) =
                (self.followers.entry(replica).or_default(), context.peers.status_of(replica).is_some());
            let keeps_up = is_heard && consensus.matched(replica) >= self.mark;
            follower.steady_rounds = if keeps_up { follower.steady_rounds.saturating_add(1) } else { 0 };
            follower.silent_rounds = if is_heard { 0 } else { follower.silent_rounds.saturating_add(1) };
        }
        self.mark = consensus.last_index();
    }

    fn steady_rounds(&self, replica: ReplicaId) -> u32 {
        self.followers.get(&replica).map_or(0, |follower| follower.steady_rounds)
    }

    fn next_change(
        &mut self,
        membership: &Membership,
        consensus: &Consensus,
        nodes: &[NodeId],
        context: &PartitionContext,
    ) -> Option<(Membership, String)> {
        let is_live = |replica| replica == consensus.replica() || context.peers.status_of(replica).is_some();
        let with = |node, replicas, what: &str| {
            let mut changed = membership.clone();
            changed.nodes.insert(node, replicas);
            let (live, all) = (changed.voters().filter(|&(_, voter)| is_live(voter)).count(), changed.voters().count());
            let has_member = changed.voters().any(|(node, _)| changed.is_member(node));
            (2 * live > all && has_member && changed.nodes.len() <= NODES_MAX)
                .then(|| (changed, format!("node {node} {what}")))
        };
        while let Some((node, is_member)) = self.requested.pop_first() {
            let replicas =
                NodeReplicas { is_removed: !is_member, ..membership.nodes.get(&node).copied().unwrap_or_default() };
            let what = if is_member { "is added" } else { "is to be removed" };
            if let Some(change) = with(node, replicas, what).filter(|_| membership.is_member(node) != is_member) {
                return Some(change);
            }
        }
        let newcomers = nodes
            .iter()
            .filter(|node| !membership.nodes.contains_key(node))
            .map(|&node| (node, NodeReplicas::default()));
        membership.nodes.iter().map(|(&node, &replicas)| (node, replicas)).chain(newcomers).find_map(
            |(node, replicas)| {
                let found = context.peers.replica(node).filter(|_| !context.peers.is_foreign(node, membership.cluster));
                let new_replica = found.map(|status| status.id).filter(|&id| membership.node_of(id).is_none());
                let is_ready = replicas.learner.is_some_and(|learner| self.steady_rounds(learner) > 0);
                let present =
                    if node == context.config.node { Some(consensus.replica()) } else { found.map(|it| it.id) };
                if replicas.learner.is_some() && replicas.voter.is_some() && present == replicas.voter {
                    // The old directory was put back, or the learner came from a late status of a directory that is gone.
                    with(
                        node,
                        NodeReplicas { learner: None, ..replicas },
                        "has the data directory that votes, so its learner goes",
                    )
                } else if replicas.has_left() || node == context.config.node {
                    None
                } else if replicas.is_removed {
                    with(node, NodeReplicas { is_removed: true, ..NodeReplicas::default() }, "is removed")
                } else if new_replica.is_some() {
                    with(
                        node,
                        NodeReplicas { learner: new_replica, ..replicas },
                        "has a new data directory, which catches up as a learner",
                    )
                } else if is_ready && replicas.voter.is_some() {
                    with(
                        node,
                        NodeReplicas { voter: None, ..replicas },
                        "has caught up, and its old data directory loses its vote",
                    )
                } else if is_ready {
                    with(
                        node,
                        NodeReplicas { voter: replicas.learner, learner: None, ..replicas },
                        "has caught up, and votes",
                    )
                } else {
                    None
                }
            },
        )
    }
}

/// The voter that should lead after this one: the first in line among those that are furthest on.
pub(super) fn successor(consensus: &Consensus, context: &PartitionContext) -> Option<ReplicaId> {
    let is_member =
        |voter| consensus.membership().is_some_and(|it| it.node_of(voter).is_some_and(|node| it.is_member(node)));
    let able = consensus.line_of_succession().filter(|&voter| context.peers.may_lead(voter) && is_member(voter));
    // One that is a few entries behind has them within a round trip, and Raft waits for that.
    able.min_by_key(|&voter| {
        consensus.bytes_after(consensus.matched(voter)) / LAG_BYTES_MAX
            + u64::from(
                consensus.segment_after(consensus.matched(voter)).is_none()
                    && consensus.matched(voter) < consensus.last_index(),
            )
    })
}
