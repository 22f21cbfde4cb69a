//! A protocol with a non-blocking socket and a clock: what every driver is made of.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use tickspool_transport::ipc::IpcStream;

use super::dialler::Dialler;
use super::sender::Sender;
use super::socket::{Socket, Wait};
use crate::protocol::{Action, Identity, Protocol};
use crate::{Config, Delivery, Error, Post, Queue, Subscription, Token};

/// A client that has had no turn for this long is idle, so its next post or confirm is written at once.
const TURN_INTERVAL: Duration = Duration::from_millis(1);
/// Only its socket shows that a broker behind shared memory has gone, so a client that never sleeps looks this often.
const HANG_UP_CHECK_INTERVAL: Duration = Duration::from_millis(1);

struct Connection {
    socket: Arc<Socket>,
    established: bool,
    sender: Sender,
}

pub(super) struct Engine {
    pub(super) protocol: Protocol,
    started: Instant,
    last_turn: Duration,
    last_tick: Timespec,
    connection: Option<Connection>,
    wants_flusher: bool,
    /// The application waits on the descriptor by itself, so each turn must leave that telling the truth.
    is_watched: AtomicBool,
    hang_up_check_due: Duration,
    pub(super) dialler: Dialler,
}

impl Engine {
    pub(super) fn new(config: Config, wants_flusher: bool) -> Result<Self, Error> {
        Ok(Self {
            dialler: Dialler::new(&config)?,
            protocol: Protocol::new(config, identity()?)?,
            started: Instant::now(),
            last_turn: Duration::ZERO,
            last_tick: Timespec::default(),
            connection: None,
            wants_flusher,
            is_watched: false.into(),
            hang_up_check_due: Duration::ZERO,
        })
    }

    #[inline]
    pub(super) fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub(super) fn socket(&self) -> Option<&Arc<Socket>> {
        self.connection.as_ref().map(|connection| &connection.socket)
    }

    /// The socket, for an application that waits on it. Over shared memory each turn makes a system call from now on.
    pub(super) fn watched_socket(&self) -> Option<&Arc<Socket>> {
        self.is_watched.store(true, Ordering::Relaxed);
        self.ipc().map(IpcStream::ask_for_input);
        self.socket()
    }

    #[inline]
    pub(super) fn ipc(&self) -> Option<&IpcStream> {
        self.socket()?.as_ipc()
    }

    /// What a driver must wait for, having found nothing to do.
    pub(super) fn prepare_to_wait(&self) -> Wait {
        self.socket().map_or(Wait::Readable, |socket| socket.prepare_to_wait(self.wants_write()))
    }

    pub(super) fn wants_write(&self) -> bool {
        self.connection.as_ref().is_some_and(|c| match c.established {
            true => c.sender.has_backlog() || self.protocol.has_output(),
            false => !c.socket.awaits_answer(),
        })
    }

    pub(super) fn is_flushed(&self) -> bool {
        !self.protocol.has_unsent_posts()
            && !self.connection.as_ref().is_some_and(|c| c.established && self.wants_write())
    }

    /// Whether a driver that has no need to wait should take a turn all the same.
    fn is_overdue(&self) -> bool {
        self.now() >= self.last_turn + TURN_INTERVAL
    }

    /// Whether a driver should take a turn before it hands over a message that has already arrived. Taking the last one
    /// may have left output that a feed is waiting for.
    #[inline]
    pub(super) fn should_catch_up(&self) -> bool {
        self.protocol.has_control_output() || self.is_overdue()
    }

    /// Whether to take a turn after adding a post. Without a connection, turns are needed only to reconnect.
    pub(super) fn should_write(&self) -> bool {
        self.protocol.is_connected() || self.is_overdue()
    }

    /// Adds a post to a burst that the flusher will write. `None` means that the caller must post it and take a turn.
    #[inline]
    pub(super) fn post_in_burst(&mut self, queue: Queue, post: &Post<'_>) -> Option<Result<Token, Error>> {
        let Self { connection, protocol, started, last_turn, .. } = self;
        // Only the first post of a burst reads the clock.
        let is_idle = || started.elapsed() >= *last_turn + TURN_INTERVAL;
        connection.as_mut()?.sender.join_burst(is_idle, |pending| pending.post(protocol, queue, post))
    }

    /// Like [`post_in_burst`](Self::post_in_burst). A confirm waits for others only while more messages do.
    #[inline]
    pub(super) fn confirm_in_burst(&mut self, delivery: Delivery) -> Option<Result<(), Error>> {
        if !self.protocol.has_messages() || self.is_overdue() {
            return None;
        }
        let Self { connection, protocol, .. } = self;
        connection.as_mut()?.sender.join_burst(|| false, |pending| pending.confirm(protocol, delivery))
    }

    /// How long to wait for the socket: until the protocol's next deadline, or the caller's.
    pub(super) fn wait_time(&self, deadline: Option<Duration>) -> Duration {
        let deadline = deadline.into_iter().chain(self.protocol.deadline()).min();
        deadline.map_or(Duration::ZERO, |deadline| deadline.saturating_sub(self.now()))
    }

    pub(super) fn deadline_after(&self, timeout: Duration) -> Option<Duration> {
        self.now().checked_add(timeout)
    }

    /// Writes, reads once and runs the timers, without blocking. False means that the socket had nothing to give or
    /// take, so that even an edge-triggered wait is safe.
    pub(super) fn turn(&mut self) -> bool {
        self.turn_at(self.now())
    }

    /// A turn of a busy loop. Such turns can come faster than the clock is read, and no timer needs to be finer than the
    /// kernel's tick, so they share one reading until the next tick.
    #[inline]
    pub(super) fn quick_turn(&mut self) -> bool {
        let tick = clock_gettime(ClockId::MonotonicCoarse);
        if std::mem::replace(&mut self.last_tick, tick) != tick || *self.is_watched.get_mut() {
            return self.resolving_turn();
        }
        if self.ipc().is_some_and(|stream| !stream.has_input()) && !self.wants_write() && self.protocol.is_connected() {
            return false;
        }
        let progress = self.turn_at(self.last_turn);
        self.resolve();
        progress
    }

    fn turn_at(&mut self, now: Duration) -> bool {
        self.last_turn = now;
        let mut progress = self.follow_actions();
        progress |= self.establish(now);
        let is_watched = self.is_watched.load(Ordering::Relaxed);
        if is_watched {
            self.prepare_to_wait();
        }
        progress |= self.write(now);
        progress |= self.read(now, is_watched);
        self.protocol.handle_time(now);
        self.start_flusher();
        progress |= self.follow_actions();
        if self.protocol.has_output() {
            progress |= self.write(now);
        }
        progress || (is_watched && self.wants_write() && self.ipc().is_some_and(IpcStream::ask_for_room))
    }

    #[inline]
    fn follow_actions(&mut self) -> bool {
        let mut acted = false;
        while let Some(action) = self.protocol.poll_action() {
            acted = true;
            self.follow(action);
        }
        acted
    }

    #[cold]
    fn follow(&mut self, action: Action) {
        self.drop_connection();
        self.dialler.cancel();
        if let Action::Connect(broker) = action
            && let Some(dialled) = self.dialler.begin(broker)
        {
            self.begin_connection(dialled);
        }
    }

    /// Starts connecting to what the dialler's unresolved name stands for.
    pub(super) fn resolved(&mut self, addresses: io::Result<impl Iterator<Item = SocketAddr>>) {
        let (addresses, error) = match addresses {
            Ok(addresses) => (Some(addresses), io::Error::other("the name has no address")),
            Err(error) => (None, error),
        };
        if self.dialler.resolved(addresses.into_iter().flatten()) {
            self.protocol.note_several_addresses();
        }
        self.connect_next(error);
    }

    /// Tries the next address. With none left, `error` is why the broker cannot be reached.
    fn connect_next(&mut self, error: io::Error) {
        self.drop_connection();
        let dialled = self.dialler.next(error);
        self.begin_connection(dialled);
    }

    fn begin_connection(&mut self, dialled: io::Result<Socket>) {
        match dialled.map(Arc::new) {
            Ok(socket) => {
                self.connection = Some(Connection { sender: Sender::new(socket.clone()), socket, established: false });
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                let cause = format!("{error}; check the address, and that a broker runs there");
                self.protocol.handle_closed(self.now(), &cause);
            }
            Err(error) => self.protocol.handle_closed(self.now(), &error.to_string()),
        }
    }

    fn establish(&mut self, now: Duration) -> bool {
        let Some(connection) = self.connection.as_mut().filter(|c| !c.established) else { return false };
        match connection.socket.establish() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => {
                if connection.socket.awaits_answer() {
                    self.dialler.stop_trying();
                }
                self.connect_next(error);
            }
            Ok(()) => {
                connection.established = true;
                self.protocol.handle_connected(now);
            }
        }
        true
    }

    /// Writes the protocol's output if it has any, without a whole turn.
    #[inline]
    pub(super) fn write_output(&mut self) {
        if self.protocol.has_output() {
            self.write(self.now());
        }
    }

    fn write(&mut self, now: Duration) -> bool {
        let Some(connection) = self.connection.as_mut().filter(|c| c.established) else { return false };
        connection.sender.write(&mut self.protocol, now)
    }

    fn read(&mut self, now: Duration, is_watched: bool) -> bool {
        let Some(connection) = self.connection.as_ref().filter(|c| c.established) else { return false };
        let received = match connection.socket.as_ipc() {
            Some(stream) if !stream.has_input() => {
                if now >= self.hang_up_check_due && !is_watched {
                    self.hang_up_check_due = now + HANG_UP_CHECK_INTERVAL;
                    stream.take_wakeups();
                }
                return false;
            }
            // The descriptor would not show what a shorter read left behind.
            Some(stream) if is_watched => stream.read(self.protocol.input_buffer(), usize::MAX),
            _ => connection.socket.read(self.protocol.input_buffer()),
        };
        let cause = match received {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return true,
            Err(error) => error.to_string(),
            Ok(0) => "closed by the broker".into(),
            Ok(_) => {
                self.protocol.handle_buffered_input(now);
                return true;
            }
        };
        self.drop_connection();
        self.protocol.handle_closed(now, &cause);
        true
    }

    fn drop_connection(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.sender.close(&mut self.protocol);
        }
    }

    fn start_flusher(&mut self) {
        if self.wants_flusher
            && let Some(connection) = self.connection.as_mut().filter(|c| !c.sender.has_flusher())
            && let Some(interval) = self.protocol.heartbeat_interval()
            && let Err(error) = connection.sender.start_flusher(connection.socket.clone(), interval)
        {
            self.protocol.finish(Err(Error::System(format!("start the flusher thread: {error}"))));
        }
    }

    pub(super) fn start_configure(
        &mut self,
        queue: Queue,
        subscriptions: impl IntoIterator<Item = Subscription>,
    ) -> Result<(), Error> {
        self.forget_completions(queue);
        self.protocol.configure(self.now(), queue, subscriptions)
    }

    pub(super) fn start_close_queue(&mut self, queue: Queue) -> Result<(), Error> {
        self.forget_completions(queue);
        self.protocol.close_queue(self.now(), queue)
    }

    /// An earlier request that nobody waited for must not be taken for the answer to the next.
    fn forget_completions(&mut self, queue: Queue) {
        while self.protocol.take_completion(queue).is_some() {}
    }
}

/// For the two drivers that may block their thread.
impl Engine {
    /// A [`turn`](Self::turn) that also resolves a broker's name, which blocks unless it is an IP address.
    pub(super) fn resolving_turn(&mut self) -> bool {
        let progress = self.turn();
        self.resolve();
        progress
    }

    #[inline]
    fn resolve(&mut self) {
        while let Some(name) = self.dialler.unresolved() {
            self.resolved(name.to_socket_addrs());
            self.follow_actions();
        }
    }

    /// Runs until `step` gives a result, or gives `None` at the deadline. There is at least one turn before that.
    pub(super) fn block_until<T>(
        &mut self,
        deadline: Option<Duration>,
        mut step: impl FnMut(&mut Self) -> Option<Result<T, Error>>,
    ) -> Result<Option<T>, Error> {
        let (mut progress, mut expired) = (true, false);
        loop {
            if let Some(result) = step(self) {
                return result.map(Some);
            }
            self.check_alive()?;
            if expired {
                return Ok(None);
            }
            if !progress {
                self.sleep(deadline)?;
            }
            progress = self.resolving_turn();
            expired = deadline.is_some_and(|deadline| self.last_turn >= deadline);
        }
    }

    pub(super) fn block_on<T>(&mut self, step: impl FnMut(&mut Self) -> Option<Result<T, Error>>) -> Result<T, Error> {
        self.block_until(None, step)?.ok_or(Error::Timeout)
    }

    #[inline]
    pub(super) fn check_alive(&self) -> Result<(), Error> {
        self.protocol.outcome().map_or(Ok(()), |_| self.protocol.check_running())
    }

    fn sleep(&self, deadline: Option<Duration>) -> Result<(), Error> {
        let flags = match self.prepare_to_wait() {
            Wait::Nothing => return Ok(()),
            Wait::Readable => PollFlags::IN,
            Wait::ReadableOrWritable => PollFlags::IN | PollFlags::OUT,
        };
        let mut descriptor = self.socket().map(|socket| PollFd::new(socket, flags));
        let timeout = Timespec::try_from(self.wait_time(deadline)).ok();
        match rustix::event::poll(descriptor.as_mut_slice(), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::System(format!("wait for the socket: {errno}"))),
        }
    }
}

/// No disconnect request is sent, so the broker counts a failed attempt for each unconfirmed message. That is what
/// catches a message that makes its handler panic or fail.
impl Drop for Engine {
    fn drop(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.sender.stop_flusher();
        }
        self.write(self.now());
        self.protocol.finish(Ok(()));
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("socket", &self.socket()).finish_non_exhaustive()
    }
}

fn identity() -> Result<Identity, Error> {
    // The kernel never cuts a request this small short.
    let mut random = [0; 14];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty()))
        .map_err(|errno| Error::System(format!("draw a client id: {errno}")))?;
    let [a, b, c, d, e, f, seed @ ..] = random;
    Ok(Identity {
        client_id: [a, b, c, d, e, f],
        seed: u64::from_le_bytes(seed),
        started_ns: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64),
        host_name: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        process_name: std::env::args_os().next().unwrap_or_default().to_string_lossy().into_owned(),
        pid: std::process::id(),
    })
}
