//! Brokers that are each other's peers.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};

use serde_json::Value;
use tickspool_client::Config;

use crate::loopback::free_address;
use crate::{Broker, Domain, PATIENCE, Proxy, Setup, host, wait_for, wait_until};

/// Nodes numbered from 1, by which it is indexed. Each has one core, and a file `secret` in its folder.
///
/// Partition `p` is first led by node `p + 1`, and new queues go to each partition in turn.
#[derive(Debug)]
pub struct Cluster {
    nodes: Vec<Broker>,
    peer_addresses: Vec<SocketAddr>,
    partitions: u16,
    domain: Domain,
    /// The proxy between each two nodes, by the higher node's number and then the lower's.
    links: BTreeMap<(u16, u16), Proxy>,
}

/// What one broker says of its cluster.
#[derive(Clone, Debug)]
pub struct ClusterStatus(Value);

impl Cluster {
    /// Starts the nodes, with `domain` under the name `test`, and waits until each partition has its first leader.
    #[track_caller]
    pub fn start(nodes: u16, partitions: u16, domain: Domain) -> Self {
        let mut cluster = Self::stopped(nodes, partitions, domain);
        cluster.found();
        cluster
    }

    /// Starts the nodes with a proxy on the [link](Self::link) between every two nodes.
    #[track_caller]
    pub fn start_with_proxies(nodes: u16, partitions: u16, domain: Domain) -> Self {
        let mut cluster = Self::stopped(nodes, partitions, domain);
        cluster.insert_proxies();
        cluster.found();
        cluster
    }

    /// Puts a proxy on the [link](Self::link) between every two nodes, from their next starts.
    fn insert_proxies(&mut self) {
        for from in self.ids() {
            let mut addresses = self.peer_addresses.clone();
            for (to, address) in (1..from).zip(&mut addresses) {
                *address = self.links.entry((from, to)).or_insert(Proxy::to(*address)).address();
            }
            self[from].set_flags("--peer", peer_flags(&addresses));
        }
    }

    /// The proxy between two nodes, given in either order.
    pub fn link(&self, one: u16, other: u16) -> &Proxy {
        &self.links[&(one.max(other), one.min(other))]
    }

    /// Cuts every link of a node. Its clients still reach it.
    pub fn isolate(&self, node: u16) {
        self.ids().filter(|&other| other != node).for_each(|other| self.link(node, other).cut());
    }

    /// Mends every link, which ends every connection between the nodes.
    pub fn mend_links(&self) {
        self.links.values().for_each(Proxy::mend);
    }

    /// The nodes, none of them started.
    pub fn stopped(nodes: u16, partitions: u16, domain: Domain) -> Self {
        let peer_addresses = (0..nodes).map(|_| free_address()).collect();
        let mut cluster = Self { nodes: Vec::new(), peer_addresses, partitions, domain, links: BTreeMap::new() };
        cluster.nodes = (1..=nodes).map(|node| cluster.prepare(node)).collect();
        cluster
    }

    /// Starts every node for the first time, and waits until each partition has its first leader.
    #[track_caller]
    pub fn found(&mut self) {
        self.start_all();
        let leaders = Vec::from_iter(self.ids().cycle().take(self.partitions.into()).map(Some));
        wait_until("the leaders to spread", || self.running().all(|node| node.status().leaders() == leaders));
    }

    /// Makes one more node, which knows of the others while they do not know of it. It is not started.
    pub fn grow(&mut self) -> u16 {
        self.peer_addresses.push(free_address());
        let node = self.peer_addresses.len() as u16;
        self.nodes.push(self.prepare(node));
        node
    }

    /// The numbers of the nodes.
    pub fn ids(&self) -> std::ops::RangeInclusive<u16> {
        1..=self.nodes.len() as u16
    }

    /// The nodes that are running.
    pub fn running(&self) -> impl Iterator<Item = &Broker> {
        self.nodes.iter().filter(|node| node.is_running())
    }

    /// Starts those that are not, and waits until the cluster is healthy.
    #[track_caller]
    pub fn start_all(&mut self) {
        self.nodes.iter_mut().filter(|node| !node.is_running()).for_each(Broker::start);
        self.wait_for_health();
    }

    /// Waits until every running node says that all members vote and keep up.
    #[track_caller]
    pub fn wait_for_health(&self) {
        for node in self.running() {
            wait_until("a healthy cluster", || node.status().is_healthy());
        }
    }

    /// Waits until the running nodes agree on one of them as a partition's leader.
    #[track_caller]
    pub fn leader(&self, partition: usize) -> u16 {
        wait_for("a leader", || {
            let mut views = self.running().map(|node| node.status().leaders()[partition]);
            let leader = views.next()??;
            (self[leader].is_running() && views.all(|view| view == Some(leader))).then_some(leader)
        })
    }

    /// Where a node listens for its peers.
    pub fn peer_address(&self, node: u16) -> SocketAddr {
        self.peer_addresses[usize::from(node) - 1]
    }

    /// From its next start, `from` looks for `to` at another address. The higher number is the one that dials.
    pub fn divert(&mut self, from: u16, to: u16, address: SocketAddr) {
        let mut addresses = self.peer_addresses.clone();
        addresses[usize::from(to) - 1] = address;
        self[from].set_flags("--peer", peer_flags(&addresses));
    }

    /// The Rust client's settings, with every node's address and this one's first.
    pub fn config(&self, first: u16) -> Config {
        let order = self.nodes.iter().cycle().skip(usize::from(first) - 1).take(self.nodes.len());
        let config = Config::with_brokers(order.map(Broker::address));
        config.connect_timeout(PATIENCE).request_timeout(PATIENCE).post_timeout(PATIENCE)
    }

    fn prepare(&self, node: u16) -> Broker {
        let setup = Setup::with(self.domain.clone());
        fs::write(setup.path("secret"), "what only these nodes know\n").unwrap();
        let cpus = host::allowed_cpus();
        setup
            .flag("--node-id", node)
            .flags("--peer", peer_flags(&self.peer_addresses))
            .flag("--cluster-secret-file", "secret")
            .flag("--partitions", self.partitions)
            .flag("--journal-bytes", format!("{}MiB", 48 * self.partitions))
            .flag("--cores", cpus[usize::from(node) % cpus.len()])
            .stopped()
    }
}

impl Index<u16> for Cluster {
    type Output = Broker;

    fn index(&self, node: u16) -> &Broker {
        &self.nodes[usize::from(node) - 1]
    }
}

impl IndexMut<u16> for Cluster {
    fn index_mut(&mut self, node: u16) -> &mut Broker {
        &mut self.nodes[usize::from(node) - 1]
    }
}

impl Broker {
    /// What it says of its cluster.
    pub fn status(&self) -> ClusterStatus {
        // Tests ask in a loop, and the answer changes ten times a second at most.
        std::thread::sleep(std::time::Duration::from_millis(10));
        ClusterStatus(serde_json::from_str(&self.admin("ENCODING JSON_COMPACT CLUSTERS CLUSTER local STATUS")).unwrap())
    }
}

impl ClusterStatus {
    /// Whether all members vote and keep up.
    pub fn is_healthy(&self) -> bool {
        self.0["healthy"] == true
    }

    /// Each partition's leader.
    pub fn leaders(&self) -> Vec<Option<u16>> {
        self.partitions().map(|partition| partition["leader"].as_u64().map(|node| node as u16)).collect()
    }

    /// Each partition's term.
    pub fn terms(&self) -> Vec<u64> {
        self.partitions().map(|partition| partition["term"].as_u64().unwrap()).collect()
    }

    /// How many frames from other nodes have failed their checksums at this one.
    pub fn bad_frames(&self) -> u64 {
        self.partitions().filter_map(|partition| partition["bad_frames"].as_u64()).sum()
    }

    /// The nodes that vote in every partition.
    pub fn voters(&self) -> Vec<u16> {
        let votes = |partition: &Value, node: u16| {
            partition["nodes"].as_array().unwrap().iter().any(|it| it["node"] == node && it["standing"] == "voter")
        };
        (1..10).filter(|&node| self.partitions().all(|partition| votes(partition, node))).collect()
    }

    /// The last entry in a node's log of the first partition.
    pub fn last_entry(&self, node: u16) -> Option<u64> {
        self.0["partitions"][0]["nodes"].as_array()?.iter().find(|it| it["node"] == node)?["last_entry"].as_u64()
    }

    fn partitions(&self) -> impl Iterator<Item = &Value> {
        self.0["partitions"].as_array().unwrap().iter()
    }
}

fn peer_flags(addresses: &[SocketAddr]) -> impl Iterator<Item = String> {
    (1..).zip(addresses).map(|(node, address)| format!("{node}={address}"))
}
