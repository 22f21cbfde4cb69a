//! Order by key: a key is never with two workers, and its messages come in order.
//!
//! A worker may go on reading, and working on, what came over a connection that the broker has given up. So a breach is
//! only a suspicion at first. It is dropped if a connection that has a part in it turns out to be lost.

use std::collections::{BTreeMap, BTreeSet};

use crate::env::{Env, SECOND};
use crate::tally::Count;

/// By then a worker knows of a lost connection, even if it was frozen.
const VERDICT_DELAY: u64 = 15 * SECOND;

/// One worker's time with the queue open on one connection.
pub(crate) type Shift = u64;

/// A message as a worker got it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Received {
    pub(crate) id: u64,
    pub(crate) key: u64,
    pub(crate) sequence: u64,
    pub(crate) failed_attempts: u32,
    /// It was posted just behind the REJECT of this message, on the same connection, so it cannot have been on its way.
    pub(crate) follows_reject_of: Option<u64>,
}

#[derive(Default)]
pub(crate) struct KeyLedger {
    keys: BTreeMap<u64, KeyRecord>,
    /// The ids of the messages that were ACKed, and of those that were confirmed.
    acked: BTreeSet<u64>,
    confirmed: BTreeSet<u64>,
    shifts: u64,
    lost_shifts: BTreeSet<Shift>,
    suspicions: Vec<Suspicion>,
}

#[derive(Default)]
struct KeyRecord {
    /// By sequence, the messages that have been delivered and that nobody has confirmed.
    open: BTreeMap<u64, OpenMessage>,
    /// The newest message that has been delivered, and the first to get it.
    newest: Option<(u64, Shift)>,
    last_shift: Option<Shift>,
}

#[derive(Default)]
struct OpenMessage {
    /// The latest delivery in each shift.
    deliveries: BTreeMap<Shift, Delivered>,
}

#[derive(Clone, Copy)]
struct Delivered {
    failed_attempts: u32,
    is_held: bool,
    is_rejected: bool,
    /// The broker has counted a REJECT of this shift's against it.
    is_retry: bool,
}

struct Suspicion {
    shifts: [Shift; 2],
    at: u64,
    text: String,
}

impl KeyLedger {
    pub(crate) fn begin_shift(&mut self) -> Shift {
        self.shifts += 1;
        self.shifts
    }

    /// The worker has let go of all that it held.
    pub(crate) fn end_shift(&mut self, shift: Shift, env: &mut Env) {
        let open = self.keys.values_mut().flat_map(|key| key.open.values_mut());
        let held = open.filter_map(|message| message.deliveries.remove(&shift)).filter(|it| it.is_held).count();
        env.tally.add(Count::LeavesHoldingKeys, (held > 0).into());
    }

    /// The broker had given up on the shift's connection, or could not hear of it for long enough to.
    pub(crate) fn excuse(&mut self, shift: Shift) {
        self.lost_shifts.insert(shift);
        self.suspicions.retain(|suspicion| !suspicion.shifts.contains(&shift));
    }

    pub(crate) fn is_suspected(&self, shift: Shift) -> bool {
        self.suspicions.iter().any(|suspicion| suspicion.shifts.contains(&shift))
    }

    pub(crate) fn acked(&mut self, id: u64) {
        self.acked.insert(id);
    }

    pub(crate) fn is_any_held(&self) -> bool {
        let open = self.keys.values().flat_map(|key| key.open.values());
        open.flat_map(|message| message.deliveries.values()).any(|it| it.is_held)
    }

    /// The ids of the ACKed messages that nobody has confirmed.
    pub(crate) fn unconfirmed(&self) -> impl Iterator<Item = u64> {
        self.acked.difference(&self.confirmed).copied()
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.suspicions.is_empty() && self.unconfirmed().next().is_none()
    }

    pub(crate) fn delivered(&mut self, shift: Shift, got: Received, env: &mut Env) {
        env.trace([shift, got.sequence]);
        env.say(format_args!("shift {shift} gets {got:?}"));
        // A new leader sends again what it does not know to be confirmed.
        if self.confirmed.contains(&got.id) {
            return;
        }
        let record = self.keys.entry(got.key).or_default();
        let before = record.open.get(&got.sequence).and_then(|message| message.deliveries.get(&shift)).copied();
        // A new leader's copy may have been on its way when the worker rejected the old leader's, and the REJECT ends both.
        let may_be_void = before.is_some_and(|it| !it.is_held && it.failed_attempts >= got.failed_attempts);
        let breaches = if may_be_void { Vec::new() } else { record.breaches(shift, got) };
        for (other, breach) in breaches {
            if !self.lost_shifts.contains(&shift) && !self.lost_shifts.contains(&other) {
                let text = format!("shift {shift} got message {} of key {} {breach}", got.sequence, got.key);
                env.say(format_args!("suspicion: {text}"));
                self.suspicions.push(Suspicion { shifts: [shift, other], at: env.now, text });
            }
        }

        let is_behind_later = record.newest.is_some_and(|(newest, _)| newest > got.sequence);
        env.tally.note(Count::KeyedDeliveries);
        env.tally.add(Count::KeyHandovers, record.last_shift.replace(shift).is_some_and(|last| last != shift).into());
        env.tally.add(Count::RetriesBehindLater, (got.failed_attempts > 0 && is_behind_later).into());
        env.tally.add(Count::PostsBehindReject, got.follows_reject_of.is_some().into());
        env.tally.add(Count::KeysKeptUnderNewLeader, before.is_some_and(|it| it.is_held).into());
        record.newest = record.newest.filter(|&(newest, _)| newest >= got.sequence).or(Some((got.sequence, shift)));
        let failed_attempts = got.failed_attempts;
        let is_retry = before.is_some_and(|it| failed_attempts >= it.failed_attempts + u32::from(!it.is_retry));
        let delivered = Delivered { failed_attempts, is_held: !may_be_void, is_rejected: false, is_retry };
        record.open.entry(got.sequence).or_default().deliveries.insert(shift, delivered);
    }

    pub(crate) fn confirmed(&mut self, got: Received) {
        self.confirmed.insert(got.id);
        self.keys.entry(got.key).or_default().open.remove(&got.sequence);
    }

    pub(crate) fn rejected(&mut self, shift: Shift, got: Received) {
        let message = self.keys.entry(got.key).or_default().open.get_mut(&got.sequence);
        if let Some(delivered) = message.and_then(|message| message.deliveries.get_mut(&shift)) {
            (delivered.is_held, delivered.is_rejected) = (false, true);
        }
    }

    /// Fails if a suspicion has stood for long enough.
    pub(crate) fn judge(&self, env: &Env) {
        if let Some(Suspicion { text, at, .. }) = self.suspicions.first().filter(|it| env.now >= it.at + VERDICT_DELAY)
        {
            panic!("at {} ms, {text}", at / 1_000_000);
        }
    }
}

impl KeyRecord {
    /// What is wrong with a delivery, each with the other shift that has a part in it.
    fn breaches(&self, shift: Shift, got: Received) -> Vec<(Shift, String)> {
        let mut breaches = Vec::new();
        if let Some((newest, other)) =
            self.newest.filter(|it| it.0 > got.sequence && !self.open.contains_key(&got.sequence))
        {
            breaches.push((other, format!("for the first time, after shift {other} got message {newest}")));
        }
        for (&sequence, message) in &self.open {
            for (&other, _) in message.deliveries.iter().filter(|&(&other, it)| other != shift && it.is_held) {
                breaches.push((other, format!("while shift {other} holds message {sequence}")));
            }
            let flaw = match message.deliveries.get(&shift) {
                _ if sequence >= got.sequence => continue,
                None => "which is unconfirmed and has not come here",
                Some(it) if it.is_retry => "which has come back from a REJECT and is unconfirmed",
                Some(it) if it.is_rejected && got.follows_reject_of == Some(sequence) => "which it had rejected",
                Some(_) => continue,
            };
            breaches.push((shift, format!("ahead of message {sequence}, {flaw}")));
        }
        breaches
    }
}
