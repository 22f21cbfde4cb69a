//! Reads byte ranges of durable data.
//!
//! A log write waits behind the reads that the disk already has, so few are in flight at once. The others wait here,
//! where neighbours become one request: a backlog of small batches is then read at the disk's rate in bytes. Reads are
//! answered in the order in which they were made, so that copies of them keep that order.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use super::event::Event;
use super::segments::Segments;
use crate::format::frame::join_entries;
use crate::{BLOCK_BYTES, Corruption, DiskOp, Fault, FileName, Position};

/// No further request is started while this many, or this much, is in flight.
const REQUESTS_IN_FLIGHT_MAX: usize = 8;
const BYTES_IN_FLIGHT_MAX: u64 = 256 << 10;
/// Joining reads stops at this size. One read alone can be larger.
const JOINED_BYTES_MAX: u64 = 128 << 10;

#[derive(Debug)]
struct Read {
    position: Position,
    length: usize,
    token: u64,
    file: FileName,
    entries: Option<Entries>,
}

/// Which data to take from a range that runs across entries.
#[derive(Clone, Copy, Debug)]
pub struct Entries {
    /// The range begins with the last so many bytes of an entry's data.
    pub first_bytes: usize,
    /// The later entries that are wanted.
    pub kind: u8,
}

/// Reads whose blocks touch, as one request.
#[derive(Debug)]
pub(super) struct Span {
    number: u64,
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

    /// A span includes no block that is not wanted, so joined reads keep no more memory alive than they would apart.
    fn can_take(&self, read: &Read) -> bool {
        let blocks = read.blocks();
        read.file == self.reads[0].file
            && (self.blocks.start..=self.blocks.end).contains(&blocks.start)
            && blocks.end - self.blocks.start <= JOINED_BYTES_MAX
    }
}

#[derive(Debug, Default)]
pub(super) struct ReadQueue {
    waiting: VecDeque<Read>,
    /// For each request that has been started and not answered, its events once it has completed.
    started: VecDeque<Option<Vec<Event>>>,
    answered: u64,
    requests_in_flight: usize,
    bytes_in_flight: u64,
}

impl ReadQueue {
    /// Queues a read, and holds its segment's file until it completes.
    pub(super) fn push(
        &mut self,
        position: Position,
        length: usize,
        entries: Option<Entries>,
        token: u64,
        segments: &mut Segments,
    ) {
        self.waiting.push_back(Read {
            position,
            length,
            token,
            file: segments.hold(position.segment()).name(),
            entries,
        });
    }

    pub(super) fn poll(&mut self) -> Option<(DiskOp, Span)> {
        let has_room = self.requests_in_flight < REQUESTS_IN_FLIGHT_MAX && self.bytes_in_flight < BYTES_IN_FLIGHT_MAX;
        let first = self.waiting.pop_front_if(|_| has_room)?;
        let number = self.answered + self.started.len() as u64;
        self.started.push_back(None);
        let mut span = Span { number, blocks: first.blocks(), reads: vec![first] };
        while let Some(read) = self.waiting.pop_front_if(|read| span.can_take(read)) {
            span.blocks.end = span.blocks.end.max(read.blocks().end);
            span.reads.push(read);
        }
        self.requests_in_flight += 1;
        self.bytes_in_flight += span.length();
        let op = DiskOp::Read { file: span.reads[0].file, offset: span.blocks.start, length: span.length() as usize };
        Some((op, span))
    }

    /// Cuts the blocks that the disk returned into one event for each read. Fails if the file ended early.
    pub(super) fn complete(
        &mut self,
        span: &Span,
        blocks: &Bytes,
        segments: &mut Segments,
        events: &mut VecDeque<Event>,
    ) -> Result<(), Corruption> {
        self.requests_in_flight -= 1;
        self.bytes_in_flight -= span.length();
        let mut answers = Vec::with_capacity(span.reads.len());
        for read in &span.reads {
            let salt = segments[read.position.segment()].key.salt;
            segments.release(read.position.segment());
            let [start, end] = [read.bytes().start, read.bytes().end].map(|at| (at - span.blocks.start) as usize);
            if blocks.len() < end {
                return Err(Fault::Short.at(read.file, span.blocks.start + blocks.len() as u64));
            }
            let data = match read.entries {
                Some(Entries { first_bytes, kind }) => {
                    join_entries(blocks.slice(start..end), salt, read.position.offset(), first_bytes, kind)
                        .map_err(|offset| Fault::Entry.at(read.file, offset))?
                }
                None => blocks.slice(start..end),
            };
            answers.push(Event::Read { token: read.token, data });
        }
        self.started[(span.number - self.answered) as usize] = Some(answers);
        while let Some(answers) = self.started.pop_front_if(|answers| answers.is_some()) {
            events.extend(answers.into_iter().flatten());
            self.answered += 1;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::segments::tests::with_spares;

    #[test]
    fn reads_of_touching_blocks_share_a_request_and_a_large_one_holds_back_the_rest() {
        let (mut reads, (_, mut segments)) = (ReadQueue::default(), with_spares(1));
        let segment = segments.begin_log();
        for (offset, length) in [(4100, 10), (8200, 10), (20480, 256 << 10), (4100, 10)] {
            reads.push(Position::new(segment, offset), length, None, 0, &mut segments);
        }
        let requests = Vec::from_iter(std::iter::from_fn(|| reads.poll()).map(|(_, span)| span.blocks));
        assert_eq!(requests, [4096..12288, 20480..20480 + (256 << 10)]);
    }
}
