//! The socket that clients connect to, and the limit on their number.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use tickspool_core::{Code, Notice};
use tickspool_shard::NewClient;
use tickspool_shard::runtime::{Sockets, keepalive};
use tickspool_wire::admin::Rights;

use super::descriptors::ClientLimit;
use super::lobby::Lobby;
use crate::config::BrokerConfig;
use crate::error::BrokerError;
use crate::node::Node;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
/// After this many connections the node thread turns to its other work, however fast more arrive.
const ACCEPTS_PER_TURN: usize = 1024;
/// How soon to try again when `accept` has failed.
const RETRY_NANOS: u64 = 10_000_000;
/// How long a connection beyond the limit has to say who it is.
const LOBBY_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Listener {
    pub(super) socket: TcpListener,
    limit: ClientLimit,
    /// Connections beyond the limit wait here until they have said who they are. So silent ones cannot take the few
    /// places from which a shard serves an operator, or tells a client of the limit.
    lobby: Lobby,
    /// Each connection that a shard has holds a reference, which is how they are counted.
    anonymous: Arc<Rights>,
    heartbeat_interval: Duration,
    /// When to accept again, if clients may be waiting for whom the edge-triggered epoll will send no further event.
    retry_at: Option<u64>,
    has_failed: bool,
    /// Why `accept` has begun to fail, until that is logged.
    failure: Option<io::Error>,
}

impl Listener {
    pub(super) fn bind(config: &BrokerConfig, limit: ClientLimit) -> Result<Self, BrokerError> {
        let bind = || {
            let socket = TcpListener::bind(config.listen)?;
            rustix::net::listen(&socket, BACKLOG)?;
            socket.set_nonblocking(true)?;
            Ok(socket)
        };
        Ok(Self {
            socket: bind().map_err(|cause| BrokerError::Listen { address: config.listen, cause })?,
            limit,
            lobby: Lobby::new(limit.extra_max, LOBBY_PATIENCE),
            anonymous: Arc::new(config.access.anonymous.clone()),
            heartbeat_interval: config.heartbeat_interval,
            retry_at: None,
            has_failed: false,
            failure: None,
        })
    }

    /// New clients are refused from here on, and so try another node at once.
    pub(super) fn close(&mut self) {
        // It fails only for a socket that is not listening.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Read);
        self.retry_at = None;
        self.lobby.clear();
    }

    /// When to call [`accept`](Self::accept) again, if nothing wakes the node thread first.
    pub(super) fn deadline(&self) -> Option<u64> {
        self.retry_at.into_iter().chain(self.lobby.deadline()).min()
    }

    /// Gives the node the new connections. Returns an alarm if that has begun to fail.
    pub(super) fn accept(&mut self, node: &mut Node<TcpStream>, sockets: &mut Sockets, now: u64) -> Option<Notice> {
        let (mut admitted, mut is_full) = (Vec::new(), false);
        self.retry_at = Some(now);
        for _ in 0..ACCEPTS_PER_TURN {
            let Some(client) = self.next_connection(now) else { break };
            let has_room = self.connections() < self.limit.connections_max;
            let client = if has_room { Some(client) } else { self.lobby.admit(client, sockets, now) };
            admitted.extend(client.and_then(|client| self.admit(client)));
            is_full |= !has_room;
        }
        admitted.extend(self.lobby.take_ready(sockets, now).into_iter().filter_map(|client| self.admit(client)));
        if is_full {
            node.warn(Code::LimitReached, format!("further clients are refused: {}", self.limit.explanation()));
        }
        admitted.into_iter().for_each(|(socket, new_client)| node.accept(socket, new_client));
        self.failure.take().map(|error| Notice::alarm(Code::AcceptFailed, format!("new clients have to wait: {error}")))
    }

    fn connections(&self) -> usize {
        Arc::strong_count(&self.anonymous) - 1
    }

    /// Counts the connection, or closes it if even the places beyond the limit are taken.
    fn admit(&self, (socket, address): (TcpStream, SocketAddr)) -> Option<(TcpStream, NewClient)> {
        let (others, ClientLimit { connections_max, extra_max, .. }) = (self.connections(), self.limit);
        let is_beyond = (others >= connections_max).then_some(connections_max);
        (others < connections_max + extra_max)
            .then(|| (socket, NewClient { address, anonymous: Arc::clone(&self.anonymous), is_beyond }))
    }

    fn next_connection(&mut self, now: u64) -> Option<(TcpStream, SocketAddr)> {
        loop {
            match self.socket.accept() {
                // It fails only for a client that has gone already.
                Ok((socket, _)) if self.prepare(&socket).is_err() => {}
                Ok(client) => return Some(client),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    let has_failed = error.kind() != io::ErrorKind::WouldBlock;
                    if !std::mem::replace(&mut self.has_failed, has_failed) && has_failed {
                        self.failure = Some(error);
                    }
                    self.retry_at = has_failed.then_some(now + RETRY_NANOS);
                    return None;
                }
            }
        }
    }

    fn prepare(&self, socket: &TcpStream) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        keepalive::enable(socket, self.heartbeat_interval)
    }
}
