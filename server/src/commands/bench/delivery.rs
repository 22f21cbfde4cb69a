//! `tickspool bench --delivery-modes`: the rate of each of the client's delivery modes.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use tickspool_bench::{Cores, DeliveryRates, LocalBroker, Rate, on_core, scratch_folder};

use super::{Args, control_by_signals, progress};

pub(super) fn run(args: &Args) -> anyhow::Result<()> {
    let (mut workload, allowed) = (args.workload()?, Cores::allowed()?);
    // The journal is sized by this.
    workload.rate = Rate::Max;
    let serve = args.serve_options(&allowed)?.context("--delivery-modes needs a broker of its own")?;
    let core = args.generator_core.unwrap_or(allowed.last_except(serve.cores.as_slice()));
    allowed.require(&[core])?;
    let control = control_by_signals()?;

    let folder = scratch_folder(args.dir.as_deref())?;
    let mut broker = LocalBroker::start(&serve, folder.path(), &workload, &control)?;
    let measure = || DeliveryRates::measure(&broker.client_config(), folder.path(), &workload, &control);
    let rates = progress::show("consuming in each mode", None, &control, || on_core(core, measure));
    let rates = rates.map_err(|error| broker.explain(error))?;
    broker.stop()?;

    let json = args.json.as_deref();
    let printed = if json == Some(Path::new("-")) { rates.json() } else { rates.text() };
    io::stdout().write_all(printed.as_bytes()).context("cannot write to standard output")?;
    let file = json.filter(|&path| path != Path::new("-"));
    file.map_or(Ok(()), |path| std::fs::write(path, rates.json()).with_context(|| format!("cannot write {path:?}")))
}
