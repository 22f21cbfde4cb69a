//! The memory that a broker shares with one client.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | the head and the two flags of the ring to the broker, 128 bytes apart |
//! | 512 | those of the ring to the client |
//! | 4 KiB | the bytes of the ring to the broker |
//! | 260 KiB | those of the ring to the client |

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{self, AtomicU64, Ordering};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

use super::ring::{Memory, Word};

/// As much as a shard reads from one client in a turn.
const RING_BYTES: usize = 256 << 10;
/// Processors fetch cache lines in pairs, so no word shares a pair with another.
const WORD_STRIDE: usize = 128;
/// A reader that waits keeps fetching this many lines after the header, so that a small frame's all travel at once.
const PREFETCHED_LINES: usize = 7;
const WORDS_PER_RING: usize = 4;
const CONTROL_BYTES: usize = 4 << 10;
/// The shared memory of one client.
pub const REGION_BYTES: usize = CONTROL_BYTES + 2 * RING_BYTES;

/// Which of the two rings.
#[derive(Clone, Copy)]
pub(super) enum Direction {
    ToBroker,
    ToClient,
}

/// A mapping of [`REGION_BYTES`], whose file can never become shorter.
#[derive(Debug)]
pub(super) struct Region(NonNull<u8>);

// SAFETY: the mapping belongs to no thread, and is reached only through atomics and copies, as another process is
// always free to write it.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

/// One ring's part of a region.
#[derive(Debug)]
pub(super) struct RingMemory {
    /// Keeps the mapping that the pointers are into.
    _region: Arc<Region>,
    words: NonNull<u8>,
    bytes: NonNull<u8>,
}

// SAFETY: the pointers are into the region, for which this holds.
unsafe impl Send for RingMemory {}
// SAFETY: as above.
unsafe impl Sync for RingMemory {}

impl Region {
    /// Makes the file for a new region. With its size sealed, nothing that a client does can cause a SIGBUS.
    pub(super) fn create_file() -> io::Result<OwnedFd> {
        let file = rustix::fs::memfd_create("tickspool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // A lack of memory is an error here, where at a page's first use it would be a signal.
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, REGION_BYTES as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// Maps every page now, so that no message meets a page fault.
    pub(super) fn map(file: impl AsFd) -> io::Result<Arc<Self>> {
        let is_sealed = rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !is_sealed || rustix::fs::fstat(&file)?.st_size != REGION_BYTES as i64 {
            return Err(io::Error::other("the shared memory is not sealed at the right size"));
        }
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: the kernel chooses the address, so nothing that exists is replaced.
        let start = unsafe { rustix::mm::mmap(ptr::null_mut(), REGION_BYTES, protection, flags, file, 0) }?;
        Ok(Arc::new(Self(NonNull::new(start.cast()).expect("the kernel maps nothing at zero"))))
    }

    pub(super) fn ring(self: &Arc<Self>, direction: Direction) -> RingMemory {
        let index = direction as usize;
        // SAFETY: the index is 0 or 1, so both offsets are within the mapping.
        let (words, bytes) = unsafe {
            (self.0.add(index * WORDS_PER_RING * WORD_STRIDE), self.0.add(CONTROL_BYTES + index * RING_BYTES))
        };
        RingMemory { _region: Arc::clone(self), words, bytes }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and each pointer into it has held a share of this value.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), REGION_BYTES) };
    }
}

impl RingMemory {
    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        let control = |index| self.words.as_ptr().wrapping_add(index * WORD_STRIDE);
        let address = match word {
            Word::Header(offset) => self.span(offset / Self::LINE_BYTES * Self::LINE_BYTES, Self::HEADER_BYTES),
            Word::Head => control(0),
            Word::ReaderSleeps => control(1),
            Word::WriterSleeps => control(2),
        };
        // SAFETY: the word is within the mapping and aligned, and stays mapped while `self` lives. An atomic may change
        // behind a reference, and any bits are a valid value.
        unsafe { AtomicU64::from_ptr(address.cast()) }
    }

    #[inline]
    fn span(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= RING_BYTES && length <= RING_BYTES - offset);
        // SAFETY: the offset is within the ring.
        unsafe { self.bytes.add(offset).as_ptr() }
    }
}

impl Memory for RingMemory {
    const CAPACITY: usize = RING_BYTES;
    const LINE_BYTES: usize = 64;
    const HEADER_BYTES: usize = size_of::<AtomicU64>();

    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline]
    fn swap(&self, word: Word, value: u64) -> u64 {
        self.word(word).swap(value, Ordering::Relaxed)
    }

    #[inline]
    fn fence(&self) {
        atomic::fence(Ordering::SeqCst);
    }

    #[inline]
    fn copy_in(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `span` has checked the bounds. No slice of the ring is ever made, so `bytes` is elsewhere.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.span(offset, bytes.len()), bytes.len()) };
    }

    #[inline]
    fn copy_out(&self, offset: usize, into: &mut [MaybeUninit<u8>]) {
        // SAFETY: as for `copy_in`. A process that writes meanwhile changes which bytes are copied, and any are valid.
        unsafe { ptr::copy_nonoverlapping(self.span(offset, into.len()), into.as_mut_ptr().cast(), into.len()) };
        // Without this, the compiler could serve a later read of the copy from the ring, and so undo a check of it.
        atomic::compiler_fence(Ordering::SeqCst);
    }

    #[inline]
    fn prefetch_after(&self, offset: usize) {
        for line in 1..=PREFETCHED_LINES {
            prefetch(self.bytes.as_ptr().wrapping_add(offset + line * Self::LINE_BYTES));
        }
    }
}

#[inline]
fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction. It is only a hint, and never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_keeps_its_size_and_one_that_might_not_is_refused() {
        let file = Region::create_file().unwrap();
        assert!(rustix::fs::ftruncate(&file, 0).is_err() && Region::map(&file).is_ok());

        let unsealed = rustix::fs::memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&unsealed, REGION_BYTES as u64).unwrap();
        assert!(Region::map(&unsealed).is_err());
    }
}
