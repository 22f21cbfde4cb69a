//! Frees the parts of the queues' histories that are past their time or their room, a little at a time.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Duration;

use super::Store;
use super::history::HistorySize;
use crate::id::{QueueId, Timestamp};

/// The most queues and buckets that one call looks at, which is about 0.2 ms of work.
const STEP: usize = 128;
/// A queue is swept for its time at most this often, and the domains' rooms are checked this often.
const INTERVAL_MS: u64 = 1000;

/// Which queues' histories are to be swept, and when. A history that has nothing to give up is not looked at.
#[derive(Debug, Default)]
pub(crate) struct Schedule {
    /// Each queue that remembers GUIDs, once, with the time in milliseconds at which some may have expired.
    expiries: BinaryHeap<Reverse<(u64, QueueId)>>,
    /// The queues that have spans, which are trimmed when a domain has more of those than it has room for.
    span_holders: BTreeSet<QueueId>,
    /// Where the round of trimming goes on, while there is one.
    trim_from: Option<QueueId>,
    trim_due_ms: u64,
}

impl Schedule {
    #[inline]
    pub(super) fn note_change(&mut self, queue: QueueId, before: HistorySize, after: HistorySize) {
        if !before.has_guids() && after.has_guids() {
            self.expiries.push(Reverse((0, queue)));
        }
        match (before.spans, after.spans) {
            (0, 1..) => drop(self.span_holders.insert(queue)),
            (1.., 0) => drop(self.span_holders.remove(&queue)),
            _ => {}
        }
    }

    pub(super) fn retain(&mut self, mut is_kept: impl FnMut(QueueId) -> bool) {
        self.expiries.retain(|&Reverse((_, queue))| is_kept(queue));
    }

    /// A deduplication time has been lowered or turned on, so what is remembered next may expire before its queue's sweep is due.
    pub(super) fn sweep_all_soon(&mut self) {
        self.expiries = self.expiries.drain().map(|Reverse((_, queue))| Reverse((0, queue))).collect();
    }
}

impl Store {
    /// Frees some of the GUIDs that are past their time or their room. A lookup checks the time itself, so each replica
    /// does this when it likes.
    pub fn forget_expired_guids(&mut self, now: Timestamp) {
        let (now_ms, mut budget) = (now.millis(), STEP);
        while let Some(&Reverse((due_ms, id))) = self.forgetting.expiries.peek()
            && due_ms <= now_ms
            && budget > 0
        {
            self.forgetting.expiries.pop();
            let is_done = self.sweep_history(id, now_ms, &mut budget);
            let Some(queue) = self.queues.get(&id).filter(|queue| queue.history.size().has_guids()) else { continue };
            // What the queue has yet to remember lasts at least until then.
            let latest_ms = match queue.settings().deduplication_ms {
                0 => u64::MAX,
                remembered_ms => now_ms + u64::from(remembered_ms),
            };
            let later_ms = || queue.history.due_ms().min(latest_ms).max(now_ms + INTERVAL_MS);
            self.forgetting.expiries.push(Reverse((if is_done { later_ms() } else { now_ms }, id)));
        }
        if self.forgetting.trim_due_ms <= now_ms {
            self.trim_spans(now_ms, &mut budget);
        }
    }

    /// When [`forget_expired_guids`](Self::forget_expired_guids) next has something to do.
    pub(crate) fn forgetting_due(&self) -> Option<Timestamp> {
        let Schedule { expiries, span_holders, trim_due_ms, .. } = &self.forgetting;
        let expiry_ms = expiries.peek().map(|&Reverse((due_ms, _))| due_ms);
        let due_ms = expiry_ms.into_iter().chain((!span_holders.is_empty()).then_some(*trim_due_ms)).min();
        due_ms.map(|due_ms| Timestamp(0) + Duration::from_millis(due_ms))
    }

    /// Goes on with the round over the queues that have spans, or begins one if a domain has too many.
    fn trim_spans(&mut self, now_ms: u64, budget: &mut usize) {
        let is_crowded = || self.domains.values().any(|it| self.room_of(it).share_of_spans(&it.history).is_some());
        let mut next = self.forgetting.trim_from.or_else(|| is_crowded().then_some(QueueId(0)));
        while let Some(from) = next.filter(|_| *budget > 0) {
            let holder = self.forgetting.span_holders.range(from..).next().copied();
            next = holder.map(|id| QueueId(id.0 + u64::from(self.sweep_history(id, now_ms, budget))));
        }
        self.forgetting.trim_from = next;
        if next.is_none() {
            self.forgetting.trim_due_ms = now_ms + INTERVAL_MS;
        }
    }

    /// Returns false if the budget, which must not be 0, ran out first.
    fn sweep_history(&mut self, id: QueueId, now_ms: u64, budget: &mut usize) -> bool {
        *budget -= 1;
        let Some(share) = self.queues.get(&id).and_then(|queue| self.domains.get(&queue.domain.id)) else {
            return true;
        };
        let (spans_kept, mut is_done) = (self.room_of(share).share_of_spans(&share.history), true);
        self.update(id, |queue, _| is_done = queue.history.sweep(now_ms, spans_kept, budget));
        is_done
    }
}
