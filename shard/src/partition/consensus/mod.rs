//! The partition's Raft group. No `raft` type leaves this module, so none reaches the disk or the network.

mod checksums;
mod convert;
mod divergence;
mod election;
mod tail;

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use raft::eraftpb::{self, ConfChange, ConfChangeType, ConfState, Message, MessageType};
use raft::{GetEntriesContext, RaftState, RawNode, StateRole};
use tickspool_core::{LogIndex, PartitionId, Place, RECORD_VERSION, Watermarks};
use tickspool_journal::{CheckpointMeta, Entry, HardState, Journal, Position, SegmentId, WriteMark};

pub(super) use self::checksums::LogChecksums;
use self::convert::{from_raft_entry, from_raft_message, to_raft_entry, to_raft_message};
use self::election::{ELECTION_TICKS, TIMEOUT_TICKS_MAX};
use self::tail::Tail;
use super::error::PartitionError;
use super::membership::Membership;
use crate::peer::message::{LogEntry, RaftKind, RaftMessage, ReplicaId};

/// The kinds of entry. A new leader's first entry is an empty `RECORDS` entry.
pub(super) const RECORDS: u8 = 0;
pub(super) const MEMBERSHIP: u8 = 1;

pub(super) const TICK_NANOS: u64 = 25_000_000;
const HEARTBEAT_TICKS: usize = 2;
/// Together these bound what a leader has on its way to a follower that has stopped answering.
const APPEND_BYTES_MAX: u64 = 256 << 10;
const APPENDS_IN_FLIGHT_MAX: usize = 128;

/// The log as a recovery reads it.
pub(super) struct RecoveredLog {
    tail: Tail,
    /// In order, each with the index from which it holds.
    memberships: Vec<(u64, Membership)>,
}

impl RecoveredLog {
    /// `first` is the membership of a directory that was made without peers, and so has no founding entry.
    pub(super) fn new(recent_bytes_max: Option<u64>, first: Option<Membership>) -> Self {
        Self { tail: Tail::new(recent_bytes_max), memberships: Vec::from_iter(first.map(|first| (0, first))) }
    }

    pub(super) fn checkpoint(&mut self, meta: &CheckpointMeta) -> Result<(), PartitionError> {
        let unknown =
            || PartitionError::Unreadable("the checkpoint holds log checksums of an unknown format".to_owned());
        self.tail.start_after(
            meta.index,
            meta.term,
            LogChecksums::decode(&meta.checksums, meta.term).ok_or_else(unknown)?,
        );
        if !meta.membership.is_empty() {
            self.memberships = vec![(meta.index, decode_membership(&meta.membership)?)];
        }
        Ok(())
    }

    pub(super) fn entry(&mut self, entry: &Entry, position: Position) -> Result<(), PartitionError> {
        self.tail.push(entry, position, true);
        if !self.tail.is_shared() {
            self.tail.trim(entry.index, entry.index);
        }
        if entry.kind == MEMBERSHIP {
            self.memberships.push((entry.index, decode_membership(&entry.data)?));
        }
        Ok(())
    }
}

fn decode_membership(bytes: &[u8]) -> Result<Membership, PartitionError> {
    Membership::decode(bytes)
        .ok_or_else(|| PartitionError::Unreadable("the log holds an unknown membership".to_owned()))
}

/// Who this replica is, and what its election timeouts come from.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub(super) replica: ReplicaId,
    pub(super) partition: PartitionId,
    pub(super) seed: u64,
}

pub(super) struct Consensus {
    node: RawNode<Tail>,
    identity: Identity,
    /// The committed membership, which Raft uses. A blank replica has none.
    membership: Option<Membership>,
    uncommitted_memberships: VecDeque<(u64, Membership)>,
    /// Each `Ready` that is not yet durable: the point in the journal that makes it so, and what may be sent then.
    unpersisted: VecDeque<(u64, WriteMark, Vec<Message>)>,
    /// The read in flight: where it starts, its first and last entry, and what to resume.
    fetching: Option<(Position, (u64, u64), GetEntriesContext)>,
    /// Entries that the store has applied have been replaced, so it no longer matches the log.
    is_superseded: bool,
    outbox: VecDeque<RaftMessage>,
}

impl Consensus {
    pub(super) fn new(identity: Identity, log: RecoveredLog, stored: HardState) -> Result<Self, PartitionError> {
        let RecoveredLog { mut tail, memberships } = log;
        let is_shared = tail.is_shared();
        let (last, _) = tail.last();
        let is_alone = |membership: &Membership| membership.voters().map(|(_, voter)| voter).eq([identity.replica]);
        if !is_shared && !memberships.last().is_some_and(|(_, latest)| is_alone(latest)) {
            return Err(PartitionError::NeedsPeers);
        }
        // The stored commit index lags. Nobody can overrule a lone voter, the first entry founded the cluster, and a
        // membership is only proposed once the one before it is committed.
        let commit = match &memberships[..] {
            [.., (_, latest)] if is_alone(latest) && (!is_shared || memberships.len() == 1) => last,
            [.., (index, _), _] => stored.commit.max(*index),
            _ => stored.commit,
        }
        .max(last.min(1));
        let (committed, uncommitted): (Vec<_>, _) = memberships.into_iter().partition(|&(index, _)| index <= commit);
        let membership = committed.into_iter().next_back().map(|(_, membership)| membership);

        let conf_state = membership.as_ref().map_or_else(ConfState::default, |membership| {
            ConfState::from((membership.voters().map(|(_, it)| it.0), membership.learners().map(|(_, it)| it.0)))
        });
        let hard_state = eraftpb::HardState { term: stored.term, vote: stored.vote, commit, ..Default::default() };
        tail.state = RaftState::new(hard_state, conf_state);
        let config = raft::Config {
            id: identity.replica.0,
            applied: commit,
            election_tick: ELECTION_TICKS,
            max_election_tick: TIMEOUT_TICKS_MAX,
            heartbeat_tick: HEARTBEAT_TICKS,
            max_size_per_msg: APPEND_BYTES_MAX,
            max_inflight_msgs: APPENDS_IN_FLIGHT_MAX,
            pre_vote: true,
            check_quorum: true,
            // Followers answer nobody, so the commit index can wait for the next append or heartbeat.
            skip_bcast_commit: true,
            ..Default::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let mut node = RawNode::new(&config, tail, &logger).expect("the settings are constant and valid");
        if membership.as_ref().is_some_and(is_alone) {
            node.campaign().expect("a lone voter may campaign");
        }
        Ok(Self {
            node,
            identity,
            membership,
            uncommitted_memberships: Vec::into(uncommitted),
            unpersisted: VecDeque::new(),
            fetching: None,
            is_superseded: false,
            outbox: VecDeque::new(),
        })
    }

    pub(super) fn replica(&self) -> ReplicaId {
        self.identity.replica
    }

    pub(super) fn term(&self) -> u64 {
        self.node.raft.term
    }

    pub(super) fn leader(&self) -> Option<ReplicaId> {
        Some(ReplicaId(self.node.raft.leader_id)).filter(|leader| leader.0 != raft::INVALID_ID)
    }

    pub(super) fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    pub(super) fn last_index(&self) -> u64 {
        self.node.store().last().0
    }

    pub(super) fn cluster(&self) -> Option<u128> {
        self.latest_membership().map(|membership| membership.cluster)
    }

    pub(super) fn voters(&self) -> impl Iterator<Item = ReplicaId> + Clone {
        self.membership.iter().flat_map(Membership::voters).map(|(_, voter)| voter)
    }

    /// Whether a proposal would be taken.
    pub(super) fn may_propose(&self) -> bool {
        let raft = &self.node.raft;
        self.is_leader() && raft.lead_transferee.is_none() && raft.prs().get(raft.id).is_some()
    }

    pub(super) fn committed(&self) -> u64 {
        self.node.raft.raft_log.committed
    }

    pub(super) fn is_superseded(&self) -> bool {
        self.is_superseded
    }

    pub(super) fn membership(&self) -> Option<&Membership> {
        self.membership.as_ref()
    }

    /// The membership at the end of the log, which may not be committed yet.
    pub(super) fn latest_membership(&self) -> Option<&Membership> {
        self.uncommitted_memberships.back().map(|(_, membership)| membership).or(self.membership.as_ref())
    }

    pub(super) fn may_change_membership(&self) -> bool {
        self.may_propose() && !self.node.raft.has_pending_conf()
    }

    /// What a checkpoint or a snapshot of the store stands for, once every entry is in the journal.
    pub(super) fn end_of_log(&self) -> CheckpointMeta {
        let tail = self.node.store();
        let ((index, term), checksums) =
            (tail.last(), if tail.is_shared() { tail.checksums.encode() } else { Bytes::new() });
        let membership = self.latest_membership().map_or_else(Bytes::new, Membership::encode);
        CheckpointMeta { index, term, membership, checksums }
    }

    /// Whether the log has all that a snapshot at this index and term would bring.
    pub(super) fn covers(&self, index: u64, term: u64) -> bool {
        index <= self.committed() || self.node.raft.raft_log.match_term(index, term)
    }

    /// On a leader, the last entry that a replica is known to have synced.
    pub(super) fn matched(&self, replica: ReplicaId) -> u64 {
        self.node.raft.prs().get(replica.0).map_or(0, |progress| progress.matched)
    }

    /// On a leader, whether an entry of its own term would be committed if one more replica had it.
    pub(super) fn would_commit(&self, replica: ReplicaId, index: u64) -> bool {
        2 * self.voters().filter(|&voter| voter == replica || self.matched(voter) >= index).count()
            > self.voters().count()
    }

    pub(super) fn bytes_after(&self, index: u64) -> u64 {
        self.node.store().bytes_after(index)
    }

    pub(super) fn segment_after(&self, index: u64) -> Option<SegmentId> {
        self.node.store().segment_after(index)
    }

    /// The journal no longer holds the whole log before `segment`.
    pub(super) fn forget_before(&mut self, segment: SegmentId) {
        let applied = self.node.raft.raft_log.applied;
        self.node.mut_store().forget_before(segment, applied);
    }

    /// The voters in the order in which they should lead. It starts elsewhere for each partition, which spreads leaders.
    pub(super) fn line_of_succession(&self) -> impl Iterator<Item = ReplicaId> {
        let count = self.voters().count();
        self.voters().cycle().skip(usize::from(self.identity.partition.0) % count.max(1)).take(count)
    }

    /// A large message is arriving from a replica. If that one leads, this counts as its heartbeat, and the result is true.
    pub(super) fn hear_bytes_from(&mut self, replica: ReplicaId) -> bool {
        let is_leader = self.leader() == Some(replica);
        if is_leader {
            self.node.raft.election_elapsed = 0;
        }
        is_leader
    }

    /// A follower is still receiving what was sent to it in this term, which counts as its answer to a heartbeat.
    pub(super) fn hear_receiving(&mut self, replica: ReplicaId, term: u64) {
        if term == self.term()
            && let Some(progress) = self.node.raft.mut_prs().get_mut(replica.0)
        {
            progress.recent_active = true;
        }
    }

    /// # Errors
    /// The leader knows that this replica once had entries which it now lacks.
    pub(super) fn step(&mut self, message: RaftMessage) -> Result<(), PartitionError> {
        let log = &self.node.raft.raft_log;
        if message.to != self.identity.replica {
            return Ok(());
        }
        let is_acknowledgement = message.kind == RaftKind::AppendResponse && !message.reject;
        if is_acknowledgement && message.term == self.term() && message.index > log.last_index() {
            // Nobody can have entries of this term that were never made, and Raft would believe it.
            return Ok(());
        }
        if message.kind == RaftKind::Heartbeat && message.term >= self.term() && message.commit > log.last_index() {
            return Err(PartitionError::Forgetful { acknowledged: message.commit, held: log.last_index() });
        }
        // An error is a response from a replica that has since been removed.
        let _ = self.node.step(to_raft_message(message));
        if self.committed() == 0 && self.node.raft.raft_log.last_index() > 0 {
            // The first entry founded the cluster. Every replica has the same one, so it counts as committed.
            self.node.raft.raft_log.commit_to(1);
        }
        Ok(())
    }

    pub(super) fn transfer_to(&mut self, successor: ReplicaId) {
        self.node.transfer_leader(successor.0);
    }

    /// A replica has installed a snapshot that ends at `index`.
    pub(super) fn snapshot_installed(&mut self, replica: ReplicaId, index: u64) {
        let (from, to, term) = (replica.0, self.identity.replica.0, self.term());
        let _ = self.node.step(Message {
            msg_type: MessageType::MsgAppendResponse,
            from,
            to,
            term,
            index,
            ..Default::default()
        });
        self.node.store().wanted.borrow_mut().snapshots.remove(&replica);
    }

    /// The replicas that are further behind than the log goes back. Raft finds them again with each heartbeat.
    pub(super) fn take_snapshot_needs(&mut self) -> BTreeSet<ReplicaId> {
        std::mem::take(&mut self.node.mut_store().wanted.get_mut().snapshots)
    }

    /// Appends an entry, and returns where its bytes will lie. Only call it while [`may_propose`](Self::may_propose).
    pub(super) fn propose(&mut self, kind: u8, time: u64, data: Bytes, journal: &mut Journal) -> Place {
        // `RawNode::propose` would copy the bytes into a `Vec`.
        let entries = vec![to_raft_entry(0, LogEntry { term: 0, kind, version: RECORD_VERSION, time, data })].into();
        let from = self.identity.replica.0;
        let proposal = Message { msg_type: MessageType::MsgPropose, from, entries, ..Default::default() };
        self.node.step(proposal).expect("a leader with no limit on what is uncommitted takes every proposal");
        let mut place = Place(0);
        let note_place = |_: &Entry, appended| {
            place = appended;
            Ok(())
        };
        self.persist(journal, note_place).expect("the leader's own entries are well formed");
        place
    }

    /// Hands the journal what Raft has for it, and tells `appended` of each new entry.
    pub(super) fn persist(
        &mut self,
        journal: &mut Journal,
        mut appended: impl FnMut(&Entry, Place) -> Result<(), PartitionError>,
    ) -> Result<(), PartitionError> {
        if self.is_superseded || !self.node.has_ready() {
            return Ok(());
        }
        let mut ready = self.node.ready();
        for raft_entry in ready.entries() {
            let LogEntry { term, kind, version, time, data } = from_raft_entry(raft_entry);
            let entry = Entry { index: raft_entry.index, term, kind, version, time, data };
            self.is_superseded |= entry.index <= journal.last_index();
            let position = journal.append(&entry);
            if !self.is_superseded {
                self.node.mut_store().push(&entry, position, false);
                if kind == MEMBERSHIP {
                    self.uncommitted_memberships.push_back((entry.index, decode_membership(&entry.data)?));
                }
                appended(&entry, Place(position.to_bits()))?;
            }
        }
        if let Some(state) = ready.hs() {
            journal.set_hard_state(HardState { term: state.term, vote: state.vote, commit: state.commit });
        }
        if self.is_superseded {
            return Ok(());
        }

        // An answer to a heartbeat promises nothing about the log. Holding it back would let a slow disk depose a leader.
        let (mut when_durable, durable_term) = (ready.take_persisted_messages(), journal.durable().hard_state.term);
        let is_free = |it: &mut Message| it.msg_type == MessageType::MsgHeartbeatResponse && it.term <= durable_term;
        self.outbox.extend(
            ready.take_messages().into_iter().chain(when_durable.extract_if(.., is_free)).filter_map(from_raft_message),
        );
        let applied = ready.take_committed_entries().last().map(|entry| entry.index);
        self.unpersisted.push_back((ready.number(), journal.write_mark(), when_durable));
        self.node.advance_append_async(ready);
        if let Some(applied) = applied {
            while let Some((_, membership)) = self.uncommitted_memberships.pop_front_if(|(index, _)| *index <= applied)
            {
                self.adopt(membership);
            }
            self.node.advance_apply_to(applied);
            self.node.mut_store().trim(journal.durable().index, applied);
        }
        Ok(())
    }

    /// The next message that may be sent.
    pub(super) fn poll_message(&mut self) -> Option<RaftMessage> {
        let mut message = self.outbox.pop_front()?;
        if message.kind == RaftKind::Append {
            let previous = self.node.store().term_and_checksum(message.index);
            message.log_checksum = previous.filter(|&(term, _)| term == message.log_term).and_then(|(_, it)| it);
        }
        Some(message)
    }

    /// Whether there is something to send or to read that cannot wait.
    pub(super) fn has_work(&self, journal: &Journal) -> bool {
        let is_durable = self
            .unpersisted
            .front()
            .is_some_and(|(_, mark, sends)| *mark <= journal.durable().mark && !sends.is_empty());
        let may_fetch = self.fetching.is_none() && !self.node.store().wanted.borrow().entries.is_empty();
        is_durable || may_fetch || !self.node.raft.msgs.is_empty() || !self.outbox.is_empty()
    }

    /// Tells Raft what has become durable.
    pub(super) fn note_durable(&mut self, journal: &Journal) {
        let durable = journal.durable();
        let mut persisted = None;
        while let Some((number, _, messages)) = self.unpersisted.pop_front_if(|(_, mark, _)| *mark <= durable.mark) {
            self.outbox.extend(messages.into_iter().filter_map(from_raft_message));
            persisted = Some(number);
        }
        if let Some(number) = persisted.filter(|_| !self.is_superseded) {
            self.node.on_persist_ready(number);
        }
    }

    pub(super) fn watermarks(&self, journal: &Journal) -> Watermarks {
        let (appended, durable) = (LogIndex(journal.last_index()), LogIndex(journal.durable().index));
        Watermarks { appended, durable, committed: LogIndex(self.committed()) }
    }

    /// Starts to read back entries that a follower lacks, unless a read is in flight.
    pub(super) fn fetch(&mut self, journal: &mut Journal, token: u64) {
        if self.fetching.is_none()
            && let Some((first, context)) = self.node.mut_store().wanted.get_mut().entries.pop_front()
        {
            let applied = self.node.raft.raft_log.applied;
            match self.node.mut_store().plan_fetch(first, journal, applied) {
                Some((start, length, last)) => {
                    journal.read(start, length, token).expect("it has just been found readable");
                    self.fetching = Some((start, (first, last), context));
                }
                None => self.node.on_entries_fetched(context),
            }
        }
    }

    /// Takes the bytes of a fetch. Returns the position of an entry that is not what was written.
    pub(super) fn fetched(&mut self, bytes: &Bytes) -> Result<(), Position> {
        if let Some((start, indexes, context)) = self.fetching.take() {
            self.node.mut_store().fetched(start, indexes, bytes)?;
            self.node.on_entries_fetched(context);
        }
        Ok(())
    }

    /// Brings Raft's own membership in line, one change at a time. Voters are added first, since Raft refuses a step that leaves no voter.
    fn adopt(&mut self, new: Membership) {
        let old = self.membership.take();
        let is_new_voter = |voter: &(_, _)| !old.iter().flat_map(Membership::voters).any(|known| known == *voter);
        let voters = new.voters().filter(is_new_voter).map(|(_, it)| (ConfChangeType::AddNode, it));
        let learners = new.learners().map(|(_, it)| (ConfChangeType::AddLearnerNode, it));
        let gone = old.iter().flat_map(Membership::replicas).filter(|&(_, it)| new.node_of(it).is_none());
        for (change_type, replica) in voters.chain(learners).chain(gone.map(|(_, it)| (ConfChangeType::RemoveNode, it)))
        {
            let change = ConfChange { change_type, node_id: replica.0, ..Default::default() };
            self.node.apply_conf_change(&change).expect("each step keeps a voter and changes at most one");
        }
        self.membership = Some(new);
    }
}
