//! One consumer's flow control.

use std::time::Duration;

use super::clients::PushTarget;
use crate::id::{Sequence, Timestamp};
use crate::request::Subscription;
use crate::store::queue::Usage;

pub(super) struct Consumer {
    pub(super) target: PushTarget,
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
    pub(super) fn new(target: PushTarget, is_exclusive: bool) -> Self {
        Self { target, is_exclusive, windows: Vec::new(), held: 0, last_push: None }
    }

    /// The earliest time to push a message that has failed before, and has only `attempts_left`.
    ///
    /// A crash counts against all that a consumer holds. Spacing such suspects out lets the harmless ones be confirmed
    /// before the one that causes the crash arrives.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_window_opens_at_four_fifths() {
        let limit = Usage { messages: 10, bytes: u64::MAX };
        let mut window =
            Window::new(Subscription { id: 0, expression: Default::default(), priority: 0, window: limit });
        (0..10).for_each(|_| window.fill(1));
        let fullness = [(); 2].map(|()| {
            window.drain(1);
            window.is_full
        });
        assert_eq!(fullness, [true, false]);
    }
}
