//! A member's two clocks.

use tickspool_shard::Now;

use crate::env::{Env, SECOND};

/// Wall time at the start of every run.
const WALL_ORIGIN: u64 = 1_800_000_000 * SECOND;
/// A lone broker whose clock is further ahead than this of an earlier start's would be right to forget GUIDs and expire
/// messages: it cannot know that so much time has not passed.
const AHEAD_AT_START_MAX_SECONDS: i64 = 60;

#[derive(Default)]
pub(super) struct Clock {
    started_at: u64,
    /// What the monotonic clock read then.
    uptime: u64,
    wall_error_seconds: i64,
    lowest_error_at_start: i64,
    /// Its peers tell it the time, so it may start with any clock.
    pub(super) has_peers: bool,
}

impl Clock {
    pub(super) fn step_to(&mut self, error_seconds: i64, is_starting: bool) {
        self.wall_error_seconds = error_seconds;
        if is_starting && !self.has_peers {
            self.lowest_error_at_start = self.lowest_error_at_start.min(error_seconds);
            self.wall_error_seconds = error_seconds.min(self.lowest_error_at_start + AHEAD_AT_START_MAX_SECONDS);
        }
    }

    pub(super) fn restart(&mut self, env: &mut Env) {
        (self.started_at, self.uptime) = (env.now, env.rng.u64(..1000 * SECOND));
        self.step_to(self.wall_error_seconds, true);
    }

    pub(super) fn read(&self, now: u64) -> Now {
        let wall = (WALL_ORIGIN + now).saturating_add_signed(self.wall_error_seconds * SECOND as i64);
        Now { monotonic: now - self.started_at + self.uptime, wall }
    }

    /// The true time at which the monotonic clock reads `monotonic`.
    pub(super) fn true_time(&self, monotonic: u64) -> u64 {
        monotonic.saturating_sub(self.uptime).saturating_add(self.started_at)
    }
}
