//! What can go wrong, and where.

use crate::{DiskError, FileName, Location, Position};

/// Why a journal could not be opened, or has stopped. Every one is final. File names lack their directory.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum JournalError {
    /// The disk refused an operation. It is never retried, since a failed sync may have dropped the data.
    #[error("cannot {verb} {}: {error}", file.map_or("the directory".to_owned(), |file| file.to_string()))]
    Disk {
        /// The operation, such as `write`.
        verb: &'static str,
        /// The file, or `None` for the directory.
        file: Option<FileName>,
        /// The operating system's error.
        error: DiskError,
    },
    /// Data that was once durable is damaged. Rebuild from a replica, or salvage.
    #[error(transparent)]
    Corrupt(#[from] Corruption),
    /// A later release wrote the directory, which was left untouched.
    #[error("{file}: {error}")]
    Unsupported {
        /// The file that says so.
        file: FileName,
        /// What it asks for.
        error: FormatError,
    },
    /// The directory was formatted for another member or partition.
    #[error(
        "the files belong to partition {partition} of incarnation {incarnation:032x}; put the original directory back"
    )]
    Foreign {
        /// The incarnation that the manifest names.
        incarnation: u128,
        /// The partition that the manifest names.
        partition: u32,
    },
    /// The budget cannot hold the reserve and a useful amount of data.
    #[error("a journal budget of {budget_bytes} bytes for each partition is too small; give each at least {minimum}")]
    BudgetTooSmall {
        /// The partition's budget.
        budget_bytes: u64,
        /// The least that works.
        minimum: u64,
    },
}

/// Damage to data that was once durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{location} is damaged: {fault}")]
pub struct Corruption {
    /// Where the damaged unit (file, frame or entry) starts.
    pub location: Location,
    /// What is wrong with it.
    pub fault: Fault,
}

impl Fault {
    pub(crate) fn at(self, file: FileName, offset: impl Into<u64>) -> Corruption {
        Corruption { location: Location { file, offset: offset.into() }, fault: self }
    }
}

/// The ways in which stored data can be damaged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The file does not exist.
    #[error("the file is missing")]
    Missing,
    /// The file is shorter than it was made.
    #[error("the file ends there, too early")]
    Short,
    /// A manifest fails its checksum or contradicts itself.
    #[error("the manifest is not valid")]
    Manifest,
    /// The first block of a segment fails its checksum or describes another segment.
    #[error("the segment header is not valid")]
    SegmentHeader,
    /// A frame header fails its checksum, or does not follow from the frame before it.
    #[error("a frame that was once durable is not valid")]
    Frame,
    /// An entry fails its checksum.
    #[error("an entry that was once durable fails its checksum")]
    Entry,
    /// Intact entries or slices skip a number, or replace a committed entry.
    #[error("the entries are out of sequence")]
    Sequence,
}

/// Why the bytes of a member file or manifest were refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    /// The magic number is absent.
    #[error("it is not a Tickspool file, or its start is damaged")]
    Magic,
    /// The file is short, fails its checksum or holds impossible values.
    #[error("it is damaged")]
    Damaged,
    /// The file is intact and has a later format version.
    #[error("it has format version {0}, which is newer than this release reads; upgrade Tickspool")]
    NewerVersion(u32),
    /// The file is intact and requires these feature bits.
    #[error("it requires features {0:#x}, which this release lacks; upgrade Tickspool")]
    UnknownFeatures(u32),
}

/// A read of bytes that are not durable yet, or whose segment was recycled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the journal holds no {length} durable bytes at {position:?}")]
pub struct Unreadable {
    /// Where the read was to start.
    pub position: Position,
    /// Its length.
    pub length: usize,
}
