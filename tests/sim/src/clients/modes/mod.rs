//! Each delivery mode, with each party killed at each step of the producer and of the consumer.

mod reader;
mod writer;

use tickspool_client::modes::Mode as Delivery;
use tickspool_core::{Durability, Mode};

use self::reader::Reader;
use self::writer::Writer;
use crate::env::{Env, MILLISECOND, SECOND};
use crate::fabric::Fabric;
use crate::member::{Crash, Member, node_of};
use crate::plan::{Pace, Plan, QueuePlan, pick};

/// Every third has a cluster of three.
const SEEDS: u64 = 9;
/// The longest that a step may take to come round, and the time that the end of a run gets.
const PATIENCE: u64 = 20 * SECOND;

/// What an application has just done. What that left in its client's buffer is not sent yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Posted,
    PostsSent,
    Acked,
    /// At most once: confirms are on their way, for messages that are not handed over yet.
    Claiming,
    Received,
    Processed,
    /// A record is made, and not yet durable.
    Recorded,
    Committed,
    Confirmed,
    ConfirmsSent,
}

#[derive(Clone, Copy, Debug)]
enum Victim {
    Producer,
    /// In a cluster, the leader.
    Broker(Crash),
    Consumer,
    /// The consumer dies with its machine, so the broker goes on pushing to it for a while.
    ConsumerHost,
    Connections,
}

const VICTIMS: [Victim; 6] = [
    Victim::Producer,
    Victim::Broker(Crash::Kill),
    Victim::Broker(Crash::PowerCut),
    Victim::Consumer,
    Victim::ConsumerHost,
    Victim::Connections,
];

fn steps_of(mode: Delivery) -> Vec<Step> {
    use Step::*;
    let own: &[Step] = match mode {
        Delivery::AtMostOnce => &[Claiming, Received, Processed],
        Delivery::ExactlyOnce => &[Received, Processed, Recorded, Committed, Confirmed, ConfirmsSent],
        Delivery::Checkpointed => &[Processed, Recorded, Committed, Confirmed, ConfirmsSent],
        _ => &[Received, Processed, Confirmed, ConfirmsSent],
    };
    [&[Posted, PostsSent, Acked], own].concat()
}

struct Story {
    plan: Plan,
    env: Env,
    members: Vec<Member>,
    fabric: Fabric,
    writer: Writer,
    reader: Reader,
}

impl Story {
    fn new(mode: Delivery, seed: u64) -> Self {
        let (mut plan, mut env) = (Plan::from_seed(seed, if seed % 3 == 2 { 3 } else { 1 }), Env::new(seed, false));
        // At most once holds at every level, though a level that takes messages back loses more.
        let levels = [Durability::Quorum, Durability::Disk, Durability::Memory];
        let level = if mode == Delivery::AtMostOnce { pick(&mut env.rng, &levels) } else { Durability::Quorum };
        plan.queues = vec![QueuePlan::new(Mode::Priority, Some(level), Pace::Prompt)];
        // So that the only leader is the queue's.
        plan.member.partitions = if plan.members > 1 { 1 } else { plan.member.partitions };
        let members = Vec::from_iter((0..plan.members).map(|index| Member::new(index, &plan, &mut env)));
        let (writer, reader) = (Writer::new(&plan, &mut env), Reader::new(mode, &plan, &mut env));
        Self { plan, env, members, fabric: Fabric::default(), writer, reader }
    }

    /// Runs until an application has taken `wanted`, or until `end`. Tells which it was.
    fn run(&mut self, wanted: Option<Step>, end: u64) -> bool {
        let Self { plan, env, members, fabric, writer, reader } = self;
        loop {
            writer.driver.give_output(env);
            reader.driver.give_output(env);
            let (member_due, member) = members.iter().map(Member::due).zip(0..).min().unwrap();
            let (dial_due, dialler) = members.iter().map(Member::dial_due).zip(0..).min().unwrap();
            let due = member_due.min(dial_due).min(writer.due()).min(reader.due());
            env.now = env.now.max(due.min(end));
            let mut step = None;
            if due > end {
                return false;
            } else if due == member_due {
                if members[member].loses_power_now(env) {
                    fabric.ports_of(member).for_each(|port| port.cut(env, SECOND));
                    let clients = [&writer.driver, &reader.driver].into_iter().filter(|it| it.member == member);
                    clients.for_each(|driver| driver.cut(env, 30 * MILLISECOND));
                }
                members[member].step(env);
            } else if due == dial_due {
                fabric.dial(dialler, members, plan.peer_network(), env);
            } else if due == writer.due() {
                step = writer.step(env, members);
            } else {
                step = reader.step(env, members);
            }
            if step.is_some() && step == wanted {
                return true;
            }
        }
    }

    fn await_step(&mut self, step: Step) {
        assert!(self.run(Some(step), self.env.now + PATIENCE), "seed {}: {step:?} never came", self.plan.seed);
    }

    fn kill_at(&mut self, step: Step, victim: Victim) {
        for _ in 0..self.env.rng.u8(1..4) {
            self.await_step(step);
        }
        let env = &mut self.env;
        match victim {
            Victim::Producer => self.writer.crash(env),
            Victim::Broker(crash) => {
                let leads =
                    |&index: &usize| self.members[index].reports().iter().any(|it| it.leader == Some(node_of(index)));
                let leader = (0..self.members.len()).find(leads).unwrap_or(0);
                self.members[leader].crash_now(crash, env);
            }
            Victim::Consumer => self.reader.crash(env),
            Victim::ConsumerHost => {
                self.reader.driver.cut(env, 300 * MILLISECOND);
                self.reader.crash(env);
            }
            Victim::Connections => {
                self.writer.driver.cut(env, 300 * MILLISECOND);
                self.reader.driver.cut(env, 300 * MILLISECOND);
            }
        }
    }

    /// How many messages were posted, and the numbers of those that had their effect, in order.
    fn finish(mut self) -> (u64, Vec<u64>) {
        let posted = self.writer.stop();
        self.run(None, self.env.now + PATIENCE);
        assert!(self.writer.is_done() && self.reader.is_settled(), "the run did not end");
        (posted, self.reader.effects)
    }
}

/// How many messages were lost and how many repeated, over all seeds. A run without faults must have neither.
fn play(mode: Delivery, check: impl Fn(u64, &[u64]) -> bool) -> (usize, usize) {
    let (mut lost, mut repeated) = (0, 0);
    for seed in 0..SEEDS {
        let mut calm = Story::new(mode, seed);
        (0..30).for_each(|_| calm.await_step(Step::Acked));
        let (posted, effects) = calm.finish();
        assert!(posted > 0 && effects.into_iter().eq(0..posted), "{mode}, seed {seed}: nothing failed");

        let mut story = Story::new(mode, seed);
        let mut kills: Vec<_> = steps_of(mode).into_iter().flat_map(|step| VICTIMS.map(|it| (step, it))).collect();
        story.env.rng.shuffle(&mut kills);
        kills.into_iter().for_each(|(step, victim)| story.kill_at(step, victim));
        let (posted, effects) = story.finish();
        assert!(check(posted, &effects), "{mode}, seed {seed}: {posted} messages had the effects {effects:?}");
        lost += posted as usize - distinct(&effects);
        repeated += effects.len() - distinct(&effects);
    }
    (lost, repeated)
}

fn distinct(numbers: &[u64]) -> usize {
    std::collections::BTreeSet::from_iter(numbers).len()
}

#[test]
fn at_most_once_repeats_nothing() {
    let (lost, _) = play(Delivery::AtMostOnce, |_, effects| !effects.is_empty() && distinct(effects) == effects.len());
    assert!(lost > 0, "no kill found a message in hand");
}

#[test]
fn at_least_once_loses_nothing() {
    for mode in [Delivery::AtLeastOnce, Delivery::DuplicatesAllowed] {
        let (_, repeated) = play(mode, |posted, effects| distinct(effects) as u64 == posted);
        assert!(repeated > 0, "no kill fell between an effect and its confirm");
    }
}

#[test]
fn exactly_once_has_each_effect_once_and_in_order() {
    play(Delivery::ExactlyOnce, |posted, effects| effects.iter().copied().eq(0..posted));
}

#[test]
fn a_checkpointed_state_has_each_message_once_and_in_order() {
    play(Delivery::Checkpointed, |posted, effects| effects.iter().copied().eq(0..posted));
}
