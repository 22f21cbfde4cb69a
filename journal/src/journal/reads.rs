//! Reads byte ranges of durable data.

use bytes::Bytes;

use super::{Event, Journal, Purpose};
use crate::{BLOCK_BYTES, DiskOp, Fault, FileName, Position, Unreadable};

#[derive(Debug)]
pub(super) struct Read {
    position: Position,
    length: usize,
    token: u64,
    file: FileName,
}

impl Read {
    /// The bytes between the start of the first block and the first byte wanted.
    fn skipped(&self) -> usize {
        (self.position.offset() % BLOCK_BYTES) as usize
    }

    fn block_offset(&self) -> u64 {
        u64::from(self.position.offset()) - self.skipped() as u64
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
    /// reads in flight.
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
        let read = self.reads.pop_front()?;
        let length = (read.skipped() + read.length).next_multiple_of(BLOCK_BYTES as usize);
        Some((DiskOp::Read { file: read.file, offset: read.block_offset(), length }, Purpose::Read(read)))
    }

    pub(super) fn read_done(&mut self, read: &Read, blocks: &Bytes) {
        self.segments.release(read.position.segment());
        self.counters.read_bytes += blocks.len() as u64;
        let wanted = read.skipped()..read.skipped() + read.length;
        if blocks.len() < wanted.end {
            return self.fail(Fault::Short.at(read.file, read.block_offset() + blocks.len() as u64).into());
        }
        self.events.push_back(Event::Read { token: read.token, data: blocks.slice(wanted) });
    }
}
