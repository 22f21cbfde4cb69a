//! What the tools for a stopped data directory need of a store.
//!
//! To look at a sound partition, recover its [`Store`](crate::Store) and ask for its [`QueueSummary`]s and
//! [`StoredMessage`]s. To restore a backup, give each partition's bytes to a [`Restore`], and then [`reconcile`] the
//! stores. To salvage a damaged directory, go through it three times:
//!
//! 1. [`KnownNames`] learns from all partitions what queues and domains are called, since a name that one partition has
//!    lost is usually on another. Each partition's [`PartialCheckpoint`] takes what is left of its checkpoint.
//! 2. Each partition's [`SurvivingRecords`] take its log, its cold data, and what checksums prove of its damaged bytes.
//! 3. [`plan_salvage`] works out the last values and says what is kept and what is lost, and each partition's
//!    [`Rebuild`] copies what is kept.

mod checksums;
mod feed_facts;
mod feed_plan;
mod names;
mod partial_checkpoint;
mod partial_feeds;
mod plan;
mod rebuild;
mod records;
mod restore;
mod settings;
mod view;

pub use self::checksums::{checksum_as_posted, repair_one_byte};
pub use self::feed_plan::{RetainedOutcome, ValuesOutcome};
pub use self::names::KnownNames;
pub use self::partial_checkpoint::PartialCheckpoint;
pub use self::plan::{QueueOutcome, plan_salvage};
pub use self::rebuild::Rebuild;
pub use self::records::SurvivingRecords;
pub use self::restore::{Restore, reconcile, write_for_restore};
pub use self::view::{CatalogSummary, QueueSummary, StoredMessage};
