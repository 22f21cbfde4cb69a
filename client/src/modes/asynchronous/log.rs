//! Where an async consumer keeps its progress.

use crate::modes::LogError;

/// [`Log`](crate::modes::Log) for storage with an async driver, such as a pool of database connections.
/// [`BlockingLog`](super::BlockingLog) makes one of any `Log`.
///
/// A consumer never cancels a commit. If its own caller is cancelled, it goes on with the commit in the next call.
pub trait AsyncLog: Send + 'static {
    /// Collects effects. Dropping it must undo them.
    type Transaction: Send + 'static;

    /// What to call this log in errors, such as its table.
    fn name(&self) -> String;

    /// The last record committed, which must be durable by now. `None` only if there has never been one.
    fn load(&mut self) -> impl Future<Output = Result<Option<Vec<u8>>, LogError>> + Send;

    /// Starts a transaction. It must be safe to cancel.
    fn begin(&mut self) -> impl Future<Output = Result<Self::Transaction, LogError>> + Send;

    /// Makes the effects and `record` durable. A crash must leave both or neither.
    fn commit(
        &mut self,
        transaction: Self::Transaction,
        record: Vec<u8>,
    ) -> impl Future<Output = Result<(), LogError>> + Send;
}
