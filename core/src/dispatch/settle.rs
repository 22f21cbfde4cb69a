//! The end of a delivery: a confirm, a reject, a timeout or a lost consumer.

use std::ops::Range;

use tickspool_wire::{Confirm, ConfirmIter, ConfirmOutcome, EventWriter, Position, Receipt};

use super::Dispatcher;
use super::clients::Seat;
use crate::id::{ClientId, Epoch, QueueId, Sequence};
use crate::meter::Meter;
use crate::record::{Change, Failure, RANGES_MAX};
use crate::request::{Output, Reply};
use crate::store::queue::{Queue, clip, extend};

/// The session hears of worked-through confirms in amounts of this size, so that each does not cost a reply.
const SETTLED_REPORT_BYTES: usize = 64 << 10;
/// The search for overdue messages looks at all that are held, so it runs at most this often in a timeout's length.
const TIMEOUT_CHECKS: u32 = 8;

/// Whether the queue cannot have delivered a message at `position`. It forgets the epochs of messages that are long
/// gone, and takes those on trust.
fn is_foreign(queue: &Queue, visible: Sequence, position: Position) -> bool {
    let sequence = Sequence(position.sequence);
    sequence >= visible || queue.epoch_of(sequence).is_some_and(|epoch| epoch != Epoch(position.epoch))
}

impl Dispatcher {
    pub(super) fn settle(&mut self, client: ClientId, body: &[u8], is_reject: bool) {
        let (key, mut receipts) = (self.clients.key_of(client), None);
        if let Ok(records) = ConfirmIter::new(body) {
            let takes_receipts = key.is_some_and(|key| self.clients[key].profile.features.receipt);
            receipts = (takes_receipts && records.wants_receipt() && !is_reject).then(Vec::new);
            let mut records = records.peekable();
            while let Some(&Confirm { queue_id, sub_id, .. }) = records.peek() {
                let is_same_reader = |record: &Confirm| (record.queue_id, record.sub_id) == (queue_id, sub_id);
                let stretch = std::iter::from_fn(|| records.next_if(is_same_reader)).take(RANGES_MAX);
                match self.seat(client, queue_id, sub_id) {
                    Some((queue, seat)) => self.settle_for(queue, seat, stretch, is_reject, receipts.as_mut()),
                    None => stretch.for_each(drop),
                }
            }
        }
        if let Some(runs) = receipts.filter(|runs| !runs.is_empty()) {
            let mut writer = EventWriter::new();
            runs.iter().for_each(|receipt| writer.receipt(receipt));
            // They wait for a commit at every level, since a message may well be more durable than its level promises
            // and would then outlive its confirm. The session's credit waits behind them, which bounds them.
            self.log.defer_patiently(Output::Reply(client, Reply::Receipts(writer.take())));
        }
        let settled = match key.map(|key| &mut self.clients[key].settled_bytes) {
            // A relay keeps each event until it hears, and with it the whole buffer that it was read into.
            Some(saved) if *saved + body.len() < SETTLED_REPORT_BYTES && !self.config.is_replicated => {
                return *saved += body.len();
            }
            Some(saved) => std::mem::take(saved) + body.len(),
            None => body.len(),
        };
        self.log.defer_patiently(Output::Reply(client, Reply::Settled(settled)));
    }

    fn settle_for(
        &mut self,
        id: QueueId,
        seat: Seat,
        records: impl Iterator<Item = Confirm>,
        is_reject: bool,
        mut receipts: Option<&mut Vec<Receipt>>,
    ) {
        let (queue, live) = (&self.store.queues[&id], self.queues.get_mut(&id).expect("every stored queue is live"));
        let Some(app) = live.apps.get_mut(seat.app) else { return records.for_each(drop) };
        let state = app.state(queue);
        let mut ranges = std::mem::take(&mut self.ranges);
        let mut meter = Meter { counters: &mut live.counters, latencies: &mut self.latencies };
        for record in records {
            let sequence = match record.position {
                Some(position) => Some(Sequence(position.sequence)).filter(|&sequence| {
                    sequence < live.visible && queue.epoch_of(sequence) == Some(Epoch(position.epoch))
                }),
                None => app.deliveries.find(record.guid, seat.consumer),
            };
            let is_pending = |sequence| state.is_some_and(|state| state.pending.contains(&sequence));
            if let Some((receipts, position)) = receipts.as_deref_mut().zip(record.position) {
                let outcome = match sequence {
                    Some(sequence) if is_pending(sequence) => ConfirmOutcome::Removed,
                    None if is_foreign(queue, live.visible, position) => ConfirmOutcome::Foreign,
                    _ => ConfirmOutcome::AlreadyGone,
                };
                let Confirm { queue_id, sub_id, .. } = record;
                let receipt = Receipt { queue_id, sub_id, first: position, count: 1, outcome };
                if !receipts.last_mut().is_some_and(|last| last.absorb(&receipt)) {
                    receipts.push(receipt);
                }
            }
            let pushed_at = sequence.filter(|_| !is_reject).and_then(|sequence| app.confirm(seat.consumer, sequence));
            pushed_at.into_iter().for_each(|at| meter.confirmed(self.now.0 - at.0));
            match sequence {
                Some(sequence) if is_reject && app.reject(seat.consumer, sequence) => extend(&mut ranges, sequence),
                Some(sequence) if !is_reject && (pushed_at.is_some() || is_pending(sequence)) => {
                    extend(&mut ranges, sequence);
                }
                // Repeating a confirm is how a client gets a receipt that it missed.
                _ if receipts.is_some() => {}
                _ => self.sweep.ignored_confirms += 1,
            }
        }
        if !ranges.is_empty() {
            app.progress_at = self.now;
            app.confirmed_at = if is_reject { app.confirmed_at } else { Some(self.now) };
            match app.slot {
                Some(_) if is_reject => self.count_failures(id, seat.app, &ranges, Failure::Rejected),
                Some(slot) => self.change(id, &Change::Confirm(slot, &ranges)),
                None => {}
            }
            self.mark_ready(id);
        }
        ranges.clear();
        self.ranges = ranges;
        // A position that is unknown here may be one that a successor gave out.
        if receipts.is_some_and(|receipts| receipts.iter().any(|it| it.outcome == ConfirmOutcome::Foreign)) {
            self.prove_lead(id);
        }
    }

    /// Takes back the messages that have been held for longer than the domain allows.
    pub(super) fn take_back_overdue(&mut self, id: QueueId) {
        let Some(live) = self.queues.get_mut(&id).filter(|live| live.timeouts_due.is_some_and(|due| due <= self.now))
        else {
            return;
        };
        live.timeouts_due = None;
        let Some(timeout) = self.store.queues[&id].settings().confirm_timeout() else { return };
        let (mut overdue, soonest) = (Vec::new(), self.now + timeout / TIMEOUT_CHECKS);
        for (key, app) in &mut live.apps {
            let taken = app.take_back(|delivery| {
                let due = delivery.at + timeout;
                if due > self.now {
                    live.timeouts_due = Some(live.timeouts_due.map_or(due, |earlier| earlier.min(due)).max(soonest));
                }
                due <= self.now
            });
            overdue.push((key, Vec::from_iter(taken)));
        }
        for (app, ranges) in overdue {
            self.count_failures(id, app, &ranges, Failure::TimedOut);
        }
    }

    /// Counts a failed attempt against each message, and gives up on those that have had their last.
    pub(super) fn count_failures(&mut self, id: QueueId, app: usize, ranges: &[Range<Sequence>], failure: Failure) {
        let Some(slot) = self.queues[&id].apps.get(app).and_then(|app| app.slot) else { return };
        for ranges in ranges.chunks(RANGES_MAX) {
            self.change(id, &Change::Attempt(slot, ranges));
        }
        let queue = &self.store.queues[&id];
        let (attempts, limit) = (&queue.apps[usize::from(slot)].attempts, queue.settings().attempts_max);
        let spent = ranges.iter().filter(|_| limit > 0).flat_map(|range| {
            attempts.overlapping(range).filter(|&(_, &count)| count >= limit).map(|(spent, _)| clip(spent, range))
        });
        for range in spent.collect::<Vec<_>>() {
            (range.start.0..range.end.0).for_each(|sequence| self.give_up(id, app, Sequence(sequence), failure));
        }
    }
}
