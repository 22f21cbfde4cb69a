//! The slots that keys are hashed to, so that order by key needs the same memory for any number of keys.

use bytes::{BufMut, BytesMut};

use crate::key::Key;

/// How many slots there are. The log names slots, so this is part of the disk format.
pub(crate) const KEY_SLOTS: usize = 1024;
const WORD_BITS: usize = u64::BITS as usize;

/// A number below [`KEY_SLOTS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct KeySlot(u16);

impl KeySlot {
    /// Messages without a key all have the first slot.
    #[inline]
    pub(crate) fn of(key: Option<Key<'_>>) -> Self {
        Self(key.map_or(0, |key| key.stable_hash() % KEY_SLOTS as u64) as u16)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// A set of slots, with a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct KeySlots([u64; KEY_SLOTS / WORD_BITS]);

impl KeySlots {
    pub(crate) const ALL: Self = Self([u64::MAX; _]);
    /// The length of the stored form.
    pub(crate) const BYTES: usize = KEY_SLOTS / 8;

    pub(crate) fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        Self(std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word])))
    }

    pub(crate) fn encode(&self, out: &mut BytesMut) {
        self.0.iter().for_each(|&word| out.put_u64_le(word));
    }

    #[inline]
    pub(crate) fn contains(&self, slot: KeySlot) -> bool {
        self.0[slot.index() / WORD_BITS] >> (slot.index() % WORD_BITS) & 1 == 1
    }

    #[inline]
    pub(crate) fn insert(&mut self, slot: KeySlot) {
        self.0[slot.index() / WORD_BITS] |= 1 << (slot.index() % WORD_BITS);
    }

    pub(crate) fn insert_all(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(word, other)| *word |= other);
    }

    pub(crate) fn remove_all(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(word, other)| *word &= !other);
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = KeySlot> + use<> {
        self.0.into_iter().enumerate().flat_map(|(index, mut word)| {
            std::iter::from_fn(move || {
                let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
                word &= word - 1;
                Some(KeySlot((index * WORD_BITS + bit) as u16))
            })
        })
    }
}

impl FromIterator<KeySlot> for KeySlots {
    fn from_iter<Slots: IntoIterator<Item = KeySlot>>(slots: Slots) -> Self {
        let mut set = Self::default();
        slots.into_iter().for_each(|slot| set.insert(slot));
        set
    }
}
