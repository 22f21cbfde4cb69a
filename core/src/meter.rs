//! What a leader counts. These are plain numbers on its own thread, which it copies out when it is asked.

use serde::{Deserialize, Serialize};

/// The first bucket ends at 2^10 ns, about a microsecond, and the last but one at about 34 s.
const FIRST_BOUND_BITS: u32 = 10;
const BUCKETS: usize = 27;

/// Times in buckets that each end at twice the one before.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Histogram {
    /// How many fell in each. The last has no end.
    pub counts: [u64; BUCKETS],
    /// Of all the times.
    pub sum_seconds: f64,
}

impl Histogram {
    /// Adds one time, `count` times over.
    #[inline]
    pub fn record(&mut self, nanos: u64, count: u64) {
        let bucket = u64::BITS - (nanos.saturating_sub(1) >> FIRST_BOUND_BITS).leading_zeros();
        self.counts[(bucket as usize).min(BUCKETS - 1)] += count;
        self.sum_seconds += seconds(nanos, count);
    }

    /// Where a bucket ends, in seconds.
    pub fn bound(bucket: usize) -> f64 {
        if bucket + 1 < BUCKETS { (1u64 << (FIRST_BOUND_BITS as usize + bucket)) as f64 / 1e9 } else { f64::INFINITY }
    }
}

#[inline]
fn seconds(nanos: u64, count: u64) -> f64 {
    nanos as f64 * count as f64 * 1e-9
}

/// One queue's totals.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is named for what it counts")]
pub struct Counters {
    pub puts: u64,
    pub put_bytes: u64,
    pub acks: u64,
    pub nacks: u64,
    pub pushes: u64,
    pub push_bytes: u64,
    pub confirms: u64,
    pub poisoned: u64,
    pub expired: u64,
    /// The sums of the three [`Latencies`].
    pub ack_seconds: f64,
    pub queue_seconds: f64,
    pub confirm_seconds: f64,
}

/// One partition's times, for each message.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Latencies {
    /// From a PUT's admission to its ACK.
    pub ack: Histogram,
    /// From its arrival to a PUSH.
    pub queue: Histogram,
    /// From that to its CONFIRM.
    pub confirm: Histogram,
}

/// Counts for one queue and its partition at once.
pub(crate) struct Meter<'a> {
    pub(crate) counters: &'a mut Counters,
    pub(crate) latencies: &'a mut Latencies,
}

impl Meter<'_> {
    pub(crate) fn acked(&mut self, count: u64, nanos: u64) {
        self.counters.acks += count;
        self.counters.ack_seconds += seconds(nanos, count);
        self.latencies.ack.record(nanos, count);
    }

    #[inline]
    pub(crate) fn pushed(&mut self, bytes: usize, nanos: u64) {
        self.pushed_together(1, bytes, nanos);
    }

    #[inline]
    pub(crate) fn pushed_together(&mut self, count: u64, bytes: usize, nanos: u64) {
        self.counters.pushes += count;
        self.counters.push_bytes += bytes as u64;
        self.counters.queue_seconds += seconds(nanos, count);
        self.latencies.queue.record(nanos, count);
    }

    #[inline]
    pub(crate) fn confirmed(&mut self, nanos: u64) {
        self.counters.confirms += 1;
        self.counters.confirm_seconds += seconds(nanos, 1);
        self.latencies.confirm.record(nanos, 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_falls_in_the_first_bucket_that_does_not_end_before_it() {
        for nanos in [0, 1, 1024, 1025, 2048, 2049, 1 << 35, (1 << 35) + 1, u64::MAX] {
            let mut histogram = Histogram::default();
            histogram.record(nanos, 2);
            let expected = (0..BUCKETS).find(|&bucket| Histogram::bound(bucket) >= nanos as f64 / 1e9);
            assert_eq!(histogram.counts.iter().position(|&count| count == 2), expected, "{nanos}");
        }
    }
}
