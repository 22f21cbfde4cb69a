//! Situations that once showed a fault, and that random seeds seldom reach.
//!
//! Any change to the broker shifts what a seed does, so no seed is pinned. Each test plays seeds whose load and faults
//! favour its situation until one has reached it. Every one of those seeds must pass.

use tickspool_core::{Code, Durability, Mode, Retention};

use crate::env::{MILLISECOND, SECOND};
use crate::faults::{ClusterFault, Fault};
use crate::member::{Crash, Harm};
use crate::plan::{FeedPlan, LoadPlan, PAYLOAD_BYTES_MAX, Pace, Plan, QueuePlan};
use crate::tally::Count;
use crate::world::World;

const SEEDS_MAX: u64 = 200;

/// A seed has reached the situation if it has seen each of `signs`.
fn reach(signs: &[Count], plan: impl Fn(u64) -> Plan) {
    let reaches = |seed| {
        println!("seed {seed}");
        let tally = World::new(plan(seed), false).play().tally;
        signs.iter().all(|&sign| tally.get(sign) > 0)
    };
    assert!((0..SEEDS_MAX).any(reaches), "the seeds no longer reach {signs:?}");
}

/// One partition and one queue, with a load that would fill the journal about twice in the storm. Each fault is given
/// with its time in ms.
fn crowded(seed: u64, members: usize, pace: Pace, faults: &[(u64, Fault)]) -> Plan {
    let mut plan = Plan::from_seed(seed, members);
    plan.member.partitions = 1;
    plan.network.buffer_bytes = 256 << 10;
    plan.queues = vec![QueuePlan::new(Mode::Priority, Some(Durability::Quorum), pace)];
    plan.load = LoadPlan {
        producers: 1,
        pause_max: 30 * MILLISECOND,
        burst_max: 4,
        payload_bytes_max: PAYLOAD_BYTES_MAX,
        rarity: 8,
    };
    plan.storm_length = 3 * SECOND;
    plan.faults = faults.iter().map(|&(at, fault)| (at * MILLISECOND, fault)).collect();
    plan
}

#[test]
fn a_follower_runs_out_of_room() {
    let faults = [(100, Fault::DiskSpace(Some(0)))];
    reach(&[Count::Notice(Code::ReplicaFull)], |seed| crowded(seed, 3, Pace::Choosy, &faults));
}

#[test]
fn a_follower_drops_its_data_to_make_room_for_a_snapshot() {
    let faults = [(800, Fault::Cluster(ClusterFault::Outage(5 * SECOND)))];
    reach(&[Count::Notice(Code::ReplicaEmptied)], |seed| crowded(seed, 3, Pace::Absent, &faults));
}

#[test]
fn a_member_is_removed_from_a_full_cluster_amid_crashes() {
    let faults = [(1800, Fault::Cluster(ClusterFault::Remove)), (1950, Fault::Crash(Crash::PowerCut))];
    reach(&[Count::Removals, Count::NacksForSpace], |seed| crowded(seed, 3, Pace::Absent, &faults));
}

#[test]
fn a_journal_fills_before_every_queue_is_made() {
    let mut plan = crowded(0, 3, Pace::Absent, &[]);
    plan.queues.push(plan.queues[0]);
    let mut world = World::new(plan, false);
    world.producers[0].open_queues_below(1);
    // Each refusal takes an entry, so many of them use up the last of the room.
    world.post_until("a full journal", |world| world.count(Count::NacksForSpace) > 300);
    world.producers[0].open_queues_below(2);
    world.wait_for("the second queue to be refused", |world| world.count(Count::RefusedOpens) > 0);
    world.finish();
}

#[test]
fn a_message_that_was_delivered_and_then_lost_with_its_leader_is_stored_anew() {
    let faults = [500, 1500].map(|at| (at, Fault::Cluster(ClusterFault::OneWay(SECOND))));
    reach(&[Count::StoredAnew], |seed| {
        let mut plan = crowded(seed, 3, Pace::Prompt, &faults);
        plan.load.payload_bytes_max = 200;
        plan.queues[0].durability = Some(Durability::Memory);
        plan
    });
}

#[test]
fn a_member_is_rebuilt_for_damage_while_the_cluster_is_full() {
    let faults = [(2500, Fault::HarmAtRest(Harm::CutFile))];
    reach(&[Count::RebuildsForDamage, Count::NacksForSpace], |seed| crowded(seed, 3, Pace::Absent, &faults));
}

/// The queue's load brings the journal round, and puts other records between the feed's batches. The feed is so small
/// that it must stay whole, and the wiped member leads again at the end.
#[test]
fn a_wiped_member_gets_all_that_a_feed_retains_in_a_snapshot() {
    let faults = [(2500, Fault::Cluster(ClusterFault::Wipe))];
    let feed = FeedPlan {
        mode: Mode::Broadcast,
        durability: Some(Durability::Quorum),
        retention: Some(Retention::default()),
        keeps_last_values: true,
        keys: 20,
        pause_max: 20 * MILLISECOND,
        burst_max: 2,
        payload_bytes_max: 100,
    };
    reach(&[Count::Wipes, Count::Notice(Code::SnapshotSent)], |seed| {
        let mut plan = Plan { unlucky: vec![0], feeds: vec![feed], ..crowded(seed, 3, Pace::Prompt, &faults) };
        plan.load = LoadPlan { pause_max: 8 * MILLISECOND, payload_bytes_max: 8 << 10, ..plan.load };
        plan
    });
}
