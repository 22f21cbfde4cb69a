//! One client's side of the protocol, from its first byte to its last.
//!
//! A session checks what its client sends and passes it to the partitions that own the queues. It knows nothing of
//! messages once they are checked, and nothing of whether a partition is on this core or another.

mod admin;
mod authentication;
mod data;
mod expansions;
mod failover;
mod greeting;
mod handle;
mod outbox;
mod queues;
mod subscribed;

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::io::IoSlice;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use rustc_hash::FxHashMap;
use tickspool_core::{ClientId, ClientRequest, Code, Notice, PartitionId, Profile, Reply, Request, ShardId};
use tickspool_wire::admin::Rights;
use tickspool_wire::control::{Body, Control, Empty, Status, StatusCategory};
use tickspool_wire::{Encoding, EventHeader, EventType, Transcoder, frame};

use self::data::Puts;
use self::expansions::Expansions;
use self::failover::Outage;
pub(crate) use self::failover::{EXCUSE, PULSE_INTERVAL};
use self::handle::Handle;
use self::outbox::Outbox;
use self::subscribed::Subscribed;
use crate::access::{Login, UserTable, Visitor};
use crate::config::ShardConfig;
use crate::message::ToNode;

/// A connection that has been silent through this many probes is dropped.
const MISSED_HEARTBEATS_MAX: u8 = 10;
const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
/// Reads start small, so that an idle connection costs little, and double while they come back full.
const READ_BYTES_MIN: usize = 4 << 10;
const READ_BYTES_MAX: usize = 256 << 10;
/// Reading pauses while more than this of ACKs and answers is unsent. PUSHes do not count: only confirms end those.
const ANSWER_BYTES_MAX: usize = 4 << 20;
/// Reading pauses while one partition has this much of a client's confirms still to work through.
const UNSETTLED_BYTES_MAX: usize = 1 << 20;
/// Credit for PUSHes goes back in amounts of this size, so that each PUSH does not cost a message in return.
const CREDIT_RETURN_BYTES: usize = tickspool_core::PUSH_CREDIT_BYTES / 8;

/// What the sessions of a shard share, and where they put what they have for others.
pub(crate) struct Context {
    pub(crate) config: ShardConfig,
    pub(crate) requests: VecDeque<(PartitionId, Request)>,
    pub(crate) notices: VecDeque<Notice>,
    pub(crate) for_node: VecDeque<ToNode>,
    /// How many have begun, by the client's process name and host.
    pub(crate) sessions: BTreeMap<String, u64>,
    pub(crate) users: UserTable,
    /// The broker is stopping.
    pub(crate) is_draining: bool,
    /// The start of this turn, in monotonic nanoseconds.
    pub(crate) now: u64,
    /// The shard has been frozen, and a connection that ends before this time was probably ended for that.
    pub(crate) excuses_until: u64,
    transcoder: Transcoder,
    expansions: Expansions,
}

impl Context {
    pub(crate) fn new(config: ShardConfig) -> Self {
        let (requests, notices, for_node, sessions, transcoder, expansions) = Default::default();
        Self {
            config,
            requests,
            notices,
            for_node,
            sessions,
            users: UserTable::default(),
            is_draining: false,
            now: 0,
            excuses_until: 0,
            transcoder,
            expansions,
        }
    }
}

enum Phase {
    /// The client has not said who it is.
    Greeting,
    Client,
    /// With the id of the command in progress.
    Admin {
        running: Option<i32>,
    },
    /// It has asked to disconnect, and this many partitions have yet to let go of it.
    Leaving {
        request: i32,
        partitions: usize,
    },
    /// It has been answered, and is expected to close the socket.
    Left,
    /// It broke the protocol. It gets the ACKs that it is owed and then this reason, and we close.
    Refused(Option<Status>),
    Over,
}

/// How far the connection is in finding its shard.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Home {
    /// It has opened no queue.
    Unknown,
    /// Its first open is at the catalog. Parsing waits, so that nothing is sent from an address that may change.
    Asking,
    Moving(ShardId),
    Found,
}

/// A session's accounts with one partition.
#[derive(Default)]
struct Route {
    credit_owed: usize,
    unsettled_bytes: usize,
    /// The broker is stopping, and the partition has said that the client holds nothing.
    is_drained: bool,
}

pub(crate) struct Session {
    id: ClientId,
    /// For the log.
    name: String,
    visitor: Visitor,
    /// The name of its program.
    process: String,
    /// When it said who it is.
    greeted_at: u64,
    /// Whom it says that it is.
    user: Option<String>,
    login: Option<Login>,
    rights: Rights,
    /// The encoding of the request whose password the node is checking.
    authenticating: Option<Encoding>,
    phase: Phase,
    home: Home,
    profile: Profile,
    encoding: Encoding,
    /// False for the Java SDK, which a heartbeat would hang.
    takes_heartbeats: bool,
    silent_intervals: u16,
    outage: Option<Outage>,
    /// Whether the socket has taken anything since the last pulse.
    has_sent: bool,
    input: BytesMut,
    read_bytes: usize,
    outbox: Outbox,
    handles: FxHashMap<u32, Handle>,
    /// The requests in all of `handles`.
    requests_waiting: usize,
    subscribed: Subscribed,
    routes: BTreeMap<PartitionId, Route>,
    puts: Puts,
}

impl Session {
    pub(crate) fn new(visitor: Visitor) -> Self {
        Self {
            id: ClientId::default(),
            name: visitor.address.to_string(),
            user: None,
            process: String::new(),
            greeted_at: 0,
            login: None,
            rights: Rights::clone(&visitor.anonymous),
            visitor,
            authenticating: None,
            phase: Phase::Greeting,
            home: Home::Unknown,
            profile: Profile::default(),
            encoding: Encoding::Ber,
            takes_heartbeats: false,
            silent_intervals: 0,
            outage: None,
            has_sent: false,
            input: BytesMut::new(),
            read_bytes: READ_BYTES_MIN,
            outbox: Outbox::default(),
            handles: FxHashMap::default(),
            requests_waiting: 0,
            subscribed: Subscribed::default(),
            routes: BTreeMap::new(),
            puts: Puts::default(),
        }
    }

    /// Gives the session its address on a shard. If it has moved there, it goes on with the open that brought it.
    pub(crate) fn settle_on(&mut self, id: ClientId, context: &mut Context) {
        self.id = id;
        if self.moving_to().is_some() {
            self.home = Home::Found;
            self.follow_users(context);
        }
    }

    pub(crate) fn moving_to(&self) -> Option<ShardId> {
        if let Home::Moving(shard) = self.home { Some(shard) } else { None }
    }

    pub(crate) fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over) || (matches!(self.phase, Phase::Refused(None)) && !self.has_output())
    }

    pub(crate) fn wants_input(&self) -> bool {
        !matches!(self.phase, Phase::Refused(_) | Phase::Over)
            && !self.awaits_broker()
            && self.outbox.answer_bytes() < ANSWER_BYTES_MAX
    }

    /// Whether reading is paused through no fault of the client's. None of these waits for anything from the client.
    fn awaits_broker(&self) -> bool {
        matches!(self.home, Home::Asking | Home::Moving(_))
            || matches!(self.phase, Phase::Admin { running: Some(_) })
            || self.authenticating.is_some()
            || !self.puts.has_credit()
            || self.requests_waiting >= queues::REQUESTS_WAITING_MAX
            || self.routes.values().any(|route| route.unsettled_bytes >= UNSETTLED_BYTES_MAX)
    }

    pub(crate) fn has_unparsed_event(&self) -> bool {
        self.puts.unread.is_some() || !matches!(frame(&self.input), Ok(None))
    }

    /// Ends the session's share of this turn, and returns how many bytes were expanded in it.
    pub(crate) fn take_expanded_bytes(&mut self) -> usize {
        std::mem::take(&mut self.puts.expanded_bytes)
    }

    /// Where to read into, and how much. The buffer grows with the bytes that arrive, whatever a header announces.
    pub(crate) fn input_buffer(&mut self) -> (&mut BytesMut, usize) {
        if self.input.capacity() - self.input.len() < self.read_bytes {
            self.input.reserve(self.read_bytes * 2);
        }
        (&mut self.input, self.read_bytes)
    }

    pub(crate) fn received(&mut self, was_full: bool, context: &mut Context) {
        if was_full {
            self.read_bytes = READ_BYTES_MAX.min(self.read_bytes * 2);
        }
        if matches!(self.phase, Phase::Client | Phase::Admin { .. }) {
            self.silent_intervals = 0;
        }
        self.parse_input(context);
    }

    pub(crate) fn parse_input(&mut self, context: &mut Context) {
        while self.wants_input() && !self.puts.has_had_its_turn() {
            if let Some(rest) = self.puts.unread.take() {
                self.take_puts(&rest, context);
                continue;
            }
            match frame(&self.input) {
                Ok(None) => return,
                Ok(Some(header)) => {
                    let body = self.input.split_to(header.length).freeze().slice(header.header_length..);
                    self.take_event(header, body, context);
                }
                Err(error) => self.refuse(error, context),
            }
        }
    }

    fn take_event(&mut self, header: EventHeader, body: Bytes, context: &mut Context) {
        match (&self.phase, header.event_type) {
            (Phase::Client, EventType::Put) => self.take_puts(&body, context),
            (Phase::Client, EventType::Confirm) => self.take_confirms(body, ClientRequest::Confirm, context),
            (Phase::Client, EventType::Reject) if self.profile.features.reject => {
                self.take_confirms(body, ClientRequest::Reject, context);
            }
            (Phase::Greeting | Phase::Client | Phase::Admin { .. }, EventType::Authentication) => {
                self.authenticate(&body, header.encoding, context);
            }
            (Phase::Greeting, EventType::Control) => self.greet(&body, header.encoding, context),
            (Phase::Greeting, _) => self.close_before_identity("an event came before the client's identity", context),
            (Phase::Client | Phase::Admin { .. }, EventType::Control) => {
                match Control::decode(&body, header.encoding) {
                    Ok(Control { id: Some(id), body }) => self.take_request(id, body, context),
                    Ok(_) => {}
                    Err(error) => self.refuse(error, context),
                }
            }
            (_, EventType::HeartbeatRequest) => self.outbox.write(|writer| writer.heartbeat_response()),
            _ => {}
        }
    }

    fn take_request(&mut self, id: i32, body: Body, context: &mut Context) {
        self.release_withheld();
        match (&self.phase, body) {
            (Phase::Admin { .. }, Body::AdminCommand(command)) => self.run_command(id, command.command, context),
            (Phase::Client, Body::Disconnect(_)) => {
                let partitions = self.detach(true, context);
                self.phase = Phase::Leaving { request: id, partitions };
                self.finish_leaving();
            }
            (Phase::Client, body) => self.take_queue_request(id, body, context),
            _ => {}
        }
    }

    pub(crate) fn take_reply(&mut self, from: PartitionId, reply: Reply, context: &mut Context) {
        match (&mut self.phase, reply) {
            (Phase::Client | Phase::Leaving { .. } | Phase::Refused(_), Reply::Acked { batch, events }) => {
                self.puts.answered(batch);
                self.outbox.add_answers(events);
                self.finish_refusing();
            }
            (Phase::Client | Phase::Leaving { .. }, Reply::Receipts(events)) => self.outbox.add_answers(events),
            (Phase::Client, Reply::Pushes(events)) => self.outbox.add_pushes(from, [events]),
            (Phase::Client, Reply::SharedPush { head, data, padding }) => {
                self.outbox.add_pushes(from, [head, data, padding]);
            }
            (Phase::Client, Reply::Settled(bytes)) => self.routes.entry(from).or_default().unsettled_bytes -= bytes,
            (Phase::Client | Phase::Leaving { .. }, Reply::Evicted(reason)) => {
                let text = format!("{}: dropped, as a new leader could not take it back: {reason}", self.name);
                context.notices.push_back(Notice::warning(Code::ClientEvicted, text));
                self.connection_lost(context);
            }
            (Phase::Client, Reply::Holding(count)) => self.routes.entry(from).or_default().is_drained = count == 0,
            (Phase::Client, Reply::NoLeader { is_led_elsewhere }) => self.hear_no_leader(is_led_elsewhere, context),
            (Phase::Client, reply) => self.take_queue_reply(reply, context),
            (Phase::Leaving { partitions, .. }, Reply::Detached) => {
                *partitions -= 1;
                self.finish_leaving();
            }
            _ => {}
        }
    }

    pub(crate) fn has_pushes(&self) -> bool {
        self.outbox.has_pushes()
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Fills the front of `slices` with what is to be sent.
    pub(crate) fn output<'a, 'b>(&'a self, slices: &'b mut [IoSlice<'a>]) -> &'b [IoSlice<'a>] {
        self.outbox.slices(slices)
    }

    pub(crate) fn sent(&mut self, bytes: usize, context: &mut Context) {
        self.has_sent |= bytes > 0;
        self.outbox.advance(bytes, |partition, bytes| {
            let Some(route) = self.routes.get_mut(&partition) else { return };
            route.credit_owed += bytes;
            if route.credit_owed >= CREDIT_RETURN_BYTES {
                let credit = ClientRequest::Credit(std::mem::take(&mut route.credit_owed));
                context.requests.push_back((partition, Request::Client(self.id, credit)));
            }
        });
    }

    /// Nothing more can be written, though there may be more to read.
    pub(crate) fn output_lost(&mut self) {
        self.outbox = Outbox::default();
    }

    pub(crate) fn connection_lost(&mut self, context: &mut Context) {
        self.detach(self.is_excused(context), context);
        self.phase = Phase::Over;
        self.output_lost();
    }

    /// Has its partitions stop pushing. Returns whether all have said that the client holds nothing.
    pub(crate) fn drain(&mut self, context: &mut Context) -> bool {
        let waiting = self.routes.iter().filter(|(_, route)| !route.is_drained);
        context.requests.extend(waiting.clone().map(|(&id, _)| (id, Request::Client(self.id, ClientRequest::Quiesce))));
        waiting.count() == 0
    }

    /// What it holds of an event that has not all come.
    pub(crate) fn unfinished_bytes(&self) -> usize {
        if self.has_unparsed_event() { 0 } else { self.input.len() }
    }

    /// Call once in each heartbeat interval. `is_unreachable` asks TCP whether the client's machine has answered nothing
    /// for so long, which is all that can be known of a client that takes no heartbeats.
    pub(crate) fn check_heartbeat(&mut self, is_unreachable: impl FnOnce(Duration) -> bool, context: &mut Context) {
        self.release_buffers();
        context.transcoder.release();
        if matches!(self.phase, Phase::Greeting) && !self.awaits_broker() {
            self.silent_intervals = self.silent_intervals.saturating_add(1);
            if context.config.heartbeat_interval * (self.silent_intervals - 1).into() >= HANDSHAKE_TIME_MAX {
                let reason = format!("the limit is {HANDSHAKE_TIME_MAX:?} for a client to say who it is");
                context.notices.push_back(Notice::warning(Code::LimitReached, format!("{}: {reason}", self.name)));
                self.connection_lost(context);
            }
            return;
        }
        let is_unwatched = matches!(self.phase, Phase::Client | Phase::Admin { .. }) && !self.takes_heartbeats;
        let silence = context.config.heartbeat_interval * MISSED_HEARTBEATS_MAX.into();
        if is_unwatched && is_unreachable(silence) {
            return self.drop_as_silent(silence, context);
        }
        if is_unwatched || self.awaits_broker() {
            self.silent_intervals = 0;
            return;
        }
        // The interval in which the client was last heard counts too, so the first probe goes out at two.
        self.silent_intervals += 1;
        if self.silent_intervals > u16::from(MISSED_HEARTBEATS_MAX) + 1 {
            self.drop_as_silent(silence, context);
        } else if self.silent_intervals > 1 && matches!(self.phase, Phase::Client) {
            self.outbox.write(|writer| writer.heartbeat_request());
        }
    }

    fn drop_as_silent(&mut self, silence: Duration, context: &mut Context) {
        let text = format!("{}: dropped after {silence:?} without a sign of life", self.name);
        context.notices.push_back(Notice::warning(Code::ClientSilent, text));
        self.connection_lost(context);
    }

    fn release_buffers(&mut self) {
        if self.input.is_empty() {
            self.input = BytesMut::new();
            self.read_bytes = READ_BYTES_MIN.max(self.read_bytes / 2);
        }
        if self.outbox.is_empty() {
            self.outbox = Outbox::default();
        }
    }

    fn send(&mut self, partition: PartitionId, request: ClientRequest, context: &mut Context) {
        context.requests.push_back((partition, Request::Client(self.id, request)));
    }

    fn answer(&mut self, id: i32, body: Body) {
        self.outbox.write(|writer| writer.control(&Control::new(id, body), self.encoding));
    }

    /// Leaves every queue, and returns how many partitions were told.
    fn detach(&mut self, orderly: bool, context: &mut Context) -> usize {
        self.handles.clear();
        (self.requests_waiting, self.puts.unread) = (0, None);
        let routes = std::mem::take(&mut self.routes);
        routes.keys().for_each(|&partition| self.send(partition, ClientRequest::Detach { orderly }, context));
        routes.len()
    }

    fn finish_leaving(&mut self) {
        if let Phase::Leaving { request, partitions: 0 } = self.phase {
            self.answer(request, Body::DisconnectResponse(Empty {}));
            self.phase = Phase::Left;
        }
    }

    /// Ends a session whose bytes can no longer be trusted.
    fn refuse(&mut self, cause: impl Display, context: &mut Context) {
        let text = format!("{cause}; the connection is closed, so check that the client speaks the BlazingMQ protocol");
        context.notices.push_back(Notice::warning(Code::ProtocolError, format!("{}: {text}", self.name)));
        self.end_with(Status::new(StatusCategory::InvalidArgument, -1, text), false, context);
    }

    /// Ends a session that has reached a limit.
    pub(crate) fn turn_away(&mut self, reason: String, context: &mut Context) {
        context.notices.push_back(Notice::warning(Code::LimitReached, format!("{}: {reason}", self.name)));
        self.end_with(Status::new(StatusCategory::Refused, -1, reason), false, context);
    }

    /// Ends a session through no fault of its client's, so the messages that it holds count no failed attempt.
    pub(crate) fn disconnect(&mut self, reason: &str, context: &mut Context) {
        context.notices.push_back(Notice::info(Code::ClientDisconnected, format!("{}: {reason}", self.name)));
        self.end_with(Status::new(StatusCategory::Refused, -1, reason), true, context);
    }

    fn end_with(&mut self, status: Status, is_orderly: bool, context: &mut Context) {
        self.input = BytesMut::new();
        if matches!(self.phase, Phase::Greeting) {
            return self.refuse_identity(status, context);
        }
        self.release_withheld();
        self.detach(is_orderly, context);
        self.phase = Phase::Refused(Some(status));
        self.finish_refusing();
    }

    fn finish_refusing(&mut self) {
        if let Phase::Refused(reason) = &mut self.phase
            && let Some(status) = reason.take_if(|_| self.puts.are_all_answered())
        {
            self.outbox
                .write(|writer| writer.control(&Control { id: None, body: Body::Status(status) }, self.encoding));
        }
    }
}
