//! Decides which of a queue's retained messages and last values a salvage keeps.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tickspool_wire::Value;

use super::checksums::{CHANGED, Candidate, is_intact};
use super::records::QueueFacts;
use crate::domain::Retention;
use crate::id::{Place, Sequence};
use crate::key::Key;
use crate::record::codec::Malformed;
use crate::store::last_values::{LastValue, LastValues};

/// What a salvage does to the messages that a queue retains. They can have no gap, so it keeps the newest unbroken run.
#[derive(Clone, Debug)]
pub struct RetainedOutcome {
    /// That run.
    pub kept: Range<Sequence>,
    /// The messages that are damaged or gone.
    pub lost: Vec<Range<Sequence>>,
    /// How many are intact, but lie before a gap.
    pub cut_off: u64,
    /// Whether the record of where they began is lost. There may have been older ones, or some may have been purged.
    pub is_start_unknown: bool,
}

/// What a salvage does to a queue's last values.
#[derive(Clone, Debug, Default)]
pub struct ValuesOutcome {
    /// How many keys keep a value.
    pub kept: u64,
    /// Those of them that a lost record may have replaced, deleted or purged, in order.
    pub doubtful: Vec<String>,
    /// The keys whose newest message is damaged, and whose older value is dropped for that, in order.
    pub dropped: Vec<String>,
    /// Whether messages or a part of the checkpoint are lost, so that keys may be missing of which no trace is left.
    pub is_incomplete: bool,
}

impl RetainedOutcome {
    pub(super) fn of(facts: &QueueFacts, retention: Retention) -> Self {
        let next = facts.last + 1;
        let by_bytes = retention.bytes.and_then(|bytes| floor_for_bytes(facts, bytes));
        let floor = facts.feed.floor.max(Sequence::FIRST).max(by_bytes.unwrap_or_default()).min(next);
        let end = facts.sources.last_range_value().map(|(range, _)| range.end).filter(|&end| end > floor);
        let kept = end.map_or(next..next, |end| run_start(facts, floor..end)..end);
        let is_start_unknown = !facts.feed.is_floor_known && by_bytes.is_none();
        let oldest = facts.sources.first_range_value().map_or(next, |(range, _)| range.start);
        let start = if is_start_unknown { floor.max(oldest) } else { floor };
        let lost = Vec::from_iter(facts.sources.gaps(&(start..next)));
        let outcome = Self { kept, lost, cut_off: 0, is_start_unknown };
        Self { cut_off: (next - start) - outcome.kept_count() - outcome.lost_count(), ..outcome }
    }

    /// How many messages are in [`kept`](Self::kept).
    pub fn kept_count(&self) -> u64 {
        self.kept.end - self.kept.start
    }

    /// How many messages are in [`lost`](Self::lost).
    pub fn lost_count(&self) -> u64 {
        self.lost.iter().map(|range| range.end - range.start).sum()
    }
}

impl ValuesOutcome {
    /// Whether the values may differ from those that the queue had.
    pub fn has_losses(&self) -> bool {
        self.is_incomplete || !self.doubtful.is_empty() || !self.dropped.is_empty()
    }
}

/// A bound on bytes drops messages without a record in the log, so this works out how far it had come.
fn floor_for_bytes(facts: &QueueFacts, mut room: u64) -> Option<Sequence> {
    facts.sources.iter().rev().find_map(|(range, source)| {
        let (count, each) = (range.end - range.start, u64::from(source.message_bytes).max(1));
        let floor = (count * each > room).then(|| Sequence(range.end.0 - room / each));
        room = room.saturating_sub(count * each);
        floor
    })
}

/// Where the intact messages begin that lead up to the end of `range` without a gap.
fn run_start(facts: &QueueFacts, range: Range<Sequence>) -> Sequence {
    facts.sources.gaps(&range).last().map_or(range.start, |gap| gap.end)
}

/// Brings the checkpoint's values up to date with the messages after it, in a domain whose key is the property `name`.
///
/// `read` gives so many bytes from a place in the damaged journal.
pub(super) fn recover_values(
    facts: &mut QueueFacts,
    name: &str,
    ends_in_hole: bool,
    read: &mut impl FnMut(Place, usize) -> Vec<u8>,
) -> Result<(LastValues, ValuesOutcome), Malformed> {
    let (next, since) = (facts.last + 1, facts.feed.values_since.max(Sequence::FIRST));
    let mut values = facts.feed.values.take().unwrap_or_else(|| LastValues::new(since));
    let (feed, end) = (&facts.feed, facts.feed.values_end.unwrap_or(next).max(since));
    // Older messages can stand in for lost values, but none from before a gap, in which its key may have been deleted.
    let from = if feed.has_all_values { end } else { run_start(facts, since..end) };
    for (range, source) in facts.sources.iter().filter(|(range, _)| range.end > from) {
        let bytes = read(source.place, source.length as usize);
        let batch = Candidate::reread(&bytes)?;
        let (stamp, part) = (batch.stamp(), range.start.max(from)..range.end);
        for (sequence, message) in (stamp.first.0..).map(Sequence).zip(batch.messages()) {
            if part.contains(&sequence) {
                is_intact(&message).then_some(()).ok_or(CHANGED)?;
                values.set(&message, (sequence, stamp.epoch, stamp.arrival), name);
            }
        }
    }

    // The key of a damaged message is not proven. But if it is right, then that key's older value is surely stale.
    let mut superseded = FxHashMap::default();
    for (&sequence, source) in facts.damaged_sources.range(end..).filter(|(it, _)| !facts.sources.contains_key(it)) {
        let bytes = read(source.place, source.length as usize);
        let batch = Candidate::reread(&bytes)?;
        let message = batch.messages().nth((sequence - batch.stamp().first) as usize).ok_or(CHANGED)?;
        superseded.extend(Key::of(&message.properties(), name).map(|key| (key.to_vec(), sequence)));
    }
    let lost_below = facts.sources.gaps(&(end..next)).fold(feed.doubtful_below, |below, gap| below.max(gap.end));
    let doubtful_below = match ends_in_hole {
        true => next,
        false if feed.has_all_values || feed.has_exact_bounds => lost_below,
        false => lost_below.max(end),
    };

    let is_incomplete = (!feed.has_all_values && from > since) || ends_in_hole || lost_below > since;
    let mut outcome = ValuesOutcome { is_incomplete, ..ValuesOutcome::default() };
    for (_, value) in values.freeze().iter_from(0) {
        if superseded.get(value.key()).is_some_and(|&sequence| sequence > value.sequence) {
            values.remove(&Key::Text(value.key()));
            outcome.dropped.push(key_text(value, name));
        } else if value.sequence < doubtful_below {
            outcome.doubtful.push(key_text(value, name));
        }
    }
    outcome.kept = values.usage().messages;
    outcome.doubtful.sort();
    outcome.dropped.sort();
    Ok((values, outcome))
}

fn key_text(value: &LastValue, name: &str) -> String {
    match value.message().properties().get(name) {
        Some(Value::String(bytes) | Value::Binary(bytes)) => String::from_utf8_lossy(bytes).into_owned(),
        Some(Value::Decimal(number)) => number.to_string(),
        Some(Value::Bool(truth)) => truth.to_string(),
        integer => integer.and_then(Value::as_i64).unwrap_or_default().to_string(),
    }
}
