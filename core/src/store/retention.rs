//! Retained messages across a partition's queues: giving way for space, and taking copies from another journal.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Store;
use super::archive::{Archive, Extent};
use crate::domain::Retention;
use crate::id::{Place, QueueId, Timestamp};
use crate::notice::{Code, Notice};
use crate::record;
use crate::record::batch::Batch;
use crate::request::BatchAddress;

/// The queues that retain messages, by the age of the oldest. The store may change while this is in use.
pub struct Shedding {
    oldest_first: BinaryHeap<Reverse<(Timestamp, QueueId)>>,
    /// The queues that have lost messages which a bound of their domain's asked to keep.
    cut_short: Vec<QueueId>,
}

impl Shedding {
    /// Drops the oldest stretch of retained messages, and returns where it lay and the bytes that it took.
    pub fn drop_oldest(&mut self, store: &mut Store) -> Option<(BatchAddress, u64)> {
        loop {
            let Reverse((_, id)) = self.oldest_first.pop()?;
            let (mut dropped, now) = (None, store.time);
            store.update_archive(id, |archive, retention| {
                let Some(&extent) = archive.oldest() else { return };
                let is_due = archive.floor_under(retention, now).is_some_and(|floor| floor >= extent.end());
                if retention != Retention::default() && !is_due && self.cut_short.last() != Some(&id) {
                    self.cut_short.push(id);
                }
                archive.trim(extent.end());
                self.oldest_first.extend(archive.oldest().map(|next| Reverse((next.first_arrival, id))));
                dropped = Some((extent.address(id), extent.record_bytes()));
            });
            if dropped.is_some() {
                store.shed_empty.extend(store.queues[&id].is_empty().then_some(id));
                return dropped;
            }
        }
    }

    /// The alarm to raise, if any domain has less than it asked for.
    pub fn finish(mut self, store: &Store) -> Option<Notice> {
        self.cut_short.sort_unstable();
        self.cut_short.dedup();
        let queue = self.cut_short.iter().find_map(|id| store.queues.get(id))?;
        let others = Some(self.cut_short.len() - 1).filter(|&count| count > 0);
        let others = others.map(|count| format!(" and {count} more queues")).unwrap_or_default();
        let text = format!(
            "the journal is short of room, and has dropped messages of {}{others} before their retention was over; \
             raise --journal-bytes, or retain less",
            queue.uri()
        );
        Some(Notice::alarm(Code::RetentionCut, text))
    }
}

impl Store {
    /// The bytes that the journal keeps for retained messages. Those that are pending too are also in
    /// [`live_bytes`](Self::live_bytes), since a compaction or a snapshot copies them once for each purpose.
    pub fn retained_bytes(&self) -> u64 {
        self.domains.values().map(|share| share.retained_bytes).sum()
    }

    /// Begins to give up retained messages, oldest first.
    pub fn shedding(&self) -> Shedding {
        let oldest = self
            .queues
            .values()
            .filter_map(|queue| Some(Reverse((queue.archive.as_ref()?.oldest()?.first_arrival, queue.id))));
        Shedding { oldest_first: oldest.collect(), cut_short: Vec::new() }
    }

    /// Gives up the oldest retained messages at once, until the rest take at most `bytes`. Returns the alarm for that.
    pub fn shed_down_to(&mut self, bytes: u64) -> Option<Notice> {
        let mut shedding = self.shedding();
        while self.retained_bytes() > bytes && shedding.drop_oldest(self).is_some() {}
        shedding.finish(self)
    }

    /// This store was restored from another journal's checkpoint. Its retained messages are to come through
    /// [`adopt`](Self::adopt), in order, and then [`end_retained`](Self::end_retained).
    pub fn expect_retained(&mut self) {
        self.retaining().into_iter().for_each(|id| self.update_archive(id, |archive, _| archive.forget_places()));
    }

    /// Whether `address` names retained messages that are older than any which the store wants.
    pub fn has_passed_retained(&self, address: BatchAddress) -> bool {
        let archive = self.queues.get(&address.queue).and_then(|queue| queue.archive.as_ref());
        archive.zip(address.extent).is_some_and(|(archive, extent)| extent.end <= archive.end())
    }

    /// Where the retained batches that were once at `address` are now, perhaps with others around them.
    pub fn find_retained(&self, address: BatchAddress) -> Option<BatchAddress> {
        let (archive, end) = (self.queues.get(&address.queue)?.archive.as_ref()?, address.extent?.end);
        archive.extents_from(address.first).next().filter(|it| it.first < end).map(|it| it.address(address.queue))
    }

    /// The batches that the other journal had at `address` are the whole of an entry of this one, at `place`.
    pub fn adopt(&mut self, address: BatchAddress, batches: &[u8], place: Place) {
        if address.extent.is_none() {
            return self.relocate(address, batches, place);
        }
        for (span, batch) in record::batches(batches) {
            let Some(queue) = self.queues.get(&address.queue) else { return };
            // A stretch that was moved after the checkpoint may have taken in its neighbours, even newer ones.
            let is_next = |archive: &Archive| batch.sequences().start >= archive.end() || archive.is_empty();
            if queue.archive.as_deref().is_some_and(is_next) && batch.sequences().end <= queue.next {
                self.retain(&batch, Place(place.0 + span.start as u64), batches.len() - span.start);
            }
        }
    }

    /// No more are coming. The sender may have dropped some meanwhile, and what is retained can have no gap.
    pub fn end_retained(&mut self) {
        for id in self.retaining() {
            let (next, now) = (self.queues[&id].next, self.time);
            self.update_archive(id, |archive, _| {
                if archive.end() != next {
                    *archive = Archive::new(next, now);
                }
            });
        }
    }

    pub(super) fn retain(&mut self, batch: &Batch<'_>, place: Place, entry_bytes: usize) {
        let extent = Extent::of(batch, place, entry_bytes);
        self.update_archive(batch.stamp().queue, |archive, retention| archive.push(extent, retention));
    }

    pub(crate) fn update_archive(&mut self, id: QueueId, change: impl FnOnce(&mut Archive, Retention)) {
        self.update(id, |queue, _| {
            if let (Some(retention), Some(archive)) = (queue.settings().retention, &mut queue.archive) {
                change(archive, retention);
            }
        });
    }

    fn retaining(&self) -> Vec<QueueId> {
        self.queues.values().filter(|queue| queue.archive.is_some()).map(|queue| queue.id).collect()
    }
}
