//! What one reader asked for, and all that it was given, from its open to its close.

use std::time::SystemTime;

use tickspool_client::{FeedEvent, Position, QueueOptions, Start, Until};

use super::filter::Filter;
use crate::checks::MessageId;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) feed: usize,
    /// `None` for a listener.
    pub(crate) start: Option<Start>,
    /// The message whose position or time the start was taken from.
    pub(crate) anchor: Option<MessageId>,
    pub(crate) until: Option<Until>,
    pub(crate) filter: Filter,
    pub(crate) conflates: bool,
}

impl Request {
    pub(crate) fn plain(feed: usize, start: Option<Start>) -> Self {
        Self { feed, start, anchor: None, until: None, filter: Filter::All, conflates: false }
    }

    pub(crate) fn options(&self) -> QueueOptions {
        let options = QueueOptions::reader().subscribe(self.filter.subscription());
        let options = self.start.into_iter().fold(options, QueueOptions::start);
        let options = self.until.into_iter().fold(options, QueueOptions::until);
        if self.conflates { options.conflate() } else { options }
    }

    pub(super) fn follows_values(&self) -> bool {
        self.start == Some(Start::LastValues)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Delivered {
    pub(super) id: MessageId,
    pub(super) position: Position,
    pub(super) arrival: SystemTime,
    pub(super) is_snapshot: bool,
    pub(super) is_conflated: bool,
    pub(super) has_left: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Seen {
    Message(Delivered),
    Event(FeedEvent),
    NotKept,
    /// Nothing has been posted for seconds, and no fault is left, so the reader must have all that it wants.
    Quiet,
    /// The reader is still open at the end of the run, when this is the feed's newest message.
    LastMessage(Position),
}

pub(super) struct Reading {
    pub(super) request: Request,
    pub(super) asked_at: u64,
    pub(super) opened_at: u64,
    pub(super) is_open: bool,
    /// Each with its time.
    pub(super) seen: Vec<(u64, Seen)>,
}
