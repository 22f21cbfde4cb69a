//! The driver for ordinary blocking code.

use std::time::Duration;

use super::engine::Engine;
use super::{blocking_methods, shared_methods, steps};
use crate::protocol::Protocol;
use crate::{Config, Delivery, Error, Guid, Message, Post, Queue, QueueOptions, Subscription, Token, Update};

/// A blocking client. Its I/O happens in its calls, on the caller's thread.
///
/// While the caller is busy elsewhere, a second thread, the flusher, writes what was posted or confirmed and sends
/// heartbeats. A program that leaves that thread no CPU must call [`flush`](Self::flush) after each burst.
///
/// End with [`close`](Self::close): to the broker, a client that is merely dropped has crashed.
///
/// For throughput, post many messages and then wait once:
///
/// ```
/// # mod mock { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/mock.rs")); }
/// # let broker = mock::Broker::start();
/// # let address = broker.address();
/// use tickspool_client::{Client, Post, QueueOptions};
///
/// let mut client = Client::connect(address)?;
/// let queue = client.open("bmq://local.priority/trades", QueueOptions::writer())?;
/// for qty in 1..=1000 {
///     client.post(queue, Post::new("a trade").properties(&[("qty", qty.into()), ("sym", "VOD.L".into())]))?;
/// }
/// client.wait_for_acks()?;
/// client.close()?;
/// # Ok::<(), tickspool_client::Error>(())
/// ```
#[derive(Debug)]
pub struct Client {
    engine: Engine,
}

impl Client {
    /// Connects to the first broker that answers.
    pub fn connect(config: impl Into<Config>) -> Result<Self, Error> {
        let mut engine = Engine::new(config.into(), true)?;
        engine.block_on(steps::connected).map(|()| Self { engine })
    }

    /// Posts one message and waits for its ACK. Any result but success is [`Error::PostFailed`].
    pub fn send<'a>(&mut self, queue: Queue, post: impl Into<Post<'a>>) -> Result<Guid, Error> {
        let token = self.enqueue(queue, Post { wants_ack: true, ..post.into() })?;
        self.engine.block_on(steps::acknowledged(token))
    }

    /// Posts a message without waiting for its ACK. Take that with [`next_ack`](Self::next_ack) or
    /// [`wait_for_acks`](Self::wait_for_acks).
    ///
    /// An idle client writes it at once. The posts that follow within a millisecond share a write, which needs no
    /// further call.
    ///
    /// With the buffer full, it waits for [`Config::post_timeout`] and then gives [`Error::Full`].
    pub fn post<'a>(&mut self, queue: Queue, post: impl Into<Post<'a>>) -> Result<Token, Error> {
        let post = post.into();
        self.engine.post_in_burst(queue, &post).unwrap_or_else(|| {
            let token = self.enqueue(queue, post)?;
            if self.engine.should_write() {
                self.engine.resolving_turn();
            }
            Ok(token)
        })
    }

    /// Adds a post to the protocol's output, once there is room.
    fn enqueue(&mut self, queue: Queue, post: Post<'_>) -> Result<Token, Error> {
        let mut posted = steps::posted(queue, post);
        posted(&mut self.engine).unwrap_or_else(|| {
            let deadline = self.engine.deadline_after(self.engine.protocol.config().post_timeout);
            self.engine.block_until(deadline, posted)?.ok_or(Error::Full)
        })
    }

    /// Waits until every buffered post and confirm has been written to the socket.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.engine.resolving_turn();
        self.engine.block_on(steps::flushed)
    }

    /// Takes ACKs until every post has had one. It stops at a failure, with [`Error::PostFailed`]; call it again for
    /// the rest.
    pub fn wait_for_acks(&mut self) -> Result<(), Error> {
        self.engine.block_on(steps::all_acknowledged)
    }

    /// Waits for the next message of any queue. [`Error::Unreadable`] concerns that message alone.
    pub fn receive(&mut self) -> Result<Message, Error> {
        self.catch_up();
        self.engine.block_on(steps::received)
    }

    /// Like [`receive`](Self::receive), but gives `None` after `timeout`.
    pub fn receive_timeout(&mut self, timeout: Duration) -> Result<Option<Message>, Error> {
        self.catch_up();
        self.engine.block_until(self.engine.deadline_after(timeout), steps::received)
    }

    /// Like [`receive`](Self::receive), but also gives [feed events](crate::FeedEvent), in order with the messages.
    pub fn receive_update(&mut self) -> Result<Update, Error> {
        self.catch_up();
        self.engine.block_on(steps::received_update)
    }

    /// Like [`receive_update`](Self::receive_update), but gives `None` after `timeout`.
    pub fn receive_update_timeout(&mut self, timeout: Duration) -> Result<Option<Update>, Error> {
        self.catch_up();
        self.engine.block_until(self.engine.deadline_after(timeout), steps::received_update)
    }

    /// Tells the broker that a message is done with.
    ///
    /// While more messages wait to be taken, the confirms of up to a millisecond share a write, which needs no
    /// further call.
    pub fn confirm(&mut self, delivery: impl Into<Delivery>) -> Result<(), Error> {
        let delivery = delivery.into();
        self.engine.confirm_in_burst(delivery).unwrap_or_else(|| {
            self.engine.protocol.confirm(delivery)?;
            self.engine.resolving_turn();
            Ok(())
        })
    }

    /// Gives a message back for redelivery, which counts as a failed attempt. It needs a Tickspool broker.
    pub fn reject(&mut self, delivery: impl Into<Delivery>) -> Result<(), Error> {
        self.engine.protocol.reject(delivery)?;
        self.engine.resolving_turn();
        Ok(())
    }

    /// Keeps output and timers going while messages already received keep the caller from waiting.
    fn catch_up(&mut self) {
        if self.engine.should_catch_up() {
            self.engine.resolving_turn();
        }
    }

    blocking_methods!();
    shared_methods!();
}

/// What the delivery modes are built on.
impl Client {
    pub(crate) fn protocol(&mut self) -> &mut Protocol {
        &mut self.engine.protocol
    }

    /// Runs until `step` gives a value, or gives `None` after `timeout`.
    #[inline]
    pub(crate) fn drive<T>(
        &mut self,
        timeout: Duration,
        mut step: impl FnMut(&mut Protocol) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        self.catch_up();
        let mut outcome = step(&mut self.engine.protocol);
        if let Ok(None) = outcome {
            let deadline = self.engine.deadline_after(timeout);
            outcome = self.engine.block_until(deadline, |engine| step(&mut engine.protocol).transpose());
        }
        // The last step may have found confirms due, and they must not wait for whatever the caller does next.
        self.write();
        outcome
    }

    /// Writes what is buffered, and leaves to the flusher what the socket does not take.
    #[inline]
    pub(crate) fn write(&mut self) {
        self.engine.write_output();
    }

    /// Reads until `messages` wait to be taken, or the socket has no more.
    pub(crate) fn read_ahead(&mut self, messages: usize) {
        while self.engine.protocol.message_count() < messages && self.engine.resolving_turn() {}
    }
}
