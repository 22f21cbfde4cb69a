//! Joins the client's protocol to the fake network and clock.

use std::io::{ErrorKind, IoSlice};
use std::time::Duration;

use bytes::{Buf, Bytes};
use tickspool_client::protocol::{Action, Identity, Protocol};
use tickspool_client::{Config, Error, Event};

use crate::env::{Env, NEVER};
use crate::member::Member;
use crate::network::{NetworkPlan, Socket, socket_pair};
use crate::tally::Count;

const ENDED: &str = "the connection ended";
/// The reasons for losing a connection that are no fault of what the broker sent.
const EXCUSES: [&str; 4] = [ENDED, "fallen silent", "has no leader", "is stopping"];
/// More than the broker's credit for a client, so that it is the broker that pushes back.
const POST_BYTES_MAX: usize = 32 << 20;

pub(crate) struct Driver {
    pub(super) protocol: Protocol,
    /// Tells this client from every other.
    pub(super) id: u64,
    name: Option<&'static str>,
    network: NetworkPlan,
    members: usize,
    /// The member that it tries first, and the one that it reached last.
    pub(crate) first_member: usize,
    pub(crate) member: usize,
    started_at: u64,
    socket: Option<Socket>,
    unsent: Bytes,
    /// When it must run, whatever its socket does.
    wake_at: u64,
    pub(super) connected_at: u64,
}

impl Driver {
    pub(super) fn new(network: NetworkPlan, members: usize, env: &mut Env) -> Self {
        Self::start(None, None, network, members, env)
    }

    /// A client that has the same producer's name in each of its lives.
    pub(super) fn named(name: &'static str, network: NetworkPlan, members: usize, env: &mut Env) -> Self {
        Self::start(Some(name), None, network, members, env)
    }

    /// A client with a user's name and password. It is replaced, and never restarted.
    pub(super) fn as_user(login: (&str, &str), network: NetworkPlan, members: usize, env: &mut Env) -> Self {
        Self::start(None, Some(login), network, members, env)
    }

    fn start(
        name: Option<&'static str>,
        login: Option<(&str, &str)>,
        network: NetworkPlan,
        members: usize,
        env: &mut Env,
    ) -> Self {
        // These names are never looked up: the protocol asks for a broker by its index.
        let config = Config::with_brokers((0..members).map(|index| format!("member-{index}.invalid:1")))
            .wait_for_broker(Duration::MAX)
            .post_bytes_max(POST_BYTES_MAX);
        let config = name.into_iter().fold(config, Config::producer);
        let config = login.into_iter().fold(config, |config, (user, password)| config.credentials(user, password));
        let id = env.rng.u64(..1 << 48);
        Self {
            protocol: new_protocol(config, id, env),
            id,
            name,
            network,
            members,
            first_member: id as usize % members,
            member: 0,
            started_at: env.now,
            socket: None,
            unsent: Bytes::new(),
            wake_at: env.now,
            connected_at: env.now,
        }
    }

    /// Has a client that has done nothing yet pause its feeds when this much waits for the application.
    pub(super) fn pause_feeds_at(&mut self, bytes: usize, env: &mut Env) {
        self.protocol = new_protocol(self.protocol.config().clone().broadcast_bytes_max(bytes), self.id, env);
    }

    /// Has a client that has done nothing yet speak as a stock SDK does.
    pub(super) fn drop_extensions(&mut self, env: &mut Env) {
        self.protocol = new_protocol(self.protocol.config().clone().extensions(false), self.id, env);
    }

    /// The process dies, and another takes its place.
    pub(super) fn restart(&mut self, env: &mut Env) {
        *self = Self::start(self.name, None, self.network, self.members, env);
    }

    pub(crate) fn cut(&self, env: &mut Env, unnoticed_max: u64) {
        self.socket.iter().for_each(|socket| socket.cut(env, unnoticed_max));
    }

    /// Whether it writes into the void, and has yet to find out.
    pub(super) fn is_cut(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| socket.is_cut())
    }

    /// The time on the client's clock.
    pub(super) fn now(&self, env: &Env) -> Duration {
        Duration::from_nanos(env.now - self.started_at)
    }

    pub(super) fn due(&self) -> u64 {
        self.socket.as_ref().map_or(NEVER, |socket| socket.due()).min(self.wake_at)
    }

    /// The application has something new to do.
    pub(super) fn wake(&mut self) {
        self.wake_at = 0;
    }

    /// Reads the socket and the clock. Returns whether the connection was lost.
    pub(super) fn take_input(&mut self, env: &mut Env, members: &mut [Member]) -> bool {
        let (now, was_connected, mut is_lost) = (self.now(env), self.protocol.is_connected(), false);
        self.wake_at = NEVER;
        if let Some(socket) = &self.socket {
            socket.take_edge(env.now);
            match socket.read(env.now, usize::MAX, |bytes| self.protocol.handle_input(now, bytes)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // The application gets to see these bytes before it hears of the end behind them.
                Ok(1..) if socket.has_hung_up() => self.wake_at = env.now,
                Ok(1..) => {}
                _ => {
                    self.protocol.handle_closed(now, ENDED);
                    is_lost = self.hang_up(env);
                }
            }
        }
        self.protocol.handle_time(now);
        // A client that leaves a node gives up the connection at once, and closes the socket only later.
        is_lost |= was_connected && !self.protocol.is_connected();
        while let Some(action) = self.protocol.poll_action() {
            match action {
                Action::Close => is_lost |= self.hang_up(env),
                Action::Connect(index) => {
                    let (ours, theirs) = socket_pair(self.network, env);
                    self.member = (self.first_member + index) % self.members;
                    if members[self.member].accept(theirs, env) {
                        (self.socket, self.connected_at) = (Some(ours), env.now);
                        self.protocol.handle_connected(now);
                    } else {
                        self.protocol.handle_closed(now, "refused");
                    }
                }
            }
        }
        is_lost
    }

    fn hang_up(&mut self, env: &mut Env) -> bool {
        env.tally.note(Count::LostConnections);
        self.unsent.clear();
        self.socket.take().is_some()
    }

    /// The next event that the application has to act on.
    pub(super) fn next_event(&mut self) -> Option<Event> {
        let event = self.protocol.next_event()?;
        match &event {
            Event::ConnectionLost { cause } if !EXCUSES.iter().any(|excuse| cause.contains(excuse)) => {
                panic!("a client gave up on what the broker sent: {cause}")
            }
            Event::QueueLost { error, .. } => panic!("a queue could not be opened again: {error}"),
            Event::PostDropped { guid, status } => panic!("{guid} got a second ACK, or a stranger's: {status:?}"),
            _ => Some(event),
        }
    }

    pub(super) fn give_output(&mut self, env: &Env) {
        let now = self.now(env);
        while let Some(socket) = &self.socket {
            if self.unsent.is_empty() {
                let Some(bytes) = self.protocol.poll_output(now) else { break };
                self.unsent = bytes;
            }
            let Ok(count) = socket.write(env.now, &[IoSlice::new(&self.unsent)]) else { break };
            self.unsent.advance(count);
        }
        let deadline = self.protocol.deadline().map_or(NEVER, |it| self.started_at + it.as_nanos() as u64);
        self.wake_at = self.wake_at.min(deadline);
    }
}

fn new_protocol(config: Config, id: u64, env: &mut Env) -> Protocol {
    let identity = Identity::new(std::array::from_fn(|index| id.to_le_bytes()[index]), env.rng.u64(..));
    Protocol::new(config, identity).expect("the settings are valid")
}

/// Whether an open was refused only because its node has begun a graceful stop, so that an application would try again.
pub(super) fn is_stopping(error: &Error) -> bool {
    matches!(error, Error::Refused { message, .. } if message.contains("is stopping"))
}
