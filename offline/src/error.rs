//! Why a data directory cannot be used. Each message gives the cause and the remedy, on one line.

use std::io;
use std::path::{Path, PathBuf};

use tickspool_core::Malformed;
use tickspool_journal::{FormatError, JournalError};
use tickspool_shard::PartitionError;

/// Why a data directory cannot be used.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum DirectoryError {
    #[error("{path:?} belongs to node {made}; give --node-id {made}, or an empty --data-dir")]
    OtherNode { path: PathBuf, made: u64 },
    #[error(
        "by the wall clock, {days} days have passed since {path:?} was last in use, and messages would expire \
         or outlive their retention; nothing was changed, \
         so set the clock, or start once with --accept-clock if it is right"
    )]
    ClockAhead { path: PathBuf, days: u64 },
    #[error(
        "the data directory {0:?} is in use by another broker or a tool; stop that one, or choose another with --data-dir"
    )]
    Locked(PathBuf),
    #[error("{path:?} is on a file system without O_DIRECT ({cause}); put --data-dir on a disk with ext4 or XFS")]
    NoDirectIo { path: PathBuf, cause: String },
    #[error("cannot use {path:?}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot read {path:?}: {cause}; nothing was changed{}", member_advice(cause))]
    Member { path: PathBuf, cause: FormatError },
    #[error("{0:?} is missing, though the partitions beside it exist; nothing was changed{SALVAGE}")]
    MemberMissing(PathBuf),
    #[error("a salvage of {0:?} was cut short; run `tickspool salvage` on it again, which finishes it")]
    SalvageUnfinished(PathBuf),
    #[error("a restore into {0:?} was cut short; run `tickspool restore` again, or remove the directory")]
    RestoreUnfinished(PathBuf),
    #[error("the data directory {0:?} is in use by a broker or another tool; stop that first")]
    NotStopped(PathBuf),
    #[error("{0:?} has no member file and no partition; give the folder that was the broker's --data-dir")]
    NotDataDirectory(PathBuf),
    #[error("there is no queue {0:?}; `tickspool inspect` without options lists the queues")]
    NoSuchQueue(String),
    #[error("{0:?} holds no data, since this replica was waiting for its leader's; use another replica's directory")]
    NoData(PathBuf),
    #[error(
        "in {directory:?}: {cause}; nothing was changed, so copy the directory to a sound disk and salvage the copy"
    )]
    ChangedWhileRead { directory: PathBuf, cause: Malformed },
    #[error("--journal-bytes is too small for {partitions} partitions; give at least {}MiB", bytes_min.div_ceil(1 << 20))]
    Budget { partitions: u32, bytes_min: u64 },
    #[error("in {directory:?}: {cause}{}", advice(cause))]
    Partition { directory: PathBuf, cause: PartitionError },
    #[error("cannot get random bytes: {0}")]
    Random(io::Error),
}

const SALVAGE: &str = ", and `tickspool salvage` keeps all that is intact";

fn member_advice(cause: &FormatError) -> &'static str {
    if matches!(cause, FormatError::Magic | FormatError::Damaged) { SALVAGE } else { "" }
}

fn advice(cause: &PartitionError) -> &'static str {
    match cause {
        _ if cause.is_corruption() => "; nothing was deleted, and `tickspool salvage` keeps all that is intact",
        PartitionError::Journal(JournalError::Disk { .. }) => "; repair the disk or free space on it, then start again",
        _ => "",
    }
}

/// Names the file that an I/O error was about.
pub trait About<T> {
    /// Turns the error into a [`DirectoryError::File`] for `path`.
    fn about(self, path: &Path) -> Result<T, DirectoryError>;
}

impl<T, E: Into<io::Error>> About<T> for Result<T, E> {
    fn about(self, path: &Path) -> Result<T, DirectoryError> {
        self.map_err(|cause| DirectoryError::File { path: path.to_owned(), cause: cause.into() })
    }
}
