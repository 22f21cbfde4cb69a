//! The catalog: every domain's settings and every queue's address. Only partition 0 fills it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::domain::Domain;
use crate::id::{DomainId, PartitionId, QueueId};
use crate::record::QueueAddress;

#[derive(Clone, Debug, Default)]
pub(crate) struct Catalog {
    pub(crate) domains: BTreeMap<DomainId, Listing>,
    pub(crate) partitions: BTreeMap<PartitionId, PartitionLoad>,
}

#[derive(Clone, Debug)]
pub(crate) struct Listing {
    pub(crate) domain: Arc<Domain>,
    pub(crate) queues: BTreeMap<String, QueueAddress>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PartitionLoad {
    pub(crate) queues: u64,
    /// The highest id ever given out, which outlasts its queue.
    pub(crate) last_queue: QueueId,
}

impl Catalog {
    pub(crate) fn by_name(&self, name: &str) -> Option<&Listing> {
        self.domains.values().find(|listing| listing.domain.name == name)
    }

    pub(crate) fn next_domain_id(&self) -> DomainId {
        DomainId(self.domains.last_key_value().map_or(1, |(id, _)| id.0 + 1))
    }

    /// The address for a new queue, on the partition that has the fewest.
    pub(crate) fn next_address(&self, partition_count: u16) -> QueueAddress {
        let load = |partition| self.partitions.get(&partition).copied().unwrap_or_default();
        let emptiest = (0..partition_count).map(PartitionId).min_by_key(|&partition| load(partition).queues);
        let partition = emptiest.unwrap_or(PartitionId::CATALOG);
        QueueAddress { partition, queue: QueueId(load(partition).last_queue.0 + 1) }
    }

    pub(crate) fn define(&mut self, domain: Arc<Domain>) {
        let new = || Listing { domain: Arc::clone(&domain), queues: BTreeMap::new() };
        self.domains.entry(domain.id).or_insert_with(new).domain = Arc::clone(&domain);
    }

    pub(crate) fn assign(&mut self, domain: DomainId, name: String, address: QueueAddress) {
        let load = self.partitions.entry(address.partition).or_default();
        load.last_queue = load.last_queue.max(address.queue);
        if self.domains.get_mut(&domain).is_some_and(|listing| listing.queues.insert(name, address).is_none()) {
            load.queues += 1;
        }
    }

    pub(crate) fn release(&mut self, domain: DomainId, name: &str) {
        if let Some(address) = self.domains.get_mut(&domain).and_then(|listing| listing.queues.remove(name)) {
            self.partitions.entry(address.partition).or_default().queues -= 1;
        }
    }
}
