//! What each queue has sent and received, lately and in all.

use std::collections::VecDeque;
use std::fmt;

/// The recent window moves in this many steps.
pub(crate) const STEPS: u32 = 10;

/// Counts for one queue over some period. Bytes are properties and payload as sent, so after compression.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Counters {
    /// Messages posted.
    pub messages_out: u64,
    /// Bytes posted.
    pub bytes_out: u64,
    /// Messages received.
    pub messages_in: u64,
    /// Bytes received.
    pub bytes_in: u64,
    /// Messages that a listener or a replaying reader missed.
    pub lost: u64,
    /// Deliveries that failed their CRC. Each ended its connection, and none reached the application.
    pub corrupt: u64,
    /// Messages posted in compressed form.
    pub compressed: u64,
    pub(crate) ratio_sum: f64,
}

impl Counters {
    /// The mean of original over compressed size, among the messages that were compressed.
    pub fn compression_ratio(&self) -> Option<f64> {
        (self.compressed > 0).then(|| self.ratio_sum / self.compressed as f64)
    }

    fn since(&self, earlier: &Self) -> Self {
        Self {
            messages_out: self.messages_out - earlier.messages_out,
            bytes_out: self.bytes_out - earlier.bytes_out,
            messages_in: self.messages_in - earlier.messages_in,
            bytes_in: self.bytes_in - earlier.bytes_in,
            lost: self.lost - earlier.lost,
            corrupt: self.corrupt - earlier.corrupt,
            compressed: self.compressed - earlier.compressed,
            ratio_sum: self.ratio_sum - earlier.ratio_sum,
        }
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages_out, bytes_out, messages_in, bytes_in, lost, corrupt, .. } = self;
        write!(f, "out {messages_out} messages, {bytes_out} bytes; in {messages_in} messages, {bytes_in} bytes")?;
        if *lost > 0 {
            write!(f, "; {lost} lost")?;
        }
        if *corrupt > 0 {
            write!(f, "; {corrupt} corrupt")?;
        }
        self.compression_ratio().map_or(Ok(()), |ratio| write!(f, "; compression ratio {ratio:.2}"))
    }
}

/// The statistics of one queue.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct QueueStats {
    /// Over the last statistics interval (300 s by default), to within a tenth of it.
    pub recent: Counters,
    /// Since the queue was opened.
    pub total: Counters,
}

/// Running totals, and their values at the last [`STEPS`] steps.
#[derive(Debug, Default)]
pub(crate) struct Meter {
    pub(crate) total: Counters,
    window_start: Counters,
    steps: VecDeque<Counters>,
}

impl Meter {
    pub(crate) fn stats(&self) -> QueueStats {
        QueueStats { recent: self.total.since(&self.window_start), total: self.total }
    }

    pub(crate) fn step(&mut self) {
        if self.steps.len() == STEPS as usize {
            self.window_start = self.steps.pop_front().unwrap_or_default();
        }
        self.steps.push_back(self.total);
    }
}
