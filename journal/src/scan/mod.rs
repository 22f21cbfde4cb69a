//! Reads a stopped partition's directory from end to end, goes on past damage, and writes nothing.

mod plan;
mod walk;

use std::fmt;
use std::ops::Range;

use bytes::Bytes;

use self::walk::Walk;
use crate::format::{Geometry, Identity};
use crate::recovery::directory::Directory;
use crate::task::{DiskTask, EventSink, Io};
use crate::{
    CheckpointMeta, DiskRequest, DiskResult, Entry, Fault, FileName, JournalError, Location, MemberFile, Position,
    RequestId, SegmentId, SegmentKind,
};

/// What a scan finds. Segments come in order of number, each followed by its contents in the order written.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScanEvent {
    /// A valid manifest was found, so only the segments that it lists are read.
    ///
    /// Without this event every segment file is read. Those include recycled segments, whose entries had been
    /// confirmed or moved, and checkpoints that were replaced or never published.
    Manifest {
        /// The published checkpoint.
        checkpoint: Option<CheckpointMeta>,
        /// The term when the manifest was written. Entries may have a later one.
        term: u64,
    },
    /// One copy of the manifest is bad and the other is valid. A power cut can cause this, and the next start repairs
    /// it.
    BadManifestCopy(JournalError),
    /// The events that follow come from this segment.
    Segment {
        /// Its number.
        id: SegmentId,
        /// What it holds.
        kind: SegmentKind,
        /// Its file.
        file: FileName,
    },
    /// An intact log entry, from before or after the checkpoint. A later one with the same or a lower index supersedes
    /// it.
    Entry {
        /// The entry.
        entry: Entry,
        /// The position of its data.
        position: Position,
    },
    /// The intact bytes of one cold append.
    Cold {
        /// The bytes.
        data: Bytes,
        /// Their position.
        position: Position,
    },
    /// An intact slice of a checkpoint.
    Slice {
        /// The checkpoint's index.
        index: u64,
        /// Counts the checkpoint's slices from 0.
        number: u64,
        /// The slice.
        data: Bytes,
        /// Its position.
        position: Position,
    },
    /// The end of a checkpoint, which is whole if all of its slices came before.
    CheckpointEnd {
        /// As given when it began.
        meta: CheckpointMeta,
        /// How many slices it has.
        slice_count: u64,
    },
    /// Bytes that were once durable and are now damaged.
    Damage(Damage),
    /// Part of a last write that was never shown to be durable. This is not damage, and none of it is yielded.
    TornTail(Location),
    /// The end. No request is in flight.
    Finished {
        /// The frames that are wholly intact.
        frames: u64,
        /// The [`ScanEvent::Damage`] events. The directory is sound if this is 0.
        damaged_ranges: u64,
    },
    /// The end: the directory cannot be listed, or is another member's, or a later release wrote it.
    Failed(JournalError),
}

/// One damaged range of a file. Blocks that the disk cannot read count as damaged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Damage {
    /// The file.
    pub file: FileName,
    /// The offsets, from the first damaged header or entry to the next intact one.
    pub range: Range<u64>,
    /// What is wrong at its start.
    pub fault: Fault,
    /// The segment in the file, unless the file is a manifest.
    pub segment: Option<SegmentId>,
    /// The log entries that are gone, if any are.
    pub lost: Option<LostEntries>,
}

/// The log indexes that are missing between the intact entries around some damage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LostEntries {
    /// The first of them, unless nothing intact comes before.
    pub first: Option<u64>,
    /// The last of them, unless nothing intact comes after.
    pub last: Option<u64>,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from offset {} to {}: {}", self.file, self.range.start, self.range.end, self.fault)?;
        match self.lost.map(|lost| (lost.first, lost.last)) {
            None => Ok(()),
            Some((Some(first), Some(last))) if first == last => write!(f, "; log entry {first} is lost"),
            Some((Some(first), Some(last))) => write!(f, "; log entries {first} to {last} are lost"),
            Some((Some(first), None)) => write!(f, "; any log entries from {first} on are lost"),
            Some((None, Some(last))) => write!(f, "; its log entries, up to {last}, are lost"),
            Some((None, None)) => write!(f, "; its log entries are lost"),
        }
    }
}

/// An offline pass over one partition's directory. It is driven like a [`Recovery`](crate::Recovery), until
/// [`ScanEvent::Finished`] or [`ScanEvent::Failed`].
#[derive(Debug)]
pub struct Scan(DiskTask<ScanEvent>);

impl Scan {
    /// Checks every frame of every segment, and yields no entries, cold data or slices.
    ///
    /// # Panics
    /// If the member's segment size is not valid.
    pub fn verify(member: &MemberFile, partition: u32) -> Self {
        Self::start(member, partition, false)
    }

    /// Like [`Self::verify`], and yields everything that is intact, even inside a damaged frame.
    ///
    /// # Panics
    /// If the member's segment size is not valid.
    pub fn salvage(member: &MemberFile, partition: u32) -> Self {
        Self::start(member, partition, true)
    }

    fn start(member: &MemberFile, partition: u32, yields_data: bool) -> Self {
        let identity = Identity { incarnation: member.incarnation, partition };
        let geometry = Geometry::new(member.segment_bytes).expect("a valid segment size");
        Self(DiskTask::start(move |io, events| async move {
            let outcome = scan(&io, &events, identity, geometry, yields_data).await;
            io.wait_until_idle().await;
            events.emit(outcome.unwrap_or_else(ScanEvent::Failed));
        }))
    }

    /// The next request to carry out: a listing or a read.
    pub fn poll_request(&mut self) -> Option<DiskRequest> {
        self.0.poll_request()
    }

    /// Takes the outcome of a request.
    pub fn handle_completion(&mut self, id: RequestId, result: DiskResult) {
        self.0.handle_completion(id, result);
    }

    /// The next thing found.
    pub fn poll_event(&mut self) -> Option<ScanEvent> {
        self.0.poll_event()
    }
}

async fn scan(
    io: &Io,
    events: &EventSink<ScanEvent>,
    identity: Identity,
    geometry: Geometry,
    yields_data: bool,
) -> Result<ScanEvent, JournalError> {
    let directory = Directory::read(io, geometry).await?;
    directory.check_ours(identity)?;
    let mut walk = Walk::new(events, yields_data);
    let plans = if let [(_, other), (_, Ok(manifest))] = &directory.copies {
        let checkpoint = manifest.checkpoint.as_ref().map(|listed| listed.meta.clone());
        events.emit(ScanEvent::Manifest { checkpoint, term: manifest.term });
        if let Err(error) = other {
            events.emit(ScanEvent::BadManifestCopy(error.clone()));
        }
        plan::from_manifest(io, manifest).await?
    } else {
        for (file, _) in directory.copies.iter().rev() {
            let fault = directory.check_size(*file).map_or(Fault::Manifest, |corruption| corruption.fault);
            walk.report(Damage {
                file: *file,
                range: 0..geometry.manifest_bytes().into(),
                fault,
                segment: None,
                lost: None,
            });
        }
        plan::from_files(io, &directory, identity, geometry).await?
    };
    for plan in &plans {
        walk.segment(io, geometry, plan, directory.check_size(plan.file)).await?;
    }
    Ok(walk.finish())
}
