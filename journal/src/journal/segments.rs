//! The table of segments, and the pool of files that they are stored in.
//!
//! A file is a spare, or holds one segment. A spare is named by no durable manifest as a segment, so anything may be
//! written to it. A segment gives its file back once no durable manifest lists it and no request for it is in flight.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Index, IndexMut};

use super::Journal;
use crate::format::manifest::{ListedSegment, Manifest, SegmentFile};
use crate::format::segment::SegmentKey;
use crate::{Location, Position, SegmentId, SegmentKind};

/// One segment of log entries or cold data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SegmentInfo {
    /// Its number, as in [`Position::segment`].
    pub id: SegmentId,
    /// [`SegmentKind::Log`] or [`SegmentKind::Cold`].
    pub kind: SegmentKind,
    /// The bytes of it that are durable, headers and padding included.
    pub used_bytes: u32,
    /// Whether recovery replays none of it, given the published checkpoint. True of every cold segment.
    pub before_checkpoint: bool,
    /// Whether it is closed to appends, so that a checkpoint begun now recycles it unless it is live.
    pub before_head: bool,
    /// Whether appends still go to it.
    pub open: bool,
}

#[derive(Debug)]
pub(super) struct Segment {
    pub(super) key: SegmentKey,
    /// `None` for a log segment that waits for a file.
    pub(super) file: Option<SegmentFile>,
    /// Whole frames are durable up to here.
    pub(super) end: u32,
    /// For the log: both manifests list it. For other kinds: the next manifest will.
    pub(super) listed: bool,
    /// The manifest being written drops it.
    pub(super) leaving: bool,
    /// For cold data: the number of cold appends there had been, with the last one here.
    pub(super) cold_appends: u64,
    /// Nothing needs it but the requests in flight.
    retired: bool,
    requests: u32,
}

#[derive(Debug)]
pub(super) struct Spare {
    pub(super) file: SegmentFile,
    /// When it was first seen to be surplus.
    pub(super) idle_since: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Segments {
    table: BTreeMap<SegmentId, Segment>,
    pub(super) spares: Vec<Spare>,
    /// The log segments that have no file yet, oldest first.
    pub(super) waiting: VecDeque<SegmentId>,
    /// Every slot that has a file, or is getting or losing one.
    pub(super) slots: BTreeSet<u32>,
    pub(super) next_id: SegmentId,
    /// How many segments are retired and still hold their file.
    pub(super) retiring: usize,
    seed: u64,
}

impl Segments {
    pub(super) fn new(manifest: &Manifest, seed: u64) -> Self {
        let listed = manifest.segments.iter().map(|listed| {
            let segment = Segment { end: listed.end, listed: true, ..Segment::new(listed.key, Some(listed.file)) };
            (listed.key.id, segment)
        });
        let files = manifest.segments.iter().map(|listed| &listed.file).chain(&manifest.spares);
        Self {
            table: listed.collect(),
            spares: manifest.spares.iter().map(|file| Spare { file: *file, idle_since: None }).collect(),
            waiting: VecDeque::new(),
            slots: files.map(|file| file.slot).collect(),
            next_id: manifest.next_segment,
            retiring: 0,
            // A crash can make a segment number recur. The boot count keeps its salt apart even if the seed recurs too.
            seed: mix(seed) ^ mix(!u64::from(manifest.boot)),
        }
    }

    /// A segment that has not been retired.
    pub(super) fn get(&self, id: SegmentId) -> Option<&Segment> {
        self.table.get(&id).filter(|segment| !segment.retired)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Segment> {
        self.table.values().filter(|segment| !segment.retired)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Segment> {
        self.table.values_mut().filter(|segment| !segment.retired)
    }

    /// Begins a log segment, which waits for a file if there is no spare.
    pub(super) fn begin_log(&mut self) -> SegmentKey {
        let key = self.insert(SegmentKind::Log, None);
        self.waiting.push_back(key.id);
        self.serve_waiting();
        key
    }

    /// Begins a cold or checkpoint segment in the least written spare, leaving the faster ones to the log.
    pub(super) fn begin_background(&mut self, kind: SegmentKind) -> Option<SegmentKey> {
        let at = (0..self.spares.len()).min_by_key(|at| self.spares[*at].file.written_bytes)?;
        let file = self.spares.remove(at).file;
        Some(self.insert(kind, Some(file)))
    }

    fn insert(&mut self, kind: SegmentKind, file: Option<SegmentFile>) -> SegmentKey {
        let key = SegmentKey { id: self.next_id, kind, salt: mix(self.seed.wrapping_add(self.next_id.0)) };
        self.next_id.0 += 1;
        self.table.insert(key.id, Segment::new(key, file));
        key
    }

    pub(super) fn add_spare(&mut self, file: SegmentFile) {
        self.spares.push(Spare { file, idle_since: None });
        self.serve_waiting();
    }

    /// Among equally written spares the log takes the newest, so that a true surplus stays idle and is removed.
    fn serve_waiting(&mut self) {
        while let Some(at) = (0..self.spares.len()).max_by_key(|at| self.spares[*at].file.written_bytes)
            && let Some(id) = self.waiting.pop_front()
        {
            self[id].file = Some(self.spares.remove(at).file);
        }
    }

    /// Notes that whole frames are durable up to `end`.
    pub(super) fn written(&mut self, id: SegmentId, end: u32) {
        let segment = &mut self[id];
        segment.end = end;
        let file = segment.file.as_mut().expect("it was written to");
        file.written_bytes = file.written_bytes.max(end);
    }

    /// Keeps the segment's file from being reused until [`Self::release`].
    pub(super) fn hold(&mut self, id: SegmentId) -> SegmentFile {
        self[id].requests += 1;
        self[id].file.expect("only a segment with a file is read or written")
    }

    pub(super) fn release(&mut self, id: SegmentId) {
        self[id].requests -= 1;
        self.recycle_if_unused(id);
    }

    /// Gives up a segment that no durable manifest lists.
    pub(super) fn retire(&mut self, id: SegmentId) {
        self[id].retired = true;
        self.retiring += 1;
        self.recycle_if_unused(id);
    }

    fn recycle_if_unused(&mut self, id: SegmentId) {
        if self[id].retired && self[id].requests == 0 {
            let file = self.table.remove(&id).and_then(|segment| segment.file).expect("it was written to");
            self.retiring -= 1;
            self.add_spare(file);
        }
    }

    /// The segments for the next manifest.
    pub(super) fn listing(&self) -> Vec<ListedSegment> {
        self.iter()
            .filter(|segment| !segment.leaving && (segment.listed || segment.key.kind == SegmentKind::Log))
            .filter_map(|segment| Some(ListedSegment { key: segment.key, file: segment.file?, end: segment.end }))
            .collect()
    }
}

impl Segment {
    fn new(key: SegmentKey, file: Option<SegmentFile>) -> Self {
        Self { key, file, end: 0, listed: false, leaving: false, cold_appends: 0, retired: false, requests: 0 }
    }
}

impl Index<SegmentId> for Segments {
    type Output = Segment;

    fn index(&self, id: SegmentId) -> &Segment {
        &self.table[&id]
    }
}

impl IndexMut<SegmentId> for Segments {
    fn index_mut(&mut self, id: SegmentId) -> &mut Segment {
        self.table.get_mut(&id).expect("the segment exists")
    }
}

/// A one-to-one scramble of 64 bits (the finaliser of SplitMix64).
fn mix(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}

impl Journal {
    /// The size of every segment.
    pub fn segment_bytes(&self) -> u32 {
        self.context.geometry.segment_bytes
    }

    /// The segments that hold log entries or cold data, in order of number.
    pub fn segments(&self) -> impl Iterator<Item = SegmentInfo> {
        let holds_data = |key: SegmentKey| key.kind != SegmentKind::Checkpoint && Some(key.id) != self.log.next;
        self.segments.iter().filter(move |segment| holds_data(segment.key)).map(|segment| {
            let SegmentKey { id, kind, .. } = segment.key;
            let open = id == self.log.head() || Some(id) == self.cold.stream.head();
            let before_checkpoint = kind == SegmentKind::Cold || id < self.checkpoints.published.start.segment;
            SegmentInfo { id, kind, used_bytes: segment.end, before_checkpoint, before_head: !open, open }
        })
    }

    /// The file and offset of a position, unless its segment has been recycled or has no file yet.
    pub fn locate(&self, position: Position) -> Option<Location> {
        let file = self.segments.get(position.segment())?.file?;
        Some(Location { file: file.name(), offset: position.offset().into() })
    }
}
