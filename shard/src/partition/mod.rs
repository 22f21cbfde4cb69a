//! A partition: one Raft group, its journal and its queues, from recovery to close.

mod clock;
mod consensus;
mod leader;
mod reclaim;

use std::collections::VecDeque;

use tickspool_core::{
    DispatchConfig, Malformed, Notice, Output, PartitionId, Place, RECORD_VERSION, Request, Store, StoreLimits,
    Timestamp,
};
use tickspool_journal::{
    DiskRequest, DiskResult, Journal, JournalError, Location, OpenMode, Options, Position, Recovery, RecoveryEvent,
    RequestId,
};

use self::consensus::Consensus;
use self::leader::Leader;
use crate::config::{Now, ShardConfig};

/// How to open one partition.
#[derive(Clone, Debug)]
pub struct PartitionPlan {
    /// Which one.
    pub id: PartitionId,
    /// Its journal's settings.
    pub journal: Options,
    /// Whether its directory is new.
    pub mode: OpenMode,
    /// Its memory.
    pub limits: StoreLimits,
}

/// Why a partition cannot go on. File names lack their directory.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PartitionError {
    /// The journal has failed.
    #[error(transparent)]
    Journal(#[from] JournalError),
    /// A batch of messages is not what was written.
    #[error("{} is damaged: {cause}", location.map_or("a segment".to_owned(), |location| location.to_string()))]
    Damaged {
        /// Where it starts.
        location: Option<Location>,
        /// What is wrong with it.
        cause: String,
    },
    /// The log or its checkpoint is intact, and makes no sense to this build.
    #[error("{0}; a later release may have written it, so upgrade Tickspool")]
    Unreadable(String),
}

impl PartitionError {
    /// Whether stored data is damaged, rather than the disk or the settings at fault.
    pub fn is_corruption(&self) -> bool {
        matches!(self, Self::Damaged { .. } | Self::Journal(JournalError::Corrupt(_)))
    }

    fn damaged(journal: &Journal, place: Place, cause: impl ToString) -> Self {
        Self::Damaged { location: journal.locate(position_of(place)), cause: cause.to_string() }
    }
}

impl From<Malformed> for PartitionError {
    fn from(error: Malformed) -> Self {
        Self::Unreadable(error.to_string())
    }
}

fn position_of(place: Place) -> Position {
    Position::from_bits(place.0).expect("a batch in the journal has a place")
}

enum Stage {
    Recovering(Box<(Recovery, Store)>),
    /// Waiting for the first entry of its term to commit, and with it all that came before.
    Electing(Box<(Journal, Consensus, Store)>),
    Leading(Box<Leader>),
    Ended,
}

pub(crate) struct Partition {
    stage: Stage,
    config: DispatchConfig,
    budget_bytes: u64,
    now: Now,
    /// What other partitions sent before this one could act on it.
    early: Vec<Request>,
    notices: VecDeque<Notice>,
    failure: Option<PartitionError>,
}

impl Partition {
    pub(crate) fn new(plan: PartitionPlan, shard: &ShardConfig) -> Self {
        Self {
            config: DispatchConfig {
                partition: plan.id,
                partition_count: shard.partition_count,
                queue_keepalive: shard.queue_keepalive,
                entry_bytes_target: leader::ENTRY_BYTES_TARGET,
            },
            budget_bytes: plan.journal.budget_bytes,
            stage: Stage::Recovering(Box::new((Recovery::new(plan.journal, plan.mode), Store::new(plan.limits)))),
            now: Now { monotonic: 0, wall: 0 },
            early: Vec::new(),
            notices: VecDeque::new(),
            failure: None,
        }
    }

    pub(crate) fn id(&self) -> PartitionId {
        self.config.partition
    }

    pub(crate) fn is_leading(&self) -> bool {
        matches!(self.stage, Stage::Leading(_))
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended)
    }

    pub(crate) fn take_failure(&mut self) -> Option<PartitionError> {
        self.failure.take()
    }

    pub(crate) fn disk_done(&mut self, id: RequestId, result: DiskResult) {
        match &mut self.stage {
            Stage::Recovering(recovering) => recovering.0.handle_completion(id, result),
            Stage::Electing(electing) => electing.0.handle_completion(id, result),
            Stage::Leading(leader) => leader.journal.handle_completion(id, result),
            Stage::Ended => {}
        }
    }

    pub(crate) fn begin_turn(&mut self, now: Now) {
        self.now = now;
        let progress = match &mut self.stage {
            Stage::Recovering(_) => self.recover(),
            Stage::Electing(_) => self.elect(),
            Stage::Leading(leader) => leader.begin_turn(now),
            Stage::Ended => Ok(()),
        };
        self.check(progress);
    }

    pub(crate) fn handle(&mut self, request: Request) {
        match &mut self.stage {
            Stage::Leading(leader) => leader.handle(request),
            Stage::Ended => {}
            _ => self.early.push(request),
        }
    }

    pub(crate) fn write_log(&mut self) {
        if let Stage::Leading(leader) = &mut self.stage {
            let progress = leader.write_log();
            self.check(progress);
        }
    }

    pub(crate) fn poll_disk(&mut self) -> Option<DiskRequest> {
        match &mut self.stage {
            Stage::Recovering(recovering) => recovering.0.poll_request(),
            Stage::Electing(electing) => electing.0.poll_request(self.now.monotonic),
            Stage::Leading(leader) => leader.journal.poll_request(self.now.monotonic),
            Stage::Ended => None,
        }
    }

    pub(crate) fn deliver(&mut self) {
        let progress = match &mut self.stage {
            // Asking for a request may have let the recovery reach its next event.
            Stage::Recovering(_) => self.recover(),
            Stage::Leading(leader) => leader.deliver(),
            _ => Ok(()),
        };
        self.check(progress);
    }

    pub(crate) fn poll_output(&mut self) -> Option<Output> {
        match &mut self.stage {
            Stage::Leading(leader) if self.notices.is_empty() => leader.poll_output(),
            _ => self.notices.pop_front().map(Output::Notice),
        }
    }

    pub(crate) fn deadline(&self) -> Option<u64> {
        match &self.stage {
            Stage::Electing(electing) => electing.0.deadline(),
            Stage::Leading(leader) => leader.deadline(),
            _ => None,
        }
    }

    pub(crate) fn stop(&mut self) {
        match &mut self.stage {
            Stage::Leading(leader) => leader.stop(),
            // Nothing has been promised yet, so stopping here is as safe as a crash.
            _ => self.stage = Stage::Ended,
        }
    }

    fn check(&mut self, progress: Result<(), PartitionError>) {
        if progress.is_err() || matches!(&self.stage, Stage::Leading(leader) if leader.has_closed()) {
            self.stage = Stage::Ended;
            self.failure = progress.err();
        }
    }

    fn recover(&mut self) -> Result<(), PartitionError> {
        let Stage::Recovering(recovering) = &mut self.stage else { return Ok(()) };
        let (recovery, store) = &mut **recovering;
        let (mut journal, hard_state) = loop {
            match recovery.poll_event() {
                None => return Ok(()),
                Some(RecoveryEvent::Ready { journal, hard_state, torn_tail }) => {
                    if let Some(location) = torn_tail {
                        let text =
                            format!("partition {}: dropped a write that was cut short, in {location}", self.id());
                        self.notices.push_back(Notice::info("TORN_TAIL", text));
                    }
                    break (*journal, hard_state);
                }
                Some(event) => replay(store, event)?,
            }
        };
        if let Stage::Recovering(recovering) = std::mem::replace(&mut self.stage, Stage::Ended) {
            let consensus = Consensus::campaign(&mut journal, hard_state, recovering.1.time());
            self.stage = Stage::Electing(Box::new((journal, consensus, recovering.1)));
        }
        Ok(())
    }

    fn elect(&mut self) -> Result<(), PartitionError> {
        let Stage::Electing(electing) = &mut self.stage else { return Ok(()) };
        let (journal, consensus, _) = &mut **electing;
        if let Some(error) = journal.failure() {
            return Err(error.clone().into());
        }
        let watermarks = consensus.watermarks(journal);
        if watermarks.committed == watermarks.appended
            && let Stage::Electing(electing) = std::mem::replace(&mut self.stage, Stage::Ended)
        {
            let (journal, consensus, store) = *electing;
            let mut leader = Leader::new(self.config, journal, consensus, store, self.budget_bytes, self.now);
            self.early.drain(..).for_each(|request| leader.handle(request));
            self.stage = Stage::Leading(Box::new(leader));
        }
        Ok(())
    }
}

/// Adds what a recovery has found to a store.
pub(crate) fn replay(store: &mut Store, event: RecoveryEvent) -> Result<(), PartitionError> {
    match event {
        RecoveryEvent::Slice(slice) => Ok(store.restore(&slice)?),
        RecoveryEvent::Entry { entry, .. } if entry.version > RECORD_VERSION || entry.kind != consensus::RECORDS => {
            let (index, kind, version) = (entry.index, entry.kind, entry.version);
            Err(PartitionError::Unreadable(format!("entry {index} is of kind {kind}, version {version}")))
        }
        RecoveryEvent::Entry { entry, position } => {
            Ok(store.apply(&entry.data, Timestamp(entry.time), Place(position.to_bits()))?)
        }
        RecoveryEvent::Failed(error) => Err(error.into()),
        RecoveryEvent::Checkpoint(_) | RecoveryEvent::Ready { .. } => Ok(()),
    }
}
