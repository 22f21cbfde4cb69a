//! Decides which of one app's messages goes out next, and to which subscription.
//!
//! A cursor passes over each message once. A message that cannot go out then is set aside by the reason, and looked
//! at again only when that reason may have ended, so the cost of a delivery does not grow with the backlog:
//!
//! | Set | Holds messages that | Until |
//! |---|---|---|
//! | a group's `waiting` | match it, while it and its equals are full | it has room |
//! | `unmatched` | match no group | a new expression appears |
//! | `delayed` | were rejected, or are being redriven | their delay is over |
//! | `retry` | came back from a consumer, or from one of the above | any group has room |

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;

use tickspool_wire::Properties;

use super::deliveries::Holder;
use super::pace::TURN_STEPS_MAX;
use crate::expression::Expression;
use crate::id::{Sequence, Timestamp};
use crate::record::batch::Message;
use crate::request::Subscription;
use crate::store::queue::{AppState, Sequences, only};

/// Each method that needs to know whether a subscription can take a message is given `has_room`.
#[derive(Default)]
pub(super) struct Router {
    /// By falling priority, without those that no message can reach.
    groups: Vec<Group>,
    cursor: Sequence,
    retry: Sequences,
    unmatched: Sequences,
    delayed: BinaryHeap<Reverse<(Timestamp, Sequence)>>,
}

/// The subscriptions that share a text, and among those the highest priority.
struct Group {
    expression: Expression,
    priority: i32,
    members: Vec<Holder>,
    turn: usize,
    waiting: Sequences,
}

/// A message that might go out now.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) sequence: Sequence,
    source: Source,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Cursor,
    Retry,
    Waiting,
}

/// The subscription whose turn it is to take a message.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub(super) holder: Holder,
    group: usize,
}

impl Candidate {
    pub(super) fn is_out_of_order(self) -> bool {
        self.source != Source::Cursor
    }
}

impl Group {
    /// Moves the turn on to a member with room, if there is one.
    #[inline]
    fn find_room(&mut self, has_room: &impl Fn(Holder) -> bool) -> Option<Holder> {
        for _ in 0..self.members.len() {
            if self.turn >= self.members.len() {
                self.turn = 0;
            }
            let member = self.members[self.turn];
            if has_room(member) {
                return Some(member);
            }
            self.turn += 1;
        }
        None
    }
}

impl Router {
    /// The oldest message that might go out now. `fresh` starts empty, and caches the pending messages at the cursor.
    #[inline]
    pub(super) fn next_candidate(
        &mut self,
        fresh: &mut Range<Sequence>,
        state: &AppState,
        visible: Sequence,
        has_room: impl Fn(Holder) -> bool,
    ) -> Option<Candidate> {
        let (mut any_has_room, mut oldest) = (false, None::<Candidate>);
        let mut consider = |set: &mut Sequences, source| {
            if !set.is_empty()
                && let Some(sequence) = first_still_pending(set, state)
                && oldest.is_none_or(|older| sequence < older.sequence)
            {
                oldest = Some(Candidate { sequence, source });
            }
        };
        for group in &mut self.groups {
            if (!any_has_room || !group.waiting.is_empty()) && group.find_room(&has_room).is_some() {
                any_has_room = true;
                consider(&mut group.waiting, Source::Waiting);
            }
        }
        if !any_has_room {
            return None;
        }
        consider(&mut self.retry, Source::Retry);
        oldest.or_else(|| {
            if self.cursor >= fresh.end {
                *fresh = state.first_pending(&(self.cursor..visible))?;
                self.cursor = fresh.start;
            }
            Some(Candidate { sequence: self.cursor, source: Source::Cursor })
        })
    }

    /// Chooses a subscription for the candidate. If none can take it now, the candidate is set aside.
    #[inline]
    pub(super) fn choose(
        &mut self,
        candidate: Candidate,
        message: &Message<'_>,
        has_room: impl Fn(Holder) -> bool,
    ) -> Option<Choice> {
        let properties = match &self.groups[..] {
            [only] if only.expression.matches_everything() => Properties::default(),
            _ => message.properties(),
        };
        let mut full_priority = None;
        for (index, group) in self.groups.iter_mut().enumerate() {
            if full_priority.is_some_and(|priority| group.priority < priority) {
                break;
            }
            if group.expression.matches(&properties) {
                if let Some(holder) = group.find_room(&has_room) {
                    return Some(Choice { holder, group: index });
                }
                full_priority = Some(group.priority);
            }
        }
        self.set_aside(candidate, full_priority, &properties);
        None
    }

    /// The candidate has been pushed to the subscription that was chosen.
    #[inline]
    pub(super) fn pushed(&mut self, candidate: Candidate, choice: Choice) {
        self.groups[choice.group].turn += 1;
        self.remove(candidate);
    }

    /// These messages are to be delivered again.
    pub(super) fn retry(&mut self, messages: Range<Sequence>) {
        self.retry.insert(messages);
    }

    /// This message is to be delivered again, but not before `due`.
    pub(super) fn delay(&mut self, sequence: Sequence, due: Timestamp) {
        self.delayed.push(Reverse((due, sequence)));
    }

    /// The candidate cannot go out now, and is to be looked at again at `due`.
    pub(super) fn postpone(&mut self, candidate: Candidate, due: Timestamp) {
        self.remove(candidate);
        self.delay(candidate.sequence, due);
    }

    /// When the next delay ends.
    pub(super) fn delay_due(&self) -> Option<Timestamp> {
        self.delayed.peek().map(|&Reverse((due, _))| due)
    }

    /// Lets the messages whose delay is over go out again, as many as a turn can take.
    pub(super) fn end_delays(&mut self, now: Timestamp) {
        for _ in 0..TURN_STEPS_MAX {
            let Some(&Reverse((_, sequence))) = self.delayed.peek().filter(|next| next.0.0 <= now) else { return };
            self.delayed.pop();
            self.retry(only(sequence));
        }
    }

    /// The subscriptions that are being served.
    pub(super) fn served(&self) -> impl Iterator<Item = Holder> {
        self.groups.iter().flat_map(|group| &group.members).copied()
    }

    /// How many pending messages are known to match no subscription.
    pub(super) fn unmatched(&self, state: &AppState) -> u64 {
        self.unmatched.intersection(&state.pending).map(|range| range.end - range.start).sum()
    }

    /// The oldest pending message that no consumer holds.
    pub(super) fn oldest_undelivered(&mut self, state: &AppState, visible: Sequence) -> Option<Sequence> {
        let waiting = self.groups.iter_mut().map(|group| &mut group.waiting);
        let set_aside = waiting.chain([&mut self.retry, &mut self.unmatched]);
        let fresh = state.first_pending(&(self.cursor..visible)).map(|range| range.start);
        set_aside.filter_map(|set| first_still_pending(set, state)).chain(fresh).min()
    }

    /// Drops what is kept about messages below `floor`, which are gone.
    pub(super) fn forget_below(&mut self, floor: Sequence) {
        let waiting = self.groups.iter_mut().map(|group| &mut group.waiting);
        waiting.chain([&mut self.retry, &mut self.unmatched]).for_each(|set| set.remove(Sequence(0)..floor));
        self.delayed.shrink_to(2 * self.delayed.len());
    }

    /// Replaces the subscriptions.
    pub(super) fn regroup<'a>(&mut self, subscriptions: impl Iterator<Item = (Holder, &'a Subscription)>) {
        let mut by_text = BTreeMap::<&str, Group>::new();
        for (holder, subscription) in subscriptions {
            let group = by_text.entry(subscription.expression.text()).or_insert_with(|| Group {
                expression: subscription.expression.clone(),
                priority: subscription.priority,
                members: Vec::new(),
                turn: 0,
                waiting: Sequences::new(),
            });
            if subscription.priority > group.priority {
                group.priority = subscription.priority;
                group.members.clear();
            }
            if subscription.priority == group.priority {
                group.members.push(holder);
            }
        }
        let catch_all = by_text.get("").map_or(i32::MIN, |group| group.priority);
        by_text.retain(|_, group| group.priority >= catch_all);

        let mut known = 0;
        for old in std::mem::take(&mut self.groups) {
            if let Some(group) = by_text.get_mut(old.expression.text()) {
                group.turn = old.turn;
                known += 1;
            }
            self.retry.extend(old.waiting);
        }
        if by_text.len() > known {
            self.retry.extend(std::mem::take(&mut self.unmatched));
        }
        self.groups = by_text.into_values().collect();
        // Among equals the catch-all goes last, so that it takes what the others leave.
        self.groups.sort_by_key(|group| (Reverse(group.priority), group.expression.matches_everything()));
    }

    /// Takes a candidate out of the place where it was found.
    #[inline]
    fn remove(&mut self, Candidate { sequence, source }: Candidate) {
        match source {
            Source::Cursor => self.cursor = sequence + 1,
            Source::Retry => self.retry.remove(only(sequence)),
            Source::Waiting => self.groups.iter_mut().for_each(|group| group.waiting.remove(only(sequence))),
        }
    }

    /// `full_priority` is that of the full groups which match the candidate, if any does.
    fn set_aside(&mut self, candidate: Candidate, full_priority: Option<i32>, properties: &Properties<'_>) {
        self.remove(candidate);
        let Some(priority) = full_priority else { return self.unmatched.insert(only(candidate.sequence)) };
        for group in &mut self.groups {
            if group.priority == priority && group.expression.matches(properties) {
                group.waiting.insert(only(candidate.sequence));
            }
        }
    }
}

/// The first message in `set`, after dropping those at its front that were confirmed or expired while they lay there.
fn first_still_pending(set: &mut Sequences, state: &AppState) -> Option<Sequence> {
    loop {
        let range = set.first()?.clone();
        match state.first_pending(&range) {
            Some(pending) if pending.start == range.start => return Some(pending.start),
            Some(pending) => set.remove(range.start..pending.start),
            None => set.remove(range),
        }
    }
}

#[cfg(test)]
mod tests {
    use tickspool_wire::{Format, Guid};

    use super::*;

    /// Routes all that can go among consumers of these priorities, and returns each message with its consumer.
    fn route(router: &mut Router, priorities: &[i32], visible: u64, full: Option<u32>) -> Vec<(u64, u32)> {
        let subscription =
            |&priority| Subscription { id: 0, expression: Expression::default(), priority, window: Default::default() };
        let subscriptions = Vec::from_iter(priorities.iter().map(subscription));
        router.regroup((0..).map(|consumer| Holder { consumer, window: 0 }).zip(&subscriptions));
        let state = AppState { pending: [Sequence(1)..Sequence(100)].into(), ..AppState::default() };
        let message = Message { guid: Guid::ZERO, format: Format::PLAIN, crc: 0, data: b"x" };
        let (has_room, mut fresh) = (|holder: Holder| Some(holder.consumer) != full, Range::default());
        Vec::from_iter(std::iter::from_fn(|| {
            let candidate = router.next_candidate(&mut fresh, &state, Sequence(visible), has_room)?;
            let choice = router.choose(candidate, &message, has_room)?;
            router.pushed(candidate, choice);
            Some((candidate.sequence.0, choice.holder.consumer))
        }))
    }

    #[test]
    fn the_highest_priority_takes_turns_and_a_returned_message_goes_first() {
        let mut router = Router::default();
        assert_eq!(route(&mut router, &[5, 0, 5], 4, None), [(1, 0), (2, 2), (3, 0)]);
        router.retry(only(Sequence(2)));
        assert_eq!(route(&mut router, &[5, 0, 5], 5, Some(2)), [(2, 0), (4, 0)]);
        assert_eq!(route(&mut router, &[5, 0], 9, Some(0)), [], "a standby gets nothing while the other is only full");
    }
}
