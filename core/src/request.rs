//! What a partition's leader is asked, and what it gives out.
//!
//! These are plain values whose bulk is shared [`Bytes`], so they cross to another core as cheaply as they stay on one.
//! Between nodes they travel in postcard's encoding, where the order of variants and fields is part of the protocol.
//! Between one sender and one partition they keep their order. A `handle` is the client's own number for a queue.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tickspool_wire::admin::ClientAddress;
use tickspool_wire::admin::{CommandError, Usage};
use tickspool_wire::control::{Backlog, Status};
use tickspool_wire::{
    AckCause, Features, FeedRequest, Format, Guid, Position, Progress, PutIter, Receipt, Step, Until, Uri,
};

use crate::domain::Domain;
use crate::expression::Expression;
use crate::id::{ClientId, DomainId, OwnerId, PartitionId, Place, QueueAddress, QueueId, Sequence};
use crate::notice::Notice;
use crate::query::{Query, QueryResult};
use crate::record::batch::{MESSAGE_HEADER_BYTES, Message};

/// An input to a [`Dispatcher`](crate::Dispatcher).
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// From a client's session.
    Client(ClientId, ClientRequest),
    /// From another partition.
    Partition(PartitionRequest),
}

/// What a session asks on its client's behalf.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's doc covers its fields")]
pub enum ClientRequest {
    /// Asks the catalog where a queue lives, creating it if need be. Answered by [`Reply::Resolved`].
    Resolve { handle: u32, uri: Box<Uri> },
    /// Takes up roles that the handle does not have yet. Answered by [`Reply::Opened`] or [`Reply::Retired`].
    Open { handle: u32, declaration: Arc<Declaration>, profile: Profile, roles: Box<Roles> },
    /// Replaces a reader's subscriptions. [`Reply::Configured`] follows the last PUSH under the old ones.
    Configure { handle: u32, sub_id: u32, subscriptions: Vec<Subscription> },
    /// Gives up roles. [`Reply::Closed`] follows their last ACK and PUSH, once their confirms are durable.
    Close { handle: u32, roles: Box<Roles> },
    /// Posts messages. Answered by [`Reply::Acked`].
    Put(PutBatch),
    /// The body of a CONFIRM event. Records for handles on other partitions are skipped.
    Confirm(Bytes),
    /// The body of a REJECT event, likewise.
    Reject(Bytes),
    /// This many bytes of PUSHes have left for the client.
    Credit(usize),
    /// The client is gone. If that was `orderly`, no attempt is counted as failed, and [`Reply::Detached`] follows.
    Detach { orderly: bool },
    /// The broker is stopping: push nothing more to this client. Answered by [`Reply::Holding`], and may be repeated.
    Quiesce,
    /// From an operator. Answered by [`Reply::Answer`].
    Query(Box<Query>),
}

/// What partitions tell each other.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's doc covers its fields")]
pub enum PartitionRequest {
    /// To the catalog.
    Catalog(CatalogRequest),
    /// From the catalog: a domain's settings.
    Define(Arc<Domain>),
    /// From the catalog: a queue that the partition should have.
    Declare(Arc<Declaration>),
    /// What a domain holds on the sending partition, and whether the domain's quota has refused a PUT there.
    Usage { from: PartitionId, domain: DomainId, usage: Usage, has_refused: bool },
    /// From the catalog: a dead letter for this queue.
    Deliver { declaration: Arc<Declaration>, letter: Box<DeadLetter> },
    /// To a dead letter's source: the letter is durable at its destination, or else why it is not.
    LetterAnswered { queue: QueueId, number: u64, outcome: Result<(), LetterRefusal> },
    /// To the origin of some dead letters: take them again.
    Redeliver(Box<Redelivery>),
    /// To the queue that holds them: all are durable at their origin, except those that it refused for `reason`.
    RedriveAnswered { queue: QueueId, number: u64, refused: Vec<Range<Sequence>>, reason: String },
}

/// What a partition tells the catalog.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's doc covers its fields")]
pub enum CatalogRequest {
    /// The partition has a new leader, which may have missed what its predecessor was told.
    Greet(PartitionId),
    /// The queue has been collected.
    Release { domain: DomainId, name: String, address: QueueAddress },
    /// A dead letter, to be passed on to the queue at `target`.
    Route { target: Box<Uri>, letter: Box<DeadLetter> },
}

/// Why the catalog gives no address for a queue.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Unresolved {
    /// The name leads to no domain. The asker's node may have a new file for it.
    #[error(transparent)]
    Domain(CommandError),
    /// The queue cannot be made now.
    #[error("{}", .0.message)]
    Refused(Status),
}

/// A partition's answer to a session.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's doc covers its fields")]
pub enum Reply {
    /// Where the queue lives.
    Resolved { handle: u32, outcome: Result<Arc<Declaration>, Unresolved> },
    /// The roles are taken up, under these settings. The progress is that of the producer which the roles name, and the
    /// backlog that of their consumer's app.
    Opened {
        handle: u32,
        outcome: Result<Arc<Domain>, Status>,
        progress: Option<Progress>,
        placed: Option<Placed>,
        backlog: Option<Backlog>,
    },
    /// The queue was collected after it was resolved. Resolve it again.
    Retired { handle: u32 },
    /// The subscriptions are replaced, or else the old ones stand.
    Configured { handle: u32, outcome: Result<(), Status> },
    /// To the relay, ahead of the PUSHes that it covers: what to tell the next leader about this reader.
    KeyClaim { handle: u32, sub_id: u32, claim: KeyClaim },
    /// The roles are given up.
    Closed { handle: u32 },
    /// Every message of the batch is decided, and those that were stored are as durable as the domain asks.
    Acked { batch: u64, refusals: Refusals },
    /// To the relay: where these readers of feeds are once it has the next PUSHes, which follow at once.
    Positions(Vec<ReaderPosition>),
    /// Whole PUSH and MARK events. Their length is owed back as [`ClientRequest::Credit`].
    Pushes(Bytes),
    /// The same, in three pieces, because the last message is large enough to share rather than copy.
    SharedPush { head: Bytes, data: Bytes, padding: Bytes },
    /// The outcomes of confirms. Each names the messages that it covers, so any may be lost without harm.
    Receipts(Vec<Receipt>),
    /// This many bytes of CONFIRM and REJECT events have taken effect, durably. Small amounts are added up first.
    Settled(usize),
    /// A leader cannot go on serving one of the client's queues, for this reason. Its connection must end.
    Evicted(String),
    /// Nothing more will come from this partition.
    Detached,
    /// The client holds this many messages, and its confirms so far are durable.
    Holding(u64),
    /// The outcome of a query.
    Answer(QueryResult),
    /// From the relay, a few times a second: this node has had no leader for the partition for a moment.
    NoLeader { is_led_elsewhere: bool },
}

/// What a [`Dispatcher`](crate::Dispatcher) wants done.
#[derive(Debug)]
pub enum Output {
    /// Send this to a client's session.
    Reply(ClientId, Reply),
    /// Send this to a partition's leader.
    Send(PartitionId, PartitionRequest),
    /// Read this batch from the journal, and hand it to [`Dispatcher::loaded`](crate::Dispatcher::loaded).
    Load(BatchAddress),
    /// The catalog lacks this domain. Have the node submit its file, if it has one.
    DomainWanted(String),
    /// Log this.
    Notice(Notice),
}

/// A stored batch or a stretch of retained ones, and where it lies on this member's disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchAddress {
    /// Its queue.
    pub queue: QueueId,
    /// Its first message.
    pub first: Sequence,
    /// Its first byte.
    pub place: Place,
    /// Its length in bytes.
    pub length: u32,
    /// Present for retained batches. Other records and the journal's headers may lie between those.
    pub extent: Option<ExtentBounds>,
}

/// What it takes to pick a queue's retained batches out of a stretch of the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExtentBounds {
    /// The sequence after their last message.
    pub end: Sequence,
    /// From the first batch to the end of the entry that holds it.
    pub first_entry_bytes: u32,
}

/// All that a partition needs to create a queue.
///
/// An open carries one too, so it does not matter whether the catalog's own copy arrives first.
#[derive(Debug, Serialize, Deserialize)]
pub struct Declaration {
    /// Where the queue lives.
    pub address: QueueAddress,
    /// Its name within the domain.
    pub name: String,
    /// Its domain.
    pub domain: Arc<Domain>,
}

/// What a client's identity says of how to serve it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    /// What it can read.
    pub features: Features,
    /// The client id in its GUIDs.
    pub producer: [u8; 6],
    /// Its end of the connection, for operators.
    pub address: Option<ClientAddress>,
    /// Its process, likewise.
    pub pid: i32,
}

/// The ways in which a handle is attached to its queue.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Roles {
    /// It posts.
    pub writer: bool,
    /// It consumes.
    pub reader: Option<Reader>,
    /// On an open: the named producer whose progress the answer is to give.
    pub producer: Option<u64>,
    /// On an open: the queue is never to be collected for being idle.
    pub keeps_queue: bool,
    /// On an open: refuse a reader whose app the domain does not list. A relay that repeats the open to a new leader
    /// leaves this out, so a reader whose app has been removed since stays attached.
    pub needs_listed_app: bool,
    /// On an open: a relay is repeating it to a new leader, and counts on an answer in the order of its requests.
    pub is_repeated: bool,
}

/// One consumer on a handle.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reader {
    /// The client's number for it.
    pub sub_id: u32,
    /// The app that it reads for.
    pub app: String,
    /// Whether it must be that app's only consumer.
    pub is_exclusive: bool,
    /// What the last leader said of it, if a relay is repeating the open.
    pub key_claim: Option<KeyClaim>,
    /// What it has of the last values, if a relay is repeating the open.
    pub values_held: ValuesHeld,
    /// What it asks for if it reads the queue as a feed. A broadcast queue's readers all do, whether they ask or not.
    pub feed: Option<FeedRequest>,
}

/// Where a reader of a feed has been put.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Placed {
    /// Its position, if it has one to resume from.
    pub after: Option<Position>,
    /// The sequence of the queue's newest message, or 0.
    pub end: u64,
}

impl Placed {
    /// Makes the request that was answered with this mean the same when it is made again.
    pub fn pin(&self, request: &mut FeedRequest) {
        request.resumes_after = self.after;
        request.until = request.until.map(|until| if until == Until::Now { Until::Sequence(self.end) } else { until });
    }
}

/// How far a reader of a feed has been served.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReaderPosition {
    /// Its queue.
    pub handle: u32,
    /// The client's number for it.
    pub sub_id: u32,
    /// `None` while it is being sent a snapshot.
    pub after: Option<Position>,
    /// See [`FeedRequest::newest_conflated`].
    pub newest_conflated: Option<Position>,
    /// What it has of the last values.
    pub values_held: ValuesHeld,
}

/// Lets a new leader tell whether a reader of last values can go on from its position.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ValuesHeld {
    /// A digest of the filter that its last snapshot was taken with.
    pub(crate) filter: Option<u64>,
    /// Whether it is a stock listener that has been sent a key, which it keeps until it is told to drop that.
    pub(crate) has_keys: bool,
}

/// Lets a consumer keep its keys under a leader that has not seen what it was sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KeyClaim {
    pub(crate) owner: OwnerId,
    /// It has been sent no message from this one on.
    pub(crate) pushed_below: Sequence,
}

/// What a consumer wants, and how much of it at a time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscription {
    /// The id that its PUSHes carry.
    pub id: u32,
    /// Which messages.
    pub expression: Expression,
    /// Among subscriptions with the same text, only the highest is served.
    pub priority: i32,
    /// The most that may be outstanding. Zero in either pauses it.
    pub window: Usage,
}

impl Subscription {
    pub(crate) fn is_paused(&self) -> bool {
        self.window.messages == 0 || self.window.bytes == 0
    }
}

/// Consecutive PUT messages for one handle, each of which has passed validation.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PutBatch {
    /// The queue.
    pub handle: u32,
    /// The session's number for the batch.
    pub number: u64,
    /// The messages as they arrived: at most [`BATCH_MESSAGES_MAX`](crate::BATCH_MESSAGES_MAX).
    pub messages: Bytes,
    /// For a client that makes no GUIDs, the tick of the first message's. The others count on from it.
    pub first_tick: Option<u64>,
    /// GUIDs with this client id are one producer's own series. Any other is a key.
    pub producer: [u8; 6],
}

impl PutBatch {
    /// The GUID that the broker gives to a message whose client makes none.
    pub fn guid_for(tick: u64, producer: [u8; 6]) -> Guid {
        Guid::from_parts(0, tick, producer)
    }

    /// Each message, with the step of a named producer if it states one.
    pub(crate) fn puts(&self) -> impl Iterator<Item = (Message<'_>, Option<Step>)> {
        Puts { puts: PutIter::new(&self.messages), next_tick: self.first_tick, producer: self.producer }
    }
}

/// A type of its own, since a closure's call cannot be made to inline.
struct Puts<'a> {
    puts: PutIter<'a>,
    next_tick: Option<u64>,
    producer: [u8; 6],
}

impl<'a> Iterator for Puts<'a> {
    type Item = (Message<'a>, Option<Step>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let put = self.puts.next()?.ok()?;
        let guid = match &mut self.next_tick {
            None => put.guid,
            Some(tick) => PutBatch::guid_for(std::mem::replace(tick, tick.wrapping_add(1)), self.producer),
        };
        Some((Message { guid, format: put.format, crc: put.crc, data: put.data }, put.step))
    }
}

/// The messages of a batch that were not stored, by their positions in it, and why. A duplicate is among them, although
/// its producer is told of success.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusals(Vec<(Range<usize>, AckCause)>);

impl Refusals {
    /// Refuses every message of a batch for one cause.
    pub fn all(cause: AckCause) -> Self {
        Self(vec![(0..usize::MAX, cause)])
    }

    /// Whether every message was accepted.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Why the message at `position` was not stored, or `None` if it was not refused.
    #[inline]
    pub fn cause_at(&self, position: usize) -> Option<AckCause> {
        let (range, cause) = self.0.get(self.0.partition_point(|(range, _)| range.end <= position))?;
        range.contains(&position).then_some(*cause)
    }

    /// Adds a message that comes after all those that are listed.
    pub(crate) fn push(&mut self, position: usize, cause: AckCause) {
        match self.0.last_mut() {
            Some((range, last)) if range.end == position && *last == cause => range.end += 1,
            _ => self.0.push((position..position + 1, cause)),
        }
    }

    /// Each cause, with the number of consecutive messages that it refused.
    pub(crate) fn runs(&self) -> impl Iterator<Item = (AckCause, usize)> {
        self.0.iter().map(|(range, cause)| (*cause, range.len()))
    }
}

/// A poison message, with its origin and the reason among its properties where they fit.
#[derive(Debug, Serialize, Deserialize)]
pub struct DeadLetter {
    /// The queue that it comes from.
    pub source: QueueAddress,
    /// Rises with each letter of that queue.
    pub number: u64,
    /// Its own GUID. The message's is among its properties.
    pub guid: Guid,
    /// How to read `data`.
    pub format: Format,
    /// The CRC-32C of `data`.
    pub crc: u32,
    /// Properties and payload.
    pub data: Bytes,
}

impl DeadLetter {
    /// The answer for the partition that sent it.
    pub fn answer(&self, outcome: Result<(), LetterRefusal>) -> PartitionRequest {
        PartitionRequest::LetterAnswered { queue: self.source.queue, number: self.number, outcome }
    }
}

/// Dead letters on their way back to one app of their origin.
#[derive(Debug, Serialize, Deserialize)]
pub struct Redelivery {
    /// The queue that holds them.
    pub source: QueueAddress,
    /// Rises with each redrive from that queue.
    pub number: u64,
    /// Their origin, on the partition that this is sent to.
    pub origin: QueueId,
    /// Its URI.
    pub origin_uri: String,
    /// The app that gave up on them.
    pub app: String,
    /// In order. There are at most [`BATCH_MESSAGES_MAX`](crate::BATCH_MESSAGES_MAX).
    pub letters: Vec<ReturnedLetter>,
}

/// The message that a dead letter was made from.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReturnedLetter {
    /// The letter's sequence in the queue that holds it.
    pub(crate) sequence: Sequence,
    pub(crate) guid: Guid,
    pub(crate) format: Format,
    pub(crate) crc: u32,
    pub(crate) data: Bytes,
}

impl Redelivery {
    /// At least what the letters add to the log of a queue with this many apps.
    pub(crate) fn logged_bytes(&self, apps: usize) -> usize {
        // Each letter may be a range of its own in the receipt, and each other app is given one confirm.
        self.letters.iter().map(|letter| MESSAGE_HEADER_BYTES + letter.data.len() + 16).sum::<usize>() + 40 * apps
    }
}

/// Why a dead letter's destination has not taken it.
#[derive(Debug, Serialize, Deserialize)]
pub struct LetterRefusal {
    /// The reason, for the broker's log.
    pub reason: String,
    /// Whether a letter of that size could never be taken there.
    pub is_too_large: bool,
}

impl From<String> for LetterRefusal {
    fn from(reason: String) -> Self {
        Self { reason, is_too_large: false }
    }
}
