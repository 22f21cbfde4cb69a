//! Lists stored messages without consuming them. It may take many turns, and reads from the journal.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use tickspool_wire::admin::{CommandError, MessagePage, PeekStart, StoredData, StoredMessage};

use super::purge::backlog_of;
use crate::dispatch::loader::{Bookmark, Cursor, Loader, Wait};
use crate::dispatch::pace::APP_STEPS_MAX;
use crate::id::{QueueId, Sequence};
use crate::query::{PEEK_BYTES_MAX, PEEK_MESSAGES_MAX};
use crate::request::Output;
use crate::store::Store;
use crate::store::queue::{Queue, count_of};

pub(super) struct Peek {
    queue: QueueId,
    wanted: VecDeque<Range<Sequence>>,
    bookmark: Bookmark,
    wait: Wait,
    found: Vec<StoredMessage>,
    /// The size of the contents that have been found so far, or `None` if they are not wanted.
    data_bytes: Option<usize>,
}

pub(super) enum PeekProgress {
    /// It has found all, or as much as one answer holds.
    Finished,
    /// It needs another turn, which serving this queue brings about.
    Yielded(QueueId),
    /// It waits for a read from the journal.
    Loading,
}

impl Peek {
    pub(super) fn new(
        queue: &Queue,
        app: Option<&str>,
        start: PeekStart,
        count: u64,
        with_data: bool,
    ) -> Result<Self, CommandError> {
        let (_, backlog) = backlog_of(queue, app)?;
        let mut to_skip = match start {
            PeekStart::Offset(offset @ 0..) => offset.unsigned_abs(),
            PeekStart::Offset(offset) => count_of(&backlog).saturating_sub(offset.unsigned_abs()),
            PeekStart::Sequence(first) => {
                backlog.iter().map(|range| range.end.0.min(first).saturating_sub(range.start.0)).sum()
            }
        };
        let (mut to_take, mut wanted) = (count, VecDeque::new());
        for range in backlog {
            let skipped = to_skip.min(range.end - range.start);
            let taken = to_take.min(range.end - range.start - skipped);
            wanted.extend((taken > 0).then_some(range.start + skipped..range.start + skipped + taken));
            (to_skip, to_take) = (to_skip - skipped, to_take - taken);
        }
        let data_bytes = with_data.then_some(0);
        Ok(Self {
            queue: queue.id,
            wanted,
            bookmark: Bookmark::default(),
            wait: Wait::default(),
            found: Vec::new(),
            data_bytes,
        })
    }

    pub(super) fn into_page(self) -> MessagePage {
        MessagePage { messages: self.found, next: self.wanted.front().map(|rest| rest.start.0) }
    }

    pub(super) fn advance(
        &mut self,
        store: &Store,
        loader: &mut Loader,
        outputs: &mut VecDeque<Output>,
    ) -> PeekProgress {
        let Some(queue) = store.queues.get(&self.queue) else {
            self.wanted.clear();
            return PeekProgress::Finished;
        };
        if loader.is_still_waiting(self.wait) {
            return PeekProgress::Loading;
        }
        let mut cursor = Cursor::new(queue, &store.payloads, self.bookmark);
        for _ in 0..APP_STEPS_MAX {
            let Some(range) = self.wanted.front_mut() else { return PeekProgress::Finished };
            // Messages may have been confirmed since the peek began.
            let Some(Range { start: sequence, .. }) = queue.first_wanted(range) else {
                self.wanted.pop_front();
                continue;
            };
            let Some((message, batch)) = cursor.read(sequence, loader, outputs) else {
                self.wait = loader.wait();
                return PeekProgress::Loading;
            };
            let data_bytes = self.data_bytes.map(|bytes| bytes + message.data.len());
            // The first message always goes, however large, or no peek could get past it.
            let is_full = self.found.len() == PEEK_MESSAGES_MAX || data_bytes > Some(PEEK_BYTES_MAX);
            if is_full && !self.found.is_empty() {
                return PeekProgress::Finished;
            }
            self.found.push(StoredMessage {
                sequence: sequence.0,
                guid: message.guid,
                arrival_ns: batch.stamp.arrival.0,
                bytes: message.data.len() as u32,
                data: data_bytes.map(|_| (message.format, StoredData(Bytes::copy_from_slice(message.data)))),
            });
            (self.data_bytes, self.bookmark) = (data_bytes, cursor.bookmark);
            range.start = sequence + 1;
        }
        PeekProgress::Yielded(self.queue)
    }
}
