//! Weighs a value by the memory that dropping it frees, so that the broker needs no hook to have its buffers measured.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// It has no destructor, so it can be used at any point in a thread's life.
    static FREED_BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged, and the count neither allocates nor panics.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED_BYTES.set(FREED_BYTES.get().wrapping_add(layout.size()));
        // SAFETY: the caller keeps the same contract, and the system's allocator made the block.
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as for `dealloc`.
        unsafe { System.realloc(pointer, layout, size) }
    }
}

/// Drops `value`, and returns the bytes that it alone kept alive.
pub(crate) fn weigh<T>(value: T) -> u64 {
    let before = FREED_BYTES.get();
    drop(value);
    FREED_BYTES.get().wrapping_sub(before) as u64
}
