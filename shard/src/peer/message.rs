//! What the replicas of one partition say to each other.
//!
//! Between nodes these travel in postcard's encoding, so the order of variants and fields is part of the protocol.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tickspool_core::{BatchAddress, ClientId, Generation, Reply, Request};
pub use tickspool_wire::admin::{Concern, NodeId};

/// The version of these messages. Nodes that differ in it do not connect.
pub const PEER_PROTOCOL_VERSION: u16 = 2;

/// One data directory, as Raft knows it. A directory that is made anew has another, so it cannot take back a vote or
/// an acknowledgement that its predecessor gave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ReplicaId(pub(crate) u64);

impl ReplicaId {
    /// The id of the directory with this random incarnation. Raft keeps zero for "nobody".
    pub(crate) fn of(incarnation: u128) -> Self {
        Self((incarnation as u64).max(1))
    }
}

/// Between nodes, each has its own connection, so that no amount of client traffic or snapshot delays a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Raft, and each replica's status.
    Raft,
    /// Clients' requests on their way to the leader, and its replies.
    Clients,
    /// Snapshots.
    Snapshot,
}

impl Lane {
    /// All of them, in the order of their numbers.
    pub const ALL: [Self; 3] = [Self::Raft, Self::Clients, Self::Snapshot];
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum PeerMessage {
    /// Shows that the lane for clients works. The sender has heard nothing on it for this many of its ticks, which
    /// is how a lane that carries only one way is noticed.
    Keepalive {
        silent_ticks: u64,
    },
    Status(Box<Status>),
    Raft(RaftMessage),
    /// To the leader of this term: its message is still arriving, so its heartbeats cannot be answered yet.
    Receiving {
        term: u64,
    },
    /// To the leader, from an operator.
    Change {
        node: NodeId,
        is_member: bool,
    },
    /// From the leader: it knows none of your clients. Send their requests again, with this generation.
    BeginGeneration(Generation),
    /// From the leader: it has answered every request of this generation that it acted on, unless the answer awaited a commit.
    EndGeneration(Generation),
    Request(Generation, Request),
    /// The client's id holds the generation that its request carried.
    Reply(ClientId, Reply),
    /// The generation tells one attempt from another.
    Snapshot(Generation, SnapshotPart),
    SnapshotAnswer(Generation, SnapshotAnswer),
}

impl PeerMessage {
    pub(crate) fn lane(&self) -> Lane {
        match self {
            Self::Status(_) | Self::Raft(_) | Self::Receiving { .. } | Self::Change { .. } => Lane::Raft,
            Self::Keepalive { .. }
            | Self::BeginGeneration(_)
            | Self::EndGeneration(_)
            | Self::Request(..)
            | Self::Reply(..) => Lane::Clients,
            Self::Snapshot(..) | Self::SnapshotAnswer(..) => Lane::Snapshot,
        }
    }

    /// Whether its sender repeats it, so that it may be dropped rather than queued for a peer that is not keeping up.
    pub(crate) fn may_be_dropped(&self) -> bool {
        self.lane() == Lane::Raft || matches!(self, Self::Keepalive { .. })
    }
}

/// What a member says of itself, several times a second.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    /// `None` while its disk is recovering or has failed. It still serves clients then.
    pub(crate) replica: Option<ReplicaStatus>,
    pub(crate) is_retiring: bool,
    /// Whether its own clients are being served.
    pub(crate) has_leader: bool,
    pub(crate) clocks: ClockReadings,
    /// It is present whenever `replica` is.
    pub(crate) history: Option<ReplicaHistory>,
}

/// A member's clocks, in nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ClockReadings {
    pub(crate) wall: u64,
    /// The wall clock without any recent step forward. This is the member's vote on what the time is.
    pub(crate) vote: u64,
    /// The time that it would give the log's next entry, once it has settled on one.
    pub(crate) log: Option<u64>,
}

/// What a replica tells its peers of its past, so that an old copy of a directory or a log that has diverged is noticed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ReplicaHistory {
    /// Its latest starts, in order. The last is the present one.
    pub(crate) starts: Arc<[Start]>,
    pub(crate) term: u64,
    /// Its disk has this term and these committed entries, so it can never again have less.
    pub(crate) synced_term: u64,
    pub(crate) synced_index: u64,
    /// `None` while it is replacing the end of its log.
    pub(crate) commit_point: Option<CommitPoint>,
    /// It has been told that it is an old copy, and takes no part.
    pub(crate) is_quarantined: bool,
    /// What it has found about the recipient, once it has heard from it.
    pub(crate) verdict: Option<Verdict>,
    /// It leads, and has a healthy majority without the recipient.
    pub(crate) can_spare_recipient: bool,
}

/// One start of a process on a replica's directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Start {
    /// Counts from 1. A copy of the directory counts on from the same number, with other ids.
    pub(crate) number: u64,
    /// Drawn at random.
    pub(crate) id: u64,
    /// The term and the last entry that it found on the disk.
    pub(crate) term: u64,
    pub(crate) last_index: u64,
}

/// The end of a replica's committed log.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct CommitPoint {
    pub(crate) index: u64,
    pub(crate) term: u64,
    /// The running checksum there, if the replica knows it.
    pub(crate) checksum: Option<u32>,
    /// The last term that has committed data, as far as it is committed.
    pub(crate) span: Option<TermSpan>,
}

/// The entries of one term, from the first that has data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TermSpan {
    pub(crate) term: u64,
    pub(crate) first_index: u64,
    pub(crate) last_index: u64,
    /// The running checksum at the first. It tells apart two leaders that had the same term.
    pub(crate) checksum: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Verdict {
    /// The id of the start that it is about.
    pub(crate) start_id: u64,
    pub(crate) concern: Option<Concern>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ReplicaStatus {
    pub(crate) id: ReplicaId,
    pub(crate) cluster: Option<u128>,
    /// Whether it has never held anything, and so may be one of a new cluster's founders.
    pub(crate) is_blank: bool,
    /// Whether it has no room for the log, or no data to apply it to.
    pub(crate) needs_snapshot: bool,
    pub(crate) entry_bytes_max: u32,
    pub(crate) last_index: u64,
    /// The journal's room for messages, and whether more is on its way.
    pub(crate) room: u64,
    pub(crate) may_free: bool,
}

/// A message of Raft's, in our own encoding: the crate's protobuf decoder has a known fault on hostile input.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RaftMessage {
    pub(crate) kind: RaftKind,
    pub(crate) from: ReplicaId,
    pub(crate) to: ReplicaId,
    pub(crate) term: u64,
    pub(crate) log_term: u64,
    /// In an append, the running checksum at `index`, if the leader knows it.
    pub(crate) log_checksum: Option<u32>,
    pub(crate) index: u64,
    pub(crate) commit: u64,
    pub(crate) commit_term: u64,
    pub(crate) reject: bool,
    pub(crate) reject_hint: u64,
    pub(crate) context: Bytes,
    /// Their indexes count on from `index`.
    pub(crate) entries: Vec<LogEntry>,
}

/// There is no kind for a proposal, so a peer cannot make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RaftKind {
    Append,
    AppendResponse,
    Heartbeat,
    HeartbeatResponse,
    PreVote,
    PreVoteResponse,
    Vote,
    VoteResponse,
    TimeoutNow,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LogEntry {
    pub(crate) term: u64,
    pub(crate) kind: u8,
    pub(crate) version: u8,
    pub(crate) time: u64,
    pub(crate) data: Bytes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SnapshotHead {
    /// Guards against a directory that was replaced while this was on its way.
    pub(crate) to: ReplicaId,
    pub(crate) leader_term: u64,
    /// The last entry that it stands for, and the membership and the log's checksums there.
    pub(crate) index: u64,
    pub(crate) term: u64,
    pub(crate) membership: Bytes,
    pub(crate) checksums: Bytes,
    /// If not, the receiver completes that entry's majority.
    pub(crate) is_committed: bool,
    pub(crate) live_bytes: u64,
    pub(crate) retained_bytes: u64,
    pub(crate) checkpoint_bytes: u64,
}

/// A snapshot is these, in this order.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SnapshotPart {
    Begin(SnapshotHead),
    Slice(Bytes),
    Batch(BatchAddress, Bytes),
    End,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum SnapshotAnswer {
    /// This many more bytes have been taken in.
    Received(u64),
    /// The replica's log now agrees with the leader's up to the snapshot's index, durably.
    Installed,
    Refused,
}
