//! The broker on a real machine. This is the only part of the crate that touches the system, or knows of glommio.
//!
//! Each shard is one task on its own pinned executor. The thread that calls [`Broker::run`] is the *host*: it accepts
//! connections, reads domain files and logs, so that no shard ever blocks.

mod admin;
mod descriptors;
mod domains;
mod error;
mod host;
mod lobby;
mod machine;
mod peers;
mod validate;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

pub use self::admin::{Access, User, hash_password, preview};
pub use self::domains::{domain_file_path, read_domain_file, resolve_domain};
pub use self::error::BrokerError;
pub use self::host::{Broker, Stopper};
pub use self::machine::{MEMLOCK_BYTES_MIN, allowed_cores, avoid_cores, probe_io_uring};
use tickspool_shard::NodeId;
pub use tickspool_shard::Secret;

/// Where HTTP is served by default.
pub const DEFAULT_ADMIN_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 30115);

/// Everything that a broker is started with.
#[derive(Clone, Debug)]
pub struct BrokerConfig {
    /// Where clients connect.
    pub listen: SocketAddr,
    /// Where HTTP is served. Without one it is [`DEFAULT_ADMIN_LISTEN`], and the broker goes on if that is taken.
    pub admin_listen: Option<SocketAddr>,
    /// Who may do what.
    pub access: Access,
    /// The most clients at once. The limit on open files may lower it.
    pub connections_max: usize,
    /// How long a stop waits for consumers to confirm what they hold.
    pub shutdown_timeout: Duration,
    /// One for each replica in this process, and at least one. Each is made if it is missing.
    pub data_dirs: Vec<PathBuf>,
    /// With other nodes, there is one data directory.
    pub cluster: Option<ClusterConfig>,
    /// The folder of domain files, or `None` for the built-in domains.
    pub domains: Option<PathBuf>,
    /// The CPU of each shard. The data directories share them out equally.
    pub cores: Vec<usize>,
    /// The partitions of a new data directory, if not one for each shard.
    pub partitions: Option<u16>,
    /// Each data directory's budget, which its partitions share equally.
    pub journal_bytes: u64,
    /// Whether to write the whole budget before serving.
    pub preallocate: bool,
    /// The least time between two writes of a partition's log.
    pub write_interval_min: Duration,
    /// Each partition's cache of messages.
    pub cache_bytes: u64,
    /// The room that is proposed for each domain's deduplication history on each partition. A small journal lowers it.
    pub deduplication_bytes: u64,
    /// Whether to start although over 30 days seem to have passed, and stored messages would expire for that.
    pub accept_clock: bool,
    /// Whether shards spin instead of sleeping.
    pub poll: bool,
    /// How long a connection may be silent before it is probed.
    pub heartbeat_interval: Duration,
    /// How long a queue may be empty and unattached before it is collected.
    pub queue_keepalive: Duration,
    /// The most bytes a second at which a member sends snapshots, which its partitions share equally.
    pub repair_rate: u64,
}

impl BrokerConfig {
    fn has_peers(&self) -> bool {
        self.cluster.is_some() || self.data_dirs.len() > 1
    }
}

/// How a node finds the others.
#[derive(Clone, Debug)]
pub struct ClusterConfig {
    /// This one.
    pub node: NodeId,
    /// Each node's `HOST:PORT`. This one's must be there, and is where it listens for the others.
    pub peers: BTreeMap<NodeId, String>,
    /// What every node of the cluster knows.
    pub secret: Secret,
}

impl ClusterConfig {
    fn bind(&self) -> Result<TcpListener, BrokerError> {
        let address = &self.peers[&self.node];
        TcpListener::bind(address).map_err(|cause| BrokerError::PeerListen { address: address.clone(), cause })
    }
}
