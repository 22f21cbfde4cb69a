//! A data directory while no shard is using it: making and locking it for a broker, inspecting it, salvaging it, and
//! restoring it from a backup. All of this makes plain blocking calls, and needs no io_uring.
//!
//! This crate is a part of the `tickspool` program, and its API may change in any release.

mod backup;
mod clock;
mod directory;
mod durable;
mod error;
mod files;
mod finding;
mod identity;
mod inspect;
mod salvage;
mod scan;
mod swap;
mod writer;

pub use self::backup::{BackupError, BackupSummary, BackupWriter, restore};
pub use self::clock::check_clock;
pub use self::directory::{DataDirectory, DirectoryOptions, partition_path, read_member};
pub use self::error::{About, DirectoryError};
pub use self::finding::Finding;
pub use self::inspect::{Filter, Inspection, Inspector, PartitionSummary};
pub use self::salvage::{Plan, Salvage};
