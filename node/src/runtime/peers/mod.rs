//! Makes the connections between nodes, on threads that may block, and gives each to the host once it is proved.
//!
//! The node with the higher id dials. So a node that joins later needs no other to be restarted with its address.

mod handshake;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::Builder;
use std::time::Duration;

use tickspool_core::PartitionId;

use self::handshake::{Credentials, Refusal};
use super::error::{BrokerError, Describe};
use super::{ClusterConfig, machine};
use tickspool_shard::Channel;
use tickspool_shard::runtime::Doorbells;
use tickspool_shard::{Lane, NodeId};

/// For connecting, and for each step of the handshake.
const PATIENCE: Duration = Duration::from_secs(2);
const REDIAL_PAUSE: Duration = Duration::from_millis(100);
const REFUSED_PAUSE: Duration = Duration::from_secs(1);
/// One more ends the oldest, so that strangers who connect and say nothing cannot keep a peer out.
const HANDSHAKES_MAX: usize = 64;

pub(super) enum Arrival {
    Connected(Channel, TcpStream),
    Trouble(String),
}

/// What the threads share.
struct Exchange {
    credentials: Credentials,
    arrivals: Sender<Arrival>,
    doorbells: Arc<Doorbells>,
}

pub(super) struct PeerNetwork {
    exchange: Arc<Exchange>,
    arrivals: Receiver<Arrival>,
    diallers: BTreeMap<NodeId, Sender<Channel>>,
}

impl PeerNetwork {
    /// `clusters` has each partition's cluster id, if that is known yet.
    pub(super) fn start(
        config: &ClusterConfig,
        listener: TcpListener,
        clusters: Vec<Option<u128>>,
        doorbells: Arc<Doorbells>,
    ) -> Result<Self, BrokerError> {
        let partitions = (0..clusters.len() as u16).map(PartitionId);
        let clusters = clusters.into_iter().map(|cluster| cluster.map_or_else(OnceLock::new, OnceLock::from)).collect();
        let credentials = Credentials { node: config.node, secret: config.secret.0.clone(), clusters };
        let (sender, arrivals) = mpsc::channel();
        let exchange = Arc::new(Exchange { credentials, arrivals: sender, doorbells });
        let shared = Arc::clone(&exchange);
        Builder::new()
            .name("peer-listener".to_owned())
            .spawn(move || listen(&listener, &shared))
            .doing("cannot start a thread")?;

        let mut diallers = BTreeMap::new();
        for (&node, address) in config.peers.range(..config.node) {
            let wanted = partitions
                .clone()
                .flat_map(|partition| Lane::ALL.map(|lane| Channel { partition, node, lane }))
                .collect();
            let ((sender, lost), shared, address) = (mpsc::channel(), Arc::clone(&exchange), address.clone());
            let dial = move || keep_dialling(&address, wanted, &lost, &shared);
            Builder::new().name(format!("peer-dialler-{node}")).spawn(dial).doing("cannot start a thread")?;
            diallers.insert(node, sender);
        }
        Ok(Self { exchange, arrivals, diallers })
    }

    pub(super) fn next_arrival(&self) -> Option<Arrival> {
        self.arrivals.try_recv().ok()
    }

    pub(super) fn learn_cluster(&self, partition: PartitionId, cluster: u128) {
        self.exchange.credentials.clusters[usize::from(partition.0)].get_or_init(|| cluster);
    }

    /// Has the connection made again, if that is this node's part.
    pub(super) fn lost(&self, channel: Channel) {
        if let Some(dialler) = self.diallers.get(&channel.node) {
            dialler.send(channel).expect("the thread ends only when its sender is dropped");
        }
    }
}

impl Exchange {
    fn announce(&self, arrival: Arrival) {
        if self.arrivals.send(arrival).is_ok() {
            self.doorbells.node.ring_anyway();
        }
    }
}

fn listen(listener: &TcpListener, exchange: &Arc<Exchange>) {
    let mut in_progress = VecDeque::<Weak<TcpStream>>::new();
    loop {
        let Ok((socket, address)) = listener.accept() else {
            // Most likely no descriptor is free, which the clients' listener reports.
            std::thread::sleep(REDIAL_PAUSE);
            continue;
        };
        in_progress.retain(|socket| socket.strong_count() > 0);
        if in_progress.len() >= HANDSHAKES_MAX
            && let Some(oldest) = in_progress.pop_front().and_then(|oldest| oldest.upgrade())
        {
            end_handshake(oldest);
        }
        let (exchange, socket) = (Arc::clone(exchange), Arc::new(socket));
        in_progress.push_back(Arc::downgrade(&socket));
        let take = move || {
            match shake_hands(&socket, |nonce| exchange.credentials.take(&*socket, nonce)) {
                // It is shared only while it is being ended.
                Ok(channel) => Arc::into_inner(socket)
                    .into_iter()
                    .for_each(|it| exchange.announce(Arrival::Connected(channel, it))),
                // A port scan, or a peer that grew tired of waiting.
                Err(Refusal::Io(_)) => {}
                Err(refusal) => exchange.announce(Arrival::Trouble(format!("refused {}: {refusal}", address.ip()))),
            }
        };
        // Without a thread the socket closes, and its peer dials again.
        let _ = Builder::new().name("peer-handshake".to_owned()).spawn(take);
    }
}

/// Waits until the handshake's thread has closed the socket, so that a burst of strangers holds no more descriptors
/// than are kept for handshakes. The thread only ever waits for that socket, so it ends at once.
fn end_handshake(socket: Arc<TcpStream>) {
    let _ = socket.shutdown(Shutdown::Both);
    let closed = Arc::downgrade(&socket);
    drop(socket);
    while closed.strong_count() > 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn keep_dialling(address: &str, mut wanted: BTreeSet<Channel>, lost: &Receiver<Channel>, exchange: &Exchange) {
    loop {
        let pause =
            match wanted.first().copied().map(|channel| (channel, dial(address, channel, &exchange.credentials))) {
                None => Duration::MAX,
                Some((channel, Ok(socket))) => {
                    wanted.remove(&channel);
                    exchange.announce(Arrival::Connected(channel, socket));
                    Duration::ZERO
                }
                Some((channel, Err(refusal))) => {
                    exchange.announce(Arrival::Trouble(format!(
                        "cannot connect to node {} at {address}: {refusal}",
                        channel.node
                    )));
                    if matches!(refusal, Refusal::Io(_)) { REDIAL_PAUSE } else { REFUSED_PAUSE }
                }
            };
        match lost.recv_timeout(pause) {
            Ok(channel) => wanted.extend(lost.try_iter().chain([channel])),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// The name is looked up each time, since a replaced machine may have another address.
fn dial(address: &str, channel: Channel, credentials: &Credentials) -> Result<TcpStream, Refusal> {
    let mut outcome = Err(io::Error::other("the name has no address"));
    for address in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE));
    }
    let socket = outcome?;
    shake_hands(&socket, |nonce| credentials.dial(&socket, channel, nonce))?;
    Ok(socket)
}

/// Leaves the socket as a shard needs it.
fn shake_hands<T>(socket: &TcpStream, exchange: impl FnOnce(u128) -> Result<T, Refusal>) -> Result<T, Refusal> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    let outcome = exchange(machine::random().map_err(io::Error::other)?)?;
    socket.set_nonblocking(true)?;
    Ok(outcome)
}
