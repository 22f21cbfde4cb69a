//! When a replica gives up on its leader, and when it campaigns.
//!
//! Raft has one timeout for several things. Only the wait for a silent leader delays clients, so only that is short. A
//! leader's check for a majority, a handover and a vote can each be slow with nothing wrong, and keep the long one.
//!
//! | Ticks of silence | A follower |
//! |---|---|
//! | 9 | would vote for another |
//! | 11 | campaigns, if it is first in line |
//! | 14, 17 and so on | campaigns, if it is further back |
//!
//! A campaign begins with a pre-vote, so a follower that is alone in missing the leader changes nothing. Ticks stop while
//! the shard is not run, so its own pause is never taken for silence. No promise rests on any of these times.

use std::hash::BuildHasher;

use raft::StateRole;
use rustc_hash::FxBuildHasher;

use super::Consensus;
use crate::peer::message::ReplicaId;

/// Raft's own timeout. It refuses to vote until its count of silent ticks has come this far.
pub(super) const ELECTION_TICKS: usize = 16;
/// After this many silent ticks a follower suspects its leader, and moves Raft's count on to [`ELECTION_TICKS`].
const SUSPICION_TICKS: usize = 9;
/// Replicas tick at different moments, so the first in line waits until the others suspect the leader too.
const AGREEMENT_TICKS: usize = 2;
const TICKS_PER_RANK: usize = 3;
/// A new leader has one long turn in which it takes up every queue. Were it replaced for that, so would each successor be.
const TAKEOVER_TICKS: usize = 12;
/// Every timeout is below this.
pub(super) const TIMEOUT_TICKS_MAX: usize = 2 * ELECTION_TICKS + AGREEMENT_TICKS + TAKEOVER_TICKS;

impl Consensus {
    pub(in crate::partition) fn tick(&mut self, may_campaign: bool) {
        self.node.raft.set_randomized_election_timeout(self.election_timeout());
        if self.is_leader() && !self.voters().any(|voter| voter == self.identity.replica) {
            // It was elected before it knew of its own removal. Raft would let it keep the lead, and take no proposal.
            let term = self.term();
            self.node.raft.become_follower(term, raft::INVALID_ID);
        } else if may_campaign || self.is_leader() {
            self.node.tick();
        } else {
            // It must still notice that its leader is gone, or it would refuse its vote to the next.
            self.node.raft.election_elapsed = ELECTION_TICKS.min(self.node.raft.election_elapsed + 1);
        }
        if self.followed().is_some() && self.node.raft.election_elapsed == SUSPICION_TICKS {
            self.node.raft.election_elapsed = ELECTION_TICKS;
        }
    }

    /// A replica's connection has closed. If it was the leader, an election can start without waiting for its silence.
    /// If only our own link broke, the other replicas refuse the pre-vote and nothing changes.
    pub(in crate::partition) fn suspect(&mut self, replica: ReplicaId) {
        if self.followed() == Some(replica) {
            let elapsed = ELECTION_TICKS + self.takeover_ticks();
            self.node.raft.election_elapsed = self.node.raft.election_elapsed.max(elapsed);
        }
    }

    /// Another replica, whose log ends at this index and term, has asked for a pre-vote. Of three voters, one that also
    /// suspects the leader and has more of the log is the only one that can win, so it need not wait for its turn.
    pub(in crate::partition) fn campaign_if_ahead_of(&mut self, index: u64, term: u64) {
        let raft = &self.node.raft;
        let suspects_leader = self.followed().is_some() && raft.election_elapsed >= ELECTION_TICKS;
        if suspects_leader && self.voters().count() == 3 && !raft.raft_log.is_up_to_date(index, term) {
            self.node.raft.election_elapsed = TIMEOUT_TICKS_MAX;
            self.node.tick();
        }
    }

    /// The leader, if this replica is a follower that knows it.
    fn followed(&self) -> Option<ReplicaId> {
        self.leader().filter(|_| self.node.raft.state == StateRole::Follower)
    }

    /// A leader takes over in the turn in which its first entry commits, so news of that commit shows that it has.
    fn takeover_ticks(&self) -> usize {
        if self.node.raft.commit_to_current_term() { 0 } else { TAKEOVER_TICKS }
    }

    /// Raft draws a random timeout at each change of role. Ours follows the line of succession, so that two seldom
    /// campaign at once, and comes from the seed, so that a simulation can be replayed.
    fn election_timeout(&self) -> usize {
        let leader = self.followed();
        let mut line = self.line_of_succession().filter(|&voter| Some(voter) != leader);
        let turn = line.position(|voter| voter == self.identity.replica).unwrap_or(0) * TICKS_PER_RANK;
        if leader.is_some() {
            return ELECTION_TICKS + AGREEMENT_TICKS + self.takeover_ticks() + turn % ELECTION_TICKS;
        }
        let jitter = FxBuildHasher.hash_one((self.identity.seed, self.term())) as usize % TICKS_PER_RANK;
        ELECTION_TICKS + (turn + jitter) % ELECTION_TICKS
    }
}
