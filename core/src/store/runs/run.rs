//! The index entry for one stored batch.

use std::ops::Range;
use std::rc::Rc;

use crate::id::{Place, QueueId, Sequence, Timestamp};
use crate::record::batch::{Batch, HEADER_BYTES, MESSAGE_HEADER_BYTES};
use crate::request::BatchAddress;

/// Consecutive messages that lie together, at least one of which is still wanted.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Run {
    pub(crate) first: Sequence,
    pub(crate) arrival: Timestamp,
    /// Zero in an in-memory queue, and until the journal has taken the batch.
    pub(crate) place: Place,
    /// The length of the batch's record.
    pub(crate) length: u32,
    pub(crate) count: u16,
    pub(crate) live: u16,
    pub(crate) sizes: Sizes,
}

const _: () = assert!(size_of::<Run>() == 48);

/// What each message costs against a quota. With these at hand, freeing a message never needs the disk.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Sizes {
    Same(u32),
    Each(Rc<[u32]>),
}

impl Run {
    pub(crate) fn of(batch: &Batch<'_>) -> Self {
        let sizes = batch.messages().map(|message| message.data.len() as u32);
        let first_size = sizes.clone().next().unwrap_or(0);
        let count = (batch.sequences().end - batch.sequences().start) as u16;
        let sizes = if sizes.clone().all(|size| size == first_size) {
            Sizes::Same(first_size)
        } else {
            // Counting over a range gives `collect` the exact length, and so one allocation.
            let mut sizes = sizes;
            Sizes::Each((0..count).map(|_| sizes.next().unwrap_or(0)).collect())
        };
        let stamp = batch.stamp();
        Self::new(stamp.first, stamp.arrival, count, sizes)
    }

    pub(crate) fn new(first: Sequence, arrival: Timestamp, count: u16, sizes: Sizes) -> Self {
        let mut run = Self { first, arrival, place: Place(0), length: 0, count, live: count, sizes };
        run.length = run.record_bytes(&run.sequences()) as u32;
        run
    }

    pub(crate) fn end(&self) -> Sequence {
        self.first + u64::from(self.count)
    }

    pub(crate) fn address(&self, queue: QueueId) -> BatchAddress {
        BatchAddress { queue, first: self.first, place: self.place, length: self.length, extent: None }
    }

    pub(crate) fn sequences(&self) -> Range<Sequence> {
        self.first..self.end()
    }

    /// The bytes of properties and payload in `part`, which must lie within the run.
    pub(crate) fn bytes(&self, part: &Range<Sequence>) -> u64 {
        let (from, to) = ((part.start - self.first) as usize, (part.end - self.first) as usize);
        match &self.sizes {
            Sizes::Same(size) => u64::from(*size) * (to - from) as u64,
            Sizes::Each(sizes) => sizes[from..to].iter().copied().map(u64::from).sum(),
        }
    }

    /// The length of a record that holds just `part`.
    pub(crate) fn record_bytes(&self, part: &Range<Sequence>) -> u64 {
        HEADER_BYTES as u64 + MESSAGE_HEADER_BYTES as u64 * (part.end - part.start) + self.bytes(part)
    }

    /// How many sizes it lists.
    pub(super) fn listed_sizes(&self) -> u64 {
        match &self.sizes {
            Sizes::Same(_) => 0,
            Sizes::Each(sizes) => sizes.len() as u64,
        }
    }
}
