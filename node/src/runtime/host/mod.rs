//! The host thread: it starts and stops the shards, and does for them whatever may block.

mod cluster;
mod faults;
mod layout;
mod listener;
mod member;
mod operators;
mod stopping;
mod troubles;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;

use tickspool_core::{Notice, PartitionId, PeerRequest, Severity};
use tickspool_shard::runtime::monotonic_nanos;

use self::cluster::Milestones;
use self::layout::Layout;
use self::listener::Listener;
use self::member::{Member, ShardHandle, State};
use self::operators::Operators;
pub use self::stopping::Stopper;
use self::troubles::Troubles;
use super::admin::serve_http;
use super::error::{BrokerError, Describe};
use super::peers::{Arrival, PeerNetwork};
use super::{BrokerConfig, DEFAULT_ADMIN_LISTEN, domains, machine, validate};
use tickspool_shard::runtime::Doorbells;
use tickspool_shard::runtime::Sockets;
use tickspool_shard::{FromNode, ToNode};
use tickspool_shard::{connect_members, connect_shards};

const RING_SLOTS: usize = 1024;
/// How soon to try again when a ring is full.
const RETRY_NANOS: u64 = 10_000_000;
const CHECK_NANOS: u64 = 1_000_000_000;

/// A broker whose shards have recovered and are ready for clients.
pub struct Broker {
    config: BrokerConfig,
    listener: Listener,
    peers: Option<PeerNetwork>,
    sockets: Sockets,
    members: Vec<Member>,
    stopper: Stopper,
    operators: Operators,
    clients_accepted: usize,
    /// The shards that have yet to say that their clients hold nothing, and when to stop waiting for them.
    draining: Option<(usize, u64)>,
    /// `None` without peers.
    check_due: Option<u64>,
    leaderless_checks: u32,
    milestones: Milestones,
    troubles: Troubles,
    failure: Option<BrokerError>,
}

impl Broker {
    /// Checks the machine, opens the data directories and waits for every partition to recover.
    ///
    /// # Errors
    /// The machine, the settings or a data directory do not allow a start.
    pub fn start(config: BrokerConfig) -> Result<Self, BrokerError> {
        machine::raise_open_files_limit();
        let client_limit = validate::client_limit(&config)?;
        machine::check_io_uring()?;
        let listener = Listener::bind(&config, client_limit)?;
        let peer_listener = config.cluster.as_ref().map(super::ClusterConfig::bind).transpose()?;
        let address = config.admin_listen.unwrap_or(DEFAULT_ADMIN_LISTEN);
        let http = match TcpListener::bind(address).map_err(|cause| BrokerError::AdminListen { address, cause }) {
            Err(error) if config.admin_listen.is_some() => return Err(error),
            bound => bound,
        };
        let layout = layout::lay_out(&config)?;
        machine::avoid_cores(&config.cores)?;

        let shard_counts = layout.places.iter().map(|place| (place.directory.node(), place.cores.len()));
        let doorbells = Arc::new(Doorbells::new(shard_counts).doing("cannot set up epoll")?);
        let sockets = Sockets::new().doing("cannot set up epoll")?;
        sockets.wake_on(&doorbells.node).doing("cannot set up epoll")?;
        let operators = Operators::new(&config, layout.partition_count, Arc::clone(&doorbells))?;
        let http = http.and_then(|listener| {
            let address = listener.local_addr().doing("cannot serve HTTP")?;
            serve_http(listener, operators.desk.clone()).doing("cannot start a thread").map(|()| address)
        });
        let mut broker = Self {
            operators,
            draining: None,
            config,
            listener,
            peers: None,
            sockets,
            members: Vec::new(),
            stopper: Stopper::new(doorbells),
            clients_accepted: 0,
            check_due: None,
            leaderless_checks: 0,
            milestones: Milestones::default(),
            troubles: Troubles::default(),
            failure: None,
        };
        if let Err(error) = broker.bring_up(layout, peer_listener) {
            return broker.stop_shards().and(Err(error));
        }
        match http {
            Ok(address) => tracing::info!("metrics are at http://{address}/metrics"),
            Err(error) => tracing::warn!("NO_METRICS: {error}"),
        }
        if client_limit.open_files.is_some() {
            tracing::info!("{}", client_limit.explanation());
        }
        Ok(broker)
    }

    /// Where it listens.
    ///
    /// # Errors
    /// The system will not say.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.socket.local_addr()
    }

    /// A handle that ends [`run`](Self::run).
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Serves clients until it is stopped.
    ///
    /// # Errors
    /// The last disk has failed, or stored data is damaged and there is no replica to rebuild it from. The other
    /// partitions are closed in good order first.
    pub fn run(mut self) -> Result<(), BrokerError> {
        for member in &self.members {
            let (partitions, cores) = (member.reports.len(), Vec::from_iter(member.shards.iter().map(|it| it.core)));
            let name = if self.config.has_peers() { format!(" as node {}", member.node()) } else { String::new() };
            tracing::info!(
                "serving {partitions} partitions from {:?} on CPUs {cores:?}{name}",
                member.directory.path()
            );
        }
        self.sockets.wake_on(&self.listener.socket).doing("cannot watch the listener")?;
        let is_over = |broker: &Self| broker.failure.is_some() || broker.stopper.requests() > 0;
        let served = self.serve_until(true, is_over).and_then(|()| self.drain()).and_then(|()| self.retire());
        let stopped = self.stop_shards();
        self.failure.take().map_or(served.and(stopped), Err)
    }

    fn bring_up(&mut self, layout: Layout, peer_listener: Option<TcpListener>) -> Result<(), BrokerError> {
        let wire =
            |place: &layout::Place| (place.directory.node(), connect_shards(place.cores.len() as u16, RING_SLOTS));
        let mut wiring = Vec::from_iter(layout.places.iter().map(wire));
        connect_members(&mut wiring, layout.partition_count, RING_SLOTS);
        for (place, (_, links)) in layout.places.into_iter().zip(wiring) {
            let member = self.members.push_mut(Member::new(place.directory, layout.nodes.clone()));
            links
                .into_iter()
                .try_for_each(|links| member.spawn_shard(links, &place.cores, &self.config, &self.stopper.doorbells))?;
        }
        let is_settled = |member: &Member| matches!(member.state, State::Up | State::Down);
        self.serve_until(false, |broker| broker.failure.is_some() || broker.members.iter().all(is_settled))?;
        self.failure.take().map_or_else(|| self.check_one_cluster(), Err)?;
        if let Some((cluster, listener)) = self.config.cluster.as_ref().zip(peer_listener) {
            let clusters = self.reports().map(|report| report.cluster).collect();
            self.peers = Some(PeerNetwork::start(cluster, listener, clusters, Arc::clone(&self.stopper.doorbells))?);
        }
        self.check_due = self.config.has_peers().then_some(0);
        Ok(())
    }

    fn check_one_cluster(&self) -> Result<(), BrokerError> {
        let mut known =
            self.members.iter().filter_map(|member| Some((member.reports[0].cluster?, member.directory.path())));
        let Some((first, path)) = known.next() else { return Ok(()) };
        let stranger = known.find(|&(cluster, _)| cluster != first);
        stranger.map_or(Ok(()), |(_, other)| Err(BrokerError::OtherCluster(path.to_owned(), other.to_owned())))
    }

    fn shards(&self) -> impl Iterator<Item = &ShardHandle> {
        self.members.iter().flat_map(|member| &member.shards)
    }

    fn serve_until(&mut self, accepts: bool, is_done: impl Fn(&Self) -> bool) -> Result<(), BrokerError> {
        let doorbells = Arc::clone(&self.stopper.doorbells);
        loop {
            let now = monotonic_nanos();
            if accepts {
                self.accept(now);
            }
            self.take_peers();
            if self.check_due.is_some_and(|due| due <= now) {
                self.check_due = Some(now + CHECK_NANOS);
                self.check_members();
                self.note_milestones();
            }
            self.run_errands();
            for member in 0..self.members.len() {
                (0..self.members[member].shards.len()).for_each(|shard| self.hear_from(member, shard));
            }
            for member in &mut self.members {
                for (doorbell, shard) in doorbells.of(member.node()).iter().zip(&mut member.shards) {
                    if shard.link.flush() {
                        doorbell.ring();
                    }
                }
            }
            if is_done(self) {
                return Ok(());
            }
            let retry = self.shards().any(|shard| shard.link.overflow_len() > 0).then_some(now + RETRY_NANOS);
            if let Some(due) = [retry, self.listener.deadline(), self.check_due, self.draining.map(|(_, until)| until)]
                .into_iter()
                .flatten()
                .min()
            {
                self.sockets.wake_by(due, now).doing("cannot set a timer")?;
            }
            let has_news = |shard: &ShardHandle| shard.link.inbound_len() > 0 || shard.awaits_join();
            if doorbells.node.may_sleep(|| is_done(self) || self.shards().any(has_news)) {
                self.sockets.changes(true).doing("cannot wait for events")?.for_each(drop);
            }
            doorbells.node.woke();
        }
    }

    fn accept(&mut self, now: u64) {
        for (socket, visitor) in self.listener.accept(&mut self.sockets, &mut self.troubles, now) {
            self.clients_accepted += 1;
            let member = self.member_for_client();
            let shards = &mut self.members[member].shards;
            let shard = self.clients_accepted % shards.len();
            shards[shard].link.send(FromNode::Accept(socket, visitor));
        }
    }

    fn take_peers(&mut self) {
        while let Some(arrival) = self.peers.as_ref().and_then(PeerNetwork::next_arrival) {
            match arrival {
                Arrival::Connected(channel, socket) => {
                    self.members[0].link_to(channel.partition).send(FromNode::Peer(channel, socket))
                }
                Arrival::Trouble(text) => self.troubles.log("PEER_UNREACHABLE", text),
            }
        }
    }

    /// Members take clients in proportion to the partitions that they lead, which spares most messages a hop.
    fn member_for_client(&self) -> usize {
        let turn = self.clients_accepted / self.members[0].shards.len() % self.members[0].reports.len();
        let leader = self.reports().nth(turn).and_then(|report| report.leader);
        self.members.iter().position(|member| Some(member.node()) == leader).unwrap_or(0)
    }

    fn hear_from(&mut self, member: usize, shard: usize) {
        // Looked at first, so that nothing which the shard said before it ended is left unread.
        let has_ended = self.members[member].shards[shard].awaits_join();
        for _ in 0..self.members[member].shards[shard].link.inbound_len() {
            let Some(message) = self.members[member].shards[shard].link.receive() else { break };
            if let Some(answer) = self.take_message(member, shard, message) {
                self.members[member].shards[shard].link.send(answer);
            }
        }
        let shard = &mut self.members[member].shards[shard];
        if let Some(Ok(Err(error))) = shard.thread.take_if(|_| has_ended).map(JoinHandle::join) {
            self.failure.get_or_insert(BrokerError::Shard { core: shard.core, cause: error.to_string() });
        }
    }

    /// Returns the answer, if it calls for one.
    fn take_message(&mut self, index: usize, shard: usize, message: ToNode) -> Option<FromNode<std::net::TcpStream>> {
        let member = &mut self.members[index];
        match (message, member.state) {
            (ToNode::ReadDomain(name), _) => {
                let found = Box::new(domains::find(self.config.domains.as_deref(), &name));
                return Some(FromNode::Answer(PartitionId::CATALOG, PeerRequest::DomainRead { name, found }));
            }
            (ToNode::Command { session, text, rights }, _) => {
                return self.operators.command((index, shard), session, text, rights);
            }
            (ToNode::Authenticate { session, user, password }, _) => {
                return self.operators.authenticate((index, shard), session, user, password);
            }
            (ToNode::Found(inquiry, finding), _) => self.operators.found(inquiry, finding),
            (ToNode::Drained, _) => self.draining.iter_mut().for_each(|(awaited, _)| *awaited -= 1),
            (ToNode::Notice(notice), _) => log(&notice),
            (ToNode::Report(partition, report), _) => {
                self.peers
                    .iter()
                    .zip(report.cluster)
                    .for_each(|(peers, cluster)| peers.learn_cluster(partition, cluster));
                member.reports[usize::from(partition.0)] = report;
            }
            (ToNode::PeerLost(channel, cause), _) => {
                self.peers.iter().for_each(|peers| peers.lost(channel));
                self.troubles.log("PEER_LOST", format!("a connection to node {} has ended: {cause}", channel.node));
            }
            (ToNode::Failed(partition, cause), _) => self.replica_failed(index, partition, cause),
            (ToNode::Ready, State::Recovering) if member.answered(shard) => {
                member.state = State::Up;
                self.failure = self.failure.take().or(member.directory.mark_formatted().err().map(Into::into));
            }
            (ToNode::ReplicasClosed, State::Closing { .. }) if member.answered(shard) => self.replicas_closed(index),
            (ToNode::Retired, State::Retiring) if member.answered(shard) => member.state = State::Retired,
            (ToNode::Ready | ToNode::ReplicasClosed | ToNode::Retired | ToNode::Stopped, _) => {}
        }
        None
    }
}

fn log(Notice { severity, code, text }: &Notice) {
    match severity {
        Severity::Info => tracing::info!("{code}: {text}"),
        Severity::Warning => tracing::warn!("{code}: {text}"),
        Severity::Alarm => tracing::error!("{code}: {text}"),
    }
}
