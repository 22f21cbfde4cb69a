//! Ways in which brokers have failed their users, played on a cluster.

use tickspool_core::{Code, Durability, Mode};

use crate::env::{MILLISECOND, NEVER, SECOND};
use crate::member::Crash;
use crate::plan::{LoadPlan, Pace, Plan, QueuePlan, Quota};
use crate::tally::Count;
use crate::world::World;

pub(super) const SEEDS: u64 = 4;
pub(super) const LEADING: Count = Count::Notice(Code::Leading);

/// One partition, which member 0 leads, and one queue.
pub(super) fn plan(seed: u64, members: usize, pace: Pace) -> Plan {
    let mut plan = Plan::from_seed(seed, members);
    (plan.member.partitions, plan.member.heartbeat_interval) = (1, 3 * SECOND);
    plan.member.disk_nanos_max = MILLISECOND;
    plan.network.buffer_bytes = 256 << 10;
    plan.queues = vec![QueuePlan::new(Mode::Priority, Some(Durability::Quorum), pace)];
    plan.load = LoadPlan { producers: 1, pause_max: 10 * MILLISECOND, burst_max: 3, payload_bytes_max: 500, rarity: 8 };
    plan
}

/// A healthy cluster, whose clients have all connected to one member.
pub(super) fn cluster(plan: Plan, clients_at: usize) -> World {
    let mut world = World::new(plan, false);
    world.producers.iter_mut().for_each(|producer| producer.driver.first_member = clients_at);
    world.consumers.iter_mut().for_each(|consumer| consumer.driver.first_member = clients_at);
    world.wait_until_healthy();
    world.wait_for("the clients", World::is_up);
    world
}

impl World {
    pub(super) fn post(&mut self, count: u64) {
        let acks = self.count(Count::Acks);
        self.post_until("ACKs", |world| world.count(Count::Acks) >= acks + count);
        self.wait_for("the last ACKs", |world| world.ledger.unanswered == 0);
    }

    pub(super) fn post_exactly(&mut self, count: usize) {
        (0..count).for_each(|_| self.producers[0].post_plain(0, 64, &mut self.env, &mut self.ledger));
    }

    /// Posts for a while, and returns the longest time without an ACK.
    pub(super) fn longest_pause(&mut self, length: u64) -> u64 {
        let (end, mut longest, mut last) = (self.env.now + length, 0, (self.env.now, self.count(Count::Acks)));
        self.set_posting(true);
        while self.env.now < end {
            self.run_for(5 * MILLISECOND);
            longest = longest.max(self.env.now - last.0);
            if self.count(Count::Acks) > last.1 {
                last = (self.env.now, self.count(Count::Acks));
            }
        }
        longest
    }

    pub(super) fn take_down(&mut self, member: usize, crash: Crash) {
        self.members[member].stays_down_until = NEVER;
        self.members[member].crash_now(crash, &self.env);
        self.run_for(MILLISECOND);
    }

    pub(super) fn bring_up(&mut self, member: usize) {
        self.members[member].stays_down_until = 0;
        self.wait_for("a start", |world| world.members[member].serving_since().is_some());
    }

    pub(super) fn isolate(&mut self, side: &[usize], length: u64) {
        self.fabric.split(side, self.members.len(), self.env.now + length, &self.env);
    }
}

#[test]
fn acks_outlive_a_blackout_and_a_power_cut_of_one_of_the_two_that_synced_them() {
    for seed in 0..SEEDS {
        let mut world = cluster(plan(seed, 3, Pace::Absent), 1);
        world.longest_pause(300 * MILLISECOND);
        world.cut_power();
        world.set_posting(false);
        world.wait_until_healthy();
        world.producers[0].crash(&mut world.env, &mut world.ledger);
        world.producers[0].driver.first_member = 0;

        world.members[2].pause(NEVER);
        world.post(50);
        world.take_down(1, Crash::PowerCut);
        world.members[0].pause(NEVER);
        world.members[2].resume(&world.env);
        world.bring_up(1);
        world.consumers[0].crash(&mut world.env);
        world.consumers[0].driver.first_member = 1 + seed as usize % 2;
        world.consumers[0].take_everything();
        world.wait_for("every message, without the old leader", |world| world.ledger.is_settled());
        world.members[0].resume(&world.env);
        world.finish();
    }
}

#[test]
fn a_follower_whose_write_fails_stops_and_the_other_two_go_on() {
    for seed in 0..SEEDS {
        let mut world = cluster(plan(seed, 3, Pace::Prompt), 0);
        let elections = world.count(LEADING);
        world.members[1].stays_down_until = NEVER;
        world.members[1].storage.disks[0].fail_write_after(3);
        assert!(world.longest_pause(SECOND) < 50 * MILLISECOND);
        // The disk's own checks are that the error was named, and that no request followed it.
        assert!(world.members[1].is_down());
        assert_eq!((world.count(Count::StopsForDiskError), world.count(LEADING)), (1, elections));
        world.bring_up(1);
        world.finish();
    }
}

#[test]
fn what_a_consumer_held_reaches_another_when_it_closes_during_an_election() {
    for seed in 0..SEEDS {
        let mut plan = plan(seed, 3, Pace::Absent);
        plan.queues[0].consumers_per_app = 2;
        let mut world = cluster(plan, 1);
        world.consumers[0].hoard();
        world.post_exactly(40);
        world.wait_for("40 to be held", |world| world.ledger.deliveries().count() == 40);
        for member in [0, 1, 2, 1] {
            world.fabric.ports_of(member).for_each(|port| port.cut(&mut world.env, 20 * MILLISECOND));
            world.run_for(150 * MILLISECOND);
        }
        let leader = world.leader_of(0).unwrap_or(0);
        world.isolate(&[leader], 2 * SECOND);
        world.run_for(450 * MILLISECOND);
        world.consumers[0].leave();
        world.consumers[1].take_everything();
        // Only the second consumer confirms, so it is the one that has had all 40.
        world.wait_for("the other consumer to get them", |world| world.ledger.is_settled());
        world.finish();
    }
}

#[test]
fn a_frozen_follower_or_a_stalled_disk_holds_nobody_up_for_long() {
    for seed in 0..SEEDS {
        let mut plan = plan(seed, 3, Pace::Prompt);
        plan.load.payload_bytes_max = 4 << 10;
        let mut world = cluster(plan, 1);
        let elections = world.count(LEADING);
        world.members[2].pause(world.env.now + 6 * SECOND);
        assert!(world.longest_pause(7 * SECOND) < 100 * MILLISECOND);
        world.members[2].stall_disks(world.env.now + 4 * SECOND);
        assert!(world.longest_pause(5 * SECOND) < 100 * MILLISECOND);
        assert_eq!(world.count(LEADING), elections);

        world.members[0].stall_disks(world.env.now + 6 * SECOND);
        assert!(world.longest_pause(5 * SECOND) < 2500 * MILLISECOND);
        assert_eq!(world.count(Count::Notice(Code::DiskStalled)), 1);
        assert_ne!(world.leader_of(0), Some(0));
        world.finish();
    }
}

#[test]
fn a_put_whose_ack_dies_with_the_leader_is_resent_and_stored_once() {
    for (seed, clients_at) in (0..SEEDS).zip([0, 1, 0, 2]) {
        let mut world = cluster(plan(seed, 3, Pace::Absent), clients_at);
        // The entry reaches the followers, and their disks withhold the ACK.
        world.members[1..].iter_mut().for_each(|follower| follower.stall_disks(world.env.now + SECOND));
        let last_entry = |world: &World| world.members[1].reports()[0].nodes[1].last_entry;
        let before = last_entry(&world);
        world.post_exactly(1);
        world.run_for(250 * MILLISECOND);
        assert!(world.ledger.unanswered == 1 && last_entry(&world) > before);
        world.members[0].crash_now(Crash::Kill, &world.env);
        world.drain();
        assert_eq!((world.count(Count::Acks), Vec::from_iter(world.ledger.deliveries()).len()), (1, 1));
        world.finish();
    }
}

#[test]
fn a_leader_that_has_been_replaced_refuses_nothing() {
    for seed in 0..SEEDS {
        let mut plan = plan(seed, 3, Pace::Absent);
        plan.queues[0].quota = Some(Quota { messages: 1, bytes: 1 << 30, is_on_domain: false });
        let mut world = cluster(plan, 0);
        world.post_exactly(1);
        world.run_for(100 * MILLISECOND);
        world.isolate(&[0], 2 * SECOND);
        world.post_exactly(1);
        // This is shortly before the client is told to go elsewhere.
        world.run_for(750 * MILLISECOND);
        assert_eq!(world.ledger.unanswered, 1);
        world.wait_for("the true leader's answer", |world| world.ledger.unanswered == 0);
        assert_eq!(world.count(Count::Acks), 1);
        world.finish();
    }
}

#[test]
fn a_leader_in_the_minority_delivers_nothing_that_is_uncommitted() {
    for seed in 0..SEEDS {
        let mut world = cluster(plan(seed, 5, Pace::Absent), 1);
        world.isolate(&[0, 1], 4 * SECOND);
        world.consumers[0].take_everything();
        world.post_exactly(20);
        world.run_for(150 * MILLISECOND);
        // The producer goes, or it would resend to the new leader.
        world.producers[0].crash(&mut world.env, &mut world.ledger);
        world.members[1].stop(&mut world.env);
        world.run_for(3 * SECOND);
        assert!(world.leader_of(0).is_some_and(|leader| leader >= 2));
        world.drain();
        assert_eq!((world.ledger.deliveries().count(), world.count(Count::Acks)), (0, 0));
        assert_eq!((world.count(Count::DroppedUnacked), world.count(Count::Notice(Code::RolledBack))), (20, 2));
        world.finish();
    }
}

#[test]
fn a_follower_whose_place_was_reclaimed_rejoins_by_snapshot_without_an_election() {
    for seed in 0..SEEDS {
        let mut plan = plan(seed, 3, Pace::Choosy);
        (plan.member.cache_bytes, plan.load.payload_bytes_max) = (256 << 10, 16 << 10);
        let mut world = cluster(plan, 0);
        let elections = world.count(LEADING);
        world.take_down(1, Crash::Kill);
        world.post(1200);
        world.bring_up(1);
        world.wait_until_healthy();
        assert_eq!((world.count(Count::Notice(Code::SnapshotSent)), world.count(LEADING)), (1, elections));

        // It is next in line, so the backlog that it was sent is what consumers get.
        world.members[0].stays_down_until = NEVER;
        world.members[0].stop(&mut world.env);
        world.consumers[0].take_everything();
        world.wait_for("the backlog", |world| world.ledger.is_settled() && world.leader_of(0) == Some(1));
        world.bring_up(0);
        world.finish();
    }
}

#[test]
fn a_follower_whose_snapshots_never_fit_raises_the_alarm_that_gets_it_more_room() {
    let mut plan = plan(0, 3, Pace::Choosy);
    (plan.member.cache_bytes, plan.member.preallocates, plan.load.payload_bytes_max) = (256 << 10, false, 16 << 10);
    let mut world = cluster(plan, 0);
    world.take_down(1, Crash::Kill);
    world.post(1600);
    world.members[1].storage.disks[0].leave_free(Some(0));
    world.bring_up(1);
    world.wait_for("a snapshot to be given up", |world| world.count(Count::Notice(Code::SnapshotAbandoned)) > 0);
    assert!(world.members[1].has_asked_for_room && world.count(Count::Notice(Code::SnapshotSent)) == 0);
    world.finish();
}

#[test]
fn a_follower_that_only_a_snapshot_can_help_still_makes_a_majority_when_the_leader_dies() {
    for seed in 0..SEEDS {
        let mut plan = plan(seed, 3, Pace::Choosy);
        (plan.member.cache_bytes, plan.load.payload_bytes_max) = (256 << 10, 16 << 10);
        let mut world = cluster(plan, 1);
        world.take_down(2, Crash::Kill);
        world.post(1200);
        world.take_down(0, Crash::Kill);
        world.bring_up(2);
        world.post(10);
        assert_eq!(world.count(Count::Notice(Code::SnapshotSent)), 1);
        world.bring_up(0);
        world.finish();
    }
}

#[test]
fn a_rolling_restart_loses_nothing_at_any_level_and_pauses_briefly() {
    for (seed, level) in (0..).zip([Durability::Quorum, Durability::Disk, Durability::Memory]) {
        let mut plan = plan(seed, 3, Pace::Slow);
        plan.queues[0].durability = Some(level);
        let mut world = cluster(plan, seed as usize);
        world.ledger.is_gentle = true;
        for member in 0..3 {
            world.members[member].stop(&mut world.env);
            assert!(world.longest_pause(4 * SECOND) < 100 * MILLISECOND);
        }
        world.drain();
    }
}

#[test]
fn producers_on_any_node_pause_for_under_300_ms_when_the_leader_freezes_and_less_when_it_dies() {
    for (seed, clients_at) in (0..SEEDS).zip([2, 0, 1, 0]) {
        let mut world = cluster(plan(seed, 3, Pace::Prompt), clients_at);
        world.longest_pause(200 * MILLISECOND);
        world.members[0].pause(world.env.now + 2 * SECOND);
        let pause = world.longest_pause(6 * SECOND);
        assert!(pause <= 300 * MILLISECOND, "seed {seed} pauses for {pause} ns");
        assert_eq!(world.leader_of(0), Some(0));
        world.take_down(0, Crash::Kill);
        assert!(world.longest_pause(SECOND) < 100 * MILLISECOND);
        world.bring_up(0);
        world.finish();
    }
}

#[test]
fn a_frozen_leader_is_replaced_as_soon_when_the_first_in_line_lacks_entries() {
    for seed in 0..SEEDS {
        let mut world = cluster(plan(seed, 3, Pace::Prompt), 2);
        world.longest_pause(200 * MILLISECOND);
        world.fabric.block(0, 1, world.env.now + 2 * SECOND, &world.env);
        world.post_exactly(1);
        world.run_for(5 * MILLISECOND);
        world.members[0].pause(world.env.now + 2 * SECOND);
        let pause = world.longest_pause(SECOND);
        assert!(pause <= 300 * MILLISECOND, "seed {seed} pauses for {pause} ns");
        assert_eq!(world.leader_of(0), Some(2));
        world.finish();
    }
}

#[test]
fn no_election_follows_a_short_pause_of_the_leader_a_slow_disk_or_a_pause_of_any_other_set_of_nodes() {
    for seed in 0..SEEDS {
        let mut world = cluster(plan(seed, 3, Pace::Prompt), 0);
        let elections = world.count(LEADING);
        world.longest_pause(200 * MILLISECOND);
        for (members, milliseconds) in [(&[0][..], 220), (&[1], 900), (&[2], 900), (&[1, 2], 330), (&[0, 1, 2], 900)] {
            let until = world.env.now + milliseconds * MILLISECOND;
            members.iter().for_each(|&member| world.members[member].pause(until));
            world.longest_pause((milliseconds + 300) * MILLISECOND);
            assert_eq!(world.count(LEADING), elections, "seed {seed}, after a pause of {members:?}");
        }
        world.members.iter_mut().for_each(|member| member.stall_disks(world.env.now + SECOND));
        let lost_connections = world.count(Count::LostConnections);
        world.longest_pause(1300 * MILLISECOND);
        assert_eq!((world.count(LEADING), world.count(Count::LostConnections)), (elections, lost_connections));
        world.finish();
    }
}
