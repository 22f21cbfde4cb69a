//! Consumers that keep a delivery guarantee by themselves. To choose one, ask what a crash may cost.
//!
//! | A crash may | Use | It confirms |
//! |---|---|---|
//! | lose the message in hand, and never repeat one | [`AtMostOnce`] | before it hands a message over |
//! | repeat the last few messages | [`AtLeastOnce::open`] | as soon as your handler succeeds |
//! | repeat a batch of messages | [`AtLeastOnce::with_duplicates_allowed`] | later, in batches |
//! | do neither to a database or a file | [`ExactlyOnce`] | once your effect is committed with its [`Log`] |
//! | do neither to a state in memory | [`Checkpointed`] | once a checkpoint covers the message |
//!
//! Each has one connection and one queue, blocks like a [`Client`], and survives a broker's restart. A timeout of
//! [`Duration::MAX`] waits for ever. End with `close`: to the broker, a consumer that is merely dropped has crashed.
//!
//! With the `tokio` feature, each has an async form, such as `AsyncExactlyOnce`. Their logic, without I/O, is in [`protocol`](crate::protocol).

#[cfg(feature = "tokio")]
mod asynchronous;
mod at_least_once;
mod at_most_once;
mod checkpointed;
mod exactly_once;
mod file_log;
mod log;
mod offer;
mod output_file;

use std::time::Duration;

#[cfg(feature = "tokio")]
pub use asynchronous::{
    AsyncAtLeastOnce, AsyncAtMostOnce, AsyncBatch, AsyncCheckpointed, AsyncExactlyOnce, AsyncLog, BlockingLog, Effects,
};
pub use at_least_once::AtLeastOnce;
pub use at_most_once::AtMostOnce;
pub use checkpointed::Checkpointed;
pub use exactly_once::{Batch, ExactlyOnce};
pub use file_log::FileLog;
pub use log::{Log, LogError};
pub use output_file::{Appender, OutputFile};

pub use crate::error::{LogFault, Mode};
use crate::protocol::Protocol;
pub use crate::protocol::modes::{Job, MicroBatch, Source};
use crate::{Client, Config, Error};

/// Connects, and runs a mode until it `is_ready`.
fn start(
    config: Config,
    source: &Source,
    mut is_ready: impl FnMut(&mut Protocol) -> Result<bool, Error>,
) -> Result<Client, Error> {
    let wait_max = config.request_timeout.saturating_add(source.wait_max);
    let mut client = Client::connect(config)?;
    match run_until(&mut client, wait_max, &mut is_ready) {
        Ok(true) => Ok(client),
        outcome => {
            // A clean close counts no failed attempt against the messages that were already on their way.
            let _ = client.close();
            Err(outcome.err().unwrap_or(Error::Timeout))
        }
    }
}

/// Runs the client until `holds`, and tells whether that came before the timeout.
fn run_until(
    client: &mut Client,
    timeout: Duration,
    mut holds: impl FnMut(&mut Protocol) -> Result<bool, Error>,
) -> Result<bool, Error> {
    Ok(client.drive(timeout, |protocol| Ok(holds(protocol)?.then_some(())))?.is_some())
}

/// The methods that are the same in every mode.
macro_rules! shared_methods {
    () => {
        /// The next change in the state of the connection, if there has been one. Taking these is optional.
        pub fn next_event(&mut self) -> Option<$crate::Event> {
            self.client.next_event()
        }

        /// Gives up the message that an [`Error::Unreadable`](crate::Error::Unreadable) names. Otherwise it stays in
        /// the queue, and takes up a place in the window.
        pub fn discard(&mut self, unreadable: $crate::Delivery) -> Result<(), $crate::Error> {
            self.client.confirm(unreadable)
        }
    };
}

use shared_methods;
