//! An operator's order to drop a queue's backlog.
//!
//! A purge needs no record of its own: for one app it is a confirm of everything, and for all it is an expiry. Either
//! is a few bytes however long the backlog, so it fits in the reserve of a full journal.

use tickspool_wire::Uri;

use super::Dispatcher;
use crate::id::{ClientId, PartitionId, QueueId, Sequence};
use crate::notice::Notice;
use crate::record::Change;
use crate::request::{Output, PeerRequest, Reply};
use crate::store::queue::Sequences;

impl Dispatcher {
    /// Passes a purge on to the queue's partition. It reads no file, so it works for a domain that has lost its own.
    pub(super) fn route_purge(&mut self, asker: ClientId, uri: &Uri, app: Option<String>) {
        let output = match self.address_of(uri) {
            Some(address) => Output::Send(address.partition, PeerRequest::Purge { queue: address.queue, app, asker }),
            None => Output::Reply(asker, Reply::Purged(Err(format!("there is no queue {}", uri.canonical())))),
        };
        self.after_commit(output);
    }

    pub(super) fn purge(&mut self, asker: ClientId, id: QueueId, app: Option<&str>) {
        let outcome = self.drop_backlog(id, app);
        self.after_commit(Output::Send(PartitionId::CATALOG, PeerRequest::Purged { asker, outcome }));
    }

    fn drop_backlog(&mut self, id: QueueId, app: Option<&str>) -> Result<u64, String> {
        // A queue that was collected on the way here had no messages.
        let Some(queue) = self.store.queues.get(&id) else { return Ok(0) };
        let (uri, all) = (queue.uri(), [Sequence::FIRST..queue.next]);
        let slot_of = |app| queue.slot_of(app).ok_or_else(|| format!("{uri} has no app {app:?}; * purges every app"));
        let (change, apps) = match app.map(slot_of).transpose()? {
            Some(slot) => (Change::Confirm(slot, &all[..]), &queue.apps[usize::from(slot)..][..1]),
            None => (Change::Expire(queue.next), &queue.apps[..]),
        };
        let pending: Sequences = apps.iter().flat_map(|app| app.pending.iter().cloned()).collect();
        let count = pending.iter().map(|range| range.end - range.start).sum();
        if count > 0 {
            self.change(id, &change);
            self.mark_ready(id);
            let whom = app.map_or("every app".to_owned(), |app| format!("the app {app:?}"));
            self.notify(Notice::info("QUEUE_PURGED", format!("{uri}: purged {count} messages for {whom}")));
        }
        Ok(count)
    }
}
