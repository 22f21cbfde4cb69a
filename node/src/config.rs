//! What a broker is started with.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value as Json, json};
use tickspool_shard::{NodeId, Secret};

use crate::access::Access;

/// Where HTTP is served by default.
pub(crate) const DEFAULT_ADMIN_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 30115);

/// Everything that a broker is started with.
#[derive(Clone, Debug)]
pub struct BrokerConfig {
    /// Where clients connect over plain TCP, if anywhere.
    pub listen: Option<SocketAddr>,
    /// The broker's certificate, and where clients connect with TLS.
    pub tls: Option<TlsConfig>,
    /// Where clients on this machine connect for shared memory, if anywhere.
    pub ipc: Option<IpcConfig>,
    /// Where HTTP is served. Without an address it is 127.0.0.1:30115, and the broker goes on if that port is taken.
    pub admin_listen: Option<SocketAddr>,
    /// Whether anyone may read `/metrics` even at an address that is not loopback.
    pub open_metrics: bool,
    /// The most queues that have series of their own in `/metrics`.
    pub metrics_queues_max: usize,
    /// Who may do what.
    pub access: Access,
    /// The most clients at once. The limit on open files may lower it.
    pub connections_max: usize,
    /// How long a stop waits for consumers to confirm what they hold.
    pub shutdown_timeout: Duration,
    /// The data directories, one for each member in this process. Each is made if it is missing.
    pub data_dirs: Vec<PathBuf>,
    /// How to find the other nodes, if there are any. A node of a cluster has exactly one data directory.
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
    /// Whether a small write of a partition's log may start while others are in flight.
    pub overlap_writes: bool,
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
    /// Whether `/metrics` needs TLS and an admin.
    pub fn guards_metrics(&self) -> bool {
        !self.open_metrics && self.admin_listen.is_some_and(|address| !address.ip().to_canonical().is_loopback())
    }

    pub(crate) fn tls_listen(&self) -> Option<SocketAddr> {
        self.tls.as_ref()?.listen
    }

    pub(crate) fn has_peers(&self) -> bool {
        self.cluster.is_some() || self.data_dirs.len() > 1
    }

    pub(crate) fn for_node(&self) -> NodeConfig {
        let others = self.cluster.iter().flat_map(|cluster| cluster.peers.keys().filter(|&&node| node != cluster.node));
        NodeConfig {
            peers: others.copied().collect(),
            local_members: self.cluster.is_none().then_some(self.data_dirs.len()),
            access: self.access.clone(),
            shutdown_timeout: self.shutdown_timeout,
            description: self.describe(),
        }
    }

    fn describe(&self) -> Json {
        let time = |duration: Duration| format!("{duration:?}");
        json!({
            "listen": self.listen,
            "tls-listen": self.tls.as_ref().and_then(|tls| tls.listen),
            "tls-cert": self.tls.as_ref().map(|tls| tls.certificate.to_string_lossy()),
            "tls-client-ca": self.tls.as_ref().and_then(|tls| Some(tls.client_ca.as_ref()?.to_string_lossy())),
            "open-metrics": self.open_metrics,
            "metrics-queues": self.metrics_queues_max,
            "listen-ipc": self.ipc.as_ref().map(|ipc| ipc.path.to_string_lossy()),
            "ipc-group": self.ipc.as_ref().and_then(|ipc| ipc.group),
            "admin-listen": self.admin_listen,
            "data-dir": Vec::from_iter(self.data_dirs.iter().map(|path| path.to_string_lossy())),
            "domains": self.domains.as_ref().map(|path| path.to_string_lossy()),
            "cores": self.cores,
            "journal-bytes": self.journal_bytes,
            "preallocate": self.preallocate,
            "write-interval": time(self.write_interval_min),
            "overlap-writes": self.overlap_writes,
            "cache-bytes": self.cache_bytes,
            "deduplication-bytes": self.deduplication_bytes,
            "poll": self.poll,
            "heartbeat-interval": time(self.heartbeat_interval),
            "queue-keepalive": time(self.queue_keepalive),
            "max-connections": self.connections_max,
            "shutdown-timeout": time(self.shutdown_timeout),
            "repair-rate": self.repair_rate,
            "node-id": self.cluster.as_ref().map(|cluster| cluster.node),
            "peer": self.cluster.as_ref().map(|cluster| &cluster.peers),
            "anonymous": self.access.anonymous,
            "users": Vec::from_iter(self.access.users.keys()),
        })
    }
}

/// The PEM files of the listeners that speak TLS.
#[derive(Clone, Debug)]
pub struct TlsConfig {
    /// Where clients connect with TLS. Without this, only HTTP uses the files.
    pub listen: Option<SocketAddr>,
    /// The broker's certificate, and then the rest of its chain.
    pub certificate: PathBuf,
    /// That certificate's key.
    pub key: PathBuf,
    /// The authorities that may sign clients' certificates, if those are accepted.
    pub client_ca: Option<PathBuf>,
}

/// The socket at which shared memory is handed out.
#[derive(Clone, Debug)]
pub struct IpcConfig {
    /// Where it is made.
    pub path: PathBuf,
    /// The id of a group whose members may use it, as the broker's own user may.
    pub group: Option<u32>,
}

/// How a node finds the others.
#[derive(Clone, Debug)]
pub struct ClusterConfig {
    /// This node's id.
    pub node: NodeId,
    /// Each node's `HOST:PORT`. This node must be among them, and listens for its peers at its own address.
    pub peers: BTreeMap<NodeId, String>,
    /// What the nodes of the cluster know. This one proves the first, and accepts a proof of any.
    pub secrets: Vec<Secret>,
}

/// The part of the settings that a [`Node`](crate::Node) acts on.
#[derive(Clone, Debug)]
pub struct NodeConfig {
    /// The other nodes that the settings name. The list is empty if the process holds every member.
    pub peers: Vec<NodeId>,
    /// How many members the cluster has, if the process holds them all. Some may have failed to open.
    pub local_members: Option<usize>,
    /// Who may do what, by this node's configuration file.
    pub access: Access,
    /// How long a stop waits for consumers to confirm what they hold.
    pub shutdown_timeout: Duration,
    /// All the settings, as operators are shown them.
    pub description: Json,
}

impl NodeConfig {
    pub(crate) fn is_replicated(&self) -> bool {
        self.local_members != Some(1)
    }
}
