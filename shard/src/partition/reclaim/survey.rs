//! What each segment holds, and which are worth copying out.

use std::collections::{BTreeMap, BTreeSet};

use tickspool_core::BatchAddress;
use tickspool_journal::{Journal, SegmentId, SegmentKind};

use crate::partition::place::position_of;

/// What the journal adds to each copy.
const COLD_OVERHEAD_BYTES: u64 = 40;
/// A log segment with an extent for every so many bytes has many queues' batches in turn. Copying it sorts those by
/// queue, which shrinks the index and what a replay has to read.
const SCATTERED_EXTENT_BYTES: u64 = 4 << 10;

#[derive(Default)]
pub(super) struct Survey(BTreeMap<SegmentId, Contents>);

#[derive(Clone, Copy, Default)]
struct Contents {
    /// What copying it all would take.
    live_bytes: u64,
    extents: u64,
}

/// The segments to copy out, and the room that the journal will have gained after that.
pub(super) struct Victims {
    pub(super) segments: BTreeSet<SegmentId>,
    pub(super) gain: u64,
}

impl Survey {
    pub(super) fn add(&mut self, address: BatchAddress, bytes: u64) {
        let contents = self.0.entry(segment_of(address)).or_default();
        contents.live_bytes += bytes + COLD_OVERHEAD_BYTES;
        contents.extents += u64::from(address.extent.is_some());
    }

    /// The batches may have come, or grown, since they were surveyed.
    pub(super) fn remove(&mut self, address: BatchAddress, bytes: u64) {
        self.0.entry(segment_of(address)).and_modify(|contents| {
            contents.live_bytes = contents.live_bytes.saturating_sub(bytes + COLD_OVERHEAD_BYTES);
            contents.extents = contents.extents.saturating_sub(1);
        });
    }

    /// What emptying every segment would gain that frees more than it takes to copy.
    pub(super) fn gain_by_copying(&self, journal: &Journal) -> u64 {
        let segment_bytes = u64::from(journal.segment_bytes());
        let closed = journal.segments().filter(|segment| !segment.open);
        let live = closed.map(|segment| self.0.get(&segment.id).map_or(0, |contents| contents.live_bytes));
        live.filter(|&bytes| bytes <= segment_bytes / 2).map(|bytes| segment_bytes - bytes).sum()
    }

    /// The sparsest segments, as far as `allowance` goes. Under pressure it is worth copying more for less.
    pub(super) fn choose_victims(&self, is_urgent: bool, mut allowance: u64, journal: &Journal) -> Victims {
        let segment_bytes = u64::from(journal.segment_bytes());
        let live_max = if is_urgent { segment_bytes * 3 / 4 } else { segment_bytes / 4 };
        let mut sparse = Vec::from_iter(journal.segments().filter(|segment| !segment.open).filter_map(|segment| {
            let Contents { live_bytes, extents } = self.0.get(&segment.id).copied().unwrap_or_default();
            let is_scattered = segment.kind == SegmentKind::Log && extents * SCATTERED_EXTENT_BYTES > segment_bytes;
            (live_bytes <= live_max || (is_scattered && !is_urgent)).then_some((live_bytes, segment.id))
        }));
        sparse.sort_unstable();
        let mut victims = Victims { segments: BTreeSet::new(), gain: 0 };
        for (bytes, segment) in sparse {
            let Some(left) = allowance.checked_sub(bytes) else { break };
            (allowance, victims.gain) = (left, victims.gain + segment_bytes.saturating_sub(bytes));
            victims.segments.extend((bytes > 0).then_some(segment));
        }
        victims
    }
}

/// The most that a cycle sets out to copy.
///
/// Copies go in the queues' order, so a cycle that runs out of space may empty none of its victims, and has then spent
/// the reserve for nothing. So it counts on the open cold segment, the reserved one and whole free ones, less some for
/// padding. The log grows meanwhile, so it also takes on no more than it can finish soon.
pub(super) fn copy_allowance(segment_bytes: u64, cold_room: u64, room: u64) -> u64 {
    let space = cold_room + (1 + room / segment_bytes) * segment_bytes;
    (space * 7 / 8).min(4 * segment_bytes)
}

pub(super) fn segment_of(address: BatchAddress) -> SegmentId {
    position_of(address.place).segment()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_journal_copies_no_more_than_its_reserve_holds() {
        let allowances = [(0, 0), (0, 799), (400, 0), (0, 800), (0, 80_000)];
        assert_eq!(allowances.map(|(cold, room)| copy_allowance(800, cold, room)), [700, 700, 1050, 1400, 3200]);
    }
}
