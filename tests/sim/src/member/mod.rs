//! One member: a machine with a data directory and a clock, on which broker processes come and go.

mod clock;
mod disk;
mod process;

use tickspool_core::Settings;
use tickspool_journal::MemberFile;

use self::clock::Clock;
pub(crate) use self::disk::{Activity, Disk};
use self::process::Process;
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

pub(crate) struct Member {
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
}

impl Member {
    pub(crate) fn new(plan: &Plan, env: &mut Env) -> Self {
        let domains = plan.queues.iter().enumerate().map(|(number, queue)| (domain_name(number), queue.settings()));
        Self {
            plan: plan.member,
            file: MemberFile {
                cluster_id: 1,
                member_id: 1,
                incarnation: env.rng.u128(..),
                partition_count: plan.member.partitions.into(),
                segment_bytes: plan.member.segment_bytes,
                formatted: false,
            },
            domains: domains.collect(),
            disks: (0..plan.member.partitions).map(|partition| Disk::new(partition, &plan.member, env)).collect(),
            clock: Clock::default(),
            process: None,
            start_at: 0,
            shard_count: env.rng.u16(1..=3),
            last_ending: None,
            crash: None,
            ambushes: Vec::new(),
            harm_at_rest: None,
            finds_leftovers: false,
        }
    }

    pub(crate) fn is_down(&self) -> bool {
        self.process.is_none()
    }

    pub(crate) fn serving_since(&self) -> Option<u64> {
        self.process.as_ref()?.serving_since()
    }

    /// Takes a new connection, or returns false if nothing listens.
    pub(crate) fn accept(&mut self, socket: Socket, env: &mut Env) -> bool {
        self.process.as_mut().map(|process| process.accept(socket, env)).is_some()
    }

    pub(crate) fn due(&self) -> u64 {
        let Some(process) = &self.process else { return self.start_at };
        self.disks.iter().map(Disk::due).fold(process.due().min(self.crash.map_or(NEVER, |(at, _)| at)), u64::min)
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
            damage::check_notice(code, self.last_ending);
        }
        if process.has_served {
            self.file.formatted = true;
            self.disks.iter_mut().for_each(Disk::has_recovered);
        }
        if !process.has_exited() || self.disks.iter().any(Disk::is_busy) {
            return None;
        }
        let failures = std::mem::take(&mut process.failures);
        for (partition, error) in &failures {
            env.say(format_args!("partition {partition} failed: {error}"));
            damage::check_failure(error, &mut self.disks[usize::from(partition.0)], self.file.formatted, env);
        }
        Some(self.end(if failures.is_empty() { Ending::Clean } else { Ending::Failed }, env))
    }

    fn start(&mut self, env: &mut Env) {
        if self.last_ending.is_some() && env.one_in(3) {
            let count = env.rng.u16(1..=3);
            env.tally.add(Count::ShardCountChanges, (std::mem::replace(&mut self.shard_count, count) != count).into());
        }
        env.say(format_args!("start, with {} shards", self.shard_count));
        self.clock.restart(env);
        self.process = Some(Process::start(&self.plan, &self.file, self.shard_count, &self.clock, env));
    }

    fn end(&mut self, ending: Ending, env: &mut Env) -> Ending {
        env.say(format_args!("end: {ending:?}"));
        let process = self.process.take().expect("only a process can end");
        let (has_served, connections) = (process.has_served, process.connections_max);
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
        bounds::check_heap(process.end(env), &self.plan, connections);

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
        if let Some(before) = self.serving_since().and(env.now.checked_sub(VOUCHED_AFTER)) {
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
