//! Which messages one reader gets, and under which of its subscriptions.

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::id::Sequence;
use crate::key::Key;
use crate::record::batch::Message;
use crate::request::Subscription;
use crate::store::last_values::is_delete;

/// A listener that is far behind remembers this many changes of rank. It gets all that lies between any others.
const EARLIER_MAX: usize = 64;

pub(super) type Served = Rc<[Subscription]>;

#[derive(Default)]
pub(super) struct Selection {
    /// Those of its subscriptions that are neither paused nor outranked, highest first.
    served: Served,
    /// What was served for the messages below each sequence, as far as the reader has yet to pass them. A listener that
    /// has been outranked still gets what was posted before that.
    earlier: VecDeque<(Sequence, Served)>,
    /// Present if a key can leave the reader's filter, and it has to be told.
    held_keys: Option<HeldKeys>,
}

/// The hashes of the keys whose last message the reader has been given.
struct HeldKeys {
    name: Box<str>,
    hashes: FxHashSet<u64>,
    /// The reader may have keys from an earlier leader that were deleted below this, so it gets every delete up to here.
    unsure_below: Option<Sequence>,
}

#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub(super) subscription: u32,
    pub(super) has_left: bool,
}

impl Selection {
    pub(super) fn served(&self) -> &Served {
        &self.served
    }

    /// The same on every node for the same served expressions.
    pub(super) fn digest(&self) -> u64 {
        self.served.iter().fold(0, |digest, it| xxh3_64_with_seed(it.expression.text().as_bytes(), digest))
    }

    pub(super) fn is_settled(&self) -> bool {
        self.earlier.is_empty() && self.held_keys.as_ref().is_none_or(|held| held.unsure_below.is_none())
    }

    /// Serves these from now on. The messages in `unread` stay with those that were served before, or with `instead` if
    /// those have been replaced, since a PUSH with one of their ids would crash an SDK.
    pub(super) fn serve(&mut self, served: Served, unread: Option<Sequence>, instead: Option<&Served>) {
        let old = std::mem::replace(&mut self.served, served);
        if let Some(end) = unread.filter(|&end| self.earlier.back().is_none_or(|(last, _)| *last < end)) {
            match self.earlier.len() {
                EARLIER_MAX.. => self.earlier.back_mut().into_iter().for_each(|last| {
                    *last = (end, Rc::clone(if old.is_empty() { &last.1 } else { &old }));
                }),
                _ => self.earlier.push_back((end, old)),
            }
        }
        if let Some(instead) = instead {
            let in_use = self.earlier.iter_mut().filter(|(_, served)| !served.is_empty());
            in_use.for_each(|(_, served)| *served = Rc::clone(instead));
        }
    }

    /// The reader has passed all below `next`.
    #[inline]
    pub(super) fn pass(&mut self, next: Sequence) {
        while self.earlier.pop_front_if(|(end, _)| *end <= next).is_some() {}
    }

    /// Whether a key that matches with one message may fail to with the next.
    pub(super) fn can_lose(&self, key: &str) -> bool {
        let mut expressions = self.served.iter().map(|subscription| &subscription.expression);
        !expressions.clone().any(|it| it.matches_everything()) && !expressions.all(|it| it.reads_only(key))
    }

    /// A snapshot begins, and the reader has no key.
    pub(super) fn restart(&mut self, key: Option<&str>) {
        self.earlier.clear();
        let key = key.filter(|key| self.can_lose(key));
        self.held_keys =
            key.map(|name| HeldKeys { name: name.into(), hashes: FxHashSet::default(), unsure_below: None });
    }

    /// The queue keeps no last values, so no key leaves the filter any more.
    pub(super) fn forget_keys(&mut self) {
        self.held_keys = None;
    }

    /// The reader goes on without a snapshot. The keys that it may have and that exist at `end` are [assumed](Self::assume).
    pub(super) fn resume(&mut self, key: &str, end: Sequence) {
        self.restart(Some(key));
        self.held_keys.iter_mut().for_each(|held| held.unsure_below = Some(end));
    }

    pub(super) fn assume(&mut self, key: &[u8]) {
        if let Some(held) = &mut self.held_keys {
            held.hashes.insert(Key::Text(key).stable_hash());
        }
    }

    /// The reader has passed all that it can see, which is all below `next`.
    pub(super) fn reach_end(&mut self, next: Sequence) {
        if let Some(held) = &mut self.held_keys {
            held.unsure_below.take_if(|end| *end <= next);
        }
    }

    pub(super) fn matches(&self, message: &Message<'_>) -> bool {
        first_match(&self.served, message).is_some()
    }

    /// The subscription that takes every message at the reader's place, if there is one.
    #[inline]
    pub(super) fn catch_all(&self) -> Option<u32> {
        self.current().first().filter(|first| first.expression.matches_everything()).map(|first| first.id)
    }

    /// Decides on the message at the reader's place.
    #[inline(always)]
    pub(super) fn choose(&mut self, message: &Message<'_>) -> Option<Choice> {
        let matched = self.catch_all().or_else(|| first_match(self.current(), message));
        let choice = matched.map(|subscription| Choice { subscription, has_left: false });
        let Some(HeldKeys { name, hashes, unsure_below }) = &mut self.held_keys else { return choice };
        let properties = message.properties();
        let Some(hash) = Key::of(&properties, name).map(|key| key.stable_hash()) else { return choice };
        if choice.is_some() && !is_delete(&properties) {
            hashes.insert(hash);
            return choice;
        }
        let may_have_key = hashes.remove(&hash) || (unsure_below.is_some() && is_delete(&properties));
        let subscription = self.served.first().filter(|_| may_have_key).map(|first| first.id);
        choice.or(subscription.map(|subscription| Choice { subscription, has_left: !is_delete(&properties) }))
    }

    /// The subscription for a message that was chosen some time ago, if one still wants it.
    pub(super) fn choose_again(&self, message: &Message<'_>) -> Option<u32> {
        first_match(&self.served, message).or(self.held_keys.as_ref().and(self.served.first()).map(|first| first.id))
    }

    #[inline]
    fn current(&self) -> &[Subscription] {
        self.earlier.front().map_or(&self.served, |(_, served)| served)
    }
}

#[inline]
fn first_match(served: &[Subscription], message: &Message<'_>) -> Option<u32> {
    let properties = message.properties();
    served.iter().find(|subscription| subscription.expression.matches(&properties)).map(|subscription| subscription.id)
}
