//! Starts a member's shards, each on a thread of its own, and plans its replicas.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tickspool_core::{NodeId, PartitionId, ShardId, StoreLimits};
use tickspool_journal::Options;
use tickspool_offline::DataDirectory;
use tickspool_shard::runtime::{ShardThread, Socket};
use tickspool_shard::{NodeLink, PartitionPlan, ShardConfig, ShardLinks};

use super::handle::NodeHandle;
use super::layout::Place;
use super::machine;
use crate::config::BrokerConfig;
use crate::error::{BrokerError, Describe};
use crate::node::MemberSetup;

/// A checkpoint holds the deduplication history, and two checkpoints must fit the journal beside the messages.
const HISTORY_SHARE_OF_BUDGET: u64 = 8;

/// `nodes` are all that the process was told of. The node hears when each thread ends, or that it could not be started.
pub(super) fn start_member(
    Place { directory, cores }: &Place,
    links: Vec<(ShardLinks<Socket>, NodeLink<Socket>)>,
    nodes: &[NodeId],
    broker: &BrokerConfig,
    node: &NodeHandle,
) -> Result<MemberSetup<Socket>, BrokerError> {
    let (plans, seed) = (plan_replicas(directory, nodes, broker)?, machine::random()? as u64);
    let (shard_links, links): (Vec<_>, _) = links.into_iter().unzip();
    for (index, (links, &core)) in shard_links.into_iter().zip(cores).enumerate() {
        let config = ShardConfig {
            node: directory.node(),
            has_peers: broker.has_peers(),
            shard: ShardId(index as u16),
            shard_count: cores.len() as u16,
            partition_count: plans.len() as u16,
            heartbeat_interval: broker.heartbeat_interval,
            queue_keepalive: broker.queue_keepalive,
            seed,
        };
        let name = match broker.data_dirs.len() {
            1 => format!("shard-{index}"),
            _ => format!("shard-{index}-node-{}", directory.node()),
        };
        let owned = plans.iter().skip(index).step_by(cores.len());
        let partitions = owned.map(|plan| (plan.clone(), directory.partition_path(plan.id))).collect();
        let shard = ShardThread {
            name,
            core,
            config,
            partitions,
            links,
            doorbells: Arc::clone(&node.doorbells),
            spins: broker.poll,
        };
        let handle = node.clone();
        let started = std::thread::Builder::new().name(format!("blocking-{index}")).spawn(move || {
            // A broken invariant must end the process in every build, not leave the other shards serving.
            let outcome = catch_unwind(AssertUnwindSafe(|| shard.run())).unwrap_or_else(|_| std::process::abort());
            report_end(&handle, outcome.map_err(|error| BrokerError::Shard { core, cause: error.to_string() }));
        });
        if let Err(error) = started.doing("cannot start a thread") {
            report_end(node, Err(error));
        }
    }
    Ok(MemberSetup { path: directory.path().to_owned(), plans, links })
}

fn report_end(node: &NodeHandle, outcome: Result<(), BrokerError>) {
    node.tell(|node| {
        outcome.unwrap_or_else(|error| node.fail(error));
        node.shard_ended();
    });
}

pub(super) fn plan_replicas(
    directory: &DataDirectory,
    nodes: &[NodeId],
    config: &BrokerConfig,
) -> Result<Vec<PartitionPlan>, BrokerError> {
    let member = directory.member;
    let budget_bytes = config.journal_bytes / u64::from(member.partition_count);
    let history_bytes_max = config.deduplication_bytes.min(budget_bytes / HISTORY_SHARE_OF_BUDGET);
    let plan = |id: PartitionId| {
        let mut journal = Options::new(&member, id.0.into(), budget_bytes, machine::random()? as u64);
        (journal.preallocate, journal.overlap_writes) = (config.preallocate, config.overlap_writes);
        journal.write_interval_min = config.write_interval_min.as_nanos() as u64;
        Ok(PartitionPlan {
            id,
            member,
            journal,
            limits: StoreLimits { cache_bytes_max: config.cache_bytes, history_bytes_max },
            nodes: nodes.to_vec(),
            is_replacement: directory.keeps_damaged(),
            repair_rate: (config.repair_rate / u64::from(member.partition_count)).max(1),
        })
    };
    directory.partitions().map(plan).collect()
}
