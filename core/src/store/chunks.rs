//! A sorted sequence that a checkpoint can freeze without copying it.
//!
//! Items lie in shared chunks. A clone takes a reference to each chunk, and whichever side then changes one copies
//! that chunk alone. Growing never moves more than a chunk either, so no turn of a shard pays for a long backlog.

use std::collections::VecDeque;
use std::rc::Rc;

pub(crate) type Chunk<T> = Rc<VecDeque<T>>;

/// Items in rising order, about `N` to a chunk. No chunk is empty unless it is the only one.
#[derive(Clone, Debug)]
pub(crate) struct Chunks<T, const N: usize> {
    chunks: VecDeque<Chunk<T>>,
    len: usize,
}

/// Where an item is, or would go. Any change to the sequence outdates it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    chunk: usize,
    item: usize,
}

impl<T, const N: usize> Default for Chunks<T, N> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), len: 0 }
    }
}

impl<T: Clone, const N: usize> Chunks<T, N> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn first(&self) -> Option<&T> {
        self.chunks.front()?.front()
    }

    #[inline]
    pub(crate) fn last(&self) -> Option<&T> {
        self.chunks.back()?.back()
    }

    #[inline]
    pub(crate) fn last_mut(&mut self) -> Option<&mut T> {
        Rc::make_mut(self.chunks.back_mut()?).back_mut()
    }

    #[inline]
    pub(crate) fn push(&mut self, item: T) {
        match self.chunks.back_mut() {
            Some(chunk) if chunk.len() < N => Rc::make_mut(chunk).push_back(item),
            last => {
                // Most sequences stay short, so only one that has filled a chunk gets a whole one at once.
                let mut chunk = VecDeque::with_capacity(if last.is_some() { N } else { 1 });
                chunk.push_back(item);
                self.chunks.push_back(Rc::new(chunk));
            }
        }
        self.len += 1;
    }

    /// The slot of the first item for which `is_before` is false.
    pub(crate) fn seek(&self, is_before: impl Fn(&T) -> bool) -> Slot {
        let chunk = self.chunks.partition_point(|chunk| chunk.back().is_none_or(&is_before));
        Slot { chunk, item: self.chunks.get(chunk).map_or(0, |chunk| chunk.partition_point(&is_before)) }
    }

    pub(crate) fn get(&self, slot: Slot) -> Option<&T> {
        self.chunks.get(slot.chunk)?.get(slot.item)
    }

    /// The item before the one in `slot`.
    pub(crate) fn before(&self, slot: Slot) -> Option<&T> {
        match slot.item.checked_sub(1) {
            Some(item) => self.get(Slot { item, ..slot }),
            None => self.chunks.get(slot.chunk.checked_sub(1)?)?.back(),
        }
    }

    pub(crate) fn get_mut(&mut self, slot: Slot) -> Option<&mut T> {
        Rc::make_mut(self.chunks.get_mut(slot.chunk)?).get_mut(slot.item)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.iter_from(Slot { chunk: 0, item: 0 })
    }

    pub(crate) fn iter_from(&self, slot: Slot) -> impl Iterator<Item = &T> {
        self.chunks.range(slot.chunk..).flat_map(|chunk| chunk.iter()).skip(slot.item)
    }

    pub(crate) fn insert(&mut self, slot: Slot, item: T) {
        let Some(chunk) = self.chunks.get_mut(slot.chunk) else { return self.push(item) };
        let chunk = Rc::make_mut(chunk);
        chunk.insert(slot.item, item);
        self.len += 1;
        if chunk.len() > N {
            let upper = chunk.split_off(N / 2);
            chunk.shrink_to_fit();
            self.chunks.insert(slot.chunk + 1, Rc::new(upper));
        }
    }

    pub(crate) fn remove(&mut self, slot: Slot) -> Option<T> {
        let is_only_chunk = self.chunks.len() == 1;
        let chunk = Rc::make_mut(self.chunks.get_mut(slot.chunk)?);
        let item = chunk.remove(slot.item)?;
        self.len -= 1;
        if chunk.is_empty() && !is_only_chunk {
            self.chunks.remove(slot.chunk);
        } else if !is_only_chunk && chunk.len() * 4 < chunk.capacity() {
            // A few old items that outlive their neighbours must not keep a whole chunk each.
            chunk.shrink_to_fit();
        }
        Some(item)
    }

    /// Drops the first `count` items, or all that there are.
    pub(crate) fn drop_first(&mut self, count: usize) {
        let mut left = count.min(self.len);
        self.len -= left;
        while left > 0 {
            let chunk = &mut self.chunks[0];
            if chunk.len() > left {
                Rc::make_mut(chunk).drain(..left);
                return;
            }
            left -= chunk.len();
            self.chunks.pop_front();
        }
    }

    pub(crate) fn into_chunks(self) -> impl Iterator<Item = Chunk<T>> + use<T, N> {
        self.chunks.into_iter().filter(|chunk| !chunk.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn behaves_as_a_sorted_vector_and_leaves_clones_alone(steps in prop::collection::vec((0..4u8, 0..60u32), 0..200)) {
            let (mut chunks, mut model) = (Chunks::<u32, 4>::default(), Vec::new());
            for (action, key) in steps {
                let (frozen, before) = (chunks.clone(), model.clone());
                let (slot, index) = (chunks.seek(|&item| item < key), model.partition_point(|&item| item < key));
                prop_assert!(chunks.iter_from(slot).eq(&model[index..]));
                prop_assert_eq!(chunks.before(slot), model[..index].last());
                match action {
                    0 => prop_assert_eq!(chunks.remove(slot), (index < model.len()).then(|| model.remove(index))),
                    1 if key < 8 => {
                        chunks.drop_first(key as usize);
                        model.drain(..model.len().min(key as usize));
                    }
                    _ => {
                        chunks.insert(slot, key);
                        model.insert(index, key);
                    }
                }
                prop_assert!(chunks.iter().eq(&model) && frozen.iter().eq(&before));
                prop_assert_eq!((chunks.len(), chunks.first(), chunks.last()), (model.len(), model.first(), model.last()));
            }
        }
    }
}
