//! The logic of each [delivery mode](crate::modes), as a state machine over a [`Protocol`](super::Protocol).

mod batches;
mod claims;
mod confirms;
mod ledger;
mod positions;
mod reader;
mod receipts;
pub(crate) mod record;
mod source;

pub use batches::{Due, Job, MicroBatch, MicroBatches};
pub use claims::Claims;
pub use confirms::Confirms;
pub use ledger::Ledger;
pub use source::Source;
