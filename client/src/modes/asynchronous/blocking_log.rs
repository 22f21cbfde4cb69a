//! A blocking log behind an async consumer.

use super::log::AsyncLog;
use crate::modes::{Log, LogError, LogFault};

type Effect<L> = Box<dyn for<'a> FnOnce(&mut <L as Log>::Transaction<'a>) -> Result<(), LogError> + Send>;

/// Runs a [`Log`], such as a [`FileLog`](crate::modes::FileLog) or an [`OutputFile`](crate::modes::OutputFile), on Tokio's
/// threads for blocking work, so that its syncs hold up no task.
#[derive(Debug)]
pub struct BlockingLog<L> {
    name: String,
    /// `None` while a thread has it.
    log: Option<L>,
}

/// The transaction of a [`BlockingLog`]: what to do in the log's own transaction, when that is committed.
pub struct Effects<L: Log + 'static>(Vec<Effect<L>>);

impl<L: Log + 'static> Effects<L> {
    /// Adds an effect. If it fails, so does the commit.
    pub fn add(
        &mut self,
        effect: impl for<'a> FnOnce(&mut L::Transaction<'a>) -> Result<(), LogError> + Send + 'static,
    ) {
        self.0.push(Box::new(effect));
    }
}

impl<L: Log + 'static> std::fmt::Debug for Effects<L> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Effects").field(&self.0.len()).finish()
    }
}

impl<L: Log + Send + 'static> BlockingLog<L> {
    /// Takes over `log`.
    pub fn new(log: L) -> Self {
        Self { name: log.name(), log: Some(log) }
    }

    async fn on_thread<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut L) -> Result<T, LogError> + Send + 'static,
    ) -> Result<T, LogError> {
        let mut log = self.log.take().ok_or(LogFault::Interrupted)?;
        let (outcome, log) = tokio::task::spawn_blocking(move || (work(&mut log), log)).await?;
        self.log = Some(log);
        outcome
    }
}

impl<L: Log + Send + 'static> AsyncLog for BlockingLog<L> {
    type Transaction = Effects<L>;

    fn name(&self) -> String {
        self.name.clone()
    }

    async fn load(&mut self) -> Result<Option<Vec<u8>>, LogError> {
        self.on_thread(L::load).await
    }

    async fn begin(&mut self) -> Result<Effects<L>, LogError> {
        Ok(Effects(Vec::new()))
    }

    async fn commit(&mut self, effects: Effects<L>, record: Vec<u8>) -> Result<(), LogError> {
        self.on_thread(move |log| {
            let mut transaction = log.begin()?;
            effects.0.into_iter().try_for_each(|effect| effect(&mut transaction))?;
            L::commit(transaction, &record)
        })
        .await
    }
}
