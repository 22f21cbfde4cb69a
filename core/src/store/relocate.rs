//! The store's side of compaction: which batches are where, and moving what is left of one.
//!
//! Each replica has its own places, so nothing here touches the log.

use std::ops::Range;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};

use super::Store;
use super::queue::Queue;
use super::run::Run;
use crate::id::{Place, Sequence};
use crate::record;
use crate::record::batch::{Batch, BatchWriter, Stamp};
use crate::record::codec::Malformed;
use crate::request::BatchAddress;

/// Every batch in the journal at one moment, each with the bytes that it would take after [`Store::repack`].
#[derive(Clone)]
pub struct Census {
    queues: Vec<Rc<Queue>>,
    /// The rest of the last queue's runs, a few at a time, last first.
    ahead: Vec<(BatchAddress, u64)>,
    next: Sequence,
}

impl Iterator for Census {
    type Item = (BatchAddress, u64);

    fn next(&mut self) -> Option<Self::Item> {
        while self.ahead.is_empty() {
            let queue = self.queues.last()?;
            // The newest batches may have no place yet, since the leader applies before it appends.
            for run in queue.runs_from(self.next).take(64).filter(|run| run.place.0 != 0) {
                let address = BatchAddress { queue: queue.id, first: run.first, place: run.place, length: run.length };
                self.ahead.push((address, queue.repacked_bytes(run).unwrap_or(run.length.into())));
                self.next = run.end();
            }
            self.ahead.reverse();
            if self.ahead.is_empty() {
                self.queues.pop();
                self.next = Sequence::FIRST;
            }
        }
        self.ahead.pop()
    }
}

impl Queue {
    /// The stretches of `range` that are still stored.
    pub(crate) fn wanted_parts(&self, mut range: Range<Sequence>) -> impl Iterator<Item = Range<Sequence>> {
        std::iter::from_fn(move || {
            let mut part = self.first_wanted(&range)?;
            while let Some(more) = self.first_wanted(&(part.end..range.end)).filter(|more| more.start == part.end) {
                part.end = more.end;
            }
            range.start = part.end;
            Some(part)
        })
    }

    /// The size of the run's live messages as batches of their own, if that is small enough to be worth the
    /// index entries.
    fn repacked_bytes(&self, run: &Run) -> Option<u64> {
        let bytes = || self.wanted_parts(run.sequences()).map(|part| run.record_bytes(&part)).sum();
        (run.live < run.count).then(bytes).filter(|&bytes: &u64| bytes * 4 <= u64::from(run.length) * 3)
    }

    fn run_at(&self, address: BatchAddress) -> Option<&Run> {
        self.run_of(address.first).filter(|run| (run.first, run.place) == (address.first, address.place))
    }
}

impl BatchAddress {
    /// Checks bytes that were read from this address.
    ///
    /// # Errors
    /// They are not the batch that was written there.
    pub fn check(&self, bytes: &[u8]) -> Result<(), Malformed> {
        self.verify(bytes).map(drop)
    }

    pub(crate) fn verify<'a>(&self, bytes: &'a [u8]) -> Result<Batch<'a>, Malformed> {
        let batch = Batch::verify(bytes)?;
        let is_right = (batch.stamp().queue, batch.stamp().first) == (self.queue, self.first);
        if is_right { Ok(batch) } else { Err(Malformed("another batch than the index names")) }
    }
}

impl Store {
    /// Lists the journal's batches as they are now. The store may change while the list is read.
    pub fn census(&self) -> Census {
        let stored = self.queues.values().filter(|queue| queue.settings().is_journaled() && !queue.runs.is_empty());
        Census { queues: stored.cloned().collect(), ahead: Vec::new(), next: Sequence::FIRST }
    }

    /// Whether the index still names this address.
    pub fn holds(&self, address: BatchAddress) -> bool {
        self.queues.get(&address.queue).is_some_and(|queue| queue.run_at(address).is_some())
    }

    /// What must be kept of the batch that was read from `address`, if anything.
    ///
    /// # Errors
    /// The bytes are not the batch that was written there. The journal is corrupt.
    pub fn repack(&self, address: BatchAddress, bytes: &Bytes) -> Result<Option<Bytes>, Malformed> {
        let batch = address.verify(bytes)?;
        let Some(queue) = self.queues.get(&address.queue) else { return Ok(None) };
        let Some(run) = queue.run_at(address) else { return Ok(None) };
        let Some(length) = queue.repacked_bytes(run) else { return Ok(Some(bytes.clone())) };
        let mut out = BytesMut::with_capacity(length as usize);
        let (mut messages, mut next) = (batch.messages(), run.first);
        for part in queue.wanted_parts(run.sequences()) {
            let mut writer = BatchWriter::new(&mut out);
            let kept = messages.by_ref().skip((part.start - next) as usize).take((part.end - part.start) as usize);
            kept.for_each(|message| writer.push(&message));
            writer.finish(Stamp { first: part.start, ..batch.stamp() }, true);
            next = part.end;
        }
        Ok(Some(out.freeze()))
    }

    /// The result of [`repack`](Self::repack) is durable at `place`, and takes the place of the batch at `address`.
    pub fn relocate(&mut self, address: BatchAddress, repacked: &[u8], place: Place) {
        let Some(queue) = self.queues.get_mut(&address.queue).filter(|queue| queue.run_at(address).is_some()) else {
            return;
        };
        let queue = Rc::make_mut(queue);
        let slot_of = |queue: &Queue, first| queue.runs.seek(|run| run.first < first);
        queue.index_bytes -= queue.runs.remove(slot_of(queue, address.first)).map_or(0, |run| run.checkpoint_bytes());
        self.payloads.remove((address.queue, address.first));
        for (span, batch) in record::batches(repacked) {
            // More may have been confirmed while the copy was being written.
            let live = queue.wanted_parts(batch.sequences()).map(|part| part.end - part.start).sum::<u64>() as u16;
            if live > 0 {
                let run = Run { place: Place(place.0 + span.start as u64), live, ..Run::of(&batch) };
                queue.index_bytes += run.checkpoint_bytes();
                queue.runs.insert(slot_of(queue, run.first), run);
            }
        }
    }
}
