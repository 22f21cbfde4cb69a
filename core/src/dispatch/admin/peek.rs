//! Lists stored messages without consuming them. It may take many turns, and reads from the journal.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use tickspool_wire::admin::{CommandError, MessagePage, PeekStart, StoredData, StoredMessage};

use super::purge::backlog_of;
use crate::dispatch::loader::{Bookmark, Cursor};
use crate::dispatch::{APP_STEPS_MAX, Dispatcher};
use crate::id::{ClientId, QueueId, Sequence};
use crate::query::{PEEK_BYTES_MAX, PEEK_MESSAGES_MAX, QueryAnswer};
use crate::store::queue::{Queue, count_of};

pub(crate) struct Peek {
    asker: ClientId,
    queue: QueueId,
    wanted: VecDeque<Range<Sequence>>,
    bookmark: Bookmark,
    found: Vec<StoredMessage>,
    /// The contents that have been found so far, or `None` if they are not wanted.
    data_bytes: Option<usize>,
}

impl Peek {
    pub(super) fn new(
        asker: ClientId,
        queue: &Queue,
        app: Option<&str>,
        (start, count): (PeekStart, u64),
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
        Ok(Self { asker, queue: queue.id, wanted, bookmark: Bookmark::default(), found: Vec::new(), data_bytes })
    }
}

impl Dispatcher {
    pub(in crate::dispatch) fn advance_peeks(&mut self) {
        for mut peek in std::mem::take(&mut self.peeks) {
            if self.advance_peek(&mut peek) {
                let next = peek.wanted.front().map(|rest| rest.start.0);
                self.answer_query(peek.asker, Ok(QueryAnswer::Messages(MessagePage { messages: peek.found, next })));
            } else {
                self.peeks.push(peek);
            }
        }
    }

    /// Returns whether it has found all, or as much as one answer holds. If not, a read is in flight or the queue has asked for another turn.
    fn advance_peek(&mut self, peek: &mut Peek) -> bool {
        let Some(queue) = self.store.queues.get(&peek.queue) else {
            peek.wanted.clear();
            return true;
        };
        let mut cursor = Cursor::new(queue, &self.store.payloads, peek.bookmark);
        for _ in 0..APP_STEPS_MAX {
            let Some(range) = peek.wanted.front_mut() else { return true };
            // Messages may have been confirmed since the peek began.
            let Some(Range { start: sequence, .. }) = queue.first_wanted(range) else {
                peek.wanted.pop_front();
                continue;
            };
            let Some((message, batch)) = cursor.read(sequence, &mut self.loader, &mut self.outputs) else {
                return false;
            };
            let data_bytes = peek.data_bytes.map(|bytes| bytes + message.data.len());
            // The first message always goes, however large, or no peek could get past it.
            let is_full = peek.found.len() == PEEK_MESSAGES_MAX || data_bytes > Some(PEEK_BYTES_MAX);
            if is_full && !peek.found.is_empty() {
                return true;
            }
            peek.found.push(StoredMessage {
                sequence: sequence.0,
                guid: message.guid,
                arrival_ns: batch.stamp.arrival.0,
                bytes: message.data.len() as u32,
                data: data_bytes.map(|_| (message.format, StoredData(Bytes::copy_from_slice(message.data)))),
            });
            (peek.data_bytes, peek.bookmark) = (data_bytes, cursor.bookmark);
            range.start = sequence + 1;
        }
        self.mark_ready(peek.queue);
        false
    }
}
