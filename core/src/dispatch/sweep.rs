//! Paces the round that visits every queue about once a second, a few at a time.

use std::time::Duration;

use crate::id::{QueueId, Timestamp};

const ROUND: Duration = Duration::from_secs(1);
const QUEUES_PER_STEP: usize = 128;

pub(super) struct Sweep {
    due: Timestamp,
    unvisited: Vec<QueueId>,
    step: Duration,
}

impl Sweep {
    pub(super) fn new(now: Timestamp) -> Self {
        Self { due: now + ROUND, unvisited: Vec::new(), step: ROUND }
    }

    pub(super) fn due(&self) -> Timestamp {
        self.due
    }

    /// Returns whether a new round, over `queues`, has begun.
    pub(super) fn begin_round_if_over(&mut self, queues: impl Iterator<Item = QueueId>) -> bool {
        let is_over = self.unvisited.is_empty();
        if is_over {
            self.unvisited.extend(queues);
            self.step = ROUND / self.unvisited.len().div_ceil(QUEUES_PER_STEP).max(1) as u32;
        }
        is_over
    }

    /// The queues to visit now.
    pub(super) fn take_step(&mut self, now: Timestamp) -> impl Iterator<Item = QueueId> {
        self.due = now + self.step;
        self.unvisited.drain(self.unvisited.len().saturating_sub(QUEUES_PER_STEP)..)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_spreads_its_queues_over_a_second() {
        let mut sweep = Sweep::new(Timestamp(0));
        let steps =
            [(); 5].map(|()| (sweep.begin_round_if_over((0..400).map(QueueId)), sweep.take_step(sweep.due()).count()));
        assert_eq!(steps, [(true, 128), (false, 128), (false, 128), (false, 16), (true, 128)]);
        assert_eq!(sweep.due(), Timestamp(0) + Duration::from_millis(2250));
    }
}
