//! One feed's log, pieced together from what its readers were given.
//!
//! Where a crash can lose messages the log is a tree, since each new epoch goes on from some message of an older one.
//! What no reader saw stays unknown, and no check rests on it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use tickspool_client::Position;

use crate::checks::MessageId;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) id: MessageId,
    /// Its epoch is 0 if nobody has seen it, as the broker's is for a message whose epoch it has forgotten.
    pub(crate) position: Position,
    pub(crate) arrival: Option<SystemTime>,
}

pub(super) struct Log {
    /// It has one branch, so a sequence number alone names a message.
    is_lossless: bool,
    /// By branch and sequence.
    entries: BTreeMap<(u64, u64), Entry>,
    /// For each epoch, the message that its first came after.
    parents: BTreeMap<u64, Position>,
}

impl Log {
    pub(super) fn new(is_lossless: bool) -> Self {
        Self { is_lossless, entries: BTreeMap::new(), parents: BTreeMap::new() }
    }

    fn branch(&self, epoch: u64) -> u64 {
        if self.is_lossless { 0 } else { epoch }
    }

    pub(super) fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.values()
    }

    pub(super) fn learn(&mut self, entry: Entry) {
        let place = (self.branch(entry.position.epoch), entry.position.sequence);
        let known = self.entries.entry(place).or_insert(entry);
        let is_same_copy =
            (known.position, known.arrival) == (entry.position, entry.arrival) || entry.arrival.is_none();
        assert!(
            known.id == entry.id && (is_same_copy || known.arrival.is_none()),
            "a feed has {known:?} and {entry:?}"
        );
        if known.arrival.is_none() {
            *known = entry;
        }
    }

    /// A reader was given these two in turn, and was told of nothing between them.
    pub(super) fn link(&mut self, before: Position, after: Position) {
        if before.sequence + 1 == after.sequence && ![0, after.epoch].contains(&before.epoch) {
            self.parents.entry(after.epoch).or_insert(before);
        }
    }

    /// From `end` backwards, for as long as the branch is known: each sequence, with its message if that is known too.
    pub(super) fn history(&self, end: Position) -> impl Iterator<Item = (u64, Option<Entry>)> {
        let before = move |&Position { epoch, sequence }: &Position| {
            let is_within = self.is_lossless || self.entries.range((epoch, 0)..(epoch, sequence)).next().is_some();
            let parent = || self.parents.get(&epoch).copied().filter(|parent| parent.sequence < sequence);
            let within = Position { epoch, sequence: sequence.checked_sub(1)? };
            if is_within {
                Some(within)
            } else {
                parent().map(|it| if it.sequence < within.sequence { within } else { it })
            }
        };
        let positions = std::iter::successors(Some(end), before).take_while(|position| position.sequence > 0);
        positions.map(|it| (it.sequence, self.entries.get(&(self.branch(it.epoch), it.sequence)).copied()))
    }
}
