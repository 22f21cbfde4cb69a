//! What Python asks to read, as the client's options.

use std::time::{Duration, SystemTime};

use pyo3::prelude::*;
use tickspool_client::modes::Source;
use tickspool_client::{Position, QueueOptions, Start, Subscription, Until};

/// The Python part's `Reading`, which has checked its values.
#[derive(FromPyObject, Clone)]
pub(crate) struct Reading {
    pub(crate) uri: String,
    subscription: Option<String>,
    /// Each is a kind, and up to two numbers.
    start: Option<(String, u64, u64)>,
    until: Option<(String, u64, u64)>,
    conflate: bool,
    window: u64,
    window_bytes: u64,
    priority: i32,
    keep: bool,
    accept_new_queue: bool,
}

impl Reading {
    fn subscription(&self) -> Subscription {
        let matching = self.subscription.as_ref().map_or_else(Subscription::all, Subscription::matching);
        matching.max_unconfirmed_messages(self.window).max_unconfirmed_bytes(self.window_bytes).priority(self.priority)
    }

    pub(crate) fn start(&self) -> Option<Start> {
        self.start.as_ref().map(|&(ref kind, number, epoch)| match kind.as_str() {
            "sequence" => Start::Sequence(number),
            "time" => Start::Time(time(number)),
            "after" => Start::After(Position { epoch, sequence: number }),
            "last-values" => Start::LastValues,
            _ => Start::Oldest,
        })
    }

    pub(crate) fn options(&self) -> QueueOptions {
        let until = self.until.as_ref().map(|&(ref kind, number, _)| match kind.as_str() {
            "sequence" => Until::Sequence(number),
            "time" => Until::Time(time(number)),
            _ => Until::Now,
        });
        let mut options = QueueOptions::reader().subscribe(self.subscription());
        options = self.start().into_iter().fold(options, QueueOptions::start);
        options = until.into_iter().fold(options, QueueOptions::until);
        options = if self.conflate { options.conflate() } else { options };
        if self.keep { options.keep() } else { options }
    }

    pub(crate) fn source(&self) -> Source {
        let source = Source::new(&self.uri).subscribe(self.subscription());
        if self.accept_new_queue { source.accept_new_queue() } else { source }
    }
}

fn time(nanoseconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds)
}
