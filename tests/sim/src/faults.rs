//! What goes wrong, and when.

use fastrand::Rng;

use crate::env::{MILLISECOND, SECOND};
use crate::member::{Activity, Crash, Harm, node_of};
use crate::plan::pick;
use crate::tally::Count;
use crate::world::World;

/// The longest that one side of a cut connection takes to find out.
pub(crate) const UNNOTICED_MAX: u64 = 2 * SECOND;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    Crash(Crash),
    /// A crash during one of the next requests of this kind, since few moments are in one.
    Ambush(Activity, Crash),
    /// A crash, and a power cut in the recovery that follows.
    DoubleCrash(Crash),
    CleanStop,
    /// One bit flips on a running member's disk.
    FlipBit,
    /// A clean stop, and then damage.
    HarmAtRest(Harm),
    /// A power cut, after which the unwritten end of each log holds another journal's frames.
    Leftovers,
    WriteError,
    ReadError,
    /// The file system has this many bytes left for each partition, or room again.
    DiskSpace(Option<u64>),
    /// The wall clock is this many seconds off.
    ClockStep(i64),
    DropConnection,
    CrashProducer,
    CrashConsumer,
    FreezeConsumer,
    /// A consumer closes its queue and opens it again.
    CloseConsumer,
    Cluster(ClusterFault),
}

/// Where there is a time, the fault lasts up to that long.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ClusterFault {
    /// The victim and up to half of the others are parted from the rest.
    Split(u64),
    /// What the victim sends is lost, or what is sent to it, with one peer or all.
    OneWay(u64),
    /// One direction of one connection is held up.
    Delay(u64),
    /// Some of the victim's connections break, and lose what is on its way.
    DropLinks,
    /// The process is not run.
    Pause(u64),
    StallDisk(u64),
    /// The power fails, and stays off.
    Outage(u64),
    /// Every member loses power at once.
    Blackout,
    /// A kill, and a start with an empty disk.
    Wipe,
    Remove,
    /// A bit flips in what the victim sends, on some of its connections.
    AlterBytes,
    /// A kill, and a start from the copy of the directory that was taken before the storm.
    RestoreCopy,
    /// A kill, and a start with a wall clock that is this many seconds off.
    StartWithClock(i64),
}

pub(crate) fn schedule(rng: &mut Rng, storm_length: u64, members: usize) -> Vec<(u64, Fault)> {
    use Crash::{Kill, PowerCut};
    const DAY: i64 = 24 * 3600;
    let kinds: [fn(&mut Rng) -> Fault; _] = [
        |_| Fault::Crash(PowerCut),
        |_| Fault::Ambush(Activity::Log, PowerCut),
        |_| Fault::Crash(Kill),
        |rng| Fault::Ambush(pick(rng, &[Activity::Manifest, Activity::Allocation]), PowerCut),
        |rng| Fault::Ambush(pick(rng, &[Activity::Checkpoint, Activity::Compaction]), pick(rng, &[PowerCut, Kill])),
        |rng| Fault::Ambush(pick(rng, &[Activity::Checkpoint, Activity::Publication]), PowerCut),
        |rng| Fault::DoubleCrash(pick(rng, &[PowerCut, Kill])),
        |rng| pick(rng, &[Fault::CleanStop, Fault::Leftovers]),
        |rng| pick(rng, &[Fault::FlipBit, Fault::HarmAtRest(Harm::FlipBit), Fault::HarmAtRest(Harm::CutFile)]),
        |rng| pick(rng, &[Fault::WriteError, Fault::WriteError, Fault::ReadError]),
        |rng| Fault::DiskSpace(pick(rng, &[Some(0), Some(100 << 10), Some(1 << 20), None])),
        |rng| Fault::ClockStep(pick(rng, &[-30 * DAY, -4, 0, 4, 30 * DAY])),
        |_| Fault::DropConnection,
        |rng| pick(rng, &[Fault::CrashProducer, Fault::CrashConsumer]),
        |_| Fault::FreezeConsumer,
        |_| Fault::CloseConsumer,
    ];
    fn length(rng: &mut Rng) -> u64 {
        pick(rng, &[300 * MILLISECOND, SECOND, 5 * SECOND])
    }
    let cluster_kinds: [fn(&mut Rng) -> Fault; _] = [
        |rng| Fault::Cluster(ClusterFault::Split(length(rng))),
        |rng| Fault::Cluster(ClusterFault::OneWay(length(rng))),
        |rng| Fault::Cluster(ClusterFault::Delay(length(rng))),
        |_| Fault::Cluster(ClusterFault::DropLinks),
        |rng| Fault::Cluster(ClusterFault::Pause(length(rng))),
        |rng| Fault::Cluster(ClusterFault::StallDisk(length(rng))),
        |rng| Fault::Cluster(ClusterFault::Outage(length(rng))),
        |rng| Fault::Cluster(pick(rng, &[ClusterFault::Blackout, ClusterFault::Remove])),
        |_| Fault::Cluster(ClusterFault::Wipe),
        |_| Fault::Cluster(ClusterFault::AlterBytes),
        |_| Fault::Cluster(ClusterFault::RestoreCopy),
        |rng| Fault::Cluster(ClusterFault::StartWithClock(pick(rng, &[-400 * DAY, -DAY, DAY, 400 * DAY]))),
    ];
    // With as many faults as a lone member gets, and its own too, a cluster would seldom have a leader.
    let (odds, cluster_kinds) = if members > 1 { (8, &cluster_kinds[..]) } else { (5, &[][..]) };
    let mut faults = Vec::new();
    for draw in kinds.iter().chain(cluster_kinds) {
        let times = if rng.u8(..odds) < 2 { rng.u8(1..=3) } else { 0 };
        faults.extend((0..times).map(|_| (rng.u64(..storm_length), draw(rng))));
    }
    faults.sort_by_key(|&(at, _)| at);
    faults
}

impl World {
    pub(crate) fn inject(&mut self, fault: Fault) {
        let Some(victim) = self.choose_victim(fault) else { return };
        let env = &mut self.env;
        env.say(format_args!("fault: {fault:?}, at node {}", node_of(victim)));
        let (producer, consumer) = (env.rng.usize(..self.producers.len()), env.rng.usize(..self.consumers.len()));
        let (member, producer, consumer) =
            (&mut self.members[victim], &mut self.producers[producer], &mut self.consumers[consumer]);
        match fault {
            Fault::Crash(crash) => member.crash_now(crash, env),
            Fault::Ambush(activity, crash) => member.ambush(activity, env.rng.u32(..3), crash),
            Fault::DoubleCrash(crash) => {
                member.crash_now(crash, env);
                member.ambush(Activity::Recovery, env.rng.u32(..40), Crash::PowerCut);
            }
            Fault::CleanStop => member.stop(env),
            Fault::FlipBit => member.flip_bit(env),
            Fault::HarmAtRest(harm) => {
                member.harm_at_rest = Some(harm);
                member.stop(env);
            }
            Fault::Leftovers => {
                member.finds_leftovers = true;
                member.crash_now(Crash::PowerCut, env);
            }
            Fault::WriteError => member.any_disk(env).fail_write_after(env.rng.u64(..20)),
            Fault::ReadError => member.any_disk(env).fail_next_read(),
            Fault::DiskSpace(free_bytes) => {
                self.ledger.disk_has_filled |= free_bytes.is_some();
                member.storage.disks.iter_mut().for_each(|disk| disk.leave_free(free_bytes));
            }
            Fault::ClockStep(seconds) => member.step_clock(seconds),
            Fault::DropConnection => {
                let unnoticed_max = pick(&mut env.rng, &[MILLISECOND, 50 * MILLISECOND, UNNOTICED_MAX]);
                let driver = if env.rng.bool() { &producer.driver } else { &consumer.driver };
                driver.cut(env, unnoticed_max);
            }
            Fault::CrashProducer => producer.crash(env, &mut self.ledger),
            Fault::CrashConsumer => consumer.crash(env),
            Fault::FreezeConsumer => {
                let length = pick(&mut env.rng, &[100 * MILLISECOND, 6 * SECOND]);
                consumer.frozen_until = env.within(length);
            }
            Fault::CloseConsumer => consumer.reopen(),
            Fault::Cluster(fault) => self.inject_in_cluster(fault, victim),
        }
    }

    fn choose_victim(&mut self, fault: Fault) -> Option<usize> {
        let any = self.env.rng.usize(..self.members.len());
        match fault {
            _ if self.members.len() == 1 => Some(any),
            Fault::FlipBit | Fault::HarmAtRest(_) | Fault::Cluster(ClusterFault::Wipe | ClusterFault::Remove) => {
                // A cluster that loses a disk while it is being founded has nothing to rebuild that from.
                let is_founded = self.members.iter().all(|member| member.has_voted);
                is_founded.then(|| pick(&mut self.env.rng, &self.plan.unlucky))
            }
            // Only a minority of the clocks can be far off, or nobody could tell which are.
            Fault::ClockStep(..-4 | 5..) | Fault::Cluster(ClusterFault::StartWithClock(_)) => {
                Some(pick(&mut self.env.rng, &self.plan.unlucky))
            }
            Fault::Cluster(ClusterFault::RestoreCopy) => self.members.iter().position(|member| member.has_copy()),
            // The first partition has the catalog and the busiest queue.
            _ => Some(self.leader_of(0).filter(|_| self.env.rng.bool()).unwrap_or(any)),
        }
    }

    fn inject_in_cluster(&mut self, fault: ClusterFault, victim: usize) {
        let (env, count) = (&mut self.env, self.members.len());
        let mut others = Vec::from_iter((0..count).filter(|&other| other != victim));
        env.rng.shuffle(&mut others);
        match fault {
            ClusterFault::Split(length) => {
                env.tally.note(Count::Splits);
                others.truncate(env.rng.usize(..count / 2));
                others.push(victim);
                self.fabric.split(&others, count, env.within(length), env);
            }
            ClusterFault::OneWay(length) => {
                env.tally.note(Count::OneWayBlocks);
                let (until, is_outward) = (env.within(length), env.rng.bool());
                for &other in &others[..pick(&mut env.rng, &[1, count - 1])] {
                    let (from, to) = if is_outward { (victim, other) } else { (other, victim) };
                    self.fabric.block(from, to, until, env);
                }
            }
            ClusterFault::Delay(length) => {
                let port = env.rng.choice(Vec::from_iter(self.fabric.ports_of(victim)));
                port.into_iter().for_each(|port| port.hold(env.now, env.within(length)));
            }
            ClusterFault::DropLinks => {
                let unnoticed_max = pick(&mut env.rng, &[MILLISECOND, 50 * MILLISECOND, UNNOTICED_MAX]);
                for port in self.fabric.ports_of(victim) {
                    if env.one_in(3) {
                        port.cut(env, unnoticed_max);
                    }
                }
            }
            ClusterFault::Pause(length) => {
                env.tally.note(Count::Pauses);
                self.members[victim].pause(env.within(length));
            }
            ClusterFault::StallDisk(length) => self.members[victim].stall_disks(env.within(length)),
            ClusterFault::Outage(length) => {
                self.members[victim].stays_down_until = env.within(length);
                self.members[victim].crash_now(Crash::PowerCut, env);
            }
            ClusterFault::Blackout => self.members.iter_mut().for_each(|it| it.crash_now(Crash::PowerCut, env)),
            ClusterFault::Wipe => {
                self.members[victim].loses_disk = true;
                self.members[victim].crash_now(Crash::Kill, env);
            }
            ClusterFault::AlterBytes => {
                for port in self.fabric.ports_of(victim) {
                    if env.rng.bool() {
                        env.tally.note(Count::AlteredBytes);
                        // A write starts with a frame's header, which is few among the bytes.
                        let offset_max = pick(&mut env.rng, &[12, 1000, 20_000]);
                        port.alter(env.rng.usize(..offset_max));
                    }
                }
            }
            ClusterFault::RestoreCopy => {
                self.members[victim].restores_copy = true;
                self.members[victim].crash_now(Crash::Kill, env);
            }
            ClusterFault::StartWithClock(seconds) => {
                env.tally.note(Count::StartsWithWrongClock);
                self.members[victim].step_clock(seconds);
                self.members[victim].crash_now(Crash::Kill, env);
            }
            ClusterFault::Remove => self.members[others[0]].change_membership(node_of(victim), false, env),
        }
    }
}
