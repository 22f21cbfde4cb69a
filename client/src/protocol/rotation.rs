//! Which broker to try next, when, and for how long.

use std::time::Duration;

use crate::Config;

/// The pause after every broker has failed doubles between these two.
const PAUSE_MIN: Duration = Duration::from_millis(10);
const PAUSE_MAX: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A frozen node's kernel still accepts connections, so a first round gives each of several nodes only this long.
const QUICK_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The least time between two moves away from nodes that have no leader. Without it, an election would make clients
/// spin.
const MOVE_INTERVAL_MIN: Duration = Duration::from_millis(500);

/// What follows a failed attempt to connect.
#[derive(Debug)]
pub(super) enum Next {
    TryAnother,
    /// Every broker has failed in this round, for these reasons.
    GiveUp(Vec<String>),
}

#[derive(Debug)]
pub(super) struct Rotation {
    /// The index of the present broker in the configuration.
    broker: usize,
    broker_count: usize,
    /// Whether there is more than one node to go to, which a single name can also stand for.
    has_several: bool,
    connect_timeout: Option<Duration>,
    /// Why each attempt of this round failed.
    failures: Vec<String>,
    /// Whether a quick attempt of this round has timed out, at a broker that may only be slow.
    quick_attempt_timed_out: bool,
    /// Whether this round gives each broker the full time.
    gives_full_time: bool,
    pause: Duration,
    random: fastrand::Rng,
    next_move: Duration,
}

impl Rotation {
    pub(super) fn new(config: &Config, seed: u64) -> Self {
        Self {
            broker: 0,
            broker_count: config.brokers.len(),
            has_several: config.brokers.iter().any(|broker| *broker != config.brokers[0]),
            connect_timeout: config.connect_timeout,
            failures: Vec::new(),
            quick_attempt_timed_out: false,
            gives_full_time: false,
            pause: PAUSE_MIN,
            random: fastrand::Rng::with_seed(seed),
            next_move: Duration::ZERO,
        }
    }

    pub(super) fn broker(&self) -> usize {
        self.broker
    }

    pub(super) fn has_several(&self) -> bool {
        self.has_several
    }

    /// Notes that a broker's name stands for several nodes.
    pub(super) fn note_several_addresses(&mut self) {
        self.has_several = true;
    }

    /// How long the present broker has to accept the connection, and then to answer it.
    pub(super) fn connect_timeout(&self) -> Duration {
        self.connect_timeout.unwrap_or(if self.is_quick() { QUICK_CONNECT_TIMEOUT } else { CONNECT_TIMEOUT })
    }

    fn is_quick(&self) -> bool {
        self.connect_timeout.is_none() && self.has_several && !self.gives_full_time
    }

    pub(super) fn advance(&mut self) {
        self.broker = (self.broker + 1) % self.broker_count;
    }

    pub(super) fn note_timeout(&mut self) {
        self.quick_attempt_timed_out |= self.is_quick();
    }

    pub(super) fn note_failure(&mut self, cause: String) -> Next {
        self.failures.push(cause);
        if self.failures.len() < self.broker_count {
            return Next::TryAnother;
        }
        let failures = std::mem::take(&mut self.failures);
        self.gives_full_time = std::mem::take(&mut self.quick_attempt_timed_out);
        if self.gives_full_time { Next::TryAnother } else { Next::GiveUp(failures) }
    }

    /// Notes that a broker has accepted the client.
    pub(super) fn note_accepted(&mut self) {
        self.failures.clear();
        (self.quick_attempt_timed_out, self.gives_full_time) = (false, false);
    }

    /// Notes that the client has all its queues open.
    pub(super) fn note_served(&mut self) {
        self.pause = PAUSE_MIN;
    }

    /// How long to wait before the next attempt.
    pub(super) fn take_pause(&mut self) -> Duration {
        // The jitter keeps a broker's clients from all returning at one instant.
        let pause = self.pause * self.random.u32(75..=125) / 100;
        self.pause = (self.pause * 2).min(PAUSE_MAX);
        pause
    }

    /// Whether the client may now leave a node that has no leader. If so, this counts as that move.
    pub(super) fn take_move(&mut self, now: Duration) -> bool {
        let may_move = self.has_several && now >= self.next_move;
        if may_move {
            self.next_move = now + MOVE_INTERVAL_MIN;
        }
        may_move
    }
}
