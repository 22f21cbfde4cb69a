//! The consumer that never repeats a message, for Tokio.

use super::{run, start};
use crate::modes::{Source, shared_methods};
use crate::protocol::Claims;
use crate::{AsyncClient, Config, Error, Message};

/// [`AtMostOnce`](crate::modes::AtMostOnce) for Tokio.
///
/// ```no_run
/// use tickspool_client::modes::AsyncAtMostOnce;
///
/// # async fn example() -> Result<(), tickspool_client::Error> {
/// let mut consumer = AsyncAtMostOnce::open("127.0.0.1:30114", "bmq://local.priority/orders").await?;
/// loop {
///     println!("sending {:?} to the exchange", consumer.receive().await?.payload());
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct AsyncAtMostOnce {
    client: AsyncClient,
    claims: Claims,
    ours: Vec<Message>,
}

impl AsyncAtMostOnce {
    /// Connects and opens the queue. It needs a broker with receipts.
    ///
    /// **Safe to cancel**, though the broker may count a failed attempt for the messages that it had sent.
    pub async fn open(config: impl Into<Config>, source: impl Into<Source>) -> Result<Self, Error> {
        let source = source.into();
        let mut claims = Claims::new(&source)?;
        let client = start(config.into(), &source, |protocol| claims.poll(protocol)).await?;
        Ok(Self { client, claims, ours: Vec::new() })
    }

    /// The next message. Each waits for a write at the broker.
    ///
    /// **Safe to cancel:** a message that was confirmed meanwhile comes from the next call, or from
    /// [`close`](Self::close).
    pub async fn receive(&mut self) -> Result<Message, Error> {
        self.fill(1).await?;
        Ok(self.ours.remove(0))
    }

    /// From one to `messages_max` messages that share one write at the broker, and are lost together in a crash.
    ///
    /// **Safe to cancel**, as [`receive`](Self::receive) is.
    pub async fn receive_batch(&mut self, messages_max: usize) -> Result<Vec<Message>, Error> {
        let messages_max = messages_max.max(1);
        self.fill(messages_max).await?;
        Ok(self.ours.drain(..messages_max.min(self.ours.len())).collect())
    }

    /// Waits for the confirms that a cancelled call has sent. True means that the next call has messages at once, which
    /// the broker will never send again.
    ///
    /// **Safe to cancel.**
    pub async fn wait_for_claims(&mut self) -> Result<bool, Error> {
        let Self { client, claims, ours } = self;
        let wait_max = client.protocol().config().request_timeout;
        if claims.is_claiming() {
            let step =
                |protocol: &mut _| claims.take(protocol, 0, ours).map(|()| (!claims.is_claiming()).then_some(()));
            client.drive(wait_max, step).await?.ok_or(Error::Timeout)?;
        }
        Ok(!ours.is_empty())
    }

    /// Disconnects, and gives the messages that a cancelled call had confirmed. The others stay in the queue.
    ///
    /// **If cancelled** the consumer is dropped, which the broker takes for a crash.
    pub async fn close(mut self) -> Result<Vec<Message>, Error> {
        self.wait_for_claims().await?;
        let confirmed = self.ours;
        // These are handed over even if the disconnect fails, since nothing else could.
        match self.client.close().await {
            Err(error) if confirmed.is_empty() => Err(error),
            _ => Ok(confirmed),
        }
    }

    async fn fill(&mut self, messages_max: usize) -> Result<(), Error> {
        let Self { client, claims, ours } = self;
        if !ours.is_empty() {
            return Ok(());
        }
        run(client, |protocol| claims.take(protocol, messages_max, ours).map(|()| (!ours.is_empty()).then_some(())))
            .await
    }

    shared_methods!();
}
