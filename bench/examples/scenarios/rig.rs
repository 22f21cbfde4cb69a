//! Which broker is measured, on which cores and in which folder. The comparison uses this file too.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tickspool_bench::{Control, Cores, Outcome, ServeOptions, Target, Workload, on_core, run};

#[derive(Clone, clap::Args)]
pub(crate) struct RigArgs {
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
    /// Have the generator spin without ever yielding its core, as trading clients do
    #[arg(long, global = true)]
    never_yield: bool,
    /// One more argument for `tickspool serve`, such as --serve=--poll
    #[arg(long = "serve", global = true, value_name = "FLAG")]
    serve_flags: Vec<OsString>,
}

pub(crate) struct Rig {
    pub(crate) control: Control,
    /// For a broker on one core.
    pub(crate) options: ServeOptions,
    pub(crate) generator_core: usize,
    pub(crate) dir: Option<PathBuf>,
}

impl Rig {
    pub(crate) fn new(
        RigArgs { program, dir, core, generator_core, never_yield, serve_flags }: RigArgs,
    ) -> Result<Self> {
        let beside = std::env::current_exe()?.ancestors().nth(2).context("no build folder")?.join("tickspool");
        let program = program.unwrap_or(beside);
        ensure!(program.is_file(), "there is no {program:?}; run `cargo build --release`, or give --program");
        let allowed = Cores::allowed()?;
        let core = core.unwrap_or(allowed.first());
        let generator_core = generator_core.unwrap_or(allowed.last_except(&[core]));
        allowed.require(&[core, generator_core])?;
        let mut options = ServeOptions::new(program, core.into());
        options.arguments = serve_flags;
        let mut control = Control::default();
        control.never_yields = never_yield;
        // A signal only sets a flag, so that gigabytes of journal are not left behind.
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, control.stop.clone())?;
        }
        Ok(Self { control, options, generator_core, dir })
    }

    /// Where the generator runs, and how.
    pub(crate) fn describe_generator(&self) -> String {
        format!("on core {}{}", self.generator_core, if self.control.never_yields { ", never yielding" } else { "" })
    }

    /// Does `work` on the generator's core.
    pub(crate) fn generate<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_core(self.generator_core, || Ok(work()))?
    }

    /// Runs a workload, which must lose nothing.
    pub(crate) fn run(&self, workload: &Workload, target: &mut (impl Target + Send)) -> Result<Outcome> {
        let outcome = self.generate(|| Ok(run(workload, target, &self.control)?))?;
        ensure!(outcome.faults().is_empty(), "of {} messages, {}", outcome.counts.sent, outcome.faults().join(", "));
        Ok(outcome)
    }
}
