//! The results of a benchmark, and the forms that they are written in.

mod data;
mod over_time;
mod plot;
mod sweep;
mod text;

use std::time::{Duration, SystemTime};

use serde::Serialize;
use tickspool_wire::printable;

use self::over_time::OverTime;
pub use self::plot::{Curve, percentile_plot, rate_plot};
pub use self::sweep::Sweep;
use crate::units::{self, grouped, plural};
use crate::{Cores, Durability, Host, Latency, Mode, Outcome, Rate, Replicas, Transport, Workload};

/// A generator that posts most of its messages later than this has not held the rate, even if it catches up in the end.
const MEDIAN_LATENESS_MAX: Duration = Duration::from_millis(100);

/// Where a run took place.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Setup {
    /// The addresses of a broker that was already running.
    pub brokers: Vec<String>,
    /// The domain of the queues.
    pub domain: String,
    /// The domain's level, if the benchmark started the broker.
    pub durability: Option<Durability>,
    /// Whether that domain kept each key's last value.
    pub last_values: bool,
    /// The replicas, if the benchmark started several.
    pub replicas: Option<Replicas>,
    /// The broker's cores, if the benchmark started it.
    pub broker_cores: Option<Cores>,
    /// The generator's core.
    pub generator_core: usize,
    /// Whether the generator never yielded that core.
    pub never_yields: bool,
}

/// A run with all that is needed to judge it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Report {
    /// What was sent.
    pub workload: Workload,
    /// Where it ran.
    pub setup: Setup,
    /// The machine.
    pub host: Host,
    /// When the run began.
    pub started: SystemTime,
    /// What was measured.
    pub outcome: Outcome,
    /// The result of [`relay_floor`](crate::relay_floor).
    pub relay: Option<Outcome>,
    /// The result of [`synced_write_floor`](crate::synced_write_floor).
    pub synced_write: Option<Latency>,
    /// The elections that those replicas held during the run.
    pub elections: Option<u64>,
}

/// A floor's median, and the median from post to delivery as a multiple of it.
struct Ratio {
    key: &'static str,
    label: &'static str,
    floor_ns: f64,
    multiple: f64,
}

impl Report {
    /// A report without floors, on a run that began at `started` on this machine.
    pub fn new(workload: Workload, setup: Setup, started: SystemTime, outcome: Outcome) -> Self {
        Self {
            workload,
            setup,
            host: Host::detect(),
            started,
            outcome,
            relay: None,
            synced_write: None,
            elections: None,
        }
    }

    /// Why the run has failed: its [faults](Outcome::faults), or else a rate that was not held.
    pub fn failures(&self) -> Vec<String> {
        let (faults, unsent) = (self.outcome.faults(), self.outcome.counts.unsent);
        let lateness = self.outcome.lateness.percentile(50.0);
        // A fault ends the posting early, and is then the cause of what was left unsent.
        if !faults.is_empty() {
            faults
        } else if unsent > 0 {
            vec![format!("the rate was not held: {} that were due were never sent", plural(unsent as usize, "message"))]
        } else if lateness > MEDIAN_LATENESS_MAX {
            let lateness = units::time(lateness.as_nanos() as f64);
            vec![format!("the rate was not held: half of the messages were sent {lateness} late or more")]
        } else {
            Vec::new()
        }
    }

    /// Latency by percentile, as an SVG image.
    pub fn svg(&self) -> String {
        let curves = self.distributions().map(|each| Curve::of_percentiles(each.label, each.latency, each.is_floor));
        percentile_plot(&self.headline(), &[self.parties(), self.machine()], curves.collect())
    }

    /// Latency over time, as an SVG image.
    pub fn timeline_svg(&self) -> String {
        self.over_time().svg(&self.headline(), &[self.parties(), self.machine()])
    }

    fn over_time(&self) -> OverTime {
        OverTime::of(&self.outcome.delivery_timeline)
    }

    /// What was measured, then the floors.
    fn distributions(&self) -> impl Iterator<Item = Distribution<'_>> {
        let all = [
            ("ack", "post to ACK", false, Some(&self.outcome.ack)),
            ("delivery", "post to delivery", false, Some(&self.outcome.delivery)),
            ("relay", self.workload.transport.floor_name(), true, self.relay.as_ref().map(|relay| &relay.delivery)),
            ("synced_write", "synced 4 KiB write", true, self.synced_write.as_ref()),
        ];
        all.into_iter().filter_map(|(key, label, is_floor, latency)| {
            Some(Distribution { key, label, is_floor, latency: latency.filter(|latency| latency.count() > 0)? })
        })
    }

    fn ratios(&self) -> Vec<Ratio> {
        let ours_ns = self.outcome.delivery.percentile_ns(50.0);
        let ratio = |key, label, floor_ns| Ratio { key, label, floor_ns, multiple: ours_ns / floor_ns };
        let floors = self.distributions().filter(|distribution| distribution.is_floor && ours_ns > 0.0);
        let mut ratios: Vec<_> =
            floors.map(|floor| ratio(floor.key, floor.label, floor.latency.percentile_ns(50.0))).collect();
        if let [relay, write] = &ratios[..] {
            ratios.push(ratio("sum", "sum of the two", relay.floor_ns + write.floor_ns));
        }
        ratios
    }

    /// Our highest rate as a share of the relay's.
    fn share_of_relay_rate(&self) -> Option<f64> {
        let relay = self.relay.as_ref().filter(|_| self.workload.rate == Rate::Max)?;
        Some(self.outcome.messages_per_second / relay.messages_per_second).filter(|share| share.is_finite())
    }

    fn headline(&self) -> String {
        let rate = match self.workload.rate {
            Rate::PerSecond(rate) => format!("{} a second", plural(rate as usize, "message")),
            Rate::Max => format!("highest rate with {} in flight", grouped(self.workload.in_flight() as u64)),
        };
        format!("{}, {}, {rate}", self.service(), plural(self.workload.size, "byte"))
    }

    /// What the broker did for each message, whatever its size and the rate.
    fn service(&self) -> String {
        let Workload { mode, transport, .. } = self.workload;
        let level = self.setup.durability.filter(|_| mode != Mode::Broadcast);
        let level = level.map(|durability| format!(", {}", durability.name())).unwrap_or_default();
        let replicas = self.setup.replicas.map(|replicas| format!(", {replicas}")).unwrap_or_default();
        let transport = match transport {
            Transport::Tcp => "",
            Transport::Tls => ", TLS",
            Transport::Ipc => ", shared memory",
        };
        format!("{}{level}{replicas}{transport}", mode.name())
    }

    fn parties(&self) -> String {
        let workload = &self.workload;
        let consumers = match workload.mode {
            Mode::Priority => plural(workload.consumers, "consumer"),
            Mode::Fanout => {
                format!("{} of {}", plural(workload.apps.len(), "app"), plural(workload.consumers, "consumer"))
            }
            Mode::Broadcast => plural(workload.consumers, "listener"),
        };
        let (keys, properties) = (workload.properties.keys(), workload.properties.names().len());
        let others = properties - usize::from(keys.is_some());
        let extras = [
            Some(workload.compression_name().to_owned()).filter(|name| name != "none"),
            keys.map(|(_, count)| plural(count, "key")),
            self.setup.last_values.then(|| "last values".into()),
            (others > 0).then(|| format!("{others} {}", if others == 1 { "property" } else { "properties" })),
            workload.has_deduplication_keys.then(|| "deduplication keys".into()),
            workload.properties.expression().map(|_| "a filter".into()),
        ];
        format!(
            "{}, {}, {consumers}{}; {:?} after a warm-up of {:?}",
            plural(workload.queues, "queue"),
            plural(workload.producers, "producer"),
            String::from_iter(extras.iter().flatten().map(|extra| format!(", {extra}"))),
            workload.duration,
            workload.warmup,
        )
    }

    fn machine(&self) -> String {
        let Setup { brokers, domain, broker_cores, generator_core, .. } = &self.setup;
        let broker = match broker_cores {
            Some(cores) => format!("on core{} {cores}", if cores.as_slice().len() == 1 { "" } else { "s" }),
            None => format!("at {} (domain {})", printable(brokers.join(", ")), printable(domain)),
        };
        let manner = if self.setup.never_yields { ", never yielding" } else { "" };
        let Host { cpu, kernel, .. } = &self.host;
        format!("broker {broker}, generator on core {generator_core}{manner}; {cpu}, Linux {kernel}")
    }

    /// Reasons not to trust the figures.
    fn caveats(&self) -> Vec<String> {
        let Setup { broker_cores, generator_core, .. } = &self.setup;
        let shares_core = broker_cores.as_ref().is_some_and(|cores| cores.as_slice().contains(generator_core));
        let compresses = self.workload.compression_name() != "none";
        let stolen = self.outcome.stolen;
        let steal = format!("the hypervisor withheld {stolen:?} of CPU time, which shows in the latencies");
        // Below this share it cannot move the 99th percentile.
        let steal_matters = stolen > (self.workload.warmup + self.workload.duration) / 100;
        let caveats = [
            (steal_matters, steal.as_str()),
            (shares_core, "the generator shared a core with the broker"),
            (compresses && self.workload.size < 1024, "payloads under 1 KiB are never compressed"),
            (cfg!(debug_assertions), "this is a debug build; measure with --release"),
        ];
        caveats.into_iter().filter(|&(applies, _)| applies).map(|(_, caveat)| caveat.to_owned()).collect()
    }
}

#[derive(Clone, Copy)]
struct Distribution<'a> {
    key: &'static str,
    label: &'static str,
    is_floor: bool,
    latency: &'a Latency,
}
