//! Starts the scenarios' brokers, reads what they use, and states results.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tempfile::TempDir;
use tickspool_bench::{Cores, LocalBroker, LocalCluster, Replicas, ServeOptions, Workload, scratch_folder};

use crate::rig::Rig;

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

impl Rig {
    pub(crate) fn folder(&self) -> Result<TempDir> {
        Ok(scratch_folder(self.dir.as_deref())?)
    }

    /// Sleeps, but not through an interruption.
    pub(crate) fn rest(&self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.control.check()?;
            std::thread::sleep(left.min(Duration::from_millis(100)));
        }
        Ok(())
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

pub(crate) fn median_of<T>(rounds: &[T], figure: impl Fn(&T) -> f64) -> f64 {
    median(rounds.iter().map(figure).collect())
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
