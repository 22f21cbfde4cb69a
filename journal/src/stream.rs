//! Packs entries into frames and frames into segments. The log, cold data and each checkpoint have a stream.
//!
//! An entry's place is fixed when it is pushed, long before it is written. The last frame stays open for more entries
//! until it is full or taken.

use std::collections::VecDeque;
use std::mem;

use bytes::{Bytes, BytesMut};

use crate::format::frame::{self, ENTRY_HEADER_BYTES, EntryHeader, FRAME_HEADER_BYTES, FrameHeader, frame_offset};
use crate::format::manifest::{LogPoint, Manifest};
use crate::format::segment::{SegmentHeader, SegmentKey};
use crate::format::{Geometry, Identity};
use crate::{BLOCK_BYTES, Entry, HardState, Position, SegmentId};

/// Headers are cut from a shared buffer of this size, so that they cost no allocation each.
const HEADER_BUFFER_BYTES: usize = 16 << 10;

/// What all the streams of a journal have in common.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamContext {
    pub(crate) identity: Identity,
    pub(crate) geometry: Geometry,
    pub(crate) boot: u32,
}

impl StreamContext {
    pub(crate) fn of(manifest: &Manifest) -> Self {
        Self { identity: manifest.identity, geometry: manifest.geometry, boot: manifest.boot }
    }
}

#[derive(Debug)]
pub(crate) struct Frame {
    pub(crate) header: FrameHeader,
    /// Where the write starts: 0 for a segment's first frame, which brings the segment header.
    pub(crate) offset: u32,
    /// The first part is empty until the frame is sealed, and then holds the header.
    pub(crate) parts: Vec<Bytes>,
}

impl Frame {
    pub(crate) fn end(&self) -> u32 {
        frame_offset(self.offset) + self.header.padded_length()
    }
}

#[derive(Debug)]
pub(crate) struct Stream {
    context: StreamContext,
    frame_bytes_max: u32,
    /// The most frames that are written at once.
    in_flight_max: u32,
    /// No frame that is sealed from now on is written before this one is durable.
    barrier: u64,
    head: Option<SegmentKey>,
    previous_segment: Option<(SegmentId, u32)>,
    /// Where the sealed frames end in the head segment.
    offset: u32,
    next_number: u64,
    previous_checksum: u32,
    open: Option<Frame>,
    sealed: VecDeque<Frame>,
    headers: BytesMut,
    /// Goes into each frame as it is sealed.
    pub(crate) hard_state: HardState,
    /// Goes into each frame as it is sealed.
    pub(crate) last_index: u64,
    /// The lengths of the frames that have not been taken.
    queued_bytes: u64,
    /// The space taken by every frame sealed so far.
    sealed_bytes: u64,
    /// The commit index of the last frame sealed.
    sealed_commit: u64,
}

impl Stream {
    pub(crate) fn new(context: StreamContext, frame_bytes_max: u32, in_flight_max: u32) -> Self {
        Self {
            context,
            frame_bytes_max,
            in_flight_max,
            barrier: 0,
            head: None,
            previous_segment: None,
            offset: 0,
            next_number: 1,
            previous_checksum: 0,
            open: None,
            sealed: VecDeque::new(),
            headers: BytesMut::new(),
            hard_state: HardState::default(),
            last_index: 0,
            queued_bytes: 0,
            sealed_bytes: 0,
            sealed_commit: 0,
        }
    }

    /// Continues a log where recovery found its end.
    pub(crate) fn resume(&mut self, head: SegmentKey, end: LogPoint, previous_checksum: u32, sealed_bytes: u64) {
        self.head = Some(head);
        self.offset = end.offset;
        self.next_number = end.frame;
        self.barrier = end.frame - 1;
        self.previous_checksum = previous_checksum;
        self.sealed_bytes = sealed_bytes;
        self.sealed_commit = self.hard_state.commit;
    }

    pub(crate) fn head(&self) -> Option<SegmentId> {
        self.head.map(|key| key.id)
    }

    /// Where a new frame would start in the head segment.
    pub(crate) fn end(&self) -> u32 {
        self.open.as_ref().map_or(self.offset, Frame::end)
    }

    /// The number of the last frame begun.
    pub(crate) fn last_frame(&self) -> u64 {
        self.next_number - 1
    }

    pub(crate) fn queued_bytes(&self) -> u64 {
        self.queued_bytes
    }

    pub(crate) fn sealed_bytes(&self) -> u64 {
        self.sealed_bytes
    }

    pub(crate) fn sealed_commit(&self) -> u64 {
        self.sealed_commit
    }

    pub(crate) fn has_open(&self) -> bool {
        self.open.is_some()
    }

    pub(crate) fn has_sealed(&self) -> bool {
        !self.sealed.is_empty()
    }

    /// The frame that [`Self::take`] would return.
    pub(crate) fn peek(&self) -> Option<&Frame> {
        self.sealed.front().or(self.open.as_ref())
    }

    /// The newest frame that must be durable before [the next](Self::peek) is written.
    pub(crate) fn next_awaits(&self) -> Option<u64> {
        let sealed = self.sealed.front().map(|frame| frame.header.vouches_for());
        sealed.or_else(|| self.open.as_ref().map(|open| self.awaited_by(open)))
    }

    /// Every frame up to `number` is durable, so later ones can vouch for it.
    pub(crate) fn note_durable(&mut self, number: u64) {
        self.barrier = self.barrier.max(number);
    }

    /// A segment's first frame is written alone. A crash then leaves holes only in the middle of one segment, and a
    /// segment's header proves that the segment before it is whole.
    fn awaited_by(&self, frame: &Frame) -> u64 {
        let in_flight_max = if frame.offset == 0 { 1 } else { self.in_flight_max };
        self.barrier.max(frame.header.number.saturating_sub(in_flight_max.into()))
    }

    /// The most data that one entry in a new frame of the head segment could hold, if a frame fits at all.
    pub(crate) fn head_room(&self) -> Option<u32> {
        self.head?;
        let used = frame_offset(self.end()) + FRAME_HEADER_BYTES + ENTRY_HEADER_BYTES;
        self.context.geometry.segment_bytes.checked_sub(used)
    }

    /// Whether an entry with this much data fits the head segment.
    pub(crate) fn fits(&self, data_bytes: u32) -> bool {
        self.fits_open_frame(data_bytes) || self.head_room().is_some_and(|room| data_bytes <= room)
    }

    fn fits_open_frame(&self, data_bytes: u32) -> bool {
        self.open.as_ref().is_some_and(|open| {
            let length = open.header.length + ENTRY_HEADER_BYTES + data_bytes;
            (length <= self.frame_bytes_max || open.header.length == FRAME_HEADER_BYTES)
                && frame_offset(open.offset) + length <= self.context.geometry.segment_bytes
        })
    }

    /// Ends the head segment. Later frames go to `next`.
    pub(crate) fn switch(&mut self, next: Option<SegmentKey>) {
        self.seal();
        self.previous_segment = self.head.map(|key| (key.id, self.offset));
        self.head = next;
        self.offset = 0;
    }

    /// Opens a frame, unless one is open. It must fit the head segment.
    pub(crate) fn open_frame(&mut self) -> &mut Frame {
        self.open.get_or_insert_with(|| {
            let header = FrameHeader {
                key: self.head.expect("the stream has a segment"),
                number: self.next_number,
                overlap: 0,
                boot: self.context.boot,
                length: FRAME_HEADER_BYTES,
                previous: self.previous_checksum,
                entries_checksum: 0,
                hard_state: HardState::default(),
                last_index: 0,
            };
            self.next_number += 1;
            self.queued_bytes += u64::from(FRAME_HEADER_BYTES);
            let mut parts = Vec::with_capacity(8);
            parts.push(Bytes::new());
            Frame { header, offset: self.offset, parts }
        })
    }

    /// Adds an entry that [fits](Self::fits), and returns the position of its data.
    pub(crate) fn push(&mut self, entry: &Entry) -> Position {
        let data_bytes = entry.data.len() as u32;
        assert!(self.fits(data_bytes));
        if !self.fits_open_frame(data_bytes) {
            self.seal();
        }
        let open = self.open_frame();
        let (key, offset) = (open.header.key, frame_offset(open.offset) + open.header.length);
        let header = EntryHeader::new(entry, key.salt, offset);
        let header_bytes = self.store_header(header.as_bytes());
        let open = self.open_frame();
        open.parts.extend([header_bytes, entry.data.clone()]);
        open.header.length += ENTRY_HEADER_BYTES + data_bytes;
        open.header.entries_checksum = frame::chain(open.header.entries_checksum, header.checksum());
        self.queued_bytes += u64::from(ENTRY_HEADER_BYTES + data_bytes);
        Position::new(key.id, offset + ENTRY_HEADER_BYTES)
    }

    /// Seals the open frame if no further entry could join it.
    pub(crate) fn seal_if_full(&mut self) {
        if !self.fits_open_frame(0) {
            self.seal();
        }
    }

    /// Closes the open frame, if any, to further entries.
    pub(crate) fn seal(&mut self) {
        let Some(mut frame) = self.open.take() else { return };
        frame.header.hard_state = self.hard_state;
        frame.header.last_index = self.last_index;
        frame.header.overlap = (frame.header.number - 1 - self.awaited_by(&frame)) as u32;
        if frame.offset == 0 {
            self.barrier = frame.header.number;
        }
        let (header, checksum) = frame.header.encode(frame_offset(frame.offset));
        frame.parts[0] = if frame.offset == 0 {
            let mut bytes = SegmentHeader {
                identity: self.context.identity,
                key: frame.header.key,
                first_frame: frame.header.number,
                previous: self.previous_segment,
            }
            .encode();
            bytes.resize(BLOCK_BYTES as usize, 0);
            bytes.extend_from_slice(&header);
            bytes.into()
        } else {
            self.store_header(&header)
        };
        self.previous_checksum = checksum;
        self.sealed_commit = self.hard_state.commit;
        self.sealed_bytes += u64::from(frame.end() - mem::replace(&mut self.offset, frame.end()));
        self.sealed.push_back(frame);
    }

    /// Removes the oldest frame, ready to be written.
    pub(crate) fn take(&mut self) -> Option<Frame> {
        if self.sealed.is_empty() {
            self.seal();
        }
        self.sealed.pop_front().inspect(|frame| self.queued_bytes -= u64::from(frame.header.length))
    }

    fn store_header(&mut self, header: &[u8]) -> Bytes {
        if self.headers.capacity() < header.len() {
            self.headers.reserve(HEADER_BUFFER_BYTES);
        }
        self.headers.extend_from_slice(header);
        self.headers.split().freeze()
    }
}
