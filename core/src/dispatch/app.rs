//! One app of one queue: its consumers, the messages that each holds, and the loop that pushes more.

use std::collections::BTreeSet;
use std::time::Duration;

use slab::Slab;
use tickspool_wire::control::{Status, StatusCategory};
use tickspool_wire::{Guid, printable};

use super::clients::{Clients, PushTarget};
use super::consumer::{Consumer, Window};
use super::deliveries::{Deliveries, Delivery, Holder};
use super::keyed::KeyRouter;
use super::loader::{Bookmark, Cursor};
use super::outlet::{Outlet, Pause, REDRIVE_RECHECK, is_being_redriven};
use super::proposer::Proposer;
use super::round::Round;
use super::router::{Candidate, Router, Scan};
use crate::id::{QueueId, Sequence, Timestamp};
use crate::notice::{Code, Notice};
use crate::record::AppSlot;
use crate::request::{Reader, Subscription};
use crate::store::queue::{AppState, Queue, Sequences, count_of, only};

/// An error quotes this much of another reader's filters.
const QUOTED_CHARS_MAX: usize = 200;

pub(super) struct App {
    name: String,
    /// `None` while the domain does not list the app.
    slot: Option<AppSlot>,
    consumers: Slab<Consumer>,
    deliveries: Deliveries,
    router: Router,
    /// Takes the router's place under order by key, from the app's first consumer on.
    keyed: Option<Box<KeyRouter>>,
    /// The router has taken over from order by key, and may come upon messages below this that are held already.
    rerouted_below: Sequence,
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

impl App {
    pub(super) fn new(name: String, queue: &Queue, now: Timestamp) -> Self {
        let (slot, (consumers, deliveries, router, rejected, bookmark)) = (queue.slot_of(&name), Default::default());
        let mut app = Self {
            name,
            slot,
            consumers,
            deliveries,
            router,
            keyed: None,
            rerouted_below: Sequence(0),
            rejected,
            bookmark,
            progress_at: now,
            confirmed_at: None,
            is_stuck: false,
        };
        app.choose_router(queue, now);
        app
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

    /// Takes up the app's place in the domain's list of apps, and the domain's order. Either may have changed.
    pub(super) fn follow(&mut self, queue: &Queue, now: Timestamp) {
        self.slot = queue.slot_of(&self.name);
        self.choose_router(queue, now);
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

    pub(super) fn attach(&mut self, target: PushTarget, reader: &Reader, queue: &Queue, now: Timestamp) -> usize {
        let key = self.consumers.insert(Consumer::new(target, reader));
        match &mut self.keyed {
            Some(keyed) => keyed.attach(key, reader.key_claim, queue.next),
            None => self.choose_router(queue, now),
        }
        self.keyed.iter_mut().filter(|_| reader.is_exclusive).for_each(|keyed| keyed.rewind());
        key
    }

    /// The way to a consumer's node has broken. It is detached next.
    pub(super) fn cut_off(&mut self, key: usize, now: Timestamp) {
        self.consumers[key].cut_off_at = Some(now);
    }

    /// Removes a consumer, and returns the messages that it held.
    pub(super) fn detach(&mut self, key: usize) -> Sequences {
        let held = match self.consumers[key].held {
            0 => Sequences::new(),
            _ => self.take_back(|delivery| delivery.is_held_by(key), false),
        };
        let Consumer { cut_off_at, .. } = self.consumers.remove(key);
        self.keyed.iter_mut().for_each(|keyed| keyed.detach(key, cut_off_at));
        self.regroup();
        held
    }

    /// Under order by key a message can only go to its key's consumer, so all consumers must want the same messages.
    pub(super) fn check_filters(&self, key: usize, subscriptions: &[Subscription]) -> Result<(), Status> {
        if self.keyed.is_none() || subscriptions.is_empty() {
            return Ok(());
        }
        let wanted = BTreeSet::from_iter(subscriptions.iter().map(|it| it.expression.text()));
        // Filters that differed before the domain had this order may stay, so that their readers can still be resized.
        let other = self.consumers.iter().find(|&(other, it)| other != key && !it.windows.is_empty());
        let Some(filters) = other.map(|(_, it)| it.filters()) else { return Ok(()) };
        if wanted == filters || wanted == self.consumers[key].filters() {
            return Ok(());
        }
        let texts = Vec::from_iter(filters.into_iter().map(|text| if text.is_empty() { "everything" } else { text }));
        let quoted = String::from_iter(texts.join("; ").chars().take(QUOTED_CHARS_MAX));
        let text = format!(
            "this domain has orderByKey, so all readers of an app must have the same filters; another subscribes to: {}",
            printable(&quoted)
        );
        Err(Status::new(StatusCategory::InvalidArgument, -1, text))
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
        self.keyed.iter_mut().for_each(|keyed| keyed.configure(key));
        self.regroup();
    }

    /// Takes the messages that have been held for too long from their holders, to be delivered again.
    pub(super) fn take_back_overdue(&mut self, is_overdue: impl FnMut(&Delivery) -> bool) -> Sequences {
        self.take_back(is_overdue, true)
    }

    fn take_back(&mut self, mut is_chosen: impl FnMut(&Delivery) -> bool, are_overdue: bool) -> Sequences {
        let mut taken = Sequences::new();
        for (sequence, delivery) in self.deliveries.iter_mut() {
            if delivery.holder.is_some() && is_chosen(delivery) {
                release(&mut self.consumers, sequence, delivery);
                taken.insert(only(sequence));
            }
        }
        // Newest first, each goes to the very front of its slot's list.
        for range in taken.iter().rev() {
            match &mut self.keyed {
                Some(keyed) => {
                    (range.start.0..range.end.0).rev().for_each(|it| keyed.take_back(Sequence(it), are_overdue))
                }
                None => self.router.retry(range.clone()),
            }
        }
        taken
    }

    /// Takes a message from `consumer` to be delivered again after the domain's delay, if it holds it.
    pub(super) fn reject(&mut self, consumer: usize, sequence: Sequence, queue: &Queue, now: Timestamp) -> bool {
        let held = self.deliveries.get_mut(sequence).filter(|delivery| delivery.is_held_by(consumer));
        let Some(delivery) = held else { return false };
        release(&mut self.consumers, sequence, delivery);
        let delay = queue.settings().redelivery_delay(self.state(queue).map_or(0, |state| state.failures(sequence)));
        let due = (!delay.is_zero()).then(|| now + delay);
        match (&mut self.keyed, due) {
            (Some(keyed), _) => keyed.reject(sequence, due),
            (None, None) => self.router.retry(only(sequence)),
            (None, Some(due)) => self.router.delay(sequence, due),
        }
        if due.is_some() {
            self.rejected.insert(only(sequence));
        }
        true
    }

    /// When the next delayed message may go out.
    pub(super) fn delay_due(&self) -> Option<Timestamp> {
        self.keyed.as_ref().map_or_else(|| self.router.delay_due(), |keyed| keyed.due())
    }

    /// Settles a delivery, and returns when it was made if `consumer` was its holder. Any other holder keeps it against its
    /// window until it confirms too.
    #[inline(always)]
    pub(super) fn confirm(&mut self, consumer: usize, sequence: Sequence) -> Option<Timestamp> {
        let delivery = self.deliveries.get_mut(sequence);
        if let Some(keyed) = &mut self.keyed {
            keyed.settle(sequence, delivery.as_ref().is_some_and(|delivery| delivery.is_held_by(consumer)));
        }
        let delivery = delivery?;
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
        self.keyed.iter_mut().for_each(|keyed| keyed.settle(sequence, false));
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
        self.keyed.iter_mut().for_each(|keyed| keyed.forget_below(floor));
        self.rejected.remove(Sequence(0)..floor);
        if self.deliveries.len() as u64 > self.held() {
            self.deliveries.forget_below(floor);
        }
        self.deliveries.release_memory();

        let is_stuck = self.stuck_at(queue, visible).is_some_and(|at| at <= now);
        (std::mem::replace(&mut self.is_stuck, is_stuck) != is_stuck).then(|| {
            let backlog = state.map_or(0, |state| count_of(&state.pending));
            let (uri, name, consumers, held) = (queue.uri(), &self.name, self.consumers.len(), self.held());
            let text =
                format!("{uri}: the app {name:?} has {consumers} consumers, which hold {held} of {backlog} messages");
            if is_stuck { Notice::alarm(Code::QueueStuck, text) } else { Notice::info(Code::QueueUnstuck, text) }
        })
    }

    /// When the app will become stuck, if it is not and nothing happens.
    pub(super) fn sweep_due(&mut self, queue: &Queue, visible: Sequence) -> Option<Timestamp> {
        if self.is_stuck { None } else { self.stuck_at(queue, visible) }
    }

    /// From when on a message has waited, or the consumers have held theirs, for as long as the domain allows.
    fn stuck_at(&mut self, queue: &Queue, visible: Sequence) -> Option<Timestamp> {
        let idle_max = Duration::from_secs(queue.settings().idle_seconds_max.into());
        let state = self.state(queue).filter(|state| !idle_max.is_zero() && !state.pending.is_empty())?;
        let oldest = match &self.keyed {
            Some(keyed) => keyed.oldest_undelivered(state, visible),
            None => self.router.oldest_undelivered(state, visible),
        };
        let arrival = oldest.and_then(|sequence| queue.runs.get(sequence)).map(|run| run.arrival);
        arrival.into_iter().chain((self.held() > 0).then_some(self.progress_at)).min().map(|since| since + idle_max)
    }

    /// Why the app's messages are not going out, if they are not.
    pub(super) fn diagnose(&self, queue: &Queue, clients: &Clients, now: Timestamp) -> Option<String> {
        let Some(state) = self.state(queue) else {
            return Some("is not listed in the domain's settings, so it gets nothing".to_owned());
        };
        let waiting = count_of(&state.pending).checked_sub(self.held()).filter(|&count| count > 0)?;
        let window = |holder: Holder| &self.consumers[holder.consumer as usize].windows[usize::from(holder.window)];
        let of_keys = self.keyed.as_ref().map(|keyed| keyed.diagnose(state, &self.consumers, clients));
        let reason = if self.consumers.is_empty() {
            "it has no consumer".to_owned()
        } else if let Some(reasons) = of_keys.filter(|reasons| !reasons.is_empty()) {
            reasons.join("; ")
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

    /// Logs what must be in the log before the next round.
    pub(super) fn prepare(&mut self, queue: QueueId, clients: &Clients, proposer: &mut Proposer) {
        if let Some((keyed, slot)) = self.keyed.as_mut().zip(self.slot) {
            keyed.prepare((queue, slot), &self.consumers, clients, proposer);
        }
    }

    /// Pushes messages until nothing more can go, or `steps_max` have been looked at.
    pub(super) fn deliver(&mut self, round: &mut Round<'_>, steps_max: usize) -> Pause {
        self.router.end_delays(round.now);
        let Some(state) = self.state(round.queue).filter(|state| !state.pending.is_empty()) else { return Pause::Idle };
        let (steps_before, held_none) = (round.steps, self.consumers.iter().all(|(_, consumer)| consumer.held == 0));
        let mut cursor = Cursor::new(round.queue, round.payloads, self.bookmark);
        let Self { consumers, deliveries, rejected, .. } = self;
        let (outlet, until) = (&mut Outlet { state, consumers, deliveries, rejected }, steps_before + steps_max);
        let pause = match &mut self.keyed {
            Some(keyed) => keyed.deliver(&mut cursor, outlet, round, until),
            None => deliver_in_turn(&mut self.router, self.rerouted_below, &mut cursor, outlet, round, until),
        };
        self.bookmark = cursor.bookmark;
        if held_none && self.consumers.iter().any(|(_, consumer)| consumer.held > 0) {
            self.progress_at = round.now;
        }
        if pause != Pause::Yielded {
            for (_, consumer) in &self.consumers {
                round.clients.await_credit(consumer.target, round.steps > steps_before);
            }
        }
        pause
    }

    /// Starts the routing afresh if the domain's order is not the one that the app has. Delays end, as they do with a leader.
    fn choose_router(&mut self, queue: &Queue, now: Timestamp) {
        let is_needed =
            |state: &&AppState| self.keyed.is_some() || !self.consumers.is_empty() || !state.key_owners.is_empty();
        let wanted = queue.settings().order_key().zip(self.state(queue).filter(is_needed));
        if wanted.map(|(key, _)| key) == self.keyed.as_ref().map(|keyed| keyed.key()) {
            return;
        }
        let held = self.deliveries.iter_mut().filter(|(_, delivery)| delivery.holder.is_some());
        let held = Sequences::from_iter(held.map(|(sequence, _)| only(sequence)));
        self.keyed = wanted.map(|(key, state)| {
            let mut keyed = KeyRouter::new(key, state, held, now);
            for (consumer, _) in &self.consumers {
                keyed.attach(consumer, None, queue.next);
                keyed.configure(consumer);
            }
            Box::new(keyed)
        });
        (self.router, self.rerouted_below) = (Router::default(), queue.next);
        self.regroup();
    }

    fn regroup(&mut self) {
        self.router.regroup(self.consumers.iter().flat_map(|(key, consumer)| {
            let holders = (0..).map(move |window| Holder { consumer: key as u32, window });
            holders.zip(consumer.windows.iter().map(|window| &window.subscription))
        }));
    }
}

/// Gives each message to the subscription whose turn it is, until the round has taken `until` steps.
fn deliver_in_turn(
    router: &mut Router,
    rerouted_below: Sequence,
    cursor: &mut Cursor<'_>,
    outlet: &mut Outlet<'_>,
    round: &mut Round<'_>,
    mut until: usize,
) -> Pause {
    let mut scan = Scan::default();
    let backlog_until = until.min(round.steps + round.backlog_steps_max);
    while round.steps < until {
        let candidate =
            router.next_candidate(&mut scan, outlet.state, round.visible, has_room(outlet.consumers, round.clients));
        let Some(candidate @ Candidate { sequence, .. }) = candidate else { return Pause::Idle };
        if is_being_redriven(round.queue, sequence) {
            router.postpone(candidate, round.now + REDRIVE_RECHECK);
            continue;
        }
        let Some((message, batch)) = cursor.read(sequence, round.loader, round.outputs) else { return Pause::Idle };
        round.steps += 1;
        if batch.was_read_back {
            until = backlog_until;
        }
        let Some(choice) = router.choose(candidate, &message, has_room(outlet.consumers, round.clients)) else {
            continue;
        };
        let is_rerouted = sequence < rerouted_below;
        if !(is_rerouted && outlet.deliveries.is_held(sequence)) {
            if let Some(due) = outlet.suspect_due(choice.holder, sequence, round) {
                return Pause::Until(due);
            }
            let is_out_of_order = candidate.is_out_of_order() || is_rerouted;
            if let Err(pause) = outlet.push(choice.holder, sequence, (message, batch), is_out_of_order, round) {
                return pause;
            }
        }
        router.pushed(candidate, choice);
    }
    Pause::Yielded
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
#[inline(always)]
fn release(consumers: &mut Slab<Consumer>, sequence: Sequence, delivery: &mut Delivery) {
    let Some(holder) = delivery.holder.take() else { return };
    let consumer = &mut consumers[holder.consumer as usize];
    consumer.held -= 1;
    consumer.last_push.take_if(|&mut (last, _)| last == sequence);
    if let Some(window) = consumer.windows.get_mut(usize::from(holder.window)) {
        window.drain(delivery.bytes);
    }
}
