//! The broker's settings, which have the same names and forms as flags and in the TOML file.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytesize::ByteSize;
use serde::Deserialize;
use tickspool_bench::Cores;
use tickspool_node::runtime::allowed_cores;
use tickspool_node::{Access, BrokerConfig, IpcConfig, TlsConfig};

use super::cluster::{self, Peer};
use super::values::{Address, AddressOrOff, Group, Location, PartitionCount, Span, as_flag, as_flags, as_some_flags};
use super::{access, log};

const DEFAULT_SHARDS_MAX: usize = 4;
const REPLICAS_MAX: usize = 9;

#[derive(Debug, Default, PartialEq, clap::Args, Deserialize)]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Settings {
    /// Where clients connect without TLS, or `off` [default: 127.0.0.1:30114]
    #[arg(long, value_name = "HOST:PORT")]
    #[serde(deserialize_with = "as_flag")]
    listen: Option<AddressOrOff>,
    /// A socket at which clients on this machine connect for shared memory, with the address ipc:PATH
    #[arg(long, value_name = "PATH")]
    #[serde(deserialize_with = "as_flag")]
    listen_ipc: Option<Location>,
    /// A group whose members may use that socket too [default: only the broker's own user may]
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "as_flag")]
    ipc_group: Option<Group>,
    /// Where /metrics, /healthz and /readyz are served [default: 127.0.0.1:30115, if that is free]
    #[arg(long, value_name = "HOST:PORT")]
    #[serde(deserialize_with = "as_flag")]
    admin_listen: Option<Address>,
    /// Let anyone read /metrics, without TLS or a password, even at an address that is not loopback
    #[arg(long)]
    open_metrics: bool,
    /// The most queues that have series of their own in /metrics [default: 1000]
    #[arg(long, value_name = "N")]
    #[serde(deserialize_with = "as_flag")]
    metrics_queues: Option<u32>,
    /// The most clients at once [default: 32768]
    #[arg(long, value_name = "N")]
    #[serde(deserialize_with = "as_flag")]
    max_connections: Option<NonZeroU32>,
    /// How long a stop waits for consumers to confirm what they hold [default: 20s]
    #[arg(long, value_name = "TIME")]
    #[serde(deserialize_with = "as_flag")]
    shutdown_timeout: Option<Span<0, 3_600_000>>,
    /// The `[access]` table, which has no flag.
    #[arg(skip)]
    access: Option<Access>,
    /// Where messages are stored; made if missing. Give three for three replicas [default: ./tickspool-data]
    #[arg(long, value_name = "DIR")]
    #[serde(deserialize_with = "as_some_flags")]
    data_dir: Vec<Location>,
    /// Where clients connect with TLS, at the address tls://HOST:PORT
    #[arg(long, value_name = "HOST:PORT", help_heading = "TLS")]
    #[serde(deserialize_with = "as_flag")]
    tls_listen: Option<Address>,
    /// The broker's certificate and then the rest of its chain, as PEM. It is reloaded when it changes
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    #[serde(deserialize_with = "as_flag")]
    tls_cert: Option<Location>,
    /// That certificate's key, as PEM
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    #[serde(deserialize_with = "as_flag")]
    tls_key: Option<Location>,
    /// The authorities that may sign client certificates, as PEM. A certificate's common name is its user
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    #[serde(deserialize_with = "as_flag")]
    tls_client_ca: Option<Location>,
    /// This node's number in its cluster
    #[arg(long, value_name = "N", value_parser = cluster::node_id, help_heading = "Cluster")]
    node_id: Option<u16>,
    /// Where a node listens for the others. Give one for each node, this one included
    #[arg(long, value_name = "ID=HOST:PORT", help_heading = "Cluster")]
    #[serde(deserialize_with = "as_flags")]
    peer: Vec<Peer>,
    /// A file with at least 16 bytes that only the cluster's nodes know. With several, it proves the first and accepts any
    #[arg(long, value_name = "FILE", help_heading = "Cluster")]
    #[serde(deserialize_with = "as_some_flags")]
    cluster_secret_file: Vec<Location>,
    /// The most bytes a second that are sent to rebuild other replicas [default: 128MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Cluster")]
    #[serde(deserialize_with = "as_flag")]
    repair_rate: Option<ByteSize>,
    /// A folder of <domain>.json files [default: the domains local.priority, .fanout, .broadcast and .feed]
    #[arg(long, value_name = "DIR")]
    #[serde(deserialize_with = "as_flag")]
    domains: Option<Location>,
    /// The CPUs to run a shard on, such as 2,3 or 2-5 [default: up to four of those allowed]
    #[arg(long, value_name = "LIST")]
    #[serde(deserialize_with = "as_flag")]
    cores: Option<Cores>,
    /// The partitions of a new data directory, which is the most shards that it can ever use [default: one a shard]
    #[arg(long, value_name = "N")]
    #[serde(deserialize_with = "as_flag")]
    partitions: Option<PartitionCount>,
    /// The disk budget, shared equally by the partitions and taken as needed [default: 16GiB]
    #[arg(long, value_name = "SIZE")]
    #[serde(deserialize_with = "as_flag")]
    journal_bytes: Option<ByteSize>,
    /// Write the whole budget before serving, and never give any back
    #[arg(long)]
    preallocate: bool,
    /// The least time between two writes of a journal. It trades latency for less drive wear [default: 0s]
    #[arg(long, value_name = "TIME")]
    #[serde(deserialize_with = "as_flag")]
    write_interval: Option<Span<0, 1000>>,
    /// Keep up to three small writes of a journal in flight. It helps only on a drive that syncs them side by side
    #[arg(long)]
    overlap_writes: bool,
    /// Each partition's memory for messages that are also on disk [default: 128MiB]
    #[arg(long, value_name = "SIZE")]
    #[serde(deserialize_with = "as_flag")]
    cache_bytes: Option<ByteSize>,
    /// Each domain's room for deduplication on each partition; at most 1/8 of that one's journal [default: 256MiB]
    #[arg(long, value_name = "SIZE")]
    #[serde(deserialize_with = "as_flag")]
    deduplication_bytes: Option<ByteSize>,
    /// Start although over 30 days seem to have passed since the last run, and let stored messages expire for that
    #[arg(long)]
    #[serde(skip)]
    accept_clock: bool,
    /// Spin instead of sleeping. Give each shard a CPU of its own
    #[arg(long)]
    poll: bool,
    /// How the log is written to standard error [default: text]
    #[arg(long, value_name = "FORMAT")]
    pub(super) log_format: Option<log::Format>,
    /// The least that is logged [default: info]
    #[arg(long, value_name = "LEVEL")]
    pub(super) log_level: Option<log::Level>,
    /// A silent client is probed this often, and dropped after ten probes [default: 3s]
    #[arg(long, value_name = "TIME")]
    #[serde(deserialize_with = "as_flag")]
    heartbeat_interval: Option<Span<10, 3_600_000>>,
    /// A queue with no message and no client is deleted after this long, unless it is kept [default: 30m]
    #[arg(long, value_name = "TIME")]
    #[serde(deserialize_with = "as_flag")]
    queue_keepalive: Option<Span<0, { u64::MAX }>>,
}

impl Settings {
    /// Paths in the file count from its own folder, so that it means the same wherever the broker is started.
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let refused = || format!("cannot use the configuration file {path:?}");
        let text = tickspool_core::decode_text(&std::fs::read(path).with_context(refused)?).with_context(refused)?;
        let on_one_line = |error: toml::de::Error| {
            let line = text[..error.span().map_or(0, |span| span.start)].split('\n').count();
            // A no-break space looks like an ordinary one, and comes with text that is copied from a web page.
            let has_odd_space = text.lines().nth(line - 1).is_some_and(|line| line.contains('\u{a0}'));
            let hint = if has_odd_space { "; the line has a no-break space" } else { "" };
            anyhow!("line {line}: {}{hint}", error.message().replace('\n', "; "))
        };
        let mut settings: Self = toml::from_str(&text).map_err(on_one_line).with_context(refused)?;
        let Self { data_dir, cluster_secret_file, domains, listen_ipc, tls_cert, tls_key, tls_client_ca, .. } =
            &mut settings;
        let singles = [domains, listen_ipc, tls_cert, tls_key, tls_client_ca].into_iter().flatten();
        for Location(relative) in data_dir.iter_mut().chain(cluster_secret_file).chain(singles) {
            *relative = path.parent().unwrap_or(Path::new("")).join(&relative);
        }
        Ok(settings)
    }

    /// These settings, with `fallback`'s where they have none.
    pub(super) fn or(self, fallback: Self) -> Self {
        Self {
            listen: self.listen.or(fallback.listen),
            listen_ipc: self.listen_ipc.or(fallback.listen_ipc),
            ipc_group: self.ipc_group.or(fallback.ipc_group),
            admin_listen: self.admin_listen.or(fallback.admin_listen),
            tls_listen: self.tls_listen.or(fallback.tls_listen),
            tls_cert: self.tls_cert.or(fallback.tls_cert),
            tls_key: self.tls_key.or(fallback.tls_key),
            tls_client_ca: self.tls_client_ca.or(fallback.tls_client_ca),
            open_metrics: self.open_metrics || fallback.open_metrics,
            metrics_queues: self.metrics_queues.or(fallback.metrics_queues),
            max_connections: self.max_connections.or(fallback.max_connections),
            shutdown_timeout: self.shutdown_timeout.or(fallback.shutdown_timeout),
            access: fallback.access,
            data_dir: given_or(self.data_dir, fallback.data_dir),
            node_id: self.node_id.or(fallback.node_id),
            peer: given_or(self.peer, fallback.peer),
            cluster_secret_file: given_or(self.cluster_secret_file, fallback.cluster_secret_file),
            repair_rate: self.repair_rate.or(fallback.repair_rate),
            domains: self.domains.or(fallback.domains),
            cores: self.cores.or(fallback.cores),
            partitions: self.partitions.or(fallback.partitions),
            journal_bytes: self.journal_bytes.or(fallback.journal_bytes),
            preallocate: self.preallocate || fallback.preallocate,
            write_interval: self.write_interval.or(fallback.write_interval),
            overlap_writes: self.overlap_writes || fallback.overlap_writes,
            cache_bytes: self.cache_bytes.or(fallback.cache_bytes),
            deduplication_bytes: self.deduplication_bytes.or(fallback.deduplication_bytes),
            accept_clock: self.accept_clock,
            poll: self.poll || fallback.poll,
            log_format: self.log_format.or(fallback.log_format),
            log_level: self.log_level.or(fallback.log_level),
            heartbeat_interval: self.heartbeat_interval.or(fallback.heartbeat_interval),
            queue_keepalive: self.queue_keepalive.or(fallback.queue_keepalive),
        }
    }

    pub(super) fn into_config(self) -> anyhow::Result<BrokerConfig> {
        let secret_files = Vec::from_iter(self.cluster_secret_file.into_iter().map(|path| path.0));
        let cluster = cluster::config(self.node_id, self.peer, &secret_files)?;
        let (tls_listen, client_ca) = (self.tls_listen.map(|it| it.0), self.tls_client_ca.map(|it| it.0));
        let tls = match (self.tls_cert, self.tls_key) {
            (Some(Location(certificate)), Some(Location(key))) => {
                Some(TlsConfig { listen: tls_listen, certificate, key, client_ca })
            }
            (None, None) if tls_listen.is_none() && client_ca.is_none() => None,
            _ => bail!("TLS needs both --tls-cert and --tls-key"),
        };
        let given = Vec::from_iter(self.data_dir.into_iter().map(|path| path.0));
        let data_dirs = if given.is_empty() { vec!["tickspool-data".into()] } else { given };
        ensure!(
            cluster.is_none() || data_dirs.len() == 1,
            "a node of a cluster has one --data-dir; run a process for each"
        );
        ensure!(data_dirs.len() <= REPLICAS_MAX, "the limit is {REPLICAS_MAX} of --data-dir");
        ensure!(self.repair_rate.is_none_or(|rate| rate >= ByteSize::kib(1)), "--repair-rate must be at least 1KiB");
        let deduplication_bytes = self.deduplication_bytes.unwrap_or(ByteSize::mib(256));
        ensure!(deduplication_bytes >= ByteSize::kib(1), "--deduplication-bytes must be at least 1KiB");
        // The default is the highest CPUs, since a machine puts its interrupts and its own work on the lowest.
        let default_cores = || {
            let mut allowed = allowed_cores();
            allowed.split_off(allowed.len().saturating_sub(DEFAULT_SHARDS_MAX))
        };
        let listen = self.listen.map_or(Some(SocketAddr::from(([127, 0, 0, 1], 30114))), |address| address.0);
        ensure!(
            listen.or(tls_listen).is_some() || self.listen_ipc.is_some(),
            "with --listen off, clients need --tls-listen or --listen-ipc"
        );
        ensure!(
            tls.is_none() || tls_listen.is_some() || self.admin_listen.is_some(),
            "nothing would use --tls-cert; give --tls-listen for clients, or --admin-listen for HTTPS"
        );
        let admin_listen = self.admin_listen.map(|address| address.0);
        ensure!(self.ipc_group.is_none() || self.listen_ipc.is_some(), "--ipc-group needs --listen-ipc");
        Ok(BrokerConfig {
            listen,
            tls,
            ipc: self.listen_ipc.map(|path| IpcConfig { path: path.0, group: self.ipc_group.map(|group| group.0) }),
            admin_listen,
            open_metrics: self.open_metrics,
            metrics_queues_max: self.metrics_queues.unwrap_or(1000) as usize,
            access: access::resolve(listen, tls_listen, self.access)?,
            connections_max: self.max_connections.map_or(32_768, |count| count.get() as usize),
            shutdown_timeout: self.shutdown_timeout.map_or(Duration::from_secs(20), |span| span.0),
            data_dirs,
            cluster,
            repair_rate: self.repair_rate.unwrap_or(ByteSize::mib(128)).as_u64(),
            domains: self.domains.map(|path| path.0),
            cores: self.cores.map_or_else(default_cores, |cores| cores.as_slice().to_vec()),
            partitions: self.partitions.map(|count| count.0),
            journal_bytes: self.journal_bytes.unwrap_or(ByteSize::gib(16)).as_u64(),
            preallocate: self.preallocate,
            overlap_writes: self.overlap_writes,
            write_interval_min: self.write_interval.map_or(Duration::ZERO, |span| span.0),
            cache_bytes: self.cache_bytes.unwrap_or(ByteSize::mib(128)).as_u64(),
            deduplication_bytes: deduplication_bytes.as_u64(),
            accept_clock: self.accept_clock,
            poll: self.poll,
            heartbeat_interval: self.heartbeat_interval.map_or(Duration::from_secs(3), |span| span.0),
            queue_keepalive: self.queue_keepalive.map_or(Duration::from_secs(30 * 60), |span| span.0),
        })
    }
}

fn given_or<T>(given: Vec<T>, fallback: Vec<T>) -> Vec<T> {
    if given.is_empty() { fallback } else { given }
}
