//! A member that is started from an old copy of its directory.

use tickspool_core::Code;

use super::cluster::{SEEDS, cluster, plan};
use crate::env::{MILLISECOND, NEVER, SECOND};
use crate::member::Crash;
use crate::plan::Pace;
use crate::tally::Count;
use crate::world::World;

const OLD_COPY: Count = Count::Notice(Code::OldCopy);
const DIVERGED: Count = Count::Notice(Code::ReplicasDiverged);

impl World {
    fn shut_down(&mut self, member: usize) {
        self.members[member].stays_down_until = NEVER;
        self.members[member].stop(&mut self.env);
        self.wait_for("a stop", |world| world.members[member].is_down());
    }

    /// Stops a member, copies its directory and starts it again.
    fn back_up(&mut self, member: usize) {
        self.members[member].takes_copy = true;
        self.shut_down(member);
        self.bring_up(member);
        self.run_for(300 * MILLISECOND);
    }

    /// Has members 0 and 1 alone ACK 100 messages, stops both, and starts member 1 from its copy.
    fn post_and_go_back(&mut self) {
        self.post(100);
        self.shut_down(0);
        self.shut_down(1);
        self.members[1].restores_copy = true;
        self.bring_up(1);
    }

    fn assert_no_leader_and_no_rebuild(&mut self) {
        self.run_for(5 * SECOND);
        assert!(self.count(OLD_COPY) > 0);
        assert_eq!((self.leader_of(0), self.count(Count::RebuildsForDistrust)), (None, 0));
    }
}

#[test]
fn an_old_copy_makes_no_majority_with_a_peer_that_saw_its_later_start_and_nothing_is_lost() {
    for seed in 0..SEEDS {
        let mut world = cluster(plan(seed, 3, Pace::Absent), 0);
        world.back_up(1);
        world.take_down(2, Crash::PowerCut);
        world.post_and_go_back();
        world.bring_up(2);
        world.assert_no_leader_and_no_rebuild();
        world.bring_up(0);
        assert_eq!(world.finish().tally.get(Count::RebuildsForDistrust), 1);
    }
}

#[test]
fn a_copy_of_a_running_member_is_known_by_what_it_acknowledged_and_stays_known_to_itself() {
    for seed in 0..SEEDS {
        let mut world = cluster(plan(seed, 3, Pace::Absent), 0);
        world.take_down(2, Crash::Kill);
        world.members[1].take_copy();
        world.post_and_go_back();
        world.bring_up(0);
        world.assert_no_leader_and_no_rebuild();

        // Now the only member that knows is down.
        world.take_down(0, Crash::Kill);
        world.take_down(1, Crash::Kill);
        world.bring_up(1);
        world.bring_up(2);
        world.assert_no_leader_and_no_rebuild();
        world.bring_up(0);
        world.finish();
    }
}

#[test]
fn a_member_that_has_diverged_is_found_out_and_is_the_only_one_rebuilt_however_far_the_others_have_gone() {
    for (seed, later_posts) in (0..).zip([0, 10, 300, 1200]) {
        let mut plan = plan(seed, 3, Pace::Absent);
        (plan.member.cache_bytes, plan.load.payload_bytes_max) = (256 << 10, 16 << 10);
        let mut world = cluster(plan, 0);
        world.take_down(2, Crash::Kill);
        world.back_up(1);
        world.env.tally.note(Count::UnwitnessedCopies);
        world.post_and_go_back();
        world.bring_up(2);
        world.consumers[0].take_everything();
        world.run_for(2 * SECOND);
        world.post(later_posts);
        assert_eq!((world.count(OLD_COPY), world.count(DIVERGED)), (0, 0), "nobody could know yet");

        let incarnations = |world: &World| Vec::from_iter(world.members.iter().map(|member| member.incarnation()));
        let before = incarnations(&world);
        world.bring_up(0);
        world.wait_until_healthy();
        assert!(world.count(DIVERGED) >= 2, "both sides should raise the alarm");
        assert!(world.members[0].storage.was_rebuilt_for_divergence);
        assert_eq!(incarnations(&world)[1..], before[1..]);
        world.post(10);
    }
}

#[test]
fn a_directory_that_is_put_back_as_it_was_votes_again_and_the_blank_one_in_between_is_dropped() {
    for seed in 0..SEEDS {
        let mut world = cluster(plan(seed, 3, Pace::Prompt), 0);
        world.members[1].takes_copy = true;
        world.shut_down(1);
        world.members[1].loses_disk = true;
        world.bring_up(1);
        world.wait_for("a learner", |world| world.count(Count::Notice(Code::Membership)) == 1);
        world.take_down(1, Crash::Kill);
        world.members[1].restores_copy = true;
        world.bring_up(1);
        world.post(10);
        world.wait_until_healthy();
        assert_eq!((world.count(Count::DroppedLearners), world.count(OLD_COPY)), (1, 0));
        world.finish();
    }
}
