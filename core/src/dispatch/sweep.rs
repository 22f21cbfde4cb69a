//! When each queue is next swept for expiry, alarms and collection.
//!
//! A queue is swept a second after anything happens to it, and at its next deadline. One that has neither costs nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::id::{QueueId, Timestamp};

/// A queue is swept at most this often.
pub(super) const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const QUEUES_PER_STEP: usize = 128;
/// Sweeps that are due within this time of each other share a wake-up.
const PAUSE: Duration = Duration::from_millis(10);

/// The time of one queue's next sweep. The queue keeps it, so that a message finds it without a search.
pub(super) struct SweepTime(Timestamp);

impl SweepTime {
    pub(super) const NEVER: Self = Self(Timestamp(u64::MAX));
}

#[derive(Default)]
pub(super) struct Sweeps {
    by_time: BTreeSet<(Timestamp, QueueId)>,
    paused_until: Timestamp,
}

impl Sweeps {
    pub(super) fn due(&self) -> Option<Timestamp> {
        self.by_time.first().map(|&(due, _)| due.max(self.paused_until))
    }

    /// Something has happened to the queue.
    #[inline]
    pub(super) fn note_change(&mut self, queue: QueueId, time: &mut SweepTime, now: Timestamp) {
        if time.0 > now + SWEEP_INTERVAL {
            self.set(queue, time, Some(now), now);
        }
    }

    /// Has the queue swept next at `deadline` or once the interval is over, or else not at all.
    pub(super) fn set(&mut self, queue: QueueId, time: &mut SweepTime, deadline: Option<Timestamp>, now: Timestamp) {
        self.by_time.remove(&(time.0, queue));
        *time = deadline.map_or(SweepTime::NEVER, |deadline| SweepTime(deadline.max(now + SWEEP_INTERVAL)));
        self.by_time.extend(deadline.map(|_| (time.0, queue)));
    }

    /// The queues to sweep in this turn. Each stays due until it is [`set`](Self::set) again.
    pub(super) fn step(&mut self, now: Timestamp) -> Vec<QueueId> {
        if self.due().is_none_or(|due| due > now) {
            return Vec::new();
        }
        let due = self.by_time.iter().take_while(|&&(due, _)| due <= now).take(QUEUES_PER_STEP);
        let queues = Vec::from_iter(due.map(|&(_, queue)| queue));
        if queues.len() < QUEUES_PER_STEP {
            self.paused_until = now + PAUSE;
        }
        queues
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changed_queues_are_swept_once_and_a_few_at_a_time() {
        let (mut sweeps, mut times) = (Sweeps::default(), [SweepTime::NEVER; 300]);
        for now in [Timestamp(0), Timestamp(5)] {
            (0..).zip(&mut times).for_each(|(id, time)| sweeps.note_change(QueueId(id), time, now));
        }
        let due = Timestamp(0) + SWEEP_INTERVAL;
        assert_eq!((sweeps.due(), sweeps.step(Timestamp(due.0 - 1)).len()), (Some(due), 0));
        let steps = [(); 3].map(|()| {
            let queues = sweeps.step(due);
            queues.iter().for_each(|&id| sweeps.set(id, &mut times[id.0 as usize], None, due));
            queues.len()
        });
        assert_eq!((steps, sweeps.due()), ([128, 128, 44], None));
    }
}
