//! A hash table that never pauses a shard: it grows, shrinks and expires its items one bucket at a time.
//!
//! This is linear hashing with large buckets. A bucket holds its items side by side, with one byte of each item's hash
//! in an array of its own, so a lookup reads a few cache lines and an item costs little more than its size. Buckets are
//! shared between clones, so a checkpoint freezes the table for the price of a reference to each.

use std::rc::Rc;

/// Something that the table holds for a time.
pub(crate) trait Item: Clone {
    /// The mean number of items in a bucket, above which the table grows.
    const PER_BUCKET: usize;

    fn hash(&self) -> u64;

    /// When some of it expires, in milliseconds since the Unix epoch.
    fn due_ms(&self) -> u64;
}

#[derive(Clone, Debug)]
pub(crate) struct Table<T> {
    /// Each with the time before which none of its items is due.
    buckets: Vec<(u64, Rc<Bucket<T>>)>,
    len: usize,
    /// The bucket at which the next sweep goes on.
    sweep_at: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Bucket<T> {
    tags: Vec<u8>,
    pub(crate) items: Vec<T>,
}

/// Where an item is. An insertion or a sweep outdates it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    bucket: usize,
    item: usize,
}

/// The bucket comes from the low bits of a hash, so the tag comes from the high ones.
fn tag_of(hash: u64) -> u8 {
    (hash >> 56) as u8
}

impl<T: Item> Bucket<T> {
    fn of(mut items: Vec<T>) -> (u64, Rc<Self>) {
        items.shrink_to_fit();
        let tags = items.iter().map(|item| tag_of(item.hash())).collect();
        let bucket = Self { tags, items };
        (bucket.due_ms(), Rc::new(bucket))
    }

    fn due_ms(&self) -> u64 {
        self.items.iter().map(Item::due_ms).min().unwrap_or(u64::MAX)
    }

    fn push(&mut self, tag: u8, item: T) {
        // Doubling would waste a quarter of the table's memory on average.
        if self.items.len() == self.items.capacity() {
            let more = 1 + self.items.len() / 10;
            self.items.reserve_exact(more);
            self.tags.reserve_exact(more);
        }
        self.tags.push(tag);
        self.items.push(item);
    }

    fn retain(&mut self, mut is_kept: impl FnMut(&mut T) -> bool) {
        let mut index = 0;
        while index < self.items.len() {
            if is_kept(&mut self.items[index]) {
                index += 1;
            } else {
                self.items.swap_remove(index);
                self.tags.swap_remove(index);
            }
        }
        if self.items.capacity() > self.items.len() + self.items.len() / 4 {
            self.items.shrink_to_fit();
            self.tags.shrink_to_fit();
        }
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { buckets: Vec::new(), len: 0, sweep_at: 0 }
    }
}

impl<T: Item> Table<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn find(&self, hash: u64, is_it: impl Fn(&T) -> bool) -> Option<Slot> {
        if self.is_empty() {
            return None;
        }
        let bucket = self.bucket_of(hash);
        let Bucket { tags, items } = &*self.buckets[bucket].1;
        let item = memchr::memchr_iter(tag_of(hash), tags).find(|&item| is_it(&items[item]))?;
        Some(Slot { bucket, item })
    }

    #[inline]
    pub(crate) fn get(&self, slot: Slot) -> &T {
        &self.buckets[slot.bucket].1.items[slot.item]
    }

    /// The item's hash must not change.
    #[inline(always)]
    pub(crate) fn get_mut(&mut self, slot: Slot) -> &mut T {
        &mut Rc::make_mut(&mut self.buckets[slot.bucket].1).items[slot.item]
    }

    /// Adds an item that the table does not have.
    pub(crate) fn insert(&mut self, item: T) -> Slot {
        if self.len >= self.buckets.len() * T::PER_BUCKET {
            self.split();
        }
        let hash = item.hash();
        let index = self.bucket_of(hash);
        let (due_ms, bucket) = &mut self.buckets[index];
        *due_ms = item.due_ms().min(*due_ms);
        Rc::make_mut(bucket).push(tag_of(hash), item);
        self.len += 1;
        Slot { bucket: index, item: bucket.items.len() - 1 }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.buckets.iter().flat_map(|(_, bucket)| &bucket.items)
    }

    pub(crate) fn into_buckets(self) -> impl Iterator<Item = Rc<Bucket<T>>> + use<T> {
        self.buckets.into_iter().map(|(_, bucket)| bucket)
    }

    /// The time before which no item is due.
    pub(crate) fn due_ms(&self) -> u64 {
        self.buckets.iter().map(|&(due_ms, _)| due_ms).min().unwrap_or(u64::MAX)
    }

    /// Offers `is_kept` the items of the buckets that are due by `due_ms`, and takes each bucket off `budget`.
    /// Returns whether that has reached the last bucket. If not, the next call goes on from there.
    pub(crate) fn sweep(&mut self, due_ms: u64, budget: &mut usize, mut is_kept: impl FnMut(&mut T) -> bool) -> bool {
        while let Some((bucket_due_ms, bucket)) = self.buckets.get_mut(self.sweep_at) {
            if *bucket_due_ms <= due_ms {
                let Some(left) = budget.checked_sub(1) else { return false };
                let (bucket, before) = (Rc::make_mut(bucket), self.len);
                self.len = before - bucket.items.len();
                bucket.retain(&mut is_kept);
                self.len += bucket.items.len();
                (*bucket_due_ms, *budget) = (bucket.due_ms(), left);
            }
            self.sweep_at += 1;
        }
        while self.buckets.len() > 1 && self.len * 4 < self.buckets.len() * T::PER_BUCKET {
            let Some(left) = budget.checked_sub(1) else { return false };
            *budget = left;
            self.merge();
        }
        if self.is_empty() {
            self.buckets = Vec::new();
        }
        self.sweep_at = 0;
        true
    }

    /// The buckets that have been split in this round of growth use one more bit of the hash than the others.
    #[inline]
    fn bucket_of(&self, hash: u64) -> usize {
        let mask = self.buckets.len().next_power_of_two() - 1;
        let bucket = hash as usize & mask;
        if bucket < self.buckets.len() { bucket } else { bucket & (mask >> 1) }
    }

    /// The bucket that `bucket` was split from.
    fn parent_of(bucket: usize) -> usize {
        bucket - (1 << bucket.ilog2())
    }

    fn split(&mut self) {
        let new = self.buckets.len();
        self.buckets.push(Bucket::of(Vec::new()));
        if new > 0 {
            let parent = Self::parent_of(new);
            let items = self.buckets[parent].1.items.iter().cloned();
            let (moved, stayed) = items.partition(|item| self.bucket_of(item.hash()) == new);
            (self.buckets[parent], self.buckets[new]) = (Bucket::of(stayed), Bucket::of(moved));
        }
    }

    fn merge(&mut self) {
        let Some((_, last)) = self.buckets.pop() else { return };
        let parent = Self::parent_of(self.buckets.len());
        self.buckets[parent] = Bucket::of([&self.buckets[parent].1.items[..], &last.items[..]].concat());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    /// A key, and when it expires.
    impl Item for (u16, u64) {
        const PER_BUCKET: usize = 3;

        fn hash(&self) -> u64 {
            xxhash_rust::xxh3::xxh3_64(&self.0.to_le_bytes())
        }

        fn due_ms(&self) -> u64 {
            self.1
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn behaves_as_a_map_whose_items_expire_and_leaves_clones_alone(
            steps in prop::collection::vec((0..40u8, 0..300u16, 1..150u64), 0..300),
        ) {
            let (mut table, mut model) = (Table::<(u16, u64)>::default(), BTreeMap::new());
            let contents = |table: &Table<(u16, u64)>| BTreeMap::from_iter(table.iter().copied());
            for (now, (action, key, lifetime)) in (0..).zip(steps) {
                let (frozen, before) = (table.clone(), model.clone());
                let found = table.find((key, 0).hash(), |item| item.0 == key);
                prop_assert_eq!(found.map(|slot| table.get(slot).1), model.get(&key).copied());
                if action == 0 {
                    while !table.sweep(now + lifetime, &mut 2, |item| item.1 > now + lifetime) {}
                    model.retain(|_, expiry| *expiry > now + lifetime);
                    prop_assert!(table.buckets.len() <= (4 * model.len() / 3).max(1));
                } else if found.is_none() {
                    let slot = table.insert((key, now + lifetime));
                    prop_assert_eq!(table.get(slot).0, key);
                    model.insert(key, now + lifetime);
                }
                prop_assert!(contents(&table) == model && contents(&frozen) == before && table.len() == model.len());
                prop_assert_eq!(table.due_ms(), model.values().copied().min().unwrap_or(u64::MAX));
            }
        }
    }
}
