//! A shard's turn: take what has come, let sessions and partitions act, and pass on what they give.

mod connections;
mod links;
mod partial_events;
mod turns;

use tickspool_core::query::{NodeQuestion, QueryAnswer};
use tickspool_core::{ClientId, ClientRequest, Code, Notice, Output, PartitionId, Reply, Request, ShardId};
use tickspool_journal::{DiskRequest, DiskResult, RequestId};
use tickspool_wire::admin::{ClientInfo, ShardSample};

use self::connections::Connections;
use self::links::Links;
use self::turns::Turns;
use crate::config::{Now, ShardConfig};
use crate::connection::Connection;
use crate::message::{FromNode, ShardQuery, ToNode};
use crate::network::Network;
use crate::partition::{Outgoing, Partition, PartitionPlan};
use crate::peer::message::NodeId;
use crate::peer::{Channel, PeerEvent, Peers};
use crate::session::{Context, Session};
use crate::wiring::{ShardLinks, ShardMessage};

/// A turn stops reading sockets after this many bytes, so that busy producers cannot hold back ACKs and PUSHes.
const TURN_READ_BYTES_MAX: usize = 1 << 20;
/// How soon to try again when a ring is full.
const OVERFLOW_RETRY_NANOS: u64 = 50_000;
/// How often a shard that is stopping asks what its clients still hold.
const DRAIN_POLL_NANOS: u64 = 10_000_000;
/// A member with peers takes a turn at least every 25 ms, so a gap of this length means that it was frozen. Its clients
/// may leave it after 250 ms.
const FROZEN_NANOS: u64 = 200_000_000;
/// Marks the number of a client that is really one of the node's queries.
const FROM_NODE: u64 = 1 << 63;

/// Whom a shard has sent something, and who may be asleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// The node.
    Node,
    /// Another shard of the same member.
    Shard(ShardId),
    /// The shard that holds this partition in another member of the process.
    Replica(NodeId, PartitionId),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Recovering,
    Serving,
    ClosingReplicas,
    Retiring,
    Stopping,
    Stopped,
}

/// One core's work.
///
/// Report what has happened with [`socket_ready`](Self::socket_ready) and [`disk_done`](Self::disk_done). Then call
/// [`take_input`](Self::take_input) and [`give_output`](Self::give_output). Start what [`poll_disk`](Self::poll_disk)
/// yields after those, and between them too if it [is urgent](Self::has_urgent_disk_work). Come back at the
/// [`deadline`](Self::deadline), or as soon as a socket, the disk or a link has something.
pub struct Shard<Socket> {
    phase: Phase,
    context: Context,
    links: Links<Socket>,
    peers: Peers<Socket>,
    /// Partition `p` is at `p / shard_count`.
    partitions: Vec<Partition>,
    connections: Connections<Socket>,
    drain_due: Option<u64>,
    turns: Turns,
    has_released_files: bool,
}

impl<Socket> Shard<Socket> {
    /// Starts to recover the partitions in `plans`, which are those that the shard owns, in order.
    pub fn new(config: ShardConfig, plans: Vec<PartitionPlan>, mut links: ShardLinks<Socket>, now: Now) -> Self {
        Self {
            phase: Phase::Recovering,
            context: Context::new(config, now.monotonic),
            peers: Peers::new(std::mem::take(&mut links.replicas)),
            links: Links::new(links),
            partitions: plans.into_iter().map(|plan| Partition::new(plan, config, now)).collect(),
            connections: Connections::new(now.monotonic),
            drain_due: None,
            turns: Turns::default(),
            has_released_files: false,
        }
    }

    /// A socket has become readable or writable, or its other end has closed.
    pub fn socket_ready(&mut self, token: u64, is_readable: bool, is_writable: bool, has_hung_up: bool) {
        if !self.connections.with(token, |connection| connection.socket_ready(is_readable, is_writable, has_hung_up)) {
            self.peers.socket_ready(token, is_readable, is_writable, has_hung_up);
        }
    }

    /// A request from [`poll_disk`](Self::poll_disk) has finished.
    pub fn disk_done(&mut self, partition: PartitionId, id: RequestId, result: DiskResult) {
        self.partition(partition).disk_done(id, result);
    }

    /// The first half of a turn: reads links and sockets, and logs what the partitions decide.
    pub fn take_input(&mut self, network: &mut impl Network<Socket = Socket>, now: Now) {
        let last_turn = std::mem::replace(&mut self.context.now, now.monotonic);
        if self.context.config.has_peers && now.monotonic.saturating_sub(last_turn) >= FROZEN_NANOS {
            self.context.thawed_at = Some(now.monotonic);
        }
        self.partitions.iter_mut().for_each(|partition| partition.begin_turn(now));
        self.receive_from_node(network);
        self.receive_from_siblings(network);
        if !self.peers.is_empty() {
            self.receive_from_peers(network);
        }
        self.read_sockets(network);
        self.connections.run_timers(network, &mut self.context);
        if self.drain_due.is_some_and(|due| due <= now.monotonic) {
            self.drain();
        }
        self.route_requests();
        self.partitions.iter_mut().for_each(Partition::write_log);
    }

    /// Whether the disk should get its work before the turn's output is given. Otherwise that can follow the output.
    pub fn has_urgent_disk_work(&self) -> bool {
        self.partitions.iter().any(Partition::has_urgent_disk_work)
    }

    /// The next operation on a partition's directory.
    pub fn poll_disk(&mut self) -> Option<(PartitionId, DiskRequest)> {
        self.partitions.iter_mut().find_map(|partition| Some((partition.id(), partition.poll_disk()?)))
    }

    /// The second half of a turn: delivers, and writes sockets and links. It calls `wake` for each thread that
    /// has been sent something.
    pub fn give_output(&mut self, network: &mut impl Network<Socket = Socket>, mut wake: impl FnMut(Wake)) {
        for index in 0..self.partitions.len() {
            self.partitions[index].deliver();
            let from = self.partitions[index].id();
            while let Some(outgoing) = self.partitions[index].poll_output() {
                match outgoing {
                    Outgoing::Local(output) => self.route_output(from, output),
                    Outgoing::Peer(node, message) => self.peers.send(from, node, message),
                    Outgoing::Failed(error) => self.links.send_to_node(ToNode::Failed(from, error)),
                    Outgoing::Report(report) => self.links.send_to_node(ToNode::Report(from, report)),
                    Outgoing::PeerLost(channel, cause) => self.links.send_to_node(ToNode::PeerLost(channel, cause)),
                }
            }
        }
        if !self.peers.is_empty() {
            self.peers.flush(network, |node, partition| wake(Wake::Replica(node, partition)));
        }
        if self.phase == Phase::Stopping {
            // The leaders then give this member's messages to other consumers, without waiting for its journals.
            self.peers.close_client_lanes();
        }
        self.connections.write_all(network, &mut self.context, |shard, connection| {
            self.links.send_to_shard(shard, ShardMessage::Move(Box::new(connection)));
        });
        self.route_requests();
        self.report_phase();
        self.links.flush(|shard| wake(shard.map_or(Wake::Node, Wake::Shard)));
    }

    /// The turn is over. The time is used only to measure how long the turn took.
    pub fn end_turn(&mut self, monotonic: u64) {
        self.turns.record(self.context.now, monotonic);
    }

    /// When the next turn is due, on the monotonic clock, if nothing happens first.
    pub fn deadline(&self) -> u64 {
        if self.connections.has_work() {
            return self.context.now;
        }
        let has_overflow = self.links.has_overflow() || self.peers.has_overflow();
        let retry = has_overflow.then_some(self.context.now + OVERFLOW_RETRY_NANOS);
        self.partitions
            .iter()
            .map(Partition::deadline)
            .chain(retry)
            .chain(self.drain_due)
            .chain(self.peers.deadline())
            .fold(self.connections.next_timer(), u64::min)
    }

    /// Whether a link holds something for this shard.
    pub fn has_mail(&self) -> bool {
        self.links.has_mail() || self.peers.has_mail()
    }

    /// Whether its replicas have closed since the last call. Their files must be closed before the next turn, which may
    /// find others under the same names.
    pub fn take_file_release(&mut self) -> bool {
        std::mem::take(&mut self.has_released_files)
    }

    /// Whether it has stopped, and the node has been told.
    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Stopped && !self.links.has_overflow_for_node()
    }

    fn partition(&mut self, id: PartitionId) -> &mut Partition {
        &mut self.partitions[usize::from(id.0 / self.context.config.shard_count)]
    }

    fn receive_from_peers(&mut self, network: &mut impl Network<Socket = Socket>) {
        self.peers.receive(network, self.context.now);
        while let Some(event) = self.peers.poll_event() {
            match event {
                PeerEvent::Message(partition, node, message) => self.partition(partition).receive(node, message),
                PeerEvent::Opened(Channel { partition, node, lane }) => {
                    self.partition(partition).lane_changed(node, lane, true)
                }
                PeerEvent::Closed(channel, cause) => {
                    self.partition(channel.partition).lane_changed(channel.node, channel.lane, false);
                    cause
                        .into_iter()
                        .for_each(|cause| self.links.send_to_node(ToNode::PeerLost(channel, cause.to_string())));
                }
            }
        }
    }

    fn receive_from_siblings(&mut self, network: &mut impl Network<Socket = Socket>) {
        for shard in (0..self.context.config.shard_count).map(ShardId) {
            // Only what is there now, or a busy sibling could keep this turn going for ever.
            for _ in 0..self.links.waiting_from(shard) {
                match self.links.receive_from(shard) {
                    Some(ShardMessage::Request(to, request)) => self.partition(to).handle(request),
                    Some(ShardMessage::Reply(number, from, reply)) => self.take_reply(number, from, reply),
                    Some(ShardMessage::Move(connection)) => self.adopt(network, connection.socket, connection.session),
                    None => break,
                }
            }
        }
    }

    fn receive_from_node(&mut self, network: &mut impl Network<Socket = Socket>) {
        while let Some(message) = self.links.receive_from_node() {
            match message {
                FromNode::Accept(socket, new_client) => self.adopt(network, socket, Session::new(new_client)),
                FromNode::DomainFound((number, handle), outcome) => {
                    self.with_session(number, |session, context| session.domain_found(handle, outcome, context))
                }
                FromNode::Users(users) => {
                    self.context.users = users;
                    self.connections.with_each(|connection| connection.session.follow_users(&mut self.context));
                }
                FromNode::CommandDone(number, text) => {
                    self.with_session(number, |session, _| session.finish_command(&text))
                }
                FromNode::Authenticated(number, outcome) => {
                    self.with_session(number, |session, context| session.authenticated(outcome, context))
                }
                FromNode::Query(number, query) => self.answer_node(number, query),
                _ if matches!(self.phase, Phase::Stopping | Phase::Stopped) => {}
                FromNode::Peer(channel, mut socket) => match self.connections.watch(network, &mut socket) {
                    Ok(token) => self.peers.add(channel, token, socket),
                    Err(error) => self.links.send_to_node(ToNode::PeerLost(channel, error.to_string())),
                },
                FromNode::ChangeMembership { node, is_member } => {
                    self.partitions.iter_mut().for_each(|partition| partition.change_membership(node, is_member));
                }
                FromNode::CloseReplicas => self.enter(Phase::ClosingReplicas, Partition::close),
                FromNode::OpenReplicas(plans) => {
                    self.phase = Phase::Recovering;
                    self.partitions.iter_mut().zip(plans).for_each(|(partition, plan)| partition.open(plan));
                }
                FromNode::Drain => (self.drain_due, self.context.is_draining) = (Some(0), true),
                FromNode::Retire => self.enter(Phase::Retiring, Partition::retire),
                // The partitions are not told that the sessions end, so no consumer is counted as having failed.
                FromNode::Stop => {
                    self.connections.close_all(network);
                    self.enter(Phase::Stopping, Partition::close);
                }
            }
        }
    }

    fn adopt(&mut self, network: &mut impl Network<Socket = Socket>, mut socket: Socket, mut session: Session) {
        if matches!(self.phase, Phase::Stopping | Phase::Stopped) {
            return;
        }
        match self.connections.watch(network, &mut socket) {
            Ok(number) => {
                session.arrive(self.client_id(number), &mut self.context);
                self.connections.insert(number, Connection::new(socket, session), self.context.now);
            }
            Err(error) => {
                let text = format!("cannot watch another socket: {error}");
                self.links.send_to_node(ToNode::Notice(Notice::warning(Code::ConnectionRefused, text)));
            }
        }
    }

    fn client_id(&self, number: u64) -> ClientId {
        ClientId { shard: self.context.config.shard, number, ..ClientId::default() }
    }

    fn with_session(&mut self, number: u64, work: impl FnOnce(&mut Session, &mut Context)) {
        self.connections.with(number, |connection| work(&mut connection.session, &mut self.context));
    }

    fn read_sockets(&mut self, network: &mut impl Network<Socket = Socket>) {
        let mut bytes = 0;
        for _ in 0..self.connections.readable_count() {
            bytes += self.connections.read_next(network, &mut self.context);
            // The partitions take the messages now, while their bytes are still in the cache.
            self.route_requests();
            if bytes >= TURN_READ_BYTES_MAX {
                break;
            }
        }
    }

    /// Asks what the clients still hold, and tells the node once that is nothing.
    fn drain(&mut self) {
        let holders = self.connections.sessions().filter(|(_, session)| !session.drain(&mut self.context)).count();
        self.drain_due = (holders > 0).then_some(self.context.now + DRAIN_POLL_NANOS);
        if holders == 0 {
            self.links.send_to_node(ToNode::Drained);
        }
    }

    fn route_requests(&mut self) {
        while let Some((partition, request)) = self.context.requests.pop_front() {
            self.send_request(partition, request);
        }
        self.context.for_node.drain(..).for_each(|message| self.links.send_to_node(message));
    }

    fn route_output(&mut self, from: PartitionId, output: Output) {
        match output {
            Output::Reply(client, reply) if client.shard == self.context.config.shard => {
                self.take_reply(client.number, from, reply);
            }
            Output::Reply(client, reply) => {
                self.links.send_to_shard(client.shard, ShardMessage::Reply(client.number, from, reply))
            }
            Output::Send(partition, request) => self.send_request(partition, Request::Partition(request)),
            Output::DomainWanted(name) => self.links.send_to_node(ToNode::DomainWanted(name, None)),
            Output::Notice(notice) => self.links.send_to_node(ToNode::Notice(notice)),
            Output::Load(_) => unreachable!("a partition does its own reads"),
        }
    }

    fn send_request(&mut self, partition: PartitionId, request: Request) {
        match self.context.config.owner_of(partition) {
            owner if owner == self.context.config.shard => self.partition(partition).handle(request),
            owner => self.links.send_to_shard(owner, ShardMessage::Request(partition, request)),
        }
    }

    fn take_reply(&mut self, number: u64, from: PartitionId, reply: Reply) {
        match reply {
            Reply::Answer(answer) => self.links.send_to_node(ToNode::Answer(number & !FROM_NODE, answer)),
            reply => self.with_session(number, |session, context| session.take_reply(from, reply, context)),
        }
    }

    fn answer_node(&mut self, number: u64, query: ShardQuery) {
        let config = self.context.config;
        let answer = match query {
            ShardQuery::Leader(partition, query) => {
                let asker = self.client_id(number | FROM_NODE);
                return self.send_request(partition, Request::Client(asker, ClientRequest::Query(Box::new(query))));
            }
            ShardQuery::OwnQueues(partition, after) => QueryAnswer::Queues(self.partition(partition).own_queues(after)),
            ShardQuery::StoredUsers => QueryAnswer::Users(self.partition(PartitionId::CATALOG).stored_users()),
            ShardQuery::Clients(question) => QueryAnswer::Clients(self.clients(&question)),
            ShardQuery::Sample => QueryAnswer::Shard(Box::new(ShardSample {
                node: config.node,
                shard: config.shard,
                connections: self.connections.sessions().len() as u64,
                sessions: self.context.sessions.clone(),
                hops: self.links.hops(),
                turns: self.turns.histogram(),
                longest_turn_seconds: self.turns.longest_seconds(),
                partitions: self.partitions.iter().filter_map(Partition::sample).collect(),
            })),
        };
        self.links.send_to_node(ToNode::Answer(number, Ok(answer)));
    }

    /// Lists the clients that the question is about, and ends their connections if it says so.
    fn clients(&mut self, question: &NodeQuestion) -> Vec<ClientInfo> {
        let described = self
            .connections
            .sessions()
            .filter_map(|(number, session)| Some((number, session.describe(&self.context)?)));
        match question {
            NodeQuestion::Sync => Vec::new(),
            NodeQuestion::ListClients => described.map(|(_, client)| client).collect(),
            NodeQuestion::Disconnect(selector) => {
                let (numbers, clients): (Vec<_>, _) = described.filter(|(_, client)| selector.matches(client)).unzip();
                for number in numbers {
                    self.with_session(number, |session, context| {
                        session.disconnect("an operator has disconnected this client", context)
                    });
                }
                clients
            }
        }
    }

    fn enter(&mut self, phase: Phase, tell: fn(&mut Partition)) {
        self.phase = phase;
        self.partitions.iter_mut().for_each(tell);
    }

    fn report_phase(&mut self) {
        let all = |is_so: fn(&Partition) -> bool| self.partitions.iter().all(is_so);
        let (phase, news) = match self.phase {
            Phase::Recovering if all(Partition::is_ready) => (Phase::Serving, ToNode::Ready),
            Phase::ClosingReplicas if all(Partition::has_closed) => (Phase::Serving, ToNode::ReplicasClosed),
            Phase::Retiring if all(Partition::has_retired) => (Phase::Serving, ToNode::Retired),
            Phase::Stopping if all(Partition::has_closed) => (Phase::Stopped, ToNode::Stopped),
            _ => return,
        };
        self.phase = phase;
        self.has_released_files |= matches!(news, ToNode::ReplicasClosed);
        self.links.send_to_node(news);
    }
}
