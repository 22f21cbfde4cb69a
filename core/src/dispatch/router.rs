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
//!
//! Nor does it grow with the number of groups, where their expressions have guards: see [`Shortlist`].

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;

use tickspool_wire::Properties;

use super::deliveries::Holder;
use super::pace::TURN_STEPS_MAX;
use super::shortlist::Shortlist;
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
    /// The groups that the message `shortlisted` may match.
    shortlist: Shortlist,
    shortlisted: Option<Sequence>,
    /// The group that was last seen to have room.
    roomy: usize,
    /// Every group that has messages waiting, and those that had some at the start of this scan.
    backlogged: Vec<usize>,
    /// Those of them that had room at the start of this scan, each with a bound on its oldest waiting message.
    ready: BinaryHeap<Reverse<(Sequence, usize)>>,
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
    is_backlogged: bool,
}

/// What one run of deliveries has learnt. While it lasts, subscriptions may lose room but not gain any.
#[derive(Default)]
pub(super) struct Scan {
    has_begun: bool,
    /// The pending messages at the cursor.
    fresh: Range<Sequence>,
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
    #[inline(always)]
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
    /// The oldest message that might go out now.
    #[inline(always)]
    pub(super) fn next_candidate(
        &mut self,
        scan: &mut Scan,
        state: &AppState,
        visible: Sequence,
        has_room: impl Fn(Holder) -> bool,
    ) -> Option<Candidate> {
        self.find_roomy_group(&has_room)?;
        let mut oldest = None;
        if !self.backlogged.is_empty() {
            if !scan.has_begun {
                self.find_ready_groups(&has_room);
            }
            oldest = self.oldest_waiting(state, &has_room);
        }
        scan.has_begun = true;
        if !self.retry.is_empty()
            && let Some(sequence) = first_still_pending(&mut self.retry, state)
            && oldest.is_none_or(|older| sequence < older.sequence)
        {
            oldest = Some(Candidate { sequence, source: Source::Retry });
        }
        oldest.or_else(|| {
            if self.cursor >= scan.fresh.end {
                scan.fresh = state.first_pending(&(self.cursor..visible))?;
                self.cursor = scan.fresh.start;
            }
            Some(Candidate { sequence: self.cursor, source: Source::Cursor })
        })
    }

    /// Chooses a subscription for the candidate. If none can take it now, the candidate is set aside.
    #[inline(always)]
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
        self.shortlist.narrow(&properties);
        self.shortlisted = Some(candidate.sequence);
        let mut full_priority = None;
        for index in self.shortlist.positions() {
            let group = &mut self.groups[index];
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
    #[inline(always)]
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
                is_backlogged: false,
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
        self.shortlist.replace(self.groups.iter().map(|group| &group.expression));
        (self.shortlisted, self.roomy) = (None, 0);
        self.backlogged.clear();
        self.ready.clear();
    }

    /// Moves `roomy` on to a group that has room, if there is one.
    #[inline(always)]
    fn find_roomy_group(&mut self, has_room: &impl Fn(Holder) -> bool) -> Option<Holder> {
        for _ in 0..self.groups.len() {
            if let Some(holder) = self.groups[self.roomy].find_room(has_room) {
                return Some(holder);
            }
            self.roomy = (self.roomy + 1) % self.groups.len();
        }
        None
    }

    /// Only full groups gain waiting messages, so no other group can become ready before the next scan.
    fn find_ready_groups(&mut self, has_room: &impl Fn(Holder) -> bool) {
        self.ready.clear();
        self.backlogged.retain(|&index| {
            let group = &mut self.groups[index];
            let oldest = group.waiting.first().map(|range| range.start);
            if let Some(oldest) = oldest
                && group.find_room(has_room).is_some()
            {
                self.ready.push(Reverse((oldest, index)));
            }
            group.is_backlogged = oldest.is_some();
            group.is_backlogged
        });
    }

    /// The oldest message that waits for a group which now has room.
    fn oldest_waiting(&mut self, state: &AppState, has_room: &impl Fn(Holder) -> bool) -> Option<Candidate> {
        loop {
            let mut first = self.ready.peek_mut()?;
            let Reverse((bound, index)) = *first;
            let group = &mut self.groups[index];
            match group.find_room(has_room).and_then(|_| first_still_pending(&mut group.waiting, state)) {
                Some(sequence) if sequence == bound => return Some(Candidate { sequence, source: Source::Waiting }),
                Some(sequence) => *first = Reverse((sequence, index)),
                None => _ = PeekMut::pop(first),
            }
        }
    }

    /// Takes a candidate out of the place where it was found.
    #[inline(always)]
    fn remove(&mut self, Candidate { sequence, source }: Candidate) {
        match source {
            Source::Cursor => self.cursor = sequence + 1,
            Source::Retry => self.retry.remove(only(sequence)),
            Source::Waiting => {
                let remove = |index: usize| self.groups[index].waiting.remove(only(sequence));
                if self.shortlisted == Some(sequence) {
                    self.shortlist.positions().for_each(remove);
                } else {
                    self.backlogged.iter().copied().for_each(remove);
                }
            }
        }
    }

    /// `full_priority` is that of the full groups which match the candidate, if any does.
    fn set_aside(&mut self, candidate: Candidate, full_priority: Option<i32>, properties: &Properties<'_>) {
        self.remove(candidate);
        let Some(priority) = full_priority else { return self.unmatched.insert(only(candidate.sequence)) };
        for index in self.shortlist.positions() {
            let group = &mut self.groups[index];
            if group.priority == priority && group.expression.matches(properties) {
                group.waiting.insert(only(candidate.sequence));
                if !std::mem::replace(&mut group.is_backlogged, true) {
                    self.backlogged.push(index);
                }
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
    use std::cell::Cell;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use tickspool_wire::{Format, Guid, PropertyStyle, write_properties};

    use super::*;

    /// Routes all that can go among consumers of these priorities, and returns each message with its consumer.
    fn route(router: &mut Router, priorities: &[i32], visible: u64, full: Option<u32>) -> Vec<(u64, u32)> {
        let subscription =
            |&priority| Subscription { id: 0, expression: Expression::default(), priority, window: Default::default() };
        let subscriptions = Vec::from_iter(priorities.iter().map(subscription));
        router.regroup((0..).map(|consumer| Holder { consumer, window: 0 }).zip(&subscriptions));
        let state = AppState { pending: [Sequence(1)..Sequence(100)].into(), ..AppState::default() };
        let message = Message { guid: Guid::ZERO, format: Format::PLAIN, crc: 0, data: b"x" };
        let (has_room, mut scan) = (|holder: Holder| Some(holder.consumer) != full, Scan::default());
        Vec::from_iter(std::iter::from_fn(|| {
            let candidate = router.next_candidate(&mut scan, &state, Sequence(visible), has_room)?;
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

    fn with_number(number: i64) -> Vec<u8> {
        let mut data = Vec::new();
        write_properties(&mut data, PropertyStyle::New, [("n", number.into())]).unwrap();
        data
    }

    fn subscribe(router: &mut Router, wanted: impl IntoIterator<Item = (String, i32)>) {
        let subscription = |(text, priority): (String, i32)| Subscription {
            id: 0,
            expression: Expression::compile(&text).unwrap(),
            priority,
            window: Default::default(),
        };
        let subscriptions = Vec::from_iter(wanted.into_iter().map(subscription));
        router.regroup((0..).map(|consumer| Holder { consumer, window: 0 }).zip(&subscriptions));
    }

    /// One scan over messages with these values of `n`, among consumers that have room for so many. It returns each
    /// message with its consumer, and how often the router asked about room.
    fn scan(router: &mut Router, numbers: &[i64], room: &[u32]) -> (Vec<(u64, u32)>, usize) {
        let visible = Sequence(numbers.len() as u64 + 1);
        let state = AppState { pending: [Sequence(1)..visible].into(), ..AppState::default() };
        let (room, questions) = (Vec::from_iter(room.iter().copied().map(Cell::new)), Cell::new(0));
        let has_room = |holder: Holder| {
            questions.update(|count| count + 1);
            room[holder.consumer as usize].get() > 0
        };
        let (mut scan, mut pushes) = (Scan::default(), Vec::new());
        while let Some(candidate) = router.next_candidate(&mut scan, &state, visible, has_room) {
            let data = with_number(numbers[candidate.sequence.0 as usize - 1]);
            let format = Format { style: PropertyStyle::New, ..Format::PLAIN };
            let message = Message { guid: Guid::ZERO, format, crc: 0, data: &data };
            if let Some(choice) = router.choose(candidate, &message, has_room) {
                room[choice.holder.consumer as usize].update(|left| left - 1);
                router.pushed(candidate, choice);
                pushes.push((candidate.sequence.0, choice.holder.consumer));
            }
        }
        (pushes, questions.get())
    }

    #[test]
    fn a_thousand_consumers_with_a_value_each_cost_a_few_steps_a_message_even_when_all_are_behind() {
        let mut router = Router::default();
        subscribe(&mut router, (0..=1000).map(|number| (format!("n == {number}"), 0)));
        let numbers = Vec::from_iter((0..5000).map(|place| place % 1000));
        // The last consumer gets nothing and so keeps its room, which lets every message be set aside in the first scan.
        let (first, first_questions) = scan(&mut router, &numbers, &[1; 1001]);
        assert_eq!(router.shortlist.positions().count(), 1);
        let (rest, questions) = scan(&mut router, &numbers, &[9; 1001]);
        assert_eq!([first, rest].concat(), Vec::from_iter((1..).zip(numbers.iter().map(|&number| number as u32))));
        assert!(first_questions + questions < 10 * numbers.len(), "{first_questions} and {questions}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// `n + 0 == 1` has no guard, and its text sorts among the others as that of `n == 1` does.
        #[test]
        fn the_index_changes_no_choice_as_subscriptions_and_room_come_and_go(
            numbers in vec(0..5i64, 40),
            rounds in vec(
                (prop::option::of(vec((0..3usize, 0..4, 0..2), 0..8)), vec(0..3u32, 8)),
                1..10,
            ),
        ) {
            let [indexed, plain] = ["n", "n + 0"].map(|operand| {
                let mut router = Router::default();
                Vec::from_iter(rounds.iter().map(|(wanted, room)| {
                    if let Some(wanted) = wanted {
                        subscribe(&mut router, wanted.iter().map(|&(shape, value, priority)| {
                            let tests = [format!("== {value}"), format!("in ({value}, 2)"), format!("> {value}")];
                            (format!("{operand} {}", tests[shape]), priority)
                        }));
                    }
                    scan(&mut router, &numbers, room).0
                }))
            });
            prop_assert_eq!(&indexed, &plain);
            let mut sequences = Vec::from_iter(indexed.iter().flatten().map(|&(sequence, _)| sequence));
            prop_assert!(indexed.iter().all(|pushes| pushes.is_sorted()), "a scan goes from old to new");
            sequences.sort_unstable();
            prop_assert!(sequences.windows(2).all(|pair| pair[0] != pair[1]), "a message went out twice");
        }
    }
}
