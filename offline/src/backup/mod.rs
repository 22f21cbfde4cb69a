//! The folder that holds a backup: writing it from what a broker sends, and making a data directory from it.
//!
//! `docs/backup.md` gives the format.

mod error;
mod manifest;
mod restore;
mod writer;

pub use self::error::BackupError;
pub use self::restore::{BackupSummary, restore};
pub use self::writer::BackupWriter;
