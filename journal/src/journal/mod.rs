//! The running journal: its state, and the loop that turns that state into disk requests.

mod allocation;
mod background;
mod checkpoint;
mod cold;
mod log;
mod manifest;
mod reads;
mod segments;
mod space;
mod terms;

use std::collections::VecDeque;

use bytes::Bytes;

use self::allocation::Allocation;
use self::background::Background;
use self::checkpoint::Checkpoints;
use self::cold::Cold;
use self::log::Log;
pub use self::log::{Durable, WriteMark};
use self::manifest::ManifestWriter;
use self::reads::{Read, Span};
pub use self::segments::SegmentInfo;
use self::segments::Segments;
pub(crate) use self::terms::Terms;
use crate::format::manifest::Manifest;
use crate::recovery::Replayed;
use crate::stream::StreamContext;
use crate::{
    DiskError, DiskOp, DiskRequest, DiskResult, FileName, JournalError, OpenMode, Options, Position, RequestId,
};

/// Something that the journal's owner must hear about. For the log's own progress, see [`Journal::durable`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A [read](Journal::read) has completed.
    Read {
        /// As given with the read.
        token: u64,
        /// Exactly the bytes asked for, unverified.
        data: Bytes,
    },
    /// [Cold data](Journal::append_cold) is durable and readable. These come in the order of the appends.
    ColdDurable {
        /// As returned by the append.
        position: Position,
    },
    /// The checkpoint is durable, and the segments that it freed are being recycled.
    CheckpointPublished {
        /// The checkpoint's index.
        index: u64,
    },
    /// The checkpoint outgrew its estimate, found no space, and was abandoned.
    CheckpointFailed {
        /// The checkpoint's index.
        index: u64,
    },
    /// The file system refused a new segment. Room is limited to what is allocated; the journal tries again every second.
    DiskFull(DiskError),
    /// A segment could be created again after [`Event::DiskFull`].
    DiskFreed,
    /// After [`Journal::close`]: everything is durable, and no request is in flight.
    Closed,
    /// The journal has stopped for good. It makes no more requests, and nothing more becomes durable.
    Failed(JournalError),
}

/// Totals since the journal was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Log frames made durable.
    pub frames: u64,
    /// Their bytes on disk, padding included.
    pub bytes: u64,
    /// The bytes among those that only fill a block.
    pub padding_bytes: u64,
    /// Zeros written to prepare segments.
    pub zero_bytes: u64,
    /// Bytes written for checkpoints.
    pub checkpoint_bytes: u64,
    /// Bytes written for cold data.
    pub cold_bytes: u64,
    /// Bytes read, in whole blocks.
    pub read_bytes: u64,
    /// Checkpoints published.
    pub checkpoints: u64,
    /// Segments whose files were freed for another use.
    pub segments_recycled: u64,
    /// Changes of log segment that had to wait, because the next one was not listed in the manifest yet.
    pub segment_waits: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Recovery is driving the journal, with no clock, until it has its files.
    Starting,
    Running,
    ReadOnly,
    Closing,
    Closed,
}

/// Which part of the journal waits for a request.
#[derive(Debug)]
enum Purpose {
    Frame,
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
    options: Options,
    context: StreamContext,
    phase: Phase,
    /// Whether [`Event::Closed`] is owed.
    close_pending: bool,
    failure: Option<JournalError>,
    segments: Segments,
    log: Log,
    cold: Cold,
    checkpoints: Checkpoints,
    manifest: ManifestWriter,
    allocation: Allocation,
    background: Background,
    reads: VecDeque<Read>,
    in_flight: Vec<InFlight>,
    next_request: u64,
    events: VecDeque<Event>,
    counters: Counters,
    /// The time of the last poll.
    now: u64,
    wake_at: Option<u64>,
}

impl Journal {
    /// Builds the journal that `manifest`, which is on disk unless `mode` is read-only, describes.
    pub(crate) fn new(options: Options, mode: OpenMode, mut manifest: Manifest, mut replayed: Replayed) -> Self {
        let context = StreamContext { identity: options.identity, geometry: options.geometry, boot: manifest.boot };
        let mut segments = Segments::new(&manifest, options.seed);
        if manifest.log_from_start().is_empty() {
            replayed.end.segment = segments.begin_log().id;
            manifest.start = replayed.end;
        }
        Self {
            context,
            phase: if mode == OpenMode::ReadOnly { Phase::ReadOnly } else { Phase::Starting },
            close_pending: false,
            failure: None,
            log: Log::new(context, segments[replayed.end.segment].key, replayed),
            cold: Cold::new(context),
            checkpoints: Checkpoints::new(&manifest, options.checkpoint_estimate),
            manifest: ManifestWriter::new(&manifest),
            allocation: Allocation::default(),
            background: Background::default(),
            segments,
            options,
            reads: VecDeque::new(),
            in_flight: Vec::new(),
            next_request: 0,
            events: VecDeque::new(),
            counters: Counters::default(),
            now: 0,
            wake_at: None,
        }
    }

    /// Hands the journal over from its recovery.
    pub(crate) fn start(&mut self, next_request: RequestId) {
        self.next_request = next_request.0;
        if self.phase == Phase::Starting {
            self.phase = Phase::Running;
        }
        self.wake();
    }

    /// The next request to carry out.
    pub fn poll_request(&mut self, now: u64) -> Option<DiskRequest> {
        (self.now, self.wake_at) = (now, None);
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
        self.wake();
        Some(DiskRequest { id, op })
    }

    fn next_operation(&mut self) -> Option<(DiskOp, Purpose)> {
        if matches!(self.phase, Phase::ReadOnly | Phase::Closed) {
            return self.poll_read();
        }
        if let Some(op) = self.poll_log() {
            return Some((op, Purpose::Frame));
        }
        if let Some(read) = self.poll_read() {
            return Some(read);
        }
        self.place_slices();
        self.prepare_log_segments();
        (self.poll_manifest().map(|op| (op, Purpose::Manifest)))
            .or_else(|| self.poll_allocation().map(|op| (op, Purpose::Allocation)))
            .or_else(|| self.poll_background().map(|op| (op, Purpose::Background)))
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
        self.wake();
        match (purpose, result) {
            (Purpose::Frame, Ok(_)) => self.frame_written(),
            (Purpose::Read(span), Ok(reply)) => self.read_done(&span, &reply.into_data()),
            (Purpose::Manifest, Ok(_)) => self.manifest_written(),
            (Purpose::Background, Ok(_)) => self.background_written(),
            (Purpose::Allocation, Ok(_)) => self.allocation_step_done(),
            (Purpose::Allocation, Err(error)) if self.allocation_survives(&error) => {}
            (_, Err(error)) => self.fail(JournalError::Disk { verb, file, error }),
        }
    }

    /// The next event.
    pub fn poll_event(&mut self) -> Option<Event> {
        let event = self.events.pop_front()?;
        if matches!(event, Event::ColdDurable { .. }) {
            self.cold.reported += 1;
        }
        Some(event)
    }

    /// When to call [`Self::poll_request`] again if nothing completes first. A time that has passed means at once.
    pub fn deadline(&self) -> Option<u64> {
        self.wake_at
    }

    /// Writes out what is pending, vouches for it, and then yields [`Event::Closed`]. A checkpoint is abandoned unless
    /// it is being published. Nothing may be appended afterwards.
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
        self.wake();
    }

    fn finish_closing(&mut self) {
        let written = self.phase == Phase::Closed || (self.log.is_idle() && !self.checkpoint_in_progress());
        if self.close_pending && self.in_flight.is_empty() && written {
            self.close_pending = false;
            self.phase = Phase::Closed;
            self.wake_at = None;
            self.events.push_back(Event::Closed);
        }
    }

    /// Totals since the journal was opened.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Why the journal has stopped, if it has.
    pub fn failure(&self) -> Option<&JournalError> {
        self.failure.as_ref()
    }

    fn fail(&mut self, error: JournalError) {
        self.events.push_back(Event::Failed(error.clone()));
        self.failure = Some(error);
        self.wake_at = None;
    }

    fn assert_writable(&mut self) {
        assert!(self.phase == Phase::Running, "the journal is closed or read-only");
        self.wake();
    }

    /// Asks to be polled at once.
    fn wake(&mut self) {
        self.wake_at = Some(self.now);
    }

    /// Whether `time` has come. If not, asks to be polled then.
    fn is_due(&mut self, time: u64) -> bool {
        if time > self.now {
            self.wake_at = Some(self.wake_at.map_or(time, |wake_at| wake_at.min(time)));
        }
        time <= self.now
    }
}
