//! Takes the messages that a reader passes, and pushes those that it wants, at once or by way of its line.

use tickspool_wire::{FeedFlags, Position};

use crate::dispatch::clients::Clients;
use crate::dispatch::feed::line::Line;
use crate::dispatch::feed::output::{Posted, ReaderOutput};
use crate::dispatch::feed::selection::{Choice, Selection};
use crate::dispatch::feed::start::position_before;
use crate::dispatch::round::Round;
use crate::key::Key;

pub(super) struct Sink {
    pub(super) selection: Selection,
    pub(super) line: Line,
    pub(super) output: ReaderOutput,
    pub(super) conflates: bool,
    /// It began before the end of the log, and has not reached that yet.
    is_behind: bool,
}

impl Sink {
    pub(super) fn new(output: ReaderOutput, conflates: bool, is_behind: bool) -> Self {
        Self { selection: Selection::default(), line: Line::default(), output, conflates, is_behind }
    }

    pub(super) fn has_reached_end(&mut self) {
        self.is_behind = false;
    }

    #[inline]
    pub(super) fn can_take(&self, clients: &Clients) -> bool {
        if self.conflates { !self.line.is_full() } else { self.output.is_open(clients) }
    }

    /// Returns whether the message was pushed.
    #[inline(always)]
    pub(super) fn take(&mut self, posted: &Posted<'_>, round: &mut Round<'_>) -> bool {
        let Some(Choice { subscription, has_left }) = self.selection.choose(&posted.message) else { return false };
        if self.conflates && (self.is_behind || !self.line.is_empty() || !self.output.is_open(round.clients)) {
            self.put_in_line(posted, has_left, round.queue.settings().key.as_deref());
            return false;
        }
        self.output.push(posted, subscription, FeedFlags { has_left, ..FeedFlags::default() }, round);
        true
    }

    #[inline(never)]
    fn put_in_line(&mut self, posted: &Posted<'_>, has_left: bool, key: Option<&str>) {
        self.line.put(posted, key.and_then(|name| Key::of(&posted.message.properties(), name)), has_left);
    }

    /// Pushes from the line while the reader can take it. Returns whether any left the line.
    pub(super) fn drain(&mut self, round: &mut Round<'_>) -> bool {
        let steps_before = round.steps;
        while let Some(oldest) = self.line.oldest().filter(|_| self.output.is_open(round.clients)) {
            round.steps += 1;
            self.line.pop(|posted, flags| {
                let Some(subscription) = self.selection.choose_again(&posted.message) else { return };
                if flags.is_conflated {
                    let position = Position { epoch: posted.epoch.0, sequence: posted.sequence.0 };
                    self.output.run_ahead(position, position_before(oldest, round.queue), round.clients);
                }
                self.output.push(posted, subscription, flags, round);
                round.meter.replayed(1, posted.message.data.len());
            });
        }
        round.steps > steps_before
    }
}
