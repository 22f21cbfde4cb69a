//! `tickspool bench --delivery-modes`: the rate of each of the client's delivery modes.

use anyhow::{Context, ensure};
use tickspool_bench::{Cores, DeliveryRates, LocalBroker, Rate, on_core, scratch_folder};

use super::{Args, control_by_signals, output, progress};

pub(super) fn run(args: &Args) -> anyhow::Result<()> {
    let (mut workloads, allowed) = (args.workloads()?, Cores::allowed()?);
    ensure!(workloads.len() == 1, "--delivery-modes needs one size");
    let mut workload = workloads.remove(0);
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

    output::publish(args, &rates.text(), &rates.json(), &[])
}
