//! The machine's floors: the latency of its bare disk and transports, which no broker on it can beat by much.

mod disk;
mod pipe;
mod relay;

use std::time::Duration;

pub use disk::{sequential_write_floor, synced_write_floor};
pub use relay::{Relay, relay_floor};

/// How long each floor is measured, unless the run itself is shorter.
pub(crate) const DURATION_MAX: Duration = Duration::from_secs(1);
