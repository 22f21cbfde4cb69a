//! Numbers the keys that a queue's stock listeners have, so that each listener needs only one bit for a key.

use std::ops::Range;
use std::rc::Rc;

use hashbrown::HashTable;
use rustc_hash::FxHashMap;
use tickspool_wire::{Properties, Value};

use crate::id::Sequence;
use crate::key::Key;
use crate::record::batch::Batch;
use crate::store::last_values::is_delete;

#[derive(Default)]
pub(super) struct KeyTable {
    entries: Vec<Entry>,
    numbers: HashTable<u32>,
    /// The entries to use again, whose buffers spare a new key an allocation.
    free: Vec<u32>,
    /// The entries that may have no holder. They keep their numbers until the round ends, since `changes` may name them.
    unheld: Vec<u32>,
    /// What the batches of this round do, worked out once for all listeners.
    changes: Vec<Change>,
    batches: FxHashMap<Sequence, Range<usize>>,
}

/// What one message does to the key with this number.
#[derive(Clone, Copy)]
pub(super) struct Change {
    pub(super) number: u32,
    pub(super) is_delete: bool,
}

/// A key as a property, with the type that it was first seen in.
struct Entry {
    name: Rc<str>,
    /// The bytes of a string or binary value are in `text`.
    value: Value<'static>,
    text: Vec<u8>,
    hash: u64,
    holders: u32,
}

impl Entry {
    fn value(&self) -> Value<'_> {
        match self.value {
            Value::String(_) => Value::String(&self.text),
            Value::Binary(_) => Value::Binary(&self.text),
            number => number,
        }
    }
}

impl KeyTable {
    /// `None` if these properties lack the key, which is the property `name`.
    pub(super) fn change_of(&mut self, properties: &Properties<'_>, name: &Rc<str>) -> Option<Change> {
        Some(Change { number: self.number_of(name, properties.get(&**name)?), is_delete: is_delete(properties) })
    }

    /// The places of a batch's changes, each of which [`change_at`](Self::change_at) gives until the round ends.
    pub(super) fn changes_of(&mut self, batch: &Batch<'_>, name: &Rc<str>) -> Range<usize> {
        let (first, start) = (batch.sequences().start, self.changes.len());
        if let Some(places) = self.batches.get(&first) {
            return places.clone();
        }
        for message in batch.messages() {
            let change = self.change_of(&message.properties(), name);
            self.changes.extend(change);
        }
        self.batches.insert(first, start..self.changes.len());
        start..self.changes.len()
    }

    pub(super) fn change_at(&self, place: usize) -> Change {
        self.changes[place]
    }

    pub(super) fn property(&self, number: u32) -> (&str, Value<'_>) {
        let entry = &self.entries[number as usize];
        (&entry.name, entry.value())
    }

    pub(super) fn hold(&mut self, number: u32) {
        self.entries[number as usize].holders += 1;
    }

    pub(super) fn release(&mut self, number: u32) {
        let holders = &mut self.entries[number as usize].holders;
        *holders -= 1;
        self.unheld.extend((*holders == 0).then_some(number));
    }

    /// Forgets the keys that no listener has.
    #[inline]
    pub(super) fn end_round(&mut self) {
        self.changes.clear();
        self.batches.clear();
        while let Some(number) = self.unheld.pop() {
            let Entry { hash, holders: 0, .. } = self.entries[number as usize] else { continue };
            if let Ok(entry) = self.numbers.find_entry(hash, |&other| other == number) {
                self.free.push(entry.remove().0);
            }
        }
    }

    /// Frees the buffers, if no listener has a key.
    pub(super) fn release_memory(&mut self) {
        self.end_round();
        if self.numbers.is_empty() {
            *self = Self::default();
        }
    }

    fn number_of(&mut self, name: &Rc<str>, value: Value<'_>) -> u32 {
        let key = Key::from(value);
        let hash = key.stable_hash();
        let is_same = |&number: &u32| {
            let entry = &self.entries[number as usize];
            entry.hash == hash && entry.name == *name && *Key::from(entry.value()) == *key
        };
        if let Some(&number) = self.numbers.find(hash, is_same) {
            return number;
        }
        let (value, bytes): (_, &[u8]) = match value {
            Value::String(bytes) => (Value::String(&[]), bytes),
            Value::Binary(bytes) => (Value::Binary(&[]), bytes),
            Value::Bool(value) => (Value::Bool(value), &[]),
            Value::Char(value) => (Value::Char(value), &[]),
            Value::Short(value) => (Value::Short(value), &[]),
            Value::Int32(value) => (Value::Int32(value), &[]),
            Value::Int64(value) => (Value::Int64(value), &[]),
            Value::Decimal(value) => (Value::Decimal(value), &[]),
        };
        let number = self.free.pop().unwrap_or_else(|| {
            self.entries.push(Entry { name: Rc::clone(name), value, text: Vec::new(), hash, holders: 0 });
            self.entries.len() as u32 - 1
        });
        let entry = &mut self.entries[number as usize];
        (entry.name, entry.value, entry.hash) = (Rc::clone(name), value, hash);
        bytes.clone_into(&mut entry.text);
        self.numbers.insert_unique(hash, number, |&number| self.entries[number as usize].hash);
        self.unheld.push(number);
        number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_come_and_go_take_no_more_room_than_those_that_are_held() {
        let (mut table, name) = (KeyTable::default(), Rc::from("order"));
        let kept = table.number_of(&name, Value::Int32(7));
        table.hold(kept);
        for order in 0..1000 {
            let text = order.to_string();
            let number = table.number_of(&name, Value::from(&*text));
            for _ in 0..2 {
                table.hold(number);
                table.release(number);
            }
            assert_eq!(table.property(number), ("order", Value::from(&*text)));
            table.end_round();
        }
        assert_eq!((table.entries.len(), table.number_of(&name, Value::Int64(7))), (2, kept));
        assert_ne!(table.number_of(&Rc::from("sym"), Value::Int32(7)), kept);
        table.release(kept);
        table.release_memory();
        assert_eq!(table.entries.capacity(), 0);
    }
}
