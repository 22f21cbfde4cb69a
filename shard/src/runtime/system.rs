//! The system's clocks and randomness.

use std::io;

use rustix::time::{ClockId, clock_gettime};

use crate::config::Now;

/// Reads both clocks.
pub fn now() -> Now {
    Now { monotonic: monotonic_nanos(), wall: nanos(ClockId::Realtime) }
}

/// Reads the clock that deadlines are on.
pub fn monotonic_nanos() -> u64 {
    nanos(ClockId::Monotonic)
}

/// Draws a number that is fit for keys.
///
/// # Errors
/// The kernel has no source of randomness.
pub fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    // Up to 256 bytes, the call is never cut short.
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u128::from_ne_bytes(bytes))
}

fn nanos(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec.max(0) as u64 * 1_000_000_000 + time.tv_nsec as u64
}
