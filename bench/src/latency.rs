//! A distribution of latencies.

use std::iter::Sum;
use std::time::Duration;

use hdrhistogram::Histogram;

pub(crate) const HIGHEST_NS: u64 = 3600 * 1_000_000_000;
/// The percentiles in tables and in JSON.
pub(crate) const PERCENTILES: [(&str, f64); 6] =
    [("p50", 50.0), ("p90", 90.0), ("p99", 99.0), ("p99.9", 99.9), ("p99.99", 99.99), ("max", 100.0)];

/// Latencies from a nanosecond to an hour, kept to three significant digits.
#[derive(Debug, Clone)]
pub struct Latency(pub(crate) Histogram<u64>);

impl Default for Latency {
    fn default() -> Self {
        Self(Histogram::new_with_max(HIGHEST_NS, 3).expect("the bounds are valid"))
    }
}

/// Pools the values of several.
impl<'a> Sum<&'a Self> for Latency {
    fn sum<I: Iterator<Item = &'a Self>>(parts: I) -> Self {
        let mut pooled = Self::default();
        parts.for_each(|part| pooled.0.add(&part.0).expect("all have the same bounds"));
        pooled
    }
}

impl Latency {
    /// Adds one value. It never allocates.
    #[inline]
    pub fn record(&mut self, nanoseconds: u64) {
        self.0.saturating_record(nanoseconds);
    }

    /// The number of values.
    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// The value that `percent` of all values do not exceed: 100 gives the largest. Zero if there are none.
    pub fn percentile(&self, percent: f64) -> Duration {
        Duration::from_nanos(self.0.value_at_percentile(percent))
    }

    /// The same in nanoseconds.
    pub fn percentile_ns(&self, percent: f64) -> f64 {
        self.0.value_at_percentile(percent) as f64
    }

    /// The mean.
    pub fn mean(&self) -> Duration {
        Duration::from_nanos(self.0.mean() as u64)
    }
}
