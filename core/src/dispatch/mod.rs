//! The leader's half of a partition: it decides what to store and whom to give it to.
//!
//! [`Dispatcher`] routes each request to the parts below, and orders their work within a turn. Nothing here outlives a
//! term. Consumers, windows and messages in flight are rebuilt as sessions attach again.
//!
//! | Job | Parts |
//! |---|---|
//! | log a decision, and hold back what depends on it | `proposer`, `proposals` |
//! | keep the leader's state for each queue | `queues`, `queue`, `schedule`, `sweep` |
//! | take posted messages in | `intake`, `batch_builder`, `key_gate`, `quota`, `usage_gossip`, `history_alarms` |
//! | choose a consumer for each message | `app`, `router`, `shortlist`, `keyed`, `outlet`, `consumer`, `deliveries`, `round`, `pace` |
//! | serve listeners, replays and last values | `feed` |
//! | read a message and push it | `loader`, `clients`, `push_writer` |
//! | take confirms and rejects | `settle`, `dead_letters` |
//! | answer operators | `admin`, `redrive`, `meter` |

mod admin;
mod app;
mod batch_builder;
mod clients;
mod config;
mod consumer;
mod dead_letters;
mod deliveries;
mod dispatcher;
mod feed;
mod history_alarms;
mod intake;
mod key_gate;
mod keyed;
mod loader;
mod meter;
mod outlet;
mod pace;
mod proposals;
mod proposer;
mod push_writer;
mod queue;
mod queues;
mod quota;
mod redrive;
mod round;
mod router;
mod schedule;
mod settle;
mod shortlist;
mod sweep;
#[cfg(test)]
mod tests;
mod usage_gossip;

pub use self::clients::PUSH_CREDIT_BYTES;
pub use self::config::{DispatchConfig, Space};
pub use self::dispatcher::Dispatcher;
pub use self::proposals::{Entry, Watermarks};
