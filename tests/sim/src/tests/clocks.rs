//! Members whose wall clocks are wrong.

use tickspool_core::Code;

use super::cluster::{cluster, plan};
use crate::env::SECOND;
use crate::member::Crash;
use crate::plan::Pace;
use crate::tally::Count;
use crate::world::World;

const YEAR: i64 = 365 * 24 * 3600;
const EXPIRED: Count = Count::Notice(Code::MessagesExpired);

#[test]
fn a_member_that_starts_with_a_wrong_clock_says_so_and_expires_messages_on_time_when_it_leads() {
    for (seed, error_seconds) in (0..).zip([YEAR, -YEAR]) {
        let mut plan = plan(seed, 3, Pace::Absent);
        plan.queues[0].ttl_seconds = 20;
        let mut world = cluster(plan, 1);
        world.post(10);
        let posted_at = world.env.now;
        world.take_down(0, Crash::Kill);
        world.members[0].step_clock(error_seconds);
        world.bring_up(0);
        world.wait_until_healthy();
        world.run_for(posted_at + 19 * SECOND - world.env.now);
        assert_eq!(
            (world.leader_of(0), world.count(Count::Notice(Code::ClockSkew)), world.count(EXPIRED)),
            (Some(0), 1, 0)
        );
        world.run_for(5 * SECOND);
        assert!(world.count(EXPIRED) > 0);

        world.members[0].step_clock(0);
        world.run_for(3 * SECOND);
        assert_eq!(world.count(Count::Notice(Code::ClocksAgree)), 1);
    }
}

#[test]
fn a_wrong_clock_expires_nothing_when_it_is_one_of_only_two_after_a_blackout() {
    for (seed, (error_seconds, wrong)) in (0..).zip([(YEAR, 0), (YEAR, 1), (-YEAR, 0), (-YEAR, 1)]) {
        let mut world = cluster(plan(seed, 3, Pace::Absent), 1);
        let restart = |world: &mut World, members: &[usize]| {
            (0..3).for_each(|member| world.take_down(member, Crash::PowerCut));
            members.iter().for_each(|&member| world.bring_up(member));
        };
        world.post(10);
        world.members[wrong].step_clock(error_seconds);
        restart(&mut world, &[0, 1]);
        // These would be a year old after the next start, if the slow clock had been believed.
        world.post(10);
        world.run_for(3 * SECOND);
        restart(&mut world, &[0, 1, 2]);
        world.run_for(3 * SECOND);
        assert_eq!(world.finish().tally.get(EXPIRED), 0);
    }
}
