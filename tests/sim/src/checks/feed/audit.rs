//! Goes through one reading at the end of the run, when as much of the log is known as ever will be.

use std::collections::{BTreeMap, BTreeSet};

use tickspool_client::{FeedEvent, Position, Start, Until};
use tickspool_core::{Code, Retention};

use super::filter::Filter;
use super::log::{Entry, Log};
use super::posts::{Cause, EXTENT_BYTES, Posts};
use super::reading::{Delivered, Reading, Seen};
use crate::checks::MessageId;
use crate::tally::{Count, Tally};

type Verdict = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($text:tt)+) => {
        if !$condition {
            return Err(format!($($text)+));
        }
    };
}

pub(super) struct Audit<'a> {
    posts: &'a Posts,
    log: &'a Log,
    reading: &'a Reading,
    tally: &'a mut Tally,
    now: u64,
    /// The reader has been given all that it wants up to here. The epoch is 0 if it is not known.
    cursor: Position,
    /// The start is no sequence, so the messages below this one may be before it.
    unstarted_below: u64,
    /// For each key, the epoch and sequence of the newest message that it was given.
    newest: BTreeMap<u8, (u64, u64)>,
    /// The messages without a key that it was given by way of conflation.
    keyless: BTreeSet<(u64, u64)>,
    /// What a reader of last values has on its screen: the sequence of each key's.
    view: BTreeMap<u8, u64>,
    stage: Stage,
    has_caught_up: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    BeforeSnapshot,
    InSnapshot,
    InLog,
    Ended,
}

fn at(sequence: u64) -> Position {
    Position { epoch: 0, sequence }
}

impl<'a> Audit<'a> {
    pub(super) fn new(reading: &'a Reading, posts: &'a Posts, log: &'a Log, tally: &'a mut Tally) -> Self {
        let (cursor, unstarted_below) = match reading.request.start {
            Some(Start::Sequence(sequence)) => (at(sequence - 1), 0),
            Some(Start::After(position)) => (position, 0),
            Some(Start::LastValues) => (at(0), 0),
            _ => (at(0), u64::MAX),
        };
        let stage = if reading.request.follows_values() { Stage::BeforeSnapshot } else { Stage::InLog };
        let (now, newest, keyless, view, has_caught_up) = Default::default();
        Self { posts, log, reading, tally, now, cursor, unstarted_below, newest, keyless, view, stage, has_caught_up }
    }

    pub(super) fn run(mut self) -> Verdict {
        self.reading.seen.iter().try_for_each(|&(now, seen)| {
            self.now = now;
            self.take(seen)
                .map_err(|fault| format!("{fault}; it was at {:?}, and saw {seen:?} at {now} ns", self.cursor))
        })
    }

    fn take(&mut self, seen: Seen) -> Verdict {
        match seen {
            Seen::Quiet | Seen::LastMessage(_) if self.stage == Stage::Ended => Ok(()),
            _ if self.stage == Stage::Ended => Err("something came after the end".to_owned()),
            Seen::Message(message) => self.take_message(message),
            Seen::Event(event) => self.take_event(event),
            Seen::NotKept => self.check_loss(self.reading.request.anchor.ok_or("a start without a place is not kept")?),
            Seen::Quiet => self.pass_all(|_, _| true),
            Seen::LastMessage(position) => {
                self.pass_through(position)?;
                match self.reading.request.follows_values() {
                    true => self.check_view(position, Count::ViewsChecked),
                    false => Ok(()),
                }
            }
        }
    }

    fn is_lossless(&self) -> bool {
        self.posts.is_lossless(self.reading.request.feed)
    }

    /// A listener of a queue that is not stored misses whatever is posted while it is away.
    fn may_miss(&self) -> bool {
        self.posts.feeds[self.reading.request.feed].durability.is_none() && !self.reading.request.follows_values()
    }

    fn take_message(&mut self, message: Delivered) -> Verdict {
        let Delivered { id, position, is_snapshot, is_conflated, has_left, .. } = message;
        let (request, quote) = (self.reading.request, self.posts.all[id].quote);
        let is_match = request.filter.matches(&quote);
        require!(is_match || (request.follows_values() && (has_left || quote.is_delete)), "the filter excludes it");
        require!(!has_left || !is_match, "it is said to have left a filter that it matches");
        require!(!is_conflated || request.conflates, "it is conflated unasked");
        require!(self.stage == if is_snapshot { Stage::InSnapshot } else { Stage::InLog }, "it is out of place");
        require!(!self.posts.must_be_purged(id, self.reading.asked_at), "it was purged before the open");
        if is_snapshot {
            let key = quote.key.ok_or("a last value has no key")?;
            require!(self.view.insert(key, position.sequence).is_none(), "a snapshot has key {key} twice");
            return Ok(());
        }
        self.check_bounds(&message)?;
        if self.may_miss() && self.cursor.epoch != position.epoch {
            (self.cursor, self.newest) = (Position { sequence: 0, ..position }, BTreeMap::new());
        }
        require!(position.sequence > self.cursor.sequence, "it is a repeat");
        self.unstarted_below = self.unstarted_below.min(position.sequence);
        let place = (position.epoch, position.sequence);
        if !is_conflated {
            let is_next = position.sequence == self.cursor.sequence + 1 || position.sequence == self.unstarted_below;
            let wants_each = request.filter == Filter::All && !request.conflates && !self.may_miss();
            require!(is_next || !wants_each, "there is a gap before it");
            self.pass(self.log.history(position).skip(1))?;
            self.cursor = position;
        }
        let Some(key) = quote.key else {
            require!(!request.conflates || self.keyless.insert(place), "it has no key, and is a repeat");
            return Ok(());
        };
        let before = self.newest.insert(key, place).unwrap_or_default();
        require!(before < place || (before == place && request.conflates), "key {key} goes back from {before:?}");
        self.tally.add(Count::KeysLeft, has_left.into());
        if request.follows_values() && is_match && !quote.is_delete {
            self.view.insert(key, position.sequence);
        } else if self.view.remove(&key).is_some() {
            self.tally.add(Count::KeysDeleted, quote.is_delete.into());
        }
        Ok(())
    }

    fn check_bounds(&self, &Delivered { id, position, arrival, .. }: &Delivered) -> Verdict {
        let (Reading { request, asked_at, opened_at, .. }, posted) = (self.reading, &self.posts.all[id]);
        let bytes_max = self.posts.feeds[request.feed].retention.and_then(|retention| retention.bytes);
        let is_early = match request.start {
            None => self.is_lossless() && posted.acked_at < *asked_at,
            Some(Start::Time(time)) => arrival < time,
            Some(Start::Oldest) if self.is_lossless() && position.sequence < self.unstarted_below => {
                bytes_max.is_some_and(|bytes| self.posts.acked_bytes_after(id, *asked_at) > bytes + EXTENT_BYTES)
            }
            _ => false,
        };
        require!(!is_early, "it is before the start");
        let is_late = match request.until {
            Some(Until::Now) => self.is_lossless() && posted.at > *opened_at,
            Some(Until::Sequence(last)) => position.sequence > last,
            Some(Until::Time(time)) => arrival > time,
            _ => false,
        };
        require!(!is_late, "it is beyond the end");
        Ok(())
    }

    fn take_event(&mut self, event: FeedEvent) -> Verdict {
        let Reading { request, asked_at, .. } = *self.reading;
        let was_acked = |posts: &Posts, entry: &Entry| posts.all[entry.id].acked_at < asked_at;
        match (event, self.stage) {
            (FeedEvent::SnapshotBegin, stage) if request.follows_values() => {
                self.tally.add(Count::SnapshotsRepeated, (stage != Stage::BeforeSnapshot).into());
                (self.view, self.newest, self.keyless) = Default::default();
                self.stage = Stage::InSnapshot;
            }
            (FeedEvent::SnapshotEnd(mark), Stage::InSnapshot) => {
                (self.cursor, self.stage) = (mark, Stage::InLog);
                return self.check_view(mark, Count::SnapshotsChecked);
            }
            (FeedEvent::CaughtUp, Stage::InLog) => {
                require!(!std::mem::replace(&mut self.has_caught_up, true), "it has caught up before");
                return self.pass_all(was_acked);
            }
            (FeedEvent::Lost { first, last }, Stage::InLog) if !request.follows_values() => {
                require!(self.cursor.sequence < first && first <= last, "it has had those");
                self.tally.note(Count::LossesTold);
                self.unstarted_below = self.unstarted_below.min(first);
                if self.is_lossless() {
                    self.pass_through(at(first - 1))?;
                    let newest_lost = self.log.history(at(last)).next().and_then(|(_, entry)| entry);
                    newest_lost.into_iter().try_for_each(|entry| self.check_loss(entry.id))?;
                }
                self.cursor = at(last);
            }
            (FeedEvent::Rewound(position), Stage::InLog) if !request.follows_values() && !self.is_lossless() => {
                self.tally.note(Count::Rewinds);
                self.unstarted_below = self.unstarted_below.min(position.sequence + 1);
                let kept = self.log.history(position).next().and_then(|(_, entry)| entry);
                let is_on_branch = position.sequence == self.cursor.sequence && self.cursor.epoch != 0;
                require!(!is_on_branch || kept.is_none_or(|it| it.position == self.cursor), "it must go further back");
                self.newest.retain(|_, &mut (_, sequence)| sequence <= position.sequence);
                self.keyless.retain(|&(_, sequence)| sequence <= position.sequence);
                self.cursor = position;
            }
            (FeedEvent::End, Stage::InLog) => {
                self.tally.note(Count::ReplaysEnded);
                match request.until.ok_or("it asked for no end")? {
                    Until::Sequence(last) if self.is_lossless() => self.pass_through(at(last))?,
                    Until::Now => self.pass_all(was_acked)?,
                    // A leader with another clock may stamp a message with a time that its predecessor had passed.
                    Until::Time(time) if !self.posts.has_wrong_clock => {
                        self.pass_all(|_, entry| entry.arrival.is_some_and(|arrival| arrival <= time))?;
                    }
                    _ => {}
                }
                self.stage = Stage::Ended;
            }
            _ => return Err(format!("the event has no cause, or is out of place in the stage {:?}", self.stage)),
        }
        Ok(())
    }

    fn check_view(&mut self, mark: Position, count: Count) -> Verdict {
        let is_whole = self.posts.check_values(&self.view, (self.log, mark), self.reading.request.filter, self.now)?;
        self.tally.add(count, is_whole.into());
        Ok(())
    }

    fn check_loss(&mut self, id: MessageId) -> Verdict {
        let cause = self.posts.cause_of_loss(id, self.now).ok_or(format!("message {id} must still be kept"))?;
        if cause == Cause::Room {
            let is_bounded = self.posts.feeds[self.reading.request.feed].retention != Some(Retention::default());
            let is_told = self.tally.get(Count::Notice(Code::RetentionCut)) > 0;
            require!(is_told || !is_bounded, "message {id} went before its retention was over, without an alarm");
        }
        self.tally.note(match cause {
            Cause::NoRetention | Cause::Purge => return Ok(()),
            Cause::Bytes => Count::DroppedForBytes,
            Cause::Age => Count::DroppedForAge,
            Cause::Room => Count::DroppedForRoom,
        });
        Ok(())
    }

    /// The reader must by now have all that it wants of the messages that are `due`, unless the feed can lose them.
    fn pass_all(&mut self, is_due: impl Fn(&Posts, &Entry) -> bool) -> Verdict {
        let is_past = |entry: &&Entry| self.posts.all[entry.id].at < self.now && is_due(self.posts, entry);
        let last = self.log.entries().rev().find(is_past).filter(|_| self.is_lossless());
        last.map(|entry| entry.position).into_iter().try_for_each(|position| self.pass_through(position))
    }

    fn pass_through(&mut self, end: Position) -> Verdict {
        require!(self.stage == Stage::InLog, "it still lacks the last values");
        if end.sequence > self.cursor.sequence {
            self.pass(self.log.history(end))?;
            self.cursor = end;
        }
        Ok(())
    }

    /// The reader has gone past these messages, newest first, and none of them was given to it in sequence.
    fn pass(&mut self, passed: impl Iterator<Item = (u64, Option<Entry>)>) -> Verdict {
        let (Position { epoch, sequence: reached }, is_lossless) = (self.cursor, self.is_lossless());
        if self.may_miss() {
            return Ok(());
        }
        for entry in passed.take_while(|&(sequence, _)| sequence >= reached).filter_map(|(_, entry)| entry) {
            if entry.position.sequence == reached {
                let is_on_branch = is_lossless || epoch == 0 || epoch == entry.position.epoch;
                require!(is_on_branch, "it had a message that the feed has lost, and was not told");
            } else if self.is_owed(&entry) {
                require!(entry.position.sequence < self.unstarted_below, "it never got {entry:?}");
                return self.check_before_start(&entry);
            }
        }
        Ok(())
    }

    fn is_owed(&mut self, entry: &Entry) -> bool {
        let (request, quote) = (self.reading.request, self.posts.all[entry.id].quote);
        let place = (entry.position.epoch, entry.position.sequence);
        let Some(key) = quote.key else { return request.filter.matches(&quote) && !self.keyless.contains(&place) };
        let is_lossless = self.is_lossless();
        let is_later = |newest: &&(u64, u64)| if is_lossless { newest.1 >= place.1 } else { **newest >= place };
        if let Some(&(_, sequence)) = self.newest.get(&key).filter(is_later) {
            self.tally.add(Count::ValuesConflated, (sequence > place.1 && place.1 >= self.unstarted_below).into());
            return false;
        }
        self.view.contains_key(&key)
            || (request.filter.matches(&quote) && !(request.follows_values() && quote.is_delete))
    }

    /// `entry` is the newest message that the reader wants and never got.
    fn check_before_start(&mut self, entry: &Entry) -> Verdict {
        let is_before = match self.reading.request.start {
            Some(Start::Oldest) => return self.check_loss(entry.id),
            Some(Start::Time(time)) => entry.arrival.is_none_or(|arrival| arrival < time),
            _ => self.posts.all[entry.id].at <= self.reading.opened_at,
        };
        require!(is_before, "it began after {entry:?}");
        Ok(())
    }
}
