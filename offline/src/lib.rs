//! A data directory while no shard is using it: making and locking it for a broker, and the tools that inspect and
//! salvage it. They make plain blocking calls, and need no io_uring.
//!
//! This crate is a part of the `tickspool` program, and its API may change in any release.

mod clock;
mod directory;
mod error;
mod files;
mod gather;
mod identity;
mod inspect;
mod rewrite;
mod salvage;
mod swap;

use std::fmt;
use std::path::PathBuf;

pub use self::clock::check_clock;
pub use self::directory::{Blueprint, DataDirectory, partition_path, read_member};
pub use self::error::DirectoryError;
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
