//! The batches that are in memory: all those of in-memory queues, and a capped cache of the journal's.
//!
//! The cache has two pools that each drop their oldest batch first. A consumer that works through a long backlog
//! fills only the second, so it cannot push out what live consumers are about to be sent.

use std::collections::VecDeque;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use crate::id::{LogIndex, QueueId, Sequence};

/// A batch's queue and first sequence.
pub(crate) type BatchKey = (QueueId, Sequence);

/// A read is widened to whole blocks, which stay in memory with the batch.
const READ_OVERHEAD_BYTES: u64 = 8 << 10;

#[derive(Debug)]
pub(crate) struct Payloads {
    batches: FxHashMap<BatchKey, Held>,
    appended: Pool,
    read_back: Pool,
}

#[derive(Debug)]
pub(crate) struct Held {
    pub(crate) bytes: Bytes,
    pub(crate) was_read_back: bool,
}

#[derive(Debug)]
struct Pool {
    /// Batches share the buffers of their entries, so a deleted one goes on counting until it is the oldest.
    oldest_first: VecDeque<(BatchKey, u64, LogIndex)>,
    bytes: u64,
    bytes_max: u64,
}

impl Pool {
    fn new(bytes_max: u64) -> Self {
        Self { oldest_first: VecDeque::new(), bytes: 0, bytes_max }
    }

    fn add(&mut self, key: BatchKey, bytes: u64, index: LogIndex) {
        self.oldest_first.push_back((key, bytes, index));
        self.bytes += bytes;
    }
}

impl Payloads {
    pub(crate) fn new(cache_bytes_max: u64) -> Self {
        let half = cache_bytes_max / 2;
        Self { batches: FxHashMap::default(), appended: Pool::new(half), read_back: Pool::new(half) }
    }

    pub(crate) fn get(&self, key: BatchKey) -> Option<&Held> {
        self.batches.get(&key)
    }

    /// The most that should be on its way back from the disk at once, if it is to be used before it is dropped.
    pub(crate) fn reads_bytes_max(&self) -> u64 {
        self.read_back.bytes_max / 4
    }

    pub(crate) fn read_cost(length: u32) -> u64 {
        u64::from(length) + READ_OVERHEAD_BYTES
    }

    /// Keeps a batch until it is removed.
    pub(crate) fn pin(&mut self, key: BatchKey, bytes: Bytes) {
        self.batches.insert(key, Held { bytes, was_read_back: false });
    }

    /// Caches a batch of entry `index`. It is charged `cost`, to cover the other records that it keeps in memory.
    pub(crate) fn cache_appended(&mut self, key: BatchKey, bytes: Bytes, cost: u64, index: LogIndex) {
        self.appended.add(key, cost, index);
        self.pin(key, bytes);
    }

    pub(crate) fn cache_read_back(&mut self, key: BatchKey, bytes: Bytes) {
        self.read_back.add(key, Self::read_cost(bytes.len() as u32), LogIndex(0));
        self.batches.insert(key, Held { bytes, was_read_back: true });
    }

    pub(crate) fn remove(&mut self, key: BatchKey) {
        self.batches.remove(&key);
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.appended.bytes_max * 2);
    }

    /// Brings the cache within its cap, as far as what it drops could be read back.
    pub(crate) fn trim(&mut self, durable: LogIndex) {
        for (pool, is_read_back) in [(&mut self.appended, false), (&mut self.read_back, true)] {
            while let Some(&(key, bytes, index)) = pool.oldest_first.front() {
                if self.batches.get(&key).is_some_and(|held| held.was_read_back == is_read_back) {
                    if pool.bytes <= pool.bytes_max || index > durable {
                        break;
                    }
                    self.batches.remove(&key);
                }
                pool.bytes -= bytes;
                pool.oldest_first.pop_front();
            }
        }
    }
}
