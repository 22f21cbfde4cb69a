//! The ledger: every message, what its producer was told, and what its consumers have seen.
//!
//! An ACK makes a debt, which only a consumer's confirm pays. So a message that is delivered once, not confirmed and
//! then lost is missed too. The end of a process cancels the debts that the queue's durability level does not cover.

use std::collections::{BTreeMap, BTreeSet};

use tickspool_client::{Ack, AckCause, AckStatus, Message, Position};
use tickspool_core::{Code, Durability, Mode};

use super::{order, payload, quota};
use crate::env::{Env, MILLISECOND};
use crate::member::Ending;
use crate::plan::{CHOOSY_APP, Lane, Plan, QueuePlan};
use crate::tally::{Count, Tally};

/// At the `memory` level, an ACK this old has been written even by a disk that stalls.
const UNWRITTEN_NANOS_MAX: u64 = 300 * MILLISECOND;
/// A message has a reader for each app of its queue, and one in its dead-letter queue.
const DEAD_LETTER_READER: usize = 2;

/// Counts posts from 0.
pub(crate) type MessageId = usize;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Posting {
    pub(crate) producer: u64,
    pub(crate) queue: usize,
    pub(crate) lane: Option<Lane>,
    pub(crate) bytes: usize,
}

/// A message that a backup holds.
pub(crate) struct BackedUp {
    pub(crate) queue: usize,
    pub(crate) payload: Vec<u8>,
    /// The apps that have yet to confirm it, a bit for each. A dead letter on its way out may have none.
    pub(crate) pending_for: u8,
}

/// Where a consumer reads.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub(crate) queue: usize,
    pub(crate) app: usize,
    /// Nothing that it gets was sent before this time.
    pub(crate) since: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Unanswered,
    Acked {
        at: u64,
    },
    Refused(AckStatus),
    /// Its producer will never know.
    Unknown,
    /// Unknown, and absent when its queue was emptied.
    Dropped,
}

#[derive(Debug)]
struct Record {
    posting: Posting,
    posted_at: u64,
    outcome: Outcome,
    /// Its producer lost a connection while it had no answer.
    was_interrupted: bool,
    /// It was posted while a leader might be replaced.
    is_exposed: bool,
    position: Option<Position>,
    dead_letter_position: Option<Position>,
    /// The apps that have yet to confirm it, a bit for each.
    awaited_by: u8,
    /// By reader.
    deliveries: [u32; 3],
    sealed_at: [Option<u64>; 3],
}

impl Record {
    /// By its client, or by a relay without the client knowing.
    fn was_resent(&self, queue: &QueuePlan) -> bool {
        self.was_interrupted || (self.is_exposed && queue.mode != Mode::Broadcast)
    }
}

pub(crate) struct Ledger {
    queues: Vec<QueuePlan>,
    records: Vec<Record>,
    debts: BTreeSet<MessageId>,
    accounts: quota::Accounts,
    names: BTreeMap<(usize, u64, u64), MessageId>,
    ended_at: Option<u64>,
    crashed_at: Option<u64>,
    is_replicated: bool,
    is_history_cramped: bool,
    /// Leaders only ever hand over in good order, which loses nothing that is in a journal.
    pub(crate) is_gentle: bool,
    pub(crate) unanswered: usize,
    /// When a message was last answered, delivered or confirmed.
    pub(crate) progress_at: u64,
    pub(crate) disk_has_filled: bool,
    /// No fault is left and every listener is there, so even a broadcast must arrive.
    pub(crate) is_calm: bool,
}

impl Ledger {
    pub(crate) fn new(plan: &Plan) -> Self {
        Self {
            queues: plan.queues.clone(),
            records: Vec::new(),
            debts: BTreeSet::new(),
            accounts: quota::Accounts::new(plan),
            names: BTreeMap::new(),
            ended_at: None,
            crashed_at: None,
            is_replicated: plan.members > 1,
            is_history_cramped: plan.is_history_cramped,
            is_gentle: false,
            unanswered: 0,
            progress_at: 0,
            disk_has_filled: false,
            is_calm: false,
        }
    }

    pub(crate) fn next_id(&self) -> MessageId {
        self.records.len()
    }

    pub(crate) fn lane(&self, id: MessageId) -> Option<Lane> {
        self.records[id].posting.lane
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.unanswered == 0 && self.debts.is_empty()
    }

    /// The messages that have been delivered, each with how often.
    #[cfg(test)]
    pub(crate) fn deliveries(&self) -> impl Iterator<Item = (MessageId, u32)> {
        self.records.iter().map(|record| record.deliveries[0]).enumerate().filter(|&(_, count)| count > 0)
    }

    pub(crate) fn unfinished(&self) -> String {
        let unanswered = self.records.iter().position(|record| record.outcome == Outcome::Unanswered);
        let first = unanswered.or(self.debts.first().copied()).map(|id| {
            let Record { posting, outcome, deliveries, .. } = self.records[id];
            let level = self.queues[posting.queue].durability;
            format!("; message {id} of queue {} ({level:?}) is {outcome:?}, delivered {deliveries:?}", posting.queue)
        });
        let (unanswered, owed) = (self.unanswered, self.debts.len());
        format!("{unanswered} posts have no answer, {owed} ACKed messages are missing{}", first.unwrap_or_default())
    }

    pub(crate) fn posted(&mut self, posting: Posting, env: &Env) -> MessageId {
        let mut awaited_by = (1 << self.queues[posting.queue].apps()) - 1;
        if matches!(posting.lane, Some(Lane::Odd) | None) {
            awaited_by &= !(1 << CHOOSY_APP);
        }
        self.unanswered += 1;
        self.accounts.offered(&posting);
        self.records.push(Record {
            posting,
            posted_at: env.now,
            outcome: Outcome::Unanswered,
            was_interrupted: false,
            is_exposed: self.leaders_may_change(),
            position: None,
            dead_letter_position: None,
            awaited_by,
            deliveries: [0; 3],
            sealed_at: [None; 3],
        });
        self.records.len() - 1
    }

    /// A producer has lost its connection.
    pub(crate) fn will_resend(&mut self, posted: &[MessageId]) {
        for &id in posted {
            let record = &mut self.records[id];
            record.was_interrupted |= record.outcome == Outcome::Unanswered;
        }
    }

    /// Its producer has died.
    pub(crate) fn abandoned(&mut self, id: MessageId) {
        if self.records[id].outcome == Outcome::Unanswered {
            self.records[id].outcome = Outcome::Unknown;
            self.unanswered -= 1;
        }
    }

    pub(crate) fn acked(&mut self, id: MessageId, env: &mut Env) {
        self.note_answer(id, AckStatus::Success, env);
        let is_at_risk = self.may_have_been_lost(id, self.records[id].posting.queue);
        let record = &mut self.records[id];
        let (posting, queue) = (record.posting, &self.queues[record.posting.queue]);
        record.outcome = Outcome::Acked { at: env.now };
        env.tally.note(Count::Acks);
        env.tally.add(Count::AckedBytes, posting.bytes as u64);
        if record.awaited_by != 0 && !is_at_risk && (queue.mode != Mode::Broadcast || self.is_calm) {
            self.debts.insert(id);
            self.accounts.hold(&posting);
        }
    }

    fn note_answer(&mut self, id: MessageId, status: AckStatus, env: &mut Env) {
        env.say(format_args!("message {id}: {status:?}"));
        env.trace([id as u64, status as u64]);
        (self.unanswered, self.progress_at) = (self.unanswered - 1, env.now);
    }

    pub(crate) fn answered(&mut self, id: MessageId, ack: &Ack, env: &mut Env) {
        let status = ack.status;
        if status == AckStatus::Success {
            return self.acked(id, env);
        }
        self.note_answer(id, status, env);
        let is_at_risk = self.may_have_been_lost(id, self.records[id].posting.queue);
        let record = &mut self.records[id];
        let (posting, queue) = (record.posting, &self.queues[record.posting.queue]);
        let is_forgotten = ack.cause == Some(AckCause::Forgotten);
        if is_forgotten {
            assert!(self.is_history_cramped && record.was_resent(queue), "message {id} is new, and cannot be judged");
            env.tally.note(Count::TooOldToJudge);
        }
        // A relay does not repeat a broadcast to a new leader, and says that it does not know what became of it.
        let is_in_doubt = record.was_interrupted || (record.is_exposed && queue.mode == Mode::Broadcast);
        if status == AckStatus::Unknown && (is_in_doubt || is_forgotten) {
            record.outcome = Outcome::Unknown;
            return;
        }
        record.outcome = Outcome::Refused(status);
        assert!(record.position.is_none() || is_at_risk, "message {id} was delivered, and then refused: {status:?}");
        if self.is_history_cramped && matches!(ack.cause, Some(AckCause::KeysFull(_))) {
            env.tally.note(Count::NacksForHistory);
            return self.accounts.finished(&posting);
        }
        self.accounts.refused(&posting, status, self.disk_has_filled, &mut env.tally);
    }

    pub(crate) fn may_be_full(&self) -> bool {
        self.accounts.may_be_full(self.disk_has_filled)
    }

    /// The most of a journal that these queues may have taken. A full file system counts as all of it.
    pub(crate) fn pending_bytes_max(&self) -> u64 {
        self.accounts.pending_bytes_max(self.disk_has_filled)
    }

    pub(crate) fn leaders_may_change(&self) -> bool {
        self.is_replicated && !self.is_calm
    }

    /// Whether a leader may have ended since the post, in a way that the queue's level need not survive.
    fn may_have_been_lost(&self, id: MessageId, queue: usize) -> bool {
        let Record { posted_at, is_exposed, .. } = self.records[id];
        match self.queues[queue].durability {
            None if is_exposed => true,
            Some(Durability::Memory | Durability::Disk) if is_exposed => !self.is_gentle,
            None => self.ended_at >= Some(posted_at),
            Some(Durability::Memory) => self.crashed_at >= Some(posted_at),
            Some(Durability::Disk | Durability::Quorum) => false,
        }
    }

    pub(crate) fn broker_ended(&mut self, ending: Ending, now: u64) {
        self.ended_at = Some(now);
        if ending != Ending::Clean {
            self.crashed_at = Some(now);
        }
        self.debts.retain(|&id| {
            let Record { posting, outcome, .. } = &self.records[id];
            let is_cancelled = match (self.queues[posting.queue].durability, *outcome) {
                (None, _) => true,
                (Some(Durability::Memory), Outcome::Acked { at }) => {
                    ending != Ending::Clean && now < at + UNWRITTEN_NANOS_MAX
                }
                _ => false,
            };
            if is_cancelled {
                self.accounts.release(posting);
            }
            !is_cancelled
        });
    }

    fn reader(&self, id: MessageId, seat: Seat) -> usize {
        let source = self.records[id].posting.queue;
        if seat.queue == source {
            return seat.app;
        }
        assert_eq!(self.queues[source].dead_letters, Some(seat.queue), "message {id} came from the wrong queue");
        DEAD_LETTER_READER
    }

    pub(crate) fn delivered(&mut self, message: &Message, seat: Seat, env: &mut Env) -> MessageId {
        let id = payload::id_of(message.payload()).filter(|&id| id < self.records.len());
        let id = id.unwrap_or_else(|| panic!("queue {} delivered a message that nobody posted", seat.queue));
        let position = message.position().expect("the client asks for sequence numbers");
        env.say(format_args!("message {id}: delivered by queue {} to app {} as {position:?}", seat.queue, seat.app));
        env.trace([id as u64, position.epoch, position.sequence]);
        self.progress_at = env.now;

        let (reader, may_be_stored_anew) = (self.reader(id, seat), self.may_have_been_lost(id, seat.queue));
        let (record, queue) = (&mut self.records[id], &self.queues[seat.queue]);
        let Posting { lane, bytes, .. } = record.posting;
        let lane_seen = message.properties().get("lane").and_then(|lane| lane.as_i64());
        assert!(payload::is_intact(message.payload(), id, bytes), "message {id} arrived with another payload");
        assert_eq!(lane_seen, lane.map(|lane| lane as i64), "message {id} arrived with other properties");
        assert!(reader != CHOOSY_APP || lane != Some(Lane::Odd), "message {id} reached an app that declines it");
        match record.outcome {
            Outcome::Refused(status) if !may_be_stored_anew => panic!("message {id} was delivered after {status:?}"),
            Outcome::Dropped => panic!("message {id} was dropped, and has come back"),
            _ => {}
        }

        let named = *self.names.entry((seat.queue, position.epoch, position.sequence)).or_insert(id);
        assert!(named == id, "in queue {}, {position:?} names both message {named} and message {id}", seat.queue);
        let place = if reader == DEAD_LETTER_READER { &mut record.dead_letter_position } else { &mut record.position };
        match place.replace(position).filter(|&earlier| earlier != position) {
            Some(earlier) => {
                // A message that was lost before its ACK arrived is rightly stored again.
                let is_new_life = may_be_stored_anew && earlier.epoch != position.epoch;
                let is_excused = record.was_resent(queue) && is_new_life;
                assert!(is_excused, "message {id} is stored twice, as {earlier:?} and {position:?}");
                record.sealed_at = [None; 3];
                env.tally.note(Count::StoredAnew);
            }
            None => {
                let is_back = record.sealed_at[reader].is_some_and(|at| at <= seat.since);
                assert!(!is_back, "message {id} of queue {} is back, after its confirm and a close", seat.queue);
            }
        }
        record.deliveries[reader] += 1;
        env.tally.note(match (record.deliveries[reader], reader) {
            (1, DEAD_LETTER_READER) => Count::DeadLetters,
            (1, _) => Count::Deliveries,
            _ => Count::Redeliveries,
        });
        id
    }

    pub(crate) fn confirmed(&mut self, id: MessageId, seat: Seat, env: &Env) {
        let reader = self.reader(id, seat);
        let record = &mut self.records[id];
        let was_awaited = record.awaited_by != 0;
        record.awaited_by &= if reader == DEAD_LETTER_READER { 0 } else { !(1 << reader) };
        if was_awaited && record.awaited_by == 0 {
            self.accounts.finished(&record.posting);
            if self.debts.remove(&id) {
                self.accounts.release(&record.posting);
            }
        }
        self.progress_at = env.now;
    }

    /// The broker will not hear of the confirm that is about to be noted, so the message goes on taking space.
    pub(crate) fn confirm_lost(&mut self, id: MessageId) {
        self.accounts.offered(&self.records[id].posting);
    }

    /// The broker has answered a close that followed the confirm. That says nothing of a copy that was stored anew.
    pub(crate) fn sealed(&mut self, id: MessageId, position: Position, seat: Seat, env: &mut Env) {
        let reader = self.reader(id, seat);
        let record = &mut self.records[id];
        let stored_at = if reader == DEAD_LETTER_READER { record.dead_letter_position } else { record.position };
        if stored_at == Some(position) {
            record.sealed_at[reader].get_or_insert(env.now);
            env.tally.note(Count::SealedConfirms);
        }
    }

    /// Every queue is empty, so what has not come by now was not stored, and must never come.
    pub(crate) fn write_off_undelivered(&mut self, env: &mut Env) {
        let is_absent = |record: &&mut Record| record.outcome == Outcome::Unknown && record.deliveries == [0; 3];
        for record in self.records.iter_mut().filter(is_absent) {
            record.outcome = Outcome::Dropped;
            env.tally.note(Count::DroppedUnacked);
        }
    }

    /// Checks a backup that began at `began_at`, and has just been completed.
    pub(crate) fn check_backup(&self, began_at: u64, messages: &[BackedUp]) {
        let is_quorum = |queue: usize| self.queues[queue].durability == Some(Durability::Quorum);
        let mut found = BTreeMap::new();
        for &BackedUp { queue, ref payload, pending_for } in messages {
            let id = payload::id_of(payload).filter(|&id| id < self.records.len());
            let id = id.unwrap_or_else(|| panic!("a backup has a message in queue {queue} that nobody posted"));
            let Record { posting, outcome, sealed_at, .. } = self.records[id];
            assert!(payload::is_intact(payload, id, posting.bytes), "a backup has message {id} with another payload");
            let is_new = found.insert((id, queue), pending_for).is_none();
            for app in (0..2).filter(|app| is_quorum(posting.queue) && is_quorum(queue) && pending_for >> app & 1 == 1)
            {
                let reader = self.reader(id, Seat { queue, app, since: began_at });
                assert!(is_new && !matches!(outcome, Outcome::Refused(_)), "a backup has message {id} once too often");
                let is_back = sealed_at[reader].is_some_and(|at| at < began_at);
                assert!(!is_back, "a backup has message {id} pending in queue {queue}, after its confirm and a close");
            }
        }
        for &id in &self.debts {
            let Record { posting: Posting { queue, .. }, outcome, awaited_by, .. } = self.records[id];
            let is_kept = match (found.get(&(id, queue)), self.queues[queue].dead_letters) {
                (stored, Some(letters)) => {
                    stored.is_some() || found.contains_key(&(id, letters)) || !is_quorum(letters)
                }
                (stored, None) => stored.is_some_and(|pending_for| pending_for & awaited_by == awaited_by),
            };
            let is_owed = is_quorum(queue) && matches!(outcome, Outcome::Acked { at } if at < began_at);
            assert!(is_kept || !is_owed, "a backup lacks message {id} of queue {queue}, which was ACKed before it");
        }
    }

    pub(crate) fn check_order(&self, tally: &Tally) {
        let was_full = tally.get(Count::Notice(Code::StorageFull)) > 0;
        let stored = self.records.iter().enumerate().filter_map(|(id, record)| {
            let queue = &self.queues[record.posting.queue];
            // A refusal that is lost with its connection lets the resent message in behind later ones.
            let may_be_late =
                was_full || self.is_history_cramped || queue.quota.is_some() || queue.mode == Mode::Broadcast;
            // So does an ACK that is lost with both its connection and its leader, at a level that allows the latter.
            let may_be_late =
                may_be_late || (record.was_interrupted && self.may_have_been_lost(id, record.posting.queue));
            Some((id, record.posting, record.position?)).filter(|_| !(record.was_resent(queue) && may_be_late))
        });
        let weakest_durable = if self.is_replicated { Durability::Quorum } else { Durability::Disk };
        order::check_producers(stored, |queue| {
            self.queues[queue].durability.is_some_and(|it| it as u8 >= weakest_durable as u8)
        });
    }
}
