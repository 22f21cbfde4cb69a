//! Snapshots, for a replica that is too far behind to catch up from the log. One is a checkpoint and the batches that it names.
//!
//! It is streamed beside Raft, a few MiB at a time, since it can be far larger than memory. The receiver stores the
//! batches as cold data, writes its own checkpoint of them, and recovers from that. Until then its old log stands.
//!
//! A checkpoint cannot be taken back, so the snapshot's last entry must be committed, or become so by this very install.

mod receiver;
mod sender;

pub(super) use self::receiver::{Installation, Receiver};
pub(super) use self::sender::Sender;

/// A snapshot that is given up for this reason also raises an alarm, since the next attempt may fare no better.
pub(super) const NO_ROOM: &str = "the journal has no room for it";

/// Either end gives up after this long without a message from the other.
const TIMEOUT_NANOS: u64 = 20_000_000_000;
