//! The first pass of a salvage: names from every partition, and what is left of each checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::catalog::CatalogRecord;
use crate::domain::Domain;
use crate::id::{DomainId, PartitionId, QueueId};
use crate::record::codec::{Malformed, frames};
use crate::record::{self, QueueAddress, Record, Structure};
use crate::store::{Store, StoreLimits};

/// A store that caches nothing.
pub(super) fn bare_store() -> Store {
    Store::new(StoreLimits { cache_bytes_max: 0, history_bytes_max: 1 << 20 })
}

/// Every domain and queue that any surviving record names.
#[derive(Debug, Default)]
pub struct Survey {
    pub(super) revisions: BTreeMap<DomainId, BTreeMap<u64, Arc<Domain>>>,
    pub(super) names: BTreeMap<QueueAddress, (DomainId, String)>,
    /// The highest queue id that each partition is known to have been given.
    pub(super) last_ids: BTreeMap<PartitionId, QueueId>,
}

impl Survey {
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
        let mut store = bare_store();
        for domain in self.domains() {
            store.restructure(Structure::Settings(Arc::clone(domain)));
            store.restructure(Structure::Catalog(CatalogRecord::Define(Arc::clone(domain))));
        }
        restore_what_fits(&mut store, slice);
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
        self.names.entry(address).or_insert((domain, name));
    }

    fn note_id(&mut self, address: QueueAddress) {
        let last = self.last_ids.entry(address.partition).or_default();
        *last = address.queue.max(*last);
    }
}

/// Restores each frame but those that belong to something in a slice which is missing.
fn restore_what_fits(store: &mut Store, slice: &[u8]) {
    for (span, ..) in frames(slice).flatten() {
        let _ = store.restore(&slice[span]);
    }
}

/// One checkpoint, of which slices may be missing.
#[derive(Debug)]
pub struct Snapshot {
    pub(super) store: Store,
    pub(super) index: u64,
    /// Queues whose lists of pending messages may have run on into a missing slice.
    pub(super) cut_short: BTreeSet<QueueId>,
    next_slice: u64,
    has_gap: bool,
    has_ended: bool,
}

impl Snapshot {
    /// The checkpoint of the log up to `index`, with none of its slices yet.
    pub fn new(index: u64, limits: StoreLimits) -> Self {
        let (store, cut_short) = (Store::new(limits), BTreeSet::new());
        Self { store, index, cut_short, next_slice: 0, has_gap: false, has_ended: false }
    }

    /// The last log entry that it includes.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// Whether the slice `number` of the checkpoint at `index` can be a further part of this one.
    pub fn goes_on_with(&self, index: u64, number: u64) -> bool {
        !self.has_ended && index == self.index && number >= self.next_slice
    }

    /// Adds an intact slice.
    ///
    /// # Errors
    /// Nothing is missing before the slice, and yet this build cannot read it.
    pub fn add(&mut self, number: u64, slice: &[u8]) -> Result<(), Malformed> {
        self.skip_to(number);
        self.next_slice += 1;
        if !self.has_gap {
            return self.store.restore(slice);
        }
        restore_what_fits(&mut self.store, slice);
        Ok(())
    }

    /// The checkpoint had this many slices.
    pub fn end(&mut self, slice_count: u64) {
        self.skip_to(slice_count);
        self.has_ended = true;
    }

    /// Whether it has every slice.
    pub fn is_whole(&self) -> bool {
        self.has_ended && !self.has_gap
    }

    fn skip_to(&mut self, number: u64) {
        if std::mem::replace(&mut self.next_slice, number) != number {
            self.note_gap();
        }
    }

    pub(super) fn note_gap(&mut self) {
        self.has_gap = true;
        // A queue's runs come after all else about it, so one run shows that the rest is there.
        let unfinished = self.store.queues.values().filter(|queue| queue.usage.messages > 0 && queue.runs.is_empty());
        self.cut_short.extend(unfinished.map(|queue| queue.id));
    }
}
