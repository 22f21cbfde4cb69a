//! The consumer that never repeats a message.

use std::time::Duration;

use super::{Source, run_until, shared_methods, start};
use crate::protocol::Claims;
use crate::{Client, Config, Error, Message};

/// Receives each message at most once, among all the at-most-once consumers of its app.
///
/// A message is returned only after the broker has made its confirm durable, so a crash of either side can lose the
/// messages of one call. Those that were only prefetched stay in the queue. A broadcast queue needs no confirms.
///
/// ```no_run
/// use std::time::Duration;
/// use tickspool_client::modes::AtMostOnce;
///
/// let mut consumer = AtMostOnce::open("127.0.0.1:30114", "bmq://local.priority/orders")?;
/// while let Some(order) = consumer.receive(Duration::from_secs(5))? {
///     println!("sending {:?} to the exchange", order.payload());
/// }
/// consumer.close()?;
/// # Ok::<(), tickspool_client::Error>(())
/// ```
#[derive(Debug)]
pub struct AtMostOnce {
    client: Client,
    claims: Claims,
    ours: Vec<Message>,
}

impl AtMostOnce {
    /// Connects and opens the queue. It needs a broker with receipts.
    pub fn open(config: impl Into<Config>, source: impl Into<Source>) -> Result<Self, Error> {
        let source = source.into();
        let mut claims = Claims::new(&source)?;
        let client = start(config.into(), &source, |protocol| claims.poll(protocol))?;
        Ok(Self { client, claims, ours: Vec::new() })
    }

    /// The next message, or `None` if none comes within `timeout`. Each waits for a write at the broker.
    pub fn receive(&mut self, timeout: Duration) -> Result<Option<Message>, Error> {
        self.fill(1, timeout)?;
        Ok((!self.ours.is_empty()).then(|| self.ours.remove(0)))
    }

    /// Up to `messages_max` messages that share one write at the broker, and are lost together in a crash. There are
    /// none if none comes within `timeout`.
    pub fn receive_batch(&mut self, messages_max: usize, timeout: Duration) -> Result<Vec<Message>, Error> {
        self.fill(messages_max, timeout)?;
        Ok(self.ours.drain(..messages_max.min(self.ours.len())).collect())
    }

    /// Disconnects. The messages that were not returned stay in the queue.
    pub fn close(self) -> Result<(), Error> {
        self.client.close()
    }

    fn fill(&mut self, messages_max: usize, timeout: Duration) -> Result<(), Error> {
        let Self { client, claims, ours } = self;
        if !ours.is_empty() {
            return Ok(());
        }
        run_until(client, timeout, |protocol| claims.take(protocol, messages_max, ours).map(|()| !ours.is_empty()))?;
        // To return with a confirm under way would lose its message if this call were the last.
        let wait_max = client.protocol().config().request_timeout;
        let is_over = !claims.is_claiming()
            || run_until(client, wait_max, |protocol| claims.take(protocol, 0, ours).map(|()| !claims.is_claiming()))?;
        if is_over { Ok(()) } else { Err(Error::Timeout) }
    }

    shared_methods!();
}
