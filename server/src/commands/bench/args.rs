//! The flags of `tickspool bench`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use humantime::parse_duration;
use tickspool_bench::{Cores, Durability, Link, Mode, PropertyPlan, Rate, Replicas, ServeOptions, Transport, Workload};
use tickspool_core::Expression;

use super::list::List;
use crate::broker_address::BrokerAddress;
use crate::commands::property::Property;
use crate::commands::{Algorithm, subscription};

const LOAD: &str = "Load";
const CONTENT: &str = "Properties and filters";
const OWN: &str = "A broker of its own";
const RUNNING: &str = "A running broker";
const RESULTS: &str = "Results";

/// Measure latency and throughput under an open-loop load
///
/// Messages are sent on a fixed schedule and timed from when they were due. Without --broker, it starts a broker of its
/// own in a temporary folder. The run fails unless the rate is held, and every message is ACKed, and delivered
/// once and in order. Lists of sizes and rates make a sweep, with a run for each pair.
#[derive(Debug, clap::Args)]
#[command(mut_args = fit_broker_flag, after_help = "Examples:
  tickspool bench
  tickspool bench --rate max --size 1KiB --durability disk --json run.json --svg run.svg
  tickspool bench --size 64,1KiB --rate 10k,100k,1M --svg sweep.svg
  tickspool bench --duration 1m --timeline spikes.svg --hdr run.hlog
  tickspool bench --mode broadcast --keys 1000 --subscription 'sym in (\"K1\", \"K2\")'
  tickspool bench --transport tls --rate max
  tickspool bench --transport ipc --durability in-memory --rate 100k -- --poll
  tickspool bench --broker 127.0.0.1:30114 --mode broadcast --consumers 10 --rate 50k")]
pub(crate) struct Args {
    /// Messages a second from all producers, such as 50k or 1.5M; or `max` for the highest rate. A list, such as 10k,100k,max, makes a sweep
    #[arg(long, default_value = "10k", help_heading = LOAD)]
    rate: List<Rate>,

    /// The size of each payload, from 16 bytes. A list, such as 64,1KiB, makes a sweep
    #[arg(long, value_name = "BYTES", default_value = "128", help_heading = LOAD)]
    size: List<ByteSize>,

    /// How long to measure
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = time, help_heading = LOAD)]
    duration: Duration,

    /// How long to send before measuring
    #[arg(long, alias = "warm-up", value_name = "TIME", default_value = "1s", value_parser = time, help_heading = LOAD)]
    warmup: Duration,

    /// How messages reach consumers
    #[arg(long, default_value = "priority", help_heading = LOAD)]
    mode: Mode,

    /// What carries messages to and from the broker [default: that of --broker, or else tcp]
    #[arg(long, help_heading = LOAD)]
    transport: Option<Transport>,

    /// The number of queues, which take messages in turn
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = LOAD)]
    queues: usize,

    /// The number of connections that post
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = LOAD)]
    producers: usize,

    /// The number of connections that receive; in fanout mode, for each app
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = LOAD)]
    consumers: usize,

    /// The apps in fanout mode [default: a,b,c]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = LOAD)]
    apps: Option<Vec<String>>,

    /// With `--rate max`, the most messages that await an ACK or a delivery [default: 8192, or as many as fit 8 MiB]
    #[arg(long, value_name = "N", help_heading = LOAD)]
    in_flight: Option<usize>,

    /// Compress payloads of 1 KiB or more
    #[arg(long, value_name = "ALGORITHM", default_value = "none", help_heading = LOAD)]
    compression: Algorithm,

    /// The generator's core [default: the highest that is allowed and not the broker's]
    #[arg(long, value_name = "CORE", help_heading = LOAD)]
    pub(super) generator_core: Option<usize>,

    /// Spin without ever yielding the generator's core, as trading clients do
    #[arg(long, help_heading = LOAD)]
    pub(super) never_yield: bool,

    /// How long the broker may answer nothing before the run fails
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time, help_heading = LOAD)]
    timeout: Duration,

    /// A property for every message, as for `post`; repeat it for more. A name that is repeated takes its values in turn
    #[arg(long = "property", value_name = "NAME=VALUE", help_heading = CONTENT)]
    properties: Vec<Property>,

    /// Give each message one of this many keys, which are the strings K0, K1 and so on
    #[arg(long, value_name = "N", help_heading = CONTENT)]
    keys: Option<usize>,

    /// The property that holds the key
    #[arg(long, value_name = "NAME", default_value = "sym", requires = "keys", help_heading = CONTENT)]
    key_property: String,

    /// Give each message a deduplication key of its own
    #[arg(long, help_heading = CONTENT)]
    deduplication_keys: bool,

    /// Have every consumer read through this filter, or that in @FILE
    #[arg(long, value_name = "EXPRESSION", value_parser = subscription::parse, help_heading = CONTENT)]
    subscription: Option<String>,

    /// Report how fast one consumer works through a backlog in each delivery mode, for up to --duration each
    #[arg(long, help_heading = OWN, conflicts_with_all = [
        "brokers", "durability", "rate", "mode", "queues", "producers", "consumers", "compression", "hdr", "svg", "replicas",
        "never_yield", "timeline", "properties", "keys", "deduplication_keys", "subscription",
    ])]
    pub(super) delivery_modes: bool,

    /// What ACKs and deliveries wait for [default: quorum; in broadcast mode, in-memory]
    #[arg(long, value_name = "LEVEL", conflicts_with = "brokers", help_heading = OWN)]
    durability: Option<Durability>,

    /// Have the domain keep the newest message of each key
    #[arg(long, requires = "keys", conflicts_with = "brokers", help_heading = OWN)]
    pub(super) last_values: bool,

    /// The broker's cores, such as 2,3 or 2-5 [default: the lowest that is allowed]
    #[arg(long, conflicts_with = "brokers", help_heading = OWN)]
    cores: Option<Cores>,

    /// The number of replicas, which share those cores and the disk
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=9), conflicts_with = "brokers", help_heading = OWN)]
    replicas: Option<u8>,

    /// How the replicas reach each other [default: rings]
    #[arg(long, requires = "replicas", help_heading = OWN)]
    link: Option<Link>,

    /// Where to make the temporary folder; it must be on a disk [default: $TMPDIR, /tmp, /var/tmp or .]
    #[arg(long, help_heading = OWN)]
    pub(super) dir: Option<PathBuf>,

    /// The broker's disk budget [default: enough for the whole run]
    #[arg(long, value_name = "BYTES", conflicts_with = "brokers", help_heading = OWN)]
    journal_bytes: Option<ByteSize>,

    /// More flags for `tickspool serve`, such as --preallocate
    #[arg(last = true, value_name = "SERVE FLAGS", conflicts_with = "brokers", help_heading = OWN)]
    serve_flags: Vec<OsString>,

    #[command(flatten)]
    pub(super) running: BrokerAddress,

    /// A domain of that broker, in the chosen mode [default: local.priority, local.fanout or local.broadcast]
    #[arg(long, requires = "brokers", help_heading = RUNNING)]
    pub(super) domain: Option<String>,

    /// Skip measuring the bare relay and the synced write
    #[arg(long, help_heading = RESULTS)]
    pub(super) no_floors: bool,

    /// Write the results as JSON; `-` prints them in place of the text
    #[arg(long, value_name = "FILE", help_heading = RESULTS)]
    pub(super) json: Option<PathBuf>,

    /// Write an HdrHistogram log, with an interval for each second
    #[arg(long, value_name = "FILE", help_heading = RESULTS)]
    pub(super) hdr: Option<PathBuf>,

    /// Write an SVG plot of latency by percentile, or of the sweep
    #[arg(long, value_name = "FILE", help_heading = RESULTS)]
    pub(super) svg: Option<PathBuf>,

    /// Write an SVG plot of latency over time
    #[arg(long, value_name = "FILE", help_heading = RESULTS)]
    pub(super) timeline: Option<PathBuf>,
}

impl Args {
    /// A workload for each size at each rate. All are checked before any is run.
    pub(super) fn workloads(&self) -> anyhow::Result<Vec<Workload>> {
        let (shared, mut workloads) = (self.shared_workload()?, Vec::new());
        for size in &self.size.0 {
            for &rate in &self.rate.0 {
                let mut workload = shared.clone();
                (workload.size, workload.rate) = (size.as_u64().try_into()?, rate);
                workload.in_flight_max = self.in_flight.filter(|_| rate == Rate::Max);
                workload.topology()?;
                workloads.push(workload);
            }
        }
        ensure!(workloads.len() == 1 || self.timeline.is_none(), "--timeline needs one size and one rate");
        Ok(workloads)
    }

    fn shared_workload(&self) -> anyhow::Result<Workload> {
        ensure!(self.apps.is_none() || self.mode == Mode::Fanout, "--apps needs --mode fanout");
        ensure!(self.in_flight.is_none() || self.rate.0.contains(&Rate::Max), "--in-flight needs --rate max");
        let mut workload = Workload::default();
        workload.mode = self.mode;
        workload.transport = self.transport()?;
        workload.warmup = self.warmup;
        workload.duration = self.duration;
        workload.queues = self.queues;
        workload.producers = self.producers;
        workload.consumers = self.consumers;
        workload.apps = self.apps.clone().unwrap_or(workload.apps);
        workload.properties = Arc::new(self.property_plan()?);
        workload.has_deduplication_keys = self.deduplication_keys;
        workload.compression = self.compression.into();
        workload.timeout = self.timeout;
        Ok(workload)
    }

    fn property_plan(&self) -> anyhow::Result<PropertyPlan> {
        // The values are sent until the process ends, so they are never freed.
        let given = Vec::from_iter(self.properties.clone().leak().iter().map(Property::as_pair));
        let plan = PropertyPlan::new(self.keys.map(|count| (&*self.key_property, count)), &given)?;
        let Some(text) = &self.subscription else { return Ok(plan) };
        ensure!(!text.trim().is_empty(), "the subscription is empty; to take every message, leave out --subscription");
        let expression = Expression::compile(text).context("the subscription is not valid")?;
        Ok(plan.filtered(text, |properties| expression.matches(properties))?)
    }

    fn transport(&self) -> anyhow::Result<Transport> {
        let mut named =
            self.transport.into_iter().chain(self.running.brokers.iter().map(|address| Transport::of_address(address)));
        let transport = named.next().unwrap_or(Transport::Tcp);
        ensure!(
            named.all(|other| other == transport),
            "a run has one transport: give every --broker as ipc:PATH for --transport ipc, as tls://HOST:PORT \
             for tls, or as HOST:PORT for tcp"
        );
        Ok(transport)
    }

    pub(super) fn replicas(&self) -> Replicas {
        Replicas { count: self.replicas.unwrap_or(1), link: self.link.unwrap_or(Link::Rings) }
    }

    /// How to start a broker, unless one is running.
    pub(super) fn serve_options(&self, allowed: &Cores) -> anyhow::Result<Option<ServeOptions>> {
        if !self.running.brokers.is_empty() {
            return Ok(None);
        }
        let spare = allowed.as_slice().iter().copied().find(|&core| Some(core) != self.generator_core);
        let cores = self.cores.clone().unwrap_or(spare.unwrap_or(allowed.first()).into());
        allowed.require(cores.as_slice())?;
        let mut options = ServeOptions::new(std::env::current_exe()?, cores);
        let is_broadcast = self.mode == Mode::Broadcast;
        options.durability =
            self.durability.unwrap_or(if is_broadcast { Durability::InMemory } else { Durability::Quorum });
        ensure!(
            !is_broadcast || options.durability == Durability::InMemory,
            "broadcast messages are never stored; leave out --durability"
        );
        options.keeps_last_values = self.last_values;
        options.journal_bytes = self.journal_bytes.map(|bytes| bytes.as_u64());
        options.arguments = self.serve_flags.clone();
        Ok(Some(options))
    }
}

/// Here the flags of [`BrokerAddress`], which are the only global ones, have no default broker to apply to.
fn fit_broker_flag(flag: clap::Arg) -> clap::Arg {
    if flag.get_id() == "brokers" {
        flag.help_heading(RUNNING).value_name("ADDRESS").help(
            "A Tickspool or BlazingMQ broker, as HOST:PORT, tls://HOST:PORT or ipc:PATH; repeat it to name several, \
             which are tried in turn",
        )
    } else if flag.is_global_set() {
        flag.help_heading(RUNNING).requires("brokers")
    } else {
        flag
    }
}

/// A time with a unit, or a bare number of seconds.
fn time(text: &str) -> Result<Duration, humantime::DurationError> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.map_or_else(|| parse_duration(text), Ok)
}
