//! A run of one producer's GUIDs, held as a range.

use tickspool_wire::Guid;

/// A GUID less its client id. The tick leads, so that serials rise in the order in which a producer makes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial {
    pub(crate) tick: u64,
    /// The GUID's first three bytes: its version and its counter.
    pub(crate) counter: u32,
}

impl Serial {
    #[inline]
    pub(crate) fn of(guid: Guid) -> Self {
        Self { tick: guid.tick(), counter: (u128::from_be_bytes(guid.0) >> 104) as u32 }
    }
}

/// GUIDs with consecutive ticks that expire together.
///
/// Numbered posts all have one counter. The GUIDs that our client makes have consecutive counters. Other SDKs put a
/// clock in the tick, so each of their GUIDs is a span of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) tick: u64,
    pub(crate) expiry_ms: u64,
    pub(crate) counter: u32,
    /// At least 1.
    pub(crate) count: u32,
}

const _: () = assert!(size_of::<Span>() == 24);

impl Span {
    /// The bit of `counter` which says that the counter rises with the tick.
    const RISING: u32 = 1 << 31;

    pub(crate) fn of(serial: Serial, expiry_ms: u64) -> Self {
        Self { tick: serial.tick, expiry_ms, counter: serial.counter, count: 1 }
    }

    /// Whether these fields, which were read from a checkpoint, describe GUIDs that can exist.
    pub(crate) fn is_valid(&self) -> bool {
        let is_counter = |counter: u32| counter < 1 << 24;
        self.count > 0
            && self.tick < 1 << 56
            && is_counter(self.counter & !Self::RISING)
            && (self.counter & Self::RISING == 0 || is_counter(self.count - 1))
    }

    #[inline]
    fn nth(&self, offset: u32) -> Serial {
        let rise = if self.counter & Self::RISING == 0 { 0 } else { offset };
        Serial { tick: self.tick + u64::from(offset), counter: (self.counter & !Self::RISING) + rise }
    }

    pub(crate) fn first(&self) -> Serial {
        self.nth(0)
    }

    #[inline]
    pub(crate) fn last(&self) -> Serial {
        self.nth(self.count - 1)
    }

    pub(crate) fn serials(&self) -> impl Iterator<Item = Serial> {
        (0..self.count).map(|offset| self.nth(offset))
    }

    /// How many of its GUIDs come before `serial`.
    fn count_before(&self, serial: Serial) -> u32 {
        let offset = serial.tick.saturating_sub(self.tick).min(u64::from(self.count - 1)) as u32;
        offset + u32::from(self.nth(offset) < serial)
    }

    pub(crate) fn contains(&self, serial: Serial) -> bool {
        let offset = self.count_before(serial);
        offset < self.count && self.nth(offset) == serial
    }

    /// Takes in `serial` if that is its next GUID and expires with it. Returns whether it did.
    #[inline]
    pub(crate) fn extend(&mut self, serial: Serial, expiry_ms: u64) -> bool {
        if expiry_ms != self.expiry_ms || self.count == u32::MAX {
            return false;
        }
        // A lone GUID can go on in either way, and its successor decides which.
        let other_way = Self { counter: self.counter ^ Self::RISING, ..*self };
        if self.count == 1 && other_way.nth(1) == serial {
            *self = other_way;
        }
        let is_next = self.nth(self.count) == serial;
        self.count += u32::from(is_next);
        is_next
    }

    /// What it has before `serial`, and what it has after it.
    pub(crate) fn around(&self, serial: Serial) -> [Option<Self>; 2] {
        let before = self.count_before(serial);
        let through = before + u32::from(self.contains(serial));
        let rest = || {
            let Serial { tick, counter } = self.nth(through);
            Self { tick, counter: counter | (self.counter & Self::RISING), count: self.count - through, ..*self }
        };
        [(before > 0).then_some(Self { count: before, ..*self }), (through < self.count).then(rest)]
    }
}
