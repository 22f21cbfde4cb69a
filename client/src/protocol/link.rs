//! The life of the connection: connect, negotiate, watch, lose, restore and stop.

use std::time::Duration;

use bytes::BytesMut;
use tickspool_wire::control::{
    Authentication, AuthenticationRequest, Blob, Body, BrokerResponse, ClientIdentity, ClientType, Empty, GuidInfo,
    Negotiation, PROTOCOL_VERSION,
};
use tickspool_wire::{Encoding, EventWriter, Features};

use super::timers::{Timer, Timers};
use super::{Action, Protocol};
use crate::{Error, Event, StatusCategory};

/// The pause after every broker has failed doubles between these two.
const PAUSE_MIN: Duration = Duration::from_millis(10);
const PAUSE_MAX: Duration = Duration::from_millis(500);
/// Taken when the broker names none.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Stopped,
    Pausing,
    Connecting,
    Negotiating,
    /// Requests flow, but posts wait until every queue is reopened.
    Restoring,
    Ready,
}

#[derive(Debug)]
pub(super) struct Link {
    pub(super) phase: Phase,
    broker: usize,
    ever_connected: bool,
    /// Why each attempt of this round failed.
    failures: Vec<String>,
    pause: Duration,
    random: fastrand::Rng,
    pulse: Pulse,
    stopping: bool,
    /// The id of the disconnect request, once it is sent.
    pub(super) farewell: Option<i32>,
    outcome: Option<Result<(), Error>>,
}

/// Signs of life in both directions.
#[derive(Debug, Default)]
struct Pulse {
    interval: Duration,
    /// Zero turns the watch off.
    silences_max: u32,
    silences: u32,
    heard: bool,
    spoke: bool,
}

impl Link {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            phase: Phase::Pausing,
            broker: 0,
            ever_connected: false,
            failures: Vec::new(),
            pause: PAUSE_MIN,
            random: fastrand::Rng::with_seed(seed),
            pulse: Pulse::default(),
            stopping: false,
            farewell: None,
            outcome: None,
        }
    }

    pub(super) fn note_input(&mut self) {
        self.pulse.heard = true;
    }

    pub(super) fn note_output(&mut self) {
        self.pulse.spoke = true;
    }
}

impl Protocol {
    /// Whether a broker has accepted the client, and every queue that was open is open again.
    #[inline]
    pub fn is_connected(&self) -> bool {
        self.link.phase == Phase::Ready
    }

    /// How the client ended, once it has. `Ok` follows a [`stop`](Self::stop) that nothing cut short.
    #[inline]
    pub fn outcome(&self) -> Option<&Result<(), Error>> {
        self.link.outcome.as_ref()
    }

    /// How often the broker expects a sign of life, once it has said.
    pub fn heartbeat_interval(&self) -> Option<Duration> {
        (self.link.phase >= Phase::Restoring).then_some(self.link.pulse.interval)
    }

    /// Reports that the last [`Action::Connect`] succeeded.
    pub fn handle_connected(&mut self, now: Duration) {
        self.set_time(now);
        if self.link.phase == Phase::Connecting {
            self.link.phase = Phase::Negotiating;
            self.timers.set(Timer::Link, self.now + self.config.connect_timeout);
            let Some(credentials) = &self.config.credentials else { return self.introduce() };
            let request =
                AuthenticationRequest { mechanism: "BASIC".to_owned(), data: Some(Blob(credentials.0.clone())) };
            self.output.control(&Authentication::Request(request), Encoding::Ber);
        }
    }

    pub(super) fn handle_authentication(&mut self, answer: Authentication) -> Result<(), String> {
        match answer {
            Authentication::Response(response) if response.status.category == StatusCategory::Success => {
                self.introduce();
                Ok(())
            }
            Authentication::Response(response) => Err(format!("authentication failed: {:?}", response.status.message)),
            Authentication::Request(_) => Err("the peer is not a broker".to_owned()),
        }
    }

    fn introduce(&mut self) {
        self.output.control(&Negotiation::ClientIdentity(self.client_identity()), Encoding::Ber);
    }

    /// Reports that the connection ended or could not be made.
    pub fn handle_closed(&mut self, now: Duration, cause: &str) {
        self.set_time(now);
        if self.link.phase >= Phase::Connecting {
            self.lose(cause);
        }
    }

    /// Starts a clean stop: wait for the ACKs still due, then take leave of the broker. Watch
    /// [`outcome`](Self::outcome). Without a connection it stops at once, and open posts fail as unknown.
    pub fn stop(&mut self, now: Duration) {
        self.set_time(now);
        if self.check_running().is_err() {
            return;
        }
        self.link.stopping = true;
        if self.link.phase < Phase::Restoring {
            return self.finish(Ok(()));
        }
        self.timers.set(Timer::Stop, self.now + self.config.close_timeout);
        self.advance_link();
    }

    #[inline]
    pub(crate) fn check_running(&self) -> Result<(), Error> {
        if !self.link.stopping {
            return Ok(());
        }
        Err(self.link.outcome.clone().and_then(Result::err).unwrap_or(Error::Stopped))
    }

    pub(super) fn connect(&mut self) {
        self.link.phase = Phase::Connecting;
        self.timers.set(Timer::Link, self.now + self.config.connect_timeout);
        self.actions.push_back(Action::Connect(self.link.broker));
    }

    fn client_identity(&self) -> ClientIdentity {
        let known = Features { configure_stream: false, ..Features::ALL };
        let features = if self.config.extensions { known } else { known.standard() };
        let client_id = self.config.producer.map_or(self.identity.client_id, |producer| producer.client_id);
        ClientIdentity {
            protocol_version: PROTOCOL_VERSION,
            client_type: ClientType::Client,
            process_name: self.identity.process_name.clone(),
            pid: self.identity.pid as i32,
            host_name: self.identity.host_name.clone(),
            features: features.to_string(),
            guid_info: GuidInfo {
                client_id: client_id.iter().map(|byte| format!("{byte:02X}")).collect(),
                nanoseconds_from_epoch: self.identity.started_ns as i64,
            },
            // The language stays E_CPP: an unknown one would fail the whole message.
            user_agent: concat!("tickspool-client:", env!("CARGO_PKG_VERSION")).into(),
            ..ClientIdentity::default()
        }
    }

    pub(super) fn handle_broker_response(&mut self, response: BrokerResponse) -> Result<(), String> {
        if response.result.category != StatusCategory::Success {
            return Err(format!("refused with {}: {:?}", response.result.category, response.result.message));
        }
        self.features = Features::parse(&response.broker_identity.features);
        if !self.config.extensions {
            self.features = self.features.standard();
        }
        let interval = u64::try_from(response.heartbeat_interval_ms).ok().filter(|&interval| interval > 0);
        let silences_max: u32 = interval.and(response.max_missed_heartbeats.try_into().ok()).unwrap_or(0);
        // One check sees the last sign of life, and one more finds that the last probe has gone unanswered.
        let interval_max = self.config.silence_timeout / silences_max.saturating_add(2);
        self.link.pulse = Pulse {
            interval: interval.map_or(HEARTBEAT_INTERVAL, Duration::from_millis).min(interval_max),
            silences_max,
            ..Pulse::default()
        };
        self.timers.set(Timer::Link, self.now + self.link.pulse.interval);
        self.link.failures.clear();
        self.link.phase = Phase::Restoring;
        if self.link.ever_connected {
            tracing::info!(broker = self.config.brokers[self.link.broker], "reconnected");
            self.inbox.notify(Event::Reconnected);
        }
        self.reopen_queues();
        self.advance_link();
        Ok(())
    }

    /// Takes the steps that wait on queues and posts: the end of restoring, and the disconnect request.
    pub(super) fn advance_link(&mut self) {
        if self.link.phase == Phase::Restoring && !self.requests.is_restoring() {
            // The broker may have forgotten the GUIDs of old posts, and would store them twice.
            self.expire_posts();
            self.link.phase = Phase::Ready;
            self.link.pause = PAUSE_MIN;
            if std::mem::replace(&mut self.link.ever_connected, true) {
                self.inbox.notify(Event::StateRestored);
            }
        }
        if self.link.stopping && self.is_connected() && self.link.farewell.is_none() && self.outbox.unacked() == 0 {
            self.link.farewell = Some(self.send_request(Body::Disconnect(Empty {})));
        }
    }

    pub(super) fn handle_link_timer(&mut self) {
        match self.link.phase {
            Phase::Stopped => {}
            Phase::Pausing => self.connect(),
            Phase::Connecting | Phase::Negotiating => self.abandon("no answer in time"),
            Phase::Restoring | Phase::Ready => self.check_pulse(),
        }
    }

    /// Silence is counted in checks, not in time, so that a client that was not run does not blame the broker.
    fn check_pulse(&mut self) {
        let pulse = &mut self.link.pulse;
        pulse.silences = if std::mem::take(&mut pulse.heard) { 0 } else { pulse.silences.saturating_add(1) };
        let watched = pulse.silences_max > 0;
        if watched && pulse.silences > pulse.silences_max {
            return self.abandon("the broker has fallen silent");
        }
        let spoke = std::mem::take(&mut pulse.spoke);
        if watched && pulse.silences > 0 {
            self.output.heartbeat_request();
        } else if !spoke && self.output.is_empty() && self.handed_control_bytes == 0 {
            // The broker's own request may be far back in a long stream of messages.
            self.output.heartbeat_response();
        }
        self.timers.set(Timer::Link, self.now + pulse.interval);
    }

    pub(super) fn handle_stop_timer(&mut self) {
        self.finish(Err(Error::Timeout));
    }

    /// Ends the connection from our side.
    pub(super) fn abandon(&mut self, cause: &str) {
        self.actions.push_back(Action::Close);
        self.lose(cause);
    }

    fn lose(&mut self, cause: &str) {
        let cause = format!("{} ({cause})", self.config.brokers[self.link.broker]);
        let was_up = std::mem::replace(&mut self.link.phase, Phase::Pausing) >= Phase::Restoring;
        (self.input, self.output) = (BytesMut::new(), EventWriter::new());
        self.link.broker = (self.link.broker + 1) % self.config.brokers.len();
        if !was_up {
            return self.try_next_broker(cause);
        }
        tracing::warn!(cause, "connection lost");
        self.inbox.notify(Event::ConnectionLost { cause: cause.clone() });
        if self.link.stopping || !self.config.reconnect {
            return self.finish(Err(Error::ConnectionLost(cause)));
        }
        self.outbox.rewind();
        self.detach_queues();
        self.expire_posts();
        self.schedule_sweep();
        self.pause();
    }

    fn try_next_broker(&mut self, cause: String) {
        tracing::debug!(cause, "cannot connect");
        self.link.failures.push(cause);
        if self.link.failures.len() < self.config.brokers.len() {
            return self.connect();
        }
        let failures = std::mem::take(&mut self.link.failures);
        if !self.link.ever_connected && self.now >= self.config.wait_for_broker {
            return self.finish(Err(Error::Connect(failures.join(" or "))));
        }
        self.pause();
    }

    fn pause(&mut self) {
        // The jitter keeps a broker's clients from all returning at one instant.
        let pause = self.link.pause * self.link.random.u32(75..=125) / 100;
        self.link.pause = (self.link.pause * 2).min(PAUSE_MAX);
        self.timers.set(Timer::Link, self.now + pause);
    }

    /// Ends the client for good. Every open post and request gets its result.
    pub(crate) fn finish(&mut self, outcome: Result<(), Error>) {
        if self.link.phase == Phase::Stopped {
            return;
        }
        if std::mem::replace(&mut self.link.phase, Phase::Stopped) >= Phase::Connecting {
            self.actions.push_back(Action::Close);
        }
        self.link.stopping = true;
        self.link.outcome = Some(outcome);
        self.remove_queues();
        self.output = EventWriter::new();
        self.timers = Timers::default();
    }
}
