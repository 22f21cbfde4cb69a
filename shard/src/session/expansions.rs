//! Bounds the memory of the PUTs that a shard has had to expand.
//!
//! A client's credit cannot do that, since one event may overshoot it, and a small one can expand a thousandfold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

/// One more message may overshoot it.
pub(super) const EXPANDED_BYTES_MAX: usize = 128 << 20;

/// The bytes count until they are freed, on whichever shard that is, even if their client has left.
#[derive(Default)]
pub(super) struct Expansions(Arc<AtomicUsize>);

struct Counted(Bytes, Arc<AtomicUsize>);

impl Expansions {
    pub(super) fn has_room(&self) -> bool {
        self.0.load(Relaxed) < EXPANDED_BYTES_MAX
    }

    pub(super) fn count(&self, bytes: Bytes) -> Bytes {
        self.0.fetch_add(bytes.len(), Relaxed);
        Bytes::from_owner(Counted(bytes, Arc::clone(&self.0)))
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0.len(), Relaxed);
    }
}
