//! The driver for Tokio.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{JoinHandle, spawn_blocking};

use super::engine::Engine;
use super::socket::{Socket, Wait};
use super::{shared_methods, steps};
use crate::protocol::Protocol;
use crate::{Config, Delivery, Error, Guid, Message, Post, Queue, QueueOptions, Subscription, Token, Update};

/// [`Client`](crate::Client) for Tokio, with the same methods and the same flusher thread. That thread is no part of
/// the runtime, so posts and confirms leave even while a task blocks the runtime's only thread.
///
/// Its calls take `&mut self`. To post from several tasks, or from one while another receives, [`split`](Self::split) it.
///
/// Each call says what dropping its future does, as `select!` and `timeout` may.
///
/// ```
/// # mod mock { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/mock.rs")); }
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tickspool_client::Error> {
/// # let broker = mock::Broker::start();
/// # let address = broker.address();
/// use tickspool_client::{AsyncClient, QueueOptions};
///
/// let mut client = AsyncClient::connect(address).await?;
/// let queue = client.open("bmq://local.priority/trades", QueueOptions::read_write()).await?;
/// client.send(queue, "VOD.L 300 @ 101.25").await?;
/// let message = client.receive().await?;
/// client.confirm(&message)?;
/// client.close().await
/// # }
/// ```
#[derive(Debug)]
pub struct AsyncClient {
    pub(super) engine: Engine,
    registration: Option<AsyncFd<Arc<Socket>>>,
    /// The resolving of a broker's name, kept here so that a timer or a cancelled call does not restart it.
    lookup: Option<(String, Lookup)>,
}

type Lookup = JoinHandle<io::Result<std::vec::IntoIter<SocketAddr>>>;

impl AsyncClient {
    /// Connects to the first broker that answers.
    ///
    /// **Safe to cancel.**
    pub async fn connect(config: impl Into<Config>) -> Result<Self, Error> {
        let mut client = Self { engine: Engine::new(config.into(), true)?, registration: None, lookup: None };
        client.run(steps::connected).await.map(|()| client)
    }

    /// Opens a queue, creating it if need be.
    ///
    /// **If cancelled** it still takes effect, and leaves its result to [`next_event`](Self::next_event).
    pub async fn open(&mut self, uri: impl AsRef<str>, options: QueueOptions) -> Result<Queue, Error> {
        let queue = self.engine.protocol.open(self.engine.now(), uri, options)?;
        self.run(steps::completed(queue)).await.map(|()| queue)
    }

    /// Posts one message and waits for its ACK. Any result but success is [`Error::PostFailed`].
    ///
    /// **If cancelled** the message may have been posted, and then its ACK is left to [`next_ack`](Self::next_ack).
    pub async fn send<'a>(&mut self, queue: Queue, post: impl Into<Post<'a>>) -> Result<Guid, Error> {
        let token = self.enqueue(queue, Post { wants_ack: true, ..post.into() }).await?;
        self.run(steps::acknowledged(token)).await
    }

    /// Posts a message without waiting for its ACK, as [`Client::post`](crate::Client::post) does.
    ///
    /// **Safe to cancel:** nothing is posted then.
    pub async fn post<'a>(&mut self, queue: Queue, post: impl Into<Post<'a>>) -> Result<Token, Error> {
        let post = post.into();
        if let Some(result) = self.engine.post_in_burst(queue, &post) {
            return result;
        }
        // Nothing is awaited once the message is posted, so a call that was cancelled has posted nothing.
        tokio::task::coop::consume_budget().await;
        let token = self.enqueue(queue, post).await?;
        if self.engine.should_write() {
            self.turn();
        }
        Ok(token)
    }

    /// Adds a post to the protocol's output, once there is room.
    async fn enqueue(&mut self, queue: Queue, post: Post<'_>) -> Result<Token, Error> {
        let mut posted = steps::posted(queue, post);
        if let Some(result) = posted(&mut self.engine) {
            return result;
        }
        let deadline = self.engine.deadline_after(self.engine.protocol.config().post_timeout);
        self.run_until(deadline, posted).await?.ok_or(Error::Full)
    }

    /// Waits until every buffered post and confirm has been written to the socket.
    ///
    /// **Safe to cancel.**
    pub async fn flush(&mut self) -> Result<(), Error> {
        self.cooperative_turn().await;
        self.run(steps::flushed).await
    }

    /// Takes ACKs until every post has had one. It stops at a failure, with [`Error::PostFailed`]; call it again for
    /// the rest.
    ///
    /// **Safe to cancel.**
    pub async fn wait_for_acks(&mut self) -> Result<(), Error> {
        self.run(steps::all_acknowledged).await
    }

    /// Waits for the next message of any queue. [`Error::Unreadable`] concerns that message alone.
    ///
    /// **Safe to cancel:** no message is taken then.
    pub async fn receive(&mut self) -> Result<Message, Error> {
        self.catch_up().await;
        self.run(steps::received).await
    }

    /// Like [`receive`](Self::receive), but also gives [feed events](crate::FeedEvent), in order with the messages.
    ///
    /// **Safe to cancel:** no message is taken then.
    pub async fn receive_update(&mut self) -> Result<Update, Error> {
        self.catch_up().await;
        self.run(steps::received_update).await
    }

    /// Keeps output and timers going while messages already received keep the caller from waiting.
    async fn catch_up(&mut self) {
        if self.engine.should_catch_up() {
            self.cooperative_turn().await;
        }
    }

    /// Sends what is buffered, and waits until a message, an ACK or an event can be taken.
    ///
    /// **Safe to cancel.**
    pub async fn wait(&mut self) -> Result<(), Error> {
        self.cooperative_turn().await;
        self.run(steps::anything_to_take).await
    }

    /// Tells the broker that a message is done with, as [`Client::confirm`](crate::Client::confirm) does.
    pub fn confirm(&mut self, delivery: impl Into<Delivery>) -> Result<(), Error> {
        let delivery = delivery.into();
        self.engine.confirm_in_burst(delivery).unwrap_or_else(|| {
            self.engine.protocol.confirm(delivery)?;
            self.turn();
            Ok(())
        })
    }

    /// Gives a message back for redelivery, which counts as a failed attempt. It needs a Tickspool broker.
    pub fn reject(&mut self, delivery: impl Into<Delivery>) -> Result<(), Error> {
        self.engine.protocol.reject(delivery)?;
        self.turn();
        Ok(())
    }

    /// Replaces a reader's subscriptions; none pauses it. If the broker refuses, the old ones stay.
    ///
    /// **If cancelled** it still takes effect, and leaves its result to [`next_event`](Self::next_event).
    pub async fn configure(
        &mut self,
        queue: Queue,
        subscriptions: impl IntoIterator<Item = Subscription>,
    ) -> Result<(), Error> {
        self.engine.start_configure(queue, subscriptions)?;
        self.run(steps::completed(queue)).await
    }

    /// Closes a queue, once its posts are acknowledged. Its unconfirmed messages go back to the broker.
    ///
    /// **If cancelled** it still takes effect, and leaves its result to [`next_event`](Self::next_event).
    pub async fn close_queue(&mut self, queue: Queue) -> Result<(), Error> {
        self.engine.start_close_queue(queue)?;
        self.run(steps::completed(queue)).await
    }

    /// Closes the client as [`Client::close`](crate::Client::close) does.
    ///
    /// **If cancelled** the client is dropped, and posts without an ACK may or may not be stored.
    pub async fn close(mut self) -> Result<(), Error> {
        self.engine.protocol.stop(self.engine.now());
        self.run(steps::stopped).await
    }

    shared_methods!();

    async fn run<T>(&mut self, step: impl FnMut(&mut Engine) -> Option<Result<T, Error>>) -> Result<T, Error> {
        self.run_until(None, step).await?.ok_or(Error::Timeout)
    }

    /// Nothing is awaited between a step's result and the return, which is what makes cancelling safe.
    async fn run_until<T>(
        &mut self,
        deadline: Option<Duration>,
        mut step: impl FnMut(&mut Engine) -> Option<Result<T, Error>>,
    ) -> Result<Option<T>, Error> {
        let (mut progress, mut expired) = (true, false);
        loop {
            if let Some(result) = step(&mut self.engine) {
                return result.map(Some);
            }
            self.engine.check_alive()?;
            if expired {
                return Ok(None);
            }
            if !progress {
                self.idle(deadline).await?;
            }
            progress = self.cooperative_turn().await;
            expired = deadline.is_some_and(|deadline| self.engine.now() >= deadline);
        }
    }

    /// Waits for the socket, the protocol's next timer or `deadline`. Call it only after a turn that made no progress.
    pub(super) async fn idle(&mut self, deadline: Option<Duration>) -> Result<(), Error> {
        tokio::time::timeout(self.engine.wait_time(deadline), self.sleep()).await.unwrap_or(Ok(()))
    }

    /// Lets other tasks run now and then, even if the socket is always ready.
    async fn cooperative_turn(&mut self) -> bool {
        tokio::task::coop::consume_budget().await;
        self.turn()
    }

    pub(super) fn turn(&mut self) -> bool {
        let progress = self.engine.turn();
        // The registration shares the socket, and would keep an abandoned connection open.
        let socket = self.engine.socket();
        self.registration.take_if(|old| socket.is_none_or(|socket| !Arc::ptr_eq(socket, old.get_ref())));
        progress
    }

    async fn resolve(&mut self, name: String) {
        if let Ok(address) = name.parse() {
            return self.engine.resolved(Ok(std::iter::once(address)));
        }
        self.lookup.take_if(|(other, _)| *other != name);
        let (_, lookup) =
            self.lookup.get_or_insert_with(|| (name.clone(), spawn_blocking(move || name.to_socket_addrs())));
        let addresses = lookup.await.unwrap_or_else(|error| Err(error.into()));
        self.lookup = None;
        self.engine.resolved(addresses);
    }

    /// Waits until a turn could make progress, the protocol's timers apart.
    async fn sleep(&mut self) -> Result<(), Error> {
        if let Some(name) = self.engine.dialler.unresolved().map(str::to_owned) {
            self.resolve(name).await;
            return Ok(());
        }
        let Some(socket) = self.engine.socket() else { return std::future::pending().await };
        let failed = |error: io::Error| Error::System(format!("wait for the socket: {error}"));
        let registration = match &mut self.registration {
            Some(registration) => registration,
            // SAFETY: the registration owns a share of the socket, so its descriptor stays open and unchanged.
            none => none.insert(unsafe { AsyncFd::register(socket.clone()) }.map_err(|error| failed(error.into()))?),
        };
        let interest = match self.engine.prepare_to_wait() {
            Wait::Nothing => return Ok(()),
            Wait::Readable => Interest::READABLE,
            Wait::ReadableOrWritable => Interest::READABLE | Interest::WRITABLE,
        };
        // Clearing first is safe, because the next sleep comes only after a turn that found the socket idle.
        registration.ready(interest).await.map_err(failed)?.clear_ready();
        Ok(())
    }
}

/// What the delivery modes are built on.
impl AsyncClient {
    pub(crate) fn protocol(&mut self) -> &mut Protocol {
        &mut self.engine.protocol
    }

    /// Runs until `step` gives a value, or gives `None` after `timeout`. Nothing is awaited once it has given one.
    pub(crate) async fn drive<T>(
        &mut self,
        timeout: Duration,
        mut step: impl FnMut(&mut Protocol) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        tokio::task::coop::consume_budget().await;
        if self.engine.should_catch_up() {
            self.turn();
        }
        self.run_until(self.engine.deadline_after(timeout), |engine| {
            let outcome = step(&mut engine.protocol);
            // Any await may be the last, so the confirms that a step finds due leave at once.
            engine.write_output();
            outcome.transpose()
        })
        .await
    }

    /// Writes what is buffered, and leaves to the flusher what the socket does not take.
    pub(crate) fn write(&mut self) {
        self.engine.write_output();
    }

    /// Reads until `messages` wait to be taken, or the socket has no more.
    pub(crate) fn read_ahead(&mut self, messages: usize) {
        while self.engine.protocol.message_count() < messages && self.turn() {}
    }
}
