//! One consumer's flow control.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::clients::{Clients, PushTarget};
use crate::id::{Sequence, Timestamp};
use crate::record::batch::Message;
use crate::request::{KeyClaim, Output, Reader, Reply, Subscription};
use crate::store::queue::Usage;

pub(super) struct Consumer {
    pub(super) target: PushTarget,
    sub_id: u32,
    /// Whether it must be its app's only consumer.
    pub(super) is_exclusive: bool,
    pub(super) windows: Vec<Window>,
    /// How many messages are outstanding here, under any subscription present or past.
    pub(super) held: u64,
    /// The latest PUSH, until it is confirmed.
    pub(super) last_push: Option<(Sequence, Timestamp)>,
    /// When the way to its node broke. It is then detached, although its client may be alive and at work.
    pub(super) cut_off_at: Option<Timestamp>,
}

pub(super) struct Window {
    pub(super) subscription: Subscription,
    pub(super) used: Usage,
    /// Set on reaching a limit and cleared well below it, so that deliveries go out in batches.
    pub(super) is_full: bool,
}

impl Consumer {
    pub(super) fn new(target: PushTarget, &Reader { sub_id, is_exclusive, .. }: &Reader) -> Self {
        Self { target, sub_id, is_exclusive, windows: Vec::new(), held: 0, last_push: None, cut_off_at: None }
    }

    /// The highest among its subscriptions.
    pub(super) fn priority(&self) -> Option<i32> {
        self.windows.iter().map(|window| window.subscription.priority).max()
    }

    pub(super) fn is_paused(&self) -> bool {
        self.active_windows().next().is_none()
    }

    /// The texts of its subscriptions.
    pub(super) fn filters(&self) -> BTreeSet<&str> {
        self.windows.iter().map(|window| window.subscription.expression.text()).collect()
    }

    /// Whether it can take a message, whichever of its subscriptions that matches.
    #[inline]
    pub(super) fn has_room_for_any(&self) -> bool {
        match &self.windows[..] {
            [only] => !only.is_full,
            _ => !self.is_paused() && self.active_windows().all(|(_, window)| !window.is_full),
        }
    }

    /// The subscription that takes a message: the highest that matches, and among equals the catch-all last.
    #[inline]
    pub(super) fn window_for(&self, message: &Message<'_>) -> Option<u16> {
        if matches!(&self.windows[..], [only] if only.subscription.expression.matches_everything()) {
            return Some(0);
        }
        let properties = message.properties();
        let matching = self.active_windows().filter(|(_, window)| window.subscription.expression.matches(&properties));
        let rank = |it: &Subscription| (Reverse(it.priority), it.expression.matches_everything());
        matching.min_by_key(|(_, window)| rank(&window.subscription)).map(|(index, _)| index)
    }

    /// For an operator: who it is and why it takes no message, if it takes none.
    pub(super) fn hindrance(&self, clients: &Clients) -> Option<String> {
        let reason = if self.is_paused() {
            "is paused".to_owned()
        } else if !self.has_room_for_any() {
            format!("has a full window of {} messages", self.held)
        } else if !clients.has_credit(self.target) {
            "is not reading its socket".to_owned()
        } else {
            return None;
        };
        let profile = clients.profile(self.target);
        let place = profile.address.map(|address| format!(" at {address}")).unwrap_or_default();
        Some(format!("process {}{place}, which {reason}", profile.pid))
    }

    pub(super) fn send_claim(&self, claim: KeyClaim, clients: &Clients, outputs: &mut VecDeque<Output>) {
        let reply = Reply::KeyClaim { handle: self.target.handle, sub_id: self.sub_id, claim };
        outputs.push_back(Output::Reply(clients.id_of(self.target), reply));
    }

    fn active_windows(&self) -> impl Iterator<Item = (u16, &Window)> {
        (0..).zip(&self.windows).filter(|(_, window)| !window.subscription.is_paused())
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
