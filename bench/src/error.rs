//! Why a benchmark could not be run.

use std::io;
use std::path::PathBuf;

/// Why a benchmark could not be run. A run that loses messages is no error: see [`faults`](crate::Outcome::faults).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is malformed or out of range.
    #[error("{0}")]
    Invalid(&'static str),
    /// A core is not among those that this process may use.
    #[error("core {core} is not available; choose among {allowed}")]
    CoreNotAllowed {
        /// The core.
        core: usize,
        /// The cores to choose from.
        allowed: String,
    },
    /// A running broker's domain is not of the workload's mode.
    #[error("the domain {domain} is not in {mode} mode; give its own with --mode, or another --domain")]
    OtherMode {
        /// The domain.
        domain: String,
        /// The workload's mode.
        mode: &'static str,
    },
    /// A folder is held in memory, where a sync costs nothing.
    #[error("{0:?} is held in memory, where a sync costs nothing; name a folder on a disk with --dir")]
    NotOnDisk(PathBuf),
    /// The broker that the benchmark started has failed.
    #[error("the benchmark's broker {what}; its log ends with: {last_log_line}")]
    Broker {
        /// What it did.
        what: String,
        /// The last line of its log.
        last_log_line: String,
    },
    /// The messages' properties break a rule of the protocol.
    #[error("the properties cannot be sent: {0}")]
    Properties(tickspool_wire::PropertyError),
    /// A client failed.
    #[error(transparent)]
    Client(#[from] tickspool_client::Error),
    /// The operating system refused something.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: String,
        /// The refusal.
        cause: io::Error,
    },
    /// [`Control::stop`](crate::Control::stop) was set.
    #[error("interrupted")]
    Interrupted,
}

/// Makes an [`Error::System`], for `map_err`.
pub(crate) fn cannot<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Error {
    move |cause| Error::System { action: action.into(), cause: cause.into() }
}
