//! How `post` and `consume` find their broker, and how long they wait for one that has gone.

use std::time::{Duration, Instant};

use anyhow::bail;
use tickspool_client::{Config, Event};

use super::system::warn;
use crate::admin::password::Login;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// The broker; repeat it to name several, which take over from one that fails [default: $BMQ_BROKER_URI, or localhost:30114]
    #[arg(long = "broker", value_name = "HOST:PORT")]
    brokers: Vec<String>,

    #[command(flatten)]
    login: Login,

    /// How long to keep trying after the connection is lost
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = humantime::parse_duration)]
    reconnect_for: Duration,
}

impl Args {
    pub(super) fn config(&self) -> anyhow::Result<Config> {
        let config = if self.brokers.is_empty() { Config::from_env() } else { Config::with_brokers(&self.brokers) };
        Ok(self
            .login
            .credentials()?
            .into_iter()
            .fold(config, |config, (user, password)| config.credentials(user, password)))
    }

    pub(super) fn watch(&self) -> Watch {
        Watch { patience: self.reconnect_for, lost: None }
    }
}

/// Follows a client's events, and tells the user of those that matter.
pub(super) struct Watch {
    patience: Duration,
    lost: Option<(Instant, String)>,
}

impl Watch {
    /// Takes every event. It fails once the queue is lost, or the broker has been away for too long.
    pub(super) fn follow(&mut self, mut next_event: impl FnMut() -> Option<Event>) -> anyhow::Result<()> {
        while let Some(event) = next_event() {
            match event {
                Event::ConnectionLost { cause } if self.lost.is_none() => {
                    warn(format_args!("lost the connection to {cause}; reconnecting"));
                    self.lost = Some((Instant::now(), cause));
                }
                // A cluster that answers and has no leader is still there, and the client goes round until it has one.
                Event::Reconnected => self.lost.iter_mut().for_each(|(since, _)| *since = Instant::now()),
                Event::StateRestored => {
                    self.lost = None;
                    warn("reconnected");
                }
                Event::QueueLost { error, .. } => bail!("cannot open the queue again: {error}"),
                Event::Gap { lost, .. } => warn(format_args!("missed broadcast messages: {lost}")),
                _ => {}
            }
        }
        match &self.lost {
            Some((since, cause)) if since.elapsed() >= self.patience => {
                bail!(
                    "lost the connection to {cause}, and no broker answered for {:?} (--reconnect-for)",
                    self.patience
                )
            }
            _ => Ok(()),
        }
    }
}
