//! Bounds the broadcast and feed messages that wait for the application, which no window of confirms does.
//!
//! To stop reading the socket would also hold up the ACKs and responses behind those messages, and a program that
//! posts while it reads would then wait for ever. So a listener of a queue that is not stored loses what does not fit,
//! and every other reader of a feed is paused at the broker.

/// Feeds are paused when this much waits, and go on when half of it does.
const PAUSE_BYTES: usize = 8 << 20;
/// Far more than the buffers between a broker and this client hold when a pause is asked for.
const OVERRUN_BYTES: usize = 64 << 20;

/// What keeps a reader's waiting messages from growing without end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Bound {
    /// The broker sends no more than a window of unconfirmed messages.
    Window,
    /// Messages that do not fit are dropped and counted.
    Dropping,
    /// Nothing is dropped. The reader is paused while too much waits, or is paced by its echoes.
    Pausing,
}

#[derive(Debug, Default)]
pub(super) struct Backlog {
    dropping_bytes: usize,
    dropping_bytes_max: usize,
    pausing_bytes: usize,
    pausing_bytes_max: usize,
    pauses_feeds: bool,
}

impl Backlog {
    pub(super) fn new(broadcast_bytes_max: usize) -> Self {
        let pausing_bytes_max = broadcast_bytes_max.min(PAUSE_BYTES);
        Self { dropping_bytes_max: broadcast_bytes_max, pausing_bytes_max, ..Self::default() }
    }

    #[inline]
    pub(super) fn add(&mut self, bound: Bound, bytes: usize) {
        match bound {
            Bound::Window => {}
            Bound::Dropping => self.dropping_bytes += bytes,
            Bound::Pausing => self.pausing_bytes += bytes,
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, bound: Bound, bytes: usize) {
        match bound {
            Bound::Window => {}
            Bound::Dropping => self.dropping_bytes -= bytes,
            Bound::Pausing => self.pausing_bytes -= bytes,
        }
    }

    /// Whether to keep another message of a reader with this bound.
    #[inline]
    pub(super) fn has_room(&self, bound: Bound) -> bool {
        match bound {
            Bound::Window => true,
            Bound::Dropping => self.dropping_bytes < self.dropping_bytes_max,
            Bound::Pausing => self.pausing_bytes < self.pausing_bytes_max + OVERRUN_BYTES,
        }
    }

    pub(super) fn pauses_feeds(&self) -> bool {
        self.pauses_feeds
    }

    /// Decides whether feeds should be paused, and returns whether that has changed.
    #[inline]
    pub(super) fn review_pause(&mut self) -> bool {
        let limit = if self.pauses_feeds { self.pausing_bytes_max / 2 } else { self.pausing_bytes_max };
        let pauses = self.pausing_bytes > limit;
        std::mem::replace(&mut self.pauses_feeds, pauses) != pauses
    }
}
