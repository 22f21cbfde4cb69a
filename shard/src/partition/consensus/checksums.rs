//! Checksums of the log, by which two replicas find out that they have diverged.
//!
//! Raft takes two entries with the same index and term to be the same. That fails once a directory has gone back in
//! time and voted again, since two leaders can then have one term. So each entry has a *running checksum* of its term's
//! entries up to itself. It starts afresh with each term, which lets replicas agree on it whatever checkpoints they
//! began from. For entries that a checkpoint has replaced, a [`TermSpan`] is kept for each of the latest terms.
//!
//! A checkpoint and a snapshot carry all this as:
//!
//! ```text
//! | has checksum u8 | checksum u32 | complete after u64 | for each span: term u64, first u64, last u64, checksum u32 |
//! ```

use std::collections::VecDeque;

use bytes::{Buf, BufMut, Bytes};
use tickspool_journal::{CheckpointMeta, Entry};

use crate::peer::message::TermSpan;

const SPANS_MAX: usize = 36;
const _: () = assert!(13 + SPANS_MAX * 28 <= CheckpointMeta::CHECKSUMS_BYTES_MAX);

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct LogChecksums {
    /// The last entry's term, and the running checksum there unless the start of that term is unknown.
    term: u64,
    checksum: Option<u32>,
    /// Every later term that has data has a span.
    complete_after: u64,
    spans: VecDeque<TermSpan>,
}

impl LogChecksums {
    /// Reads those of a checkpoint that ends in this term. A lone broker's checkpoints and those of format 1 have no
    /// bytes for them, so nothing is known until the next term.
    pub(crate) fn decode(mut bytes: &[u8], term: u64) -> Option<Self> {
        if bytes.is_empty() {
            return Some(Self { term, complete_after: term, ..Self::default() });
        }
        let checksum = (bytes.try_get_u8().ok()? != 0).then_some(bytes.try_get_u32_le().ok()?);
        let mut checksums =
            Self { term, checksum, complete_after: bytes.try_get_u64_le().ok()?, spans: VecDeque::new() };
        while !bytes.is_empty() {
            let mut number = || bytes.try_get_u64_le().ok();
            let (term, first_index, last_index) = (number()?, number()?, number()?);
            checksums.spans.push_back(TermSpan {
                term,
                first_index,
                last_index,
                checksum: bytes.try_get_u32_le().ok()?,
            });
        }
        (checksums.spans.len() <= SPANS_MAX).then_some(checksums)
    }

    pub(super) fn encode(&self) -> Bytes {
        let mut out = vec![self.checksum.is_some().into()];
        out.put_u32_le(self.checksum.unwrap_or(0));
        out.put_u64_le(self.complete_after);
        for span in &self.spans {
            [span.term, span.first_index, span.last_index].into_iter().for_each(|number| out.put_u64_le(number));
            out.put_u32_le(span.checksum);
        }
        out.into()
    }

    /// The running checksum at the last entry.
    pub(super) fn checksum(&self) -> Option<u32> {
        self.checksum
    }

    /// Adds the log's next entry, whose data has this checksum.
    pub(super) fn push(&mut self, entry: &Entry, data_checksum: u32) {
        if std::mem::replace(&mut self.term, entry.term) != entry.term {
            self.checksum = Some(0);
        }
        let Some(before) = self.checksum else { return };
        let kind_and_data = u64::from(entry.kind) << 32 | u64::from(data_checksum);
        let fields = [entry.index, entry.term, entry.time, kind_and_data].map(u64::to_le_bytes);
        let checksum = tickspool_wire::crc32c_append(before, fields.as_flattened());
        self.checksum = Some(checksum);
        match self.spans.back_mut().filter(|span| span.term == entry.term) {
            Some(span) => span.last_index = entry.index,
            // Every leader's first entry is empty, so it says nothing about who made it.
            None if entry.data.is_empty() => {}
            None => self.begin_span(TermSpan {
                term: entry.term,
                first_index: entry.index,
                last_index: entry.index,
                checksum,
            }),
        }
    }

    /// The last span among the entries up to `index`, cut off there.
    pub(super) fn span_through(&self, index: u64) -> Option<TermSpan> {
        let span = self.spans.iter().rfind(|span| span.first_index <= index)?;
        Some(TermSpan { last_index: span.last_index.min(index), ..*span })
    }

    /// Whether this log, which has gone past another replica's span, is known not to hold all of it.
    pub(super) fn lacks(&self, theirs: TermSpan) -> bool {
        match self.spans.iter().find(|span| span.term == theirs.term) {
            Some(ours) => ours.checksum != theirs.checksum || ours.last_index < theirs.last_index,
            None => theirs.term > self.complete_after,
        }
    }

    fn begin_span(&mut self, span: TermSpan) {
        if self.spans.len() == SPANS_MAX
            && let Some(oldest) = self.spans.pop_front()
        {
            self.complete_after = oldest.term;
        }
        self.spans.push_back(span);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds entries from index `first`, each a term and its data.
    fn extend(mut checksums: LogChecksums, first: u64, entries: &[(u64, &'static str)]) -> LogChecksums {
        for (&(term, data), index) in entries.iter().zip(first..) {
            checksums.push(
                &Entry { index, term, data: data.into(), ..Entry::default() },
                tickspool_wire::crc32c(data.as_bytes()),
            );
        }
        checksums
    }

    #[test]
    fn a_log_lacks_what_another_leader_of_its_term_made_and_what_came_after_it_left_that_term() {
        let of = |entries: &[_]| extend(LogChecksums::default(), 1, entries);
        let ours = of(&[(1, ""), (1, "a"), (1, "b"), (3, ""), (3, "c"), (3, "d")]);
        let lacks = |entries: &[_]| ours.lacks(of(entries).span_through(u64::MAX).unwrap());
        assert!(!lacks(&[(1, ""), (1, "a")]));
        assert!(!lacks(&[(1, ""), (1, "a"), (1, "b"), (3, ""), (3, "c")]));
        assert!(lacks(&[(1, ""), (1, "x")]));
        assert!(lacks(&[(1, ""), (1, "a"), (1, "b"), (1, "x")]));
        assert!(lacks(&[(1, ""), (1, "a"), (1, "b"), (2, ""), (2, "x")]));
    }

    #[test]
    fn replicas_that_start_from_checkpoints_without_checksums_agree_from_the_next_term() {
        let entries = [(1, "a"), (1, "b"), (1, "c"), (2, ""), (2, "d")];
        let whole = extend(LogChecksums::default(), 1, &entries);
        let late = extend(LogChecksums::decode(&[], 1).unwrap(), 3, &entries[2..3]);
        assert_eq!(late.checksum(), None);
        let late = extend(late, 4, &entries[3..]);
        assert_eq!(late.checksum(), whole.checksum());
        assert!((1..=5).all(|index| !late.lacks(whole.span_through(index).unwrap())));
    }

    #[test]
    fn terms_that_no_longer_fit_are_unknown_and_the_rest_survive_a_checkpoint() {
        let entries = Vec::from_iter((1..100).map(|term| (term, "data")));
        let (early, all) =
            (extend(LogChecksums::default(), 1, &entries[..5]), extend(LogChecksums::default(), 1, &entries));
        assert!(!all.lacks(early.span_through(5).unwrap()));
        assert_eq!(LogChecksums::decode(&all.encode(), 99), Some(all));
    }

    #[test]
    fn log_checksums_have_their_golden_bytes() {
        let span = TermSpan { term: 5, first_index: 6, last_index: 7, checksum: 8 };
        let checksums = LogChecksums { term: 5, checksum: Some(3), complete_after: 4, spans: [span].into() };
        let numbers = [4u64, 5, 6, 7].map(u64::to_le_bytes).concat();
        assert_eq!(checksums.encode(), [&[1, 3, 0, 0, 0], &numbers[..], &[8, 0, 0, 0]].concat());
    }
}
