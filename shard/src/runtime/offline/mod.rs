//! The tools for a data directory that no broker is using. They make plain blocking calls, and need no io_uring.

#![expect(clippy::disallowed_types, clippy::disallowed_methods, reason = "the tools own these files")]

mod clock;
mod files;
mod gather;
mod identity;
mod inspect;
mod rewrite;
mod salvage;
mod swap;

use std::fmt;
use std::path::PathBuf;

pub(super) use self::clock::check_clock;
pub use self::inspect::{Filter, Inspection, Inspector, PartitionSummary};
pub use self::salvage::{Plan, Salvage};

/// Something that is wrong with a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The file, counted from the data directory.
    pub file: PathBuf,
    /// Where the trouble starts.
    pub offset: u64,
    /// What it is.
    pub cause: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at offset {}: {}", self.file.display(), self.offset, self.cause)
    }
}
