//! The keys that one stock listener has been sent and not told to drop.
//!
//! A stock SDK takes no marks, so it cannot be told that a new snapshot replaces all that it has. It is sent a delete for
//! each of its keys that the snapshot lacks.

use std::cell::RefCell;
use std::rc::Rc;

use tickspool_wire::{DELETE_PROPERTY, PropertyStyle, Value, write_properties};

use super::key_table::{Change, KeyTable};
use crate::record::batch::{Batch, Message};

pub(super) struct SentKeys {
    table: Rc<RefCell<KeyTable>>,
    /// The property that is the key.
    name: Rc<str>,
    /// A bit for each number in the table.
    sent: Vec<u64>,
    /// Those of `sent` that have not been found in the new snapshot.
    stale: Vec<u64>,
}

impl SentKeys {
    pub(super) fn new(table: &Rc<RefCell<KeyTable>>, name: &str) -> Self {
        Self { table: Rc::clone(table), name: name.into(), sent: Vec::new(), stale: Vec::new() }
    }

    /// The listener is being sent this message.
    #[inline(never)]
    pub(super) fn note(&mut self, message: &Message<'_>, has_left: bool) {
        let mut table = self.table.borrow_mut();
        if let Some(change) = table.change_of(&message.properties(), &self.name) {
            apply(&mut self.sent, Change { is_delete: change.is_delete || has_left, ..change }, &mut table);
        }
    }

    /// The listener is being sent all of this batch.
    #[inline(never)]
    pub(super) fn note_batch(&mut self, batch: &Batch<'_>) {
        let mut table = self.table.borrow_mut();
        for place in table.changes_of(batch, &self.name) {
            apply(&mut self.sent, table.change_at(place), &mut table);
        }
    }

    /// The listener may have the key of this value from an earlier leader.
    pub(super) fn assume(&mut self, value: &Message<'_>) {
        self.note(value, false);
    }

    /// A snapshot begins whose key is the property `name`. Each key is stale until it is [kept](Self::keep).
    pub(super) fn mark_all_stale(&mut self, name: &str) {
        self.name = name.into();
        self.stale.clone_from(&self.sent);
    }

    pub(super) fn has_stale(&mut self) -> bool {
        while self.stale.pop_if(|word| *word == 0).is_some() {}
        !self.stale.is_empty()
    }

    /// The new snapshot has this value for the listener.
    pub(super) fn keep(&mut self, value: &Message<'_>) {
        let change = self.table.borrow_mut().change_of(&value.properties(), &self.name);
        let Some((word, bit)) = change.map(|change| place_of(change.number)) else { return };
        self.stale.get_mut(word).into_iter().for_each(|word| *word &= !bit);
    }

    /// Drops a stale key, of which there must be one, and appends the properties of its delete to `out`.
    pub(super) fn delete_stale(&mut self, out: &mut Vec<u8>) {
        let word = self.stale.len() - 1;
        let number = word as u32 * u64::BITS + self.stale[word].trailing_zeros();
        self.stale[word] &= !place_of(number).1;
        let mut table = self.table.borrow_mut();
        let key = table.property(number);
        let delete = Some((DELETE_PROPERTY, Value::Bool(true))).filter(|delete| delete.0 != key.0);
        write_properties(out, PropertyStyle::New, std::iter::once(key).chain(delete))
            .expect("the key was a valid property, and is short");
        apply(&mut self.sent, Change { number, is_delete: true }, &mut table);
    }
}

impl Drop for SentKeys {
    fn drop(&mut self) {
        let mut table = self.table.borrow_mut();
        for (word, &bits) in (0..).zip(&self.sent).filter(|&(_, &bits)| bits != 0) {
            (0..u64::BITS).filter(|bit| bits >> bit & 1 == 1).for_each(|bit| table.release(word * u64::BITS + bit));
        }
    }
}

#[inline]
fn apply(sent: &mut Vec<u64>, Change { number, is_delete }: Change, table: &mut KeyTable) {
    let (word, bit) = place_of(number);
    let was_sent = sent.get(word).is_some_and(|word| word & bit != 0);
    if was_sent && is_delete {
        sent[word] &= !bit;
        table.release(number);
    } else if !was_sent && !is_delete {
        sent.resize(sent.len().max(word + 1), 0);
        sent[word] |= bit;
        table.hold(number);
    }
}

/// The word and the bit that stand for a key's number.
#[inline]
fn place_of(number: u32) -> (usize, u64) {
    ((number / u64::BITS) as usize, 1 << (number % u64::BITS))
}
