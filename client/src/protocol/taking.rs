//! What the application takes: ACKs, messages and events.

use super::Protocol;
use super::requests::Requests;
use crate::{Ack, Error, Event, Message, Queue, Token, Update};

impl Protocol {
    /// The next result of a post. Those of one queue come in the broker's order.
    #[inline]
    pub fn next_ack(&mut self) -> Option<Ack> {
        self.inbox.next_ack()
    }

    /// The next message of any queue. An [`Error::Unreadable`] concerns that message alone.
    ///
    /// What a feed says between its messages is left to [`next_event`](Self::next_event).
    #[inline(always)]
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

    /// The next message or [`FeedEvent`](crate::FeedEvent) of any queue, in the broker's order. Taking it may leave output to send.
    #[inline(always)]
    pub fn next_update(&mut self) -> Option<Result<Update, Error>> {
        if let Some(message) = self.inbox.next_plain_message() {
            self.pace_feeds();
            return Some(Ok(Update::Message(message)));
        }
        let update = self.inbox.next_update()?;
        self.pace_feeds();
        Some(update)
    }

    /// The next change of state.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.inbox.next_event()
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

    /// Tells the broker how far the application has come: with each echo that is due, and by pausing feeds or letting
    /// them go on.
    #[inline]
    pub(super) fn pace_feeds(&mut self) {
        while let Some(echo) = self.inbox.next_echo() {
            if self.connection.takes_requests() {
                self.connection.output().confirm(&echo);
            }
        }
        if self.inbox.backlog.review_pause() {
            self.with_requests(Requests::pace_feeds);
        }
    }

    fn next_message_among_updates(&mut self) -> Option<Result<Message, Error>> {
        loop {
            match self.next_update()? {
                Ok(Update::Message(message)) => return Some(Ok(message)),
                Ok(Update::Event(queue, event)) => self.inbox.notify(Event::passed_over(queue, event)),
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
