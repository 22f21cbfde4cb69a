//! Output that is taken from the protocol early, so that the flusher can write it while the application is busy.
//!
//! A post that has been handed over still counts toward the limits, and is still the protocol's to send on the next
//! connection, until the driver reports with [`note_sent`](Protocol::note_sent) that its write has begun.

use std::time::Duration;

use tickspool_wire::EventWriter;

use crate::protocol::{BATCH_BYTES, Chunk, Protocol};
use crate::{Delivery, Error, Post, Queue, Token};

/// A post of this size is worth a write of its own, which costs less than a second copy.
const COPIED_BYTES_MAX: usize = 32 << 10;

/// Output in the order of its sending: `chunks`, then `posts`, then `confirms`. The last two can still grow.
#[derive(Debug, Default)]
pub(super) struct Pending {
    chunks: Vec<Chunk>,
    posts: EventWriter,
    posts_end: u64,
    confirms: EventWriter,
}

impl Pending {
    pub(super) fn drain(&mut self) -> impl Iterator<Item = Chunk> {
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

    /// Moves all of the protocol's output here.
    pub(super) fn take_output(&mut self, protocol: &mut Protocol, now: Duration) {
        while let Some(chunk) = protocol.take_output(now) {
            self.seal();
            protocol.note_held(chunk.control_bytes());
            self.chunks.push(chunk);
        }
    }

    /// Like [`Protocol::post`], with the PUT written here. `None` means that nothing was posted, because it is time for
    /// a write.
    #[inline]
    pub(super) fn post(
        &mut self,
        protocol: &mut Protocol,
        queue: Queue,
        post: &Post<'_>,
    ) -> Option<Result<Token, Error>> {
        if !self.can_grow(protocol) || post.payload.len() >= COPIED_BYTES_MAX {
            return None;
        }
        let result = protocol.add_post(queue, post, Some(&mut self.posts));
        if let Ok(token) = result {
            self.posts_end = token.index() + 1;
        }
        Some(result).filter(|result| !matches!(result, Err(Error::Full)))
    }

    /// Like [`Self::post`], for a confirm.
    #[inline]
    pub(super) fn confirm(&mut self, protocol: &Protocol, delivery: Delivery) -> Option<Result<(), Error>> {
        self.can_grow(protocol).then(|| {
            if let Some(record) = protocol.confirm_record(delivery)? {
                self.confirms.confirm(&record);
            }
            Ok(())
        })
    }

    /// Nothing may overtake output that the protocol still has.
    #[inline]
    fn can_grow(&self, protocol: &Protocol) -> bool {
        protocol.is_connected() && !protocol.has_output() && self.posts.len() + self.confirms.len() < BATCH_BYTES
    }
}
