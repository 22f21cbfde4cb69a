//! Makes the connections between nodes, on threads that may block, and gives each to the node once it is proved.

mod handshake;
mod keys;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::Builder;
use std::time::{Duration, Instant};

use tickspool_core::{Code, NodeId, PartitionId};
use tickspool_shard::Channel;
use tickspool_shard::runtime::{Socket, monotonic_nanos};
use tickspool_transport::tls::TlsLayer;

use self::handshake::{Identity, Refusal};
use self::keys::ClusterKeys;
use super::handle::NodeHandle;
use super::workers::Workers;
use crate::config::ClusterConfig;
use crate::error::{BrokerError, Describe};
use crate::node::DialFailure;

/// How long to wait for a connection, and then for its handshake.
const PATIENCE: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);
/// A handshake beyond this many ends the oldest, so that silent connections cannot keep a peer out.
const HANDSHAKES_MAX: usize = 64;

/// What a node proves, and then says, at the start of a connection.
struct Credentials {
    keys: ClusterKeys,
    identity: Identity,
}

pub(super) struct PeerNetwork {
    credentials: Arc<Credentials>,
    node: NodeHandle,
    /// A thread for each node, so that one which does not answer delays no other.
    diallers: BTreeMap<NodeId, Workers<Channel>>,
}

impl PeerNetwork {
    pub(super) fn bind(config: &ClusterConfig) -> Result<TcpListener, BrokerError> {
        let address = &config.peers[&config.node];
        TcpListener::bind(address).map_err(|cause| BrokerError::PeerListen { address: address.clone(), cause })
    }

    pub(super) fn new(config: &ClusterConfig, partition_count: u16, node: &NodeHandle) -> Result<Self, BrokerError> {
        let clusters = vec![OnceLock::new(); partition_count.into()];
        let keys = ClusterKeys::derive(&config.secrets).map_err(io::Error::other).doing("cannot use the secret")?;
        let credentials = Arc::new(Credentials { keys, identity: Identity { node: config.node, clusters } });
        let mut diallers = BTreeMap::new();
        for (&peer, address) in config.peers.range(..config.node) {
            let (credentials, node, address) = (Arc::clone(&credentials), node.clone(), address.clone());
            let connect = move |channel| {
                let outcome = dial(&address, channel, &credentials).map_err(|refusal| DialFailure {
                    reason: format!("cannot connect to node {peer} at {address}: {refusal}"),
                    is_refusal: !matches!(refusal, Refusal::Io(_)),
                });
                node.tell(move |node| node.dialled(channel, outcome, monotonic_nanos()));
            };
            diallers.insert(
                peer,
                Workers::start(&format!("peer-dialler-{peer}"), 1, 1, connect).doing("cannot start a thread")?,
            );
        }
        Ok(Self { credentials, node: node.clone(), diallers })
    }

    /// Call once the members have recovered, and so know which cluster they belong to.
    pub(super) fn listen(&self, listener: TcpListener) -> Result<(), BrokerError> {
        let (credentials, node) = (Arc::clone(&self.credentials), self.node.clone());
        let thread =
            Builder::new().name("peer-listener".to_owned()).spawn(move || listen(&listener, &credentials, &node));
        thread.map(drop).doing("cannot start a thread")
    }

    pub(super) fn learn_cluster(&self, partition: PartitionId, cluster: u128) {
        self.credentials.identity.clusters[usize::from(partition.0)].get_or_init(|| cluster);
    }

    pub(super) fn dial(&self, channel: Channel) {
        self.diallers[&channel.node].offer(channel).expect("a node makes one connection to a peer at a time");
    }
}

fn listen(listener: &TcpListener, credentials: &Arc<Credentials>, node: &NodeHandle) {
    let mut in_progress = VecDeque::<Weak<TcpStream>>::new();
    loop {
        let Ok((socket, address)) = listener.accept() else {
            // Most likely no descriptor is free, which the clients' listener reports.
            std::thread::sleep(ACCEPT_RETRY_PAUSE);
            continue;
        };
        in_progress.retain(|socket| socket.strong_count() > 0);
        if in_progress.len() >= HANDSHAKES_MAX
            && let Some(oldest) = in_progress.pop_front().and_then(|oldest| oldest.upgrade())
        {
            end_handshake(oldest);
        }
        let (credentials, node, socket) = (Arc::clone(credentials), node.clone(), Arc::new(socket));
        in_progress.push_back(Arc::downgrade(&socket));
        let take = move || {
            let layer = credentials.keys.for_listener();
            match shake_hands(&socket, layer, |layer| credentials.identity.take(layer.over(&socket))) {
                // Another thread holds the socket only while it is ending this handshake.
                Ok((layer, channel)) => {
                    if let Some(socket) = Arc::into_inner(socket) {
                        node.tell(move |node| node.peer_connected(channel, Socket::tls(socket, layer)));
                    }
                }
                // This is a port scan or a peer that has timed out, and is not worth a line in the log.
                Err(Refusal::Io(_)) => {}
                Err(refusal) => node
                    .tell(move |node| node.warn(Code::PeerUnreachable, format!("refused {}: {refusal}", address.ip()))),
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

/// The name is looked up each time, since a replaced machine may have another address.
fn dial(address: &str, channel: Channel, credentials: &Credentials) -> Result<Socket, Refusal> {
    let mut outcome = Err(io::Error::other("the name has no address"));
    for address in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE));
    }
    let socket = outcome?;
    let greet = |layer: &mut TlsLayer| credentials.identity.dial(layer.over(&socket), channel);
    let (layer, ()) = shake_hands(&socket, credentials.keys.for_dialler(), greet).map_err(Refusal::explain_silence)?;
    Ok(Socket::tls(socket, layer))
}

/// Does the TLS handshake and then `greet`, and leaves the socket as a shard needs it.
fn shake_hands<T>(
    socket: &TcpStream,
    layer: Result<TlsLayer, rustls::Error>,
    greet: impl FnOnce(&mut TlsLayer) -> Result<T, Refusal>,
) -> Result<(TlsLayer, T), Refusal> {
    let mut layer = layer.map_err(io::Error::other)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    layer.shake_hands_by(socket, Instant::now() + PATIENCE)?;
    let outcome = greet(&mut layer)?;
    socket.set_nonblocking(true)?;
    Ok((layer, outcome))
}
