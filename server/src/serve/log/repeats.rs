//! Counts warnings and errors that keep coming, so that one fault cannot bury the rest of the log.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use tickspool_core::{Code, Notice, Severity};

use super::line::Line;

/// Of each kind, this many are written in a period. The rest are counted, and the last is written when it ends.
const WRITTEN_MAX: u64 = 10;
const PERIOD: Duration = Duration::from_secs(10);
/// The most kinds of line that are counted at once. Lines of further kinds are all written.
const KINDS_MAX: usize = 1024;

/// A code, and a text without its numbers.
type Kind = (Code, String);

#[derive(Default)]
pub(super) struct Repeats {
    kinds: HashMap<Kind, Seen>,
    /// When each kind's period ends, the earliest first.
    ends: VecDeque<(Instant, Kind)>,
}

#[derive(Default)]
struct Seen {
    count: u64,
    held: Option<Line>,
}

impl Repeats {
    /// Returns the line if it is to be written now.
    pub(super) fn admit(&mut self, line: Line, now: Instant) -> Option<Line> {
        let kind = kind_of(&line.notice);
        if !self.kinds.contains_key(&kind) {
            if line.notice.severity == Severity::Info || self.kinds.len() == KINDS_MAX {
                return Some(line);
            }
            self.ends.push_back((now + PERIOD, kind.clone()));
        }
        let seen = self.kinds.entry(kind).or_default();
        seen.count += 1;
        if seen.count <= WRITTEN_MAX {
            return Some(line);
        }
        seen.held = Some(line);
        None
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.ends.front().map(|&(end, _)| end)
    }

    /// One line for each kind whose period has ended with some held back.
    pub(super) fn take_due(&mut self, now: Instant) -> Vec<Line> {
        let mut lines = Vec::new();
        while let Some((_, kind)) = self.ends.pop_front_if(|(end, _)| *end <= now) {
            if let Some(Seen { count, held: Some(mut line) }) = self.kinds.remove(&kind) {
                line.repeats = Some(count - WRITTEN_MAX);
                lines.push(line);
            }
        }
        lines
    }

    pub(super) fn take_all(mut self) -> Vec<Line> {
        self.ends.back().map(|&(end, _)| end).map(|last| self.take_due(last)).unwrap_or_default()
    }
}

/// Lines are of one kind if they differ only in numbers, such as a client's port. Two queues are never one kind.
fn kind_of(notice: &Notice) -> Kind {
    let words = notice.text.split_inclusive(' ');
    let letters = words.flat_map(|word| word.chars().filter(|letter| !letter.is_ascii_digit() || word.contains("://")));
    (notice.code, letters.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(repeats: &mut Repeats, severity: Severity, now: Instant, text: impl Fn(usize) -> String) -> usize {
        (0..2000)
            .filter_map(|number| {
                repeats.admit(Line::new(Notice { severity, code: Code::QueueStuck, text: text(number) }), now)
            })
            .count()
    }

    #[test]
    fn a_flood_is_cut_short_and_counted_and_the_next_period_starts_afresh() {
        let (mut repeats, start) = (Repeats::default(), Instant::now());
        let text = |port| format!("from 10.0.0.1:{port}");
        assert_eq!(written(&mut repeats, Severity::Warning, start, text), 10);
        assert_eq!(repeats.next_due(), Some(start + PERIOD));
        assert!(repeats.take_due(start + PERIOD / 2).is_empty());

        let [last] = &repeats.take_due(start + PERIOD)[..] else { panic!("one line should stand for the rest") };
        assert_eq!((&last.notice.text, last.repeats), (&text(1999), Some(1990)));
        assert_eq!(repeats.next_due(), None);
        assert_eq!(written(&mut repeats, Severity::Warning, start + PERIOD, text), 10);
        assert_eq!(repeats.take_all().len(), 1);
    }

    #[test]
    fn news_and_alarms_for_different_queues_are_all_written_in_bounded_memory() {
        let (mut repeats, now) = (Repeats::default(), Instant::now());
        assert_eq!(written(&mut repeats, Severity::Info, now, |term| format!("in term {term}")), 2000);
        assert_eq!(written(&mut repeats, Severity::Alarm, now, |queue| format!("bmq://d/q{queue}")), 2000);
        assert_eq!((repeats.kinds.len(), repeats.ends.len()), (KINDS_MAX, KINDS_MAX));
        assert!(repeats.take_all().is_empty());
    }
}
