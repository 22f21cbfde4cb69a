//! The consumer that never loses a message.

use std::time::Duration;

use super::{Source, shared_methods, start};
use crate::protocol::Confirms;
use crate::{Client, Config, Error, Message};

/// Gives each message to a handler at least once, and confirms it only if that succeeds.
///
/// ```
/// # mod mock { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/mock.rs")); }
/// # let broker = mock::Broker::start();
/// # let address = broker.address();
/// use std::io::Write;
/// use std::time::Duration;
/// use tickspool_client::{Message, modes::AtLeastOnce};
///
/// fn print(message: &Message) -> Result<(), Box<dyn std::error::Error>> {
///     Ok(std::io::stdout().write_all(message.payload())?)
/// }
///
/// let mut consumer = AtLeastOnce::open(address, "bmq://local.priority/quotes")?;
/// while consumer.handle(Duration::from_millis(10), print)? {}
/// consumer.close()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct AtLeastOnce {
    client: Client,
    confirms: Confirms,
}

impl AtLeastOnce {
    /// Connects and opens the queue. Each confirm is written to the socket as its handler returns, so a crash repeats
    /// only the message in hand, and those whose confirms the broker had yet to record.
    pub fn open(config: impl Into<Config>, source: impl Into<Source>) -> Result<Self, Error> {
        let source = source.into();
        Self::start(config.into(), &source, Confirms::prompt(&source)?)
    }

    /// Like [`open`](Self::open), but faster, and a crash repeats up to `messages_max` more.
    ///
    /// Confirms are held until there are that many, until they take up half the window, or until a call of
    /// [`handle`](Self::handle) finds that the oldest has waited for `delay`.
    pub fn with_duplicates_allowed(
        config: impl Into<Config>,
        source: impl Into<Source>,
        messages_max: usize,
        delay: Duration,
    ) -> Result<Self, Error> {
        let source = source.into();
        Self::start(config.into(), &source, Confirms::lazy(&source, messages_max, delay)?)
    }

    fn start(config: Config, source: &Source, mut confirms: Confirms) -> Result<Self, Error> {
        start(config, source, |protocol| confirms.poll(protocol)).map(|client| Self { client, confirms })
    }

    /// Gives the next message to `handler`. Returns false if none comes within `timeout`.
    ///
    /// If the handler fails, its error is returned and the message goes back to the queue, as a failed attempt. A
    /// broker without the REJECT extension takes it back when the consumer ends.
    pub fn handle<E: From<Error>>(
        &mut self,
        timeout: Duration,
        handler: impl FnOnce(&Message) -> Result<(), E>,
    ) -> Result<bool, E> {
        let Some(message) = self.client.drive(timeout, |protocol| self.confirms.next_message(protocol))? else {
            return Ok(false);
        };
        let outcome = handler(&message);
        match outcome {
            Ok(()) => self.confirms.processed(self.client.protocol(), &message),
            Err(_) => self.confirms.failed(self.client.protocol(), &message),
        }
        self.client.write();
        outcome.map(|()| true)
    }

    /// Sends the confirms that are held, and disconnects once they are durable. Without a connection it
    /// ends at once, and their messages come again.
    pub fn close(mut self) -> Result<(), Error> {
        self.confirms.flush(self.client.protocol());
        self.client.close()
    }

    shared_methods!();
}
