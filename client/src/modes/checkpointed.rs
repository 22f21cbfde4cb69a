//! The consumer that folds micro-batches into a state, and saves that at an interval.

use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{FileLog, Job, Log, LogFault, MicroBatch, Source, shared_methods, start};
use crate::protocol::{Due, MicroBatches};
use crate::{Client, Config, Error};

/// Folds micro-batches into a `State` that reflects each message once, whoever crashes.
///
/// A checkpoint holds the job, the state and the unfinished batch. Whatever your steps do outside the state is done
/// again for the batches since the last one. The queue's domain must have the durability level `quorum`.
///
/// The state is saved in [postcard](https://docs.rs/postcard)'s format, which does not describe itself, so it cannot
/// use serde's `flatten`, `untagged` or `skip_serializing_if`. `examples/vwap.rs` is a whole program.
///
/// ```no_run
/// use std::time::Duration;
/// use tickspool_client::modes::{Checkpointed, FileLog, Job, MicroBatch};
///
/// fn count_bytes(bytes: &mut usize, batch: MicroBatch<'_>) -> Result<(), tickspool_client::Error> {
///     *bytes += batch.messages.iter().map(|message| message.payload().len()).sum::<usize>();
///     Ok(())
/// }
///
/// let (job, log) = (Job::new("count-bytes/1"), FileLog::open("bytes.checkpoint")?);
/// let mut stream = Checkpointed::open("127.0.0.1:30114", "bmq://local.priority/trades", job, log)?;
/// while stream.process(Duration::from_secs(5), count_bytes)? {}
/// println!("{} bytes so far", stream.state());
/// stream.close()?;
/// # Ok::<(), tickspool_client::Error>(())
/// ```
#[derive(Debug)]
pub struct Checkpointed<State, L = FileLog> {
    client: Client,
    batches: MicroBatches<State>,
    log: L,
    /// Whether a commit has failed, so that only a fresh look at the log can tell which checkpoint it holds.
    is_in_doubt: bool,
}

impl<State: Default + Serialize + DeserializeOwned, L: Log> Checkpointed<State, L> {
    /// Reads the checkpoint, connects, opens the queue, and checks with the broker that the checkpoint belongs to
    /// it. With no checkpoint, the state starts as its default.
    pub fn open(config: impl Into<Config>, source: impl Into<Source>, job: Job, mut log: L) -> Result<Self, Error> {
        let (source, name) = (source.into(), log.name());
        let checkpoint = log.load().map_err(|error| LogFault::failed(error).of(&name))?;
        let mut batches = MicroBatches::new(&source, &job, &name, checkpoint.as_deref())?;
        let client = start(config.into(), &source, |protocol| batches.ledger().poll(protocol))?;
        Ok(Self { client, batches, log, is_in_doubt: false })
    }

    /// Gives the next batch to `steps`, and writes the checkpoints that fall due while it waits. Returns false if no
    /// batch ends within `timeout`. After a restart, the first batch is the one that was unfinished.
    ///
    /// If `steps` fails, the state may hold a part of the batch, so the consumer does nothing more. Open it again, and
    /// it goes on from the last checkpoint.
    pub fn process<E: From<Error>>(
        &mut self,
        timeout: Duration,
        steps: impl FnOnce(&mut State, MicroBatch<'_>) -> Result<(), E>,
    ) -> Result<bool, E> {
        self.check_certain()?;
        let began = Instant::now();
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            match self.client.drive(left, |protocol| self.batches.poll(protocol))? {
                Some(Due::Batch) => return self.batches.process(steps).map(|()| true),
                Some(Due::Checkpoint) => self.checkpoint()?,
                None => return Ok(false),
            }
        }
    }

    /// The state after the last batch, which a crash may take back to the last checkpoint.
    pub fn state(&self) -> &State {
        self.batches.state()
    }

    /// Writes a checkpoint now.
    pub fn checkpoint(&mut self) -> Result<(), Error> {
        self.check_certain()?;
        let checkpoint = self.batches.checkpoint()?;
        self.is_in_doubt = true;
        let committed = self.log.begin().and_then(|transaction| L::commit(transaction, &checkpoint));
        committed.map_err(|error| self.batches.ledger().fault(LogFault::failed(error)))?;
        self.is_in_doubt = false;
        self.batches.committed(self.client.protocol());
        self.client.write();
        Ok(())
    }

    /// Writes a checkpoint and disconnects. The checkpoint keeps an unfinished batch for the next run.
    pub fn close(mut self) -> Result<(), Error> {
        self.checkpoint()?;
        self.client.close()
    }

    fn check_certain(&mut self) -> Result<(), Error> {
        if self.is_in_doubt { Err(self.batches.ledger().fault(LogFault::Interrupted)) } else { Ok(()) }
    }

    shared_methods!();
}
