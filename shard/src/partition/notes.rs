//! What a replica keeps beside its log, in its journal's manifest: its own starts, and what it has seen of its peers'.
//!
//! ```text
//! | clock u64 | quarantined by u64 (0 for none) | start count u64 |
//! | for each start: number u64, id u64, term u64, last index u64 |
//! | for each peer: replica id u64, start number u64, start id u64, term u64, index u64 |
//! ```

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tickspool_journal::NOTES_BYTES_MAX;

use crate::peer::message::{ReplicaId, Start};

const STARTS_MAX: usize = 24;
pub(super) const PEERS_MAX: usize = 48;
const _: () = assert!(8 * (3 + 4 * STARTS_MAX + 5 * PEERS_MAX) <= NOTES_BYTES_MAX);

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Notes {
    /// The broker was running at this time, even if its log has had no entry for long.
    pub(super) clock: u64,
    /// The peer that has found this directory to be an old copy of itself.
    pub(super) quarantined_by: Option<ReplicaId>,
    /// This replica's latest starts, in order. A lone broker records none.
    pub(super) starts: Arc<[Start]>,
    pub(super) peer_progress: BTreeMap<ReplicaId, PeerProgress>,
}

/// The latest start, term and entry that a peer has been seen to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PeerProgress {
    pub(super) start_number: u64,
    pub(super) start_id: u64,
    /// In that start, its disk had this term and these committed entries.
    pub(super) term: u64,
    pub(super) index: u64,
}

impl PeerProgress {
    /// Whether a directory with these starts is known to have lost what was seen of it.
    pub(super) fn is_forgotten_by(&self, starts: &[Start]) -> bool {
        let mut since = starts.iter().skip_while(|start| start.number < self.start_number);
        match since.next() {
            None => true,
            // It has started so often since that its list no longer reaches back.
            Some(start) if start.number > self.start_number => false,
            Some(start) if start.id != self.start_id => true,
            // A copy that was taken while the process ran has the same start, and less than was seen in it.
            Some(_) => since.next().is_some_and(|next| next.term < self.term || next.last_index < self.index),
        }
    }
}

impl Notes {
    /// Adds a start, unless it is the last one already: a process opens its journal again after a snapshot.
    pub(super) fn add_start(&mut self, id: u64, term: u64, last_index: u64) {
        let last = self.starts.last();
        if last.is_none_or(|last| last.id != id) {
            let start = Start { number: last.map_or(1, |last| last.number.saturating_add(1)), id, term, last_index };
            let kept = &self.starts[self.starts.len().saturating_sub(STARTS_MAX - 1)..];
            self.starts = kept.iter().copied().chain([start]).collect();
        }
    }

    pub(super) fn encode(&self) -> Bytes {
        let head =
            [self.clock, self.quarantined_by.map_or(0, |quarantined_by| quarantined_by.0), self.starts.len() as u64];
        let starts = self.starts.iter().flat_map(|it| [it.number, it.id, it.term, it.last_index]);
        let peer_progress =
            self.peer_progress.iter().flat_map(|(id, it)| [id.0, it.start_number, it.start_id, it.term, it.index]);
        head.into_iter().chain(starts).chain(peer_progress).flat_map(u64::to_le_bytes).collect()
    }

    /// A new journal and a journal of format 1 have empty notes.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (words, []) = bytes.as_chunks() else { return None };
        let words = Vec::from_iter(words.iter().copied().map(u64::from_le_bytes));
        let [clock, quarantined_by, start_count, ref rest @ ..] = words[..] else {
            return bytes.is_empty().then(Self::default);
        };
        let (starts, peer_progress) = rest.split_at_checked(usize::try_from(start_count.checked_mul(4)?).ok()?)?;
        let ((starts, _), (peer_progress, [])) = (starts.as_chunks(), peer_progress.as_chunks()) else { return None };
        let start = |&[number, id, term, last_index]: &[u64; 4]| Start { number, id, term, last_index };
        let progress = |&[replica, start_number, start_id, term, index]: &[u64; 5]| {
            (ReplicaId(replica), PeerProgress { start_number, start_id, term, index })
        };
        (starts.len() <= STARTS_MAX && peer_progress.len() <= PEERS_MAX).then(|| Self {
            clock,
            quarantined_by: (quarantined_by != 0).then_some(ReplicaId(quarantined_by)),
            starts: starts.iter().map(start).collect(),
            peer_progress: peer_progress.iter().map(progress).collect(),
        })
    }
}

/// The last time at which a journal's notes show its broker to have been running.
pub fn clock_in_notes(bytes: &[u8]) -> Option<u64> {
    Notes::decode(bytes).map(|notes| notes.clock)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each start is its id, and the term and the last index that it found.
    fn with_starts(starts: &[(u64, u64, u64)]) -> Notes {
        let mut notes = Notes::default();
        starts.iter().for_each(|&(id, term, last_index)| notes.add_start(id, term, last_index));
        notes
    }

    #[test]
    fn a_directory_has_lost_what_was_seen_of_it_only_if_it_lacks_that_start_or_what_it_had_in_it() {
        let seen = PeerProgress { start_number: 2, start_id: 20, term: 5, index: 100 };
        let is_forgotten = |starts: &[_]| seen.is_forgotten_by(&with_starts(starts).starts);
        assert!(!is_forgotten(&[(10, 0, 0), (20, 1, 7)]));
        assert!(!is_forgotten(&[(10, 0, 0), (20, 1, 7), (30, 5, 100)]));
        assert!(!is_forgotten(&Vec::from_iter((1..100).map(|number| (number * 10, 5, 100)))));
        assert!(is_forgotten(&[(10, 0, 0)]));
        assert!(is_forgotten(&[(10, 0, 0), (21, 9, 999)]));
        assert!(is_forgotten(&[(10, 0, 0), (20, 1, 7), (30, 4, 100)]));
        assert!(is_forgotten(&[(10, 0, 0), (20, 1, 7), (30, 5, 99)]));
    }

    #[test]
    fn notes_have_their_golden_bytes_and_no_other_bytes_do_worse_than_fail() {
        let mut notes = Notes { clock: 9, quarantined_by: Some(ReplicaId(8)), ..with_starts(&[(2, 3, 4)]) };
        notes.peer_progress.insert(ReplicaId(5), PeerProgress { start_number: 6, start_id: 7, term: 8, index: 9 });
        let golden = [9u64, 8, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9].map(u64::to_le_bytes).concat();
        assert_eq!(notes.encode(), golden);
        assert_eq!(Notes::decode(&golden), Some(notes));
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let mut bytes = golden.clone();
            bytes[random.usize(..golden.len())] = random.u8(..);
            bytes.truncate(random.usize(1..2 * golden.len()));
            assert!(Notes::decode(&bytes).is_none_or(|notes| notes.encode() == bytes));
        }
    }
}
