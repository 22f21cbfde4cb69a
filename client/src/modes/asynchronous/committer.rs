//! Keeps a commit alive when the call that began it is cancelled.

use std::pin::Pin;

use super::log::AsyncLog;
use crate::modes::{LogError, LogFault};

type Commit<L> = Pin<Box<dyn Future<Output = (L, Result<(), LogError>)> + Send>>;

/// It has either the log, or the commit that has the log.
pub(super) struct Committer<L> {
    log: Option<L>,
    commit: Option<Commit<L>>,
}

impl<L: AsyncLog> Committer<L> {
    pub(super) fn new(log: L) -> Self {
        Self { log: Some(log), commit: None }
    }

    pub(super) fn log(&self) -> Option<&L> {
        self.log.as_ref()
    }

    /// Call [`finish`](Self::finish) first.
    pub(super) async fn begin(&mut self) -> Result<L::Transaction, LogFault> {
        self.log.as_mut().ok_or(LogFault::Interrupted)?.begin().await.map_err(LogFault::failed)
    }

    /// Starts a commit, which [`finish`](Self::finish) carries out.
    pub(super) fn start(&mut self, transaction: L::Transaction, record: Vec<u8>) {
        let mut log = self.log.take().expect("a transaction begins only once the last commit is over");
        self.commit = Some(Box::pin(async move {
            let outcome = log.commit(transaction, record).await;
            (log, outcome)
        }));
    }

    /// Waits for the commit that is under way, and tells whether there was one.
    pub(super) async fn finish(&mut self) -> Result<bool, LogFault> {
        let Some(commit) = &mut self.commit else { return Ok(false) };
        let (log, outcome) = commit.await;
        (self.log, self.commit) = (Some(log), None);
        outcome.map(|()| true).map_err(LogFault::failed)
    }
}

impl<L> std::fmt::Debug for Committer<L> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Committer").field("is_committing", &self.commit.is_some()).finish_non_exhaustive()
    }
}
