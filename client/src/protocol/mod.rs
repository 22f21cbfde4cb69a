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

mod ack_watch;
mod backlog;
mod connection;
mod feed_reader;
mod inbox;
mod input;
mod lifecycle;
mod liveness;
pub(crate) mod modes;
mod outbox;
mod queue_calls;
mod queue_state;
mod queues;
mod receiving;
mod requests;
mod rotation;
mod sending;
mod taking;
mod timers;

use std::time::Duration;

use bytes::Bytes;

pub use self::connection::{Action, Identity};
use self::connection::{Connection, Ending, Phase};
use self::inbox::Inbox;
use self::input::InputBuffer;
pub use self::modes::{Claims, Confirms, Due, Ledger, MicroBatches};
use self::outbox::Outbox;
pub(crate) use self::outbox::{BATCH_BYTES, Chunk};
use self::queues::Queues;
use self::requests::{Context, Requests};
use self::timers::{StatsSchedule, Timer, Timers};
use crate::{Config, Error, QueueStats};

/// Confirms that a broker does not read pile up to here, and then give [`Error::Full`].
const CONFIRM_BYTES_MAX: usize = 64 << 20;
/// How often requests and posts are checked for expiry, while any could expire.
const EXPIRY_INTERVAL: Duration = Duration::from_millis(100);

/// One client's whole state. See the [module](self) for the order of calls.
#[derive(Debug)]
pub struct Protocol {
    now: Duration,
    timers: Timers,
    stats_schedule: StatsSchedule,
    connection: Connection,
    input: InputBuffer,
    queues: Queues,
    requests: Requests,
    outbox: Outbox,
    inbox: Inbox,
}

/// What a driver calls.
impl Protocol {
    /// A client whose first action is to connect.
    pub fn new(config: Config, identity: Identity) -> Result<Self, Error> {
        config.addresses()?;
        let mut timers = Timers::default();
        Ok(Self {
            now: Duration::ZERO,
            stats_schedule: StatsSchedule::new(config.stats_interval, &mut timers),
            timers,
            input: InputBuffer::default(),
            queues: Queues::default(),
            requests: Requests::default(),
            outbox: Outbox::new(identity.client_id, config.producer),
            inbox: Inbox::new(config.broadcast_bytes_max),
            connection: Connection::new(config, identity),
        })
    }

    /// The next thing to do with the connection.
    #[inline]
    pub fn poll_action(&mut self) -> Option<Action> {
        self.connection.poll_action()
    }

    /// The next bytes to send: always whole events. Leave them here while the socket is full, and they batch.
    pub fn poll_output(&mut self, now: Duration) -> Option<Bytes> {
        let Chunk { bytes, posts_end } = self.take_output(now)?;
        if let Some(end) = posts_end {
            self.outbox.mark_sent(end);
            self.connection.ack_watch().into_iter().for_each(|watch| watch.set_waiting(true, self.now));
        }
        Some(bytes)
    }

    /// Whether [`poll_output`](Self::poll_output) may have something.
    #[inline]
    pub fn has_output(&self) -> bool {
        self.connection.has_output() || (self.is_connected() && self.outbox.has_unsent())
    }

    /// Reports that the last [`Action::Connect`] succeeded.
    pub fn handle_connected(&mut self, now: Duration) {
        self.set_time(now);
        self.connection.handle_connected(self.now);
    }

    /// Reports that the connection ended or could not be made.
    pub fn handle_closed(&mut self, now: Duration, cause: &str) {
        self.set_time(now);
        if self.connection.phase() >= Phase::Connecting {
            self.end_connection(Ending::Closed, cause);
        }
    }

    /// Takes bytes from the broker, cut anywhere. Bytes that are not valid end the connection.
    pub fn handle_input(&mut self, now: Duration, bytes: &[u8]) {
        self.input_buffer().extend_from_slice(bytes);
        self.handle_buffered_input(now);
    }

    /// How often the broker expects a heartbeat, once it has accepted the client.
    pub fn heartbeat_interval(&self) -> Option<Duration> {
        self.connection.heartbeat_interval()
    }

    /// When [`handle_time`](Self::handle_time) is next due. `None` once the client has stopped.
    pub fn deadline(&self) -> Option<Duration> {
        [self.connection.deadline(), self.timers.next()].into_iter().flatten().min()
    }

    /// Acts on the deadlines that have passed. Pass any waiting input first, or an answer could be taken for late.
    pub fn handle_time(&mut self, now: Duration) {
        self.set_time(now);
        if let Some((ending, cause)) = self.connection.handle_time(self.now) {
            self.end_connection(ending, cause);
        }
        self.watch_acks();
        if self.timers.take_due(Timer::Stop, self.now).is_some() {
            self.finish(Err(Error::Timeout));
        }
        if self.timers.take_due(Timer::Expiry, self.now).is_some() {
            self.expire();
        }
        self.stats_schedule.run(self.now, &mut self.timers, |reports| {
            for state in self.queues.iter_mut() {
                state.meter.step();
                if reports {
                    let QueueStats { recent, total } = state.meter.stats();
                    tracing::info!(queue = %state.uri, %recent, %total, "queue statistics");
                }
            }
        });
        self.timers.take_due(Timer::Mode, self.now);
    }
}

/// The state that every part asks about, and the steps that they share.
impl Protocol {
    /// The settings.
    #[inline]
    pub fn config(&self) -> &Config {
        self.connection.config()
    }

    /// Whether a broker has accepted the client, and every queue that was open is open again.
    #[inline]
    pub fn is_connected(&self) -> bool {
        self.connection.phase() == Phase::Ready
    }

    /// How the client ended, once it has. `Ok` follows a [`stop`](Self::stop) that nothing cut short.
    #[inline]
    pub fn outcome(&self) -> Option<&Result<(), Error>> {
        self.connection.outcome()
    }

    #[inline]
    pub(crate) fn check_running(&self) -> Result<(), Error> {
        self.connection.check_running()
    }

    /// Tells the protocol that a broker's name stands for several nodes.
    pub(crate) fn note_several_addresses(&mut self) {
        self.connection.rotation().note_several_addresses();
    }

    /// Has the driver come back no later than `due`.
    #[inline]
    fn wake_by(&mut self, due: Duration) {
        if self.outcome().is_none() {
            self.timers.set_by(Timer::Mode, due);
        }
    }

    #[inline]
    fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    fn with_requests<T>(&mut self, call: impl FnOnce(&mut Requests, &mut Context<'_>) -> T) -> T {
        let Self { now, connection, queues, requests, outbox, inbox, .. } = self;
        call(requests, &mut Context { now: *now, connection, queues, outbox, inbox })
    }
}
