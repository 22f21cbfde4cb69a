//! One run of the broker: its real node and shards, driven as the runtime drives them.

use std::time::Duration;

use tickspool_core::{NodeId, PartitionId, ShardId};
use tickspool_journal::{DiskRequest, DiskResult, RequestId};
use tickspool_node::{Access, MemberSetup, Node, NodeConfig};
use tickspool_shard::{NewClient, Shard, ShardConfig, Wake, connect_shards};
use tickspool_wire::admin::{ClientAddress, Rights};

use super::clock::Clock;
use super::storage::Storage;
use super::system::{Files, Machine, Requests};
use crate::env::{Env, MICROSECOND, MILLISECOND, NEVER, SECOND};
use crate::heap;
use crate::network::{Poller, Socket};
use crate::plan::pick;

/// From a doorbell or a completion to the turn that it causes.
const WAKE_NANOS_MAX: u64 = 30 * MICROSECOND;
const STALL_NANOS_MAX: u64 = 20 * MILLISECOND;
/// A shard that asks for this many turns in a row, and shows nothing for them, is spinning.
const EMPTY_TURNS_MAX: u32 = 2000;

/// A shard's thread.
struct Core {
    shard: Shard<Socket>,
    poller: Poller,
    /// Its deadline, or when a doorbell or the disk wakes it.
    wake_at: u64,
    busy_until: u64,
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

pub(super) struct Process {
    pub(super) node: Node<Socket>,
    pub(super) requests: Requests,
    cores: Vec<Core>,
    turn_nanos_max: u64,
    /// The node's deadline, or when something wakes its thread.
    node_due: u64,
    backlog: Vec<Socket>,
    ready_at: Option<u64>,
    is_stopping: bool,
    pub(super) connections_max: u64,
}

impl Process {
    pub(super) fn start(storage: &Storage, files: Files, shard_count: u16, clock: &Clock, env: &mut Env) -> Self {
        let (plan, node, has_peers) = (&storage.plan, NodeId(storage.file.member_id as u16), storage.nodes.len() > 1);
        let (plans, mut cores, mut links) = (storage.plans(env), Vec::new(), Vec::new());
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
            let owned = plans.iter().skip(shard.0.into()).step_by(shard_count.into()).cloned().collect();
            cores.push(Core {
                shard: Shard::new(config, owned, shard_links, clock.read(env.now)),
                poller: Poller::default(),
                wake_at: env.within(MILLISECOND),
                busy_until: 0,
                empty_turns: 0,
            });
            links.push(link);
        }
        let config = NodeConfig {
            peers: storage.nodes.iter().copied().filter(|&other| other != node).collect(),
            local_members: (!has_peers).then_some(1),
            access: Access::open(),
            shutdown_timeout: Duration::from_millis(pick(&mut env.rng, &[0, 0, 20])),
            description: Default::default(),
        };
        let member = MemberSetup { path: format!("node-{node}").into(), plans, links };
        Self {
            node: Node::new(config, vec![member], Some(Box::new(files))),
            requests: Requests::default(),
            cores,
            turn_nanos_max: plan.turn_nanos_max,
            node_due: NEVER,
            backlog: Vec::new(),
            ready_at: None,
            is_stopping: false,
            connections_max: 0,
        }
    }

    pub(super) fn serving_since(&self) -> Option<u64> {
        self.ready_at.filter(|_| self.node.is_serving() && !self.is_stopping)
    }

    pub(super) fn due(&self) -> u64 {
        self.cores.iter().map(Core::due).fold(self.node_due, u64::min)
    }

    /// Returns false if it has stopped listening.
    pub(super) fn accept(&mut self, socket: Socket, env: &mut Env) -> bool {
        let is_listening = self.ready_at.is_none() || self.node.is_serving();
        self.backlog.extend(is_listening.then_some(socket));
        self.wake_node(env);
        is_listening
    }

    pub(super) fn stop(&mut self, env: &mut Env) {
        self.is_stopping = true;
        self.node.stop();
        self.wake_node(env);
    }

    pub(super) fn wake_node(&mut self, env: &mut Env) {
        let stalls = env.is_stormy && env.one_in(20);
        self.node_due = self.node_due.min(env.within(if stalls { STALL_NANOS_MAX } else { WAKE_NANOS_MAX }));
    }

    /// Gives the node a turn, if that is due.
    pub(super) fn turn_node(&mut self, storage: &mut Storage, clock: &Clock, env: &mut Env) {
        if self.node_due > env.now {
            return;
        }
        for socket in self.backlog.extract_if(.., |_| self.ready_at.is_some()) {
            let new_client = NewClient {
                address: ClientAddress::Ipc { pid: 1, number: 1 },
                anonymous: Rights::all().into(),
                certified_user: None,
                is_beyond: None,
            };
            self.node.accept(socket, new_client);
        }
        for check in std::mem::take(&mut self.requests.passwords) {
            // A real hash would take most of a run's time, so here a password is its own.
            let is_right = check.password.0 == check.password_hash.as_bytes();
            self.node.password_checked(check, Ok(is_right));
        }
        self.node.turn(
            clock.read(env.now).monotonic,
            &mut Machine { storage: Some(storage), requests: &mut self.requests, env },
        );
        self.requests.shards_to_wake.drain(..).for_each(|shard| self.cores[shard].ring(env));
        self.node_due = clock.true_time(self.node.deadline());
        assert!(self.node_due > env.now, "the node spins: it asks for a turn at once");
        self.ready_at = self.ready_at.or(self.node.is_serving().then_some(env.now));
        if !self.requests.passwords.is_empty() || (self.ready_at.is_some() && !self.backlog.is_empty()) {
            self.wake_node(env);
        }
    }

    /// Returns the bytes of memory that it held.
    pub(super) fn end(mut self, clock: &Clock, env: &mut Env) -> u64 {
        // What its shards had yet to log still counts as having happened.
        self.node
            .turn(clock.read(env.now).monotonic, &mut Machine { storage: None, requests: &mut self.requests, env });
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

    /// Gives a turn to each shard that is due.
    pub(super) fn turn_shards(
        &mut self,
        clock: &Clock,
        env: &mut Env,
        mut submit: impl FnMut(PartitionId, DiskRequest, &mut Env),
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

            if self.cores[index].shard.is_finished() {
                self.node.shard_ended();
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
        submit: &mut impl FnMut(PartitionId, DiskRequest, &mut Env),
    ) -> bool {
        let Core { shard, poller, wake_at, .. } = &mut self.cores[index];
        let (moved_bytes, mut has_used_disk, mut rung) = (poller.moved_bytes, false, Vec::new());
        let mut start_disk_work = |shard: &mut Shard<Socket>, env: &mut Env| {
            while let Some((partition, request)) = shard.poll_disk() {
                submit(partition, request, env);
                has_used_disk = true;
            }
        };
        shard.take_input(poller, clock.read(env.now));
        if shard.has_urgent_disk_work() {
            start_disk_work(shard, env);
        }
        shard.give_output(poller, |whom| rung.push(whom));
        start_disk_work(shard, env);
        *wake_at = if shard.has_mail() { env.now } else { clock.true_time(shard.deadline()) };

        let has_worked = has_used_disk || poller.moved_bytes != moved_bytes || !rung.is_empty();
        for whom in rung {
            match whom {
                Wake::Shard(shard) => self.cores[usize::from(shard.0)].ring(env),
                Wake::Node => self.wake_node(env),
                Wake::Replica(..) => unreachable!("each member is a process of its own"),
            }
        }
        has_worked
    }
}
