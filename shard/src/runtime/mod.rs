//! The broker on a real machine. This is the only part of the crate that touches the system, or knows of glommio.
//!
//! Each shard is one task on its own pinned executor. The thread that calls [`Broker::run`] is the *host*: it accepts
//! connections, reads domain files and writes the log, so that no shard ever blocks.

mod directory;
mod disk;
mod domains;
mod doorbell;
mod error;
mod executor;
mod host;
mod letters;
mod machine;
pub mod offline;
mod sockets;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

pub use self::error::BrokerError;
pub use self::host::{Broker, Stopper};
pub use self::machine::allowed_cores;

/// Everything that a broker is started with.
#[derive(Clone, Debug)]
pub struct BrokerConfig {
    /// Where clients connect.
    pub listen: SocketAddr,
    /// Made if it is missing.
    pub data_dir: PathBuf,
    /// The folder of domain files, or `None` for the built-in domains.
    pub domains: Option<PathBuf>,
    /// The CPU of each shard.
    pub cores: Vec<usize>,
    /// The partitions of a new data directory, if not one for each shard.
    pub partitions: Option<u16>,
    /// The disk budget, which the partitions share equally.
    pub journal_bytes: u64,
    /// Whether to write the whole budget before serving.
    pub preallocate: bool,
    /// The least time between two writes of a partition's log.
    pub write_interval_min: Duration,
    /// Each partition's cache of messages.
    pub cache_bytes: u64,
    /// Each partition's history of GUIDs. A small journal lowers it.
    pub deduplication_bytes: u64,
    /// Whether shards spin instead of sleeping.
    pub poll: bool,
    /// How long a connection may be silent before it is probed.
    pub heartbeat_interval: Duration,
    /// How long a queue may be empty and unattached before it is collected.
    pub queue_keepalive: Duration,
}
