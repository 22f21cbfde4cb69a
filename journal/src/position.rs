//! Addresses of stored bytes.

use std::{fmt, num::NonZeroU64};

use crate::FileName;

const OFFSET_BITS: u32 = 28;

/// Numbers one use of a segment file. Numbers start at 1 and grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentId(pub u64);

/// The address of a byte of entry data or cold data. It means nothing to another journal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position(NonZeroU64);

impl Position {
    /// The byte at `offset` in a segment.
    pub fn new(segment: SegmentId, offset: u32) -> Self {
        assert!(segment.0 >> (u64::BITS - OFFSET_BITS) == 0 && offset >> OFFSET_BITS == 0);
        Self::from_bits(segment.0 << OFFSET_BITS | u64::from(offset)).expect("segments count from 1")
    }

    /// The packed form, which is never 0. Adding a number of bytes to it moves that far within the data.
    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    /// Undoes [`Self::to_bits`]; `None` for 0.
    pub fn from_bits(bits: u64) -> Option<Self> {
        NonZeroU64::new(bits).map(Self)
    }

    /// The segment that holds the byte.
    pub fn segment(self) -> SegmentId {
        SegmentId(self.0.get() >> OFFSET_BITS)
    }

    /// The byte's offset in the segment's file.
    pub fn offset(self) -> u32 {
        (self.0.get() & ((1 << OFFSET_BITS) - 1)) as u32
    }
}

impl fmt::Debug for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.segment().0, self.offset())
    }
}

/// A place in a file, as an operator would look it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// The file in the partition's directory.
    pub file: FileName,
    /// Bytes from its start.
    pub offset: u64,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at offset {}", self.file, self.offset)
    }
}
