//! The sizes that are fixed when a partition is formatted.

use super::frame;
use crate::BLOCK_BYTES;

/// The size of one file's record in a manifest.
pub(super) const RECORD_BYTES: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) segment_bytes: u32,
}

impl Geometry {
    pub(crate) fn new(segment_bytes: u32) -> Option<Self> {
        let valid = (64 << 10..=128 << 20).contains(&segment_bytes) && segment_bytes.is_multiple_of(BLOCK_BYTES);
        valid.then_some(Self { segment_bytes })
    }

    pub(crate) fn entry_bytes_max(self) -> u32 {
        self.segment_bytes - BLOCK_BYTES - frame::FRAME_HEADER_BYTES - frame::ENTRY_HEADER_BYTES
    }

    /// The size of each manifest file. It is allocated once, so that a full disk cannot stop an update.
    pub(crate) fn manifest_bytes(self) -> u32 {
        (self.segment_bytes / 16).clamp(16 << 10, 2 << 20).next_multiple_of(BLOCK_BYTES)
    }

    /// How many segment files a manifest can list.
    pub(crate) fn slots_max(self) -> u32 {
        (self.manifest_bytes() - 2 * BLOCK_BYTES) / RECORD_BYTES
    }

    /// How many segment files fit a budget.
    pub(crate) fn files_max(self, budget_bytes: u64) -> usize {
        let files = budget_bytes.saturating_sub(2 * u64::from(self.manifest_bytes())) / u64::from(self.segment_bytes);
        files.min(self.slots_max().into()) as usize
    }
}
