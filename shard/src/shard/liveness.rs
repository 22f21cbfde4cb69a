//! A shard's timers for its connections: probing silent clients, and showing waiting ones that the broker is alive.

use super::Shard;
use crate::config::Now;
use crate::network::Network;
use crate::session::{EXCUSE, PULSE_INTERVAL};

/// A member with peers takes a turn at least every 25 ms, so a gap of this length means that it was frozen.
const FROZEN_NANOS: u64 = 500_000_000;

impl<Socket> Shard<Socket> {
    /// Call before `self.now` moves on.
    pub(super) fn notice_freeze(&mut self, now: Now) {
        if self.context.config.has_peers && now.monotonic.saturating_sub(self.now.monotonic) >= FROZEN_NANOS {
            self.context.excuses_until = now.monotonic + EXCUSE.as_nanos() as u64;
        }
    }

    pub(super) fn check_heartbeats(&mut self, network: &impl Network<Socket = Socket>) {
        self.heartbeat_due = self.now.monotonic + self.context.config.heartbeat_interval.as_nanos() as u64;
        for number in self.connections.keys().copied().collect::<Vec<_>>() {
            if let Some(connection) = self.connections.get_mut(&number) {
                let is_unreachable = |silence| network.is_unreachable(&connection.socket, silence);
                connection.session.check_heartbeat(is_unreachable, &mut self.context);
            }
            self.list(number);
        }
    }

    /// Has the connection show a sign of life soon, if it needs to.
    pub(super) fn list_to_pulse(&mut self, number: u64, has_read: bool) {
        if let Some(connection) = self.connections.get_mut(&number)
            && !connection.is_listed_to_pulse
            && connection.session.needs_pulse(has_read)
        {
            connection.is_listed_to_pulse = true;
            connection.session.await_pulse();
            self.to_pulse.push_back(number);
            self.pulse_due.get_or_insert(self.now.monotonic + PULSE_INTERVAL.as_nanos() as u64);
        }
    }

    pub(super) fn send_pulses(&mut self) {
        self.pulse_due = None;
        for _ in 0..self.to_pulse.len() {
            let Some(number) = self.to_pulse.pop_front() else { break };
            let Some(connection) = self.connections.get_mut(&number) else { continue };
            connection.is_listed_to_pulse = false;
            connection.session.pulse();
            self.list_to_pulse(number, false);
            self.list(number);
        }
    }
}
