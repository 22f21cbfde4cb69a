//! Makes the leader's decisions take effect: in the store at once, in the log next, and outside once they are durable.

use std::collections::VecDeque;

use super::config::{DispatchConfig, Space};
use super::proposals::{Deferred, Milestone, Proposals, Watermarks};
use crate::controller::Transaction;
use crate::domain::Durability;
use crate::id::{DomainId, LogIndex, QueueAddress, QueueId, Sequence, Timestamp};
use crate::notice::Notice;
use crate::record::{Change, NewChange, Structure};
use crate::request::Output;
use crate::store::Store;
use crate::store::queue::Queue;

/// Every part that decides something is lent this. The visible fields can be borrowed apart, so that a part can read
/// the store while it adds outputs.
pub(super) struct Proposer {
    pub(super) config: DispatchConfig,
    pub(super) now: Timestamp,
    pub(super) store: Store,
    pub(super) log: Proposals,
    pub(super) outputs: VecDeque<Output>,
    milestones: VecDeque<Milestone>,
    changed: VecDeque<(QueueId, DomainId)>,
}

impl Proposer {
    pub(super) fn new(config: DispatchConfig, store: Store, last_index: LogIndex, now: Timestamp) -> Self {
        let (log, (outputs, milestones, changed)) =
            (Proposals::new(last_index, config.entry_bytes_target, config.is_replicated), Default::default());
        Self { config, now, store, log, outputs, milestones, changed }
    }

    /// A queue that is known to exist.
    pub(super) fn queue(&self, id: QueueId) -> &Queue {
        &self.store.queues[&id]
    }

    pub(super) fn address_of(&self, queue: QueueId) -> QueueAddress {
        QueueAddress { partition: self.config.partition, queue }
    }

    /// Changes a queue's messages, and logs that if they are in the journal.
    pub(super) fn change(&mut self, id: QueueId, change: &NewChange<'_>) {
        let Some(queue) = self.store.queues.get(&id) else { return };
        if queue.settings().is_journaled() {
            change.encode(id, self.log.draft(0, self.now));
        }
        self.note_changed(id, queue.domain.id);
        self.store.change(id, change);
    }

    /// The same, in the entry that holds the batch which was stored last, so that a crash keeps both or neither.
    pub(super) fn change_with_batch(&mut self, id: QueueId, change: &NewChange<'_>) {
        if self.queue(id).settings().is_journaled() {
            change.encode(id, self.log.same_entry());
        }
        self.store.change(id, change);
    }

    pub(super) fn restructure(&mut self, structure: Structure) {
        structure.encode(self.log.draft(0, self.now));
        self.store.restructure(structure);
    }

    /// Lets the catalog's controller take one step, and logs what it decides.
    pub(super) fn transact(&mut self, space: Space, step: impl FnOnce(&mut Transaction<'_>)) {
        let mut transaction = Transaction::new(&mut self.store.catalog, self.config.partition_count, self.now, space);
        step(&mut transaction);
        let Transaction { records, outputs, .. } = transaction;
        records.iter().for_each(|record| self.log.draft(record.len(), self.now).extend_from_slice(record));
        outputs.into_iter().for_each(|output| self.after_commit(output));
    }

    /// A leader may have been replaced without knowing it. An entry that commits from here on proves that it has not,
    /// so this makes sure that there is such an entry, with a record that changes nothing if need be.
    pub(super) fn prove_lead(&mut self, queue: QueueId) {
        if self.config.is_replicated && self.log.untaken_bytes() == 0 {
            self.change(queue, &Change::Expire(Sequence::FIRST));
        }
    }

    pub(super) fn notify(&mut self, notice: Notice) {
        self.outputs.push_back(Output::Notice(notice));
    }

    pub(super) fn after_commit(&mut self, output: Output) {
        self.output_after(Some(Durability::Quorum), output);
    }

    /// Gives `output` once all that has been decided so far is durable at `level`.
    pub(super) fn output_after(&mut self, level: Option<Durability>, output: Output) {
        self.log.defer(level, Deferred::Output(output)).into_iter().for_each(|due| self.release(due));
    }

    /// The same for a milestone, which then comes from [`take_milestone`](Self::take_milestone).
    pub(super) fn milestone_after(&mut self, level: Option<Durability>, milestone: Milestone) {
        self.log.defer(level, Deferred::Milestone(milestone)).into_iter().for_each(|due| self.release(due));
    }

    pub(super) fn advance(&mut self, watermarks: Watermarks) {
        self.log.advance(watermarks);
        while let Some(due) = self.log.take_released() {
            self.release(due);
        }
    }

    pub(super) fn take_milestone(&mut self) -> Option<Milestone> {
        self.milestones.pop_front()
    }

    /// Has the queue's quota checked, and the queue served, when the dispatcher's current step is over.
    pub(super) fn note_changed(&mut self, queue: QueueId, domain: DomainId) {
        if self.changed.back() != Some(&(queue, domain)) {
            self.changed.push_back((queue, domain));
        }
    }

    pub(super) fn take_changed(&mut self) -> Option<(QueueId, DomainId)> {
        self.changed.pop_front()
    }

    fn release(&mut self, deferred: Deferred) {
        match deferred {
            Deferred::Output(output) => self.outputs.push_back(output),
            Deferred::Milestone(milestone) => self.milestones.push_back(milestone),
        }
    }
}
