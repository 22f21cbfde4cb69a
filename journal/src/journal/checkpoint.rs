//! Writes a checkpoint, publishes it, and recycles what it makes needless.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;

use super::background::FRAME_BYTES_MAX;
use super::{Event, Journal};
use crate::format::frame::{KIND_CHECKPOINT_END, KIND_SLICE};
use crate::format::manifest::{ListedCheckpoint, LogPoint, Manifest};
use crate::stream::Stream;
use crate::{CheckpointMeta, Entry, SegmentId, SegmentKind};

/// No slice is asked for while this many bytes wait to be written.
const QUEUED_BYTES_MAX: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Checkpoints {
    pub(super) published: Published,
    /// What the manifest being written publishes.
    pub(super) staged: Option<Published>,
    pub(super) draft: Option<Draft>,
    pub(super) estimate: u64,
    pub(super) slice_bytes_largest: u64,
}

#[derive(Debug)]
pub(super) struct Published {
    pub(super) checkpoint: Option<ListedCheckpoint>,
    pub(super) start: LogPoint,
    pub(super) segment_count: usize,
    /// The log stream's size at `start`.
    log_bytes: u64,
}

#[derive(Debug)]
pub(super) struct Draft {
    pub(super) stream: Stream,
    meta: CheckpointMeta,
    start: LogPoint,
    log_bytes: u64,
    /// The cold appends that the owner had been told were durable. The checkpoint cannot know of later ones.
    cold_reported: u64,
    slice_count: u64,
    /// Entries that have no place in a segment yet.
    unplaced: VecDeque<Entry>,
    segments: Vec<SegmentId>,
    publish: Option<Publish>,
}

#[derive(Debug)]
struct Publish {
    live: BTreeSet<SegmentId>,
    cold_appends: u64,
}

impl Checkpoints {
    pub(super) fn new(manifest: &Manifest, estimate: u64) -> Self {
        let published = Published {
            checkpoint: manifest.checkpoint.clone(),
            start: manifest.start,
            segment_count: manifest.segments_of(SegmentKind::Checkpoint).count(),
            log_bytes: 0,
        };
        Self { published, staged: None, draft: None, estimate, slice_bytes_largest: FRAME_BYTES_MAX.into() }
    }

    /// The highest index that a checkpoint shows to be committed.
    pub(super) fn committed_index(&self) -> u64 {
        match self.draft.as_ref().filter(|draft| draft.publish.is_some()) {
            Some(draft) => draft.meta.index,
            None => self.published.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.meta.index),
        }
    }

    pub(super) fn draft_segment_count(&self) -> usize {
        self.draft.as_ref().map_or(0, |draft| draft.segments.len())
    }

    pub(super) fn needs_segment(&self) -> bool {
        self.draft.as_ref().is_some_and(|draft| !draft.unplaced.is_empty())
    }
}

impl Draft {
    fn push(&mut self, kind: u8, data: Bytes) {
        let CheckpointMeta { index, term, .. } = self.meta;
        self.unplaced.push_back(Entry { index, term, kind, version: 0, time: self.slice_count, data });
    }
}

impl Journal {
    /// Begins a checkpoint of the state after the last entry appended. Replay will start after that entry.
    ///
    /// # Panics
    /// If a checkpoint is in progress, `meta.index` is not [`Self::last_index`], or a field of `meta` is too long.
    pub fn begin_checkpoint(&mut self, meta: CheckpointMeta) {
        assert!(meta.index == self.last_index(), "a checkpoint must begin at the last entry");
        self.begin_draft(meta);
    }

    /// Begins a checkpoint that takes the place of the whole log, whatever that holds.
    ///
    /// The log takes no entry or hard state afterwards. However this ends, close the journal and recover it.
    ///
    /// # Panics
    /// If a checkpoint is in progress, or a field of `meta` is too long.
    pub fn begin_snapshot(&mut self, meta: CheckpointMeta) {
        self.begin_draft(meta);
        self.log.is_ended = true;
    }

    fn begin_draft(&mut self, meta: CheckpointMeta) {
        self.assert_writable();
        assert!(!self.checkpoint_in_progress(), "a checkpoint is in progress");
        assert!(meta.is_within_limits(), "the membership or the lineage is too long");
        self.log.stream.seal();
        let log = &self.log.stream;
        self.checkpoints.draft = Some(Draft {
            stream: Stream::new(self.context, FRAME_BYTES_MAX),
            meta,
            start: LogPoint { segment: self.log.head(), offset: log.end(), frame: log.last_frame() + 1 },
            log_bytes: log.sealed_bytes(),
            cold_reported: self.cold.reported,
            slice_count: 0,
            unplaced: VecDeque::new(),
            segments: Vec::new(),
            publish: None,
        });
    }

    /// Whether a checkpoint has been begun, and is neither durable nor abandoned.
    pub fn checkpoint_in_progress(&self) -> bool {
        self.checkpoints.draft.is_some()
    }

    /// The checkpoint that a recovery would start from.
    pub fn published_checkpoint(&self) -> Option<&CheckpointMeta> {
        self.checkpoints.published.checkpoint.as_ref().map(|checkpoint| &checkpoint.meta)
    }

    /// The space that the log takes after the published checkpoint, which is what a recovery would read.
    pub fn log_bytes_since_checkpoint(&self) -> u64 {
        self.log.stream.sealed_bytes() - self.checkpoints.published.log_bytes
    }

    /// Whether to write another slice now. Heeding it keeps about 1 MiB of a checkpoint in memory.
    pub fn wants_slice(&self) -> bool {
        self.checkpoints.draft.as_ref().is_some_and(|draft| {
            draft.publish.is_none() && draft.unplaced.is_empty() && draft.stream.queued_bytes() < QUEUED_BYTES_MAX
        })
    }

    /// Adds a slice to the checkpoint; 256 KiB or less packs best. It is ignored if the checkpoint has failed.
    ///
    /// # Panics
    /// After [`Self::publish`], or if the slice exceeds [`Self::entry_bytes_max`].
    pub fn write_slice(&mut self, slice: Bytes) {
        self.assert_writable();
        assert!(slice.len() <= self.entry_bytes_max(), "the slice does not fit a segment");
        let Some(draft) = &mut self.checkpoints.draft else { return };
        assert!(draft.publish.is_none(), "the checkpoint is being published");
        self.checkpoints.slice_bytes_largest = self.checkpoints.slice_bytes_largest.max(slice.len() as u64);
        draft.push(KIND_SLICE, slice);
        draft.slice_count += 1;
    }

    /// Ends the checkpoint, whose index must be committed. It is ignored if the checkpoint has failed.
    ///
    /// `live` names every segment that a position in the checkpoint lies in, and any other that will still be read.
    /// Once the slices, that index and all cold data so far are durable, the manifest is updated and
    /// [`Event::CheckpointPublished`] follows. Then the other cold segments, and the other log segments before the
    /// checkpoint, are recycled. Cold data whose [`Event::ColdDurable`] had not been taken when the checkpoint began is
    /// kept without being named.
    ///
    /// # Panics
    /// If it is called twice for one checkpoint.
    pub fn publish(&mut self, live: impl IntoIterator<Item = SegmentId>) {
        self.assert_writable();
        let Some(draft) = &mut self.checkpoints.draft else { return };
        assert!(draft.publish.is_none(), "the checkpoint is being published");
        draft.push(KIND_CHECKPOINT_END, draft.meta.membership.clone());
        draft.publish = Some(Publish { live: live.into_iter().collect(), cold_appends: self.cold.appended });
    }

    /// Gives up the checkpoint in progress and frees its space. After [`Self::publish`] it does nothing.
    pub fn abandon(&mut self) {
        self.abandon_from(0);
    }

    /// Abandons the checkpoint in progress if it includes `index`.
    pub(super) fn abandon_from(&mut self, index: u64) {
        if self.checkpoints.draft.as_ref().is_some_and(|draft| draft.publish.is_none() && index <= draft.meta.index) {
            self.discard_draft();
            self.wake();
        }
    }

    fn discard_draft(&mut self) {
        let draft = self.checkpoints.draft.take().expect("a checkpoint is in progress");
        self.cancel_checkpoint_write();
        draft.segments.into_iter().for_each(|id| self.segments.retire(id));
    }

    /// Finds space for the slices. A checkpoint may take any spare, since it is what frees the others.
    pub(super) fn place_slices(&mut self) {
        let Some(draft) = &mut self.checkpoints.draft else { return };
        while let Some(entry) = draft.unplaced.front() {
            if !draft.stream.fits(entry.data.len() as u32) {
                let Some(key) = self.segments.begin_background(SegmentKind::Checkpoint) else {
                    let index = draft.meta.index;
                    if self.files_obtainable() == 0 && self.segments.retiring == 0 {
                        self.discard_draft();
                        self.events.push_back(Event::CheckpointFailed { index });
                    }
                    return;
                };
                draft.stream.switch(Some(key));
                draft.segments.push(key.id);
            }
            draft.stream.push(entry);
            draft.stream.seal_if_full();
            draft.unplaced.pop_front();
        }
        if draft.publish.is_some() {
            draft.stream.seal();
        }
    }

    /// Decides what the next manifest keeps, if the checkpoint is ready to be published. No update may be in flight.
    pub(super) fn stage_checkpoint(&mut self) -> bool {
        let Some(draft @ Draft { publish: Some(publish), .. }) = &self.checkpoints.draft else { return false };
        // A manifest that came before any of these would point at bytes that a power cut could still take.
        let slices_durable = draft.unplaced.is_empty()
            && draft.stream.head().is_some_and(|head| self.segments[head].end == draft.stream.end());
        let log_durable = self.log.durable.mark.0 + 1 >= draft.start.frame;
        if !(slices_durable && log_durable && self.cold.durable >= publish.cold_appends) {
            return false;
        }
        for segment in self.segments.iter_mut() {
            let id = segment.key.id;
            match segment.key.kind {
                SegmentKind::Log => segment.leaving = id < draft.start.segment && !publish.live.contains(&id),
                SegmentKind::Checkpoint => {
                    segment.listed = draft.segments.contains(&id);
                    segment.leaving = !segment.listed;
                }
                SegmentKind::Cold => {
                    segment.listed = publish.live.contains(&id);
                    segment.leaving = !segment.listed && segment.cold_appends <= draft.cold_reported;
                    if segment.leaving && self.cold.stream.head() == Some(id) {
                        self.cold.stream.switch(None);
                    }
                }
            }
        }
        self.checkpoints.staged = Some(Published {
            checkpoint: Some(ListedCheckpoint { meta: draft.meta.clone(), slice_count: draft.slice_count }),
            start: draft.start,
            segment_count: draft.segments.len(),
            log_bytes: draft.log_bytes,
        });
        true
    }

    /// Both manifests hold the checkpoint. Until now a recovery could have needed the segments that it drops.
    pub(super) fn checkpoint_published(&mut self) {
        let draft = self.checkpoints.draft.take().expect("a checkpoint was staged");
        self.checkpoints.published = self.checkpoints.staged.take().expect("a checkpoint was staged");
        let leaving: Vec<_> = self.segments.iter().filter(|it| it.leaving).map(|segment| segment.key.id).collect();
        self.counters.segments_recycled += leaving.len() as u64;
        self.counters.checkpoints += 1;
        leaving.into_iter().for_each(|id| self.segments.retire(id));
        self.cold.began_segment = false;
        self.events.push_back(Event::CheckpointPublished { index: draft.meta.index });
    }
}
