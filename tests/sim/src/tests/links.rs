//! Links between members that alter bytes or lose them.

use tickspool_core::Mode;

use super::cluster::{LEADING, SEEDS, cluster, plan};
use crate::env::{MILLISECOND, SECOND};
use crate::plan::{Pace, QueuePlan};
use crate::tally::Count;

#[test]
fn altered_bytes_cost_no_message_no_broadcast_and_no_second_delivery() {
    for seed in 0..SEEDS {
        let mut plan = plan(seed, 3, Pace::Slow);
        plan.queues.push(QueuePlan::new(Mode::Broadcast, None, Pace::Prompt));
        let mut world = cluster(plan, 1);
        // The ledger now holds every broadcast to its ACK, and every consumer to its order and its window.
        world.ledger.is_calm = true;
        world.set_posting(true);
        for _ in 0..60 {
            let ports = Vec::from_iter((0..2).flat_map(|member| world.fabric.ports_of(member)));
            world.env.rng.choice(ports).unwrap().alter(world.env.rng.usize(..300));
            world.env.tally.note(Count::AlteredBytes);
            world.run_for(100 * MILLISECOND);
        }
        world.drain();
        assert!(world.members.iter().map(|member| member.reports()[0].bad_frames).sum::<u64>() >= 20);
        assert_eq!((world.count(Count::Redeliveries), world.count(Count::LostConnections)), (0, 0));
    }
}

#[test]
fn a_client_of_a_node_that_is_cut_off_has_an_ack_from_another_within_two_seconds() {
    for seed in 0..SEEDS {
        for (clients_at, cut_from) in [(0, &[1, 2][..]), (1, &[0])] {
            let mut world = cluster(plan(seed, 3, Pace::Prompt), clients_at);
            let until = world.env.now + 6 * SECOND;
            for &other in cut_from {
                world.fabric.block(clients_at, other, until, &world.env);
                world.fabric.block(other, clients_at, until, &world.env);
            }
            let pause = world.longest_pause(4 * SECOND);
            assert!((500 * MILLISECOND..2 * SECOND).contains(&pause), "seed {seed}: {pause} ns");
            world.finish();
        }
    }
}

#[test]
fn an_ordinary_failover_sends_no_client_away() {
    for (seed, members) in (0..SEEDS).zip([3, 5, 3, 5]) {
        let mut world = cluster(plan(seed, members, Pace::Prompt), 2);
        let elections = world.count(LEADING);
        world.members[0].pause(world.env.now + 3 * SECOND);
        world.longest_pause(2 * SECOND);
        assert_eq!((world.count(LEADING), world.count(Count::LostConnections)), (elections + 1, 0));
        world.finish();
    }
}
