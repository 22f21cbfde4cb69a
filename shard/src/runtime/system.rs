//! The system's clocks and randomness.

use std::io;

use rustix::time::{ClockId, clock_gettime};

use crate::config::Now;

/// The two clocks run at one rate, so their distance changes only when the wall clock is set.
const DISTANCE_CHECK_NANOS: u64 = 1_000_000;

/// Gives the time on both clocks for the price of reading one.
#[derive(Default)]
pub(super) struct Clock {
    /// The last reading of both.
    checked: Option<Now>,
}

impl Clock {
    #[inline]
    pub(super) fn now(&mut self) -> Now {
        let monotonic = monotonic_nanos();
        self.checked.take_if(|checked| monotonic >= checked.monotonic + DISTANCE_CHECK_NANOS);
        let checked = self.checked.get_or_insert_with(|| Now { monotonic, wall: wall_nanos() });
        Now { monotonic, wall: checked.wall + (monotonic - checked.monotonic) }
    }
}

/// Reads the clock that deadlines are on.
pub fn monotonic_nanos() -> u64 {
    nanos(ClockId::Monotonic)
}

/// Reads the time since the Unix epoch.
pub fn wall_nanos() -> u64 {
    nanos(ClockId::Realtime)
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
