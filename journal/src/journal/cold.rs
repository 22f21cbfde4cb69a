//! Takes the data that compaction moves out of sparse segments.
//!
//! Cold data is only a copy until a checkpoint names its segment as live. A restart before that forgets it.

use std::collections::VecDeque;

use bytes::Bytes;

use super::background::FRAME_BYTES_MAX;
use super::{Event, Journal};
use crate::stream::{Stream, StreamContext};
use crate::{Entry, Position, SegmentKind};

#[derive(Debug)]
pub(super) struct Cold {
    pub(super) stream: Stream,
    /// Counts of appends: all of them, those that are durable, and those whose event the owner has taken.
    pub(super) appended: u64,
    pub(super) durable: u64,
    pub(super) reported: u64,
    /// Whether a cold segment has been begun since the last checkpoint was published.
    pub(super) began_segment: bool,
    /// The appends that are not durable yet, each with the number of its frame.
    pending: VecDeque<(u64, Position)>,
}

impl Cold {
    pub(super) fn new(context: StreamContext) -> Self {
        let stream = Stream::new(context, FRAME_BYTES_MAX);
        Self { stream, appended: 0, durable: 0, reported: 0, began_segment: false, pending: VecDeque::new() }
    }
}

impl Journal {
    /// Stores a copy of live data at low priority. [`Event::ColdDurable`] follows.
    ///
    /// Returns `None` if there is no space for it: publish a checkpoint, which frees the segments emptied so far, and
    /// go on. Even a full journal takes one segment of cold data for each checkpoint.
    ///
    /// # Panics
    /// If the data exceeds [`Self::entry_bytes_max`].
    pub fn append_cold(&mut self, data: Bytes) -> Option<Position> {
        self.assert_writable();
        assert!(data.len() <= self.entry_bytes_max(), "the data does not fit a segment");
        if !self.cold.stream.fits(data.len() as u32) {
            let beyond_checkpoints = self.segments.spares.len() > self.checkpoint_reserve();
            let beyond_essentials = self.free_segments() > self.checkpoint_reserve() + self.essential_reserve();
            if !(beyond_checkpoints && (beyond_essentials || self.cold_reserve() > 0)) {
                return None;
            }
            self.cold.stream.switch(Some(self.segments.begin_background(SegmentKind::Cold)?));
            self.cold.began_segment = true;
        }
        let position = self.cold.stream.push(&Entry { data, ..Entry::default() });
        self.cold.pending.push_back((self.cold.stream.last_frame(), position));
        self.cold.appended += 1;
        self.segments[position.segment()].cold_appends = self.cold.appended;
        Some(position)
    }

    /// The cold bytes that wait for their turn to be written. The journal sets no limit on them.
    pub fn unwritten_cold_bytes(&self) -> u64 {
        self.cold.stream.queued_bytes()
    }

    pub(super) fn cold_frame_written(&mut self, number: u64) {
        while let Some((_, position)) = self.cold.pending.pop_front_if(|(frame, _)| *frame <= number) {
            self.cold.durable += 1;
            self.events.push_back(Event::ColdDurable { position });
        }
    }
}
