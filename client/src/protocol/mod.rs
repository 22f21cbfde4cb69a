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

mod backlog;
mod connection;
mod feed_reader;
mod inbox;
mod input;
mod liveness;
pub(crate) mod modes;
mod outbox;
mod queue_state;
mod queues;
mod requests;
mod rotation;
mod timers;

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tickspool_wire::control::Control;
use tickspool_wire::{AckIter, Confirm, EventHeader, EventType, EventWriter, FrameError, MarkIter, ReceiptIter};

use self::backlog::Bound;
pub use self::connection::{Action, Identity};
use self::connection::{Connection, Ending, Fault, Phase};
use self::inbox::{Inbox, Interruption};
use self::input::InputBuffer;
pub use self::modes::{Claims, Confirms, Due, Ledger, MicroBatches};
use self::outbox::{AckOutcome, Outbox};
pub(crate) use self::outbox::{BATCH_BYTES, Chunk};
use self::queue_state::Goal;
use self::queues::Queues;
use self::requests::{Context, Requests};
use self::timers::{StatsSchedule, Timer, Timers};
use crate::{
    Ack, AckStatus, Config, Delivery, Error, Event, FeedEvent, Message, Post, Progress, Queue, QueueOptions,
    QueueStats, Subscription, Token, Update, Uri,
};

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

/// What the application calls.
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

    /// Starts to open a queue, creating it if need be. The handle works once [`Event::Completed`] says so.
    pub fn open(&mut self, now: Duration, uri: impl AsRef<str>, mut options: QueueOptions) -> Result<Queue, Error> {
        self.check_running()?;
        let uri = Uri::parse(uri.as_ref())?;
        options.validate(&uri, self.config().producer.is_some()).map_err(Error::Invalid)?;
        if options.read && options.subscriptions.is_empty() {
            options.subscriptions.push(Subscription::all());
        }
        let queue = self.queues.insert(uri, options)?;
        self.begin_request(now, queue, Goal::Open).map(|()| queue)
    }

    /// Starts to replace a reader's subscriptions; none pauses it. [`Event::Completed`] follows.
    pub fn configure(
        &mut self,
        now: Duration,
        queue: Queue,
        subscriptions: impl IntoIterator<Item = Subscription>,
    ) -> Result<(), Error> {
        let subscriptions: Vec<_> = subscriptions.into_iter().collect();
        Subscription::validate(&subscriptions).map_err(Error::Invalid)?;
        if self.queues.get(queue).is_some_and(|state| !state.options.read) {
            return Err(Error::Invalid("only a reader has subscriptions"));
        }
        self.begin_request(now, queue, Goal::Configure(subscriptions))
    }

    /// Starts to close a queue, once its posts are acknowledged. [`Event::Completed`] follows.
    ///
    /// Messages not yet taken go back to the broker. Without a connection the close completes at once, and open posts
    /// fail as unknown.
    pub fn close_queue(&mut self, now: Duration, queue: Queue) -> Result<(), Error> {
        self.begin_request(now, queue, Goal::Close)?;
        self.inbox.discard_queue(queue);
        self.pace_feeds();
        Ok(())
    }

    /// Starts a clean stop: wait for the ACKs still due, then disconnect. Watch
    /// [`outcome`](Self::outcome). Without a connection it stops at once, and open posts fail as unknown. A client
    /// that is only moving between nodes first gets its posts to the next.
    pub fn stop(&mut self, now: Duration) {
        self.set_time(now);
        if self.check_running().is_err() {
            return;
        }
        if !self.connection.begin_stop(self.outbox.len() > 0) {
            return self.finish(Ok(()));
        }
        self.timers.set_by(Timer::Stop, self.now + self.config().close_timeout);
        self.advance_connection();
    }

    /// Adds a message to the current batch, even while reconnecting. [`Error::Full`] is back-pressure.
    #[inline]
    pub fn post<'a>(&mut self, queue: Queue, post: impl Into<Post<'a>>) -> Result<Token, Error> {
        self.add_post(queue, &post.into(), None)
    }

    /// Tells the broker that a message is done with. It does nothing for a listener or a replay.
    #[inline]
    pub fn confirm(&mut self, delivery: impl Into<Delivery>) -> Result<(), Error> {
        if let Some(record) = self.confirm_record(delivery.into())? {
            self.connection.output().confirm(&record);
        }
        Ok(())
    }

    /// Gives a message back for redelivery, which counts as a failed attempt. It does nothing for a listener or a replay.
    pub fn reject(&mut self, delivery: impl Into<Delivery>) -> Result<(), Error> {
        if let Some(record) = self.confirm_record(delivery.into())? {
            if !self.connection.features().reject {
                return Err(Error::Unsupported("REJECT"));
            }
            self.connection.output().reject(&record);
        }
        Ok(())
    }

    /// The next result of a post. Those of one queue come in the broker's order.
    #[inline]
    pub fn next_ack(&mut self) -> Option<Ack> {
        self.inbox.next_ack()
    }

    /// The next message of any queue. An [`Error::Unreadable`] concerns that message alone.
    ///
    /// What a feed says between its messages is left to [`next_event`](Self::next_event).
    #[inline]
    pub fn next_message(&mut self) -> Option<Result<Message, Error>> {
        if self.inbox.is_settled() {
            return None;
        }
        match self.inbox.next_plain_message() {
            Some(message) => {
                self.pace_feeds();
                Some(Ok(message))
            }
            None => self.next_message_among_updates(),
        }
    }

    /// The next message or [`FeedEvent`] of any queue, in the broker's order. Taking it may leave output to send.
    #[inline]
    pub fn next_update(&mut self) -> Option<Result<Update, Error>> {
        let update = self.inbox.next_update()?;
        self.pace_feeds();
        Some(update)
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

    /// The URI of a queue, while its handle is valid.
    pub fn uri(&self, queue: Queue) -> Option<&Uri> {
        self.queues.get(queue).map(|state| &state.uri)
    }

    /// Whether a queue broadcasts, once it is open.
    pub fn is_broadcast(&self, queue: Queue) -> Option<bool> {
        self.queues.get(queue).filter(|state| state.attachments() > 0).map(|state| state.broadcast)
    }

    /// Where a [resumable](crate::QueueOptions::resumable) writer stands: what the broker had on record when the queue
    /// was opened, or else what the latest post [reaches](Post::reaching). Other queues give `None`.
    pub fn progress(&self, queue: Queue) -> Option<Progress> {
        self.queues.get(queue)?.progress
    }

    /// The statistics of a queue, while its handle is valid.
    pub fn stats(&self, queue: Queue) -> Option<QueueStats> {
        self.queues.get(queue).map(|state| state.meter.stats())
    }
}

/// What this crate's own drivers and delivery modes also need.
impl Protocol {
    #[inline]
    pub(crate) fn check_running(&self) -> Result<(), Error> {
        self.connection.check_running()
    }

    /// With `copy`, the PUT is also written there, for the caller to send.
    pub(crate) fn add_post(
        &mut self,
        queue: Queue,
        post: &Post<'_>,
        copy: Option<&mut EventWriter>,
    ) -> Result<Token, Error> {
        self.check_running()?;
        let config = self.connection.config();
        let Some(state) = self.queues.get_mut(queue).filter(|state| state.is_usable()) else {
            return Err(Error::NotOpen);
        };
        if !state.options.write {
            return Err(Error::Invalid("the queue is open for reading only; open it as a writer to post"));
        }
        let untaken = self.inbox.ack_count();
        if self.outbox.len() + untaken >= config.posts_max || self.outbox.bytes() >= config.post_bytes_max {
            return Err(if untaken >= config.posts_max { Error::AcksNotTaken } else { Error::Full });
        }
        self.outbox.add(self.now, state, post, self.connection.features(), copy)
    }

    /// The record that confirms or rejects a message. A listener or a replaying reader needs none.
    #[inline]
    pub(crate) fn confirm_record(&self, delivery: Delivery) -> Result<Option<Confirm>, Error> {
        self.check_running()?;
        let Some(state) = self.queues.get(delivery.queue()).filter(|state| state.is_usable() && state.options.read)
        else {
            return Err(Error::NotOpen);
        };
        if state.bound() != Bound::Window {
            return Ok(None);
        }
        if !state.is_attached() {
            return Err(Error::NotConnected);
        }
        if self.connection.unsent_bytes() >= CONFIRM_BYTES_MAX {
            return Err(Error::Full);
        }
        let position = delivery.position().filter(|_| self.connection.features().sequence);
        Ok(Some(Confirm { queue_id: state.queue_id, guid: delivery.guid(), sub_id: state.sub_id, position }))
    }

    /// Like [`poll_output`](Self::poll_output), for a driver that follows it with [`note_sent`](Self::note_sent).
    pub(crate) fn take_output(&mut self, now: Duration) -> Option<Chunk> {
        self.set_time(now);
        // Posts go first, so that a close, or the confirm of the message that caused them, never overtakes them.
        let posts =
            if self.is_connected() { self.outbox.next_batch(self.now, self.connection.features()) } else { None };
        let output = self.connection.output();
        let chunk = posts.or_else(|| (!output.is_empty()).then(|| Chunk { bytes: output.take(), posts_end: None }))?;
        self.connection.liveness().note_output();
        Some(chunk)
    }

    /// Reports that the driver holds this much more output other than posts, which still counts toward its limit.
    pub(crate) fn note_held(&mut self, control_bytes: usize) {
        *self.connection.driver_bytes() += control_bytes;
    }

    /// Reports that the writing of the posts below `posts_end` has begun, and how many bytes of other output the
    /// driver still holds.
    pub(crate) fn note_sent(&mut self, posts_end: u64, control_bytes: usize) {
        *self.connection.driver_bytes() = control_bytes;
        self.outbox.mark_sent(posts_end);
        if !self.is_connected() {
            // The flusher may have written on after the protocol gave the connection up.
            self.outbox.mark_sent_posts_in_doubt();
        }
    }

    /// The buffer that a driver reads into, with room for a read.
    pub(crate) fn input_buffer(&mut self) -> &mut BytesMut {
        self.input.for_reading()
    }

    pub(crate) fn handle_buffered_input(&mut self, now: Duration) {
        self.set_time(now);
        self.connection.liveness().note_input();
        while self.connection.phase() >= Phase::Negotiating {
            let Some(event) = self.input.next_event().transpose() else { return };
            match event.map_err(Fault::from).and_then(|(header, event)| self.handle_event(&header, &event)) {
                Ok(()) => self.advance_connection(),
                Err(fault) => self.end_connection(Ending::Abort, &fault.to_string()),
            }
        }
        self.input = InputBuffer::default();
    }

    /// Tells the protocol that a broker's name stands for several nodes.
    pub(crate) fn note_several_addresses(&mut self) {
        self.connection.rotation().note_several_addresses();
    }

    /// Ends the client for good. Every open post and request gets its result.
    pub(crate) fn finish(&mut self, outcome: Result<(), Error>) {
        if self.outcome().is_some() {
            return;
        }
        self.connection.finish(outcome);
        self.outbox.fail(self.now, &mut self.queues, &mut self.inbox, |_, _, _| true);
        self.inbox.discard_unconfirmed();
        for queue in self.queues.handles() {
            self.with_requests(|requests, cx| requests.remove(cx, queue, cx.connection.check_running()));
        }
        self.timers = Timers::default();
    }

    pub(crate) fn has_messages(&self) -> bool {
        self.inbox.has_messages()
    }

    pub(crate) fn message_count(&self) -> usize {
        self.inbox.message_count()
    }

    pub(crate) fn has_anything_to_take(&self) -> bool {
        self.inbox.has_messages() || self.inbox.ack_count() > 0 || self.inbox.has_events()
    }

    pub(crate) fn has_unsent_posts(&self) -> bool {
        self.outbox.has_unsent()
    }

    pub(crate) fn has_readers(&self) -> bool {
        self.queues.iter().any(|state| state.options.read)
    }

    /// Whether every reader has reached the end that it asked for.
    pub(crate) fn have_readers_ended(&self) -> bool {
        !self.queues.iter().any(|state| state.is_reading())
    }

    /// Whether output other than posts waits, such as what lets a feed go on.
    #[inline]
    pub(crate) fn has_control_output(&self) -> bool {
        self.connection.has_output()
    }

    pub(crate) fn take_completion(&mut self, queue: Queue) -> Option<Result<(), Error>> {
        self.inbox.take_completion(queue)
    }

    /// Takes one post's ACK and leaves the others.
    pub(crate) fn take_ack(&mut self, token: Token) -> Option<Ack> {
        if self.outbox.is_open(token) { None } else { self.inbox.take_ack(token) }
    }

    /// Takes ACKs up to and including the first failure.
    pub(crate) fn take_failed_ack(&mut self) -> Option<Ack> {
        std::iter::from_fn(|| self.next_ack()).find(|ack| !ack.is_success())
    }

    /// Has the driver come back no later than `due`.
    #[inline]
    fn wake_by(&mut self, due: Duration) {
        if self.outcome().is_none() {
            self.timers.set_by(Timer::Mode, due);
        }
    }
}

/// The steps that involve several parts.
impl Protocol {
    #[inline]
    fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    fn next_message_among_updates(&mut self) -> Option<Result<Message, Error>> {
        loop {
            match self.next_update()? {
                Ok(Update::Message(message)) => return Some(Ok(message)),
                Ok(Update::Event(queue, event @ FeedEvent::Lost { .. })) => {
                    self.inbox.notify(Event::Gap { queue, lost: event.lost_count() });
                }
                Ok(Update::Event(queue, event)) => self.inbox.notify(Event::Feed(queue, event)),
                Err(error) => return Some(Err(error)),
            }
        }
    }

    fn with_requests<T>(&mut self, call: impl FnOnce(&mut Requests, &mut Context<'_>) -> T) -> T {
        let Self { now, connection, queues, requests, outbox, inbox, .. } = self;
        call(requests, &mut Context { now: *now, connection, queues, outbox, inbox })
    }

    fn begin_request(&mut self, now: Duration, queue: Queue, goal: Goal) -> Result<(), Error> {
        self.set_time(now);
        self.check_running()?;
        self.with_requests(|requests, cx| requests.begin(cx, queue, goal))?;
        self.timers.set_by(Timer::Expiry, self.now + EXPIRY_INTERVAL);
        self.advance_connection();
        Ok(())
    }

    fn handle_event(&mut self, header: &EventHeader, event: &Bytes) -> Result<(), Fault> {
        let body = header.body(event);
        match header.event_type {
            _ if self.connection.phase() == Phase::Negotiating => {
                self.connection.negotiate(self.now, header, body, &mut self.inbox)?;
                if self.connection.phase() == Phase::Restoring {
                    self.with_requests(Requests::reopen_all);
                }
            }
            EventType::Control => match Control::decode(body, header.encoding) {
                Ok(control) if self.connection.is_answer_to_disconnect(control.id) => self.finish(Ok(())),
                Ok(control) => self.with_requests(|requests, cx| requests.handle_response(cx, control))?,
                // A later broker may send something new. If it was an answer, its request will time out.
                Err(error) => tracing::warn!(%error, "skipped a control message"),
            },
            EventType::Push => {
                let interruption = self.inbox.add_pushes(event, body, self.connection.features(), &mut self.queues)?;
                self.handle_arrivals(interruption);
            }
            EventType::Mark => {
                let interruption = self.inbox.add_marks(MarkIter::new(body)?, &mut self.queues);
                self.handle_arrivals(interruption);
            }
            EventType::Ack => self.handle_acks(body)?,
            EventType::Receipt => self.inbox.add_receipts(ReceiptIter::new(body)?),
            EventType::NoLeader => self.handle_no_leader(),
            EventType::HeartbeatRequest => self.connection.send_heartbeat(),
            _ => {}
        }
        Ok(())
    }

    fn handle_arrivals(&mut self, interruption: Option<Interruption>) {
        match interruption {
            None => {}
            // Ending the connection makes a corrupt message come again, and no later one overtakes it. One that fails
            // twice in a row may be damaged at the broker, and only failed attempts can then move it aside.
            Some(Interruption::Corrupt { is_repeat }) => {
                let ending = if is_repeat { Ending::Abort } else { Ending::Leave };
                self.end_connection(ending, "a message was altered on its way from the broker");
            }
            Some(Interruption::Overrun) => self.end_connection(Ending::Leave, "a feed was too slow to pause"),
        }
        self.pace_feeds();
    }

    /// Tells the broker how far the application has come: with each echo that is due, and by pausing feeds or letting
    /// them go on.
    #[inline]
    fn pace_feeds(&mut self) {
        while let Some(echo) = self.inbox.next_echo() {
            if self.connection.takes_requests() {
                self.connection.output().confirm(&echo);
            }
        }
        if self.inbox.backlog.review_pause() {
            self.with_requests(Requests::pace_feeds);
        }
    }

    fn handle_acks(&mut self, body: &[u8]) -> Result<(), FrameError> {
        for record in AckIter::new(body)? {
            let ack = match self.outbox.acknowledge(&record) {
                AckOutcome::Resolved(ack) => ack,
                AckOutcome::Unawaited if record.status != AckStatus::Success => {
                    self.inbox.notify(Event::PostDropped { guid: record.guid, status: record.status });
                    continue;
                }
                AckOutcome::Unawaited | AckOutcome::Resending => continue,
            };
            self.inbox.add_ack(ack);
            if let Some(state) = self.queues.get_mut(ack.queue) {
                state.unacked -= 1;
                if state.unacked == 0 && state.is_closing() {
                    self.with_requests(|requests, cx| requests.advance(cx, ack.queue));
                }
            }
        }
        Ok(())
    }

    /// Moves to another node, if that can help. The broker repeats NO_LEADER, so a client that stays can move later.
    fn handle_no_leader(&mut self) {
        // A post to a queue without deduplication cannot be sent again, so only this node can still get it stored.
        let would_fail_posts = self.queues.iter().any(|state| state.unacked > 0 && state.deduplication_time.is_zero());
        let can_move = self.config().reconnect && self.connection.takes_requests() && !would_fail_posts;
        if can_move && self.connection.rotation().take_move(self.now) {
            self.end_connection(Ending::Leave, "the node has no leader");
        }
    }

    /// Takes the steps that wait on queues and posts: the end of restoring, and the disconnect request.
    fn advance_connection(&mut self) {
        if self.connection.phase() == Phase::Restoring && !self.requests.is_restoring() {
            // Such a queue remembers no GUIDs, and its listeners are promised each message at most once.
            self.outbox.fail(self.now, &mut self.queues, &mut self.inbox, |state, _, sent| {
                state.is_unstored_broadcast() && sent
            });
            self.expire_posts();
            self.connection.restored(&mut self.inbox);
        }
        // A stop waits for queues to be reopened only if there are posts to send.
        if (if self.is_connected() { self.outbox.unacked() } else { self.outbox.len() }) == 0 {
            self.connection.disconnect_if_stopping();
        }
    }

    fn end_connection(&mut self, ending: Ending, cause: &str) {
        let was_accepted = self.connection.phase() >= Phase::Restoring;
        self.input = InputBuffer::default();
        if let Err(error) = self.connection.end(self.now, ending, cause, self.outbox.len() > 0, &mut self.inbox) {
            self.finish(Err(error));
        } else if was_accepted {
            self.outbox.rewind();
            // The broker will deliver these again, so handing them over as well would only make duplicates.
            self.inbox.discard_unconfirmed();
            self.with_requests(Requests::connection_lost);
            self.pace_feeds();
            self.expire_posts();
            self.timers.set_by(Timer::Expiry, self.now + EXPIRY_INTERVAL);
        }
    }

    fn expire(&mut self) {
        // The broker may yet carry a late request out. Only a new connection makes both sides agree again.
        if self.with_requests(Requests::expire) && self.connection.phase() >= Phase::Restoring {
            self.end_connection(Ending::Abort, "a request timed out");
        }
        if self.with_requests(Requests::retry_opens) {
            self.advance_connection();
        }
        let is_reconnecting = !self.is_connected() && self.outcome().is_none();
        if is_reconnecting {
            self.expire_posts();
        }
        if is_reconnecting || (self.is_connected() && self.requests.has_deadlines()) {
            self.timers.set_by(Timer::Expiry, self.now + EXPIRY_INTERVAL);
        }
    }

    /// Fails the posts whose GUIDs the broker may have forgotten, since it would store them twice.
    fn expire_posts(&mut self) {
        // A post that was never sent cannot be stored twice, so a move that the client chose to make does not fail it.
        let unsent_age_max = if self.connection.is_moving() { self.config().request_timeout } else { Duration::ZERO };
        self.outbox.fail(self.now, &mut self.queues, &mut self.inbox, |state, age, was_sent| {
            age >= state.deduplication_time && (was_sent || age >= unsent_age_max)
        });
        // A close may have been waiting for those.
        let closing: Vec<_> = self.queues.iter().filter(|state| state.is_closing()).map(|state| state.handle).collect();
        closing.into_iter().for_each(|queue| self.with_requests(|requests, cx| requests.advance(cx, queue)));
    }
}
