//! The event loop: time jumps to whoever is due first, and that actor takes one step.

use crate::backup::BackupOperator;
use crate::checks::Ledger;
use crate::clients::{Consumer, FeedClients, KeyedClients, NamedProducer, Operator, Producer};
use crate::env::{Env, MILLISECOND, NEVER, SECOND};
use crate::fabric::Fabric;
use crate::member::{Ending, Member, index_of};
use crate::plan::Plan;
use crate::tally::Count;

/// The longest that anything may wait with no message getting anywhere. The slowest timer in the way is 5 s.
const STALL: u64 = 20 * SECOND;
/// Ends a wait in which messages go round for ever.
const WAIT_MAX: u64 = 600 * SECOND;

pub(crate) struct World {
    pub(crate) plan: Plan,
    pub(crate) env: Env,
    pub(crate) members: Vec<Member>,
    pub(crate) fabric: Fabric,
    pub(crate) producers: Vec<Producer>,
    pub(crate) named_producer: Option<NamedProducer>,
    pub(crate) operator: Option<Operator>,
    pub(crate) consumers: Vec<Consumer>,
    pub(crate) keyed: Option<KeyedClients>,
    pub(crate) feeds: Option<FeedClients>,
    backups: BackupOperator,
    pub(crate) ledger: Ledger,
}

#[derive(Clone, Copy)]
enum Actor {
    Member(usize),
    Dialler(usize),
    Producer(usize),
    NamedProducer,
    Operator,
    Consumer(usize),
    Keyed,
    Feeds,
    Backups,
}

impl World {
    pub(crate) fn new(plan: Plan, narrates: bool) -> Self {
        let mut env = Env::new(plan.seed, narrates);
        env.say(format_args!("{:?}\n{:?}\n{:?}", plan.member, plan.network, plan.load));
        plan.queues.iter().enumerate().for_each(|(number, queue)| env.say(format_args!("queue {number}: {queue:?}")));
        plan.feeds.iter().enumerate().for_each(|(number, feed)| env.say(format_args!("feed {number}: {feed:?}")));
        let members = Vec::from_iter((0..plan.members).map(|index| Member::new(index, &plan, &mut env)));
        let producers = (0..plan.load.producers).map(|_| Producer::new(&plan, members.len(), &mut env)).collect();
        let mut consumers = Vec::new();
        for (number, queue) in plan.queues.iter().enumerate() {
            for app in (0..queue.apps()).flat_map(|app| std::iter::repeat_n(app, queue.consumers_per_app)) {
                consumers.push(Consumer::new(&plan, (number, app), members.len(), &mut env));
            }
        }
        let named_producer = plan.has_named_producer.then(|| NamedProducer::new(&plan, &mut env));
        let operator = plan.has_operator.then(|| Operator::new(&members, &mut env));
        let keyed = plan.has_keyed_clients.then(|| KeyedClients::at_random(&plan, &members, &mut env));
        let (ledger, fabric) = (Ledger::new(&plan), Fabric::default());
        Self {
            ledger,
            feeds: (!plan.feeds.is_empty()).then(|| FeedClients::new(&plan, &mut env)),
            backups: BackupOperator::new(&plan),
            plan,
            env,
            members,
            fabric,
            producers,
            named_producer,
            operator,
            consumers,
            keyed,
        }
    }

    /// The member that most recently knew itself to lead a partition, among those that are running.
    pub(crate) fn leader_of(&self, partition: usize) -> Option<usize> {
        let reports =
            self.members.iter().enumerate().filter_map(|(index, it)| Some((index, *it.reports().get(partition)?)));
        let claims = reports.filter(|(index, report)| report.leader.map(index_of) == Some(*index));
        claims.max_by_key(|(_, report)| report.term).map(|(index, _)| index)
    }

    pub(crate) fn run_for(&mut self, nanos: u64) {
        let end = self.env.now + nanos;
        while self.step(end) {}
    }

    /// Runs until `is_done`, and fails if that stalls.
    pub(crate) fn wait_for(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        let began = self.env.now;
        while !is_done(self) {
            let end = (began.max(self.ledger.progress_at) + STALL).min(began + WAIT_MAX);
            assert!(self.step(end), "stalled while waiting for {what}: {}", self.ledger.unfinished());
        }
    }

    /// Takes the next step, unless that is after `end`. Then it moves time to there and returns false.
    fn step(&mut self, end: u64) -> bool {
        let mut next = (NEVER, Actor::Member(0));
        let mut consider = |due, actor| next = if due < next.0 { (due, actor) } else { next };
        self.members.iter().enumerate().for_each(|(index, it)| consider(it.due(), Actor::Member(index)));
        self.members.iter().enumerate().for_each(|(index, it)| consider(it.dial_due(), Actor::Dialler(index)));
        self.producers.iter().enumerate().for_each(|(index, it)| consider(it.due(), Actor::Producer(index)));
        self.named_producer.iter().for_each(|it| consider(it.due(), Actor::NamedProducer));
        self.operator.iter().for_each(|it| consider(it.due(), Actor::Operator));
        self.consumers.iter().enumerate().for_each(|(index, it)| consider(it.due(), Actor::Consumer(index)));
        self.keyed.iter().for_each(|it| consider(it.due(), Actor::Keyed));
        self.feeds.iter().for_each(|it| consider(it.due(), Actor::Feeds));
        consider(self.backups.due(), Actor::Backups);

        let (env, ledger) = (&mut self.env, &mut self.ledger);
        env.now = env.now.max(next.0.min(end));
        if next.0 > end {
            return false;
        }
        env.trace([env.now]);
        env.tally.note(Count::Steps);
        match next.1 {
            Actor::Member(index) => {
                if self.members[index].loses_power_now(env) {
                    self.fabric.ports_of(index).for_each(|port| port.cut(env, 5 * SECOND));
                }
                env.speaker = (self.members.len() > 1).then_some(index + 1);
                let ending = self.members[index].step(env);
                env.speaker = None;
                if let Some(ending) = ending {
                    self.member_ended(index, ending);
                }
            }
            Actor::Dialler(index) => self.fabric.dial(index, &mut self.members, self.plan.peer_network(), env),
            Actor::Producer(index) => {
                self.producers[index].step(env, &mut self.members, ledger);
                self.consumers.iter_mut().for_each(|consumer| consumer.start_after(&self.producers[index]));
            }
            Actor::NamedProducer => {
                self.named_producer.iter_mut().for_each(|it| it.step(env, &mut self.members, ledger))
            }
            Actor::Keyed => self.keyed.iter_mut().for_each(|it| it.step(&self.plan, env, &mut self.members)),
            Actor::Feeds => self.feeds.iter_mut().for_each(|it| it.step(&self.plan, env, &mut self.members, ledger)),
            Actor::Backups => {
                let feeds = self.feeds.as_mut().map(|it| &mut it.ledger);
                self.backups.step(&self.plan, env, &mut self.members, (ledger, feeds));
            }
            Actor::Operator => self.operator.iter_mut().for_each(|it| it.step(&self.plan, env, &mut self.members)),
            Actor::Consumer(index) => self.consumers[index].step(env, &mut self.members, ledger),
        }
        true
    }

    fn member_ended(&mut self, member: usize, ending: Ending) {
        self.ledger.broker_ended(ending, self.env.now);
        if ending == Ending::PowerCut {
            // A machine without power closes no socket. What it had sent may arrive all the same.
            let producers = self.producers.iter().map(|producer| &producer.driver);
            for driver in producers.chain(self.consumers.iter().map(|consumer| &consumer.driver)) {
                if driver.member == member && self.env.rng.bool() {
                    driver.cut(&mut self.env, 30 * MILLISECOND);
                }
            }
        }
    }
}
