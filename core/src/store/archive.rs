//! The sparse index of what a queue retains.
//!
//! One [`Extent`] covers a stretch of the journal, however many batches lie in it, so the index grows with the bytes
//! on disk and not with the messages. Like places, extents differ between replicas, and each replica drops its oldest
//! by itself when it is short of room.

use bytes::{BufMut, BytesMut};

use super::chunks::Chunks;
use super::frames::{Step, put_list, step};
use crate::domain::Retention;
use crate::id::{Place, QueueId, Sequence, Timestamp};
use crate::record::batch::{Batch, HEADER_BYTES, MESSAGE_HEADER_BYTES};
use crate::record::codec::{Decoder, Malformed, framed};
use crate::request::{BatchAddress, ExtentBounds};
use tickspool_wire::admin::{Retained, Usage};

pub(crate) const ARCHIVE: u32 = 124;
pub(crate) const EXTENTS: u32 = 125;

/// An extent takes no batch that would make it longer than this. It bounds what is read to find one message.
const EXTENT_BYTES_MAX: u64 = 128 << 10;
/// Nor one that lies further than this from its last, since a replay reads what lies between them too.
const GAP_BYTES_MAX: u64 = 16 << 10;
/// Nor one that arrived more than this fraction of the retention time after its first, since it expires as a whole.
const EXTENTS_PER_LIFETIME: u32 = 16;

/// Consecutive batches of one queue that lie near each other in one segment, with other records between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Extent {
    pub(crate) first: Sequence,
    /// Where the first batch begins.
    place: Place,
    pub(crate) first_arrival: Timestamp,
    pub(crate) last_arrival: Timestamp,
    /// From `place` to the end of the last batch.
    length: u32,
    /// From `place` to the end of the entry that it is in.
    first_entry_bytes: u32,
    /// The bytes of properties and payload.
    data_bytes: u32,
    messages: u16,
    batches: u16,
}

const _: () = assert!(size_of::<Extent>() == 48);

#[derive(Clone, Debug)]
pub(crate) struct Archive {
    /// The oldest message that is retained. The first extent may begin before it.
    floor: Sequence,
    /// Without gaps, up to the queue's newest batch that has a place.
    extents: Chunks<Extent, 64>,
    /// The sums over `extents`.
    data_bytes: u64,
    record_bytes: u64,
    /// No message before the first extent arrived later than this.
    dropped_through: Timestamp,
}

impl Extent {
    /// The extent of one batch, which lies at `place` in an entry that goes on for `entry_bytes` from there.
    pub(crate) fn of(batch: &Batch<'_>, place: Place, entry_bytes: usize) -> Self {
        let (sequences, arrival) = (batch.sequences(), batch.stamp().arrival);
        Self {
            first: sequences.start,
            place,
            first_arrival: arrival,
            last_arrival: arrival,
            length: batch.bytes().len() as u32,
            first_entry_bytes: entry_bytes as u32,
            data_bytes: batch.data_bytes() as u32,
            messages: (sequences.end - sequences.start) as u16,
            batches: 1,
        }
    }

    pub(crate) fn end(&self) -> Sequence {
        self.first + u64::from(self.messages)
    }

    pub(crate) fn address(&self, queue: QueueId) -> BatchAddress {
        let extent = Some(ExtentBounds { end: self.end(), first_entry_bytes: self.first_entry_bytes });
        BatchAddress { queue, first: self.first, place: self.place, length: self.length, extent }
    }

    /// What its batches take without anything between them.
    pub(crate) fn record_bytes(&self) -> u64 {
        let headers = HEADER_BYTES * usize::from(self.batches) + MESSAGE_HEADER_BYTES * usize::from(self.messages);
        u64::from(self.data_bytes) + headers as u64
    }

    /// Takes in the extent that follows it in the queue, if that lies close enough. Places in different segments are
    /// never close.
    fn absorb(&mut self, next: &Self, retention: Retention) -> bool {
        let Some(gap) = next.place.0.checked_sub(self.place.0 + u64::from(self.length)) else { return false };
        let length = u64::from(self.length) + gap + u64::from(next.length);
        let span = next.last_arrival.since(self.first_arrival);
        let fits = gap <= GAP_BYTES_MAX
            && length <= EXTENT_BYTES_MAX
            && retention.lifetime().is_none_or(|lifetime| span <= lifetime / EXTENTS_PER_LIFETIME);
        if fits {
            (self.length, self.last_arrival) = (length as u32, next.last_arrival);
            self.data_bytes += next.data_bytes;
            self.messages += next.messages;
            self.batches += next.batches;
        }
        fits
    }
}

impl Archive {
    /// Retains the messages from `next` on. Any before it arrived by `now`.
    pub(crate) fn new(next: Sequence, now: Timestamp) -> Self {
        let dropped_through = if next > Sequence::FIRST { now } else { Timestamp(0) };
        Self { floor: next, extents: Chunks::default(), data_bytes: 0, record_bytes: 0, dropped_through }
    }

    pub(crate) fn floor(&self) -> Sequence {
        self.floor
    }

    /// The oldest message that can still be read, which may be a little below the floor.
    pub(crate) fn first_readable(&self) -> Sequence {
        self.extents.first().map_or(self.floor, |extent| extent.first)
    }

    pub(crate) fn end(&self) -> Sequence {
        self.extents.last().map_or(self.floor, Extent::end)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.extents.is_empty()
    }

    pub(crate) fn oldest(&self) -> Option<&Extent> {
        self.extents.first()
    }

    pub(crate) fn record_bytes(&self) -> u64 {
        self.record_bytes
    }

    pub(crate) fn checkpoint_bytes(&self) -> u64 {
        64 + (size_of::<Extent>() as u64 + 1) * self.extents.len() as u64
    }

    pub(crate) fn summary(&self) -> Retained {
        let share_below_floor =
            |it: &Extent| u64::from(it.data_bytes) * (self.floor - it.first) / u64::from(it.messages);
        let bytes = self.data_bytes - self.oldest().map_or(0, share_below_floor);
        Retained {
            oldest: self.floor.0,
            oldest_arrival_ns: self.oldest().map(|extent| extent.first_arrival.0),
            usage: Usage { messages: self.end() - self.floor, bytes },
        }
    }

    /// The extents that hold `sequence` or a later one.
    pub(crate) fn extents_from(&self, sequence: Sequence) -> impl Iterator<Item = &Extent> {
        self.extents.iter_from(self.extents.seek(|extent| extent.end() <= sequence))
    }

    /// Where to begin looking for the first message that arrived at `time` or later. `None` if it may have been dropped.
    pub(crate) fn seek(&self, time: Timestamp) -> Option<Sequence> {
        let extent = self.extents.get(self.extents.seek(|extent| extent.last_arrival < time));
        let is_kept = time > self.dropped_through || self.first_readable() == Sequence::FIRST;
        is_kept.then(|| extent.map_or(self.end(), |extent| extent.first))
    }

    /// The floor that `retention` would set at `now`, if that is higher than the present one.
    pub(crate) fn floor_under(&self, retention: Retention, now: Timestamp) -> Option<Sequence> {
        let by_age = retention.lifetime().map(|lifetime| {
            let young = self.extents.get(self.extents.seek(|extent| extent.last_arrival + lifetime <= now));
            young.map_or(self.end(), |extent| extent.first)
        });
        by_age.max(self.floor_for_bytes(retention)).filter(|&floor| floor > self.floor)
    }

    /// Adds the queue's next batch. If any before it are missing, so is the use of all that is older.
    pub(crate) fn push(&mut self, extent: Extent, retention: Retention) {
        if extent.end() <= self.floor {
            return;
        }
        if extent.first > self.end() {
            self.trim(extent.first);
            self.dropped_through = Timestamp(extent.first_arrival.0.saturating_sub(1));
        }
        self.data_bytes += u64::from(extent.data_bytes);
        self.record_bytes += extent.record_bytes();
        if !self.extents.last_mut().is_some_and(|last| last.absorb(&extent, retention)) {
            self.extents.push(extent);
        }
        self.floor_for_bytes(retention).into_iter().for_each(|floor| self.trim(floor));
    }

    /// Drops the messages below `floor`.
    pub(crate) fn trim(&mut self, floor: Sequence) {
        self.floor = self.floor.max(floor);
        let (mut count, floor) = (0, self.floor);
        for extent in self.extents.iter().take_while(|extent| extent.end() <= floor) {
            self.data_bytes -= u64::from(extent.data_bytes);
            self.record_bytes -= extent.record_bytes();
            self.dropped_through = extent.last_arrival;
            count += 1;
        }
        self.extents.drop_first(count);
    }

    /// Forgets where the messages lie, so that their copies can be [pushed](Self::push) in turn.
    pub(crate) fn forget_places(&mut self) {
        *self = Self { dropped_through: self.dropped_through, ..Self::new(self.floor, Timestamp(0)) };
    }

    /// The extent that begins at `first` has been copied to `place`, as one entry with nothing between its batches.
    pub(crate) fn relocate(&mut self, first: Sequence, place: Place, retention: Retention) {
        let slot = self.extents.seek(|extent| extent.first < first);
        let Some(extent) = self.extents.get_mut(slot) else { return };
        let length = extent.record_bytes() as u32;
        *extent = Extent { place, length, first_entry_bytes: length, ..*extent };
        let (copy, before) = (*extent, self.extents.seek(|extent| extent.end() < first));
        if self.extents.get_mut(before).is_some_and(|before| before.first < first && before.absorb(&copy, retention)) {
            self.extents.remove(slot);
        }
    }

    /// The sizes of single messages are not known, so within an extent this takes them to be equal.
    fn floor_for_bytes(&self, retention: Retention) -> Option<Sequence> {
        let mut excess = self.data_bytes.checked_sub(retention.bytes?)?;
        self.extents.iter().find_map(|extent| {
            let (bytes, messages) = (u64::from(extent.data_bytes), u64::from(extent.messages));
            let floor = (excess <= bytes).then(|| extent.first + (excess * messages).div_ceil(bytes));
            excess = excess.saturating_sub(bytes);
            floor
        })
    }
}

/// Checkpoints.
impl Archive {
    pub(super) fn into_steps(self, queue: QueueId) -> impl Iterator<Item = Step> {
        let (id, head) = (queue.0.to_le_bytes(), [queue.0, self.floor.0, self.dropped_through.0]);
        let head = step(move |out| framed(out, ARCHIVE, |out| head.into_iter().for_each(|it| out.put_u64_le(it))));
        let chunks = self.extents.into_chunks();
        let extents = chunks.map(move |chunk| step(move |out| put_list(out, (EXTENTS, &id), chunk.iter(), put_extent)));
        std::iter::once(head).chain(extents)
    }

    pub(crate) fn restore(&mut self, kind: u32, from: &mut Decoder<'_>) -> Result<(), Malformed> {
        if kind == ARCHIVE {
            (self.floor, self.dropped_through) = (Sequence(from.u64()?), Timestamp(from.u64()?));
            return Ok(());
        }
        for extent in from.until_end(extent)? {
            let follows = self.extents.last().map_or(extent.first <= self.floor, |last| last.end() == extent.first);
            if !follows || extent.end() <= self.floor || extent.data_bytes == 0 {
                return Err(Malformed("retained messages with a gap among them"));
            }
            self.data_bytes += u64::from(extent.data_bytes);
            self.record_bytes += extent.record_bytes();
            self.extents.push(extent);
        }
        Ok(())
    }
}

fn put_extent(out: &mut BytesMut, it: &Extent) {
    [it.first.0, it.place.0, it.first_arrival.0, it.last_arrival.0].into_iter().for_each(|field| out.put_u64_le(field));
    [it.length, it.first_entry_bytes, it.data_bytes].into_iter().for_each(|field| out.put_u32_le(field));
    [it.messages, it.batches].into_iter().for_each(|field| out.put_u16_le(field));
}

fn extent(from: &mut Decoder<'_>) -> Result<Extent, Malformed> {
    Ok(Extent {
        first: Sequence(from.u64()?),
        place: Place(from.u64()?),
        first_arrival: Timestamp(from.u64()?),
        last_arrival: Timestamp(from.u64()?),
        length: from.u32()?,
        first_entry_bytes: from.u32()?,
        data_bytes: from.u32()?,
        messages: from.u16()?,
        batches: from.u16()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// Ten messages of ten bytes, the `number`th such batch of their queue, which arrived after as many seconds.
    fn batch(number: u64, place: u64) -> Extent {
        let (first, arrival) = (Sequence(1 + 10 * number), Timestamp(number * SECOND));
        let (place, length) = (Place(place), 406);
        let (first_arrival, last_arrival) = (arrival, arrival);
        Extent {
            first,
            place,
            first_arrival,
            last_arrival,
            length,
            first_entry_bytes: length,
            data_bytes: 100,
            messages: 10,
            batches: 1,
        }
    }

    fn archive(places: impl IntoIterator<Item = u64>, retention: Retention) -> Archive {
        let mut archive = Archive::new(Sequence::FIRST, Timestamp(0));
        (0..).zip(places).for_each(|(number, place)| archive.push(batch(number, place), retention));
        archive
    }

    fn firsts(archive: &Archive) -> Vec<u64> {
        archive.extents.iter().map(|extent| extent.first.0).collect()
    }

    #[test]
    fn batches_share_an_extent_until_it_is_long_or_they_lie_apart() {
        assert_eq!(firsts(&archive((0..70).map(|block| block << 12), Retention::default())), [1, 321, 641]);
        assert_eq!(firsts(&archive([4096, 8192, 40_960, 4096], Retention::default())), [1, 21, 31]);
    }

    #[test]
    fn copies_that_lie_together_become_one_extent() {
        let mut archive = archive([1 << 20, 2 << 20, 3 << 20], Retention::default());
        for (first, place) in [(1, 9 << 20), (11, (9 << 20) + 446)] {
            archive.relocate(Sequence(first), Place(place), Retention::default());
        }
        assert_eq!((firsts(&archive), archive.oldest().unwrap().length), (vec![1, 21], 852));
    }

    #[test]
    fn the_bound_on_bytes_holds_within_an_extent() {
        let archive = archive((0..100).map(|block| block << 12), Retention { seconds: None, bytes: Some(255) });
        let Retained { oldest, usage, .. } = archive.summary();
        assert_eq!((oldest, usage), (976, Usage { messages: 25, bytes: 250 }));
    }

    #[test]
    fn a_message_stays_for_its_time_and_at_most_a_sixteenth_more() {
        let retention = Retention { seconds: Some(32), bytes: None };
        let mut archive = archive((0..20).map(|block| block << 12), retention);
        let floors = [33, 34, 37].map(|seconds| archive.floor_under(retention, Timestamp(seconds * SECOND)));
        assert_eq!(floors, [None, Some(Sequence(31)), Some(Sequence(61))]);
        archive.trim(Sequence(31));
        let starts = [2, 3, 7, 99].map(|seconds| archive.seek(Timestamp(seconds * SECOND)).map(|it| it.0));
        assert_eq!(starts, [None, Some(31), Some(61), Some(201)]);
    }
}
