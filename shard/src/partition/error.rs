//! Why a replica cannot go on.

use tickspool_core::{Malformed, Place};
use tickspool_journal::{Journal, JournalError, Location};

use super::place::position_of;

/// Why a partition's replica cannot go on. File names lack their directory.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PartitionError {
    /// The journal has failed.
    #[error(transparent)]
    Journal(#[from] JournalError),
    /// A batch of messages is not what was written.
    #[error("{} is damaged: {cause}", location.map_or("a segment".to_owned(), |location| location.to_string()))]
    Damaged {
        /// Where it starts.
        location: Option<Location>,
        /// What is wrong with it.
        cause: String,
    },
    /// The log or its checkpoint is intact, and makes no sense to this build.
    #[error("{0}; a later release may have written it, so upgrade Tickspool")]
    Unreadable(String),
    /// The directory is an old copy of itself, or its drive has lost writes that it reported as synced.
    #[error("the log ends at entry {held}, though this replica once told its leader that it had synced {acknowledged}")]
    Forgetful {
        /// The entry that the leader knows it had.
        acknowledged: u64,
        /// The last that it has.
        held: u64,
    },
    /// The directory is one of several replicas, and was started alone.
    #[error("this is one replica of several; start it with its peers, or beside the other data directories")]
    NeedsPeers,
}

impl PartitionError {
    /// Whether stored data is damaged, rather than the disk or the settings at fault.
    pub fn is_corruption(&self) -> bool {
        matches!(self, Self::Damaged { .. } | Self::Forgetful { .. } | Self::Journal(JournalError::Corrupt(_)))
    }

    pub(super) fn damaged(journal: &Journal, place: Place, cause: impl ToString) -> Self {
        Self::Damaged { location: journal.locate(position_of(place)), cause: cause.to_string() }
    }
}

impl From<Malformed> for PartitionError {
    fn from(error: Malformed) -> Self {
        Self::Unreadable(error.to_string())
    }
}
