//! The table of segments, and the pool of files that they are stored in.
//!
//! A file is a spare, or holds one segment. A spare is named by no durable manifest as a segment, so anything may be
//! written to it. A segment gives its file back once no durable manifest lists it and no request for it is in flight.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Index;

use crate::format::manifest::{ListedSegment, Manifest, SegmentFile};
use crate::format::segment::SegmentKey;
use crate::{SegmentId, SegmentKind};

/// One segment of log entries or cold data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SegmentInfo {
    /// Its number, as in [`Position::segment`](crate::Position::segment).
    pub id: SegmentId,
    /// [`SegmentKind::Log`] or [`SegmentKind::Cold`].
    pub kind: SegmentKind,
    /// The bytes of it that are durable, headers and padding included.
    pub used_bytes: u32,
    /// Whether recovery replays none of it, given the published checkpoint. True of every cold segment.
    pub before_checkpoint: bool,
    /// Whether appends still go to it. If not, a checkpoint begun now recycles it unless it is live.
    pub open: bool,
}

/// A row of the table. Only [`Segments`] changes one.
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
    /// For cold data: the number of the last cold append that went here, counting from 1.
    cold_appends: u64,
    /// Nothing needs it but the requests in flight.
    retired: bool,
    requests: u32,
}

#[derive(Debug)]
struct Spare {
    file: SegmentFile,
    /// When it was first seen to be surplus.
    idle_since: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Segments {
    table: BTreeMap<SegmentId, Segment>,
    spares: Vec<Spare>,
    /// The log segments that have no file yet, oldest first.
    waiting: VecDeque<SegmentId>,
    /// The segment that follows the log's head, listed in the manifest ahead of time.
    next_log: Option<SegmentId>,
    /// Every slot that has a file, or is getting or losing one.
    slots: BTreeSet<u32>,
    next_id: SegmentId,
    /// How many segments are retired and still hold their file.
    retiring: usize,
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
            next_log: None,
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

    pub(super) fn spares(&self) -> impl ExactSizeIterator<Item = SegmentFile> {
        self.spares.iter().map(|spare| spare.file)
    }

    pub(super) fn file_count(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn next_log(&self) -> Option<SegmentId> {
        self.next_log
    }

    pub(super) fn log_waits_for_file(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether a file will become a spare as soon as its requests complete.
    pub(super) fn is_recycling(&self) -> bool {
        self.retiring > 0
    }

    /// Begins the log's next segment ahead of time.
    pub(super) fn prepare_log(&mut self) {
        self.next_log = Some(self.begin_log());
    }

    /// Returns the prepared log segment, or else begins one, which waits for a file if there is no spare.
    pub(super) fn begin_log(&mut self) -> SegmentId {
        self.next_log.take().unwrap_or_else(|| {
            let id = self.insert(SegmentKind::Log, None).id;
            self.waiting.push_back(id);
            self.serve_waiting();
            id
        })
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

    /// Takes the lowest free slot for a new file.
    pub(super) fn claim_slot(&mut self) -> Option<u32> {
        (0..).find(|slot| self.slots.insert(*slot))
    }

    pub(super) fn release_slot(&mut self, slot: u32) {
        self.slots.remove(&slot);
    }

    /// Notes that the spares are surplus at `now`, and returns since when the oldest of them has been.
    pub(super) fn mark_spares_idle(&mut self, now: u64) -> Option<u64> {
        self.spares.iter_mut().map(|spare| *spare.idle_since.get_or_insert(now)).min()
    }

    /// Takes the spare that has been idle longest, or the least written of those, and returns its slot.
    pub(super) fn take_idle_spare(&mut self) -> Option<u32> {
        let spares = &mut self.spares;
        let at = (0..spares.len()).min_by_key(|at| (spares[*at].idle_since, spares[*at].file.written_bytes))?;
        Some(spares.remove(at).file.slot)
    }

    /// Among equally written spares the log takes the newest, so that a true surplus stays idle and is removed.
    fn serve_waiting(&mut self) {
        while let Some(at) = (0..self.spares.len()).max_by_key(|at| self.spares[*at].file.written_bytes)
            && let Some(id) = self.waiting.pop_front()
        {
            self.row(id).file = Some(self.spares.remove(at).file);
        }
    }

    /// Notes that whole frames are durable up to `end`.
    pub(super) fn written(&mut self, id: SegmentId, end: u32) {
        let segment = self.row(id);
        segment.end = end;
        let file = segment.file.as_mut().expect("it was written to");
        file.written_bytes = file.written_bytes.max(end);
    }

    /// Notes that zeros were written up to `end` in the file of `segment`, or else in the spare at `slot`.
    pub(super) fn zeroed(&mut self, slot: u32, segment: Option<SegmentId>, end: u32) {
        let file = match segment {
            Some(id) => self.row(id).file.as_mut(),
            None => self.spares.iter_mut().map(|spare| &mut spare.file).find(|file| file.slot == slot),
        };
        let file = file.expect("only recovery zeroes spares, and it carries out one request at a time");
        file.written_bytes = file.written_bytes.max(end);
    }

    pub(super) fn note_cold_append(&mut self, id: SegmentId, number: u64) {
        self.row(id).cold_appends = number;
    }

    pub(super) fn mark_listed(&mut self, id: SegmentId) {
        self.row(id).listed = true;
    }

    /// Marks what the manifest drops when it publishes a checkpoint whose replay begins in the segment `start`.
    ///
    /// `kept` has the checkpoint's own segments and the live ones. The checkpoint knows of the first `cold_appends`.
    pub(super) fn mark_leaving(&mut self, start: SegmentId, kept: impl Fn(SegmentKey) -> bool, cold_appends: u64) {
        for segment in self.table.values_mut().filter(|segment| !segment.retired) {
            if segment.key.kind == SegmentKind::Log {
                segment.leaving = segment.key.id < start && !kept(segment.key);
            } else {
                segment.listed = kept(segment.key);
                segment.leaving = !segment.listed && segment.cold_appends <= cold_appends;
            }
        }
    }

    /// Retires the segments that both manifests have now dropped, and returns their number.
    pub(super) fn retire_leaving(&mut self) -> usize {
        let leaving: Vec<_> = self.iter().filter(|segment| segment.leaving).map(|segment| segment.key.id).collect();
        leaving.iter().for_each(|id| self.retire(*id));
        leaving.len()
    }

    /// Keeps the segment's file from being reused until [`Self::release`].
    pub(super) fn hold(&mut self, id: SegmentId) -> SegmentFile {
        self.row(id).requests += 1;
        self[id].file.expect("only a segment with a file is read or written")
    }

    pub(super) fn release(&mut self, id: SegmentId) {
        self.row(id).requests -= 1;
        self.recycle_if_unused(id);
    }

    /// Gives up a segment that no durable manifest lists.
    pub(super) fn retire(&mut self, id: SegmentId) {
        self.row(id).retired = true;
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

    /// Puts the segments and the spare files into the next manifest.
    pub(super) fn list_in(&self, manifest: &mut Manifest) {
        manifest.next_segment = self.next_id;
        manifest.segments = (self.iter())
            .filter(|segment| !segment.leaving && (segment.listed || segment.key.kind == SegmentKind::Log))
            .filter_map(|segment| Some(ListedSegment { key: segment.key, file: segment.file?, end: segment.end }))
            .collect();
        let leaving = self.iter().filter(|segment| segment.leaving).filter_map(|segment| segment.file);
        manifest.spares = self.spares().chain(leaving).collect();
    }

    fn row(&mut self, id: SegmentId) -> &mut Segment {
        self.table.get_mut(&id).expect("the segment exists")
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

/// A one-to-one scramble of 64 bits (the finaliser of SplitMix64).
fn mix(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::format::{Geometry, Identity};

    /// An empty journal's manifest, with segments of 1 MiB, and its table.
    pub(in crate::journal) fn with_spares(count: u32) -> (Manifest, Segments) {
        let mut manifest = Manifest::empty(Identity { incarnation: 1, partition: 0 }, Geometry::new(1 << 20).unwrap());
        manifest.spares.extend((0..count).map(|slot| SegmentFile { slot, written_bytes: 0 }));
        let segments = Segments::new(&manifest, 7);
        (manifest, segments)
    }

    #[test]
    fn a_retired_file_goes_to_the_waiting_log_only_after_its_last_request() {
        let (_, mut segments) = with_spares(1);
        let (old, new) = (segments.begin_log(), segments.begin_log());
        let file = segments.hold(old);
        segments.mark_leaving(new, |_| false, 0);
        assert_eq!(segments.retire_leaving(), 1);
        assert!(segments.is_recycling() && segments.log_waits_for_file());
        segments.release(old);
        assert_eq!(segments[new].file, Some(file));
    }
}
