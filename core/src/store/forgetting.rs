//! Frees the parts of the queues' histories that are past their time or their room, a little at a time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::Store;
use super::history::HistorySize;
use crate::id::{QueueId, Timestamp};

/// The most queues and buckets that one call looks at, which is about 0.2 ms of work.
const STEP: usize = 128;
/// A queue is swept at most this often. It is swept this often while it has spans, which may have to be trimmed.
const INTERVAL_MS_MIN: u64 = 1000;
/// What was remembered after a domain's deduplication time was lowered expires before the older GUIDs do.
const INTERVAL_MS_MAX: u64 = 10_000;

/// When each queue that remembers GUIDs is next swept, in milliseconds. Each such queue is listed once.
#[derive(Debug, Default)]
pub(crate) struct Schedule(BinaryHeap<Reverse<(u64, QueueId)>>);

impl Schedule {
    #[inline]
    pub(super) fn note_change(&mut self, queue: QueueId, before: HistorySize, after: HistorySize) {
        if !before.has_guids() && after.has_guids() {
            self.0.push(Reverse((0, queue)));
        }
    }

    pub(super) fn retain(&mut self, mut is_kept: impl FnMut(QueueId) -> bool) {
        self.0.retain(|&Reverse((_, queue))| is_kept(queue));
    }
}

impl Store {
    /// Frees some of the GUIDs that are past their time. A lookup checks the time itself, so each replica does this
    /// when it likes.
    pub fn forget_expired_guids(&mut self, now: Timestamp) {
        let (now_ms, mut budget) = (now.millis(), STEP);
        while let Some(&Reverse((due_ms, id))) = self.forgetting.0.peek()
            && due_ms <= now_ms
            && budget > 0
        {
            self.forgetting.0.pop();
            budget -= 1;
            let Some(share) = self.queues.get(&id).and_then(|queue| self.domains.get(&queue.domain.id)) else {
                continue;
            };
            let (spans_kept, mut next_ms) = (self.room_of(share).share_of_spans(&share.history), None);
            self.update(id, |queue, _| {
                let (is_done, size) = (queue.history.sweep(now_ms, spans_kept, &mut budget), queue.history.size());
                let latest_ms = now_ms + if size.spans > 0 { INTERVAL_MS_MIN } else { INTERVAL_MS_MAX };
                let later_ms = || queue.history.due_ms().clamp(now_ms + INTERVAL_MS_MIN, latest_ms);
                next_ms = size.has_guids().then(|| if is_done { later_ms() } else { now_ms });
            });
            self.forgetting.0.extend(next_ms.map(|next_ms| Reverse((next_ms, id))));
        }
    }

    /// When [`forget_expired_guids`](Self::forget_expired_guids) next has something to do.
    pub(crate) fn forgetting_due(&self) -> Option<Timestamp> {
        self.forgetting.0.peek().map(|&Reverse((due_ms, _))| Timestamp(0) + Duration::from_millis(due_ms))
    }
}
