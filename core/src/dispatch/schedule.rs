//! Which queues are to be served next, and which at a later time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::id::{QueueId, Timestamp};

#[derive(Default)]
pub(super) struct Schedule {
    /// Queues that may have something to deliver, each listed once.
    ready: VecDeque<QueueId>,
    is_ready: FxHashSet<QueueId>,
    timers: BinaryHeap<Reverse<(Timestamp, QueueId)>>,
    /// Each queue's earliest timer. Its later ones do nothing, since a queue that is served asks for them again.
    earliest: FxHashMap<QueueId, Timestamp>,
}

impl Schedule {
    pub(super) fn mark_ready(&mut self, queue: QueueId) {
        if self.is_ready.insert(queue) {
            self.ready.push_back(queue);
        }
    }

    pub(super) fn wake_at(&mut self, queue: QueueId, due: Timestamp, now: Timestamp) {
        if due <= now {
            self.mark_ready(queue);
        } else if self.earliest.get(&queue).is_none_or(|&earliest| due < earliest) {
            self.earliest.insert(queue, due);
            self.timers.push(Reverse((due, queue)));
        }
    }

    pub(super) fn run_timers(&mut self, now: Timestamp) {
        while let Some(&Reverse((due, queue))) = self.timers.peek()
            && due <= now
        {
            self.timers.pop();
            if self.earliest.get(&queue) == Some(&due) {
                self.earliest.remove(&queue);
                self.mark_ready(queue);
            }
        }
    }

    pub(super) fn ready_count(&self) -> usize {
        self.ready.len()
    }

    pub(super) fn take_ready(&mut self) -> Option<QueueId> {
        self.ready.pop_front().filter(|queue| self.is_ready.remove(queue))
    }

    pub(super) fn next_timer(&self) -> Option<Timestamp> {
        self.timers.peek().map(|&Reverse((due, _))| due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_is_listed_once_and_woken_by_its_earliest_timer_alone() {
        let mut schedule = Schedule::default();
        [1, 2, 1].into_iter().for_each(|queue| schedule.mark_ready(QueueId(queue)));
        [30, 20, 25].into_iter().for_each(|due| schedule.wake_at(QueueId(3), Timestamp(due), Timestamp(0)));
        for (now, ready) in [(19, &[1, 2][..]), (20, &[3]), (30, &[])] {
            schedule.run_timers(Timestamp(now));
            assert_eq!(Vec::from_iter(std::iter::from_fn(|| Some(schedule.take_ready()?.0))), ready);
        }
        assert_eq!(schedule.next_timer(), None);
    }
}
