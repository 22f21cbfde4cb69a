//! Works out the members of this process: the node, data directory and cores of each.

use std::collections::BTreeSet;

use crate::config::BrokerConfig;
use crate::error::BrokerError;
use tickspool_core::{Code, Notice};
use tickspool_offline::{DataDirectory, DirectoryError, DirectoryOptions};
use tickspool_shard::NodeId;

pub(super) struct Layout {
    /// Every node that the process was told of, its own and others', in order.
    pub(super) nodes: Vec<NodeId>,
    pub(super) partition_count: u16,
    pub(super) places: Vec<Place>,
}

pub(super) struct Place {
    pub(super) directory: DataDirectory,
    pub(super) cores: Vec<usize>,
}

/// Opens the data directories. If there are several, a minority of them may be unusable.
pub(super) fn lay_out(config: &BrokerConfig, log: &dyn Fn(Notice)) -> Result<Layout, BrokerError> {
    let count = config.data_dirs.len();
    let found: Vec<_> =
        config.data_dirs.iter().map(|path| tickspool_offline::read_member(path).ok().flatten()).collect();
    let taken: BTreeSet<_> = found.iter().flatten().map(|file| NodeId(file.member_id as u16)).collect();
    let mut unused = (1..).map(NodeId).filter(|node| !taken.contains(node));
    let mut node_of = |file: &Option<tickspool_journal::MemberFile>| match (&config.cluster, file) {
        (Some(cluster), _) => cluster.node,
        (None, Some(file)) => NodeId(file.member_id as u16),
        (None, None) => unused.next().expect("there is no end of numbers"),
    };
    let own_nodes: Vec<_> = found.iter().map(&mut node_of).collect();
    let shard_count = (config.cores.len() / count).max(1);
    let made = found.iter().flatten().next().map(|file| file.partition_count as u16);
    let partition_count = config.partitions.or(made).unwrap_or(shard_count as u16);

    if !config.accept_clock {
        let made = config.data_dirs.iter().zip(&found).filter_map(|(path, file)| Some((path.as_path(), (*file)?)));
        tickspool_offline::check_clock(
            &Vec::from_iter(made),
            config.cluster.is_some(),
            tickspool_shard::runtime::wall_nanos(),
        )?;
    }

    let mut places = Vec::new();
    for (index, (path, &node)) in config.data_dirs.iter().zip(&own_nodes).enumerate() {
        if let Some(earlier) = own_nodes[..index].iter().position(|&earlier| earlier == node) {
            return Err(BrokerError::SameNode(config.data_dirs[earlier].clone(), path.clone()));
        }
        let options = DirectoryOptions {
            node,
            has_peers: config.has_peers(),
            partition_count,
            journal_bytes: config.journal_bytes,
        };
        let cores = config.cores.iter().copied().cycle().skip(index * shard_count).take(shard_count).collect();
        match DataDirectory::open_or_make(path, options, log) {
            Ok(directory) if directory.partitions().count() != usize::from(partition_count) => {
                return Err(BrokerError::PartitionCount { made: directory.member.partition_count });
            }
            Ok(directory) => places.push(Place { directory, cores }),
            Err(error @ DirectoryError::File { .. }) if 2 * (index + 1 - places.len()) < count => {
                log(Notice::alarm(Code::MemberDown, format!("{error}; the other data directories go on without it")));
            }
            Err(error) => return Err(error.into()),
        }
    }
    let nodes = config
        .cluster
        .as_ref()
        .map_or(BTreeSet::from_iter(own_nodes), |cluster| cluster.peers.keys().copied().collect());
    waste(config, nodes.len(), shard_count, partition_count)
        .for_each(|text| log(Notice::warning(Code::PoorSetup, text)));
    Ok(Layout { nodes: Vec::from_iter(nodes), partition_count, places })
}

/// The ways in which the settings make poor use of the machines.
fn waste(
    config: &BrokerConfig,
    node_count: usize,
    shard_count: usize,
    partition_count: u16,
) -> impl Iterator<Item = String> {
    let (members, cores, fewer) = (config.data_dirs.len(), config.cores.len(), node_count - 1);
    let texts = [
        (cores < members).then(|| format!("{members} data directories share {cores} CPUs; for low latency give --cores one for each")),
        node_count.is_multiple_of(2).then(|| {
            format!("a cluster of {node_count} replicas can lose {} of them, and so can a cluster of {fewer}; use an odd number", fewer / 2)
        }),
        (usize::from(partition_count) < shard_count)
            .then(|| format!("the data directory was made with {partition_count} partitions, so only that many shards hold queues")),
    ];
    texts.into_iter().flatten()
}
