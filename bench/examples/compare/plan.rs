//! The workloads: what is run side by side, and the targets that the results are held to.

use std::time::Duration;

use tickspool_bench::{Durability, Mode, Rate, Workload};

use crate::drivers::Protocol;
use crate::results::{Bound, Figure, Goal};
use crate::system::{Placement, System};

const IN_FLIGHT: usize = 8192;
pub(crate) const STEADY_RATE: Rate = Rate::PerSecond(50_000);

const QUORUM: System = System::Tickspool { level: Durability::Quorum, polls: false };
const IN_MEMORY: System = System::Tickspool { level: Durability::InMemory, polls: false };
const POLLING: System = System::Tickspool { level: Durability::InMemory, polls: true };

/// What `--only` chooses from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Name {
    /// The highest rate with each message synced
    Synced,
    /// The same with 1 KiB, beside the disk's sequential rate
    #[value(name = "synced-1k")]
    Synced1k,
    /// Latency at 50,000 synced messages a second, beside the two floors
    SyncedLatency,
    /// Latency at 10,000 synced messages a second from a generator that never yields, on each of the two cores
    SpinningLatency,
    /// The highest synced rate beside that in memory, at 128 bytes and 1 KiB
    SyncedOverMemory,
    /// A consumer that takes one message a call at most once, beside the disk's synced writes
    AtMostOnce,
    /// The highest rate in memory
    Memory,
    /// Latency at 50,000 a second in memory, with --poll and without, beside a bare relay
    MemoryLatency,
    /// The highest rate to 1 listener and to 10
    Broadcast,
    /// The highest rate to 1 listener beside a bare relay's, at 128 bytes and 1 KiB
    BroadcastOverRelay,
    /// A queue on the clients' shard, and on another
    Shards,
    /// The same, one message at a time
    ShardsLatency,
    /// 1 queue, producer and consumer, and 100 of each
    Queues,
    /// Each rival's driver against a bare relay, which shows the generator's own limit
    Drivers,
    /// Latency as the rate of synced messages rises to saturation
    SyncedSweep,
    /// The same in memory
    MemorySweep,
}

/// Where a case's generator runs, and whether it yields.
#[derive(Clone, Copy)]
pub(crate) enum Generator {
    /// As the command line says.
    AsGiven,
    Spinning,
    /// It has the server's usual core, and the server has its own. One of the two may take the disk's interrupt.
    SpinningWithCoresSwapped,
}

/// One system under one load.
#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) label: String,
    pub(crate) system: System,
    pub(crate) generator: Generator,
    pub(crate) workload: Workload,
}

impl Case {
    fn with(mut self, detail: &str, change: impl FnOnce(&mut Workload)) -> Self {
        self.label += &format!(", {detail}");
        change(&mut self.workload);
        self
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Rate,
    Latency,
    /// Each case runs at rising rates, until it cannot keep up.
    Sweep,
}

/// Cases that are measured in turn, round after round.
pub(crate) struct Plan {
    pub(crate) title: &'static str,
    pub(crate) kind: Kind,
    pub(crate) cases: Vec<Case>,
    pub(crate) goals: Vec<Goal>,
    workload: Workload,
}

impl Plan {
    /// `duration` is how long one run measures.
    pub(crate) fn of(name: Name, duration: Duration) -> Self {
        let plan = |title, kind, rate| {
            // A sweep has dozens of steps.
            let duration = if kind == Kind::Sweep { duration / 3 } else { duration };
            let mut workload = Workload::default();
            (workload.rate, workload.in_flight_max) = (rate, Some(IN_FLIGHT));
            (workload.warmup, workload.duration) = (duration / 4, duration);
            Self { title, kind, cases: Vec::new(), goals: Vec::new(), workload }
        };
        let highest_rate = |title| plan(title, Kind::Rate, Rate::Max);
        let latency = |title, rate| plan(title, Kind::Latency, rate);
        let sweep = |title| plan(title, Kind::Sweep, Rate::Max);
        match name {
            Name::Synced => highest_rate("Synced, highest rate").synced(),
            Name::Synced1k => highest_rate("Synced, highest rate, 1 KiB").synced_1k(),
            Name::SyncedLatency => latency("Synced, 50,000 a second", STEADY_RATE).synced_latency(),
            Name::SpinningLatency => {
                latency("Synced, 10,000 a second, never yielding", Rate::PerSecond(10_000)).spinning_latency()
            }
            Name::SyncedOverMemory => highest_rate("Synced and in memory, highest rate").synced_over_memory(),
            Name::AtMostOnce => highest_rate("At most once, one message a call").at_most_once(),
            Name::Memory => highest_rate("In memory, highest rate").memory(),
            Name::MemoryLatency => latency("In memory, 50,000 a second", STEADY_RATE).memory_latency(),
            Name::Broadcast => highest_rate("Broadcast, highest rate").broadcast(),
            Name::BroadcastOverRelay => highest_rate("Broadcast and a bare relay, highest rate").broadcast_over_relay(),
            Name::Shards => highest_rate("Two shards, highest rate").shards(),
            Name::ShardsLatency => latency("Two shards, one message at a time", Rate::PerSecond(200)).shards_latency(),
            Name::Queues => highest_rate("Many queues, highest rate").queues(),
            Name::Drivers => highest_rate("The rivals' drivers against a bare relay").drivers(),
            Name::SyncedSweep => sweep("Synced, by offered rate").all(&[
                QUORUM,
                System::SyncedRedis,
                System::SyncedRedisInTransactions,
                System::JetStream,
            ]),
            Name::MemorySweep => {
                sweep("In memory, by offered rate").all(&[POLLING, IN_MEMORY, System::Redis, System::CoreNats])
            }
        }
    }

    fn synced(mut self) -> Self {
        let ours = self.add(self.case(QUORUM));
        for redis in [System::SyncedRedis, System::SyncedRedisInTransactions] {
            let redis = self.add(self.case(redis));
            self.goal(Figure::Rate, &ours, &[&redis], Bound::AtLeast(12.0));
        }
        // It syncs each message, so a full window gains it nothing and would take seconds to drain.
        self.add(self.case(System::SyncedJetStream).with("64 in flight", |it| it.in_flight_max = Some(64)));
        self.all(&[System::JetStream])
    }

    fn synced_1k(mut self) -> Self {
        self.workload.size = 1024;
        let [ours, disk] = [QUORUM, System::SequentialWrite].map(|system| self.add(self.case(system)));
        self.goal(Figure::Rate, &ours, &[&disk], Bound::AtLeast(0.7));
        self.all(&[System::SyncedRedis, System::SyncedRedisInTransactions, System::JetStream])
    }

    fn synced_latency(mut self) -> Self {
        let ours = self.add(self.case(QUORUM));
        for redis in [System::SyncedRedis, System::SyncedRedisInTransactions] {
            let redis = self.add(self.case(redis));
            self.goal(Figure::P50, &ours, &[&redis], Bound::AtMost(0.5));
            self.goal(Figure::P99, &ours, &[&redis], Bound::AtMost(0.5));
        }
        self.add(self.case(System::JetStream));
        let [relay, write] = [System::Relay, System::SyncedWrite].map(|floor| self.add(self.case(floor)));
        self.goal(Figure::P50, &ours, &[&relay, &write], Bound::AtMost(1.4));
        self
    }

    fn spinning_latency(mut self) -> Self {
        for (generator, detail) in
            [(Generator::Spinning, "cores as given"), (Generator::SpinningWithCoresSwapped, "cores swapped")]
        {
            let [ours, redis] = [QUORUM, System::SyncedRedis]
                .map(|system| self.add(Case { generator, ..self.case(system).with(detail, |_| {}) }));
            self.goal(Figure::P50, &ours, &[&redis], Bound::AtMost(0.6));
        }
        self
    }

    fn synced_over_memory(self) -> Self {
        self.rates_at_both_sizes([QUORUM, IN_MEMORY], [0.7, 0.5])
    }

    fn broadcast_over_relay(mut self) -> Self {
        self.workload.mode = Mode::Broadcast;
        self.rates_at_both_sizes([IN_MEMORY, System::Relay], [0.6, 0.8])
    }

    /// `shares` are the least that the first system's rate should be of the second's, at 128 bytes and at 1 KiB.
    fn rates_at_both_sizes(mut self, systems: [System; 2], shares: [f64; 2]) -> Self {
        for ((size, detail), share) in [(128, "128 bytes"), (1024, "1 KiB")].into_iter().zip(shares) {
            let [ours, other] = systems.map(|system| self.add(self.case(system).with(detail, |it| it.size = size)));
            self.goal(Figure::Rate, &ours, &[&other], Bound::AtLeast(share));
        }
        self
    }

    fn at_most_once(mut self) -> Self {
        let [ours, disk] = [System::AtMostOnce, System::SyncedWrite].map(|system| self.add(self.case(system)));
        self.goal(Figure::Rate, &ours, &[&disk], Bound::AtLeast(0.4));
        self
    }

    fn memory(mut self) -> Self {
        let [ours, redis] = [IN_MEMORY, System::Redis].map(|system| self.add(self.case(system)));
        self.goal(Figure::Rate, &ours, &[&redis], Bound::AtLeast(15.0));
        self.all(&[System::Relay])
    }

    fn memory_latency(self) -> Self {
        let mut plan = self.all(&[POLLING, IN_MEMORY, System::Redis, System::CoreNats, System::Relay]);
        let (ours, relay) = (POLLING.label(), System::Relay.label());
        plan.goal(Figure::P50, &ours, &[&relay], Bound::AtMost(1.0));
        plan.goal(Figure::P99, &ours, &[&relay], Bound::AtMost(2.0));
        plan
    }

    fn broadcast(mut self) -> Self {
        for listeners in [1, 10] {
            let [ours, nats] =
                [IN_MEMORY, System::CoreNats].map(|system| self.add(self.to_listeners(system, listeners)));
            self.goal(Figure::Rate, &ours, &[&nats], Bound::AtLeast(1.5));
        }
        self
    }

    fn shards(mut self) -> Self {
        for level in [Durability::Quorum, Durability::InMemory] {
            let [same, other] = [Placement::Together, Placement::BothAway]
                .map(|placement| self.add(self.case(System::TwoShards(level, placement))));
            self.goal(Figure::Rate, &other, &[&same], Bound::AtLeast(0.6));
        }
        self
    }

    /// No message is posted until the last has come, so none can be woken by the next.
    fn shards_latency(mut self) -> Self {
        self.workload.in_flight_max = Some(1);
        for placement in
            [Placement::Together, Placement::BothAway, Placement::ProducerAway, Placement::ProducerAwayBesideLoad]
        {
            let ours = self.add(self.case(System::TwoShards(Durability::InMemory, placement)));
            if placement != Placement::Together {
                self.goal(Figure::P99, &ours, &[], Bound::Below(Duration::from_millis(1)));
            }
        }
        self
    }

    fn queues(mut self) -> Self {
        for system in [QUORUM, IN_MEMORY] {
            let [one, many] = [(1, "1 queue"), (100, "100 queues")].map(|(count, detail)| {
                let change = |it: &mut Workload| (it.queues, it.producers, it.consumers) = (count, count, count);
                self.add(self.case(system).with(detail, change))
            });
            self.goal(Figure::Rate, &many, &[&one], Bound::AtLeast(0.7));
        }
        self
    }

    fn drivers(mut self) -> Self {
        // Short runs suffice: these touch no disk, and are compared with rates several times lower.
        self.workload.duration /= 3;
        let mut plan = self.all(&[Protocol::Redis, Protocol::JetStream].map(System::StandIn));
        for listeners in [1, 10] {
            plan.add(plan.to_listeners(System::StandIn(Protocol::CoreNats), listeners));
        }
        plan
    }

    fn case(&self, system: System) -> Case {
        Case { label: system.label(), system, generator: Generator::AsGiven, workload: self.workload.clone() }
    }

    fn to_listeners(&self, system: System, listeners: usize) -> Case {
        let detail = format!("{listeners} listener{}", if listeners == 1 { "" } else { "s" });
        self.case(system).with(&detail, |it| (it.mode, it.consumers) = (Mode::Broadcast, listeners))
    }

    /// Returns the label, by which a goal names it.
    fn add(&mut self, case: Case) -> String {
        self.cases.push(case.clone());
        case.label
    }

    fn all(mut self, systems: &[System]) -> Self {
        for &system in systems {
            self.add(self.case(system));
        }
        self
    }

    fn goal(&mut self, figure: Figure, ours: &str, against: &[&str], bound: Bound) {
        let against = against.iter().map(|&label| label.into()).collect();
        self.goals.push(Goal { figure, ours: ours.into(), against, bound });
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn every_workload_is_valid_and_every_goal_names_one_case() {
        for &name in Name::value_variants() {
            let Plan { cases, goals, .. } = Plan::of(name, Duration::from_millis(100));
            assert!(cases.iter().all(|case| case.workload.topology().is_ok()), "{name:?}");
            for label in goals.iter().flat_map(|goal| goal.against.iter().chain([&goal.ours])) {
                assert_eq!(cases.iter().filter(|case| case.label == *label).count(), 1, "{name:?}: {label}");
            }
        }
    }
}
