//! One consumer's flow control.

use std::time::Duration;

use super::clients::Outlet;
use crate::id::{Sequence, Timestamp};
use crate::request::Subscription;
use crate::store::queue::Usage;

pub(super) struct Consumer {
    pub(super) outlet: Outlet,
    /// Whether it must be its app's only consumer.
    pub(super) is_exclusive: bool,
    pub(super) windows: Vec<Window>,
    /// How many messages are outstanding here, under any subscription present or past.
    pub(super) held: u64,
    /// The latest PUSH, until it is confirmed.
    pub(super) last_push: Option<(Sequence, Timestamp)>,
}

pub(super) struct Window {
    pub(super) subscription: Subscription,
    pub(super) used: Usage,
    /// Set on reaching a limit and cleared well below it, so that deliveries go out in batches.
    pub(super) is_full: bool,
}

impl Consumer {
    pub(super) fn new(outlet: Outlet) -> Self {
        Self { outlet, is_exclusive: false, windows: Vec::new(), held: 0, last_push: None }
    }

    /// The earliest time for a message that has only `attempts_left`.
    ///
    /// A crash counts against all that a consumer holds. Spacing suspects out lets the innocent ones be confirmed
    /// before the culprit arrives.
    pub(super) fn suspect_due(&self, attempts_left: u8) -> Option<Timestamp> {
        let spacing = match attempts_left {
            0..=2 => Duration::from_secs(3),
            3..=4 => Duration::from_secs(1),
            _ => return None,
        };
        self.last_push.map(|(_, at)| at + spacing)
    }
}

impl Window {
    pub(super) fn new(subscription: Subscription) -> Self {
        let is_full = subscription.is_paused();
        Self { subscription, used: Usage::default(), is_full }
    }

    #[inline]
    pub(super) fn fill(&mut self, bytes: u32) {
        self.used += Usage { messages: 1, bytes: bytes.into() };
        let limit = self.subscription.window;
        self.is_full |= self.used.messages >= limit.messages || self.used.bytes >= limit.bytes;
    }

    #[inline]
    pub(super) fn drain(&mut self, bytes: u32) {
        self.used -= Usage { messages: 1, bytes: bytes.into() };
        if self.is_full {
            // Four fifths, rounded up. For a limit below five that is the limit itself, which is still full.
            let has_room = |used: u64, limit: u64| used <= limit - limit / 5 && used < limit;
            let limit = self.subscription.window;
            self.is_full = !(has_room(self.used.messages, limit.messages) && has_room(self.used.bytes, limit.bytes));
        }
    }
}

impl Subscription {
    pub(super) fn is_paused(&self) -> bool {
        self.window.messages == 0 || self.window.bytes == 0
    }
}
