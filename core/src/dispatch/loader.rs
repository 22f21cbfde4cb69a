//! Finds a message's bytes, and has them read back from the journal when they are not in memory.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use rustc_hash::FxHashSet;

use crate::id::{QueueId, Sequence};
use crate::record::batch::{Batch, HEADER_BYTES, Message, Stamp, message_at};
use crate::request::{BatchAddress, Output};
use crate::store::payloads::{BatchKey, Payloads};
use crate::store::queue::Queue;

/// How far one reader reads ahead. O_DIRECT does none for us.
const READ_AHEAD_BYTES_MAX: u64 = 4 << 20;
const READ_AHEAD_BATCHES_MAX: usize = 256;
/// A reader looks ahead again after this fraction of what it looked at, which spreads the cost over small batches.
const READ_AHEAD_STEPS: usize = 8;

/// The reads in flight.
#[derive(Default)]
pub(super) struct Loader {
    reading: FxHashSet<BatchKey>,
    reading_bytes: u64,
    reads_finished: u64,
    /// Queues that need a read which the limit has no room for.
    blocked: Vec<QueueId>,
    /// The queues that have needed the disk lately, which share the read-ahead.
    cold: FxHashSet<QueueId>,
    pub(super) replay_budget: ReplayBudget,
}

/// The bytes that replays have read or are reading. They do not go through the cache, since no two replays are likely
/// to want the same batch soon.
pub(super) type ReplayBudget = Rc<Cell<u64>>;

/// See [`Loader::wait`]. The default waits for nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Wait(Option<u64>);

/// A reader's position in a batch. It holds no bytes, so a stalled consumer keeps nothing in memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Bookmark {
    batch: Sequence,
    next: Sequence,
    offset: usize,
    /// The batch at which to look ahead again.
    look_ahead_at: Sequence,
}

/// Walks through a queue's messages, fastest when they are asked for in order.
pub(super) struct Cursor<'a> {
    queue: &'a Queue,
    payloads: &'a Payloads,
    open: Option<OpenBatch<'a>>,
    pub(super) bookmark: Bookmark,
}

#[derive(Clone, Copy)]
pub(super) struct OpenBatch<'a> {
    pub(super) bytes: &'a Bytes,
    pub(super) stamp: Stamp,
    pub(super) was_read_back: bool,
    end: Sequence,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(queue: &'a Queue, payloads: &'a Payloads, bookmark: Bookmark) -> Self {
        Self { queue, payloads, open: None, bookmark }
    }

    /// The stored message `sequence`. If it is not in memory, its queue is served again when it is.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        sequence: Sequence,
        loader: &mut Loader,
        outputs: &mut VecDeque<Output>,
    ) -> Option<(Message<'a>, OpenBatch<'a>)> {
        let batch = match self.open {
            Some(batch) if (batch.stamp.first..batch.end).contains(&sequence) => batch,
            _ => self.open_batch(sequence, loader, outputs)?,
        };
        if self.bookmark.batch != batch.stamp.first || self.bookmark.next > sequence {
            let first = batch.stamp.first;
            self.bookmark = Bookmark { batch: first, next: first, offset: HEADER_BYTES, ..self.bookmark };
        }
        loop {
            let (message, next) = message_at(batch.bytes, self.bookmark.offset).expect("a batch holds its count");
            if self.bookmark.next == sequence {
                // The bookmark stays on this message, which may have to wait and be read again.
                return Some((message, batch));
            }
            self.bookmark.offset = next;
            self.bookmark.next += 1;
        }
    }

    fn open_batch(
        &mut self,
        sequence: Sequence,
        loader: &mut Loader,
        outputs: &mut VecDeque<Output>,
    ) -> Option<OpenBatch<'a>> {
        let run = self.queue.runs.get(sequence).expect("a message that is wanted has a run");
        let held = self.payloads.get((self.queue.id, run.first));
        let is_due = self.bookmark.batch != run.first && self.bookmark.look_ahead_at <= run.first;
        if held.is_none_or(|held| held.was_read_back && is_due) {
            let covered = loader.read_from(self.queue, run.first, self.payloads, outputs);
            let again = self.queue.runs.iter_from(run.first).nth(covered / READ_AHEAD_STEPS);
            self.bookmark.look_ahead_at = again.map_or(run.first, |again| again.first);
        }
        let (bytes, was_read_back) = (&held?.bytes, held?.was_read_back);
        let stamp = Batch::parse(bytes).expect("only whole batches are held").stamp();
        self.open = Some(OpenBatch { bytes, stamp, was_read_back, end: run.end() });
        self.open
    }
}

impl Loader {
    /// Asks for the batch at `first` and those after it, as far as they are not in memory.
    /// Returns how many batches are then in memory or on their way.
    fn read_from(
        &mut self,
        queue: &Queue,
        first: Sequence,
        payloads: &Payloads,
        outputs: &mut VecDeque<Output>,
    ) -> usize {
        self.cold.insert(queue.id);
        let bytes_max = payloads.reads_bytes_max();
        let mut ahead = READ_AHEAD_BYTES_MAX.min(bytes_max / self.cold.len() as u64);
        let mut covered = 0;
        for run in queue.runs.iter_from(first).take(READ_AHEAD_BATCHES_MAX) {
            let (key, cost) = ((queue.id, run.first), Payloads::read_cost(run.length));
            let is_needed_now = run.first == first;
            if run.place.0 == 0 || (cost > ahead && !is_needed_now) {
                break;
            }
            ahead = ahead.saturating_sub(cost);
            if payloads.get(key).is_some() || self.reading.contains(&key) {
                covered += 1;
                continue;
            }
            if self.reading_bytes > 0 && self.reading_bytes + cost > bytes_max {
                if is_needed_now && !self.blocked.contains(&queue.id) {
                    self.blocked.push(queue.id);
                }
                break;
            }
            covered += 1;
            self.reading.insert(key);
            self.reading_bytes += cost;
            outputs.push_back(Output::Load(run.address(queue.id)));
        }
        covered
    }

    /// Notes that a read is over, and yields the queues that may get further now.
    pub(super) fn finish(&mut self, address: BatchAddress) -> impl Iterator<Item = QueueId> + use<> {
        self.reads_finished += 1;
        if self.reading.remove(&(address.queue, address.first)) {
            self.reading_bytes -= Payloads::read_cost(address.length);
        }
        // Those that were turned away go first, or a queue that is being served could take every free slot.
        std::mem::take(&mut self.blocked).into_iter().chain([address.queue])
    }

    /// The point at which a reader begins to wait for the reads in flight.
    pub(super) fn wait(&self) -> Wait {
        Wait((!self.reading.is_empty()).then_some(self.reads_finished))
    }

    /// Whether no read has finished since then. Until one has, trying again could only read ahead once more what the
    /// cache has dropped.
    pub(super) fn is_still_waiting(&self, wait: Wait) -> bool {
        wait.0 == Some(self.reads_finished)
    }

    pub(super) fn forget_cold_queues(&mut self) {
        self.cold.clear();
    }
}
