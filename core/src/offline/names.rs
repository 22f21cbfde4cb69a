//! The first pass of a salvage: the names of domains and queues, from every partition.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::settings::NewestSettings;
use crate::catalog::CatalogRecord;
use crate::domain::Domain;
use crate::id::{DomainId, PartitionId, QueueId};
use crate::record::codec::{Malformed, frames};
use crate::record::{self, QueueAddress, Record, Structure};
use crate::store::Store;
use crate::store::last_values::VALUES;

/// Every domain and queue that any surviving record names.
#[derive(Debug, Default)]
pub struct KnownNames {
    pub(super) revisions: BTreeMap<DomainId, BTreeMap<u64, Arc<Domain>>>,
    pub(super) queues: BTreeMap<QueueAddress, (DomainId, String)>,
    /// The highest queue id that each partition is known to have been given.
    pub(super) last_ids: BTreeMap<PartitionId, QueueId>,
    /// From checkpoints only. Those in the log wait for the second pass, which knows which entries were replaced.
    pub(super) settings: NewestSettings,
}

impl KnownNames {
    /// Learns from an intact log entry.
    ///
    /// # Errors
    /// The entry holds something that this build cannot read.
    pub fn note_entry(&mut self, partition: PartitionId, entry: &[u8]) -> Result<(), Malformed> {
        for record in record::records(entry) {
            let (_, Record::Structure(structure)) = record? else { continue };
            match structure {
                Structure::Settings(domain) | Structure::Catalog(CatalogRecord::Define(domain)) => {
                    self.note_domain(&domain)
                }
                Structure::Create { queue, domain, name } => {
                    self.note_queue(QueueAddress { partition, queue }, domain, name);
                }
                Structure::Catalog(CatalogRecord::Assign { domain, name, address }) => {
                    self.note_queue(address, domain, name)
                }
                Structure::Retire(_) | Structure::HistoryRoom { .. } | Structure::Catalog(_) => {}
            }
        }
        Ok(())
    }

    /// Learns from any one slice of any checkpoint. It can name only queues of domains that are known by now.
    pub fn note_slice(&mut self, partition: PartitionId, slice: &[u8]) {
        let mut store = Store::without_cache();
        for domain in self.domains() {
            store.restructure(Structure::Settings(Arc::clone(domain)));
            store.restructure(Structure::Catalog(CatalogRecord::Define(Arc::clone(domain))));
        }
        // A frame fails if it belongs to a domain or queue in another slice. Last values name nothing.
        for (span, ..) in frames(slice).flatten().filter(|&(_, kind, _)| kind != VALUES) {
            let _ = store.restore(&slice[span]);
        }
        store.catalog.settings().for_each(|setting| self.settings.note(setting));
        store.domains.values().for_each(|share| self.note_domain(&share.domain));
        for (&id, listing) in &store.catalog.domains {
            self.note_domain(&listing.domain);
            listing.queues.iter().for_each(|(name, &address)| self.note_queue(address, id, name.clone()));
        }
        for (&partition, load) in &store.catalog.partitions {
            self.note_id(QueueAddress { partition, queue: load.last_queue });
        }
        for queue in store.queues.values() {
            self.note_queue(QueueAddress { partition, queue: queue.id }, queue.domain.id, queue.name.clone());
        }
    }

    /// The partitions that there must have been, to hold the queues that are named.
    pub fn partition_count(&self) -> u32 {
        self.last_ids.last_key_value().map_or(0, |(partition, _)| u32::from(partition.0) + 1)
    }

    /// The latest revision of each domain.
    pub(super) fn domains(&self) -> impl Iterator<Item = &Arc<Domain>> {
        self.revisions.values().filter_map(|revisions| revisions.values().next_back())
    }

    pub(super) fn latest(&self, domain: DomainId) -> Option<&Arc<Domain>> {
        self.revisions.get(&domain)?.values().next_back()
    }

    fn note_domain(&mut self, domain: &Arc<Domain>) {
        self.revisions.entry(domain.id).or_default().entry(domain.revision).or_insert_with(|| Arc::clone(domain));
    }

    fn note_queue(&mut self, address: QueueAddress, domain: DomainId, name: String) {
        self.note_id(address);
        self.queues.entry(address).or_insert((domain, name));
    }

    fn note_id(&mut self, address: QueueAddress) {
        let last = self.last_ids.entry(address.partition).or_default();
        *last = address.queue.max(*last);
    }
}
