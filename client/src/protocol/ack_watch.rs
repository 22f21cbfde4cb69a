//! Notices a frozen node sooner while posts wait for it.
//!
//! A node that owes ACKs sends something at least every 100 ms, so its silence says more than an idle node's. Waiting for
//! [`Liveness`](super::liveness::Liveness) would hold the posts up for a second, where the cluster needs a quarter of one.

use std::time::Duration;

/// This is when the other nodes replace a frozen leader, so leaving sooner would gain nothing.
const SILENCE_MAX: Duration = Duration::from_millis(250);
const HEARTBEAT_REQUEST_AFTER: Duration = Duration::from_millis(100);
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A check that comes later than this shows that the client was not run, and the rest of that time is not counted.
const COUNTED_MAX: Duration = Duration::from_millis(60);

/// What the client must do after a check.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Finding {
    Nothing,
    RequestHeartbeat,
    Frozen,
}

#[derive(Debug)]
pub(super) struct AckWatch {
    silence_max: Duration,
    silence: Duration,
    /// The time up to which the silence is counted. `None` while no post waits.
    counted_to: Option<Duration>,
}

impl AckWatch {
    /// A distant node gets time for a lost packet to be noticed and sent again.
    pub(super) fn new(round_trip: Duration) -> Self {
        Self { silence_max: SILENCE_MAX + 2 * round_trip, silence: Duration::ZERO, counted_to: None }
    }

    #[inline]
    pub(super) fn note_input(&mut self, now: Duration) {
        (self.silence, self.counted_to) = (Duration::ZERO, self.counted_to.and(Some(now)));
    }

    #[inline]
    pub(super) fn set_waiting(&mut self, is_waiting: bool, now: Duration) {
        if is_waiting != self.counted_to.is_some() {
            (self.silence, self.counted_to) = (Duration::ZERO, is_waiting.then_some(now));
        }
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        Some(self.counted_to? + CHECK_INTERVAL.min(self.silence_max - self.silence))
    }

    /// After [`Finding::Frozen`] it starts again, in case the client stays.
    pub(super) fn check(&mut self, now: Duration) -> Finding {
        let Some(counted_to) = self.counted_to.filter(|_| self.deadline() <= Some(now)) else {
            return Finding::Nothing;
        };
        let before = self.silence;
        (self.silence, self.counted_to) = (before + COUNTED_MAX.min(now - counted_to), Some(now));
        if self.silence >= self.silence_max {
            self.silence = Duration::ZERO;
            Finding::Frozen
        } else if before < HEARTBEAT_REQUEST_AFTER && self.silence >= HEARTBEAT_REQUEST_AFTER {
            Finding::RequestHeartbeat
        } else {
            Finding::Nothing
        }
    }
}
