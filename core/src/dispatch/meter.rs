//! Counts what a leader does, for a queue and its partition at once.

use tickspool_wire::admin::{Histogram, Latencies, QueueCounters};

/// The counts are complete once it is dropped.
pub(super) struct Meter<'a> {
    counters: &'a mut QueueCounters,
    latencies: &'a mut Latencies,
    pushes: Streak,
    confirms: Streak,
}

/// Consecutive messages with the same latency, as those of one batch have. They are recorded together.
#[derive(Default)]
struct Streak {
    nanos: u64,
    count: u64,
}

impl Streak {
    #[inline]
    fn add(&mut self, nanos: u64, count: u64, sum_seconds: &mut f64, histogram: &mut Histogram) {
        if nanos != self.nanos {
            std::mem::replace(self, Self { nanos, count: 0 }).record(sum_seconds, histogram);
        }
        self.count += count;
    }

    fn record(&self, sum_seconds: &mut f64, histogram: &mut Histogram) {
        if self.count > 0 {
            *sum_seconds += self.nanos as f64 * self.count as f64 * 1e-9;
            histogram.record(self.nanos, self.count);
        }
    }
}

impl<'a> Meter<'a> {
    pub(super) fn new(counters: &'a mut QueueCounters, latencies: &'a mut Latencies) -> Self {
        Self { counters, latencies, pushes: Streak::default(), confirms: Streak::default() }
    }

    pub(super) fn acked(&mut self, count: u64, nanos: u64) {
        self.counters.acks += count;
        Streak { nanos, count }.record(&mut self.counters.ack_seconds, &mut self.latencies.ack);
    }

    #[inline]
    pub(super) fn pushed(&mut self, bytes: usize, nanos: u64) {
        self.pushed_together(1, bytes, nanos);
    }

    #[inline]
    pub(super) fn pushed_together(&mut self, count: u64, bytes: usize, nanos: u64) {
        self.replayed(count, bytes);
        self.pushes.add(nanos, count, &mut self.counters.queue_seconds, &mut self.latencies.queue);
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
        self.confirms.add(nanos, 1, &mut self.counters.confirm_seconds, &mut self.latencies.confirm);
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        self.pushes.record(&mut self.counters.queue_seconds, &mut self.latencies.queue);
        self.confirms.record(&mut self.counters.confirm_seconds, &mut self.latencies.confirm);
    }
}
