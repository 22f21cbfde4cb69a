//! Ways in which order by key has failed the users of other brokers. The keyed ledger watches over each.

use super::cluster::{LEADING, SEEDS, cluster, plan};
use crate::clients::{Habits, KeyedClients};
use crate::env::{MILLISECOND, SECOND};
use crate::member::Crash;
use crate::plan::Pace;
use crate::tally::Count;
use crate::world::World;

const STEADY: Habits = Habits { priority: 0, window: 16, work_max: 2 * MILLISECOND, rejects: false, is_choosy: false };

/// A cluster whose keyed producer is posting through member 1. The cache allows few messages to be listed as waiting.
fn posting(seed: u64, members: usize, key_count: u64) -> World {
    println!("seed {seed}");
    let mut plan = plan(seed, members, Pace::Prompt);
    plan.member.cache_bytes = 32 << 10;
    let mut world = cluster(plan, 0);
    let mut keyed = KeyedClients::new(key_count, &world.plan, &world.members, &mut world.env);
    (keyed.writer.driver.first_member, keyed.writer.pause_max) = (1 % members, 20 * MILLISECOND);
    keyed.writer.set_posting(true);
    world.keyed = Some(keyed);
    world
}

impl World {
    fn keyed(&mut self) -> &mut KeyedClients {
        self.keyed.as_mut().unwrap()
    }

    fn add_worker(&mut self, member: usize, habits: Habits) {
        self.keyed.as_mut().unwrap().add_worker(habits, &self.plan, &mut self.env).driver.first_member = member;
    }

    /// A bit for each key that the worker has been sent since the last call.
    fn take_keys_seen(&mut self, worker: usize) -> u64 {
        std::mem::take(&mut self.keyed().workers[worker].keys_seen)
    }
}

#[test]
fn workers_join_and_leave_while_others_hold_keys() {
    for (seed, members) in (0..SEEDS).zip([1, 3, 1, 3]) {
        let mut world = posting(seed, members, 16);
        for member in 0..4 {
            world.add_worker(member % members, Habits { work_max: 100 * MILLISECOND, ..STEADY });
            world.run_for(300 * MILLISECOND);
        }
        world.keyed().begin_storm();
        world.run_for(10 * SECOND);
        let cases = [Count::JoinsWhileKeysAreHeld, Count::LeavesHoldingKeys, Count::KeyHandovers];
        let tally = world.finish().tally;
        assert!(cases.iter().all(|&case| tally.get(case) > 0), "{tally}");
    }
}

#[test]
fn a_rejected_message_is_overtaken_by_nothing_that_was_not_on_its_way() {
    for (seed, members) in (0..SEEDS).zip([1, 3, 1, 3]) {
        let mut world = posting(seed, members, 4);
        (0..2).for_each(|member| world.add_worker(member % members, Habits { rejects: true, ..STEADY }));
        world.run_for(3 * SECOND);
        assert!(world.count(Count::RetriesBehindLater) > 0 && world.count(Count::PostsBehindReject) > 0);
        world.finish();
    }
}

#[test]
fn a_key_that_is_never_idle_still_moves_to_a_higher_priority() {
    for (seed, members) in (0..SEEDS).zip([1, 3, 1, 3]) {
        let mut world = posting(seed, members, 1);
        world.add_worker(0, Habits { window: 1000, work_max: 300 * MILLISECOND, ..STEADY });
        world.run_for(SECOND);
        assert!(world.keyed().ledger.is_any_held());
        world.add_worker(0, Habits { priority: 1, ..STEADY });
        world.run_for(SECOND);
        assert_eq!(world.take_keys_seen(1), 1);
        world.finish();
    }
}

#[test]
fn a_stalled_worker_starves_no_other_however_long_its_backlog() {
    for (seed, members) in (0..SEEDS).zip([1, 3, 1, 3]) {
        let mut world = posting(seed, members, 64);
        (0..3).for_each(|member| world.add_worker(member % members, STEADY));
        world.run_for(SECOND);
        world.take_keys_seen(0);
        world.run_for(2 * SECOND);
        let its_keys = world.take_keys_seen(0);
        world.keyed().workers[0].is_stalled = true;
        world.run_for(10 * SECOND);
        world.keyed().writer.set_posting(false);
        world.run_for(SECOND);
        let keyed = world.keyed();
        let waiting = Vec::from_iter(keyed.ledger.unconfirmed().map(|id| keyed.writer.keys[id as usize]));
        assert!(waiting.len() > 500, "{} messages are far more than can be listed", waiting.len());
        assert!(waiting.iter().all(|key| its_keys >> key & 1 == 1), "the key of another worker is held up");
        world.finish();
    }
}

/// Three workers on the followers hold keys and finish nothing, while a fourth of this priority waits for its share.
fn holding_keys(seed: u64, priority: i32) -> World {
    let mut world = posting(seed, 3, 32);
    [1, 2, 2].into_iter().for_each(|member| world.add_worker(member, Habits { window: 1000, ..STEADY }));
    world.run_for(SECOND);
    world.keyed().workers.iter_mut().for_each(|worker| worker.is_stalled = true);
    world.run_for(SECOND);
    world.add_worker(1, Habits { priority, ..STEADY });
    world.run_for(100 * MILLISECOND);
    world
}

#[test]
fn workers_keep_their_keys_under_a_new_leader() {
    let upsets: [fn(&mut World); _] = [
        |world| world.members[0].crash_now(Crash::Kill, &world.env),
        |world| world.members[0].pause(world.env.now + 2 * SECOND),
        |world| world.members[0].stop(&mut world.env),
    ];
    for (seed, upset) in (0..6).zip(upsets.iter().cycle()) {
        let mut world = holding_keys(seed, seed as i32 % 2);
        let (elections, handovers) = (world.count(LEADING), world.count(Count::KeyHandovers));
        upset(&mut world);
        world.run_for(2 * SECOND);
        assert!(world.count(LEADING) > elections && world.count(Count::KeysKeptUnderNewLeader) > 0);
        assert_eq!(world.count(Count::KeyHandovers), handovers);
        world.finish();
    }
}

#[test]
fn workers_keep_their_keys_while_the_leader_has_lost_their_node_for_a_moment() {
    for seed in 0..2 {
        let mut world = holding_keys(seed, seed as i32);
        let (handovers, now) = (world.count(Count::KeyHandovers), world.env.now);
        // Frozen, they do not move to another node when theirs tells them of the outage.
        world.keyed().workers[1..3].iter_mut().for_each(|worker| worker.frozen_until = now + 3 * SECOND);
        world.fabric.ports_of(2).for_each(|port| port.cut(&mut world.env, MILLISECOND));
        world.isolate(&[2], 1500 * MILLISECOND);
        world.run_for(2900 * MILLISECOND);
        assert_eq!(world.count(Count::KeyHandovers), handovers);
        world.finish();
    }
}
