//! All the key slots of an app: it moves them between owners, and keeps each owner's list of those that are ready.
//!
//! An event only marks a slot as changed. [`SlotTable::review`] then works out what follows from it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use rustc_hash::FxHashSet;
use slab::Slab;

use super::owners::Owners;
use super::scans::Scans;
use super::slot::{Obstacle, OwnerKey, Slot};
use crate::dispatch::consumer::Consumer;
use crate::dispatch::deliveries::SequenceMap;
use crate::dispatch::pace::TURN_STEPS_MAX;
use crate::id::{LogIndex, Sequence, Timestamp};
use crate::key_slot::{KEY_SLOTS, KeySlot, KeySlots};
use crate::store::queue::AppState;

const UNLOGGED: LogIndex = LogIndex(u64::MAX);

pub(super) struct SlotTable {
    slots: Box<[Slot]>,
    pub(super) owners: Owners,
    pub(super) scans: Scans,
    /// The slot of each message that is held, and whether the message is a stray.
    held: SequenceMap<(KeySlot, bool)>,
    /// The sum of the slots' waiting messages.
    waiting_count: usize,
    changed: KeySlots,
    /// The slots that have moved since that was last logged, and those whose entries have yet to commit.
    unlogged: KeySlots,
    uncommitted: KeySlots,
    committed: LogIndex,
    /// The messages that block a slot. Its next may go once they are gone, or their delay is over.
    blockers: BTreeMap<Sequence, KeySlot>,
    delayed: FxHashSet<Sequence>,
    delay_ends: BinaryHeap<Reverse<(Timestamp, Sequence)>>,
}

impl SlotTable {
    /// Starts with the owners that the log names, none of which has attached yet.
    pub(super) fn new(state: &AppState, now: Timestamp) -> Self {
        let mut slots: Box<[Slot]> = (0..KEY_SLOTS).map(|_| Slot::default()).collect();
        let mut owners = Owners::default();
        for (&id, owned) in &state.key_owners {
            let owner = Some(owners.expect(id, now));
            owned.iter().for_each(|slot| (slots[slot.index()].owner, slots[slot.index()].target) = (owner, owner));
        }
        let (scans, held, changed, unlogged, uncommitted, committed, blockers, delayed, delay_ends) =
            Default::default();
        Self {
            slots,
            owners,
            scans,
            held,
            waiting_count: 0,
            changed,
            unlogged,
            uncommitted,
            committed,
            blockers,
            delayed,
            delay_ends,
        }
    }

    #[inline]
    pub(super) fn slot(&self, slot: KeySlot) -> &Slot {
        &self.slots[slot.index()]
    }

    pub(super) fn slots(&self) -> &[Slot] {
        &self.slots
    }

    #[inline]
    pub(super) fn waiting_count(&self) -> usize {
        self.waiting_count
    }

    /// Whether it is worth looking for the slot's next message.
    #[inline]
    pub(super) fn is_hungry(&self, slot: &Slot) -> bool {
        slot.waiting_count() == 0 && slot.logged_at <= self.committed
    }

    /// Starts again from the oldest message, with one scan. No message may be held.
    pub(super) fn rewind(&mut self) {
        KeySlots::ALL.iter().for_each(|slot| self.drop_gone(slot, |_| true));
        self.scans = Scans::default();
    }

    /// The slots that an owner has and is to keep.
    pub(super) fn settled_with(&self, owner: OwnerKey) -> KeySlots {
        let is_settled = |slot: &Slot| slot.owner == Some(owner) && slot.target == Some(owner);
        KeySlots::ALL.iter().filter(|&slot| is_settled(self.slot(slot))).collect()
    }

    pub(super) fn is_held(&self, sequence: Sequence) -> bool {
        self.held.get(sequence).is_some()
    }

    #[inline]
    pub(super) fn obstacle(&self, slot: &Slot, next: Sequence) -> Option<Obstacle> {
        let is_delayed = !self.delayed.is_empty() && self.delayed.contains(&next);
        slot.obstacle(next, self.owners.inherited_below(slot), self.committed)
            .or(is_delayed.then_some(Obstacle::Delayed))
    }

    /// When [`review_changed`](Self::review_changed) or the log next has something to do.
    pub(super) fn due(&self) -> Option<Timestamp> {
        let waits = self.owners.iter().filter_map(|(_, owner)| owner.awaited_until);
        let delay = self.delay_ends.peek().map(|&Reverse((due, _))| due);
        waits.chain(delay).chain((!self.unlogged.is_empty()).then_some(Timestamp(0))).min()
    }

    /// A scan has found a message that cannot go at once.
    #[inline]
    pub(super) fn enqueue(&mut self, slot: KeySlot, sequence: Sequence, state: &AppState) {
        self.slots[slot.index()].enqueue(sequence);
        self.waiting_count += 1;
        if self.slot(slot).waiting_count() == 1 {
            self.place(slot, state);
        }
    }

    /// The slot with the oldest message that may go to `owner`, and that message.
    #[inline]
    pub(super) fn first_ready(&mut self, owner: OwnerKey, state: &AppState) -> Option<(KeySlot, Sequence)> {
        loop {
            let &Reverse((_, slot)) = self.owners[owner].ready.peek()?;
            let may_go =
                |&next: &Sequence| state.pending.contains(&next) && self.obstacle(self.slot(slot), next).is_none();
            if let Some(next) = self.slot(slot).next().filter(may_go) {
                return Some((slot, next));
            }
            self.end_ready(owner);
            self.review(slot, state);
        }
    }

    /// The message that [`first_ready`](Self::first_ready) gave has been pushed.
    #[inline]
    pub(super) fn dequeue(&mut self, owner: OwnerKey, slot: KeySlot, state: &AppState) {
        self.slots[slot.index()].dequeue();
        self.waiting_count -= 1;
        self.end_ready(owner);
        self.place(slot, state);
    }

    #[inline]
    pub(super) fn pushed(&mut self, slot: KeySlot, sequence: Sequence, was_rejected: bool) {
        self.slots[slot.index()].pushed(sequence, was_rejected);
        self.held.insert(sequence, (slot, false));
    }

    pub(super) fn add_stray(&mut self, slot: KeySlot, sequence: Sequence) {
        self.slots[slot.index()].add_stray();
        self.held.insert(sequence, (slot, true));
    }

    pub(super) fn set_unmatched(&mut self, slot: KeySlot, sequence: Sequence) {
        self.slots[slot.index()].unmatched = Some(sequence);
    }

    pub(super) fn delay(&mut self, sequence: Sequence, due: Timestamp) {
        self.delayed.insert(sequence);
        self.delay_ends.push(Reverse((due, sequence)));
    }

    /// A message's holder has let go of it. Returns its slot, unless it is a stray whose key has not been read yet.
    #[inline]
    pub(super) fn release(&mut self, sequence: Sequence) -> Option<KeySlot> {
        let (slot, is_stray) = self.held.remove(sequence)?;
        if self.slots[slot.index()].release(sequence, is_stray) {
            self.changed.insert(slot);
        }
        Some(slot)
    }

    /// A message has come back from its holder, and is to be delivered again before the later ones of its slot.
    pub(super) fn take_back(&mut self, sequence: Sequence, is_overdue: bool) {
        let Some(slot) = self.release(sequence) else { return };
        self.slots[slot.index()].is_overdue |= is_overdue;
        self.changed.insert(slot);
        // The scan will find a stray that it has not reached.
        if sequence < self.scans.position_of(slot) {
            self.slots[slot.index()].enqueue(sequence);
            self.waiting_count += 1;
        }
    }

    /// A message has been confirmed or given up on, or its delay is over.
    #[inline]
    pub(super) fn unblock(&mut self, sequence: Sequence) {
        if !self.blockers.is_empty()
            && let Some(slot) = self.blockers.remove(&sequence)
        {
            self.changed.insert(slot);
        }
    }

    /// The owner is gone for good, and holds nothing.
    pub(super) fn remove_owner(&mut self, owner: OwnerKey) {
        self.owners[owner].ready.clear();
        for slot in KeySlots::ALL.iter() {
            self.slots[slot.index()].target.take_if(|target| *target == owner);
            if self.slot(slot).owner == Some(owner) {
                self.hand_over(slot, None);
            }
        }
        self.owners.remove(owner);
    }

    /// Acts on all that has happened since the last round.
    pub(super) fn review_changed(&mut self, state: &AppState, consumers: &Slab<Consumer>, now: Timestamp) {
        self.end_waits(now);
        // Expiry and purges remove all messages below some point, and name none of them.
        let floor = state.pending.first().map_or(Sequence(u64::MAX), |range| range.start);
        while let Some(blocker) = self.blockers.first_entry().filter(|blocker| *blocker.key() < floor) {
            self.changed.insert(blocker.remove());
        }
        if std::mem::take(&mut self.owners.have_changed) {
            self.owners.deal(&mut self.slots, consumers);
            self.slots.iter_mut().for_each(|slot| slot.unmatched = None);
            self.changed = KeySlots::ALL;
        }
        std::mem::take(&mut self.changed).iter().for_each(|slot| self.review(slot, state));
    }

    /// The slots that have moved, by their new owners. They stand still until [`logged`](Self::logged) is called.
    pub(super) fn moves(&self) -> BTreeMap<Option<OwnerKey>, KeySlots> {
        let mut moves = BTreeMap::<_, KeySlots>::new();
        self.unlogged.iter().for_each(|slot| moves.entry(self.slot(slot).owner).or_default().insert(slot));
        moves
    }

    /// The moves are in the log up to `index`.
    pub(super) fn logged(&mut self, index: LogIndex) {
        self.unlogged.iter().for_each(|slot| self.slots[slot.index()].logged_at = index);
        self.uncommitted.insert_all(&std::mem::take(&mut self.unlogged));
    }

    /// Lets the slots go on whose moves are committed.
    pub(super) fn commit(&mut self, committed: LogIndex, state: &AppState) {
        self.committed = committed;
        for slot in std::mem::take(&mut self.uncommitted).iter() {
            match self.slot(slot).logged_at <= committed {
                true => self.review(slot, state),
                false => self.uncommitted.insert(slot),
            }
        }
    }

    /// Forgets the waiting messages below `floor`, which are gone.
    pub(super) fn forget_below(&mut self, floor: Sequence) {
        if self.waiting_count > 0 {
            KeySlots::ALL.iter().for_each(|slot| self.drop_gone(slot, |sequence| sequence < floor));
        }
        self.delayed.shrink_to(2 * self.delayed.len());
        self.delay_ends.shrink_to(2 * self.delay_ends.len());
        self.held.release_memory();
    }

    fn end_waits(&mut self, now: Timestamp) {
        for _ in 0..TURN_STEPS_MAX {
            let Some(&Reverse((_, sequence))) = self.delay_ends.peek().filter(|next| next.0.0 <= now) else { break };
            self.delay_ends.pop();
            self.delayed.remove(&sequence);
            self.unblock(sequence);
        }
        let late = self.owners.iter().filter(|(_, owner)| owner.awaited_until.is_some_and(|until| until <= now));
        for owner in Vec::from_iter(late.map(|(key, _)| key)) {
            (self.owners[owner].awaited_until, self.owners.have_changed) = (None, true);
            if self.owners[owner].consumer.is_none() {
                self.remove_owner(owner);
            }
        }
    }

    fn review(&mut self, slot: KeySlot, state: &AppState) {
        self.drop_gone(slot, |sequence| !state.pending.contains(&sequence));
        let entry = &mut self.slots[slot.index()];
        // An owner that is cut off may hold later messages, which are not overdue yet.
        entry.is_overdue &= entry.owner.is_some_and(|owner| self.owners[owner].awaited_until.is_none());
        if entry.is_overdue && entry.target == entry.owner {
            entry.target = self.owners.substitute(entry.owner, slot).or(entry.target);
            entry.is_overdue = entry.target != entry.owner;
        }
        self.place(slot, state);
    }

    /// Moves the slot if it is due and drained, and then lists it as ready or as blocked.
    #[inline]
    fn place(&mut self, slot: KeySlot, state: &AppState) {
        let is_leaving = self.slot(slot).owner != self.slot(slot).target;
        if is_leaving {
            self.move_if_drained(slot, state);
        }
        let Some(next) = self.slot(slot).next() else { return };
        let obstacle = self.obstacle(self.slot(slot), next);
        let entry = &mut self.slots[slot.index()];
        // A slot that is leaving may be kept back by this very message, which its owner has from an earlier leader.
        if is_leaving || matches!(obstacle, Some(Obstacle::Unmatched | Obstacle::Delayed)) {
            self.blockers.insert(next, slot);
        }
        if let (None, Some(owner), false) = (obstacle, entry.owner, entry.is_ready) {
            entry.is_ready = true;
            self.owners[owner].ready.push(Reverse((next, slot)));
        }
    }

    fn move_if_drained(&mut self, slot: KeySlot, state: &AppState) {
        self.drop_gone(slot, |sequence| !state.pending.contains(&sequence));
        let entry = self.slot(slot);
        let oldest = entry.next().unwrap_or_else(|| self.scans.position_of(slot));
        if entry.is_drained(oldest, self.owners.inherited_below(entry)) {
            self.hand_over(slot, entry.target);
        }
    }

    fn hand_over(&mut self, slot: KeySlot, successor: Option<OwnerKey>) {
        let entry = &mut self.slots[slot.index()];
        if let (Some(owner), true) = (entry.owner, entry.is_ready) {
            self.owners[owner].ready.retain(|&Reverse((_, ready))| ready != slot);
        }
        (entry.owner, entry.logged_at, entry.unmatched) = (successor, UNLOGGED, None);
        (entry.is_ready, entry.is_overdue) = (false, false);
        self.unlogged.insert(slot);
    }

    #[inline]
    fn end_ready(&mut self, owner: OwnerKey) {
        if let Some(Reverse((_, slot))) = self.owners[owner].ready.pop() {
            self.slots[slot.index()].is_ready = false;
        }
    }

    fn drop_gone(&mut self, slot: KeySlot, is_gone: impl Fn(Sequence) -> bool) {
        while self.slot(slot).next().is_some_and(&is_gone) {
            self.slots[slot.index()].dequeue();
            self.waiting_count -= 1;
        }
    }
}
