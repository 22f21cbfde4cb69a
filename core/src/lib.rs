//! Tickspool's queue semantics. This crate does no I/O, reads no clock, starts no thread and knows nothing of Raft.
//!
//! Two types matter. A [`Store`] is a partition's replicated state, a function of its log. A [`Dispatcher`] wraps the
//! store on the partition's leader: it takes [`Request`]s, decides, writes its decisions as log entries, and gives
//! [`Output`]s once those entries are as durable as each domain asks.
//!
//! This crate is a part of the `tickspool` program, and its API may change in any release.

#![forbid(unsafe_code)]

mod catalog;
mod controller;
mod dispatch;
mod domain;
mod expression;
mod id;
mod key;
mod key_slot;
mod labels;
mod notice;
pub mod offline;
pub mod query;
mod record;
mod request;
mod store;

pub use catalog::{Binding, FileKey, FileReader, NameInfo, User, Users, covers};
pub use dispatch::{DispatchConfig, Dispatcher, Entry, PUSH_CREDIT_BYTES, Space, Watermarks};
pub use domain::{
    App, BUILT_IN_DOMAINS, DOMAIN_FILE_BYTES_MAX, Domain, DomainFile, DomainFileError, Durability, Limits, Mode,
    NotText, Retention, Settings, built_in_domain, dead_letter_domain, dead_letter_origin, decode_text,
    parse_domain_file,
};
pub use expression::{EXPRESSION_BYTES_MAX, Expression, ExpressionError};
pub use id::{
    ClientId, DomainId, Epoch, Generation, LogIndex, NodeId, OwnerId, PartitionId, Place, QueueAddress, QueueId,
    Sequence, ShardId, Timestamp,
};
pub use key::{KEY_BYTES_MAX, Key};
pub use labels::origin_of;
pub use notice::{Code, Notice, Severity};
pub use record::batch::{BATCH_BYTES_MAX, BATCH_MESSAGES_MAX, Message};
pub use record::codec::Malformed;
pub use record::{Failure, RECORD_VERSION};
pub use request::{
    BatchAddress, CatalogRequest, ClientRequest, DeadLetter, Declaration, ExtentBounds, KeyClaim, LetterRefusal,
    Output, PartitionRequest, Placed, Profile, PutBatch, Reader, ReaderPosition, Redelivery, Refusals, Reply, Request,
    Roles, Subscription, Unresolved, ValuesHeld,
};
pub use store::checkpoint::Checkpoint;
pub use store::last_values::LAST_VALUES_MAX;
pub use store::relocate::Census;
pub use store::retention::Shedding;
pub use store::{Store, StoreLimits};
pub use tickspool_wire::admin::Usage;

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x71c5);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
