//! The client's deadlines, apart from the connection's own.

use std::time::Duration;

use crate::stats::STEPS;

/// The recent statistics cover this long when reports are off.
const STATS_WINDOW: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy)]
pub(super) enum Timer {
    /// Ends the wait for a clean stop.
    Stop,
    /// Checks requests and posts for expiry.
    Expiry,
    Stats,
    /// Has the driver call its delivery mode again.
    Mode,
}

#[derive(Debug, Default)]
pub(super) struct Timers([Option<Duration>; 4]);

impl Timers {
    /// Sets a timer, unless it is already set to go off sooner.
    #[inline]
    pub(super) fn set_by(&mut self, timer: Timer, due: Duration) {
        let deadline = self.0[timer as usize].get_or_insert(due);
        *deadline = due.min(*deadline);
    }

    pub(super) fn next(&self) -> Option<Duration> {
        self.0.iter().flatten().min().copied()
    }

    /// Clears a timer that has gone off, and returns when it was due.
    pub(super) fn take_due(&mut self, timer: Timer, now: Duration) -> Option<Duration> {
        self.0[timer as usize].take_if(|due| *due <= now)
    }
}

/// Says when the window of recent statistics moves, and when they are reported.
#[derive(Debug)]
pub(super) struct StatsSchedule {
    step: Duration,
    reports: bool,
    steps_since_report: u32,
}

impl StatsSchedule {
    pub(super) fn new(interval: Duration, timers: &mut Timers) -> Self {
        let step = (if interval.is_zero() { STATS_WINDOW } else { interval }) / STEPS;
        timers.set_by(Timer::Stats, step);
        Self { step, reports: !interval.is_zero(), steps_since_report: 0 }
    }

    /// Calls `step` for each step that is due, and tells it whether to report.
    pub(super) fn run(&mut self, now: Duration, timers: &mut Timers, mut step: impl FnMut(bool)) {
        let Some(due) = timers.take_due(Timer::Stats, now) else { return };
        // A client that was not run for a while catches up, so that old traffic leaves the window.
        let missed = ((now - due).as_nanos() / self.step.as_nanos()).min(STEPS.into()) as u32;
        for _ in 0..=missed {
            self.steps_since_report = (self.steps_since_report + 1) % STEPS;
            step(self.steps_since_report == 0 && self.reports);
        }
        timers.set_by(Timer::Stats, if missed < STEPS { due + self.step * (missed + 1) } else { now + self.step });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_pause_moves_the_window_once_through_and_reports_once() {
        let (mut timers, mut reports) = (Timers::default(), Vec::new());
        let mut schedule = StatsSchedule::new(Duration::from_secs(10), &mut timers);
        schedule.run(Duration::from_secs(500), &mut timers, |report| reports.push(report));
        assert_eq!((reports.len(), reports.iter().filter(|report| **report).count()), (11, 1));
        assert_eq!(timers.next(), Some(Duration::from_secs(501)));
    }
}
