//! Between Raft's types and ours.

use bytes::{Buf, BufMut, Bytes};
use raft::eraftpb::{Entry, EntryType, Message, MessageType};
use tickspool_core::RECORD_VERSION;

use super::MEMBERSHIP;
use crate::peer::message::{LogEntry, RaftKind, RaftMessage, ReplicaId};

const KINDS: [(RaftKind, MessageType); 9] = [
    (RaftKind::Append, MessageType::MsgAppend),
    (RaftKind::AppendResponse, MessageType::MsgAppendResponse),
    (RaftKind::Heartbeat, MessageType::MsgHeartbeat),
    (RaftKind::HeartbeatResponse, MessageType::MsgHeartbeatResponse),
    (RaftKind::PreVote, MessageType::MsgRequestPreVote),
    (RaftKind::PreVoteResponse, MessageType::MsgRequestPreVoteResponse),
    (RaftKind::Vote, MessageType::MsgRequestVote),
    (RaftKind::VoteResponse, MessageType::MsgRequestVoteResponse),
    (RaftKind::TimeoutNow, MessageType::MsgTimeoutNow),
];

/// Raft carries our fields in an entry's context. A membership goes there too, as Raft would parse it as data.
pub(super) fn to_raft_entry(index: u64, entry: LogEntry) -> Entry {
    let mut context = Vec::with_capacity(10);
    context.put_slice(&[entry.kind, entry.version]);
    context.put_u64_le(entry.time);
    let data = if entry.kind == MEMBERSHIP {
        context.put_slice(&entry.data);
        Bytes::new()
    } else {
        entry.data
    };
    Entry { data, context: context.into(), ..bare_entry(index, entry.term, entry.kind) }
}

/// As much of an entry as Raft needs when it is not to be sent.
pub(super) fn bare_entry(index: u64, term: u64, kind: u8) -> Entry {
    let entry_type = if kind == MEMBERSHIP { EntryType::EntryConfChange } else { EntryType::EntryNormal };
    Entry { entry_type, index, term, ..Entry::default() }
}

pub(super) fn from_raft_entry(entry: &Entry) -> LogEntry {
    // A new leader's first entry is Raft's own, and has no context.
    let [kind, version, rest @ ..] = &entry.context[..] else {
        return LogEntry {
            term: entry.term,
            kind: super::RECORDS,
            version: RECORD_VERSION,
            time: 0,
            data: Bytes::new(),
        };
    };
    let mut rest = rest;
    let time = rest.get_u64_le();
    let data = if *kind == MEMBERSHIP { entry.context.slice_ref(rest) } else { entry.data.clone() };
    LogEntry { term: entry.term, kind: *kind, version: *version, time, data }
}

pub(super) fn to_raft_message(message: RaftMessage) -> Message {
    let RaftMessage {
        kind,
        from,
        to,
        term,
        log_term,
        index,
        commit,
        commit_term,
        reject,
        reject_hint,
        context,
        entries,
        log_checksum: _,
    } = message;
    let entries = entries.into_iter().zip(1..).map(|(entry, offset)| to_raft_entry(index + offset, entry)).collect();
    let (msg_type, from, to) = (KINDS[kind as usize].1, from.0, to.0);
    Message {
        msg_type,
        from,
        to,
        term,
        log_term,
        index,
        commit,
        commit_term,
        reject,
        reject_hint,
        context,
        entries,
        ..Message::default()
    }
}

/// `None` for the kinds that we do not pass on, such as a follower's forwarded proposal.
pub(super) fn from_raft_message(message: Message) -> Option<RaftMessage> {
    let Message {
        msg_type, from, to, term, log_term, index, commit, commit_term, reject, reject_hint, context, ..
    } = message;
    let &(kind, _) = KINDS.iter().find(|(_, known)| *known == msg_type)?;
    let (from, to, entries) = (ReplicaId(from), ReplicaId(to), message.entries.iter().map(from_raft_entry).collect());
    Some(RaftMessage {
        kind,
        log_checksum: None,
        from,
        to,
        term,
        log_term,
        index,
        commit,
        commit_term,
        reject,
        reject_hint,
        context,
        entries,
    })
}
