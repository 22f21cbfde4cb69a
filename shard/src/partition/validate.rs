//! Checks the numbers in a peer's message before anything indexes by them or does arithmetic with them.
//!
//! The frame's checksum has shown that the message is what the peer sent. These checks are for a peer that is at fault
//! itself: its message is dropped, and this node goes on.

use tickspool_core::query::Query;
use tickspool_core::{
    BATCH_MESSAGES_MAX, CatalogRequest, ClientRequest, Declaration, PartitionId, PartitionRequest, PutBatch, Reply,
    Request,
};
use tickspool_journal::CheckpointMeta;
use tickspool_wire::PutIter;

use super::consensus::{LogChecksums, MEMBERSHIP, RECORDS};
use super::membership::Membership;
use crate::config::ShardConfig;
use crate::peer::message::{
    ClockReadings, LogEntry, PeerMessage, RaftKind, RaftMessage, ReplicaId, SnapshotHead, SnapshotPart, Status,
};

/// No index, id, count or size comes near this, and sums of many such numbers still fit a `u64`.
const COUNT_MAX: u64 = 1 << 56;
/// A generation holds a term in 32 bits.
const TERM_MAX: u64 = u32::MAX as u64;
/// This is in the year 2262.
const TIME_MAX: u64 = i64::MAX as u64;
/// A PUT's header alone is this long.
const PUT_BYTES_MIN: usize = 36;

/// What is wrong with a message, as the end of a sentence that starts with "it has".
type Verdict = Result<(), &'static str>;

fn require(holds: bool, fault: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(fault) }
}

fn counts(numbers: &[u64]) -> Verdict {
    require(numbers.iter().all(|&number| number <= COUNT_MAX), "an impossibly large number")
}

/// What a message's numbers must fit.
pub(super) struct Bounds<'a> {
    pub(super) config: &'a ShardConfig,
    pub(super) partition: PartitionId,
    pub(super) replica: ReplicaId,
}

impl Bounds<'_> {
    pub(super) fn check(&self, message: &PeerMessage) -> Verdict {
        match message {
            PeerMessage::Status(status) => self.check_status(status),
            PeerMessage::Raft(message) => check_raft(message),
            PeerMessage::Request(_, Request::Client(_, request)) => self.check_client_request(request),
            PeerMessage::Request(_, Request::Partition(request)) => self.check_partition_request(request),
            PeerMessage::Reply(client, reply) => {
                require(client.shard.0 < self.config.shard_count, "a shard that this node lacks")?;
                self.check_reply(reply)
            }
            PeerMessage::Snapshot(_, SnapshotPart::Begin(head)) => check_snapshot(head),
            PeerMessage::Snapshot(_, SnapshotPart::Batch(address, bytes)) => {
                // Retained batches come without the other records that lay between them.
                let length_min = if address.extent.is_some() { 1 } else { address.length as usize };
                let fits = (length_min..=address.length as usize).contains(&bytes.len());
                require(fits, "a batch of another length than it states")?;
                counts(&[address.first.0, address.extent.map_or(0, |extent| extent.end.0)])
            }
            _ => Ok(()),
        }
    }

    fn check_partition(&self, partition: PartitionId) -> Verdict {
        require(partition.0 < self.config.partition_count, "a partition that does not exist")
    }

    fn check_own_queue(&self, declaration: &Declaration) -> Verdict {
        require(declaration.address.partition == self.partition, "a queue of another partition")?;
        counts(&[declaration.address.queue.0, declaration.domain.revision])
    }

    fn check_status(&self, status: &Status) -> Verdict {
        let is_distinct = status.replica.is_none_or(|replica| replica.id.0 != 0 && replica.id != self.replica);
        require(is_distinct, "a replica id that cannot be its own")?;
        let has_start = status.history.as_ref().is_some_and(|history| !history.starts.is_empty());
        require(
            has_start == status.replica.is_some() && has_start == status.history.is_some(),
            "a replica without a start",
        )?;
        let ClockReadings { wall, vote, log } = status.clocks;
        require(wall.max(vote).max(log.unwrap_or(0)) <= TIME_MAX, "an impossible time")
    }

    fn check_client_request(&self, request: &ClientRequest) -> Verdict {
        match request {
            ClientRequest::Open { declaration, .. } => self.check_own_queue(declaration),
            ClientRequest::Put(batch) => check_puts(batch),
            ClientRequest::Query(query) => match &**query {
                Query::Redrive { order, .. } => self.check_partition(order.origin.partition),
                Query::Declare { address, domain, .. } => counts(&[address.queue.0, domain.revision]),
                _ => Ok(()),
            },
            _ => Ok(()),
        }
    }

    fn check_partition_request(&self, request: &PartitionRequest) -> Verdict {
        match request {
            PartitionRequest::Catalog(CatalogRequest::Greet(partition)) => self.check_partition(*partition),
            PartitionRequest::Define(domain) => counts(&[domain.revision]),
            PartitionRequest::Declare(declaration) => self.check_own_queue(declaration),
            PartitionRequest::Catalog(CatalogRequest::Release { address, .. }) => {
                self.check_partition(address.partition)
            }
            PartitionRequest::Usage { from, usage, .. } => {
                self.check_partition(*from).and(counts(&[usage.messages, usage.bytes]))
            }
            PartitionRequest::Catalog(CatalogRequest::Route { letter, .. }) => {
                self.check_partition(letter.source.partition)
            }
            PartitionRequest::Redeliver(redelivery) => self
                .check_partition(redelivery.source.partition)
                .and(counts(&[redelivery.origin.0]))
                .and(require(redelivery.letters.len() <= BATCH_MESSAGES_MAX, "too many messages")),
            PartitionRequest::Deliver { declaration, letter, .. } => self
                .check_own_queue(declaration)
                .and(self.check_partition(letter.source.partition))
                .and(require(letter.number <= TIME_MAX, "a dead letter whose number is no time")),
            _ => Ok(()),
        }
    }

    fn check_reply(&self, reply: &Reply) -> Verdict {
        match reply {
            Reply::Resolved { outcome: Ok(declaration), .. } => self.check_partition(declaration.address.partition),
            Reply::NoLeader { .. } => Err("a reply that only a relay gives"),
            _ => Ok(()),
        }
    }
}

fn check_puts(batch: &PutBatch) -> Verdict {
    // Only a batch that has room for too many messages is counted, which spares most of them a second walk.
    let may_be_too_many = batch.messages.len() > BATCH_MESSAGES_MAX * PUT_BYTES_MIN;
    require(!may_be_too_many || PutIter::new(&batch.messages).nth(BATCH_MESSAGES_MAX).is_none(), "too many messages")
}

/// The `raft` crate trusts its peers, and panics at a message that no correct one could have sent.
fn check_raft(message: &RaftMessage) -> Verdict {
    let &RaftMessage { kind, term, log_term, index, commit, commit_term, reject_hint, .. } = message;
    counts(&[index, commit, reject_hint])?;
    // Raft takes a message of term 0 for a local command. Only a refusal of a pre-vote can honestly have that term.
    let is_term_sound = (1..=TERM_MAX).contains(&term) || (term == 0 && kind == RaftKind::PreVoteResponse);
    require(is_term_sound && log_term.max(commit_term) <= TERM_MAX, "an impossible term")?;
    if kind != RaftKind::Append {
        return require(message.entries.is_empty(), "entries where none belong");
    }
    let terms = [log_term].into_iter().chain(message.entries.iter().map(|entry| entry.term)).chain([term]);
    require(terms.is_sorted() && (log_term == 0) == (index == 0), "terms that are out of order")?;
    message.entries.iter().try_for_each(check_entry)
}

fn check_entry(entry: &LogEntry) -> Verdict {
    require(entry.term > 0 && entry.time <= TIME_MAX, "an entry with an impossible term or time")?;
    match entry.kind {
        RECORDS => Ok(()),
        MEMBERSHIP => require(Membership::decode(&entry.data).is_some(), "a malformed membership"),
        _ => Err("an entry of an unknown kind"),
    }
}

fn check_snapshot(head: &SnapshotHead) -> Verdict {
    counts(&[head.index, head.live_bytes, head.checkpoint_bytes])?;
    require(head.index > 0 && (1..=head.leader_term).contains(&head.term), "an impossible last entry")?;
    require(LogChecksums::decode(&head.checksums, head.term).is_some(), "malformed log checksums")?;
    let fits = head.membership.len() <= CheckpointMeta::MEMBERSHIP_BYTES_MAX;
    require(fits && Membership::decode(&head.membership).is_some(), "a malformed membership")
}
