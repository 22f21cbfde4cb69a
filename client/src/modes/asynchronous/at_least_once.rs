//! The consumer that never loses a message, for Tokio.

use std::time::Duration;

use super::{run, start};
use crate::modes::{Source, shared_methods};
use crate::protocol::Confirms;
use crate::{AsyncClient, Config, Error, Message};

/// [`AtLeastOnce`](crate::modes::AtLeastOnce) for Tokio.
///
/// ```no_run
/// use tickspool_client::modes::AsyncAtLeastOnce;
///
/// # async fn store(_: &[u8]) -> Result<(), Box<dyn std::error::Error>> { Ok(()) }
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let mut consumer = AsyncAtLeastOnce::open("127.0.0.1:30114", "bmq://local.priority/quotes").await?;
/// loop {
///     consumer.handle(async |quote| store(quote.payload()).await).await?;
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct AsyncAtLeastOnce {
    client: AsyncClient,
    confirms: Confirms,
    in_hand: Option<Message>,
}

impl AsyncAtLeastOnce {
    /// As [`AtLeastOnce::open`](crate::modes::AtLeastOnce::open).
    ///
    /// **Safe to cancel**, though the broker may count a failed attempt for the messages that it had sent.
    pub async fn open(config: impl Into<Config>, source: impl Into<Source>) -> Result<Self, Error> {
        let source = source.into();
        Self::start(config.into(), &source, Confirms::prompt(&source)?).await
    }

    /// As [`AtLeastOnce::with_duplicates_allowed`](crate::modes::AtLeastOnce::with_duplicates_allowed).
    ///
    /// **Safe to cancel**, though the broker may count a failed attempt for the messages that it had sent.
    pub async fn with_duplicates_allowed(
        config: impl Into<Config>,
        source: impl Into<Source>,
        messages_max: usize,
        delay: Duration,
    ) -> Result<Self, Error> {
        let source = source.into();
        Self::start(config.into(), &source, Confirms::lazy(&source, messages_max, delay)?).await
    }

    async fn start(config: Config, source: &Source, mut confirms: Confirms) -> Result<Self, Error> {
        let client = start(config, source, |protocol| confirms.poll(protocol)).await?;
        Ok(Self { client, confirms, in_hand: None })
    }

    /// Gives the next message to `handler`, and confirms it if that succeeds. Otherwise the handler's error is returned,
    /// and the message goes back to the queue as a failed attempt.
    ///
    /// **Safe to cancel:** if the handler had begun, the next call gives it the same message.
    pub async fn handle<E: From<Error>>(
        &mut self,
        handler: impl AsyncFnOnce(&Message) -> Result<(), E>,
    ) -> Result<(), E> {
        let message = self.receive().await?;
        let outcome = handler(message).await;
        if outcome.is_ok() {
            self.confirm()
        } else {
            self.reject()
        }
        outcome
    }

    /// The message in hand, or else the next. It stays in hand until [`confirm`](Self::confirm) or
    /// [`reject`](Self::reject).
    ///
    /// **Safe to cancel.**
    pub async fn receive(&mut self) -> Result<&Message, Error> {
        let message = match self.in_hand.take() {
            Some(message) => message,
            None => run(&mut self.client, |protocol| self.confirms.next_message(protocol)).await?,
        };
        Ok(self.in_hand.insert(message))
    }

    /// Confirms the message in hand, if there is one.
    pub fn confirm(&mut self) {
        if let Some(message) = self.in_hand.take() {
            self.confirms.processed(self.client.protocol(), &message);
            self.client.write();
        }
    }

    /// Gives the message in hand back as a failed attempt, if there is one.
    pub fn reject(&mut self) {
        if let Some(message) = self.in_hand.take() {
            self.confirms.failed(self.client.protocol(), &message);
            self.client.write();
        }
    }

    /// As [`AtLeastOnce::close`](crate::modes::AtLeastOnce::close). A message in hand stays in the queue.
    ///
    /// **If cancelled** the consumer is dropped, which the broker takes for a crash.
    pub async fn close(mut self) -> Result<(), Error> {
        self.confirms.flush(self.client.protocol());
        self.client.close().await
    }

    shared_methods!();
}
