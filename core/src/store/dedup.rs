//! The GUIDs that each queue has accepted lately.
//!
//! A hash set of five minutes at a million a second would take gigabytes. But an SDK's GUID holds a client id and a
//! rising tick, so each producer gets a ring in tick order: a tick above its newest is new, and only anything else is
//! searched for. The newest tick alone would not do, as a GUID is made when a message is packed, not when it is
//! posted. GUIDs that the application chose go in a set.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use tickspool_wire::Guid;

use super::chunks::Chunks;
use crate::id::{QueueId, Timestamp};
use crate::record::batch::{ProducerId, Stamp};

/// What an empty ring costs, and a GUID in the set, in units of a GUID in a ring.
const RING_WEIGHT: usize = 16;
const CHOSEN_WEIGHT: usize = 8;

pub(crate) type Ring = Chunks<Seen, 1024>;
pub(crate) type RingKey = (QueueId, ProducerId);

/// A producer's GUID, less the client id, and when to forget it. The tick leads, so that it decides the order.
///
/// ```text
/// | tick, 56 bits | version and counter, 24 bits | expiry in ms, 48 bits |
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Seen(pub(crate) u128);

impl Seen {
    const EXPIRY_BITS: u32 = 48;

    #[inline]
    fn new(guid: Guid, expiry_ms: u64) -> Self {
        let bits = u128::from_be_bytes(guid.0);
        let (counter, tick) = (bits >> 104, bits << 24 >> 72);
        Self(tick << 72 | counter << Self::EXPIRY_BITS | u128::from(expiry_ms))
    }

    fn identity(self) -> u128 {
        self.0 >> Self::EXPIRY_BITS
    }

    fn expiry_ms(self) -> u64 {
        self.0 as u64 & ((1 << Self::EXPIRY_BITS) - 1)
    }
}

/// A GUID in any other layout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Chosen {
    pub(crate) queue: QueueId,
    pub(crate) guid: Guid,
    pub(crate) expiry_ms: u64,
}

#[derive(Debug)]
pub(crate) struct History {
    pub(crate) rings: FxHashMap<RingKey, Ring>,
    /// In order of arrival.
    pub(crate) chosen: Chunks<Chosen, 512>,
    chosen_expiry_ms: FxHashMap<(QueueId, Guid), u64>,
    /// The cost of the rings. They and the set each have `weight_max` to spend.
    weight: usize,
    weight_max: usize,
    /// GUIDs that the cap has pushed out before their time.
    pub(crate) forgotten_early: u64,
    /// An [`Intake`]'s. It is empty otherwise.
    fresh: Vec<Seen>,
}

/// The history, for the messages of one batch. It gives the same answers and ends in the same state.
///
/// Nearly every GUID is its producer's newest. Those are gathered, and reach their ring together when this is dropped.
pub(crate) struct Intake<'a> {
    history: &'a mut History,
    stamp: Stamp,
    /// The identity above which a GUID may be gathered, and how many may be before the cap is reached.
    newest: u128,
    room: usize,
}

impl Intake<'_> {
    #[inline]
    pub(crate) fn contains(&mut self, guid: Guid) -> bool {
        if self.is_newest(guid) && self.history.chosen.is_empty() {
            return false;
        }
        self.flush();
        self.history.contains(self.stamp.queue, guid, self.stamp.arrival)
    }

    #[inline]
    pub(crate) fn remember(&mut self, guid: Guid) {
        if self.is_newest(guid) {
            let seen = Seen::new(guid, expiry_ms(&self.stamp));
            self.history.fresh.push(seen);
            (self.newest, self.room) = (seen.identity(), self.room - 1);
        } else if self.stamp.remembered_ms > 0 {
            self.flush();
            self.history.remember(&self.stamp, guid);
            self.look();
        }
    }

    #[inline]
    fn is_newest(&self, guid: Guid) -> bool {
        self.room > 0 && guid.client_id() == self.stamp.producer && Seen::new(guid, 0).identity() > self.newest
    }

    fn look(&mut self) {
        let History { rings, weight, weight_max, .. } = &self.history;
        let newest = rings.get(&(self.stamp.queue, self.stamp.producer)).and_then(Ring::last);
        (self.newest, self.room) = newest.map_or((0, 0), |seen| (seen.identity(), weight_max.saturating_sub(*weight)));
    }

    fn flush(&mut self) {
        let History { rings, weight, fresh, .. } = &mut self.history;
        if !fresh.is_empty() {
            let ring = rings.get_mut(&(self.stamp.queue, self.stamp.producer)).expect("only a ring gives room");
            ring.extend_from_slice(fresh);
            *weight += fresh.len();
            fresh.clear();
        }
    }
}

impl Drop for Intake<'_> {
    fn drop(&mut self) {
        self.flush();
    }
}

/// One more than it comes to, so that dropping the nanoseconds never shortens the window.
#[inline]
fn expiry_ms(stamp: &Stamp) -> u64 {
    stamp.arrival.millis() + u64::from(stamp.remembered_ms) + 1
}

impl History {
    pub(crate) fn new(bytes_max: u64) -> Self {
        Self {
            rings: FxHashMap::default(),
            chosen: Chunks::default(),
            chosen_expiry_ms: FxHashMap::default(),
            weight: 0,
            weight_max: bytes_max as usize / size_of::<Seen>(),
            forgotten_early: 0,
            fresh: Vec::new(),
        }
    }

    pub(crate) fn intake(&mut self, stamp: Stamp) -> Intake<'_> {
        let mut intake = Intake { history: self, stamp, newest: 0, room: 0 };
        if stamp.remembered_ms > 0 {
            intake.look();
        }
        intake
    }

    #[inline]
    pub(crate) fn contains(&self, queue: QueueId, guid: Guid, now: Timestamp) -> bool {
        let identity = Seen::new(guid, 0).identity();
        if let Some(ring) = self.rings.get(&(queue, guid.client_id()))
            && ring.last().is_some_and(|newest| newest.identity() >= identity)
            && let Some(seen) = ring.get(ring.seek(|seen| seen.identity() < identity))
            && seen.identity() == identity
            && seen.expiry_ms() > now.millis()
        {
            return true;
        }
        !self.chosen.is_empty()
            && self.chosen_expiry_ms.get(&(queue, guid)).is_some_and(|&expiry| expiry > now.millis())
    }

    #[inline]
    pub(crate) fn remember(&mut self, stamp: &Stamp, guid: Guid) {
        if stamp.remembered_ms == 0 {
            return;
        }
        let expiry_ms = expiry_ms(stamp);
        if guid.client_id() == stamp.producer {
            self.add_seen((stamp.queue, stamp.producer), Seen::new(guid, expiry_ms));
        } else {
            self.add_chosen(Chosen { queue: stamp.queue, guid, expiry_ms });
        }
    }

    #[inline]
    fn add_seen(&mut self, key: RingKey, seen: Seen) {
        let ring = self.rings.entry(key).or_insert_with(|| {
            self.weight += RING_WEIGHT;
            Ring::default()
        });
        if ring.last().is_none_or(|newest| newest.identity() < seen.identity()) {
            ring.push(seen);
        } else {
            let slot = ring.seek(|earlier| earlier.identity() < seen.identity());
            match ring.get_mut(slot) {
                Some(expired) if expired.identity() == seen.identity() => return *expired = seen,
                _ => ring.insert(slot, seen),
            }
        }
        self.weight += 1;
        if self.weight > self.weight_max {
            self.trim_rings();
        }
    }

    /// Adds GUIDs from a checkpoint, which are in order and follow any that the ring has.
    pub(crate) fn add_all_seen(&mut self, key: RingKey, seen: &[Seen]) {
        let Some((&first, rest)) = seen.split_first() else { return };
        self.add_seen(key, first);
        if let Some(ring) = self.rings.get_mut(&key) {
            ring.extend_from_slice(rest);
            self.weight += rest.len();
        }
    }

    pub(crate) fn add_chosen(&mut self, chosen: Chosen) {
        self.chosen.push(chosen);
        self.chosen_expiry_ms.insert((chosen.queue, chosen.guid), chosen.expiry_ms);
        if self.chosen.len() * CHOSEN_WEIGHT > self.weight_max {
            self.forgotten_early += 1;
            self.drop_chosen(1);
        }
    }

    /// Frees what has expired. Lookups check the time themselves, so this changes no answer.
    pub(crate) fn forget_expired(&mut self, now: Timestamp) {
        self.rings.retain(|_, ring| {
            let expired = ring.iter().take_while(|seen| seen.expiry_ms() <= now.millis()).count();
            ring.drop_first(expired);
            self.weight -= expired + if ring.is_empty() { RING_WEIGHT } else { 0 };
            !ring.is_empty()
        });
        self.drop_chosen(self.chosen.iter().take_while(|chosen| chosen.expiry_ms <= now.millis()).count());
    }

    pub(crate) fn forget_queues(&mut self, queues: &FxHashSet<QueueId>) {
        self.rings.retain(|(queue, _), ring| {
            let is_kept = !queues.contains(queue);
            self.weight -= if is_kept { 0 } else { RING_WEIGHT + ring.len() };
            is_kept
        });
        self.chosen_expiry_ms.retain(|(queue, _), _| !queues.contains(queue));
    }

    /// At most what the history adds to a checkpoint.
    pub(crate) fn checkpoint_bytes(&self) -> u64 {
        (self.weight * size_of::<Seen>() * 129 / 128 + self.chosen.len() * 33) as u64
    }

    fn drop_chosen(&mut self, count: usize) {
        for Chosen { queue, guid, expiry_ms } in self.chosen.iter().take(count) {
            // A GUID that expired and came again has a later entry, which owns the map's.
            if self.chosen_expiry_ms.get(&(*queue, *guid)) == Some(expiry_ms) {
                self.chosen_expiry_ms.remove(&(*queue, *guid));
            }
        }
        self.chosen.drop_first(count);
    }

    /// Takes from the longest rings, so that a flood from one producer costs a quiet one nothing. It frees a good
    /// part at once, because finding the longest means looking at them all.
    #[cold]
    fn trim_rings(&mut self) {
        let target = self.weight_max - self.weight_max / 32;
        while self.weight > target {
            let rank =
                |(&key, ring): (&RingKey, &Ring)| (Reverse(ring.len()), ring.last().map(|seen| seen.expiry_ms()), key);
            let mut longest_first: Vec<_> = self.rings.iter().map(rank).collect();
            longest_first.sort_unstable();
            let level = longest_first[0].0.0 * 15 / 16;
            for (Reverse(length), _, key) in longest_first {
                if length <= level || self.weight <= target {
                    break;
                }
                self.weight -= length - level;
                self.forgotten_early += (length - level) as u64;
                if level == 0 {
                    self.rings.remove(&key);
                    self.weight -= RING_WEIGHT;
                } else if let Some(ring) = self.rings.get_mut(&key) {
                    ring.drop_first(length - level);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::id::{Epoch, Sequence};

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn an_intake_answers_and_ends_as_the_history_would_one_guid_at_a_time(
            batches in prop::collection::vec(prop::collection::vec((0..40u8, 0..30u64), 0..60), 0..12),
        ) {
            let (mut batched, mut plain, mut newest) = (History::new(200 * 16), History::new(200 * 16), 30);
            for (number, batch) in (0..).zip(batches) {
                let (queue, arrival, producer) = (QueueId(number % 2), Timestamp(number * 1_000_000), [1; 6]);
                let stamp = Stamp { queue, first: Sequence(1), epoch: Epoch(1), arrival, producer, remembered_ms: 4 };
                let mut intake = batched.intake(stamp);
                for (kind, back) in batch {
                    newest += 1;
                    let tick = if kind < 4 { newest - back } else { newest };
                    let guid = Guid::from_parts(0, tick, if kind == 0 && number > 6 { [2; 6] } else { producer });
                    let is_known = plain.contains(queue, guid, arrival);
                    prop_assert_eq!(intake.contains(guid), is_known);
                    if !is_known {
                        plain.remember(&stamp, guid);
                        intake.remember(guid);
                    }
                }
                drop(intake);
                prop_assert_eq!((batched.weight, batched.rings.len()), (plain.weight, plain.rings.len()));
                prop_assert!(plain.rings.iter().all(|(key, ring)| ring.iter().eq(batched.rings[key].iter())));
            }
        }
    }
}
