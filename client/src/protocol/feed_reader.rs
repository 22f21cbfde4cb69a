//! A reader's place in a feed, which is where its next connection resumes.
//!
//! The position moves as messages arrive, and not as the application takes them. So the inbox must keep every message
//! that has moved it, also when the connection ends.

use tickspool_wire::control::FeedOpened;
use tickspool_wire::{FeedRequest, Mark, MarkKind, Stamp, Start, Until};

use crate::{FeedEvent, Position};

#[derive(Debug)]
pub(super) struct FeedReader {
    /// What the application has asked for. For a plain listener that is the default.
    request: FeedRequest,
    /// Whether the queue is stored. Only then does a position outlast the connection.
    is_stored: bool,
    position: Option<Position>,
    newest_conflated: Option<Position>,
    has_caught_up: bool,
    has_ended: bool,
}

impl FeedReader {
    pub(super) fn new(request: FeedRequest) -> Self {
        Self {
            request,
            is_stored: false,
            position: None,
            newest_conflated: None,
            has_caught_up: false,
            has_ended: false,
        }
    }

    /// Whether it is a plain listener of a queue that is not stored, whose messages may be dropped and counted.
    #[inline]
    pub(super) fn is_lossy(&self) -> bool {
        !self.can_pause() && !self.request.conflates
    }

    /// A listener of a queue that is not stored would miss what is posted during a pause. If it conflates, its echoes
    /// already bound what it is sent.
    #[inline]
    pub(super) fn can_pause(&self) -> bool {
        self.is_stored || self.request.start != Start::Live
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// What to ask for on a new connection.
    pub(super) fn resumption(&self) -> FeedRequest {
        let resumes_after = self.position.filter(|_| self.is_stored);
        let is_ahead = |newest: &Position| resumes_after.is_some_and(|after| after.sequence < newest.sequence);
        FeedRequest { resumes_after, newest_conflated: self.newest_conflated.filter(is_ahead), ..self.request }
    }

    pub(super) fn opened(&mut self, answer: &FeedOpened, is_stored: bool) {
        self.is_stored = is_stored;
        if self.request.until == Some(Until::Now) {
            self.request.until = Some(Until::Sequence(answer.end));
        }
        // A resumed reader stays where it was until a mark moves it, or a second lost connection could hide a loss.
        self.position = self.position.or(answer.after.as_ref().map(Position::from));
    }

    #[inline]
    pub(super) fn note_message(&mut self, stamp: &Stamp) {
        if stamp.feed.is_in_sequence() {
            self.position = Some(stamp.position());
        } else if stamp.feed.is_conflated && self.newest_conflated.is_none_or(|it| it.sequence < stamp.sequence) {
            self.newest_conflated = Some(stamp.position());
        }
    }

    /// Returns what to tell the application.
    pub(super) fn note_mark(&mut self, &Mark { kind, position, .. }: &Mark) -> Option<FeedEvent> {
        match kind {
            MarkKind::Echo => {}
            MarkKind::SnapshotBegin => (self.position, self.newest_conflated) = (None, None),
            MarkKind::Rewound => (self.position, self.newest_conflated) = (Some(position), None),
            _ => self.position = Some(position),
        }
        match kind {
            MarkKind::Progress | MarkKind::Echo => None,
            MarkKind::SnapshotBegin => Some(FeedEvent::SnapshotBegin),
            MarkKind::SnapshotEnd => Some(FeedEvent::SnapshotEnd(position)),
            // Each new connection or leader says so again.
            MarkKind::CaughtUp => (!std::mem::replace(&mut self.has_caught_up, true)).then_some(FeedEvent::CaughtUp),
            MarkKind::Lost { first } => Some(FeedEvent::Lost { first, last: position.sequence }),
            MarkKind::Rewound => Some(FeedEvent::Rewound(position)),
            MarkKind::End => {
                self.has_ended = true;
                Some(FeedEvent::End)
            }
        }
    }
}
