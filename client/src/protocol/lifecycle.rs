//! What becomes of posts, requests and messages when a connection ends or is restored, and when the client stops.

use std::time::Duration;

use super::ack_watch::Finding;
use super::connection::{Ending, Phase, SILENT};
use super::input::InputBuffer;
use super::requests::Requests;
use super::timers::{Timer, Timers};
use super::{EXPIRY_INTERVAL, Protocol};
use crate::Error;

impl Protocol {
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

    /// Takes the steps that wait on queues and posts: the end of restoring, and the disconnect request.
    pub(super) fn advance_connection(&mut self) {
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

    /// Leaves a node that has fallen silent while it owes ACKs.
    #[inline]
    pub(super) fn watch_acks(&mut self) {
        let is_waiting = self.is_connected() && self.outbox.unacked() > 0;
        let Some(watch) = self.connection.ack_watch() else { return };
        watch.set_waiting(is_waiting, self.now);
        match watch.check(self.now) {
            Finding::RequestHeartbeat => self.connection.output().heartbeat_request(),
            Finding::Frozen if self.is_move_harmless() => self.end_connection(Ending::Leave, SILENT),
            Finding::Frozen | Finding::Nothing => {}
        }
    }

    /// So short a silence may be only a lost packet, which must not cost a message or fail a post.
    fn is_move_harmless(&self) -> bool {
        !self.queues.iter().any(|state| {
            let has_posts = state.unacked > 0;
            (has_posts && state.deduplication_time.is_zero())
                || (state.is_unstored_broadcast() && (has_posts || state.options.read))
        })
    }

    pub(super) fn end_connection(&mut self, ending: Ending, cause: &str) {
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

    pub(super) fn expire(&mut self) {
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
