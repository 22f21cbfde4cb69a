//! What was posted to the feeds and purged from them, and so what each may have dropped by any time.

use std::collections::BTreeMap;

use tickspool_client::Position;

use super::filter::{Filter, Quote};
use super::log::Log;
use crate::checks::MessageId;
use crate::env::{NEVER, SECOND};
use crate::plan::{FeedPlan, Plan};

/// A feed knows the sizes of its messages only on average within an extent, which has up to this many bytes.
pub(super) const EXTENT_BYTES: u64 = 128 << 10;
/// More than the properties of any message take.
const PROPERTY_BYTES_MAX: u64 = 128;
/// A journal gives up a retained message only if what came after it, what is pending and the last values take this
/// share of its budget.
const CROWDED_PERCENT_MIN: u64 = 15;

pub(super) struct Posted {
    pub(super) feed: usize,
    pub(super) quote: Quote,
    pub(super) bytes: usize,
    pub(super) at: u64,
    pub(super) acked_at: u64,
    pub(super) is_refused: bool,
}

pub(super) struct Purge {
    pub(super) feed: usize,
    pub(super) began_at: u64,
    /// When it was answered as done. Until then it may strike at any time.
    pub(super) ended_at: u64,
}

/// Why a message need no longer be kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    NoRetention,
    Purge,
    Bytes,
    Age,
    Room,
}

pub(super) struct Posts {
    pub(super) feeds: Vec<FeedPlan>,
    pub(super) all: Vec<Posted>,
    pub(super) purges: Vec<Purge>,
    pub(super) has_wrong_clock: bool,
    /// What the journals have lost to pending messages and to a full file system, at worst.
    pub(super) taken_bytes: u64,
    /// A replica may have had to fit a snapshot in beside its stale data.
    pub(super) has_sent_snapshot: bool,
    pub(super) members: usize,
    budget_bytes: u64,
}

impl Posts {
    pub(super) fn new(plan: &Plan) -> Self {
        Self {
            feeds: plan.feeds.clone(),
            all: Vec::new(),
            purges: Vec::new(),
            has_wrong_clock: plan.has_wrong_clock(),
            taken_bytes: 0,
            has_sent_snapshot: false,
            members: plan.members,
            budget_bytes: plan.member.budget_bytes,
        }
    }

    pub(super) fn is_lossless(&self, feed: usize) -> bool {
        self.feeds[feed].is_lossless(self.members)
    }

    pub(super) fn may_be_purged(&self, id: MessageId, now: u64) -> bool {
        let posted = &self.all[id];
        self.purges.iter().any(|it| it.feed == posted.feed && it.began_at <= now && posted.at <= it.ended_at)
    }

    pub(super) fn must_be_purged(&self, id: MessageId, now: u64) -> bool {
        let Posted { feed, acked_at, .. } = self.all[id];
        self.is_lossless(feed)
            && self.purges.iter().any(|it| it.feed == feed && acked_at < it.began_at && it.ended_at < now)
    }

    /// The payload of the feed's later messages that had been ACKed by `now`.
    pub(super) fn acked_bytes_after(&self, id: MessageId, now: u64) -> u64 {
        let later = self.all[id + 1..].iter().filter(|it| it.feed == self.all[id].feed && it.acked_at < now);
        later.map(|it| it.bytes as u64).sum()
    }

    /// `None` if the message's feed must still keep it at `now`.
    pub(super) fn cause_of_loss(&self, id: MessageId, now: u64) -> Option<Cause> {
        let Posted { feed, at, .. } = self.all[id];
        let Some(retention) = self.feeds[feed].retention else { return Some(Cause::NoRetention) };
        // A post that was resent or held up may be stored behind later ones, of its own feed or another.
        let since = |at| self.all.iter().filter(move |it| it.at <= now && it.acked_at >= at && !it.is_refused);
        let size = |it: &Posted| it.bytes as u64 + PROPERTY_BYTES_MAX;
        let own_bytes = || since(at).filter(|it| it.feed == feed).map(size).sum::<u64>();
        let in_journal = since(if self.has_sent_snapshot { 0 } else { at });
        let journal_bytes = || in_journal.filter(|it| self.feeds[it.feed].durability.is_some()).map(size).sum::<u64>();
        // The broker's time may run 1% fast.
        let is_old = |seconds| self.has_wrong_clock || now - at >= seconds * SECOND / 100 * 98;
        if self.may_be_purged(id, now) {
            Some(Cause::Purge)
        } else if retention.bytes.is_some_and(|bytes| own_bytes() + EXTENT_BYTES > bytes) {
            Some(Cause::Bytes)
        } else if retention.seconds.is_some_and(is_old) {
            Some(Cause::Age)
        } else {
            ((journal_bytes() + self.taken_bytes + 2 * self.last_values_bytes(now)) * 100 / self.budget_bytes
                >= CROWDED_PERCENT_MIN)
                .then_some(Cause::Room)
        }
    }

    /// The most that the stored feeds' last values have taken by `now`. A journal keeps room for two checkpoints of them.
    fn last_values_bytes(&self, now: u64) -> u64 {
        let is_stored = |feed: &FeedPlan| feed.keeps_last_values && feed.durability.is_some();
        let (mut sizes, mut total, mut most) = (BTreeMap::new(), 0, 0);
        for it in self.all.iter().filter(|it| it.at <= now && !it.is_refused && is_stored(&self.feeds[it.feed])) {
            let size =
                if it.quote.is_delete || it.quote.key.is_none() { 0 } else { it.bytes as u64 + PROPERTY_BYTES_MAX };
            total = total + size - sizes.insert((it.feed, it.quote.key), size).unwrap_or(0);
            most = total.max(most);
        }
        most
    }

    /// Checks that `values`, which has the sequence of each key's, is the log folded up to `mark` and then filtered.
    /// Returns whether the log was known all the way back.
    pub(super) fn check_values(
        &self,
        values: &BTreeMap<u8, u64>,
        (log, mark): (&Log, Position),
        filter: Filter,
        now: u64,
    ) -> Result<bool, String> {
        let (mut unmatched, mut is_folded, mut known_from) = (values.clone(), [false; 256], mark.sequence + 1);
        let mut is_purged = false;
        for entry in log.history(mark).map_while(|(_, entry)| entry) {
            known_from = entry.position.sequence;
            let quote = self.all[entry.id].quote;
            let Some(key) = quote.key.filter(|&key| !std::mem::replace(&mut is_folded[usize::from(key)], true)) else {
                continue;
            };
            let newest = (filter.matches(&quote) && !quote.is_delete && !is_purged).then_some(known_from);
            match unmatched.remove(&key) {
                value if value == newest => {}
                None if self.may_be_purged(entry.id, now) => is_purged = true,
                value => return Err(format!("key {key} has the value {value:?} at {mark:?}, and not {newest:?}")),
            }
        }
        match unmatched.iter().find(|&(_, &sequence)| sequence >= known_from) {
            Some((key, sequence)) => {
                Err(format!("key {key} has the value {sequence}, which the log up to {mark:?} lacks"))
            }
            None => Ok(known_from == 1),
        }
    }

    /// A publisher's messages are stored in order, unless one is refused and that answer is lost.
    pub(super) fn stored_in_order(&self, feed: usize) -> Option<Vec<MessageId>> {
        let own = self.all.iter().enumerate().filter(|(_, it)| it.feed == feed);
        own.map(|(id, it)| (it.acked_at != NEVER).then_some(id)).collect()
    }
}
