//! How long a shard's turns take.

use tickspool_wire::admin::Histogram;

/// The longest turn is measured over the last one or two windows of this length.
const WINDOW_NANOS: u64 = 30_000_000_000;

#[derive(Default)]
pub(super) struct Turns {
    histogram: Histogram,
    /// In this window and the one before.
    longest: [u64; 2],
    window: u64,
}

impl Turns {
    pub(super) fn record(&mut self, began: u64, ended: u64) {
        let (nanos, window) = (ended.saturating_sub(began), ended / WINDOW_NANOS);
        if std::mem::replace(&mut self.window, window) != window {
            self.longest = [0, self.longest[0]];
        }
        self.longest[0] = self.longest[0].max(nanos);
        self.histogram.record(nanos, 1);
    }

    pub(super) fn histogram(&self) -> Histogram {
        self.histogram
    }

    pub(super) fn longest_seconds(&self) -> f64 {
        self.longest[0].max(self.longest[1]) as f64 / 1e9
    }
}
