//! Hands one message to the consumer that was chosen for it, and records that it holds it.

use std::time::Duration;

use slab::Slab;
use tickspool_wire::Stamp;

use super::consumer::Consumer;
use super::deliveries::{Deliveries, Delivery, Holder};
use super::loader::OpenBatch;
use super::push_writer::Push;
use super::round::Round;
use crate::id::{Sequence, Timestamp};
use crate::record::batch::Message;
use crate::store::queue::{AppState, Queue, Sequences, only};

/// A dead letter that is on its way back to its origin is looked at again this soon, since the origin may refuse it.
pub(super) const REDRIVE_RECHECK: Duration = Duration::from_millis(100);

/// The parts of an app that a PUSH changes, lent for one round.
pub(super) struct Outlet<'a> {
    pub(super) state: &'a AppState,
    pub(super) consumers: &'a mut Slab<Consumer>,
    pub(super) deliveries: &'a mut Deliveries,
    pub(super) rejected: &'a mut Sequences,
}

/// Why an app's round of deliveries ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    /// Nothing can go until a message, a confirm, credit or a read arrives.
    Idle,
    /// The app has had its share of this turn.
    Yielded,
    /// A message must wait until this time.
    Until(Timestamp),
    /// This message cannot be put in a form that its consumer reads.
    Undeliverable(Sequence),
}

#[inline]
pub(super) fn is_being_redriven(queue: &Queue, sequence: Sequence) -> bool {
    queue.redrive.as_ref().is_some_and(|redrive| redrive.letters.contains(&sequence))
}

impl Outlet<'_> {
    #[inline]
    pub(super) fn failures(&self, sequence: Sequence) -> u8 {
        if self.state.attempts.is_empty() { 0 } else { self.state.failures(sequence) }
    }

    /// The time that a message must wait for, if it is suspected of crashing its consumers.
    #[inline]
    pub(super) fn suspect_due(&self, holder: Holder, sequence: Sequence, round: &Round<'_>) -> Option<Timestamp> {
        let (attempts, attempts_max) = (self.failures(sequence), round.queue.settings().attempts_max);
        if attempts == 0 || attempts_max == 0 || self.rejected.contains(&sequence) {
            return None;
        }
        let due = self.consumers[holder.consumer as usize].suspect_due(attempts_max.saturating_sub(attempts));
        due.filter(|&due| due > round.now)
    }

    #[inline(always)]
    pub(super) fn push(
        &mut self,
        holder: Holder,
        sequence: Sequence,
        (message, batch): (Message<'_>, OpenBatch<'_>),
        is_out_of_order: bool,
        round: &mut Round<'_>,
    ) -> Result<(), Pause> {
        let (attempts, exposes_sequence) = (self.failures(sequence), round.queue.settings().expose_sequence);
        let consumer = &mut self.consumers[holder.consumer as usize];
        let window = &mut consumer.windows[usize::from(holder.window)];
        let (epoch, arrival_ns) = (batch.stamp.epoch.0, batch.stamp.arrival.0);
        let push = Push {
            message,
            batch: Some(batch.bytes),
            subscription: window.subscription.id,
            stamp: Stamp { epoch, sequence: sequence.0, arrival_ns, attempts, ..Stamp::default() },
            is_out_of_order,
            exposes_sequence,
            previous: if exposes_sequence { self.state.pending_before(sequence) } else { None },
        };
        round.clients.push(consumer.target, &push, round.outputs).map_err(|_| Pause::Undeliverable(sequence))?;
        let bytes = message.data.len() as u32;
        round.meter.pushed(message.data.len(), round.now.0.saturating_sub(arrival_ns));
        window.fill(bytes);
        consumer.held += 1;
        consumer.last_push = Some((sequence, round.now));
        self.deliveries.insert(sequence, Delivery { guid: message.guid, bytes, at: round.now, holder: Some(holder) });
        if attempts > 0 {
            self.rejected.remove(only(sequence));
        }
        Ok(())
    }
}
