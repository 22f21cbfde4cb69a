//! Micro-batches, and the checkpoints of the state that they build.
//!
//! A checkpoint is a [`Ledger`]'s record with the settings, the unfinished batch and the state behind it. So a message
//! is confirmed only once a checkpoint holds its effect or its content.

use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tickspool_wire::{Format, Stamp};

use super::ledger::Ledger;
use super::source::Source;
use crate::error::LogFault;
use crate::protocol::Protocol;
use crate::{Error, Guid, Message, Queue};

/// A batch ends with the message that takes it to this size.
const BATCH_BYTES_MAX: usize = 64 << 20;

/// The identity of a stream's processing steps, and its batch and checkpoint intervals.
///
/// The intervals are saved in each checkpoint. A setting that a later run leaves out stays as it was.
#[derive(Debug, Clone)]
pub struct Job {
    steps: String,
    batch_interval: Option<Duration>,
    batch_messages_max: Option<usize>,
    checkpoint_interval: Option<Duration>,
}

impl Job {
    /// A job whose steps go by this name, such as `vwap/1`. Change it whenever the meaning or the type of the state
    /// changes: a checkpoint under another name, or with other subscription expressions, is refused.
    pub fn new(steps: impl Into<String>) -> Self {
        Self { steps: steps.into(), batch_interval: None, batch_messages_max: None, checkpoint_interval: None }
    }

    /// How long a batch stays open after its first message. 100 ms by default.
    pub fn batch_interval(self, interval: Duration) -> Self {
        Self { batch_interval: Some(interval), ..self }
    }

    /// The messages that end a batch early, as 64 MiB do. 10,000 by default.
    pub fn batch_messages_max(self, messages: usize) -> Self {
        Self { batch_messages_max: Some(messages.max(1)), ..self }
    }

    /// How long a change may go unsaved. 1 s by default. Messages are confirmed only at a checkpoint, so one is also
    /// written whenever they take up half the window.
    pub fn checkpoint_interval(self, interval: Duration) -> Self {
        Self { checkpoint_interval: Some(interval), ..self }
    }
}

/// The messages of one interval.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct MicroBatch<'a> {
    /// Counts from 0 over all runs. After a crash, the numbers since the last checkpoint recur, with other contents.
    pub number: u64,
    /// At least one message, in the order of delivery.
    pub messages: &'a [Message],
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Schedule {
    batch_interval: Duration,
    batch_messages_max: usize,
    checkpoint_interval: Duration,
}

const DEFAULT_SCHEDULE: Schedule = Schedule {
    batch_interval: Duration::from_millis(100),
    batch_messages_max: 10_000,
    checkpoint_interval: Duration::from_secs(1),
};

/// What precedes the state.
#[derive(Serialize, Deserialize)]
struct Saved<'a> {
    schedule: Schedule,
    batch_number: u64,
    #[serde(borrow)]
    batch: Vec<SavedMessage<'a>>,
}

#[derive(Serialize, Deserialize)]
struct SavedMessage<'a> {
    guid: [u8; 16],
    /// Epoch, sequence, arrival and failed attempts.
    stamp: (u64, u64, u64, u8),
    subscription: u16,
    out_of_order: bool,
    format: u8,
    payload_start: u32,
    data: &'a [u8],
}

impl<'a> SavedMessage<'a> {
    fn of(message: &'a Message) -> Self {
        let &Message { ref data, payload_start, format, guid, subscription, out_of_order, stamp, .. } = message;
        let stamp = (stamp.epoch, stamp.sequence, stamp.arrival_ns, stamp.attempts);
        Self { guid: guid.0, stamp, subscription, out_of_order, format: format.to_byte(), payload_start, data }
    }

    /// Its queue is filled in once that is open.
    fn restore(self) -> Option<Message> {
        let Self { guid, stamp: (epoch, sequence, arrival_ns, attempts), subscription, out_of_order, data, .. } = self;
        Some(Message {
            data: Bytes::copy_from_slice(data),
            payload_start: Some(self.payload_start).filter(|&start| start as usize <= data.len())?,
            format: Format::from_byte(self.format)?,
            queue: Queue { slot: 0, serial: 0 },
            guid: Guid(guid),
            subscription,
            out_of_order,
            stamp: Stamp { epoch, sequence, arrival_ns, attempts, ..Stamp::default() },
        })
    }
}

/// What a [`MicroBatches`] wants done next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Due {
    /// Call [`process`](MicroBatches::process).
    Batch,
    /// Make a [`checkpoint`](MicroBatches::checkpoint) durable, and call [`committed`](MicroBatches::committed).
    Checkpoint,
}

/// The logic of [`Checkpointed`](crate::modes::Checkpointed).
#[derive(Debug)]
pub struct MicroBatches<State> {
    ledger: Ledger,
    schedule: Schedule,
    state: State,
    /// Set while the state may hold a part of a batch.
    is_torn: bool,
    batch: Vec<Message>,
    batch_bytes: usize,
    batch_number: u64,
    batch_due: Duration,
    is_batch_restored: bool,
    /// `None` while the last checkpoint is up to date.
    checkpoint_due: Option<Duration>,
}

impl<State: Default + Serialize + DeserializeOwned> MicroBatches<State> {
    /// A consumer that has yet to open `source`, and goes on from `checkpoint`: what the log of that name holds.
    pub fn new(source: &Source, job: &Job, log_name: &str, checkpoint: Option<&[u8]>) -> Result<Self, Error> {
        // A filter decides what the state reflects as much as any later step does.
        let filters = source.subscriptions.iter().map(|it| it.expression.as_deref()).collect::<Option<Vec<_>>>();
        let steps = match filters.filter(|filters| !filters.is_empty()) {
            Some(filters) => format!("{}, where {}", job.steps, filters.join(" or ")),
            None => job.steps.clone(),
        };
        let (ledger, rest) = Ledger::restore(source, log_name, Some(steps), checkpoint)?;
        let (Saved { schedule, batch_number, batch }, state) = match rest {
            Some(rest) => Self::decode(rest).map_err(|fault| ledger.fault(fault))?,
            None => (Saved { schedule: DEFAULT_SCHEDULE, batch_number: 0, batch: Vec::new() }, State::default()),
        };
        let batch: Option<Vec<_>> = batch.into_iter().map(SavedMessage::restore).collect();
        let batch = batch.ok_or_else(|| ledger.fault(LogFault::Damaged))?;
        let schedule = Schedule {
            batch_interval: job.batch_interval.unwrap_or(schedule.batch_interval),
            batch_messages_max: job.batch_messages_max.unwrap_or(schedule.batch_messages_max),
            checkpoint_interval: job.checkpoint_interval.unwrap_or(schedule.checkpoint_interval),
        };
        Ok(Self {
            ledger,
            schedule,
            state,
            is_torn: false,
            is_batch_restored: !batch.is_empty(),
            batch,
            batch_bytes: 0,
            batch_number,
            batch_due: Duration::ZERO,
            checkpoint_due: None,
        })
    }

    fn decode(bytes: &[u8]) -> Result<(Saved<'_>, State), LogFault> {
        let (saved, rest) = postcard::take_from_bytes(bytes).map_err(|_| LogFault::Damaged)?;
        match postcard::take_from_bytes(rest) {
            Ok((state, [])) => Ok((saved, state)),
            _ => Err(LogFault::OtherState),
        }
    }

    /// The state after the last batch.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// The ledger that tracks the messages. Its total counts those that a checkpoint covers.
    pub fn ledger(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    /// Adds the messages that have arrived to the batch, and tells what is due.
    pub fn poll(&mut self, protocol: &mut Protocol) -> Result<Option<Due>, Error> {
        self.check_whole()?;
        if !self.ledger.poll(protocol)? {
            return Ok(None);
        }
        let now = protocol.now;
        if let Some(queue) = self.ledger.queue().filter(|_| self.is_batch_restored) {
            self.batch.iter_mut().for_each(|message| message.queue = queue);
            self.note_change(now);
            return Ok(Some(Due::Batch));
        }
        // A checkpoint comes before further batches, or a backlog would put it off for ever.
        if self.checkpoint_due.is_some_and(|due| due <= now) || self.ledger.wants_commit() {
            return Ok(Some(Due::Checkpoint));
        }
        while !self.is_batch_full() && !self.ledger.wants_commit() {
            let Some(message) = self.ledger.next_message(protocol)? else { break };
            if self.batch.is_empty() {
                self.batch_due = now.saturating_add(self.schedule.batch_interval);
            }
            self.batch_bytes += message.data.len();
            self.batch.push(message);
            self.note_change(now);
        }
        let batch_due = (!self.batch.is_empty()).then_some(self.batch_due);
        if self.is_batch_full() || batch_due.is_some_and(|due| due <= now) {
            self.note_change(now);
            return Ok(Some(Due::Batch));
        }
        [batch_due, self.checkpoint_due].into_iter().flatten().for_each(|due| protocol.wake_by(due));
        Ok(self.ledger.wants_commit().then_some(Due::Checkpoint))
    }

    /// Has `steps` fold the batch into the state, unless it is empty. After a failure or a panic in `steps`, the state
    /// is never used or saved again.
    pub fn process<E: From<Error>>(
        &mut self,
        steps: impl FnOnce(&mut State, MicroBatch<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.check_whole()?;
        if !self.batch.is_empty() {
            self.is_torn = true;
            steps(&mut self.state, MicroBatch { number: self.batch_number, messages: &self.batch })?;
            self.batch.clear();
            self.batch_number += 1;
            (self.is_torn, self.batch_bytes, self.is_batch_restored) = (false, 0, false);
        }
        Ok(())
    }

    /// What to make durable, in place of the previous checkpoint.
    pub fn checkpoint(&mut self) -> Result<Vec<u8>, Error> {
        self.check_whole()?;
        let batch = self.batch.iter().map(SavedMessage::of).collect();
        let saved = Saved { schedule: self.schedule, batch_number: self.batch_number, batch };
        let rest = postcard::to_extend(&(saved, &self.state), Vec::new())
            .map_err(|error| self.ledger.fault(LogFault::Failed(format!("cannot encode the state: {error}"))))?;
        self.checkpoint_due = None;
        Ok(self.ledger.record_with(&rest))
    }

    /// Reports that the last checkpoint is durable, and confirms its messages.
    pub fn committed(&mut self, protocol: &mut Protocol) {
        self.ledger.committed(protocol);
    }

    fn note_change(&mut self, now: Duration) {
        self.checkpoint_due.get_or_insert(now.saturating_add(self.schedule.checkpoint_interval));
    }

    fn is_batch_full(&self) -> bool {
        self.batch.len() >= self.schedule.batch_messages_max || self.batch_bytes >= BATCH_BYTES_MAX
    }

    fn check_whole(&self) -> Result<(), Error> {
        if self.is_torn { Err(self.ledger.fault(LogFault::Interrupted)) } else { Ok(()) }
    }
}
