//! The delivery modes for Tokio. They wait for ever, so give a call a limit with `tokio::time::timeout`.
//!
//! All that a call has achieved is kept in the consumer and not in its future, and the next call goes on from there.

mod at_least_once;
mod at_most_once;
mod blocking_log;
mod checkpointed;
mod committer;
mod exactly_once;
mod log;

use std::time::Duration;

pub use at_least_once::AsyncAtLeastOnce;
pub use at_most_once::AsyncAtMostOnce;
pub use blocking_log::{BlockingLog, Effects};
pub use checkpointed::AsyncCheckpointed;
pub use exactly_once::{AsyncBatch, AsyncExactlyOnce};
pub use log::AsyncLog;

use super::Source;
use crate::protocol::Protocol;
use crate::{AsyncClient, Config, Error};

/// Connects, and runs a mode until it `is_ready`.
async fn start(
    config: Config,
    source: &Source,
    mut is_ready: impl FnMut(&mut Protocol) -> Result<bool, Error>,
) -> Result<AsyncClient, Error> {
    let wait_max = config.request_timeout.saturating_add(source.wait_max);
    let mut client = AsyncClient::connect(config).await?;
    match client.drive(wait_max, |protocol| Ok(is_ready(protocol)?.then_some(()))).await {
        Ok(Some(())) => Ok(client),
        outcome => {
            // A clean close counts no failed attempt against the messages that were already on their way.
            let _ = client.close().await;
            Err(outcome.err().unwrap_or(Error::Timeout))
        }
    }
}

/// Runs the client until `step` gives a value.
async fn run<T>(
    client: &mut AsyncClient,
    step: impl FnMut(&mut Protocol) -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    client.drive(Duration::MAX, step).await?.ok_or(Error::Timeout)
}
