//! The newest message of each key of one queue.
//!
//! The values are in memory, in shared chunks. A reader's snapshot or a checkpoint takes a reference to each chunk, and
//! so has every value as of one sequence, whatever is posted while it is read.

use std::collections::BTreeSet;
use std::rc::Rc;

use bytes::{BufMut, BytesMut};
use hashbrown::HashTable;
use tickspool_wire::admin::Usage;
use tickspool_wire::{DELETE_PROPERTY, Format, Guid, Properties, Value};

use super::frames::{Step, step};
use crate::id::{Epoch, QueueId, Sequence, Timestamp};
use crate::key::{KEY_BYTES_MAX, Key};
use crate::record::batch::{Batch, Message};
use crate::record::codec::{Decoder, Malformed, framed};

pub(crate) const VALUES_SINCE: u32 = 126;
pub(crate) const VALUES: u32 = 127;

/// The most keys that have a last value in one queue.
pub const LAST_VALUES_MAX: u64 = 1 << 22;
/// What a value takes in a checkpoint beside its properties and payload, rounded up.
pub(crate) const VALUE_OVERHEAD_BYTES: u64 = 56;

const CHUNK_SLOTS: usize = 64;
/// The index is this many tables, so that growing one is a short pause even among millions of keys.
const TABLES: usize = 128;
/// How many updates are looked up together.
const GROUP_UPDATES: usize = 16;
/// A checkpoint cuts the values into frames of this size, since one value may be almost as large as a slice may be.
pub(crate) const FRAME_BYTES: usize = 16 << 10;

type Chunk = Rc<Vec<Option<LastValue>>>;
/// A key's table, and its hash there.
type Address = (usize, u32);

#[derive(Clone, Debug)]
pub(crate) struct LastValue {
    pub(crate) sequence: Sequence,
    pub(crate) epoch: Epoch,
    pub(crate) arrival: Timestamp,
    guid: Guid,
    crc: u32,
    format: Format,
    key_bytes: u16,
    data_bytes: u32,
    /// The key, the data, and some room for the next value to be longer.
    buffer: Rc<[u8]>,
}

#[derive(Debug)]
pub(crate) struct LastValues {
    /// The values are those of the messages from here on.
    since: Sequence,
    /// No message from this one on has deleted a key. A checkpoint leaves it out, so it is `None` until the next batch.
    deletes_end: Option<Sequence>,
    chunks: Vec<Chunk>,
    free_slots: Vec<u32>,
    /// Each key's slot, with the part of its hash that the table needs to grow.
    tables: Vec<HashTable<(u32, u32)>>,
    usage: Usage,
    /// The front of a value whose rest is in a checkpoint's next frame.
    unrestored: Vec<u8>,
}

/// What one message does to its key.
#[derive(Clone, Copy)]
struct Update<'a> {
    message: Message<'a>,
    sequence: Sequence,
    key: Key<'a>,
    address: Address,
    is_delete: bool,
}

impl<'a> Update<'a> {
    #[inline]
    fn of(message: Message<'a>, sequence: Sequence, name: &str) -> Option<Self> {
        let properties = message.properties();
        let key = Key::of(&properties, name).filter(|key| key.len() <= KEY_BYTES_MAX)?;
        Some(Self { message, sequence, key, address: locate(&key), is_delete: is_delete(&properties) })
    }
}

/// The values at one moment.
pub(crate) struct FrozenValues {
    since: Sequence,
    chunks: Vec<Chunk>,
}

/// Whether a message with these properties removes its key.
#[inline]
pub(crate) fn is_delete(properties: &Properties<'_>) -> bool {
    properties.get(DELETE_PROPERTY) == Some(Value::Bool(true))
}

impl LastValue {
    #[inline]
    pub(crate) fn key(&self) -> &[u8] {
        &self.buffer[..self.key_bytes.into()]
    }

    #[inline]
    pub(crate) fn message(&self) -> Message<'_> {
        let data = &self.buffer[self.key_bytes.into()..][..self.data_bytes as usize];
        Message { guid: self.guid, format: self.format, crc: self.crc, data }
    }

    fn usage(&self) -> Usage {
        Usage { messages: 1, bytes: self.data_bytes.into() }
    }
}

impl LastValues {
    pub(crate) fn new(since: Sequence) -> Self {
        let (chunks, free_slots, tables, usage, unrestored) = Default::default();
        Self { since, deletes_end: Some(since), chunks, free_slots, tables, usage, unrestored }
    }

    pub(crate) fn since(&self) -> Sequence {
        self.since
    }

    /// No message from this one on has deleted a key, in a queue whose next message is `next`.
    pub(crate) fn deletes_end(&self, next: Sequence) -> Sequence {
        self.deletes_end.unwrap_or(next)
    }

    pub(crate) fn usage(&self) -> Usage {
        self.usage
    }

    /// The size of the key's value, if it has one.
    pub(crate) fn bytes_of(&self, key: &Key<'_>) -> Option<u64> {
        value_in(&self.chunks, self.slot_of(key, locate(key))?).map(|value| value.data_bytes.into())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &LastValue> {
        self.chunks.iter().flat_map(|chunk| chunk.iter().flatten())
    }

    pub(crate) fn freeze(&self) -> FrozenValues {
        FrozenValues { since: self.since, chunks: self.chunks.clone() }
    }

    /// Freezes the values of these keys alone, in the order that they have among all.
    pub(crate) fn freeze_only(&self, keys: &[Box<[u8]>]) -> FrozenValues {
        let slots = BTreeSet::from_iter(keys.iter().filter_map(|key| self.slot_of(key, locate(&Key::Text(key)))));
        let values = Vec::from_iter(slots.into_iter().map(|slot| value_in(&self.chunks, slot).cloned()));
        FrozenValues {
            since: self.since,
            chunks: values.chunks(CHUNK_SLOTS).map(|chunk| Rc::new(chunk.to_vec())).collect(),
        }
    }

    /// Takes in a batch of a domain whose key is the property `name`.
    pub(crate) fn update(&mut self, batch: &Batch<'_>, name: &str) {
        let stamp = batch.stamp();
        self.deletes_end.get_or_insert(stamp.first);
        let sequenced = batch.messages().zip((stamp.first.0..).map(Sequence));
        let mut updates = sequenced.filter_map(|(message, sequence)| Update::of(message, sequence, name)).peekable();
        let mut group = [None; GROUP_UPDATES];
        while updates.peek().is_some() {
            let count = group.iter_mut().zip(&mut updates).map(|(place, update)| *place = Some(update)).count();
            self.touch(&group[..count]);
            group[..count].iter().flatten().for_each(|update| self.apply(update, stamp.epoch, stamp.arrival));
        }
    }

    /// Makes `message`, which has this place in its queue, the value of its key.
    pub(crate) fn set(
        &mut self,
        message: &Message<'_>,
        (sequence, epoch, arrival): (Sequence, Epoch, Timestamp),
        name: &str,
    ) {
        Update::of(*message, sequence, name).iter().for_each(|update| self.apply(update, epoch, arrival));
    }

    /// Reads what these updates are about to change. Each has three cache misses that depend on one another, which is
    /// most of its cost. In these short loops the misses of different updates overlap.
    #[inline]
    fn touch(&self, group: &[Option<Update<'_>>]) {
        let mut slots = [None; GROUP_UPDATES];
        for (slot, &Update { address: (table, hash), .. }) in slots.iter_mut().zip(group.iter().flatten()) {
            *slot = self.tables.get(table).and_then(|table| table.find(spread(hash), |entry| entry.0 == hash));
        }
        let values = slots[..group.len()].iter().flatten().filter_map(|&&(_, slot)| value_in(&self.chunks, slot));
        let touch = |value: &LastValue| Rc::strong_count(&value.buffer) + usize::from(value.buffer[0]);
        std::hint::black_box(values.map(touch).sum::<usize>());
    }

    #[inline]
    fn apply(&mut self, update: &Update<'_>, epoch: Epoch, arrival: Timestamp) {
        let &Update { message, sequence, ref key, address, is_delete } = update;
        if is_delete {
            self.deletes_end = Some(sequence + 1);
            return self.remove_at(key, address);
        }
        let slot = self.slot_for(key, address);
        let old = slot_mut(&mut self.chunks, slot).take();
        old.iter().for_each(|old| self.usage -= old.usage());
        let length = key.len() + message.data.len();
        let is_reusable =
            |buffer: &Rc<[u8]>| Rc::strong_count(buffer) == 1 && (length..=2 * length + 64).contains(&buffer.len());
        let mut buffer = (old.map(|old| old.buffer).filter(is_reusable))
            .unwrap_or_else(|| std::iter::repeat_n(0, (length + length / 16).next_multiple_of(16)).collect());
        let (key_part, rest) = Rc::get_mut(&mut buffer).expect("it is new or unshared").split_at_mut(key.len());
        key_part.copy_from_slice(key);
        rest[..message.data.len()].copy_from_slice(message.data);

        let Message { guid, crc, format, data } = message;
        let (key_bytes, data_bytes) = (key.len() as u16, data.len() as u32);
        let value = LastValue { sequence, epoch, arrival, guid, crc, format, key_bytes, data_bytes, buffer };
        self.usage += value.usage();
        *slot_mut(&mut self.chunks, slot) = Some(value);
    }

    /// Gives every value another epoch.
    pub(crate) fn restamp(&mut self, epoch: Epoch) {
        self.chunks.iter_mut().flat_map(Rc::make_mut).flatten().for_each(|value| value.epoch = epoch);
    }

    #[inline]
    fn slot_of(&self, key: &[u8], (table, hash): Address) -> Option<u32> {
        self.tables.get(table)?.find(spread(hash), is_key(&self.chunks, hash, key)).map(|&(_, slot)| slot)
    }

    pub(crate) fn remove(&mut self, key: &Key<'_>) {
        self.remove_at(key, locate(key));
    }

    fn remove_at(&mut self, key: &[u8], (table, hash): Address) {
        let Some(table) = self.tables.get_mut(table) else { return };
        let Ok(entry) = table.find_entry(spread(hash), is_key(&self.chunks, hash, key)) else { return };
        let ((_, slot), _) = entry.remove();
        slot_mut(&mut self.chunks, slot).take().into_iter().for_each(|old| self.usage -= old.usage());
        self.free_slots.push(slot);
    }

    /// The key's slot. If it had none, the caller must fill the new one.
    #[inline]
    fn slot_for(&mut self, key: &[u8], (table, hash): Address) -> u32 {
        if let Some(slot) = self.slot_of(key, (table, hash)) {
            return slot;
        }
        self.tables.resize_with(TABLES, HashTable::new);
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            if self.chunks.last().is_none_or(|chunk| chunk.len() == CHUNK_SLOTS) {
                self.chunks.push(Rc::default());
            }
            let last = self.chunks.len() - 1;
            Rc::make_mut(&mut self.chunks[last]).push(None);
            (last * CHUNK_SLOTS + self.chunks[last].len() - 1) as u32
        });
        self.tables[table].insert_unique(spread(hash), (hash, slot), |&(hash, _)| spread(hash));
        slot
    }

    /// Adds a part of a checkpoint, in a domain whose key is the property `name`.
    pub(crate) fn restore(&mut self, kind: u32, from: &mut Decoder<'_>, name: &str) -> Result<(), Malformed> {
        if kind == VALUES_SINCE {
            (self.since, self.deletes_end) = (Sequence(from.u64()?), None);
            return Ok(());
        }
        let mut bytes = std::mem::take(&mut self.unrestored);
        bytes.extend_from_slice(from.rest());
        let mut rest = &bytes[..];
        while let Some((value, after)) = split_value(rest) {
            let (message, place) = decode_value(value)?;
            self.set(&message, place, name);
            rest = after;
        }
        bytes.drain(..bytes.len() - rest.len());
        self.unrestored = if bytes.is_empty() { Vec::new() } else { bytes };
        Ok(())
    }

    /// Gives up on a value whose rest is in a frame that is lost.
    pub(crate) fn drop_unrestored(&mut self) {
        self.unrestored = Vec::new();
    }
}

impl FrozenValues {
    /// The values from a slot on, each with its slot.
    #[inline]
    pub(crate) fn iter_from(&self, first: usize) -> impl Iterator<Item = (usize, &LastValue)> {
        let slots = self.chunks.iter().skip(first / CHUNK_SLOTS).flat_map(|chunk| chunk.iter());
        (first..).zip(slots.skip(first % CHUNK_SLOTS)).filter_map(|(slot, value)| Some((slot, value.as_ref()?)))
    }

    pub(super) fn into_steps(self, queue: QueueId) -> impl Iterator<Item = Step> {
        let head = [queue.0, self.since.0];
        let head = step(move |out| framed(out, VALUES_SINCE, |out| head.into_iter().for_each(|it| out.put_u64_le(it))));
        // Large values are a step each, so that no step copies more than one of them.
        let parts = self.chunks.into_iter().flat_map(|chunk| {
            let is_large = chunk.iter().flatten().any(|value| value.data_bytes as usize > FRAME_BYTES);
            let slots = if is_large { 1 } else { CHUNK_SLOTS };
            (0..chunk.len()).step_by(slots).map(move |first| (Rc::clone(&chunk), first, slots))
        });
        let values = parts.map(move |(chunk, first, slots)| {
            step(move |out| put_values(out, queue, chunk.iter().skip(first).take(slots).flatten()))
        });
        std::iter::once(head).chain(values)
    }
}

/// Whether a checkpoint's frame of values begins with a whole, intact value, and so not with the rest of an earlier one.
pub(crate) fn begins_with_value(piece: &[u8]) -> bool {
    let first = split_value(piece).and_then(|(value, _)| decode_value(value).ok());
    first.is_some_and(|(message, _)| !message.data.is_empty() && tickspool_wire::crc32c(message.data) == message.crc)
}

fn split_value(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(*length) as usize)
}

fn decode_value(value: &[u8]) -> Result<(Message<'_>, (Sequence, Epoch, Timestamp)), Malformed> {
    let mut from = Decoder::new(value);
    let place = (Sequence(from.u64()?), Epoch(from.u64()?), Timestamp(from.u64()?));
    let (guid, crc) = (Guid(from.array()?), from.u32()?);
    let format = Format::from_byte(from.u8()?).ok_or(Malformed("a last value in an unknown format"))?;
    Ok((Message { guid, format, crc, data: from.rest() }, place))
}

fn put_values<'a>(out: &mut BytesMut, queue: QueueId, values: impl Iterator<Item = &'a LastValue>) {
    let mut bytes = Vec::with_capacity(FRAME_BYTES);
    for value in values {
        bytes.put_u32_le(45 + value.data_bytes);
        [value.sequence.0, value.epoch.0, value.arrival.0].into_iter().for_each(|field| bytes.put_u64_le(field));
        bytes.put_slice(&value.guid.0);
        bytes.put_u32_le(value.crc);
        bytes.put_u8(value.format.to_byte());
        bytes.put_slice(value.message().data);
    }
    for piece in bytes.chunks(FRAME_BYTES) {
        framed(out, VALUES, |out| {
            out.put_u64_le(queue.0);
            out.put_slice(piece);
        });
    }
}

#[inline]
fn locate(key: &Key<'_>) -> Address {
    let hash = key.stable_hash();
    ((hash >> 32) as usize % TABLES, hash as u32)
}

/// The table takes some bits from each end of a hash.
#[inline]
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

#[inline]
fn is_key(chunks: &[Chunk], hash: u32, key: &[u8]) -> impl Fn(&(u32, u32)) -> bool {
    move |&(other, slot)| other == hash && value_in(chunks, slot).is_some_and(|value| value.key() == key)
}

#[inline]
fn value_in(chunks: &[Chunk], slot: u32) -> Option<&LastValue> {
    chunks[slot as usize / CHUNK_SLOTS][slot as usize % CHUNK_SLOTS].as_ref()
}

#[inline]
fn slot_mut(chunks: &mut [Chunk], slot: u32) -> &mut Option<LastValue> {
    &mut Rc::make_mut(&mut chunks[slot as usize / CHUNK_SLOTS])[slot as usize % CHUNK_SLOTS]
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use tickspool_wire::{PropertyStyle, write_properties};

    use super::*;
    use crate::record::codec::frames;

    fn contents(values: &FrozenValues) -> BTreeMap<Vec<u8>, (u64, Vec<u8>)> {
        values.iter_from(0).map(|(_, it)| (it.key().to_vec(), (it.sequence.0, it.message().data.to_vec()))).collect()
    }

    fn through_a_checkpoint(values: FrozenValues) -> LastValues {
        let (mut out, mut restored) = (BytesMut::new(), LastValues::new(Sequence(0)));
        values.into_steps(QueueId(1)).for_each(|step| step(&mut out));
        for (_, kind, mut body) in frames(&out).map(Result::unwrap) {
            assert_eq!(body.u64(), Ok(1));
            restored.restore(kind, &mut body, "sym").unwrap();
        }
        restored
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

        #[test]
        fn behaves_as_a_map_whose_frozen_copies_never_change(
            posts in prop::collection::vec((0..150u8, prop_oneof![20 => 1..300usize, 1 => 15_000..40_000usize], 0..5u8), 0..400),
        ) {
            let (mut values, mut model, mut frozen) = (LastValues::new(Sequence::FIRST), BTreeMap::new(), Vec::new());
            for ((key, size, action), sequence) in posts.into_iter().zip(1..) {
                let (key, mut data) = (key.to_string(), Vec::new());
                let properties = [("sym", Value::from(&*key)), (DELETE_PROPERTY, Value::Bool(action == 0))];
                let style = write_properties(&mut data, PropertyStyle::New, properties).unwrap();
                data.resize(data.len() + size, sequence as u8);
                let message = Message { guid: Guid::ZERO, format: Format { style, ..Format::PLAIN }, crc: 0, data: &data };
                values.set(&message, (Sequence(sequence), Epoch(2), Timestamp(3)), "sym");
                match action {
                    0 => model.remove(key.as_bytes()),
                    _ => model.insert(key.into_bytes(), (sequence, data)),
                };
                frozen.extend((sequence % 50 == 0).then(|| (values.freeze(), model.clone())));
            }
            let bytes = model.values().map(|(_, data)| data.len() as u64).sum();
            prop_assert_eq!(values.usage(), Usage { messages: model.len() as u64, bytes });
            for (values, model) in frozen {
                prop_assert_eq!(&contents(&values), &model);
                prop_assert_eq!(contents(&through_a_checkpoint(values).freeze()), model);
            }
        }
    }
}
