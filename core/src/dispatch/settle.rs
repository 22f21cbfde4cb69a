//! Works out what the records of a CONFIRM or REJECT event mean for the messages that they name.

use std::ops::Range;

use tickspool_wire::{Confirm, ConfirmIter, ConfirmOutcome, Position, Receipt};

use super::app::App;
use super::clients::{Clients, ReaderKey};
use super::meter::Meter;
use crate::id::{ClientId, Epoch, QueueId, Sequence, Timestamp};
use crate::notice::{Code, Notice};
use crate::record::RANGES_MAX;
use crate::store::queue::{Queue, extend};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Settlement {
    Confirm,
    Reject,
}

#[derive(Default)]
pub(super) struct Settler {
    /// Scratch space, kept to spare an allocation for each event.
    ranges: Vec<Range<Sequence>>,
    /// The records since the last report that named no message which was waiting for one.
    ignored: u64,
}

/// The records at the front of an event that come from one reader.
pub(super) struct ReaderRecords<'a, 'event> {
    pub(super) settlement: Settlement,
    records: &'a mut ConfirmIter<'event>,
    /// The reader's handle and sub id.
    reader: (u32, u32),
    receipts: Option<&'a mut Vec<Receipt>>,
    settler: &'a mut Settler,
}

impl Settler {
    /// Hands each reader's records to `apply`, and returns the receipts that the event asks for.
    pub(super) fn settle(
        &mut self,
        client: ClientId,
        body: &[u8],
        settlement: Settlement,
        clients: &Clients,
        mut apply: impl FnMut(QueueId, ReaderKey, &mut ReaderRecords<'_, '_>),
    ) -> Vec<Receipt> {
        let mut receipts = Vec::new();
        let Ok(mut records) = ConfirmIter::new(body) else { return receipts };
        let wants_receipts =
            settlement == Settlement::Confirm && records.wants_receipt() && clients.takes_receipts(client);
        while let Some(Confirm { queue_id, sub_id, .. }) = records.clone().next() {
            let (records, receipts) = (&mut records, wants_receipts.then_some(&mut receipts));
            let mut records =
                ReaderRecords { settlement, records, reader: (queue_id, sub_id), receipts, settler: self };
            match clients.reader(client, queue_id, sub_id) {
                Some((queue, reader)) => apply(queue, reader, &mut records),
                None => records.skip(),
            }
        }
        receipts
    }

    pub(super) fn take_report(&mut self) -> Option<Notice> {
        let count = Some(std::mem::take(&mut self.ignored)).filter(|&count| count > 0)?;
        let text = format!("{count} confirms or rejects named a message that was not waiting for one");
        Some(Notice::info(Code::ConfirmsIgnored, text))
    }
}

impl ReaderRecords<'_, '_> {
    pub(super) fn skip(&mut self) {
        while self.next().is_some() {}
    }

    /// The positions that the records name.
    pub(super) fn positions(&mut self) -> impl Iterator<Item = Position> {
        std::iter::from_fn(|| self.next()).filter_map(|record| record.position)
    }

    /// Ends the deliveries that the records name, and returns the messages that the log must hear of.
    pub(super) fn apply(
        &mut self,
        app: &mut App,
        consumer: usize,
        queue: &Queue,
        visible: Sequence,
        mut meter: Meter<'_>,
        now: Timestamp,
    ) -> &[Range<Sequence>] {
        let (state, is_reject) = (app.state(queue), self.settlement == Settlement::Reject);
        let is_pending = |sequence| state.is_some_and(|state| state.pending.contains(&sequence));
        self.settler.ranges.clear();
        for _ in 0..RANGES_MAX {
            let Some(record) = self.next() else { break };
            let sequence = match record.position {
                Some(position) => Some(Sequence(position.sequence))
                    .filter(|&sequence| sequence < visible && queue.epoch_of(sequence) == Some(Epoch(position.epoch))),
                None => app.find(record.guid, consumer),
            };
            if let Some((receipts, position)) = self.receipts.as_deref_mut().zip(record.position) {
                let outcome = match sequence {
                    Some(sequence) if is_pending(sequence) => ConfirmOutcome::Removed,
                    None if queue.is_foreign(position, visible) => ConfirmOutcome::Foreign,
                    _ => ConfirmOutcome::AlreadyGone,
                };
                let Confirm { queue_id, sub_id, .. } = record;
                let receipt = Receipt { queue_id, sub_id, first: position, count: 1, outcome };
                if !receipts.last_mut().is_some_and(|last| last.absorb(&receipt)) {
                    receipts.push(receipt);
                }
            }
            let settled = sequence.filter(|&sequence| match is_reject {
                true => app.reject(consumer, sequence, queue, now),
                false => {
                    let pushed_at = app.confirm(consumer, sequence).inspect(|at| meter.confirmed(now.0 - at.0));
                    pushed_at.is_some() || is_pending(sequence)
                }
            });
            match settled {
                Some(sequence) => extend(&mut self.settler.ranges, sequence),
                // Repeating a confirm is how a client gets a receipt that it missed.
                None => self.settler.ignored += u64::from(self.receipts.is_none()),
            }
        }
        &self.settler.ranges
    }

    /// Whether a receipt says that the queue never delivered a message. A newer leader may have delivered it.
    pub(super) fn has_foreign(&self) -> bool {
        self.receipts.as_ref().is_some_and(|receipts| receipts.iter().any(|it| it.outcome == ConfirmOutcome::Foreign))
    }

    #[inline(always)]
    fn next(&mut self) -> Option<Confirm> {
        let mut rest = self.records.clone();
        let record = rest.next().filter(|record| (record.queue_id, record.sub_id) == self.reader)?;
        *self.records = rest;
        Some(record)
    }
}
