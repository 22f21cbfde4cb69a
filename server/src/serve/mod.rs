//! `tickspool serve`: runs the broker until a signal stops it.

mod cluster;
mod log;
mod notify;
mod settings;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tickspool_shard::runtime::{Broker, BrokerConfig};

pub(crate) use self::cluster::node_id;
pub(crate) use self::log::printable;
use self::log::{Format, Log};
use self::notify::notify;
use self::settings::Settings;

/// Run the broker
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool serve --data-dir /mnt/nvme/tickspool --domains ./domains --cores 2-5")]
pub(crate) struct Args {
    /// A TOML file with any of these settings, such as `data-dir = "/mnt/nvme"`. Flags win over it
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

impl Args {
    pub(crate) fn into_config(self) -> anyhow::Result<BrokerConfig> {
        self.into_settings()?.into_config()
    }

    fn into_settings(self) -> anyhow::Result<Settings> {
        Ok(self.settings.or(self.config.as_deref().map(Settings::read).transpose()?.unwrap_or_default()))
    }
}

/// For a command that takes all of [`Args`]: its help lists only the arguments that matter to it.
pub(crate) fn show_only(names: &'static [&str]) -> impl Fn(clap::Arg) -> clap::Arg {
    |argument| {
        let is_shown = names.contains(&argument.get_id().as_str());
        argument.hide(!is_shown)
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let settings = args.into_settings()?;
    let (format, level) = (settings.log_format.unwrap_or_default(), settings.log_level.unwrap_or_default());
    let config = settings.into_config()?;
    let log = Log::start(format, level, config.cores.clone())?;
    let outcome = serve(config);
    if let (Err(error), Format::Json) = (&outcome, format) {
        tracing::error!("FATAL: {error:#}");
    }
    let is_read = log.close();
    // The caller would print the cause: into JSON, or to a reader that will never let it finish.
    if outcome.is_err() && (format == Format::Json || !is_read) {
        std::process::exit(1);
    }
    outcome
}

fn serve(config: BrokerConfig) -> anyhow::Result<()> {
    let broker = Broker::start(config)?;
    let (stopper, mut signals) = (broker.stopper(), Signals::new([SIGINT, SIGTERM])?);
    let address = broker.address()?;
    notify(&format!("READY=1\nSTATUS=listening on {address}"));
    let watch_signals = move || {
        for _ in signals.forever() {
            notify("STOPPING=1");
            stopper.stop();
        }
    };
    std::thread::Builder::new().name("signals".to_owned()).spawn(watch_signals).context("cannot start a thread")?;
    // Whoever started us may not be reading, and that is no reason to stop serving.
    let _ = writeln!(std::io::stdout(), "listening on {address}");
    Ok(broker.run()?)
}
