//! Where a consumer keeps its progress.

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
