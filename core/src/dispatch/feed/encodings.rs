//! Lets listeners that would be sent the same bytes for a batch, as those of one SDK mostly are, share them.

use bytes::Bytes;
use tickspool_wire::Features;

use crate::id::Sequence;

/// A smaller batch is written for each listener, since its session would copy it anyway.
pub(super) const SHARED_BYTES_MIN: usize = 2 << 10;
/// The most that one round keeps, since each listener searches them all.
const ENCODINGS_MAX: usize = 64;

/// All that decides the bytes of a whole batch's PUSHes.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct EncodingKey {
    pub(super) first: Sequence,
    pub(super) handle: u32,
    pub(super) subscription: u32,
    pub(super) features: Features,
}

/// The PUSHes that this round has written.
#[derive(Default)]
pub(super) struct Encodings(Vec<(EncodingKey, Bytes)>);

impl Encodings {
    pub(super) fn get(&self, key: EncodingKey) -> Option<Bytes> {
        self.0.iter().find(|(written, _)| *written == key).map(|(_, events)| events.clone())
    }

    pub(super) fn keep(&mut self, key: EncodingKey, events: impl FnOnce() -> Bytes) {
        self.0.extend((self.0.len() < ENCODINGS_MAX).then(|| (key, events())));
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}
