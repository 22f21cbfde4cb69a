//! One reader of a feed: its place in the log, and what it has yet to be told.

mod sink;
mod stock;
mod walk;

use std::cmp::Reverse;
use std::rc::Rc;

use bytes::Bytes;
use tickspool_wire::{FeedFlags, MarkKind, Position, Start, Until};

use self::sink::Sink;
use self::stock::{Recall, Sweep, UnknownKeys};
use self::walk::Walk;
pub(super) use self::walk::{Log, Stop};
use super::output::{Posted, ReaderOutput};
use super::ranking::Ranking;
use super::selection::Served;
use super::snapshot::Snapshot;
use super::start::{Placement, position_before};
use super::tail::{self, Tail};
use crate::dispatch::clients::{Clients, PushTarget};
use crate::dispatch::round::Round;
use crate::id::{Sequence, Timestamp};
use crate::request::{BatchAddress, Subscription};
use crate::store::queue::Queue;

pub(super) struct Reader {
    walk: Walk,
    sink: Sink,
    subscriptions: Vec<Subscription>,
    is_listener: bool,
    /// It has no subscription that is not paused, and waits where it is. In a queue that is not stored, a listener in
    /// that state misses what is posted instead.
    is_holding: bool,
    values: Values,
    /// It is a stock listener that has last values from an earlier leader, and this one has yet to learn their keys.
    recall: Option<Box<Recall>>,
    /// Present for a stock listener that has been sent keys which this leader has not seen it get.
    unknown_keys: Option<UnknownKeys>,
    /// Where it had come to in the log when a snapshot last became due.
    left_log_at: Sequence,
    is_rewound: bool,
    /// The first message of a loss that it has not been told of.
    lost_from: Option<Sequence>,
    catching_up: CatchingUp,
    has_ended: bool,
    /// It has taken something since the last of the feed's chores.
    has_moved: bool,
}

/// Where a reader stands with the last values.
enum Values {
    Unwanted,
    /// It has none, and gets them when it is next served under some filter.
    Due,
    /// It has been sent those before this slot. A stock listener gets the deletes of a sweep first.
    Sending(Rc<Snapshot>, usize, Option<Sweep>),
    /// It has them from an earlier connection, and its filter is not known yet.
    Resumed,
    Sent,
}

#[derive(Clone, Copy)]
enum CatchingUp {
    Behind,
    /// It has read this far, and is told so once it has been sent all that it conflated on the way.
    ReadTo(Sequence),
    Done,
}

impl Reader {
    pub(super) fn new(placement: &Placement, mut output: ReaderOutput, queue: &Queue) -> Self {
        let &Placement { request, next, until, wants_values, has_values, values_held, is_rewound, .. } = placement;
        (output.newest_conflated, output.values_held) = (request.newest_conflated, values_held);
        let from = if let Start::Time(time) = request.start { time } else { 0 };
        let to = if let Some(Until::Time(time)) = request.until { time } else { u64::MAX };
        let values = match (wants_values, has_values || !queue.settings().keeps_last_values) {
            (false, _) => Values::Unwanted,
            (true, true) => Values::Resumed,
            (true, false) => Values::Due,
        };
        let recall = (has_values && !output.takes_marks).then(|| Box::new(Recall::new(next)));
        Self {
            walk: Walk::new(next..until, Timestamp(from)..=Timestamp(to)),
            sink: Sink::new(output, request.conflates, next < queue.next),
            subscriptions: Vec::new(),
            is_listener: placement.is_listener(),
            is_holding: !placement.is_listener() || queue.settings().is_journaled(),
            // A new snapshot says all that there is to say of a rewind.
            is_rewound: is_rewound && !matches!(values, Values::Due),
            values,
            recall,
            unknown_keys: values_held.has_keys.then_some(UnknownKeys::Untraceable),
            left_log_at: next,
            lost_from: None,
            catching_up: if placement.is_listener() { CatchingUp::Done } else { CatchingUp::Behind },
            has_ended: false,
            has_moved: false,
        }
    }

    pub(super) fn target(&self) -> PushTarget {
        self.sink.output.target
    }

    pub(super) fn is_listener(&self) -> bool {
        self.is_listener
    }

    pub(super) fn subscriptions(&self) -> &[Subscription] {
        &self.subscriptions
    }

    pub(super) fn served(&self) -> &Served {
        self.sink.selection.served()
    }

    /// The oldest message that it has yet to be sent or to pass over.
    pub(super) fn oldest_owed(&self) -> Sequence {
        self.sink.line.oldest().or(self.lost_from).unwrap_or(self.walk.next)
    }

    /// The next message that it will read from the log, unless it needs none.
    pub(super) fn next(&self) -> Option<Sequence> {
        (!self.has_ended && !matches!(self.values, Values::Due)).then_some(self.walk.next)
    }

    /// When its end comes, if that is a time.
    pub(super) fn ends_at(&self) -> Option<Timestamp> {
        self.walk.ends_at().filter(|_| !self.has_ended && !self.is_holding)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(super) fn take_echo(&mut self, position: Position) {
        self.sink.output.take_echo(position);
    }

    pub(super) fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.sink.output.unreported)
    }

    pub(super) fn loaded(&mut self, address: BatchAddress, batches: &Bytes) {
        self.walk.ahead.loaded(address, batches);
    }

    /// Replaces its subscriptions, and returns the old ones. [`rank`](Self::rank) must follow.
    pub(super) fn subscribe(&mut self, mut subscriptions: Vec<Subscription>) -> Vec<Subscription> {
        subscriptions.sort_by_key(|subscription| Reverse(subscription.priority));
        std::mem::replace(&mut self.subscriptions, subscriptions)
    }

    /// Works out which of its subscriptions are served. With `are_new`, they have just been replaced.
    pub(super) fn rank(&mut self, ranking: &Ranking, are_new: bool, queue: &Queue) {
        let active = self.subscriptions.iter().filter(|subscription| !subscription.is_paused());
        let may_hold = !self.is_listener || queue.settings().is_journaled();
        let was_holding = std::mem::replace(&mut self.is_holding, may_hold && active.clone().next().is_none());
        if self.is_holding {
            return;
        }
        let served: Served = active.clone().filter(|it| !self.is_listener || ranking.is_top(it)).cloned().collect();
        let expressions = |served: &Served| Vec::from_iter(served.iter().map(|it| it.expression.clone()));
        let is_same_filter = expressions(&served) == expressions(self.served());
        if is_same_filter && !are_new {
            return;
        }
        let unread = Some(queue.next).filter(|&end| self.is_listener && !was_holding && self.walk.next < end);
        self.sink.selection.serve(served, unread, are_new.then(|| active.cloned().collect()).as_ref());

        // Which keys a reader has is not kept across connections, so one that can lose keys starts again. A stock
        // listener reads on from the log instead, since a snapshot would not tell it of the deletes that lie there.
        let can_lose_keys = queue.settings().last_value_key().is_some_and(|key| self.sink.selection.can_lose(key));
        let is_filter_kept = self.sink.output.values_held.filter.is_none_or(|it| it == self.sink.selection.digest());
        let can_read_on = (!can_lose_keys || self.recall.is_some()) && is_filter_kept;
        match self.values {
            Values::Resumed if can_read_on && !self.served().is_empty() => self.values = Values::Sent,
            Values::Resumed => self.restart_values(queue),
            _ if !is_same_filter => self.restart_values(queue),
            _ => {}
        }
    }

    /// What the reader has of the last values is no longer good, if it wants them.
    pub(super) fn restart_values(&mut self, queue: &Queue) {
        if !queue.settings().keeps_last_values {
            (self.recall, self.sink.output.sent_keys) = (None, None);
            self.unknown_keys = self.sink.output.values_held.has_keys.then_some(UnknownKeys::Untraceable);
            self.sink.selection.forget_keys();
        } else if !matches!(self.values, Values::Unwanted | Values::Due) {
            self.left_log_at = self.walk.next;
            (self.values, self.lost_from, self.is_rewound) = (Values::Due, None, false);
            (self.sink.line, self.walk.ahead) = Default::default();
        }
    }

    /// Retained messages have been purged, so it must not be given those that it has read ahead.
    pub(super) fn forget_read_ahead(&mut self) {
        self.walk.ahead = Default::default();
    }

    /// Whether an index on its subscriptions' guards finds every message that it must look at.
    pub(super) fn is_indexable(&self, queue: &Queue) -> bool {
        let key = queue.settings().last_value_key().filter(|_| !matches!(self.values, Values::Unwanted));
        let must_guard = key.filter(|key| self.sink.selection.can_lose(key));
        let is_guarded = |subscription: &Subscription| {
            subscription.expression.guard_property().is_some_and(|name| must_guard.is_none_or(|key| key == name))
        };
        !self.walk.has_bounds() && self.served().iter().all(is_guarded)
    }

    /// Whether it has been given everything below `end`, and has nothing to be told.
    pub(super) fn is_idle_at(&self, end: Sequence) -> bool {
        let has_values =
            matches!(self.values, Values::Unwanted | Values::Resumed | Values::Sent) && self.recall.is_none();
        let is_told = !self.is_rewound && matches!(self.catching_up, CatchingUp::Done);
        let is_served = has_values && is_told && self.oldest_owed() == end && self.sink.selection.is_settled();
        !self.is_holding && (is_served || (self.served().is_empty() && matches!(self.values, Values::Due)))
    }

    /// It has been found by the index up to `next`, and walks from there.
    pub(super) fn walk_from(&mut self, next: Sequence) {
        self.walk.next = self.walk.next.max(next);
    }

    /// Gives it a message that the index has found, unless it has had that one. Returns false if it cannot take it.
    #[inline]
    pub(super) fn offer(&mut self, posted: &Posted<'_>, round: &mut Round<'_>) -> bool {
        if self.walk.next > posted.sequence {
            return true;
        }
        let is_open = self.sink.output.is_open(round.clients);
        if is_open && self.sink.take(posted, round) {
            round.meter.pushed(posted.message.data.len(), round.now.0.saturating_sub(posted.arrival.0));
        }
        self.walk.next = posted.sequence + u64::from(is_open);
        is_open
    }

    /// A batch is leaving the tail of a queue that is not stored. A listener that has not passed it loses what it wanted.
    pub(super) fn miss(&mut self, bytes: &Bytes, queue: &Queue) {
        let batch = tail::parse(bytes);
        let Some(next) = self.next().filter(|&next| next < batch.sequences().end) else { return };
        if self.follows_values(queue) {
            return self.restart_values(queue);
        }
        self.sink.selection.pass(next);
        let unread = batch.messages().skip(next.0.saturating_sub(batch.sequences().start.0) as usize);
        let wanted = unread.filter(|message| self.sink.selection.choose(message).is_some()).count();
        self.sink.output.count_lost(wanted as u64);
        self.walk.next = batch.sequences().end;
    }

    /// Gives it what it is owed, as far as it can take that.
    pub(super) fn deliver(&mut self, log: &mut Log<'_>, round: &mut Round<'_>) -> Stop {
        self.notice_loss(log.tail, round);
        if self.is_holding || self.has_ended {
            return Stop::Blocked;
        }
        let steps_before = round.steps;
        let stop = self.send_values(log, round).unwrap_or_else(|| self.send_log(log, round));
        self.has_moved |= round.steps > steps_before;
        if stop != Stop::AtEnd || !self.sink.line.is_empty() {
            round.clients.await_credit(self.target(), round.steps > steps_before);
        }
        stop
    }

    /// Runs about once a second while anything happens. Returns whether it should run again even if nothing does.
    pub(super) fn do_chores(&mut self, are_snapshots_scarce: bool, queue: &Queue, clients: &mut Clients) -> bool {
        self.sink.line.release_memory();
        if !std::mem::take(&mut self.has_moved) && (self.is_holding || !self.sink.output.is_open(clients)) {
            self.forget_read_ahead();
            if are_snapshots_scarce && matches!(self.values, Values::Sending(..)) {
                self.restart_values(queue);
            }
        } else if !self.is_holding && !self.has_ended && !self.is_rewound && self.sink.output.is_open(clients) {
            // Or a reader whose filter seldom matches would resume from far back, where nothing may be kept.
            self.tell_progress(queue, clients);
        }
        !self.walk.ahead.is_empty() || matches!(self.values, Values::Sending(..))
    }

    fn follows_values(&self, queue: &Queue) -> bool {
        queue.settings().keeps_last_values && !matches!(self.values, Values::Unwanted)
    }

    fn position(&self, queue: &Queue) -> Position {
        position_before(self.oldest_owed(), queue)
    }

    fn mark(&mut self, kind: MarkKind, round: &mut Round<'_>) {
        self.sink.output.mark(kind, Some(self.position(round.queue)), round.clients);
    }

    fn tell_progress(&mut self, queue: &Queue, clients: &mut Clients) {
        let (has_position, position) =
            (!matches!(self.values, Values::Due | Values::Sending(..)), self.position(queue));
        if has_position && queue.settings().is_journaled() && self.sink.output.told != Some(position.sequence) {
            self.sink.output.mark(MarkKind::Progress, Some(position), clients);
        }
    }

    /// Moves the reader on if its next message is no longer kept. A snapshot makes good any loss.
    fn notice_loss(&mut self, tail: &Tail, round: &Round<'_>) {
        let Some(next) = self.next() else { return };
        let Some(kept) = self.walk.first_kept_if_overtaken(tail, round) else { return };
        if self.follows_values(round.queue) {
            return self.restart_values(round.queue);
        }
        if self.sink.output.takes_marks && round.queue.settings().is_journaled() {
            // An earlier connection may have given it newer values than those that wait, and the loss may hide that.
            let is_stale = self.sink.output.newest_conflated.is_some_and(|newest| newest.sequence >= next.0);
            let waiting = is_stale.then(|| std::mem::take(&mut self.sink.line).oldest()).flatten();
            self.lost_from.get_or_insert(waiting.unwrap_or(next));
            self.sink.output.unreported += if self.is_listener { kept - next } else { 0 };
        } else if !self.served().is_empty() || self.is_holding {
            self.sink.output.count_lost(kept - next);
        }
        self.walk.next = kept;
    }

    /// `None` once the reader has the last values, or if it wants none.
    fn send_values(&mut self, log: &mut Log<'_>, round: &mut Round<'_>) -> Option<Stop> {
        if let Some(recall) = self.recall.as_mut().filter(|_| !self.sink.selection.served().is_empty()) {
            if let Some(stop) = recall.advance(&mut self.sink, log, round) {
                return Some(stop);
            }
            (self.unknown_keys, self.recall) = (self.unknown_keys.and(Some(recall.missed)), None);
        }
        if matches!(self.values, Values::Due) {
            let Some(values) = log.values else {
                // The domain has stopped keeping them.
                (self.values, self.walk.next) = (Values::Sent, round.queue.next);
                return None;
            };
            if self.served().is_empty() || !self.sink.output.is_open(round.clients) {
                return Some(Stop::Blocked);
            }
            if self.unknown_keys.take().is_some_and(|keys| keys.remain_at(self.left_log_at)) {
                let reason = format!("its listener of {} may have keys that have been deleted", round.queue.uri());
                self.sink.output.evict(reason, round);
                self.has_ended = true;
                return Some(Stop::Blocked);
            }
            self.sink.output.values_held.filter = Some(self.sink.selection.digest());
            let snapshot = log.snapshots.take(values, self.served(), round.queue);
            let key = round.queue.settings().last_value_key();
            self.sink.selection.restart(key);
            let sweep = key.filter(|_| !self.sink.output.takes_marks).map(|key| Sweep::begin(key, &mut self.sink, log));
            self.sink.output.mark(MarkKind::SnapshotBegin, None, round.clients);
            (self.walk.next, self.values) = (snapshot.end, Values::Sending(snapshot, 0, sweep));
        }
        let Values::Sending(snapshot, next_slot, sweep) = &mut self.values else { return None };
        // The store runs ahead of the log, so the newest values may not be durable yet.
        if round.visible < snapshot.end {
            return Some(Stop::Blocked);
        }
        if let Some(stop) = sweep.as_mut().and_then(|sweep| sweep.advance(snapshot, &mut self.sink, log, round)) {
            return Some(stop);
        }
        *sweep = None;
        for (slot, value) in snapshot.values.iter_from(*next_slot) {
            *next_slot = slot;
            if !self.sink.output.is_open(round.clients) {
                return Some(Stop::Blocked);
            } else if !log.take_step(round) {
                return Some(Stop::Yielded);
            }
            let (message, sequence, epoch, arrival) = (value.message(), value.sequence, value.epoch, value.arrival);
            if let Some(choice) = self.sink.selection.choose(&message) {
                let flags = FeedFlags { is_snapshot: true, ..FeedFlags::default() };
                self.sink.output.push(
                    &Posted { message, buffer: None, sequence, epoch, arrival },
                    choice.subscription,
                    flags,
                    round,
                );
                round.meter.replayed(1, message.data.len());
            }
        }
        self.values = Values::Sent;
        self.mark(MarkKind::SnapshotEnd, round);
        None
    }

    fn send_log(&mut self, log: &mut Log<'_>, round: &mut Round<'_>) -> Stop {
        if self.is_rewound || self.lost_from.is_some() {
            self.drain_line(round);
            if !self.sink.line.is_empty() || !self.sink.output.is_open(round.clients) {
                return Stop::Blocked;
            }
            if std::mem::take(&mut self.is_rewound) {
                self.mark(MarkKind::Rewound, round);
            }
            self.lost_from.take().into_iter().for_each(|first| self.mark(MarkKind::Lost { first: first.0 }, round));
        }
        let stop = self.walk.advance(&mut self.sink, log, round);
        if stop == Stop::AtEnd {
            self.sink.has_reached_end();
            self.sink.selection.reach_end(self.walk.next);
            if matches!(self.catching_up, CatchingUp::Behind) && !self.walk.is_over() {
                self.catching_up = CatchingUp::ReadTo(self.walk.next);
            }
        }
        let was_full = self.sink.line.is_full();
        if stop == Stop::AtEnd || was_full {
            self.drain_line(round);
        }
        if matches!(self.catching_up, CatchingUp::ReadTo(end) if self.oldest_owed() >= end) {
            self.catching_up = CatchingUp::Done;
            self.mark(MarkKind::CaughtUp, round);
        }
        if self.walk.is_over() && self.sink.line.is_empty() {
            self.has_ended = true;
            self.forget_read_ahead();
            self.mark(MarkKind::End, round);
        }
        if was_full && !self.sink.line.is_full() { Stop::Yielded } else { stop }
    }

    fn drain_line(&mut self, round: &mut Round<'_>) {
        if self.sink.drain(round) {
            self.tell_progress(round.queue, round.clients);
        }
    }
}
