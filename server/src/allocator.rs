//! Settings for glibc's allocator.
//!
//! Messages pass through buffers of up to a few MiB, which come and go at a steady pace. By default glibc maps each
//! afresh and gives it back at once, so that every page of it is faulted in and zeroed again on a shard's time.

/// Only a block larger than this gets a mapping of its own.
const MAPPED_BYTES_MIN: i32 = 8 << 20;
/// How much free memory each thread's heap may keep at its end.
const KEPT_BYTES_MAX: i32 = 32 << 20;

/// Call it before any thread is started.
pub(crate) fn keep_buffers() {
    // SAFETY: `mallopt` takes plain numbers, and no other thread can be allocating. A refusal only costs speed.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, MAPPED_BYTES_MIN);
        libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_BYTES_MAX);
    }
}
