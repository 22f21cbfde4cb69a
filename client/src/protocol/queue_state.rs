//! One queue of a client: what the application wants of it, and what the present connection has.
//!
//! [`QueueState::next_step`] names the one request that brings the two closer. So a first open, a reopen and a request
//! cut off by a lost connection all take the same path.

use std::time::Duration;

use tickspool_wire::control::{DurabilityLevel, OpenQueueResponse, RoutingConfiguration};
use tickspool_wire::{Features, FeedRequest, Mark, Stamp};

use super::backlog::Bound;
use super::feed_reader::FeedReader;
use crate::stats::Meter;
use crate::{Error, Extent, FeedEvent, Position, Progress, Queue, QueueOptions, Subscription, Uri};

/// What the application has asked of a queue, and not yet heard back about.
#[derive(Debug)]
pub(super) enum Goal {
    Open,
    Configure(Vec<Subscription>),
    Close,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Request {
    Open,
    /// `replaces` is true for new subscriptions, and false when the old ones are sent to a new connection, or to pause
    /// a feed or have it go on. With `pauses`, their windows are zero.
    Configure {
        replaces: bool,
        pauses: bool,
    },
    /// The empty configure before a close.
    Unsubscribe,
    Close,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Wait,
    /// The queue is closing, and its posts have yet to be acknowledged.
    AwaitAcks,
    Send(Request),
    Remove(Result<(), Error>),
    /// The broker has the queue as the application wants it.
    Ready,
}

/// The public fields are facts about the queue and counts of its traffic. Only methods change its stage of life.
#[derive(Debug)]
pub(super) struct QueueState {
    pub(super) handle: Queue,
    pub(super) uri: Uri,
    pub(super) options: QueueOptions,
    pub(super) queue_id: u32,
    pub(super) sub_id: u32,
    pub(super) broadcast: bool,
    pub(super) deduplication_time: Duration,
    /// Only a broker with receipts reports it.
    pub(super) durability: Option<DurabilityLevel>,
    /// What the next resumable post follows on from, once the broker has reported it.
    pub(super) progress: Option<Progress>,
    pub(super) extent: Option<Extent>,
    pub(super) unacked: usize,
    pub(super) meter: Meter,
    /// For a listener or a replaying reader, once a broker with FEED has opened it.
    pub(super) feed: Option<FeedReader>,

    goal: Option<Goal>,
    /// Set while a queue that the broker opened, but would not configure, is closed again.
    failure: Option<Error>,
    /// Whether it is open on the present connection.
    attached: bool,
    /// How many connections it has been opened on.
    attachments: u32,
    /// Whether the present connection has the subscriptions in `options`.
    configured: bool,
    /// Whether it has them with windows of zero, because too much waits for the application.
    is_paused: bool,
    awaits_response: bool,
    /// Whether a connection that this client has lost may still have the queue open at the broker.
    may_be_open_on_old_connection: bool,

    /// For a broadcast listener: the messages lost since the last one that was kept.
    lost: u64,
    /// Likewise, those of a stored queue, which the broker reports with a mark.
    marked_losses: u64,
    last_position: Position,
    /// Whether the next message is the first on a new connection. The broker counts losses within one connection only.
    has_reconnected: bool,
}

impl QueueState {
    pub(super) fn new(handle: Queue, uri: Uri, options: QueueOptions, queue_id: u32, sub_id: u32) -> Self {
        Self {
            handle,
            uri,
            options,
            queue_id,
            sub_id,
            broadcast: false,
            deduplication_time: Duration::ZERO,
            durability: None,
            progress: None,
            extent: None,
            unacked: 0,
            meter: Meter::default(),
            feed: None,
            goal: None,
            failure: None,
            attached: false,
            attachments: 0,
            configured: false,
            is_paused: false,
            awaits_response: false,
            may_be_open_on_old_connection: false,
            lost: 0,
            marked_losses: 0,
            last_position: Position::default(),
            has_reconnected: false,
        }
    }

    #[inline]
    pub(super) fn is_closing(&self) -> bool {
        matches!(self.goal, Some(Goal::Close)) || self.failure.is_some()
    }

    #[inline]
    pub(super) fn is_usable(&self) -> bool {
        matches!(self.goal, None | Some(Goal::Configure(_))) && self.failure.is_none()
    }

    /// Whether it is a reader that has not reached its end.
    #[inline]
    pub(super) fn is_reading(&self) -> bool {
        self.options.read && !self.feed.as_ref().is_some_and(FeedReader::has_ended)
    }

    #[inline]
    pub(super) fn takes_messages(&self) -> bool {
        self.is_reading() && !self.is_closing()
    }

    #[inline]
    pub(super) fn bound(&self) -> Bound {
        match &self.feed {
            Some(feed) if !feed.is_lossy() => Bound::Pausing,
            _ if self.broadcast => Bound::Dropping,
            _ => Bound::Window,
        }
    }

    /// Whether it is a broadcast queue that stores nothing, and so remembers no GUID and no producer's progress.
    #[inline]
    pub(super) fn is_unstored_broadcast(&self) -> bool {
        self.broadcast && !self.is_stored()
    }

    #[inline]
    fn is_stored(&self) -> bool {
        self.durability.is_some_and(|level| level != DurabilityLevel::None)
    }

    /// What its next open asks of a feed. A plain listener asks only to resume.
    pub(super) fn feed_request(&self) -> Option<FeedRequest> {
        let request = self.feed.as_ref().map(FeedReader::resumption).or(self.options.feed);
        request.filter(|request| *request != FeedRequest::default())
    }

    #[inline]
    pub(super) fn is_attached(&self) -> bool {
        self.attached
    }

    #[inline]
    pub(super) fn attachments(&self) -> u32 {
        self.attachments
    }

    pub(super) fn may_be_open_on_old_connection(&self) -> bool {
        self.may_be_open_on_old_connection
    }

    pub(super) fn goal(&self) -> Option<&Goal> {
        self.goal.as_ref()
    }

    pub(super) fn set_goal(&mut self, goal: Goal) -> Result<(), Error> {
        if self.goal.is_some() || self.failure.is_some() {
            return Err(Error::Busy);
        }
        self.goal = Some(goal);
        Ok(())
    }

    pub(super) fn take_goal(&mut self) -> Option<Goal> {
        self.goal.take()
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.failure = Some(error);
    }

    pub(super) fn set_awaits_response(&mut self, awaits: bool) {
        self.awaits_response = awaits;
    }

    /// `broker` is `None` while no request can be sent. `is_moving` says that the client is changing nodes by choice.
    pub(super) fn next_step(&self, broker: Option<&Features>, is_moving: bool, pauses_feeds: bool) -> Step {
        let pauses = pauses_feeds && self.feed.as_ref().is_some_and(FeedReader::can_pause);
        match broker {
            _ if self.awaits_response => Step::Wait,
            _ if self.is_closing() && !self.attached && !(is_moving && self.unacked > 0) => Step::Remove(Ok(())),
            None => Step::Wait,
            Some(broker) if self.options.exclusive && !broker.exclusive => {
                Step::Remove(Err(Error::Unsupported("EXCLUSIVE")))
            }
            Some(broker) if self.options.resumable && !broker.resume => Step::Remove(Err(Error::Unsupported("RESUME"))),
            Some(broker) if self.options.feed.is_some() && !(broker.feed && broker.sequence) => {
                Step::Remove(Err(Error::Unsupported("FEED")))
            }
            _ if !self.attached => Step::Send(Request::Open),
            _ if self.is_closing() && self.failure.is_none() && self.unacked > 0 => Step::AwaitAcks,
            _ if self.is_closing() => Step::Send(if self.configured { Request::Unsubscribe } else { Request::Close }),
            _ if matches!(self.goal, Some(Goal::Configure(_))) => {
                Step::Send(Request::Configure { replaces: true, pauses })
            }
            _ if self.options.read && (!self.configured || pauses != self.is_paused) => {
                Step::Send(Request::Configure { replaces: false, pauses })
            }
            _ => Step::Ready,
        }
    }

    pub(super) fn opened(&mut self, response: &OpenQueueResponse) {
        self.attached = true;
        self.attachments = self.attachments.wrapping_add(1);
        (self.durability, self.extent) = (response.durability, Extent::of(response));
        self.broadcast = response.routing_configuration.flags & RoutingConfiguration::AT_MOST_ONCE != 0;
        self.deduplication_time = Duration::from_millis(response.deduplication_time_ms.max(0) as u64);
        let (request, is_stored) = (self.options.feed.unwrap_or_default(), self.is_stored());
        match &response.feed {
            Some(answer) => self.feed.get_or_insert_with(|| FeedReader::new(request)).opened(answer, is_stored),
            None => self.feed = None,
        }
        // After a reopening, the posts that are sent again still follow on from the first answer.
        if self.options.resumable && self.progress.is_none() {
            self.progress = response.progress.filter(|_| !self.is_unstored_broadcast());
            self.failure = self.progress.is_none().then_some(Error::Invalid(
                "this queue keeps no progress, and would store a repeated post twice; a broadcast domain needs retention",
            ));
        }
    }

    /// Notes that the broker has taken the subscriptions, and returns whether that completes the goal.
    pub(super) fn subscribed(&mut self, replaces: bool, pauses: bool) -> bool {
        (self.configured, self.is_paused) = (true, pauses);
        let Some(Goal::Configure(wanted)) = self.goal.take_if(|_| replaces) else { return false };
        self.options.subscriptions = wanted;
        true
    }

    pub(super) fn is_configured(&self) -> bool {
        self.configured
    }

    pub(super) fn unsubscribed(&mut self) {
        self.configured = false;
    }

    pub(super) fn closed(&mut self) {
        self.attached = false;
    }

    pub(super) fn connection_lost(&mut self) {
        self.may_be_open_on_old_connection |= self.attached || self.awaits_response;
        (self.attached, self.configured, self.awaits_response, self.has_reconnected) = (false, false, false, true);
    }

    /// Counts the broadcast messages lost before this one: dropped by the broker, or posted while the client was away.
    ///
    /// If the message `is_kept`, returns all the losses since the last one that was. Otherwise it counts as lost too.
    #[inline]
    pub(super) fn count_losses(&mut self, stamp: &Stamp, is_kept: bool) -> Option<u64> {
        let mut lost = u64::from(stamp.lost);
        let last = std::mem::replace(&mut self.last_position, stamp.position());
        // With a filter, a snapshot or conflation, a jump in the sequence says nothing about what would have come.
        if std::mem::take(&mut self.has_reconnected)
            && self.bound() == Bound::Dropping
            && last.sequence != 0
            && last.epoch == stamp.epoch
            && self.options.subscriptions.iter().any(|subscription| subscription.expression.is_none())
        {
            lost = lost.max(stamp.sequence.saturating_sub(last.sequence).saturating_sub(1));
        }
        let lost = lost.min(u32::MAX.into()) + u64::from(!is_kept);
        self.lost += lost;
        self.meter.total.lost += lost;
        is_kept.then(|| std::mem::take(&mut self.lost))
    }

    #[inline]
    pub(super) fn take_marked_losses(&mut self) -> u64 {
        std::mem::take(&mut self.marked_losses)
    }

    /// Returns what to tell the application.
    pub(super) fn note_mark(&mut self, mark: &Mark) -> Option<FeedEvent> {
        let event = self.feed.as_mut()?.note_mark(mark)?;
        let lost = event.lost_count().min(u32::MAX.into());
        self.marked_losses += lost;
        self.meter.total.lost += lost;
        Some(event)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_close_waits_for_acks_and_unsubscribes_but_needs_no_broker_once_the_connection_is_lost() {
        let (handle, uri) = (Queue { slot: 0, serial: 0 }, Uri::parse("bmq://local.priority/q").unwrap());
        let new = QueueState::new(handle, uri, QueueOptions::read_write(), 0, 0);
        let mut state = QueueState { attached: true, configured: true, unacked: 1, goal: Some(Goal::Close), ..new };
        assert_eq!(state.next_step(Some(&Features::ALL), false, false), Step::AwaitAcks);
        state.unacked = 0;
        assert_eq!(state.next_step(Some(&Features::ALL), false, false), Step::Send(Request::Unsubscribe));
        state.connection_lost();
        assert_eq!(state.next_step(None, false, false), Step::Remove(Ok(())));
    }
}
