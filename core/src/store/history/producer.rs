//! The GUIDs that one queue has accepted from one producer.

use xxhash_rust::xxh3::xxh3_64;

use super::span::{Serial, Span};
use super::table::Item;
use crate::record::batch::ProducerId;
use crate::store::chunks::Chunks;

/// What the history says of a GUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    New,
    Repeat,
    /// It is below the high-water mark of what has been trimmed, so it could be either.
    Forgotten,
}

/// The spans are in order and do not overlap. The oldest may be trimmed before their time, and leave a floor behind.
///
/// The newest span alone would not do, because an SDK makes a GUID when a message is packed and not when it is posted,
/// so a new GUID can arrive behind a later one.
#[derive(Clone, Debug)]
pub(crate) struct Producer {
    pub(crate) id: ProducerId,
    pub(crate) newest: Span,
    /// Most producers have no other span, so this is a pointer.
    older: Option<Box<Chunks<Span, 256>>>,
    pub(crate) floor: Floor,
    /// When the last of its spans expires, trimmed ones included.
    expiry_ms: u64,
}

const _: () = assert!(size_of::<Producer>() == 64);

/// The high-water mark of what has been trimmed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Floor {
    /// A GUID with a lower tick may have been accepted, although no span says so.
    pub(crate) tick: u64,
    /// When all that was trimmed would have expired.
    pub(crate) expiry_ms: u64,
}

impl Item for Producer {
    const PER_BUCKET: usize = 48;

    fn hash(&self) -> u64 {
        Self::hash_of(self.id)
    }

    fn due_ms(&self) -> u64 {
        self.older.as_ref().and_then(|older| older.first()).map_or(self.expiry_ms, |span| span.expiry_ms)
    }
}

impl Producer {
    #[inline]
    pub(crate) fn hash_of(id: ProducerId) -> u64 {
        xxh3_64(&id)
    }

    pub(crate) fn new(id: ProducerId, span: Span) -> Self {
        Self { id, newest: span, older: None, floor: Floor::default(), expiry_ms: span.expiry_ms }
    }

    /// How many spans it has beside the newest.
    #[inline]
    pub(crate) fn older_len(&self) -> usize {
        self.older.as_ref().map_or(0, |older| older.len())
    }

    pub(crate) fn oldest(&self) -> Span {
        *self.older.as_ref().and_then(|older| older.first()).unwrap_or(&self.newest)
    }

    /// Oldest first. It shares their memory, and borrows nothing.
    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> + use<> {
        let chunks = self.older.clone().into_iter().flat_map(|older| older.into_chunks());
        chunks.flat_map(|chunk| (0..chunk.len()).map(move |index| chunk[index])).chain([self.newest])
    }

    #[inline]
    pub(crate) fn judge(&self, serial: Serial, now_ms: u64) -> Verdict {
        if serial > self.newest.last() { Verdict::New } else { self.judge_earlier(serial, now_ms) }
    }

    fn judge_earlier(&self, serial: Serial, now_ms: u64) -> Verdict {
        let older = self.older.as_ref().and_then(|older| older.get(older.seek(|span| span.last() < serial)));
        let span = older.unwrap_or(&self.newest);
        if span.contains(serial) && span.expiry_ms > now_ms {
            Verdict::Repeat
        } else if serial.tick < self.floor.tick && self.floor.expiry_ms > now_ms {
            Verdict::Forgotten
        } else {
            Verdict::New
        }
    }

    #[inline(always)]
    pub(crate) fn remember(&mut self, serial: Serial, expiry_ms: u64) {
        if self.newest.extend(serial, expiry_ms) {
            return;
        }
        if serial > self.newest.last() {
            self.push(Span::of(serial, expiry_ms));
        } else {
            self.remember_earlier(serial, expiry_ms);
        }
    }

    /// Adds a span that follows all that it has.
    pub(crate) fn push(&mut self, span: Span) {
        self.expiry_ms = self.expiry_ms.max(span.expiry_ms);
        self.older.get_or_insert_default().push(std::mem::replace(&mut self.newest, span));
    }

    #[cold]
    fn remember_earlier(&mut self, serial: Serial, expiry_ms: u64) {
        self.expiry_ms = self.expiry_ms.max(expiry_ms);
        // With the newest among the others, there is one list to work on.
        let spans = self.older.get_or_insert_default();
        spans.push(self.newest);
        let slot = spans.seek(|span| span.last() < serial);
        if spans.get(slot).is_some_and(|span| span.first() <= serial) {
            // It falls within a span: the GUID has expired and come again, or it shares a tick with another.
            for part in spans.remove(slot).into_iter().flat_map(|span| span.around(serial)).flatten() {
                spans.insert(spans.seek(|span| span.last() < part.first()), part);
            }
        }
        let previous = spans.seek(|span| span.last().tick + 1 < serial.tick);
        let next = spans.seek(|span| span.last() < serial);
        let is_adjacent = spans.iter_from(previous).nth(1).is_none_or(|following| following.first() > serial);
        if !(is_adjacent && spans.get_mut(previous).is_some_and(|span| span.extend(serial, expiry_ms))) {
            spans.insert(next, Span::of(serial, expiry_ms));
        }
        let last = spans.last().expect("it has just taken a GUID").first();
        self.newest = spans.remove(spans.seek(|span| span.first() < last)).expect("it has just been found");
        self.older.take_if(|older| older.is_empty());
    }

    pub(crate) fn raise_floor(&mut self, floor: Floor) {
        self.floor =
            Floor { tick: floor.tick.max(self.floor.tick), expiry_ms: floor.expiry_ms.max(self.floor.expiry_ms) };
        self.expiry_ms = self.expiry_ms.max(floor.expiry_ms);
    }

    /// Drops its oldest spans before their time, until `kept` are left beside the newest.
    pub(crate) fn trim(&mut self, kept: usize) {
        let Some(older) = self.older.as_mut().filter(|older| older.len() > kept) else { return };
        older.drop_first(older.len() - kept - 1);
        let last_dropped = older.first().expect("one more is to go").last();
        older.drop_first(1);
        self.older.take_if(|older| older.is_empty());
        self.raise_floor(Floor { tick: last_dropped.tick + 1, expiry_ms: self.expiry_ms });
    }

    /// Frees the oldest spans as far as they have expired. Returns whether anything is left to remember.
    pub(crate) fn forget_expired(&mut self, now_ms: u64) -> bool {
        if let Some(older) = &mut self.older {
            older.drop_first(older.iter().take_while(|span| span.expiry_ms <= now_ms).count());
        }
        self.older.take_if(|older| older.is_empty());
        if self.floor.expiry_ms <= now_ms {
            self.floor = Floor::default();
        }
        self.expiry_ms > now_ms
    }
}
