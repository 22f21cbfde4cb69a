//! What the application sends: posts, confirms and rejects, and how a driver takes them.

use std::time::Duration;

use tickspool_wire::{Confirm, EventWriter};

use super::backlog::Bound;
use super::outbox::Chunk;
use super::{CONFIRM_BYTES_MAX, Protocol};
use crate::{Delivery, Error, Post, Queue, Token};

impl Protocol {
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

    /// The posts that still await their ACK.
    #[inline]
    pub fn unacked(&self) -> usize {
        self.outbox.unacked()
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

    pub(crate) fn has_unsent_posts(&self) -> bool {
        self.outbox.has_unsent()
    }

    /// Whether output other than posts waits, such as what lets a feed go on.
    #[inline]
    pub(crate) fn has_control_output(&self) -> bool {
        self.connection.has_output()
    }
}
