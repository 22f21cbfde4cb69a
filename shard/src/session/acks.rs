//! Remembers how each PUT is to be answered, and writes its ACK once its partition has decided.

use std::collections::VecDeque;

use tickspool_core::Refusals;
use tickspool_wire::{Ack, AckCause, AckStatus, EventWriter, Guid};

/// Reading pauses while this much of a client's PUTs is undecided or not yet durable. One event may overshoot it.
const PUT_CREDIT_BYTES: usize = 4 << 20;
/// What keeping track of a batch costs, counted against the credit so that tiny ones are bounded too.
const BATCH_OVERHEAD_BYTES: usize = 256;
/// The records of answered batches that may wait behind an unanswered one, beyond as many as are unanswered.
const ANSWERED_RECORDS_MAX: usize = 4096;

/// How one PUT is answered.
#[derive(Clone, Copy)]
pub(super) struct AckRecord {
    pub(super) guid: Guid,
    pub(super) correlation_id: u32,
    /// A success that was not asked for would abort an official SDK. A failure is always told.
    pub(super) is_wanted: bool,
}

/// The batches that partitions have yet to answer. Answers come in any order, since partitions are independent.
#[derive(Default)]
pub(super) struct PendingAcks {
    /// Oldest first, and the first is unanswered.
    batches: VecDeque<Batch>,
    /// A record for each message of `batches`, and then for each of the batch that is being gathered.
    records: VecDeque<AckRecord>,
    /// The index of the first record, counted from the start of the session.
    first_record: usize,
    unanswered_records: usize,
    unanswered_bytes: usize,
    next_number: u64,
}

struct Batch {
    number: u64,
    handle: u32,
    first_record: usize,
    count: usize,
    /// What it takes of the credit, until it is answered.
    cost: Option<usize>,
}

impl AckRecord {
    #[inline(always)]
    pub(super) fn write(self, handle: u32, refusal: Option<AckCause>, tells_causes: bool, writer: &mut EventWriter) {
        let status = refusal.map_or(AckStatus::Success, AckCause::status);
        if self.is_wanted || status != AckStatus::Success {
            let Self { guid, correlation_id, .. } = self;
            writer.ack(&Ack {
                status,
                correlation_id,
                guid,
                queue_id: handle,
                cause: refusal.filter(|_| tells_causes),
            });
        }
    }
}

impl PendingAcks {
    pub(super) fn has_credit(&self) -> bool {
        self.unanswered_bytes < PUT_CREDIT_BYTES
    }

    pub(super) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Adds a message to the batch that is being gathered.
    #[inline(always)]
    pub(super) fn push(&mut self, record: AckRecord) {
        self.records.push_back(record);
    }

    /// Makes a batch of the last `count` messages, and returns its number.
    pub(super) fn seal(&mut self, handle: u32, count: usize, bytes: usize) -> u64 {
        let (number, cost) = (self.next_number, bytes + BATCH_OVERHEAD_BYTES);
        let first_record = self.first_record + self.records.len() - count;
        self.batches.push_back(Batch { number, handle, first_record, count, cost: Some(cost) });
        self.next_number += 1;
        self.unanswered_records += count;
        self.unanswered_bytes += cost;
        number
    }

    pub(super) fn answer(&mut self, number: u64, refusals: &Refusals, tells_causes: bool, writer: &mut EventWriter) {
        let Ok(position) = self.batches.binary_search_by_key(&number, |batch| batch.number) else { return };
        let Batch { handle, first_record, count, ref mut cost, .. } = self.batches[position];
        let Some(cost) = cost.take() else { return };
        self.unanswered_bytes -= cost;
        self.unanswered_records -= count;
        let start = first_record - self.first_record;
        let records = self.records.range(start..start + count);
        if refusals.is_empty() {
            // With the outcome known, the compiler makes a much shorter loop of this.
            records.for_each(|record| record.write(handle, None, false, writer));
        } else {
            records
                .enumerate()
                .for_each(|(at, record)| record.write(handle, refusals.cause_at(at), tells_causes, writer));
        }
        while let Some(batch) = self.batches.pop_front_if(|batch| batch.cost.is_none()) {
            self.records.drain(..batch.count);
            self.first_record += batch.count;
        }
        if self.records.len() > 2 * self.unanswered_records + ANSWERED_RECORDS_MAX {
            self.drop_answered();
        }
    }

    pub(super) fn release_memory(&mut self) {
        if self.is_empty() {
            (self.batches, self.records) = Default::default();
        }
    }

    /// Keeps one slow partition from making the session remember all that the others have answered since.
    fn drop_answered(&mut self) {
        self.batches.retain(|batch| batch.cost.is_some());
        let mut kept = 0;
        for batch in &mut self.batches {
            let start = std::mem::replace(&mut batch.first_record, self.first_record + kept) - self.first_record;
            (0..batch.count).for_each(|offset| self.records.swap(kept + offset, start + offset));
            kept += batch.count;
        }
        self.records.truncate(kept);
    }
}

#[cfg(test)]
mod tests {
    use tickspool_wire::{AckIter, frame};

    use super::*;

    fn post(acks: &mut PendingAcks, ids: std::ops::Range<u32>, is_wanted: bool) -> u64 {
        ids.clone().for_each(|correlation_id| acks.push(AckRecord { guid: Guid::ZERO, correlation_id, is_wanted }));
        acks.seal(0, ids.len(), 100)
    }

    fn answer(acks: &mut PendingAcks, batch: u64, refusals: Refusals) -> Vec<u32> {
        let mut writer = EventWriter::new();
        acks.answer(batch, &refusals, true, &mut writer);
        let events = writer.take();
        let records = frame(&events).unwrap().map(|event| AckIter::new(event.body(&events)).unwrap());
        records.into_iter().flatten().map(|ack| ack.correlation_id).collect()
    }

    #[test]
    fn a_success_is_told_only_if_it_was_asked_for_and_a_failure_always() {
        let mut acks = PendingAcks::default();
        let [first, second] = [1..3, 3..5].map(|ids| post(&mut acks, ids, false));
        assert_eq!(answer(&mut acks, second, Refusals::all(AckCause::NotOpen)), [3, 4]);
        assert!(answer(&mut acks, first, Refusals::all(AckCause::Duplicate)).is_empty());
        assert!(acks.is_empty());
    }

    #[test]
    fn batches_that_wait_for_long_keep_their_own_acks_and_no_others() {
        let (mut acks, mut slow) = (PendingAcks::default(), Vec::new());
        for round in 0..50 {
            slow.push((post(&mut acks, round..round + 2, true), round));
            let fast = post(&mut acks, 1000..2000, true);
            assert_eq!(answer(&mut acks, fast, Refusals::default()), Vec::from_iter(1000..2000));
            assert!(answer(&mut acks, fast, Refusals::default()).is_empty(), "a batch is answered once");
        }
        assert!(acks.records.len() < 5000);
        slow.into_iter()
            .for_each(|(batch, id)| assert_eq!(answer(&mut acks, batch, Refusals::default()), [id, id + 1]));
    }
}
