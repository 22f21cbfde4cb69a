//! Appends to the log, and writes its frames one at a time.

use std::collections::VecDeque;
use std::mem;

use super::{Journal, Phase, Terms};
use crate::format::frame::{FRAME_HEADER_BYTES, frame_offset};
use crate::format::segment::SegmentKey;
use crate::recovery::Replayed;
use crate::stream::{Frame, Stream, StreamContext};
use crate::{DiskOp, Entry, HardState, Position, SegmentId};

/// A frame this large already writes at the disk's full rate.
const FRAME_BYTES_MAX: u32 = 1 << 20;
/// How long an append waits when nobody calls `write_by`.
const WRITE_DELAY_MAX: u64 = 1_000_000;
/// How long the log is idle before an empty frame vouches for the last one.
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
    /// Every [`Journal::write_mark`] up to this one has been reached.
    pub mark: WriteMark,
    /// When the write that reached it began.
    pub write_began: u64,
}

/// Stands for everything that had been given to the log at some moment. Later marks compare greater or equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriteMark(pub(super) u64);

#[derive(Debug)]
pub(super) struct Log {
    pub(super) stream: Stream,
    pub(super) terms: Terms,
    pub(super) durable: Durable,
    /// The segment that follows the head, listed in the manifest ahead of time.
    pub(super) next: Option<SegmentId>,
    /// The last durable frame whose loss would matter: one with entries, or a new term or vote.
    pub(super) vouched_frame: u64,
    /// When the last frame write started.
    pub(super) last_write_at: Option<u64>,
    /// A moving average of the sizes of recent frames.
    pub(super) frame_bytes_mean: u32,
    /// A snapshot is taking the log's place. A further frame would fit only one of the two that a recovery may find.
    pub(super) is_ended: bool,
    /// The commit index as given, which may be ahead of the entries.
    commit: u64,
    /// For each supersede that is not durable yet: its frame, and the last index that it kept.
    supersedes: VecDeque<(u64, u64)>,
    /// The frame being written, without its parts.
    writing: Option<Frame>,
    write_by: Option<u64>,
    /// Whether the last durable frame matters and has nothing after it.
    unvouched: bool,
    idle_since: Option<u64>,
}

impl Log {
    pub(super) fn new(context: StreamContext, head: SegmentKey, replayed: Replayed) -> Self {
        let Replayed { end, hard_state, last_index, terms, vouched_frame, .. } = replayed;
        let mut stream = Stream::new(context, FRAME_BYTES_MAX);
        (stream.hard_state, stream.last_index) = (hard_state, last_index);
        stream.resume(head, end, replayed.previous_checksum.unwrap_or(0), replayed.log_bytes);
        Self {
            stream,
            durable: Durable {
                index: last_index,
                term: terms.of(last_index),
                hard_state,
                mark: WriteMark(end.frame - 1),
                write_began: 0,
            },
            terms,
            next: None,
            vouched_frame,
            last_write_at: None,
            frame_bytes_mean: 0,
            is_ended: false,
            commit: hard_state.commit,
            supersedes: VecDeque::new(),
            writing: None,
            write_by: None,
            unvouched: false,
            idle_since: None,
        }
    }

    pub(super) fn head(&self) -> SegmentId {
        self.stream.head().expect("the log always has a head")
    }

    pub(super) fn is_idle(&self) -> bool {
        self.writing.is_none() && self.stream.peek().is_none()
    }

    pub(super) fn write_by(&mut self, deadline: u64) {
        self.write_by = Some(self.write_by.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    /// A frame must never claim a commit for an entry that is not in the log once that frame is.
    fn limit_commit(&mut self, last_index: u64) {
        self.stream.hard_state.commit = self.commit.min(last_index);
    }
}

impl Journal {
    /// The most data that one entry, cold blob or checkpoint slice may hold.
    pub fn entry_bytes_max(&self) -> usize {
        self.context.geometry.entry_bytes_max() as usize
    }

    /// Adds an entry to the log, without copying its data, and returns where that data will lie.
    ///
    /// The entry is written within 1 ms, or sooner by [`Self::write_by`]. Check [`Self::room`] or
    /// [`Self::essential_room`] first: beyond those, the entry takes the space of checkpoints, and then waits for space.
    /// Superseding an entry that the checkpoint in progress includes abandons that checkpoint.
    ///
    /// # Panics
    /// If the index leaves a gap or supersedes a committed entry, or the data exceeds [`Self::entry_bytes_max`].
    pub fn append(&mut self, entry: &Entry) -> Position {
        self.assert_writable();
        assert!(entry.data.len() <= self.entry_bytes_max(), "the entry does not fit a segment");
        assert!(entry.index <= self.last_index() + 1, "the entry leaves a gap in the log");
        let supersedes = entry.index <= self.last_index();
        if supersedes {
            let committed = self.log.stream.sealed_commit().max(self.checkpoints.committed_index());
            assert!(entry.index > committed, "the entry supersedes a committed one");
            self.abandon_from(entry.index);
            self.log.limit_commit(entry.index - 1);
        }
        self.make_log_room(entry.data.len() as u32);
        let log = &mut self.log;
        let position = log.stream.push(entry);
        log.stream.last_index = entry.index;
        log.terms.append(entry.index, entry.term);
        log.limit_commit(entry.index);
        if supersedes {
            log.supersedes.push_back((log.stream.last_frame(), entry.index - 1));
            log.durable.index = log.durable.index.min(entry.index - 1);
            log.durable.term = log.terms.of(log.durable.index);
        }
        log.stream.seal_if_full();
        position
    }

    /// Records the consensus state. Call it after appending the entries that `commit` covers.
    ///
    /// A new term or vote is written at once. A new commit index alone causes no write, and goes with the next frame.
    pub fn set_hard_state(&mut self, hard_state: HardState) {
        self.assert_writable();
        let old = self.log.stream.hard_state;
        if (hard_state.term, hard_state.vote) != (old.term, old.vote) {
            self.open_log_frame();
            self.log.write_by(0);
        }
        self.log.stream.hard_state = hard_state;
        self.log.commit = self.log.commit.max(hard_state.commit);
        self.log.limit_commit(self.last_index());
    }

    /// Starts writing everything appended so far no later than `deadline`, or as soon as the write in flight is done.
    pub fn write_by(&mut self, deadline: u64) {
        self.log.write_by(deadline);
        self.wake();
    }

    /// The index of the last entry appended, or of the checkpoint, or 0.
    pub fn last_index(&self) -> u64 {
        self.log.stream.last_index
    }

    /// How much of the log is durable.
    pub fn durable(&self) -> Durable {
        self.log.durable
    }

    /// Stands for every entry, term and vote given so far. They are durable once [`Durable::mark`] has reached it.
    pub fn write_mark(&self) -> WriteMark {
        WriteMark(self.log.stream.last_frame())
    }

    /// The bytes of the log that are not durable yet. The journal sets no limit on them: stop appending when they grow.
    pub fn unwritten_bytes(&self) -> u64 {
        self.log.stream.queued_bytes() + self.log.writing.as_ref().map_or(0, |frame| frame.header.length.into())
    }

    fn open_log_frame(&mut self) {
        if !self.log.stream.has_open() {
            self.make_log_room(0);
            self.log.stream.open_frame();
        }
    }

    fn make_log_room(&mut self, data_bytes: u32) {
        assert!(!self.log.is_ended, "a snapshot has ended the log");
        if self.log.stream.fits(data_bytes) {
            return;
        }
        let next = self.log.next.take().unwrap_or_else(|| self.segments.begin_log().id);
        if !self.segments[next].listed {
            self.counters.segment_waits += 1;
            self.manifest.request_update();
        }
        self.log.stream.switch(Some(self.segments[next].key));
    }

    pub(super) fn poll_log(&mut self) -> Option<DiskOp> {
        if self.log.writing.is_some() {
            // An append made now is late once the write in flight has taken this long.
            if self.log.stream.has_open() {
                self.log.write_by(self.now.saturating_add(WRITE_DELAY_MAX));
            }
            return None;
        }
        if self.log.stream.peek().is_none() {
            self.log.write_by = None;
            self.vouch_when_due();
        }
        let frame = self.log.stream.peek()?;
        let (segment, range) = (&self.segments[frame.header.key.id], frame.offset..frame.end());
        // Recovery looks only in listed segments, and zeros that landed after the frame would erase it.
        let file = segment.file.filter(|file| segment.listed && !self.background.is_zeroing(*file, &range))?;
        if !self.log.stream.has_sealed() && !self.is_open_frame_due() {
            return None;
        }
        let mut frame = self.log.stream.take()?;
        if !self.log.stream.has_open() {
            self.log.write_by = None;
        }
        let op = DiskOp::Write { file: file.name(), offset: frame.offset.into(), parts: mem::take(&mut frame.parts) };
        self.log.writing = Some(frame);
        self.log.last_write_at = Some(self.now);
        Some(op)
    }

    fn is_open_frame_due(&mut self) -> bool {
        self.log.write_by(self.now.saturating_add(WRITE_DELAY_MAX));
        let allowed = self.log.last_write_at.map(|at| at.saturating_add(self.options.write_interval_min));
        self.phase == Phase::Closing || self.is_due(self.log.write_by.max(allowed).unwrap_or(0))
    }

    /// Until a frame has a successor, damage to it looks like a torn write, and recovery would drop it.
    fn vouch_when_due(&mut self) {
        let closing = self.phase == Phase::Closing;
        let commit_unwritten = self.log.stream.hard_state != self.log.durable.hard_state;
        if self.log.is_ended || !(self.log.unvouched || (closing && commit_unwritten)) {
            return;
        }
        let idle_since = *self.log.idle_since.get_or_insert(self.now);
        if !closing && !self.is_due(idle_since.saturating_add(VOUCH_DELAY)) {
            return;
        }
        if self.log.stream.fits(0) || self.essential_room() > 0 {
            self.open_log_frame();
            self.log.write_by(0);
        } else if mem::take(&mut self.log.unvouched) {
            // The manifest can vouch too, and needs no space.
            self.manifest.request_update();
        }
    }

    pub(super) fn frame_written(&mut self) {
        let log = &mut self.log;
        let frame = log.writing.take().expect("a frame was being written");
        let (header, bytes) = (frame.header, frame.end() - frame.offset);
        let (old, new) = (log.durable.hard_state, header.hard_state);
        log.unvouched = header.length > FRAME_HEADER_BYTES || (new.term, new.vote) != (old.term, old.vote);
        if log.unvouched {
            log.vouched_frame = header.number;
        }
        while log.supersedes.pop_front_if(|(frame, _)| *frame <= header.number).is_some() {}
        let index = log.supersedes.iter().fold(header.last_index, |index, (_, kept)| index.min(*kept));
        log.durable = Durable {
            index,
            term: log.terms.of(index),
            hard_state: new,
            mark: WriteMark(header.number),
            write_began: log.last_write_at.unwrap_or(0),
        };
        log.terms.forget_before(new.commit);
        log.idle_since = None;
        log.frame_bytes_mean = log.frame_bytes_mean - log.frame_bytes_mean / 8 + bytes.min(FRAME_BYTES_MAX) / 8;

        self.segments.written(header.key.id, frame.end());
        self.counters.frames += 1;
        self.counters.bytes += u64::from(bytes);
        self.counters.padding_bytes += u64::from(frame.end() - frame_offset(frame.offset) - header.length);
        // From then on the manifest vouches for a segment that has been begun, or for a log that was closed.
        if frame.offset == 0 || (self.phase == Phase::Closing && self.log.is_idle()) {
            self.manifest.request_update();
        }
    }
}
