//! The client against a recorded BlazingMQ broker, and against a mock under a fake clock or on loopback.

mod checks;
mod drivers;
mod failover;
mod feeds;
mod messages;
/// The mock broker, which the examples in the documentation and the benchmark use too.
pub mod mock;
mod modes;
mod pair;
mod queues;
mod recordings;
mod restarts;
