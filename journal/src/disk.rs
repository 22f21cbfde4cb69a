//! The requests that the journal makes of a disk, and their replies.

use std::{fmt, io, str::FromStr};

use bytes::Bytes;

/// Every offset and length in a request is a multiple of this.
pub const BLOCK_BYTES: u32 = 4096;

/// A file in the partition's directory. Files are never renamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FileName {
    /// `manifest-a`, the first copy of the manifest.
    ManifestA,
    /// `manifest-b`, the second copy.
    ManifestB,
    /// `segment-000007`: a numbered slot, which holds one segment after another.
    Segment(u32),
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ManifestA => f.write_str("manifest-a"),
            Self::ManifestB => f.write_str("manifest-b"),
            Self::Segment(slot) => write!(f, "segment-{slot:06}"),
        }
    }
}

/// A name that the journal never gives to a file. Leave such files out of a listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not the name of a journal file")]
pub struct ForeignFileName;

impl FromStr for FileName {
    type Err = ForeignFileName;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let slot = text.strip_prefix("segment-").and_then(|digits| digits.parse().ok());
        let names = [Some(Self::ManifestA), Some(Self::ManifestB), slot.map(Self::Segment)];
        names.into_iter().flatten().find(|name| name.to_string() == text).ok_or(ForeignFileName)
    }
}

/// Pairs a completion with its request. A journal continues the numbering of its recovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// One operation to carry out. Requests in flight may complete in any order.
#[derive(Clone, Debug)]
pub struct DiskRequest {
    /// Goes back with the completion.
    pub id: RequestId,
    /// What to do.
    pub op: DiskOp,
}

/// An operation in the partition's directory. The reply is [`DiskReply::Done`] unless stated.
#[derive(Clone, Debug)]
pub enum DiskOp {
    /// Lists the directory. Replies [`DiskReply::Listing`].
    List,
    /// Creates the file if it is missing, allocates it (`fallocate`) and syncs it. Never truncates.
    Create {
        /// The file.
        file: FileName,
        /// Its size in bytes.
        size: u64,
    },
    /// Reads a range. Replies [`DiskReply::Data`], which is short only at the end of the file.
    Read {
        /// The file.
        file: FileName,
        /// Where the range starts.
        offset: u64,
        /// Its length in bytes.
        length: usize,
    },
    /// Writes inside the allocated size. The bytes must be durable when the request completes.
    Write {
        /// The file.
        file: FileName,
        /// Where the first part goes.
        offset: u64,
        /// The bytes, to be joined and followed by zeros up to a block boundary.
        parts: Vec<Bytes>,
    },
    /// Writes real zeros, so that later writes there change no file metadata. It need not be durable.
    WriteZeros {
        /// The file.
        file: FileName,
        /// Where the zeros start.
        offset: u64,
        /// How many; at most 1 MiB.
        length: usize,
    },
    /// Makes durable whatever an earlier process wrote to the file (`fdatasync`).
    Sync {
        /// The file.
        file: FileName,
    },
    /// Closes any handle on the file, then unlinks it. No other request for the file is in flight.
    Remove {
        /// The file.
        file: FileName,
    },
    /// Makes completed creations and removals durable.
    SyncDirectory,
}

impl DiskOp {
    /// The file operated on, or `None` for the directory.
    pub fn file(&self) -> Option<FileName> {
        match self {
            Self::List | Self::SyncDirectory => None,
            Self::Create { file, .. }
            | Self::Read { file, .. }
            | Self::Write { file, .. }
            | Self::WriteZeros { file, .. }
            | Self::Sync { file }
            | Self::Remove { file } => Some(*file),
        }
    }

    pub(crate) fn verb(&self) -> &'static str {
        match self {
            Self::List => "list",
            Self::Create { .. } => "create",
            Self::Read { .. } => "read",
            Self::Write { .. } | Self::WriteZeros { .. } => "write",
            Self::Sync { .. } | Self::SyncDirectory => "sync",
            Self::Remove { .. } => "remove",
        }
    }
}

/// What a successful operation returns.
#[derive(Clone, Debug)]
pub enum DiskReply {
    /// The operation has no result.
    Done,
    /// The journal's files, each with its size in bytes, in any order.
    Listing(Vec<(FileName, u64)>),
    /// The bytes read.
    Data(Bytes),
}

impl DiskReply {
    pub(crate) fn into_data(self) -> Bytes {
        match self {
            Self::Data(data) => data,
            other => panic!("a read was answered with {other:?}"),
        }
    }
}

/// The outcome of a request.
pub type DiskResult = Result<DiskReply, DiskError>;

/// The kinds of failure that the journal treats differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskErrorKind {
    /// The file system or the user's quota is full.
    NoSpace,
    /// The file or directory does not exist.
    NotFound,
    /// Any other failure.
    Other,
}

/// A failed operation. Convert an [`io::Error`] with `into`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct DiskError {
    /// How the journal reacts.
    pub kind: DiskErrorKind,
    /// The operating system's own words.
    pub message: String,
}

impl From<io::Error> for DiskError {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => DiskErrorKind::NoSpace,
            io::ErrorKind::NotFound => DiskErrorKind::NotFound,
            _ => DiskErrorKind::Other,
        };
        Self { kind, message: error.to_string() }
    }
}
