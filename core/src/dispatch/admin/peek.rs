//! Lists stored messages without consuming them. It may take many turns, and reads from the journal.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use super::purge::backlog_of;
use crate::admin::{Answer, PEEK_MESSAGES_MAX, StoredMessage};
use crate::dispatch::loader::{Bookmark, Cursor};
use crate::dispatch::{APP_STEPS_MAX, Dispatcher};
use crate::id::{ClientId, QueueId, Sequence};
use crate::store::queue::{Queue, count_of};

const DATA_BYTES_MAX: usize = 16 << 20;

pub(crate) struct Peek {
    asker: ClientId,
    queue: QueueId,
    wanted: VecDeque<Range<Sequence>>,
    bookmark: Bookmark,
    found: Vec<StoredMessage>,
    data_bytes_left: usize,
}

impl Peek {
    pub(super) fn new(
        asker: ClientId,
        queue: &Queue,
        app: Option<&str>,
        (offset, count): (i64, u64),
        with_data: bool,
    ) -> Result<Self, String> {
        let (_, backlog) = backlog_of(queue, app)?;
        let mut to_skip =
            u64::try_from(offset).unwrap_or_else(|_| count_of(&backlog).saturating_sub(offset.unsigned_abs()));
        let (mut to_take, mut wanted) = (count.min(PEEK_MESSAGES_MAX), VecDeque::new());
        for range in backlog {
            let skipped = to_skip.min(range.end - range.start);
            let taken = to_take.min(range.end - range.start - skipped);
            wanted.extend((taken > 0).then_some(range.start + skipped..range.start + skipped + taken));
            (to_skip, to_take) = (to_skip - skipped, to_take - taken);
        }
        let data_bytes_left = if with_data { DATA_BYTES_MAX } else { 0 };
        Ok(Self { asker, queue: queue.id, wanted, bookmark: Bookmark::default(), found: Vec::new(), data_bytes_left })
    }
}

impl Dispatcher {
    pub(in crate::dispatch) fn advance_peeks(&mut self) {
        for mut peek in std::mem::take(&mut self.peeks) {
            if self.advance_peek(&mut peek) {
                self.answer_query(peek.asker, Answer::Messages(peek.found));
            } else {
                self.peeks.push(peek);
            }
        }
    }

    /// Returns whether it is done. If not, a read is in flight or the queue has asked for another turn.
    fn advance_peek(&mut self, peek: &mut Peek) -> bool {
        let Some(queue) = self.store.queues.get(&peek.queue) else { return true };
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
            let left = peek.data_bytes_left.checked_sub(message.data.len());
            peek.found.push(StoredMessage {
                sequence: sequence.0,
                guid: message.guid,
                arrival_ns: batch.stamp.arrival.0,
                bytes: message.data.len() as u32,
                data: left.map(|_| (message.format, Bytes::copy_from_slice(message.data))),
            });
            (peek.data_bytes_left, peek.bookmark) = (left.unwrap_or(peek.data_bytes_left), cursor.bookmark);
            range.start = sequence + 1;
        }
        self.mark_ready(peek.queue);
        false
    }
}
