//! The backups that a leader is serving. [`BackupStep`] has the order of their steps.
//!
//! A partition's backup is one stream of bytes: the slices of a checkpoint, and then the batches that it names. The
//! client pulls it a chunk at a time, and the leader reads one chunk ahead. A backup ends with its leader's term.

use std::collections::BTreeMap;

use bytes::BytesMut;
use tickspool_core::offline::write_for_restore;
use tickspool_core::query::{QueryAnswer, QueryResult};
use tickspool_core::{
    BatchAddress, CatalogRequest, ClientId, Generation, PartitionId, PartitionRequest, Request, Store,
};
use tickspool_wire::admin::{BackupChunk, CommandError, FrozenPartition, StoredData};

use super::frozen::{FrozenStore, Piece};
use super::storage::Storage;

/// Each may come to hold a copy of the partition's index.
const BACKUPS_MAX: usize = 4;
/// Copying, checking and encoding this much keeps a turn short.
const CHUNK_BYTES_MAX: usize = 256 << 10;
/// A backup is dropped after this long without a request, since its client has died or stalled.
const IDLE_NANOS_MAX: u64 = 30_000_000_000;
/// One that is not yet frozen holds up dead letters, so it gets less time.
const PREPARED_NANOS_MAX: u64 = 5_000_000_000;
/// Other partitions repeat their requests, so those beyond this are dropped.
const DEFERRED_MAX: usize = 16_384;

#[derive(Default)]
pub(super) struct Backups {
    /// Those that are not frozen yet, by id, each with the time at which it is dropped.
    prepared: BTreeMap<u64, u64>,
    frozen: BTreeMap<u64, Stream>,
    deferred: Vec<Request>,
}

/// One backup of this partition.
struct Stream {
    store: FrozenStore,
    summary: FrozenPartition,
    expires_at: u64,
    /// Who waits for an answer, and for the chunk at which offset. Without an offset, it waits for the commit.
    request: Option<(ClientId, Option<u64>)>,
    is_committed: bool,
    unsent: BytesMut,
    reading_bytes: usize,
    reading: Reading,
    sent_bytes: u64,
    /// Kept because a relay repeats its request if the link that carried the answer has broken.
    last_chunk: Option<BackupChunk>,
}

#[derive(PartialEq, Eq)]
enum Reading {
    Unfinished,
    Finished,
    /// The journal has recycled a batch that was still to be read.
    Overwritten,
}

impl Backups {
    pub(super) fn prepare(&mut self, id: u64, now: u64) -> QueryResult {
        if !self.prepared.contains_key(&id) && self.prepared.len() + self.frozen.len() >= BACKUPS_MAX {
            let what = "backups at once; one that was killed counts for 30 s more".to_owned();
            return Err(CommandError::Limit { limit: BACKUPS_MAX as u64, what });
        }
        self.prepared.insert(id, now + PREPARED_NANOS_MAX);
        Ok(QueryAnswer::Done)
    }

    /// Returns the request unless it has to wait until every prepared backup is frozen.
    pub(super) fn screen(&mut self, request: Request) -> Option<Request> {
        let would_forget = matches!(
            request,
            Request::Partition(
                PartitionRequest::LetterAnswered { .. }
                    | PartitionRequest::RedriveAnswered { .. }
                    | PartitionRequest::Catalog(CatalogRequest::Release { .. })
            )
        );
        if !would_forget || self.prepared.is_empty() {
            return Some(request);
        }
        self.deferred.extend((self.deferred.len() < DEFERRED_MAX).then_some(request));
        None
    }

    /// The requests that [`screen`](Self::screen) has held back, once they may go on.
    pub(super) fn take_deferred(&mut self) -> Vec<Request> {
        if self.prepared.is_empty() { std::mem::take(&mut self.deferred) } else { Vec::new() }
    }

    pub(super) fn is_prepared(&self, id: u64) -> bool {
        self.prepared.contains_key(&id)
    }

    pub(super) fn freeze(&mut self, id: u64, store: FrozenStore, summary: FrozenPartition) {
        let stream = Stream {
            store,
            summary,
            expires_at: self.prepared.remove(&id).unwrap_or(0),
            request: None,
            is_committed: false,
            unsent: BytesMut::new(),
            reading_bytes: 0,
            reading: Reading::Unfinished,
            sent_bytes: 0,
            last_chunk: None,
        };
        self.frozen.insert(id, stream);
    }

    /// Notes a request for [`advance`](Self::advance) to answer. Returns false if there is no such backup.
    pub(super) fn ask(&mut self, id: u64, asker: ClientId, offset: Option<u64>, now: u64) -> bool {
        let Some(stream) = self.frozen.get_mut(&id) else { return false };
        (stream.request, stream.expires_at) = (Some((asker, offset)), now + IDLE_NANOS_MAX);
        true
    }

    pub(super) fn end(&mut self, id: u64) {
        self.prepared.remove(&id);
        self.frozen.remove(&id);
    }

    pub(super) fn batch_read(&mut self, store_id: Generation, address: BatchAddress, batches: &[u8]) {
        if let Some(stream) = self.frozen.values_mut().find(|stream| stream.store.id == store_id) {
            stream.store.read_finished();
            stream.reading_bytes -= address.length as usize;
            write_for_restore(address, batches, &mut stream.unsent);
        }
    }

    /// Drops what has expired, reads ahead, and returns the answers that are ready.
    pub(super) fn advance(
        &mut self,
        partition: PartitionId,
        store: &Store,
        storage: &mut Storage,
        now: u64,
    ) -> Vec<(ClientId, QueryResult)> {
        let mut answers = Vec::new();
        if self.prepared.is_empty() && self.frozen.is_empty() {
            return answers;
        }
        self.prepared.retain(|_, expires_at| now < *expires_at);
        self.frozen.retain(|_, stream| now < stream.expires_at);
        for stream in self.frozen.values_mut() {
            stream.read_ahead(store, storage);
            if let Some((asker, offset)) = stream.request
                && let Some(result) = stream.answer(offset, partition)
            {
                answers.push((asker, result));
                stream.request = None;
            }
        }
        answers
    }

    pub(super) fn deadline(&self) -> u64 {
        let streams = self.frozen.values().map(|stream| if stream.has_work() { 0 } else { stream.expires_at });
        let deferred = (self.prepared.is_empty() && !self.deferred.is_empty()).then_some(0);
        streams.chain(self.prepared.values().copied()).chain(deferred).min().unwrap_or(u64::MAX)
    }
}

impl Stream {
    /// A request or a read may have come after this turn's [`Backups::advance`].
    fn has_work(&self) -> bool {
        self.may_read() || (self.request.is_some() && self.is_committed && self.reading_bytes == 0)
    }

    fn may_read(&self) -> bool {
        let has_room = self.unsent.len() + self.reading_bytes < CHUNK_BYTES_MAX;
        self.is_committed && self.reading == Reading::Unfinished && has_room && self.store.is_ready()
    }

    fn read_ahead(&mut self, store: &Store, storage: &mut Storage) {
        self.is_committed = storage.consensus.committed().min(storage.journal.durable().index) >= self.store.index;
        while self.may_read() {
            match self.store.next_piece(store, storage) {
                // One slice is enough work for a turn.
                Ok(Piece::Slice(slice)) => return self.unsent.extend_from_slice(&slice),
                Ok(Piece::Reading(bytes)) => self.reading_bytes += bytes as usize,
                Ok(Piece::Waiting) => {}
                Ok(Piece::End) => self.reading = Reading::Finished,
                Err(_) => self.reading = Reading::Overwritten,
            }
        }
    }

    /// `None` if the answer is not ready yet.
    fn answer(&mut self, offset: Option<u64>, partition: PartitionId) -> Option<QueryResult> {
        if self.reading == Reading::Overwritten {
            return Some(Err(CommandError::BackupOverwritten(partition)));
        }
        let Some(offset) = offset else { return self.is_committed.then_some(Ok(QueryAnswer::Frozen(self.summary))) };
        if offset == self.sent_bytes {
            let is_all_read = self.reading == Reading::Finished;
            if !is_all_read && self.unsent.len() < CHUNK_BYTES_MAX {
                return None;
            }
            let data = self.unsent.split_to(self.unsent.len().min(CHUNK_BYTES_MAX)).freeze();
            let checksum =
                tickspool_wire::crc32c_append(self.last_chunk.as_ref().map_or(0, |chunk| chunk.checksum), &data);
            self.sent_bytes += data.len() as u64;
            let is_last = is_all_read && self.unsent.is_empty();
            self.last_chunk = Some(BackupChunk { data: StoredData(data), checksum, is_last });
        }
        let chunk = self.last_chunk.clone().filter(|chunk| self.sent_bytes - chunk.data.0.len() as u64 == offset);
        let out_of_order =
            || CommandError::Invalid(format!("the backup's next chunk is at offset {}", self.sent_bytes));
        Some(chunk.map(QueryAnswer::BackupChunk).ok_or_else(out_of_order))
    }
}

#[cfg(test)]
mod tests {
    use tickspool_core::QueueId;

    use super::*;

    #[test]
    fn a_delivered_dead_letter_is_not_forgotten_while_any_backup_is_prepared() {
        let answer =
            || Request::Partition(PartitionRequest::LetterAnswered { queue: QueueId(1), number: 1, outcome: Ok(()) });
        let greeting = Request::Partition(PartitionRequest::Catalog(CatalogRequest::Greet(PartitionId(1))));
        let mut backups = Backups::default();
        assert!(backups.screen(answer()).is_some());
        assert!(backups.prepare(1, 0).is_ok() && backups.prepare(2, 0).is_ok());
        assert!(backups.screen(answer()).is_none() && backups.screen(greeting).is_some());
        backups.end(1);
        assert!(backups.take_deferred().is_empty());
        assert_eq!(backups.deadline(), PREPARED_NANOS_MAX);
        backups.end(2);
        assert_eq!(backups.deadline(), 0);
        assert_eq!(backups.take_deferred().len(), 1);
    }
}
