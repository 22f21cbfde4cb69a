//! One app of one queue: its consumers, the messages that each holds, and the loop that pushes more.

use std::time::Duration;

use slab::Slab;
use tickspool_wire::{Guid, Stamp};

use super::clients::{Clients, PushTarget};
use super::consumer::{Consumer, Window};
use super::deliveries::{Deliveries, Delivery, Holder};
use super::loader::{Bookmark, Cursor};
use super::push_writer::Push;
use super::round::Round;
use super::router::{Candidate, Router, Scan};
use crate::id::{Sequence, Timestamp};
use crate::notice::{Code, Notice};
use crate::record::AppSlot;
use crate::request::Subscription;
use crate::store::queue::{AppState, Queue, Sequences, count_of, only};

/// A dead letter that is on its way back to its origin is looked at again this soon, since the origin may refuse it.
const REDRIVE_RECHECK: Duration = Duration::from_millis(100);

pub(super) struct App {
    name: String,
    /// `None` while the domain does not list the app.
    slot: Option<AppSlot>,
    consumers: Slab<Consumer>,
    deliveries: Deliveries,
    router: Router,
    /// The messages whose last failure was a rejection with a delay. No crash is blamed on them, so they are not spaced
    /// out as suspects, which would hold back the messages behind them.
    rejected: Sequences,
    bookmark: Bookmark,
    /// When a message was last confirmed or rejected, or the app went from holding none to holding some.
    progress_at: Timestamp,
    /// When this leader last had a confirm from the app.
    confirmed_at: Option<Timestamp>,
    is_stuck: bool,
}

/// Why an app's round of deliveries ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    /// Nothing can go until a message, a confirm, credit or a read arrives.
    Idle,
    /// The app has had its share of this turn.
    Yielded,
    /// A message must wait until this time.
    Until(Timestamp),
    /// This message cannot be put in a form that its consumer reads.
    Undeliverable(Sequence),
}

impl App {
    pub(super) fn new(name: String, queue: &Queue, now: Timestamp) -> Self {
        let (slot, (consumers, deliveries, router, rejected, bookmark)) = (queue.slot_of(&name), Default::default());
        Self {
            name,
            slot,
            consumers,
            deliveries,
            router,
            rejected,
            bookmark,
            progress_at: now,
            confirmed_at: None,
            is_stuck: false,
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn slot(&self) -> Option<AppSlot> {
        self.slot
    }

    pub(super) fn consumers(&self) -> &Slab<Consumer> {
        &self.consumers
    }

    /// Takes up the app's place in the domain's list of apps, which may have changed.
    pub(super) fn follow(&mut self, queue: &Queue) {
        self.slot = queue.slot_of(&self.name);
    }

    /// Whether it is neither listed nor read, so that nothing need be kept about it.
    pub(super) fn is_obsolete(&self) -> bool {
        self.slot.is_none() && self.consumers.is_empty()
    }

    pub(super) fn state<'a>(&self, queue: &'a Queue) -> Option<&'a AppState> {
        queue.apps.get(usize::from(self.slot?))
    }

    pub(super) fn held(&self) -> u64 {
        self.consumers.iter().map(|(_, consumer)| consumer.held).sum()
    }

    pub(super) fn attach(&mut self, target: PushTarget, is_exclusive: bool) -> usize {
        self.consumers.insert(Consumer::new(target, is_exclusive))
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
                release(&mut self.consumers, sequence, delivery);
                taken.insert(only(sequence));
            }
        }
        taken.iter().for_each(|range| self.router.retry(range.clone()));
        taken
    }

    /// Takes a message from `consumer` to be delivered again after the domain's delay, if it holds it.
    pub(super) fn reject(&mut self, consumer: usize, sequence: Sequence, queue: &Queue, now: Timestamp) -> bool {
        let held = self.deliveries.get_mut(sequence).filter(|delivery| delivery.is_held_by(consumer));
        let Some(delivery) = held else { return false };
        release(&mut self.consumers, sequence, delivery);
        let delay = queue.settings().redelivery_delay(self.state(queue).map_or(0, |state| state.failures(sequence)));
        if delay.is_zero() {
            self.router.retry(only(sequence));
        } else {
            self.router.delay(sequence, now + delay);
            self.rejected.insert(only(sequence));
        }
        true
    }

    /// When the next delayed message may go out.
    pub(super) fn delay_due(&self) -> Option<Timestamp> {
        self.router.delay_due()
    }

    /// Settles a delivery, and returns when it was made if `consumer` was its holder. Any other holder keeps it against its
    /// window until it confirms too.
    #[inline]
    pub(super) fn confirm(&mut self, consumer: usize, sequence: Sequence) -> Option<Timestamp> {
        let delivery = self.deliveries.get_mut(sequence)?;
        let pushed_at = delivery.is_held_by(consumer).then_some(delivery.at);
        if pushed_at.is_some() {
            release(&mut self.consumers, sequence, delivery);
        }
        if delivery.holder.is_none() {
            self.deliveries.remove(sequence);
        }
        pushed_at
    }

    /// The message that `consumer` means by a GUID.
    pub(super) fn find(&mut self, guid: Guid, consumer: usize) -> Option<Sequence> {
        self.deliveries.find(guid, consumer)
    }

    pub(super) fn is_held(&self, sequence: Sequence) -> bool {
        self.deliveries.is_held(sequence)
    }

    /// The app has given up on a message.
    pub(super) fn forget(&mut self, sequence: Sequence) {
        self.deliveries.remove(sequence);
    }

    /// Some messages have been confirmed, or else rejected.
    pub(super) fn note_progress(&mut self, has_confirmed: bool, now: Timestamp) {
        self.progress_at = now;
        self.confirmed_at = has_confirmed.then_some(now).or(self.confirmed_at);
    }

    /// Drops what is kept about messages that are gone, and returns a notice if the app has become stuck or unstuck.
    pub(super) fn sweep(&mut self, queue: &Queue, visible: Sequence, now: Timestamp) -> Option<Notice> {
        let state = self.state(queue);
        let floor = state.and_then(|state| state.pending.first()).map_or(queue.next, |range| range.start);
        self.router.forget_below(floor);
        self.rejected.remove(Sequence(0)..floor);
        if self.deliveries.len() as u64 > self.held() {
            self.deliveries.forget_below(floor);
        }
        self.deliveries.release_memory();

        let idle_max = Duration::from_secs(queue.settings().idle_seconds_max.into());
        let is_stuck = state.filter(|state| !idle_max.is_zero() && !state.pending.is_empty()).is_some_and(|state| {
            let oldest = self.router.oldest_undelivered(state, visible).and_then(|sequence| queue.run_of(sequence));
            oldest.is_some_and(|run| now.since(run.arrival) >= idle_max)
                || (self.held() > 0 && now.since(self.progress_at) >= idle_max)
        });
        (std::mem::replace(&mut self.is_stuck, is_stuck) != is_stuck).then(|| {
            let backlog = state.map_or(0, |state| count_of(&state.pending));
            let (uri, name, consumers, held) = (queue.uri(), &self.name, self.consumers.len(), self.held());
            let text =
                format!("{uri}: the app {name:?} has {consumers} consumers, which hold {held} of {backlog} messages");
            if is_stuck { Notice::alarm(Code::QueueStuck, text) } else { Notice::info(Code::QueueUnstuck, text) }
        })
    }

    /// Why the app's messages are not going out, if they are not.
    pub(super) fn diagnose(&self, queue: &Queue, clients: &Clients, now: Timestamp) -> Option<String> {
        let Some(state) = self.state(queue) else {
            return Some("is not listed in the domain's settings, so it gets nothing".to_owned());
        };
        let waiting = count_of(&state.pending).checked_sub(self.held()).filter(|&count| count > 0)?;
        let window = |holder: Holder| &self.consumers[holder.consumer as usize].windows[usize::from(holder.window)];
        let reason = if self.consumers.is_empty() {
            "it has no consumer".to_owned()
        } else if self.router.served().all(|holder| window(holder).subscription.is_paused()) {
            "its consumers of the highest priority are paused".to_owned()
        } else if self.router.served().all(|holder| window(holder).is_full) {
            let confirms = match self.confirmed_at {
                Some(at) => format!("last confirmed one {} s ago", now.since(at).as_secs()),
                None => format!("has confirmed none in {} s", now.since(self.progress_at).as_secs()),
            };
            format!("its windows are full: it holds {} messages, and {confirms}", self.held())
        } else if !self.router.served().any(has_room(&self.consumers, clients)) {
            "its consumers are not reading their sockets".to_owned()
        } else if let unmatched @ 1.. = self.router.unmatched(state) {
            format!("{unmatched} match no subscription")
        } else if !state.attempts.is_empty() {
            "some have failed before, and are delivered with pauses".to_owned()
        } else {
            return None;
        };
        Some(format!("has {waiting} messages waiting, and {reason}"))
    }

    /// Pushes messages until nothing more can go, or `steps_max` have been looked at.
    pub(super) fn deliver(&mut self, round: &mut Round<'_>, steps_max: usize) -> Pause {
        self.router.end_delays(round.now);
        let Some(state) = self.state(round.queue).filter(|state| !state.pending.is_empty()) else { return Pause::Idle };
        let steps_before = round.steps;
        let mut cursor = Cursor::new(round.queue, round.payloads, self.bookmark);
        let pause = self.deliver_from(&mut cursor, state, round, steps_before + steps_max);
        self.bookmark = cursor.bookmark;
        if pause != Pause::Yielded {
            for (_, consumer) in &self.consumers {
                round.clients.await_credit(consumer.target, round.steps > steps_before);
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
        let mut scan = Scan::default();
        let mut holds_none = self.consumers.iter().all(|(_, consumer)| consumer.held == 0);
        let backlog_until = until.min(round.steps + round.backlog_steps_max);
        while round.steps < until {
            let candidate =
                self.router.next_candidate(&mut scan, state, round.visible, has_room(&self.consumers, round.clients));
            let Some(candidate @ Candidate { sequence, .. }) = candidate else { return Pause::Idle };
            if round.queue.redrive.as_ref().is_some_and(|redrive| redrive.letters.contains(&sequence)) {
                self.router.postpone(candidate, round.now + REDRIVE_RECHECK);
                continue;
            }
            let Some((message, batch)) = cursor.read(sequence, round.loader, round.outputs) else { return Pause::Idle };
            round.steps += 1;
            if batch.was_read_back {
                until = backlog_until;
            }
            let Some(choice) = self.router.choose(candidate, &message, has_room(&self.consumers, round.clients)) else {
                continue;
            };

            let holder = choice.holder;
            let consumer = &mut self.consumers[holder.consumer as usize];
            let attempts = if state.attempts.is_empty() { 0 } else { state.failures(sequence) };
            if attempts > 0
                && settings.attempts_max > 0
                && !self.rejected.contains(&sequence)
                && let Some(due) = consumer.suspect_due(settings.attempts_max.saturating_sub(attempts))
                && due > round.now
            {
                return Pause::Until(due);
            }
            let window = &mut consumer.windows[usize::from(holder.window)];
            let (epoch, arrival_ns) = (batch.stamp.epoch.0, batch.stamp.arrival.0);
            let push = Push {
                message,
                batch: batch.bytes,
                subscription: window.subscription.id,
                stamp: Stamp { epoch, sequence: sequence.0, arrival_ns, attempts, ..Stamp::default() },
                is_out_of_order: candidate.is_out_of_order(),
                exposes_sequence: settings.expose_sequence,
                previous: if settings.expose_sequence { state.pending_before(sequence) } else { None },
            };
            if round.clients.push(consumer.target, &push, round.outputs).is_err() {
                return Pause::Undeliverable(sequence);
            }
            let bytes = message.data.len() as u32;
            round.meter.pushed(message.data.len(), round.now.0.saturating_sub(arrival_ns));
            window.fill(bytes);
            consumer.held += 1;
            consumer.last_push = Some((sequence, round.now));
            self.deliveries
                .insert(sequence, Delivery { guid: message.guid, bytes, at: round.now, holder: Some(holder) });
            self.router.pushed(candidate, choice);
            if attempts > 0 {
                self.rejected.remove(only(sequence));
            }
            if std::mem::take(&mut holds_none) {
                self.progress_at = round.now;
            }
        }
        Pause::Yielded
    }

    fn regroup(&mut self) {
        self.router.regroup(self.consumers.iter().flat_map(|(key, consumer)| {
            let holders = (0..).map(move |window| Holder { consumer: key as u32, window });
            holders.zip(consumer.windows.iter().map(|window| &window.subscription))
        }));
    }
}

/// Whether a subscription's window and its connection can both take another message.
#[inline]
fn has_room(consumers: &Slab<Consumer>, clients: &Clients) -> impl Fn(Holder) -> bool {
    |holder| {
        let consumer = &consumers[holder.consumer as usize];
        !consumer.windows[usize::from(holder.window)].is_full && clients.has_credit(consumer.target)
    }
}

/// Ends a delivery's hold on its consumer's window.
#[inline]
fn release(consumers: &mut Slab<Consumer>, sequence: Sequence, delivery: &mut Delivery) {
    let Some(holder) = delivery.holder.take() else { return };
    let consumer = &mut consumers[holder.consumer as usize];
    consumer.held -= 1;
    consumer.last_push.take_if(|&mut (last, _)| last == sequence);
    if let Some(window) = consumer.windows.get_mut(usize::from(holder.window)) {
        window.drain(delivery.bytes);
    }
}
