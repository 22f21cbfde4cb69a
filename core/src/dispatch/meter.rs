//! Counts what a leader does, for a queue and its partition at once.

use tickspool_wire::admin::{Latencies, QueueCounters};

#[inline]
fn seconds(nanos: u64, count: u64) -> f64 {
    nanos as f64 * count as f64 * 1e-9
}

pub(super) struct Meter<'a> {
    pub(super) counters: &'a mut QueueCounters,
    pub(super) latencies: &'a mut Latencies,
}

impl Meter<'_> {
    pub(super) fn acked(&mut self, count: u64, nanos: u64) {
        self.counters.acks += count;
        self.counters.ack_seconds += seconds(nanos, count);
        self.latencies.ack.record(nanos, count);
    }

    #[inline]
    pub(super) fn pushed(&mut self, bytes: usize, nanos: u64) {
        self.pushed_together(1, bytes, nanos);
    }

    #[inline]
    pub(super) fn pushed_together(&mut self, count: u64, bytes: usize, nanos: u64) {
        self.counters.pushes += count;
        self.counters.push_bytes += bytes as u64;
        self.counters.queue_seconds += seconds(nanos, count);
        self.latencies.queue.record(nanos, count);
    }

    /// Counts PUSHes of old messages, whose age says nothing of the broker's latency.
    #[inline]
    pub(super) fn replayed(&mut self, count: u64, bytes: usize) {
        self.counters.pushes += count;
        self.counters.push_bytes += bytes as u64;
    }

    #[inline]
    pub(super) fn confirmed(&mut self, nanos: u64) {
        self.counters.confirms += 1;
        self.counters.confirm_seconds += seconds(nanos, 1);
        self.latencies.confirm.record(nanos, 1);
    }
}
