//! One queue's stored state: which messages exist, and who still wants each.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rangemap::{RangeMap, RangeSet};
use tickspool_wire::Position;
pub(crate) use tickspool_wire::admin::Usage;
use tickspool_wire::control::Backlog;

use super::archive::Archive;
use super::history::History;
use super::payloads::Payloads;
use super::runs::{Run, Runs};
use crate::domain::{Domain, Mode, Settings, dead_letter_domain};
use crate::id::{Epoch, OwnerId, QueueId, Sequence, Timestamp};
use crate::key_slot::KeySlots;
use crate::record::batch::Batch;
use crate::record::{AppSlot, Change, Failure, QueueAddress, Redrive};

pub(crate) type Sequences = RangeSet<Sequence>;

/// Every sequence that a queue can have.
pub(crate) const ALL: Range<Sequence> = Sequence(0)..Sequence(u64::MAX);

/// A message has a run for exactly as long as an app has it pending or the outbox holds it. Retention and last values
/// keep messages apart from that.
#[derive(Clone, Debug)]
pub(crate) struct Queue {
    pub(crate) id: QueueId,
    pub(crate) name: String,
    pub(crate) domain: Arc<Domain>,
    pub(crate) next: Sequence,
    pub(crate) usage: Usage,
    pub(crate) runs: Runs,
    /// Present while the domain has retention.
    pub(crate) archive: Option<Box<Archive>>,
    /// What its last values take. They are in the store, since they are too large to copy with the queue.
    pub(crate) values_usage: Usage,
    /// The sequence at which each epoch began. The latest stays even when its messages are gone.
    pub(crate) epochs: VecDeque<(Sequence, Epoch)>,
    /// In the order of the domain's settings.
    pub(crate) apps: Vec<AppState>,
    pub(crate) outbox: VecDeque<Letter>,
    /// For each message in the outbox, how many letters name it: two apps can give up on the same one.
    pub(crate) in_outbox: BTreeMap<Sequence, u16>,
    pub(crate) last_letter: u64,
    /// For each queue that sends its dead letters here, the number of the last one taken.
    pub(crate) letters_received: BTreeMap<QueueAddress, u64>,
    /// The dead letters that are on their way back to their origin. They stay pending here until it has answered.
    pub(crate) redrive: Option<Box<Redrive>>,
    /// For each queue that has returned dead letters here: the number of its last redrive, and the letters refused of it.
    pub(crate) redrives_received: BTreeMap<QueueAddress, (u64, Vec<Range<Sequence>>)>,
    pub(crate) history: History,
    /// A reader keeps its place by the queue's sequence numbers, so the queue is not collected for being idle.
    pub(crate) is_kept: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct AppState {
    /// The messages that the app has yet to confirm.
    pub(crate) pending: Sequences,
    /// The failed deliveries of pending messages that have had any.
    pub(crate) attempts: RangeMap<Sequence, u8>,
    /// Under order by key in a cluster, the slots whose messages each consumer may be working on.
    pub(crate) key_owners: BTreeMap<OwnerId, KeySlots>,
}

/// A poison message on its way out.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Letter {
    pub(crate) number: u64,
    pub(crate) sequence: Sequence,
    pub(crate) app: String,
    pub(crate) attempts: u8,
    pub(crate) failure: Failure,
}

impl AppState {
    pub(crate) fn failures(&self, sequence: Sequence) -> u8 {
        self.attempts.get(&sequence).copied().unwrap_or(0)
    }

    pub(crate) fn set_key_owner(&mut self, owner: OwnerId, slots: &KeySlots) {
        self.key_owners.values_mut().for_each(|owned| owned.remove_all(slots));
        self.key_owners.entry(owner).or_default().insert_all(slots);
        self.key_owners.retain(|&owner, owned| owner != OwnerId::default() && !owned.is_empty());
    }

    /// The first stretch of pending messages within `range`.
    pub(crate) fn first_pending(&self, range: &Range<Sequence>) -> Option<Range<Sequence>> {
        first_overlap(&self.pending, range)
    }

    /// The newest pending message that is older than `sequence`.
    pub(crate) fn pending_before(&self, sequence: Sequence) -> Option<Sequence> {
        let stretch = self.pending.overlapping(Sequence(0)..sequence).next_back()?;
        Some(Sequence(stretch.end.min(sequence).0 - 1))
    }
}

pub(crate) fn first_overlap(set: &Sequences, range: &Range<Sequence>) -> Option<Range<Sequence>> {
    if range.is_empty() { None } else { set.overlapping(range).next().map(|found| clip(found, range)) }
}

pub(crate) fn count_of(set: &Sequences) -> u64 {
    set.iter().map(|range| range.end - range.start).sum()
}

pub(crate) fn clip(range: &Range<Sequence>, bounds: &Range<Sequence>) -> Range<Sequence> {
    range.start.max(bounds.start)..range.end.min(bounds.end)
}

pub(crate) fn only(sequence: Sequence) -> Range<Sequence> {
    sequence..sequence + 1
}

/// Adds `sequence` to a list of ranges, joining it to the last where it can.
#[inline]
pub(crate) fn extend(ranges: &mut Vec<Range<Sequence>>, sequence: Sequence) {
    match ranges.last_mut() {
        Some(last) if last.end == sequence => last.end += 1,
        _ => ranges.push(only(sequence)),
    }
}

impl Queue {
    pub(crate) fn new(id: QueueId, name: String, domain: Arc<Domain>) -> Self {
        Self {
            id,
            name,
            apps: vec![AppState::default(); domain.settings.apps.len()],
            archive: domain.settings.retention.map(|_| Box::new(Archive::new(Sequence::FIRST, Timestamp(0)))),
            values_usage: Usage::default(),
            domain,
            next: Sequence::FIRST,
            usage: Usage::default(),
            runs: Runs::default(),
            epochs: VecDeque::new(),
            outbox: VecDeque::new(),
            in_outbox: BTreeMap::new(),
            last_letter: 0,
            letters_received: BTreeMap::new(),
            redrive: None,
            redrives_received: BTreeMap::new(),
            history: History::default(),
            is_kept: false,
        }
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.domain.settings
    }

    pub(crate) fn uri(&self) -> String {
        format!("bmq://{}/{}", self.domain.name, self.name)
    }

    /// The URI of the queue that takes this queue's dead letters.
    pub(crate) fn dead_letter_uri(&self) -> String {
        let named = self.settings().dead_letter_queue.clone();
        named.unwrap_or_else(|| format!("bmq://{}/{}", dead_letter_domain(&self.domain.name), self.name))
    }

    /// The number for a new dead letter or redrive. It comes from the clock, because an in-memory queue forgets its last number in
    /// a restart while the destination may remember it.
    pub(crate) fn next_letter(&self, now: Timestamp) -> u64 {
        now.0.max(self.last_letter + 1)
    }

    /// What counts against its quota.
    pub(crate) fn charged(&self) -> Usage {
        let mut charged = self.usage;
        charged += self.values_usage;
        charged
    }

    pub(crate) fn retained_bytes(&self) -> u64 {
        self.archive.as_ref().map_or(0, |archive| archive.record_bytes())
    }

    /// Whether it holds no message: none pending, none retained and no last value.
    pub(crate) fn is_empty(&self) -> bool {
        self.charged().messages == 0 && self.archive.as_ref().is_none_or(|archive| archive.floor() >= self.next)
    }

    /// The floor that the domain's retention asks for at `now`, if that is higher than the present one.
    pub(crate) fn retention_floor(&self, now: Timestamp) -> Option<Sequence> {
        self.archive.as_ref()?.floor_under(self.settings().retention?, now)
    }

    /// When its oldest message outlives its TTL or its retention, which may be now.
    pub(crate) fn expiry_due(&self, now: Timestamp) -> Option<Timestamp> {
        let pending = self.settings().lifetime().and_then(|lifetime| Some(self.runs.first()?.arrival + lifetime));
        let retained = self.archive.as_ref().zip(self.settings().retention).and_then(|(archive, retention)| {
            let by_age = || Some(archive.oldest()?.last_arrival + retention.lifetime()?);
            archive.floor_under(retention, now).map(|_| now).or_else(by_age)
        });
        pending.into_iter().chain(retained).min()
    }

    pub(crate) fn has_letters_to_send(&self) -> bool {
        !self.outbox.is_empty()
    }

    pub(crate) fn slot_of(&self, app: &str) -> Option<AppSlot> {
        self.settings().apps.iter().position(|known| known.name == app).map(|slot| slot as AppSlot)
    }

    /// Whether a new queue in its place would do as well once it is empty: it would store no post twice, and no reader
    /// would lose its place. Readers of exposed sequence numbers use stock SDKs, and so cannot ask for it to be kept.
    pub(crate) fn is_replaceable(&self) -> bool {
        !self.is_relied_on() && self.history.size() == Default::default()
    }

    /// A time before which it will not be replaceable, unless time alone will never make it so.
    pub(crate) fn replaceable_due(&self) -> Option<Timestamp> {
        let due_ms = if self.history.size().has_guids() { self.history.due_ms() } else { 0 };
        (!self.is_relied_on()).then(|| Timestamp(0) + Duration::from_millis(due_ms))
    }

    /// Whether a reader or a named producer keeps its place by this queue.
    fn is_relied_on(&self) -> bool {
        let settings = self.settings();
        let has_exposed_sequences = settings.expose_sequence && settings.is_journaled() && self.next > Sequence::FIRST;
        self.is_kept || has_exposed_sequences || self.history.size().progresses > 0
    }

    pub(crate) fn latest_epoch(&self) -> Option<Epoch> {
        self.epochs.back().map(|&(_, epoch)| epoch)
    }

    pub(crate) fn epoch_of(&self, sequence: Sequence) -> Option<Epoch> {
        self.epochs.iter().rev().find(|&&(first, _)| first <= sequence).map(|&(_, epoch)| epoch)
    }

    /// Whether it cannot have had a message at `position` among those below `end`. It forgets the epochs of messages that
    /// are long gone, and assumes that it had those.
    pub(crate) fn is_foreign(&self, position: Position, end: Sequence) -> bool {
        let sequence = Sequence(position.sequence);
        sequence >= end || self.epoch_of(sequence).is_some_and(|epoch| epoch != Epoch(position.epoch))
    }

    /// An app that the domain does not list has none.
    pub(crate) fn backlog_of(&self, app: &str) -> Backlog {
        let pending = self.slot_of(app).map(|slot| &self.apps[usize::from(slot)].pending);
        Backlog {
            messages: pending.map_or(0, count_of),
            newest: pending.and_then(Sequences::last).map_or(0, |range| range.end.0 - 1),
            end: self.next.0 - 1,
            was_kept: self.is_kept,
        }
    }

    /// The oldest message that any app has pending.
    pub(crate) fn oldest_pending(&self) -> Option<Sequence> {
        self.apps.iter().filter_map(|app| Some(app.pending.first()?.start)).min()
    }

    /// The sequence below which pending messages have expired by `now`, if any has.
    pub(crate) fn expired_below(&self, now: Timestamp) -> Option<Sequence> {
        self.expired_under(self.settings(), now)
    }

    /// The same, if the queue had these settings.
    pub(crate) fn expired_under(&self, settings: &Settings, now: Timestamp) -> Option<Sequence> {
        let lifetime = settings.lifetime()?;
        let has_expired = |run: &Run| run.arrival + lifetime <= now;
        if !has_expired(&self.runs.first()?) {
            return None;
        }
        let below = self.runs.seek(has_expired).map_or(self.next, |run| run.first);
        (self.oldest_pending()? < below).then_some(below)
    }

    /// Stores a batch as pending for every app. Listeners have no claim on a message, so a broadcast queue only counts it.
    pub(crate) fn append(&mut self, batch: &Batch<'_>) {
        let (sequences, epoch) = (batch.sequences(), batch.stamp().epoch);
        if self.latest_epoch() != Some(epoch) {
            self.begin_epoch(sequences.start, epoch);
        }
        self.next = sequences.end;
        if self.settings().mode == Mode::Broadcast || self.apps.is_empty() {
            return;
        }
        let run = Run::of(batch);
        self.usage += Usage { messages: run.count.into(), bytes: run.bytes(&run.sequences()) };
        self.apps.iter_mut().for_each(|app| app.pending.insert(run.sequences()));
        self.runs.push(run, self.settings().is_journaled());
    }

    pub(crate) fn change(&mut self, change: &Change<impl AsRef<[Range<Sequence>]>>, payloads: &mut Payloads) {
        match *change {
            Change::Confirm(app, ref ranges) => {
                ranges.as_ref().iter().for_each(|range| self.release(app.into(), range.clone(), payloads));
            }
            Change::Attempt(app, ref ranges) => {
                ranges.as_ref().iter().for_each(|range| self.count_attempt(app.into(), range.clone()));
            }
            Change::Expire(below) => {
                (0..self.apps.len()).for_each(|app| self.release(app, Sequence(0)..below, payloads));
            }
            Change::Trim(floor) => self.archive.iter_mut().for_each(|archive| archive.trim(floor.min(self.next))),
            // The store has the values.
            Change::DropValues => {}
            Change::DeadLetter { app, sequence, number, failure } => {
                let app = usize::from(app);
                let Some(state) = self.apps.get(app).filter(|state| state.pending.contains(&sequence)) else { return };
                let (name, attempts) = (self.settings().apps[app].name.clone(), state.failures(sequence));
                self.post_letter(Letter { number, sequence, app: name, attempts, failure });
                self.release(app, only(sequence), payloads);
            }
            Change::LetterSent => {
                let Some(Letter { sequence, .. }) = self.outbox.pop_front() else { return };
                match self.in_outbox.get_mut(&sequence) {
                    Some(letters @ 2..) => *letters -= 1,
                    _ => drop(self.in_outbox.remove(&sequence)),
                }
                self.free_unwanted(only(sequence), payloads);
            }
            Change::LetterReceived { source, number } => drop(self.letters_received.insert(source, number)),
            Change::RedriveBegun(ref redrive) => {
                self.last_letter = self.last_letter.max(redrive.number);
                self.redrive = Some(redrive.clone());
            }
            Change::RedriveEnded => self.redrive = None,
            Change::RedriveReceived { source, number, ref refused } => {
                self.redrives_received.insert(source, (number, refused.as_ref().to_vec()));
            }
            Change::KeyOwner(app, owner, ref slots) => {
                self.apps.get_mut(usize::from(app)).into_iter().for_each(|app| app.set_key_owner(owner, slots));
            }
            Change::Keep => self.is_kept = true,
            Change::Progress { producer, progress } => self.history.set_progress(producer, progress),
        }
    }

    pub(crate) fn post_letter(&mut self, letter: Letter) {
        self.last_letter = self.last_letter.max(letter.number);
        *self.in_outbox.entry(letter.sequence).or_default() += 1;
        self.outbox.push_back(letter);
    }

    /// Takes on new settings. An app that is gone releases its messages, and a new one starts with none.
    pub(crate) fn follow(&mut self, domain: Arc<Domain>, now: Timestamp, payloads: &mut Payloads) {
        let old = std::mem::replace(&mut self.domain, domain);
        let archive = self.archive.take().unwrap_or_else(|| Box::new(Archive::new(self.next, now)));
        self.archive = self.settings().retention.map(|_| archive);
        for (slot, app) in old.settings.apps.iter().enumerate() {
            if self.slot_of(&app.name).is_none() {
                self.release(slot, ALL, payloads);
            }
        }
        let mut states = std::mem::take(&mut self.apps);
        let state_of = |app: &crate::domain::App| {
            let slot = old.settings.apps.iter().position(|known| known.name == app.name);
            slot.map(|slot| std::mem::take(&mut states[slot])).unwrap_or_default()
        };
        self.apps = self.domain.settings.apps.iter().map(state_of).collect();
        if old.settings.order_key() != self.settings().order_key() {
            self.apps.iter_mut().for_each(|app| app.key_owners.clear());
        }
    }

    /// The first stretch within `range` that an app or the outbox still wants.
    pub(crate) fn first_wanted(&self, range: &Range<Sequence>) -> Option<Range<Sequence>> {
        if range.is_empty() {
            return None;
        }
        let in_outbox = self.in_outbox.range(range.clone()).next().map(|(&sequence, _)| only(sequence));
        let pending = self.apps.iter().filter_map(|app| app.first_pending(range));
        pending.chain(in_outbox).min_by_key(|wanted| (wanted.start, std::cmp::Reverse(wanted.end)))
    }

    fn begin_epoch(&mut self, first: Sequence, epoch: Epoch) {
        let pending = self.runs.first().map_or(first, |oldest| oldest.first);
        // A reader of a feed names its place by the message before the one that it wants next.
        let readable = self.archive.as_ref().map_or(first, |archive| archive.first_readable());
        let oldest = pending.min(Sequence(readable.0.saturating_sub(self.settings().is_feed().into())));
        self.epochs.push_back((first, epoch));
        while self.epochs.get(1).is_some_and(|&(first, _)| first <= oldest) {
            self.epochs.pop_front();
        }
    }

    fn count_attempt(&mut self, app: usize, mut range: Range<Sequence>) {
        let Some(app) = self.apps.get_mut(app) else { return };
        while let Some(mut part) = app.first_pending(&range) {
            // Go by stretches of equal counts.
            let failures = match app.attempts.overlapping(&part).next() {
                Some((counted, &failures)) if counted.start <= part.start => {
                    part.end = part.end.min(counted.end);
                    failures
                }
                Some((counted, _)) => {
                    part.end = counted.start;
                    0
                }
                None => 0,
            };
            range.start = part.end;
            app.attempts.insert(part, failures.saturating_add(1));
        }
    }

    /// Ends one app's claim on `range`.
    fn release(&mut self, app: usize, mut range: Range<Sequence>, payloads: &mut Payloads) {
        while let Some(part) = self.apps.get(app).and_then(|app| app.first_pending(&range)) {
            let state = &mut self.apps[app];
            state.pending.remove(part.clone());
            if !state.attempts.is_empty() {
                state.attempts.remove(part.clone());
            }
            range.start = part.end;
            self.free_unwanted(part, payloads);
        }
    }

    /// Deletes those of the stored messages in `range` that nobody wants any more.
    fn free_unwanted(&mut self, mut range: Range<Sequence>, payloads: &mut Payloads) {
        while let Some(wanted) = self.first_wanted(&range) {
            self.free(range.start..wanted.start, payloads);
            range.start = wanted.end;
        }
        self.free(range, payloads);
    }

    fn free(&mut self, mut range: Range<Sequence>, payloads: &mut Payloads) {
        while !range.is_empty() {
            let free_part = |run: &mut Run| {
                let part = clip(&run.sequences(), &range);
                let messages = part.end - part.start;
                self.usage -= Usage { messages, bytes: run.bytes(&part) };
                run.live -= messages as u16;
                if run.live == 0 {
                    payloads.remove((self.id, run.first));
                }
                part.end
            };
            range.start = self.runs.update(range.start, free_part).expect("a message that was wanted has a run");
        }
    }
}
