//! The consumer whose effects are committed together with its progress, for Tokio.

use super::committer::Committer;
use super::log::AsyncLog;
use super::{run, start};
use crate::modes::offer::Offer;
use crate::modes::{LogFault, Source};
use crate::protocol::Ledger;
use crate::{AsyncClient, Config, Error, Message};

/// [`ExactlyOnce`](crate::modes::ExactlyOnce) for Tokio. The two can take turns on one log.
///
/// ```no_run
/// use tickspool_client::modes::{AsyncExactlyOnce, BlockingLog, OutputFile};
///
/// # async fn example() -> Result<(), tickspool_client::Error> {
/// let log = BlockingLog::new(OutputFile::open("trades.txt")?);
/// let mut consumer = AsyncExactlyOnce::open("127.0.0.1:30114", "bmq://local.priority/trades", log).await?;
/// loop {
///     let mut batch = consumer.receive(10_000).await?;
///     let lines: Vec<u8> = batch.messages.iter().flat_map(|trade| [trade.payload(), b"\n"].concat()).collect();
///     batch.transaction.add(move |file| Ok(file.append(&lines)));
///     batch.acknowledge().await?;
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct AsyncExactlyOnce<L> {
    progress: Progress<L>,
    messages: Vec<Message>,
}

/// All that a commit changes.
#[derive(Debug)]
struct Progress<L> {
    client: AsyncClient,
    offer: Offer,
    committer: Committer<L>,
}

/// Messages, and the transaction for their effects. If it is dropped, the effects are undone and the next
/// [`receive`](AsyncExactlyOnce::receive) offers the same messages.
#[must_use = "the messages are offered again until their batch is acknowledged"]
pub struct AsyncBatch<'a, L: AsyncLog> {
    /// At least one message, in the order of delivery.
    pub messages: &'a [Message],
    /// Where their effects go.
    pub transaction: L::Transaction,
    progress: &'a mut Progress<L>,
}

impl<L: AsyncLog> AsyncExactlyOnce<L> {
    /// Reads the log, connects, opens the queue, and checks with the broker that the log belongs to it.
    ///
    /// **Safe to cancel**, though the broker may count a failed attempt for the messages that it had sent.
    pub async fn open(config: impl Into<Config>, source: impl Into<Source>, mut log: L) -> Result<Self, Error> {
        let (source, name) = (source.into(), log.name());
        let record = log.load().await.map_err(|error| LogFault::failed(error).of(&name))?;
        let mut ledger = Ledger::new(&source, &name, record.as_deref())?;
        let client = start(config.into(), &source, |protocol| ledger.poll(protocol)).await?;
        let progress = Progress { client, offer: Offer::new(ledger), committer: Committer::new(log) };
        Ok(Self { progress, messages: Vec::new() })
    }

    /// The messages that have arrived, from one to `messages_max`. A batch that was not acknowledged is offered again
    /// whole.
    ///
    /// **Safe to cancel.**
    pub async fn receive(&mut self, messages_max: usize) -> Result<AsyncBatch<'_, L>, Error> {
        let (Self { progress, messages }, messages_max) = (self, messages_max.max(1));
        progress.finish_commit().await?;
        let Progress { client, offer, committer } = progress;
        offer.renew(messages)?;
        client.read_ahead(messages_max);
        run(client, |protocol| Ok(offer.gather(protocol, messages, messages_max)?.then_some(()))).await?;
        let transaction = committer.begin().await.map_err(|fault| offer.ledger.fault(fault))?;
        Ok(AsyncBatch { messages, transaction, progress })
    }

    /// How many messages have been acknowledged, in all runs on this log.
    pub fn total(&self) -> u64 {
        self.progress.offer.ledger.total()
    }

    /// The log, unless a commit that was cancelled still has it.
    pub fn log(&self) -> Option<&L> {
        self.progress.committer.log()
    }

    /// Waits until the broker has removed every acknowledged message. If the log is deleted before then, some of those
    /// messages may be processed again.
    ///
    /// **Safe to cancel.**
    pub async fn settle(&mut self) -> Result<(), Error> {
        self.progress.finish_commit().await?;
        let Progress { client, offer: Offer { ledger, .. }, .. } = &mut self.progress;
        run(client, |protocol| ledger.poll(protocol).map(|_| ledger.is_settled().then_some(()))).await
    }

    /// Disconnects. Confirms that the broker has not received are sent by the next run.
    ///
    /// **If cancelled** the consumer is dropped, which the broker takes for a crash.
    pub async fn close(mut self) -> Result<(), Error> {
        let committed = self.progress.finish_commit().await;
        committed.and(self.progress.client.close().await)
    }

    /// The next change in the state of the connection, if there has been one. Taking these is optional.
    pub fn next_event(&mut self) -> Option<crate::Event> {
        self.progress.client.next_event()
    }

    /// Gives up the message that an [`Error::Unreadable`] names. Otherwise it stays in the queue, and takes up a place in
    /// the window.
    pub fn discard(&mut self, unreadable: crate::Delivery) -> Result<(), Error> {
        self.progress.client.confirm(unreadable)
    }
}

impl<L: AsyncLog> Progress<L> {
    async fn finish_commit(&mut self) -> Result<(), Error> {
        if self.committer.finish().await.map_err(|fault| self.offer.ledger.fault(fault))? {
            self.offer.committed(self.client.protocol());
            self.client.write();
        }
        Ok(())
    }
}

impl<L: AsyncLog> AsyncBatch<'_, L> {
    /// The record that [`acknowledge`](Self::acknowledge) will commit, for a log whose commit is made elsewhere.
    pub fn record(&mut self) -> Vec<u8> {
        self.progress.offer.ledger.record()
    }

    /// Commits the effects together with the log's record of the messages, and only then confirms those. After a failure
    /// the consumer does nothing more. Open it again, and it goes on from whatever was committed.
    ///
    /// **Safe to cancel:** once it has been polled, the consumer's next call finishes the commit.
    pub async fn acknowledge(self) -> Result<(), Error> {
        self.progress.committer.start(self.transaction, self.progress.offer.begin_commit());
        self.progress.finish_commit().await
    }
}

impl<L: AsyncLog> std::fmt::Debug for AsyncBatch<'_, L> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AsyncBatch").field("messages", &self.messages.len()).finish_non_exhaustive()
    }
}
