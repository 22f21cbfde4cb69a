//! Does clients' TLS handshakes on a thread of its own, so that neither a shard nor the node thread spends time on one.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustls::{ServerConfig, ServerConnection};
use tickspool_shard::runtime::{Doorbells, Socket};
use tickspool_transport::tls::{HANDSHAKE_BYTE, TlsLayer};
use tickspool_wire::control::{
    Authentication, AuthenticationResponse, BrokerResponse, Negotiation, PROTOCOL_VERSION, Status, StatusCategory,
};
use tickspool_wire::{Encoding, EventHeader, EventType, EventWriter};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::certificate::user_of;
use super::settings::SettingsInForce;
use crate::runtime::machine;

const PATIENCE: Duration = Duration::from_secs(5);
const PLAIN_TEXT_REFUSAL: &str = "this port takes only TLS; write the broker's address as tls://HOST:PORT";

/// A connection whose handshake is over.
pub(in crate::runtime) struct Secured {
    pub(in crate::runtime) socket: Socket,
    pub(in crate::runtime) address: SocketAddr,
    pub(in crate::runtime) certified_user: Option<String>,
}

/// A connection, or a line for the log. With it comes its place among those that count against the limit.
type Outcome = (Result<Secured, String>, Arc<()>);

/// The node thread's side of the handshakes.
pub(in crate::runtime) struct Handshakes {
    runtime: Handle,
    settings: SettingsInForce,
    doorbells: Arc<Doorbells>,
    /// Oldest first. One more than `capacity` ends the oldest, so that stalled ones keep nobody out.
    in_progress: VecDeque<JoinHandle<()>>,
    capacity: usize,
    /// Each socket holds a share until it is closed or taken.
    places: Arc<()>,
    outcomes: (mpsc::Sender<Outcome>, mpsc::Receiver<Outcome>),
    /// The thread ends when this is dropped.
    _running: tokio::sync::oneshot::Sender<()>,
}

impl Handshakes {
    pub(in crate::runtime) fn start(
        settings: SettingsInForce,
        capacity: usize,
        doorbells: Arc<Doorbells>,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
        let (handle, (_running, stopped)) = (runtime.handle().clone(), tokio::sync::oneshot::channel());
        std::thread::Builder::new().name("tls-handshakes".to_owned()).spawn(move || {
            machine::yield_to_shards();
            runtime.block_on(stopped)
        })?;
        let (in_progress, places) = Default::default();
        Ok(Self {
            runtime: handle,
            settings,
            doorbells,
            in_progress,
            capacity,
            places,
            outcomes: mpsc::channel(),
            _running,
        })
    }

    /// False while the thread is so far behind that it has not even closed those that were ended.
    pub(in crate::runtime) fn has_room(&self) -> bool {
        Arc::strong_count(&self.places) <= 2 * self.capacity
    }

    /// Starts on a non-blocking socket. Returns a line for the log if that has ended another handshake.
    pub(in crate::runtime) fn begin(&mut self, socket: TcpStream, address: SocketAddr) -> Option<String> {
        let (server, place) = (Arc::clone(&self.settings.get().server), Arc::clone(&self.places));
        let (outcomes, doorbells) = (self.outcomes.0.clone(), Arc::clone(&self.doorbells));
        self.in_progress.retain(|task| !task.is_finished());
        self.in_progress.push_back(self.runtime.spawn(async move {
            let timed = tokio::time::timeout(PATIENCE, shake_hands(socket, address, server)).await;
            let overdue = |_| Err(io::Error::other(format!("the limit is {PATIENCE:?} for a handshake")));
            // Without the port, the log can tell that it has said this before.
            let outcome = timed.unwrap_or_else(overdue).map_err(|cause| format!("{}: {cause}", address.ip()));
            if outcome.transpose().is_some_and(|outcome| outcomes.send((outcome, place)).is_ok()) {
                doorbells.node.ring_anyway();
            }
        }));
        let is_overfull = self.in_progress.len() > self.capacity;
        self.in_progress.pop_front_if(|_| is_overfull)?.abort();
        Some(format!("the limit is {} TLS handshakes at once, so the oldest are ended", self.capacity))
    }

    /// The next connection that is ready, or why one has failed.
    pub(in crate::runtime) fn take_outcome(&self) -> Option<Result<Secured, String>> {
        self.outcomes.1.try_recv().ok().map(|(outcome, _)| outcome)
    }
}

/// Gives `None` for a connection that ends without a byte, as a load balancer's check does.
async fn shake_hands(socket: TcpStream, address: SocketAddr, server: Arc<ServerConfig>) -> io::Result<Option<Secured>> {
    // SAFETY: the registration owns the socket, so its descriptor stays open and unchanged.
    let socket = unsafe { AsyncFd::register(socket) }?;
    let mut first = [0];
    match socket.async_io(Interest::READABLE, |socket| socket.peek(&mut first)).await {
        Ok(0) | Err(_) => return Ok(None),
        Ok(_) if first == [HANDSHAKE_BYTE] => {}
        Ok(_) => {
            refuse_plain_text(socket.get_ref());
            return Err(io::Error::other("it sent plain text to the TLS port"));
        }
    }
    let mut layer = TlsLayer::new(ServerConnection::new(server).map_err(io::Error::other)?);
    while let Err(error) = layer.advance_handshake(socket.get_ref()) {
        let interest = if layer.wants_write() { Interest::WRITABLE } else { Interest::READABLE };
        match error.kind() {
            io::ErrorKind::Interrupted => tokio::task::coop::consume_budget().await,
            io::ErrorKind::WouldBlock => socket.ready(interest).await?.clear_ready(),
            _ => return Err(error),
        }
    }
    let certified_user = layer.peer_certificate().map(user_of);
    Ok(Some(Secured { socket: Socket::tls(socket.into_inner(), layer), address, certified_user }))
}

/// Answers in the client protocol, so that the client can name the cause too.
fn refuse_plain_text(mut socket: &TcpStream) {
    let (mut request, mut answer) = ([0; 4096], EventWriter::new());
    let count = socket.read(&mut request).unwrap_or(0);
    let header = EventHeader::peek(&request[..count]).ok().flatten();
    let encoding = header.map_or(Encoding::Ber, |header| header.encoding);
    let status = Status::new(StatusCategory::Refused, -1, PLAIN_TEXT_REFUSAL);
    if header.is_some_and(|header| header.event_type == EventType::Authentication) {
        answer.control(&Authentication::Response(AuthenticationResponse { status, lifetime_ms: None }), encoding);
    } else {
        let response = BrokerResponse { result: status, protocol_version: PROTOCOL_VERSION, ..Default::default() };
        answer.control(&Negotiation::BrokerResponse(response), encoding);
    }
    // A new socket has room for it, and a client that has gone needs no answer.
    let _ = socket.write(&answer.take());
}
