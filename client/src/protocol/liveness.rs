//! Decides when to send a heartbeat, when to ask for one, and when a silent broker counts as lost.

use std::time::Duration;

use tickspool_wire::control::BrokerResponse;

/// Used when the broker names no interval.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
/// With these, a broker is left after 0.8 to 1 s of silence. Under FAILOVER a live one sends at least every 100 ms.
const FAILOVER_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const FAILOVER_SILENCES_MAX: u32 = 3;

/// What the client must do after a check.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Nothing,
    SendHeartbeat,
    RequestHeartbeat,
    Leave,
}

/// Silence is counted in checks, and not in time, so that a client that was not run does not blame the broker.
#[derive(Debug, Default)]
pub(super) struct Liveness {
    /// How often the broker expects to hear from the client.
    heartbeat_interval: Duration,
    check_interval: Duration,
    /// Zero turns the watch off.
    silences_max: u32,
    silences: u32,
    has_received: bool,
    has_sent: bool,
}

impl Liveness {
    /// `can_fail_over` says that there is another node to go to, and that this one sends heartbeats even while it has
    /// paused its reads. A `silence_timeout` that the application chose overrides it.
    pub(super) fn new(response: &BrokerResponse, silence_timeout: Option<Duration>, can_fail_over: bool) -> Self {
        let named = u64::try_from(response.heartbeat_interval_ms).ok().filter(|&interval| interval > 0);
        let heartbeat_interval = named.map_or(HEARTBEAT_INTERVAL, Duration::from_millis);
        let silences_max: u32 = named.and(response.max_missed_heartbeats.try_into().ok()).unwrap_or(0);
        let (check_interval, silences_max) = match silence_timeout {
            // The two extra checks are the one that sees the last input, and the one after the last request.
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

    pub(super) fn heartbeat_interval(&self) -> Duration {
        self.heartbeat_interval
    }

    pub(super) fn check_interval(&self) -> Duration {
        self.check_interval
    }

    #[inline]
    pub(super) fn note_input(&mut self) {
        self.has_received = true;
    }

    #[inline]
    pub(super) fn note_output(&mut self) {
        self.has_sent = true;
    }

    /// Call it no sooner than `check_interval` after the last time.
    pub(super) fn check(&mut self) -> Verdict {
        self.silences = if std::mem::take(&mut self.has_received) { 0 } else { self.silences.saturating_add(1) };
        let (has_sent, is_watched) = (std::mem::take(&mut self.has_sent), self.silences_max > 0);
        if is_watched && self.silences > self.silences_max {
            Verdict::Leave
        } else if is_watched && self.silences > 0 {
            Verdict::RequestHeartbeat
        } else if has_sent {
            Verdict::Nothing
        } else {
            // The broker's own request may be far back in a long stream of messages.
            Verdict::SendHeartbeat
        }
    }
}
