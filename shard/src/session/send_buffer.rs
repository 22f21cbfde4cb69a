//! The bytes on their way to a client, in the order in which they must arrive.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes, BytesMut};
use tickspool_core::PartitionId;
use tickspool_wire::control::Message;
use tickspool_wire::{Encoding, EventWriter};

/// Smaller pieces are copied together. That shortens the write, and lets go of the buffers that they were cut from.
const SHARED_BYTES_MIN: usize = 2 << 10;

#[derive(Default)]
pub(super) struct SendBuffer {
    pieces: VecDeque<Bytes>,
    /// Follows `pieces`.
    tail: BytesMut,
    writer: EventWriter,
    /// Counted from the start of the stream.
    added: u64,
    sent: u64,
    /// Where each run of PUSHes ends in the stream, whose it is, and its length.
    pushes: VecDeque<(u64, PartitionId, usize)>,
    push_bytes: usize,
}

impl SendBuffer {
    pub(super) fn is_empty(&self) -> bool {
        self.added == self.sent
    }

    pub(super) fn is_one_piece(&self) -> bool {
        self.pieces.is_empty()
    }

    pub(super) fn has_pushes(&self) -> bool {
        self.push_bytes > 0
    }

    /// About how many of the unsent bytes are not PUSHes.
    pub(super) fn answer_bytes(&self) -> usize {
        ((self.added - self.sent) as usize).saturating_sub(self.push_bytes)
    }

    pub(super) fn control(&mut self, message: &impl Message, encoding: Encoding) {
        self.write(|writer| writer.control(message, encoding));
    }

    /// Adds events that are not PUSHes.
    pub(super) fn write(&mut self, write: impl FnOnce(&mut EventWriter)) {
        write(&mut self.writer);
        let length = self.writer.len();
        if length >= SHARED_BYTES_MIN {
            let events = self.writer.take();
            return self.add(events);
        }
        self.tail.extend_from_slice(self.writer.finished());
        self.writer.advance(length);
        self.added += length as u64;
    }

    pub(super) fn add(&mut self, events: Bytes) {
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
        pieces.into_iter().for_each(|piece| self.add(piece));
        self.pushes.push_back((self.added, from, length));
        self.push_bytes += length;
    }

    pub(super) fn slices<'a, 'b>(&'a self, slices: &'b mut [IoSlice<'a>]) -> &'b [IoSlice<'a>] {
        let pieces = self.pieces.iter().map(|piece| &piece[..]).chain(Some(&self.tail[..]).filter(|it| !it.is_empty()));
        let count = slices.iter_mut().zip(pieces).map(|(slice, piece)| *slice = IoSlice::new(piece)).count();
        &slices[..count]
    }

    /// Drops bytes that have been sent, and tells `pushes_sent` of each run of PUSHes that they complete.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_leave_in_order_and_pushes_count_as_sent_with_their_last_byte() {
        let (mut buffer, large) = (SendBuffer::default(), Bytes::from(vec![b'x'; SHARED_BYTES_MIN]));
        buffer.add(Bytes::from_static(b"ack"));
        buffer.add_pushes(PartitionId(3), [large.clone(), Bytes::from_static(b"!")]);
        let unsent = Vec::from_iter(buffer.slices(&mut [IoSlice::new(&[]); 8]).iter().map(|slice| slice.to_vec()));
        assert_eq!((unsent, buffer.answer_bytes()), (vec![b"ack".to_vec(), large.to_vec(), b"!".to_vec()], 3));

        let mut sent = Vec::new();
        buffer.advance(3 + large.len(), |_, _| panic!("a byte is left"));
        buffer.advance(1, |partition, bytes| sent.push((partition.0, bytes)));
        assert!(sent == [(3, large.len() + 1)] && buffer.is_empty());
    }
}
