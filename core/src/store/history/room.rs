//! What a domain's deduplication history holds on one partition, and how much it may.

use std::ops::{AddAssign, SubAssign};

/// The size of one queue's history, or of the histories of all of a domain's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct HistorySize {
    pub(crate) keys: usize,
    /// Pairs of a producer and a queue.
    pub(crate) producers: usize,
    /// Named producers whose progress is kept.
    pub(crate) progresses: usize,
    /// The producers' spans, beside the newest of each.
    pub(crate) spans: usize,
    /// How many producers have such spans.
    pub(crate) span_holders: usize,
}

impl HistorySize {
    /// Whether it has anything that will expire.
    #[inline]
    pub(crate) fn has_guids(&self) -> bool {
        self.keys + self.producers > 0
    }

    /// What counts against [`Room::producers`].
    pub(crate) fn all_producers(&self) -> usize {
        self.producers + self.progresses
    }

    /// At most what it adds to a checkpoint. Each figure allows for the headers of the frames.
    pub(crate) fn checkpoint_bytes(&self) -> u64 {
        (23 * self.keys + 64 * self.producers + 25 * (self.spans + self.progresses)) as u64
    }

    /// One producer's count of older spans has changed.
    #[inline]
    pub(crate) fn count_spans(&mut self, before: usize, after: usize) {
        self.spans = self.spans + after - before;
        self.span_holders = self.span_holders + usize::from(after > 0) - usize::from(before > 0);
    }
}

impl AddAssign for HistorySize {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.keys += other.keys;
        self.producers += other.producers;
        self.progresses += other.progresses;
        self.spans += other.spans;
        self.span_holders += other.span_holders;
    }
}

impl SubAssign for HistorySize {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.keys -= other.keys;
        self.producers -= other.producers;
        self.progresses -= other.progresses;
        self.spans -= other.spans;
        self.span_holders -= other.span_holders;
    }
}

/// The most that a domain's history may hold on one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Room {
    /// Past this, a new key is refused.
    pub(crate) keys: usize,
    /// Past this, a new producer is refused.
    pub(crate) producers: usize,
    /// Past this, the producers with the most spans lose their oldest.
    pub(crate) spans: usize,
}

impl Room {
    /// Gives keys half of the memory at 24 bytes each, producers three eighths at 96, and spans the rest at 24.
    pub(crate) fn of(bytes: u64) -> Self {
        let count = |eighths: u64, bytes_each: u64| (bytes / 8 * eighths / bytes_each) as usize;
        Self { keys: count(4, 24), producers: count(3, 96), spans: count(1, 24) }
    }

    /// The spans that each producer may keep, if together they have too many. Trimming only the longest means that a
    /// flood from one producer costs a quiet one nothing.
    #[inline]
    pub(crate) fn share_of_spans(&self, size: &HistorySize) -> Option<usize> {
        (size.spans > self.spans).then(|| self.spans / size.span_holders)
    }
}
