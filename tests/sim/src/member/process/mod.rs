//! One run of the broker: its shards, driven as the executor drives them.

mod host;

use std::time::Duration;

use tickspool_core::{PartitionId, ShardId, StoreLimits};
use tickspool_journal::{DiskRequest, DiskResult, MemberFile, Options, RequestId};
use tickspool_shard::{
    Channel, Lane, NodeId, NodeLink, PartitionError, PartitionPlan, Report, Shard, ShardConfig, ToNode, Wake,
    connect_shards,
};

pub(super) use self::host::Phase;
use super::clock::Clock;
use crate::env::{Env, MICROSECOND, MILLISECOND, NEVER, SECOND};
use crate::heap;
use crate::network::{Poller, Socket};
use crate::plan::MemberPlan;
use crate::tally::Count;

/// From a doorbell or a completion to the turn that it causes.
const WAKE_NANOS_MAX: u64 = 30 * MICROSECOND;
const STALL_NANOS_MAX: u64 = 20 * MILLISECOND;
/// Slow enough that faults strike in the middle of a snapshot.
const REPAIR_RATE: u64 = 16 << 20;
/// A shard that asks for this many turns in a row, and shows nothing for them, is spinning.
const EMPTY_TURNS_MAX: u32 = 2000;

/// A shard's thread.
struct Core {
    shard: Shard<Socket>,
    poller: Poller,
    /// Its deadline, or when a doorbell or the disk wakes it.
    wake_at: u64,
    busy_until: u64,
    is_ready: bool,
    empty_turns: u32,
}

impl Core {
    fn due(&self) -> u64 {
        if self.shard.is_finished() { NEVER } else { self.wake_at.min(self.poller.due()).max(self.busy_until) }
    }

    fn ring(&mut self, env: &mut Env) {
        self.wake_at = self.wake_at.min(env.within(WAKE_NANOS_MAX));
    }
}

/// What a process is started with.
pub(super) struct Setup {
    pub(super) plan: MemberPlan,
    pub(super) file: MemberFile,
    pub(super) nodes: Vec<NodeId>,
    pub(super) is_replacement: bool,
    pub(super) history_bytes: u64,
}

impl Setup {
    fn plans(&self, shard: usize, shard_count: usize, env: &mut Env) -> Vec<PartitionPlan> {
        let plan = &self.plan;
        let plan_for = |id: u16| {
            let mut journal = Options::new(&self.file, id.into(), plan.budget_bytes, env.rng.u64(..));
            journal.preallocate = plan.preallocates;
            journal.write_interval_min = plan.write_interval_min;
            journal.spare_linger = plan.spare_linger;
            PartitionPlan {
                id: PartitionId(id),
                member: self.file,
                journal,
                limits: StoreLimits { cache_bytes_max: plan.cache_bytes, history_bytes_max: self.history_bytes },
                nodes: self.nodes.clone(),
                is_replacement: self.is_replacement,
                repair_rate: REPAIR_RATE,
            }
        };
        (0..plan.partitions).skip(shard).step_by(shard_count).map(plan_for).collect()
    }
}

pub(super) struct Process {
    node: NodeId,
    has_peers: bool,
    turn_nanos_max: u64,
    cores: Vec<Core>,
    links: Vec<NodeLink<Socket>>,
    host_due: u64,
    backlog: Vec<Socket>,
    ready_at: Option<u64>,
    pub(super) phase: Phase,
    /// The shards that have yet to answer for the phase.
    awaited: usize,
    pub(super) has_recovered: bool,
    pub(super) reports: Vec<Report>,
    unconnected: Vec<Channel>,
    pub(super) dial_at: u64,
    pub(super) failures: Vec<(PartitionId, PartitionError)>,
    pub(super) connections_max: u64,
}

impl Process {
    pub(super) fn start(setup: &Setup, shard_count: u16, clock: &Clock, env: &mut Env) -> Self {
        let (plan, node, has_peers) = (&setup.plan, NodeId(setup.file.member_id as u16), setup.nodes.len() > 1);
        let (mut cores, mut links) = (Vec::new(), Vec::new());
        for (shard, (shard_links, link)) in (0..).map(ShardId).zip(connect_shards(shard_count, plan.ring_slots)) {
            let config = ShardConfig {
                node,
                has_peers,
                shard,
                shard_count,
                partition_count: plan.partitions,
                heartbeat_interval: Duration::from_nanos(plan.heartbeat_interval),
                queue_keepalive: Duration::from_nanos(1800 * SECOND),
                seed: env.rng.u64(..),
            };
            let plans = setup.plans(shard.0.into(), shard_count.into(), env);
            cores.push(Core {
                shard: Shard::new(config, plans, shard_links, clock.read(env.now)),
                poller: Poller::default(),
                wake_at: env.within(MILLISECOND),
                busy_until: 0,
                is_ready: false,
                empty_turns: 0,
            });
            links.push(link);
        }
        let lower = setup.nodes.iter().copied().filter(|&other| other < node);
        let pairs = lower.flat_map(|node| (0..plan.partitions).map(move |partition| (node, PartitionId(partition))));
        Self {
            node,
            has_peers,
            turn_nanos_max: plan.turn_nanos_max,
            cores,
            links,
            host_due: NEVER,
            backlog: Vec::new(),
            ready_at: None,
            phase: Phase::Serving,
            awaited: 0,
            has_recovered: false,
            reports: vec![Report::default(); plan.partitions.into()],
            unconnected: pairs
                .flat_map(|(node, partition)| Lane::ALL.map(|lane| Channel { partition, node, lane }))
                .collect(),
            dial_at: if has_peers { 0 } else { NEVER },
            failures: Vec::new(),
            connections_max: 0,
        }
    }

    pub(super) fn serving_since(&self) -> Option<u64> {
        self.ready_at.filter(|_| !matches!(self.phase, Phase::Retiring | Phase::Stopping))
    }

    pub(super) fn has_exited(&self) -> bool {
        self.cores.iter().all(|core| core.shard.is_finished()) && self.links.iter().all(|it| it.inbound_len() == 0)
    }

    pub(super) fn due(&self) -> u64 {
        self.cores.iter().map(Core::due).fold(self.host_due, u64::min)
    }

    pub(super) fn accept(&mut self, socket: Socket, env: &mut Env) {
        self.backlog.push(socket);
        self.ring_host(env);
    }

    /// Returns the bytes of memory that it held.
    pub(super) fn end(mut self, env: &mut Env) -> u64 {
        for message in self.links.iter_mut().flat_map(|link| std::iter::from_fn(|| link.receive())) {
            if let ToNode::Notice(notice) = message {
                env.tally.note(Count::Notice(notice.code));
            }
        }
        // The pollers keep the sockets' buffers, which are the kernel's, out of the weight.
        let (shards, _pollers): (Vec<_>, Vec<_>) = self.cores.into_iter().map(|core| (core.shard, core.poller)).unzip();
        heap::weigh(shards)
    }

    pub(super) fn disk_done(&mut self, partition: PartitionId, id: RequestId, result: DiskResult, env: &mut Env) {
        let owner = usize::from(partition.0) % self.cores.len();
        self.cores[owner].shard.disk_done(partition, id, result);
        self.cores[owner].empty_turns = 0;
        self.cores[owner].ring(env);
    }

    /// Gives a turn to each shard that is due. `submit` is told whether the shard is still recovering.
    pub(super) fn turn_shards(
        &mut self,
        clock: &Clock,
        env: &mut Env,
        mut submit: impl FnMut(PartitionId, DiskRequest, bool, &mut Env),
    ) {
        for index in 0..self.cores.len() {
            if self.cores[index].due() > env.now {
                continue;
            }
            let Core { shard, poller, .. } = &mut self.cores[index];
            for (token, ready) in poller.changes(env.now) {
                shard.socket_ready(token, ready.is_readable, ready.is_writable, ready.has_hung_up);
            }
            let had_mail = shard.has_mail();
            let has_worked = self.turn(index, clock, env, &mut submit) || had_mail;

            // Heartbeats would turn a lost wake-up into a mere delay. So ask a shard that means to sleep for one more
            // turn at the same instant: whatever it does then, it would have left undone.
            let core = &self.cores[index];
            if core.wake_at > env.now && !core.shard.is_finished() && env.one_in(8) {
                env.say(format_args!("shard {index} means to sleep, and gets one more turn"));
                let had_work = self.turn(index, clock, env, &mut submit);
                assert!(!had_work, "a lost wake-up: shard {index} had work to do, and did not ask for a turn");
            }

            let core = &mut self.cores[index];
            core.empty_turns = if has_worked || core.wake_at > env.now { 0 } else { core.empty_turns + 1 };
            assert!(core.empty_turns < EMPTY_TURNS_MAX, "shard {index} spins: it asks for turns and does nothing");
            let stalls = env.is_stormy && env.one_in(500);
            core.busy_until = env.within(if stalls { STALL_NANOS_MAX } else { self.turn_nanos_max });
            self.connections_max = self.connections_max.max(self.cores.iter().map(|core| core.poller.len()).sum());
        }
    }

    /// Returns whether the shard did anything that shows.
    fn turn(
        &mut self,
        index: usize,
        clock: &Clock,
        env: &mut Env,
        submit: &mut impl FnMut(PartitionId, DiskRequest, bool, &mut Env),
    ) -> bool {
        let Core { shard, poller, wake_at, is_ready, .. } = &mut self.cores[index];
        let (moved_bytes, mut has_used_disk, mut rung) = (poller.moved_bytes, false, Vec::new());
        let mut start_disk_work = |shard: &mut Shard<Socket>, env: &mut Env| {
            while let Some((partition, request)) = shard.poll_disk() {
                submit(partition, request, !*is_ready, env);
                has_used_disk = true;
            }
        };
        shard.take_input(poller, clock.read(env.now));
        start_disk_work(shard, env);
        shard.give_output(poller, |whom| rung.push(whom));
        start_disk_work(shard, env);
        *wake_at = if shard.has_mail() { env.now } else { clock.true_time(shard.deadline()) };

        let has_worked = has_used_disk || poller.moved_bytes != moved_bytes || !rung.is_empty();
        for whom in rung {
            match whom {
                Wake::Shard(shard) => self.cores[usize::from(shard.0)].ring(env),
                Wake::Node => self.ring_host(env),
                Wake::Replica(..) => unreachable!("each member is a process of its own"),
            }
        }
        has_worked
    }
}
