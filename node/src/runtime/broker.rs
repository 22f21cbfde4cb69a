//! The node thread: it starts the shards, and turns the node until they have all ended.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use tickspool_core::{Code, Notice};
use tickspool_shard::runtime::{Doorbells, Socket, Sockets, monotonic_nanos};
use tickspool_shard::{connect_members, connect_shards};

use super::folder::Folder;
use super::handle::{LogSink, NodeHandle, Request, Stopper};
use super::layout::{self, Place};
use super::listener::Listener;
use super::peers::PeerNetwork;
use super::system::Machine;
use super::tls::{Settings, SettingsInForce};
use super::{http, machine, threads, validate};
use crate::config::{BrokerConfig, DEFAULT_ADMIN_LISTEN};
use crate::domain_files::DomainFolder;
use crate::error::{BrokerError, Describe};
use crate::node::{Node, System};

const RING_SLOTS: usize = 1024;

/// A broker whose shards have recovered and are ready for clients.
pub struct Broker {
    node: Node<Socket>,
    machine: Machine,
    listener: Listener,
    address: String,
    sockets: Sockets,
    requests: Receiver<Request>,
    last_command: u64,
}

impl Broker {
    /// Checks the machine, opens the data directories and waits for every partition to recover.
    ///
    /// # Errors
    /// The machine, the settings or a data directory do not allow a start.
    pub fn start(config: BrokerConfig, log: LogSink) -> Result<Self, BrokerError> {
        machine::raise_open_files_limit();
        let client_limit = validate::client_limit(&config)?;
        machine::check_io_uring()?;
        let tls = config.tls.as_ref().map(Settings::read).transpose()?.zip(config.tls.clone());
        let mut listener = Listener::bind(&config, client_limit)?;
        let addresses = listener.addresses().doing("cannot find out where it listens")?;
        let peer_listener = config.cluster.as_ref().map(PeerNetwork::bind).transpose()?;
        let address = config.admin_listen.unwrap_or(DEFAULT_ADMIN_LISTEN);
        let http = match TcpListener::bind(address).map_err(|cause| BrokerError::AdminListen { address, cause }) {
            Err(error) if config.admin_listen.is_some() => return Err(error),
            bound => bound,
        };
        let layout = layout::lay_out(&config, &*log)?;
        machine::avoid_cores(&config.cores)?;

        let shard_counts = || layout.places.iter().map(|place| (place.directory.node(), place.cores.len()));
        let doorbells = Arc::new(Doorbells::new(shard_counts()).doing("cannot set up epoll")?);
        let sockets = Sockets::new().doing("cannot set up epoll")?;
        sockets.wake_on(&doorbells.node).and(listener.wake(&sockets)).doing("cannot set up epoll")?;
        let tls = tls.map(|(first, files)| SettingsInForce::follow(first, files, Arc::clone(&log)));
        let tls = tls.transpose().doing("cannot start a thread")?;
        if let Some(settings) = &tls {
            listener.serve_tls(settings.clone(), Arc::clone(&doorbells)).doing("cannot start a thread")?;
        }
        let (handle, requests) = NodeHandle::new(doorbells);
        let mut machine = Machine::new(config, layout.nodes.clone(), handle.clone(), Arc::clone(&log))
            .doing("cannot start a thread")?;
        machine.peers = machine
            .config
            .cluster
            .as_ref()
            .map(|cluster| PeerNetwork::new(cluster, layout.partition_count, &handle))
            .transpose()?;
        let shard_count = shard_counts().map(|(_, count)| count).sum();
        let guard = machine.config.guards_metrics().then(|| http::Guard::new(Arc::clone(&machine.passwords.known)));
        let scheme = if guard.is_some() { "https" } else { "http" };
        let pages = http::Pages::new(handle.clone(), shard_count, tls, guard, machine.config.metrics_queues_max);
        let http = http.and_then(|listener| http::start(listener, pages).doing("cannot serve HTTP"));

        let mut wiring =
            Vec::from_iter(shard_counts().map(|(node, count)| (node, connect_shards(count as u16, RING_SLOTS))));
        connect_members(&mut wiring, layout.partition_count, RING_SLOTS);
        let (config, mut members, mut greetings) = (&machine.config, Vec::new(), Vec::new());
        for (place, (_, links)) in layout.places.into_iter().zip(wiring) {
            members.push(threads::start_member(&place, links, &layout.nodes, config, &handle)?);
            let Place { directory, cores } = place;
            let name = if config.has_peers() { format!(" as node {}", directory.node()) } else { String::new() };
            greetings.push(format!(
                "serving {} partitions from {:?} on CPUs {cores:?}{name}",
                layout.partition_count,
                directory.path()
            ));
            machine.directories.push(directory);
        }
        let folder = config.domains.clone().map(|path| Box::new(Folder(path)) as Box<dyn DomainFolder>);
        let node = Node::new(config.for_node(), members, folder);
        let address = addresses.first().map(ToString::to_string).unwrap_or_default();
        let mut broker = Self { node, machine, listener, address, sockets, requests, last_command: 0 };
        broker.run_until(Node::is_serving)?;
        if let Some((peers, listener)) = broker.machine.peers.as_ref().zip(peer_listener) {
            peers.listen(listener).unwrap_or_else(|error| broker.node.fail(error));
        }

        match http {
            Ok(address) if broker.machine.config.guards_metrics() && broker.machine.config.tls.is_none() => {
                log(Notice::warning(
                    Code::NoMetrics,
                    format!("{address} serves only health checks: {}", http::GUARDED),
                ));
            }
            Ok(address) => greetings.insert(0, format!("metrics are at {scheme}://{address}/metrics")),
            Err(error) => log(Notice::warning(Code::NoMetrics, error.to_string())),
        }
        greetings.extend(addresses.iter().skip(1).map(|address| format!("clients can also connect to {address}")));
        greetings.extend(client_limit.open_files.map(|_| client_limit.explanation()));
        greetings.into_iter().for_each(|text| log(Notice::info(Code::Started, text)));
        Ok(broker)
    }

    /// Where a client finds it: over plain TCP, or else TLS, or else shared memory.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// A handle that ends [`run`](Self::run).
    pub fn stopper(&self) -> Stopper {
        Stopper(self.machine.node.clone())
    }

    /// Serves clients until it is stopped.
    ///
    /// # Errors
    /// The last disk has failed, or stored data is damaged and there is no replica to rebuild it from. The other
    /// partitions are closed in good order first.
    pub fn run(mut self) -> Result<(), BrokerError> {
        self.run_until(|node| !node.is_serving())?;
        self.listener.close();
        self.run_until(|_| false)
    }

    /// Turns the node until `is_done` holds or the node has finished. A node that has failed gives its error.
    fn run_until(&mut self, is_done: impl Fn(&Node<Socket>) -> bool) -> Result<(), BrokerError> {
        let doorbells = Arc::clone(&self.machine.node.doorbells);
        while !self.node.is_finished() {
            let now = monotonic_nanos();
            self.take_requests();
            if self.node.is_serving() {
                self.listener
                    .accept(&mut self.node, &mut self.sockets, now)
                    .into_iter()
                    .for_each(|notice| self.machine.log(notice));
            }
            self.node.turn(now, &mut self.machine);
            if is_done(&self.node) {
                return Ok(());
            }
            let due = self.listener.deadline().into_iter().fold(self.node.deadline(), u64::min);
            if due < u64::MAX {
                self.sockets.wake_by(due, now).doing("cannot set a timer")?;
            }
            if doorbells.node.may_sleep(|| self.node.has_mail() || self.node.is_finished()) {
                self.sockets.look(true, now).doing("cannot wait for events")?;
            }
            doorbells.node.woke();
        }
        self.node.take_failure().map_or(Ok(()), Err)
    }

    fn take_requests(&mut self) {
        for request in self.requests.try_iter() {
            match request {
                Request::Call(call) => call(&mut self.node),
                Request::Command(command, caller) => {
                    self.last_command += 1;
                    self.machine.callers.insert(self.last_command, caller);
                    self.node.submit(self.last_command, command);
                }
            }
        }
    }
}
