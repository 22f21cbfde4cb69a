//! Takes the data that compaction moves out of sparse segments.
//!
//! Cold data is only a copy until a checkpoint names its segment as live. A restart before that forgets it.

use std::collections::VecDeque;

use bytes::Bytes;

use super::background::FRAME_BYTES_MAX;
use super::segments::Segments;
use crate::stream::{Frame, Stream, StreamContext};
use crate::{Entry, Position, SegmentId, SegmentKind};

/// How many cold appends have reached each stage.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ColdCounts {
    pub(super) appended: u64,
    pub(super) durable: u64,
    /// The owner has taken the event that says that they are durable.
    pub(super) reported: u64,
}

#[derive(Debug)]
pub(super) struct ColdWriter {
    stream: Stream,
    counts: ColdCounts,
    /// Whether a cold segment has been begun since the last checkpoint was published.
    began_segment: bool,
    /// The appends that are not durable yet, each with the number of its frame.
    pending: VecDeque<(u64, Position)>,
}

impl ColdWriter {
    pub(super) fn new(context: StreamContext) -> Self {
        let stream = Stream::new(context, FRAME_BYTES_MAX, 1);
        Self { stream, counts: ColdCounts::default(), began_segment: false, pending: VecDeque::new() }
    }

    pub(super) fn counts(&self) -> ColdCounts {
        self.counts
    }

    pub(super) fn head(&self) -> Option<SegmentId> {
        self.stream.head()
    }

    /// The files to keep free, since compaction may always begin one segment between two checkpoints.
    pub(super) fn reserve(&self) -> usize {
        usize::from(!self.began_segment)
    }

    /// Returns `None` if the data needs a new segment and may not have one.
    pub(super) fn append(&mut self, data: Bytes, may_begin_segment: bool, segments: &mut Segments) -> Option<Position> {
        if !self.stream.fits(data.len() as u32) {
            let key = may_begin_segment.then(|| segments.begin_background(SegmentKind::Cold))??;
            self.stream.switch(Some(key));
            self.began_segment = true;
        }
        let position = self.stream.push(&Entry { data, ..Entry::default() });
        self.pending.push_back((self.stream.last_frame(), position));
        self.counts.appended += 1;
        segments.note_cold_append(position.segment(), self.counts.appended);
        Some(position)
    }

    pub(super) fn take_frame(&mut self) -> Option<Frame> {
        self.stream.take()
    }

    /// Takes the next append that is durable now that the frame `number` is.
    pub(super) fn pop_durable(&mut self, number: u64) -> Option<Position> {
        let (_, position) = self.pending.pop_front_if(|(frame, _)| *frame <= number)?;
        self.counts.durable += 1;
        Some(position)
    }

    pub(super) fn note_reported(&mut self) {
        self.counts.reported += 1;
    }

    /// Stops appending to a segment that the next manifest drops.
    pub(super) fn close_if_leaving(&mut self, segments: &Segments) {
        if self.head().is_some_and(|head| segments[head].leaving) {
            self.stream.switch(None);
        }
    }

    pub(super) fn checkpoint_published(&mut self) {
        self.began_segment = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::segments::tests::with_spares;

    #[test]
    fn only_a_new_segment_needs_permission_and_an_append_is_durable_with_its_frame() {
        let (manifest, mut segments) = with_spares(1);
        let mut cold = ColdWriter::new(StreamContext::of(&manifest));
        let [refused, first, second] = [false, true, false].map(|may| cold.append("data".into(), may, &mut segments));
        assert!(refused.is_none() && second.is_some() && cold.reserve() == 0);
        assert_eq!([0, 1, 1, 1].map(|frame| cold.pop_durable(frame)), [None, first, second, None]);
    }
}
