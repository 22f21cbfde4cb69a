//! Whether a request that would store messages may go ahead: the leader's journal must take it, and a majority's too.

use tickspool_core::{ClientRequest, Code, Dispatcher, Notice, Request};
use tickspool_journal::BLOCK_BYTES;
use tickspool_wire::{AckCause, PutIter};

use super::storage::{ENTRY_OVERHEAD_BYTES, Storage};
use crate::partition::context::PartitionContext;
use crate::peer::message::ReplicaStatus;

/// An entry takes no further decision beyond this size. The smallest segment holds several.
pub(super) const ENTRY_BYTES_TARGET: usize = 256 << 10;
/// PUTs wait while this much of the log is on its way to the disk, or to a majority. These bound what the `memory`
/// and `disk` levels can lose.
const UNWRITTEN_BYTES_MAX: u64 = 4 << 20;
const UNCOMMITTED_BYTES_MAX: u64 = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Admission {
    Now,
    Later,
    Never(AckCause),
}

/// `journal_bytes` is what the dispatcher says that the request would add.
pub(super) fn judge(
    request: &Request,
    journal_bytes: Option<usize>,
    dispatcher: &Dispatcher,
    storage: &Storage,
    context: &PartitionContext,
) -> Admission {
    let verdict =
        journal_bytes.map_or(Admission::Now, |bytes| judge_messages(request, bytes, dispatcher, storage, context));
    // Once the reserve for confirms is used up, more small entries would take the space that the next checkpoint needs.
    let waits = (is_confirm(request) || (matches!(verdict, Admission::Never(_)) && context.config.has_peers))
        && storage.journal.essential_room() < ENTRY_BYTES_TARGET as u64
        && storage.reclaimer.may_free(&storage.journal, dispatcher.store());
    if waits { Admission::Later } else { verdict }
}

pub(super) fn is_confirm(request: &Request) -> bool {
    matches!(request, Request::Client(_, ClientRequest::Confirm(_) | ClientRequest::Reject(_)))
}

fn judge_messages(
    request: &Request,
    bytes: usize,
    dispatcher: &Dispatcher,
    storage: &Storage,
    context: &PartitionContext,
) -> Admission {
    let Storage { journal, consensus, .. } = storage;
    let needed = (dispatcher.untaken_bytes() + bytes + ENTRY_OVERHEAD_BYTES) as u64;
    let bytes_max = message_bytes_max(storage, context);
    if bytes > bytes_max {
        Admission::Never(AckCause::TooLarge(data_bytes_max(request, bytes - bytes_max).unwrap_or(bytes_max) as u64))
    } else if journal.room() < needed {
        if storage.may_free(dispatcher.store()) { Admission::Later } else { Admission::Never(own_shortage(storage)) }
    } else if journal.unwritten_bytes() >= UNWRITTEN_BYTES_MAX {
        Admission::Later
    } else if !context.config.has_peers {
        Admission::Now
    } else if consensus.bytes_after(consensus.committed()) >= UNCOMMITTED_BYTES_MAX {
        Admission::Later
    } else {
        judge_for_followers(needed, storage, context)
    }
}

/// An entry that no majority can take would block the confirms behind it, which are what makes room.
fn judge_for_followers(needed: u64, storage: &Storage, context: &PartitionContext) -> Admission {
    const FULL: Admission = Admission::Never(AckCause::ReplicaFull);
    let consensus = &storage.consensus;
    let judge = |status: &ReplicaStatus| {
        // This leader may replace the end of the follower's log, or send a snapshot if it is far behind.
        let shared = status.last_index.min(consensus.matched(status.id));
        let entries = consensus.last_index() - shared;
        let is_known = entries == 0 || consensus.segment_after(shared).is_some();
        // Each entry that it had yet to get may cost a block of padding, and the end of a segment that it does not fit.
        if is_known && status.room >= needed + 2 * consensus.bytes_after(shared) + entries * u64::from(BLOCK_BYTES) {
            Admission::Now
        } else if status.room >= needed || status.may_free {
            Admission::Later
        } else {
            FULL
        }
    };
    let verdicts = consensus.voters().filter_map(|voter| context.peers.status_of(voter)).map(judge);
    let count = |verdict| verdicts.clone().filter(|&given| given == verdict).count();
    let wanted = consensus.voters().count() / 2;
    if count(Admission::Now) >= wanted {
        Admission::Now
    } else if count(Admission::Now) + count(Admission::Later) >= wanted || count(FULL) == 0 {
        Admission::Later
    } else {
        FULL
    }
}

/// What the smallest segments among the replicas hold.
fn message_bytes_max(storage: &Storage, context: &PartitionContext) -> usize {
    let theirs = storage.consensus.voters().filter_map(|voter| context.peers.status_of(voter));
    let entry_bytes_max =
        theirs.map(|status| status.entry_bytes_max as usize).fold(storage.journal.entry_bytes_max(), usize::min);
    entry_bytes_max.saturating_sub(ENTRY_OVERHEAD_BYTES)
}

/// Why this replica has no room.
pub(super) fn own_shortage(storage: &Storage) -> AckCause {
    if storage.journal.is_disk_full() { AckCause::DiskFull } else { AckCause::JournalFull }
}

/// The most bytes of properties and payload that a PUT could have had, if it takes `excess` too much in the log. A
/// message this large is alone in its batch.
fn data_bytes_max(request: &Request, excess: usize) -> Option<usize> {
    let Request::Client(_, ClientRequest::Put(batch)) = request else { return None };
    // A PUT's data is followed by 1 to 4 bytes of padding, which end it on a multiple of 4.
    let padded = (PutIter::new(&batch.messages).next()?.ok()?.data.len() + 1).next_multiple_of(4);
    padded.checked_sub(excess.next_multiple_of(4) + 1)
}

/// Tells the operator of refusals, without repeating itself.
#[derive(Default)]
pub(super) struct Refusals {
    pub(super) is_full: bool,
    /// When a message that was too large may be logged again.
    oversize_due: u64,
}

impl Refusals {
    pub(super) fn note(&mut self, outcome: Result<(), AckCause>, storage: &Storage, context: &mut PartitionContext) {
        let segment = storage.journal.entry_bytes_max() as u64;
        match outcome {
            Ok(()) => {
                // Not at the first PUT that fits, or a journal that hovers near full would raise the alarm again and again.
                if self.is_full
                    && storage.journal.room() >= segment
                    && judge_for_followers(segment, storage, context) == Admission::Now
                {
                    self.is_full = false;
                    context.notify(Notice::info, Code::StorageFreed, "takes messages again");
                }
            }
            Err(AckCause::TooLarge(limit)) => {
                if context.now.monotonic >= self.oversize_due {
                    self.oversize_due = context.now.monotonic + 1_000_000_000;
                    let text = format_args!(
                        "refused a message of over {limit} bytes, which is all that its segments hold; a data \
                         directory made with a larger --journal-bytes has larger segments"
                    );
                    context.notify(Notice::warning, Code::MessageTooLarge, text);
                }
            }
            Err(_) if self.is_full => {}
            Err(cause) => {
                self.is_full = true;
                let (what, remedy) = match cause {
                    AckCause::ReplicaFull => ("another node's journal", "make room there"),
                    AckCause::DiskFull => ("the file system", "free space on it"),
                    _ => ("its journal", "raise --journal-bytes"),
                };
                let text = format_args!("refuses messages because {what} is full; consume some, or {remedy}");
                context.notify(Notice::alarm, Code::StorageFull, text);
            }
        }
    }
}
