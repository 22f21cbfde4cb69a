//! What every actor shares: the time, the source of chance, and the record of the run.

use std::fmt;

use fastrand::Rng;

use crate::tally::Tally;

pub(crate) const MICROSECOND: u64 = 1_000;
pub(crate) const MILLISECOND: u64 = 1_000 * MICROSECOND;
pub(crate) const SECOND: u64 = 1_000 * MILLISECOND;
/// When an actor with nothing to do is due.
pub(crate) const NEVER: u64 = u64::MAX;

pub(crate) struct Env {
    /// True time, in nanoseconds since the run began. No member or client sees it directly.
    pub(crate) now: u64,
    pub(crate) rng: Rng,
    pub(crate) tally: Tally,
    /// Whether disks and threads stall now and then.
    pub(crate) is_stormy: bool,
    pub(crate) trace_hash: u64,
    /// The node whose step it is, if there are several.
    pub(crate) speaker: Option<usize>,
    narrates: bool,
}

impl Env {
    pub(crate) fn new(seed: u64, narrates: bool) -> Self {
        // Not the stream that drew the plan.
        let rng = Rng::with_seed(!seed);
        Self { now: 0, rng, tally: Tally::default(), is_stormy: false, trace_hash: 0, speaker: None, narrates }
    }

    pub(crate) fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    /// A time up to `nanos` from now.
    pub(crate) fn within(&mut self, nanos: u64) -> u64 {
        self.now + self.rng.u64(1..=nanos)
    }

    /// Adds to the trace's hash.
    pub(crate) fn trace<const N: usize>(&mut self, words: [u64; N]) {
        for word in words {
            self.trace_hash = (self.trace_hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
    }

    pub(crate) fn say(&self, what: fmt::Arguments<'_>) {
        if self.narrates {
            let speaker = self.speaker.map(|node| format!("[{node}] ")).unwrap_or_default();
            println!("{:4}.{:06} {speaker}{what}", self.now / SECOND, self.now % SECOND / MICROSECOND);
        }
    }
}
