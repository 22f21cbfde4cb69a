//! Divides the budget between ordinary entries and the reserves that keep a full journal able to empty itself.
//!
//! Space is counted in whole allocated files. From the last to be given up to the first, they are kept for: the next
//! checkpoints; one segment of compaction; essential entries; ordinary entries.

use super::Journal;

/// Files kept beyond the reserve, so that one is still there for ordinary entries just after the log took another.
const SEGMENTS_AHEAD: usize = 2;

impl Journal {
    /// The bytes of ordinary entries that can be appended before only the reserve is left.
    ///
    /// Any one entry within this and [`Self::entry_bytes_max`] has its space allocated already, and cannot fail for
    /// lack of it. Headers and padding take room too, so ask again before each append. The figure includes budget that
    /// is not allocated yet, but only while a whole segment is secured and the file system has not refused one.
    pub fn room(&self) -> u64 {
        let free = self.free_segments().saturating_sub(self.files_over_budget());
        match free.checked_sub(self.reserved_segments()) {
            None => 0,
            Some(0) => self.log_room(0),
            Some(secured) => self.log_room(secured + self.files_obtainable()),
        }
    }

    /// Whether [`Self::room`] is about to grow with no help, because a file is being allocated or recycled. While this
    /// holds, let entries that do not fit wait rather than refuse them.
    pub fn room_is_coming(&self) -> bool {
        self.segments.retiring > 0 || (self.files_obtainable() > 0 && self.free_segments() < self.segments_wanted())
    }

    /// The allocated bytes left for small entries that free space, such as confirms and purges, once [`Self::room`]
    /// is 0. Checkpoints and compaction keep their own reserves beyond it.
    pub fn essential_room(&self) -> u64 {
        // The head segment is the log's whatever happens, since nothing else could use the rest of it.
        self.log_room(self.free_segments().saturating_sub(self.checkpoint_reserve() + self.cold_reserve()))
    }

    /// Reserves space for two checkpoints whose slices total `bytes`: the published one and the next.
    ///
    /// Keep the estimate ahead of the truth. Space that entries have taken cannot be reserved afterwards.
    pub fn set_checkpoint_estimate(&mut self, bytes: u64) {
        if self.checkpoints.estimate != bytes {
            self.checkpoints.estimate = bytes;
            self.wake();
        }
    }

    /// The disk space that the journal's files take.
    pub fn allocated_bytes(&self) -> u64 {
        let geometry = self.context.geometry;
        self.segments.slots.len() as u64 * u64::from(geometry.segment_bytes) + 2 * u64::from(geometry.manifest_bytes())
    }

    /// Whether the file system refused the last new segment.
    pub fn is_disk_full(&self) -> bool {
        self.allocation.is_disk_full()
    }

    fn log_room(&self, segments: usize) -> u64 {
        let head = if self.segments.waiting.is_empty() { self.log.stream.head_room().unwrap_or(0) } else { 0 };
        u64::from(head) + segments as u64 * self.entry_bytes_max() as u64
    }

    /// The allocated files that hold nothing yet.
    pub(super) fn free_segments(&self) -> usize {
        self.segments.spares.len() + usize::from(self.log.next.is_some())
    }

    pub(super) fn files_max(&self) -> usize {
        self.context.geometry.files_max(self.options.budget_bytes)
    }

    /// Not 0 after a start with a smaller budget.
    pub(super) fn files_over_budget(&self) -> usize {
        self.segments.slots.len().saturating_sub(self.files_max())
    }

    /// The files that the budget still allows, counting one that is being created.
    pub(super) fn files_obtainable(&self) -> usize {
        let files = self.segments.slots.len() - usize::from(self.allocation.is_busy());
        if self.is_disk_full() { 0 } else { self.files_max().saturating_sub(files) }
    }

    pub(super) fn segments_wanted(&self) -> usize {
        self.reserved_segments() + SEGMENTS_AHEAD
    }

    pub(super) fn reserved_segments(&self) -> usize {
        self.checkpoint_reserve() + 1 + self.essential_reserve()
    }

    /// A confirm can cost a whole block. One large segment holds thousands of them.
    pub(super) fn essential_reserve(&self) -> usize {
        if self.segment_bytes() < 16 << 20 { 2 } else { 1 }
    }

    /// Compaction may always begin one segment between two checkpoints.
    pub(super) fn cold_reserve(&self) -> usize {
        usize::from(!self.cold.began_segment)
    }

    /// The files that the checkpoint in progress, or the next, and the one after it may still need.
    pub(super) fn checkpoint_reserve(&self) -> usize {
        let checkpoints = &self.checkpoints;
        let capacity = self.entry_bytes_max() as u64;
        // Headers, padding and the closing entry.
        let bytes = checkpoints.estimate.saturating_add(checkpoints.estimate / 16 + (16 << 10));
        // A slice that does not fit the rest of a segment leaves that rest empty.
        let filled = capacity - checkpoints.slice_bytes_largest.min(capacity / 2);
        let each = if bytes <= capacity { 1 } else { bytes.div_ceil(filled).min(self.files_max() as u64) as usize };
        (2 * each - checkpoints.published.segment_count.min(each)).saturating_sub(checkpoints.draft_segment_count())
    }
}
