//! The partition's set of queues: creating them, following their domains' settings, expiry, and deleting them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tickspool_wire::admin::QueueCounters;

use super::proposer::Proposer;
use super::queue::LiveQueue;
use super::sweep::Sweeps;
use crate::domain::Domain;
use crate::id::{DomainId, PartitionId, QueueAddress, QueueId, Timestamp};
use crate::notice::{Code, Notice};
use crate::record::{Change, Structure};
use crate::request::{CatalogRequest, Declaration, Output, PartitionRequest};
use crate::store::Store;
use crate::store::queue::Queue;

/// It has a [`LiveQueue`] for each queue in the store, and no other.
pub(super) struct LiveQueues {
    queues: FxHashMap<QueueId, LiveQueue>,
    /// The same queues in order, so that a page of a list need not look at the others.
    domain_of: BTreeMap<QueueId, DomainId>,
    sweeps: Sweeps,
    /// What each domain's queues had counted when each was last swept, or deleted.
    totals: BTreeMap<DomainId, QueueCounters>,
    /// Domains whose settings the catalog has not confirmed to this leader. Nothing in them expires yet, because their
    /// TTL may have been raised while the broker was down.
    unconfirmed_domains: BTreeSet<DomainId>,
}

impl LiveQueues {
    pub(super) fn new(store: &Store, now: Timestamp) -> Self {
        let (queues, domain_of, sweeps, totals) = Default::default();
        let unconfirmed_domains = store.domains.keys().copied().collect();
        let mut live = Self { queues, domain_of, sweeps, totals, unconfirmed_domains };
        live.queues.reserve(store.queues.len());
        store.queues.values().for_each(|queue| live.insert(queue, now));
        live
    }

    /// The queues with higher ids than `after`, in order, each with its domain.
    pub(super) fn ids_after(&self, after: QueueId) -> impl Iterator<Item = (QueueId, DomainId)> {
        self.domain_of.range((Bound::Excluded(after), Bound::Unbounded)).map(|(&id, &domain)| (id, domain))
    }

    /// The sums of the counters of a domain's queues, past and present. They are up to a sweep behind.
    pub(super) fn totals(&self, domain: DomainId) -> QueueCounters {
        self.totals.get(&domain).copied().unwrap_or_default()
    }

    /// Has the queue swept soon, and returns it unless it has been deleted.
    pub(super) fn note_change(&mut self, id: QueueId, now: Timestamp) -> Option<&mut LiveQueue> {
        let live = self.queues.get_mut(&id)?;
        self.sweeps.note_change(id, &mut live.sweep_time, now);
        Some(live)
    }

    pub(super) fn get_mut(&mut self, id: QueueId) -> Option<&mut LiveQueue> {
        self.queues.get_mut(&id)
    }

    /// Follows a domain's settings, unless the partition has these or later ones.
    pub(super) fn define(&mut self, domain: &Arc<Domain>, proposer: &mut Proposer) {
        if proposer.store.domains.get(&domain.id).is_some_and(|known| known.domain.revision >= domain.revision) {
            return;
        }
        proposer.restructure(Structure::Settings(Arc::clone(domain)));
        for id in proposer.store.queues_of(domain.id) {
            self[id].follow(proposer.queue(id), proposer.now);
            proposer.note_changed(id, domain.id);
        }
    }

    /// The catalog's leader has said that these settings are in force.
    pub(super) fn confirm_settings(&mut self, domain: &Arc<Domain>, proposer: &mut Proposer) {
        self.define(domain, proposer);
        self.unconfirmed_domains.remove(&domain.id);
        // This replica's setting becomes the domain's room for deduplication. In a cluster it only ever raises the
        // room, or one node with a lower setting would refuse posts whenever it came to lead.
        let (room, bytes) = (proposer.store.domains[&domain.id].history_bytes, proposer.store.history_bytes_proposed);
        if room.is_none_or(|room| room < bytes || (room > bytes && !proposer.config.is_replicated)) {
            proposer.restructure(Structure::HistoryRoom { domain: domain.id, bytes });
        }
    }

    /// Creates the queue if need be. Returns false if it has been deleted, which the catalog is then reminded of.
    pub(super) fn declare(&mut self, declaration: &Declaration, proposer: &mut Proposer) -> bool {
        let Declaration { address: QueueAddress { queue: id, .. }, ref name, ref domain } = *declaration;
        if proposer.store.retired.contains(&id) {
            release_address(id, domain.id, name.clone(), proposer);
            return false;
        }
        self.define(domain, proposer);
        if !self.queues.contains_key(&id) {
            proposer.restructure(Structure::Create { queue: id, domain: domain.id, name: name.clone() });
            self.insert(proposer.queue(id), proposer.now);
        }
        true
    }

    /// Drops the queue's messages that have outlived their TTL, and has it swept soon. Returns the queue, unless it has
    /// been deleted.
    pub(super) fn expire(&mut self, id: QueueId, proposer: &mut Proposer) -> Option<&mut LiveQueue> {
        let (live, queue) = (self.queues.get_mut(&id)?, proposer.queue(id));
        self.sweeps.note_change(id, &mut live.sweep_time, proposer.now);
        // An empty queue's index is left alone, as reaching it costs several cache misses among many queues.
        if queue.usage.messages > 0
            && let Some(below) = queue.expired_below(proposer.now)
            && !self.unconfirmed_domains.contains(&queue.domain.id)
        {
            live.expire(below, proposer);
        }
        Some(live)
    }

    /// Drops what the queue has retained for as long as its domain asks.
    pub(super) fn trim(&self, id: QueueId, proposer: &mut Proposer) {
        let queue = proposer
            .store
            .queues
            .get(&id)
            .filter(|it| it.archive.is_some() && !self.unconfirmed_domains.contains(&it.domain.id));
        if let Some(floor) = queue.and_then(|queue| queue.retention_floor(proposer.now)) {
            proposer.change(id, &Change::Trim(floor));
        }
    }

    pub(super) fn sweep_due(&self) -> Option<Timestamp> {
        self.sweeps.due()
    }

    /// Sweeps a turn's worth of the queues that are due, and returns those.
    pub(super) fn sweep_some(&mut self, proposer: &mut Proposer) -> Vec<QueueId> {
        let ids = self.sweeps.step(proposer.now);
        ids.iter().for_each(|&id| self.sweep(id, proposer));
        ids
    }

    /// Does a queue's expiry, alarms and collection, and works out when any of those is next due.
    fn sweep(&mut self, id: QueueId, proposer: &mut Proposer) {
        self.trim(id, proposer);
        let alarm_due = self.expire(id, proposer).expect("a deleted queue has no sweep").sweep(proposer);
        if self.collect_if_unused_for(id, proposer.config.queue_keepalive, proposer) {
            return;
        }
        let (live, queue) = (self.queues.get_mut(&id).expect("it was not collected"), proposer.queue(id));
        live.add_to_totals(self.totals.entry(queue.domain.id).or_default());
        let collection_due = match queue.is_empty() && !live.is_attached() {
            true => queue.replaceable_due().map(|due| due.max(live.used_at() + proposer.config.queue_keepalive)),
            false => None,
        };
        let due = [alarm_due, queue.expiry_due(proposer.now), collection_due].into_iter().flatten().min();
        self.sweeps.set(id, &mut live.sweep_time, due, proposer.now);
    }

    /// Returns whether the queue is collected.
    pub(super) fn collect_if_unused_for(&mut self, id: QueueId, idle: Duration, proposer: &mut Proposer) -> bool {
        proposer.now.since(self[id].used_at()) >= idle
            && proposer.queue(id).is_replaceable()
            && self.delete_if_unused(id, proposer)
    }

    /// Deletes the queue if it is empty and has no client, whatever else it remembers. Returns whether it did.
    pub(super) fn delete_if_unused(&mut self, id: QueueId, proposer: &mut Proposer) -> bool {
        let empty = proposer.store.queues.get(&id).filter(|queue| queue.is_empty());
        let Some(queue) = empty.filter(|_| !self[id].is_attached()) else { return false };
        let (domain, name) = (queue.domain.id, queue.name.clone());
        proposer
            .notify(Notice::info(Code::QueueCollected, format!("{} was empty and unused, and is gone", queue.uri())));
        let mut live = self.queues.remove(&id).expect("every stored queue is live");
        live.add_to_totals(self.totals.entry(domain).or_default());
        self.sweeps.set(id, &mut live.sweep_time, None, proposer.now);
        self.domain_of.remove(&id);
        proposer.restructure(Structure::Retire(id));
        release_address(id, domain, name, proposer);
        true
    }

    fn insert(&mut self, queue: &Queue, now: Timestamp) {
        self.queues.insert(queue.id, LiveQueue::new(queue, now));
        self.domain_of.insert(queue.id, queue.domain.id);
        self.note_change(queue.id, now);
    }
}

/// Tells the catalog that a queue is deleted.
fn release_address(queue: QueueId, domain: DomainId, name: String, proposer: &mut Proposer) {
    let release = CatalogRequest::Release { domain, name, address: proposer.address_of(queue) };
    proposer.after_commit(Output::Send(PartitionId::CATALOG, PartitionRequest::Catalog(release)));
}

impl Index<QueueId> for LiveQueues {
    type Output = LiveQueue;

    fn index(&self, id: QueueId) -> &LiveQueue {
        &self.queues[&id]
    }
}

impl IndexMut<QueueId> for LiveQueues {
    fn index_mut(&mut self, id: QueueId) -> &mut LiveQueue {
        self.get_mut(id).expect("every stored queue is live")
    }
}
