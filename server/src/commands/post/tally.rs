//! Which lines were ACKed, and what to tell the user about the others.

use std::collections::VecDeque;
use std::fmt;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use anyhow::ensure;
use tickspool_client::{Ack, AckStatus};

use crate::commands::system::warn;

/// How long a failure waits for the following lines to join it in one report.
const REPORT_DELAY: Duration = Duration::from_secs(1);

/// Why a line is not known to be stored.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Failure {
    TooLong,
    BadUtf16,
    BareReturns,
    Invalid(String),
    Refused(AckStatus),
    Unanswered,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooLong => "not posted: a message may have 64 MiB at most",
            Self::BadUtf16 => "not posted: the text is not valid UTF-16",
            Self::BareReturns => {
                r"not posted: the input has carriage returns and no line feed; use `tr '\r' '\n'`, or --raw"
            }
            Self::Invalid(cause) => return write!(f, "not posted: {cause}"),
            Self::Refused(AckStatus::LimitMessages) => "refused: the queue or its domain is at its message quota",
            Self::Refused(AckStatus::LimitBytes) => "refused: the queue or its domain is at its byte quota",
            Self::Refused(AckStatus::StorageFailure) => "refused: the broker's store is full or has failed",
            Self::Refused(AckStatus::NotReady) => "refused: the broker is not ready",
            Self::Refused(_) => "may or may not be stored: the result is UNKNOWN",
            Self::Unanswered => "may or may not be stored: no ACK came",
        })
    }
}

/// Consecutive lines that failed for one reason.
struct Run {
    first: u64,
    last: u64,
    failure: Failure,
    since: Instant,
}

#[derive(Default)]
pub(super) struct Tally {
    /// The line of each post from the oldest unanswered one, whose token is `first_token`. An answer clears it.
    awaited: VecDeque<Option<NonZeroU64>>,
    first_token: u64,
    lines: u64,
    failed: u64,
    unreported: Option<Run>,
}

impl Tally {
    pub(super) fn posted(&mut self, line: u64) {
        self.lines += 1;
        self.awaited.push_back(NonZeroU64::new(line));
    }

    pub(super) fn skipped(&mut self, line: u64, failure: Failure) {
        self.lines += 1;
        self.fail(line, failure);
    }

    pub(super) fn answered(&mut self, ack: Ack) {
        let line = self.awaited[(ack.token.index() - self.first_token) as usize].take();
        if let Some(line) = line.filter(|_| !ack.is_success()) {
            self.fail(line.get(), Failure::Refused(ack.status));
        }
        while self.awaited.pop_front_if(|line| line.is_none()).is_some() {
            self.first_token += 1;
        }
    }

    pub(super) fn report_if_due(&mut self) {
        if self.unreported.as_ref().is_some_and(|run| run.since.elapsed() >= REPORT_DELAY) {
            self.report();
        }
    }

    /// Reports what is left, and fails unless every line was ACKed.
    pub(super) fn finish(mut self) -> anyhow::Result<()> {
        for line in std::mem::take(&mut self.awaited).into_iter().flatten() {
            self.fail(line.get(), Failure::Unanswered);
        }
        self.report();
        ensure!(self.failed == 0, "{} of {} lines failed", self.failed, self.lines);
        Ok(())
    }

    fn fail(&mut self, line: u64, failure: Failure) {
        self.failed += 1;
        match &mut self.unreported {
            Some(run) if run.failure == failure && run.last + 1 == line => run.last = line,
            _ => {
                self.report();
                self.unreported = Some(Run { first: line, last: line, failure, since: Instant::now() });
            }
        }
    }

    fn report(&mut self) {
        match self.unreported.take() {
            Some(Run { first, last, failure, .. }) if first == last => warn(format_args!("line {first} {failure}")),
            Some(Run { first, last, failure, .. }) => warn(format_args!("lines {first}-{last} {failure}")),
            None => {}
        }
    }
}
