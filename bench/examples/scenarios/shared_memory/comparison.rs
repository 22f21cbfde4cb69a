//! Shared memory beside TCP, a bare ring, Aeron IPC and iceoryx2.
//!
//! Each round measures everything, and each ratio is taken within a round, so that a change in the machine's speed
//! touches both of its sides.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tickspool_bench::units::{grouped, table, time};
use tickspool_bench::{Durability, Mode, Outcome, Rate, Relay, Transport, tie_to_this_thread};

use crate::brokers::{at_least, at_most, median, median_of};
use crate::rig::Rig;
use crate::runs::{Subject, paced};

/// Each highest rate: its name, its domain, and the multiple of TCP's that shared memory should reach.
const RATES: [(&str, Mode, Durability, f64); 3] = [
    ("broadcast", Mode::Broadcast, Durability::InMemory, 2.0),
    ("confirmed, in memory", Mode::Priority, Durability::InMemory, 1.5),
    ("confirmed, synced", Mode::Priority, Durability::Quorum, 1.5),
];

/// In nanoseconds.
#[derive(Clone, Copy, Deserialize)]
struct Percentiles {
    p50: f64,
    p90: f64,
    p99: f64,
}

impl From<Outcome> for Percentiles {
    fn from(outcome: Outcome) -> Self {
        let [p50, p90, p99] = [50.0, 90.0, 99.0].map(|percent| outcome.delivery.percentile_ns(percent));
        Self { p50, p90, p99 }
    }
}

struct Rivals {
    aeron: Percentiles,
    iceoryx: Percentiles,
}

struct Rates {
    ipc: Outcome,
    tcp: Outcome,
}

struct Round {
    rivals: Option<Rivals>,
    ipc: Percentiles,
    ring: Percentiles,
    tcp: Percentiles,
    /// One for each of [`RATES`], or none.
    rates: Vec<Rates>,
}

/// `rivals` is the program that times Aeron and iceoryx2.
pub(crate) fn compare(
    rig: &Rig,
    rounds: u32,
    duration: Duration,
    rivals: Option<&Path>,
    has_rates: bool,
) -> Result<()> {
    let measure = |number| {
        let round = Round::measure(rig, duration, rivals, has_rates)?;
        let medians = round.latencies().into_iter().map(|(name, latency)| format!("{name} {}", time(latency.p50)));
        println!("round {number}, p50: {}", Vec::from_iter(medians).join("; "));
        Ok(round)
    };
    let rounds = (1..=rounds).map(measure).collect::<Result<Vec<_>>>()?;
    print_latencies(&rounds);
    if has_rates {
        print_rates(&rounds);
    }
    Ok(())
}

impl Round {
    fn measure(rig: &Rig, duration: Duration, rivals: Option<&Path>, has_rates: bool) -> Result<Self> {
        let latency = |transport| {
            let workload = paced(transport, duration);
            Subject::polling(rig, &workload)?.run(rig, &workload).map(Percentiles::from)
        };
        let ring = || {
            let workload = paced(Transport::Ipc, duration);
            rig.run(&workload, &mut Relay::start(&workload, Some(rig.options.cores.first()))?).map(Percentiles::from)
        };
        let both_rivals = |program| {
            let round_trip = |rival| round_trip(rig, program, rival, duration);
            anyhow::Ok(Rivals { iceoryx: round_trip("iceoryx2")?, aeron: round_trip("aeron")? })
        };
        let rates = |&(_, mode, durability, _)| {
            let highest = |transport| {
                let mut workload = paced(transport, duration);
                (workload.mode, workload.rate) = (mode, Rate::Max);
                Subject::as_given(rig, &workload, durability)?.run(rig, &workload)
            };
            Ok(Rates { ipc: highest(Transport::Ipc)?, tcp: highest(Transport::Tcp)? })
        };
        Ok(Self {
            rivals: rivals.map(both_rivals).transpose()?,
            ipc: latency(Transport::Ipc)?,
            ring: ring()?,
            tcp: latency(Transport::Tcp)?,
            rates: RATES.iter().filter(|_| has_rates).map(rates).collect::<Result<_>>()?,
        })
    }

    fn latencies(&self) -> Vec<(&'static str, Percentiles)> {
        let mut all = vec![("shared memory", self.ipc), ("TCP", self.tcp), (Transport::Ipc.floor_name(), self.ring)];
        if let Some(Rivals { aeron, iceoryx }) = self.rivals {
            all.extend([("Aeron IPC's round trip", aeron), ("iceoryx2's round trip", iceoryx)]);
        }
        all
    }
}

/// The rival's echo runs on the broker's core.
fn round_trip(rig: &Rig, program: &Path, rival: &str, duration: Duration) -> Result<Percentiles> {
    rig.control.check()?;
    let mut command = Command::new(program);
    command.args([rival, &rig.generator_core.to_string(), &rig.options.cores.to_string()]);
    command.arg(duration.as_secs().to_string()).stderr(Stdio::inherit());
    tie_to_this_thread(&mut command);
    let output = command.output().with_context(|| {
        format!("cannot start {program:?}; run `cargo install --locked --path bench/ipc-rivals`, or give --no-rivals")
    })?;
    ensure!(output.status.success(), "{program:?} ended with {} for {rival}", output.status);
    serde_json::from_slice(&output.stdout).with_context(|| format!("{program:?} printed no percentiles for {rival}"))
}

fn print_latencies(rounds: &[Round]) {
    let rows = rounds[0].latencies().into_iter().enumerate().map(|(index, (name, _))| {
        let cell = |pick: fn(Percentiles) -> f64| time(median_of(rounds, |round| pick(round.latencies()[index].1)));
        [name.to_owned(), cell(|each| each.p50), cell(|each| each.p90), cell(|each| each.p99)]
    });
    println!("\n{}\n", table(["median of the rounds", "p50", "p90", "p99"], rows));
    println!("Tickspool's times are from post to delivery, in memory, with --poll, at 100,000 messages a second.");
    let over = |pick: fn(&Rivals) -> Percentiles| {
        let ratios = rounds.iter().map(|round| Some(round.ipc.p50 / pick(round.rivals.as_ref()?).p50));
        ratios.collect::<Option<_>>().map(median)
    };
    if let Some((iceoryx, aeron)) = over(|rivals| rivals.iceoryx).zip(over(|rivals| rivals.aeron)) {
        println!(
            "Aeron and iceoryx2 have no broker on the path, so our one-way time is set beside their round trip.\n"
        );
        at_most("p50 over iceoryx2's round trip", iceoryx, 1.0);
        at_most("p50 over Aeron IPC's round trip", aeron, 3.0);
    }
    at_least("TCP's p50 over shared memory's", median_of(rounds, |round| round.tcp.p50 / round.ipc.p50), 10.0);
    at_most("p90 over p50", median_of(rounds, |round| round.ipc.p90 / round.ipc.p50), 2.0);
    println!("p50 over the bare ring's: {:.2}", median_of(rounds, |round| round.ipc.p50 / round.ring.p50));
}

fn print_rates(rounds: &[Round]) {
    let rows = RATES.iter().enumerate().map(|(index, &(name, ..))| {
        let figure = |pick: fn(&Rates) -> f64| median_of(rounds, |round| pick(&round.rates[index]));
        [
            name.to_owned(),
            grouped(figure(|rates| rates.ipc.messages_per_second) as u64),
            grouped(figure(|rates| rates.tcp.messages_per_second) as u64),
            format!("{:.0}%", 100.0 * figure(|rates| rates.ipc.generator_busy)),
            format!("{:.0}%", 100.0 * figure(|rates| rates.tcp.generator_busy)),
        ]
    });
    let heading = ["messages a second", "shared memory", "TCP", "generator busy: shared memory", "TCP"];
    println!("\n{}\n", table(heading, rows));
    for (index, (name, _, _, target)) in RATES.into_iter().enumerate() {
        let ratio = |Rates { ipc, tcp }: &Rates| ipc.messages_per_second / tcp.messages_per_second;
        at_least(
            &format!("{name}: the rate over TCP's"),
            median_of(rounds, |round| ratio(&round.rates[index])),
            target,
        );
    }
}
