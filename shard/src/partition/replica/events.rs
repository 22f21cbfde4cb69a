//! Hands each of the journal's events to the part of the replica that waits for it.

use bytes::Bytes;
use tickspool_core::{Code, Notice, Place};
use tickspool_journal::{Event, SegmentId};

use super::storage::{FETCH_TOKEN, Reader, Storage};
use super::{Ending, Phase, Replica, Role};
use crate::partition::context::PartitionContext;
use crate::partition::error::PartitionError;
use crate::partition::reclaim;

impl Replica {
    pub(super) fn take_events(&mut self, context: &mut PartitionContext) -> Result<(), PartitionError> {
        while let Some(event) = self.storage.journal.poll_event() {
            let Storage { journal, consensus, reclaimer, .. } = &mut self.storage;
            match (event, self.phase, &mut self.receiver) {
                (Event::Failed(error), ..) => return Err(error.into()),
                (Event::Closed, Phase::Closing(ending), _) => self.phase = Phase::Closed(ending),
                (_, Phase::Closing(_) | Phase::Closed(_), _) | (Event::Closed, ..) => {}
                // A full file system shows as less room, and is reported when that refuses a message.
                (Event::DiskFull(_) | Event::DiskFreed, ..) => {}
                (Event::Read { token, data }, ..) => self.take_read(token, data, context)?,
                (Event::ColdDurable { .. }, _, Some(receiver)) => receiver.batch_durable(context),
                (Event::ColdDurable { position }, _, None) => {
                    reclaimer.copy_durable(Place(position.to_bits()), self.role.store_mut())
                }
                (Event::CheckpointPublished { .. }, _, receiver @ Some(_)) => {
                    receiver.take().into_iter().for_each(|receiver| receiver.end(true, context));
                    self.close(Ending::Reopen, context);
                }
                (Event::CheckpointPublished { index }, _, None) => {
                    reclaimer.checkpoint_ended(journal);
                    consensus.forget_before(consensus.segment_after(index).unwrap_or(SegmentId(u64::MAX)));
                }
                (Event::CheckpointFailed { .. }, _, receiver) => {
                    context.notify(
                        Notice::warning,
                        Code::CheckpointFailed,
                        "had no room for a checkpoint, and will try again",
                    );
                    match receiver {
                        Some(_) => self.close(Ending::Reopen, context),
                        None => reclaimer.checkpoint_ended(journal),
                    }
                }
            }
        }
        Ok(())
    }

    fn take_read(&mut self, token: u64, data: Bytes, context: &mut PartitionContext) -> Result<(), PartitionError> {
        let Storage { journal, consensus, reclaimer, .. } = &mut self.storage;
        if reclaim::is_own_token(token) {
            return reclaimer.batch_read(token, &data, journal, self.role.store());
        }
        if token == FETCH_TOKEN {
            let damaged = |at: tickspool_journal::Position| {
                PartitionError::damaged(journal, Place(at.to_bits()), "an entry's checksum is wrong")
            };
            return consensus.fetched(&data).map_err(damaged);
        }
        let (reader, address) = self.storage.finish_read(token);
        let outcome = match (reader, &mut self.role, &mut self.sender) {
            (Reader::Dispatcher, Role::Leading(leader), _) => leader.dispatcher.loaded(address, data),
            // The batch is checked before it is sent, so that damage is blamed on the disk that has it.
            (Reader::Frozen(id), _, Some(sender)) if sender.id() == id => {
                address.extract(&data).map(|batches| sender.batch_read(address, batches, context))
            }
            (Reader::Frozen(id), Role::Leading(leader), _) => {
                address.extract(&data).map(|batches| leader.backups.batch_read(id, address, &batches))
            }
            _ => Ok(()),
        };
        outcome.map_err(|cause| PartitionError::damaged(&self.storage.journal, address.place, cause))
    }
}
