//! Writes a checkpoint, publishes it, and recycles what it makes needless.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;

use super::background::FRAME_BYTES_MAX;
use super::cold::ColdCounts;
use super::segments::Segments;
use crate::format::frame::{KIND_CHECKPOINT_END, KIND_SLICE};
use crate::format::manifest::{ListedCheckpoint, LogPoint, Manifest};
use crate::format::segment::SegmentKey;
use crate::stream::{Frame, Stream, StreamContext};
use crate::{CheckpointMeta, Entry, SegmentId, SegmentKind};

/// No slice is asked for while this many bytes wait to be written.
const QUEUED_BYTES_MAX: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Checkpoints {
    context: StreamContext,
    published: Published,
    /// What the manifest being written publishes.
    staged: Option<Published>,
    draft: Option<Draft>,
    /// The owner's estimate of the bytes in a checkpoint.
    estimate: u64,
    slice_bytes_largest: u64,
}

#[derive(Debug)]
pub(super) struct Published {
    pub(super) checkpoint: Option<ListedCheckpoint>,
    /// Where replay starts.
    pub(super) start: LogPoint,
    /// The log stream's size at `start`.
    pub(super) log_bytes: u64,
    segment_count: usize,
}

/// The checkpoint in progress.
#[derive(Debug)]
struct Draft {
    stream: Stream,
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

impl Draft {
    fn push(&mut self, kind: u8, data: Bytes) {
        assert!(self.publish.is_none(), "the checkpoint is being published");
        let CheckpointMeta { index, term, .. } = self.meta;
        self.unplaced.push_back(Entry { index, term, kind, version: 0, time: self.slice_count, data });
    }
}

impl Checkpoints {
    pub(super) fn new(manifest: &Manifest, estimate: u64) -> Self {
        let published = Published {
            checkpoint: manifest.checkpoint.clone(),
            start: manifest.start,
            segment_count: manifest.segments_of(SegmentKind::Checkpoint).count(),
            log_bytes: 0,
        };
        let context = StreamContext::of(manifest);
        Self { context, published, staged: None, draft: None, estimate, slice_bytes_largest: FRAME_BYTES_MAX.into() }
    }

    pub(super) fn published(&self) -> &Published {
        &self.published
    }

    /// The checkpoint that the next manifest names.
    pub(super) fn newest(&self) -> &Published {
        self.staged.as_ref().unwrap_or(&self.published)
    }

    pub(super) fn in_progress(&self) -> bool {
        self.draft.is_some()
    }

    /// The highest index that a checkpoint shows to be committed.
    pub(super) fn committed_index(&self) -> u64 {
        match self.draft.as_ref().filter(|draft| draft.publish.is_some()) {
            Some(draft) => draft.meta.index,
            None => self.published.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.meta.index),
        }
    }

    pub(super) fn needs_segment(&self) -> bool {
        self.draft.as_ref().is_some_and(|draft| !draft.unplaced.is_empty())
    }

    pub(super) fn wants_slice(&self) -> bool {
        self.draft.as_ref().is_some_and(|draft| {
            draft.publish.is_none() && draft.unplaced.is_empty() && draft.stream.queued_bytes() < QUEUED_BYTES_MAX
        })
    }

    /// Returns whether the estimate has changed.
    pub(super) fn set_estimate(&mut self, bytes: u64) -> bool {
        std::mem::replace(&mut self.estimate, bytes) != bytes
    }

    /// The files that the checkpoint in progress, or the next, and the one after it may still need.
    pub(super) fn reserve(&self, files_max: usize) -> usize {
        let capacity = u64::from(self.context.geometry.entry_bytes_max());
        // Headers, padding and the closing entry.
        let bytes = self.estimate.saturating_add(self.estimate / 16 + (16 << 10));
        // A slice that does not fit the rest of a segment leaves that rest empty.
        let filled = capacity - self.slice_bytes_largest.min(capacity / 2);
        let each = if bytes <= capacity { 1 } else { bytes.div_ceil(filled).min(files_max as u64) as usize };
        let taken = self.draft.as_ref().map_or(0, |draft| draft.segments.len());
        (2 * each - self.published.segment_count.min(each)).saturating_sub(taken)
    }

    /// Begins a checkpoint whose replay starts at `start`, which is `log_bytes` into the log.
    pub(super) fn begin(&mut self, meta: CheckpointMeta, (start, log_bytes): (LogPoint, u64), cold: ColdCounts) {
        assert!(!self.in_progress(), "a checkpoint is in progress");
        assert!(meta.is_within_limits(), "the membership or the checksums are too long");
        self.draft = Some(Draft {
            stream: Stream::new(self.context, FRAME_BYTES_MAX, 1),
            meta,
            start,
            log_bytes,
            cold_reported: cold.reported,
            slice_count: 0,
            unplaced: VecDeque::new(),
            segments: Vec::new(),
            publish: None,
        });
    }

    pub(super) fn write_slice(&mut self, slice: Bytes) {
        let Some(draft) = &mut self.draft else { return };
        self.slice_bytes_largest = self.slice_bytes_largest.max(slice.len() as u64);
        draft.push(KIND_SLICE, slice);
        draft.slice_count += 1;
    }

    pub(super) fn publish(&mut self, live: BTreeSet<SegmentId>, cold: ColdCounts) {
        let Some(draft) = &mut self.draft else { return };
        draft.push(KIND_CHECKPOINT_END, draft.meta.membership.clone());
        draft.publish = Some(Publish { live, cold_appends: cold.appended });
    }

    /// Whether the checkpoint in progress includes `index` and is not being published yet.
    pub(super) fn can_abandon(&self, index: u64) -> bool {
        self.draft.as_ref().is_some_and(|draft| draft.publish.is_none() && index <= draft.meta.index)
    }

    /// Drops the checkpoint in progress, and returns its index.
    pub(super) fn discard(&mut self, segments: &mut Segments) -> u64 {
        let draft = self.draft.take().expect("a checkpoint is in progress");
        draft.segments.into_iter().for_each(|id| segments.retire(id));
        draft.meta.index
    }

    /// Finds space for as many slices as it can. A checkpoint may take any spare, since it is what frees the others.
    pub(super) fn place_slices(&mut self, segments: &mut Segments) {
        let Some(draft) = &mut self.draft else { return };
        while let Some(entry) = draft.unplaced.front() {
            if !draft.stream.fits(entry.data.len() as u32) {
                let Some(key) = segments.begin_background(SegmentKind::Checkpoint) else { return };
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

    /// The next full frame to write.
    pub(super) fn take_frame(&mut self) -> Option<Frame> {
        self.draft.as_mut().filter(|draft| draft.stream.has_sealed())?.stream.take()
    }

    /// Returns whether the checkpoint is ready to be published, and if so marks what the next manifest drops.
    ///
    /// `durable_frame` is the log's last durable frame. No update of the manifest may be in flight.
    pub(super) fn stage(&mut self, durable_frame: u64, cold: ColdCounts, segments: &mut Segments) -> bool {
        let Some(draft @ Draft { publish: Some(publish), .. }) = &self.draft else { return false };
        // A manifest that came before any of these would point at bytes that a power cut could still take.
        let slices_durable = draft.unplaced.is_empty()
            && draft.stream.head().is_some_and(|head| segments[head].end == draft.stream.end());
        if !(slices_durable && durable_frame + 1 >= draft.start.frame && cold.durable >= publish.cold_appends) {
            return false;
        }
        let kept = |key: SegmentKey| match key.kind {
            SegmentKind::Checkpoint => draft.segments.contains(&key.id),
            SegmentKind::Log | SegmentKind::Cold => publish.live.contains(&key.id),
        };
        segments.mark_leaving(draft.start.segment, kept, draft.cold_reported);
        self.staged = Some(Published {
            checkpoint: Some(ListedCheckpoint { meta: draft.meta.clone(), slice_count: draft.slice_count }),
            start: draft.start,
            segment_count: draft.segments.len(),
            log_bytes: draft.log_bytes,
        });
        true
    }

    /// Both manifests hold their update. Returns the index of the checkpoint that this has published, if any.
    pub(super) fn manifest_updated(&mut self) -> Option<u64> {
        self.published = self.staged.take()?;
        self.draft.take().map(|draft| draft.meta.index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::segments::tests::with_spares;

    #[test]
    fn a_checkpoint_waits_for_its_slices_the_log_and_the_cold_data() {
        let (manifest, mut segments) = with_spares(1);
        let mut checkpoints = Checkpoints::new(&manifest, 0);
        let cold = |durable| ColdCounts { appended: 1, durable, reported: 0 };
        let meta = CheckpointMeta { index: 9, ..CheckpointMeta::default() };
        checkpoints.begin(meta, (LogPoint { frame: 5, ..manifest.start }, 0), cold(0));
        checkpoints.publish(BTreeSet::new(), cold(0));
        checkpoints.place_slices(&mut segments);
        let frame = checkpoints.take_frame().unwrap();
        assert!(!checkpoints.stage(4, cold(1), &mut segments));
        segments.written(frame.header.key.id, frame.end());
        let staged = [(3, 1), (4, 0), (4, 1)].map(|(log, count)| checkpoints.stage(log, cold(count), &mut segments));
        assert_eq!((staged, checkpoints.manifest_updated()), ([false, false, true], Some(9)));
    }
}
