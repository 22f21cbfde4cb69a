//! Opens a partition's directory: replays what it holds, makes that durable, and yields the journal.
//!
//! A few log frames are written at once, so a crash can tear any of the last few. Each frame names the newest that was
//! durable when its own write began, and so *vouches* for that one and all before it: it proves that they were once
//! durable. The manifest vouches too, for the frames that were durable when it was written. The log ends at the first
//! bad frame, unless something vouches for it. Each case below has a test named after its label.
//!
//! | Case | Found | Cause | Decision |
//! |---|---|---|---|
//! | L1 | no frame after the last, nothing vouches | a stop between writes | the log ends |
//! | L2 | part of a frame, nothing vouches | a power cut during its write | torn tail: the log ends before it |
//! | L3 | part of a segment's first write, nothing vouches | a power cut during that write | torn tail; the segment is dropped |
//! | L4 | frames with another salt | the file was recycled | as L1 |
//! | L5 | a whole last frame | perhaps a kill before its flush | accepted, then synced |
//! | L6 | a bad frame that a later one in its segment vouches for | damage | corruption |
//! | L7 | a bad frame, and a later segment that was begun after it | damage | corruption |
//! | L8 | a bad frame that the manifest vouches for | damage | corruption |
//! | L9 | a bad segment header, and a second frame | damage | corruption |
//! | L10 | a bad frame, and later ones that do not vouch for it | a power cut during their writes | torn tail: all are dropped |
//! | S1 | a listed segment is missing or short | damage | corruption |
//! | S2 | an unlisted segment file | a power cut while preparing or recycling | a spare; removed if short |
//! | C1 | a bad frame in the published checkpoint | damage | corruption |
//! | C2 | an unpublished checkpoint | a power cut before its manifest | ignored, as S2 |
//! | M1 | two valid manifests that differ | a power cut between their writes | the newer counts |
//! | M2 | one valid manifest | a power cut during a write, or damage | it counts; the other is rewritten |
//! | M3 | no valid manifest | damage, or a first start | corruption, unless new and without segments |
//! | M4 | a manifest of a later version, or of another member | an operator's mistake | refused untouched |

pub(crate) mod directory;
mod log_end;
mod replay;

use bytes::Bytes;

use self::directory::Directory;
use crate::format::frame::frame_offset;
use crate::format::manifest::Manifest;
use crate::journal::Replayed;
use crate::task::{DiskTask, EventSink, Io};
use crate::{
    BLOCK_BYTES, CheckpointMeta, DiskOp, DiskRequest, DiskResult, Entry, HardState, Journal, JournalError, Location,
    OpenMode, Options, Position, RequestId, SegmentKind, budget_bytes_min,
};

/// What a recovery finds, in this order. `Bytes` in an event share a read buffer of 1 MiB: copy what you keep.
#[derive(Debug)]
pub enum RecoveryEvent {
    /// The published checkpoint, if there is one. Its slices follow.
    Checkpoint(CheckpointMeta),
    /// One slice, exactly as it was written.
    Slice(Bytes),
    /// The next entry after the checkpoint. Superseded entries never appear.
    Entry {
        /// The entry.
        entry: Entry,
        /// The position of its data.
        position: Position,
    },
    /// The end. Everything yielded is durable, and no request is in flight.
    Ready {
        /// The journal, ready for appends unless it was opened read-only.
        journal: Box<Journal>,
        /// The commit index lies between the checkpoint and the last entry; the term is at least that entry's.
        hard_state: HardState,
        /// Where the remains of an unfinished write were found and dropped.
        torn_tail: Option<Location>,
    },
    /// The end. Discard everything yielded. No request is in flight.
    Failed(JournalError),
}

/// Opens one partition's directory.
///
/// Carry out what [`Self::poll_request`] yields, report each outcome to [`Self::handle_completion`], and take the
/// events from [`Self::poll_event`], until [`RecoveryEvent::Ready`] or [`RecoveryEvent::Failed`]. If the events are
/// taken before further requests, memory stays within a few MiB, the largest frame, and the uncommitted entries.
///
/// A recovery stays on the thread that made it.
#[derive(Debug)]
pub struct Recovery(DiskTask<RecoveryEvent>);

impl Recovery {
    /// Starts a recovery. The directory itself must exist.
    pub fn new(options: Options, mode: OpenMode) -> Self {
        Self(DiskTask::start(move |io, events| async move {
            let outcome = recover(&io, &events, options, mode).await;
            io.wait_until_idle().await;
            events.emit(outcome.unwrap_or_else(RecoveryEvent::Failed));
        }))
    }

    /// The next request to carry out.
    pub fn poll_request(&mut self) -> Option<DiskRequest> {
        self.0.poll_request()
    }

    /// Takes the outcome of a request.
    pub fn handle_completion(&mut self, id: RequestId, result: DiskResult) {
        self.0.handle_completion(id, result);
    }

    /// The next thing found.
    pub fn poll_event(&mut self) -> Option<RecoveryEvent> {
        self.0.poll_event()
    }
}

async fn recover(
    io: &Io,
    events: &EventSink<RecoveryEvent>,
    options: Options,
    mode: OpenMode,
) -> Result<RecoveryEvent, JournalError> {
    let directory = Directory::read(io, options.geometry).await?;
    let minimum = budget_bytes_min(options.geometry.segment_bytes);
    if mode != OpenMode::ReadOnly && options.budget_bytes < minimum {
        return Err(JournalError::BudgetTooSmall { budget_bytes: options.budget_bytes, minimum });
    }
    let mut manifest = directory.manifest(&options, mode)?;
    if let Some(corruption) = manifest.segments.iter().find_map(|segment| directory.check_size(segment.file.name())) {
        return Err(corruption.into());
    }
    replay::checkpoint(io, events, &manifest).await?;
    let replayed = replay::log(io, events, &mut manifest).await?;
    let (hard_state, torn_tail) = (replayed.hard_state, replayed.torn_tail);

    // Segments after the end hold at most a torn write. Once unlisted they get new salts, so it can never pass as
    // valid.
    manifest.segments.retain(|segment| {
        let keep = segment.key.kind != SegmentKind::Log || segment.key.id <= replayed.end.segment;
        manifest.spares.extend((!keep).then_some(segment.file));
        keep
    });
    manifest.spares = directory.spares(&manifest);
    manifest.generation += 1;
    manifest.boot = manifest.boot.wrapping_add(1);
    manifest.vouched_frame = replayed.vouched_frame;
    (manifest.term, manifest.vote) = (hard_state.term, hard_state.vote);

    if mode != OpenMode::ReadOnly {
        make_durable(io, &directory, &manifest, &replayed).await?;
    }
    let mut journal = Box::new(Journal::new(options, mode, manifest, replayed));
    allocate_first_segments(io, &mut journal).await?;
    journal.start(io.wait_until_idle().await);
    Ok(RecoveryEvent::Ready { journal, hard_state, torn_tail })
}

/// Fixes on disk what replay decided, so that no later recovery can decide otherwise. It takes no new space.
async fn make_durable(
    io: &Io,
    directory: &Directory,
    manifest: &Manifest,
    replayed: &Replayed,
) -> Result<(), JournalError> {
    // A killed process can leave writes that we have read but that a power cut would still undo: the last frames, a
    // manifest, a new file. The manifest below must not vouch for them, or overwrite the other copy, before a sync.
    let head = manifest.segments.iter().find(|segment| segment.key.id == replayed.end.segment);
    for file in head.map(|head| &head.file).into_iter().chain(&manifest.spares) {
        io.run(DiskOp::Sync { file: file.name() }).await?;
    }
    directory.secure_manifest_files(io).await?;

    // Without this, the next write here could be torn too, and supply just the sectors that the dropped frame lacked.
    if let Some(head) = head.filter(|_| replayed.end.offset < manifest.geometry.segment_bytes) {
        let offset = replayed.end.offset;
        let parts = vec![vec![0; (frame_offset(offset) + BLOCK_BYTES - offset) as usize].into()];
        io.run(DiskOp::Write { file: head.file.name(), offset: offset.into(), parts }).await?;
        // The log could otherwise grow up to one of these, and a later recovery would take it for the next frame.
        for &offset in &replayed.stranded {
            let parts = vec![vec![0; BLOCK_BYTES as usize].into()];
            io.run(DiskOp::Write { file: head.file.name(), offset: offset.into(), parts }).await?;
        }
    }
    directory.write_manifest(io, manifest).await?;
    directory.remove_unfinished(io, manifest).await
}

/// Lets the journal allocate its reserve and its first segments, so that it starts with its true room.
async fn allocate_first_segments(io: &Io, journal: &mut Journal) -> Result<(), JournalError> {
    while let Some(request) = journal.poll_request(0) {
        journal.handle_completion(request.id, io.submit(request.op).outcome().await);
    }
    journal.failure().cloned().map_or(Ok(()), Err)
}
