//! Remembers the term of each log index that a supersede could make the last one.

use std::collections::VecDeque;

/// The first index and the term of each run of entries, in order. Never empty.
#[derive(Debug)]
pub(crate) struct Terms(VecDeque<(u64, u64)>);

impl Terms {
    pub(crate) fn new(index: u64, term: u64) -> Self {
        Self(VecDeque::from([(index, term)]))
    }

    /// Notes an entry, which lies after the index given to `new` or `forget_before`.
    pub(crate) fn append(&mut self, index: u64, term: u64) {
        while self.0.pop_back_if(|(first, _)| *first >= index).is_some() {}
        if self.0.back().is_none_or(|(_, last)| *last != term) {
            self.0.push_back((index, term));
        }
    }

    pub(crate) fn of(&self, index: u64) -> u64 {
        self.0.iter().rev().find(|(first, _)| *first <= index).expect("the index has not been forgotten").1
    }

    pub(crate) fn forget_before(&mut self, index: u64) {
        while self.0.get(1).is_some_and(|(first, _)| *first <= index) {
            self.0.pop_front();
        }
    }
}
