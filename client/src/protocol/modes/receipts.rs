//! Confirms that await their receipts.
//!
//! A confirm or its receipt can be lost while the connection lasts, when the broker's leader changes. So one that has
//! had no answer for a while is sent again.

use std::ops::Range;
use std::time::Duration;

use tickspool_wire::{Confirm, ConfirmOutcome};

use super::positions::{self, Key, Positions};
use crate::protocol::{CONFIRM_BYTES_MAX, Protocol};
use crate::{Guid, Queue};

/// A confirm is repeated after between one and two of these.
const RESEND_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(super) struct Awaited {
    pub(super) positions: Positions,
    /// Those that were already awaited when the present interval began.
    aged: Positions,
    interval_end: Option<Duration>,
}

impl Awaited {
    /// Without a connection, the confirm only waits for [`resend_all`](Self::resend_all).
    pub(super) fn confirm(&mut self, protocol: &mut Protocol, queue: Queue, range: Range<Key>) {
        self.positions.insert(range.clone());
        confirm_for_receipt(protocol, queue, range);
        self.watch(protocol, queue);
    }

    pub(super) fn resend_all(&mut self, protocol: &mut Protocol, queue: Queue) {
        (self.aged, self.interval_end) = Default::default();
        resend(&self.positions, protocol, queue);
    }

    /// Takes the receipts that have come, and tells `answered` of each awaited run that they cover.
    #[inline]
    pub(super) fn take_receipts(
        &mut self,
        protocol: &mut Protocol,
        mut answered: impl FnMut(Range<Key>, ConfirmOutcome),
    ) {
        while let Some(receipt) = protocol.inbox.next_receipt() {
            let run = positions::run(receipt.first, receipt.count);
            if !run.is_empty() {
                self.positions.within(run.clone()).for_each(|part| answered(part, receipt.outcome));
                self.positions.remove(run.clone());
                self.aged.remove(run);
            }
        }
    }

    /// Repeats the confirms that are overdue.
    #[inline]
    pub(super) fn watch(&mut self, protocol: &mut Protocol, queue: Queue) {
        if self.positions.is_empty() {
            self.interval_end = None;
            return;
        }
        if self.interval_end.take_if(|end| *end <= protocol.now).is_some() {
            resend(&std::mem::replace(&mut self.aged, self.positions.clone()), protocol, queue);
        }
        protocol.wake_by(*self.interval_end.get_or_insert(protocol.now + RESEND_INTERVAL));
    }
}

fn resend(positions: &Positions, protocol: &mut Protocol, queue: Queue) {
    // In one event with the confirm that it repeats, a confirm would be told that it too had removed the message.
    protocol.connection.output().end_event();
    positions.ranges().for_each(|range| confirm_for_receipt(protocol, queue, range));
}

/// What cannot be sent now is dropped, to be repeated like any other confirm without a receipt.
fn confirm_for_receipt(protocol: &mut Protocol, queue: Queue, range: Range<Key>) {
    let Some(state) = protocol.queues.get(queue).filter(|state| state.is_attached()) else { return };
    if protocol.connection.unsent_bytes() < CONFIRM_BYTES_MAX {
        let (queue_id, sub_id, output) = (state.queue_id, state.sub_id, protocol.connection.output());
        for position in range.map(positions::position_of).map(Some) {
            output.confirm_for_receipt(&Confirm { queue_id, guid: Guid::ZERO, sub_id, position });
        }
    }
}
