//! Divides the budget between ordinary entries and the reserves that keep a full journal able to empty itself.
//!
//! Space is counted in whole allocated files. The reserves, most important first, are for the next checkpoints, for one
//! segment of compaction, and for essential entries such as confirms. Ordinary entries get the rest.

/// Files kept beyond the reserve, so that one is still there for ordinary entries just after the log took another.
const SEGMENTS_AHEAD: usize = 2;

/// The journal's files and reserves at one moment. Every count is of segment files.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Space {
    pub(super) entry_bytes_max: u64,
    /// The most data that one more entry in the log's head segment could hold.
    pub(super) head_room_bytes: u64,
    pub(super) files: usize,
    pub(super) files_max: usize,
    /// The files that the budget still allows, counting one that is being created. 0 while the disk is full.
    pub(super) obtainable: usize,
    /// The allocated files that hold nothing yet: the spares, and the log's next segment.
    pub(super) free: usize,
    pub(super) spares: usize,
    pub(super) checkpoint_reserve: usize,
    pub(super) cold_reserve: usize,
    pub(super) essential_reserve: usize,
}

impl Space {
    pub(super) fn room(&self) -> u64 {
        match self.free.saturating_sub(self.over_budget()).checked_sub(self.reserved()) {
            None => 0,
            Some(0) => self.log_room(0),
            Some(secured) => self.log_room(secured + self.obtainable),
        }
    }

    pub(super) fn essential_room(&self) -> u64 {
        // The head segment is the log's whatever happens, since nothing else could use the rest of it.
        self.log_room(self.free.saturating_sub(self.checkpoint_reserve + self.cold_reserve))
    }

    fn log_room(&self, segments: usize) -> u64 {
        self.head_room_bytes + segments as u64 * self.entry_bytes_max
    }

    /// More than 0 after a start with a smaller budget.
    pub(super) fn over_budget(&self) -> usize {
        self.files.saturating_sub(self.files_max)
    }

    pub(super) fn reserved(&self) -> usize {
        self.checkpoint_reserve + 1 + self.essential_reserve
    }

    /// How many free files the journal tries to keep.
    pub(super) fn free_wanted(&self) -> usize {
        self.reserved() + SEGMENTS_AHEAD
    }

    pub(super) fn has_spare_for_log(&self) -> bool {
        self.spares > self.checkpoint_reserve + self.cold_reserve
    }

    pub(super) fn has_spare_for_cold(&self) -> bool {
        let beyond_essentials = self.free > self.checkpoint_reserve + self.essential_reserve;
        self.spares > self.checkpoint_reserve && (beyond_essentials || self.cold_reserve > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_entries_run_out_before_essential_ones_and_those_before_compaction() {
        let reserves = Space { checkpoint_reserve: 2, cold_reserve: 1, essential_reserve: 2, ..Space::default() };
        let spaces = [6, 5, 3, 2].map(|free| Space { entry_bytes_max: 100, free, spares: free, ..reserves });
        let found = spaces.map(|space| (space.room(), space.essential_room(), space.has_spare_for_cold()));
        assert_eq!(found, [(100, 300, true), (0, 200, true), (0, 0, true), (0, 0, false)]);
    }
}
