//! What an operator may ask of a partition's leader, and the answers. The JSON that scripts see is made of these, so
//! their field names are a public interface.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tickspool_wire::{Format, Guid};

use crate::domain::{Domain, Mode};
use crate::id::{PartitionId, QueueId};
use crate::meter::Counters;
use crate::store::queue::Usage;

/// The most queues in one [`Answer::Queues`], so that a long list takes many short turns.
pub const QUEUES_PER_PAGE: usize = 128;
/// The most messages in one [`Answer::Messages`].
pub const PEEK_MESSAGES_MAX: usize = 100_000;
/// The most bytes of their contents, unless there is only one message.
pub const PEEK_BYTES_MAX: usize = 4 << 20;

/// A question or an order. A domain is named by its own name, not by one that redirects to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's doc covers its fields")]
pub enum Query {
    /// To the catalog: every domain that has queues.
    Domains,
    /// To the catalog: read the domain's file again. Answered with the domain, which each partition is then told.
    Reload { domain: String },
    /// Follow these settings.
    Define(Arc<Domain>),
    /// To the catalog: refuse opens in the domain, or read its file anew at the next.
    Block { domain: String, is_blocked: bool },
    /// The queues with the next ids, in one domain or all. A page that is not full is the last.
    Queues { domain: Option<String>, after: QueueId },
    /// A queue's consumers and windows.
    Describe { domain: String, queue: String },
    /// Stored messages, without consuming them.
    Peek { domain: String, queue: String, app: Option<String>, start: PeekStart, count: u64, with_data: bool },
    /// Drop the backlog of one queue or all, for one app or all. Answered with the number of messages.
    Purge { domain: String, queue: Option<String>, app: Option<String> },
    /// How much of its room for deduplication each domain has used.
    Deduplication,
    /// Collect now the queues that would be collected after their idle time. Answered with their number.
    Collect,
    /// Delete one queue or all, if empty and unattached, even those that are kept. Answered with their number.
    Delete { domain: String, queue: Option<String> },
}

/// The first message of a [`Query::Peek`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum PeekStart {
    /// The one after this many. A negative number counts from the newest.
    Offset(i64),
    /// The first with this sequence or a later one.
    Sequence(u64),
}

/// The outcome of a [`Query`]. One that changes something comes once that is committed.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is named for what it holds")]
pub enum Answer {
    Done,
    Count(u64),
    Domains(Vec<Arc<Domain>>),
    Queues(Vec<QueueSummary>),
    Queue(Box<QueueDetail>),
    Deduplication(Vec<DeduplicationUsage>),
    /// If a limit ended the answer early, `next` is the sequence from which to ask for the rest.
    Messages {
        messages: Vec<StoredMessage>,
        next: Option<u64>,
    },
    /// The queue is on another partition, if anywhere.
    NoSuchQueue,
    /// Nobody was asked, so it is safe to ask again.
    NoLeader,
    Refused(String),
}

/// One line of a list of queues.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueSummary {
    /// Its domain.
    pub domain: String,
    /// Its name there.
    pub name: String,
    /// Where it lives.
    pub partition: PartitionId,
    /// Its number there.
    pub id: QueueId,
    /// Its domain's mode.
    pub mode: Mode,
    /// What it holds.
    pub stored: Usage,
    /// The most that it may hold.
    pub limit: Usage,
    /// How long ago its oldest message arrived.
    pub oldest_age_ms: Option<u64>,
    /// Its writers.
    pub producers: u32,
    /// Its readers, in every app.
    pub consumers: u32,
    /// None in a broadcast queue.
    pub apps: Vec<AppSummary>,
    /// Since this leader took over.
    pub counters: Counters,
}

/// One app's part in a queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AppSummary {
    /// Its id.
    pub name: String,
    /// The messages that it has yet to confirm.
    pub backlog: u64,
    /// Those of them that its consumers hold.
    pub unconfirmed: u64,
    /// Its readers.
    pub consumers: u32,
}

/// All that shows why a queue is stuck.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueDetail {
    /// As in a list.
    pub summary: QueueSummary,
    /// Poison messages that wait for their dead-letter queue.
    pub dead_letters: u64,
    /// Why messages are not moving, in a sentence for each app that has a reason.
    pub findings: Vec<String>,
    /// The first thousand.
    pub consumers: Vec<ConsumerDetail>,
}

/// One reader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsumerDetail {
    /// The app that it reads for.
    pub app: String,
    /// Its end of its connection.
    pub address: Option<SocketAddr>,
    /// As it gave it.
    pub pid: i32,
    /// The messages that it holds.
    pub unconfirmed: u64,
    /// False while it leaves PUSHes unread in its socket.
    pub is_reading: bool,
    /// What it wants.
    pub subscriptions: Vec<WindowDetail>,
}

/// One subscription.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WindowDetail {
    /// Empty for every message.
    pub expression: String,
    /// Among those with the same expression, only the highest is served.
    pub priority: i32,
    /// The most that may be unconfirmed.
    pub window: Usage,
    /// What is.
    pub used: Usage,
    /// Whether it gets nothing more for now.
    pub is_full: bool,
}

/// What one domain remembers on one partition, against its room there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeduplicationUsage {
    /// The domain.
    pub domain: String,
    /// The keys that it remembers.
    pub keys: u64,
    /// At this many, a new key is refused.
    pub keys_max: u64,
    /// The pairs of a producer and a queue that it remembers.
    pub producers: u64,
    /// At this many, a new pair is refused.
    pub producers_max: u64,
}

/// A message as its queue holds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredMessage {
    /// Its number in the queue.
    pub sequence: u64,
    /// Its GUID.
    pub guid: Guid,
    /// In nanoseconds since the Unix epoch.
    pub arrival_ns: u64,
    /// Of its properties and payload, as sent.
    pub bytes: u32,
    /// Those bytes, if they were asked for.
    pub data: Option<(Format, Bytes)>,
}
