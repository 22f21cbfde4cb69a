//! One client's side of the protocol, from its first byte to its last.
//!
//! A [`Session`] checks what its client sends and passes it to the partitions that own the queues, whether they are on
//! this core or another. It keeps the connection's phase, and routes each event and reply to the part that handles it.

mod acks;
mod authentication;
mod context;
mod expansions;
mod handle;
mod handles;
mod handshake;
mod liveness;
mod puts;
mod receive_buffer;
mod routes;
mod send_buffer;
mod subscription_budget;

use std::fmt::Display;
use std::io::IoSlice;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tickspool_core::{ClientId, ClientRequest, Code, Notice, PartitionId, Reply, ShardId};
use tickspool_wire::admin::{ANSWER_PART_BYTES_MAX, ClientInfo, Rights};
use tickspool_wire::control::{
    AdminCommandResponse, Authentication, AuthenticationResponse, Body, ClientLanguage, ClientType, Control, Empty,
    Negotiation, Status, StatusCategory,
};
use tickspool_wire::{ConfirmIter, Encoding, EventHeader, EventType, EventWriter};

use self::authentication::Authenticator;
pub(crate) use self::context::Context;
use self::handles::{Action, Handles, Permissions};
use self::handshake::Identity;
use self::liveness::{HANDSHAKE_TIME_MAX, Liveness, MISSED_HEARTBEATS_MAX, Silence};
use self::puts::Puts;
use self::receive_buffer::ReceiveBuffer;
use self::routes::Routes;
use self::send_buffer::SendBuffer;
use crate::access::{Login, NewClient};
use crate::message::ToNode;

/// Reading pauses while more than this of ACKs and answers is unsent. PUSHes do not count: only confirms end those.
const ANSWER_BYTES_MAX: usize = 4 << 20;
/// The most queues that a description of a client names.
const LISTED_QUEUES_MAX: usize = 10;

enum Phase {
    /// The client has not said who it is.
    Handshake,
    Client,
    /// An admin session, with the id of the command in progress. The node carries out its commands one at a time.
    Admin {
        running: Option<i32>,
    },
    /// The client has asked to disconnect, and this many partitions have yet to detach it.
    Leaving {
        request: i32,
        partitions: usize,
    },
    /// Its request to disconnect has been answered, and it is expected to close the socket.
    Left,
    /// The broker is ending the session. The client gets the ACKs that it is owed, and then this reason.
    Refused(Option<Status>),
    Over,
}

/// A connection moves to the shard of the first queue that it opens.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Placement {
    /// It has opened no queue.
    Undecided,
    /// Its first open is at the catalog. Parsing waits, so that nothing is sent under an id that may change.
    Resolving,
    MovingTo(ShardId),
    Final,
}

pub(crate) struct Session {
    phase: Phase,
    placement: Placement,
    new_client: NewClient,
    identity: Identity,
    authenticator: Authenticator,
    liveness: Liveness,
    /// False for an admin session, and for the Java SDK, which a heartbeat would hang.
    takes_heartbeats: bool,
    input: ReceiveBuffer,
    /// The rest of a PUT event, which waits for the next turn.
    unread_puts: Option<Bytes>,
    output: SendBuffer,
    handles: Handles,
    routes: Routes,
    puts: Puts,
}

impl Session {
    pub(crate) fn new(new_client: NewClient) -> Self {
        Self {
            phase: Phase::Handshake,
            placement: Placement::Undecided,
            identity: Identity::new(new_client.address),
            authenticator: Authenticator::new(Rights::clone(&new_client.anonymous)),
            new_client,
            liveness: Liveness::default(),
            takes_heartbeats: false,
            input: ReceiveBuffer::new(),
            unread_puts: None,
            output: SendBuffer::default(),
            handles: Handles::default(),
            routes: Routes::default(),
            puts: Puts::default(),
        }
    }

    /// Gives the session its id on a shard. If it has moved there, it goes on with the open that brought it.
    pub(crate) fn arrive(&mut self, id: ClientId, context: &mut Context) {
        self.identity.id = id;
        if let Some(user) = self.new_client.certified_user.take() {
            self.authenticator.begin_with_certificate(user.clone());
            context.for_node.push_back(ToNode::Authenticate { session: id.number, user, password: None });
        }
        if self.moving_to().is_some() {
            self.placement = Placement::Final;
            self.follow_users(context);
        }
    }

    pub(crate) fn moving_to(&self) -> Option<ShardId> {
        if let Placement::MovingTo(shard) = self.placement { Some(shard) } else { None }
    }

    pub(crate) fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over) || (matches!(self.phase, Phase::Refused(None)) && !self.has_output())
    }

    pub(crate) fn wants_input(&self) -> bool {
        !matches!(self.phase, Phase::Refused(_) | Phase::Over)
            && !self.awaits_broker()
            && self.output.answer_bytes() < ANSWER_BYTES_MAX
    }

    /// Whether reading is paused through no fault of the client's. None of these waits for anything from the client.
    fn awaits_broker(&self) -> bool {
        matches!(self.placement, Placement::Resolving | Placement::MovingTo(_))
            || matches!(self.phase, Phase::Admin { running: Some(_) })
            || self.authenticator.is_pending()
            || !self.puts.has_credit()
            || self.handles.has_too_many_requests()
            || self.routes.has_too_many_unsettled()
    }

    fn is_served(&self) -> bool {
        matches!(self.phase, Phase::Client | Phase::Admin { .. })
    }

    pub(crate) fn has_unparsed_event(&self) -> bool {
        self.unread_puts.is_some() || self.input.has_event()
    }

    /// What it holds of an event that has not all come.
    pub(crate) fn partial_event_bytes(&self) -> usize {
        if self.has_unparsed_event() { 0 } else { self.input.len() }
    }

    /// Ends the session's share of this turn, and returns how many bytes were expanded in it.
    pub(crate) fn end_turn(&mut self) -> usize {
        self.puts.end_turn()
    }

    /// Where to read into, and how much.
    pub(crate) fn input_buffer(&mut self) -> (&mut BytesMut, usize) {
        self.input.space()
    }

    pub(crate) fn received(&mut self, count: usize, context: &mut Context) {
        self.input.received(count);
        if self.is_served() {
            self.liveness.heard();
        }
        self.parse_input(context);
    }

    pub(crate) fn parse_input(&mut self, context: &mut Context) {
        while self.wants_input() && !self.puts.has_had_its_turn() {
            if let Some(rest) = self.unread_puts.take() {
                self.take_puts(&rest, context);
                continue;
            }
            match self.input.take_event() {
                Ok(None) => return,
                Ok(Some((header, body))) => self.take_event(header, body, context),
                Err(_) if matches!(self.phase, Phase::Handshake) && self.input.starts_like_tls() => {
                    self.refuse("it speaks TLS, and this port does not; TLS is at --tls-listen", context);
                }
                Err(error) => self.refuse(error, context),
            }
        }
    }

    fn take_event(&mut self, header: EventHeader, body: Bytes, context: &mut Context) {
        match (&self.phase, header.event_type) {
            (Phase::Client, EventType::Put) => self.take_puts(&body, context),
            (Phase::Client, EventType::Confirm) => self.take_confirms(body, ClientRequest::Confirm, context),
            (Phase::Client, EventType::Reject) if self.identity.profile.features.reject => {
                self.take_confirms(body, ClientRequest::Reject, context);
            }
            (Phase::Handshake | Phase::Client | Phase::Admin { .. }, EventType::Authentication) => {
                self.authenticate(&body, header.encoding, context);
            }
            (Phase::Handshake, EventType::Control) => self.shake_hands(&body, header.encoding, context),
            // There is no answer, as the Java SDK can send a PUT ahead of its identity and would take a refusal as final.
            (Phase::Handshake, _) => {
                self.close(
                    Code::ProtocolError,
                    "an event came before the client's identity; the connection is closed",
                    context,
                );
            }
            (Phase::Client | Phase::Admin { .. }, EventType::Control) => {
                match Control::decode(&body, header.encoding) {
                    Ok(Control { id: Some(id), body }) => self.take_request(id, body, context),
                    Ok(_) => {}
                    Err(error) => self.refuse(error, context),
                }
            }
            (_, EventType::HeartbeatRequest) => self.output.write(EventWriter::heartbeat_response),
            _ => {}
        }
    }

    fn shake_hands(&mut self, body: &[u8], encoding: Encoding, context: &mut Context) {
        self.identity.encoding = encoding;
        let stated = match Negotiation::decode(body, encoding) {
            Ok(Negotiation::ClientIdentity(stated)) => stated,
            Ok(_) => return self.refuse("the first event must be the client's identity", context),
            Err(error) => return self.refuse(error, context),
        };
        self.identity.learn(&stated, context);
        if let Some(reason) = self.authenticator.certificate_refusal() {
            self.identity.log(Notice::warning, Code::AuthenticationFailed, &reason, context);
            return self.end_with(Status::new(StatusCategory::Refused, -1, reason), false, context);
        }
        let is_java = stated.sdk_language == ClientLanguage::Java;
        // An operator must be able to look into a broker whose clients have taken every place.
        let is_operator = stated.client_type == ClientType::Admin && !self.authenticator.rights().admin.is_empty();
        if let Some(limit) = self.new_client.is_beyond.filter(|_| !is_operator) {
            let reason = format!(
                "the limit is {limit} connections; close some, or raise --max-connections and the broker's limit on \
                 open files"
            );
            self.turn_away(&reason, context);
            // The Java SDK takes a refused identity as final, and tries again only if the connection just ends.
            if is_java {
                self.connection_lost(context);
            }
            return;
        }
        context.count_session(format!("{}@{}", self.process(), self.new_client.address.host()));
        self.phase = match stated.client_type {
            ClientType::Client => Phase::Client,
            ClientType::Admin => Phase::Admin { running: None },
            ClientType::Broker | ClientType::Unknown => {
                return self
                    .refuse("only clients and admin sessions are served, not proxies or other brokers", context);
            }
        };
        self.takes_heartbeats = stated.client_type == ClientType::Client && !is_java;
        if is_java {
            self.puts.withhold_nacks();
        }
        if stated.guid_info.client_id.is_empty() {
            self.puts.make_guids();
        }
        self.liveness.heard();
        self.output.control(&self.identity.answer(Status::default(), context), self.identity.encoding);
    }

    fn authenticate(&mut self, body: &[u8], encoding: Encoding, context: &mut Context) {
        let request = match Authentication::decode(body, encoding) {
            Ok(Authentication::Request(request)) => request,
            Ok(_) => return self.refuse("an authentication event must be a request", context),
            Err(error) => return self.refuse(error, context),
        };
        match self.authenticator.begin(request, encoding, matches!(self.phase, Phase::Handshake)) {
            Ok(Some((user, password))) => {
                let (session, password) = (self.identity.id.number, Some(password));
                context.for_node.push_back(ToNode::Authenticate { session, user, password });
            }
            outcome => self.answer_authentication(outcome.err(), encoding, context),
        }
    }

    /// The node has checked the password, or the user of the certificate.
    pub(crate) fn authenticated(&mut self, outcome: Result<Login, &str>, context: &mut Context) {
        let refusal = outcome.as_ref().err().copied();
        if let Some(encoding) = self.authenticator.finish(outcome.ok()) {
            self.answer_authentication(refusal, encoding, context);
        }
        self.follow_users(context);
    }

    fn answer_authentication(&mut self, refusal: Option<&str>, encoding: Encoding, context: &mut Context) {
        if let Some(reason) = refusal {
            let user = self.authenticator.user().map(|user| format!("as {user:?}: ")).unwrap_or_default();
            self.identity.log(Notice::warning, Code::AuthenticationFailed, &format!("{user}{reason}"), context);
            self.detach(false, context);
            self.phase = Phase::Refused(None);
        }
        let status = refusal.map(|reason| Status::new(StatusCategory::Refused, -1, reason)).unwrap_or_default();
        self.output.control(&Authentication::Response(AuthenticationResponse { status, lifetime_ms: None }), encoding);
    }

    /// Takes up the rights that the user has now, and ends the session if it depends on one that is gone.
    pub(crate) fn follow_users(&mut self, context: &mut Context) {
        // A session that is moving does this on the shard where it arrives.
        if self.moving_to().is_some() {
            return;
        }
        let is_valid = self.authenticator.follow(&context.users);
        let has_rights = || self.handles.check_rights(self.authenticator.rights()).map_err(|status| status.message);
        match (is_valid.and_then(|()| has_rights()), &self.phase) {
            // An admin session stays, since the node judges each of its commands anew.
            (Err(reason), Phase::Client | Phase::Handshake) => self.disconnect(&reason, context),
            _ => self.handles.numbers().into_iter().for_each(|handle| self.work_on(handle, None, context)),
        }
    }

    fn take_puts(&mut self, body: &Bytes, context: &mut Context) {
        let partition_of = |number| self.handles.get(number).filter(|handle| handle.is_writer())?.partition();
        match self.puts.take(body, partition_of, &self.identity, &mut self.output, context) {
            Ok(rest) => self.unread_puts = rest,
            Err(error) => self.refuse(error, context),
        }
    }

    fn take_confirms(&mut self, body: Bytes, request: fn(Bytes) -> ClientRequest, context: &mut Context) {
        let records = match ConfirmIter::new(&body) {
            Ok(records) => records,
            Err(error) => return self.refuse(error, context),
        };
        let is_named = |partition| {
            let mut last = None;
            let mut handles = records.clone().map(|record| record.queue_id).filter(|&id| last.replace(id) != Some(id));
            handles.any(|id| self.handles.get(id).is_some_and(|handle| handle.partition() == Some(partition)))
        };
        for partition in self.routes.route_confirms(body.len(), is_named) {
            context.send(self.identity.id, partition, request(body.clone()));
        }
    }

    fn take_request(&mut self, id: i32, body: Body, context: &mut Context) {
        self.puts.release_withheld(&mut self.output);
        match (&self.phase, body) {
            (Phase::Admin { .. }, Body::AdminCommand(command)) => {
                self.phase = Phase::Admin { running: Some(id) };
                let (session, is_typed) = (self.identity.id.number, self.identity.profile.features.admin);
                let (text, login) = (command.command, self.authenticator.login().cloned());
                context.for_node.push_back(ToNode::Command { session, text, is_typed, login });
            }
            (Phase::Client, Body::Disconnect(_)) => {
                self.phase = Phase::Leaving { request: id, partitions: self.detach(true, context) };
                self.finish_leaving();
            }
            (Phase::Client, body) => match self.handles.push(id, body) {
                Some(Ok(handle)) => self.work_on(handle, None, context),
                Some(Err(status)) => self.answer(id, Body::Status(status)),
                None => {}
            },
            _ => {}
        }
    }

    /// The node has carried out the admin command in progress.
    pub(crate) fn finish_command(&mut self, text: &str) {
        let Phase::Admin { running } = &mut self.phase else { return };
        let Some(id) = running.take() else { return };
        let part_bytes_max = if self.identity.profile.features.admin { ANSWER_PART_BYTES_MAX } else { usize::MAX };
        let mut rest = Some(text);
        while let Some((part, after)) = rest.map(|rest| rest.split_at(rest.floor_char_boundary(part_bytes_max))) {
            self.answer(id, Body::AdminCommandResponse(AdminCommandResponse { text: part.to_owned() }));
            rest = Some(after).filter(|after| !after.is_empty());
        }
    }

    /// The node has looked for a file of the domain that an open on this handle named.
    pub(crate) fn domain_found(&mut self, handle: u32, outcome: Result<(), Status>, context: &mut Context) {
        let action = self.handles.domain_found(handle, outcome);
        self.work_on(handle, action, context);
    }

    /// Carries out `first`, and then serves the handle's requests until one has to wait.
    fn work_on(&mut self, handle: u32, mut first: Option<Action>, context: &mut Context) {
        while self.moving_to().is_none() {
            let permissions = Permissions {
                profile: self.identity.profile,
                rights: self.authenticator.rights(),
                are_rights_stale: self.authenticator.login().is_some() && !context.users.is_confirmed,
                is_draining: context.is_draining,
            };
            match first.take().or_else(|| self.handles.next_action(handle, &permissions)) {
                Some(Action::Ask(partition, request)) => {
                    if !matches!(request, ClientRequest::Resolve { .. }) {
                        self.routes.add(partition);
                    } else if self.placement == Placement::Undecided {
                        self.placement = Placement::Resolving;
                    }
                    context.send(self.identity.id, partition, request);
                }
                Some(Action::FindDomain(name)) => {
                    context.for_node.push_back(ToNode::DomainWanted(name, Some((self.identity.id.number, handle))));
                }
                Some(Action::Answer(id, body)) => {
                    if self.placement == Placement::Resolving {
                        self.placement = Placement::Undecided;
                    }
                    self.answer(id, body);
                }
                None => return,
            }
        }
    }

    pub(crate) fn take_reply(&mut self, from: PartitionId, reply: Reply, context: &mut Context) {
        match (&mut self.phase, reply) {
            (Phase::Client | Phase::Leaving { .. } | Phase::Refused(_), Reply::Acked { batch, refusals }) => {
                self.puts.answer(batch, &refusals, &self.identity, &mut self.output);
                self.finish_refusing();
            }
            (Phase::Client | Phase::Leaving { .. }, Reply::Receipts(receipts)) => {
                self.output.write(|writer| receipts.iter().for_each(|receipt| writer.receipt(receipt)));
            }
            (Phase::Client, Reply::Pushes(events)) => self.output.add_pushes(from, [events]),
            (Phase::Client, Reply::SharedPush { head, data, padding }) => {
                self.output.add_pushes(from, [head, data, padding])
            }
            (Phase::Client, Reply::Settled(bytes)) => self.routes.settled(from, bytes),
            (Phase::Client | Phase::Leaving { .. }, Reply::Evicted(reason)) => {
                // The client is not at fault, so the messages that it holds count no failed attempt.
                self.detach(true, context);
                self.close(
                    Code::ClientEvicted,
                    &format!("dropped, as it has to open its queues anew: {reason}"),
                    context,
                );
            }
            (Phase::Client, Reply::Holding(count)) => self.routes.set_drained(from, count == 0),
            (Phase::Client, Reply::NoLeader { is_led_elsewhere }) => {
                let is_long = self.liveness.note_outage(context.now);
                if self.identity.profile.features.failover {
                    self.output.write(EventWriter::no_leader);
                } else if is_long && is_led_elsewhere && self.puts.may_be_resent() {
                    let text = "closed, since this node has no leader and another node may have one";
                    self.close(Code::ClientSentAway, text, context);
                }
            }
            (
                Phase::Client,
                reply @ (Reply::Resolved { handle, .. }
                | Reply::Opened { handle, .. }
                | Reply::Retired { handle }
                | Reply::Configured { handle, .. }
                | Reply::Closed { handle }),
            ) => {
                if let (Reply::Resolved { outcome: Ok(declaration), .. }, Placement::Resolving) =
                    (&reply, self.placement)
                {
                    let owner = context.config.owner_of(declaration.address.partition);
                    self.placement =
                        if owner == context.config.shard { Placement::Final } else { Placement::MovingTo(owner) };
                }
                let action = self.handles.take_reply(handle, reply, &self.identity.profile);
                self.work_on(handle, action, context);
            }
            (Phase::Leaving { partitions, .. }, Reply::Detached) => {
                *partitions -= 1;
                self.finish_leaving();
            }
            _ => {}
        }
    }

    pub(crate) fn has_pushes(&self) -> bool {
        self.output.has_pushes()
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(crate) fn is_output_in_one_piece(&self) -> bool {
        self.output.is_one_piece()
    }

    /// Fills the front of `slices` with what is to be sent.
    pub(crate) fn output<'a, 'b>(&'a self, slices: &'b mut [IoSlice<'a>]) -> &'b [IoSlice<'a>] {
        self.output.slices(slices)
    }

    pub(crate) fn sent(&mut self, bytes: usize, context: &mut Context) {
        self.output.advance(bytes, |partition, bytes| {
            if let Some(credit) = self.routes.pushes_sent(partition, bytes) {
                context.send(self.identity.id, partition, ClientRequest::Credit(credit));
            }
        });
    }

    /// Nothing more can be written, though there may be more to read.
    pub(crate) fn output_lost(&mut self) {
        self.output = SendBuffer::default();
    }

    pub(crate) fn connection_lost(&mut self, context: &mut Context) {
        self.detach(self.liveness.is_node_at_fault(context.thawed_at, context.now), context);
        self.phase = Phase::Over;
        self.output_lost();
    }

    /// Something beneath the protocol is wrong with what the client has sent, so nothing more can pass either way.
    pub(crate) fn transport_failed(&mut self, cause: &impl Display, context: &mut Context) {
        self.close(Code::ProtocolError, &format!("{cause}; the connection is closed"), context);
    }

    /// Has its partitions stop pushing. Returns whether all have said that the client holds nothing.
    pub(crate) fn drain(&self, context: &mut Context) -> bool {
        self.routes.undrained().for_each(|partition| context.send(self.identity.id, partition, ClientRequest::Quiesce));
        self.routes.undrained().next().is_none()
    }

    /// Call once in each heartbeat interval. `is_unreachable` asks TCP whether the client's machine has answered nothing
    /// for so long, which is all that can be known of a client that takes no heartbeats.
    pub(crate) fn check_heartbeat(&mut self, is_unreachable: impl FnOnce(Duration) -> bool, context: &mut Context) {
        self.release_memory(context);
        let interval = context.config.heartbeat_interval;
        if matches!(self.phase, Phase::Handshake) && !self.awaits_broker() {
            if self.liveness.is_handshake_overdue(interval) {
                let text = format!("the limit is {HANDSHAKE_TIME_MAX:?} for a client to say who it is");
                self.close(Code::LimitReached, &text, context);
            }
            return;
        }
        let (silence, is_unwatched) =
            (interval * MISSED_HEARTBEATS_MAX.into(), self.is_served() && !self.takes_heartbeats);
        let verdict = if is_unwatched && is_unreachable(silence) {
            Silence::Drop
        } else if is_unwatched || self.awaits_broker() {
            return self.liveness.heard();
        } else {
            self.liveness.end_interval()
        };
        match verdict {
            Silence::Drop => {
                self.close(Code::ClientSilent, &format!("dropped after {silence:?} without a sign of life"), context)
            }
            Silence::RequestHeartbeat if self.is_served() => self.output.write(EventWriter::heartbeat_request),
            _ => {}
        }
    }

    /// Whether the client could take what happens next for silence: we have stopped reading, so its heartbeats go
    /// unanswered, or we have just read something that gets no answer, and its heartbeats may be far behind that.
    #[inline]
    pub(crate) fn needs_sign_of_life(&self, has_read: bool) -> bool {
        self.identity.profile.features.failover && ((has_read && !self.has_output()) || self.awaits_broker())
    }

    /// Sends a heartbeat response that the client has not asked for, unless other output is waiting.
    pub(crate) fn give_sign_of_life(&mut self) {
        if self.is_served() && !self.has_output() {
            self.output.write(EventWriter::heartbeat_response);
        }
    }

    /// `None` unless it is a client that is being served.
    pub(crate) fn describe(&self, context: &Context) -> Option<ClientInfo> {
        matches!(self.phase, Phase::Client).then(|| ClientInfo {
            node: context.config.node,
            address: self.identity.address,
            process: self.process().to_owned(),
            pid: self.identity.profile.pid,
            user: self.authenticator.user().cloned(),
            connected_seconds: context.now.saturating_sub(self.identity.since) / 1_000_000_000,
            queue_count: self.handles.open_queues().count(),
            queues: self.handles.open_queues().take(LISTED_QUEUES_MAX).map(ToString::to_string).collect(),
        })
    }

    fn process(&self) -> &str {
        self.identity.process.as_deref().unwrap_or_default()
    }

    /// Frees the buffers that are not in use, so that an idle connection costs little.
    fn release_memory(&mut self, context: &mut Context) {
        context.transcoder.release();
        self.input.release_memory();
        self.puts.release_memory();
        if self.output.is_empty() {
            self.output = SendBuffer::default();
        }
    }

    fn answer(&mut self, id: i32, body: Body) {
        self.output.control(&Control::new(id, body), self.identity.encoding);
    }

    /// Leaves every queue, and returns how many partitions were told.
    fn detach(&mut self, orderly: bool, context: &mut Context) -> usize {
        (self.handles, self.unread_puts) = Default::default();
        let partitions = self.routes.take_all();
        let count = partitions.len();
        partitions.for_each(|partition| context.send(self.identity.id, partition, ClientRequest::Detach { orderly }));
        count
    }

    fn finish_leaving(&mut self) {
        if let Phase::Leaving { request, partitions: 0 } = self.phase {
            self.answer(request, Body::DisconnectResponse(Empty {}));
            self.phase = Phase::Left;
        }
    }

    /// Ends the session at once, with a warning in the broker's log and no word to the client.
    fn close(&mut self, code: Code, reason: &str, context: &mut Context) {
        self.identity.log(Notice::warning, code, reason, context);
        self.connection_lost(context);
    }

    /// Ends a session whose bytes can no longer be trusted.
    fn refuse(&mut self, cause: impl Display, context: &mut Context) {
        let text = format!("{cause}; the connection is closed, so check that the client speaks the BlazingMQ protocol");
        self.identity.log(Notice::warning, Code::ProtocolError, &text, context);
        self.end_with(Status::new(StatusCategory::InvalidArgument, -1, text), false, context);
    }

    /// Ends a session that has reached a limit.
    pub(crate) fn turn_away(&mut self, reason: &str, context: &mut Context) {
        self.identity.log(Notice::warning, Code::LimitReached, reason, context);
        self.end_with(Status::new(StatusCategory::Refused, -1, reason), false, context);
    }

    /// Ends a session through no fault of its client's, so the messages that it holds count no failed attempt.
    pub(crate) fn disconnect(&mut self, reason: &str, context: &mut Context) {
        self.identity.log(Notice::info, Code::ClientDisconnected, reason, context);
        self.end_with(Status::new(StatusCategory::Refused, -1, reason), true, context);
    }

    fn end_with(&mut self, status: Status, is_orderly: bool, context: &mut Context) {
        self.input = ReceiveBuffer::new();
        if matches!(self.phase, Phase::Handshake) {
            self.phase = Phase::Refused(None);
            return self.output.control(&self.identity.answer(status, context), self.identity.encoding);
        }
        self.puts.release_withheld(&mut self.output);
        self.detach(is_orderly, context);
        self.phase = Phase::Refused(Some(status));
        self.finish_refusing();
    }

    fn finish_refusing(&mut self) {
        if let Phase::Refused(reason) = &mut self.phase
            && let Some(status) = reason.take_if(|_| self.puts.are_all_answered())
        {
            self.output.control(&Control { id: None, body: Body::Status(status) }, self.identity.encoding);
        }
    }
}
