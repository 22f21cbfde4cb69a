//! One data directory and its shards, as the host sees them: started, closed after a fault, and rebuilt.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use tickspool_core::{PartitionId, ShardId, StoreLimits};
use tickspool_journal::Options;

use crate::runtime::error::Describe;
use crate::runtime::{BrokerConfig, BrokerError, machine};
use tickspool_offline::DataDirectory;
use tickspool_shard::FromNode;
use tickspool_shard::NodeId;
use tickspool_shard::ShardConfig;
use tickspool_shard::runtime::Doorbells;
use tickspool_shard::runtime::ShardThread;
use tickspool_shard::{NodeLink, ShardLinks};
use tickspool_shard::{PartitionPlan, Report, Standing};

/// A checkpoint holds the deduplication history, and two checkpoints must fit the journal beside the messages.
const HISTORY_SHARE_OF_BUDGET: u64 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Recovering,
    Up,
    /// Its replicas are closing after a fault, and will then be made anew or not.
    Closing {
        rebuilds: bool,
    },
    /// Its shards serve their clients through the other members.
    Down,
    Retiring,
    Retired,
}

pub(super) struct Member {
    pub(super) directory: DataDirectory,
    pub(super) state: State,
    pub(super) shards: Vec<ShardHandle>,
    /// By partition.
    pub(super) reports: Vec<Report>,
    /// Every node that the process was told of.
    nodes: Vec<NodeId>,
}

pub(super) struct ShardHandle {
    pub(super) core: usize,
    pub(super) link: NodeLink<TcpStream>,
    /// `None` once it has been joined.
    pub(super) thread: Option<JoinHandle<io::Result<()>>>,
    has_ended: Arc<AtomicBool>,
    /// Whether it has said that it has done its part of the member's state.
    has_answered: bool,
}

impl Member {
    pub(super) fn new(directory: DataDirectory, nodes: Vec<NodeId>) -> Self {
        let reports = vec![Report::default(); directory.partitions().count()];
        Self { directory, state: State::Recovering, shards: Vec::new(), reports, nodes }
    }

    pub(super) fn node(&self) -> NodeId {
        self.directory.node()
    }

    /// Starts the next of its shards, one on each of `cores`.
    pub(super) fn spawn_shard(
        &mut self,
        (links, link): (ShardLinks<TcpStream>, NodeLink<TcpStream>),
        cores: &[usize],
        broker: &BrokerConfig,
        doorbells: &Arc<Doorbells>,
    ) -> Result<(), BrokerError> {
        let index = self.shards.len();
        let config = ShardConfig {
            node: self.node(),
            has_peers: broker.has_peers(),
            shard: ShardId(index as u16),
            shard_count: cores.len() as u16,
            partition_count: self.reports.len() as u16,
            heartbeat_interval: broker.heartbeat_interval,
            queue_keepalive: broker.queue_keepalive,
            seed: machine::random()? as u64,
        };
        let with_path = |plan: PartitionPlan| (plan.clone(), self.directory.partition_path(plan.id));
        let partitions = self.plans(index, cores.len(), broker)?.into_iter().map(with_path).collect();
        let (core, doorbells, has_ended) = (cores[index], Arc::clone(doorbells), Arc::<AtomicBool>::default());
        let name = match broker.data_dirs.len() {
            1 => format!("shard-{index}"),
            _ => format!("shard-{index}-node-{}", self.node()),
        };
        let shard = ShardThread {
            name,
            core,
            config,
            partitions,
            links,
            doorbells: Arc::clone(&doorbells),
            spins: broker.poll,
        };
        let ended = Arc::clone(&has_ended);
        let thread = std::thread::Builder::new().name(format!("blocking-{index}")).spawn(move || {
            // A broken invariant must end the process in every build, not leave the other shards serving.
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| shard.run()));
            let outcome = outcome.unwrap_or_else(|_| std::process::abort());
            ended.store(true, Ordering::Release);
            doorbells.node.ring();
            outcome
        });
        let thread = Some(thread.doing("cannot start a thread")?);
        self.shards.push(ShardHandle { core, link, thread, has_ended, has_answered: false });
        Ok(())
    }

    pub(super) fn link_to(&mut self, partition: PartitionId) -> &mut NodeLink<TcpStream> {
        let owner = usize::from(partition.0) % self.shards.len();
        &mut self.shards[owner].link
    }

    /// Tells every shard something that each will answer.
    pub(super) fn enter(&mut self, state: State, message: impl Fn() -> FromNode<TcpStream>) {
        self.state = state;
        for shard in &mut self.shards {
            shard.has_answered = false;
            shard.link.send(message());
        }
    }

    /// Returns whether every shard has now answered.
    pub(super) fn answered(&mut self, shard: usize) -> bool {
        self.shards[shard].has_answered = true;
        self.shards.iter().all(|shard| shard.has_answered)
    }

    /// Sets aside what the directory holds, and opens blank replicas in it, which the leaders will fill.
    pub(super) fn rebuild(&mut self, config: &BrokerConfig) -> Result<(), BrokerError> {
        self.state = State::Down;
        self.directory.make_anew(&|it| super::log(&it))?;
        let plans = (0..self.shards.len()).map(|index| self.plans(index, self.shards.len(), config));
        for (plans, shard) in plans.collect::<Result<Vec<_>, _>>()?.into_iter().zip(&mut self.shards) {
            shard.has_answered = false;
            shard.link.send(FromNode::OpenReplicas(plans));
        }
        self.state = State::Recovering;
        self.reports.fill(Report::default());
        Ok(())
    }

    pub(super) fn votes_everywhere(&self) -> bool {
        let votes = |report: &Report| report.standing_of(self.node()) == Standing::Voter && report.concern.is_none();
        self.state == State::Up && self.reports.iter().all(votes)
    }

    fn plans(
        &self,
        shard: usize,
        shard_count: usize,
        config: &BrokerConfig,
    ) -> Result<Vec<PartitionPlan>, BrokerError> {
        let member = self.directory.member;
        let budget_bytes = config.journal_bytes / u64::from(member.partition_count);
        let history_bytes_max = config.deduplication_bytes.min(budget_bytes / HISTORY_SHARE_OF_BUDGET);
        let plan = |id: PartitionId| {
            let mut journal = Options::new(&member, id.0.into(), budget_bytes, machine::random()? as u64);
            journal.preallocate = config.preallocate;
            journal.write_interval_min = config.write_interval_min.as_nanos() as u64;
            Ok(PartitionPlan {
                id,
                member,
                journal,
                limits: StoreLimits { cache_bytes_max: config.cache_bytes, history_bytes_max },
                nodes: self.nodes.clone(),
                is_replacement: self.directory.keeps_damaged(),
                repair_rate: (config.repair_rate / u64::from(member.partition_count)).max(1),
            })
        };
        self.directory.partitions().skip(shard).step_by(shard_count).map(plan).collect()
    }
}

impl ShardHandle {
    pub(super) fn awaits_join(&self) -> bool {
        self.thread.is_some() && self.has_ended.load(Ordering::Acquire)
    }
}
