//! Appends to the log, and writes its frames: a few at once, which count as durable in their order.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use super::event::Counters;
use super::segments::Segments;
use super::terms::Terms;
use super::timer::{Phase, Timer};
use crate::format::frame::{FRAME_HEADER_BYTES, frame_offset};
use crate::format::manifest::{LogPoint, Manifest, SegmentFile};
use crate::stream::{Frame, Stream, StreamContext};
use crate::{DiskOp, Entry, HardState, Location, Options, Position, SegmentId};

/// A frame this large already writes at the disk's full rate.
const FRAME_BYTES_MAX: u32 = 1 << 20;
/// With one write at a time, a message waits for half of the write in flight before its own begins. With three, little
/// of that wait is left, if the drive works on them side by side. One that takes them in turn only makes the wait longer,
/// so small frames overlap only where [`Options::overlap_writes`] asks for it.
const FRAMES_IN_FLIGHT_MAX: u32 = 3;
/// A frame that is this large, or full, gains nothing by waiting for more entries, so it may always overlap.
const LARGE_FRAME_BYTES: u32 = 512 << 10;
/// A log whose frames average this much is busy, and its core has better things to do than start more small writes.
pub(super) const BUSY_FRAME_BYTES: u32 = 24 << 10;
/// How long an append waits when nobody calls `write_by`.
const WRITE_DELAY_MAX: u64 = 1_000_000;
/// How long the log is idle before an empty frame is written to vouch for the last one: to prove that it was durable.
const VOUCH_DELAY: u64 = 100_000_000;

/// How much of the log is durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Durable {
    /// The log, as it now stands, is durable up to this entry. An append that supersedes lowers it at once.
    pub index: u64,
    /// That entry's term.
    pub term: u64,
    /// The hard state in the last durable frame.
    pub hard_state: HardState,
    /// Every [write mark](crate::Journal::write_mark) up to this one has been reached.
    pub mark: WriteMark,
    /// When the write that reached it began.
    pub write_began: u64,
}

/// Stands for everything that had been given to the log at some moment. Later marks compare greater or equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriteMark(pub(super) u64);

/// The state of the log at its end, as recovery found it.
pub(crate) struct Replayed {
    /// Where the next frame goes.
    pub(crate) end: LogPoint,
    pub(crate) previous_checksum: Option<u32>,
    pub(crate) hard_state: HardState,
    pub(crate) last_index: u64,
    pub(crate) terms: Terms,
    /// The last frame whose loss would matter: one with entries, or a new term or vote.
    pub(crate) vouched_frame: u64,
    /// The space that the log takes after the checkpoint.
    pub(crate) log_bytes: u64,
    pub(crate) torn_tail: Option<Location>,
    /// Where the headers of frames lie that were written beside a missing one, and are dropped with it.
    pub(crate) stranded: Vec<u32>,
}

impl Replayed {
    /// The state before any frame after the checkpoint has been read.
    pub(crate) fn at_checkpoint(manifest: &Manifest) -> Self {
        let (index, term) = manifest.checkpoint.as_ref().map_or((0, 0), |listed| (listed.meta.index, listed.meta.term));
        Self {
            end: manifest.start,
            previous_checksum: None,
            hard_state: HardState { term: manifest.term, vote: manifest.vote, commit: index },
            last_index: index,
            terms: Terms::new(index, term),
            vouched_frame: manifest.vouched_frame,
            log_bytes: 0,
            torn_tail: None,
            stranded: Vec::new(),
        }
    }
}

/// Where and how fast the log is writing, so that background writes can keep out of its way.
pub(super) struct LogActivity {
    pub(super) head: SegmentId,
    /// Where the next frame would start in the head segment.
    pub(super) end: u32,
    pub(super) last_write_at: Option<u64>,
    pub(super) frame_bytes_mean: u32,
    /// The space that it has taken, from some origin.
    pub(super) total_bytes: u64,
}

/// A frame whose write has begun, without its parts.
#[derive(Debug)]
struct Writing {
    frame: Frame,
    began: u64,
    /// Its own write has completed. It counts as durable once those before it have too.
    is_complete: bool,
}

#[derive(Debug)]
pub(super) struct LogWriter {
    write_interval_min: u64,
    overlaps_small_frames: bool,
    stream: Stream,
    terms: Terms,
    durable: Durable,
    /// The last durable frame whose loss would matter: one with entries, or a new term or vote.
    vouched_frame: u64,
    /// When the last frame write started.
    last_write_at: Option<u64>,
    /// A moving average of the sizes of recent frames.
    frame_bytes_mean: u32,
    /// A snapshot is taking the log's place. A further frame would fit only one of the two that a recovery may find.
    is_ended: bool,
    /// The commit index as given, which may be ahead of the entries.
    commit: u64,
    /// For each supersede that is not durable yet: its frame, and the last index that it kept.
    supersedes: VecDeque<(u64, u64)>,
    /// Oldest first, and the oldest is not complete.
    writing: VecDeque<Writing>,
    write_by: Option<u64>,
    /// Whether nothing on disk proves yet that `vouched_frame` was durable.
    unvouched: bool,
    idle_since: Option<u64>,
    needs_manifest_update: bool,
    segment_waits: u64,
}

impl LogWriter {
    pub(super) fn new(context: StreamContext, options: &Options, replayed: Replayed, segments: &Segments) -> Self {
        let Replayed { end, hard_state, last_index, terms, vouched_frame, .. } = replayed;
        let mut stream = Stream::new(context, FRAME_BYTES_MAX, FRAMES_IN_FLIGHT_MAX);
        (stream.hard_state, stream.last_index) = (hard_state, last_index);
        stream.resume(segments[end.segment].key, end, replayed.previous_checksum.unwrap_or(0), replayed.log_bytes);
        let (term, mark) = (terms.of(last_index), WriteMark(end.frame - 1));
        Self {
            write_interval_min: options.write_interval_min,
            overlaps_small_frames: options.overlap_writes,
            stream,
            durable: Durable { index: last_index, term, hard_state, mark, write_began: 0 },
            terms,
            vouched_frame,
            last_write_at: None,
            frame_bytes_mean: 0,
            is_ended: false,
            commit: hard_state.commit,
            supersedes: VecDeque::new(),
            writing: VecDeque::new(),
            write_by: None,
            unvouched: false,
            idle_since: None,
            needs_manifest_update: false,
            segment_waits: 0,
        }
    }

    /// The frames, for reading their sizes and positions.
    pub(super) fn stream(&self) -> &Stream {
        &self.stream
    }

    pub(super) fn head(&self) -> SegmentId {
        self.stream.head().expect("the log always has a head")
    }

    pub(super) fn durable(&self) -> Durable {
        self.durable
    }

    pub(super) fn vouched_frame(&self) -> u64 {
        self.vouched_frame
    }

    pub(super) fn segment_waits(&self) -> u64 {
        self.segment_waits
    }

    pub(super) fn is_idle(&self) -> bool {
        self.writing.is_empty() && self.stream.peek().is_none()
    }

    pub(super) fn unwritten_bytes(&self) -> u64 {
        self.stream.queued_bytes() + self.writing.iter().map(|it| u64::from(it.frame.header.length)).sum::<u64>()
    }

    pub(super) fn activity(&self) -> LogActivity {
        let Self { last_write_at, frame_bytes_mean, .. } = *self;
        let (end, total_bytes) = (self.stream.end(), self.stream.sealed_bytes());
        LogActivity { head: self.head(), end, last_write_at, frame_bytes_mean, total_bytes }
    }

    /// Whether the manifest must be updated for the log's sake. If so, the caller must begin that update.
    pub(super) fn take_manifest_request(&mut self, segments: &Segments) -> bool {
        // A segment that had to wait for its file can be listed once it has one.
        let next = &segments[self.stream.peek().map_or(self.head(), |frame| frame.header.key.id)];
        mem::take(&mut self.needs_manifest_update) || (!next.listed && next.file.is_some())
    }

    pub(super) fn write_by(&mut self, deadline: u64) {
        self.write_by = Some(self.write_by.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    /// Ends the open frame. Returns where the next one goes, and the space that the log takes up to there.
    pub(super) fn seal(&mut self) -> (LogPoint, u64) {
        self.stream.seal();
        let next = LogPoint { segment: self.head(), offset: self.stream.end(), frame: self.stream.last_frame() + 1 };
        (next, self.stream.sealed_bytes())
    }

    pub(super) fn end_for_snapshot(&mut self) {
        self.is_ended = true;
    }

    pub(super) fn append(&mut self, entry: &Entry, segments: &mut Segments) -> Position {
        assert!(entry.index <= self.stream.last_index + 1, "the entry leaves a gap in the log");
        let supersedes = entry.index <= self.stream.last_index;
        if supersedes {
            self.limit_commit(entry.index - 1);
        }
        self.make_room(entry.data.len() as u32, segments);
        let position = self.stream.push(entry);
        self.stream.last_index = entry.index;
        self.terms.append(entry.index, entry.term);
        self.limit_commit(entry.index);
        if supersedes {
            self.supersedes.push_back((self.stream.last_frame(), entry.index - 1));
            self.durable.index = self.durable.index.min(entry.index - 1);
            self.durable.term = self.terms.of(self.durable.index);
        }
        self.stream.seal_if_full();
        position
    }

    pub(super) fn set_hard_state(&mut self, hard_state: HardState, segments: &mut Segments) {
        let old = self.stream.hard_state;
        if (hard_state.term, hard_state.vote) != (old.term, old.vote) {
            self.write_frame_now(segments);
        }
        self.stream.hard_state = hard_state;
        self.commit = self.commit.max(hard_state.commit);
        self.limit_commit(self.stream.last_index);
    }

    /// A frame must never claim a commit for an entry that is not in the log once that frame is.
    fn limit_commit(&mut self, last_index: u64) {
        self.stream.hard_state.commit = self.commit.min(last_index);
    }

    /// Has the open frame written at once, or an empty one if none is open.
    fn write_frame_now(&mut self, segments: &mut Segments) {
        if !self.stream.has_open() {
            self.make_room(0, segments);
            self.stream.open_frame();
        }
        self.write_by(0);
    }

    fn make_room(&mut self, data_bytes: u32, segments: &mut Segments) {
        assert!(!self.is_ended, "a snapshot has ended the log");
        if self.stream.fits(data_bytes) {
            return;
        }
        let next = segments.begin_log();
        if !segments[next].listed {
            self.segment_waits += 1;
            self.needs_manifest_update = true;
        }
        self.stream.switch(Some(segments[next].key));
    }

    /// Returns whether the log is idle and its last frame now needs a successor, for [`Self::vouch`].
    ///
    /// Until a later frame vouches for a frame, damage to it looks like a torn write, and recovery would drop it.
    pub(super) fn poll_vouch(&mut self, phase: Phase, timer: &mut Timer) -> bool {
        if !self.is_idle() {
            return false;
        }
        self.write_by = None;
        let closing = phase == Phase::Closing;
        let commit_unwritten = self.stream.hard_state != self.durable.hard_state;
        if self.is_ended || !(self.unvouched || (closing && commit_unwritten)) {
            return false;
        }
        let idle_since = *self.idle_since.get_or_insert(timer.now());
        closing || timer.is_due(idle_since.saturating_add(VOUCH_DELAY))
    }

    pub(super) fn vouch(&mut self, has_room: bool, segments: &mut Segments) {
        if has_room || self.stream.fits(0) {
            self.write_frame_now(segments);
        } else if mem::take(&mut self.unvouched) {
            // The manifest can vouch too, and needs no space.
            self.needs_manifest_update = true;
        }
    }

    /// Starts the next frame's write if it is due, and returns its number too. `is_zeroing` tells whether zeros are on
    /// their way to a range.
    pub(super) fn poll(
        &mut self,
        phase: Phase,
        is_zeroing: impl Fn(SegmentFile, &Range<u32>) -> bool,
        segments: &Segments,
        timer: &mut Timer,
    ) -> Option<(DiskOp, u64)> {
        let latest = timer.now().saturating_add(WRITE_DELAY_MAX);
        let frame = self.stream.peek()?;
        let may_overlap = (self.overlaps_small_frames && self.frame_bytes_mean < BUSY_FRAME_BYTES)
            || frame.header.length >= LARGE_FRAME_BYTES
            || self.stream.has_sealed();
        if self.stream.next_awaits()? > self.durable.mark.0 || !(may_overlap || self.writing.is_empty()) {
            // The open frame's delay runs during this wait too.
            if self.stream.has_open() {
                self.write_by(latest);
            }
            return None;
        }
        let (segment, range) = (&segments[frame.header.key.id], frame.offset..frame.end());
        // Recovery looks only in listed segments, and zeros that landed after the frame would erase it.
        let file = segment.file.filter(|file| segment.listed && !is_zeroing(*file, &range))?;
        if !self.stream.has_sealed() {
            self.write_by(latest);
            let allowed = self.last_write_at.map(|at| at.saturating_add(self.write_interval_min));
            if phase != Phase::Closing && !timer.is_due(self.write_by.max(allowed).unwrap_or(0)) {
                return None;
            }
        }
        let mut frame = self.stream.take()?;
        if !self.stream.has_open() {
            self.write_by = None;
        }
        let op = DiskOp::Write { file: file.name(), offset: frame.offset.into(), parts: mem::take(&mut frame.parts) };
        let number = frame.header.number;
        self.writing.push_back(Writing { frame, began: timer.now(), is_complete: false });
        self.last_write_at = Some(timer.now());
        Some((op, number))
    }

    /// The write of the frame `number` has completed.
    pub(super) fn complete(&mut self, number: u64, phase: Phase, segments: &mut Segments, counters: &mut Counters) {
        self.writing[(number - self.durable.mark.0 - 1) as usize].is_complete = true;
        while let Some(written) = self.writing.pop_front_if(|oldest| oldest.is_complete) {
            self.advance(written, phase, segments, counters);
        }
    }

    fn advance(&mut self, written: Writing, phase: Phase, segments: &mut Segments, counters: &mut Counters) {
        let Writing { frame, began, .. } = written;
        let (header, bytes) = (frame.header, frame.end() - frame.offset);
        let (old, new) = (self.durable.hard_state, header.hard_state);
        if header.length > FRAME_HEADER_BYTES || (new.term, new.vote) != (old.term, old.vote) {
            self.vouched_frame = header.number;
        }
        self.unvouched = self.vouched_frame > header.vouches_for();
        self.stream.note_durable(header.number);
        while self.supersedes.pop_front_if(|(frame, _)| *frame <= header.number).is_some() {}
        let index = self.supersedes.iter().fold(header.last_index, |index, (_, kept)| index.min(*kept));
        self.durable = Durable {
            index,
            term: self.terms.of(index),
            hard_state: new,
            mark: WriteMark(header.number),
            write_began: began,
        };
        self.terms.forget_before(new.commit);
        self.idle_since = None;
        self.frame_bytes_mean = self.frame_bytes_mean - self.frame_bytes_mean / 8 + bytes.min(FRAME_BYTES_MAX) / 8;

        segments.written(header.key.id, frame.end());
        counters.frames += 1;
        counters.bytes += u64::from(bytes);
        counters.padding_bytes += u64::from(frame.end() - frame_offset(frame.offset) - header.length);
        // The update lets the manifest vouch for a segment that has been begun, or for a log that was closed.
        self.needs_manifest_update |= frame.offset == 0 || (phase == Phase::Closing && self.is_idle());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MemberFile;
    use crate::journal::segments::tests::with_spares;

    #[test]
    fn a_frame_waits_for_its_segment_to_be_listed_and_a_supersede_lowers_the_durable_index() {
        let (manifest, mut segments) = with_spares(1);
        let head = segments.begin_log();
        let (partition_count, segment_bytes) = (1, manifest.geometry.segment_bytes);
        let member =
            MemberFile { cluster_id: 0, member_id: 0, incarnation: 1, partition_count, segment_bytes, formatted: true };
        let options = Options::new(&member, 0, 0, 0);
        let mut log =
            LogWriter::new(StreamContext::of(&manifest), &options, Replayed::at_checkpoint(&manifest), &segments);
        let entry = |index, term| Entry { index, term, ..Entry::default() };
        log.append(&entry(1, 1), &mut segments);
        log.append(&entry(2, 1), &mut segments);
        let mut writes =
            |at, segments: &_| log.poll(Phase::Running, |_, _| false, segments, &mut Timer::at(at)).is_some();
        assert!(!writes(0, &segments));
        segments.mark_listed(head);
        assert_eq!([0, WRITE_DELAY_MAX].map(|at| writes(at, &segments)), [false, true]);
        log.complete(1, Phase::Running, &mut segments, &mut Counters::default());
        assert_eq!(log.durable().index, 2);
        log.append(&entry(2, 2), &mut segments);
        assert_eq!((log.durable().index, log.durable().term), (1, 1));
    }
}
