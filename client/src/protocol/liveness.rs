//! Signs of life in both directions, and when a broker's silence means that it is gone.

use std::time::Duration;

use tickspool_wire::control::BrokerResponse;

/// Taken when the broker names none.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
/// With these, a broker is left after 0.8 to 1 s of silence. Under FAILOVER a live one speaks at least every 250 ms.
const FAILOVER_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const FAILOVER_SILENCES_MAX: u32 = 3;

/// What a check calls for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Nothing,
    GiveSignOfLife,
    AskForSignOfLife,
    Leave,
}

/// Silence is counted in checks, and not in time, so that a client that was not run does not blame the broker.
#[derive(Debug, Default)]
pub(super) struct Liveness {
    /// How often the broker expects to hear from the client.
    pub(super) heartbeat_interval: Duration,
    pub(super) check_interval: Duration,
    /// Zero turns the watch off.
    silences_max: u32,
    silences: u32,
    has_heard: bool,
    has_spoken: bool,
}

impl Liveness {
    /// `can_fail_over` says that there is another node to go to, and that this one never falls silent merely because
    /// it has paused its reads. A `silence_timeout` that the application chose comes before that.
    pub(super) fn new(response: &BrokerResponse, silence_timeout: Option<Duration>, can_fail_over: bool) -> Self {
        let named = u64::try_from(response.heartbeat_interval_ms).ok().filter(|&interval| interval > 0);
        let heartbeat_interval = named.map_or(HEARTBEAT_INTERVAL, Duration::from_millis);
        let silences_max: u32 = named.and(response.max_missed_heartbeats.try_into().ok()).unwrap_or(0);
        let (check_interval, silences_max) = match silence_timeout {
            // One check sees the last sign of life, and one more finds that the last probe has gone unanswered.
            Some(timeout) => (heartbeat_interval.min(timeout / silences_max.saturating_add(2)), silences_max),
            None if can_fail_over => {
                let interval = heartbeat_interval.min(FAILOVER_CHECK_INTERVAL);
                let checks = (FAILOVER_CHECK_INTERVAL * FAILOVER_SILENCES_MAX).as_millis() / interval.as_millis();
                (interval, checks as u32)
            }
            None => (heartbeat_interval, silences_max),
        };
        Self { heartbeat_interval, check_interval, silences_max, ..Self::default() }
    }

    #[inline]
    pub(super) fn note_input(&mut self) {
        self.has_heard = true;
    }

    #[inline]
    pub(super) fn note_output(&mut self) {
        self.has_spoken = true;
    }

    /// Call it no sooner than `check_interval` after the last time.
    pub(super) fn check(&mut self) -> Verdict {
        self.silences = if std::mem::take(&mut self.has_heard) { 0 } else { self.silences.saturating_add(1) };
        let (has_spoken, is_watched) = (std::mem::take(&mut self.has_spoken), self.silences_max > 0);
        if is_watched && self.silences > self.silences_max {
            Verdict::Leave
        } else if is_watched && self.silences > 0 {
            Verdict::AskForSignOfLife
        } else if has_spoken {
            Verdict::Nothing
        } else {
            // The broker's own request may be far back in a long stream of messages.
            Verdict::GiveSignOfLife
        }
    }
}
