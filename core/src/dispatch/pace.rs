//! How many messages an app may take in a turn: enough to gain on its producers, but too few to delay new messages.

use std::time::Duration;

use crate::id::Timestamp;

/// The most messages that one turn looks at. It bounds the length of a shard's turn.
pub(super) const TURN_STEPS_MAX: usize = 8192;
/// The share of those that one app of one queue usually gets.
pub(super) const APP_STEPS_MAX: usize = 1024;
/// A newly posted message waits for about three turns. This many deliveries from a backlog add little to each.
const BACKLOG_STEPS_MIN: usize = 32;
/// A partition counts as live for this long after a post.
const LIVE: Duration = Duration::from_millis(100);
/// The deliveries that each post earns. With fewer than two, a consumer that has fallen behind its producers stays behind.
const STEPS_PER_POST: usize = 2;

#[derive(Default)]
pub(super) struct Pace {
    posted_this_turn: usize,
    most_taken_this_turn: usize,
    /// Earned by posts and not yet taken. It outlasts the turn, in which a reader may have been waiting for the disk.
    earned: usize,
    live_until: Option<Timestamp>,
}

impl Pace {
    pub(super) fn posted(&mut self, messages: usize, now: Timestamp) {
        self.posted_this_turn += messages;
        self.earned = TURN_STEPS_MAX.min(self.earned + STEPS_PER_POST * messages);
        self.live_until = Some(now + LIVE);
    }

    /// The limit for messages in memory. It grows with the turn's posts, which make that turn long anyway.
    pub(super) fn steps_max(&self) -> usize {
        (STEPS_PER_POST * self.posted_this_turn).clamp(APP_STEPS_MAX, TURN_STEPS_MAX)
    }

    /// The limit for messages that were read back from the journal.
    pub(super) fn backlog_steps_max(&self, now: Timestamp) -> usize {
        match self.live_until {
            Some(until) if now < until => self.earned.clamp(BACKLOG_STEPS_MIN, self.steps_max()),
            _ => self.steps_max(),
        }
    }

    /// One app has taken this many. Each app may take all that was earned, since each may want every message.
    pub(super) fn taken(&mut self, steps: usize) {
        self.most_taken_this_turn = self.most_taken_this_turn.max(steps);
    }

    pub(super) fn end_turn(&mut self) {
        self.earned = self.earned.saturating_sub(std::mem::take(&mut self.most_taken_this_turn));
        self.posted_this_turn = 0;
    }
}
