//! Broadcast: every listener gets a reference to the same batch, and reads it at its own pace within a limit.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use bytes::Bytes;
use slab::Slab;
use tickspool_wire::Stamp;

use super::app::Round;
use super::clients::{Outlet, Parcel};
use crate::id::Sequence;
use crate::record::batch::{self, Batch, HEADER_BYTES, Message, message_at};
use crate::request::Subscription;

/// How far a listener may fall behind before it loses its oldest messages.
const LAG_BYTES_MAX: usize = 16 << 20;

pub(super) struct Feed {
    pub(super) next: Sequence,
    pub(super) listeners: Slab<Listener>,
    /// Messages that slow listeners have lost since the last report.
    pub(super) lost: u64,
}

pub(super) struct Listener {
    pub(super) outlet: Outlet,
    pub(super) subscriptions: Vec<Subscription>,
    /// Those of `subscriptions` that have the top priority for their text and are not paused, highest first.
    served: Rc<[Subscription]>,
    backlog: VecDeque<Due>,
    backlog_bytes: usize,
    /// To be told with the next PUSH.
    lost: u32,
}

/// The rest of a batch, owed to one listener.
struct Due {
    batch: Bytes,
    stamp: batch::Stamp,
    next: Sequence,
    offset: usize,
    /// As they stood when the batch arrived: a listener that was outranked since still gets it.
    served: Rc<[Subscription]>,
}

impl Due {
    fn subscription_for(&self, message: &Message<'_>) -> Option<u32> {
        match &self.served[..] {
            [first, ..] if first.expression.matches_everything() => Some(first.id),
            served => {
                let properties = message.properties();
                served.iter().find(|wanted| wanted.expression.matches(&properties)).map(|wanted| wanted.id)
            }
        }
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

impl Feed {
    pub(super) fn new() -> Self {
        Self { next: Sequence::FIRST, listeners: Slab::new(), lost: 0 }
    }

    pub(super) fn attach(&mut self, outlet: Outlet) -> usize {
        let (subscriptions, served, backlog) = Default::default();
        self.listeners.insert(Listener { outlet, subscriptions, served, backlog, backlog_bytes: 0, lost: 0 })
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
        listener.backlog.iter_mut().for_each(|due| due.served = Rc::clone(&active));
    }

    pub(super) fn publish(&mut self, bytes: &Bytes) {
        let batch = Batch::parse(bytes).expect("the leader has just built it");
        let stamp = batch.stamp();
        self.next = batch.sequences().end;
        for (_, listener) in self.listeners.iter_mut().filter(|(_, listener)| !listener.served.is_empty()) {
            // The newest batch does not count, nor the one being sent, so a single message may be of any size.
            while listener.backlog.front().is_some_and(|due| listener.backlog_bytes - due.batch.len() > LAG_BYTES_MAX)
                && let Some(dropped) = listener.backlog.pop_front()
            {
                let count = dropped.count_wanted();
                listener.backlog_bytes -= dropped.batch.len();
                listener.lost = listener.lost.saturating_add(count);
                self.lost += u64::from(count);
            }
            let served = Rc::clone(&listener.served);
            listener.backlog.push_back(Due {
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
        for (_, listener) in self.listeners.iter_mut().filter(|(_, listener)| !listener.backlog.is_empty()) {
            let steps_before = round.steps;
            self.lost += listener.deliver(round);
            if !listener.backlog.is_empty() {
                round.clients.await_credit(listener.outlet, round.steps > steps_before);
            }
        }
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
    fn deliver(&mut self, round: &mut Round<'_>) -> u64 {
        let exposes_sequence = round.queue.settings().expose_sequence;
        let mut undeliverable = 0;
        while let Some(due) = self.backlog.front_mut() {
            while let Some((message, next)) = message_at(&due.batch, due.offset) {
                if !round.clients[self.outlet.client].has_credit() {
                    return undeliverable;
                }
                if let Some(subscription) = due.subscription_for(&message) {
                    let (epoch, arrival_ns) = (due.stamp.epoch.0, due.stamp.arrival.0);
                    let stamp = Stamp { epoch, sequence: due.next.0, arrival_ns, lost: self.lost, attempts: 0 };
                    let (batch, is_out_of_order, previous) = (&due.batch, false, None);
                    let parcel =
                        Parcel { message, batch, subscription, stamp, is_out_of_order, exposes_sequence, previous };
                    if round.clients.push(self.outlet, &parcel, round.outputs).is_ok() {
                        round.meter.pushed(message.data.len(), round.now.0.saturating_sub(arrival_ns));
                        self.lost = 0;
                    } else {
                        self.lost = self.lost.saturating_add(1);
                        undeliverable += 1;
                    }
                }
                round.steps += 1;
                due.offset = next;
                due.next += 1;
            }
            self.backlog_bytes -= due.batch.len();
            self.backlog.pop_front();
        }
        undeliverable
    }
}
