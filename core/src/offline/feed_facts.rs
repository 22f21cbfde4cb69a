//! What a salvage knows of one queue's retention and last values, beside where its messages lie.

use super::partial_feeds::PartialFeed;
use crate::domain::Settings;
use crate::id::Sequence;
use crate::store::archive::Archive;
use crate::store::last_values::LastValues;

/// The default is a queue of which nothing is known.
#[derive(Debug, Default)]
pub(super) struct FeedFacts {
    /// The checkpoint's, without its extents.
    pub(super) archive: Option<Archive>,
    /// No message below this was retained.
    pub(super) floor: Sequence,
    /// Whether the messages from there on were, as far as the log records it.
    pub(super) is_floor_known: bool,
    /// The highest floor in the log. A purge sets it to the queue's end just before it drops the last values.
    trimmed_below: Sequence,
    /// The checkpoint's last values, unless they have been dropped since.
    pub(super) values: Option<LastValues>,
    /// The checkpoint has values, but the key that they are under is not known.
    pub(super) has_orphaned_values: bool,
    /// No message below this was a last value.
    pub(super) values_since: Sequence,
    /// `values` stand for the messages below this.
    pub(super) values_end: Option<Sequence>,
    /// Whether `values` are all that there were at that point.
    pub(super) has_all_values: bool,
    /// Whether `values_since` and `values_end` are exact, so that the messages between them give the values again.
    pub(super) has_exact_bounds: bool,
    /// Records are missing that came after the messages below this.
    pub(super) doubtful_below: Sequence,
}

impl FeedFacts {
    /// A queue that has had no message.
    pub(super) fn new_queue() -> Self {
        let mut facts = Self { is_floor_known: true, ..Self::default() };
        facts.restart_values(Sequence::FIRST);
        facts
    }

    /// `next` is the queue's next sequence in the checkpoint, and `key` that of its last values, if they are known.
    pub(super) fn of(mut part: PartialFeed, next: Option<Sequence>, key: Option<&str>) -> Self {
        let values = key.map(|key| part.take_values(key));
        Self {
            floor: part.archive.as_ref().map_or(Sequence::FIRST, Archive::floor),
            is_floor_known: part.archive.is_some(),
            values,
            has_orphaned_values: part.has_values(),
            values_since: part.values_since.unwrap_or_default(),
            values_end: next,
            has_all_values: part.is_whole,
            has_exact_bounds: part.values_since.is_some() && next.is_some(),
            archive: part.archive,
            ..Self::default()
        }
    }

    /// The log after the checkpoint has a batch that begins at `first`.
    pub(super) fn note_batch(&mut self, first: Sequence, follows_hole: bool) {
        if first == Sequence::FIRST {
            *self = Self::new_queue();
        }
        self.values_end.get_or_insert(first);
        if follows_hole {
            self.doubtful_below = first;
        }
    }

    pub(super) fn trim(&mut self, floor: Sequence, is_recent: bool) {
        (self.floor, self.trimmed_below) = (self.floor.max(floor), self.trimmed_below.max(floor));
        self.is_floor_known |= is_recent;
    }

    pub(super) fn drop_values(&mut self, is_recent: bool) {
        self.values_since = self.values_since.max(self.trimmed_below);
        if is_recent {
            self.restart_values(self.values_since);
        }
    }

    /// The queue took on other settings at `next`. Unless `is_exact`, it may have done so earlier, in a lost record.
    pub(super) fn follow(&mut self, before: &Settings, after: &Settings, next: Sequence, is_exact: bool) {
        if before.retention.is_none() && after.retention.is_some() && is_exact {
            (self.floor, self.is_floor_known) = (next, true);
        }
        if before.last_value_key() != after.last_value_key() {
            self.restart_values(if is_exact { next } else { self.values_since });
            (self.values_end, self.has_all_values, self.has_exact_bounds) = (Some(next), is_exact, is_exact);
        }
    }

    fn restart_values(&mut self, since: Sequence) {
        (self.values, self.values_since, self.values_end) = (None, since, Some(since));
        (self.has_all_values, self.has_exact_bounds, self.has_orphaned_values) = (true, true, false);
    }
}
