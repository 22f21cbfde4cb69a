//! Where a consumer keeps its progress, and what can be wrong there.

use tickspool_wire::printable;

use crate::Error;

/// Any failure of a [`Log`]'s storage.
pub type LogError = Box<dyn std::error::Error + Send + Sync>;

/// Durable storage for one record, which each commit replaces together with the application's effects.
///
/// The record is opaque and carries its own checksum. It lists the messages whose effects are committed and whose
/// confirms have no receipt yet, as ranges: about 100 bytes for a consumer that gets every message, and at most 38
/// more for each gap, of which there are never more than 262,144. A checkpoint's record also holds its state.
///
/// Whoever makes a log must see to it that no other process has the same one open. `examples/sqlite.rs` keeps one in a
/// row of a database.
pub trait Log {
    /// Collects effects. Dropping it must undo them.
    type Transaction<'a>
    where
        Self: 'a;

    /// What to call this log in errors, such as its file.
    fn name(&self) -> String;

    /// The last record committed, which must be durable by now. `None` only if there has never been one.
    fn load(&mut self) -> Result<Option<Vec<u8>>, LogError>;

    /// Starts a transaction.
    fn begin(&mut self) -> Result<Self::Transaction<'_>, LogError>;

    /// Makes the effects and `record` durable. A crash must leave both or neither.
    fn commit(transaction: Self::Transaction<'_>, record: &[u8]) -> Result<(), LogError>;
}

/// Why a consumer cannot go on from its log or checkpoint. None of these is ever taken for a fresh start.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LogFault {
    /// Its checksum or its content is wrong.
    #[error("it is damaged; starting afresh could repeat or lose effects, so that is left to you")]
    Damaged,
    /// Another mode wrote it, or a later version.
    #[error("it was written by another mode or version")]
    OtherFormat,
    /// It follows the queue or app with this URI.
    #[error("it belongs to {}; give each queue and app its own", printable(.0))]
    OtherQueue(String),
    /// Its state was computed by these steps.
    #[error("it is a checkpoint of other processing steps, \"{}\"", printable(.0))]
    OtherSteps(String),
    /// Its state is not of the type asked for.
    #[error("its state is of another type; give changed steps a new name and a new checkpoint")]
    OtherState,
    /// The broker's queue is not the one that it follows. See [`Source::accept_new_queue`](super::Source).
    #[error(
        "the broker does not know its last message, so it has lost data or is another broker; if that is expected, accept the new queue"
    )]
    QueueReplaced,
    /// Something else has it open.
    #[error("another process is using it")]
    InUse,
    /// The file that it appends to is no longer as it was left.
    #[error("the output {0:?} has lost or changed what was written to it; put that back, or remove both")]
    OutputChanged(std::path::PathBuf),
    /// A commit or a batch failed part of the way.
    #[error("an earlier step failed part of the way; open the consumer again to go on from what is saved")]
    Interrupted,
    /// Its storage failed, in these words.
    #[error("{0}")]
    Failed(String),
}

impl LogFault {
    pub(crate) fn failed(error: impl ToString) -> Self {
        Self::Failed(error.to_string())
    }

    pub(crate) fn of(self, log_name: &str) -> Error {
        Error::Log { name: log_name.into(), fault: self }
    }
}
