//! Measures how a broker's cost, memory and latency change with what it holds and what else it is doing.
//!
//! Each scenario starts real brokers, checks every message that it expects, and prints its figures beside their targets.
//!
//! ```sh
//! cargo build --release
//! cargo run --release --example scenarios -- backlog
//! ```

mod activity;
mod backlog;
mod cost;
mod disturbance;
mod feed;
mod rig;

use std::time::Duration;

use clap::Parser;

use self::rig::{Rig, Setup};

/// Measure a broker at scale. Each scenario prints its figures beside their targets
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    scenario: Scenario,
    #[command(flatten)]
    setup: Setup,
}

#[derive(clap::Subcommand)]
enum Scenario {
    /// CPU time for each message with 1,000 queues and with 10,000
    Queues {
        /// How often to measure each, in turn
        #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
        rounds: u32,
    },
    /// CPU time for each message behind 100,000 that no subscription matches, and behind 1,000,000
    Unmatched {
        /// How often to measure each, in turn
        #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
        rounds: u32,
    },
    /// Memory, restart time and drain rate of a backlog, and of one a tenth as long
    Backlog {
        /// The longer backlog
        #[arg(long, default_value_t = 20_000_000, value_parser = clap::value_parser!(u64).range(100..))]
        messages: u64,
        /// Post to this many queues in turn. With more than one, each message is a batch of its own
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
        queues: u16,
    },
    /// A live queue's latency while another consumer works through 10 million messages
    CatchUp(Length<12>),
    /// A live queue's latency while a small journal is reclaimed over and over
    Reclaim(Length<100>),
    /// A live queue's latency at segment changes, while something else writes to the volume
    SegmentChanges(Length<60>),
    /// A live queue's latency during checkpoints of 10 million messages
    Checkpoint(Length<60>),
    /// A live queue's latency while a new journal prepares its segments
    Growth(Length<15>),
}

#[derive(clap::Args)]
struct Length<const DEFAULT: u64> {
    /// How long to measure
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: Option<u64>,
}

impl<const DEFAULT: u64> Length<DEFAULT> {
    fn duration(&self) -> Duration {
        Duration::from_secs(self.seconds.unwrap_or(DEFAULT))
    }
}

fn main() -> anyhow::Result<()> {
    let Args { scenario, setup } = Args::parse();
    let rig = Rig::new(setup)?;
    match scenario {
        Scenario::Queues { rounds } => cost::queues(&rig, rounds),
        Scenario::Unmatched { rounds } => cost::unmatched(&rig, rounds),
        Scenario::Backlog { messages, queues } => backlog::measure(&rig, messages, queues.into()),
        Scenario::CatchUp(length) => disturbance::catch_up(&rig, length.duration()),
        Scenario::Reclaim(length) => disturbance::reclaim(&rig, length.duration()),
        Scenario::SegmentChanges(length) => disturbance::segment_changes(&rig, length.duration()),
        Scenario::Checkpoint(length) => disturbance::checkpoint(&rig, length.duration()),
        Scenario::Growth(length) => disturbance::growth(&rig, length.duration()),
    }
}
