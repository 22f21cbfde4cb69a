//! Reads byte ranges of durable data.
//!
//! A log write waits behind the reads that the disk already has, so few are in flight at once. The others wait here,
//! where neighbours become one request: a backlog of small batches is then read at the disk's rate in bytes.

use std::ops::Range;

use bytes::Bytes;

use super::{Event, Journal, Purpose};
use crate::{BLOCK_BYTES, DiskOp, Fault, FileName, Position, Unreadable};

/// No further request is started while this many, or this much, is in flight.
const REQUESTS_IN_FLIGHT_MAX: usize = 8;
const BYTES_IN_FLIGHT_MAX: u64 = 256 << 10;
/// Joining reads stops at this size. One read alone can be larger.
const JOINED_BYTES_MAX: u64 = 128 << 10;

#[derive(Debug)]
pub(super) struct Read {
    position: Position,
    length: usize,
    token: u64,
    file: FileName,
}

/// Reads whose blocks touch, as one request.
#[derive(Debug)]
pub(super) struct Span {
    blocks: Range<u64>,
    reads: Vec<Read>,
}

impl Read {
    fn bytes(&self) -> Range<u64> {
        let start = u64::from(self.position.offset());
        start..start + self.length as u64
    }

    fn blocks(&self) -> Range<u64> {
        let (bytes, block) = (self.bytes(), u64::from(BLOCK_BYTES));
        bytes.start / block * block..bytes.end.next_multiple_of(block)
    }
}

impl Span {
    fn length(&self) -> u64 {
        self.blocks.end - self.blocks.start
    }

    /// It takes in no block that is not wanted, so joined reads keep no more memory alive than they would apart.
    fn can_take(&self, read: &Read) -> bool {
        let blocks = read.blocks();
        read.file == self.reads[0].file
            && (self.blocks.start..=self.blocks.end).contains(&blocks.start)
            && blocks.end - self.blocks.start <= JOINED_BYTES_MAX
    }
}

impl Journal {
    /// Whether a range lies within the durable part of a segment that has not been recycled.
    pub fn is_readable(&self, position: Position, length: usize) -> bool {
        let end = self.segments.get(position.segment()).map_or(0, |segment| segment.end);
        end > 0 && end.checked_sub(position.offset()).is_some_and(|available| length <= available as usize)
    }

    /// Reads a range, which may span several entries of one segment. [`Event::Read`] follows, in no fixed order.
    ///
    /// The segment's file is not reused until then. The journal checks no checksum here, and sets no limit on the
    /// reads that wait their turn.
    ///
    /// # Errors
    /// If the range is not [readable](Self::is_readable).
    pub fn read(&mut self, position: Position, length: usize, token: u64) -> Result<(), Unreadable> {
        if !self.is_readable(position, length) {
            return Err(Unreadable { position, length });
        }
        if length == 0 {
            self.events.push_back(Event::Read { token, data: Bytes::new() });
        } else {
            let file = self.segments.hold(position.segment()).name();
            self.reads.push_back(Read { position, length, token, file });
        }
        self.wake();
        Ok(())
    }

    pub(super) fn poll_read(&mut self) -> Option<(DiskOp, Purpose)> {
        let (requests, bytes) =
            self.in_flight.iter().fold((0, 0), |(requests, bytes), request| match &request.purpose {
                Purpose::Read(span) => (requests + 1, bytes + span.length()),
                _ => (requests, bytes),
            });
        let first = self.reads.pop_front_if(|_| requests < REQUESTS_IN_FLIGHT_MAX && bytes < BYTES_IN_FLIGHT_MAX)?;
        let mut span = Span { blocks: first.blocks(), reads: vec![first] };
        while let Some(read) = self.reads.pop_front_if(|read| span.can_take(read)) {
            span.blocks.end = span.blocks.end.max(read.blocks().end);
            span.reads.push(read);
        }
        let op = DiskOp::Read { file: span.reads[0].file, offset: span.blocks.start, length: span.length() as usize };
        Some((op, Purpose::Read(span)))
    }

    pub(super) fn read_done(&mut self, span: &Span, blocks: &Bytes) {
        self.counters.read_bytes += blocks.len() as u64;
        for read in &span.reads {
            self.segments.release(read.position.segment());
            let [start, end] = [read.bytes().start, read.bytes().end].map(|at| (at - span.blocks.start) as usize);
            if blocks.len() < end {
                return self.fail(Fault::Short.at(read.file, span.blocks.start + blocks.len() as u64).into());
            }
            self.events.push_back(Event::Read { token: read.token, data: blocks.slice(start..end) });
        }
    }
}
