//! The life of the connection: connect, negotiate, watch, lose, restore and stop.

use std::time::Duration;

use bytes::BytesMut;
use tickspool_wire::control::{
    Authentication, AuthenticationRequest, Blob, Body, BrokerResponse, ClientIdentity, ClientType, Empty, GuidInfo,
    Negotiation, PROTOCOL_VERSION,
};
use tickspool_wire::{Encoding, EventWriter, Features, printable};

use super::liveness::{Liveness, Verdict};
use super::rotation::{Next, Rotation};
use super::timers::{Timer, Timers};
use super::{Action, Protocol};
use crate::{Config, Error, Event, StatusCategory};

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
    rotation: Rotation,
    pub(super) liveness: Liveness,
    ever_connected: bool,
    /// Whether the last connection is still open, for the length of a pause, so that a disconnect request can leave.
    is_lingering: bool,
    /// Whether the client has left a node by choice, and has yet to be served by another. That is no outage, so posts
    /// wait for its end even where an outage would fail them.
    pub(super) is_moving: bool,
    stopping: bool,
    /// The id of the disconnect request, once it is sent.
    pub(super) farewell: Option<i32>,
    outcome: Option<Result<(), Error>>,
}

impl Link {
    pub(super) fn new(config: &Config, seed: u64) -> Self {
        Self {
            phase: Phase::Pausing,
            rotation: Rotation::new(config, seed),
            liveness: Liveness::default(),
            ever_connected: false,
            is_lingering: false,
            is_moving: false,
            stopping: false,
            farewell: None,
            outcome: None,
        }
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
        (self.link.phase >= Phase::Restoring).then_some(self.link.liveness.heartbeat_interval)
    }

    /// Reports that the last [`Action::Connect`] succeeded.
    pub fn handle_connected(&mut self, now: Duration) {
        self.set_time(now);
        if self.link.phase == Phase::Connecting {
            self.link.phase = Phase::Negotiating;
            self.timers.set(Timer::Link, self.now + self.link.rotation.connect_timeout());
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
            Authentication::Response(response) => {
                Err(format!("authentication failed: {}", printable(response.status.message)))
            }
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
    /// [`outcome`](Self::outcome). Without a connection it stops at once, and open posts fail as unknown. A client
    /// that is only moving between nodes first gets its posts to the next.
    pub fn stop(&mut self, now: Duration) {
        self.set_time(now);
        if self.check_running().is_err() {
            return;
        }
        self.link.stopping = true;
        if self.link.phase < Phase::Restoring && !self.is_moving_posts() {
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

    fn is_moving_posts(&self) -> bool {
        self.link.is_moving && self.outbox.len() > 0
    }

    pub(super) fn connect(&mut self) {
        self.stop_lingering();
        self.link.phase = Phase::Connecting;
        self.timers.set(Timer::Link, self.now + self.link.rotation.connect_timeout());
        self.actions.push_back(Action::Connect(self.link.rotation.broker));
    }

    fn client_identity(&self) -> ClientIdentity {
        let known = Features { configure_stream: false, ..Features::ALL };
        let features = if self.config.extensions { known } else { known.standard() };
        ClientIdentity {
            protocol_version: PROTOCOL_VERSION,
            client_type: ClientType::Client,
            process_name: self.identity.process_name.clone(),
            pid: self.identity.pid as i32,
            host_name: self.identity.host_name.clone(),
            features: features.to_string(),
            guid_info: GuidInfo {
                client_id: self.identity.client_id.iter().map(|byte| format!("{byte:02X}")).collect(),
                nanoseconds_from_epoch: self.identity.started_ns as i64,
            },
            // The language stays E_CPP: an unknown one would fail the whole message.
            user_agent: concat!("tickspool-client:", env!("CARGO_PKG_VERSION")).into(),
            ..ClientIdentity::default()
        }
    }

    pub(super) fn handle_broker_response(&mut self, response: BrokerResponse) -> Result<(), String> {
        if response.result.category != StatusCategory::Success {
            return Err(format!("refused with {}: {}", response.result.category, printable(response.result.message)));
        }
        self.features = Features::parse(&response.broker_identity.features);
        if !self.config.extensions {
            self.features = self.features.standard();
        }
        let can_fail_over = self.features.failover && self.config.reconnect && self.link.rotation.has_several;
        self.link.liveness = Liveness::new(&response, self.config.silence_timeout, can_fail_over);
        self.timers.set(Timer::Link, self.now + self.link.liveness.check_interval);
        self.link.rotation.note_accepted();
        self.link.phase = Phase::Restoring;
        if self.link.ever_connected {
            tracing::info!(broker = self.config.brokers[self.link.rotation.broker], "reconnected");
            self.inbox.notify(Event::Reconnected);
        }
        self.reopen_queues();
        self.advance_link();
        Ok(())
    }

    /// Takes the steps that wait on queues and posts: the end of restoring, and the disconnect request.
    pub(super) fn advance_link(&mut self) {
        if self.link.phase == Phase::Restoring && !self.requests.is_restoring() {
            // A broadcast queue remembers no GUIDs, and its listeners are promised each message at most once.
            self.fail_posts(|state, _, was_sent| state.broadcast && was_sent);
            // The broker may have forgotten the GUIDs of old posts, and would store them twice.
            self.expire_posts();
            self.link.phase = Phase::Ready;
            self.link.is_moving = false;
            self.link.rotation.note_served();
            if std::mem::replace(&mut self.link.ever_connected, true) {
                self.inbox.notify(Event::StateRestored);
            }
        }
        // Queues that are still to be reopened hold up a stop only for the sake of posts.
        let is_done = match self.link.phase {
            Phase::Ready => self.outbox.unacked() == 0,
            phase => phase == Phase::Restoring && self.outbox.len() == 0,
        };
        if self.link.stopping && is_done && self.link.farewell.is_none() {
            self.link.farewell = Some(self.send_request(Body::Disconnect(Empty {})));
        }
    }

    pub(super) fn handle_link_timer(&mut self) {
        match self.link.phase {
            Phase::Stopped => {}
            Phase::Pausing => self.connect(),
            Phase::Connecting | Phase::Negotiating => {
                self.link.rotation.note_timeout();
                self.abandon("no answer in time");
            }
            Phase::Restoring | Phase::Ready => self.check_liveness(),
        }
    }

    fn check_liveness(&mut self) {
        match self.link.liveness.check() {
            Verdict::Leave => return self.leave("the broker has fallen silent"),
            Verdict::AskForSignOfLife => self.output.heartbeat_request(),
            Verdict::GiveSignOfLife if self.control_bytes() == 0 => self.output.heartbeat_response(),
            Verdict::GiveSignOfLife | Verdict::Nothing => {}
        }
        self.timers.set(Timer::Link, self.now + self.link.liveness.check_interval);
    }

    /// Moves to another node, if that can help. The broker repeats its news, so to stay now is not to stay for good.
    pub(super) fn handle_no_leader(&mut self) {
        // A post that its queue would not know again cannot be resent, so only this node can still get it stored.
        let would_fail_posts = self.queues.iter().any(|state| state.unacked > 0 && state.deduplication_time.is_zero());
        let can_move = self.config.reconnect && self.link.farewell.is_none() && !would_fail_posts;
        if can_move && self.link.rotation.take_move(self.now) {
            self.leave("the node has no leader");
        }
    }

    /// Tells the protocol that a broker's name stands for several nodes.
    pub(crate) fn note_several_addresses(&mut self) {
        self.link.rotation.has_several = true;
    }

    pub(super) fn handle_stop_timer(&mut self) {
        self.finish(Err(Error::Timeout));
    }

    /// Ends the connection from our side.
    pub(super) fn abandon(&mut self, cause: &str) {
        self.actions.push_back(Action::Close);
        self.lose(cause);
    }

    /// Ends the connection with a disconnect request, so that the broker counts no failed attempt against the messages
    /// that this client holds. The request gets one pause to leave in, and its answer is not awaited.
    pub(super) fn leave(&mut self, cause: &str) {
        self.link.is_lingering = true;
        self.link.is_moving = self.link.rotation.has_several && self.link.farewell.is_none();
        self.lose(cause);
        if self.link.phase == Phase::Pausing {
            self.send_request(Body::Disconnect(Empty {}));
        }
    }

    fn lose(&mut self, cause: &str) {
        let cause = format!("{} ({cause})", self.config.brokers[self.link.rotation.broker]);
        let was_up = std::mem::replace(&mut self.link.phase, Phase::Pausing) >= Phase::Restoring;
        (self.input, self.output) = (BytesMut::new(), EventWriter::new());
        self.link.rotation.advance();
        if !was_up {
            return self.try_next_broker(cause);
        }
        tracing::warn!(cause, "connection lost");
        self.inbox.notify(Event::ConnectionLost { cause: cause.clone() });
        if (self.link.stopping && !self.is_moving_posts()) || !self.config.reconnect {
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
        let Next::GiveUp(failures) = self.link.rotation.note_failure(cause) else { return self.connect() };
        self.link.is_moving = false;
        if self.link.stopping {
            return self.finish(Err(Error::ConnectionLost(failures.join(" and "))));
        }
        if !self.link.ever_connected && self.now >= self.config.wait_for_broker {
            return self.finish(Err(Error::Connect(failures.join(" or "))));
        }
        self.pause();
    }

    fn pause(&mut self) {
        let pause = self.link.rotation.take_pause();
        self.timers.set(Timer::Link, self.now + pause);
    }

    fn stop_lingering(&mut self) {
        if std::mem::take(&mut self.link.is_lingering) {
            self.actions.push_back(Action::Close);
            self.output = EventWriter::new();
        }
    }

    /// Ends the client for good. Every open post and request gets its result.
    pub(crate) fn finish(&mut self, outcome: Result<(), Error>) {
        if self.link.phase == Phase::Stopped {
            return;
        }
        if std::mem::replace(&mut self.link.phase, Phase::Stopped) >= Phase::Connecting {
            self.actions.push_back(Action::Close);
        }
        self.stop_lingering();
        (self.link.stopping, self.link.is_moving) = (true, false);
        self.link.outcome = Some(outcome);
        self.remove_queues();
        self.output = EventWriter::new();
        self.timers = Timers::default();
    }
}
