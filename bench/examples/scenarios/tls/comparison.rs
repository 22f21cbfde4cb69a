//! TLS beside plain TCP, for Tickspool and for core NATS.
//!
//! Each ratio is that of two runs in a row, so that a change in the machine's speed touches both of its sides.

use std::time::Duration;

use anyhow::{Context, Result};
use tickspool_bench::units::{grouped, table, time};
use tickspool_bench::{Certificates, Durability, Mode, Outcome, Rate, Transport, Workload, on_core};
use tickspool_transport::Security;

use crate::brokers::{at_least, at_most, median, median_of};
use crate::drivers::{CoreNats, Driven};
use crate::rig::Rig;
use crate::rival::RivalServer;
use crate::runs::{Subject, paced};

const SIZES: [usize; 2] = [128, 1024];
const MODERATE_RATE: Rate = Rate::PerSecond(10_000);

/// A figure that is measured over both transports.
#[derive(Clone, Copy, PartialEq)]
enum Case {
    NatsRate,
    BroadcastRate,
    InMemoryRate,
    SyncedRate,
    Latency,
}

#[derive(Clone, Copy)]
struct Pair {
    tcp: f64,
    tls: f64,
}

/// One case at one size, with the pair of each round.
struct Series {
    case: Case,
    size: usize,
    pairs: Vec<Pair>,
}

pub(crate) fn compare(rig: &Rig, rounds: u32, duration: Duration, has_rivals: bool) -> Result<()> {
    let mut all = Vec::new();
    for size in SIZES {
        let cases = Case::ALL.into_iter().filter(|&case| has_rivals || case != Case::NatsRate);
        all.extend(cases.map(|case| Series { case, size, pairs: Vec::new() }));
    }
    for round in 1..=rounds {
        for series in &mut all {
            // Every thread of a server inherits this core.
            let measure = || Ok(series.measure_pair(rig, duration, round % 2 == 0));
            on_core(rig.options.cores.first(), measure)?
                .with_context(|| format!("cannot measure {}", series.name()))?;
        }
        let ratios = all.iter().filter_map(|series| series.pairs.last()).map(|pair| format!("{:.2}", pair.ratio()));
        println!("round {round}, the ratios in the table's order: {}", Vec::from_iter(ratios).join(" "));
    }
    print(&all);
    Ok(())
}

impl Case {
    const ALL: [Self; 5] = [Self::NatsRate, Self::BroadcastRate, Self::InMemoryRate, Self::SyncedRate, Self::Latency];

    fn name(self) -> &'static str {
        match self {
            Self::NatsRate => "core NATS",
            Self::BroadcastRate => "broadcast",
            Self::InMemoryRate => "confirmed, in memory",
            Self::SyncedRate => "confirmed, synced",
            Self::Latency => "p50 in memory",
        }
    }

    fn measure(self, rig: &Rig, mut workload: Workload) -> Result<f64> {
        let is_broadcast = matches!(self, Self::NatsRate | Self::BroadcastRate);
        workload.mode = if is_broadcast { Mode::Broadcast } else { Mode::Priority };
        workload.rate = if self == Self::Latency { MODERATE_RATE } else { Rate::Max };
        let run = |durability| Subject::as_given(rig, &workload, durability)?.run(rig, &workload);
        Ok(match self {
            Self::NatsRate => run_nats(rig, &workload)?.messages_per_second,
            Self::BroadcastRate | Self::InMemoryRate => run(Durability::InMemory)?.messages_per_second,
            Self::SyncedRate => run(Durability::Quorum)?.messages_per_second,
            Self::Latency => run(Durability::InMemory)?.delivery.percentile_ns(50.0),
        })
    }
}

impl Pair {
    fn ratio(&self) -> f64 {
        self.tls / self.tcp
    }
}

impl Series {
    fn name(&self) -> String {
        format!("{} bytes, {}", grouped(self.size as u64), self.case.name())
    }

    fn measure_pair(&mut self, rig: &Rig, duration: Duration, is_tls_first: bool) -> Result<()> {
        let measure = |transport| {
            let mut workload = paced(transport, duration);
            workload.size = self.size;
            self.case.measure(rig, workload)
        };
        let pair = if is_tls_first {
            Pair { tls: measure(Transport::Tls)?, tcp: measure(Transport::Tcp)? }
        } else {
            Pair { tcp: measure(Transport::Tcp)?, tls: measure(Transport::Tls)? }
        };
        self.pairs.push(pair);
        Ok(())
    }

    fn ratio(&self) -> f64 {
        median_of(&self.pairs, Pair::ratio)
    }

    fn row(&self) -> [String; 4] {
        let cell = |pick: fn(&Pair) -> f64| {
            let figure = median_of(&self.pairs, pick);
            if self.case == Case::Latency { time(figure) } else { grouped(figure as u64) }
        };
        [self.name(), cell(|pair| pair.tcp), cell(|pair| pair.tls), format!("{:.2}", self.ratio())]
    }
}

fn run_nats(rig: &Rig, workload: &Workload) -> Result<Outcome> {
    let folder = rig.folder()?;
    let certificates =
        (workload.transport == Transport::Tls).then(|| Certificates::create(folder.path())).transpose()?;
    let server = RivalServer::core_nats(folder.path(), certificates.as_ref())
        .context("nats-server must be on PATH, unless --no-rivals is given")?;
    let security = certificates.map(|files| Security { ca_file: Some(files.authority), ..Security::default() });
    let drive = || {
        let driver = Box::new(CoreNats::connect(server.address, security.as_ref(), workload)?);
        rig.run(workload, &mut Driven { driver, process: Some(server.process_id()) })
    };
    drive().with_context(|| server.last_log_line())
}

fn print(all: &[Series]) {
    println!("\n{}\n", table(["median of the rounds", "TCP", "TLS", "TLS over TCP"], all.iter().map(Series::row)));
    println!("Rates are the highest, in messages a second. The p50 is from post to delivery, at 10,000 a second.\n");
    for series in all {
        let what = format!("{}: TLS over TCP", series.name());
        match series.case {
            Case::NatsRate => {}
            Case::Latency => at_most(&what, series.ratio(), 1.3),
            _ => at_least(&what, series.ratio(), 0.75),
        }
    }
    let of_case = |case| all.iter().filter(move |series| series.case == case);
    for (ours, nats) in of_case(Case::BroadcastRate).zip(of_case(Case::NatsRate)) {
        let ratios = ours.pairs.iter().zip(&nats.pairs).map(|(ours, nats)| ours.tls / nats.tls);
        println!("{}: the rate over core NATS's, both with TLS: {:.2}", ours.name(), median(ratios.collect()));
    }
}
