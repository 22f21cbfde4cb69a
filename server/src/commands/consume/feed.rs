//! The flags of `consume` for feeds: where to start, where to end, and whether to conflate.

use std::time::SystemTime;

use anyhow::bail;
use tickspool_client::{Position, QueueOptions, Start, Until};

use crate::moment;

/// A replay confirms nothing and competes with nobody.
const NOT_FOR_REPLAY: [&str; 3] = ["exactly_once", "priority", "max_unconfirmed"];

#[derive(Debug, Clone, Copy, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Feeds")]
pub(super) struct Args {
    /// Replay from `start`, `last-values`, a sequence number, a time such as 2026-03-02T09:30:00Z, or 10m ago
    ///
    /// What is live follows. A replay confirms nothing and no app notices it, so it needs no ?id=. The domain must have
    /// `retention`, or `lastValue` for last-values. A time needs its zone.
    #[arg(long, value_name = "START", value_parser = parse_start, conflicts_with_all = NOT_FOR_REPLAY)]
    from: Option<Start>,

    /// Replay from the message after this position, provided that the queue still has that epoch there
    ///
    /// --json gives each message's epoch and sequence number.
    #[arg(long, value_name = "EPOCH:SEQUENCE", value_parser = parse_position)]
    #[arg(conflicts_with = "from", conflicts_with_all = NOT_FOR_REPLAY)]
    after: Option<Position>,

    /// End with the message that is the newest `now`, with a sequence number, or at a time
    #[arg(long, value_name = "END", value_parser = parse_end, conflicts_with = "exactly_once")]
    until: Option<Until>,

    /// While the output is behind, print only the newest message of each key; the domain needs a `key`
    #[arg(long, conflicts_with = "exactly_once")]
    conflate: bool,
}

impl Args {
    pub(super) fn start(self) -> Option<Start> {
        self.from.or(self.after.map(Start::After))
    }

    pub(super) fn is_used(self) -> bool {
        self.start().is_some() || self.until.is_some() || self.conflate
    }

    /// Refuses an end that is sure to come before the start.
    pub(super) fn check(self) -> anyhow::Result<()> {
        let is_past = |time| time < SystemTime::now();
        match (self.start(), self.until) {
            (None, Some(Until::Now)) => bail!("--until now would print nothing without --from; try --from start"),
            (None, Some(Until::Time(end))) if is_past(end) => {
                bail!("--until is in the past, and would print nothing without --from; try --from start")
            }
            (Some(Start::LastValues), Some(Until::Time(end))) if is_past(end) => {
                bail!("--until is in the past, and last values are those of now; replay with --from start")
            }
            (Some(Start::Sequence(start)), Some(Until::Sequence(end))) if end < start => {
                bail!("--until {end} is before --from {start}")
            }
            (Some(Start::After(after)), Some(Until::Sequence(end))) if end < after.sequence => {
                bail!("--until {end} is before --after {}", after.sequence)
            }
            (Some(Start::Time(start)), Some(Until::Time(end))) if end < start => bail!("--until is before --from"),
            _ => Ok(()),
        }
    }

    pub(super) fn reader(self) -> QueueOptions {
        let options = self.start().into_iter().fold(QueueOptions::reader(), QueueOptions::start);
        let options = self.until.into_iter().fold(options, QueueOptions::until);
        if self.conflate { options.conflate() } else { options }
    }
}

fn parse_start(text: &str) -> Result<Start, String> {
    match text.trim() {
        "start" => Ok(Start::Oldest),
        "last-values" => Ok(Start::LastValues),
        text => parse_place(text, Start::Sequence, Start::Time).unwrap_or_else(|| {
            Err(match parse_position(text) {
                Ok(_) => "a position with its epoch goes with --after".into(),
                Err(_) => {
                    "give start, last-values, a sequence number, a time such as 2026-03-02T09:30:00Z, or 10m".into()
                }
            })
        }),
    }
}

fn parse_end(text: &str) -> Result<Until, String> {
    match text.trim() {
        "now" => Ok(Until::Now),
        text => parse_place(text, Until::Sequence, Until::Time)
            .unwrap_or_else(|| Err("give now, a sequence number, a time such as 2026-03-02T16:30:00Z, or 10m".into())),
    }
}

/// Reads a sequence number or a time. `None` means that the text is neither.
fn parse_place<T>(text: &str, sequence: fn(u64) -> T, time: fn(SystemTime) -> T) -> Option<Result<T, String>> {
    match text.parse() {
        Ok(0) => Some(Err("sequence numbers count from 1".into())),
        Ok(number) => Some(Ok(sequence(number))),
        Err(_) => moment::parse(text, SystemTime::now()).map(|parsed| parsed.map(time)),
    }
}

fn parse_position(text: &str) -> Result<Position, &'static str> {
    let numbers =
        text.trim().split_once(':').and_then(|(epoch, sequence)| epoch.parse().ok().zip(sequence.parse().ok()));
    let (epoch, sequence) =
        numbers.ok_or("give an epoch and a sequence number with a colon between, as --json shows them")?;
    Ok(Position { epoch, sequence })
}
