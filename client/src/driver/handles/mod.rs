//! Handles that share one Tokio connection: any number of producers, and one reader.
//!
//! A task owns the client. Posts and confirms reach it through two lock-free rings, and all else through a channel. ACKs
//! go back through slots and messages in batches, so nothing costs an allocation for each message.

mod acks;
mod command;
mod lender;
mod link;
mod producer;
mod queued_post;
mod reader;
mod rings;
mod task;

pub use self::acks::PendingAck;
use self::lender::Lender;
use self::link::Link;
pub use self::producer::Producer;
pub use self::reader::{Confirmer, Reader, Received, ReceivedUpdate};
use self::task::Task;
use super::asynchronous::AsyncClient;

impl AsyncClient {
    /// Hands the connection to a task of its own, and gives a [`Producer`] to clone and a [`Reader`] of all that the
    /// client reads. Open queues stay open. The connection closes with `close`, or once every handle is gone.
    ///
    /// ```
    /// # mod mock { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/mock.rs")); }
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let broker = mock::Broker::start();
    /// # let address = broker.address();
    /// use futures_lite::StreamExt;
    /// use tickspool_client::{AsyncClient, QueueOptions};
    ///
    /// let mut client = AsyncClient::connect(address).await?;
    /// let trades = client.open("bmq://local.priority/trades", QueueOptions::read_write()).await?;
    /// let (producer, mut reader) = client.split();
    ///
    /// let posting = tokio::spawn(async move { producer.send(trades, "VOD.L 300 @ 101.25").await });
    /// while let Some(message) = reader.try_next().await? {
    ///     println!("{:?}", message.payload());
    ///     message.confirm();
    /// #   break;
    /// }
    /// posting.await??;
    /// reader.close().await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn split(self) -> (Producer, Reader) {
        let (link, commands) = Link::new(self.engine.protocol.config().post_timeout);
        let (lender, loans) = Lender::new(&self.engine.protocol);
        tokio::spawn(Task::new(self, commands, link.shared(), lender).run());
        (Producer::new(link.clone()), Reader::new(link, loans))
    }
}
