//! What a conflating reader is owed: one message for each key, in the order in which the keys began to wait.
//!
//! A newer message takes the place of the one that waits, so a busy key neither starves the others nor is starved.

use std::collections::VecDeque;

use hashbrown::HashTable;
use tickspool_wire::FeedFlags;

use super::output::Posted;
use crate::id::Sequence;
use crate::key::Key;
use crate::record::batch::Message;

/// Past this the reader takes in no more, and is behind in the log like any other.
const BYTES_MAX: usize = 64 << 20;
/// A larger buffer is freed rather than used again.
const SPARE_BYTES_MAX: usize = 4 << 10;

#[derive(Default)]
pub(super) struct Line {
    waiting: VecDeque<Waiting>,
    /// How many have left the front. Added to an index into `waiting`, it gives a ticket that stays valid.
    served: u64,
    /// The hash and ticket of each key that waits.
    tickets: HashTable<(u64, u64)>,
    bytes: usize,
    spare_buffers: Vec<Vec<u8>>,
}

struct Waiting {
    /// The first message that has had this place. The reader has been given all that it wants before that.
    since: Sequence,
    /// The key's hash and length. A message without a key is never replaced.
    key: Option<(u64, usize)>,
    /// Without its data.
    posted: Posted<'static>,
    has_left: bool,
    /// The key, and then the data.
    buffer: Vec<u8>,
}

impl Line {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.bytes >= BYTES_MAX
    }

    pub(super) fn oldest(&self) -> Option<Sequence> {
        self.waiting.front().map(|waiting| waiting.since)
    }

    pub(super) fn put(&mut self, posted: &Posted<'_>, key: Option<Key<'_>>, has_left: bool) {
        let (hash, key_bytes) = (key.map(|key| key.stable_hash()), key.as_deref().unwrap_or_default());
        let is_same = |&(other, ticket): &(u64, u64)| {
            let waiting = &self.waiting[(ticket - self.served) as usize];
            waiting.key == Some((other, key_bytes.len())) && waiting.buffer.starts_with(key_bytes)
        };
        let ticket = hash.and_then(|hash| self.tickets.find(hash, is_same)).map(|&(_, ticket)| ticket);
        let (message, &Posted { sequence, epoch, arrival, .. }) = (Message { data: &[], ..posted.message }, posted);
        let without_data = Posted { message, buffer: None, sequence, epoch, arrival };
        let index = ticket.map_or(self.waiting.len(), |ticket| (ticket - self.served) as usize);
        if ticket.is_none() {
            if let Some(hash) = hash {
                self.tickets.insert_unique(hash, (hash, self.served + index as u64), |&(hash, _)| hash);
            }
            let (key, buffer) =
                (hash.map(|hash| (hash, key_bytes.len())), self.spare_buffers.pop().unwrap_or_default());
            self.bytes += size_of::<Waiting>() + buffer.capacity();
            self.waiting.push_back(Waiting { since: sequence, key, posted: without_data, has_left, buffer });
        }
        let waiting = &mut self.waiting[index];
        (waiting.posted, waiting.has_left) = (without_data, has_left);
        self.bytes -= waiting.buffer.capacity();
        waiting.buffer.clear();
        waiting.buffer.reserve_exact(key_bytes.len() + posted.message.data.len());
        waiting.buffer.extend_from_slice(key_bytes);
        waiting.buffer.extend_from_slice(posted.message.data);
        self.bytes += waiting.buffer.capacity();
    }

    /// Hands the first in line to `take`. A message without a key stands for no other, so it is in sequence, and a
    /// reader that resumes after it does not get it again.
    pub(super) fn pop(&mut self, take: impl FnOnce(&Posted<'_>, FeedFlags)) {
        let Some(Waiting { key, posted, has_left, buffer, .. }) = self.waiting.pop_front() else { return };
        if let Some((hash, _)) = key
            && let Ok(entry) = self.tickets.find_entry(hash, |&(_, ticket)| ticket == self.served)
        {
            entry.remove();
        }
        self.served += 1;
        self.bytes -= size_of::<Waiting>() + buffer.capacity();
        let data = &buffer[key.map_or(0, |(_, length)| length)..];
        let flags = FeedFlags { is_snapshot: false, is_conflated: key.is_some(), has_left };
        take(&Posted { message: Message { data, ..posted.message }, ..posted }, flags);
        self.spare_buffers.extend(Some(buffer).filter(|buffer| buffer.capacity() <= SPARE_BYTES_MAX));
    }

    /// Frees what a long wait left behind.
    pub(super) fn release_memory(&mut self) {
        self.spare_buffers = Vec::new();
        if self.is_empty() {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use tickspool_wire::{Format, Guid};

    use super::*;
    use crate::id::{Epoch, Timestamp};

    #[test]
    fn a_newer_value_keeps_the_place_of_the_older_and_one_without_a_key_is_never_replaced() {
        let mut line = Line::default();
        let mut taken = Vec::new();
        for (sequence, step) in (1..).zip(["a1", "b1", "-1", "a2", "-2", "", "a3", "b2", "", "", "", ""]) {
            let message = Message { guid: Guid::ZERO, format: Format::PLAIN, crc: 0, data: step.as_bytes() };
            let posted =
                Posted { message, buffer: None, sequence: Sequence(sequence), epoch: Epoch(2), arrival: Timestamp(0) };
            match step.get(..1) {
                Some(key) => line.put(&posted, (key != "-").then_some(Key::Text(key.as_bytes())), false),
                None => line.pop(|posted, _| taken.push(String::from_utf8(posted.message.data.to_vec()).unwrap())),
            }
        }
        assert_eq!((taken, line.bytes), (["a2", "b2", "-1", "-2", "a3"].map(str::to_owned).to_vec(), 0));
    }
}
