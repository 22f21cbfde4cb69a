//! The retained batches that one reader has asked the disk for, or has got and not yet passed.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use crate::dispatch::loader::ReplayBudget;
use crate::id::{QueueId, Sequence};
use crate::record::batch::Batch;
use crate::request::{BatchAddress, Output};
use crate::store::archive::Archive;
use crate::store::payloads::Payloads;

/// How far one reader reads ahead. O_DIRECT does none for us.
const AHEAD_BYTES_MAX: u64 = 1 << 20;
/// The same for all the readers of a partition. Past half of it, each gets only what it needs next.
const BUDGET_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub(super) struct ReadAhead {
    stretches: VecDeque<Stretch>,
    cost: u64,
}

struct Stretch {
    address: BatchAddress,
    end: Sequence,
    /// `None` while they are being read.
    batches: Option<Bytes>,
    /// Where the batch that the reader has reached begins.
    offset: usize,
    budget: ReplayBudget,
}

impl Stretch {
    fn cost(&self) -> u64 {
        Payloads::read_cost(self.address.length)
    }
}

impl Drop for Stretch {
    fn drop(&mut self) {
        self.budget.update(|used| used - self.cost());
    }
}

impl ReadAhead {
    pub(super) fn is_empty(&self) -> bool {
        self.stretches.is_empty()
    }

    /// Whether the message is here or on its way.
    pub(super) fn covers(&self, sequence: Sequence) -> bool {
        self.stretches.iter().any(|stretch| (stretch.address.first..stretch.end).contains(&sequence))
    }

    /// Asks for more of `wanted`, as far as the limits allow.
    pub(super) fn fill(
        &mut self,
        wanted: Range<Sequence>,
        (queue, archive): (QueueId, &Archive),
        budget: &ReplayBudget,
        outputs: &mut VecDeque<Output>,
    ) {
        let mut next = self.stretches.back().map_or(wanted.start, |last| last.end.max(wanted.start));
        if next >= wanted.end || self.cost > AHEAD_BYTES_MAX * 3 / 4 {
            return;
        }
        for extent in archive.extents_from(next) {
            let budget_max = if self.is_empty() { BUDGET_BYTES } else { BUDGET_BYTES / 2 };
            if next >= wanted.end || extent.first > next || self.cost >= AHEAD_BYTES_MAX || budget.get() >= budget_max {
                break;
            }
            next = extent.end();
            let stretch =
                Stretch { address: extent.address(queue), end: next, batches: None, offset: 0, budget: budget.clone() };
            budget.update(|used| used + stretch.cost());
            self.cost += stretch.cost();
            outputs.push_back(Output::Load(stretch.address));
            self.stretches.push_back(stretch);
        }
    }

    /// Takes the batches that were read from `address`, if it waits for them.
    pub(super) fn loaded(&mut self, address: BatchAddress, batches: &Bytes) {
        let waiting = self.stretches.iter_mut().find(|it| it.batches.is_none() && it.address == address);
        waiting.into_iter().for_each(|stretch| stretch.batches = Some(batches.clone()));
    }

    /// Drops the stretches that end before `sequence`.
    #[inline]
    pub(super) fn pass(&mut self, sequence: Sequence) {
        while let Some(passed) = self.stretches.pop_front_if(|stretch| stretch.end <= sequence) {
            self.cost -= passed.cost();
        }
    }

    /// The batch with this message, and the buffer that it is in. All before it must have been [passed](Self::pass).
    #[inline]
    pub(super) fn batch_of(&mut self, sequence: Sequence) -> Option<(Batch<'_>, &Bytes)> {
        let Stretch { batches, offset, .. } = self.stretches.front_mut().filter(|it| it.address.first <= sequence)?;
        let batches = batches.as_ref()?;
        loop {
            let batch = Batch::first_of(&batches[*offset..]).expect("the batches were checked when they were read");
            if sequence < batch.sequences().end {
                return Some((batch, batches));
            }
            *offset += batch.bytes().len();
        }
    }
}
