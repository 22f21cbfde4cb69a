//! Reads a journal back into a store and a Raft log.

use bytes::Bytes;
use tickspool_core::{Code, Notice, Place, RECORD_VERSION, Store, Timestamp};
use tickspool_journal::{Entry, HardState, Journal, Recovery, RecoveryEvent};

use super::consensus::{MEMBERSHIP, RECORDS, RecoveredLog};
use super::context::PartitionContext;
use super::error::PartitionError;
use super::membership::Membership;
use super::plan::PartitionPlan;

/// The newest entries stay in memory for followers. On a leader they mostly share their bytes with the cache.
const RECENT_LOG_SHARE_OF_CACHE: u64 = 8;

pub(super) struct Recovering {
    pub(super) recovery: Recovery,
    pub(super) store: Store,
    pub(super) log: RecoveredLog,
    /// It has a checkpoint with nothing in it: the replica gave up its data to make room for a snapshot.
    pub(super) lacks_data: bool,
}

impl Recovering {
    pub(super) fn new(plan: &PartitionPlan, has_peers: bool) -> Self {
        Self {
            recovery: Recovery::new(plan.journal.clone(), plan.mode()),
            store: Store::new(plan.limits),
            log: RecoveredLog::new(
                has_peers.then_some(plan.limits.cache_bytes_max / RECENT_LOG_SHARE_OF_CACHE),
                plan.first_membership(),
            ),
            lacks_data: false,
        }
    }

    /// Takes in what has been read. Returns the journal once that is all.
    pub(super) fn advance(
        &mut self,
        context: &mut PartitionContext,
    ) -> Result<Option<(Journal, HardState)>, PartitionError> {
        while let Some(event) = self.recovery.poll_event() {
            if let RecoveryEvent::Ready { journal, hard_state, torn_tail } = event {
                if let Some(location) = torn_tail {
                    context.notify(
                        Notice::info,
                        Code::TornTail,
                        format_args!("dropped a write that was cut short, in {location}"),
                    );
                }
                return Ok(Some((*journal, hard_state)));
            }
            match &event {
                RecoveryEvent::Checkpoint(meta) => self.log.checkpoint(meta)?,
                RecoveryEvent::Entry { entry, position } => self.log.entry(entry, *position)?,
                _ => {}
            }
            self.lacks_data = matches!(event, RecoveryEvent::Checkpoint(_));
            replay(&mut self.store, event)?;
        }
        Ok(None)
    }
}

/// Adds what a recovery has found to a store.
pub fn replay(store: &mut Store, event: RecoveryEvent) -> Result<(), PartitionError> {
    match event {
        RecoveryEvent::Slice(slice) => Ok(store.restore(&slice)?),
        RecoveryEvent::Entry { entry, position } => apply(store, &entry, Place(position.to_bits())),
        RecoveryEvent::Failed(error) => Err(error.into()),
        RecoveryEvent::Checkpoint(_) | RecoveryEvent::Ready { .. } => Ok(()),
    }
}

pub(super) fn apply(store: &mut Store, entry: &Entry, place: Place) -> Result<(), PartitionError> {
    records_in(entry)?.map_or(Ok(()), |records| Ok(store.apply(records, Timestamp(entry.time), place)?))
}

/// What an entry has for the store, or `None` if it is a change of membership.
pub fn records_in(entry: &Entry) -> Result<Option<&Bytes>, PartitionError> {
    let Entry { index, kind, version, .. } = *entry;
    match kind {
        RECORDS if version <= RECORD_VERSION => Ok(Some(&entry.data)),
        MEMBERSHIP => Ok(None),
        _ => Err(PartitionError::Unreadable(format!("entry {index} is of kind {kind}, version {version}"))),
    }
}

/// Whether a stored membership has more than one node.
pub fn names_peers(membership: &[u8]) -> bool {
    Membership::decode(membership).is_some_and(|membership| membership.nodes.len() > 1)
}
