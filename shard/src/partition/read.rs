//! Reads what a store's address names back from the journal.

use tickspool_core::BatchAddress;
use tickspool_journal::{Entries, Journal, Unreadable};

use super::consensus::RECORDS;
use super::place::position_of;

/// Starts to read the records at `address`.
pub(super) fn start_read(journal: &mut Journal, address: BatchAddress, token: u64) -> Result<(), Unreadable> {
    journal.read_entries(position_of(address.place), address.length as usize, entries_at(address), token)
}

/// How to join the records in what is read from `address`, if that runs across entries.
pub fn entries_at(address: BatchAddress) -> Option<Entries> {
    address.extent.map(|extent| Entries { first_bytes: extent.first_entry_bytes as usize, kind: RECORDS })
}
