//! What a shard does at the host's word, and what it reports back.

use tickspool_core::{ClientId, ClientRequest, Request};

use super::{Phase, Shard};
use crate::connection::{Connection, Network};
use crate::message::{FromHost, ToHost};
use crate::partition::Partition;
use crate::peer::Channel;
use crate::sample::{Finding, Inquiry, ShardSample};
use crate::session::{Context, Session};

/// Marks the number of a client that is really one of the host's inquiries.
pub(super) const INQUIRY: u64 = 1 << 63;
/// How often a shard that is stopping asks what its clients still hold.
const DRAIN_POLL_NANOS: u64 = 10_000_000;

impl<Socket> Shard<Socket> {
    pub(super) fn receive_from_host(&mut self, network: &mut impl Network<Socket = Socket>) {
        while let Some(message) = self.links.host.receive() {
            match message {
                FromHost::Accept(socket, visitor) => {
                    self.adopt(network, Connection::new(socket, Session::new(visitor)))
                }
                FromHost::Answer(partition, answer) => self.send_request(partition, Request::Peer(answer)),
                FromHost::CommandDone(number, text) => {
                    self.with_session(number, |session, _| session.finish_command(text))
                }
                FromHost::Authenticated(number, outcome) => {
                    self.with_session(number, |session, context| session.authenticated(outcome, context))
                }
                FromHost::Inquiry(number, inquiry) => self.inquire(number, inquiry),
                _ if matches!(self.phase, Phase::Stopping | Phase::Stopped) => {}
                FromHost::Peer(channel, socket) => self.adopt_peer(network, channel, socket),
                FromHost::ChangeMembership { node, is_member } => {
                    self.partitions.iter_mut().for_each(|partition| partition.change_membership(node, is_member));
                }
                FromHost::CloseReplicas => self.enter(Phase::ClosingReplicas, Partition::close),
                FromHost::OpenReplicas(plans) => {
                    self.phase = Phase::Recovering;
                    self.partitions.iter_mut().zip(plans).for_each(|(partition, plan)| partition.open(plan));
                }
                FromHost::Drain => (self.drain_due, self.context.is_draining) = (Some(0), true),
                FromHost::Retire => self.enter(Phase::Retiring, Partition::retire),
                // The sessions go without a word to their partitions: a broker's stop is no fault of its consumers'.
                FromHost::Stop => {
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
            self.links.host.send(ToHost::Drained);
        }
    }

    pub(super) fn with_session(&mut self, number: u64, work: impl FnOnce(&mut Session, &mut Context)) {
        if let Some(connection) = self.connections.get_mut(&number) {
            work(&mut connection.session, &mut self.context);
            self.list(number);
        }
    }

    fn inquire(&mut self, number: u64, inquiry: Inquiry) {
        let config = self.context.config;
        let finding = match inquiry {
            Inquiry::Query(partition, query) => {
                let asker = ClientId { shard: config.shard, number: number | INQUIRY, ..ClientId::default() };
                return self.send_request(partition, Request::Client(asker, ClientRequest::Query(Box::new(query))));
            }
            Inquiry::OwnQueues(partition, after) => Finding::Answer(self.partition(partition).own_queues(after)),
            Inquiry::Sample => Finding::Sample(Box::new(ShardSample {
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
        self.links.host.send(ToHost::Found(number, finding));
    }

    fn enter(&mut self, phase: Phase, tell: fn(&mut Partition)) {
        self.phase = phase;
        self.partitions.iter_mut().for_each(tell);
    }

    fn adopt_peer(&mut self, network: &mut impl Network<Socket = Socket>, channel: Channel, socket: Socket) {
        self.next_connection += 1;
        match network.watch(&socket, self.next_connection) {
            Ok(()) => self.peers.add(channel, self.next_connection, socket),
            Err(error) => self.links.host.send(ToHost::PeerLost(channel, error.to_string())),
        }
    }

    pub(super) fn report_phase(&mut self) {
        let all = |is_so: fn(&Partition) -> bool| self.partitions.iter().all(is_so);
        let (phase, news) = match self.phase {
            Phase::Recovering if all(Partition::is_ready) => (Phase::Serving, ToHost::Ready),
            Phase::ClosingReplicas if all(Partition::has_closed) => (Phase::Serving, ToHost::ReplicasClosed),
            Phase::Retiring if all(Partition::has_retired) => (Phase::Serving, ToHost::Retired),
            Phase::Stopping if all(Partition::has_closed) => (Phase::Stopped, ToHost::Stopped),
            _ => return,
        };
        self.phase = phase;
        self.has_released_files |= matches!(news, ToHost::ReplicasClosed);
        self.links.host.send(news);
    }
}
