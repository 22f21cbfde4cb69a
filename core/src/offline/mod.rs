//! What the tools for a stopped data directory need of a store.
//!
//! To look at a sound partition, recover its [`Store`](crate::Store) and ask for its [`QueueSummary`]s and
//! [`StoredMessage`]s. To salvage a damaged directory, go through it three times:
//!
//! 1. A [`Survey`] of all partitions learns what queues and domains are called, since a name that one partition has
//!    lost is usually on another. Each partition's [`Snapshot`] takes what is left of its checkpoint.
//! 2. Each partition's [`Remains`] take its log and its cold data, and whatever can be proved of its damaged bytes.
//! 3. [`reckon`] says what is kept and what is lost, and each partition's [`Rebuild`] copies what is kept.

mod proof;
mod rebuild;
mod reckoning;
mod remains;
mod survey;
mod view;

pub use self::proof::{checksum_as_posted, mend_one_byte};
pub use self::rebuild::Rebuild;
pub use self::reckoning::{QueueFate, SALVAGED_DOMAIN, reckon};
pub use self::remains::Remains;
pub use self::survey::{Snapshot, Survey};
pub use self::view::{QueueSummary, StoredMessage};
