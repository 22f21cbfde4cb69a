//! Shares out the process's limit on open files, so that clients get only what the broker itself can never need.

use std::io;

use rustix::process::{Resource, getrlimit};

use super::http;
use crate::config::BrokerConfig;
use crate::error::{BrokerError, Describe};
use tickspool_shard::Lane;

/// The node thread's listeners, epoll and timer, and the files that it opens for a moment, such as domain files.
const NODE_THREAD: u64 = 32;
/// A shard's rings, epoll, timer and doorbells.
const EACH_SHARD: u64 = 16;
/// Beside its segments, a partition has manifests, second handles on files that are being opened or zeroed, and its
/// directory.
const EACH_PARTITION: u64 = 16;
/// The peer listener's handshakes, and one that it has just accepted.
const PEER_HANDSHAKES: u64 = 65;
/// A node that joins later dials this one without being in its settings.
const PEERS_TO_COME: u64 = 2;
/// With fewer than this many left for clients, the broker does not start.
const CLIENTS_MIN: u64 = 64;
const EXTRA_CONNECTIONS_MAX: u64 = 256;

/// How many connections the client listener may hold.
#[derive(Clone, Copy, Debug)]
pub(super) struct ClientLimit {
    /// The clients that are served.
    pub(super) connections_max: usize,
    /// Beyond the clients, this many connections may wait to say who they are. As many again may be with a shard, which
    /// serves an operator and tells any other client of the limit. As many again may be in a TLS handshake, and as many
    /// on their way out of one.
    pub(super) extra_max: usize,
    /// The limit on open files, if it is that and not `--max-connections` which decides.
    pub(super) open_files: Option<u64>,
}

impl ClientLimit {
    /// `segment_files` is the most that all journals of the process can have at once.
    pub(super) fn new(config: &BrokerConfig, partition_count: u16, segment_files: u64) -> Result<Self, BrokerError> {
        let (members, partitions) = (config.data_dirs.len() as u64, u64::from(partition_count));
        let peers = config.cluster.as_ref().map_or(0, |cluster| {
            let nodes = cluster.peers.len() as u64 - 1 + PEERS_TO_COME;
            PEER_HANDSHAKES + nodes * partitions * Lane::ALL.len() as u64
        });
        let inherited = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
        let reserved = inherited
            + NODE_THREAD
            + http::CONNECTIONS_MAX as u64
            + EACH_SHARD * members.max(config.cores.len() as u64)
            + EACH_PARTITION * members * partitions
            + segment_files
            + peers;
        // The broker raises its soft limit to the hard one.
        let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        let Some(room) = limit.checked_sub(reserved).filter(|&room| room >= CLIENTS_MIN) else {
            let text = format!(
                "it is {limit}, and these settings need {}, of which {segment_files} are for the journals' segments; \
                 raise it with `ulimit -n` or LimitNOFILE=, or lower --journal-bytes",
                reserved + CLIENTS_MIN
            );
            return Err(io::Error::other(text)).doing("the limit on open files is too low");
        };
        let extra_max = (room / 8).min(EXTRA_CONNECTIONS_MAX);
        let extra_kinds = if config.tls_listen().is_some() { 4 } else { 2 };
        let fitting = usize::try_from(room - extra_kinds * extra_max).unwrap_or(usize::MAX);
        Ok(Self {
            connections_max: config.connections_max.min(fitting),
            extra_max: extra_max as usize,
            open_files: (fitting < config.connections_max).then_some(limit),
        })
    }

    /// The limit, its cause and the way to raise it.
    pub(super) fn explanation(&self) -> String {
        let count = self.connections_max;
        match self.open_files {
            None => format!("--max-connections allows {count} clients"),
            Some(limit) => format!(
                "the limit of {limit} open files leaves room for {count} clients, since the rest are kept for journals, \
                 peers and HTTP; raise it with `ulimit -n` or LimitNOFILE="
            ),
        }
    }
}
