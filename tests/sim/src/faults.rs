//! What goes wrong, and when.

use fastrand::Rng;

use crate::env::{MILLISECOND, SECOND};
use crate::member::{Activity, Crash, Harm};
use crate::plan::pick;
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
}

pub(crate) fn schedule(rng: &mut Rng, storm_length: u64) -> Vec<(u64, Fault)> {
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
        |rng| Fault::ClockStep(pick(rng, &[-30 * DAY, -5, 0, 5, 30 * DAY])),
        |_| Fault::DropConnection,
        |rng| pick(rng, &[Fault::CrashProducer, Fault::CrashConsumer]),
        |_| Fault::FreezeConsumer,
        |_| Fault::CloseConsumer,
    ];
    let mut faults = Vec::new();
    for draw in kinds {
        let times = if rng.u8(..5) < 2 { rng.u8(1..=3) } else { 0 };
        faults.extend((0..times).map(|_| (rng.u64(..storm_length), draw(rng))));
    }
    faults.sort_by_key(|&(at, _)| at);
    faults
}

impl World {
    pub(crate) fn inject(&mut self, fault: Fault) {
        let env = &mut self.env;
        env.say(format_args!("fault: {fault:?}"));
        let victim = env.rng.usize(..self.members.len());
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
                member.disks.iter_mut().for_each(|disk| disk.leave_free(free_bytes));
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
        }
    }
}
