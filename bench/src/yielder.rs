//! Lets other threads run on the core of a polling loop.

use std::time::{Duration, Instant};

use crate::Control;

const BUSY_STRETCH_MAX: Duration = Duration::from_micros(50);

/// Yields a polling loop's core whenever it is idle, and at short intervals while it is busy.
///
/// The server may share the core. Even if it does not, the kernel may need that core to finish the write of a server other
/// than Tickspool, or of the disk's floor.
pub struct Yielder {
    never_yields: bool,
    yielded_at: Instant,
}

impl Yielder {
    /// A yielder that does nothing if [`Control::never_yields`] is set.
    pub fn new(control: &Control) -> Self {
        Self { never_yields: control.never_yields, yielded_at: Instant::now() }
    }

    /// Ends a turn of the loop, and says whether it yielded.
    pub fn end_turn(&mut self, has_moved: bool) -> bool {
        let yields = !self.never_yields && (!has_moved || self.yielded_at.elapsed() >= BUSY_STRETCH_MAX);
        if yields {
            std::thread::yield_now();
            self.yielded_at = Instant::now();
        }
        yields
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_turn_yields_unless_the_generator_never_does() {
        for never_yields in [false, true] {
            let mut yielder = Yielder::new(&Control { never_yields, ..Control::default() });
            assert_eq!(yielder.end_turn(false), !never_yields);
        }
    }
}
