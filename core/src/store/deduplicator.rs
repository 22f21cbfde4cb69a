//! One batch's use of its queue's history, within the room that the queue's domain has.

use tickspool_wire::{AckCause, Guid, Step};

use super::forgetting::Schedule;
use super::history::{BatchHistory, History, HistorySize, Room, Verdict};
use crate::id::QueueId;
use crate::record::batch::Stamp;

/// Judges and remembers the messages of one batch. Dropping it adds what was remembered to the domain's total.
pub(crate) struct Deduplicator<'a> {
    batch: BatchHistory<'a>,
    queue: QueueId,
    /// False where the domain's deduplication time is 0, and for dead letters.
    remembers_guids: bool,
    /// The queue's history as `domain` counts it.
    counted: HistorySize,
    domain: &'a mut HistorySize,
    room: Room,
    schedule: &'a mut Schedule,
}

impl<'a> Deduplicator<'a> {
    pub(super) fn new(
        stamp: &Stamp,
        history: &'a mut History,
        domain: &'a mut HistorySize,
        room: Room,
        schedule: &'a mut Schedule,
    ) -> Self {
        let (counted, remembers_guids) = (history.size(), stamp.remembered_ms > 0);
        Self { batch: history.for_batch(stamp), queue: stamp.queue, remembers_guids, counted, domain, room, schedule }
    }

    /// Passes a message that has certainly not been accepted before, and whose condition holds if it has one.
    #[inline(always)]
    pub(crate) fn check_new(&self, guid: Guid, step: Option<&Step>) -> Result<(), AckCause> {
        match self.batch.judge(guid) {
            Verdict::New => step.map_or(Ok(()), |step| self.check_step(step)),
            Verdict::Repeat => Err(AckCause::Duplicate),
            Verdict::Forgotten => Err(AckCause::Forgotten),
        }
    }

    /// Passes a message whose GUID there is room to remember.
    #[inline(always)]
    pub(crate) fn check_room(&self, guid: Guid) -> Result<(), AckCause> {
        match (self.remembers_guids, self.batch.is_key(guid)) {
            (true, true) if self.domain_size().keys >= self.room.keys => Err(AckCause::KeysFull(self.room.keys as u64)),
            (true, false) if !self.batch.knows_producer() => self.check_room_for_producer(),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub(crate) fn remember(&mut self, guid: Guid) {
        if self.remembers_guids {
            self.batch.remember(guid);
        }
    }

    pub(crate) fn take_step(&mut self, step: &Step) {
        self.batch.history.set_progress(step.producer, step.reaches);
    }

    fn check_step(&self, step: &Step) -> Result<(), AckCause> {
        match self.batch.history.progress(step.producer) {
            Some(progress) if progress.digest == step.after => Ok(()),
            None if step.after == 0 => self.check_room_for_producer(),
            _ => Err(AckCause::OutOfStep),
        }
    }

    fn check_room_for_producer(&self) -> Result<(), AckCause> {
        let is_full = self.domain_size().all_producers() >= self.room.producers;
        if is_full { Err(AckCause::ProducersFull(self.room.producers as u64)) } else { Ok(()) }
    }

    #[inline]
    fn domain_size(&self) -> HistorySize {
        let mut size = *self.domain;
        size += self.batch.history.size();
        size -= self.counted;
        size
    }
}

impl Drop for Deduplicator<'_> {
    fn drop(&mut self) {
        if self.batch.history.size() == self.counted {
            return;
        }
        // Giving up twice what it has added brings the domain back within its room at a flat cost for each post.
        // Producers that have gone quiet are trimmed when their queues are next swept.
        if let Some(share) = self.room.share_of_spans(&self.domain_size()) {
            self.batch.trim(2 * self.batch.history.size().spans.saturating_sub(self.counted.spans), share);
        }
        *self.domain = self.domain_size();
        self.schedule.note_change(self.queue, self.counted, self.batch.history.size());
    }
}
