//! Routes one app's messages to its consumers.
//!
//! A cursor passes over each message once. A message that cannot go out then is set aside by the reason, and looked
//! at again only when that reason may have ended, so the cost of a delivery does not grow with the backlog:
//!
//! | Set | Holds messages that | Until |
//! |---|---|---|
//! | a group's `waiting` | match it, while it and its equals are full | it has room |
//! | `unmatched` | match no group | a new expression appears |
//! | `retry` | came back from a consumer, or from one of the above | any group has room |

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use slab::Slab;
use tickspool_wire::{Properties, Stamp};

use super::clients::{Clients, Outlet, Parcel};
use super::consumer::{Consumer, Window};
use super::deliveries::{Deliveries, Delivery, Holder};
use super::loader::{Bookmark, Cursor, Loader};
use crate::expression::Expression;
use crate::id::{Sequence, Timestamp};
use crate::meter::Meter;
use crate::record::AppSlot;
use crate::record::batch::Message;
use crate::request::{Output, Subscription};
use crate::store::payloads::Payloads;
use crate::store::queue::{AppState, Queue, Sequences, only};

pub(super) struct App {
    pub(super) name: String,
    /// `None` while the domain does not list the app.
    pub(super) slot: Option<AppSlot>,
    pub(super) consumers: Slab<Consumer>,
    pub(super) deliveries: Deliveries,
    /// When a message was last confirmed, or the app went from holding none to holding some.
    pub(super) progress_at: Timestamp,
    /// When this leader last had a confirm from the app.
    pub(super) confirmed_at: Option<Timestamp>,
    pub(super) is_stuck: bool,
    /// By falling priority, without those that no message can reach.
    groups: Vec<Group>,
    cursor: Sequence,
    retry: Sequences,
    unmatched: Sequences,
    bookmark: Bookmark,
}

/// The subscriptions that share a text, and among those the highest priority.
struct Group {
    expression: Expression,
    priority: i32,
    members: Vec<Holder>,
    turn: usize,
    waiting: Sequences,
}

/// What a round of deliveries works with.
pub(super) struct Round<'a> {
    pub(super) queue: &'a Queue,
    pub(super) visible: Sequence,
    pub(super) payloads: &'a Payloads,
    pub(super) clients: &'a mut Clients,
    pub(super) loader: &'a mut Loader,
    pub(super) outputs: &'a mut VecDeque<Output>,
    pub(super) meter: Meter<'a>,
    pub(super) now: Timestamp,
    /// The most that one app looks at, once it meets a message that was read back from the journal.
    pub(super) backlog_steps_max: usize,
    /// The messages looked at so far.
    pub(super) steps: usize,
}

/// Why a round ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    /// Until a message, a confirm, credit or a read arrives.
    Idle,
    /// It has had its share of this turn.
    Yielded,
    /// A suspect message must wait.
    Until(Timestamp),
    /// This message cannot be put in a form that its consumer reads.
    Undeliverable(Sequence),
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Cursor,
    Retry,
    Waiting,
}

enum Choice {
    Group(usize),
    /// Every matching group of this priority is full.
    Full(i32),
    Nobody,
}

impl Group {
    /// Moves the turn on to a member with room, if there is one.
    #[inline]
    fn find_room(&mut self, consumers: &Slab<Consumer>, clients: &Clients) -> bool {
        for _ in 0..self.members.len() {
            if self.turn >= self.members.len() {
                self.turn = 0;
            }
            let member = self.members[self.turn];
            let consumer = &consumers[member.consumer as usize];
            if !consumer.windows[usize::from(member.window)].is_full && clients[consumer.outlet.client].has_credit() {
                return true;
            }
            self.turn += 1;
        }
        false
    }
}

impl App {
    pub(super) fn new(name: String, slot: Option<AppSlot>, now: Timestamp) -> Self {
        Self {
            name,
            slot,
            consumers: Slab::new(),
            deliveries: Deliveries::default(),
            progress_at: now,
            confirmed_at: None,
            is_stuck: false,
            groups: Vec::new(),
            cursor: Sequence::FIRST,
            retry: Sequences::new(),
            unmatched: Sequences::new(),
            bookmark: Bookmark::default(),
        }
    }

    pub(super) fn state<'a>(&self, queue: &'a Queue) -> Option<&'a AppState> {
        queue.apps.get(usize::from(self.slot?))
    }

    pub(super) fn held(&self) -> u64 {
        self.consumers.iter().map(|(_, consumer)| consumer.held).sum()
    }

    pub(super) fn attach(&mut self, outlet: Outlet) -> usize {
        self.consumers.insert(Consumer::new(outlet))
    }

    /// Removes a consumer, and returns the messages that it held.
    pub(super) fn detach(&mut self, key: usize) -> Sequences {
        let held = match self.consumers[key].held {
            0 => Sequences::new(),
            _ => self.take_back(|delivery| delivery.is_held_by(key)),
        };
        self.consumers.remove(key);
        self.regroup();
        held
    }

    /// Replaces a consumer's subscriptions. What it holds counts against the one with the same text, or else the first.
    pub(super) fn configure(&mut self, key: usize, subscriptions: Vec<Subscription>) {
        let consumer = &mut self.consumers[key];
        let old = std::mem::replace(&mut consumer.windows, subscriptions.into_iter().map(Window::new).collect());
        if consumer.held > 0 {
            let successor = |old: &Window| {
                let has_same_text = |new: &Window| new.subscription.expression == old.subscription.expression;
                consumer.windows.iter().position(has_same_text).unwrap_or(0) as u16
            };
            let successors: Vec<_> = old.iter().map(successor).collect();
            for (_, delivery) in self.deliveries.iter_mut() {
                let Some(holder) = delivery.holder.as_mut().filter(|holder| holder.consumer as usize == key) else {
                    continue;
                };
                holder.window = successors.get(usize::from(holder.window)).copied().unwrap_or(0);
                if let Some(window) = consumer.windows.get_mut(usize::from(holder.window)) {
                    window.fill(delivery.bytes);
                }
            }
        }
        self.regroup();
    }

    /// Takes the chosen messages from their holders, to be delivered again.
    pub(super) fn take_back(&mut self, mut is_chosen: impl FnMut(&Delivery) -> bool) -> Sequences {
        let mut taken = Sequences::new();
        for (sequence, delivery) in self.deliveries.iter_mut() {
            if delivery.holder.is_some() && is_chosen(delivery) {
                let_go(&mut self.consumers, sequence, delivery);
                taken.insert(only(sequence));
            }
        }
        self.retry.extend(taken.iter().cloned());
        taken
    }

    /// Takes a message from `consumer` to be delivered again, if it holds it.
    pub(super) fn reject(&mut self, consumer: usize, sequence: Sequence) -> bool {
        let held = self.deliveries.get_mut(sequence).filter(|delivery| delivery.is_held_by(consumer));
        let Some(delivery) = held else { return false };
        let_go(&mut self.consumers, sequence, delivery);
        self.retry.insert(only(sequence));
        true
    }

    /// Settles a delivery, and returns when it was made if `consumer` was its holder. Any other holder keeps it against its
    /// window until it confirms too.
    #[inline]
    pub(super) fn confirm(&mut self, consumer: usize, sequence: Sequence) -> Option<Timestamp> {
        let delivery = self.deliveries.get_mut(sequence)?;
        let pushed_at = delivery.is_held_by(consumer).then_some(delivery.at);
        if pushed_at.is_some() {
            let_go(&mut self.consumers, sequence, delivery);
        }
        if delivery.holder.is_none() {
            self.deliveries.remove(sequence);
        }
        pushed_at
    }

    /// The subscriptions that are being served, each with its consumer.
    pub(super) fn served(&self) -> impl Iterator<Item = (&Consumer, &Window)> {
        self.groups.iter().flat_map(|group| &group.members).map(|holder| {
            let consumer = &self.consumers[holder.consumer as usize];
            (consumer, &consumer.windows[usize::from(holder.window)])
        })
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
        if self.deliveries.len() as u64 > self.held() {
            self.deliveries.forget_below(floor);
        }
        self.deliveries.release_memory();
    }

    /// Pushes messages until nothing more can go, or `steps_max` have been looked at.
    pub(super) fn deliver(&mut self, round: &mut Round<'_>, steps_max: usize) -> Pause {
        let Some(state) = self.state(round.queue).filter(|state| !state.pending.is_empty()) else { return Pause::Idle };
        let steps_before = round.steps;
        let mut cursor = Cursor::new(round.queue, round.payloads, self.bookmark);
        let pause = self.deliver_from(&mut cursor, state, round, steps_before + steps_max);
        self.bookmark = cursor.bookmark;
        if pause != Pause::Yielded {
            for (_, consumer) in &self.consumers {
                round.clients.await_credit(consumer.outlet, round.steps > steps_before);
            }
        }
        pause
    }

    fn deliver_from(
        &mut self,
        cursor: &mut Cursor<'_>,
        state: &AppState,
        round: &mut Round<'_>,
        mut until: usize,
    ) -> Pause {
        let settings = round.queue.settings();
        let mut fresh = self.cursor..self.cursor;
        let mut holds_none = self.consumers.iter().all(|(_, consumer)| consumer.held == 0);
        let backlog_until = until.min(round.steps + round.backlog_steps_max);
        while round.steps < until {
            let Some((sequence, source)) = self.next_candidate(&mut fresh, state, round) else { return Pause::Idle };
            let Some((message, batch)) = cursor.read(sequence, round.loader, round.outputs) else { return Pause::Idle };
            round.steps += 1;
            if batch.was_read_back {
                until = backlog_until;
            }
            let properties = self.properties_for_routing(&message);
            let choice = self.choose(&properties, round.clients);
            let Choice::Group(group) = choice else {
                self.pass(sequence, source);
                self.set_aside(sequence, &choice, &properties);
                continue;
            };

            let holder = self.groups[group].members[self.groups[group].turn];
            let consumer = &mut self.consumers[holder.consumer as usize];
            let attempts = if state.attempts.is_empty() { 0 } else { state.failures(sequence) };
            if attempts > 0
                && settings.attempts_max > 0
                && let Some(due) = consumer.suspect_due(settings.attempts_max.saturating_sub(attempts))
                && due > round.now
            {
                return Pause::Until(due);
            }
            let window = &mut consumer.windows[usize::from(holder.window)];
            let (epoch, arrival_ns) = (batch.stamp.epoch.0, batch.stamp.arrival.0);
            let parcel = Parcel {
                message,
                batch: batch.bytes,
                subscription: window.subscription.id,
                stamp: Stamp { epoch, sequence: sequence.0, arrival_ns, lost: 0, attempts },
                is_out_of_order: source != Source::Cursor,
                exposes_sequence: settings.expose_sequence,
                previous: if settings.expose_sequence { state.pending_before(sequence) } else { None },
            };
            if round.clients.push(consumer.outlet, &parcel, round.outputs).is_err() {
                return Pause::Undeliverable(sequence);
            }
            let bytes = message.data.len() as u32;
            round.meter.pushed(message.data.len(), round.now.0.saturating_sub(arrival_ns));
            window.fill(bytes);
            consumer.held += 1;
            consumer.last_push = Some((sequence, round.now));
            self.deliveries
                .insert(sequence, Delivery { guid: message.guid, bytes, at: round.now, holder: Some(holder) });
            self.groups[group].turn += 1;
            self.pass(sequence, source);
            if std::mem::take(&mut holds_none) {
                self.progress_at = round.now;
            }
        }
        Pause::Yielded
    }

    /// The oldest message that might go out now. `fresh` caches a stretch of pending messages at the cursor.
    #[inline]
    fn next_candidate(
        &mut self,
        fresh: &mut Range<Sequence>,
        state: &AppState,
        round: &Round<'_>,
    ) -> Option<(Sequence, Source)> {
        let (mut has_room, mut oldest) = (false, None);
        let mut consider = |set: &mut Sequences, source| {
            if !set.is_empty()
                && let Some(sequence) = first_still_pending(set, state)
                && oldest.is_none_or(|(older, _)| sequence < older)
            {
                oldest = Some((sequence, source));
            }
        };
        for group in &mut self.groups {
            if (!has_room || !group.waiting.is_empty()) && group.find_room(&self.consumers, round.clients) {
                has_room = true;
                consider(&mut group.waiting, Source::Waiting);
            }
        }
        if !has_room {
            return None;
        }
        consider(&mut self.retry, Source::Retry);
        oldest.or_else(|| {
            if self.cursor >= fresh.end {
                *fresh = state.first_pending(&(self.cursor..round.visible))?;
                self.cursor = fresh.start;
            }
            Some((self.cursor, Source::Cursor))
        })
    }

    #[inline]
    fn properties_for_routing<'a>(&self, message: &Message<'a>) -> Properties<'a> {
        match &self.groups[..] {
            [only] if only.expression.matches_everything() => Properties::default(),
            _ => message.properties(),
        }
    }

    #[inline]
    fn choose(&mut self, properties: &Properties<'_>, clients: &Clients) -> Choice {
        let mut choice = Choice::Nobody;
        for (index, group) in self.groups.iter_mut().enumerate() {
            if matches!(choice, Choice::Full(priority) if group.priority < priority) {
                break;
            }
            if group.expression.matches(properties) {
                if group.find_room(&self.consumers, clients) {
                    return Choice::Group(index);
                }
                choice = Choice::Full(group.priority);
            }
        }
        choice
    }

    /// Takes a message out of the place where it was found.
    #[inline]
    fn pass(&mut self, sequence: Sequence, source: Source) {
        match source {
            Source::Cursor => self.cursor = sequence + 1,
            Source::Retry => self.retry.remove(only(sequence)),
            Source::Waiting => self.groups.iter_mut().for_each(|group| group.waiting.remove(only(sequence))),
        }
    }

    fn set_aside(&mut self, sequence: Sequence, choice: &Choice, properties: &Properties<'_>) {
        let &Choice::Full(priority) = choice else { return self.unmatched.insert(only(sequence)) };
        for group in &mut self.groups {
            if group.priority == priority && group.expression.matches(properties) {
                group.waiting.insert(only(sequence));
            }
        }
    }

    fn regroup(&mut self) {
        let mut by_text = BTreeMap::<&str, Group>::new();
        for (key, consumer) in &self.consumers {
            for (index, Window { subscription, .. }) in consumer.windows.iter().enumerate() {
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
                    group.members.push(Holder { consumer: key as u32, window: index as u16 });
                }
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
        // Among equals the catch-all goes last, so that it takes what the choosier ones leave.
        self.groups.sort_by_key(|group| (Reverse(group.priority), group.expression.matches_everything()));
    }
}

/// Ends a delivery's hold on its consumer's window.
#[inline]
fn let_go(consumers: &mut Slab<Consumer>, sequence: Sequence, delivery: &mut Delivery) {
    let Some(holder) = delivery.holder.take() else { return };
    let consumer = &mut consumers[holder.consumer as usize];
    consumer.held -= 1;
    consumer.last_push.take_if(|&mut (last, _)| last == sequence);
    if let Some(window) = consumer.windows.get_mut(usize::from(holder.window)) {
        window.drain(delivery.bytes);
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
