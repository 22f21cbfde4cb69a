//! The values that a partition stores in its journal.

use bytes::Bytes;

/// One entry of the log. The journal interprets only `index` and `term`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// Counts from 1. An index that is not above the last one supersedes that entry and all after it.
    pub index: u64,
    /// The term of the leader that made the entry.
    pub term: u64,
    /// What `data` holds.
    pub kind: u8,
    /// The version of `data`'s layout.
    pub version: u8,
    /// The leader's time.
    pub time: u64,
    /// The contents.
    pub data: Bytes,
}

/// The consensus state that must survive a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HardState {
    /// The latest term seen.
    pub term: u64,
    /// Who was voted for in that term, or 0.
    pub vote: u64,
    /// No entry up to this index will be superseded.
    pub commit: u64,
}

/// Names the point of the log that a checkpoint stands for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CheckpointMeta {
    /// The last entry that the checkpoint includes.
    pub index: u64,
    /// That entry's term.
    pub term: u64,
    /// Opaque; at most [`Self::MEMBERSHIP_BYTES_MAX`].
    pub membership: Bytes,
    /// The running checksums of the log, which replicas compare to tell whether their logs agree. Opaque; at most [`Self::CHECKSUMS_BYTES_MAX`]. Only the
    /// manifest holds it.
    pub checksums: Bytes,
}

impl CheckpointMeta {
    /// The limit on `membership`.
    pub const MEMBERSHIP_BYTES_MAX: usize = 4096;
    /// The limit on `checksums`.
    pub const CHECKSUMS_BYTES_MAX: usize = 1024;

    pub(crate) fn is_within_limits(&self) -> bool {
        self.membership.len() <= Self::MEMBERSHIP_BYTES_MAX && self.checksums.len() <= Self::CHECKSUMS_BYTES_MAX
    }
}
