//! Dead letters go back to their origin while members crash and links break.

use std::ops::Range;

use tickspool_core::{Durability, Mode};
use tickspool_wire::admin::{Answer, Command, PeekStart};
use tickspool_wire::{Properties, Value};

use crate::clients::Consumer;
use crate::env::{MILLISECOND, SECOND};
use crate::faults::{ClusterFault, Fault};
use crate::member::{CommandState, Crash};
use crate::plan::{LoadPlan, Pace, Plan, QueuePlan, domain_name, pick, uri};
use crate::world::World;

const ORIGIN: usize = 0;
const LETTERS: usize = 1;
const SEEDS: u64 = 12;
/// Each round returns a few letters, and a fault strikes within the milliseconds that this takes.
const ROUNDS: u64 = 8;
const LETTERS_PER_ROUND: u64 = 3;

fn queue_name(queue: usize) -> String {
    uri(queue).rsplit('/').next().unwrap().to_owned()
}

fn redrive(sequences: Option<Range<u64>>) -> Command {
    Command::Redrive { domain: domain_name(LETTERS), queue: queue_name(LETTERS), sequences }
}

/// Repeats a command until it succeeds.
fn insist(world: &mut World, command: &Command) -> Answer {
    for _ in 0..30 {
        let number = world.members[0].submit(command.clone(), &mut world.env);
        loop {
            world.run_for(10 * MILLISECOND);
            match world.members[0].command_state(number) {
                CommandState::Running => {}
                CommandState::Answered(Ok(answer)) => return answer,
                _ => break world.run_for(SECOND),
            }
        }
    }
    panic!("{command:?} does not succeed");
}

/// The GUIDs that the messages of a queue were first posted with.
fn guids(world: &mut World, queue: usize) -> Vec<String> {
    let (domain, start) = (domain_name(queue), PeekStart::Offset(0));
    let peek = Command::Peek { domain, queue: queue_name(queue), app: None, start, count: 10_000, with_data: true };
    let Answer::Messages(page) = insist(world, &peek) else { panic!("a peek gives messages") };
    let guids = page.messages.iter().map(|message| {
        let (format, data) = message.data.as_ref().unwrap();
        let label = Properties::parse(&data.0, format.style).unwrap().get("tickspool.origin.guid");
        assert_eq!(label.is_some(), queue == LETTERS, "a letter has labels, and loses them on its way back");
        label.and_then(Value::as_str).map_or(message.guid.to_string(), str::to_owned)
    });
    guids.collect()
}

fn all_guids(world: &mut World) -> Vec<String> {
    let mut all = [ORIGIN, LETTERS].map(|queue| guids(world, queue)).concat();
    all.sort();
    all
}

fn play(seed: u64, members: usize, faults: &[Fault]) {
    println!("seed {seed}");
    let mut plan = Plan::from_seed(seed, members);
    let queue = |pace| QueuePlan::new(Mode::Priority, Some(Durability::Quorum), pace);
    plan.queues = vec![
        QueuePlan { dead_letters: Some(LETTERS), ..queue(Pace::Prompt) },
        QueuePlan { weight: 0, ..queue(Pace::Absent) },
    ];
    plan.load =
        LoadPlan { producers: 1, pause_max: 100 * MILLISECOND, burst_max: 4, payload_bytes_max: 200, rarity: 8 };
    let mut world = World::new(plan, false);
    world.wait_until_healthy();
    world.wait_for("the clients", World::is_up);
    world.set_posting(true);
    while (guids(&mut world, LETTERS).len() as u64) < ROUNDS * LETTERS_PER_ROUND {
        world.run_for(SECOND);
    }
    world.set_posting(false);
    while !guids(&mut world, ORIGIN).is_empty() {
        world.run_for(SECOND);
    }
    world.consumers.iter_mut().for_each(Consumer::leave);
    world.wait_for("the consumers to close", World::is_up);
    let before = all_guids(&mut world);

    world.env.is_stormy = true;
    for first in (1..).step_by(LETTERS_PER_ROUND as usize).take(ROUNDS as usize) {
        let asked = world.env.rng.usize(..members);
        world.members[asked].submit(redrive(Some(first..first + LETTERS_PER_ROUND)), &mut world.env);
        let (pause, fault) = (
            world.env.rng.u64(..12 * world.plan.member.disk_nanos_max + 8 * MILLISECOND),
            pick(&mut world.env.rng, faults),
        );
        world.run_for(pause);
        world.inject(fault);
        world.run_for(SECOND);
        world.wait_until_healthy();
    }
    world.env.is_stormy = false;
    insist(&mut world, &redrive(None));
    world.run_for(3 * SECOND);
    assert_eq!(all_guids(&mut world), before);
    assert!(guids(&mut world, LETTERS).is_empty());
}

#[test]
fn a_lone_broker_that_crashes_in_a_redrive_neither_loses_nor_doubles_a_letter() {
    let faults = [Fault::Crash(Crash::Kill), Fault::Crash(Crash::PowerCut), Fault::CleanStop];
    (0..SEEDS).for_each(|seed| play(seed, 1, &faults));
}

#[test]
fn a_cluster_that_loses_leaders_and_links_in_a_redrive_neither_loses_nor_doubles_a_letter() {
    let of_cluster =
        [ClusterFault::Blackout, ClusterFault::DropLinks, ClusterFault::Split(SECOND), ClusterFault::Pause(SECOND)];
    let faults = Vec::from_iter(of_cluster.map(Fault::Cluster).into_iter().chain([Fault::Crash(Crash::PowerCut)]));
    (0..SEEDS).for_each(|seed| play(seed, 3, &faults));
}
