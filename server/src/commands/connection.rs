//! How `post` and `consume` find their broker, and how long they wait for one that has gone.

use std::time::{Duration, Instant};

use anyhow::bail;
use tickspool_client::{Config, Event};

use crate::broker_address::BrokerAddress;
use crate::terminal::warn;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(super) struct Args {
    #[command(flatten)]
    broker: BrokerAddress,

    /// How long to keep trying after the connection is lost
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = humantime::parse_duration)]
    reconnect_for: Duration,
}

impl Args {
    pub(super) fn config(&self) -> anyhow::Result<Config> {
        self.broker.config()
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
