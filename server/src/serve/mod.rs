//! `tickspool serve`: runs the broker until a signal stops it.

mod cluster;
mod settings;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tickspool_shard::runtime::Broker;

pub(crate) use self::cluster::node_id;
use self::settings::Settings;

/// Run the broker
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool serve --data-dir /mnt/nvme/tickspool --domains ./domains --cores 2-5")]
pub(crate) struct Args {
    /// A TOML file with any of these settings, such as `data-dir = "/mnt/nvme"`. Flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let from_file = args.config.as_deref().map(Settings::read).transpose()?.unwrap_or_default();
    let config = args.settings.or(from_file).into_config()?;
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    log.with_ansi(false).log_internal_errors(false).init();

    let broker = Broker::start(config)?;
    let (stopper, mut signals) = (broker.stopper(), Signals::new([SIGINT, SIGTERM])?);
    let watch_signals = move || signals.forever().for_each(|_| stopper.stop());
    std::thread::Builder::new().name("signals".to_owned()).spawn(watch_signals).context("cannot start a thread")?;
    // Whoever started us may not be reading, and that is no reason to stop serving.
    let _ = writeln!(std::io::stdout(), "listening on {}", broker.address()?);
    Ok(broker.run()?)
}
