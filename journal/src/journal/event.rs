//! What a running journal reports to its owner.

use bytes::Bytes;

use crate::{DiskError, JournalError, Position};

/// Something that the journal's owner must hear about. The log's own progress is in
/// [`Journal::durable`](crate::Journal::durable).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A [read](crate::Journal::read) has completed.
    Read {
        /// As given with the read.
        token: u64,
        /// Exactly the bytes asked for, unverified.
        data: Bytes,
    },
    /// [Cold data](crate::Journal::append_cold) is durable and readable. These come in the order of the appends.
    ColdDurable {
        /// As returned by the append.
        position: Position,
    },
    /// The checkpoint is durable, and the segments that it freed are being recycled.
    CheckpointPublished {
        /// The checkpoint's index.
        index: u64,
    },
    /// The checkpoint outgrew its estimate, found no space, and was abandoned.
    CheckpointFailed {
        /// The checkpoint's index.
        index: u64,
    },
    /// The file system refused a new segment. Room is limited to what is allocated; the journal tries again every
    /// second.
    DiskFull(DiskError),
    /// A segment could be created again after [`Event::DiskFull`].
    DiskFreed,
    /// After [a close](crate::Journal::close): everything is durable, and no request is in flight.
    Closed,
    /// The journal has stopped for good. It makes no more requests, and nothing more becomes durable.
    Failed(JournalError),
}

/// Totals since the journal was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Log frames made durable.
    pub frames: u64,
    /// Their bytes on disk, padding included.
    pub bytes: u64,
    /// The bytes among those that only fill a block.
    pub padding_bytes: u64,
    /// Zeros written to prepare segments.
    pub zero_bytes: u64,
    /// Bytes written for checkpoints.
    pub checkpoint_bytes: u64,
    /// Bytes written for cold data.
    pub cold_bytes: u64,
    /// Bytes read, in whole blocks.
    pub read_bytes: u64,
    /// Checkpoints published.
    pub checkpoints: u64,
    /// Segments whose files were freed for another use.
    pub segments_recycled: u64,
    /// Changes of log segment that had to wait, because the next one was not listed in the manifest yet.
    pub segment_waits: u64,
}
