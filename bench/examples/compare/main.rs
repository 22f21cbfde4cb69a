//! Runs the same workloads on Tickspool, Redis Streams, JetStream and core NATS, and writes tables and plots.
//!
//! It takes `redis-server` and `nats-server` from `PATH`, and starts every server itself, on loopback.
//!
//! ```sh
//! cargo build --release
//! cargo run --release --example compare
//! ```

mod drivers;
mod plan;
mod plots;
mod results;
#[path = "../scenarios/rig.rs"]
mod rig;
mod rival;
mod runner;
mod system;
mod tables;
mod usage;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use tickspool_bench::{Host, Rate, ServeOptions};

use self::plan::{Case, Kind, Name, Plan};
use self::results::{Results, Series};
use self::rig::{Rig, RigArgs};
use self::runner::Runner;
use self::tables::Conditions;

/// The steps of a sweep, in thousands of messages a second.
const SWEEP_RATES: [u64; 9] = [10, 50, 100, 200, 500, 1000, 2000, 5000, 10_000];

/// Compare Tickspool with Redis Streams, JetStream and core NATS, in interleaved rounds on this machine
#[derive(Parser)]
struct Args {
    /// The workloads to run, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', value_name = "WORKLOADS")]
    only: Vec<Name>,
    /// How often to measure each case. Figures are the medians
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// How long each run measures, after a warm-up a quarter as long. A step of a sweep takes a third of it
    #[arg(long, default_value = "1", value_parser = parse_seconds)]
    seconds: Duration,
    /// Leave out Redis and NATS, and the targets that need them
    #[arg(long, alias = "no-peers")]
    no_rivals: bool,
    /// The folder for results.md, rounds.json and the plots
    #[arg(long, default_value = "target/compare", value_name = "DIR")]
    output: PathBuf,
    /// The broker's disk budget at `quorum`, in MiB
    #[arg(long, default_value_t = 16 << 10, value_name = "N")]
    journal_mib: u32,
    #[command(flatten)]
    rig: RigArgs,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give 0.1 to 600 seconds")
}

fn main() -> Result<()> {
    let args = Args::parse();
    let names = if args.only.is_empty() { Name::value_variants() } else { &args.only };
    let mut plans: Vec<_> = names.iter().map(|&name| Plan::of(name, args.seconds)).collect();
    if args.no_rivals {
        plans.iter_mut().for_each(|plan| plan.cases.retain(|case| case.system.rival().is_none()));
    }
    let runner = Runner { rig: Rig::new(args.rig.clone())?, journal_bytes: u64::from(args.journal_mib) << 20 };
    ensure!(
        runner.server_core() != runner.rig.generator_core,
        "the servers and the generator each need their own core"
    );
    let conditions = describe(&args, &runner, &plans)?;
    fs::create_dir_all(&args.output).with_context(|| format!("cannot make {:?}", args.output))?;
    let save = |name: &str, contents: String| {
        let path = args.output.join(name);
        fs::write(&path, contents).with_context(|| format!("cannot write {path:?}"))
    };
    print!("{}", tables::markdown(&conditions, &[]));

    // The files are written after each workload, so that an interruption loses only the last.
    let (mut all, began) = (Vec::new(), Instant::now());
    for (name, Plan { title, kind, cases, goals, .. }) in names.iter().zip(plans) {
        let name = name.to_possible_value().expect("no workload is hidden").get_name().to_owned();
        let measure = if kind == Kind::Sweep { sweep } else { interleave };
        let results = Results { name, title, kind, series: measure(&runner, cases, args.rounds.into())?, goals };
        print!("{}", tables::details(&results));
        if let Some(plot) = plots::plot(&conditions, &results) {
            save(&format!("{}.svg", results.name), plot)?;
        }
        all.push(results);
        save("results.md", tables::markdown(&conditions, &all))?;
        save("rounds.json", tables::json(&conditions, &all))?;
    }
    println!("{}\nThat took {:.0?}. The results are in {:?}.", tables::targets(&all), began.elapsed(), args.output);
    Ok(())
}

/// Runs each program that is needed, so a missing one is found before anything is measured.
fn describe(args: &Args, runner: &Runner, plans: &[Plan]) -> Result<Conditions> {
    let ServeOptions { program, arguments, .. } = &runner.rig.options;
    let mut ours = rival::version(program).with_context(|| format!("cannot run {program:?}"))?;
    ours.extend(arguments.iter().map(|flag| format!(" {}", flag.display())));
    let mut programs = vec![ours];
    for name in BTreeSet::from_iter(plans.iter().flat_map(|plan| &plan.cases).filter_map(|case| case.system.rival())) {
        let advice =
            || format!("cannot run {name} from PATH; see docs/comparison.md to install it, or give --no-rivals");
        programs.push(rival::version(Path::new(name)).with_context(advice)?);
    }
    let Host { cpu, cores, kernel, .. } = Host::detect();
    let build = if cfg!(debug_assertions) { "; a debug build" } else { "" };
    Ok(Conditions {
        machine: format!("{cpu}, {cores} cores, Linux {kernel}; loopback TCP{build}"),
        programs: programs.join("; "),
        method: format!(
            "Medians of {} interleaved rounds of {:?}; servers on core {}, the generator {}; a journal of {} MiB",
            args.rounds,
            args.seconds,
            runner.server_core(),
            runner.rig.describe_generator(),
            args.journal_mib
        ),
    })
}

/// Measures every case once in each round. Each round starts one case further on, so that none always comes first.
fn interleave(runner: &Runner, cases: Vec<Case>, rounds: usize) -> Result<Vec<Series>> {
    let mut all: Vec<_> = cases.into_iter().map(|case| Series { case, rounds: Vec::new() }).collect();
    for round in 0..rounds {
        for index in (0..all.len()).cycle().skip(round).take(all.len()) {
            let series = &mut all[index];
            series.rounds.push(runner.measure(&series.case)?);
        }
    }
    Ok(all)
}

/// Interleaves the cases at each rate, and drops those that saturate. It returns all the steps of one case together.
fn sweep(runner: &Runner, mut cases: Vec<Case>, rounds: usize) -> Result<Vec<Series>> {
    let order: Vec<_> = cases.iter().map(|case| case.system).collect();
    let mut all = Vec::new();
    for thousands in SWEEP_RATES {
        cases.iter_mut().for_each(|case| case.workload.rate = Rate::PerSecond(1000 * thousands));
        let step = interleave(runner, cases, rounds)?;
        cases = step.iter().filter(|series| !series.is_saturated()).map(|series| series.case.clone()).collect();
        all.extend(step);
    }
    all.sort_by_key(|series| order.iter().position(|&system| system == series.case.system));
    Ok(all)
}
