//! Every deadline of a client, and what happens when one passes.

use std::time::Duration;

use super::Protocol;
use crate::stats::{QueueStats, STEPS};

/// How often requests and posts are checked for expiry, while any could expire.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);
/// The recent statistics cover this long when reports are off.
const STATS_WINDOW: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy)]
pub(super) enum Timer {
    /// Ends the link's present state: a pause, an attempt to connect, or a heartbeat interval.
    Link,
    /// Ends the wait for a clean stop.
    Stop,
    Sweep,
    Stats,
    /// Does nothing here. It has the driver come back to a delivery mode.
    Mode,
}

const TIMERS: [Timer; 5] = [Timer::Link, Timer::Stop, Timer::Sweep, Timer::Stats, Timer::Mode];

#[derive(Debug, Default)]
pub(super) struct Timers {
    deadlines: [Option<Duration>; TIMERS.len()],
    stats_steps: u32,
}

impl Timers {
    pub(super) fn set(&mut self, timer: Timer, deadline: Duration) {
        self.deadlines[timer as usize] = Some(deadline);
    }
}

impl Protocol {
    /// When [`handle_time`](Self::handle_time) is next due. `None` once the client has stopped.
    pub fn deadline(&self) -> Option<Duration> {
        self.timers.deadlines.iter().flatten().min().copied()
    }

    /// Acts on the deadlines that have passed. Pass any waiting input first, or an answer could be taken for late.
    pub fn handle_time(&mut self, now: Duration) {
        self.set_time(now);
        for timer in TIMERS {
            let Some(due) = self.timers.deadlines[timer as usize].take_if(|due| *due <= self.now) else { continue };
            match timer {
                Timer::Link => self.handle_link_timer(),
                Timer::Stop => self.handle_stop_timer(),
                Timer::Sweep => self.sweep(),
                Timer::Stats => self.step_stats(due),
                Timer::Mode => {}
            }
        }
    }

    pub(super) fn start_timers(&mut self) {
        self.timers.set(Timer::Stats, self.stats_step());
    }

    #[inline]
    pub(super) fn wake_by(&mut self, due: Duration) {
        if self.outcome().is_none() {
            let deadline = self.timers.deadlines[Timer::Mode as usize].get_or_insert(due);
            *deadline = due.min(*deadline);
        }
    }

    pub(super) fn schedule_sweep(&mut self) {
        self.timers.deadlines[Timer::Sweep as usize].get_or_insert(self.now + SWEEP_INTERVAL);
    }

    fn sweep(&mut self) {
        self.expire_requests();
        self.retry_opens();
        if self.is_connected() {
            if self.requests.has_deadlines() {
                self.schedule_sweep();
            }
        } else if self.outcome().is_none() {
            self.expire_posts();
            self.schedule_sweep();
        }
    }

    fn stats_step(&self) -> Duration {
        let interval = self.config.stats_interval;
        (if interval.is_zero() { STATS_WINDOW } else { interval }) / STEPS
    }

    fn step_stats(&mut self, due: Duration) {
        let step = self.stats_step();
        // A client that was not run for a while catches up, so that old traffic leaves the window.
        let missed = ((self.now - due).as_nanos() / step.as_nanos()).min(STEPS.into()) as u32;
        for _ in 0..=missed {
            self.queues.iter_mut().for_each(|state| state.meter.step());
            self.timers.stats_steps = (self.timers.stats_steps + 1) % STEPS;
            if self.timers.stats_steps == 0 && !self.config.stats_interval.is_zero() {
                for state in self.queues.iter() {
                    let QueueStats { recent, total } = state.meter.stats();
                    tracing::info!(queue = %state.uri, %recent, %total, "queue statistics");
                }
            }
        }
        self.timers.set(Timer::Stats, if missed < STEPS { due + step * (missed + 1) } else { self.now + step });
    }
}
