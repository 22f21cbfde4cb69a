//! The bytes on their way to a client, in the order in which they must arrive.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes, BytesMut};
use tickspool_core::PartitionId;
use tickspool_wire::EventWriter;

/// Smaller pieces are copied together. That shortens the write, and lets go of the buffers that they were cut from.
const SHARED_BYTES_MIN: usize = 2 << 10;

#[derive(Default)]
pub(super) struct Outbox {
    pieces: VecDeque<Bytes>,
    /// Follows `pieces`.
    tail: BytesMut,
    writer: EventWriter,
    /// Counted from the start of the stream.
    added: u64,
    sent: u64,
    /// Where each lot of PUSHes ends in the stream, whose it is, and its length.
    pushes: VecDeque<(u64, PartitionId, usize)>,
    push_bytes: usize,
}

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.added == self.sent
    }

    pub(super) fn has_pushes(&self) -> bool {
        self.push_bytes > 0
    }

    /// About how much that is unsent is not PUSHes.
    pub(super) fn answer_bytes(&self) -> usize {
        ((self.added - self.sent) as usize).saturating_sub(self.push_bytes)
    }

    /// Adds events of the session's own making.
    pub(super) fn write(&mut self, write: impl FnOnce(&mut EventWriter)) {
        write(&mut self.writer);
        let events = self.writer.take();
        self.add_answers(events);
    }

    pub(super) fn add_answers(&mut self, events: Bytes) {
        self.added += events.len() as u64;
        if events.len() < SHARED_BYTES_MIN {
            return self.tail.extend_from_slice(&events);
        }
        if !self.tail.is_empty() {
            self.pieces.push_back(self.tail.split().freeze());
        }
        self.pieces.push_back(events);
    }

    pub(super) fn add_pushes<const N: usize>(&mut self, from: PartitionId, pieces: [Bytes; N]) {
        let length = pieces.iter().map(Bytes::len).sum();
        pieces.into_iter().for_each(|piece| self.add_answers(piece));
        self.pushes.push_back((self.added, from, length));
        self.push_bytes += length;
    }

    pub(super) fn slices<'a, 'b>(&'a self, slices: &'b mut [IoSlice<'a>]) -> &'b [IoSlice<'a>] {
        let pieces = self.pieces.iter().map(|piece| &piece[..]).chain(Some(&self.tail[..]).filter(|it| !it.is_empty()));
        let count = slices.iter_mut().zip(pieces).map(|(slice, piece)| *slice = IoSlice::new(piece)).count();
        &slices[..count]
    }

    /// Drops bytes that have been sent, and tells `pushes_sent` of each lot of PUSHes that they complete.
    pub(super) fn advance(&mut self, mut bytes: usize, mut pushes_sent: impl FnMut(PartitionId, usize)) {
        self.sent += bytes as u64;
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len() <= bytes) {
            bytes -= piece.len();
        }
        match self.pieces.front_mut() {
            Some(piece) => piece.advance(bytes),
            None => self.tail.advance(bytes),
        }
        while let Some((_, partition, length)) = self.pushes.pop_front_if(|(end, ..)| *end <= self.sent) {
            self.push_bytes -= length;
            pushes_sent(partition, length);
        }
    }
}
