//! The driver for busy loops: it does its I/O when told to, and has no thread.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use tickspool_transport::ipc::IpcStream;

use super::engine::Engine;
use super::{blocking_methods, shared_methods, steps};
use crate::{Config, Delivery, Error, Post, Queue, QueueOptions, Subscription, Token};

/// A client for busy loops, and for many connections on one thread.
///
/// Posting and confirming only fill a buffer. [`poll`](Self::poll) does all the I/O and never blocks; call it at least
/// every few seconds, or the broker takes the client for dead. The calls for setting up and closing do block, and the
/// `start_` ones are there for when they must not.
///
/// ```
/// # mod mock { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/mock.rs")); }
/// # let broker = mock::Broker::start();
/// # let address = broker.address();
/// use tickspool_client::{Error, PollClient, QueueOptions};
///
/// let mut client = PollClient::connect(address)?;
/// let queue = client.open("bmq://local.priority/ticks", QueueOptions::read_write())?;
/// let (mut posted, mut acked, mut received) = (0u64, 0, 0);
/// while acked < 1000 || received < 1000 {
///     while posted < 1000 {
///         match client.post(queue, &posted.to_be_bytes()) {
///             Ok(_token) => posted += 1,
///             Err(Error::Full) => break,
///             Err(error) => return Err(error),
///         }
///     }
///     client.poll()?;
///     while let Some(ack) = client.next_ack() {
///         ack.result()?;
///         acked += 1;
///     }
///     while let Some(message) = client.next_message() {
///         client.confirm(&message?)?;
///         received += 1;
///     }
/// }
/// client.close()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct PollClient {
    engine: Engine,
}

impl PollClient {
    /// Connects to the first broker that answers. It blocks.
    pub fn connect(config: impl Into<Config>) -> Result<Self, Error> {
        let mut client = Self::start(config)?;
        client.engine.block_on(steps::connected).map(|()| client)
    }

    /// Makes a client that connects as it is polled.
    pub fn start(config: impl Into<Config>) -> Result<Self, Error> {
        let mut engine = Engine::new(config.into(), false)?;
        engine.resolving_turn();
        Ok(Self { engine })
    }

    /// Sends what is buffered, reads once, and runs the timers. Returns whether anything moved.
    ///
    /// It blocks only when connecting: to read TLS files, and to resolve a name, which IP addresses rule out. An error means
    /// that the client has ended, after which its last ACKs can still be taken.
    #[inline]
    pub fn poll(&mut self) -> Result<bool, Error> {
        let progress = self.engine.quick_turn();
        self.engine.check_alive().map(|()| progress)
    }

    /// The socket, to wait on many clients at once: for reading always, and for writing if
    /// [`wants_write`](Self::wants_write). It changes with each connection, and there is none in between.
    ///
    /// Over shared memory, a client polls without system calls until this is first called. A busy loop should not call it.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.engine.watched_socket().map(|socket| socket.as_fd())
    }

    /// Whether there are bytes to send, or a connection is being made. Shared memory shows room as input, so while
    /// its ring is full this is false.
    #[inline]
    pub fn wants_write(&self) -> bool {
        self.engine.wants_write() && self.engine.ipc().is_none_or(|stream| stream.has_room() || stream.ask_for_room())
    }

    /// How long a wait on the [`descriptor`](Self::descriptor) may last before the next [`poll`](Self::poll) is due.
    pub fn timeout(&self) -> Duration {
        let has_input = self.engine.ipc().is_some_and(IpcStream::has_input);
        if has_input { Duration::ZERO } else { self.engine.wait_time(None) }
    }

    /// Adds a message to the next batch, even while reconnecting. [`Error::Full`] is back-pressure.
    #[inline]
    pub fn post<'a>(&mut self, queue: Queue, post: impl Into<Post<'a>>) -> Result<Token, Error> {
        self.engine.protocol.post(queue, post)
    }

    /// Adds a confirm to the next batch: the message is done with.
    #[inline]
    pub fn confirm(&mut self, delivery: impl Into<Delivery>) -> Result<(), Error> {
        self.engine.protocol.confirm(delivery)
    }

    /// Adds a reject to the next batch: the message goes back to its queue, and a failed attempt is counted.
    pub fn reject(&mut self, delivery: impl Into<Delivery>) -> Result<(), Error> {
        self.engine.protocol.reject(delivery)
    }

    /// Starts to open a queue. The handle works once [`Event::Completed`](crate::Event::Completed) says so.
    pub fn start_open(&mut self, uri: impl AsRef<str>, options: QueueOptions) -> Result<Queue, Error> {
        self.engine.protocol.open(self.engine.now(), uri, options)
    }

    /// Starts to replace a reader's subscriptions; none pauses it.
    /// [`Event::Completed`](crate::Event::Completed) follows.
    pub fn start_configure(
        &mut self,
        queue: Queue,
        subscriptions: impl IntoIterator<Item = Subscription>,
    ) -> Result<(), Error> {
        self.engine.protocol.configure(self.engine.now(), queue, subscriptions)
    }

    /// Starts to close a queue, once its posts are acknowledged. [`Event::Completed`](crate::Event::Completed) follows.
    pub fn start_close_queue(&mut self, queue: Queue) -> Result<(), Error> {
        self.engine.protocol.close_queue(self.engine.now(), queue)
    }

    blocking_methods!();
    shared_methods!();
}
