//! Forwards the requests of a member's sessions to the partition's leader, and repeats them to each new leader.
//!
//! A leader's clients, consumers and deliveries end with its term. The relay remembers what its own clients have
//! attached to and which of their requests have no answer yet, and sends all that to each new leader. Sessions see
//! only a pause. PUTs are repeated in order, and the leader knows by their GUIDs which of them it already has.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use tickspool_core::{
    ClientId, ClientRequest, Declaration, Domain, Generation, PartitionId, Profile, Reader, ReaderPosition, Refusals,
    Reply, Request, Roles, Subscription, Unresolved,
};
use tickspool_wire::admin::CommandError;
use tickspool_wire::control::{Status, StatusCategory};
use tickspool_wire::{AckCause, PutIter};

use crate::peer::message::NodeId;

/// Without a leader, a PUT is given up on once its queue could have forgotten its GUID, but never sooner than this.
const PUT_TIMEOUT_NANOS_MIN: u64 = 5_000_000_000;
/// Likewise for finding a queue. A session reads nothing until its first is found, not even the end of its stream.
const RESOLVE_TIMEOUT_NANOS: u64 = 30_000_000_000;
/// Likewise for a node's query. An election is over well within this time.
const QUERY_TIMEOUT_NANOS: u64 = 3_000_000_000;
/// A client is not told of an outage this soon after it came, since a node that has just started is still connecting.
const NEWCOMER_NANOS: u64 = 200_000_000;
/// Other partitions repeat their requests, so the oldest is dropped once this many wait for a leader.
const UNSENT_MAX: usize = 16_384;

pub(super) enum Relayed {
    ToLeader(NodeId, Generation, Request),
    ToSession(ClientId, Reply),
}

#[derive(Default)]
pub(super) struct Relay {
    partition: PartitionId,
    leader: Option<NodeId>,
    /// The highest that any leader has given. Generations rise with the term, so a deposed leader's is never accepted.
    generation: Generation,
    /// The last leader whose generation was too low to be accepted, until that leader ends it.
    passed_over: Option<(NodeId, Generation)>,
    clients: BTreeMap<ClientId, Client>,
    /// The requests that other partitions have made while there was no leader.
    unsent: VecDeque<Request>,
    /// The PUTs that it has given up on.
    pub(super) no_quorum_nacks: u64,
    pub(super) outputs: VecDeque<Relayed>,
}

#[derive(Default)]
struct Client {
    /// When its first request came.
    since: u64,
    profile: Profile,
    /// As the leader has confirmed them.
    handles: BTreeMap<u32, Attachment>,
    unanswered: VecDeque<Unanswered>,
    /// CONFIRM events that are not known to be durable, and the lengths of the REJECT events among them.
    unsettled: VecDeque<Result<Bytes, usize>>,
    /// The replies still to come for requests that the session did not make.
    own_replies: usize,
    /// Where its feeds' readers are once the next PUSHes have come.
    coming_positions: Vec<ReaderPosition>,
}

struct Attachment {
    declaration: Arc<Declaration>,
    domain: Arc<Domain>,
    is_writer: bool,
    /// Each new leader is asked again to keep the queue, since the last may have answered before its record was committed.
    keeps_queue: bool,
    readers: Vec<(Reader, Option<Vec<Subscription>>)>,
}

struct Unanswered {
    request: ClientRequest,
    since: u64,
    /// Whether a leader may have acted on it without our hearing.
    is_in_doubt: bool,
}

impl Relay {
    pub(super) fn new(partition: PartitionId) -> Self {
        Self { partition, ..Self::default() }
    }

    pub(super) fn leader(&self) -> Option<NodeId> {
        self.leader
    }

    pub(super) fn request(&mut self, request: Request, now: u64) {
        if let Request::Client(id, request) = &request {
            self.remember(*id, request, now);
        }
        match self.leader {
            Some(leader) => self.outputs.push_back(Relayed::ToLeader(leader, self.generation, request)),
            None => match request {
                // There is nobody to confirm to, so there is nothing to wait for.
                Request::Client(id, ClientRequest::Quiesce) => {
                    self.outputs.push_back(Relayed::ToSession(id, Reply::Holding(0)))
                }
                Request::Client(..) => {}
                Request::Partition(_) => {
                    self.unsent.push_back(request);
                    self.unsent.drain(..self.unsent.len().saturating_sub(UNSENT_MAX));
                }
            },
        }
    }

    pub(super) fn reply(&mut self, mut id: ClientId, reply: Reply) {
        if self.leader.is_none() || std::mem::take(&mut id.generation) != self.generation {
            return;
        }
        let reply = match self.clients.get_mut(&id) {
            Some(client) => client.take_reply(reply),
            None => Some(reply).filter(|reply| !answers_a_request(reply)),
        };
        let is_resolved = matches!(reply, Some(Reply::Resolved { .. } | Reply::Answer(_)));
        // A query, or a session that only looked up a queue's address, never detaches, so drop its entry here.
        if matches!(reply, Some(Reply::Detached)) || (is_resolved && self.clients.get(&id).is_some_and(Client::is_idle))
        {
            self.clients.remove(&id);
        }
        self.outputs.extend(reply.map(|reply| Relayed::ToSession(id, reply)));
    }

    pub(super) fn begin_generation(&mut self, leader: NodeId, generation: Generation, now: u64) {
        if generation <= self.generation {
            self.passed_over = Some((leader, generation));
            return;
        }
        (self.leader, self.passed_over) = (None, None);
        // After a long freeze the queue may have forgotten a PUT's GUID, and would store it a second time.
        self.give_up_on_overdue(now);
        (self.leader, self.generation) = (Some(leader), generation);
        for (&id, client) in &mut self.clients {
            self.outputs
                .extend(client.give_up_on_the_unrepeatable(self.partition).map(|reply| Relayed::ToSession(id, reply)));
            let to_leader = |request| Relayed::ToLeader(leader, generation, Request::Client(id, request));
            self.outputs.extend(client.repeat().into_iter().map(to_leader));
        }
        self.clients.retain(|_, client| !client.is_idle());
        self.outputs.extend(self.unsent.drain(..).map(|request| Relayed::ToLeader(leader, generation, request)));
    }

    /// The member's replica is being rebuilt. If its log had diverged, its own terms may have been higher than those of
    /// the majority, whose generations must count from now on.
    pub(super) fn forget_terms(&mut self, now: u64) {
        if self.leader.is_none() {
            self.generation = Generation::default();
            self.passed_over
                .take()
                .into_iter()
                .for_each(|(leader, generation)| self.begin_generation(leader, generation, now));
        }
    }

    pub(super) fn end_generation(&mut self, generation: Generation) {
        self.passed_over.take_if(|(_, passed_over)| *passed_over == generation);
        if generation == self.generation && self.leader.take().is_some() {
            // A broadcast PUT is answered in the turn that takes it, so those without an answer were never sent on.
            // The answer to a query waits for a commit, so a query stays in doubt.
            let unanswered = self.clients.values_mut().flat_map(|client| &mut client.unanswered);
            unanswered.for_each(|it| it.is_in_doubt &= matches!(it.request, ClientRequest::Query(_)));
        }
    }

    pub(super) fn link_lost(&mut self, node: NodeId) {
        self.leader.take_if(|leader| *leader == node);
        self.passed_over.take_if(|(leader, _)| *leader == node);
    }

    /// Tells every client that this member cannot serve it now.
    pub(super) fn tell_of_outage(&mut self, is_led_elsewhere: bool, now: u64) {
        let waiting =
            self.clients.iter().filter(|(_, client)| now >= client.since + NEWCOMER_NANOS && !client.is_idle());
        self.outputs.extend(waiting.map(|(&id, _)| Relayed::ToSession(id, Reply::NoLeader { is_led_elsewhere })));
    }

    /// Answers what has waited too long for a leader.
    pub(super) fn give_up_on_overdue(&mut self, now: u64) {
        if self.leader.is_some() {
            return;
        }
        self.clients.retain(|&id, client| {
            for overdue in std::mem::take(&mut client.unanswered) {
                match client.answer_if_overdue(&overdue, now, self.partition) {
                    Some(reply) => {
                        if let ClientRequest::Put(put) = &overdue.request {
                            self.no_quorum_nacks += PutIter::new(&put.messages).count() as u64;
                        }
                        self.outputs.push_back(Relayed::ToSession(id, reply));
                    }
                    None => client.unanswered.push_back(overdue),
                }
            }
            !client.is_idle()
        });
    }

    fn client(&mut self, id: ClientId, now: u64) -> &mut Client {
        self.clients.entry(id).or_insert_with(|| Client { since: now, ..Client::default() })
    }

    fn remember(&mut self, id: ClientId, request: &ClientRequest, now: u64) {
        match request {
            ClientRequest::Credit(_) | ClientRequest::Quiesce => {}
            ClientRequest::Detach { orderly: false } => drop(self.clients.remove(&id)),
            ClientRequest::Confirm(body) => self.client(id, now).unsettled.push_back(Ok(body.clone())),
            ClientRequest::Reject(body) => self.client(id, now).unsettled.push_back(Err(body.len())),
            _ => {
                let unanswered =
                    Unanswered { request: request.clone(), since: now, is_in_doubt: self.leader.is_some() };
                self.client(id, now).unanswered.push_back(unanswered);
            }
        }
    }
}

impl Client {
    fn is_idle(&self) -> bool {
        self.handles.is_empty() && self.unanswered.is_empty() && self.unsettled.is_empty()
    }

    /// Returns what the session should hear of it.
    fn take_reply(&mut self, reply: Reply) -> Option<Reply> {
        let is_own = self.own_replies > 0
            && matches!(reply, Reply::Opened { .. } | Reply::Configured { .. } | Reply::Retired { .. });
        if is_own {
            self.own_replies -= 1;
            return match reply {
                Reply::Opened { outcome: Err(status), .. } | Reply::Configured { outcome: Err(status), .. } => {
                    Some(Reply::Evicted(status.message))
                }
                Reply::Retired { .. } => Some(Reply::Evicted("its queue was collected".to_owned())),
                _ => None,
            };
        }
        match &reply {
            Reply::Acked { batch, .. } => {
                drop(self.answered(|it| matches!(it, ClientRequest::Put(put) if put.number == *batch))?)
            }
            Reply::Answer(_) => drop(self.answered(|request| matches!(request, ClientRequest::Query(_)))?),
            Reply::Positions(positions) => {
                self.coming_positions.clone_from(positions);
                return None;
            }
            Reply::Pushes(_) | Reply::SharedPush { .. } => self.advance_readers(),
            &Reply::KeyClaim { handle, sub_id, claim } => {
                let mut readers = self.handles.get_mut(&handle)?.readers.iter_mut();
                readers.find(|(reader, _)| reader.sub_id == sub_id)?.0.key_claim = Some(claim);
                return None;
            }
            // The session is told only of bytes that it is really owed, whatever number the leader gives.
            &Reply::Settled(claimed) => {
                let mut settled = 0;
                while let Some(body) = self.unsettled.pop_front_if(|body| length(body) <= claimed - settled) {
                    settled += length(&body);
                }
                return Some(Reply::Settled(settled));
            }
            &(Reply::Resolved { handle, .. }
            | Reply::Opened { handle, .. }
            | Reply::Retired { handle }
            | Reply::Configured { handle, .. }
            | Reply::Closed { handle }) => {
                // A session has one such request at a time for each handle.
                let request = self.answered(|request| handle_of(request) == Some(handle) && fits(request, &reply))?;
                self.record(request, &reply);
            }
            _ => {}
        }
        Some(reply)
    }

    fn advance_readers(&mut self) {
        for ReaderPosition { handle, sub_id, after, newest_conflated, values_held } in self.coming_positions.drain(..) {
            let mut readers = self.handles.get_mut(&handle).into_iter().flat_map(|it| &mut it.readers);
            if let Some((reader, _)) = readers.find(|(reader, _)| reader.sub_id == sub_id) {
                reader.values_held = values_held;
                let request = reader.feed.get_or_insert_default();
                (request.resumes_after, request.newest_conflated) = (after, newest_conflated);
            }
        }
    }

    fn answered(&mut self, is_it: impl Fn(&ClientRequest) -> bool) -> Option<ClientRequest> {
        let position = self.unanswered.iter().position(|unanswered| is_it(&unanswered.request))?;
        self.unanswered.remove(position).map(|unanswered| unanswered.request)
    }

    fn record(&mut self, request: ClientRequest, reply: &Reply) {
        match (request, reply) {
            (
                ClientRequest::Open { handle, declaration, profile, roles },
                Reply::Opened { outcome: Ok(domain), placed, .. },
            ) => {
                self.profile = profile;
                let new = || Attachment {
                    declaration,
                    domain: Arc::clone(domain),
                    is_writer: false,
                    keeps_queue: false,
                    readers: Vec::new(),
                };
                let attachment = self.handles.entry(handle).or_insert_with(new);
                attachment.is_writer |= roles.writer;
                attachment.keeps_queue |= roles.keeps_queue;
                attachment.readers.extend(roles.reader.map(|mut reader| {
                    placed.iter().for_each(|placed| placed.pin(reader.feed.get_or_insert_default()));
                    (reader, None)
                }));
            }
            (ClientRequest::Configure { handle, sub_id, subscriptions }, Reply::Configured { outcome: Ok(()), .. }) => {
                let mut readers = self.handles.get_mut(&handle).into_iter().flat_map(|it| &mut it.readers);
                if let Some((_, known)) = readers.find(|(reader, _)| reader.sub_id == sub_id) {
                    *known = Some(subscriptions);
                }
            }
            (ClientRequest::Close { handle, roles }, _) => {
                let Some(attachment) = self.handles.get_mut(&handle) else { return };
                attachment.is_writer &= !roles.writer;
                attachment
                    .readers
                    .retain(|(reader, _)| Some(reader.sub_id) != roles.reader.as_ref().map(|it| it.sub_id));
                if !attachment.is_writer && attachment.readers.is_empty() {
                    self.handles.remove(&handle);
                }
            }
            _ => {}
        }
    }

    /// A broadcast message that is not stored and may have gone out must not go out twice, so its producer is told that its fate is
    /// unknown. A reject needs no repeating, since the new leader delivers the message again.
    fn give_up_on_the_unrepeatable(&mut self, partition: PartitionId) -> impl Iterator<Item = Reply> + use<> {
        let mut replies = Vec::new();
        self.unanswered.retain(|unanswered| match &unanswered.request {
            ClientRequest::Put(put)
                if unanswered.is_in_doubt
                    && self.handles.get(&put.handle).is_some_and(|it| it.domain.settings.is_transient()) =>
            {
                replies.push(Reply::Acked { batch: put.number, refusals: Refusals::all(AckCause::NoLeader) });
                false
            }
            ClientRequest::Query(query) if unanswered.is_in_doubt && !query.is_repeatable() => {
                replies.push(Reply::Answer(Err(CommandError::NoAnswer(partition))));
                false
            }
            _ => true,
        });
        self.unsettled.retain(|body| body.as_ref().map_err(|&bytes| replies.push(Reply::Settled(bytes))).is_ok());
        replies.into_iter()
    }

    /// The requests that bring a new leader up to date with the client. Confirms go before subscriptions, or their
    /// messages would be pushed again first.
    fn repeat(&mut self) -> Vec<ClientRequest> {
        self.coming_positions.clear();
        let (mut requests, mut configures) = (Vec::new(), Vec::new());
        for (&handle, attachment) in &self.handles {
            let open = |roles| {
                let declaration = Arc::clone(&attachment.declaration);
                ClientRequest::Open {
                    handle,
                    declaration,
                    profile: self.profile,
                    roles: Box::new(Roles { keeps_queue: attachment.keeps_queue, is_repeated: true, ..roles }),
                }
            };
            requests.extend(attachment.is_writer.then(|| open(Roles { writer: true, ..Roles::default() })));
            for (reader, subscriptions) in &attachment.readers {
                requests.push(open(Roles { reader: Some(reader.clone()), ..Roles::default() }));
                let configure =
                    |subscriptions| ClientRequest::Configure { handle, sub_id: reader.sub_id, subscriptions };
                configures.extend(subscriptions.clone().map(configure));
            }
        }
        self.own_replies = requests.len() + configures.len();
        requests.extend(self.unsettled.iter().flatten().cloned().map(ClientRequest::Confirm));
        requests.append(&mut configures);
        for unanswered in &mut self.unanswered {
            unanswered.is_in_doubt = true;
            requests.push(unanswered.request.clone());
        }
        requests
    }

    fn answer_if_overdue(&self, unanswered: &Unanswered, now: u64, partition: PartitionId) -> Option<Reply> {
        let waited = now - unanswered.since;
        match &unanswered.request {
            ClientRequest::Query(_) if waited >= QUERY_TIMEOUT_NANOS => {
                let error = if unanswered.is_in_doubt { CommandError::NoAnswer } else { CommandError::NoLeader };
                Some(Reply::Answer(Err(error(partition))))
            }
            ClientRequest::Put(put) => {
                let remembered_ms = self.handles.get(&put.handle)?.domain.settings.deduplication_ms;
                let is_overdue = waited >= PUT_TIMEOUT_NANOS_MIN.max(u64::from(remembered_ms) * 1_000_000);
                is_overdue.then(|| Reply::Acked { batch: put.number, refusals: Refusals::all(AckCause::NoLeader) })
            }
            &ClientRequest::Resolve { handle, .. } if waited >= RESOLVE_TIMEOUT_NANOS => {
                let status =
                    Status::new(StatusCategory::NotReady, -1, "this node cannot reach a majority of its cluster");
                Some(Reply::Resolved { handle, outcome: Err(Unresolved::Refused(status)) })
            }
            _ => None,
        }
    }
}

fn length(body: &Result<Bytes, usize>) -> usize {
    body.as_ref().map_or_else(|&bytes| bytes, Bytes::len)
}

/// Whether a session would take the reply for the answer to something that it has asked.
fn answers_a_request(reply: &Reply) -> bool {
    matches!(
        reply,
        Reply::Resolved { .. }
            | Reply::Opened { .. }
            | Reply::Retired { .. }
            | Reply::Configured { .. }
            | Reply::Closed { .. }
            | Reply::Acked { .. }
            | Reply::Settled(_)
    )
}

/// Whether a reply about a handle is of the kind that the request calls for.
fn fits(request: &ClientRequest, reply: &Reply) -> bool {
    matches!(
        (request, reply),
        (ClientRequest::Resolve { .. }, Reply::Resolved { .. })
            | (ClientRequest::Open { .. }, Reply::Opened { .. } | Reply::Retired { .. })
            | (ClientRequest::Configure { .. }, Reply::Configured { .. })
            | (ClientRequest::Close { .. }, Reply::Closed { .. })
    )
}

fn handle_of(request: &ClientRequest) -> Option<u32> {
    match *request {
        ClientRequest::Resolve { handle, .. }
        | ClientRequest::Open { handle, .. }
        | ClientRequest::Configure { handle, .. }
        | ClientRequest::Close { handle, .. } => Some(handle),
        _ => None,
    }
}
