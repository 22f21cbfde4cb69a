//! What a shard does at the node's word, and what it reports back.

use tickspool_core::query::{NodeQuestion, QueryAnswer};
use tickspool_core::{ClientId, ClientRequest, PartitionId, Request};
use tickspool_wire::admin::{ClientInfo, ShardSample};

use super::{Phase, Shard};
use crate::connection::Connection;
use crate::message::{FromNode, ShardQuery, ToNode};
use crate::network::Network;
use crate::partition::Partition;
use crate::peer::Channel;
use crate::session::{Context, Session};

/// Marks the number of a client that is really one of the node's queries.
pub(super) const FROM_NODE: u64 = 1 << 63;
/// How often a shard that is stopping asks what its clients still hold.
const DRAIN_POLL_NANOS: u64 = 10_000_000;

impl<Socket> Shard<Socket> {
    pub(super) fn receive_from_node(&mut self, network: &mut impl Network<Socket = Socket>) {
        while let Some(message) = self.links.node.receive() {
            match message {
                FromNode::Accept(socket, visitor) => {
                    self.adopt(network, Connection::new(socket, Session::new(visitor)))
                }
                FromNode::DomainFound((number, handle), outcome) => {
                    self.with_session(number, |session, context| session.domain_found(handle, outcome, context))
                }
                FromNode::Users(users) => {
                    self.context.users = users;
                    for number in Vec::from_iter(self.connections.keys().copied()) {
                        self.with_session(number, Session::follow_users);
                    }
                }
                FromNode::CommandDone(number, text) => {
                    self.with_session(number, |session, _| session.finish_command(&text))
                }
                FromNode::Authenticated(number, outcome) => {
                    self.with_session(number, |session, context| session.authenticated(outcome, context))
                }
                FromNode::Query(number, query) => self.answer_node(number, query),
                _ if matches!(self.phase, Phase::Stopping | Phase::Stopped) => {}
                FromNode::Peer(channel, socket) => self.adopt_peer(network, channel, socket),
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
                // The sessions go without a word to their partitions: a broker's stop is no fault of its consumers'.
                FromNode::Stop => {
                    self.connections.clear();
                    self.enter(Phase::Stopping, Partition::close);
                }
            }
        }
    }

    pub(super) fn drain(&mut self) {
        let holders = self
            .connections
            .values_mut()
            .map(|it| it.session.drain(&mut self.context))
            .filter(|is_drained| !is_drained);
        self.drain_due = (holders.count() > 0).then_some(self.now.monotonic + DRAIN_POLL_NANOS);
        if self.drain_due.is_none() {
            self.links.node.send(ToNode::Drained);
        }
    }

    pub(super) fn with_session(&mut self, number: u64, work: impl FnOnce(&mut Session, &mut Context)) {
        if let Some(connection) = self.connections.get_mut(&number) {
            work(&mut connection.session, &mut self.context);
            self.list(number);
        }
    }

    fn answer_node(&mut self, number: u64, query: ShardQuery) {
        let config = self.context.config;
        let answer = match query {
            ShardQuery::Leader(partition, query) => {
                let asker = ClientId { shard: config.shard, number: number | FROM_NODE, ..ClientId::default() };
                return self.send_request(partition, Request::Client(asker, ClientRequest::Query(Box::new(query))));
            }
            ShardQuery::OwnQueues(partition, after) => QueryAnswer::Queues(self.partition(partition).own_queues(after)),
            ShardQuery::StoredUsers => QueryAnswer::Users(self.partition(PartitionId::CATALOG).stored_users()),
            ShardQuery::Clients(question) => QueryAnswer::Clients(self.clients(&question)),
            ShardQuery::Sample => QueryAnswer::Shard(Box::new(ShardSample {
                node: config.node,
                shard: config.shard,
                connections: self.connections.len() as u64,
                sessions: self.context.sessions.clone(),
                hops: self.hops,
                turns: self.turns.histogram,
                longest_turn_seconds: self.turns.longest_seconds(),
                partitions: self.partitions.iter().filter_map(Partition::sample).collect(),
            })),
        };
        self.links.node.send(ToNode::Answer(number, Ok(answer)));
    }

    /// Lists the clients that the question is about, and ends their connections if it says so.
    fn clients(&mut self, question: &NodeQuestion) -> Vec<ClientInfo> {
        let described =
            self.connections.iter().filter_map(|(&number, it)| Some((number, it.session.describe(&self.context)?)));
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

    fn adopt_peer(&mut self, network: &mut impl Network<Socket = Socket>, channel: Channel, socket: Socket) {
        self.next_connection += 1;
        match network.watch(&socket, self.next_connection) {
            Ok(()) => self.peers.add(channel, self.next_connection, socket),
            Err(error) => self.links.node.send(ToNode::PeerLost(channel, error.to_string())),
        }
    }

    pub(super) fn report_phase(&mut self) {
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
        self.links.node.send(news);
    }
}
