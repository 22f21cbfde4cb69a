//! The newest batches of a queue, for as long as one of its readers has yet to pass them.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use crate::id::Sequence;
use crate::record::batch::Batch;

#[derive(Default)]
pub(super) struct Tail {
    batches: VecDeque<(Range<Sequence>, Bytes)>,
    bytes: usize,
    /// The batches below this have buffers of their own.
    copied_below: Sequence,
}

impl Tail {
    pub(super) fn push(&mut self, bytes: Bytes) {
        self.bytes += bytes.len();
        self.batches.push_back((parse(&bytes).sequences(), bytes));
    }

    pub(super) fn first(&self) -> Option<Sequence> {
        self.batches.front().map(|(sequences, _)| sequences.start)
    }

    #[inline]
    pub(super) fn batch_of(&self, sequence: Sequence) -> Option<(Batch<'_>, &Bytes)> {
        let (sequences, bytes) = self.batches.get(self.batches.partition_point(|(it, _)| it.end <= sequence))?;
        sequences.contains(&sequence).then(|| (parse(bytes), bytes))
    }

    pub(super) fn drop_below(&mut self, sequence: Sequence) {
        while self.pop_below(sequence).is_some() {}
    }

    /// Takes off the oldest batch if it is below `sequence` and the rest are over `bytes_max`. The newest does not count,
    /// so a single message may be of any size.
    pub(super) fn pop_excess(&mut self, bytes_max: usize, sequence: Sequence) -> Option<Bytes> {
        let ends = self.batches.front()?.1.len() + self.batches.back()?.1.len();
        (self.bytes.saturating_sub(ends) > bytes_max).then(|| self.pop_below(sequence)).flatten()
    }

    /// A journaled batch is a slice of a log entry, whose whole buffer it keeps in memory. So those that stay for a
    /// slow reader are copied, once.
    pub(super) fn copy_below(&mut self, sequence: Sequence) {
        let first = self.batches.partition_point(|(sequences, _)| sequences.start < self.copied_below);
        for (sequences, bytes) in self.batches.range_mut(first..).take_while(|(it, _)| it.end <= sequence) {
            (*bytes, self.copied_below) = (Bytes::copy_from_slice(bytes), sequences.end);
        }
    }

    fn pop_below(&mut self, sequence: Sequence) -> Option<Bytes> {
        let (_, bytes) = self.batches.pop_front_if(|(sequences, _)| sequences.end <= sequence)?;
        self.bytes -= bytes.len();
        Some(bytes)
    }
}

#[inline]
pub(super) fn parse(bytes: &[u8]) -> Batch<'_> {
    Batch::parse(bytes).expect("the leader built it")
}
