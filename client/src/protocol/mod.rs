//! The client as a state machine, with no socket, clock, thread or randomness of its own.
//!
//! Use it to bring your own I/O, or to run the client in a simulator: equal inputs give equal outputs. Every `now` is
//! the time since the [`Protocol`] was made. A driver repeats these steps:
//!
//! 1. Carry out each [`poll_action`](Protocol::poll_action), and report with
//!    [`handle_connected`](Protocol::handle_connected) and [`handle_closed`](Protocol::handle_closed).
//! 2. Send each [`poll_output`](Protocol::poll_output), in order. Keep reading while a write is blocked.
//! 3. Pass what arrives to [`handle_input`](Protocol::handle_input).
//! 4. Call [`handle_time`](Protocol::handle_time), no later than [`deadline`](Protocol::deadline).
//!
//! [`Claims`], [`Confirms`], [`Ledger`] and [`MicroBatches`] are the [delivery modes](crate::modes) in the same style.
//! Each opens its own queue, which must be the only one that the protocol reads. Call it after steps 3 and 4, and
//! before taking events, among which is the answer to its open. Its timers are part of the protocol's deadline.

mod inbox;
mod input;
mod link;
mod liveness;
mod modes;
mod outbox;
mod pending;
mod queues;
mod requests;
mod rotation;
mod timers;

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tickspool_wire::{Confirm, EventWriter, Features};

use self::inbox::Inbox;
use self::link::Link;
pub(crate) use self::modes::record;
pub use self::modes::{Claims, Confirms, Due, Ledger, MicroBatches};
use self::outbox::Outbox;
pub(crate) use self::pending::{Chunk, Pending};
use self::queues::Queues;
use self::requests::Requests;
use self::timers::Timers;
use crate::{Ack, Config, Delivery, Error, Event, Message, Post, Progress, Queue, QueueStats, Token, Uri};

/// Confirms that a broker does not read pile up to here, and then give [`Error::Full`].
const CONFIRM_BYTES_MAX: usize = 64 << 20;

/// Who the client says it is, and all its randomness.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Identity {
    /// Part of every GUID, so no two clients may share it.
    pub client_id: [u8; 6],
    /// Seeds the jitter between attempts to connect.
    pub seed: u64,
    /// When `now` was zero, in nanoseconds since the Unix epoch.
    pub started_ns: u64,
    /// For the broker's log.
    pub host_name: String,
    /// For the broker's log.
    pub process_name: String,
    /// For the broker's log.
    pub pid: u32,
}

impl Identity {
    /// An identity without names.
    pub fn new(client_id: [u8; 6], seed: u64) -> Self {
        Self { client_id, seed, ..Self::default() }
    }
}

/// What the driver must do with its connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Start connecting to the broker at this index of [`Config::brokers`].
    Connect(usize),
    /// Drop the connection or the attempt, with any unsent output, and report nothing more about it.
    Close,
}

/// One client's whole state. See the [module](self) for the order of calls.
#[derive(Debug)]
pub struct Protocol {
    config: Config,
    identity: Identity,
    now: Duration,
    timers: Timers,
    link: Link,
    /// What the broker last connected to has agreed to.
    features: Features,
    actions: VecDeque<Action>,
    input: BytesMut,
    /// All output but posts. It dies with its connection.
    output: EventWriter,
    /// How much of that a driver has taken early, and has yet to write.
    handed_control_bytes: usize,
    queues: Queues,
    requests: Requests,
    outbox: Outbox,
    inbox: Inbox,
}

impl Protocol {
    /// A client whose first action is to connect.
    pub fn new(config: Config, identity: Identity) -> Result<Self, Error> {
        config.validate()?;
        let mut protocol = Self {
            now: Duration::ZERO,
            timers: Timers::default(),
            link: Link::new(&config, identity.seed),
            features: Features::default(),
            actions: VecDeque::new(),
            input: BytesMut::new(),
            output: EventWriter::new(),
            handed_control_bytes: 0,
            queues: Queues::default(),
            requests: Requests::default(),
            outbox: Outbox::new(identity.client_id, config.producer),
            inbox: Inbox::default(),
            config,
            identity,
        };
        protocol.start_timers();
        protocol.connect();
        Ok(protocol)
    }

    /// The settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The next thing to do with the connection.
    #[inline]
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The next bytes to send: always whole events. Leave them here while the socket is full, and they batch.
    pub fn poll_output(&mut self, now: Duration) -> Option<Bytes> {
        let Chunk { bytes, posts_end } = self.take_output(now)?;
        if let Some(end) = posts_end {
            self.outbox.mark_sent(end);
        }
        Some(bytes)
    }

    /// Whether [`poll_output`](Self::poll_output) may have something.
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.output.is_empty() || (self.is_connected() && self.outbox.has_unsent())
    }

    /// Adds a message to the current batch, even while reconnecting. [`Error::Full`] is back-pressure.
    #[inline]
    pub fn post<'a>(&mut self, queue: Queue, post: impl Into<Post<'a>>) -> Result<Token, Error> {
        self.add_post(queue, &post.into(), None)
    }

    fn add_post(&mut self, queue: Queue, post: &Post<'_>, copy: Option<&mut EventWriter>) -> Result<Token, Error> {
        self.check_running()?;
        let Some(state) = self.queues.get_mut(queue).filter(|state| state.is_usable()) else {
            return Err(Error::NotOpen);
        };
        if !state.write {
            return Err(Error::Invalid("the queue is open for reading only; open it as a writer to post"));
        }
        let untaken = self.inbox.acks.len();
        if self.outbox.len() + untaken >= self.config.posts_max || self.outbox.bytes() >= self.config.post_bytes_max {
            return Err(if untaken >= self.config.posts_max { Error::AcksNotTaken } else { Error::Full });
        }
        self.outbox.add(self.now, state, post, &self.features, copy)
    }

    /// Tells the broker that a message is done with. It does nothing on a broadcast queue.
    #[inline]
    pub fn confirm(&mut self, delivery: impl Into<Delivery>) -> Result<(), Error> {
        if let Some(record) = self.record(delivery.into())? {
            self.output.confirm(&record);
        }
        Ok(())
    }

    /// Gives a message back for redelivery, which counts as a failed attempt. It does nothing on a broadcast queue.
    pub fn reject(&mut self, delivery: impl Into<Delivery>) -> Result<(), Error> {
        if let Some(record) = self.record(delivery.into())? {
            if !self.features.reject {
                return Err(Error::Unsupported("REJECT"));
            }
            self.output.reject(&record);
        }
        Ok(())
    }

    #[inline]
    fn record(&self, delivery: Delivery) -> Result<Option<Confirm>, Error> {
        self.check_running()?;
        let Some(state) = self.queues.get(delivery.queue()).filter(|state| state.is_usable() && state.read) else {
            return Err(Error::NotOpen);
        };
        if state.broadcast {
            return Ok(None);
        }
        if !state.attached {
            return Err(Error::NotConnected);
        }
        if self.control_bytes() >= CONFIRM_BYTES_MAX {
            return Err(Error::Full);
        }
        let position = delivery.position().filter(|_| self.features.sequence);
        Ok(Some(Confirm { queue_id: state.queue_id, guid: delivery.guid(), sub_id: state.sub_id, position }))
    }

    /// The next result of a post. Those of one queue come in the broker's order.
    #[inline]
    pub fn next_ack(&mut self) -> Option<Ack> {
        self.inbox.acks.pop_front()
    }

    /// The next message of any queue. An [`Error::Unreadable`] concerns that message alone.
    #[inline]
    pub fn next_message(&mut self) -> Option<Result<Message, Error>> {
        self.inbox.next_message()
    }

    /// The next change of state.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.inbox.next_event()
    }

    /// The posts that still await their ACK.
    #[inline]
    pub fn unacked(&self) -> usize {
        self.outbox.unacked()
    }

    /// The URI of a queue, unless its handle is dead.
    pub fn uri(&self, queue: Queue) -> Option<&Uri> {
        self.queues.get(queue).map(|state| &state.uri)
    }

    /// Whether a queue broadcasts, once it is open.
    pub fn is_broadcast(&self, queue: Queue) -> Option<bool> {
        self.queues.get(queue).filter(|state| state.attachments > 0).map(|state| state.broadcast)
    }

    /// Where a [resumable](crate::QueueOptions::resumable) writer stands: what the broker had on record when the queue
    /// was opened, or else what the latest post [reaches](Post::reaching). Other queues give `None`.
    pub fn progress(&self, queue: Queue) -> Option<Progress> {
        self.queues.get(queue)?.progress
    }

    /// The statistics of a queue, unless its handle is dead.
    pub fn stats(&self, queue: Queue) -> Option<QueueStats> {
        self.queues.get(queue).map(|state| state.meter.stats())
    }

    #[inline]
    fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }
}

/// What the drivers wait for.
impl Protocol {
    pub(crate) fn has_messages(&self) -> bool {
        self.inbox.has_messages()
    }

    pub(crate) fn message_count(&self) -> usize {
        self.inbox.message_count()
    }

    pub(crate) fn has_news(&self) -> bool {
        self.inbox.has_messages() || !self.inbox.acks.is_empty() || self.inbox.has_events()
    }

    pub(crate) fn has_unsent_posts(&self) -> bool {
        self.outbox.has_unsent()
    }

    pub(crate) fn has_readers(&self) -> bool {
        self.queues.iter().any(|state| state.read)
    }

    pub(crate) fn take_completion(&mut self, queue: Queue) -> Option<Result<(), Error>> {
        self.inbox.take_completion(queue)
    }

    /// Takes one post's ACK and leaves the others.
    pub(crate) fn take_ack(&mut self, token: Token) -> Option<Ack> {
        if self.outbox.is_open(token) {
            return None;
        }
        let index = self.inbox.acks.iter().rposition(|ack| ack.token == token)?;
        self.inbox.acks.remove(index)
    }

    /// Takes ACKs up to and including the first failure.
    pub(crate) fn take_failed_ack(&mut self) -> Option<Ack> {
        std::iter::from_fn(|| self.next_ack()).find(|ack| !ack.is_success())
    }
}
