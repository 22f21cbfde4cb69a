//! Order by key: an app's consumers share its messages, and each key's go to one consumer at a time, in order.
//!
//! Keys are hashed to slots, and each slot has one owner. The rules:
//!
//! - A slot moves only while its owner holds none of its messages. Until then it is sent no new ones.
//! - A slot's messages go oldest first. One that is rejected, delayed or unmatched blocks the slot until it is confirmed
//!   or given up on. Other slots go on.
//! - In a cluster a move is committed before the new owner is sent anything. So the next leader knows who may be working
//!   on each slot, and keeps it for that consumer until its relay has attached it again.

mod owners;
mod pass;
mod scans;
mod slot;
mod table;

use std::collections::BTreeMap;

use slab::Slab;
use xxhash_rust::xxh3::xxh3_64;

use self::owners::RETURN_WAIT;
use self::pass::{Pass, Progress};
use self::table::SlotTable;
use super::clients::Clients;
use super::consumer::Consumer;
use super::loader::Cursor;
use super::outlet::{Outlet, Pause};
use super::proposals::Milestone;
use super::proposer::Proposer;
use super::round::Round;
use crate::domain::Durability;
use crate::id::{LogIndex, OwnerId, QueueId, Sequence, Timestamp};
use crate::key_slot::KEY_SLOTS;
use crate::record::{AppSlot, Change};
use crate::request::KeyClaim;
use crate::store::queue::{AppState, Sequences, only};

/// Decides which of one app's messages goes out next, and to which consumer.
pub(super) struct KeyRouter {
    key: String,
    table: SlotTable,
    progress: Progress,
    ids_given: u64,
}

impl KeyRouter {
    /// `held` are the messages that consumers hold already.
    pub(super) fn new(key: &str, state: &AppState, held: Sequences, now: Timestamp) -> Self {
        let strays_below = held.last().map_or(Sequence(0), |range| range.end);
        // The log does not say how a message failed, so any that has may have been rejected.
        let rejected = state.attempts.iter().map(|(failed, _)| failed.clone()).collect();
        let progress = Progress { unread_strays: held, strays_below, pushed_below: strays_below, rejected };
        Self { key: key.to_owned(), table: SlotTable::new(state, now), progress, ids_given: 0 }
    }

    pub(super) fn key(&self) -> &str {
        &self.key
    }

    /// `end` is the end of the queue.
    pub(super) fn attach(&mut self, consumer: usize, claim: Option<KeyClaim>, end: Sequence) {
        self.table.owners.attach(consumer, claim, end);
    }

    /// An exclusive reader has attached. It relies on the order of the whole queue, so it must not inherit slots that others
    /// have blocked or left behind.
    pub(super) fn rewind(&mut self) {
        self.table.rewind();
        self.progress.rejected.clear();
    }

    /// The consumer has new subscriptions.
    pub(super) fn configure(&mut self, consumer: usize) {
        let owner = self.table.owners.key_of(consumer);
        (self.table.owners[owner].awaited_until, self.table.owners.have_changed) = (None, true);
    }

    /// What the consumer held must have been taken back. If only the way to its node has broken, it is still at work on
    /// that, and keeps its slots for a while after `cut_off_at`.
    pub(super) fn detach(&mut self, consumer: usize, cut_off_at: Option<Timestamp>) {
        let key = self.table.owners.key_of(consumer);
        let Some(now) = cut_off_at.filter(|_| self.table.slots().iter().any(|slot| slot.owner == Some(key))) else {
            return self.table.remove_owner(key);
        };
        let owner = &mut self.table.owners[key];
        (owner.consumer, owner.awaited_until) = (None, Some(now + RETURN_WAIT));
        self.table.owners.have_changed = true;
    }

    /// A message has been confirmed or given up on, and `was_held` by whoever did that.
    #[inline]
    pub(super) fn settle(&mut self, sequence: Sequence, was_held: bool) {
        if was_held {
            self.table.release(sequence);
        }
        self.table.unblock(sequence);
        if !self.progress.rejected.is_empty() {
            self.progress.rejected.remove(only(sequence));
        }
    }

    /// A message has come back from its holder. If it `is_overdue`, its slot goes to another consumer.
    pub(super) fn take_back(&mut self, sequence: Sequence, is_overdue: bool) {
        self.table.take_back(sequence, is_overdue);
    }

    /// A message's holder has rejected it. It is not to go out before `due`, if there is one.
    pub(super) fn reject(&mut self, sequence: Sequence, due: Option<Timestamp>) {
        self.table.take_back(sequence, false);
        self.progress.rejected.insert(only(sequence));
        due.into_iter().for_each(|due| self.table.delay(sequence, due));
    }

    /// When [`prepare`](Self::prepare) next has something to do.
    pub(super) fn due(&self) -> Option<Timestamp> {
        self.table.due()
    }

    /// Moves the slots that can move, and logs that. It comes before each round.
    pub(super) fn prepare(
        &mut self,
        (queue, app): (QueueId, AppSlot),
        consumers: &Slab<Consumer>,
        clients: &Clients,
        proposer: &mut Proposer,
    ) {
        self.table.review_changed(&proposer.queue(queue).apps[usize::from(app)], consumers, proposer.now);
        let (moves, is_replicated) = (self.table.moves(), proposer.config.is_replicated);
        // No consumer outlasts a lone broker, so that logs moves only to clear what a cluster has left in its data.
        let is_logged = is_replicated || !proposer.queue(queue).apps[usize::from(app)].key_owners.is_empty();
        for (&owner, &slots) in moves.iter().filter(|_| is_logged) {
            let owner = owner.filter(|_| is_replicated).map(|owner| &mut self.table.owners[owner]);
            let id = owner.map_or(OwnerId::default(), |owner| {
                if let Some(consumer) = owner.consumer.filter(|_| owner.id == OwnerId::default()) {
                    self.ids_given += 1;
                    owner.id = new_owner_id(self.ids_given, proposer);
                    let claim = KeyClaim { owner: owner.id, pushed_below: owner.claimed_below };
                    consumers[consumer].send_claim(claim, clients, &mut proposer.outputs);
                }
                owner.id
            });
            proposer.change(queue, &Change::KeyOwner(app, id, slots.into()));
        }
        if !moves.is_empty() && is_replicated && proposer.queue(queue).settings().is_journaled() {
            self.table.logged(proposer.log.tail());
            proposer.milestone_after(Some(Durability::Quorum), Milestone::KeyOwnersCommitted(queue));
        } else if !moves.is_empty() {
            self.table.logged(LogIndex(0));
        }
        let committed = proposer.log.watermark(Durability::Quorum);
        self.table.commit(committed, &proposer.queue(queue).apps[usize::from(app)]);
    }

    /// Pushes messages until nothing more can go, or the round has taken `until` steps.
    pub(super) fn deliver<'round>(
        &mut self,
        cursor: &mut Cursor<'round>,
        outlet: &mut Outlet<'_>,
        round: &mut Round<'round>,
        until: usize,
    ) -> Pause {
        let Self { key, table, progress, .. } = self;
        let backlog_until = until.min(round.steps + round.backlog_steps_max);
        let outcome = Pass { key, table, progress, outlet, round, until, backlog_until }.run(cursor);
        let spaced_until = table.owners.iter_mut().filter_map(|owner| owner.spaced_until.take()).min();
        outcome.err().unwrap_or(spaced_until.map_or(Pause::Idle, Pause::Until))
    }

    /// Drops what is kept about messages below `floor`, which are gone.
    pub(super) fn forget_below(&mut self, floor: Sequence) {
        self.table.forget_below(floor);
        self.progress.rejected.remove(Sequence(0)..floor);
    }

    /// The oldest pending message that no consumer holds.
    pub(super) fn oldest_undelivered(&self, state: &AppState, visible: Sequence) -> Option<Sequence> {
        let unseen = state.first_pending(&(self.table.scans.foremost()..visible)).map(|range| range.start);
        self.next_messages(state).map(|(_, next)| next).chain(unseen).min()
    }

    /// Each reason why some keys are not moving, with the oldest message that it holds up.
    pub(super) fn diagnose(&self, state: &AppState, consumers: &Slab<Consumer>, clients: &Clients) -> Vec<String> {
        let mut reasons = BTreeMap::<_, (Sequence, usize)>::new();
        for (slot, next) in self.next_messages(state) {
            let consumer = slot.owner.map(|owner| Some(&consumers[self.table.owners[owner].consumer?]));
            let reason = match (self.table.obstacle(slot, next), consumer.flatten()) {
                (Some(obstacle), _) => obstacle.explanation().to_owned(),
                (None, Some(consumer)) => match consumer.hindrance(clients) {
                    Some(hindrance) => format!("waits for its key's consumer, {hindrance}"),
                    None => continue,
                },
                (None, None) => continue,
            };
            let (oldest, slots) = reasons.entry(reason).or_insert((next, 0));
            (*oldest, *slots) = (next.min(*oldest), *slots + 1);
        }
        let describe =
            |(reason, (oldest, slots))| format!("message {oldest} {reason} ({slots} of {KEY_SLOTS} key slots)");
        let owners = self.table.slots().iter().filter_map(|slot| slot.owner);
        let kept = owners.filter(|&owner| self.table.owners[owner].consumer.is_none()).count();
        let of_absent = (kept > 0).then(|| {
            let seconds = RETURN_WAIT.as_secs();
            format!(
                "{kept} of {KEY_SLOTS} key slots are kept for up to {seconds} s for consumers whose node is not heard"
            )
        });
        of_absent.into_iter().chain(reasons.into_iter().map(describe)).collect()
    }

    fn next_messages<'a>(&'a self, state: &'a AppState) -> impl Iterator<Item = (&'a slot::Slot, Sequence)> {
        let listed = self.table.slots().iter().filter_map(|slot| Some((slot, slot.next()?)));
        listed.filter(|(_, next)| state.pending.contains(next))
    }
}

/// An id that no other leader has given, and that this one has not given under an earlier key.
fn new_owner_id(serial: u64, proposer: &Proposer) -> OwnerId {
    let parts = [proposer.log.term_start().0, proposer.now.0, serial].map(u64::to_le_bytes);
    OwnerId(xxh3_64(parts.as_flattened()).max(1))
}
