//! Keeps the two copies of the manifest up to date.
//!
//! The copies are overwritten in place, one after the other, so one is always whole and no update needs free space.
//! Nothing relies on an update until both hold it. Recovery can therefore trust either copy when the other is bad.

use bytes::Bytes;

use super::Journal;
use crate::format::manifest::Manifest;
use crate::{DiskOp, FileName, SegmentId, SegmentKind};

#[derive(Debug)]
pub(super) struct ManifestWriter {
    generation: u64,
    stale: bool,
    update: Option<Update>,
}

#[derive(Debug)]
struct Update {
    bytes: Bytes,
    copy: FileName,
    in_flight: bool,
    /// The log segments that it lists for the first time.
    introduces: Vec<SegmentId>,
    publishes: bool,
}

impl ManifestWriter {
    pub(super) fn new(generation: u64) -> Self {
        Self { generation, stale: false, update: None }
    }

    pub(super) fn request_update(&mut self) {
        self.stale = true;
    }
}

impl Journal {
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
        };
        let logs = manifest.segments_of(SegmentKind::Log).map(|listed| listed.key.id);
        let introduces = logs.filter(|id| !self.segments[*id].listed).collect();
        self.manifest.update = Some(Update {
            bytes: manifest.encode(),
            copy: FileName::ManifestA,
            in_flight: false,
            introduces,
            publishes,
        });
    }

    pub(super) fn manifest_written(&mut self) {
        let update = self.manifest.update.take().expect("an update was in flight");
        if update.copy == FileName::ManifestA {
            self.manifest.update = Some(Update { copy: FileName::ManifestB, in_flight: false, ..update });
            return;
        }
        for id in update.introduces {
            self.segments[id].listed = true;
        }
        if update.publishes {
            self.checkpoint_published();
        }
    }
}
