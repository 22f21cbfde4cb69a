//! One step of the controller: the catalog that it changes, and what it leaves for the log and for others.

use std::rc::Rc;
use std::sync::Arc;

use bytes::BytesMut;
use tickspool_wire::AckCause;

use crate::catalog::{Catalog, CatalogRecord, CatalogSetting};
use crate::id::{PartitionId, Timestamp};
use crate::request::{Output, PartitionRequest};

/// Its owner appends `records` to the log, and sends `outputs` once those are committed. An address or a setting that
/// a crash could take back must not be seen before that.
pub(crate) struct Transaction<'a> {
    /// Shared with a checkpoint that is being written, so a change copies it first.
    catalog: &'a mut Rc<Catalog>,
    partition_count: u16,
    pub(super) now: Timestamp,
    /// Whether the journal has room for a new queue, and if not, why.
    pub(super) space: Result<(), AckCause>,
    pub(crate) records: Vec<BytesMut>,
    pub(crate) outputs: Vec<Output>,
}

impl<'a> Transaction<'a> {
    pub(crate) fn new(
        catalog: &'a mut Rc<Catalog>,
        partition_count: u16,
        now: Timestamp,
        space: Result<(), AckCause>,
    ) -> Self {
        Self { catalog, partition_count, now, space, records: Vec::new(), outputs: Vec::new() }
    }

    pub(super) fn catalog(&self) -> &Catalog {
        self.catalog
    }

    pub(super) fn partitions(&self) -> impl ExactSizeIterator<Item = PartitionId> + use<> {
        (0..self.partition_count).map(PartitionId)
    }

    pub(super) fn record(&mut self, record: CatalogRecord) {
        record.encode(self.records.push_mut(BytesMut::new()));
        Rc::make_mut(self.catalog).apply(record);
    }

    pub(super) fn set(&mut self, setting: CatalogSetting) {
        self.record(CatalogRecord::Set(setting));
    }

    pub(super) fn output(&mut self, output: Output) {
        self.outputs.push(output);
    }

    /// Sends a partition the settings of each domain that has queues.
    pub(super) fn announce_domains(&mut self, partition: PartitionId) {
        let in_use = self.catalog.domains.values().filter(|listing| !listing.queues.is_empty());
        self.outputs.extend(in_use.map(|it| Output::Send(partition, PartitionRequest::Define(Arc::clone(&it.domain)))));
    }
}
