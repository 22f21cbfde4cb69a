//! The life of the connection: connect, negotiate, watch, lose, connect again and stop.

use std::collections::VecDeque;
use std::time::Duration;

use tickspool_wire::control::{
    Authentication, AuthenticationRequest, Blob, Body, BrokerResponse, ClientIdentity, ClientType, Control, Empty,
    GuidInfo, Negotiation, PROTOCOL_VERSION,
};
use tickspool_wire::{Encoding, EventHeader, EventType, EventWriter, Features, printable};

use super::ack_watch::AckWatch;
use super::inbox::Inbox;
use super::liveness::{Liveness, Verdict};
use super::rotation::{Next, Rotation};
use crate::{Config, Error, Event, StatusCategory};

pub(super) const SILENT: &str = "the broker has fallen silent";
const NOT_A_BROKER: &str = "the other end is not a broker";

/// Anything that makes the connection unusable.
pub(super) type Fault = Box<dyn std::error::Error>;

/// Who the client says it is, and all its randomness.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Identity {
    /// Part of every GUID, so no two clients may share it.
    pub client_id: [u8; 6],
    /// Seeds the jitter between attempts to connect.
    pub seed: u64,
    /// When `now` was zero, in nanoseconds since the Unix epoch.
    pub started_ns: u64,
    /// For the broker's log.
    pub host_name: String,
    /// For the broker's log.
    pub process_name: String,
    /// For the broker's log.
    pub pid: u32,
}

impl Identity {
    /// An identity without names.
    pub fn new(client_id: [u8; 6], seed: u64) -> Self {
        Self { client_id, seed, ..Self::default() }
    }
}

/// What the driver must do with its connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Start connecting to the broker at this index of [`Config::brokers`].
    Connect(usize),
    /// Drop the connection or the attempt, with any unsent output, and report nothing more about it.
    Close,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Stopped,
    /// Waiting before the next attempt to connect.
    Pausing,
    Connecting,
    Negotiating,
    /// Requests flow, but posts wait until every queue is reopened.
    Restoring,
    Ready,
}

/// How a connection ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    /// The driver has reported its end.
    Closed,
    /// The client drops it.
    Abort,
    /// The client sends a disconnect request, so that the broker counts no failed attempt against the messages that it
    /// holds. The request has the length of one pause to be written, and its answer is not awaited.
    Leave,
}

#[derive(Debug)]
pub(super) struct Connection {
    config: Config,
    identity: Identity,
    phase: Phase,
    /// Ends the present pause, attempt to connect, or heartbeat interval.
    deadline: Option<Duration>,
    rotation: Rotation,
    liveness: Liveness,
    /// Present while the client is connected to one of several nodes, unless the application chose a silence timeout.
    ack_watch: Option<AckWatch>,
    identity_sent_at: Duration,
    /// What the last broker to accept the client has agreed to.
    features: Features,
    actions: VecDeque<Action>,
    /// All output but posts. It is dropped when the connection ends.
    output: EventWriter,
    /// How much of that output a driver has taken early, and has yet to write.
    driver_bytes: usize,
    last_request_id: i32,
    ever_connected: bool,
    /// Whether the last connection is still open after [`Ending::Leave`].
    is_lingering: bool,
    /// Whether the client has left a node by choice, and has yet to be served by another. That is no outage, so posts
    /// wait for its end even where an outage would fail them.
    is_moving: bool,
    is_stopping: bool,
    /// The id of the disconnect request of a clean stop, once it is sent.
    disconnect_id: Option<i32>,
    outcome: Option<Result<(), Error>>,
}

impl Connection {
    /// A connection whose first action is to connect.
    pub(super) fn new(config: Config, identity: Identity) -> Self {
        let mut connection = Self {
            phase: Phase::Pausing,
            deadline: None,
            rotation: Rotation::new(&config, identity.seed),
            liveness: Liveness::default(),
            ack_watch: None,
            identity_sent_at: Duration::ZERO,
            features: Features::default(),
            actions: VecDeque::new(),
            output: EventWriter::new(),
            driver_bytes: 0,
            last_request_id: 0,
            ever_connected: false,
            is_lingering: false,
            is_moving: false,
            is_stopping: false,
            disconnect_id: None,
            outcome: None,
            config,
            identity,
        };
        connection.connect(Duration::ZERO);
        connection
    }

    #[inline]
    pub(super) fn config(&self) -> &Config {
        &self.config
    }

    #[inline]
    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    #[inline]
    pub(super) fn features(&self) -> &Features {
        &self.features
    }

    #[inline]
    pub(super) fn outcome(&self) -> Option<&Result<(), Error>> {
        self.outcome.as_ref()
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.deadline.into_iter().chain(self.ack_watch.as_ref().and_then(AckWatch::deadline)).min()
    }

    pub(super) fn is_moving(&self) -> bool {
        self.is_moving
    }

    pub(super) fn takes_requests(&self) -> bool {
        self.phase >= Phase::Restoring && self.disconnect_id.is_none()
    }

    pub(super) fn is_answer_to_disconnect(&self, id: Option<i32>) -> bool {
        id.is_some() && id == self.disconnect_id
    }

    pub(super) fn heartbeat_interval(&self) -> Option<Duration> {
        (self.phase >= Phase::Restoring).then_some(self.liveness.heartbeat_interval())
    }

    #[inline]
    pub(super) fn check_running(&self) -> Result<(), Error> {
        if self.is_stopping { Err(self.cause_of_stop()) } else { Ok(()) }
    }

    #[cold]
    fn cause_of_stop(&self) -> Error {
        self.outcome.clone().and_then(Result::err).unwrap_or(Error::Stopped)
    }

    #[inline]
    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    #[inline]
    pub(super) fn output(&mut self) -> &mut EventWriter {
        &mut self.output
    }

    #[inline]
    pub(super) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// The bytes of output other than posts that are not yet being written.
    #[inline]
    pub(super) fn unsent_bytes(&self) -> usize {
        self.output.len() + self.driver_bytes
    }

    pub(super) fn driver_bytes(&mut self) -> &mut usize {
        &mut self.driver_bytes
    }

    pub(super) fn liveness(&mut self) -> &mut Liveness {
        &mut self.liveness
    }

    #[inline]
    pub(super) fn ack_watch(&mut self) -> Option<&mut AckWatch> {
        self.ack_watch.as_mut()
    }

    #[inline]
    pub(super) fn note_input(&mut self, now: Duration) {
        self.liveness.note_input();
        self.ack_watch.iter_mut().for_each(|watch| watch.note_input(now));
    }

    pub(super) fn rotation(&mut self) -> &mut Rotation {
        &mut self.rotation
    }

    /// Returns the request's id.
    pub(super) fn send_request(&mut self, body: Body) -> i32 {
        self.last_request_id = self.last_request_id.checked_add(1).unwrap_or(1);
        self.output.control(&Control::new(self.last_request_id, body), Encoding::Ber);
        self.last_request_id
    }

    /// Any output shows the broker that the client is alive, so this adds nothing to output that already waits.
    pub(super) fn send_heartbeat(&mut self) {
        if self.unsent_bytes() == 0 {
            self.output.heartbeat_response();
        }
    }

    fn connect(&mut self, now: Duration) {
        self.stop_lingering();
        self.phase = Phase::Connecting;
        self.deadline = Some(now + self.rotation.connect_timeout());
        self.actions.push_back(Action::Connect(self.rotation.broker()));
    }

    pub(super) fn handle_connected(&mut self, now: Duration) {
        if self.phase == Phase::Connecting {
            self.phase = Phase::Negotiating;
            self.deadline = Some(now + self.rotation.connect_timeout());
            let Some(credentials) = &self.config.credentials else { return self.send_identity(now) };
            let request =
                AuthenticationRequest { mechanism: "BASIC".to_owned(), data: Some(Blob(credentials.0.clone())) };
            self.output.control(&Authentication::Request(request), Encoding::Ber);
        }
    }

    fn send_identity(&mut self, now: Duration) {
        self.identity_sent_at = now;
        let known = Features { configure_stream: false, ..Features::ALL };
        let features = if self.config.extensions { known } else { known.standard() };
        let identity = ClientIdentity {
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
        };
        self.output.control(&Negotiation::ClientIdentity(identity), Encoding::Ber);
    }

    /// Takes an event during the negotiation. The phase is [`Phase::Restoring`] once the broker has accepted the
    /// client.
    pub(super) fn negotiate(
        &mut self,
        now: Duration,
        header: &EventHeader,
        body: &[u8],
        inbox: &mut Inbox,
    ) -> Result<(), Fault> {
        match header.event_type {
            EventType::Authentication if self.config.credentials.is_some() => {
                let Authentication::Response(response) = Authentication::decode(body, header.encoding)? else {
                    return Err(NOT_A_BROKER.into());
                };
                if response.status.category != StatusCategory::Success {
                    return Err(format!("authentication failed: {}", printable(response.status.message)).into());
                }
                self.send_identity(now);
            }
            EventType::Control => match Negotiation::decode(body, header.encoding)? {
                Negotiation::BrokerResponse(response) => self.handle_broker_response(now, response, inbox)?,
                _ => return Err(NOT_A_BROKER.into()),
            },
            _ => {}
        }
        Ok(())
    }

    fn handle_broker_response(
        &mut self,
        now: Duration,
        response: BrokerResponse,
        inbox: &mut Inbox,
    ) -> Result<(), String> {
        if response.result.category != StatusCategory::Success {
            return Err(format!("refused with {}: {}", response.result.category, printable(response.result.message)));
        }
        let offered = Features::parse(&response.broker_identity.features);
        self.features = if self.config.extensions { offered } else { offered.standard() };
        let can_fail_over = self.features.failover && self.config.reconnect && self.rotation.has_several();
        self.liveness = Liveness::new(&response, self.config.silence_timeout, can_fail_over);
        let is_watched = can_fail_over && self.config.silence_timeout.is_none();
        self.ack_watch = is_watched.then(|| AckWatch::new(now - self.identity_sent_at));
        self.deadline = Some(now + self.liveness.check_interval());
        self.rotation.note_accepted();
        self.phase = Phase::Restoring;
        if self.ever_connected {
            tracing::info!(broker = self.config.brokers[self.rotation.broker()], "reconnected");
            inbox.notify(Event::Reconnected);
        }
        Ok(())
    }

    /// Notes that every queue is open again.
    pub(super) fn restored(&mut self, inbox: &mut Inbox) {
        (self.phase, self.is_moving) = (Phase::Ready, false);
        self.rotation.note_served();
        if std::mem::replace(&mut self.ever_connected, true) {
            inbox.notify(Event::StateRestored);
        }
    }

    /// Acts on the deadline if it has passed. If the connection must end, returns how and why.
    pub(super) fn handle_time(&mut self, now: Duration) -> Option<(Ending, &'static str)> {
        self.deadline.take_if(|due| *due <= now)?;
        match self.phase {
            Phase::Stopped => {}
            Phase::Pausing => self.connect(now),
            Phase::Connecting | Phase::Negotiating => {
                self.rotation.note_timeout();
                return Some((Ending::Abort, "no answer in time"));
            }
            Phase::Restoring | Phase::Ready => {
                match self.liveness.check() {
                    Verdict::Leave => return Some((Ending::Leave, SILENT)),
                    Verdict::RequestHeartbeat => self.output.heartbeat_request(),
                    Verdict::SendHeartbeat => self.send_heartbeat(),
                    Verdict::Nothing => {}
                }
                self.deadline = Some(now + self.liveness.check_interval());
            }
        }
        None
    }

    /// Ends the connection or the attempt, and arranges the next one. After an error the caller must [`Self::finish`].
    pub(super) fn end(
        &mut self,
        now: Duration,
        ending: Ending,
        cause: &str,
        has_posts: bool,
        inbox: &mut Inbox,
    ) -> Result<(), Error> {
        match ending {
            Ending::Closed => {}
            Ending::Abort => self.actions.push_back(Action::Close),
            Ending::Leave => {
                self.is_lingering = true;
                self.is_moving = self.rotation.has_several() && self.disconnect_id.is_none();
            }
        }
        let cause = format!("{} ({cause})", self.config.brokers[self.rotation.broker()]);
        (self.output, self.ack_watch) = (EventWriter::new(), None);
        self.rotation.advance();
        if std::mem::replace(&mut self.phase, Phase::Pausing) >= Phase::Restoring {
            tracing::warn!(cause, "connection lost");
            inbox.notify(Event::ConnectionLost { cause: cause.clone() });
            if (self.is_stopping && !(self.is_moving && has_posts)) || !self.config.reconnect {
                return Err(Error::ConnectionLost(cause));
            }
        } else {
            tracing::debug!(cause, "cannot connect");
            let Next::GiveUp(failures) = self.rotation.note_failure(cause) else {
                self.connect(now);
                return Ok(());
            };
            self.is_moving = false;
            if self.is_stopping {
                return Err(Error::ConnectionLost(failures.join(" and ")));
            }
            if !self.ever_connected && now >= self.config.wait_for_broker {
                return Err(Error::Connect(failures.join(" or ")));
            }
        }
        self.deadline = Some(now + self.rotation.take_pause());
        if ending == Ending::Leave {
            self.send_request(Body::Disconnect(Empty {}));
        }
        Ok(())
    }

    fn stop_lingering(&mut self) {
        if std::mem::take(&mut self.is_lingering) {
            self.actions.push_back(Action::Close);
            self.output = EventWriter::new();
        }
    }

    /// Starts a clean stop, and returns whether there is a broker to wait for.
    pub(super) fn begin_stop(&mut self, has_posts: bool) -> bool {
        self.is_stopping = true;
        self.phase >= Phase::Restoring || (self.is_moving && has_posts)
    }

    /// Sends the disconnect request of a clean stop, if one has begun. Call it when no post needs the connection.
    pub(super) fn disconnect_if_stopping(&mut self) {
        if self.is_stopping && self.takes_requests() {
            self.disconnect_id = Some(self.send_request(Body::Disconnect(Empty {})));
        }
    }

    /// Ends the connection for good.
    pub(super) fn finish(&mut self, outcome: Result<(), Error>) {
        if std::mem::replace(&mut self.phase, Phase::Stopped) >= Phase::Connecting {
            self.actions.push_back(Action::Close);
        }
        self.stop_lingering();
        (self.is_stopping, self.is_moving, self.deadline) = (true, false, None);
        (self.outcome, self.output, self.ack_watch) = (Some(outcome), EventWriter::new(), None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_connection_tries_each_broker_once_and_then_names_every_failure() {
        let mut connection = Connection::new(Config::with_brokers(["a:1", "b:2"]), Identity::default());
        let mut refuse = || connection.end(Duration::ZERO, Ending::Closed, "refused", false, &mut Inbox::default());
        assert_eq!([refuse(), refuse()], [Ok(()), Err(Error::Connect("a:1 (refused) or b:2 (refused)".into()))]);
        assert_eq!(connection.actions, [Action::Connect(0), Action::Connect(1)]);
    }
}
