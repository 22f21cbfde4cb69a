//! Admin commands and their answers, as typed values.
//!
//! In an admin session that has negotiated `TICKSPOOL:ADMIN`, the text of each command is a [`Command`] as JSON. The
//! answer is a `Result<Answer, CommandError>` as one line of JSON, cut into as many responses as it needs.
//!
//! The command line prints these types for `--json`, so scripts depend on their field names.

mod address;
mod answer;
mod backup;
mod cluster;
mod command;
mod domain;
mod error;
mod id;
mod queue;
mod stats;
mod usage;
mod user;

pub use self::address::ClientAddress;
pub use self::answer::Answer;
pub use self::backup::{BackupChunk, FrozenPartition};
pub use self::cluster::{ClientInfo, ClusterStatus, Concern, NodeReport, PartitionStatus, Standing};
pub use self::command::{ClientSelector, Command, Consent, PeekStart};
pub use self::domain::{DomainChange, DomainInfo, Durability, Mode, Risk, SettingChange};
pub use self::error::CommandError;
pub use self::id::{NodeId, PartitionId, ShardId};
pub use self::queue::{
    AppSummary, ConsumerDetail, MessagePage, QueueDetail, QueueSummary, RedriveReport, Retained, StoredData,
    StoredMessage, WindowDetail,
};
pub use self::stats::{
    DeduplicationUsage, DomainCounters, Histogram, Latencies, LeaderSample, PartitionSample, QueueCounters,
    ShardSample, Stages,
};
pub use self::usage::Usage;
pub use self::user::{Rights, UserChange, UserList};

/// The most text in one response of a typed answer. Escaped once more as JSON, it still fits a control event.
pub const ANSWER_PART_BYTES_MAX: usize = 256 << 10;
