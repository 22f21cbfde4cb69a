//! Feeds: a reader gets exactly what it asked for, or is told what it has missed, and misses nothing without a cause.
//!
//! | Part | Job |
//! |---|---|
//! | `posts`, `filter` | what was posted, and who wants it |
//! | `reading`, `log` | what each reader was given, and the log that those add up to |
//! | `audit` | holds each reading against the log |

mod audit;
mod filter;
mod log;
mod posts;
mod reading;

use std::collections::{BTreeMap, BTreeSet};

use tickspool_client::{AckStatus, Error, FeedEvent, Message, Position, Start};
use tickspool_core::{Code, Durability};

use self::audit::Audit;
pub(crate) use self::filter::{Filter, Quote};
pub(crate) use self::log::Entry;
use self::log::Log;
use self::posts::{Posted, Posts, Purge};
pub(crate) use self::reading::Request;
use self::reading::{Delivered, Reading, Seen};
use super::{Ledger, MessageId, payload};
use crate::env::{Env, NEVER};
use crate::plan::Plan;
use crate::tally::{Count, Tally};

/// Counts opens from 0.
pub(crate) type ReadingId = usize;

/// What a restored backup holds of one feed. Each message is its sequence and its payload.
pub(crate) struct RestoredFeed {
    pub(crate) feed: usize,
    pub(crate) next: u64,
    pub(crate) retained: Vec<(u64, Vec<u8>)>,
    pub(crate) values: Vec<(u64, Vec<u8>)>,
}

struct Backup {
    feed: usize,
    began_at: u64,
    ended_at: u64,
    /// The newest message, and the one before the oldest that is retained.
    last: u64,
    last_dropped: u64,
    values: BTreeMap<u8, u64>,
}

pub(crate) struct FeedLedger {
    posts: Posts,
    logs: Vec<Log>,
    readings: Vec<Reading>,
    backups: Vec<Backup>,
    pub(crate) unanswered: usize,
}

impl FeedLedger {
    pub(crate) fn new(plan: &Plan) -> Self {
        let logs = plan.feeds.iter().map(|feed| Log::new(feed.is_lossless(plan.members))).collect();
        Self { posts: Posts::new(plan), logs, readings: Vec::new(), backups: Vec::new(), unanswered: 0 }
    }

    pub(crate) fn next_id(&self) -> MessageId {
        self.posts.all.len()
    }

    pub(crate) fn posted(&mut self, feed: usize, quote: Quote, bytes: usize, env: &Env) {
        env.say(format_args!("quote {}: posted to feed {feed}, {bytes} bytes, {quote:?}", self.next_id()));
        self.unanswered += 1;
        self.posts.all.push(Posted { feed, quote, bytes, at: env.now, acked_at: NEVER, is_refused: false });
    }

    /// The publisher keeps little pending, so only the other queues or the file system can fill a journal.
    pub(crate) fn answered(&mut self, id: MessageId, status: AckStatus, queues: &Ledger, env: &mut Env) {
        env.say(format_args!("quote {id}: {status:?}"));
        env.trace([id as u64, status as u64]);
        self.unanswered -= 1;
        let posted = &mut self.posts.all[id];
        let is_stored = self.posts.feeds[posted.feed].durability.is_some();
        match status {
            AckStatus::Success => posted.acked_at = env.now,
            // The client says this of a post that was refused when it was sent again.
            AckStatus::Unknown if !is_stored || queues.may_be_full() => {}
            AckStatus::StorageFailure if is_stored && queues.may_be_full() => posted.is_refused = true,
            _ => panic!("feed {} answered quote {id} with {status:?} for no reason", posted.feed),
        }
    }

    /// Returns its number.
    pub(crate) fn purge_begun(&mut self, feed: usize, env: &Env) -> usize {
        env.say(format_args!("a purge of feed {feed} begins"));
        self.posts.purges.push(Purge { feed, began_at: env.now, ended_at: NEVER });
        self.posts.purges.len() - 1
    }

    pub(crate) fn purge_done(&mut self, number: usize, env: &mut Env) {
        env.tally.note(Count::FeedPurges);
        self.posts.purges[number].ended_at = env.now;
    }

    /// A message of the feed that some reader has seen, more often a recent one.
    pub(crate) fn any_entry(&self, feed: usize, env: &mut Env) -> Option<Entry> {
        let entries = Vec::from_iter(self.logs[feed].entries().rev().filter(|entry| entry.arrival.is_some()));
        let reach = if env.rng.bool() { entries.len() } else { 20 };
        env.rng.choice(&entries[..reach.min(entries.len())]).map(|&&entry| entry)
    }

    pub(crate) fn asked(&mut self, request: Request, env: &Env) -> ReadingId {
        env.say(format_args!("reading {}: {request:?}", self.readings.len()));
        self.readings.push(Reading { request, asked_at: env.now, opened_at: NEVER, is_open: false, seen: Vec::new() });
        self.readings.len() - 1
    }

    pub(crate) fn opened(&mut self, number: ReadingId, result: Result<(), Error>, env: &mut Env) {
        env.say(format_args!("reading {number}: opened with {result:?}"));
        let reading = &mut self.readings[number];
        match result {
            Ok(()) => (reading.opened_at, reading.is_open) = (env.now, true),
            Err(Error::NotKept { .. }) => {
                env.tally.note(Count::StartsNotKept);
                reading.seen.push((env.now, Seen::NotKept));
            }
            Err(Error::UnknownPosition { .. }) if !self.posts.is_lossless(reading.request.feed) => {
                env.tally.note(Count::StartsUnknown);
            }
            Err(error) => panic!("{:?} is refused: {error}", reading.request),
        }
    }

    pub(crate) fn closed(&mut self, number: ReadingId, env: &Env) {
        env.say(format_args!("reading {number}: closed"));
        self.readings[number].is_open = false;
    }

    pub(crate) fn told(&mut self, number: ReadingId, event: FeedEvent, env: &Env) {
        env.say(format_args!("reading {number}: {event:?}"));
        self.readings[number].seen.push((env.now, Seen::Event(event)));
    }

    pub(crate) fn delivered(&mut self, number: ReadingId, message: &Message, env: &mut Env) {
        let feed = self.readings[number].request.feed;
        let (id, reading) = (self.identify(feed, message.payload()), &mut self.readings[number]);
        let (position, arrival) = message.position().zip(message.arrival()).expect("the client asks for stamps");
        let (is_snapshot, is_conflated) = (message.is_snapshot(), message.is_conflated());
        let delivered =
            Delivered { id, position, arrival, is_snapshot, is_conflated, has_left: message.has_left_filter() };
        env.say(format_args!("reading {number}: {delivered:?}"));
        env.trace([number as u64, position.epoch, position.sequence]);
        env.tally.note(Count::FeedDeliveries);
        assert_eq!(message.is_delete(), self.posts.all[id].quote.is_delete, "quote {id} arrived with other properties");

        self.logs[feed].learn(Entry { id, position, arrival: Some(arrival) });
        let before = reading.seen.iter().rev().find_map(|(_, seen)| match *seen {
            Seen::Message(it) => Some(Some(it.position).filter(|_| !it.is_snapshot && !it.is_conflated)),
            Seen::Event(FeedEvent::Rewound(position) | FeedEvent::SnapshotEnd(position)) => Some(Some(position)),
            Seen::Event(FeedEvent::CaughtUp) | Seen::Quiet => None,
            _ => Some(None),
        });
        if let Some(before) = before.flatten().filter(|_| self.posts.feeds[feed].durability.is_some() && !is_conflated)
        {
            env.tally.add(Count::ReadsAcrossEpochs, (before.epoch != position.epoch).into());
            self.logs[feed].link(before, position);
        }
        reading.seen.push((env.now, Seen::Message(delivered)));
    }

    fn identify(&self, feed: usize, payload: &[u8]) -> MessageId {
        let id = payload::id_of(payload).filter(|&id| self.posts.all.get(id).is_some_and(|it| it.feed == feed));
        let id = id.unwrap_or_else(|| panic!("feed {feed} has a message that nobody posted to it"));
        assert!(payload::is_intact(payload, id, self.posts.all[id].bytes), "quote {id} has another payload");
        id
    }

    pub(crate) fn note_quiet(&mut self, env: &Env) {
        self.readings.iter_mut().filter(|it| it.is_open).for_each(|it| it.seen.push((env.now, Seen::Quiet)));
    }

    /// The first open reader that has neither reached its end nor been given its feed's newest message.
    pub(crate) fn unfinished(&self) -> Option<ReadingId> {
        self.readings.iter().position(|Reading { request, is_open, seen, .. }| {
            let Some(last) = self.last_entry(request.feed).filter(|_| *is_open) else { return *is_open };
            let is_last = |(_, seen): &(u64, Seen)| match seen {
                Seen::Message(message) => message.id == last.id,
                other => matches!(other, Seen::Event(FeedEvent::End)),
            };
            // Its start may be the time of a message that was lost, from a clock that was ahead.
            let starts_later = matches!(request.start, Some(Start::Time(time)) if last.arrival < Some(time));
            !starts_later && !seen.iter().rev().any(is_last)
        })
    }

    fn last_entry(&self, feed: usize) -> Option<Entry> {
        let id = self.posts.all.iter().rposition(|posted| posted.feed == feed)?;
        self.logs[feed].entries().rev().find(|entry| entry.id == id).copied()
    }

    /// Takes a backup that began at `began_at`, and has just been completed.
    pub(crate) fn restored(&mut self, began_at: u64, restored: RestoredFeed, env: &mut Env) {
        let RestoredFeed { feed, next, retained, values } = restored;
        let first = next - retained.len() as u64;
        assert!(retained.iter().map(|it| it.0).eq(first..next), "a backup has a gap in what feed {feed} retains");
        env.tally.add(Count::RetainedInBackups, retained.len() as u64);
        env.tally.add(Count::ValuesInBackups, values.len() as u64);
        // A restore gives every message a new epoch, so only a log with one branch can be compared with it.
        for (sequence, payload) in retained.iter().chain(&values) {
            let (id, position) = (self.identify(feed, payload), Position { epoch: 0, sequence: *sequence });
            if self.posts.is_lossless(feed) {
                self.logs[feed].learn(Entry { id, position, arrival: None });
            }
        }
        let key_of = |payload| self.posts.all[self.identify(feed, payload)].quote.key.expect("a last value has a key");
        let values = values.iter().map(|(sequence, payload)| (key_of(payload), *sequence)).collect();
        if self.posts.feeds[feed].durability == Some(Durability::Quorum) {
            self.backups.push(Backup {
                feed,
                began_at,
                ended_at: env.now,
                last: next - 1,
                last_dropped: first - 1,
                values,
            });
        }
    }

    pub(crate) fn judge(&mut self, queues: &Ledger, env: &mut Env) {
        self.posts.taken_bytes = queues.pending_bytes_max();
        self.posts.has_sent_snapshot = env.tally.get(Count::Notice(Code::SnapshotProgress)) > 0;
        (0..self.logs.len()).for_each(|feed| self.complete_log(feed, &env.tally));
        for number in 0..self.readings.len() {
            let Reading { request, is_open, .. } = self.readings[number];
            let last = self.last_entry(request.feed).filter(|_| is_open);
            self.readings[number].seen.extend(last.map(|entry| (env.now, Seen::LastMessage(entry.position))));
            let audit = Audit::new(&self.readings[number], &self.posts, &self.logs[request.feed], &mut env.tally);
            let plan = self.posts.feeds[request.feed];
            audit.run().unwrap_or_else(|fault| panic!("reading {number}: {fault}\n  {request:?}\n  {plan:?}"));
        }
        for backup in &self.backups {
            self.check_backup(backup).unwrap_or_else(|fault| panic!("in a backup of feed {}, {fault}", backup.feed));
        }
    }

    /// Adds what no reader saw, where the ACKs say what it must be.
    fn complete_log(&mut self, feed: usize, tally: &Tally) {
        if !self.posts.is_lossless(feed) {
            return;
        }
        let stored = self.posts.stored_in_order(feed).filter(|_| tally.get(Count::Notice(Code::StorageFull)) == 0);
        for (id, sequence) in stored.into_iter().flatten().zip(1..) {
            self.logs[feed].learn(Entry { id, position: Position { epoch: 0, sequence }, arrival: None });
        }
        let mut ids = BTreeSet::new();
        for &Entry { id, .. } in self.logs[feed].entries() {
            assert!(ids.insert(id) && !self.posts.all[id].is_refused, "feed {feed} has quote {id} once too often");
        }
    }

    fn check_backup(&self, backup: &Backup) -> Result<(), String> {
        let &Backup { feed, began_at, ended_at, last, last_dropped, ref values } = backup;
        for &Entry { id, position: Position { sequence, .. }, .. } in self.logs[feed].entries() {
            if sequence > last && self.posts.all[id].acked_at < began_at {
                return Err(format!("quote {id} is missing, which was ACKed before it"));
            } else if sequence == last_dropped && self.posts.cause_of_loss(id, ended_at).is_none() {
                return Err(format!("quote {id} is missing, which must still be retained"));
            }
        }
        if self.posts.feeds[feed].keeps_last_values {
            let mark = Position { epoch: 0, sequence: last };
            self.posts.check_values(values, (&self.logs[feed], mark), Filter::All, ended_at)?;
        }
        Ok(())
    }
}
