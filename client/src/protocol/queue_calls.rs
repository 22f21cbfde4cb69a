//! The application's calls that open, configure, close and describe its queues.

use std::time::Duration;

use super::queue_state::Goal;
use super::timers::Timer;
use super::{EXPIRY_INTERVAL, Protocol};
use crate::{Error, Extent, Progress, Queue, QueueOptions, QueueStats, Subscription, Uri};

impl Protocol {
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

    /// What a queue held for this reader when it was last opened. Only a Tickspool broker reports it.
    pub fn extent(&self, queue: Queue) -> Option<Extent> {
        self.queues.get(queue)?.extent
    }

    /// The statistics of a queue, while its handle is valid.
    pub fn stats(&self, queue: Queue) -> Option<QueueStats> {
        self.queues.get(queue).map(|state| state.meter.stats())
    }

    pub(crate) fn has_readers(&self) -> bool {
        self.queues.iter().any(|state| state.options.read)
    }

    /// Whether every reader has reached the end that it asked for.
    pub(crate) fn have_readers_ended(&self) -> bool {
        !self.queues.iter().any(|state| state.is_reading())
    }

    fn begin_request(&mut self, now: Duration, queue: Queue, goal: Goal) -> Result<(), Error> {
        self.set_time(now);
        self.check_running()?;
        self.with_requests(|requests, cx| requests.begin(cx, queue, goal))?;
        self.timers.set_by(Timer::Expiry, self.now + EXPIRY_INTERVAL);
        self.advance_connection();
        Ok(())
    }
}

/// What the task behind the Tokio handles asks.
#[cfg(feature = "tokio")]
impl Protocol {
    /// The queue that is open or opening for posts to `uri`, and whether it is open.
    pub(crate) fn writer_of(&self, uri: &Uri) -> Option<(Queue, bool)> {
        self.queues.writer_of(uri).filter(|state| !state.is_closing()).map(|state| (state.handle, state.is_usable()))
    }

    /// The queues that are read, each with whether it is written too.
    pub(crate) fn readers(&self) -> Vec<(Queue, bool)> {
        self.queues.iter().filter(|state| state.options.read).map(|state| (state.handle, state.options.write)).collect()
    }

    /// Whether the queue's messages come again unless they are confirmed.
    #[inline]
    pub(crate) fn needs_confirms(&self, queue: Queue) -> bool {
        self.queues.get(queue).is_some_and(|state| state.bound() == super::backlog::Bound::Window)
    }
}
