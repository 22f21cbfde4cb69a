//! The leader's time: it never goes back or jumps, so that a step of the wall clock cannot expire every queue.
//!
//! It runs from the start of the process, or a step while a replica followed would take effect when it came to lead.

use tickspool_core::Timestamp;

use crate::config::Now;

/// The clock runs at most one part in this many fast or slow while it catches up with wall time.
const SLEW: u64 = 100;

pub(super) struct LeaderClock {
    time: Timestamp,
    monotonic: u64,
}

impl LeaderClock {
    pub(super) fn new(now: Now) -> Self {
        Self { time: Timestamp(now.wall), monotonic: now.monotonic }
    }

    /// Jumps to just after the log's time, if it is behind that.
    pub(super) fn pass(&mut self, logged: Timestamp) {
        self.time = self.time.max(Timestamp(logged.0 + 2));
    }

    pub(super) fn time(&self) -> Timestamp {
        self.time
    }

    pub(super) fn advance(&mut self, now: Now) -> Timestamp {
        let elapsed = now.monotonic.saturating_sub(self.monotonic);
        let (steady, slack) = (self.time.0 + elapsed, elapsed / SLEW);
        *self = Self { time: Timestamp(now.wall.clamp(steady - slack, steady + slack)), monotonic: now.monotonic };
        self.time
    }

    /// The monotonic time by which this clock will have reached `time`.
    pub(super) fn monotonic_at(&self, time: Timestamp) -> u64 {
        let wait = time.0.saturating_sub(self.time.0);
        self.monotonic.saturating_add(wait).saturating_add(wait / (SLEW - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn a_step_of_the_wall_clock_is_spread_out_and_then_made_up() {
        for wall in [990 * SECOND, 1010 * SECOND] {
            let mut clock = LeaderClock::new(Now { monotonic: 0, wall: 1000 * SECOND });
            let first = clock.advance(Now { monotonic: SECOND, wall }).0 - 1000 * SECOND;
            assert!((SECOND * 99 / 100..=SECOND * 101 / 100).contains(&first));
            let later = Now { monotonic: 2001 * SECOND, wall: wall + 2000 * SECOND };
            assert_eq!(clock.advance(later), Timestamp(later.wall));
        }
    }

    #[test]
    fn deadlines_come_even_while_the_wall_clock_is_behind_the_log() {
        let mut clock = LeaderClock::new(Now { monotonic: 0, wall: SECOND });
        clock.pass(Timestamp(500 * SECOND));
        let due = Timestamp(501 * SECOND);
        assert!(clock.advance(Now { monotonic: clock.monotonic_at(due), wall: 2 * SECOND }) >= due);
    }
}
