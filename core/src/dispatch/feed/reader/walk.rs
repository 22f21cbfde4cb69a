//! A reader's cursor, which takes each batch from the tail if that has it, and otherwise from the disk.

use std::cell::RefCell;
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use tickspool_wire::Position;

use super::sink::Sink;
use crate::dispatch::feed::encodings::{EncodingKey, Encodings, SHARED_BYTES_MIN};
use crate::dispatch::feed::key_table::KeyTable;
use crate::dispatch::feed::output::Posted;
use crate::dispatch::feed::read_ahead::ReadAhead;
use crate::dispatch::feed::snapshot::Snapshots;
use crate::dispatch::feed::tail::Tail;
use crate::dispatch::round::Round;
use crate::id::{Sequence, Timestamp};
use crate::record::batch::{Batch, HEADER_BYTES, message_at};
use crate::store::last_values::LastValues;

/// What a queue's readers share in one round.
pub(in crate::dispatch::feed) struct Log<'a> {
    pub(in crate::dispatch::feed) tail: &'a Tail,
    pub(in crate::dispatch::feed) values: Option<&'a LastValues>,
    pub(in crate::dispatch::feed) snapshots: &'a mut Snapshots,
    pub(in crate::dispatch::feed) key_table: &'a Rc<RefCell<KeyTable>>,
    /// `None` if there is nobody to share with.
    pub(in crate::dispatch::feed) encodings: Option<&'a mut Encodings>,
    /// How many more old messages they may look at. New ones are bounded only by each connection's credit, since a count
    /// would let producers, which have none, outrun listeners that are keeping up.
    pub(in crate::dispatch::feed) old_steps: usize,
}

/// Why a reader's round ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::dispatch::feed) enum Stop {
    AtEnd,
    /// It waits for its connection, a read or a commit, each of which has the queue served.
    Blocked,
    /// It could go on at once.
    Yielded,
    /// Other readers have all the memory for reading.
    Starved,
}

pub(super) struct Walk {
    pub(super) next: Sequence,
    until: Sequence,
    arrivals: RangeInclusive<Timestamp>,
    /// A message in the middle of a batch, and its offset there.
    bookmark: (Sequence, usize),
    pub(super) ahead: ReadAhead,
}

impl Log<'_> {
    #[inline]
    pub(super) fn take_step(&mut self, round: &mut Round<'_>) -> bool {
        round.steps += 1;
        self.old_steps.checked_sub(1).map(|left| self.old_steps = left).is_some()
    }
}

impl Walk {
    pub(super) fn new(sequences: Range<Sequence>, arrivals: RangeInclusive<Timestamp>) -> Self {
        Self {
            next: sequences.start,
            until: sequences.end,
            arrivals,
            bookmark: Default::default(),
            ahead: ReadAhead::default(),
        }
    }

    pub(super) fn has_bounds(&self) -> bool {
        self.until.0 < u64::MAX || self.ends_at().is_some() || self.arrivals.start().0 > 0
    }

    pub(super) fn ends_at(&self) -> Option<Timestamp> {
        (self.arrivals.end().0 < u64::MAX).then(|| *self.arrivals.end() + Duration::from_nanos(1))
    }

    pub(super) fn is_over(&self) -> bool {
        self.next >= self.until
    }

    /// If the next message is nowhere to be had, the first after it that is.
    pub(super) fn first_kept_if_overtaken(&self, tail: &Tail, round: &Round<'_>) -> Option<Sequence> {
        let (end, archive) = (round.visible.min(self.until), round.queue.archive.as_ref());
        let retained = archive.filter(|it| !it.is_empty() && it.end() > self.next).map(|it| it.first_readable());
        let kept = tail.first().into_iter().chain(retained).fold(end, Sequence::min);
        (self.next < kept && !self.ahead.covers(self.next)).then_some(kept)
    }

    /// Hands messages to `sink` for as long as there are any and it can take them.
    pub(super) fn advance(&mut self, sink: &mut Sink, log: &mut Log<'_>, round: &mut Round<'_>) -> Stop {
        let (mut ahead, is_reading) = (std::mem::take(&mut self.ahead), sink.can_take(round.clients));
        let stop = self.advance_with(&mut ahead, sink, log, round);
        sink.selection.pass(self.next);
        ahead.pass(self.next);
        let end = round.visible.min(self.until).min(log.tail.first().unwrap_or(self.until));
        if let Some(archive) = round.queue.archive.as_deref().filter(|_| is_reading) {
            ahead.fill(self.next..end, (round.queue.id, archive), &round.loader.replay_budget, round.outputs);
        }
        self.ahead = ahead;
        if self.next >= round.queue.next && round.now > *self.arrivals.end() {
            self.until = self.until.min(self.next);
        }
        match stop {
            Stop::Starved if self.first_kept_if_overtaken(log.tail, round).is_some() => Stop::Yielded,
            Stop::Starved if !self.ahead.is_empty() => Stop::Blocked,
            stop => stop,
        }
    }

    fn advance_with(
        &mut self,
        ahead: &mut ReadAhead,
        sink: &mut Sink,
        log: &mut Log<'_>,
        round: &mut Round<'_>,
    ) -> Stop {
        while self.next < round.visible.min(self.until) {
            if !sink.can_take(round.clients) {
                return Stop::Blocked;
            }
            sink.selection.pass(self.next);
            if let Some((batch, buffer)) = log.tail.batch_of(self.next) {
                self.read_shared(batch, buffer, sink, log.encodings.as_deref_mut(), round);
                continue;
            }
            ahead.pass(self.next);
            let Some((batch, buffer)) = ahead.batch_of(self.next) else { return Stop::Starved };
            if log.old_steps == 0 {
                return Stop::Yielded;
            }
            let steps_before = round.steps;
            let (count, bytes) = self.read(batch, buffer, log.old_steps, sink, round);
            round.meter.replayed(count, bytes);
            log.old_steps -= round.steps - steps_before;
        }
        Stop::AtEnd
    }

    /// Reads a batch of the tail, or sends the bytes that another reader was sent for it.
    fn read_shared(
        &mut self,
        batch: Batch<'_>,
        buffer: &Bytes,
        sink: &mut Sink,
        encodings: Option<&mut Encodings>,
        round: &mut Round<'_>,
    ) {
        let (stamp, end, target) = (batch.stamp(), batch.sequences().end, sink.output.target);
        let (count, bytes) = match encodings.and_then(|it| Some((it, self.encoding_key(&batch, sink, round)?))) {
            None => self.read(batch, buffer, usize::MAX, sink, round),
            Some((encodings, key)) => {
                round.clients.flush_one(target, round.outputs);
                if let Some(events) = encodings.get(key) {
                    sink.output.note_sending(round.clients);
                    sink.output.advance(Some(Position { epoch: stamp.epoch.0, sequence: end.0 - 1 }), round.clients);
                    round.clients.push_again(target, events, round.outputs);
                    sink.output.sent_keys.iter_mut().for_each(|keys| keys.note_batch(&batch));
                    (self.next, round.steps) = (end, round.steps + 1);
                    (end - stamp.first, batch.data_bytes())
                } else {
                    let (outputs, unreported) = (round.outputs.len(), sink.output.unreported);
                    let pushed = self.read(batch, buffer, usize::MAX, sink, round);
                    // A large message goes in a reply of its own, and is then not among the events.
                    if (self.next, round.outputs.len(), sink.output.unreported) == (end, outputs, unreported) {
                        encodings.keep(key, || round.clients.flush_one(target, round.outputs));
                    }
                    pushed
                }
            }
        };
        round.meter.pushed_together(count, bytes, round.now.0.saturating_sub(stamp.arrival.0));
    }

    /// `None` unless the reader wants the whole of a batch that is worth sharing, and has no loss to be told of.
    fn encoding_key(&self, batch: &Batch<'_>, sink: &Sink, round: &Round<'_>) -> Option<EncodingKey> {
        let (first, target) = (batch.sequences().start, sink.output.target);
        let is_whole = self.next == first && batch.bytes().len() >= SHARED_BYTES_MIN && !self.has_bounds();
        let subscription =
            sink.selection.catch_all().filter(|_| is_whole && !sink.conflates && sink.output.lost == 0)?;
        Some(EncodingKey {
            first,
            handle: target.handle,
            subscription,
            features: round.clients.profile(target).features,
        })
    }

    /// Reads on in a batch, for at most `steps_max` messages. Returns how many were pushed, and their bytes.
    #[inline]
    fn read(
        &mut self,
        batch: Batch<'_>,
        buffer: &Bytes,
        steps_max: usize,
        sink: &mut Sink,
        round: &mut Round<'_>,
    ) -> (u64, usize) {
        let (stamp, end) = (batch.stamp(), batch.sequences().end.min(self.until));
        if !self.arrivals.contains(&stamp.arrival) {
            match stamp.arrival > *self.arrivals.end() {
                true => self.until = self.next,
                false => self.next = end,
            }
            return (0, 0);
        }
        // All later messages have arrived late enough too.
        self.arrivals = Timestamp(0)..=*self.arrivals.end();
        let is_marked = self.bookmark.0 == self.next && self.next > stamp.first;
        let (mut sequence, mut offset) = if is_marked { self.bookmark } else { (stamp.first, HEADER_BYTES) };
        let end = end.min(Sequence(self.next.0.saturating_add(steps_max as u64)));
        let (mut count, mut bytes) = (0, 0);
        while sequence < end && sink.can_take(round.clients) {
            let message;
            (message, offset) = message_at(batch.bytes(), offset).expect("a batch holds its count");
            let posted = Posted { message, buffer: Some(buffer), sequence, epoch: stamp.epoch, arrival: stamp.arrival };
            if sequence >= self.next && sink.take(&posted, round) {
                (count, bytes) = (count + 1, bytes + message.data.len());
            }
            sequence += 1;
        }
        let next = sequence.max(self.next);
        round.steps += (next - self.next) as usize;
        (self.next, self.bookmark) = (next, (sequence, offset));
        (count, bytes)
    }
}
