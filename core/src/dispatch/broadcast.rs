//! Broadcast: every listener gets a reference to the same batch, and reads it at its own pace within a limit.
//!
//! Listeners that would be sent the same bytes for it, as those of one SDK mostly are, share those too.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use bytes::Bytes;
use slab::Slab;
use tickspool_wire::{Features, Stamp};

use super::clients::PushTarget;
use super::push_writer::Push;
use super::round::Round;
use crate::id::Sequence;
use crate::record::batch::{self, Batch, HEADER_BYTES, MESSAGE_HEADER_BYTES, Message, message_at};
use crate::request::Subscription;

/// How far a listener may fall behind before it loses its oldest messages.
const LAG_BYTES_MAX: usize = 16 << 20;
/// A smaller batch is written for each listener, since its session would copy it anyway.
const SHARED_BYTES_MIN: usize = 2 << 10;
/// The most encoded batches that one round keeps for sharing, since each listener searches them all.
const ENCODINGS_MAX: usize = 64;

pub(super) struct Broadcast {
    next: Sequence,
    listeners: Slab<Listener>,
    /// Messages that slow listeners have lost since the last report.
    lost: u64,
    /// The PUSHes that this round has written. It is empty between rounds.
    encodings: Vec<(EncodingKey, Bytes)>,
}

/// All that decides the bytes of a whole batch's PUSHes.
#[derive(Clone, Copy, PartialEq)]
struct EncodingKey {
    first: Sequence,
    handle: u32,
    subscription: u32,
    features: Features,
}

struct Listener {
    target: PushTarget,
    subscriptions: Vec<Subscription>,
    /// Those of `subscriptions` that have the top priority for their text and are not paused, highest first.
    served: Rc<[Subscription]>,
    backlog: VecDeque<Unsent>,
    backlog_bytes: usize,
    /// How many messages it has lost. The next PUSH tells it.
    lost: u32,
}

/// The rest of a batch, owed to one listener.
struct Unsent {
    batch: Bytes,
    stamp: batch::Stamp,
    next: Sequence,
    offset: usize,
    /// As they stood when the batch arrived: a listener that was outranked since still gets it.
    served: Rc<[Subscription]>,
}

impl Unsent {
    fn subscription_for(&self, message: &Message<'_>) -> Option<u32> {
        match &self.served[..] {
            [first, ..] if first.expression.matches_everything() => Some(first.id),
            served => {
                let properties = message.properties();
                served.iter().find(|wanted| wanted.expression.matches(&properties)).map(|wanted| wanted.id)
            }
        }
    }

    fn is_done(&self) -> bool {
        self.offset == self.batch.len()
    }

    fn push_again(&mut self, target: PushTarget, events: Bytes, round: &mut Round<'_>) {
        let end = Batch::parse(&self.batch).expect("the leader built it").sequences().end;
        let count = end - self.next;
        let bytes = self.batch.len() - HEADER_BYTES - count as usize * MESSAGE_HEADER_BYTES;
        round.clients.push_again(target, events, round.outputs);
        round.meter.pushed_together(count, bytes, round.now.0.saturating_sub(self.stamp.arrival.0));
        round.steps += 1;
        (self.next, self.offset) = (end, self.batch.len());
    }

    fn count_wanted(&self) -> u32 {
        let (mut count, mut offset) = (0, self.offset);
        while let Some((message, next)) = message_at(&self.batch, offset) {
            count += u32::from(self.subscription_for(&message).is_some());
            offset = next;
        }
        count
    }
}

impl Broadcast {
    pub(super) fn new() -> Self {
        Self { next: Sequence::FIRST, listeners: Slab::new(), lost: 0, encodings: Vec::new() }
    }

    /// The sequence of the next message.
    pub(super) fn next(&self) -> Sequence {
        self.next
    }

    pub(super) fn listeners(&self) -> impl ExactSizeIterator<Item = (PushTarget, &[Subscription])> {
        self.listeners.iter().map(|(_, listener)| (listener.target, &listener.subscriptions[..]))
    }

    pub(super) fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }

    pub(super) fn attach(&mut self, target: PushTarget) -> usize {
        let (subscriptions, served, backlog) = Default::default();
        self.listeners.insert(Listener { target, subscriptions, served, backlog, backlog_bytes: 0, lost: 0 })
    }

    pub(super) fn detach(&mut self, key: usize) {
        self.listeners.remove(key);
        self.rank();
    }

    pub(super) fn configure(&mut self, key: usize, mut subscriptions: Vec<Subscription>) {
        subscriptions.sort_by_key(|subscription| Reverse(subscription.priority));
        self.listeners[key].subscriptions = subscriptions;
        self.rank();
        // From here on, a PUSH with one of the old ids would crash an SDK.
        let listener = &mut self.listeners[key];
        let active = listener.subscriptions.iter().filter(|subscription| !subscription.is_paused());
        let active: Rc<[_]> = active.cloned().collect();
        listener.backlog.iter_mut().for_each(|unsent| unsent.served = Rc::clone(&active));
    }

    pub(super) fn publish(&mut self, bytes: &Bytes) {
        let batch = Batch::parse(bytes).expect("the leader has just built it");
        let stamp = batch.stamp();
        self.next = batch.sequences().end;
        for (_, listener) in self.listeners.iter_mut().filter(|(_, listener)| !listener.served.is_empty()) {
            // The newest batch does not count, nor the one being sent, so a single message may be of any size.
            while listener
                .backlog
                .front()
                .is_some_and(|unsent| listener.backlog_bytes - unsent.batch.len() > LAG_BYTES_MAX)
                && let Some(dropped) = listener.backlog.pop_front()
            {
                let count = dropped.count_wanted();
                listener.backlog_bytes -= dropped.batch.len();
                listener.lost = listener.lost.saturating_add(count);
                self.lost += u64::from(count);
            }
            let served = Rc::clone(&listener.served);
            listener.backlog.push_back(Unsent {
                batch: bytes.clone(),
                stamp,
                next: stamp.first,
                offset: HEADER_BYTES,
                served,
            });
            listener.backlog_bytes += bytes.len();
        }
    }

    /// Gives each listener what it is owed, as far as its connection has credit.
    ///
    /// That credit is the only bound on the work. A count of steps would let producers, which have none, outrun
    /// listeners that are keeping up.
    pub(super) fn deliver(&mut self, round: &mut Round<'_>) {
        let is_shared = self.listeners.len() > 1;
        for (_, listener) in self.listeners.iter_mut().filter(|(_, listener)| !listener.backlog.is_empty()) {
            let steps_before = round.steps;
            self.lost += listener.deliver(round, is_shared.then_some(&mut self.encodings));
            if !listener.backlog.is_empty() {
                round.clients.await_credit(listener.target, round.steps > steps_before);
            }
        }
        self.encodings.clear();
    }

    fn rank(&mut self) {
        let mut top = BTreeMap::<String, i32>::new();
        for subscription in self.listeners.iter().flat_map(|(_, listener)| &listener.subscriptions) {
            let priority = top.entry(subscription.expression.text().to_owned()).or_insert(i32::MIN);
            *priority = subscription.priority.max(*priority);
        }
        let is_served =
            |wanted: &&Subscription| !wanted.is_paused() && top[wanted.expression.text()] == wanted.priority;
        for (_, listener) in &mut self.listeners {
            listener.served = listener.subscriptions.iter().filter(is_served).cloned().collect();
        }
    }
}

impl Listener {
    /// Returns how many messages were lost because they could not be put in a form that the listener reads.
    fn deliver(&mut self, round: &mut Round<'_>, mut encodings: Option<&mut Vec<(EncodingKey, Bytes)>>) -> u64 {
        let (target, mut undeliverable) = (self.target, 0);
        while let Some(mut unsent) = self.backlog.pop_front_if(|_| round.clients.has_credit(target)) {
            let key = self.encoding_key(&unsent, round);
            match encodings.as_deref_mut().zip(key) {
                Some((encodings, key)) => match encodings.iter().find(|(written, _)| *written == key) {
                    Some((_, events)) => unsent.push_again(target, events.clone(), round),
                    None => {
                        round.clients.flush_one(target, round.outputs);
                        let (outputs, lost) = (round.outputs.len(), self.write(&mut unsent, round));
                        // A large message goes in a reply of its own, and is then not among the events.
                        if unsent.is_done()
                            && lost == 0
                            && round.outputs.len() == outputs
                            && encodings.len() < ENCODINGS_MAX
                        {
                            encodings.push((key, round.clients.flush_one(target, round.outputs)));
                        }
                        undeliverable += lost;
                    }
                },
                None => undeliverable += self.write(&mut unsent, round),
            }
            if !unsent.is_done() {
                self.backlog.push_front(unsent);
                break;
            }
            self.backlog_bytes -= unsent.batch.len();
        }
        undeliverable
    }

    /// `None` unless the listener wants the whole of a batch that is worth sharing, and has no loss to be told of.
    fn encoding_key(&self, unsent: &Unsent, round: &Round<'_>) -> Option<EncodingKey> {
        let is_whole = unsent.offset == HEADER_BYTES && unsent.batch.len() >= SHARED_BYTES_MIN && self.lost == 0;
        let subscription = unsent.served.first().filter(|first| is_whole && first.expression.matches_everything())?.id;
        let features = round.clients.profile(self.target).features;
        Some(EncodingKey { first: unsent.stamp.first, handle: self.target.handle, subscription, features })
    }

    /// Writes PUSHes until the batch or the credit ends. Returns how many messages it could not write.
    fn write(&mut self, unsent: &mut Unsent, round: &mut Round<'_>) -> u64 {
        let exposes_sequence = round.queue.settings().expose_sequence;
        let (epoch, arrival_ns) = (unsent.stamp.epoch.0, unsent.stamp.arrival.0);
        let (mut count, mut bytes, mut undeliverable) = (0, 0, 0);
        while let Some((message, next)) = message_at(&unsent.batch, unsent.offset)
            && round.clients.has_credit(self.target)
        {
            if let Some(subscription) = unsent.subscription_for(&message) {
                let stamp = Stamp {
                    epoch,
                    sequence: unsent.next.0,
                    arrival_ns,
                    lost: self.lost,
                    attempts: 0,
                    ..Stamp::default()
                };
                let (batch, is_out_of_order, previous) = (&unsent.batch, false, None);
                let push = Push { message, batch, subscription, stamp, is_out_of_order, exposes_sequence, previous };
                if round.clients.push(self.target, &push, round.outputs).is_ok() {
                    (count, bytes, self.lost) = (count + 1, bytes + message.data.len(), 0);
                } else {
                    self.lost = self.lost.saturating_add(1);
                    undeliverable += 1;
                }
            }
            round.steps += 1;
            unsent.offset = next;
            unsent.next += 1;
        }
        round.meter.pushed_together(count, bytes, round.now.0.saturating_sub(arrival_ns));
        undeliverable
    }
}
