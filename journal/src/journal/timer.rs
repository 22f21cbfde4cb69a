//! The journal's time and stage of life, which decide what each part may do in a poll.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Recovery is driving the journal, with no clock, until it has its files.
    Starting,
    Running,
    ReadOnly,
    Closing,
    Closed,
}

/// The time of the last poll, and the earliest time at which any part wants the next.
#[derive(Debug, Default)]
pub(super) struct Timer {
    now: u64,
    deadline: Option<u64>,
}

impl Timer {
    pub(super) fn at(now: u64) -> Self {
        Self { now, deadline: None }
    }

    pub(super) fn now(&self) -> u64 {
        self.now
    }

    pub(super) fn deadline(&self) -> Option<u64> {
        self.deadline
    }

    /// Asks to be polled at once.
    pub(super) fn wake(&mut self) {
        self.deadline = Some(self.now);
    }

    /// Whether `time` has come. If not, asks to be polled then.
    pub(super) fn is_due(&mut self, time: u64) -> bool {
        if time > self.now {
            self.deadline = Some(self.deadline.map_or(time, |deadline| deadline.min(time)));
        }
        time <= self.now
    }
}
