//! A map whose keys mostly come in rising order and leave in about that order.
//!
//! Those lie in a ring, where finding one is a subtraction. The stragglers that would keep the ring long and nearly
//! empty move to a hash map.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::id::Sequence;

/// The ring may have this many places for each value in it, and [`SLACK`] more.
const PLACES_PER_VALUE: usize = 4;
const SLACK: usize = 32;
/// A map that has emptied gives back its memory if it has more room than this.
const CAPACITY_KEPT: usize = 1024;

pub(in crate::dispatch) struct SequenceMap<V> {
    /// Starts at `first`, with a value.
    ring: VecDeque<Option<V>>,
    first: Sequence,
    in_ring: usize,
    /// All below `first`.
    stragglers: FxHashMap<Sequence, V>,
}

impl<V> Default for SequenceMap<V> {
    fn default() -> Self {
        Self { ring: VecDeque::new(), first: Sequence(0), in_ring: 0, stragglers: FxHashMap::default() }
    }
}

impl<V> SequenceMap<V> {
    pub(in crate::dispatch) fn len(&self) -> usize {
        self.in_ring + self.stragglers.len()
    }

    /// Returns whether it had emptied, and has given back its memory.
    pub(in crate::dispatch) fn release_memory(&mut self) -> bool {
        let is_oversized = self.len() == 0 && self.capacity() > CAPACITY_KEPT;
        if is_oversized {
            *self = Self::default();
        }
        is_oversized
    }

    fn capacity(&self) -> usize {
        self.ring.capacity() + self.stragglers.capacity()
    }

    #[inline]
    pub(in crate::dispatch) fn get(&self, key: Sequence) -> Option<&V> {
        match self.place_of(key) {
            Some(place) => self.ring.get(place)?.as_ref(),
            None => self.stragglers.get(&key),
        }
    }

    #[inline]
    pub(in crate::dispatch) fn get_mut(&mut self, key: Sequence) -> Option<&mut V> {
        match self.place_of(key) {
            Some(place) => self.ring.get_mut(place)?.as_mut(),
            None => self.stragglers.get_mut(&key),
        }
    }

    /// Returns whether the key is new.
    #[inline(always)]
    pub(in crate::dispatch) fn insert(&mut self, key: Sequence, value: V) -> bool {
        let Some(place) = self.place_of(key) else {
            // The map's own `insert` is a call, for which every value would first be built in memory.
            let entry = self.stragglers.entry(key);
            let is_new = matches!(entry, Entry::Vacant(_));
            entry.insert_entry(value);
            return is_new;
        };
        if let Some(slot) = self.ring.get_mut(place) {
            let is_new = slot.replace(value).is_none();
            self.in_ring += usize::from(is_new);
            return is_new;
        }
        if place > self.ring.len() || place > self.places_max() {
            self.reach(key);
        }
        self.ring.push_back(Some(value));
        self.in_ring += 1;
        true
    }

    #[inline(always)]
    pub(in crate::dispatch) fn remove(&mut self, key: Sequence) -> Option<V> {
        let Some(place) = self.place_of(key) else { return self.stragglers.remove(&key) };
        let value = self.ring.get_mut(place)?.take()?;
        self.in_ring -= 1;
        self.drop_vacant_front();
        Some(value)
    }

    pub(in crate::dispatch) fn iter_mut(&mut self) -> impl Iterator<Item = (Sequence, &mut V)> {
        let in_ring = (self.first.0..).zip(&mut self.ring).filter_map(|(key, it)| Some((Sequence(key), it.as_mut()?)));
        self.stragglers.iter_mut().map(|(&key, value)| (key, value)).chain(in_ring)
    }

    pub(in crate::dispatch) fn retain(&mut self, mut is_kept: impl FnMut(Sequence, &V) -> bool) {
        self.stragglers.retain(|&key, value| is_kept(key, value));
        for (key, slot) in (self.first.0..).zip(&mut self.ring) {
            self.in_ring -= usize::from(slot.take_if(|value| !is_kept(Sequence(key), value)).is_some());
        }
        self.drop_vacant_front();
    }

    #[inline]
    fn place_of(&self, key: Sequence) -> Option<usize> {
        key.0.checked_sub(self.first.0).map(|place| place as usize)
    }

    fn places_max(&self) -> usize {
        self.in_ring * PLACES_PER_VALUE + SLACK
    }

    /// Makes `key`, which is beyond the ring, the next place in it.
    fn reach(&mut self, key: Sequence) {
        while (key - self.first) as usize > self.places_max()
            && let Some(oldest) = self.ring.front_mut().and_then(Option::take)
        {
            self.stragglers.insert(self.first, oldest);
            self.in_ring -= 1;
            self.drop_vacant_front();
        }
        if self.ring.is_empty() {
            self.first = key;
        }
        self.ring.resize_with((key - self.first) as usize, || None);
    }

    #[inline]
    fn drop_vacant_front(&mut self) {
        while self.ring.pop_front_if(|slot| slot.is_none()).is_some() {
            self.first += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn behaves_as_a_map(steps in prop::collection::vec((0..8u8, 0..150u64), 0..300)) {
            let (mut map, mut model, mut newest) = (SequenceMap::default(), BTreeMap::new(), 150);
            for (value, (action, distance)) in steps.into_iter().enumerate() {
                newest += match action { 0 | 1 => 1, 2 => distance, _ => 0 };
                let key = Sequence(if action <= 2 { newest } else { newest - distance / u64::from(action).pow(2) });
                match action {
                    0..=3 => prop_assert_eq!(map.insert(key, value), model.insert(key, value).is_none()),
                    4 if distance < 20 => {
                        map.retain(|_, value| value % 3 != 0);
                        model.retain(|_, value| *value % 3 != 0);
                    }
                    _ => prop_assert_eq!(map.remove(key), model.remove(&key)),
                }
                prop_assert_eq!(&BTreeMap::from_iter(map.iter_mut().map(|(key, value)| (key, *value))), &model);
                prop_assert!(map.len() == model.len() && model.iter().all(|(&key, value)| map.get(key) == Some(value)));
            }
        }
    }

    #[test]
    fn a_value_that_never_leaves_does_not_keep_the_ring_long() {
        let mut map = SequenceMap::default();
        for key in 1..100_000 {
            map.insert(Sequence(key), ());
            if key > 10 {
                map.remove(Sequence(key - 9));
            }
        }
        assert_eq!((map.len(), map.get(Sequence(1))), (10, Some(&())));
        assert!(map.capacity() < 200, "{}", map.capacity());
    }
}
