//! One key slot: whose it is, what it has outstanding, and the rules for when its next message may go.

use std::collections::VecDeque;

use crate::id::{LogIndex, Sequence};

/// A list of waiting messages keeps this much room however short it gets, so that steady traffic allocates nothing.
const CAPACITY_KEPT: usize = 256;

/// Finds an owner among an app's owners.
pub(super) type OwnerKey = u32;

#[derive(Default)]
pub(super) struct Slot {
    /// The only one that may be sent the slot's messages.
    pub(super) owner: Option<OwnerKey>,
    /// Who is to have it once it has nothing outstanding.
    pub(super) target: Option<OwnerKey>,
    /// The log entry that names its owner.
    pub(super) logged_at: LogIndex,
    /// Whether it is among its owner's ready slots.
    pub(super) is_ready: bool,
    /// Its owner has held one of its messages for too long, and is to lose it.
    pub(super) is_overdue: bool,
    /// A message that matches none of its owner's subscriptions.
    pub(super) unmatched: Option<Sequence>,
    /// In order, the messages that its scan has passed and that nobody holds.
    waiting: VecDeque<Sequence>,
    held: u32,
    /// The messages that were pushed before the app had this key, and that any consumer may therefore hold.
    strays: u32,
    /// Newest first, those of the held messages that have been rejected before.
    retries: Vec<Sequence>,
    pushed_below: Sequence,
}

/// Why a slot's next message cannot go, even if its owner has room.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    Unmatched,
    Delayed,
    Retry,
    Strays,
    Draining,
    Uncommitted,
    NoOwner,
}

impl Obstacle {
    /// For an operator, to follow the number of the message that waits.
    pub(super) fn explanation(self) -> &'static str {
        match self {
            Self::Unmatched => "matches no subscription, and blocks its key",
            Self::Delayed => "waits out a delay, and blocks its key",
            Self::Retry => "waits until a message of its key that was rejected is confirmed",
            Self::Strays => "waits for the confirms of what was delivered before the domain had this order",
            Self::Draining => "waits for its key's last consumer to confirm what it holds",
            Self::Uncommitted => "waits until the log has its key's new consumer",
            Self::NoOwner => "has no consumer that takes messages",
        }
    }
}

impl Slot {
    #[inline]
    pub(super) fn next(&self) -> Option<Sequence> {
        self.waiting.front().copied()
    }

    #[inline]
    pub(super) fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    /// Lists a message in its place. One that has come back goes ahead of those that were never sent.
    #[inline]
    pub(super) fn enqueue(&mut self, sequence: Sequence) {
        match self.waiting.back() {
            Some(&last) if last > sequence => {
                self.waiting.insert(self.waiting.partition_point(|&earlier| earlier < sequence), sequence);
            }
            _ => self.waiting.push_back(sequence),
        }
    }

    #[inline]
    pub(super) fn dequeue(&mut self) {
        self.waiting.pop_front();
        if self.waiting.capacity() > CAPACITY_KEPT && self.waiting.len() < self.waiting.capacity() / 4 {
            self.waiting.shrink_to(self.waiting.capacity() / 2);
        }
    }

    #[inline]
    pub(super) fn pushed(&mut self, sequence: Sequence, was_rejected: bool) {
        self.held += 1;
        self.pushed_below = self.pushed_below.max(sequence + 1);
        if was_rejected {
            self.retries.push(sequence);
        }
    }

    pub(super) fn add_stray(&mut self) {
        self.strays += 1;
    }

    /// A message is no longer held. Returns whether that may let the slot move, or its next message go.
    #[inline]
    pub(super) fn release(&mut self, sequence: Sequence, is_stray: bool) -> bool {
        *if is_stray { &mut self.strays } else { &mut self.held } -= 1;
        self.retries.retain(|&retry| retry != sequence);
        self.owner != self.target || !(self.is_ready || self.waiting.is_empty())
    }

    /// Whether its owner surely holds none of its messages. None that is pending is older than `oldest`, and an earlier
    /// leader may have sent the owner any below `inherited_below`.
    pub(super) fn is_drained(&self, oldest: Sequence, inherited_below: Sequence) -> bool {
        self.held == 0 && (oldest >= inherited_below || self.is_overdue)
    }

    /// What keeps `next` from going, other than a delay.
    #[inline]
    pub(super) fn obstacle(&self, next: Sequence, inherited_below: Sequence, committed: LogIndex) -> Option<Obstacle> {
        // A slot that is to move gets no new message, or a busy key would keep it from ever draining. But its owner gets
        // again what it had before, since it may be unable to finish the rest without that.
        let had_before = || !self.is_overdue && (next < inherited_below || (self.held > 0 && next < self.pushed_below));
        if self.owner.is_none() {
            Some(Obstacle::NoOwner)
        } else if self.strays > 0 {
            Some(Obstacle::Strays)
        } else if self.retries.last().is_some_and(|&retry| retry < next) {
            Some(Obstacle::Retry)
        } else if self.owner != self.target && !had_before() {
            Some(Obstacle::Draining)
        } else if self.logged_at > committed {
            Some(Obstacle::Uncommitted)
        } else {
            (self.unmatched == Some(next)).then_some(Obstacle::Unmatched)
        }
    }
}
