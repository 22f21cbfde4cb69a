//! Turns the place that a store knows a batch by into the journal's position, and reads from there.

use tickspool_core::{BatchAddress, Place};
use tickspool_journal::{Entries, Journal, Position, Unreadable};

use super::consensus::RECORDS;

pub(super) fn position_of(place: Place) -> Position {
    Position::from_bits(place.0).expect("a batch in the journal has a place")
}

/// Starts to read the records at `address`.
pub(super) fn read(journal: &mut Journal, address: BatchAddress, token: u64) -> Result<(), Unreadable> {
    let entries =
        address.extent.map(|extent| Entries { first_bytes: extent.first_entry_bytes as usize, kind: RECORDS });
    journal.read_entries(position_of(address.place), address.length as usize, entries, token)
}
