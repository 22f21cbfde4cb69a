//! `tickspool bench`: measures the floors, runs a workload through a broker, and reports.

mod args;
mod delivery;
mod progress;

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use tickspool_bench::{
    Clients, Control, Cores, Error, LocalBroker, LocalCluster, Outcome, Replicas, Report, ServeOptions, Setup,
    Workload, on_core, relay_floor, scratch_folder, synced_write_floor,
};

pub(crate) use self::args::Args;

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    for path in [&args.json, &args.hdr, &args.svg].into_iter().flatten() {
        check_destination(path)?;
    }
    if args.delivery_modes {
        return delivery::run(&args);
    }
    let report = measure(&args)?;
    publish(&args, &report)?;
    let faults = report.failures();
    ensure!(faults.is_empty(), "the run failed: {}", faults.join(", "));
    Ok(())
}

fn measure(args: &Args) -> anyhow::Result<Report> {
    let workload = args.workload()?;
    let allowed = Cores::allowed()?;
    let serve = args.serve_options(&allowed)?;
    let broker_cores = serve.as_ref().map(|serve| serve.cores.clone());
    let taken = broker_cores.as_ref().map_or(&[][..], Cores::as_slice);
    let generator_core = args.generator_core.unwrap_or(allowed.last_except(taken));
    allowed.require(&[generator_core])?;
    let floor_core = broker_cores.as_ref().map_or(allowed.last_except(&[generator_core]), Cores::first);

    let mut control = control_by_signals()?;
    control.never_yields = args.never_yield;
    let bench = Bench { workload: &workload, control: &control, generator_core };
    // Another broker's disk is unknown, unless --dir names it.
    let folder = (serve.is_some() || args.dir.is_some()).then(|| scratch_folder(args.dir.as_deref())).transpose()?;
    let folder = folder.as_ref().map(|folder| folder.path());

    let (mut relay, mut synced_write) = (None, None);
    if !args.no_floors {
        let floor = || relay_floor(&workload, Some(floor_core), &control);
        relay = Some(bench.step("measuring a bare relay", generator_core, floor)?);
        if let Some(folder) = folder.filter(|_| serve.as_ref().is_none_or(|serve| serve.durability.waits_for_disk())) {
            let floor = || synced_write_floor(folder, workload.duration, &control);
            synced_write = Some(bench.step("measuring a synced write", floor_core, floor)?);
        }
    }

    let (mut setup, mut elections) = (Setup::default(), None);
    let (started, outcome) = if let Some((serve, folder)) = serve.as_ref().zip(folder) {
        setup.domain = LocalBroker::DOMAIN.into();
        setup.replicas = Some(args.replicas()).filter(|replicas| replicas.count > 1);
        let (started, outcome);
        (started, outcome, elections) = bench.drive_own_brokers(serve, args.replicas(), folder)?;
        (started, outcome)
    } else {
        setup.domain = args.domain.clone().unwrap_or(format!("local.{}", workload.mode.name()));
        let config = args.running.config()?;
        bench.drive(|| Clients::connect(config, &setup.domain, &workload, &control))?
    };
    setup.never_yields = args.never_yield;
    setup.brokers = args.running.brokers.clone();
    setup.durability = serve.map(|serve| serve.durability);
    (setup.broker_cores, setup.generator_core) = (broker_cores, generator_core);

    let mut report = Report::new(workload, setup, started, outcome);
    (report.relay, report.synced_write, report.elections) = (relay, synced_write, elections);
    Ok(report)
}

/// A signal only sets a flag, so that every way out passes the destructors of the broker and its folder.
fn control_by_signals() -> anyhow::Result<Control> {
    let control = Control::default();
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        signal_hook::flag::register(signal, control.stop.clone()).context("cannot handle signals")?;
    }
    Ok(control)
}

struct Bench<'a> {
    workload: &'a Workload,
    control: &'a Control,
    generator_core: usize,
}

impl Bench<'_> {
    fn step<T: Send>(
        &self,
        what: &'static str,
        core: usize,
        work: impl FnOnce() -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        progress::show(what, None, self.control, || on_core(core, work))
    }

    /// With several replicas, it also counts their elections.
    fn drive_own_brokers(
        &self,
        serve: &ServeOptions,
        replicas: Replicas,
        folder: &Path,
    ) -> Result<(SystemTime, Outcome, Option<u64>), Error> {
        let start = || LocalCluster::start(serve, replicas, folder, self.workload, self.control);
        let mut cluster = progress::show("starting a broker", None, self.control, start)?;
        let before = (replicas.count > 1).then(|| cluster.status(0)).transpose()?;
        let driven = self.drive(|| Clients::connect_cluster(&cluster, self.workload, self.control));
        let (started, outcome) = driven.map_err(|error| cluster.explain(error))?;
        let elections = before.and_then(|before| Some(cluster.status(0).ok()?.elections_since(&before)));
        if outcome.faults().is_empty() {
            cluster.stop()?;
        }
        Ok((started, outcome, elections))
    }

    fn drive(&self, connect: impl FnOnce() -> Result<Clients, Error> + Send) -> Result<(SystemTime, Outcome), Error> {
        let mut clients = self.step("opening queues", self.generator_core, connect)?;
        let (started, length) = (SystemTime::now(), self.workload.warmup + self.workload.duration);
        let run = || on_core(self.generator_core, || tickspool_bench::run(self.workload, &mut clients, self.control));
        let outcome = progress::show("running", Some(length), self.control, run)?;
        // A broker that has stopped answering must not keep the report from the user.
        if outcome.faults().is_empty() {
            clients.close()?;
        }
        Ok((started, outcome))
    }
}

/// Finds a mistyped path before the run, and not after it.
fn check_destination(path: &Path) -> anyhow::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "cannot write {path:?}: there is no folder {folder:?}");
    ensure!(!path.is_dir(), "cannot write {path:?}: it is a folder");
    Ok(())
}

/// Tries every output, so that one failure does not cost the others.
fn publish(args: &Args, report: &Report) -> anyhow::Result<()> {
    let prints_json = args.json.as_deref() == Some(Path::new("-"));
    let colored = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let printed = if prints_json { report.json() } else { report.text(colored) };
    let mut result = io::stdout().write_all(printed.as_bytes()).context("cannot write to standard output");

    let mut log = Vec::new();
    report.write_histogram_log(&mut log)?;
    let json = args.json.as_ref().filter(|_| !prints_json);
    for (path, contents) in
        [(json, report.json().into()), (args.hdr.as_ref(), log), (args.svg.as_ref(), report.svg().into())]
    {
        if let Some(path) = path {
            result = result.and(fs::write(path, contents).with_context(|| format!("cannot write {path:?}")));
        }
    }
    result
}
