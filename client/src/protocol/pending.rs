//! Output that a driver takes early, so that another thread can write it while the application is busy.
//!
//! A post that has been handed over still counts toward the limits, and is still the protocol's to send on the next
//! connection, until the driver reports with [`note_sent`](Protocol::note_sent) that its write has begun.

use std::time::Duration;

use bytes::Bytes;
use tickspool_wire::EventWriter;

use super::Protocol;
use super::outbox::BATCH_BYTES;
use crate::{Delivery, Error, Post, Queue, Token};

/// A post of this size is worth a write of its own, which costs less than a second copy.
const COPIED_BYTES_MAX: usize = 32 << 10;

/// Whole events.
#[derive(Debug)]
pub(crate) struct Chunk {
    pub(crate) bytes: Bytes,
    /// If they are PUTs, the token after that of the last.
    pub(crate) posts_end: Option<u64>,
}

impl Chunk {
    pub(crate) fn control_bytes(&self) -> usize {
        if self.posts_end.is_some() { 0 } else { self.bytes.len() }
    }
}

/// Output in the order of its sending: `chunks`, then `posts`, then `confirms`. The last two can still grow.
#[derive(Debug, Default)]
pub(crate) struct Pending {
    chunks: Vec<Chunk>,
    posts: EventWriter,
    posts_end: u64,
    confirms: EventWriter,
}

impl Pending {
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Chunk> {
        self.seal();
        self.chunks.drain(..)
    }

    fn seal(&mut self) {
        for (writer, posts_end) in [(&mut self.posts, Some(self.posts_end)), (&mut self.confirms, None)] {
            if !writer.is_empty() {
                self.chunks.push(Chunk { bytes: writer.take(), posts_end });
            }
        }
    }
}

impl Protocol {
    /// Like [`poll_output`](Self::poll_output), for a driver that follows it with [`note_sent`](Self::note_sent).
    pub(crate) fn take_output(&mut self, now: Duration) -> Option<Chunk> {
        self.set_time(now);
        // Posts go first, so that a close, or the confirm of what caused them, never overtakes them.
        let posts = if self.is_connected() { self.outbox.next_batch(self.now, &self.features) } else { None };
        let chunk = posts
            .or_else(|| (!self.output.is_empty()).then(|| Chunk { bytes: self.output.take(), posts_end: None }))?;
        self.link.liveness.note_output();
        Some(chunk)
    }

    /// Moves all output into `pending`.
    pub(crate) fn hand_over(&mut self, now: Duration, pending: &mut Pending) {
        while let Some(chunk) = self.take_output(now) {
            pending.seal();
            self.handed_control_bytes += chunk.control_bytes();
            pending.chunks.push(chunk);
        }
    }

    /// Reports that the writing of the posts below `posts_end` has begun, and how many bytes of other output the
    /// driver still holds.
    pub(crate) fn note_sent(&mut self, posts_end: u64, control_bytes: usize) {
        self.handed_control_bytes = control_bytes;
        self.outbox.mark_sent(posts_end);
        if !self.is_connected() {
            // The keeper may have written on after the protocol gave the connection up.
            self.outbox.doubt_sent_posts();
        }
    }

    /// Like [`post`](Self::post), with the PUT going straight into `pending`. `None` means that nothing was posted,
    /// because it is time for a write.
    #[inline]
    pub(crate) fn post_into(
        &mut self,
        pending: &mut Pending,
        queue: Queue,
        post: &Post<'_>,
    ) -> Option<Result<Token, Error>> {
        if !self.can_add_to(pending) || post.payload.len() >= COPIED_BYTES_MAX {
            return None;
        }
        match self.add_post(queue, post, Some(&mut pending.posts)) {
            Ok(token) => {
                pending.posts_end = token.index() + 1;
                Some(Ok(token))
            }
            Err(Error::Full) => None,
            Err(error) => Some(Err(error)),
        }
    }

    /// What [`post_into`](Self::post_into) is to a post, for a confirm.
    #[inline]
    pub(crate) fn confirm_into(&mut self, pending: &mut Pending, delivery: Delivery) -> Option<Result<(), Error>> {
        self.can_add_to(pending).then(|| {
            if let Some(record) = self.record(delivery)? {
                pending.confirms.confirm(&record);
            }
            Ok(())
        })
    }

    /// Nothing may overtake output that is still here.
    #[inline]
    fn can_add_to(&self, pending: &Pending) -> bool {
        self.is_connected() && !self.has_output() && pending.posts.len() + pending.confirms.len() < BATCH_BYTES
    }

    /// The bytes of output other than posts that are not yet being written.
    #[inline]
    pub(super) fn control_bytes(&self) -> usize {
        self.output.len() + self.handed_control_bytes
    }
}
