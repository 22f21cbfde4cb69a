//! The logic of each [delivery mode](crate::modes), as a state machine over a [`Protocol`](super::Protocol).

mod batches;
mod claims;
mod confirms;
mod ledger;
mod positions;
mod reader;
mod receipts;
pub(crate) mod record;

pub use batches::{Due, MicroBatches};
pub use claims::Claims;
pub use confirms::Confirms;
pub use ledger::Ledger;
