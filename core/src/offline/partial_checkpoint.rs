//! Reads what is left of a checkpoint that may have lost slices.

use std::collections::BTreeSet;

use super::partial_feeds::PartialFeeds;
use crate::id::QueueId;
use crate::record::codec::{Malformed, frames};
use crate::store::{Store, StoreLimits};

/// One checkpoint, of which slices may be missing.
#[derive(Debug)]
pub struct PartialCheckpoint {
    pub(super) store: Store,
    pub(super) index: u64,
    /// Queues whose lists of pending messages may have run on into a missing slice.
    pub(super) cut_short: BTreeSet<QueueId>,
    pub(super) feeds: PartialFeeds,
    next_slice: u64,
    has_gap: bool,
    has_ended: bool,
}

impl PartialCheckpoint {
    /// The checkpoint of the log up to `index`, with none of its slices yet.
    pub fn new(index: u64, limits: StoreLimits) -> Self {
        let (store, cut_short) = (Store::new(limits), BTreeSet::new());
        Self {
            store,
            index,
            cut_short,
            feeds: PartialFeeds::default(),
            next_slice: 0,
            has_gap: false,
            has_ended: false,
        }
    }

    /// The last log entry that it includes.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// Whether the slice `number` of the checkpoint at `index` can be a further part of this one.
    pub fn goes_on_with(&self, index: u64, number: u64) -> bool {
        !self.has_ended && index == self.index && number >= self.next_slice
    }

    /// Adds an intact slice.
    ///
    /// # Errors
    /// Nothing is missing before the slice, and yet this build cannot read it.
    pub fn add(&mut self, number: u64, slice: &[u8]) -> Result<(), Malformed> {
        self.skip_to(number);
        self.next_slice += 1;
        for frame in frames(slice) {
            let outcome = frame.and_then(|(span, kind, body)| match self.feeds.take(kind, body)? {
                true => Ok(()),
                false => self.store.restore(&slice[span]),
            });
            // After a gap, a frame may belong to a domain or queue in a missing slice.
            outcome.or_else(|cause| if self.has_gap { Ok(()) } else { Err(cause) })?;
        }
        Ok(())
    }

    /// The checkpoint had this many slices.
    pub fn end(&mut self, slice_count: u64) {
        self.skip_to(slice_count);
        self.has_ended = true;
    }

    /// Whether it has every slice.
    pub fn is_whole(&self) -> bool {
        self.has_ended && !self.has_gap
    }

    fn skip_to(&mut self, number: u64) {
        if std::mem::replace(&mut self.next_slice, number) != number {
            self.note_gap();
        }
    }

    /// No more slices are coming.
    pub(super) fn close(&mut self) {
        if !self.has_ended {
            self.note_gap();
        }
    }

    fn note_gap(&mut self) {
        self.has_gap = true;
        self.feeds.note_gap();
        // A queue's runs come after all else about it, so one run shows that the rest is there.
        let unfinished = self.store.queues.values().filter(|queue| queue.usage.messages > 0 && queue.runs.is_empty());
        self.cut_short.extend(unfinished.map(|queue| queue.id));
    }
}
