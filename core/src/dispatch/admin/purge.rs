//! An operator's order to drop a queue's backlog.
//!
//! A purge needs no record of its own: for one app it is a confirm of everything, and for all it is an expiry. Either
//! is a few bytes however long the backlog, so it fits in the reserve of a full journal.

use tickspool_wire::admin::CommandError;

use crate::dispatch::Dispatcher;
use crate::id::{QueueId, Sequence};
use crate::notice::{Code, Notice};
use crate::record::{AppSlot, Change};
use crate::store::queue::{Queue, Sequences, count_of};

impl Dispatcher {
    /// Returns how many messages it dropped.
    pub(super) fn purge(&mut self, id: QueueId, app: Option<&str>) -> Result<u64, CommandError> {
        let Some(queue) = self.store.queues.get(&id) else { return Ok(0) };
        let (uri, all) = (queue.uri(), [Sequence::FIRST..queue.next]);
        let (slot, pending) = backlog_of(queue, app)?;
        let count = count_of(&pending);
        if count > 0 {
            self.change(id, &slot.map_or(Change::Expire(queue.next), |slot| Change::Confirm(slot, &all[..])));
            self.mark_ready(id);
            let whom = app.map_or("every app".to_owned(), |app| format!("the app {app:?}"));
            self.notify(Notice::info(Code::QueuePurged, format!("{uri}: purged {count} messages for {whom}")));
        }
        Ok(count)
    }
}

/// What one app has pending, with its slot, or what any app has.
pub(super) fn backlog_of(queue: &Queue, app: Option<&str>) -> Result<(Option<AppSlot>, Sequences), CommandError> {
    let slot_of =
        |app| queue.slot_of(app).ok_or_else(|| CommandError::NoSuchApp { uri: queue.uri(), app: app.to_owned() });
    let slot = app.map(slot_of).transpose()?;
    let apps = slot.map_or(&queue.apps[..], |slot| &queue.apps[usize::from(slot)..][..1]);
    Ok((slot, apps.iter().flat_map(|app| app.pending.iter().cloned()).collect()))
}
