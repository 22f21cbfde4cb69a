//! Replicas of the benchmark's own: several data directories in one broker, or a broker for each.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::error::cannot;
use crate::{Control, Error, LocalBroker, ServeOptions, Workload};

/// No outgoing connection takes a port of this address, so a node's stays free while it is down.
const PEER_HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const FOUNDING_TIMEOUT: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// How replicas reach each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Link {
    /// One process, with a data directory for each replica
    Rings,
    /// A process for each replica, on loopback
    Tcp,
}

/// How many replicas there are, and how they are joined.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Replicas {
    /// From 1.
    pub count: u8,
    /// Ignored when there is one replica.
    pub link: Link,
}

impl Replicas {
    /// A lone broker.
    pub const ONE: Self = Self { count: 1, link: Link::Rings };
}

impl std::fmt::Display for Replicas {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.count, self.link) {
            (1, _) => write!(f, "1 replica"),
            (count, Link::Rings) => write!(f, "{count} replicas over rings"),
            (count, Link::Tcp) => write!(f, "{count} replicas over TCP"),
        }
    }
}

/// What one node says of its cluster.
#[derive(Debug, Clone, Deserialize)]
pub struct ClusterStatus {
    healthy: bool,
    partitions: Vec<PartitionStatus>,
}

#[derive(Debug, Clone, Deserialize)]
struct PartitionStatus {
    term: u64,
    leader: Option<usize>,
}

impl ClusterStatus {
    /// Whether every replica votes and keeps up.
    pub fn is_healthy(&self) -> bool {
        self.healthy
    }

    /// The index of the node that leads the first partition.
    pub fn leader(&self) -> Option<usize> {
        self.partitions.first()?.leader?.checked_sub(1)
    }

    /// How many elections have been held since an earlier status, in all partitions.
    pub fn elections_since(&self, earlier: &Self) -> u64 {
        self.partitions.iter().zip(&earlier.partitions).map(|(now, then)| now.term.saturating_sub(then.term)).sum()
    }

    /// Until then, leaders are still being moved to spread them.
    fn is_settled(&self, count: u8) -> bool {
        let mut firsts_in_line = (1..=count.into()).cycle();
        self.healthy && self.partitions.iter().all(|partition| partition.leader == firsts_in_line.next())
    }
}

/// The [`LocalBroker`]s that hold some replicas. They share out the cores equally, or share them if there are too few.
#[derive(Debug)]
pub struct LocalCluster {
    nodes: Vec<LocalBroker>,
    plans: Vec<(ServeOptions, PathBuf)>,
}

impl LocalCluster {
    /// Starts the brokers in `folder`, and waits until each partition has the leader that it will keep.
    pub fn start(
        options: &ServeOptions,
        replicas: Replicas,
        folder: &Path,
        workload: &Workload,
        control: &Control,
    ) -> Result<Self, Error> {
        let plans = match replicas {
            Replicas { count: 2.., link: Link::Tcp } => plan_nodes(options, replicas.count, folder)?,
            _ => vec![(with_drives(options, replicas.count, folder), folder.to_owned())],
        };
        let start = |(options, folder): &(_, PathBuf)| LocalBroker::start(options, folder, workload, control);
        let cluster = Self { nodes: plans.iter().map(start).collect::<Result<_, _>>()?, plans };
        let deadline = Instant::now() + FOUNDING_TIMEOUT;
        while replicas.count > 1 && !cluster.status(0)?.is_settled(replicas.count) {
            control.check()?;
            if Instant::now() > deadline {
                return Err(cluster.nodes[0].failure("founded no cluster".into()));
            }
            std::thread::sleep(CHECK_INTERVAL);
        }
        Ok(cluster)
    }

    /// The processes. The first leads the first partition until something goes wrong.
    pub fn nodes(&self) -> &[LocalBroker] {
        &self.nodes
    }

    /// Starts a node again, on another address, killing it first if it has not ended.
    pub fn restart(&mut self, node: usize, workload: &Workload, control: &Control) -> Result<(), Error> {
        let (options, folder) = &self.plans[node];
        drop(self.nodes.remove(node));
        self.nodes.insert(node, LocalBroker::start(options, folder, workload, control)?);
        Ok(())
    }

    /// Asks one node, with `tickspool cluster status`.
    pub fn status(&self, node: usize) -> Result<ClusterStatus, Error> {
        let mut command = Command::new(&self.plans[node].0.program);
        command.args(["cluster", "status", "--json", "--broker"]).args(self.nodes[node].client_config().brokers());
        if let Some(authority) = self.nodes[node].authority() {
            command.arg("--tls-ca").arg(authority);
        }
        let output = command.output().map_err(cannot("ask for the cluster's status"))?;
        serde_json::from_slice(&output.stdout).map_err(|_| self.nodes[node].failure("gave no status".into()))
    }

    /// Replaces a client's error with a broker's own, if one has died.
    pub fn explain(&mut self, error: Error) -> Error {
        self.nodes.iter_mut().fold(error, |error, node| node.explain(error))
    }

    /// Stops each broker as an operator would, and fails unless it ends cleanly.
    pub fn stop(self) -> Result<(), Error> {
        self.nodes.into_iter().try_for_each(LocalBroker::stop)
    }
}

fn with_drives(options: &ServeOptions, count: u8, folder: &Path) -> ServeOptions {
    let mut options = options.clone();
    let flags = |drive| ["--data-dir".into(), folder.join(format!("data-{drive}")).into_os_string()];
    options.arguments.extend((2..=count).flat_map(flags));
    options
}

fn plan_nodes(options: &ServeOptions, count: u8, folder: &Path) -> Result<Vec<(ServeOptions, PathBuf)>, Error> {
    let secret = folder.join("secret");
    std::fs::write(&secret, format!("{:032x}", fastrand::u128(..))).map_err(cannot(format!("write {secret:?}")))?;
    let mut shared: Vec<OsString> = vec!["--cluster-secret-file".into(), secret.into()];
    // Each is held until all are chosen, so that they differ.
    let mut listeners = Vec::new();
    for node in 1..=count {
        let listener = TcpListener::bind((PEER_HOST, 0)).map_err(cannot("find a free port"))?;
        shared.push(format!("--peer={node}={}", listener.local_addr().map_err(cannot("find a free port"))?).into());
        listeners.push(listener);
    }
    let plan = |node: u8| {
        let mut options = options.clone();
        options.cores = options.cores.share(usize::from(node - 1), count.into());
        options.arguments.extend(shared.iter().cloned().chain([format!("--node-id={node}").into()]));
        (options, folder.join(format!("node-{node}")))
    };
    Ok((1..=count).map(plan).collect())
}
