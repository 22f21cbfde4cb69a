//! Sets of messages, as ranges. A consumer that gets every message needs one range, however many it holds.

use std::ops::Range;

use rangemap::RangeSet;

use crate::{Error, Message, Position};

/// An epoch and a sequence as one number, in which consecutive messages are consecutive.
pub(super) type Key = u128;

pub(super) fn run(Position { epoch, sequence }: Position, count: u32) -> Range<Key> {
    let first = Key::from(epoch) << 64 | Key::from(sequence);
    first..first.saturating_add(count.into())
}

pub(super) fn only(key: Key) -> Range<Key> {
    key..key.saturating_add(1)
}

pub(super) fn key_of(message: &Message) -> Result<Key, Error> {
    message.position().map(|position| run(position, 1).start).ok_or(Error::Unsupported("SEQUENCE"))
}

pub(super) fn position_of(key: Key) -> Position {
    Position { epoch: (key >> 64) as u64, sequence: key as u64 }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Positions {
    ranges: RangeSet<Key>,
    len: usize,
}

impl Positions {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn contains(&self, key: Key) -> bool {
        self.ranges.contains(&key)
    }

    pub(super) fn last(&self) -> Option<Key> {
        self.ranges.last().map(|range| range.end - 1)
    }

    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<Key>> {
        self.ranges.iter().cloned()
    }

    /// The parts of `range` that are in the set.
    pub(super) fn within(&self, range: Range<Key>) -> impl Iterator<Item = Range<Key>> {
        self.ranges.overlapping(range.clone()).map(move |found| found.start.max(range.start)..found.end.min(range.end))
    }

    pub(super) fn insert(&mut self, range: Range<Key>) {
        if !range.is_empty() {
            self.len += (range.end - range.start) as usize - self.count(&range);
            self.ranges.insert(range);
        }
    }

    pub(super) fn remove(&mut self, range: Range<Key>) {
        if !range.is_empty() {
            self.len -= self.count(&range);
            self.ranges.remove(range);
        }
    }

    fn count(&self, range: &Range<Key>) -> usize {
        self.within(range.clone()).map(|part| (part.end - part.start) as usize).sum()
    }
}
