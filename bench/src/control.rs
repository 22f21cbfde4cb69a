//! Stops a run from another thread, and shows its progress.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::Error;

/// What other threads may do to a run, and see of it.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Control {
    /// Set this, as from a signal handler, to end the work with [`Error::Interrupted`].
    pub stop: Arc<AtomicBool>,
    /// The messages that the present run has sent.
    pub sent: AtomicU64,
}

impl Control {
    /// Fails once `stop` is set.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        if self.stop.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}
