//! A shard's turn: take what has come, let sessions and partitions act, and pass on what they give.

mod hoard;
mod liveness;
mod orders;
mod turns;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tickspool_core::{ClientId, Code, Notice, Output, PartitionId, Reply, Request, ShardId, Ticket};
use tickspool_journal::{DiskRequest, DiskResult, RequestId};

use self::hoard::Hoard;
use self::turns::Turns;
use crate::config::{Now, ShardConfig};
use crate::connection::Connection;
use crate::link::Link;
use crate::message::ToNode;
use crate::network::Network;
use crate::partition::{Outgoing, Partition, PartitionPlan};
use crate::peer::message::NodeId;
use crate::peer::{Channel, PeerEvent, Peers};
use crate::session::Context;
use crate::wiring::{Payload, ShardLink, ShardLinks, ShardMessage};

/// A turn stops reading sockets after this many bytes, so that busy producers cannot hold back ACKs and PUSHes.
const TURN_READ_BYTES_MAX: usize = 1 << 20;
/// How soon to try again when a ring is full.
const OVERFLOW_RETRY_NANOS: u64 = 50_000;
/// If the log falls this far behind, notices are counted instead.
const NOTICES_WAITING_MAX: usize = 4096;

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
/// [`take_input`](Self::take_input), start what [`poll_disk`](Self::poll_disk) yields, and call
/// [`give_output`](Self::give_output). Come back at the
/// [`deadline`](Self::deadline), or as soon as a socket, the disk or a link has something.
pub struct Shard<Socket> {
    phase: Phase,
    context: Context,
    links: ShardLinks<Socket>,
    peers: Peers<Socket>,
    /// Partition `p` is at `p / shard_count`.
    partitions: Vec<Partition>,
    connections: FxHashMap<u64, Connection<Socket>>,
    next_connection: u64,
    to_read: VecDeque<u64>,
    /// Those with PUSHes are in front. Each write takes microseconds, and a delivery matters more than its ACK.
    to_write: VecDeque<u64>,
    to_pulse: VecDeque<u64>,
    pulse_due: Option<u64>,
    hoard: Hoard,
    heartbeat_due: u64,
    drain_due: Option<u64>,
    turns: Turns,
    hops: u64,
    now: Now,
    notices_dropped: u64,
    has_released_files: bool,
}

impl<Socket> Shard<Socket> {
    /// Starts to recover the partitions in `plans`, which are those that the shard owns, in order.
    pub fn new(config: ShardConfig, plans: Vec<PartitionPlan>, mut links: ShardLinks<Socket>, now: Now) -> Self {
        Self {
            phase: Phase::Recovering,
            context: Context::new(config),
            peers: Peers::new(std::mem::take(&mut links.replicas)),
            links,
            partitions: plans.into_iter().map(|plan| Partition::new(plan, config, now)).collect(),
            connections: FxHashMap::default(),
            next_connection: 0,
            to_read: VecDeque::new(),
            to_write: VecDeque::new(),
            to_pulse: VecDeque::new(),
            pulse_due: None,
            hoard: Hoard::default(),
            heartbeat_due: now.monotonic,
            drain_due: None,
            turns: Turns::default(),
            hops: 0,
            now,
            notices_dropped: 0,
            has_released_files: false,
        }
    }

    /// A socket has become readable or writable, or its peer has closed.
    pub fn socket_ready(&mut self, token: u64, is_readable: bool, is_writable: bool, has_hung_up: bool) {
        if let Some(connection) = self.connections.get_mut(&token) {
            connection.is_readable |= is_readable || has_hung_up;
            connection.is_writable |= is_writable || has_hung_up;
            connection.has_hung_up |= has_hung_up;
            self.list(token);
        } else {
            self.peers.socket_ready(token, is_readable, is_writable, has_hung_up);
        }
    }

    /// A request from [`poll_disk`](Self::poll_disk) has finished.
    pub fn disk_done(&mut self, partition: PartitionId, id: RequestId, result: DiskResult) {
        self.partition(partition).disk_done(id, result);
    }

    /// The first half of a turn: reads links and sockets, and logs what the partitions decide.
    pub fn take_input(&mut self, network: &mut impl Network<Socket = Socket>, now: Now) {
        self.notice_freeze(now);
        (self.now, self.context.now) = (now, now.monotonic);
        self.partitions.iter_mut().for_each(|partition| partition.begin_turn(now));
        self.receive_from_node(network);
        self.receive_from_siblings(network);
        self.receive_from_peers(network);
        self.read_sockets(network);
        if now.monotonic >= self.heartbeat_due {
            self.check_heartbeats(network);
        }
        if self.pulse_due.is_some_and(|due| due <= now.monotonic) {
            self.send_pulses();
        }
        if self.drain_due.is_some_and(|due| due <= now.monotonic) {
            self.drain();
        }
        self.route_requests();
        self.partitions.iter_mut().for_each(Partition::write_log);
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
                    Outgoing::Failed(error) => self.links.node.send(ToNode::Failed(from, error)),
                    Outgoing::Report(report) => self.links.node.send(ToNode::Report(from, report)),
                    Outgoing::PeerLost(channel, cause) => self.links.node.send(ToNode::PeerLost(channel, cause)),
                }
            }
        }
        self.peers.flush(network, |node, partition| wake(Wake::Replica(node, partition)));
        if self.phase == Phase::Stopping {
            // The leaders then give this member's messages to other consumers, without waiting for its journals.
            self.peers.close_client_lanes();
        }
        self.write_sockets(network);
        self.route_requests();
        self.report_phase();
        for (shard, link) in (0..).map(ShardId).zip(&mut self.links.shards) {
            if link.as_mut().is_some_and(Link::flush) {
                wake(Wake::Shard(shard));
            }
        }
        if self.links.node.flush() {
            wake(Wake::Node);
        }
    }

    /// The turn is over. The time is for its figures alone.
    pub fn end_turn(&mut self, monotonic: u64) {
        self.turns.record(self.now.monotonic, monotonic);
    }

    /// When the next turn is due, on the monotonic clock, if nothing happens first.
    pub fn deadline(&self) -> u64 {
        if !self.to_read.is_empty() || !self.to_write.is_empty() {
            return self.now.monotonic;
        }
        let has_overflow = self.siblings().any(|link| link.overflow_len() > 0)
            || self.links.node.overflow_len() > 0
            || self.peers.has_overflow();
        let retry = has_overflow.then_some(self.now.monotonic + OVERFLOW_RETRY_NANOS);
        self.partitions
            .iter()
            .map(Partition::deadline)
            .chain(retry)
            .chain(self.drain_due)
            .chain(self.pulse_due)
            .chain(self.peers.deadline())
            .fold(self.heartbeat_due, u64::min)
    }

    /// Whether a link holds something for this shard.
    pub fn has_mail(&self) -> bool {
        self.links.node.inbound_len() > 0 || self.peers.has_mail() || self.siblings().any(|link| link.inbound_len() > 0)
    }

    /// Whether its replicas have closed since the last call. Their files must be closed before the next turn, which may
    /// find others under the same names.
    pub fn take_file_release(&mut self) -> bool {
        std::mem::take(&mut self.has_released_files)
    }

    /// Whether it has stopped, and the node has been told.
    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Stopped && self.links.node.overflow_len() == 0
    }

    fn siblings(&self) -> impl Iterator<Item = &ShardLink<Socket>> {
        self.links.shards.iter().flatten()
    }

    fn partition(&mut self, id: PartitionId) -> &mut Partition {
        &mut self.partitions[usize::from(id.0 / self.context.config.shard_count)]
    }

    fn receive_from_peers(&mut self, network: &mut impl Network<Socket = Socket>) {
        self.peers.receive(network, self.now.monotonic);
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
                        .for_each(|cause| self.links.node.send(ToNode::PeerLost(channel, cause.to_string())));
                }
            }
        }
    }

    fn receive_from_siblings(&mut self, network: &mut impl Network<Socket = Socket>) {
        for index in 0..self.links.shards.len() {
            // Only what is there now, or a busy sibling could keep this turn going for ever.
            for _ in 0..self.links.shards[index].as_ref().map_or(0, Link::inbound_len) {
                match self.links.shards[index].as_mut().and_then(Link::receive) {
                    Some(ShardMessage(Payload::Request(to, request))) => self.partition(to).handle(request),
                    Some(ShardMessage(Payload::Reply(number, from, reply))) => self.take_reply(number, from, reply),
                    Some(ShardMessage(Payload::Move(connection))) => self.adopt(network, *connection),
                    None => break,
                }
            }
        }
    }

    fn adopt(&mut self, network: &mut impl Network<Socket = Socket>, connection: Connection<Socket>) {
        let Connection { socket, mut session, .. } = connection;
        if matches!(self.phase, Phase::Stopping | Phase::Stopped) {
            return;
        }
        self.next_connection += 1;
        let number = self.next_connection;
        if let Err(error) = network.watch(&socket, number) {
            return self
                .notify(Notice::warning(Code::ConnectionRefused, format!("cannot watch another socket: {error}")));
        }
        session.settle_on(
            ClientId { ticket: Ticket::default(), shard: self.context.config.shard, number },
            &mut self.context,
        );
        self.connections.insert(number, Connection::new(socket, session));
        self.list_to_pulse(number, false);
        self.list(number);
    }

    fn read_sockets(&mut self, network: &mut impl Network<Socket = Socket>) {
        let mut bytes = 0;
        for _ in 0..self.to_read.len() {
            let Some(number) = self.to_read.pop_front() else { break };
            let Some(connection) = self.connections.get_mut(&number) else { continue };
            connection.is_listed_to_read = false;
            let read_bytes = connection.read(network, &mut self.context);
            bytes += read_bytes;
            self.hoard.note(number, connection.session.unfinished_bytes(), self.now.monotonic);
            self.list_to_pulse(number, read_bytes > 0);
            self.list(number);
            while let Some(slowest) = self.hoard.take_excess() {
                self.with_session(slowest, |session, context| session.turn_away(hoard::refusal(), context));
            }
            // While the bytes are still in the cache.
            self.route_requests();
            if bytes >= TURN_READ_BYTES_MAX {
                break;
            }
        }
    }

    fn write_sockets(&mut self, network: &mut impl Network<Socket = Socket>) {
        let mut numbers = std::mem::take(&mut self.to_write);
        for number in numbers.drain(..) {
            let Some(connection) = self.connections.get_mut(&number) else { continue };
            connection.write(network, &mut self.context);
            connection.is_listed_to_write = false;
            if connection.session.is_over() {
                self.hoard.note(number, 0, 0);
                self.connections.remove(&number);
            } else if let Some(shard) = connection.session.moving_to() {
                self.hoard.note(number, 0, 0);
                network.unwatch(&connection.socket);
                let moved = self.connections.remove(&number).map(Box::new).map(Payload::Move);
                moved.into_iter().for_each(|moved| self.send_to(shard, moved));
            } else {
                self.list(number);
            }
        }
        if self.to_write.is_empty() {
            self.to_write = numbers;
        }
    }

    /// Puts a connection in the lists for whatever it can do now.
    fn list(&mut self, number: u64) {
        let Some(connection) = self.connections.get_mut(&number) else { return };
        if connection.can_read() && !std::mem::replace(&mut connection.is_listed_to_read, true) {
            self.to_read.push_back(number);
        }
        let session = &connection.session;
        let is_due =
            (connection.is_writable && session.has_output()) || session.is_over() || session.moving_to().is_some();
        if is_due && !std::mem::replace(&mut connection.is_listed_to_write, true) {
            if connection.session.has_pushes() {
                self.to_write.push_front(number)
            } else {
                self.to_write.push_back(number)
            }
        }
    }

    fn route_requests(&mut self) {
        while let Some((partition, request)) = self.context.requests.pop_front() {
            self.send_request(partition, request);
        }
        self.context.for_node.drain(..).for_each(|message| self.links.node.send(message));
        while let Some(notice) = self.context.notices.pop_front() {
            self.notify(notice);
        }
    }

    fn route_output(&mut self, from: PartitionId, output: Output) {
        match output {
            Output::Reply(client, reply) if client.shard == self.context.config.shard => {
                self.take_reply(client.number, from, reply);
            }
            Output::Reply(client, reply) => self.send_to(client.shard, Payload::Reply(client.number, from, reply)),
            Output::Send(partition, request) => self.send_request(partition, Request::Peer(request)),
            Output::DomainWanted(name) => self.links.node.send(ToNode::DomainWanted(name, None)),
            Output::Notice(notice) => self.notify(notice),
            Output::Load(_) => unreachable!("a partition does its own reads"),
        }
    }

    fn send_request(&mut self, partition: PartitionId, request: Request) {
        match self.context.config.owner_of(partition) {
            owner if owner == self.context.config.shard => self.partition(partition).handle(request),
            owner => self.send_to(owner, Payload::Request(partition, request)),
        }
    }

    fn send_to(&mut self, shard: ShardId, payload: Payload<Socket>) {
        self.hops += 1;
        let link = self.links.shards[usize::from(shard.0)].as_mut();
        link.expect("a shard does not send to itself").send(ShardMessage(payload));
    }

    fn take_reply(&mut self, number: u64, from: PartitionId, reply: Reply) {
        match reply {
            Reply::Answer(answer) => self.links.node.send(ToNode::Answer(number & !orders::FROM_NODE, answer)),
            reply => self.with_session(number, |session, context| session.take_reply(from, reply, context)),
        }
    }

    fn notify(&mut self, notice: Notice) {
        if self.links.node.overflow_len() >= NOTICES_WAITING_MAX {
            self.notices_dropped += 1;
            return;
        }
        if let count @ 1.. = std::mem::take(&mut self.notices_dropped) {
            let text = format!("{count} lines were dropped because the log could not keep up");
            self.links.node.send(ToNode::Notice(Notice::warning(Code::LogOverflow, text)));
        }
        self.links.node.send(ToNode::Notice(notice));
    }
}
