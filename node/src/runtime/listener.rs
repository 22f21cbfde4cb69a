//! Takes in the clients of every entrance, within the limit on their number.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tickspool_core::{Code, Notice};
use tickspool_shard::NewClient;
use tickspool_shard::runtime::{Socket, Sockets};
use tickspool_transport::ipc::IpcListener;
use tickspool_wire::admin::{ClientAddress, Rights};

use super::descriptors::ClientLimit;
use super::entrance::Entrance;
use super::lobby::Lobby;
use crate::config::{BrokerConfig, IpcConfig};
use crate::error::BrokerError;
use crate::node::Node;

/// How soon to try again when `accept` has failed.
const RETRY_NANOS: u64 = 10_000_000;
/// How long a connection beyond the limit has to say who it is.
const LOBBY_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Listener {
    entrances: Vec<Entrance>,
    limit: ClientLimit,
    /// Connections beyond the limit wait here until they have said who they are. So silent ones cannot take the few
    /// places from which a shard serves an operator, or tells a client of the limit.
    lobby: Lobby,
    /// Each connection that a shard has holds a reference, which is how they are counted.
    anonymous: Arc<Rights>,
    /// When to accept again, if clients may be waiting for whom the edge-triggered epoll will send no further event.
    retry_at: Option<u64>,
    has_failed: bool,
}

impl Listener {
    pub(super) fn bind(config: &BrokerConfig, limit: ClientLimit) -> Result<Self, BrokerError> {
        let tcp = Entrance::tcp(config.listen, config.heartbeat_interval);
        let mut entrances = vec![tcp.map_err(|cause| BrokerError::Listen { address: config.listen, cause })?];
        if let Some(IpcConfig { path, group }) = &config.ipc {
            let bound = IpcListener::bind(path, *group);
            let socket = bound.map_err(|cause| BrokerError::IpcListen { path: path.clone(), cause })?;
            entrances.push(Entrance::Ipc { socket, last_number: 0 });
        }
        Ok(Self {
            entrances,
            limit,
            lobby: Lobby::new(limit.extra_max, LOBBY_PATIENCE),
            anonymous: Arc::new(config.access.anonymous.clone()),
            retry_at: None,
            has_failed: false,
        })
    }

    pub(super) fn address(&self) -> io::Result<SocketAddr> {
        self.entrances.iter().find_map(Entrance::tcp_address).ok_or(io::ErrorKind::NotConnected.into())
    }

    /// Has each new connection end a sleep in `sockets`.
    pub(super) fn wake(&self, sockets: &Sockets) -> io::Result<()> {
        self.entrances.iter().try_for_each(|entrance| sockets.wake_on(entrance))
    }

    /// New clients are refused from here on, and so try another node at once.
    pub(super) fn close(&mut self) {
        self.entrances.clear();
        self.retry_at = None;
        self.lobby.clear();
    }

    /// When to call [`accept`](Self::accept) again, if nothing wakes the node thread first.
    pub(super) fn deadline(&self) -> Option<u64> {
        self.retry_at.into_iter().chain(self.lobby.deadline()).min()
    }

    /// Gives the node the new connections. Returns an alarm if that has begun to fail.
    pub(super) fn accept(&mut self, node: &mut Node<Socket>, sockets: &mut Sockets, now: u64) -> Option<Notice> {
        let (mut has_more, mut failure) = (false, None);
        for entrance in 0..self.entrances.len() {
            match self.accept_at(entrance, node, sockets, now) {
                Ok(()) => has_more = true,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => failure = Some(error),
            }
        }
        self.lobby.take_ready(sockets, now).into_iter().for_each(|client| self.admit(client, node));
        self.retry_at = if has_more { Some(now) } else { failure.as_ref().map(|_| now + RETRY_NANOS) };
        let had_failed = std::mem::replace(&mut self.has_failed, failure.is_some());
        let new_failure = failure.filter(|_| !had_failed);
        new_failure.map(|error| Notice::alarm(Code::AcceptFailed, format!("new clients have to wait: {error}")))
    }

    /// Takes one turn's connections from an entrance, or fewer with the error that came next.
    fn accept_at(
        &mut self,
        entrance: usize,
        node: &mut Node<Socket>,
        sockets: &mut Sockets,
        now: u64,
    ) -> io::Result<()> {
        for _ in 0..self.entrances[entrance].accepts_per_turn() {
            match self.entrances[entrance].accept() {
                Ok(client) if self.connections() < self.limit.connections_max => self.admit(client, node),
                Ok(client) => {
                    node.warn(Code::LimitReached, format!("further clients are refused: {}", self.limit.explanation()));
                    self.lobby.admit(client, sockets, now).into_iter().for_each(|client| self.admit(client, node));
                }
                Err(error) => match error.kind() {
                    io::ErrorKind::ConnectionAborted => {}
                    io::ErrorKind::QuotaExceeded => {
                        node.warn(Code::LimitReached, format!("further clients are refused: {error}"));
                    }
                    _ => return Err(error),
                },
            }
        }
        Ok(())
    }

    fn connections(&self) -> usize {
        Arc::strong_count(&self.anonymous) - 1
    }

    /// Counts the connection and gives it to the node, or closes it if even the places beyond the limit are taken.
    fn admit(&self, (socket, address): (Socket, ClientAddress), node: &mut Node<Socket>) {
        let (others, ClientLimit { connections_max, extra_max, .. }) = (self.connections(), self.limit);
        if others < connections_max + extra_max {
            let is_beyond = (others >= connections_max).then_some(connections_max);
            node.accept(socket, NewClient { address, anonymous: Arc::clone(&self.anonymous), is_beyond });
        }
    }
}
