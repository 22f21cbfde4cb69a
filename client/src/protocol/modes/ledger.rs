//! Exactly once: which messages have had their effect, and which of those the broker may still deliver.
//!
//! ```text
//! handed over ──record()──► recorded ──committed()──► confirmed ──receipt──► retired ──inbox passed──► forgotten
//! ```
//!
//! A record lists the messages in the first three states. One in any of the first four is not handed over again.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use tickspool_wire::ConfirmOutcome;

use super::positions::{self, Key, Positions};
use super::reader::Reader;
use super::receipts::Awaited;
use super::record::{self, Magic};
use super::source::Source;
use crate::error::{LogFault, Mode};
use crate::protocol::Protocol;
use crate::{Error, Message, Queue};

const MAGIC: Magic = *b"TSKLOG01";
/// Nothing more is handed over while a record would list this many messages.
const LISTED_MAX: usize = 1 << 18;

#[derive(Serialize, Deserialize)]
struct Header {
    uri: String,
    /// What a checkpoint's state was computed by.
    steps: Option<String>,
    total: u64,
    highest_committed: Option<Key>,
    listed: Vec<Range<Key>>,
}

/// The logic of [`ExactlyOnce`](crate::modes::ExactlyOnce).
///
/// Take messages with [`next_message`](Self::next_message), make their effects and a [`record`](Self::record) durable
/// in one step, and then call [`committed`](Self::committed). If that step fails, start again from what the log holds.
#[derive(Debug)]
pub struct Ledger {
    reader: Reader,
    queue: Option<Queue>,
    log_name: String,
    steps: Option<String>,
    accepts_new_queue: bool,
    total: u64,

    seen: Positions,
    handed_over: Positions,
    handed_over_bytes: usize,
    recorded: Positions,
    confirmed: Awaited,
    /// A copy may have come in ahead of the receipt. So each run stays `seen` until this many messages are `taken`.
    retired: VecDeque<(u64, Range<Key>)>,
    taken: u64,

    /// The highest position ever committed. Confirming it again asks the broker whether this is still the same queue.
    highest_committed: Option<Key>,
    is_verifying: bool,
    is_replaced: bool,
}

impl Ledger {
    /// A consumer that has yet to open `source`, and goes on from `record`: what the log of that name holds.
    pub fn new(source: &Source, log_name: &str, record: Option<&[u8]>) -> Result<Self, Error> {
        Self::restore(source, log_name, None, record).map(|(ledger, _)| ledger)
    }

    /// Also returns what [`record_with`](Self::record_with) was given.
    pub(super) fn restore<'a>(
        source: &Source,
        log_name: &str,
        steps: Option<String>,
        record: Option<&'a [u8]>,
    ) -> Result<(Self, Option<&'a [u8]>), Error> {
        let mut ledger = Self {
            reader: Reader::new(if steps.is_some() { Mode::Checkpointed } else { Mode::ExactlyOnce }, source)?,
            queue: None,
            log_name: log_name.into(),
            steps,
            accepts_new_queue: source.accepts_new_queue,
            total: 0,
            seen: Positions::default(),
            handed_over: Positions::default(),
            handed_over_bytes: 0,
            recorded: Positions::default(),
            confirmed: Awaited::default(),
            retired: VecDeque::new(),
            taken: 0,
            highest_committed: None,
            is_verifying: false,
            is_replaced: false,
        };
        let rest = record.map(|record| ledger.load(record)).transpose().map_err(|fault| ledger.fault(fault))?;
        Ok((ledger, rest))
    }

    fn load<'a>(&mut self, record: &'a [u8]) -> Result<&'a [u8], LogFault> {
        let (Header { uri, steps, total, highest_committed, listed }, rest) = record::unseal(MAGIC, record)?;
        if uri != self.reader.uri.to_string() {
            return Err(LogFault::OtherQueue(uri));
        }
        if steps != self.steps {
            return Err(steps.map_or(LogFault::OtherFormat, LogFault::OtherSteps));
        }
        let mut lengths = listed.iter().map(|range| range.end.saturating_sub(range.start));
        // Each listed message gets a confirm, so a count that no consumer could have written must not be believed.
        if lengths.try_fold(0, Key::checked_add).is_none_or(|count| count > 16 * LISTED_MAX as Key) {
            return Err(LogFault::Damaged);
        }
        listed.into_iter().for_each(|range| self.seen.insert(range));
        (self.confirmed.positions, self.total, self.highest_committed) = (self.seen.clone(), total, highest_committed);
        Ok(rest)
    }

    /// How many messages have been committed, in all runs on this log.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// Whether the broker has given a receipt for every message that was committed.
    pub fn is_settled(&self) -> bool {
        self.confirmed.positions.is_empty()
    }

    /// Goes on opening the queue, takes receipts and repeats confirms. Tells whether messages can be taken.
    #[inline]
    pub fn poll(&mut self, protocol: &mut Protocol) -> Result<bool, Error> {
        self.queue = self.reader.poll(protocol)?;
        let Some(queue) = self.queue else { return Ok(false) };
        let passed_at = self.taken + protocol.inbox.message_count() as u64;
        // Receipts come first, so that one from the old connection cannot pass for the check of the new one's queue.
        self.confirmed.take_receipts(protocol, |run, outcome| {
            if outcome == ConfirmOutcome::Foreign {
                self.is_replaced |= !self.accepts_new_queue;
                self.highest_committed
                    .take_if(|highest_committed| self.accepts_new_queue && run.contains(highest_committed));
            }
            self.retired.push_back((passed_at, run));
        });
        if self.is_replaced {
            return Err(self.fault(LogFault::QueueReplaced));
        }
        while let Some((_, run)) = self.retired.pop_front_if(|(passed_at, _)| *passed_at <= self.taken) {
            self.seen.remove(run);
        }
        if self.reader.take_new_attachment() {
            self.highest_committed
                .into_iter()
                .for_each(|highest_committed| self.confirmed.positions.insert(positions::only(highest_committed)));
            self.confirmed.resend_all(protocol, queue);
            self.is_verifying = true;
        }
        self.confirmed.watch(protocol, queue);
        self.is_verifying = self.is_verifying && !self.is_settled();
        Ok(!self.is_verifying)
    }

    /// The next message that has not had its effect.
    pub fn next_message(&mut self, protocol: &mut Protocol) -> Result<Option<Message>, Error> {
        let (true, Some(queue)) = (self.poll(protocol)?, self.queue) else { return Ok(None) };
        while self.handed_over.len() + self.recorded.len() + self.confirmed.positions.len() < LISTED_MAX {
            let Some(message) = protocol.next_message() else { break };
            self.taken += 1;
            let message = message?;
            let key = positions::key_of(&message)?;
            if !self.seen.contains(key) {
                self.seen.insert(positions::only(key));
                self.handed_over.insert(positions::only(key));
                self.handed_over_bytes += message.data.len();
                return Ok(Some(message));
            }
            // The copy takes up room in the window until it is confirmed, which must not come before the commit.
            if !self.handed_over.contains(key) && !self.recorded.contains(key) {
                self.confirmed.confirm(protocol, queue, positions::only(key));
            }
        }
        Ok(None)
    }

    /// What to commit together with the effects of all the messages taken so far. It replaces the previous record.
    pub fn record(&mut self) -> Vec<u8> {
        self.record_with(&[])
    }

    pub(super) fn record_with(&mut self, rest: &[u8]) -> Vec<u8> {
        std::mem::take(&mut self.handed_over).ranges().for_each(|range| self.recorded.insert(range));
        self.handed_over_bytes = 0;
        let header = Header {
            uri: self.reader.uri.to_string(),
            steps: self.steps.clone(),
            total: self.total + self.recorded.len() as u64,
            highest_committed: self.highest_committed.max(self.recorded.last()),
            listed: self.confirmed.positions.ranges().chain(self.recorded.ranges()).collect(),
        };
        record::seal(MAGIC, &header, rest)
    }

    /// Reports that the last record is durable, and confirms its messages.
    pub fn committed(&mut self, protocol: &mut Protocol) {
        let recorded = std::mem::take(&mut self.recorded);
        self.total += recorded.len() as u64;
        self.highest_committed = self.highest_committed.max(recorded.last());
        if let Some(queue) = self.queue {
            recorded.ranges().for_each(|range| self.confirmed.confirm(protocol, queue, range));
        }
    }

    /// Whether the broker, or the limit on a record, will soon hold messages back until there is a commit.
    pub(super) fn wants_commit(&self) -> bool {
        self.reader.fills_half_the_window(self.handed_over.len(), self.handed_over_bytes)
            || self.handed_over.len() >= LISTED_MAX / 2
    }

    pub(super) fn queue(&self) -> Option<Queue> {
        self.queue
    }

    pub(crate) fn fault(&self, fault: LogFault) -> Error {
        fault.of(&self.log_name)
    }
}
