//! One member: a machine with a data directory and a clock, on which broker processes come and go.

mod clock;
mod disk;
mod process;
mod storage;
mod system;

use tickspool_core::{Code, DomainFile, NodeId};
use tickspool_journal::MemberFile;
use tickspool_node::DialFailure;
use tickspool_shard::{Channel, Report};
use tickspool_wire::admin::{Answer, Command, CommandError, Standing};

use self::clock::Clock;
pub(crate) use self::disk::{Activity, Disk};
use self::process::Process;
use self::storage::Storage;
use self::system::Files;
use crate::checks::{bounds, damage};
use crate::env::{Env, MILLISECOND, NEVER};
use crate::network::Socket;
use crate::plan::{Plan, domain_name, feed_domain_name};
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

/// What has become of an admin command.
pub(crate) enum CommandState {
    Running,
    /// Its process has ended, so it may or may not have been carried out.
    Lost,
    Answered(Result<Answer, CommandError>),
}

pub(crate) struct Member {
    node: NodeId,
    pub(crate) storage: Storage,
    pub(crate) files: Files,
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
    last_command: u64,
    /// Commands up to this number were given to processes that have ended.
    last_lost_command: u64,
    paused_until: u64,
    /// Until then its log may go unvouched for.
    held_up_until: u64,
}

impl Member {
    pub(crate) fn new(index: usize, plan: &Plan, env: &mut Env) -> Self {
        let files = Files::default();
        for (number, queue) in plan.queues.iter().enumerate() {
            files.write(&domain_name(number), &DomainFile::Definition(Box::new(queue.settings())));
        }
        for (number, feed) in plan.feeds.iter().enumerate() {
            files.write(&feed_domain_name(number), &DomainFile::Definition(Box::new(feed.settings())));
        }
        let mut clock = Clock::default();
        clock.has_peers = plan.members > 1;
        Self {
            node: node_of(index),
            storage: Storage::new(index, (0..plan.members).map(node_of).collect(), plan, env),
            files,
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
            last_command: 0,
            last_lost_command: 0,
            paused_until: 0,
            held_up_until: 0,
        }
    }

    pub(crate) fn is_down(&self) -> bool {
        self.process.is_none()
    }

    #[cfg(test)]
    pub(crate) fn incarnation(&self) -> u128 {
        self.storage.file.incarnation
    }

    pub(crate) fn has_copy(&self) -> bool {
        self.copy.is_some()
    }

    /// Copies the directory as it is at this instant, as a snapshot of its volume would while the process runs.
    pub(crate) fn take_copy(&mut self) {
        let mut disks = self.storage.disks.clone();
        disks.iter_mut().for_each(Disk::end_requests);
        self.copy = Some((self.storage.file, disks));
    }

    pub(crate) fn serving_since(&self) -> Option<u64> {
        self.process.as_ref()?.serving_since()
    }

    /// Takes a new connection, or returns false if nothing listens.
    pub(crate) fn accept(&mut self, socket: Socket, env: &mut Env) -> bool {
        self.process.as_mut().is_some_and(|process| process.accept(socket, env))
    }

    pub(crate) fn due(&self) -> u64 {
        let Some(process) = &self.process else { return self.start_at.max(self.stays_down_until) };
        let due = self.storage.disks.iter().map(Disk::due).fold(process.due(), u64::min);
        due.max(self.paused_until).min(self.crash.map_or(NEVER, |(at, _)| at))
    }

    pub(crate) fn loses_power_now(&self, env: &Env) -> bool {
        self.crash.is_some_and(|(at, crash)| at <= env.now && crash == Crash::PowerCut)
    }

    /// By partition. There are none while it is down.
    pub(crate) fn reports(&self) -> Vec<&Report> {
        self.process.as_ref().map(|process| process.node.reports()).unwrap_or_default()
    }

    pub(crate) fn takes_peers(&self, env: &Env) -> bool {
        self.serving_since().is_some() && self.paused_until <= env.now
    }

    pub(crate) fn dial_due(&self) -> u64 {
        self.process.as_ref().filter(|process| !process.requests.dials.is_empty()).map_or(NEVER, |_| self.paused_until)
    }

    pub(crate) fn take_dials(&mut self) -> Vec<Channel> {
        self.process.as_mut().map(|process| std::mem::take(&mut process.requests.dials)).unwrap_or_default()
    }

    /// Tells the node whether a connection that it asked for was made.
    pub(crate) fn dialled(&mut self, channel: Channel, socket: Option<Socket>, env: &mut Env) {
        let process = self.process.as_mut().expect("only a process dials");
        let failure = || DialFailure { reason: format!("node {} does not answer", channel.node), is_refusal: false };
        process.node.dialled(channel, socket.ok_or_else(failure), self.clock.read(env.now).monotonic);
        process.wake_node(env);
    }

    pub(crate) fn peer_connected(&mut self, channel: Channel, socket: Socket, env: &mut Env) {
        let process = self.process.as_mut().expect("only a process takes peers");
        process.node.peer_connected(channel, socket);
        process.wake_node(env);
    }

    /// Gives the node an admin command, and returns its number.
    pub(crate) fn submit(&mut self, command: Command, env: &mut Env) -> u64 {
        self.last_command += 1;
        match &mut self.process {
            Some(process) => {
                process.node.submit(self.last_command, command);
                process.wake_node(env);
            }
            None => self.last_lost_command = self.last_command,
        }
        self.last_command
    }

    /// An answer is given only once.
    pub(crate) fn command_state(&mut self, number: u64) -> CommandState {
        match self.process.as_mut().and_then(|process| process.requests.answers.remove(&number)) {
            Some(outcome) => CommandState::Answered(outcome),
            None if number <= self.last_lost_command => CommandState::Lost,
            None => CommandState::Running,
        }
    }

    pub(crate) fn change_membership(&mut self, node: NodeId, is_member: bool, env: &mut Env) {
        self.submit(Command::ChangeMembership { node, is_member }, env);
    }

    pub(crate) fn restart_with_more_room(&mut self, env: &mut Env) {
        env.tally.note(Count::BudgetsRaised);
        self.storage.plan.budget_bytes *= 3;
        self.storage.disks.iter_mut().for_each(|disk| disk.budget_bytes = self.storage.plan.budget_bytes);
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
        self.storage.disks.iter_mut().for_each(|disk| disk.stall(until));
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
        for disk in &mut self.storage.disks {
            while let Some((id, result)) = disk.take_completion(env) {
                process.disk_done(disk.partition, id, result, env);
            }
        }
        let is_recovering = !self.storage.has_recovered;
        process.turn_shards(&self.clock, env, |partition, request, env| {
            let disk = &mut self.storage.disks[usize::from(partition.0)];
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
        process.turn_node(&mut self.storage, &self.clock, env);
        for code in process.requests.logged.drain(..) {
            damage::check_notice(code, self.last_ending, &env.tally);
            self.has_asked_for_room |= code == Code::ReplicaFull;
        }
        self.has_voted = self.has_voted
            || process.node.reports().iter().all(|report| report.standing_of(self.node) == Standing::Voter);
        if !process.node.is_finished() || self.storage.disks.iter().any(Disk::is_busy) {
            return None;
        }
        let (failure, has_failed) = (process.node.take_failure(), self.storage.check_failures(env));
        assert!(has_failed || failure.is_none(), "the broker stopped, and no replica had failed: {failure:?}");
        Some(self.end(if has_failed { Ending::Failed } else { Ending::Clean }, env))
    }

    fn start(&mut self, env: &mut Env) {
        if self.last_ending.is_some() && env.one_in(3) {
            let count = env.rng.u16(1..=3);
            env.tally.add(Count::ShardCountChanges, (std::mem::replace(&mut self.shard_count, count) != count).into());
        }
        env.say(format_args!("start, with {} shards", self.shard_count));
        if std::mem::take(&mut self.loses_disk) {
            env.tally.note(Count::Wipes);
            self.storage.replace_disks(env);
        }
        if let Some((file, disks)) = self.copy.take_if(|_| std::mem::take(&mut self.restores_copy)) {
            env.say(format_args!("the disks are an old copy"));
            env.tally.note(Count::OldCopies);
            (self.storage.file, self.storage.disks, self.last_ending) = (file, disks, Some(Ending::Killed));
            self.storage.disks.iter_mut().for_each(|disk| disk.budget_bytes = self.storage.plan.budget_bytes);
        }
        self.clock.restart(env);
        self.paused_until = 0;
        self.process = Some(Process::start(&self.storage, self.files.clone(), self.shard_count, &self.clock, env));
    }

    fn end(&mut self, ending: Ending, env: &mut Env) -> Ending {
        env.say(format_args!("end: {ending:?}"));
        let process = self.process.take().expect("only a process can end");
        let (has_served, connections) = (std::mem::take(&mut self.storage.has_recovered), process.connections_max);
        self.last_lost_command = self.last_command;
        self.storage.failures.clear();
        match ending {
            Ending::Clean => env.tally.note(Count::CleanStops),
            Ending::Failed => {}
            Ending::Killed => env.tally.note(Count::Kills),
            Ending::PowerCut => {
                let is_doing = |activity| self.storage.disks.iter().any(|disk| disk.is_doing(activity)).into();
                env.tally.note(Count::PowerCuts);
                env.tally.add(Count::CutsInRecovery, is_doing(Activity::Recovery));
                env.tally.add(Count::CutsInCheckpoint, is_doing(Activity::Checkpoint));
                env.tally.add(Count::CutsInPublication, is_doing(Activity::Publication));
                env.tally.add(Count::CutsInCompaction, is_doing(Activity::Compaction));
            }
        }
        self.storage.disks.iter_mut().for_each(|disk| disk.process_ended(ending == Ending::PowerCut, env));
        bounds::check_heap(
            process.end(&self.clock, env),
            &self.storage.plan,
            connections,
            self.storage.nodes.len() > 1,
        );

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
            if let Ok([disk, donor]) = self.storage.disks.get_disjoint_mut([first, second]) {
                disk.take_leftovers(donor, env);
            }
        }
    }

    pub(crate) fn any_disk(&mut self, env: &mut Env) -> &mut Disk {
        // The first partition has the busiest queue.
        let partition = if env.rng.bool() { 0 } else { env.rng.usize(..self.storage.disks.len()) };
        &mut self.storage.disks[partition]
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
        let has_recovered = self.serving_since().is_some() && self.storage.has_recovered;
        if let Some(before) = env.now.checked_sub(VOUCHED_AFTER).filter(|&at| has_recovered && at >= self.held_up_until)
        {
            self.any_disk(env).flip_bit(before, env);
        }
    }

    /// No new fault begins after this. Damage stays, since the broker may yet come upon it.
    pub(crate) fn heal(&mut self) {
        self.ambushes.clear();
        self.harm_at_rest = None;
        self.storage.disks.iter_mut().for_each(Disk::heal);
    }

    pub(crate) fn repair_damage(&mut self, env: &Env) {
        self.storage.disks.iter_mut().for_each(|disk| disk.repair(env));
    }
}
