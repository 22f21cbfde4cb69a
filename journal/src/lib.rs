//! Tickspool's journal: one partition's log, checkpoints and cold data, in one directory.
//!
//! The crate does no I/O and reads no clock. It emits [`DiskRequest`]s, takes their completions in any order, and is
//! told the time in nanoseconds. Entries and checkpoints are opaque bytes.
//!
//! Start with a [`Recovery`], which replays a directory and yields its [`Journal`]. A [`Scan`] verifies or
//! salvages a directory offline. `docs/format.md` describes the files.
//!
//! This crate is a part of the `tickspool` program, and its API may change in any release.

mod disk;
mod entry;
mod error;
#[cfg(feature = "fake-disk")]
mod fake_disk;
mod format;
mod journal;
mod options;
mod position;
mod reader;
mod recovery;
mod scan;
mod stream;
mod task;

pub use disk::{
    BLOCK_BYTES, DiskError, DiskErrorKind, DiskOp, DiskReply, DiskRequest, DiskResult, FileName, ForeignFileName,
    RequestId,
};
pub use entry::{CheckpointMeta, Entry, HardState};
pub use error::{Corruption, Fault, FormatError, JournalError, Unreadable};
#[cfg(feature = "fake-disk")]
pub use fake_disk::FakeDisk;
pub use format::frame::UncheckedEntry;
pub use format::identify::identify;
pub use format::manifest::{NOTES_BYTES_MAX, notes_in_manifest};
pub use format::member::MemberFile;
pub use format::segment::SegmentKind;
pub use journal::{Counters, Durable, Entries, Event, Journal, SegmentInfo, WriteMark};
pub use options::{BUDGET_BYTES_MIN, OpenMode, Options, budget_bytes_min, segment_bytes_for};
pub use position::{Location, Position, SegmentId};
pub use recovery::{Recovery, RecoveryEvent};
pub use scan::{Damage, LostEntries, Scan, ScanEvent};
