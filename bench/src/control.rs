//! Stops a run from another thread, shows its progress, and says whether it shares its core.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::Error;

/// How a run gets on with other threads: what they may do to it and see of it, and whether they get its core.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Control {
    /// Set this, as from a signal handler, to end the work with [`Error::Interrupted`].
    pub stop: Arc<AtomicBool>,
    /// The messages that the present run has sent.
    pub sent: AtomicU64,
    /// Whether the generator spins without ever yielding its core, as a trading client does.
    pub never_yields: bool,
}

impl Control {
    /// Fails once `stop` is set.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        if self.stop.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}
