//! Ways in which brokers have failed their users, played on one member.

use tickspool_core::{Code, Durability, Mode};

use crate::env::{MILLISECOND, SECOND};
use crate::member::Activity;
use crate::plan::{LoadPlan, Pace, Plan, QueuePlan};
use crate::tally::{Count, Tally};
use crate::world::World;

/// The seed's machine and network, with one durable queue that nobody reads until it is drained.
fn backlog_plan(seed: u64) -> Plan {
    let mut plan = Plan::from_seed(seed, 1);
    plan.member.partitions = 1;
    plan.network.buffer_bytes = 256 << 10;
    plan.queues = vec![QueuePlan::new(Mode::Priority, Some(Durability::Quorum), Pace::Absent)];
    plan.load =
        LoadPlan { producers: 1, pause_max: 2 * MILLISECOND, burst_max: 4, payload_bytes_max: 16 << 10, rarity: 8 };
    plan
}

#[test]
fn a_power_cut_amid_writes_drops_only_an_unacked_tail_which_never_returns() {
    let mut total = Tally::default();
    for seed in 0..30 {
        let mut plan = backlog_plan(seed);
        // On a slow disk the log is always being written, so zeros and manifests overlap it.
        plan.member.disk_nanos_max = 8 * MILLISECOND;
        let mut world = World::new(plan, false);
        for _ in 0..3 {
            let acks = world.count(Count::Acks);
            world.post_until("a frame and another write to be in flight", |world| {
                let disk = &world.members[0].storage.disks[0];
                world.count(Count::Acks) > acks && disk.is_doing(Activity::Log) && disk.writes_in_flight() > 1
            });
            // The producer goes too, or it would resend the tail and hide what became of it.
            world.producers[0].crash(&mut world.env, &mut world.ledger);
            world.cut_power();
            // From here on, the ledger fails a message that was not delivered and turns up later.
            world.drain();
        }
        total.absorb(&world.finish().tally);
    }
    assert!(total.get(Count::Notice(Code::TornTail)) >= 10 && total.get(Count::DroppedUnacked) >= 30, "{total}");
}

#[test]
fn a_volume_that_another_file_fills_raises_one_alarm_and_recovers_unaided() {
    const FULL: Count = Count::Notice(Code::StorageFull);
    const FREED: Count = Count::Notice(Code::StorageFreed);
    for seed in 0..4 {
        let mut plan = backlog_plan(seed);
        let volume_bytes = 40 * u64::from(plan.member.segment_bytes);
        // It is the volume that runs out, not the journal's budget.
        (plan.member.budget_bytes, plan.member.preallocates) = (2 * volume_bytes, false);
        let mut world = World::new(plan, false);
        world.members[0].storage.disks[0].leave_free(Some(volume_bytes));

        world.post_until("60% of the volume to be held", |world| {
            world.count(Count::AckedBytes) >= volume_bytes * 6 / 10
        });
        world.cut_power();
        world.wait_for("the last ACKs", |world| world.ledger.unanswered == 0);
        assert_eq!((world.count(Count::NacksForSpace), world.count(FULL)), (0, 0));

        world.ledger.disk_has_filled = true;
        world.members[0].storage.disks[0].leave_free(Some(0));
        world.post_until("a NACK", |world| world.count(Count::NacksForSpace) > 0);
        // The journal asks for a file again every second, and that must not ring the alarm again.
        for _ in 0..3 {
            let nacks = world.count(Count::NacksForSpace);
            world.run_for(SECOND);
            world.post_until("more NACKs", |world| world.count(Count::NacksForSpace) > nacks + 10);
        }
        world.run_for(SECOND);
        assert_eq!((world.count(FULL), world.count(FREED)), (1, 0));

        let disk = &mut world.members[0].storage.disks[0];
        disk.leave_free(Some(volume_bytes - disk.used_bytes()));
        world.run_for(2 * SECOND);
        let (acks, nacks) = (world.count(Count::Acks), world.count(Count::NacksForSpace));
        world.post_until("posting to resume", |world| world.count(Count::Acks) > acks + 20);
        assert_eq!(world.count(Count::NacksForSpace), nacks);

        let tally = world.finish().tally;
        assert_eq!((tally.get(FULL), tally.get(FREED), tally.get(Count::StopsForDiskError)), (1, 1, 0));
    }
}

#[test]
fn padding_is_squeezed_out_of_a_journal_before_it_refuses_a_message() {
    for seed in 0..6 {
        let mut plan = backlog_plan(seed);
        // A trickle leaves much of each block empty. With several queues, copying visits each segment many times.
        plan.load = LoadPlan { pause_max: 20 * MILLISECOND, burst_max: 3, payload_bytes_max: 4 << 10, ..plan.load };
        plan.queues = vec![plan.queues[0]; 4];
        plan.member.budget_bytes = tickspool_journal::budget_bytes_min(plan.member.segment_bytes);
        let budget_bytes = plan.member.budget_bytes;
        let mut world = World::new(plan, false);
        world.post_until("a NACK", |world| world.count(Count::NacksForSpace) > 0);
        let percent = world.count(Count::AckedBytes) * 100 / budget_bytes;
        assert!(percent >= 50, "seed {seed}: the journal is full with payloads in {percent}% of its budget");
        world.finish();
    }
}
