//! A byte ring with one writer and one reader, which trust each other in nothing.
//!
//! Each write becomes a *frame*: a header that gives its length, and then its bytes. A frame starts on a cache line, and
//! the reader polls the place of the next header, so the news of a message arrives together with its bytes. A tail
//! counter would cost one more trip between the cores. Before the writer publishes a header, it has zeroed the next.
//!
//! Positions count from the start of the stream, and never wrap. A side that wants to sleep raises its flag, and then
//! looks once more; the other publishes, and then looks at that flag. Each has a sequentially consistent fence between
//! its two steps, so at least one of them sees what the other did.

#[cfg(test)]
mod tests;

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use bytes::BytesMut;

/// The reader gives room back once it has read this share of the ring, and so seldom pays for a fence. A writer that
/// finds the ring full has left more than that to read.
const RELEASED_SHARE: usize = 8;
/// The writer zeroes headers this many lines ahead once a frame is out, so that a small frame's write, and the reader's
/// look at the header after it, find that done.
const CLEARED_LINES: usize = 16;

/// The words that the two sides share.
#[derive(Clone, Copy)]
pub(super) enum Word {
    /// The header at this offset of the ring.
    Header(usize),
    /// How far the reader has given room back.
    Head,
    ReaderSleeps,
    WriterSleeps,
}

/// What a ring lies in. It is a trait so that `loom` can stand in for shared memory.
pub(super) trait Memory {
    const CAPACITY: usize;
    const LINE_BYTES: usize;
    const HEADER_BYTES: usize;

    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    fn swap(&self, word: Word, value: u64) -> u64;
    /// A sequentially consistent fence.
    fn fence(&self);
    fn copy_in(&self, offset: usize, bytes: &[u8]);
    /// Initialises all of `into`.
    fn copy_out(&self, offset: usize, into: &mut [MaybeUninit<u8>]);
    /// Starts to fetch the lines that follow the one at `offset`. It has no other effect.
    fn prefetch_after(&self, offset: usize);
}

/// A length or a position is one that the other side could never have written.
#[derive(Debug, thiserror::Error)]
#[error("the shared memory has been overwritten")]
pub(super) struct Overwritten;

impl From<Overwritten> for io::Error {
    fn from(error: Overwritten) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

/// One thread at a time may write. The positions are atomics only so that others may ask whether there is room.
#[derive(Debug)]
pub(super) struct Writer<M> {
    memory: M,
    /// Where the next frame starts.
    tail: AtomicU64,
    /// The header of each line from the tail up to here is zero.
    cleared: AtomicU64,
    /// The reader's head when it was last looked at. Its cache line is left alone while this gives enough room.
    known_head: AtomicU64,
}

/// One thread at a time may read.
#[derive(Debug)]
pub(super) struct Reader<M> {
    memory: M,
    /// The fields of its [`Cursor`].
    position: AtomicU64,
    frame_end: AtomicU64,
    head: AtomicU64,
}

/// A place in the stream. It is at a header if the position is the frame's end.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    position: u64,
    frame_end: u64,
}

impl<M: Memory> Writer<M> {
    /// The smallest frame, and the header after it.
    const ROOM_MIN: usize = 2 * M::LINE_BYTES;

    /// The memory must be zeroed.
    pub(super) fn new(memory: M) -> Self {
        Self { memory, tail: 0.into(), cleared: (M::CAPACITY as u64).into(), known_head: 0.into() }
    }

    /// Writes as much of the front of `slices` as fits, and calls `wake` if the reader sleeps.
    #[inline]
    pub(super) fn write(&self, slices: &[IoSlice<'_>], wake: impl FnOnce()) -> Result<usize, Overwritten> {
        let (tail, wanted) = (self.tail.load(Relaxed), slices.iter().map(|slice| slice.len()).sum::<usize>());
        let mut room = Self::room(self.known_head.load(Relaxed), tail)?;
        if room < wanted + Self::ROOM_MIN {
            let head = self.memory.load(Word::Head, Acquire);
            room = Self::room(head, tail)?;
            self.known_head.store(head, Relaxed);
        }
        if room < Self::ROOM_MIN || wanted == 0 {
            return Ok(0);
        }
        let length = wanted.min(room - M::LINE_BYTES - M::HEADER_BYTES);
        let (mut position, mut left) = (tail + M::HEADER_BYTES as u64, length);
        for slice in slices {
            let fitting = &slice[..slice.len().min(left)];
            self.copy_in(position, fitting);
            (position, left) = (position + fitting.len() as u64, left - fitting.len());
        }
        let next = position.next_multiple_of(M::LINE_BYTES as u64);
        self.clear(next, next + 1);
        self.tail.store(next, Relaxed);
        if publish(&self.memory, Word::Header(offset_of::<M>(tail)), length as u64, Word::ReaderSleeps) {
            wake();
        }
        self.clear(next, (next + (CLEARED_LINES * M::LINE_BYTES) as u64).min(tail + room as u64));
        Ok(length)
    }

    /// Whether a write would do something, or fail.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        !Self::room(self.memory.load(Word::Head, Relaxed), self.tail.load(Relaxed)).is_ok_and(|it| it < Self::ROOM_MIN)
    }

    /// Has the reader's next release of room end in a wake-up. Returns whether there is room already.
    pub(super) fn ask_for_room(&self) -> bool {
        raise(&self.memory, Word::WriterSleeps);
        self.has_room()
    }

    /// The whole lines that are free from the tail on.
    #[inline]
    fn room(head: u64, tail: u64) -> Result<usize, Overwritten> {
        let free = (M::CAPACITY as u64).checked_sub(tail.wrapping_sub(head)).ok_or(Overwritten)?;
        Ok(free as usize / M::LINE_BYTES * M::LINE_BYTES)
    }

    #[inline]
    fn copy_in(&self, position: u64, bytes: &[u8]) {
        let offset = offset_of::<M>(position);
        let (before_end, wrapped) = bytes.split_at(bytes.len().min(M::CAPACITY - offset));
        self.memory.copy_in(offset, before_end);
        if !wrapped.is_empty() {
            self.memory.copy_in(0, wrapped);
        }
    }

    /// Zeroes the header of each line that starts from `start` on and before `end`, unless that has been done.
    #[inline]
    fn clear(&self, start: u64, end: u64) {
        let mut line = self.cleared.load(Relaxed).max(start);
        while line < end {
            self.memory.store(Word::Header(offset_of::<M>(line)), 0, Relaxed);
            line += M::LINE_BYTES as u64;
        }
        self.cleared.store(line, Relaxed);
    }
}

impl<M: Memory> Reader<M> {
    pub(super) fn new(memory: M) -> Self {
        Self { memory, position: 0.into(), frame_end: 0.into(), head: 0.into() }
    }

    /// Appends at most `limit` bytes to `buffer`, and returns where they end. They stay unread.
    #[inline]
    pub(super) fn peek(&self, buffer: &mut BytesMut, mut limit: usize) -> Result<Cursor, Overwritten> {
        let Cursor { mut position, mut frame_end } = self.cursor();
        // Headers that nobody zeroes would otherwise lead round the ring for ever.
        let lap_end = position + M::CAPACITY as u64;
        while limit > 0 && position < lap_end {
            if position == frame_end {
                match self.memory.load(Word::Header(offset_of::<M>(position)), Acquire) {
                    0 => break,
                    length if length >= M::CAPACITY as u64 => return Err(Overwritten),
                    length => {
                        position += M::HEADER_BYTES as u64;
                        frame_end = position + length;
                    }
                }
            }
            let count = limit.min((frame_end - position) as usize);
            self.append(position, count, buffer);
            (position, limit) = (position + count as u64, limit - count);
            if position == frame_end {
                position = position.next_multiple_of(M::LINE_BYTES as u64);
                frame_end = position;
            }
        }
        Ok(Cursor { position, frame_end })
    }

    /// Passes over the bytes that have been peeked at, and calls `wake` if the writer sleeps until that.
    #[inline]
    pub(super) fn consume(&self, Cursor { position, frame_end }: Cursor, wake: impl FnOnce()) {
        self.position.store(position, Relaxed);
        self.frame_end.store(frame_end, Relaxed);
        if position.wrapping_sub(self.head.load(Relaxed)) >= (M::CAPACITY / RELEASED_SHARE) as u64 {
            self.head.store(position, Relaxed);
            if publish(&self.memory, Word::Head, position, Word::WriterSleeps) {
                wake();
            }
        }
    }

    /// Whether a read would give something, or fail.
    #[inline]
    pub(super) fn has_input(&self) -> bool {
        let Cursor { position, frame_end } = self.cursor();
        if position != frame_end {
            return true;
        }
        self.memory.prefetch_after(offset_of::<M>(position));
        self.memory.load(Word::Header(offset_of::<M>(position)), Relaxed) != 0
    }

    /// Has the writer's next write end in a wake-up. Returns whether there is input already.
    pub(super) fn ask_for_input(&self) -> bool {
        raise(&self.memory, Word::ReaderSleeps);
        self.has_input()
    }

    #[inline]
    fn cursor(&self) -> Cursor {
        Cursor { position: self.position.load(Relaxed), frame_end: self.frame_end.load(Relaxed) }
    }

    #[inline]
    fn append(&self, position: u64, count: usize, buffer: &mut BytesMut) {
        buffer.reserve(count);
        let offset = offset_of::<M>(position);
        let (before_end, wrapped) = buffer.spare_capacity_mut()[..count].split_at_mut(count.min(M::CAPACITY - offset));
        self.memory.copy_out(offset, before_end);
        if !wrapped.is_empty() {
            self.memory.copy_out(0, wrapped);
        }
        // SAFETY: `copy_out` has initialised the first `count` bytes of the spare capacity.
        unsafe { buffer.set_len(buffer.len() + count) };
    }
}

#[inline]
fn offset_of<M: Memory>(position: u64) -> usize {
    (position % M::CAPACITY as u64) as usize
}

fn raise(memory: &impl Memory, flag: Word) {
    memory.store(flag, 1, Relaxed);
    memory.fence();
}

/// Stores a word, and lowers the other side's flag. Returns whether that was raised.
#[inline]
fn publish(memory: &impl Memory, word: Word, value: u64, flag: Word) -> bool {
    memory.store(word, value, Release);
    memory.fence();
    memory.load(flag, Relaxed) != 0 && memory.swap(flag, 0) != 0
}
