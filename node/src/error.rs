//! Why a broker cannot start or go on. Each message gives the cause and the remedy, on one line.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use tickspool_offline::DirectoryError;

/// Why a broker cannot start or go on.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum BrokerError {
    #[error("cannot listen on {address}: {cause}; stop what is using it, or choose another address with --listen")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot listen on {address}: {cause}; stop what is using it, or choose another address with --tls-listen")]
    TlsListen { address: SocketAddr, cause: io::Error },
    #[error(transparent)]
    TlsFiles(io::Error),
    #[error("cannot listen at {path:?}: {cause}; check --listen-ipc")]
    IpcListen { path: PathBuf, cause: io::Error },
    #[error("cannot serve HTTP on {address}: {cause}; choose another address with --admin-listen")]
    AdminListen { address: SocketAddr, cause: io::Error },
    #[error("cannot listen for peers on {address}: {cause}; check this node's own --peer")]
    PeerListen { address: String, cause: io::Error },
    #[error("{0:?} and {1:?} are both the same node's; give directories that were made together, or empty ones")]
    SameNode(PathBuf, PathBuf),
    #[error("{0:?} and {1:?} belong to different clusters; give directories that were made together, or empty ones")]
    OtherCluster(PathBuf, PathBuf),
    #[error("the data directory {0:?} was removed or emptied while in use")]
    Wiped(PathBuf),
    #[error("the data directory {0:?} is an old copy of itself")]
    OldCopy(PathBuf),
    #[error("the data directory {0:?} has committed entries that the majority of its cluster lacks")]
    Diverged(PathBuf),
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
    #[error("the folder of domain files {path:?} cannot be read: {cause}; check --domains")]
    Domains { path: PathBuf, cause: io::Error },
    #[error("the data directory was made with {made} partitions, which cannot change; leave out --partitions")]
    PartitionCount { made: u32 },
    #[error(transparent)]
    Directory(#[from] DirectoryError),
    #[error("{what}: {cause}")]
    System { what: &'static str, cause: io::Error },
}

impl BrokerError {
    /// Without the remedy, for when the broker has one of its own.
    pub(crate) fn cause(&self) -> String {
        match self {
            Self::Directory(DirectoryError::Partition { directory, cause }) => format!("in {directory:?}: {cause}"),
            other => other.to_string(),
        }
    }
}

/// Names the step at which a system call failed.
pub(crate) trait Describe<T> {
    fn doing(self, what: &'static str) -> Result<T, BrokerError>;
}

impl<T, E: Into<io::Error>> Describe<T> for Result<T, E> {
    fn doing(self, what: &'static str) -> Result<T, BrokerError> {
        self.map_err(|cause| BrokerError::System { what, cause: cause.into() })
    }
}
