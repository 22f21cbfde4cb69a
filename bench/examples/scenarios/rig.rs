//! What every scenario needs: brokers on one core, a generator on another, and a way to state a result.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tickspool_bench::{
    Control, Cores, Host, LocalBroker, LocalCluster, Outcome, Replicas, ServeOptions, Target, Workload, on_core, run,
    scratch_folder,
};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// A journal's budget, and how it is taken.
#[derive(Clone, Copy)]
pub(crate) enum Journal {
    AsNeeded(u64),
    Preallocated(u64),
}

impl Journal {
    pub(crate) const DEFAULT: Self = Self::AsNeeded(16 * GIB);
}

#[derive(clap::Args)]
pub(crate) struct Setup {
    /// The broker to measure [default: the `tickspool` that was built beside this program]
    #[arg(long, global = true, value_name = "FILE")]
    program: Option<PathBuf>,
    /// Where to make the temporary folders; it must be on a disk
    #[arg(long, global = true)]
    dir: Option<PathBuf>,
    /// The broker's core [default: the lowest that is allowed]
    #[arg(long, global = true)]
    core: Option<usize>,
    /// The generator's core [default: the highest that is allowed and not the broker's]
    #[arg(long, global = true, value_name = "CORE")]
    generator_core: Option<usize>,
    /// One more argument for `tickspool serve`, such as --serve=--poll
    #[arg(long = "serve", global = true, value_name = "FLAG")]
    serve_flags: Vec<OsString>,
}

pub(crate) struct Rig {
    pub(crate) control: Control,
    options: ServeOptions,
    generator_core: usize,
    dir: Option<PathBuf>,
}

impl Rig {
    pub(crate) fn new(Setup { program, dir, core, generator_core, serve_flags }: Setup) -> Result<Self> {
        let beside = std::env::current_exe()?.ancestors().nth(2).context("no build folder")?.join("tickspool");
        let program = program.unwrap_or(beside);
        ensure!(program.is_file(), "there is no {program:?}; run `cargo build --release`, or give --program");
        let allowed = Cores::allowed()?;
        let core = core.unwrap_or(allowed.first());
        let generator_core = generator_core.unwrap_or(allowed.last_except(&[core]));
        allowed.require(&[core, generator_core])?;
        let mut options = ServeOptions::new(program, core.into());
        options.arguments = serve_flags;
        let control = Control::default();
        // A signal only sets a flag, so that gigabytes of journal are not left behind.
        for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
            signal_hook::flag::register(signal, control.stop.clone())?;
        }
        let Host { cpu, kernel, .. } = Host::detect();
        println!("{cpu}, Linux {kernel}; broker on core {}, generator on core {generator_core}", options.cores);
        println!("128-byte messages at quorum{}\n", if cfg!(debug_assertions) { "; a debug build" } else { "" });
        Ok(Self { control, options, generator_core, dir })
    }

    pub(crate) fn folder(&self) -> Result<TempDir> {
        Ok(scratch_folder(self.dir.as_deref())?)
    }

    /// Starts a broker with a priority domain, on whatever data `folder` holds.
    pub(crate) fn start(&self, folder: &Path, journal: Journal) -> Result<LocalBroker> {
        self.start_with(folder, journal, |_| {})
    }

    /// Likewise, with as many shards as a broker takes by default.
    pub(crate) fn start_on_default_cores(&self, folder: &Path, journal: Journal) -> Result<LocalBroker> {
        let cores = Vec::from_iter(Cores::allowed()?.as_slice().iter().take(4).map(usize::to_string)).join(",");
        println!("this broker has a shard on each of the cores {cores}\n");
        let cores = cores.parse()?;
        self.start_with(folder, journal, |options| options.cores = cores)
    }

    pub(crate) fn start_with(
        &self,
        folder: &Path,
        journal: Journal,
        adjust: impl FnOnce(&mut ServeOptions),
    ) -> Result<LocalBroker> {
        let mut options = self.options.clone();
        adjust(&mut options);
        let (Journal::AsNeeded(bytes) | Journal::Preallocated(bytes)) = journal;
        options.journal_bytes = Some(bytes);
        options.arguments.extend(matches!(journal, Journal::Preallocated(_)).then(|| "--preallocate".into()));
        Ok(LocalBroker::start(&options, folder, &Workload::default(), &self.control)?)
    }

    /// Starts new replicas, all on the broker's core, each with this budget.
    pub(crate) fn start_cluster(&self, folder: &Path, replicas: Replicas, journal_bytes: u64) -> Result<LocalCluster> {
        let mut options = self.options.clone();
        options.journal_bytes = Some(journal_bytes);
        Ok(LocalCluster::start(&options, replicas, folder, &Workload::default(), &self.control)?)
    }

    /// Does `work` on the generator's core.
    pub(crate) fn generate<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_core(self.generator_core, || Ok(work()))?
    }

    /// Runs a workload, which must lose nothing.
    pub(crate) fn run(&self, workload: &Workload, target: &mut (impl Target + Send)) -> Result<Outcome> {
        let outcome = self.generate(|| Ok(run(workload, target, &self.control)?))?;
        ensure!(outcome.faults().is_empty(), "the run failed: {}", outcome.faults().join(", "));
        Ok(outcome)
    }
}

/// A field of `/proc/PID/<file>`, without its unit.
pub(crate) fn process_counter(broker: &LocalBroker, file: &str, field: &str) -> Result<u64> {
    let text = std::fs::read_to_string(format!("/proc/{}/{file}", broker.process_id()))?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next());
    Ok(value.with_context(|| format!("the broker's {file} has no {field}"))?.parse()?)
}

pub(crate) fn resident_mib(broker: &LocalBroker) -> Result<f64> {
    Ok(process_counter(broker, "status", "VmRSS")? as f64 / 1024.0)
}

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub(crate) fn at_most(what: &str, figure: f64, target: f64) {
    println!("{what}: {figure:.2} (target: at most {target}; {})", verdict(figure <= target));
}

pub(crate) fn at_least(what: &str, figure: f64, target: f64) {
    println!("{what}: {figure:.2} (target: at least {target}; {})", verdict(figure >= target));
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}
