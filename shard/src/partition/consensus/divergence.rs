//! Compares this replica's log with what another shows of its own. Among sound replicas, none of these checks can fail.

use super::Consensus;
use crate::peer::message::{CommitPoint, RaftKind, RaftMessage};

impl Consensus {
    /// The end of the committed log, or `None` while entries are being replaced.
    pub(in crate::partition) fn commit_point(&self) -> Option<CommitPoint> {
        let (tail, index) = (self.node.store(), self.committed());
        let (term, checksum) = tail.term_and_checksum(index).filter(|_| !self.is_superseded)?;
        Some(CommitPoint { index, term, checksum, span: tail.checksums.span_through(index) })
    }

    /// Whether a replica in `their_term` has committed something that this log can never hold.
    pub(in crate::partition) fn diverges_from(&self, theirs: CommitPoint, their_term: u64) -> bool {
        let tail = self.node.store();
        // A leader has every entry that was committed in its own term or an earlier one.
        let must_have_it = theirs.index <= self.committed() || (self.is_leader() && their_term <= self.term());
        match tail.term_and_checksum(theirs.index) {
            _ if self.is_superseded => false,
            Some((term, checksum)) if term == theirs.term => differ(checksum, theirs.checksum),
            None if theirs.index < self.last_index() => theirs.span.is_some_and(|span| tail.checksums.lacks(span)),
            _ => must_have_it,
        }
    }

    /// Whether an append would replace a committed entry, or be taken to match entries that differ from the leader's.
    pub(in crate::partition) fn is_contradicted_by(&self, message: &RaftMessage) -> bool {
        if message.kind != RaftKind::Append || message.term < self.term() || self.is_superseded {
            return false;
        }
        let tail = self.node.store();
        let contradicts = |index: u64, their_term: u64, is_different: bool| {
            tail.term_and_checksum(index)
                .is_some_and(|(term, _)| if term == their_term { is_different } else { index <= self.committed() })
        };
        let checksum = tail.term_and_checksum(message.index).and_then(|(_, checksum)| checksum);
        // A leader's time is in nanoseconds, so no other leader's entry has the same.
        let mut entries = (message.index + 1..=self.last_index()).zip(&message.entries);
        contradicts(message.index, message.log_term, differ(checksum, message.log_checksum))
            || entries.any(|(index, entry)| contradicts(index, entry.term, differ(tail.time(index), Some(entry.time))))
    }
}

/// Whether both are known, and are not the same.
fn differ<T: PartialEq>(ours: Option<T>, theirs: Option<T>) -> bool {
    ours.zip(theirs).is_some_and(|(ours, theirs)| ours != theirs)
}
