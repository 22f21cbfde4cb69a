//! Bounds the memory that a shard's clients hold with events that they have begun and not finished.

use std::collections::BTreeMap;

/// Three of the largest events. Beyond it, the connection whose event began first is closed.
const TOTAL_BYTES_MAX: usize = 208 << 20;
/// Less is not counted, since the limit on connections bounds it.
const COUNTED_BYTES_MIN: usize = 8 << 10;

#[derive(Default)]
pub(super) struct PartialEventBudget {
    /// For each connection: the bytes of its partial event, and when that began.
    unfinished: BTreeMap<u64, (usize, u64)>,
    total_bytes: usize,
}

impl PartialEventBudget {
    pub(super) fn note(&mut self, connection: u64, bytes: usize, now: u64) {
        if bytes < COUNTED_BYTES_MIN && self.unfinished.is_empty() {
            return;
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_connection_whose_event_began_first_is_the_one_closed() {
        let mut budget = PartialEventBudget::default();
        // Connection 1 finishes its first event and begins another, which makes connection 2's the oldest.
        for (now, (connection, mebibytes)) in (0..).zip([(1, 60), (2, 60), (1, 50), (3, 60), (2, 64)]) {
            budget.note(connection, mebibytes << 20, now);
        }
        assert_eq!(budget.take_excess(), None);
        budget.note(4, 60 << 20, 9);
        assert_eq!((budget.take_excess(), budget.take_excess()), (Some(2), None));
    }
}
