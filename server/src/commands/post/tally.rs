//! Which lines were ACKed, and what to tell the user about the others.

use std::collections::VecDeque;
use std::fmt;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use anyhow::ensure;
use tickspool_client::{Ack, AckCause, AckStatus};

use crate::terminal::warn;

/// How long a failure waits for the following lines to join it in one report.
const REPORT_DELAY: Duration = Duration::from_secs(1);

/// Why a line is not known to be stored.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Failure {
    TooLong,
    BadUtf16,
    BareReturns,
    Invalid(String),
    Refused(AckStatus, Option<AckCause>),
    InDoubt(Option<AckCause>),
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
            Self::Refused(_, Some(cause)) => return write!(f, "refused: {cause}"),
            Self::Refused(AckStatus::LimitMessages, _) => "refused: the queue or its domain is at its message quota",
            Self::Refused(AckStatus::LimitBytes, _) => "refused: the queue or its domain is at its byte quota",
            Self::Refused(AckStatus::StorageFailure, _) => "refused: the broker's store is full or has failed",
            Self::Refused(..) => "refused: the broker is not ready",
            Self::InDoubt(Some(cause)) if cause.is_in_doubt() => return write!(f, "may or may not be stored: {cause}"),
            Self::InDoubt(Some(cause)) => {
                return write!(f, "may or may not be stored: it was sent twice, and the second time {cause}");
            }
            Self::InDoubt(None) => "may or may not be stored: the result is UNKNOWN",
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
    /// Whether a failure ends the run. The broker then refuses the lines behind it, which is not worth a report.
    stops_at_failure: bool,
    has_stored: bool,
    /// The line of each post from the oldest unanswered one, whose token is `first_token`. An answer clears it.
    awaited: VecDeque<Option<NonZeroU64>>,
    first_token: u64,
    lines: u64,
    failed: u64,
    unreported: Option<Run>,
    stopped_at: Option<u64>,
}

impl Tally {
    pub(super) fn new(stops_at_failure: bool) -> Self {
        Self { stops_at_failure, ..Self::default() }
    }

    /// The first line that failed, if that ends the run.
    pub(super) fn stopped_at(&self) -> Option<u64> {
        self.stopped_at
    }

    pub(super) fn has_stored(&self) -> bool {
        self.has_stored
    }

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
            let is_in_doubt = ack.is_in_doubt();
            let failure =
                if is_in_doubt { Failure::InDoubt(ack.cause) } else { Failure::Refused(ack.status, ack.cause) };
            self.fail(line.get(), failure);
        }
        self.has_stored |= ack.is_success();
        while self.awaited.pop_front_if(|line| line.is_none()).is_some() {
            self.first_token += 1;
        }
    }

    pub(super) fn report_if_due(&mut self) {
        if !self.stops_at_failure && self.unreported.as_ref().is_some_and(|run| run.since.elapsed() >= REPORT_DELAY) {
            self.report();
        }
    }

    /// Reports what is left, and fails unless every line was ACKed.
    pub(super) fn finish(&mut self) -> anyhow::Result<()> {
        for line in std::mem::take(&mut self.awaited).into_iter().flatten() {
            self.fail(line.get(), Failure::Unanswered);
        }
        self.report();
        ensure!(self.failed == 0, "{} of {} lines failed", self.failed, self.lines);
        Ok(())
    }

    fn fail(&mut self, line: u64, failure: Failure) {
        self.failed += 1;
        if self.stops_at_failure {
            // An invalid line is known before the ACKs of earlier ones are, so the first failure may come last.
            if self.stopped_at.is_none_or(|first| line < first) {
                self.stopped_at = Some(line);
                self.unreported = Some(Run { first: line, last: line, failure, since: Instant::now() });
            }
            return;
        }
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
