//! Measures how a broker's cost, memory and latency change with what it holds and what else it is doing.
//!
//! Each scenario starts real brokers, checks every message that it expects, and prints its figures beside their
//! targets.
//!
//! ```sh
//! cargo build --release
//! cargo run --release --example scenarios -- backlog
//! ```

mod activity;
mod backlog;
mod backlog_clients;
mod brokers;
mod churn;
mod cost;
mod crowd;
mod disturbance;
#[path = "../compare/drivers/mod.rs"]
#[expect(dead_code, reason = "the comparison uses the rest")]
mod drivers;
mod drivers_compared;
mod feeds;
mod history;
mod idle;
mod keyed;
mod many_queues;
mod overload;
mod paced;
mod replication;
mod rig;
#[path = "../compare/rival.rs"]
#[expect(dead_code, reason = "the comparison uses the rest")]
mod rival;
mod runs;
mod shared_memory;
mod tls;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use tickspool_bench::Host;

use self::brokers::MIB;
use self::replication::Fault;
use self::rig::{Rig, RigArgs};

/// Measure a broker at scale. Each scenario prints its figures beside their targets
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    scenario: Scenario,
    #[command(flatten)]
    setup: RigArgs,
}

#[derive(clap::Subcommand)]
enum Scenario {
    /// CPU time for each message with 1,000 queues and with 10,000
    Queues(RoundsOf<1>),
    /// Idle CPU, the time of `queue list` and `domain purge`, and the size of /metrics, with 100,000 queues and a tenth
    ManyQueues {
        /// The larger number
        #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(10..=1_000_000))]
        queues: u32,
        #[command(flatten)]
        size: RoundsOf<3>,
    },
    /// CPU time for each message behind 100,000 that no subscription matches, and behind 1,000,000
    Unmatched(Rounds),
    /// The highest rate of 8 competing workers, with order by key and without it
    OrderByKey {
        /// How often to measure each, in turn
        #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
        rounds: u32,
        /// How many messages each run has
        #[arg(long, default_value_t = 5_000_000, value_parser = clap::value_parser!(u64).range(1..))]
        messages: u64,
    },
    /// CPU time and memory as a domain's deduplication history fills with 5 million keys and a million producers
    History,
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
    /// The highest rate of a stored feed with 10,000 keys, and of a priority queue
    Feed(Rounds),
    /// The rates of a replay from disk and of a snapshot of a million keys, beside Redis's and JetStream's from PATH
    Replay {
        #[command(flatten)]
        rounds: Rounds,
        /// Leave out Redis and JetStream
        #[arg(long)]
        no_rivals: bool,
    },
    /// A live queue's latency while a feed is replayed
    BesideReplay(Length<12>),
    /// A live queue's latency while a snapshot of a million keys is read
    BesideSnapshot(Length<12>),
    /// Memory and restart time with messages that are only retained, one to a batch, and with a tenth as many
    Retained {
        /// The larger number
        #[arg(long, default_value_t = 50_000_000, value_parser = clap::value_parser!(u64).range(100..))]
        messages: u64,
    },
    /// The time to find a time in a feed, beside one read of the disk
    Seek {
        /// How many messages it retains
        #[arg(long, default_value_t = 100_000_000, value_parser = clap::value_parser!(u64).range(100_000..))]
        messages: u64,
    },
    /// CPU time for each message of a feed with 10 listeners that have a symbol each, and with 1,000
    Listeners(Rounds),
    /// The highest rate of one replica, and of three over rings and over TCP; and the latency of those over TCP
    Replicas(RoundsOf<1>),
    /// The pause that a producer sees when the leader of three nodes is killed, frozen or stopped
    Failover {
        /// How often to measure each case
        #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
        rounds: u32,
        /// What happens to the leader, separated by commas
        #[arg(long, value_delimiter = ',', default_value = "killed,frozen,stopped")]
        leader: Vec<Fault>,
    },
    /// Throughput at half the highest rate, while a node of three that has been down catches up
    Rejoin {
        /// How long it is down
        #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..=3600))]
        seconds: u64,
        /// Each node's budget. Once more than that has been written, the node needs a snapshot
        #[arg(long, default_value_t = 16_384, value_parser = clap::value_parser!(u32).range(512..))]
        journal_mib: u32,
        /// The unconsumed messages in another queue, which it lacks too
        #[arg(long, default_value_t = 1_000_000)]
        backlog: u64,
    },
    /// Memory, pushback, elections and recovery of three nodes that are offered 150% of their highest rate, then 50%
    Overload(Length<60>),
    /// Memory, descriptors and a feed's latency while clients connect, open, post and leave
    Churn {
        /// How many clients
        #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u64).range(1..))]
        rounds: u64,
    },
    /// CPU time and disk use of a broker that has 1,000 queues and nothing to do
    Idle(Length<300>),
    /// Many connections and queues, and then oversized input, under a memory cap of 1 GiB
    Crowd {
        /// How many connections, each with a queue of its own
        #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u16).range(1..))]
        connections: u16,
        /// The size of the message that they all post at once
        #[arg(long, default_value_t = 8192, value_parser = clap::value_parser!(u32).range(1..))]
        bytes: u32,
    },
    /// Latency and the highest rates over shared memory and over TCP, beside Aeron IPC's and iceoryx2's round trips
    SharedMemory {
        /// How often to measure each, in turn
        #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
        rounds: u32,
        #[command(flatten)]
        length: Length<1>,
        /// The program that is built from bench/ipc-rivals
        #[arg(long, value_name = "FILE", default_value = "tickspool-ipc-rivals")]
        rivals: PathBuf,
        /// Leave out Aeron and iceoryx2
        #[arg(long, conflicts_with = "rivals")]
        no_rivals: bool,
        /// Leave out the highest rates
        #[arg(long)]
        no_rates: bool,
    },
    /// A live queue's latency over shared memory beside 1,000 idle clients, and the memory for each of them
    IpcCrowd(Rounds),
    /// CPU time of a broker without --poll that has 1, 100 and 1,000 idle clients over shared memory
    IpcIdle(Length<30>),
    /// The highest rates and latency over TLS and over plain TCP, beside those of core NATS from PATH
    Tls {
        #[command(flatten)]
        size: RoundsOf<1>,
        /// Leave out NATS
        #[arg(long)]
        no_rivals: bool,
    },
    /// A live queue's latency beside 500 TLS handshakes a second, and without them
    TlsHandshakes(RoundsOf<2>),
    /// The highest rate of the Tokio handles, from one task and from eight, beside PollClient's
    Tokio {
        #[command(flatten)]
        rounds: Rounds,
        /// How many messages each run has
        #[arg(long, default_value_t = 3_000_000)]
        messages: usize,
    },
    /// The rate at which the Rust client replays a feed of a running broker
    ReplayRate {
        /// The broker's address
        broker: String,
        /// The feed
        uri: String,
    },
}

#[derive(clap::Args)]
struct Rounds {
    /// How often to measure each, in turn
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

#[derive(clap::Args)]
struct Length<const DEFAULT: u64> {
    /// How long to measure
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: Option<u64>,
}

#[derive(clap::Args)]
struct RoundsOf<const SECONDS: u64> {
    #[command(flatten)]
    count: Rounds,
    #[command(flatten)]
    length: Length<SECONDS>,
}

impl<const DEFAULT: u64> Length<DEFAULT> {
    fn duration(&self) -> Duration {
        Duration::from_secs(self.seconds.unwrap_or(DEFAULT))
    }
}

fn main() -> anyhow::Result<()> {
    let Args { scenario, setup } = Args::parse();
    let rig = Rig::new(setup)?;
    let Host { cpu, kernel, .. } = Host::detect();
    println!("{cpu}, Linux {kernel}; broker on core {}, generator {}", rig.options.cores, rig.describe_generator());
    let load = match scenario {
        Scenario::Tls { .. } => "messages of 128 bytes and of 1 KiB",
        Scenario::TlsHandshakes(_) => "128-byte messages in memory",
        Scenario::SharedMemory { .. }
        | Scenario::IpcCrowd(_)
        | Scenario::IpcIdle(_)
        | Scenario::Tokio { .. }
        | Scenario::ReplayRate { .. } => "128-byte messages",
        _ => "128-byte messages at quorum",
    };
    println!("{load}{}\n", if cfg!(debug_assertions) { "; a debug build" } else { "" });
    match scenario {
        Scenario::Queues(size) => cost::queues(&rig, size.count.rounds, size.length.duration()),
        Scenario::ManyQueues { queues, size } => {
            many_queues::measure(&rig, queues as usize, size.count.rounds, size.length.duration())
        }
        Scenario::Unmatched(Rounds { rounds }) => cost::unmatched(&rig, rounds),
        Scenario::OrderByKey { rounds, messages } => keyed::measure(&rig, rounds, messages),
        Scenario::History => history::measure(&rig),
        Scenario::Backlog { messages, queues } => backlog::measure(&rig, messages, queues.into()),
        Scenario::CatchUp(length) => disturbance::catch_up(&rig, length.duration()),
        Scenario::Reclaim(length) => disturbance::reclaim(&rig, length.duration()),
        Scenario::SegmentChanges(length) => disturbance::segment_changes(&rig, length.duration()),
        Scenario::Checkpoint(length) => disturbance::checkpoint(&rig, length.duration()),
        Scenario::Growth(length) => disturbance::growth(&rig, length.duration()),
        Scenario::Feed(Rounds { rounds }) => feeds::posting(&rig, rounds),
        Scenario::Replay { rounds: Rounds { rounds }, no_rivals } => feeds::replay(&rig, rounds, !no_rivals),
        Scenario::BesideReplay(length) => disturbance::replay(&rig, length.duration()),
        Scenario::BesideSnapshot(length) => disturbance::snapshot(&rig, length.duration()),
        Scenario::Retained { messages } => feeds::memory(&rig, messages),
        Scenario::Seek { messages } => feeds::seek(&rig, messages),
        Scenario::Listeners(Rounds { rounds }) => feeds::listeners(&rig, rounds),
        Scenario::Replicas(size) => replication::compare(&rig, size.count.rounds, size.length.duration()),
        Scenario::Failover { rounds, leader } => replication::failover(&rig, rounds, &leader),
        Scenario::Rejoin { seconds, journal_mib, backlog } => {
            replication::rejoin(&rig, Duration::from_secs(seconds), u64::from(journal_mib) * MIB, backlog)
        }
        Scenario::Overload(length) => overload::measure(&rig, length.duration()),
        Scenario::Churn { rounds } => churn::measure(&rig, rounds),
        Scenario::Idle(length) => idle::measure(&rig, length.duration()),
        Scenario::Crowd { connections, bytes } => crowd::measure(&rig, connections.into(), bytes as usize),
        Scenario::SharedMemory { rounds, length, rivals, no_rivals, no_rates } => {
            shared_memory::compare(&rig, rounds, length.duration(), (!no_rivals).then_some(&rivals), !no_rates)
        }
        Scenario::IpcCrowd(Rounds { rounds }) => shared_memory::beside_live_queue(&rig, rounds),
        Scenario::IpcIdle(length) => shared_memory::cpu_time(&rig, length.duration()),
        Scenario::Tls { size, no_rivals } => tls::compare(&rig, size.count.rounds, size.length.duration(), !no_rivals),
        Scenario::Tokio { rounds, messages } => drivers_compared::tokio_beside_polling(&rig, rounds.rounds, messages),
        Scenario::ReplayRate { broker, uri } => drivers_compared::replay_rate(&broker, &uri),
        Scenario::TlsHandshakes(size) => tls::beside_handshakes(&rig, size.count.rounds, size.length.duration()),
    }
}
