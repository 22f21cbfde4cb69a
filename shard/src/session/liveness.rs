//! Whether a client is still there, and whether this node can still serve it. Times are monotonic nanoseconds.

use std::time::Duration;

/// A connection that has been silent through this many heartbeat requests is dropped.
pub(super) const MISSED_HEARTBEATS_MAX: u8 = 10;
pub(super) const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
/// A connection that ends this soon after a failure of the node is assumed to have ended because of it.
const FAILURE_GRACE: Duration = Duration::from_secs(2);
/// A stock SDK has one address, which may or may not lead to another node. So it is closed only once an outage has
/// lasted too long to be an ordinary change of leader.
const STOCK_OUTAGE_MAX: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Liveness {
    /// The heartbeat intervals that have ended since the client was last heard.
    silent_intervals: u16,
    /// When the relay first and last said that it has no leader.
    outage: Option<(u64, u64)>,
}

/// What a client's silence calls for.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Silence {
    Wait,
    RequestHeartbeat,
    Drop,
}

impl Liveness {
    /// The client has sent something, or its silence is not its own fault.
    pub(super) fn heard(&mut self) {
        self.silent_intervals = 0;
    }

    /// A heartbeat interval has ended before the handshake. Returns whether the client's time for that is up.
    pub(super) fn is_handshake_overdue(&mut self, interval: Duration) -> bool {
        self.silent_intervals = self.silent_intervals.saturating_add(1);
        interval * (self.silent_intervals - 1).into() >= HANDSHAKE_TIME_MAX
    }

    /// A heartbeat interval has ended. The one in which the client was last heard counts too.
    pub(super) fn end_interval(&mut self) -> Silence {
        self.silent_intervals += 1;
        match self.silent_intervals - 1 {
            0 => Silence::Wait,
            missed if missed <= MISSED_HEARTBEATS_MAX.into() => Silence::RequestHeartbeat,
            _ => Silence::Drop,
        }
    }

    /// The relay has no leader. Returns whether that has lasted long enough to send a stock SDK away.
    pub(super) fn note_outage(&mut self, now: u64) -> bool {
        let first = self.outage.filter(|&(_, last)| is_recent(last, now)).map_or(now, |(first, _)| first);
        self.outage = Some((first, now));
        Duration::from_nanos(now - first) >= STOCK_OUTAGE_MAX
    }

    /// Whether a connection that ends now ends through the node's fault, so that it counts no failed attempt.
    pub(super) fn is_node_at_fault(&self, thawed_at: Option<u64>, now: u64) -> bool {
        self.outage.map(|(_, last)| last).max(thawed_at).is_some_and(|failure| is_recent(failure, now))
    }
}

fn is_recent(failure: u64, now: u64) -> bool {
    Duration::from_nanos(now.saturating_sub(failure)) < FAILURE_GRACE
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn a_silent_client_is_asked_ten_times_and_then_dropped() {
        let mut liveness = Liveness::default();
        assert_eq!(liveness.end_interval(), Silence::Wait);
        assert!((0..10).all(|_| liveness.end_interval() == Silence::RequestHeartbeat));
        assert_eq!(liveness.end_interval(), Silence::Drop);
    }

    #[test]
    fn only_an_unbroken_outage_sends_a_client_away_and_its_blame_ends_soon_after() {
        let mut liveness = Liveness::default();
        let is_long = [0, 3, 4, 5, 6, 7, 8].map(|seconds| liveness.note_outage(seconds * SECOND));
        assert_eq!(is_long, [false, false, false, false, false, false, true]);
        assert!(liveness.is_node_at_fault(None, 9 * SECOND) && !liveness.is_node_at_fault(None, 10 * SECOND));
        assert!(liveness.is_node_at_fault(Some(20 * SECOND), 21 * SECOND));
    }
}
