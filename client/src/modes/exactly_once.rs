//! The consumer whose effects are committed together with its progress.

use std::time::Duration;

use super::offer::Offer;
use super::{Log, LogFault, Source, run_until, shared_methods, start};
use crate::protocol::Ledger;
use crate::{Client, Config, Error, Message};

/// Applies each message's effect once and in order, whoever crashes.
///
/// That holds for the effects made through a batch's [`transaction`](Batch::transaction), and for no others: your code
/// may well see a message again after a crash. The queue's domain must have the durability level `quorum`.
///
/// ```no_run
/// use std::time::Duration;
/// use tickspool_client::modes::{ExactlyOnce, OutputFile};
///
/// let log = OutputFile::open("trades.txt")?;
/// let mut consumer = ExactlyOnce::open("127.0.0.1:30114", "bmq://local.priority/trades", log)?;
/// while let Some(mut batch) = consumer.receive(10_000, Duration::from_secs(5))? {
///     for message in batch.messages {
///         batch.transaction.append(message.payload());
///         batch.transaction.append(b"\n");
///     }
///     batch.acknowledge()?;
/// }
/// consumer.close()?;
/// # Ok::<(), tickspool_client::Error>(())
/// ```
#[derive(Debug)]
pub struct ExactlyOnce<L> {
    client: Client,
    offer: Offer,
    log: L,
    messages: Vec<Message>,
}

/// Messages, and the transaction for their effects. If it is dropped, the effects are undone and the next
/// [`receive`](ExactlyOnce::receive) offers the same messages.
#[must_use = "the messages are offered again until their batch is acknowledged"]
pub struct Batch<'a, L: Log + 'a> {
    /// At least one message, in the order of delivery.
    pub messages: &'a [Message],
    /// Where their effects go.
    pub transaction: L::Transaction<'a>,
    client: &'a mut Client,
    offer: &'a mut Offer,
}

impl<L: Log> ExactlyOnce<L> {
    /// Reads the log, connects, opens the queue, and checks with the broker that the log belongs to it.
    pub fn open(config: impl Into<Config>, source: impl Into<Source>, mut log: L) -> Result<Self, Error> {
        let (source, name) = (source.into(), log.name());
        let record = log.load().map_err(|error| LogFault::failed(error).of(&name))?;
        let mut ledger = Ledger::new(&source, &name, record.as_deref())?;
        let client = start(config.into(), &source, |protocol| ledger.poll(protocol))?;
        Ok(Self { client, offer: Offer::new(ledger), log, messages: Vec::new() })
    }

    /// The messages that have arrived, up to `messages_max`, or `None` if none comes within `timeout`. A batch that
    /// was not acknowledged is offered again whole.
    pub fn receive(&mut self, messages_max: usize, timeout: Duration) -> Result<Option<Batch<'_, L>>, Error> {
        let Self { client, offer, log, messages } = self;
        offer.renew(messages)?;
        client.read_ahead(messages_max);
        if !run_until(client, timeout, |protocol| offer.gather(protocol, messages, messages_max))? {
            return Ok(None);
        }
        let transaction = log.begin().map_err(|error| offer.ledger.fault(LogFault::failed(error)))?;
        Ok(Some(Batch { messages, transaction, client, offer }))
    }

    /// How many messages have been acknowledged, in all runs on this log.
    pub fn total(&self) -> u64 {
        self.offer.ledger.total()
    }

    /// The log, to read what has been committed there.
    pub fn log(&self) -> &L {
        &self.log
    }

    /// Waits until the broker has removed every acknowledged message, and tells whether that came within `timeout`.
    /// If the log is deleted before then, some of those messages may be processed again.
    pub fn settle(&mut self, timeout: Duration) -> Result<bool, Error> {
        let ledger = &mut self.offer.ledger;
        run_until(&mut self.client, timeout, |protocol| ledger.poll(protocol).map(|_| ledger.is_settled()))
    }

    /// Disconnects. Confirms that the broker has not received are sent by the next run.
    pub fn close(self) -> Result<(), Error> {
        self.client.close()
    }

    shared_methods!();
}

impl<L: Log> Batch<'_, L> {
    /// Commits the effects together with the log's record of the messages, and only then confirms those.
    ///
    /// After a failure the consumer does nothing more. Open it again, and it goes on from whatever was committed.
    pub fn acknowledge(self) -> Result<(), Error> {
        let committed = L::commit(self.transaction, &self.offer.begin_commit());
        committed.map_err(|error| self.offer.ledger.fault(LogFault::failed(error)))?;
        self.offer.committed(self.client.protocol());
        self.client.write();
        Ok(())
    }
}

impl<L: Log> std::fmt::Debug for Batch<'_, L> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batch").field("messages", &self.messages.len()).finish_non_exhaustive()
    }
}
