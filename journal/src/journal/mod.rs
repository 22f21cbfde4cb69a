//! The running journal, which joins its parts and chooses whose disk request goes next.
//!
//! | Part | Owns |
//! |---|---|
//! | [`LogWriter`] | the log's frames, and how much of it is durable |
//! | [`Checkpoints`] | the published checkpoint, and the one in progress |
//! | [`ColdWriter`] | the data that compaction has moved |
//! | [`BackgroundWriter`] | the pace of checkpoint, cold and zero writes |
//! | [`ReadQueue`] | the reads that wait or are in flight |
//! | [`ManifestWriter`] | the two copies of the manifest |
//! | [`Allocator`] | the file that is being created or removed |
//! | [`Segments`] | the table of segments and spare files, which is lent to the other parts |

mod allocation;
mod background;
mod checkpoint;
mod cold;
mod event;
mod log;
mod manifest;
mod reads;
mod segments;
mod space;
mod terms;
mod timer;

use std::collections::VecDeque;

use bytes::Bytes;

use self::allocation::Allocator;
use self::background::{BackgroundWriter, Finished};
use self::checkpoint::Checkpoints;
use self::cold::ColdWriter;
pub use self::event::{Counters, Event};
use self::log::LogWriter;
pub(crate) use self::log::Replayed;
pub use self::log::{Durable, WriteMark};
use self::manifest::ManifestWriter;
pub use self::reads::Entries;
use self::reads::{ReadQueue, Span};
pub use self::segments::SegmentInfo;
use self::segments::Segments;
use self::space::Space;
use self::timer::{Phase, Timer};
use crate::format::manifest::Manifest;
use crate::stream::StreamContext;
use crate::{
    CheckpointMeta, DiskOp, DiskRequest, DiskResult, Entry, FileName, HardState, JournalError, Location,
    NOTES_BYTES_MAX, OpenMode, Options, Position, RequestId, SegmentId, SegmentKind, Unreadable,
};

/// Which part of the journal waits for a request.
#[derive(Debug)]
enum Purpose {
    /// The log's frame with this number.
    Frame(u64),
    Read(Span),
    Manifest,
    Allocation,
    Background,
}

#[derive(Debug)]
struct InFlight {
    id: RequestId,
    purpose: Purpose,
    verb: &'static str,
    file: Option<FileName>,
}

/// One partition's log, checkpoints and cold data. A [`Recovery`](crate::Recovery) makes it.
///
/// In each turn of the owner's loop:
/// 1. hand in finished requests with [`Self::handle_completion`];
/// 2. append, read, write slices and so on;
/// 3. call [`Self::poll_request`] until it returns `None`, and start those requests;
/// 4. take the events from [`Self::poll_event`] and look at [`Self::durable`];
/// 5. come back at [`Self::deadline`] or at the next completion.
///
/// Times are nanoseconds on a monotonic clock.
#[derive(Debug)]
pub struct Journal {
    context: StreamContext,
    /// How many segment files the budget allows.
    files_max: usize,
    phase: Phase,
    /// Whether [`Event::Closed`] is still to be sent.
    close_pending: bool,
    failure: Option<JournalError>,
    segments: Segments,
    log: LogWriter,
    cold: ColdWriter,
    checkpoints: Checkpoints,
    manifest: ManifestWriter,
    allocator: Allocator,
    background: BackgroundWriter,
    reads: ReadQueue,
    in_flight: Vec<InFlight>,
    next_request: u64,
    events: VecDeque<Event>,
    counters: Counters,
    timer: Timer,
}

/// Requests, completions and events.
impl Journal {
    /// Builds the journal that `manifest` describes. That manifest is on disk already, unless `mode` is read-only.
    pub(crate) fn new(options: Options, mode: OpenMode, mut manifest: Manifest, mut replayed: Replayed) -> Self {
        let (context, segment_bytes) = (StreamContext::of(&manifest), manifest.geometry.segment_bytes);
        let mut segments = Segments::new(&manifest, options.seed);
        if manifest.log_from_start().is_empty() {
            replayed.end.segment = segments.begin_log();
            manifest.start = replayed.end;
        }
        Self {
            context,
            files_max: context.geometry.files_max(options.budget_bytes),
            phase: if mode == OpenMode::ReadOnly { Phase::ReadOnly } else { Phase::Starting },
            close_pending: false,
            failure: None,
            log: LogWriter::new(context, &options, replayed, &segments),
            cold: ColdWriter::new(context),
            checkpoints: Checkpoints::new(&manifest, options.checkpoint_estimate),
            manifest: ManifestWriter::new(&manifest),
            allocator: Allocator::new(segment_bytes, options.preallocate, options.spare_linger),
            background: BackgroundWriter::new(segment_bytes, options.preallocate),
            segments,
            reads: ReadQueue::default(),
            in_flight: Vec::new(),
            next_request: 0,
            events: VecDeque::new(),
            counters: Counters::default(),
            timer: Timer::default(),
        }
    }

    /// Hands the journal over from its recovery.
    pub(crate) fn start(&mut self, next_request: RequestId) {
        self.next_request = next_request.0;
        if self.phase == Phase::Starting {
            self.phase = Phase::Running;
        }
        self.timer.wake();
    }

    /// The next request to carry out.
    pub fn poll_request(&mut self, now: u64) -> Option<DiskRequest> {
        self.timer = Timer::at(now);
        if self.failure.is_some() {
            return None;
        }
        let Some((op, purpose)) = self.next_operation() else {
            self.finish_closing();
            return None;
        };
        let id = RequestId(self.next_request);
        self.next_request += 1;
        self.in_flight.push(InFlight { id, purpose, verb: op.verb(), file: op.file() });
        self.timer.wake();
        Some(DiskRequest { id, op })
    }

    /// Asks the parts in order of urgency.
    fn next_operation(&mut self) -> Option<(DiskOp, Purpose)> {
        let writes = !matches!(self.phase, Phase::ReadOnly | Phase::Closed);
        if writes && let Some((op, number)) = self.poll_log() {
            return Some((op, Purpose::Frame(number)));
        }
        let read = self.reads.poll().map(|(op, span)| (op, Purpose::Read(span)));
        if read.is_some() || !writes {
            return read;
        }
        self.begin_segments();
        if let Some(op) = self.poll_manifest() {
            return Some((op, Purpose::Manifest));
        }
        let (phase, space) = (self.phase, self.space());
        let is_needed = self.segments.log_waits_for_file() || self.checkpoints.needs_segment();
        if let Some(op) = self.allocator.poll(phase, &space, is_needed, &mut self.segments, &mut self.timer) {
            return Some((op, Purpose::Allocation));
        }
        self.background.refill(|| self.checkpoints.take_frame().or_else(|| self.cold.take_frame()));
        let is_full = space.room() < space.entry_bytes_max;
        let op = self.background.poll(phase, &self.log.activity(), is_full, &mut self.segments, &mut self.timer)?;
        Some((op, Purpose::Background))
    }

    fn poll_log(&mut self) -> Option<(DiskOp, u64)> {
        if self.log.poll_vouch(self.phase, &mut self.timer) {
            self.log.vouch(self.essential_room() > 0, &mut self.segments);
        }
        self.log.poll(
            self.phase,
            |file, range| self.background.is_zeroing(file, range),
            &self.segments,
            &mut self.timer,
        )
    }

    /// Gives spare files to the checkpoint in progress, and then to the log's next segment.
    fn begin_segments(&mut self) {
        self.checkpoints.place_slices(&mut self.segments);
        if self.checkpoints.needs_segment() && self.space().obtainable == 0 && !self.segments.is_recycling() {
            let index = self.discard_checkpoint();
            self.events.push_back(Event::CheckpointFailed { index });
        }
        // The next segment is listed in the manifest before the head is full, so that changing to it costs nothing.
        // The head's first frame brings a manifest update anyway, and waiting for it lets one update serve both.
        if self.segments.next_log().is_none()
            && self.phase != Phase::Closing
            && (self.segments[self.log.head()].end > 0 || self.log.is_idle())
            && self.space().has_spare_for_log()
        {
            self.segments.prepare_log();
            self.manifest.request_update();
        }
    }

    fn poll_manifest(&mut self) -> Option<DiskOp> {
        if !self.manifest.is_updating() {
            let Durable { mark, hard_state: HardState { term, vote, .. }, .. } = self.log.durable();
            let publishes = self.checkpoints.stage(mark.0, self.cold.counts(), &mut self.segments);
            if self.log.take_manifest_request(&self.segments) || publishes || self.manifest.is_stale() {
                self.cold.close_if_leaving(&self.segments);
                let (StreamContext { identity, geometry, boot }, newest) = (self.context, self.checkpoints.newest());
                let (start, checkpoint) = (newest.start, newest.checkpoint.clone());
                let (vouched_frame, empty) = (self.log.vouched_frame(), Manifest::empty(identity, geometry));
                let manifest = Manifest { boot, term, vote, vouched_frame, start, checkpoint, ..empty };
                self.manifest.begin_update(manifest, &self.segments);
            }
        }
        self.manifest.poll()
    }

    /// Takes the outcome of a request.
    ///
    /// # Panics
    /// If the request is not in flight.
    pub fn handle_completion(&mut self, id: RequestId, result: DiskResult) {
        let at = self.in_flight.iter().position(|request| request.id == id).expect("the request is in flight");
        let InFlight { purpose, verb, file, .. } = self.in_flight.swap_remove(at);
        if self.failure.is_some() {
            return;
        }
        self.timer.wake();
        match (purpose, result) {
            (Purpose::Allocation, result) => {
                match self.allocator.complete(result.err(), self.timer.now(), &mut self.segments) {
                    Ok(event) => self.events.extend(event),
                    Err(error) => self.fail(JournalError::Disk { verb, file, error }),
                }
            }
            (_, Err(error)) => self.fail(JournalError::Disk { verb, file, error }),
            (Purpose::Frame(number), Ok(_)) => {
                self.log.complete(number, self.phase, &mut self.segments, &mut self.counters)
            }
            (Purpose::Manifest, Ok(_)) => self.manifest_written(),
            (Purpose::Background, Ok(_)) => self.background_written(),
            (Purpose::Read(span), Ok(reply)) => {
                let blocks = reply.into_data();
                self.counters.read_bytes += blocks.len() as u64;
                if let Err(corruption) = self.reads.complete(&span, &blocks, &mut self.segments, &mut self.events) {
                    self.fail(corruption.into());
                }
            }
        }
    }

    fn manifest_written(&mut self) {
        // Until both copies hold a checkpoint, a recovery could need the segments that it drops.
        if self.manifest.complete(&mut self.segments)
            && let Some(index) = self.checkpoints.manifest_updated()
        {
            self.counters.segments_recycled += self.segments.retire_leaving() as u64;
            self.counters.checkpoints += 1;
            self.cold.checkpoint_published();
            self.events.push_back(Event::CheckpointPublished { index });
        }
    }

    fn background_written(&mut self) {
        match self.background.complete(&mut self.segments, &mut self.counters) {
            Some(Finished::ColdFrame(number)) => {
                while let Some(position) = self.cold.pop_durable(number) {
                    self.events.push_back(Event::ColdDurable { position });
                }
            }
            // The manifest remembers that the file is written, so that a restart does not write it again.
            Some(Finished::ZeroedFile) if self.phase == Phase::Starting || self.log.is_idle() => {
                self.manifest.request_update();
            }
            _ => {}
        }
    }

    /// The next event.
    pub fn poll_event(&mut self) -> Option<Event> {
        let event = self.events.pop_front()?;
        if matches!(event, Event::ColdDurable { .. }) {
            self.cold.note_reported();
        }
        Some(event)
    }

    /// When to call [`Self::poll_request`] again if nothing completes first. A time that has passed means at once.
    pub fn deadline(&self) -> Option<u64> {
        self.timer.deadline()
    }

    /// Writes out what is pending, records where the log ends, and then yields [`Event::Closed`]. A checkpoint is
    /// abandoned unless it is being published. Nothing may be appended afterwards.
    pub fn close(&mut self) {
        match self.phase {
            Phase::Running => {
                self.abandon();
                if self.log.is_idle() {
                    self.manifest.request_update();
                }
                self.phase = Phase::Closing;
            }
            Phase::ReadOnly => self.phase = Phase::Closed,
            Phase::Starting | Phase::Closing | Phase::Closed => return,
        }
        self.close_pending = true;
        self.timer.wake();
    }

    fn finish_closing(&mut self) {
        let written = self.phase == Phase::Closed || (self.log.is_idle() && !self.checkpoint_in_progress());
        if self.close_pending && self.in_flight.is_empty() && written {
            self.close_pending = false;
            self.phase = Phase::Closed;
            self.timer = Timer::at(self.timer.now());
            self.events.push_back(Event::Closed);
        }
    }

    /// Totals since the journal was opened.
    pub fn counters(&self) -> Counters {
        Counters { segment_waits: self.log.segment_waits(), ..self.counters }
    }

    /// Why the journal has stopped, if it has.
    pub fn failure(&self) -> Option<&JournalError> {
        self.failure.as_ref()
    }

    fn fail(&mut self, error: JournalError) {
        self.events.push_back(Event::Failed(error.clone()));
        self.failure = Some(error);
        self.timer = Timer::at(self.timer.now());
    }

    fn assert_writable(&mut self) {
        assert!(self.phase == Phase::Running, "the journal is closed or read-only");
        self.timer.wake();
    }
}

/// The log.
impl Journal {
    /// The most data that one entry, cold blob or checkpoint slice may hold.
    pub fn entry_bytes_max(&self) -> usize {
        self.context.geometry.entry_bytes_max() as usize
    }

    /// Adds an entry to the log, without copying its data, and returns where that data will lie.
    ///
    /// The entry is written within 1 ms, or sooner by [`Self::write_by`]. Check [`Self::room`] or
    /// [`Self::essential_room`] first: beyond those, the entry takes the space of checkpoints, and then waits for
    /// space. Superseding an entry that the checkpoint in progress includes abandons that checkpoint.
    ///
    /// # Panics
    /// If the index leaves a gap or supersedes a committed entry, or the data exceeds [`Self::entry_bytes_max`].
    pub fn append(&mut self, entry: &Entry) -> Position {
        self.assert_writable();
        assert!(entry.data.len() <= self.entry_bytes_max(), "the entry does not fit a segment");
        if entry.index <= self.last_index() {
            let committed = self.log.stream().sealed_commit().max(self.checkpoints.committed_index());
            assert!(entry.index > committed, "the entry supersedes a committed one");
            self.abandon_from(entry.index);
        }
        self.log.append(entry, &mut self.segments)
    }

    /// Records the consensus state. Call it after appending the entries that `commit` covers.
    ///
    /// A new term or vote is written at once. A new commit index alone causes no write, and goes with the next frame.
    pub fn set_hard_state(&mut self, hard_state: HardState) {
        self.assert_writable();
        self.log.set_hard_state(hard_state, &mut self.segments);
    }

    /// Starts writing everything appended so far no later than `deadline`, or as soon as a write in flight makes way.
    pub fn write_by(&mut self, deadline: u64) {
        self.log.write_by(deadline);
        self.timer.wake();
    }

    /// The index of the last entry appended, or of the checkpoint, or 0.
    pub fn last_index(&self) -> u64 {
        self.log.stream().last_index
    }

    /// How much of the log is durable.
    pub fn durable(&self) -> Durable {
        self.log.durable()
    }

    /// Stands for every entry, term and vote given so far. They are durable once [`Durable::mark`] has reached it.
    pub fn write_mark(&self) -> WriteMark {
        WriteMark(self.log.stream().last_frame())
    }

    /// The bytes of the log that are not durable yet. The journal sets no limit on them: stop appending when they grow.
    pub fn unwritten_bytes(&self) -> u64 {
        self.log.unwritten_bytes()
    }

    /// Whether a range lies within the durable part of a segment that has not been recycled.
    pub fn is_readable(&self, position: Position, length: usize) -> bool {
        let end = self.segments.get(position.segment()).map_or(0, |segment| segment.end);
        end > 0 && end.checked_sub(position.offset()).is_some_and(|available| length <= available as usize)
    }

    /// Reads a range, which may span several entries of one segment. [`Event::Read`] follows, in the order of the reads.
    ///
    /// The segment's file is not reused until then. The journal checks no checksum here, and sets no limit on the
    /// reads that wait their turn.
    ///
    /// # Errors
    /// If the range is not [readable](Self::is_readable).
    pub fn read(&mut self, position: Position, length: usize, token: u64) -> Result<(), Unreadable> {
        self.read_entries(position, length, None, token)
    }

    /// The same, but with `entries` the event has only their data, joined, and none of the headers or padding between.
    ///
    /// # Errors
    /// If the range is not [readable](Self::is_readable).
    pub fn read_entries(
        &mut self,
        position: Position,
        length: usize,
        entries: Option<Entries>,
        token: u64,
    ) -> Result<(), Unreadable> {
        if !self.is_readable(position, length) {
            return Err(Unreadable { position, length });
        }
        match length {
            0 => self.events.push_back(Event::Read { token, data: Bytes::new() }),
            _ => self.reads.push(position, length, entries, token, &mut self.segments),
        }
        self.timer.wake();
        Ok(())
    }
}

/// Checkpoints, cold data and notes.
impl Journal {
    /// Begins a checkpoint of the state after the last entry appended. Replay will start after that entry.
    ///
    /// # Panics
    /// If a checkpoint is in progress, `meta.index` is not [`Self::last_index`], or a field of `meta` is too long.
    pub fn begin_checkpoint(&mut self, meta: CheckpointMeta) {
        assert!(meta.index == self.last_index(), "a checkpoint must begin at the last entry");
        self.assert_writable();
        self.checkpoints.begin(meta, self.log.seal(), self.cold.counts());
    }

    /// Begins a checkpoint that takes the place of the whole log, whatever that holds.
    ///
    /// The log takes no entry or hard state afterwards. However this ends, close the journal and recover it.
    ///
    /// # Panics
    /// If a checkpoint is in progress, or a field of `meta` is too long.
    pub fn begin_snapshot(&mut self, meta: CheckpointMeta) {
        self.assert_writable();
        self.checkpoints.begin(meta, self.log.seal(), self.cold.counts());
        self.log.end_for_snapshot();
    }

    /// Whether a checkpoint has been begun, and is neither durable nor abandoned.
    pub fn checkpoint_in_progress(&self) -> bool {
        self.checkpoints.in_progress()
    }

    /// The checkpoint that a recovery would start from.
    pub fn published_checkpoint(&self) -> Option<&CheckpointMeta> {
        self.checkpoints.published().checkpoint.as_ref().map(|checkpoint| &checkpoint.meta)
    }

    /// The space that the log takes after the published checkpoint, which is what a recovery would read.
    pub fn log_bytes_since_checkpoint(&self) -> u64 {
        self.log.stream().sealed_bytes() - self.checkpoints.published().log_bytes
    }

    /// Whether to write another slice now. Heeding it keeps about 1 MiB of a checkpoint in memory.
    pub fn wants_slice(&self) -> bool {
        self.checkpoints.wants_slice()
    }

    /// Adds a slice to the checkpoint; 256 KiB or less packs best. It is ignored if the checkpoint has failed.
    ///
    /// # Panics
    /// After [`Self::publish`], or if the slice exceeds [`Self::entry_bytes_max`].
    pub fn write_slice(&mut self, slice: Bytes) {
        self.assert_writable();
        assert!(slice.len() <= self.entry_bytes_max(), "the slice does not fit a segment");
        self.checkpoints.write_slice(slice);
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
        self.checkpoints.publish(live.into_iter().collect(), self.cold.counts());
    }

    /// Gives up the checkpoint in progress and frees its space. After [`Self::publish`] it does nothing.
    pub fn abandon(&mut self) {
        self.abandon_from(0);
    }

    /// Abandons the checkpoint in progress if it includes `index`.
    fn abandon_from(&mut self, index: u64) {
        if self.checkpoints.can_abandon(index) {
            self.discard_checkpoint();
            self.timer.wake();
        }
    }

    fn discard_checkpoint(&mut self) -> u64 {
        self.background.cancel_checkpoint();
        self.checkpoints.discard(&mut self.segments)
    }

    /// Stores a copy of live data at low priority. [`Event::ColdDurable`] follows.
    ///
    /// Returns `None` if there is no space for it: publish a checkpoint, which frees the segments emptied so far, and
    /// go on. Even a full journal takes one segment of cold data for each checkpoint.
    ///
    /// # Panics
    /// If the data exceeds [`Self::entry_bytes_max`].
    pub fn append_cold(&mut self, data: Bytes) -> Option<Position> {
        self.assert_writable();
        assert!(data.len() <= self.entry_bytes_max(), "the data does not fit a segment");
        self.cold.append(data, self.space().has_spare_for_cold(), &mut self.segments)
    }

    /// Replaces the notes: a few opaque bytes that belong to this directory and not to its log, so that they outlast
    /// any checkpoint or snapshot. They go with the manifest's next update, which is at the close at the latest.
    ///
    /// # Panics
    /// If they exceed [`NOTES_BYTES_MAX`].
    pub fn set_notes(&mut self, notes: Bytes) {
        assert!(notes.len() <= NOTES_BYTES_MAX, "the notes are too long");
        self.manifest.set_notes(notes);
    }

    /// Updates the manifest now, unless the notes are durable already or the journal is closing.
    pub fn write_notes(&mut self) {
        if self.phase == Phase::Running && self.manifest.has_new_notes() {
            self.manifest.request_update();
            self.timer.wake();
        }
    }

    /// The notes that a recovery is sure to find, unless it finds later ones.
    pub fn durable_notes(&self) -> &Bytes {
        self.manifest.durable_notes()
    }
}

/// Segments and space.
impl Journal {
    /// The size of every segment.
    pub fn segment_bytes(&self) -> u32 {
        self.context.geometry.segment_bytes
    }

    /// The segments that hold log entries or cold data, in order of number.
    pub fn segments(&self) -> impl Iterator<Item = SegmentInfo> {
        self.segments.iter().filter_map(|segment| {
            let (id, kind) = (segment.key.id, segment.key.kind);
            let open = id == self.log.head() || Some(id) == self.cold.head();
            let before_checkpoint = kind == SegmentKind::Cold || id < self.checkpoints.published().start.segment;
            let holds_data = kind != SegmentKind::Checkpoint && Some(id) != self.segments.next_log();
            holds_data.then_some(SegmentInfo { id, kind, used_bytes: segment.end, before_checkpoint, open })
        })
    }

    /// The file and offset of a position, unless its segment has been recycled or has no file yet.
    pub fn locate(&self, position: Position) -> Option<Location> {
        let file = self.segments.get(position.segment())?.file?;
        Some(Location { file: file.name(), offset: position.offset().into() })
    }

    /// Does for `bytes`, which were read from `position` by other means, what [`Self::read_entries`] does. `None` means
    /// that a header among them is damaged.
    pub fn join_entries(&self, position: Position, bytes: Bytes, entries: Entries) -> Option<Bytes> {
        let salt = self.segments.get(position.segment())?.key.salt;
        crate::format::frame::join_entries(bytes, salt, position.offset(), entries.first_bytes, entries.kind).ok()
    }

    /// The bytes of ordinary entries that can be appended before only the reserve is left.
    ///
    /// Any one entry within this and [`Self::entry_bytes_max`] has its space allocated already, and cannot fail for
    /// lack of it. Headers and padding take room too, so ask again before each append. The figure includes budget that
    /// is not allocated yet, but only while a whole segment is secured and the file system has not refused one.
    pub fn room(&self) -> u64 {
        self.space().room()
    }

    /// Whether [`Self::room`] is about to grow with no help, because a file is being allocated or recycled. While this
    /// holds, let entries that do not fit wait rather than refuse them.
    pub fn room_is_coming(&self) -> bool {
        let space = self.space();
        self.segments.is_recycling() || (space.obtainable > 0 && space.free < space.free_wanted())
    }

    /// The allocated bytes left for small entries that free space, such as confirms and purges, once [`Self::room`]
    /// is 0. Checkpoints and compaction keep their own reserves beyond it.
    pub fn essential_room(&self) -> u64 {
        self.space().essential_room()
    }

    /// Reserves space for two checkpoints whose slices total `bytes`: the published one and the next.
    ///
    /// Keep the estimate ahead of the truth. Space that entries have taken cannot be reserved afterwards.
    pub fn set_checkpoint_estimate(&mut self, bytes: u64) {
        if self.checkpoints.set_estimate(bytes) {
            self.timer.wake();
        }
    }

    /// The disk space that the journal's files take.
    pub fn allocated_bytes(&self) -> u64 {
        let (geometry, files) = (self.context.geometry, self.segments.file_count() as u64);
        files * u64::from(geometry.segment_bytes) + 2 * u64::from(geometry.manifest_bytes())
    }

    /// Whether the file system refused the last new segment.
    pub fn is_disk_full(&self) -> bool {
        self.allocator.is_disk_full()
    }

    fn space(&self) -> Space {
        let (files, spares) = (self.segments.file_count(), self.segments.spares().len());
        let head_room = self.log.stream().head_room().filter(|_| !self.segments.log_waits_for_file());
        Space {
            entry_bytes_max: self.entry_bytes_max() as u64,
            head_room_bytes: head_room.unwrap_or(0).into(),
            files,
            files_max: self.files_max,
            obtainable: self.allocator.obtainable(files, self.files_max),
            free: spares + usize::from(self.segments.next_log().is_some()),
            spares,
            checkpoint_reserve: self.checkpoints.reserve(self.files_max),
            cold_reserve: self.cold.reserve(),
            // A confirm can cost a whole block. One large segment holds thousands of them.
            essential_reserve: if self.segment_bytes() < 16 << 20 { 2 } else { 1 },
        }
    }
}
