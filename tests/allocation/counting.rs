//! An allocator that counts its calls.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

static BY_ALL: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// It has no destructor, so it can be used at any point in a thread's life.
    static BY_THIS_THREAD: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count() {
    BY_ALL.fetch_add(1, Ordering::Relaxed);
    BY_THIS_THREAD.set(BY_THIS_THREAD.get() + 1);
}

// SAFETY: every call goes to the system's allocator unchanged, and counting neither allocates nor panics.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count();
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract, and the system's allocator made the block.
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count();
        // SAFETY: as for `dealloc`.
        unsafe { System.realloc(pointer, layout, size) }
    }
}

/// The allocations during `work`: by this thread, and by all others.
pub(crate) fn allocations(work: impl FnOnce()) -> (u64, u64) {
    let (all, own) = (BY_ALL.load(Ordering::Relaxed), BY_THIS_THREAD.get());
    work();
    let own = BY_THIS_THREAD.get() - own;
    (own, BY_ALL.load(Ordering::Relaxed) - all - own)
}
