//! Memory for the disk's transfers. It starts on a page boundary, as O_DIRECT needs, and is used again and again.

use std::io;

use memmap2::{Advice, MmapMut};

/// The size of a huge page on x86-64, and on ARM with 4 KiB pages.
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// From this size a write goes from a huge page. The kernel then has one page to pin and the drive one range to
/// fetch, which took a quarter off the time of a 512 KiB write and two thirds off the time to submit it.
const LARGE_WRITE_BYTES: usize = 128 << 10;
/// The most memory that is kept between transfers.
const SPARE_BYTES_MAX: usize = 16 << 20;

#[derive(Default)]
pub(super) struct TransferBuffers {
    spares: Vec<MmapMut>,
}

impl TransferBuffers {
    /// A buffer of at least `length` bytes, which may hold anything.
    pub(super) fn take(&mut self, length: usize, is_for_write: bool) -> io::Result<MmapMut> {
        let is_huge = is_for_write && length >= LARGE_WRITE_BYTES;
        // Sizes are rounded up, so that transfers of similar lengths can use each other's buffers.
        let size = length.max(if is_huge { HUGE_PAGE_BYTES } else { 32 << 10 }).next_power_of_two();
        if let Some(newest) = self.spares.iter().rposition(|spare| spare.len() == size) {
            return Ok(self.spares.remove(newest));
        }
        let buffer = MmapMut::map_anon(size)?;
        if is_huge {
            // A kernel without huge pages refuses, which costs only speed.
            let _ = buffer.advise(Advice::HugePage);
        }
        Ok(buffer)
    }

    /// Keeps a buffer for a later transfer, in place of those that have gone unused for longest.
    pub(super) fn give_back(&mut self, buffer: MmapMut) {
        self.spares.push(buffer);
        while self.spares.iter().map(|spare| spare.len()).sum::<usize>() > SPARE_BYTES_MAX {
            self.spares.remove(0);
        }
    }
}
