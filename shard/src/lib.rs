//! One core's share of a Tickspool broker.
//!
//! A [`Shard`] is a state machine. It holds clients' sessions and some of the partitions, and reaches the other shards
//! and the node through [`Link`]s. It is told the time, its sockets are behind the [`Network`] trait, and its disk
//! requests are values, so the same code runs in production and under a simulator.
//!
//! [`runtime`] is the production side: pinned executors, epoll and O_DIRECT files.
//!
//! This crate is a part of the `tickspool` program, and its API may change in any release.

mod access;
mod config;
mod connection;
mod link;
mod message;
mod network;
mod partition;
mod peer;
pub mod runtime;
mod session;
mod shard;
mod wiring;

pub use access::{Login, NewClient, Secret, UserTable};
pub use config::{Now, ShardConfig};
pub use link::{Link, link};
pub use message::{FromNode, ShardQuery, ToNode};
pub use network::Network;
pub use partition::{
    NodeReport, PartitionError, PartitionPlan, Report, Standing, clock_in_notes, entries_at, names_peers, records_in,
    replay,
};
pub use peer::message::{Concern, Lane, NodeId, PEER_PROTOCOL_VERSION};
pub use peer::{Channel, echo_peer_messages};
pub use shard::{Shard, Wake};
pub use wiring::{NodeLink, ShardLinks, connect_members, connect_shards};
