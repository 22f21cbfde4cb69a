//! Turns the partitions of a backup into the stores of a new broker.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::settings::{NewestSettings, bind, is_hidden};
use crate::catalog::Catalog;
use crate::id::{Epoch, PartitionId, Place, QueueAddress, QueueId, Sequence};
use crate::record::batch::{Batch, BatchWriter, Stamp};
use crate::record::codec::{FRAME_HEADER_BYTES, Malformed, framed, frames};
use crate::record::{self, Structure};
use crate::request::{BatchAddress, ExtentBounds};
use crate::store::Store;

/// The kind of a backup's frame that holds retained batches.
const RETAINED: u32 = 200;

/// Adds the batches that were read from `address` to a backup.
pub fn write_for_restore(address: BatchAddress, batches: &[u8], out: &mut BytesMut) {
    match address.extent {
        Some(_) => framed(out, RETAINED, |out| out.extend_from_slice(batches)),
        None => out.extend_from_slice(batches),
    }
}

/// Reads one partition's backup: the frames of a checkpoint, and then each batch that it names. Pending batches may come
/// in any order. Retained ones come oldest first, without those that gave way while the backup was taken.
///
/// [`feed`](Self::feed) it bytes, append each [`next_batch`](Self::next_batch) to a new log, and tell
/// [`appended`](Self::appended) where it went.
///
/// Every message gets a new epoch. The backup may hold messages that were confirmed after it was taken, and an
/// exactly-once reader must notice that the queue has gone back in time, or it would process them again.
#[derive(Debug)]
pub struct Restore {
    store: Store,
    epoch: Epoch,
    input: BytesMut,
    /// The batches that have yet to come, or `None` while the checkpoint is being read.
    awaited: Option<BTreeMap<(QueueId, Sequence), BatchAddress>>,
    /// Where the retained messages of each queue began when it was frozen.
    floors: BTreeMap<QueueId, Sequence>,
    /// The newest unbroken run of them that has come.
    runs: BTreeMap<QueueId, Range<Sequence>>,
}

impl Restore {
    /// `time_ns` must be later than the backup, and differ from one restore to the next. The epoch is made from it.
    pub fn new(time_ns: u64) -> Self {
        let (input, awaited, floors, runs) = Default::default();
        Self { store: Store::without_cache(), epoch: Epoch(time_ns & !1), input, awaited, floors, runs }
    }

    /// Adds the backup's next bytes.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
    }

    /// The next batch, with the address that it had in the old journal. `None` means that more bytes are needed.
    ///
    /// # Errors
    /// The bytes are not a backup that this build can read.
    pub fn next_batch(&mut self) -> Result<Option<(BatchAddress, Bytes)>, Malformed> {
        while let Some(frame) = self.next_frame() {
            if frame.starts_with(&RETAINED.to_le_bytes()) {
                return self.restamp_retained(frame.freeze().slice(FRAME_HEADER_BYTES..)).map(Some);
            }
            let Ok(batch) = Batch::parse(&frame) else {
                self.store.restore(&frame)?;
                continue;
            };
            let key = (batch.stamp().queue, batch.stamp().first);
            let address = self.awaited().remove(&key).ok_or(Malformed("a batch that its checkpoint does not name"))?;
            let mut restamped = BytesMut::with_capacity(frame.len());
            self.restamp(&address.verify(&frame)?, &mut restamped);
            if let Some(kept) = self.store.repack(address, &restamped.freeze())? {
                return Ok(Some((address, kept)));
            }
        }
        Ok(None)
    }

    /// What [`next_batch`](Self::next_batch) gave is in the new log, where it begins at `place`.
    pub fn appended(&mut self, address: BatchAddress, batch: &[u8], place: Place) {
        self.store.adopt(address, batch, place);
    }

    /// How many retained messages the backup lacks because they gave way while it was taken, once all has been read.
    pub fn retained_missing(&mut self) -> u64 {
        self.awaited();
        let missing = self.floors.iter().map(|(id, floor)| {
            let next = self.store.queues[id].next;
            self.runs.get(id).filter(|run| run.end == next).map_or(next, |run| run.start).0.saturating_sub(floor.0)
        });
        missing.sum()
    }

    /// The store, once all the bytes have been read.
    ///
    /// # Errors
    /// The backup is incomplete.
    pub fn finish(mut self) -> Result<Store, Malformed> {
        if !self.input.is_empty() || !self.awaited().is_empty() {
            return Err(Malformed("only a part of its messages"));
        }
        for queue in self.store.queues.values_mut().filter(|queue| queue.settings().is_journaled()) {
            Rc::make_mut(queue).epochs = [(Sequence::FIRST, self.epoch)].into();
        }
        self.store.last_values.values_mut().for_each(|values| values.restamp(self.epoch));
        self.store.end_retained();
        Ok(self.store)
    }

    fn restamp(&self, batch: &Batch<'_>, out: &mut BytesMut) {
        let mut writer = BatchWriter::new(out);
        batch.messages().for_each(|message| writer.push(&message));
        writer.finish(Stamp { epoch: self.epoch, ..batch.stamp() }, true);
    }

    fn restamp_retained(&mut self, bytes: Bytes) -> Result<(BatchAddress, Bytes), Malformed> {
        self.awaited();
        let ends = record::batches(&bytes).next().zip(record::batches(&bytes).last());
        let ((_, first), (_, last)) = ends.ok_or(Malformed("retained batches that are not batches"))?;
        let (Stamp { queue, first, .. }, length) = (first.stamp(), bytes.len() as u32);
        let end = last.sequences().end;
        let start = self.runs.get(&queue).filter(|run| run.end == first).map_or(first, |run| run.start);
        self.runs.insert(queue, start..end);
        let extent = Some(ExtentBounds { end, first_entry_bytes: length });
        let address = BatchAddress { queue, first, place: Place(0), length, extent };
        let mut restamped = BytesMut::with_capacity(bytes.len());
        record::batches(&address.extract(&bytes)?).for_each(|(_, batch)| self.restamp(&batch, &mut restamped));
        Ok((address, restamped.freeze()))
    }

    fn next_frame(&mut self) -> Option<BytesMut> {
        let (span, ..) = frames(&self.input).next()?.ok()?;
        Some(self.input.split_to(span.end))
    }

    fn awaited(&mut self) -> &mut BTreeMap<(QueueId, Sequence), BatchAddress> {
        self.awaited.get_or_insert_with(|| {
            let floors = self.store.queues.values().filter_map(|it| Some((it.id, it.archive.as_ref()?.floor())));
            self.floors = floors.collect();
            self.store.expect_retained();
            self.store.census().map(|(it, _)| ((it.queue, it.first), it)).collect()
        })
    }
}

/// Makes the catalog agree with the partitions, which were frozen at other moments. It takes their stores in order.
///
/// Afterwards every queue is listed under a name that leads to it, and no queue's id can be given out again.
pub fn reconcile(stores: &mut [Store]) {
    let Some(old) = stores.first().map(|store| Rc::clone(&store.catalog)) else { return };
    let mut catalog = Catalog::default();
    let known_to_partitions = stores.iter().flat_map(|store| store.domains.values().map(|share| &share.domain));
    for domain in old.domains.values().map(|listing| &listing.domain).chain(known_to_partitions) {
        if catalog.domains.get(&domain.id).is_none_or(|known| known.domain.revision < domain.revision) {
            catalog.define(Arc::clone(domain));
        }
    }
    let mut settings = NewestSettings::default();
    old.settings().for_each(|setting| settings.note(setting));
    settings.apply_to(&mut catalog);

    let listed =
        old.domains.iter().flat_map(|(&id, it)| it.queues.iter().map(move |(name, &at)| (at, id, name.clone())));
    let mut claims = Vec::from_iter(listed);
    for (partition, store) in (0..).map(PartitionId).zip(&*stores) {
        for queue in store.queues.values() {
            let (address, domain) = (QueueAddress { partition, queue: queue.id }, &queue.domain);
            // A removal that was under way may yet have been refused, so it is taken back while messages remain.
            if !queue.is_empty() && is_hidden(&catalog, &domain.name) {
                bind(&mut catalog, &domain.name);
            }
            if old.domains.get(&domain.id).is_none_or(|listing| listing.queues.get(&queue.name) != Some(&address)) {
                claims.push((address, domain.id, queue.name.clone()));
            }
        }
        let retired = store.retired.last().map(|ids| QueueId(ids.end.0 - 1));
        let seen =
            store.queues.keys().copied().chain(retired).chain(old.partitions.get(&partition).map(|it| it.last_queue));
        catalog.partitions.entry(partition).or_default().last_queue = seen.max().unwrap_or_default();
    }
    for (address @ QueueAddress { partition, queue }, domain, mut name) in claims {
        let Some(store) = stores.get_mut(usize::from(partition.0)) else { continue };
        let listing = &catalog.domains[&domain];
        if store.retired.contains(&queue) || is_hidden(&catalog, &listing.domain.name) {
            store.restructure(Structure::Retire(queue));
            continue;
        }
        if listing.queues.contains_key(&name) {
            name = format!("partition-{partition}-queue-{queue}");
            store.update(queue, |queue, _| queue.name = name.clone());
        }
        catalog.assign(domain, name, address);
    }
    // Dead letters are numbered by the clock, so no partition may go on from a time that another has passed.
    let time = stores.iter().map(Store::time).max().unwrap_or_default();
    stores.iter_mut().for_each(|store| store.time = time);
    stores[0].catalog = Rc::new(catalog);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tickspool_wire::{Format, Guid};

    use super::*;
    use crate::catalog::{Binding, CatalogRecord, CatalogSetting, FileKey, FileReader};
    use crate::domain::{Domain, built_in_domain};
    use crate::id::{DomainId, NodeId, Timestamp};
    use crate::record::batch::Message;

    fn domain(id: u32, name: &str) -> Arc<Domain> {
        let settings = built_in_domain("local.priority").unwrap();
        Arc::new(Domain { id: DomainId(id), revision: 1, name: name.to_owned(), settings })
    }

    fn at(partition: u16, queue: u64) -> QueueAddress {
        QueueAddress { partition: PartitionId(partition), queue: QueueId(queue) }
    }

    fn create(store: &mut Store, domain: &Arc<Domain>, queue: u64, name: &str) {
        store.restructure(Structure::Settings(Arc::clone(domain)));
        store.restructure(Structure::Create { queue: QueueId(queue), domain: domain.id, name: name.to_owned() });
    }

    /// Stores one message, and returns its batch.
    fn post(store: &mut Store, queue: u64) -> BytesMut {
        let (mut out, queue) = (BytesMut::new(), QueueId(queue));
        let mut writer = BatchWriter::new(&mut out);
        writer.push(&Message {
            guid: Guid([1; 16]),
            format: Format::PLAIN,
            crc: tickspool_wire::crc32c(b"data"),
            data: b"data",
        });
        let (first, epoch, arrival) = (store.queues[&queue].next, Epoch(2), Timestamp(3));
        writer.finish(Stamp { queue, first, epoch, arrival, producer: [0; 6], remembered_ms: 0 }, true);
        store.apply(&out, arrival, Place(100 * first.0)).unwrap();
        out
    }

    /// The backup of a queue with two messages.
    fn backup() -> Vec<u8> {
        let mut store = Store::without_cache();
        create(&mut store, &domain(1, "orders"), 1, "q");
        let batches = [post(&mut store, 1), post(&mut store, 1)];
        [&store.freeze().next_slice().unwrap()[..], &batches[1], &batches[0]].concat()
    }

    fn restore(bytes: &[u8], piece_bytes: usize) -> Result<(Store, Vec<Bytes>), Malformed> {
        let (mut restore, mut batches) = (Restore::new(1001), Vec::new());
        for piece in bytes.chunks(piece_bytes) {
            restore.feed(piece);
            while let Some((address, batch)) = restore.next_batch()? {
                restore.appended(address, &batch, Place(address.first.0));
                batches.push(batch);
            }
        }
        Ok((restore.finish()?, batches))
    }

    #[test]
    fn a_backup_in_pieces_of_any_size_gives_every_message_a_new_epoch() {
        let bytes = backup();
        for piece_bytes in 1..=bytes.len() {
            let (store, batches) = restore(&bytes, piece_bytes).unwrap();
            assert_eq!(
                Vec::from_iter(batches.iter().map(|it| Batch::verify(it).unwrap().stamp().epoch)),
                [Epoch(1000); 2]
            );
            assert_eq!(store.queues[&QueueId(1)].epoch_of(Sequence(1)), Some(Epoch(1000)));
            assert_eq!(Vec::from_iter(store.census().map(|(address, _)| address.place)), [Place(1), Place(2)]);
        }
    }

    #[test]
    fn a_backup_that_lacks_a_batch_or_repeats_one_is_refused() {
        let (bytes, batch_bytes) = (backup(), 85);
        assert!((1..=2 * batch_bytes).all(|missing| restore(&bytes[..bytes.len() - missing], 64).is_err()));
        assert!(restore(&[&bytes[..], &bytes[bytes.len() - batch_bytes..]].concat(), 64).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_changed_byte_in_a_batch_is_refused(from_end in 1..=170usize, error in 1..=255u8) {
            let mut bytes = backup();
            let at = bytes.len() - from_end;
            bytes[at] ^= error;
            prop_assert!(restore(&bytes, 64).is_err());
        }
    }

    #[test]
    fn every_queue_gets_a_name_that_leads_to_it_and_an_id_that_is_never_given_again() {
        let [orders, removed, emptied] = [domain(1, "orders"), domain(2, "removed"), domain(3, "emptied")];
        let mut stores = [Store::without_cache(), Store::without_cache()];
        let catalog = Rc::make_mut(&mut stores[0].catalog);
        for (domain, binding) in
            [(&orders, Binding::Domain), (&removed, Binding::Removed), (&emptied, Binding::Removed)]
        {
            catalog.define(Arc::clone(domain));
            catalog.apply(CatalogRecord::Set(CatalogSetting::Name { name: domain.name.clone(), revision: 1, binding }));
        }
        let (reader, key) = (FileReader { node: NodeId(1), directory: 7 }, FileKey::Domain("orders".to_owned()));
        catalog.apply(CatalogRecord::Set(CatalogSetting::FileRead { reader, key, digest: Some(1) }));
        catalog.assign(orders.id, "deleted".to_owned(), at(1, 1));
        catalog.assign(orders.id, "reused".to_owned(), at(0, 1));
        catalog.assign(removed.id, "q".to_owned(), at(1, 3));
        catalog.assign(emptied.id, "q".to_owned(), at(1, 4));
        let other = &mut stores[1];
        other.restructure(Structure::Retire(QueueId(1)));
        for (domain, queue, name) in
            [(&orders, 2, "reused"), (&removed, 3, "q"), (&emptied, 4, "q"), (&orders, 5, "new")]
        {
            create(other, domain, queue, name);
        }
        post(other, 3);

        reconcile(&mut stores);
        let catalog = &stores[0].catalog;
        let queues =
            |name| Vec::from_iter(catalog.by_name(name).unwrap().queues.iter().map(|(name, &at)| (&**name, at)));
        assert_eq!(queues("orders"), [("new", at(1, 5)), ("partition-1-queue-2", at(1, 2)), ("reused", at(0, 1))]);
        assert_eq!((queues("removed"), catalog.binding("removed")), (vec![("q", at(1, 3))], Some(&Binding::Domain)));
        assert_eq!((queues("emptied"), catalog.binding("emptied")), (vec![], Some(&Binding::Removed)));
        let uris = Vec::from_iter(stores[1].summaries().into_iter().map(|queue| queue.uri));
        assert_eq!(uris, ["bmq://orders/new", "bmq://orders/partition-1-queue-2", "bmq://removed/q"]);
        assert_eq!(catalog.partitions[&PartitionId(1)].last_queue, QueueId(5));
        assert!(catalog.files_read(reader).is_none());
    }
}
