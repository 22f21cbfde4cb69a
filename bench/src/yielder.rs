//! Lets other threads run on the core of a polling loop.

use std::time::{Duration, Instant};

const BUSY_STRETCH_MAX: Duration = Duration::from_micros(50);

/// Yields a polling loop's core whenever it is idle, and at short intervals while it is busy.
///
/// The server may share the core. Even if it does not, the kernel finishes a synced write on the core that takes the
/// disk's interrupt, and a loop that never yields there holds up each of the server's writes for a scheduler slice.
pub struct Yielder {
    yielded_at: Instant,
}

impl Default for Yielder {
    fn default() -> Self {
        Self { yielded_at: Instant::now() }
    }
}

impl Yielder {
    /// Ends a turn of the loop, and says whether it yielded.
    pub fn end_turn(&mut self, has_moved: bool) -> bool {
        let yields = !has_moved || self.yielded_at.elapsed() >= BUSY_STRETCH_MAX;
        if yields {
            std::thread::yield_now();
            self.yielded_at = Instant::now();
        }
        yields
    }
}
