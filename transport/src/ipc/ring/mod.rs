//! A byte ring with one writer and one reader, which trust each other in nothing.
//!
//! Positions count bytes from the start of the stream, and never wrap. A side that wants to sleep raises its flag, and
//! then looks once more; the other moves its position, and then looks at that flag. Each has a sequentially consistent
//! fence between its two steps, so at least one of them sees what the other did.

#[cfg(test)]
mod tests;

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

/// The reader gives room back once it has read this share of the ring, and so seldom pays for a fence. A writer that
/// finds the ring full has left more than that to read.
const RELEASED_SHARE: usize = 8;

/// The words that the two sides share.
#[derive(Clone, Copy)]
pub(super) enum Word {
    /// How far the writer has written.
    Tail,
    /// How far the reader has given room back.
    Head,
    ReaderSleeps,
    WriterSleeps,
}

/// What a ring lies in. It is a trait so that `loom` can stand in for shared memory.
pub(super) trait Memory {
    const CAPACITY: usize;

    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    fn swap(&self, word: Word, value: u64) -> u64;
    /// A sequentially consistent fence.
    fn fence(&self);
    fn copy_in(&self, offset: usize, bytes: &[u8]);
    /// Initialises all of `into`.
    fn copy_out(&self, offset: usize, into: &mut [MaybeUninit<u8>]);
}

/// The other side's position is one that it could never have reached.
#[derive(Debug, thiserror::Error)]
#[error("the positions in the shared memory have been overwritten")]
pub(super) struct Overwritten;

/// What a read or a write has done.
#[derive(Debug, Default)]
pub(super) struct Moved {
    pub(super) bytes: usize,
    /// The other side sleeps until this, and the caller must wake it.
    pub(super) must_wake: bool,
}

/// One thread at a time may write. The positions are atomics only so that others may ask whether there is room.
#[derive(Debug)]
pub(super) struct Writer<M> {
    memory: M,
    tail: AtomicU64,
    /// The reader's position when it was last looked at. Its cache line is left alone while this gives enough room.
    known_head: AtomicU64,
}

/// One thread at a time may read.
#[derive(Debug)]
pub(super) struct Reader<M> {
    memory: M,
    position: AtomicU64,
    head: AtomicU64,
}

impl<M: Memory> Writer<M> {
    pub(super) fn new(memory: M) -> Self {
        Self { memory, tail: 0.into(), known_head: 0.into() }
    }

    /// Writes as much of the front of `slices` as fits.
    #[inline]
    pub(super) fn write(&self, slices: &[IoSlice<'_>]) -> Result<Moved, Overwritten> {
        let (tail, wanted) = (self.tail.load(Relaxed), slices.iter().map(|slice| slice.len()).sum());
        let mut room = M::CAPACITY - distance::<M>(self.known_head.load(Relaxed), tail)?;
        if room < wanted {
            let head = self.memory.load(Word::Head, Acquire);
            room = M::CAPACITY - distance::<M>(head, tail)?;
            self.known_head.store(head, Relaxed);
        }
        let mut bytes = 0;
        for slice in slices {
            let fitting = &slice[..slice.len().min(room - bytes)];
            let offset = offset_of::<M>(tail + bytes as u64);
            let (before_end, wrapped) = fitting.split_at(fitting.len().min(M::CAPACITY - offset));
            self.memory.copy_in(offset, before_end);
            if !wrapped.is_empty() {
                self.memory.copy_in(0, wrapped);
            }
            bytes += fitting.len();
        }
        if bytes == 0 {
            return Ok(Moved::default());
        }
        self.tail.store(tail + bytes as u64, Relaxed);
        Ok(Moved { bytes, must_wake: publish(&self.memory, Word::Tail, tail + bytes as u64, Word::ReaderSleeps) })
    }

    /// Whether a write would do something, or fail.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.tail.load(Relaxed).wrapping_sub(self.memory.load(Word::Head, Relaxed)) != M::CAPACITY as u64
    }

    /// Has the reader's next release of room end in a wake-up. Returns whether there is room already.
    pub(super) fn ask_for_room(&self) -> bool {
        raise(&self.memory, Word::WriterSleeps);
        self.has_room()
    }
}

impl<M: Memory> Reader<M> {
    pub(super) fn new(memory: M) -> Self {
        Self { memory, position: 0.into(), head: 0.into() }
    }

    /// How many bytes there are to read.
    #[inline]
    pub(super) fn available(&self) -> Result<usize, Overwritten> {
        distance::<M>(self.position.load(Relaxed), self.memory.load(Word::Tail, Acquire))
    }

    /// Fills `into`, which is no longer than what is [`available`](Self::available), and leaves the bytes unread.
    #[inline]
    pub(super) fn peek(&self, into: &mut [MaybeUninit<u8>]) {
        let offset = offset_of::<M>(self.position.load(Relaxed));
        let (before_end, wrapped) = into.split_at_mut(into.len().min(M::CAPACITY - offset));
        self.memory.copy_out(offset, before_end);
        if !wrapped.is_empty() {
            self.memory.copy_out(0, wrapped);
        }
    }

    /// Passes over bytes that have been peeked at.
    #[inline]
    pub(super) fn consume(&self, bytes: usize) -> Moved {
        let position = self.position.load(Relaxed) + bytes as u64;
        self.position.store(position, Relaxed);
        if position.wrapping_sub(self.head.load(Relaxed)) < (M::CAPACITY / RELEASED_SHARE) as u64 {
            return Moved { bytes, must_wake: false };
        }
        self.head.store(position, Relaxed);
        Moved { bytes, must_wake: publish(&self.memory, Word::Head, position, Word::WriterSleeps) }
    }

    /// Whether a read would give something, or fail.
    #[inline]
    pub(super) fn has_input(&self) -> bool {
        self.memory.load(Word::Tail, Relaxed) != self.position.load(Relaxed)
    }

    /// Has the writer's next write end in a wake-up. Returns whether there is input already.
    pub(super) fn ask_for_input(&self) -> bool {
        raise(&self.memory, Word::ReaderSleeps);
        self.has_input()
    }
}

#[inline]
fn distance<M: Memory>(from: u64, to: u64) -> Result<usize, Overwritten> {
    usize::try_from(to.wrapping_sub(from)).ok().filter(|&bytes| bytes <= M::CAPACITY).ok_or(Overwritten)
}

#[inline]
fn offset_of<M: Memory>(position: u64) -> usize {
    (position % M::CAPACITY as u64) as usize
}

fn raise(memory: &impl Memory, flag: Word) {
    memory.store(flag, 1, Relaxed);
    memory.fence();
}

/// Stores a position, and lowers the other side's flag. Returns whether that was raised.
#[inline]
fn publish(memory: &impl Memory, word: Word, position: u64, flag: Word) -> bool {
    memory.store(word, position, Release);
    memory.fence();
    memory.load(flag, Relaxed) != 0 && memory.swap(flag, 0) != 0
}
