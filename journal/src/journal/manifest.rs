//! Keeps the two copies of the manifest up to date.
//!
//! The copies are overwritten in place, one after the other, so one is always whole and no update needs free space.
//! Nothing relies on an update until both hold it. Recovery can therefore trust either copy when the other is bad.

use bytes::Bytes;

use super::{Journal, Phase};
use crate::format::manifest::{Manifest, NOTES_BYTES_MAX};
use crate::{DiskOp, FileName, SegmentId, SegmentKind};

#[derive(Debug)]
pub(super) struct ManifestWriter {
    generation: u64,
    stale: bool,
    update: Option<Update>,
    /// The notes for the next update, and those that both copies hold.
    notes: Bytes,
    durable_notes: Bytes,
}

#[derive(Debug)]
struct Update {
    bytes: Bytes,
    copy: FileName,
    in_flight: bool,
    /// The log segments that it lists for the first time.
    introduces: Vec<SegmentId>,
    publishes: bool,
    notes: Bytes,
}

impl ManifestWriter {
    pub(super) fn new(manifest: &Manifest) -> Self {
        let (notes, durable_notes) = (manifest.notes.clone(), manifest.notes.clone());
        Self { generation: manifest.generation, stale: false, update: None, notes, durable_notes }
    }

    pub(super) fn request_update(&mut self) {
        self.stale = true;
    }
}

impl Journal {
    /// Replaces the notes: a few opaque bytes that belong to this directory and not to its log, so that they outlast
    /// any checkpoint or snapshot. They go with the manifest's next update, which is at the close at the latest.
    ///
    /// # Panics
    /// If they exceed [`NOTES_BYTES_MAX`].
    pub fn set_notes(&mut self, notes: Bytes) {
        assert!(notes.len() <= NOTES_BYTES_MAX, "the notes are too long");
        self.manifest.notes = notes;
    }

    /// Updates the manifest now, unless the notes are durable already or the journal is closing.
    pub fn write_notes(&mut self) {
        if self.phase == Phase::Running && self.manifest.notes != self.manifest.durable_notes {
            self.manifest.request_update();
            self.wake();
        }
    }

    /// The notes that a recovery is sure to find, unless it finds later ones.
    pub fn durable_notes(&self) -> &Bytes {
        &self.manifest.durable_notes
    }

    pub(super) fn poll_manifest(&mut self) -> Option<DiskOp> {
        if self.manifest.update.is_none() {
            let publishes = self.stage_checkpoint();
            if publishes || self.manifest.stale || self.log_waits_for_listing() {
                self.begin_update(publishes);
            }
        }
        let update = self.manifest.update.as_mut().filter(|update| !update.in_flight)?;
        update.in_flight = true;
        Some(DiskOp::Write { file: update.copy, offset: 0, parts: vec![update.bytes.clone()] })
    }

    /// True once a segment that had to wait for its file has one.
    fn log_waits_for_listing(&self) -> bool {
        let id = self.log.stream.peek().map_or(self.log.head(), |frame| frame.header.key.id);
        !self.segments[id].listed && self.segments[id].file.is_some()
    }

    fn begin_update(&mut self, publishes: bool) {
        self.manifest.generation += 1;
        self.manifest.stale = false;
        let published = self.checkpoints.staged.as_ref().unwrap_or(&self.checkpoints.published);
        let leaving = self.segments.iter().filter(|segment| segment.leaving).filter_map(|segment| segment.file);
        let manifest = Manifest {
            identity: self.context.identity,
            geometry: self.context.geometry,
            generation: self.manifest.generation,
            boot: self.context.boot,
            next_segment: self.segments.next_id,
            term: self.log.durable.hard_state.term,
            vote: self.log.durable.hard_state.vote,
            vouched_frame: self.log.vouched_frame,
            start: published.start,
            checkpoint: published.checkpoint.clone(),
            segments: self.segments.listing(),
            spares: self.segments.spares.iter().map(|spare| spare.file).chain(leaving).collect(),
            notes: self.manifest.notes.clone(),
        };
        let logs = manifest.segments_of(SegmentKind::Log).map(|listed| listed.key.id);
        let introduces = logs.filter(|id| !self.segments[*id].listed).collect();
        self.manifest.update = Some(Update {
            bytes: manifest.encode(),
            copy: FileName::ManifestA,
            in_flight: false,
            introduces,
            publishes,
            notes: manifest.notes,
        });
    }

    pub(super) fn manifest_written(&mut self) {
        let update = self.manifest.update.take().expect("an update was in flight");
        if update.copy == FileName::ManifestA {
            self.manifest.update = Some(Update { copy: FileName::ManifestB, in_flight: false, ..update });
            return;
        }
        self.manifest.durable_notes = update.notes;
        for id in update.introduces {
            self.segments[id].listed = true;
        }
        if update.publishes {
            self.checkpoint_published();
        }
    }
}
