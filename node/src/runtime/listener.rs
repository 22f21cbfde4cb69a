//! Takes in the clients of every entrance, within the limit on their number.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tickspool_core::{Code, Notice};
use tickspool_shard::NewClient;
use tickspool_shard::runtime::{Doorbells, Socket, Sockets};
use tickspool_transport::Address;
use tickspool_transport::ipc::IpcListener;
use tickspool_wire::admin::Rights;

use super::descriptors::ClientLimit;
use super::entrance::{Accepted, Arrival, Entrance};
use super::lobby::Lobby;
use super::tls::{Handshakes, Secured, SettingsInForce};
use crate::config::{BrokerConfig, IpcConfig};
use crate::error::BrokerError;
use crate::node::Node;

/// How soon to try again when `accept` has failed.
const RETRY_NANOS: u64 = 10_000_000;
/// How long a connection beyond the limit has to say who it is.
const LOBBY_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Listener {
    entrances: Vec<Entrance>,
    /// It is there once the broker has started, if an entrance takes TLS.
    handshakes: Option<Handshakes>,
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
        let mut entrances = Vec::new();
        if let Some(address) = config.listen {
            let bound = Entrance::tcp(address, config.heartbeat_interval, false);
            entrances.push(bound.map_err(|cause| BrokerError::Listen { address, cause })?);
        }
        if let Some(address) = config.tls_listen() {
            let bound = Entrance::tcp(address, config.heartbeat_interval, true);
            entrances.push(bound.map_err(|cause| BrokerError::TlsListen { address, cause })?);
        }
        if let Some(IpcConfig { path, group }) = &config.ipc {
            let bound = IpcListener::bind(path, *group);
            let socket = bound.map_err(|cause| BrokerError::IpcListen { path: path.clone(), cause })?;
            entrances.push(Entrance::Ipc { socket, last_number: 0 });
        }
        Ok(Self {
            entrances,
            handshakes: None,
            limit,
            lobby: Lobby::new(limit.extra_max, LOBBY_PATIENCE),
            anonymous: Arc::new(config.access.anonymous.clone()),
            retry_at: None,
            has_failed: false,
        })
    }

    /// Where clients find it: over plain TCP first, then TLS, then shared memory.
    pub(super) fn addresses(&self) -> io::Result<Vec<Address>> {
        self.entrances.iter().map(Entrance::address).collect()
    }

    /// Starts the thread for TLS handshakes, if one is needed.
    pub(super) fn serve_tls(&mut self, settings: SettingsInForce, doorbells: Arc<Doorbells>) -> io::Result<()> {
        if self.entrances.iter().any(Entrance::is_tls) {
            self.handshakes = Some(Handshakes::start(settings, self.limit.extra_max, doorbells)?);
        }
        Ok(())
    }

    /// Has each new connection end a sleep in `sockets`.
    pub(super) fn wake(&self, sockets: &Sockets) -> io::Result<()> {
        self.entrances.iter().try_for_each(|entrance| sockets.wake_on(entrance))
    }

    /// New clients are refused from here on, and so try another node at once.
    pub(super) fn close(&mut self) {
        self.entrances.clear();
        (self.handshakes, self.retry_at) = (None, None);
        self.lobby.clear();
    }

    /// When to call [`accept`](Self::accept) again, if nothing wakes the node thread first.
    pub(super) fn deadline(&self) -> Option<u64> {
        self.retry_at.into_iter().chain(self.lobby.deadline()).min()
    }

    /// Gives the node the new connections. Returns an alarm if that has begun to fail.
    pub(super) fn accept(&mut self, node: &mut Node<Socket>, sockets: &mut Sockets, now: u64) -> Option<Notice> {
        let mut failure = None;
        self.retry_at = None;
        for entrance in 0..self.entrances.len() {
            let retry_at = self.accept_at(entrance, node, sockets, now).unwrap_or_else(|error| {
                failure = Some(error);
                Some(now + RETRY_NANOS)
            });
            self.retry_at = self.retry_at.into_iter().chain(retry_at).min();
        }
        while let Some(outcome) = self.handshakes.as_ref().and_then(Handshakes::take_outcome) {
            match outcome {
                Ok(Secured { socket, address, certified_user }) => {
                    self.take_in(Arrival { socket, address: address.into(), certified_user }, node, sockets, now);
                }
                Err(text) => node.warn(Code::TlsHandshakeFailed, text),
            }
        }
        self.lobby.take_ready(sockets, now).into_iter().for_each(|client| self.admit(client, node));
        let had_failed = std::mem::replace(&mut self.has_failed, failure.is_some());
        let new_failure = failure.filter(|_| !had_failed);
        new_failure.map(|error| Notice::alarm(Code::AcceptFailed, format!("new clients have to wait: {error}")))
    }

    /// Takes one turn's connections from an entrance. Returns when to come back, unless it has no more.
    fn accept_at(
        &mut self,
        entrance: usize,
        node: &mut Node<Socket>,
        sockets: &mut Sockets,
        now: u64,
    ) -> io::Result<Option<u64>> {
        for _ in 0..self.entrances[entrance].accepts_per_turn() {
            if self.entrances[entrance].is_tls() && !self.handshakes.as_ref().is_some_and(Handshakes::has_room) {
                return Ok(Some(now + RETRY_NANOS));
            }
            match self.entrances[entrance].accept() {
                Ok(Accepted::Ready(client)) => self.take_in(client, node, sockets, now),
                Ok(Accepted::NeedsHandshake(socket, address)) => {
                    let warning = self.handshakes.as_mut().and_then(|handshakes| handshakes.begin(socket, address));
                    warning.into_iter().for_each(|text| node.warn(Code::LimitReached, text));
                }
                Err(error) => match error.kind() {
                    io::ErrorKind::WouldBlock => return Ok(None),
                    io::ErrorKind::ConnectionAborted => {}
                    io::ErrorKind::QuotaExceeded => {
                        node.warn(Code::LimitReached, format!("further clients are refused: {error}"));
                    }
                    _ => return Err(error),
                },
            }
        }
        Ok(Some(now))
    }

    /// Admits a client, or beyond the limit has it wait in the lobby.
    fn take_in(&mut self, client: Arrival, node: &mut Node<Socket>, sockets: &mut Sockets, now: u64) {
        if self.connections() < self.limit.connections_max {
            return self.admit(client, node);
        }
        node.warn(Code::LimitReached, format!("further clients are refused: {}", self.limit.explanation()));
        self.lobby.admit(client, sockets, now).into_iter().for_each(|client| self.admit(client, node));
    }

    fn connections(&self) -> usize {
        Arc::strong_count(&self.anonymous) - 1
    }

    /// Counts the connection and gives it to the node, or closes it if even the places beyond the limit are taken.
    fn admit(&self, Arrival { socket, address, certified_user }: Arrival, node: &mut Node<Socket>) {
        let (others, ClientLimit { connections_max, extra_max, .. }) = (self.connections(), self.limit);
        if others < connections_max + extra_max {
            let is_beyond = (others >= connections_max).then_some(connections_max);
            node.accept(
                socket,
                NewClient { address, anonymous: Arc::clone(&self.anonymous), certified_user, is_beyond },
            );
        }
    }
}
