//! Why a broker cannot start or go on. Each message gives the cause and the remedy, on one line.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use tickspool_core::Malformed;
use tickspool_journal::{FormatError, JournalError};

use crate::partition::PartitionError;

/// Why a broker cannot start or go on.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum BrokerError {
    #[error("cannot listen on {address}: {cause}; stop what is using it, or choose another address with --listen")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot serve HTTP on {address}: {cause}; choose another address with --admin-listen")]
    AdminListen { address: SocketAddr, cause: io::Error },
    #[error("cannot listen for peers on {address}: {cause}; check this node's own --peer")]
    PeerListen { address: String, cause: io::Error },
    #[error("{0:?} and {1:?} are both the same node's; give directories that were made together, or empty ones")]
    SameNode(PathBuf, PathBuf),
    #[error("{0:?} and {1:?} belong to different clusters; give directories that were made together, or empty ones")]
    OtherCluster(PathBuf, PathBuf),
    #[error("{path:?} belongs to node {made}; give --node-id {made}, or an empty --data-dir")]
    OtherNode { path: PathBuf, made: u64 },
    #[error("the data directory {0:?} was removed or emptied while in use")]
    Wiped(PathBuf),
    #[error("the data directory {0:?} is an old copy of itself")]
    OldCopy(PathBuf),
    #[error("the data directory {0:?} has committed entries that the majority of its cluster lacks")]
    Diverged(PathBuf),
    #[error(
        "by the wall clock, {days} days have passed since {path:?} was last in use, and stored messages would expire; \
         nothing was changed, so set the clock, or start once with --accept-clock if it is right"
    )]
    ClockAhead { path: PathBuf, days: u64 },
    #[error(
        "io_uring is not available: {0}; it needs Linux 5.8 or later, kernel.io_uring_disabled=0, and in a container \
         a seccomp profile that allows the io_uring calls"
    )]
    IoUring(io::Error),
    #[error("the memlock limit is {0} KiB and io_uring needs 512; raise it with `ulimit -l 8192` or LimitMEMLOCK=8M")]
    Memlock(u64),
    #[error("this process may not run on CPU {core}; give --cores from {allowed:?}, or widen its CPU set")]
    Core { core: usize, allowed: Vec<usize> },
    #[error("cannot start the shard on CPU {core}: {cause}")]
    Shard { core: usize, cause: String },
    #[error(
        "the data directory {0:?} is in use by another broker or a tool; stop that one, or choose another with --data-dir"
    )]
    Locked(PathBuf),
    #[error("{path:?} is on a file system without O_DIRECT ({cause}); put --data-dir on a disk with ext4 or XFS")]
    NoDirectIo { path: PathBuf, cause: String },
    #[error("cannot use {path:?}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error("the folder of domain files {path:?} cannot be read: {cause}; check --domains")]
    Domains { path: PathBuf, cause: io::Error },
    #[error("cannot read {path:?}: {cause}; nothing was changed{}", member_advice(cause))]
    Member { path: PathBuf, cause: FormatError },
    #[error("{0:?} is missing, though the partitions beside it exist; nothing was changed{SALVAGE}")]
    MemberMissing(PathBuf),
    #[error("a salvage of {0:?} was cut short; run `tickspool salvage` on it again, which finishes it")]
    SalvageUnfinished(PathBuf),
    #[error("the data directory {0:?} is in use by a broker or another tool; stop that first")]
    NotStopped(PathBuf),
    #[error("{0:?} has no member file and no partition; give the folder that was the broker's --data-dir")]
    NotDataDirectory(PathBuf),
    #[error("there is no queue {0:?}; `tickspool inspect` without options lists the queues")]
    NoSuchQueue(String),
    #[error("{0:?} holds no data, since this replica was waiting for its leader's; use another replica's directory")]
    Hollow(PathBuf),
    #[error(
        "in {directory:?}: {cause}; nothing was changed, so copy the directory to a sound disk and salvage the copy"
    )]
    Unsteady { directory: PathBuf, cause: Malformed },
    #[error("the data directory was made with {made} partitions, which cannot change; leave out --partitions")]
    PartitionCount { made: u32 },
    #[error("--journal-bytes is too small for {partitions} partitions; give at least {}MiB", bytes_min.div_ceil(1 << 20))]
    Budget { partitions: u32, bytes_min: u64 },
    #[error("in {directory:?}: {cause}{}", advice(cause))]
    Partition { directory: PathBuf, cause: PartitionError },
    #[error("{what}: {cause}")]
    System { what: &'static str, cause: io::Error },
}

impl BrokerError {
    /// Without the remedy, for when the broker has one of its own.
    pub(super) fn cause(&self) -> String {
        match self {
            Self::Partition { directory, cause } => format!("in {directory:?}: {cause}"),
            other => other.to_string(),
        }
    }
}

const SALVAGE: &str = ", and `tickspool salvage` keeps all that is intact";

fn member_advice(cause: &FormatError) -> &'static str {
    if matches!(cause, FormatError::Magic | FormatError::Damaged) { SALVAGE } else { "" }
}

fn advice(cause: &PartitionError) -> &'static str {
    match cause {
        _ if cause.is_corruption() => "; nothing was deleted, and `tickspool salvage` keeps all that is intact",
        PartitionError::Journal(JournalError::Disk { .. }) => "; mend the disk or free space on it, then start again",
        _ => "",
    }
}

/// Names what an I/O error was about.
pub(super) trait Describe<T> {
    fn about(self, path: &Path) -> Result<T, BrokerError>;
    fn doing(self, what: &'static str) -> Result<T, BrokerError>;
}

impl<T, E: Into<io::Error>> Describe<T> for Result<T, E> {
    fn about(self, path: &Path) -> Result<T, BrokerError> {
        self.map_err(|cause| BrokerError::File { path: path.to_owned(), cause: cause.into() })
    }

    fn doing(self, what: &'static str) -> Result<T, BrokerError> {
        self.map_err(|cause| BrokerError::System { what, cause: cause.into() })
    }
}
