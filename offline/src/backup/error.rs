//! Why a backup cannot be written or restored. Each message names the file, on one line.

use std::path::PathBuf;

use tickspool_core::PartitionId;

use crate::error::DirectoryError;

/// Why a backup cannot be written or restored.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum BackupError {
    #[error("{0:?} is in use by another backup, a restore or a broker; wait for that, or choose another folder")]
    InUse(PathBuf),
    #[error("{0:?} holds the backup of another broker or cluster, which this one would replace; choose another folder")]
    OtherCluster(PathBuf),
    #[error("the backup of partition {0} was altered on its way from the broker; try again")]
    Altered(PartitionId),
    #[error("{0:?} is missing, so the folder holds no backup, or only one that was cut short")]
    NoManifest(PathBuf),
    #[error("{path:?} is of backup format {format}, which a later release wrote; upgrade Tickspool")]
    NewerFormat { path: PathBuf, format: u32 },
    #[error("{0:?} is missing from the backup")]
    Missing(PathBuf),
    #[error("{path:?} is damaged, or is not the file that the backup wrote: {cause}")]
    Damaged { path: PathBuf, cause: String },
    #[error("{0:?} is not empty, and a restore overwrites nothing; give --data-dir a new or empty directory")]
    NotEmpty(PathBuf),
    #[error(transparent)]
    Directory(#[from] DirectoryError),
}

impl BackupError {
    pub(super) fn damaged(path: impl Into<PathBuf>, cause: impl ToString) -> Self {
        Self::Damaged { path: path.into(), cause: cause.to_string() }
    }
}
