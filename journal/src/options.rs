//! A journal's settings, and the sizes that follow from a budget.

use crate::format::{Geometry, Identity};
use crate::{JournalError, MemberFile};

const MIB: u64 = 1 << 20;

/// Five segments are reserved, the manifests take the place of one, and one holds cold data. That leaves over 60%.
const BUDGET_SEGMENTS_MIN: u64 = 18;

/// The smallest budget of a new partition.
pub const BUDGET_BYTES_MIN: u64 = BUDGET_SEGMENTS_MIN * MIB;

/// The segment size for a new partition: a 24th of its budget, from 1 to 72 MiB.
///
/// The upper limit holds a 64 MiB message with its headers, and keeps the reserve of an idle partition small.
///
/// # Errors
/// [`JournalError::BudgetTooSmall`] below [`BUDGET_BYTES_MIN`].
pub fn segment_bytes_for(budget_bytes: u64) -> Result<u32, JournalError> {
    if budget_bytes < BUDGET_BYTES_MIN {
        return Err(JournalError::BudgetTooSmall { budget_bytes, minimum: BUDGET_BYTES_MIN });
    }
    Ok(((budget_bytes / 24 / MIB).clamp(1, 72) * MIB) as u32)
}

/// The smallest budget of a partition that was formatted with this segment size.
pub fn budget_bytes_min(segment_bytes: u32) -> u64 {
    BUDGET_SEGMENTS_MIN * u64::from(segment_bytes)
}

/// What a recovery may do to the directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    /// Format the directory, unless it has a manifest or a segment. A format that was cut short is done again.
    New,
    /// The directory was formatted: missing files are corruption.
    Existing,
    /// Write nothing. The journal that results serves only reads, and the budget is ignored.
    ReadOnly,
}

/// The settings of one journal. Times are in nanoseconds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The most disk space to use. It may differ between starts.
    pub budget_bytes: u64,
    /// Write the whole budget before recovery finishes, and never give any back. Off by default.
    pub preallocate: bool,
    /// The least time between the starts of two frame writes, unless the frame is full. 0 by default.
    pub write_interval_min: u64,
    /// Start a small frame's write while others are in flight, as a large one's always does. Off by default.
    pub overlap_writes: bool,
    /// How long a surplus segment file waits to be reused before it is removed. 30 s by default.
    pub spare_linger: u64,
    /// The first value of [`Journal::set_checkpoint_estimate`](crate::Journal::set_checkpoint_estimate). 0 by default.
    pub checkpoint_estimate: u64,
    pub(crate) identity: Identity,
    pub(crate) geometry: Geometry,
    pub(crate) seed: u64,
}

impl Options {
    /// The defaults for one of `member`'s partitions. Salts come from `seed`, which clients must not be able to guess.
    ///
    /// # Panics
    /// If the member's segment size is not a multiple of 4 KiB from 64 KiB to 128 MiB.
    pub fn new(member: &MemberFile, partition: u32, budget_bytes: u64, seed: u64) -> Self {
        Self {
            budget_bytes,
            preallocate: false,
            write_interval_min: 0,
            overlap_writes: false,
            spare_linger: 30_000_000_000,
            checkpoint_estimate: 0,
            identity: Identity { incarnation: member.incarnation, partition },
            geometry: Geometry::new(member.segment_bytes).expect("a valid segment size"),
            seed,
        }
    }
}
