//! The positions up to which the key slots have been told of their messages.
//!
//! Usually one scan passes over each message once, for all slots. Slots that cannot keep up are left behind as a scan of
//! their own, which costs the same however long their backlog grows. A scan that reaches the next one joins it.

use std::ops::Range;

use crate::dispatch::loader::Bookmark;
use crate::id::Sequence;
use crate::key_slot::{KeySlot, KeySlots};
use crate::store::queue::AppState;

/// Each slot is in exactly one scan. They are ordered by position.
pub(super) struct Scans {
    scans: Vec<Scan>,
    /// How many times a scan has been run.
    turns: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Scan {
    /// The first message that it has not looked at.
    pub(super) position: Sequence,
    pub(super) slots: KeySlots,
    pub(super) bookmark: Bookmark,
}

impl Default for Scans {
    fn default() -> Self {
        let scan = Scan { position: Sequence(0), slots: KeySlots::ALL, bookmark: Bookmark::default() };
        Self { scans: vec![scan], turns: 0 }
    }
}

impl Scans {
    #[inline]
    pub(super) fn get_mut(&mut self, index: usize) -> &mut Scan {
        &mut self.scans[index]
    }

    pub(super) fn position_of(&self, slot: KeySlot) -> Sequence {
        self.scans.iter().find(|scan| scan.slots.contains(slot)).expect("every slot has a scan").position
    }

    /// No scan has looked at this message, or at any after it.
    pub(super) fn foremost(&self) -> Sequence {
        self.scans.last().expect("there is always a scan").position
    }

    /// The next scan to run, among those in which `wants_more` finds a slot, and what it said of that slot.
    ///
    /// Every other turn goes to the hindmost, so that scans join and the same messages are not read for each. The other
    /// turns go round, so that live messages do not wait while a scan catches up.
    pub(super) fn choose<T>(&self, visible: Sequence, wants_more: impl Fn(KeySlot) -> Option<T>) -> Option<(usize, T)> {
        let start = if self.turns.is_multiple_of(2) { 0 } else { self.turns / 2 % self.scans.len() };
        let mut unfinished =
            (start..self.scans.len()).chain(0..start).filter(|&index| self.scans[index].position < visible);
        unfinished.find_map(|index| Some((index, self.scans[index].slots.iter().find_map(&wants_more)?)))
    }

    /// The chosen scan has got somewhere. One that only waits for the disk keeps its turn, so that its read is used.
    pub(super) fn end_turn(&mut self) {
        self.turns += 1;
    }

    /// The next pending messages for a scan. If it has none before the scan ahead, it joins that one, and its index is
    /// no longer its own.
    pub(super) fn stretch(&mut self, index: usize, state: &AppState, visible: Sequence) -> Option<Range<Sequence>> {
        let end = self.scans.get(index + 1).map_or(visible, |ahead| ahead.position);
        let stretch = state.first_pending(&(self.scans[index].position..end));
        self.scans[index].position = stretch.as_ref().map_or(end, |stretch| stretch.start);
        if stretch.is_none() && index + 1 < self.scans.len() {
            let joining = self.scans.remove(index);
            self.scans[index].slots.insert_all(&joining.slots);
        }
        stretch
    }

    /// Leaves those of a scan's slots that `stays` chooses at the message where it stands. The rest pass that message.
    pub(super) fn split(&mut self, index: usize, stays: impl Fn(KeySlot) -> bool) {
        let scan = &mut self.scans[index];
        let behind = Scan { slots: scan.slots.iter().filter(|&slot| stays(slot)).collect(), ..*scan };
        if behind.slots != scan.slots {
            scan.slots.remove_all(&behind.slots);
            scan.position += 1;
            self.scans.insert(index, behind);
        }
    }
}
