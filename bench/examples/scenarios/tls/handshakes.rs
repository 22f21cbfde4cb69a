//! A live queue's latency beside a flood of TLS handshakes, and without it.

use std::time::Duration;

use anyhow::Result;
use tickspool_bench::units::{table, time};
use tickspool_bench::{Clients, Cores, Durability, Outcome, Rate, Transport, Workload, on_core};

use super::flood::{Flood, HANDSHAKES_PER_SECOND, Priority};
use crate::brokers::{at_least, at_most, median_of};
use crate::rig::Rig;
use crate::runs::{Subject, paced};

/// A flood that is slower than this has not held its rate.
const HELD_RATE: f64 = HANDSHAKES_PER_SECOND as f64 - 10.0;

/// In nanoseconds.
struct Figures {
    p50: f64,
    p99: f64,
    /// The part of the latency that arose before the message was posted.
    lateness_p99: f64,
}

impl From<Outcome> for Figures {
    fn from(outcome: Outcome) -> Self {
        let [p50, p99] = [50.0, 99.0].map(|percent| outcome.delivery.percentile_ns(percent));
        Self { p50, p99, lateness_p99: outcome.lateness.percentile_ns(99.0) }
    }
}

struct Round {
    calm: Figures,
    flooded: Figures,
    handshakes_per_second: f64,
}

/// On two cores, the broker's handshake thread shares one with the generator or with the shard, so both are measured.
pub(crate) fn beside_handshakes(rig: &Rig, rounds: u32, duration: Duration) -> Result<()> {
    let mut workload = paced(Transport::Tls, duration);
    workload.rate = Rate::PerSecond(10_000);
    let (allowed, shard_core) = (Cores::allowed()?, rig.options.cores.first());
    let others = Vec::from_iter(allowed.as_slice().iter().copied().filter(|&core| core != shard_core));
    // A shard takes its core back as soon as it wakes, which a generator that never sleeps cannot do.
    let flood_core = others.iter().copied().find(|&core| core != rig.generator_core).unwrap_or(shard_core);
    println!("The live queue has 10,000 messages a second, over TLS. The flood's clients are on core {flood_core}.");
    let measure = || measure_rounds(rig, &workload, flood_core, rounds).map(|rounds| print(&rounds));

    if !others.is_empty() {
        println!("\nWith the broker's handshake thread where it puts it, on the cores {others:?}:");
        measure()?;
    }
    println!("\nWith all the broker's threads confined to the shard's core, {shard_core}:");
    on_core(shard_core, || Ok(measure()))?
}

fn measure_rounds(rig: &Rig, workload: &Workload, flood_core: usize, count: u32) -> Result<Vec<Round>> {
    let subject = Subject::as_given(rig, workload, Durability::InMemory)?;
    let flood = Flood::new(&subject.broker, flood_core)?;
    let (mut rounds, mut priority) = (Vec::new(), Priority::Idle);
    while rounds.len() < count as usize {
        let calm = Figures::from(subject.run(rig, workload)?);
        let mut clients = Clients::connect_local(&subject.broker, workload, &rig.control)?;
        let (outcome, handshakes_per_second) = flood.during(priority, || rig.run(workload, &mut clients))?;
        let flooded = Figures::from(outcome);
        let (before, beside) = (time(calm.p99), time(flooded.p99));
        print!("p99 {before} alone, and {beside} beside {handshakes_per_second:.0} a second at {priority}");
        if let Some(raised) = priority.raised().filter(|_| handshakes_per_second < HELD_RATE) {
            println!("; the flood was too slow, so this round is left out");
            priority = raised;
        } else {
            println!();
            rounds.push(Round { calm, flooded, handshakes_per_second });
        }
    }
    Ok(rounds)
}

fn print(rounds: &[Round]) {
    let row = |name: &str, side: fn(&Round) -> &Figures| {
        let cell = |pick: fn(&Figures) -> f64| time(median_of(rounds, |round| pick(side(round))));
        [name.to_owned(), cell(|each| each.p50), cell(|each| each.p99), cell(|each| each.lateness_p99)]
    };
    let rows = [row("alone", |round| &round.calm), row("beside handshakes", |round| &round.flooded)];
    println!("\n{}\n", table(["median of the rounds", "p50", "p99", "generator's lateness, p99"], rows));
    let rate = median_of(rounds, |round| round.handshakes_per_second);
    at_least("handshakes a second", rate, HELD_RATE);
    println!("p50 over that alone: {:.2}", median_of(rounds, |round| round.flooded.p50 / round.calm.p50));
    let ratio = median_of(rounds, |round| round.flooded.p99 / round.calm.p99);
    if rate >= HELD_RATE {
        at_most("p99 over that alone", ratio, 2.0);
    } else {
        println!("p99 over that alone: {ratio:.2} (no verdict, since the flood was too slow)");
    }
}
