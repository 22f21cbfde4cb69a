//! Keeps a consumer that reads an old backlog from making every turn long for the live queues beside it.

use std::time::Duration;

use super::APP_STEPS_MAX;
use crate::id::Timestamp;

/// A live message waits for about three turns. This many deliveries add little to each.
const STEPS_MIN: usize = 32;
/// A partition counts as live for this long after a post.
const LIVE: Duration = Duration::from_millis(100);

/// How many messages an app may take in a turn, when they have to be read back from the journal.
#[derive(Default)]
pub(super) struct BacklogPace {
    posted_this_turn: usize,
    live_until: Option<Timestamp>,
}

impl BacklogPace {
    pub(super) fn posted(&mut self, messages: usize, now: Timestamp) {
        self.posted_this_turn += messages;
        self.live_until = Some(now + LIVE);
    }

    /// It grows with the posts. Those make the turn long anyway, and a backlog must still gain on its producers.
    pub(super) fn steps_max(&self, now: Timestamp) -> usize {
        match self.live_until {
            Some(until) if now < until => (2 * self.posted_this_turn).clamp(STEPS_MIN, APP_STEPS_MAX),
            _ => APP_STEPS_MAX,
        }
    }

    pub(super) fn end_turn(&mut self) {
        self.posted_this_turn = 0;
    }
}
