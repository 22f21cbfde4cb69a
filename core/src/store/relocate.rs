//! The store's side of compaction: which batches are where, and moving what is left of one.
//!
//! Each replica has its own places, so nothing here touches the log.

use std::ops::Range;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};

use super::Store;
use super::queue::Queue;
use super::runs::Run;
use crate::id::{Place, Sequence};
use crate::record;
use crate::record::batch::{Batch, BatchWriter, Stamp};
use crate::record::codec::Malformed;
use crate::request::BatchAddress;

/// How many of a queue's index entries a census looks up at a time.
const LOOK_AHEAD: usize = 64;

/// Every batch in the journal at one moment, each with the bytes that it would take after [`Store::repack`]. A queue's
/// pending batches come first, and then its retained ones, oldest first.
#[derive(Clone)]
pub struct Census {
    queues: Vec<Rc<Queue>>,
    /// The next few of the last queue's, last first.
    ahead: Vec<(BatchAddress, u64)>,
    next_pending: Sequence,
    next_retained: Sequence,
}

impl Iterator for Census {
    type Item = (BatchAddress, u64);

    fn next(&mut self) -> Option<Self::Item> {
        while self.ahead.is_empty() {
            let queue = self.queues.last()?;
            // The newest batches may have no place yet, since the leader applies before it appends.
            for run in queue.runs.iter_from(self.next_pending).take(LOOK_AHEAD).filter(|run| run.place.0 != 0) {
                self.ahead.push((run.address(queue.id), queue.repacked_bytes(&run).unwrap_or(run.length.into())));
                self.next_pending = run.end();
            }
            if let Some(archive) = queue.archive.as_ref().filter(|_| self.ahead.is_empty()) {
                for extent in archive.extents_from(self.next_retained).take(LOOK_AHEAD) {
                    self.ahead.push((extent.address(queue.id), extent.record_bytes()));
                    self.next_retained = extent.end();
                }
            }
            self.ahead.reverse();
            if self.ahead.is_empty() {
                self.queues.pop();
                (self.next_pending, self.next_retained) = (Sequence::FIRST, Sequence::FIRST);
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

    fn run_at(&self, address: BatchAddress) -> Option<Run> {
        self.runs.get(address.first).filter(|run| (run.first, run.place) == (address.first, address.place))
    }

    fn holds(&self, address: BatchAddress) -> bool {
        let extent = || self.archive.as_ref()?.extents_from(address.first).next();
        match address.extent {
            Some(_) => extent().is_some_and(|extent| extent.address(self.id) == address),
            None => self.run_at(address).is_some(),
        }
    }
}

impl BatchAddress {
    /// Checks the records that were read from this address, and returns its batches, back to back.
    ///
    /// # Errors
    /// They are not the batches that were written there.
    pub fn extract(&self, records: &Bytes) -> Result<Bytes, Malformed> {
        let Some(extent) = self.extent else { return self.verify(records).map(|_| records.clone()) };
        let chain = self.chain(extent.end, records).ok_or(Malformed("fewer retained batches than the index names"))?;
        let length = chain.iter().map(|bytes| Batch::verify(bytes).map(|_| bytes.len())).sum::<Result<usize, _>>()?;
        if length == records.len() {
            return Ok(records.clone());
        }
        let mut batches = BytesMut::with_capacity(length);
        chain.iter().rev().for_each(|bytes| batches.extend_from_slice(bytes));
        Ok(batches.freeze())
    }

    /// The batches that lead from this address's first message to `end`, last first.
    ///
    /// Others of the same queue may lie among them: entries that a later leader replaced, or a compaction's copies of
    /// pending messages. So each batch is linked to the latest that it continues, and the last one's links are followed.
    fn chain<'a>(&self, end: Sequence, records: &'a [u8]) -> Option<Vec<&'a [u8]>> {
        let (mut linked, mut last) = (Vec::<(Batch<'_>, Option<usize>)>::new(), None);
        for (_, batch) in record::batches(records).filter(|(_, batch)| batch.stamp().queue == self.queue) {
            let Range { start, end: its_end } = batch.sequences();
            let previous = linked.iter().rposition(|(earlier, _)| earlier.sequences().end == start);
            let is_linked = start == self.first || previous.is_some();
            last = (is_linked && its_end == end).then_some(linked.len());
            linked.extend(is_linked.then_some((batch, previous)));
        }
        let indexes = std::iter::successors(Some(last?), |&index| linked[index].1);
        Some(indexes.map(|index| linked[index].0.bytes()).collect())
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
        let has_batches = |queue: &Queue| !queue.runs.is_empty() || queue.retained_bytes() > 0;
        let stored = self.queues.values().filter(|queue| queue.settings().is_journaled() && has_batches(queue));
        let (next_pending, next_retained) = (Sequence::FIRST, Sequence::FIRST);
        Census { queues: stored.cloned().collect(), ahead: Vec::new(), next_pending, next_retained }
    }

    /// Whether the index still names this address.
    pub fn holds(&self, address: BatchAddress) -> bool {
        self.queues.get(&address.queue).is_some_and(|queue| queue.holds(address))
    }

    /// What must be kept of the batch that was read from `address`, if anything.
    ///
    /// # Errors
    /// The bytes are not the batch that was written there. The journal is corrupt.
    pub fn repack(&self, address: BatchAddress, bytes: &Bytes) -> Result<Option<Bytes>, Malformed> {
        if address.extent.is_some() {
            return Ok(Some(address.extract(bytes)?).filter(|_| self.holds(address)));
        }
        let batch = address.verify(bytes)?;
        let Some(queue) = self.queues.get(&address.queue) else { return Ok(None) };
        let Some(run) = queue.run_at(address) else { return Ok(None) };
        let Some(length) = queue.repacked_bytes(&run) else { return Ok(Some(bytes.clone())) };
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
        let Some(queue) = self.queues.get_mut(&address.queue).filter(|queue| queue.holds(address)) else { return };
        if address.extent.is_some() {
            return self
                .update_archive(address.queue, |archive, retention| archive.relocate(address.first, place, retention));
        }
        let queue = Rc::make_mut(queue);
        self.payloads.remove((address.queue, address.first));
        let parts = record::batches(repacked).filter_map(|(span, batch)| {
            // More may have been confirmed while the copy was being written.
            let live = queue.wanted_parts(batch.sequences()).map(|part| part.end - part.start).sum::<u64>() as u16;
            (live > 0).then(|| Run { place: Place(place.0 + span.start as u64), live, ..Run::of(&batch) })
        });
        let parts = parts.collect();
        queue.runs.replace(address.first, parts);
    }
}
