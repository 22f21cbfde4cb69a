//! `--producer`: tells the lines that an earlier run has posted from those that are new, and one input from another.
//!
//! Each line goes with a count and a digest of all the messages up to it, and the broker keeps the last such pair.
//! Empty lines make no message, and so change neither. The digest is stored data: if its recipe changed, no run
//! from before the change could be resumed.

use std::fmt;

use tickspool_client::{Progress, Value};
use tickspool_wire::{DecimalText, printable};
use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_64_with_seed};

/// Marks the digest of a last line that had no line feed, and so may have been cut short.
const UNTERMINATED: u64 = u64::from_be_bytes(*b"cutshort");

/// The message that a line makes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Line<'a> {
    pub(super) payload: &'a [u8],
    /// What [`hash_properties`] gives for the message's properties.
    pub(super) properties_hash: u64,
    pub(super) is_unterminated: bool,
}

/// What earlier runs have done with a line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Past {
    Posted,
    /// An earlier run's input ended in the middle of the line, and that run posted the part that it had.
    PostedInPart,
    Nothing,
}

/// The input is not the one that the producer has posted, nor one that extends it.
#[derive(Debug)]
pub(super) struct Mismatch {
    relation: &'static str,
    name: String,
    posted: u64,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { relation, name, posted } = self;
        write!(
            f,
            "the input {relation} the {} that \"{name}\" has posted to this queue, so nothing was posted; \
             to post it from its first line, add --restart or give --producer another name",
            lines(*posted)
        )
    }
}

impl std::error::Error for Mismatch {}

#[derive(Debug)]
pub(super) struct Resume {
    name: String,
    /// How far earlier runs got, until the input has reached that line.
    recorded: Option<Progress>,
    /// The count and digest of the lines that have been passed over or posted.
    reached: Progress,
}

impl Resume {
    /// Goes on from `recorded`, which is all zeros for a producer that begins.
    pub(super) fn new(name: &str, recorded: Progress) -> Self {
        let recorded = Some(recorded).filter(|recorded| recorded.number > 0);
        Self { name: printable(name), recorded, reached: Progress::default() }
    }

    /// Whether the input has yet to reach the last line that was posted before.
    pub(super) fn is_catching_up(&self) -> bool {
        self.recorded.is_some()
    }

    /// Passes over a line if an earlier run has posted it. It fails once the input proves to be another.
    pub(super) fn pass_over(&mut self, line: Line<'_>) -> Result<Past, Mismatch> {
        let Some(recorded) = self.recorded else { return Ok(Past::Nothing) };
        let (number, digest) = (self.reached.number + 1, xxh3_64_with_seed(line.payload, self.seed(line)));
        let is_last = number == recorded.number;
        let past = if !is_last || [mark(digest, false), mark(digest, true)].contains(&recorded.digest) {
            self.reached = Progress { number, digest };
            Past::Posted
        } else if self.has_grown(line, recorded.digest) {
            Past::PostedInPart
        } else {
            return Err(self.mismatch("differs from"));
        };
        self.recorded.take_if(|_| is_last);
        Ok(past)
    }

    /// What to tell the user once the input has caught up.
    pub(super) fn summary(&self) -> String {
        format!("passed over {} that \"{}\" had posted before", lines(self.reached.number), self.name)
    }

    /// The progress that this line would make. Follow with [`note_posted`](Self::note_posted).
    pub(super) fn progress(&self, line: Line<'_>) -> Progress {
        let digest = xxh3_64_with_seed(line.payload, self.seed(line));
        Progress { number: self.reached.number + 1, digest: mark(digest, line.is_unterminated) }
    }

    /// No line follows an unterminated one, so its mark does no harm here.
    pub(super) fn note_posted(&mut self, progress: Progress) {
        self.reached = progress;
    }

    /// The error for an input that "differs from" or "is shorter than" the one that was posted.
    pub(super) fn mismatch(&self, relation: &'static str) -> Mismatch {
        Mismatch { relation, name: self.name.clone(), posted: self.recorded.unwrap_or_default().number }
    }

    fn seed(&self, line: Line<'_>) -> u64 {
        self.reached.digest ^ line.properties_hash
    }

    /// Whether `recorded` is the digest of some beginning of this line, at which the input then ended.
    fn has_grown(&self, line: Line<'_>, recorded: u64) -> bool {
        let mut hasher = Xxh3::with_seed(self.seed(line));
        line.payload.iter().any(|&byte| {
            hasher.update(&[byte]);
            mark(hasher.digest(), true) == recorded
        })
    }
}

fn lines(count: u64) -> String {
    if count == 1 { "1 line".into() } else { format!("{count} lines") }
}

/// The digest as the broker gets it. There 0 stands for a producer that has posted nothing.
fn mark(digest: u64, is_unterminated: bool) -> u64 {
    (if is_unterminated { digest ^ UNTERMINATED } else { digest }).max(1)
}

/// A hash of the names, types and values, in which their order does not count.
pub(super) fn hash_properties(properties: &[(&str, Value<'_>)]) -> u64 {
    let hash = |&(name, value): &(&str, Value<'_>)| {
        let (kind, bytes): (u64, &[u8]) = match value {
            Value::Bool(value) => (1, &[value.into()]),
            Value::Char(number) => (2, &number.to_be_bytes()),
            Value::Short(number) => (3, &number.to_be_bytes()),
            Value::Int32(number) => (4, &number.to_be_bytes()),
            Value::Int64(number) => (5, &number.to_be_bytes()),
            Value::String(bytes) => (6, bytes),
            Value::Binary(bytes) => (7, bytes),
            // An input's `101.25` has the digest of that string, whichever type it is posted with.
            Value::Decimal(number) => (6, &DecimalText::new(number)),
        };
        xxh3_64_with_seed(bytes, xxh3_64(name.as_bytes()).wrapping_add(kind))
    };
    properties.iter().map(hash).fold(0, u64::wrapping_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs over `text` from `recorded`, and gives the lines that it posts and the progress that they make.
    fn run(text: &str, mut recorded: Progress) -> Option<(Vec<&str>, Progress)> {
        let (mut resume, mut posted) = (Resume::new("test", recorded), Vec::new());
        let properties_hash = hash_properties(&[("qty", 300.into()), ("sym", "VOD.L".into())]);
        for whole in text.split_inclusive('\n') {
            let payload = whole.trim_end_matches('\n');
            let line = Line { payload: payload.as_bytes(), properties_hash, is_unterminated: whole == payload };
            if resume.pass_over(line).ok()? != Past::Posted {
                recorded = resume.progress(line);
                resume.note_posted(recorded);
                posted.push(payload);
            }
        }
        (!resume.is_catching_up()).then_some((posted, recorded))
    }

    #[test]
    fn an_input_that_was_cut_at_any_byte_is_resumed_with_every_line_whole() {
        // The hash has other paths for a line of over 240 bytes, and of over 1 KiB.
        let text = format!("a\n{}\nthe third line\n{}\nz\n", "b".repeat(300), "d".repeat(1100));
        let (lines, end) = run(&text, Progress::default()).unwrap();
        for cut in 0..text.len() {
            let (first, recorded) = run(&text[..cut], Progress::default()).unwrap();
            let whole = first.iter().zip(&lines).filter(|(posted, line)| posted == line).count();
            let (second, reached) = run(&text, recorded).unwrap();
            assert_eq!(second, lines[whole..], "cut at {cut}");
            assert!(second.is_empty() || reached == end);
        }
    }

    #[test]
    fn any_other_input_is_refused() {
        let (_, recorded) = run("a\nb\nc\n", Progress::default()).unwrap();
        for other in ["", "a\nb\n", "x\nb\nc\nd\n", "b\na\nc\n", "a\nb\ncd\n", "ab\nc\nc\n"] {
            assert_eq!(run(other, recorded), None, "{other:?}");
        }
    }

    #[test]
    fn the_digest_never_changes() {
        assert_eq!(
            run("a\nb\n", Progress::default()).unwrap().1,
            Progress { number: 2, digest: 0xa067_5ce3_d7a2_f5fe }
        );
    }
}
