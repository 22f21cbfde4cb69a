//! Runs as many seeds as asked.

use std::num::NonZeroUsize;
use std::process::ExitCode;

use clap::Parser;

/// Runs the broker under simulated faults, and checks its promises.
#[derive(Parser)]
#[command(after_help = "Example: simulate --seeds 20000")]
struct Arguments {
    /// How many seeds to run
    #[arg(long, default_value_t = 1000)]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// 1 for a lone broker, or the size of the cluster
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=9))]
    members: u8,
    /// Put the load on feeds, with readers that replay, take last values and conflate
    #[arg(long)]
    feeds: bool,
    /// How many to run at once [default: one for each CPU]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Run this seed alone, and print all that happens
    #[arg(long, value_name = "SEED", conflicts_with_all = ["seeds", "first", "threads"])]
    replay: Option<u64>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let (members, has_feeds) = (arguments.members.into(), arguments.feeds);
    if let Some(seed) = arguments.replay {
        let Ok(report) = tickspool_sim::run_seed(tickspool_sim::Scenario { seed, members, has_feeds }, true) else {
            return ExitCode::FAILURE;
        };
        println!("{}seed {seed} passed, with trace {:016x}", report.tally, report.trace_hash);
        return ExitCode::SUCCESS;
    }
    let threads = arguments.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, usize::from);
    let summary = tickspool_sim::run_seeds(
        arguments.first..arguments.first.saturating_add(arguments.seeds),
        members,
        has_feeds,
        threads,
    );
    print!("{}", summary.tally);
    summary.failures.iter().for_each(|failure| println!("{failure}"));
    println!("{} seeds passed, {} failed", summary.passed, summary.failures.len());
    if summary.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
