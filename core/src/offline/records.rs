//! The second pass of a salvage: what is known of one partition's queues.
//!
//! A store cannot be replayed across a hole in its log. So this collects only facts that no missing record could make
//! false: that a sequence was given out, that an app is done with it, that an intact copy lies at some place. Where a
//! fact is missing, a message is delivered again rather than dropped.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeMap;
use tickspool_wire::Guid;

use super::checksums::{Candidate, is_intact};
use super::feed_facts::FeedFacts;
use super::names::KnownNames;
use super::partial_checkpoint::PartialCheckpoint;
use super::settings::NewestSettings;
use crate::catalog::CatalogRecord;
use crate::domain::{Domain, Mode};
use crate::id::{DomainId, Epoch, PartitionId, Place, QueueId, Sequence, Timestamp};
use crate::record::codec::Malformed;
use crate::record::{self, AppSlot, Change, QueueAddress, Record, Structure};
use crate::store::Store;
use crate::store::history::History;
use crate::store::queue::{Letter, Queue, Sequences, clip, only};

/// Where a batch lies in the damaged journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Source {
    pub(super) place: Place,
    pub(super) length: u32,
    /// The mean size of its messages.
    pub(super) message_bytes: u32,
}

/// What is known of one queue.
#[derive(Debug, Default)]
pub(super) struct QueueFacts {
    /// The highest sequence that a message was given, or 0.
    pub(super) last: Sequence,
    pub(super) epoch: Option<Epoch>,
    pub(super) last_arrival: Timestamp,
    pub(super) expired_below: Sequence,
    pub(super) apps: BTreeMap<String, AppFacts>,
    /// Where each message lies that checksums show to be intact.
    pub(super) sources: RangeMap<Sequence, Source>,
    /// The GUIDs of those that are not, as far as they can be read.
    pub(super) damaged_guids: BTreeMap<Sequence, Guid>,
    /// Where those lie whose data alone is damaged.
    pub(super) damaged_sources: BTreeMap<Sequence, Source>,
    pub(super) feed: FeedFacts,
    pub(super) outbox: VecDeque<Letter>,
    pub(super) last_letter: u64,
    pub(super) letters_received: BTreeMap<QueueAddress, u64>,
    pub(super) is_kept: bool,
    /// The GUIDs of the intact messages.
    pub(super) intact_guids: History,
    /// The checkpoint's history, with the progress that named producers have made since.
    pub(super) history: History,
    /// The first sequence from which it is known which messages were stored. It is `None` if the queue's part of the
    /// checkpoint is lost and the log has had no batch for the queue since.
    pub(super) known_from: Option<Sequence>,
    /// The holes that the log had before the queue's last batch.
    pub(super) holes_passed: u64,
}

#[derive(Debug, Default)]
pub(super) struct AppFacts {
    pub(super) done: Sequences,
    pub(super) attempts: RangeMap<Sequence, u8>,
}

/// What survives of one partition.
#[derive(Debug)]
pub struct SurvivingRecords {
    pub(super) partition: PartitionId,
    pub(super) queues: BTreeMap<QueueId, QueueFacts>,
    /// The checkpoint without its queues. The ids of queues that the log deletes are added to it.
    pub(super) base: Store,
    is_base_whole: bool,
    base_index: u64,
    last_index: u64,
    /// The places in the log after the checkpoint where entries are missing.
    pub(super) holes: u64,
    /// Whether any bytes that could have held messages are damaged or gone.
    pub(super) has_damaged_data: bool,
    /// The settings that the partition last took on, and the holes that the log had by then.
    settings: BTreeMap<DomainId, (Arc<Domain>, u64)>,
    /// The names and users that its log sets.
    pub(super) catalog_settings: NewestSettings,
    pub(super) time: Timestamp,
}

impl SurvivingRecords {
    /// Starts from what is left of the partition's checkpoint.
    pub fn new(partition: PartitionId, mut checkpoint: PartialCheckpoint, known: &KnownNames) -> Self {
        let is_base_whole = checkpoint.is_whole();
        checkpoint.close();
        let PartialCheckpoint { store: mut base, index, cut_short, feeds, .. } = checkpoint;
        let stored = std::mem::take(&mut base.queues);
        let mut records = Self {
            partition,
            queues: stored.iter().map(|(&id, queue)| (id, QueueFacts::of(queue, !cut_short.contains(&id)))).collect(),
            is_base_whole,
            base_index: index,
            last_index: index,
            holes: 0,
            has_damaged_data: false,
            settings: base.domains.iter().map(|(&id, share)| (id, (Arc::clone(&share.domain), 0))).collect(),
            catalog_settings: NewestSettings::default(),
            time: base.time,
            base,
        };
        for address in known.queues.keys().filter(|address| address.partition == partition) {
            records.facts(address.queue);
        }
        for (id, part) in feeds.queues {
            let named = || known.latest(known.queues.get(&QueueAddress { partition, queue: id })?.0);
            let domain = stored.get(&id).map(|queue| &queue.domain).or_else(named);
            let key = domain.and_then(|domain| domain.settings.last_value_key());
            records.facts(id).take_feed(FeedFacts::of(part, stored.get(&id).map(|queue| queue.next), key));
        }
        records
    }

    /// The last log entry that it has, in the checkpoint or after it.
    pub fn last_index(&self) -> u64 {
        self.last_index
    }

    /// Whether records are missing, beyond the data of messages.
    pub fn lacks_records(&self) -> bool {
        self.holes > 0 || !self.is_base_whole
    }

    /// Notes that entries may be missing after those that have been added.
    pub fn note_hole(&mut self) {
        self.holes += 1;
    }

    /// Adds a log entry in which at most the data of messages is damaged. Entries must come in the log's order.
    ///
    /// # Errors
    /// The entry holds something that this build cannot read.
    pub fn add_entry(&mut self, known: &KnownNames, index: u64, entry: &[u8], place: Place) -> Result<(), Malformed> {
        // An older entry still has its uses: its batches, and its confirms in case the checkpoint has lost them.
        let is_recent = index > self.base_index;
        if is_recent && std::mem::replace(&mut self.last_index, index) + 1 != index {
            self.note_hole();
        }
        for record in record::records(entry) {
            match record? {
                (span, Record::Put(batch)) => {
                    let place = Place(place.0 + span.start as u64);
                    self.add_batch(Candidate { batch, bytes: &entry[span] }, place, true);
                    let (holes, facts) = (self.holes, self.facts(batch.stamp().queue));
                    if is_recent {
                        facts.feed.note_batch(batch.stamp().first, facts.holes_passed < holes);
                        facts.holes_passed = holes;
                        facts.known_from.get_or_insert(batch.stamp().first);
                    }
                }
                (_, Record::Change(queue, change)) => self.add_change(known, queue, change, is_recent),
                (_, Record::Structure(Structure::Settings(domain))) if is_recent => self.follow(known, domain),
                (_, Record::Structure(Structure::Retire(id))) => self.base.retired.insert(id..QueueId(id.0 + 1)),
                (_, Record::Structure(Structure::Catalog(CatalogRecord::Set(it)))) => self.catalog_settings.note(it),
                (_, Record::Structure(_)) => {}
            }
        }
        Ok(())
    }

    /// Adds the intact bytes of a cold append.
    pub fn add_cold(&mut self, bytes: &[u8], place: Place) {
        for (span, batch) in record::batches(bytes) {
            let place = Place(place.0 + span.start as u64);
            self.add_batch(Candidate { batch, bytes: &bytes[span] }, place, true);
        }
    }

    /// Searches damaged bytes for batches whose own checksums hold.
    pub fn add_damaged(&mut self, bytes: &[u8], place: Place) {
        self.has_damaged_data = true;
        let mut offset = 0;
        while offset < bytes.len() {
            offset += match Candidate::at(&bytes[offset..]) {
                Some(candidate) if candidate.is_proven() => {
                    self.add_batch(candidate, Place(place.0 + offset as u64), false);
                    candidate.bytes.len()
                }
                Some(candidate) => self.add_unproven(candidate),
                None => 1,
            };
        }
    }

    fn facts(&mut self, queue: QueueId) -> &mut QueueFacts {
        self.queues.entry(queue).or_insert_with(|| match self.is_base_whole {
            true => {
                QueueFacts { known_from: Some(Sequence::FIRST), feed: FeedFacts::new_queue(), ..QueueFacts::default() }
            }
            false => QueueFacts::default(),
        })
    }

    /// `is_framed` is false for a batch that a search found, which must not displace one that the journal vouches for.
    fn add_batch(&mut self, Candidate { batch, bytes }: Candidate<'_>, place: Place, is_framed: bool) {
        let (stamp, count) = (batch.stamp(), batch.sequences().end - batch.sequences().start);
        let message_bytes = (batch.data_bytes() as u64 / count.max(1)) as u32;
        let source = Source { place, length: bytes.len() as u32, message_bytes };
        self.time = self.time.max(stamp.arrival);
        let is_remembered =
            stamp.remembered_ms > 0 && stamp.arrival.millis() + u64::from(stamp.remembered_ms) >= self.time.millis();
        let (mut intact, mut damaged) = (Sequences::from([batch.sequences()]), Vec::new());
        let facts = self.facts(stamp.queue);
        let mut guids = facts.intact_guids.for_batch(&stamp);
        for (sequence, message) in (stamp.first.0..).map(Sequence).zip(batch.messages()) {
            if !is_intact(&message) {
                intact.remove(only(sequence));
                damaged.push((sequence, message.guid));
            } else if is_remembered {
                guids.remember(message.guid);
            }
        }
        if batch.sequences().end > facts.last + 1 {
            facts.epoch = Some(stamp.epoch);
        }
        facts.note_end(batch.sequences().end);
        facts.last_arrival = facts.last_arrival.max(stamp.arrival);
        facts.damaged_sources.extend(damaged.iter().map(|&(sequence, _)| (sequence, source)));
        facts.damaged_guids.extend(damaged);
        for range in intact {
            let parts = if is_framed { vec![range] } else { facts.sources.gaps(&range).collect() };
            parts.into_iter().for_each(|part| facts.sources.insert(part, source));
        }
    }

    /// A batch whose checksum fails is lost, but it tells the report what it held. Returns how many of its bytes to pass over.
    fn add_unproven(&mut self, Candidate { batch, bytes }: Candidate<'_>) -> usize {
        let (stamp, mut end) = (batch.stamp(), batch.sequences().end);
        let (mut readable, mut readable_bytes) = (Vec::new(), record::batch::HEADER_BYTES);
        for message in batch.messages().take_while(|message| !message.guid.is_zero() && is_intact(message)) {
            readable.push((stamp.first + readable.len() as u64, message.guid));
            readable_bytes += record::batch::MESSAGE_HEADER_BYTES + message.data.len();
        }
        if readable.is_empty() {
            return 1;
        }
        if readable_bytes == bytes.len() {
            end = stamp.first + readable.len() as u64;
        }
        // A header that follows on from its queue's last batch is unlikely to be the damaged part.
        if let Some(facts) = self.queues.get_mut(&stamp.queue).filter(|facts| stamp.first <= facts.last + 1) {
            if stamp.first == facts.last + 1 {
                facts.note_end(end);
            }
            facts.damaged_guids.extend(readable);
        }
        // The search skips these messages, since a payload could itself look like a batch.
        readable_bytes
    }

    fn add_change(
        &mut self,
        known: &KnownNames,
        queue: QueueId,
        change: Change<Vec<Range<Sequence>>>,
        is_recent: bool,
    ) {
        let address = QueueAddress { partition: self.partition, queue };
        let domain = known.queues.get(&address).and_then(|&(id, _)| self.settings_in_force(known, id, is_recent));
        let name_of = |slot: AppSlot| Some(domain.as_ref()?.settings.apps.get(usize::from(slot))?.name.clone());
        let (lacks_records, facts) = (self.lacks_records(), self.facts(queue));
        match change {
            Change::Confirm(slot, ranges) => {
                ranges.iter().for_each(|range| facts.note_end(range.end));
                if let Some(app) = name_of(slot) {
                    facts.apps.entry(app).or_default().done.extend(ranges);
                }
            }
            Change::Expire(below) => {
                facts.note_end(below);
                facts.expired_below = facts.expired_below.max(below);
            }
            Change::LetterReceived { source, number } => {
                let last = facts.letters_received.entry(source).or_default();
                *last = number.max(*last);
            }
            // Without these, the letters of an unfinished redrive stay in their dead-letter queue, so none is lost.
            Change::RedriveBegun(_) | Change::RedriveEnded | Change::RedriveReceived { .. } => {}
            // No consumer outlasts a salvage or a restore.
            Change::KeyOwner(..) => {}
            Change::Trim(floor) => {
                facts.note_end(floor);
                facts.feed.trim(floor, is_recent);
            }
            Change::DropValues => facts.feed.drop_values(is_recent),
            Change::Keep => facts.is_kept = true,
            _ if !is_recent => {}
            Change::Progress { producer, progress } => facts.history.set_progress(producer, progress),
            Change::Attempt(slot, ranges) => {
                let Some(app) = name_of(slot).map(|app| facts.apps.entry(app).or_default()) else { return };
                ranges.iter().for_each(|range| app.count_attempt(range));
            }
            Change::DeadLetter { app, sequence, number, failure } => {
                facts.note_end(sequence + 1);
                let Some(app) = name_of(app) else { return };
                let state = facts.apps.entry(app.clone()).or_default();
                state.done.insert(only(sequence));
                let attempts = state.attempts.get(&sequence).copied().unwrap_or(0);
                facts.outbox.push_back(Letter { number, sequence, app, attempts, failure });
                facts.last_letter = facts.last_letter.max(number);
            }
            // This record does not say which letter it means, and a missing record may have held that one. A letter that is sent
            // twice does no harm, since its destination knows it by its number.
            Change::LetterSent if lacks_records => {}
            Change::LetterSent => drop(facts.outbox.pop_front()),
        }
    }

    /// Settings that list the apps as they were numbered at this point of the log, if that can be known.
    fn settings_in_force(&self, known: &KnownNames, id: DomainId, is_recent: bool) -> Option<Arc<Domain>> {
        let (latest, taken_on) = (known.latest(id)?, self.settings.get(&id).filter(|_| is_recent));
        if let Some((domain, _)) = taken_on.filter(|(_, holes)| *holes == self.holes) {
            return Some(Arc::clone(domain));
        }
        let names = |domain: &Domain| domain.settings.apps.iter().map(|app| app.name.clone()).collect::<Vec<_>>();
        let has_same_apps = |revision| known.revisions[&id].get(&revision).is_some_and(|it| names(it) == names(latest));
        let mut possible = taken_on.map_or(1, |(domain, _)| domain.revision)..=latest.revision;
        (latest.settings.mode != Mode::Fanout || possible.all(has_same_apps)).then(|| Arc::clone(latest))
    }

    /// Applies a domain's new settings. An app that is certainly new starts with no messages.
    pub(super) fn follow(&mut self, known: &KnownNames, domain: Arc<Domain>) {
        let before = self.settings.insert(domain.id, (Arc::clone(&domain), self.holes));
        let Some((before, holes)) = before else { return };
        let is_new = |name: &&String| before.settings.apps.iter().all(|app| app.name != **name);
        let new_apps = domain.settings.apps.iter().map(|app| &app.name).filter(is_new).filter(|_| holes == self.holes);
        let new_apps = Vec::from_iter(new_apps);
        for (&queue, facts) in &mut self.queues {
            let named = known.queues.get(&QueueAddress { partition: self.partition, queue });
            if named.is_none_or(|&(id, _)| id != domain.id) {
                continue;
            }
            facts.feed.follow(&before.settings, &domain.settings, facts.last + 1, holes == self.holes);
            for &name in &new_apps {
                let done = Sequences::from([Sequence(0)..facts.last + 1]);
                facts.apps.insert(name.clone(), AppFacts { done, attempts: RangeMap::new() });
            }
        }
    }
}

impl QueueFacts {
    /// What a checkpoint says of a queue. Unless `is_whole`, a message that it does not list may be pending all the same.
    fn of(queue: &Queue, is_whole: bool) -> Self {
        let given_out = Sequence(0)..queue.next;
        let apps = queue.settings().apps.iter().zip(&queue.apps).filter(|_| is_whole).map(|(app, state)| {
            let done = state.pending.gaps(&given_out).collect();
            (app.name.clone(), AppFacts { done, attempts: state.attempts.clone() })
        });
        Self {
            last: Sequence(queue.next.0.saturating_sub(1)),
            epoch: queue.latest_epoch(),
            apps: apps.collect(),
            outbox: queue.outbox.clone(),
            last_letter: queue.last_letter,
            letters_received: queue.letters_received.clone(),
            is_kept: queue.is_kept,
            history: queue.history.clone(),
            known_from: is_whole.then_some(Sequence::FIRST),
            ..Self::default()
        }
    }

    /// The floor and the last values show how far the queue had come, even if the part that says so is lost.
    fn take_feed(&mut self, feed: FeedFacts) {
        let newest = feed.values.iter().flat_map(|values| values.iter()).map(|it| (it.sequence, it.epoch)).max();
        if let Some((sequence, epoch)) = newest.filter(|&(sequence, _)| sequence > self.last) {
            (self.last, self.epoch) = (sequence, Some(epoch));
        }
        self.note_end(feed.floor.max(feed.values_since));
        self.feed = feed;
    }

    /// The sequences below `end` were given out.
    fn note_end(&mut self, end: Sequence) {
        self.last = self.last.max(Sequence(end.0.saturating_sub(1)));
    }
}

impl AppFacts {
    fn count_attempt(&mut self, range: &Range<Sequence>) {
        let again = self.attempts.overlapping(range).map(|(part, count)| (clip(part, range), count.saturating_add(1)));
        let counts: Vec<_> = again.chain(self.attempts.gaps(range).map(|part| (part, 1))).collect();
        self.attempts.extend(counts);
    }
}
