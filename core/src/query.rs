//! What a node asks of a partition's leader in order to carry out an admin command, and what the leader answers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tickspool_wire::admin::{
    BackupChunk, ClientInfo, ClientSelector, CommandError, FrozenPartition, MessagePage, PeekStart, QueueDetail,
    QueueSummary, ShardSample,
};

use crate::catalog::{Binding, FileKey, FileReader, NameInfo, User, Users};
use crate::domain::{Domain, DomainFile};
use crate::id::{ClientId, NodeId, QueueAddress, QueueId, Sequence, Timestamp};

/// The most queues in one [`QueryAnswer::Queues`], purge or deletion, so that a long list takes many short turns.
pub const QUEUES_PER_PAGE: usize = 128;
/// The most messages in one [`QueryAnswer::Messages`].
pub const PEEK_MESSAGES_MAX: usize = 100_000;
/// The most bytes of their contents, unless there is only one message.
pub const PEEK_BYTES_MAX: usize = 4 << 20;

/// The outcome of a [`Query`]. It comes once all that the leader had decided by then is committed.
pub type QueryResult = Result<QueryAnswer, CommandError>;

/// A question or an order. A domain is named by its own name, never by an alias.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's doc covers its fields")]
pub enum Query {
    /// For the catalog, on partition 0.
    Catalog(CatalogQuery),
    /// Follow these settings.
    Define(Arc<Domain>),
    /// Count the messages that these settings would drop at once.
    CountDropped(Arc<Domain>),
    /// List the queues with the next ids, in one domain or all. A page that is not full is the last.
    Queues { domain: Option<String>, after: QueueId },
    /// Describe a queue's consumers and windows.
    Describe { queue: QueueId },
    /// List stored messages, without consuming them.
    Peek { queue: QueueId, app: Option<String>, start: PeekStart, count: u64, with_data: bool },
    /// Drop the backlog of these queues, for one app or all, and count the messages.
    Purge { queues: Vec<QueueId>, app: Option<String> },
    /// Create the queue at this address, unless it exists.
    Declare { address: QueueAddress, name: String, domain: Arc<Domain> },
    /// Return some of a queue's dead letters to their origin. It is answered once the origin has taken or refused them.
    Redrive { queue: QueueId, order: RedriveOrder },
    /// Collect now the queues that would be collected after their idle time, and count them.
    Collect,
    /// Delete these queues unless one has a client, or holds messages that may not go. Count the messages.
    Delete { queues: Vec<QueueId>, with_messages: bool },
    /// A step of the backup with this id. The replica answers it, since it needs the log and the journal.
    Backup(u64, BackupStep),
}

/// What a backup asks of each partition, in this order. Each step may be repeated.
///
/// The partitions are frozen at slightly different moments. All are prepared before any is frozen, and the catalog's is
/// frozen last, so a dead letter or a queue that passes between two of them meanwhile is not missed by both.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum BackupStep {
    /// Until frozen, keep each dead letter that has been delivered, and the catalog's entry for each deleted queue.
    Prepare,
    /// Freeze the store. It is answered once all that the store holds is committed.
    Freeze,
    /// Give the chunk that starts at this offset.
    Read(u64),
    /// Let go of the frozen store.
    End,
}

/// Which dead letters to return, and where to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RedriveOrder {
    /// The queue where they failed.
    pub origin: QueueAddress,
    /// Its URI.
    pub origin_uri: String,
    /// The app that gave up on them.
    pub app: String,
    /// Each one's sequence and arrival time. The time tells it from a later message that a crash gave the same sequence.
    pub letters: Vec<(Sequence, Timestamp)>,
}

/// A query for the catalog. A change names the revision that it was planned against, and fails if that has passed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's doc covers its fields")]
pub enum CatalogQuery {
    /// What a name stands for.
    Lookup { name: String },
    /// The same for every name that has been used.
    List,
    /// Where one queue of a domain is, or all of them.
    Locate { domain: String, queue: Option<String> },
    /// The address of a queue, which is given one if it has none. An alias is not followed.
    Place { domain: String, queue: String },
    /// Make a name what a domain file says, or on a dry run only check that it could be.
    Apply { name: String, revision: u64, file: DomainFile, is_dry_run: bool },
    /// Remove a name, or have a removed dead-letter domain follow its origin again.
    Rebind { name: String, revision: u64, binding: Binding },
    /// The users.
    Users,
    /// Add, replace or remove a user.
    SetUser { name: String, revision: u64, user: Option<User> },
    /// The digests of the files that a node has read.
    FilesRead(FileReader),
    /// The node has read a file with this digest, or has found it gone.
    NoteFile { reader: FileReader, key: FileKey, digest: Option<u64> },
    /// Answer with [`QueryAnswer::News`] as soon as the users have another revision, or the node is asked something.
    ///
    /// A node watches all the time once it has submitted its files, so a new leader takes the first as its sign to serve.
    Watch { node: NodeId, users_revision: Option<u64> },
    /// Ask a node that watches.
    AskNode { node: NodeId, question: NodeQuestion },
    /// A node's answer to what it was asked.
    Respond { asker: ClientId, clients: Vec<ClientInfo> },
}

/// What one node asks another, by way of the catalog. It is answered with [`QueryAnswer::Clients`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NodeQuestion {
    /// Answer, with no clients, once your shards have been sent the latest users.
    Sync,
    /// List your clients.
    ListClients,
    /// End these clients' connections, and list them.
    Disconnect(ClientSelector),
}

/// What a leader, or a shard, has found or done.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is named for what it holds")]
pub enum QueryAnswer {
    Done,
    Count(u64),
    Queues(Vec<QueueSummary>),
    Queue(Box<QueueDetail>),
    Messages(MessagePage),
    /// The queue was collected after it was located.
    QueueGone,
    Name(NameInfo),
    Names(Vec<NameInfo>),
    Addresses(Vec<QueueAddress>),
    Placed(QueueAddress, Arc<Domain>),
    /// How many dead letters went back to their origin, and how many stay for each reason.
    Redriven {
        returned: u64,
        kept: Vec<(String, u64)>,
    },
    Users(Arc<Users>),
    FilesRead(Vec<(FileKey, Option<u64>)>),
    News {
        users: Option<Arc<Users>>,
        questions: Vec<(ClientId, NodeQuestion)>,
    },
    Clients(Vec<ClientInfo>),
    Shard(Box<ShardSample>),
    Frozen(FrozenPartition),
    BackupChunk(BackupChunk),
}

impl Query {
    /// Whether it may be put to a new leader although the last may have acted on it. A purge that came twice would
    /// take newer messages.
    pub fn is_repeatable(&self) -> bool {
        !matches!(
            self,
            Self::Purge { .. } | Self::Catalog(CatalogQuery::AskNode { question: NodeQuestion::Disconnect(_), .. })
        )
    }
}
