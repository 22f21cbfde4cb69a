//! Shared memory: its latency and rates beside TCP's and the rivals', and what idle clients cost.

mod comparison;
mod idle_clients;

pub(crate) use self::comparison::compare;
pub(crate) use self::idle_clients::{beside_live_queue, cpu_time};
