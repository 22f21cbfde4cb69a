//! `tickspool bench`: measures the floors, runs one workload or a sweep through a broker, and reports.

mod args;
mod delivery;
mod list;
mod output;
mod progress;

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use tickspool_bench::{
    Clients, Control, Cores, Error, LocalBroker, LocalCluster, Outcome, Replicas, Report, ServeOptions, Setup, Sweep,
    Workload, on_core, relay_floor, scratch_folder, synced_write_floor,
};

pub(crate) use self::args::Args;

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    output::check_destinations(&args)?;
    if args.delivery_modes {
        return delivery::run(&args);
    }
    let (workloads, mut control) = (args.workloads()?, control_by_signals()?);
    control.never_yields = args.never_yield;
    let faults = if let [workload] = &workloads[..] {
        let report = measure(&args, workload.clone(), "", &control)?;
        output::publish_run(&args, &report)?;
        report.failures()
    } else {
        sweep(&args, &workloads, &control)?
    };
    ensure!(faults.is_empty(), "the run failed: {}", faults.join(", "));
    Ok(())
}

/// Returns the faults, the first of which ends it. However it ends, the steps that were finished are published.
fn sweep(args: &Args, workloads: &[Workload], control: &Control) -> anyhow::Result<Vec<String>> {
    let (mut steps, mut ending) = (Vec::<Report>::new(), Ok(()));
    for (workload, number) in workloads.iter().zip(1..) {
        let step = format!("step {number} of {}", workloads.len());
        ending = measure(args, workload.clone(), &format!("{step}: "), control).map(|it| steps.push(it)).context(step);
        if ending.is_err() || steps.last().is_some_and(|last| !last.outcome.faults().is_empty()) {
            break;
        }
    }
    let Some(sweep) = Sweep::new(steps) else { return ending.map(|()| Vec::new()) };
    ending.and(output::publish_sweep(args, &sweep)).map(|()| sweep.failures())
}

/// `prefix` begins each line of progress.
fn measure(args: &Args, workload: Workload, prefix: &str, control: &Control) -> anyhow::Result<Report> {
    let config = args.running.config()?;
    let allowed = Cores::allowed()?;
    let serve = args.serve_options(&allowed)?;
    let broker_cores = serve.as_ref().map(|serve| serve.cores.clone());
    let taken = broker_cores.as_ref().map_or(&[][..], Cores::as_slice);
    let generator_core = args.generator_core.unwrap_or(allowed.last_except(taken));
    allowed.require(&[generator_core])?;
    let floor_core = broker_cores.as_ref().map_or(allowed.last_except(&[generator_core]), Cores::first);

    let bench = Bench { workload: &workload, control, generator_core, prefix };
    // Another broker's disk is unknown, unless --dir names it.
    let folder = (serve.is_some() || args.dir.is_some()).then(|| scratch_folder(args.dir.as_deref())).transpose()?;
    let folder = folder.as_ref().map(|folder| folder.path());

    let (mut relay, mut synced_write) = (None, None);
    if !args.no_floors {
        let floor = || relay_floor(&workload, Some(floor_core), control);
        relay = Some(bench.step("measuring a bare relay", generator_core, floor)?);
        if let Some(folder) = folder.filter(|_| serve.as_ref().is_none_or(|serve| serve.durability.waits_for_disk())) {
            let floor = || synced_write_floor(folder, workload.duration, control);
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
        bench.drive(|| Clients::connect(config, &setup.domain, &workload, control))?
    };
    (setup.never_yields, setup.last_values) = (args.never_yield, args.last_values);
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
    prefix: &'a str,
}

impl Bench<'_> {
    fn step<T: Send>(
        &self,
        what: &str,
        core: usize,
        work: impl FnOnce() -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        self.show(what, None, || on_core(core, work))
    }

    fn show<T>(&self, what: &str, expected: Option<Duration>, work: impl FnOnce() -> T) -> T {
        progress::show(&format!("{}{what}", self.prefix), expected, self.control, work)
    }

    /// With several replicas, it also counts their elections.
    fn drive_own_brokers(
        &self,
        serve: &ServeOptions,
        replicas: Replicas,
        folder: &Path,
    ) -> Result<(SystemTime, Outcome, Option<u64>), Error> {
        let start = || LocalCluster::start(serve, replicas, folder, self.workload, self.control);
        let mut cluster = self.show("starting a broker", None, start)?;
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
        let mut outcome = self.show("running", Some(length), run)?;
        if outcome.faults().is_empty() {
            let drain = || clients.drain_filtered_out(self.workload, &mut outcome.counts, self.control);
            self.step("taking what the filter left", self.generator_core, drain)?;
        }
        // A broker that has stopped answering must not keep the report from the user.
        if outcome.faults().is_empty() {
            clients.close()?;
        }
        Ok((started, outcome))
    }
}
