//! The log's time: it never goes back or jumps, so that a step of the wall clock cannot expire every queue.
//!
//! A lone broker's starts at its wall clock. In a cluster no node goes by its own wall clock. Each takes the log's time
//! from a peer that has it, or else from what a majority of the clocks have reached, and then steers towards that
//! majority. So a minority of wrong clocks moves nothing, whichever node leads.

use tickspool_core::Timestamp;

use crate::config::Now;
use crate::peer::message::ClockReadings;

/// A clock runs at most one part in this many fast or slow while it catches up with its target.
const SLEW: u64 = 100;
/// Two clocks that differ by more than this do not agree.
pub(super) const SKEW_NANOS_MAX: u64 = 10_000_000_000;

/// A clock that keeps pace with the monotonic one, and is steered slowly towards a target.
#[derive(Clone, Copy)]
struct SteadyClock {
    time: u64,
    monotonic: u64,
}

impl SteadyClock {
    fn advance(&mut self, monotonic: u64, target: Option<u64>) {
        let elapsed = monotonic.saturating_sub(self.monotonic);
        let (steady, slack) = (self.time + elapsed, elapsed / SLEW);
        *self = Self { time: target.map_or(steady, |target| target.clamp(steady - slack, steady + slack)), monotonic };
    }
}

/// This clock runs from the start of the process. Otherwise a step of the wall clock while the replica was a follower
/// would take effect when it became the leader.
pub(super) struct LeaderClock {
    log: SteadyClock,
    is_settled: bool,
    /// With peers: this node's own wall clock without its steps, and the time that the voters' clocks last agreed on.
    own: Option<SteadyClock>,
    agreed: Option<SteadyClock>,
    wall: u64,
}

impl LeaderClock {
    pub(super) fn new(now: Now, has_peers: bool) -> Self {
        let own = SteadyClock { time: now.wall, monotonic: now.monotonic };
        let log = if has_peers { SteadyClock { time: 0, ..own } } else { own };
        Self { log, is_settled: !has_peers, own: has_peers.then_some(own), agreed: None, wall: now.wall }
    }

    /// Jumps to just after the log's time, if it is behind that.
    pub(super) fn pass(&mut self, logged: Timestamp) {
        self.log.time = self.log.time.max(logged.0 + 2);
    }

    pub(super) fn time(&self) -> Timestamp {
        Timestamp(self.log.time)
    }

    /// `None` until a node with peers has learnt the time from them.
    pub(super) fn settled_time(&self) -> Option<Timestamp> {
        self.is_settled.then(|| self.time())
    }

    pub(super) fn advance(&mut self, now: Now) -> Timestamp {
        self.wall = now.wall;
        self.own.iter_mut().for_each(|own| own.advance(now.monotonic, Some(now.wall)));
        self.agreed.iter_mut().for_each(|agreed| agreed.advance(now.monotonic, None));
        let target = if self.own.is_some() { self.agreed.map(|agreed| agreed.time) } else { Some(now.wall) };
        self.log.advance(now.monotonic, target);
        self.time()
    }

    /// The monotonic time by which this clock will have reached `time`.
    pub(super) fn monotonic_at(&self, time: Timestamp) -> u64 {
        let wait = time.0.saturating_sub(self.log.time);
        self.log.monotonic.saturating_add(wait).saturating_add(wait / (SLEW - 1))
    }

    /// A wall clock that is put back counts at once, since it has most likely been corrected.
    pub(super) fn readings(&self) -> ClockReadings {
        let vote = self.own.map_or(self.wall, |own| own.time.min(self.wall));
        ClockReadings { wall: self.wall, vote, log: self.settled_time().map(|time| time.0) }
    }

    /// Takes the readings of those among `voter_count` voters that are heard, this node included if it is one.
    ///
    /// The log's time is first settled once a majority agree. If they do not and this node `must_lead`, it is settled at
    /// the latest time that cannot be ahead of the truth. That takes a log with a time in it, or nothing would show up a
    /// clock that is far behind.
    pub(super) fn consult(&mut self, heard: &[ClockReadings], voter_count: usize, logged: Timestamp, must_lead: bool) {
        self.pass(logged);
        self.own.iter_mut().for_each(|own| own.time = own.time.max(logged.0));
        let majority = voter_count / 2 + 1;
        let mut votes = Vec::from_iter(heard.iter().map(|readings| readings.vote));
        votes.sort_unstable_by(|one, other| other.cmp(one));
        // Any majority of the clocks includes one that is right. A clock that is behind the log is known to be wrong, so
        // each of those lowers the number of others that are needed.
        let behind = votes.iter().filter(|&&vote| vote + SKEW_NANOS_MAX < logged.0).count();
        let rank = if behind < majority { majority - behind } else { majority };
        let agreed = (votes.len() >= majority).then(|| votes[rank - 1]);
        self.agreed = agreed.map(|time| SteadyClock { time, ..self.log });
        if self.is_settled {
            return;
        }
        let is_shared =
            |&time: &u64| votes.iter().filter(|vote| vote.abs_diff(time) <= SKEW_NANOS_MAX).count() >= majority;
        let running = heard.iter().filter_map(|readings| readings.log).max();
        if let Some(time) = running.or(agreed.filter(|time| (must_lead && logged.0 > 0) || is_shared(time))) {
            (self.log.time, self.is_settled) = (self.log.time.max(time), true);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn a_step_of_the_wall_clock_is_spread_out_and_then_made_up() {
        for wall in [990 * SECOND, 1010 * SECOND] {
            let mut clock = LeaderClock::new(Now { monotonic: 0, wall: 1000 * SECOND }, false);
            let first = clock.advance(Now { monotonic: SECOND, wall }).0 - 1000 * SECOND;
            assert!((SECOND * 99 / 100..=SECOND * 101 / 100).contains(&first));
            let later = Now { monotonic: 2001 * SECOND, wall: wall + 2000 * SECOND };
            assert_eq!(clock.advance(later), Timestamp(later.wall));
        }
    }

    /// The second at which a node of three settles, given the clocks that it hears and the log's last time.
    fn settled(votes: &[u64], logged: u64, must_lead: bool) -> Option<u64> {
        let mut clock = LeaderClock::new(Now { monotonic: 0, wall: votes[0] * SECOND }, true);
        let reading = |&vote: &u64| ClockReadings { wall: vote * SECOND, vote: vote * SECOND, log: None };
        clock.consult(&Vec::from_iter(votes.iter().map(reading)), 3, Timestamp(logged * SECOND), must_lead);
        clock.settled_time().map(|time| time.0 / SECOND)
    }

    #[test]
    fn one_wrong_clock_of_three_never_sets_the_time() {
        for wrong in [5, 9000] {
            assert_eq!(settled(&[wrong, 1000, 1000], 900, false), Some(1000));
            assert_eq!(settled(&[wrong, 1000], 900, false), None, "it should wait for the third");
            assert_eq!(settled(&[wrong, 1000], 900, true), Some(1000));
            assert_eq!(settled(&[wrong], 900, true), None);
        }
    }

    #[test]
    fn deadlines_come_even_while_the_wall_clock_is_behind_the_log() {
        let mut clock = LeaderClock::new(Now { monotonic: 0, wall: SECOND }, false);
        clock.pass(Timestamp(500 * SECOND));
        let due = Timestamp(501 * SECOND);
        assert!(clock.advance(Now { monotonic: clock.monotonic_at(due), wall: 2 * SECOND }) >= due);
    }
}
