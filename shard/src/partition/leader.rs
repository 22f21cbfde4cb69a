//! A partition that is serving: it joins the dispatcher to the log, and admits only what the journal can take.

use std::collections::VecDeque;

use slab::Slab;
use tickspool_core::{
    BatchAddress, ClientRequest, DispatchConfig, Dispatcher, LogIndex, Notice, Output, PartitionId, Place, Request,
    Store,
};
use tickspool_journal::{Event, Journal};

use super::clock::LeaderClock;
use super::consensus::Consensus;
use super::reclaim::{self, Reclaimer};
use super::{PartitionError, position_of};
use crate::config::Now;

/// An entry takes no further decision beyond this size. The smallest segment holds several.
pub(super) const ENTRY_BYTES_TARGET: usize = 256 << 10;
/// PUTs wait while this much of the log is on its way to the disk. It bounds what the `memory` level can lose.
const UNWRITTEN_BYTES_MAX: u64 = 4 << 20;
/// What the journal may add to an entry: headers, and padding to a block.
const ENTRY_OVERHEAD_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// Writing a last checkpoint, so that the next start has little to replay.
    Stopping,
    Closing,
    Closed,
}

/// What the journal says to a request that would store messages.
enum Admission {
    Now,
    Later,
    Never,
}

pub(super) struct Leader {
    id: PartitionId,
    phase: Phase,
    pub(super) journal: Journal,
    consensus: Consensus,
    dispatcher: Dispatcher,
    reclaimer: Reclaimer,
    clock: LeaderClock,
    now: Now,
    /// PUTs that wait for the journal, and what must not overtake them. Their senders' credits bound it.
    held: VecDeque<Request>,
    /// The dispatcher's reads, by token.
    loads: Slab<BatchAddress>,
    is_full: bool,
    /// When a message that was too large may be logged again.
    oversize_notice_due: u64,
    notices: VecDeque<Notice>,
    failure: Option<PartitionError>,
}

impl Leader {
    pub(super) fn new(
        config: DispatchConfig,
        mut journal: Journal,
        consensus: Consensus,
        store: Store,
        budget_bytes: u64,
        now: Now,
    ) -> Self {
        let mut clock = LeaderClock::new(now, store.time());
        let reclaimer = Reclaimer::new(&mut journal, &store, budget_bytes, now.monotonic);
        Self {
            id: config.partition,
            phase: Phase::Serving,
            dispatcher: Dispatcher::new(config, store, LogIndex(journal.last_index()), clock.advance(now)),
            journal,
            consensus,
            reclaimer,
            clock,
            now,
            held: VecDeque::new(),
            loads: Slab::new(),
            is_full: false,
            oversize_notice_due: 0,
            notices: VecDeque::new(),
            failure: None,
        }
    }

    pub(super) fn has_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    pub(super) fn begin_turn(&mut self, now: Now) -> Result<(), PartitionError> {
        self.now = now;
        self.dispatcher.set_time(self.clock.advance(now));
        self.take_events()?;
        while let Some(request) = self.held.pop_front() {
            if let Some(request) = self.try_handle(request) {
                self.held.push_front(request);
                break;
            }
        }
        Ok(())
    }

    pub(super) fn handle(&mut self, request: Request) {
        if self.phase != Phase::Serving {
            return;
        }
        // Confirms must pass, since they are what frees space. A close must not, or ACKs could follow its answer.
        let keeps_order = !self.held.is_empty()
            && (self.dispatcher.journal_bytes(&request).is_some()
                || matches!(request, Request::Client(_, ClientRequest::Close { .. } | ClientRequest::Detach { .. })));
        let waiting = if keeps_order { Some(request) } else { self.try_handle(request) };
        self.held.extend(waiting);
    }

    pub(super) fn write_log(&mut self) -> Result<(), PartitionError> {
        if matches!(self.phase, Phase::Closing | Phase::Closed) {
            return Ok(());
        }
        let is_stopping = self.phase == Phase::Stopping;
        self.append_entries(is_stopping);
        if self.reclaimer.wants_log_flushed() {
            self.append_entries(true);
        }
        let committed = self.consensus.watermarks(&mut self.journal).committed;
        let log = reclaim::LogState { term: self.consensus.term(), committed, now: self.now.monotonic };
        self.reclaimer.step(&mut self.journal, self.dispatcher.store(), log)?;
        if is_stopping && self.reclaimer.has_finished() {
            self.phase = Phase::Closing;
            self.journal.close();
        }
        Ok(())
    }

    pub(super) fn deliver(&mut self) -> Result<(), PartitionError> {
        self.take_events()?;
        if self.phase == Phase::Serving {
            self.dispatcher.advance(self.consensus.watermarks(&mut self.journal));
            self.dispatcher.deliver();
        }
        Ok(())
    }

    pub(super) fn poll_output(&mut self) -> Option<Output> {
        while let Some(output) = self.dispatcher.poll_output() {
            let Output::Load(address) = output else { return Some(output) };
            let token = self.loads.insert(address) as u64;
            if let Err(error) = self.journal.read(position_of(address.place), address.length as usize, token) {
                self.failure = Some(PartitionError::damaged(&self.journal, address.place, error));
            }
        }
        self.notices.pop_front().map(Output::Notice)
    }

    pub(super) fn deadline(&self) -> Option<u64> {
        let has_work = self.failure.is_some()
            || !self.notices.is_empty()
            || self.held.front().is_some_and(|request| !matches!(self.admission(request), Admission::Later))
            || (self.phase == Phase::Stopping && self.reclaimer.has_finished());
        let dispatcher = (self.phase == Phase::Serving).then(|| self.clock.monotonic_at(self.dispatcher.deadline()));
        let reclaimer = self.reclaimer.deadline(&self.journal, self.dispatcher.store());
        [has_work.then_some(0), dispatcher, reclaimer, self.journal.deadline()].into_iter().flatten().min()
    }

    pub(super) fn stop(&mut self) {
        if self.phase == Phase::Serving {
            self.phase = Phase::Stopping;
            self.held.clear();
            self.reclaimer.finish();
        }
    }

    /// Hands the request back if it has to wait.
    fn try_handle(&mut self, request: Request) -> Option<Request> {
        let has_space = match self.admission(&request) {
            Admission::Later => return Some(request),
            Admission::Now => true,
            Admission::Never => false,
        };
        match self.dispatcher.journal_bytes(&request) {
            Some(bytes) => {
                self.report_admission(bytes, has_space);
                self.dispatcher.handle(request, has_space);
                // The journal's room is only good for one entry, so entries must not pile up outside it.
                if self.dispatcher.untaken_bytes() > ENTRY_BYTES_TARGET {
                    self.append_entries(false);
                }
            }
            None => self.dispatcher.handle(request, !self.is_full || self.journal.room() > 0),
        }
        None
    }

    fn admission(&self, request: &Request) -> Admission {
        let Some(bytes) = self.dispatcher.journal_bytes(request) else {
            // Past their own reserve, confirms would take the space of the checkpoint that is to free them.
            let waits = matches!(request, Request::Client(_, ClientRequest::Confirm(_) | ClientRequest::Reject(_)))
                && self.journal.essential_room() < ENTRY_BYTES_TARGET as u64
                && self.reclaimer.may_free(&self.journal, self.dispatcher.store());
            return if waits { Admission::Later } else { Admission::Now };
        };
        let needed = (self.dispatcher.untaken_bytes() + bytes + ENTRY_OVERHEAD_BYTES) as u64;
        if self.is_oversize(bytes) {
            Admission::Never
        } else if self.journal.room() >= needed {
            if self.journal.unwritten_bytes() < UNWRITTEN_BYTES_MAX { Admission::Now } else { Admission::Later }
        } else if self.journal.room_is_coming() || self.reclaimer.may_free(&self.journal, self.dispatcher.store()) {
            Admission::Later
        } else {
            Admission::Never
        }
    }

    fn is_oversize(&self, bytes: usize) -> bool {
        bytes + ENTRY_OVERHEAD_BYTES > self.journal.entry_bytes_max()
    }

    fn report_admission(&mut self, bytes: usize, has_space: bool) {
        let id = self.id;
        if has_space {
            // Not at the first PUT that fits, or a journal that hovers near full would raise the alarm again and again.
            if self.is_full && self.journal.room() >= self.journal.entry_bytes_max() as u64 {
                self.is_full = false;
                self.notices.push_back(Notice::info("STORAGE_FREED", format!("partition {id} takes messages again")));
            }
        } else if self.is_oversize(bytes) {
            if self.now.monotonic >= self.oversize_notice_due {
                self.oversize_notice_due = self.now.monotonic + 1_000_000_000;
                let limit = self.journal.entry_bytes_max() - ENTRY_OVERHEAD_BYTES;
                let text = format!(
                    "partition {id} refused a message of about {bytes} bytes, as its segments hold only {limit}; \
                     a data directory made with a larger --journal-bytes has larger segments"
                );
                self.notices.push_back(Notice::warning("MESSAGE_TOO_LARGE", text));
            }
        } else if !std::mem::replace(&mut self.is_full, true) {
            let (what, remedy) = match self.journal.is_disk_full() {
                true => ("the file system", "free space on it"),
                false => ("its journal", "raise --journal-bytes"),
            };
            let text = format!("partition {id} refuses messages because {what} is full; consume some, or {remedy}");
            self.notices.push_back(Notice::alarm("STORAGE_FULL", text));
        }
    }

    fn append_entries(&mut self, flush: bool) {
        while let Some(entry) = self.dispatcher.take_entry(flush) {
            let place = self.consensus.propose(&entry, &mut self.journal);
            self.dispatcher.appended(&entry, place);
            self.journal.write_by(self.clock.monotonic_at(entry.write_by));
        }
        if self.dispatcher.awaits_disk() {
            self.journal.write_by(self.now.monotonic);
        }
    }

    fn take_events(&mut self) -> Result<(), PartitionError> {
        while let Some(event) = self.journal.poll_event() {
            match event {
                Event::Read { token, data } if reclaim::is_own_token(token) => {
                    self.reclaimer.batch_read(token, &data, &mut self.journal, self.dispatcher.store())?;
                }
                Event::Read { token, data } => {
                    let address = self.loads.remove(token as usize);
                    let damaged = |cause| PartitionError::damaged(&self.journal, address.place, cause);
                    self.dispatcher.loaded(address, data).map_err(damaged)?;
                }
                Event::ColdDurable { position } => {
                    self.reclaimer.copy_durable(Place(position.to_bits()), self.dispatcher.store_mut());
                }
                Event::CheckpointPublished { .. } => self.reclaimer.checkpoint_ended(&self.journal),
                Event::CheckpointFailed { .. } => {
                    let text = format!("partition {} had no room for a checkpoint, and will try again", self.id);
                    self.notices.push_back(Notice::warning("CHECKPOINT_FAILED", text));
                    self.reclaimer.checkpoint_ended(&self.journal);
                }
                // A full file system shows as less room, and is reported when that refuses a message.
                Event::DiskFull(_) | Event::DiskFreed => {}
                Event::Closed => self.phase = Phase::Closed,
                Event::Failed(error) => return Err(error.into()),
            }
        }
        self.failure.take().map_or(Ok(()), Err)
    }
}
