//! `tickspool doctor`: looks at the host as the broker would meet it, and changes nothing.

mod certificates;
mod cpus;
mod disk;
mod host;
mod kernel;
mod report;

use std::io::Write;
use std::path::PathBuf;

use anyhow::ensure;

use self::host::Host;
use self::report::Report;
use crate::serve;

/// Check that this host can run the broker, and what would make it faster
///
/// It takes every flag of `serve`. Run it as the broker's user, under the broker's limits. It changes nothing, but for
/// a moment it writes 8 MiB to each data directory's disk and times syncs there. The status is 1 if the broker could
/// not start.
#[derive(clap::Args)]
#[command(
    mut_args = serve::show_only(&["json", "root", "config", "data_dir", "cores", "poll"]),
    after_help = "Examples:
  tickspool doctor --data-dir /mnt/nvme/tickspool --cores 2-5
  tickspool doctor --config /etc/tickspool/tickspool.toml --json"
)]
#[group(skip)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The folder that holds proc and sys, for a container that has the host's mounted elsewhere
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    #[command(flatten)]
    serve: serve::Args,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let (host, config) = (Host::at(args.root), args.serve.into_config()?);
    let shards = cpus::Shards::on(&host, config.cores.iter().copied().collect());
    let mut findings = vec![
        kernel::release(&host),
        kernel::io_uring(&host),
        kernel::memlock(&host),
        kernel::open_files(&host, &config),
    ];
    findings.extend(config.data_dirs.iter().flat_map(|path| disk::check(&host, path)));
    findings.extend(config.tls.iter().flat_map(certificates::check));
    let disk_nodes = config.data_dirs.iter().filter_map(|path| disk::numa_node(&host, path)).collect();
    findings.extend([
        shards.permission(),
        shards.isolation(),
        shards.siblings(),
        shards.governor(),
        shards.idle_states(config.poll),
        shards.interrupts(),
        shards.numa(&disk_nodes),
        kernel::clock_source(&host),
    ]);

    let report = Report(findings);
    writeln!(std::io::stdout(), "{}", if args.json { report.to_json() } else { report.to_text() })?;
    let failed = report.failed_checks();
    ensure!(failed.is_empty(), "the broker cannot start here; see {}", failed.join(", "));
    Ok(())
}
