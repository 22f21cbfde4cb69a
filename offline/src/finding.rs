//! One piece of damage, as the tools report it.

use std::fmt;
use std::path::PathBuf;

/// Something that is wrong with a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The file, counted from the data directory.
    pub file: PathBuf,
    /// Where the damage starts.
    pub offset: u64,
    /// What it is.
    pub cause: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at offset {}: {}", self.file.display(), self.offset, self.cause)
    }
}
