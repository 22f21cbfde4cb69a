//! Keeps the two copies of the manifest up to date.
//!
//! The copies are overwritten in place, one after the other, so one is always whole and no update needs free space.
//! Nothing relies on an update until both hold it. Recovery can therefore trust either copy when the other is bad.

use bytes::Bytes;

use super::segments::Segments;
use crate::format::manifest::Manifest;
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

    pub(super) fn is_stale(&self) -> bool {
        self.stale
    }

    pub(super) fn is_updating(&self) -> bool {
        self.update.is_some()
    }

    pub(super) fn set_notes(&mut self, notes: Bytes) {
        self.notes = notes;
    }

    pub(super) fn has_new_notes(&self) -> bool {
        self.notes != self.durable_notes
    }

    pub(super) fn durable_notes(&self) -> &Bytes {
        &self.durable_notes
    }

    /// Starts an update to `manifest`, after adding the next generation, the notes and the segments to it.
    pub(super) fn begin_update(&mut self, mut manifest: Manifest, segments: &Segments) {
        self.generation += 1;
        self.stale = false;
        (manifest.generation, manifest.notes) = (self.generation, self.notes.clone());
        segments.list_in(&mut manifest);
        let logs = manifest.segments_of(SegmentKind::Log).map(|listed| listed.key.id);
        let introduces = logs.filter(|id| !segments[*id].listed).collect();
        let (bytes, notes) = (manifest.encode(), manifest.notes);
        self.update = Some(Update { bytes, copy: FileName::ManifestA, in_flight: false, introduces, notes });
    }

    pub(super) fn poll(&mut self) -> Option<DiskOp> {
        let update = self.update.as_mut().filter(|update| !update.in_flight)?;
        update.in_flight = true;
        Some(DiskOp::Write { file: update.copy, offset: 0, parts: vec![update.bytes.clone()] })
    }

    /// Takes the completion of a write, and returns whether both copies now hold the update.
    pub(super) fn complete(&mut self, segments: &mut Segments) -> bool {
        let update = self.update.take().expect("an update was in flight");
        if update.copy == FileName::ManifestA {
            self.update = Some(Update { copy: FileName::ManifestB, in_flight: false, ..update });
            return false;
        }
        self.durable_notes = update.notes;
        update.introduces.into_iter().for_each(|id| segments.mark_listed(id));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::segments::tests::with_spares;

    #[test]
    fn an_update_counts_only_once_both_copies_hold_it() {
        let (manifest, mut segments) = with_spares(1);
        let (mut writer, segment) = (ManifestWriter::new(&manifest), segments.begin_log());
        writer.set_notes("notes".into());
        writer.begin_update(manifest, &segments);
        for (copy, done) in [(FileName::ManifestA, false), (FileName::ManifestB, true)] {
            assert!(writer.poll().unwrap().file() == Some(copy) && writer.poll().is_none());
            assert_eq!([writer.complete(&mut segments), segments[segment].listed, !writer.has_new_notes()], [done; 3]);
        }
    }
}
