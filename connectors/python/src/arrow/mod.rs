//! Messages as Arrow record batches.

mod batches;
mod column;
mod export;
mod range;

pub(crate) use self::export::{Table, replay, table};
