//! Bounds the memory that a shard's clients hold with events that they have begun and not finished.

use std::collections::BTreeMap;

/// Three of the largest events. Beyond it, the connection whose event began first is closed.
const TOTAL_BYTES_MAX: usize = 208 << 20;
/// Less is not counted, since the limit on connections bounds it.
const COUNTED_BYTES_MIN: usize = 8 << 10;

#[derive(Default)]
pub(super) struct Hoard {
    /// By connection: how much, and since when.
    unfinished: BTreeMap<u64, (usize, u64)>,
    total_bytes: usize,
}

impl Hoard {
    pub(super) fn note(&mut self, connection: u64, bytes: usize, now: u64) {
        let (before, since) = self.unfinished.remove(&connection).unwrap_or((0, now));
        self.total_bytes -= before;
        if bytes >= COUNTED_BYTES_MIN {
            self.unfinished.insert(connection, (bytes, if bytes < before { now } else { since }));
            self.total_bytes += bytes;
        }
    }

    /// A connection that must be closed to come within the limit.
    pub(super) fn take_excess(&mut self) -> Option<u64> {
        if self.total_bytes <= TOTAL_BYTES_MAX {
            return None;
        }
        let (&slowest, _) = self.unfinished.iter().min_by_key(|&(_, &(_, since))| since)?;
        self.note(slowest, 0, 0);
        Some(slowest)
    }
}

pub(super) fn refusal() -> String {
    format!(
        "the limit is {} MiB of unfinished events on a shard, and this client's was the oldest",
        TOTAL_BYTES_MAX >> 20
    )
}
