//! Why an admin command fails.

use serde::{Deserialize, Serialize};

use super::domain::DomainChange;
use super::id::PartitionId;

/// Why an admin command failed. Nothing was changed, except perhaps after [`NoAnswer`](Self::NoAnswer).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the messages say it")]
pub enum CommandError {
    #[error("{0}")]
    Invalid(String),
    #[error("this session has no admin right for {domain}; authenticate as a user who has")]
    NotAllowed { domain: String },
    #[error("there is no domain {0}")]
    NoSuchDomain(String),
    #[error("the domain {0} was removed; `tickspool domain apply` creates it again")]
    DomainRemoved(String),
    #[error("{alias} is an alias of {target}; to act on that domain, name it")]
    IsAlias { alias: String, target: String },
    #[error("{alias} would redirect to {target}, which redirects again; an alias must name a domain")]
    AliasOfAlias { alias: String, target: String },
    #[error("the domain {0} has queues, so its mode and storage type cannot change")]
    ModeIsFixed(String),
    #[error("the domain {0} has queues, which an alias would hide; empty and remove it first")]
    WouldHideQueues(String),
    #[error("the domain {0} has not been removed; run `tickspool domain remove {0}` first")]
    NotRemoved(String),
    #[error("the domain file {file} is refused: {cause}")]
    InvalidFile { file: String, cause: String },
    #[error("this node has no file for the domain {0}; use `tickspool domain apply`, or ask a node that has one")]
    NoFile(String),
    #[error("{0}; nothing was changed, so repeat it with --yes if you mean it")]
    NeedsConsent(Box<DomainChange>),
    #[error("there is no queue {uri}")]
    NoSuchQueue { uri: String },
    #[error("{uri} has no app {app:?}")]
    NoSuchApp { uri: String, app: String },
    #[error("{uri} is open; stop its clients first")]
    QueueOpen { uri: String },
    #[error(
        "{uri} holds {messages} message(s); consume or purge them first. Only a purge drops retained messages and last values"
    )]
    QueueNotEmpty { uri: String, messages: u64 },
    #[error("there is no user {0:?}")]
    NoSuchUser(String),
    #[error("the user {0:?} exists already")]
    UserExists(String),
    #[error(
        "{0:?} is the last user with the admin right for *, so nobody could manage users afterwards; nothing was changed, so repeat it with --yes if you mean it"
    )]
    WouldLockOut(String),
    #[error("no such client is connected; `tickspool client list` shows those that are")]
    NoSuchClient,
    #[error("the limit is {limit} {what}")]
    Limit { limit: u64, what: String },
    #[error("another command changed {0} at the same moment; try again")]
    Conflict(String),
    #[error("partition {0} has no leader within this node's reach; see `tickspool cluster status`")]
    NoLeader(PartitionId),
    #[error("the leader of partition {0} has not answered, and may or may not have acted")]
    NoAnswer(PartitionId),
    #[error("partition {0} has dropped the backup, because its leader changed or the backup made no progress for 30 s")]
    BackupDropped(PartitionId),
    #[error(
        "partition {0} ran short of room, and reused space that the backup had yet to read; try again under a lighter load, or raise --journal-bytes"
    )]
    BackupOverwritten(PartitionId),
    #[error("the broker is stopping")]
    Stopping,
}
