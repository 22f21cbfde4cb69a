//! `tickspool serve`: runs the broker until a signal stops it.

mod access;
mod cluster;
mod log;
mod notify;
mod settings;
mod signals;
mod values;

use std::io::Write;
use std::path::PathBuf;

use tickspool_core::{Code, Notice};
use tickspool_node::BrokerConfig;
use tickspool_node::runtime::{Broker, LogSink};

pub(crate) use self::access::AccessMissing;
pub(crate) use self::cluster::node_id;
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

    /// Whether no flag at all was given.
    pub(crate) fn is_empty(&self) -> bool {
        self.config.is_none() && self.settings == Settings::default()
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
    let outcome = serve(config, &log.sink());
    if let (Err(error), Format::Json) = (&outcome, format) {
        log.sink()(Notice::alarm(Code::Fatal, format!("{error:#}")));
    }
    let is_read = log.close();
    // The caller would print the cause: into JSON, or to a reader that will never let it finish.
    if outcome.is_err() && (format == Format::Json || !is_read) {
        std::process::exit(1);
    }
    outcome
}

fn serve(config: BrokerConfig, log: &LogSink) -> anyhow::Result<()> {
    let stopper = signals::watch(config.cores.clone(), log.clone())?;
    let broker = Broker::start(config, log.clone())?;
    stopper.get_or_init(|| broker.stopper());
    let address = broker.address();
    notify(&format!("READY=1\nSTATUS=listening on {address}"), log);
    // Whoever started us may not be reading, and that is no reason to stop serving.
    let _ = writeln!(std::io::stdout(), "listening on {address}");
    Ok(broker.run()?)
}
