//! The consumer that folds micro-batches into a state, for Tokio.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::blocking_log::BlockingLog;
use super::committer::Committer;
use super::log::AsyncLog;
use super::{run, start};
use crate::modes::{FileLog, Job, LogFault, MicroBatch, Source, shared_methods};
use crate::protocol::{Due, MicroBatches};
use crate::{AsyncClient, Config, Error};

/// [`Checkpointed`](crate::modes::Checkpointed) for Tokio. The two can take turns on one checkpoint.
///
/// The steps are not async, since a batch that was cancelled halfway would leave the state of no use.
///
/// ```no_run
/// use tickspool_client::modes::{AsyncCheckpointed, BlockingLog, FileLog, Job, MicroBatch};
///
/// fn count(total: &mut usize, batch: MicroBatch<'_>) -> Result<(), tickspool_client::Error> {
///     *total += batch.messages.len();
///     Ok(())
/// }
///
/// # async fn example() -> Result<(), tickspool_client::Error> {
/// let (job, log) = (Job::new("count/1"), BlockingLog::new(FileLog::open("count.checkpoint")?));
/// let mut stream = AsyncCheckpointed::open("127.0.0.1:30114", "bmq://local.priority/trades", job, log).await?;
/// loop {
///     stream.process(count).await?;
///     println!("{} so far", stream.state());
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct AsyncCheckpointed<State, L = BlockingLog<FileLog>> {
    client: AsyncClient,
    batches: MicroBatches<State>,
    committer: Committer<L>,
    /// Whether a commit has failed, so that only a fresh look at the log can tell which checkpoint it holds.
    is_in_doubt: bool,
}

impl<State: Default + Serialize + DeserializeOwned, L: AsyncLog> AsyncCheckpointed<State, L> {
    /// As [`Checkpointed::open`](crate::modes::Checkpointed::open).
    ///
    /// **Safe to cancel**, though the broker may count a failed attempt for the messages that it had sent.
    pub async fn open(
        config: impl Into<Config>,
        source: impl Into<Source>,
        job: Job,
        mut log: L,
    ) -> Result<Self, Error> {
        let (source, name) = (source.into(), log.name());
        let checkpoint = log.load().await.map_err(|error| LogFault::failed(error).of(&name))?;
        let mut batches = MicroBatches::new(&source, &job, &name, checkpoint.as_deref())?;
        let client = start(config.into(), &source, |protocol| batches.ledger().poll(protocol)).await?;
        Ok(Self { client, batches, committer: Committer::new(log), is_in_doubt: false })
    }

    /// Gives the next batch to `steps`, and writes the checkpoints that fall due while it waits. If `steps` fails, the
    /// consumer does nothing more. Open it again, and it goes on from the last checkpoint.
    ///
    /// **Safe to cancel:** `steps` has not run then, and the next call finishes a checkpoint that was under way.
    pub async fn process<E: From<Error>>(
        &mut self,
        steps: impl FnOnce(&mut State, MicroBatch<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.finish_commit().await?;
        while run(&mut self.client, |protocol| self.batches.poll(protocol)).await? == Due::Checkpoint {
            self.checkpoint().await?;
        }
        self.batches.process(steps)
    }

    /// The state after the last batch, which a crash may take back to the last checkpoint.
    pub fn state(&self) -> &State {
        self.batches.state()
    }

    /// Writes a checkpoint now.
    ///
    /// **Safe to cancel:** the next call finishes one that was under way.
    pub async fn checkpoint(&mut self) -> Result<(), Error> {
        self.finish_commit().await?;
        let transaction = self.committer.begin().await.map_err(|fault| self.batches.ledger().fault(fault))?;
        self.committer.start(transaction, self.batches.checkpoint()?);
        self.finish_commit().await
    }

    /// Writes a checkpoint and disconnects. The checkpoint keeps an unfinished batch for the next run.
    ///
    /// **If cancelled** the consumer is dropped, which the broker takes for a crash.
    pub async fn close(mut self) -> Result<(), Error> {
        self.checkpoint().await?;
        self.client.close().await
    }

    async fn finish_commit(&mut self) -> Result<(), Error> {
        match if self.is_in_doubt { Err(LogFault::Interrupted) } else { self.committer.finish().await } {
            Ok(false) => {}
            Ok(true) => {
                self.batches.committed(self.client.protocol());
                self.client.write();
            }
            Err(fault) => {
                self.is_in_doubt = true;
                return Err(self.batches.ledger().fault(fault));
            }
        }
        Ok(())
    }

    shared_methods!();
}
