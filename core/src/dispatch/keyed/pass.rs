//! One round of deliveries under order by key: first the messages that wait in slots, then those that scans find.

use super::slot::OwnerKey;
use super::table::SlotTable;
use crate::dispatch::deliveries::Holder;
use crate::dispatch::loader::{Cursor, OpenBatch};
use crate::dispatch::outlet::{Outlet, Pause, REDRIVE_RECHECK, is_being_redriven};
use crate::dispatch::round::Round;
use crate::id::{OwnerId, Sequence};
use crate::key::Key;
use crate::key_slot::{KEY_SLOTS, KeySlot};
use crate::record::batch::Message;
use crate::request::KeyClaim;
use crate::store::queue::{Sequences, only};

/// An app's slots may list one waiting message for this many bytes of the limit on reads from the journal, which comes
/// to one for each KiB of the partition's cache.
const READ_BYTES_PER_WAITING: u64 = 128;
/// Beyond that, each slot has this share of the limit again, so that a stalled consumer cannot use up all the room.
const RESERVE_DIVISOR: usize = 2 * KEY_SLOTS;
/// A relay is told of this many messages at a time, ahead of their PUSHes.
const CLAIM_STEP: u64 = 256;

/// What a pass takes over from the one before.
#[derive(Default)]
pub(super) struct Progress {
    /// Held messages that were pushed before the app had this key, and whose slots are not known yet.
    pub(super) unread_strays: Sequences,
    /// No message from this one on is a stray.
    pub(super) strays_below: Sequence,
    pub(super) pushed_below: Sequence,
    /// The messages that block their slots until they are confirmed.
    pub(super) rejected: Sequences,
}

pub(super) struct Pass<'a, 'outlet, 'round> {
    pub(super) key: &'a str,
    pub(super) table: &'a mut SlotTable,
    pub(super) progress: &'a mut Progress,
    pub(super) outlet: &'a mut Outlet<'outlet>,
    pub(super) round: &'a mut Round<'round>,
    /// The count of the round's steps at which to stop, and the same once a message has come from the journal.
    pub(super) until: usize,
    pub(super) backlog_until: usize,
}

type Read<'a> = (Message<'a>, OpenBatch<'a>);

impl<'round> Pass<'_, '_, 'round> {
    /// Returns an error if it ends with messages that could still go.
    pub(super) fn run(&mut self, cursor: &mut Cursor<'round>) -> Result<(), Pause> {
        self.read_strays(cursor)?;
        loop {
            while let Some(owner) = self.next_ready_owner() {
                self.push_waiting(owner, cursor)?;
            }
            let wants_more = |slot| {
                let slot = Some(self.table.slot(slot)).filter(|slot| self.table.is_hungry(slot))?;
                [slot.owner, slot.target].into_iter().flatten().find(|&owner| self.with_room(owner).is_some())
            };
            let has_taker = self.table.owners.iter().any(|(owner, _)| self.with_room(owner).is_some());
            let chosen = has_taker.then(|| self.table.scans.choose(self.round.visible, wants_more));
            let Some((index, taker)) = chosen.flatten() else { return Ok(()) };
            let steps_before = self.round.steps;
            let outcome = self.scan(index, taker);
            if self.round.steps > steps_before {
                self.table.scans.end_turn();
            }
            outcome?;
        }
    }

    /// Nothing is pushed until the slots of all strays are known, since any message might share its key with one.
    fn read_strays(&mut self, cursor: &mut Cursor<'round>) -> Result<(), Pause> {
        while let Some(sequence) = self.progress.unread_strays.first().map(|range| range.start) {
            if self.outlet.deliveries.is_held(sequence) && self.outlet.state.pending.contains(&sequence) {
                let (message, _) = self.read(sequence, cursor)?;
                self.table.add_stray(self.slot_of(&message), sequence);
            }
            self.progress.unread_strays.remove(only(sequence));
        }
        Ok(())
    }

    fn next_ready_owner(&self) -> Option<OwnerKey> {
        let ready = self.table.owners.iter().filter(|(_, owner)| !owner.ready.is_empty());
        ready.map(|(key, _)| key).find(|&key| self.with_room(key).is_some())
    }

    /// Pushes the messages that wait for an owner, until it has no room or none may go.
    fn push_waiting(&mut self, owner: OwnerKey, cursor: &mut Cursor<'round>) -> Result<(), Pause> {
        while let Some(consumer) = self.with_room(owner)
            && let Some((slot, sequence)) = self.table.first_ready(owner, self.outlet.state)
        {
            if is_being_redriven(self.round.queue, sequence) {
                self.table.delay(sequence, self.round.now + REDRIVE_RECHECK);
                continue;
            }
            let read = self.read(sequence, cursor)?;
            let Some(holder) = self.holder_for(consumer, &read.0) else {
                self.table.set_unmatched(slot, sequence);
                continue;
            };
            self.table.owners[owner].spaced_until = self.outlet.suspect_due(holder, sequence, self.round);
            if self.table.owners[owner].spaced_until.is_none() {
                self.push(owner, holder, slot, sequence, read)?;
                self.table.dequeue(owner, slot, self.outlet.state);
            }
        }
        Ok(())
    }

    /// Moves a scan on for as long as `taker` has room, or until the set of scans changes.
    fn scan(&mut self, index: usize, taker: OwnerKey) -> Result<(), Pause> {
        let bookmark = self.table.scans.get_mut(index).bookmark;
        let mut cursor = Cursor::new(self.round.queue, self.round.payloads, bookmark);
        while let Some(stretch) = self.table.scans.stretch(index, self.outlet.state, self.round.visible) {
            for sequence in (stretch.start.0..stretch.end.0).map(Sequence) {
                let outcome = self.scan_one(index, sequence, &mut cursor);
                if outcome != Ok(true) || self.with_room(taker).is_none() {
                    return outcome.map(drop);
                }
            }
        }
        Ok(())
    }

    /// Pushes the message at which a scan stands, lists it, or leaves its slot behind. Returns whether to go on.
    #[inline]
    fn scan_one(&mut self, index: usize, sequence: Sequence, cursor: &mut Cursor<'round>) -> Result<bool, Pause> {
        let read = self.read(sequence, cursor);
        self.table.scans.get_mut(index).bookmark = cursor.bookmark;
        let read = read?;
        let slot = self.slot_of(&read.0);
        let is_stray = sequence < self.progress.strays_below && self.table.is_held(sequence);
        let mut is_due = false;
        if self.table.scans.get_mut(index).slots.contains(slot) && !is_stray {
            let owner = self.table.slot(slot).owner;
            let consumer = owner.and_then(|owner| self.with_room(owner));
            let holder = consumer.filter(|_| self.is_plain(slot, sequence)).and_then(|it| self.holder_for(it, &read.0));
            if let Some((owner, holder)) = owner.zip(holder) {
                self.push(owner, holder, slot, sequence, read)?;
            } else if self.may_list(slot) {
                self.table.enqueue(slot, sequence, self.outlet.state);
                is_due = consumer.is_some() && self.table.slot(slot).is_ready;
            } else {
                self.leave_behind(index, slot, owner.filter(|_| consumer.is_none()));
                return Ok(false);
            }
        }
        self.table.scans.get_mut(index).position = sequence + 1;
        Ok(!is_due)
    }

    /// Whether a message that a scan has just found is its slot's next, and needs no special care.
    #[inline]
    fn is_plain(&self, slot: KeySlot, sequence: Sequence) -> bool {
        let slot = self.table.slot(slot);
        slot.waiting_count() == 0
            && self.table.obstacle(slot, sequence).is_none()
            && self.outlet.failures(sequence) == 0
            && !is_being_redriven(self.round.queue, sequence)
    }

    #[inline]
    fn may_list(&self, slot: KeySlot) -> bool {
        let limit = (self.round.payloads.reads_bytes_max() / READ_BYTES_PER_WAITING) as usize;
        self.table.waiting_count() < limit || self.table.slot(slot).waiting_count() < (limit / RESERVE_DIVISOR).max(1)
    }

    /// The slots of an owner that is `full` stay behind together, so that one scan catches up for all of them.
    fn leave_behind(&mut self, index: usize, slot: KeySlot, full: Option<OwnerKey>) {
        let mut staying = full.map(|owner| self.table.settled_with(owner)).unwrap_or_default();
        staying.insert(slot);
        self.table.scans.split(index, |slot| staying.contains(slot));
    }

    #[inline]
    fn push(
        &mut self,
        owner: OwnerKey,
        holder: Holder,
        slot: KeySlot,
        sequence: Sequence,
        read: Read<'_>,
    ) -> Result<(), Pause> {
        let owner = &mut self.table.owners[owner];
        if owner.id != OwnerId::default() && sequence >= owner.claimed_below {
            owner.claimed_below = sequence + CLAIM_STEP;
            let claim = KeyClaim { owner: owner.id, pushed_below: owner.claimed_below };
            self.outlet.consumers[holder.consumer as usize].send_claim(claim, self.round.clients, self.round.outputs);
        }
        self.outlet.push(holder, sequence, read, sequence < self.progress.pushed_below, self.round)?;
        self.progress.pushed_below = self.progress.pushed_below.max(sequence + 1);
        let rejected = &self.progress.rejected;
        self.table.pushed(slot, sequence, !rejected.is_empty() && rejected.contains(&sequence));
        Ok(())
    }

    /// Reads a message, as one step of the round.
    #[inline]
    fn read(&mut self, sequence: Sequence, cursor: &mut Cursor<'round>) -> Result<Read<'round>, Pause> {
        if self.round.steps >= self.until {
            return Err(Pause::Yielded);
        }
        let read = cursor.read(sequence, self.round.loader, self.round.outputs).ok_or(Pause::Idle)?;
        self.round.steps += 1;
        if read.1.was_read_back {
            self.until = self.backlog_until;
        }
        Ok(read)
    }

    #[inline]
    fn slot_of(&self, message: &Message<'_>) -> KeySlot {
        KeySlot::of(Key::of(&message.properties(), self.key))
    }

    #[inline]
    fn with_room(&self, owner: OwnerKey) -> Option<usize> {
        self.table.owners.with_room(owner, self.outlet.consumers, self.round.clients)
    }

    #[inline]
    fn holder_for(&self, consumer: usize, message: &Message<'_>) -> Option<Holder> {
        Some(Holder { consumer: consumer as u32, window: self.outlet.consumers[consumer].window_for(message)? })
    }
}
