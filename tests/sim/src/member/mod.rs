//! One member: a machine with a data directory and a clock, on which broker processes come and go.

mod clock;
mod disk;
mod process;

use tickspool_core::{Code, Settings};
use tickspool_journal::MemberFile;
use tickspool_shard::{Channel, FromNode, NodeId, Report, Standing};

use self::clock::Clock;
pub(crate) use self::disk::{Activity, Disk};
use self::process::{Phase, Process, Setup};
use crate::checks::{bounds, damage};
use crate::env::{Env, MILLISECOND, NEVER};
use crate::network::Socket;
use crate::plan::{MemberPlan, Plan, domain_name};
use crate::tally::Count;

/// A write this old has been vouched for. Damage to a newer one cannot be told from a torn tail.
const VOUCHED_AFTER: u64 = 400 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Crash {
    Kill,
    PowerCut,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Harm {
    FlipBit,
    CutFile,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Clean,
    /// It stopped by itself, for a disk error or damage.
    Failed,
    Killed,
    PowerCut,
}

struct Ambush {
    activity: Activity,
    /// How many such requests it lets pass.
    spared: u32,
    crash: Crash,
}

pub(crate) fn node_of(member: usize) -> NodeId {
    NodeId(member as u16 + 1)
}

pub(crate) fn index_of(node: NodeId) -> usize {
    usize::from(node.0) - 1
}

pub(crate) struct Member {
    node: NodeId,
    nodes: Vec<NodeId>,
    plan: MemberPlan,
    file: MemberFile,
    domains: Vec<(String, Settings)>,
    /// By partition.
    pub(crate) disks: Vec<Disk>,
    clock: Clock,
    process: Option<Process>,
    /// When the next process starts, as under a supervisor.
    start_at: u64,
    shard_count: u16,
    last_ending: Option<Ending>,
    crash: Option<(u64, Crash)>,
    ambushes: Vec<Ambush>,
    /// What befalls a disk after the next clean stop.
    pub(crate) harm_at_rest: Option<Harm>,
    pub(crate) finds_leftovers: bool,
    /// Its next start finds empty disks.
    pub(crate) loses_disk: bool,
    /// Its directory is copied when the process next ends, and that copy is put back before its next start.
    pub(crate) takes_copy: bool,
    pub(crate) restores_copy: bool,
    copy: Option<(MemberFile, Vec<Disk>)>,
    pub(crate) stays_down_until: u64,
    /// Whether it has ever been a voter in every partition.
    pub(crate) has_voted: bool,
    pub(crate) has_asked_for_room: bool,
    /// The host would have kept its directory for good.
    pub(crate) was_rebuilt_for_divergence: bool,
    is_replacement: bool,
    history_bytes: u64,
    paused_until: u64,
    /// Until then its log may go unvouched for.
    held_up_until: u64,
}

impl Member {
    pub(crate) fn new(index: usize, plan: &Plan, env: &mut Env) -> Self {
        let domains = plan.queues.iter().enumerate().map(|(number, queue)| (domain_name(number), queue.settings()));
        let mut clock = Clock::default();
        clock.has_peers = plan.members > 1;
        Self {
            node: node_of(index),
            nodes: (0..plan.members).map(node_of).collect(),
            plan: plan.member,
            file: MemberFile {
                cluster_id: (plan.members == 1).into(),
                member_id: node_of(index).0.into(),
                incarnation: env.rng.u128(..),
                partition_count: plan.member.partitions.into(),
                segment_bytes: plan.member.segment_bytes,
                formatted: false,
            },
            domains: domains.collect(),
            disks: (0..plan.member.partitions).map(|partition| Disk::new(partition, &plan.member, env)).collect(),
            clock,
            process: None,
            start_at: 0,
            shard_count: env.rng.u16(1..=3),
            last_ending: None,
            crash: None,
            ambushes: Vec::new(),
            harm_at_rest: None,
            finds_leftovers: false,
            loses_disk: false,
            takes_copy: false,
            restores_copy: false,
            copy: None,
            stays_down_until: 0,
            has_voted: false,
            has_asked_for_room: false,
            was_rebuilt_for_divergence: false,
            is_replacement: false,
            history_bytes: plan.history_bytes(index),
            paused_until: 0,
            held_up_until: 0,
        }
    }

    pub(crate) fn is_down(&self) -> bool {
        self.process.is_none()
    }

    #[cfg(test)]
    pub(crate) fn incarnation(&self) -> u128 {
        self.file.incarnation
    }

    pub(crate) fn has_copy(&self) -> bool {
        self.copy.is_some()
    }

    /// Copies the directory as it is at this instant, as a snapshot of its volume would while the process runs.
    pub(crate) fn take_copy(&mut self) {
        let mut disks = self.disks.clone();
        disks.iter_mut().for_each(Disk::end_requests);
        self.copy = Some((self.file, disks));
    }

    pub(crate) fn serving_since(&self) -> Option<u64> {
        self.process.as_ref()?.serving_since()
    }

    /// Takes a new connection, or returns false if nothing listens.
    pub(crate) fn accept(&mut self, socket: Socket, env: &mut Env) -> bool {
        self.process.as_mut().map(|process| process.accept(socket, env)).is_some()
    }

    pub(crate) fn due(&self) -> u64 {
        let Some(process) = &self.process else { return self.start_at.max(self.stays_down_until) };
        let due = self.disks.iter().map(Disk::due).fold(process.due(), u64::min);
        due.max(self.paused_until).min(self.crash.map_or(NEVER, |(at, _)| at))
    }

    pub(crate) fn loses_power_now(&self, env: &Env) -> bool {
        self.crash.is_some_and(|(at, crash)| at <= env.now && crash == Crash::PowerCut)
    }

    /// By partition. There are none while it is down.
    pub(crate) fn reports(&self) -> &[Report] {
        self.process.as_ref().map_or(&[], |process| &process.reports)
    }

    pub(crate) fn takes_peers(&self, env: &Env) -> bool {
        self.serving_since().is_some() && self.paused_until <= env.now
    }

    pub(crate) fn dial_due(&self) -> u64 {
        let dialling = self.process.as_ref().filter(|process| process.serving_since().is_some());
        dialling.map_or(NEVER, |process| process.dial_at.max(self.paused_until))
    }

    pub(crate) fn take_unconnected(&mut self) -> Vec<Channel> {
        self.process.as_mut().map(Process::take_unconnected).unwrap_or_default()
    }

    pub(crate) fn redial(&mut self, channel: Channel, at: u64) {
        self.process.iter_mut().for_each(|process| process.redial(channel, at));
    }

    pub(crate) fn connected(&mut self, channel: Channel, socket: Socket, env: &mut Env) {
        let process = self.process.as_mut().expect("only a process connects");
        process.tell_owner(channel.partition, FromNode::Peer(channel, socket), env);
    }

    pub(crate) fn change_membership(&mut self, node: NodeId, is_member: bool, env: &mut Env) {
        self.process.iter_mut().for_each(|it| it.tell_all(|| FromNode::ChangeMembership { node, is_member }, env));
    }

    pub(crate) fn restart_with_more_room(&mut self, env: &mut Env) {
        env.tally.note(Count::BudgetsRaised);
        self.plan.budget_bytes *= 3;
        self.disks.iter_mut().for_each(|disk| disk.budget_bytes = self.plan.budget_bytes);
        self.stop(env);
    }

    pub(crate) fn pause(&mut self, until: u64) {
        (self.paused_until, self.held_up_until) = (until, self.held_up_until.max(until));
    }

    #[cfg(test)]
    pub(crate) fn resume(&mut self, env: &Env) {
        (self.paused_until, self.held_up_until) = (env.now, env.now);
    }

    pub(crate) fn stall_disks(&mut self, until: u64) {
        self.disks.iter_mut().for_each(|disk| disk.stall(until));
        self.held_up_until = self.held_up_until.max(until);
    }

    /// When the last fault that lasts a while is over.
    pub(crate) fn healed_at(&self) -> u64 {
        self.held_up_until.max(self.stays_down_until)
    }

    pub(crate) fn step(&mut self, env: &mut Env) -> Option<Ending> {
        let Some(process) = &mut self.process else {
            self.start(env);
            return None;
        };
        if let Some((_, crash)) = self.crash.filter(|&(at, _)| at <= env.now) {
            return Some(self.end(if crash == Crash::Kill { Ending::Killed } else { Ending::PowerCut }, env));
        }
        for disk in &mut self.disks {
            while let Some((id, result)) = disk.take_completion(env) {
                process.disk_done(disk.partition, id, result, env);
            }
        }
        process.turn_shards(&self.clock, env, |partition, request, is_recovering, env| {
            let disk = &mut self.disks[usize::from(partition.0)];
            let activity = disk.submit(request, is_recovering, env);
            let Some(index) = self.ambushes.iter().position(|ambush| ambush.activity == activity) else { return };
            match self.ambushes[index].spared.checked_sub(1) {
                Some(spared) => self.ambushes[index].spared = spared,
                None => {
                    // Mostly before the request ends, and now and then just after.
                    let length = disk.delay_latest(env) - env.now;
                    self.crash = Some((env.within(length + length / 4), self.ambushes.remove(index).crash));
                }
            }
        });
        for code in process.run_host(&self.domains, env) {
            damage::check_notice(code, self.last_ending, &env.tally);
            self.has_asked_for_room |= code == Code::ReplicaFull;
        }
        if process.has_recovered {
            self.file.formatted = true;
            self.disks.iter_mut().for_each(Disk::has_recovered);
        }
        if process.reports.iter().all(|report| report.standing_of(self.node) == Standing::Voter) {
            (self.has_voted, self.is_replacement) = (true, false);
        }
        if process.phase == Phase::Serving
            && process.has_recovered
            && let Some(concern) = Report::reason_to_rebuild(&process.reports)
        {
            self.was_rebuilt_for_divergence |= concern.keeps_data();
            env.tally.note(Count::RebuildsForDistrust);
            process.close_replicas(env);
        }
        if process.phase == Phase::ReplicasClosed {
            self.rebuild(env);
            return None;
        }
        if !process.has_exited() || self.disks.iter().any(Disk::is_busy) {
            return None;
        }
        let has_failed = self.check_failures(env);
        Some(self.end(if has_failed { Ending::Failed } else { Ending::Clean }, env))
    }

    fn check_failures(&mut self, env: &mut Env) -> bool {
        let failures = self.process.as_mut().map(|process| std::mem::take(&mut process.failures)).unwrap_or_default();
        for (partition, error) in &failures {
            damage::check_failure(error, &mut self.disks[usize::from(partition.0)], self.file.formatted, env);
        }
        !failures.is_empty()
    }

    /// What the host does for a replica that is damaged or distrusted: it opens a blank one in its place, in the running process.
    fn rebuild(&mut self, env: &mut Env) {
        let is_damaged = self.check_failures(env);
        env.tally.add(Count::RebuildsForDamage, is_damaged.into());
        self.replace_disks(env);
        self.is_replacement = true;
        let setup = self.setup();
        self.process.iter_mut().for_each(|process| process.open_replicas(&setup, env));
    }

    fn replace_disks(&mut self, env: &mut Env) {
        env.say(format_args!("the disks are empty"));
        self.disks = (0..self.plan.partitions).map(|partition| Disk::new(partition, &self.plan, env)).collect();
        self.file = MemberFile { incarnation: env.rng.u128(..), formatted: false, ..self.file };
    }

    fn setup(&self) -> Setup {
        Setup {
            plan: self.plan,
            file: self.file,
            nodes: self.nodes.clone(),
            is_replacement: self.is_replacement,
            history_bytes: self.history_bytes,
        }
    }

    fn start(&mut self, env: &mut Env) {
        if self.last_ending.is_some() && env.one_in(3) {
            let count = env.rng.u16(1..=3);
            env.tally.add(Count::ShardCountChanges, (std::mem::replace(&mut self.shard_count, count) != count).into());
        }
        env.say(format_args!("start, with {} shards", self.shard_count));
        if std::mem::take(&mut self.loses_disk) {
            env.tally.note(Count::Wipes);
            self.replace_disks(env);
        }
        if let Some((file, disks)) = self.copy.take_if(|_| std::mem::take(&mut self.restores_copy)) {
            env.say(format_args!("the disks are an old copy"));
            env.tally.note(Count::OldCopies);
            (self.file, self.disks, self.last_ending) = (file, disks, Some(Ending::Killed));
            self.disks.iter_mut().for_each(|disk| disk.budget_bytes = self.plan.budget_bytes);
        }
        self.clock.restart(env);
        self.paused_until = 0;
        self.process = Some(Process::start(&self.setup(), self.shard_count, &self.clock, env));
    }

    fn end(&mut self, ending: Ending, env: &mut Env) -> Ending {
        env.say(format_args!("end: {ending:?}"));
        let process = self.process.take().expect("only a process can end");
        let (has_served, connections) = (process.has_recovered, process.connections_max);
        match ending {
            Ending::Clean => env.tally.note(Count::CleanStops),
            Ending::Failed => {}
            Ending::Killed => env.tally.note(Count::Kills),
            Ending::PowerCut => {
                let is_doing = |activity| self.disks.iter().any(|disk| disk.is_doing(activity)).into();
                env.tally.note(Count::PowerCuts);
                env.tally.add(Count::CutsInRecovery, is_doing(Activity::Recovery));
                env.tally.add(Count::CutsInCheckpoint, is_doing(Activity::Checkpoint));
                env.tally.add(Count::CutsInPublication, is_doing(Activity::Publication));
                env.tally.add(Count::CutsInCompaction, is_doing(Activity::Compaction));
            }
        }
        self.disks.iter_mut().for_each(|disk| disk.process_ended(ending == Ending::PowerCut, env));
        bounds::check_heap(process.end(env), &self.plan, connections, self.nodes.len() > 1);

        // A stop in the middle of a recovery leaves the journal as the crash before it did.
        let is_at_rest = ending == Ending::Clean && has_served;
        self.last_ending = Some(if ending == Ending::Clean && !is_at_rest { Ending::Killed } else { ending });
        match self.harm_at_rest.take().filter(|_| is_at_rest) {
            Some(Harm::FlipBit) => self.any_disk(env).flip_bit(env.now, env),
            Some(Harm::CutFile) => self.any_disk(env).cut_file(env),
            None => {}
        }
        if std::mem::take(&mut self.finds_leftovers) {
            self.scatter_leftovers(env);
        }
        if std::mem::take(&mut self.takes_copy) {
            self.take_copy();
        }
        (self.crash, self.start_at) = (None, env.within(20 * MILLISECOND));
        ending
    }

    fn scatter_leftovers(&mut self, env: &mut Env) {
        for (first, second) in [(0, 1), (1, 2), (1, 0), (2, 1)] {
            if let Ok([disk, donor]) = self.disks.get_disjoint_mut([first, second]) {
                disk.take_leftovers(donor, env);
            }
        }
    }

    pub(crate) fn any_disk(&mut self, env: &mut Env) -> &mut Disk {
        // The first partition has the busiest queue.
        let partition = if env.rng.bool() { 0 } else { env.rng.usize(..self.disks.len()) };
        &mut self.disks[partition]
    }

    /// Sends SIGTERM.
    pub(crate) fn stop(&mut self, env: &mut Env) {
        self.process.iter_mut().for_each(|process| process.stop(env));
    }

    pub(crate) fn crash_now(&mut self, crash: Crash, env: &Env) {
        self.crash = self.process.is_some().then_some((env.now, crash));
    }

    pub(crate) fn ambush(&mut self, activity: Activity, spared: u32, crash: Crash) {
        self.ambushes.push(Ambush { activity, spared, crash });
    }

    pub(crate) fn step_clock(&mut self, error_seconds: i64) {
        self.clock.step_to(error_seconds, self.serving_since().is_none());
    }

    pub(crate) fn flip_bit(&mut self, env: &mut Env) {
        let has_recovered = self.serving_since().is_some() && self.process.iter().all(|it| it.has_recovered);
        if let Some(before) = env.now.checked_sub(VOUCHED_AFTER).filter(|&at| has_recovered && at >= self.held_up_until)
        {
            self.any_disk(env).flip_bit(before, env);
        }
    }

    /// No new fault begins after this. Damage stays, since the broker may yet come upon it.
    pub(crate) fn heal(&mut self) {
        self.ambushes.clear();
        self.harm_at_rest = None;
        self.disks.iter_mut().for_each(Disk::heal);
    }

    pub(crate) fn repair_damage(&mut self, env: &Env) {
        self.disks.iter_mut().for_each(|disk| disk.repair(env));
    }
}
