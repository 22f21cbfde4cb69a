//! Keeps a journal's disk use in step with its live data, and its recovery short.
//!
//! One cycle does both, a little in each turn:
//!
//! 1. **Measure** the live bytes in each segment.
//! 2. **Shed** the oldest retained messages, if the journal would otherwise stay short of room.
//! 3. **Copy** what is left in the sparsest segments to cold ones, and point the index at the copies.
//! 4. **Checkpoint** the store. When that is durable, the journal recycles every older segment that it does not name.
//!
//! The order is what makes a crash harmless: until step 4 is durable, the last checkpoint still names the originals,
//! and they are still there.

mod survey;

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::rc::{Rc, Weak};

use bytes::Bytes;
use slab::Slab;
use tickspool_core::{BatchAddress, Census, Checkpoint, LogIndex, Place, Shedding, Store};
use tickspool_journal::{Journal, SegmentId, SegmentKind};

use self::survey::{Survey, Victims, copy_allowance, segment_of};
use super::consensus::Consensus;
use super::context::PartitionContext;
use super::error::PartitionError;
use super::place::position_of;
use super::read::start_read;

/// A cycle is due after this much log, or this many times the checkpoint's size if that is more, so that
/// checkpoints stay a small share of what is written.
const LOG_BYTES_MIN: u64 = 256 << 20;
const LOG_TO_CHECKPOINT_RATIO: u64 = 16;
/// The most log that is kept for another replica's sake, since a restart would have to replay it.
const POSTPONED_LOG_BYTES_MAX: u64 = 2 << 30;
/// A journal that has plenty of room starts a cycle for its garbage at most this often.
const IDLE_INTERVAL_NANOS: u64 = 30_000_000_000;
/// The deduplication history shrinks by time alone, so a journal that is short of room looks at it this often.
const ESTIMATE_NANOS: u64 = 1_000_000_000;
/// Whether a cycle should start is asked at most this often. It looks at every domain, which each message would wait for.
const REVIEW_NANOS: u64 = 1_000_000;
/// A stop writes a checkpoint if the next start would otherwise replay more than this.
const STOP_LOG_BYTES_MIN: u64 = 16 << 20;
/// The most index entries that one turn looks at.
const CENSUS_STEP: usize = 512;
/// The most that is being copied at once.
const COPYING_BYTES_MAX: u64 = 1 << 20;
const COPYING_READS_MAX: usize = 16;
/// The room that a PUT needs, unless one of its messages is large.
const PUT_BYTES_USUAL_MAX: u64 = 1 << 20;
/// The alarm for retention that is cut short is raised at most this often.
const ALARM_NANOS: u64 = 10_000_000_000;

const OWN_TOKEN: u64 = 1 << 63;

pub(super) fn is_own_token(token: u64) -> bool {
    token & OWN_TOKEN != 0
}

/// The batches that a snapshot or a backup has yet to read. Checkpoints keep their segments while there is room.
pub(super) type PinnedBatches = Rc<RefCell<Census>>;

enum Step {
    Idle,
    Measuring {
        census: Census,
        survey: Survey,
    },
    Shedding {
        shedding: Shedding,
        survey: Survey,
    },
    /// `census` is `None` once no more copies are to be started.
    Copying {
        census: Option<Census>,
        victims: BTreeSet<SegmentId>,
    },
    /// The checkpoint can begin as soon as the log has caught up with the store.
    Freezing,
    Writing {
        slices: Option<Checkpoint>,
        census: Option<Census>,
        live: BTreeSet<SegmentId>,
        /// The pinned batches whose segments are still to be added to `pinned`.
        pins: Vec<Census>,
        pinned: BTreeSet<SegmentId>,
        index: LogIndex,
    },
    Publishing,
}

pub(super) struct Reclaimer {
    step: Step,
    budget_bytes: u64,
    checkpoint_bytes: u64,
    /// The journal's byte count when `checkpoint_bytes` was last worked out.
    estimated_at_bytes: u64,
    estimate_due: u64,
    /// When to ask again whether a cycle should start.
    review_due: u64,
    /// The published checkpoint is much larger than a new one would be.
    is_checkpoint_oversized: bool,
    /// The journal's state when the last cycle began.
    began: CycleStart,
    /// Whether the last cycle freed more than it used, so that another might too.
    freed_space: bool,
    /// Copies have run out of space, and the journal has had little room ever since.
    copies_overflowed: bool,
    is_finishing: bool,
    is_postponed: bool,
    is_hurried: bool,
    alarm_due: u64,
    pins: Vec<Weak<RefCell<Census>>>,
    /// The last checkpoint kept segments only because they were pinned.
    has_kept_pinned: bool,
    reads: Slab<BatchAddress>,
    /// The copies on their way to the disk, in order.
    copies: VecDeque<(BatchAddress, Bytes)>,
    copying_bytes: u64,
}

struct CycleStart {
    at: u64,
    written_bytes: u64,
    live_bytes: u64,
    segments: BTreeSet<SegmentId>,
    cold_room: u64,
    had_overflowed: bool,
}

impl CycleStart {
    fn of(journal: &Journal, store: &Store, now: u64, had_overflowed: bool) -> Self {
        Self {
            at: now,
            written_bytes: journal.counters().bytes,
            live_bytes: store.live_bytes() + store.retained_bytes(),
            segments: journal.segments().map(|segment| segment.id).collect(),
            cold_room: cold_room(journal),
            had_overflowed,
        }
    }
}

impl Reclaimer {
    pub(super) fn new(journal: &mut Journal, store: &Store, budget_bytes: u64, now: u64) -> Self {
        let mut reclaimer = Self {
            step: Step::Idle,
            budget_bytes,
            checkpoint_bytes: 0,
            estimated_at_bytes: 0,
            estimate_due: now + ESTIMATE_NANOS,
            review_due: 0,
            is_checkpoint_oversized: false,
            began: CycleStart::of(journal, store, now, false),
            // The garbage that the last run left is unknown, so assume some unless the journal is too small to hold any.
            freed_space: journal.segments().count() > 2,
            copies_overflowed: false,
            is_finishing: false,
            is_postponed: false,
            is_hurried: false,
            alarm_due: 0,
            pins: Vec::new(),
            has_kept_pinned: false,
            reads: Slab::new(),
            copies: VecDeque::new(),
            copying_bytes: 0,
        };
        reclaimer.estimate(journal, store);
        reclaimer
    }

    pub(super) fn budget_bytes(&self) -> u64 {
        self.budget_bytes
    }

    /// Makes a cycle due at once, however much room there is.
    pub(super) fn hurry(&mut self) {
        self.is_hurried = true;
    }

    pub(super) fn is_hurried(&self) -> bool {
        self.is_hurried
    }

    /// Whether a PUT that finds no room should wait rather than be refused.
    ///
    /// A PUT cannot wait for ever: this stays true only while there is new garbage, or while cycles free space.
    pub(super) fn may_free(&self, journal: &Journal, store: &Store) -> bool {
        !matches!(self.step, Step::Idle) || (self.has_garbage(journal, store) && self.has_little_room(journal))
    }

    /// Whether the next [`step`](Self::step) needs every decision to be in the log.
    pub(super) fn wants_log_flushed(&self) -> bool {
        matches!(self.step, Step::Freezing)
    }

    /// The partition is stopping: copy nothing more, and checkpoint only if that spares the next start real work.
    pub(super) fn finish(&mut self) {
        self.is_finishing = true;
        match &mut self.step {
            Step::Idle | Step::Measuring { .. } | Step::Shedding { .. } => self.step = Step::Freezing,
            Step::Copying { census, .. } => *census = None,
            _ => {}
        }
    }

    /// Another replica is catching up from log that a cycle would recycle, so no cycle begins while there is room.
    pub(super) fn postpone(&mut self, is_postponed: bool) {
        self.is_postponed = is_postponed;
    }

    /// Pins the store's batches where they are now. Cycles go on, and recycle every other segment.
    ///
    /// A checkpoint that has already begun needs no pin, since no batch moves until it has been published.
    pub(super) fn pin(&mut self, store: &Store) -> PinnedBatches {
        let pin = Rc::new(RefCell::new(store.census()));
        self.pins.retain(|pin| pin.strong_count() > 0);
        self.pins.push(Rc::downgrade(&pin));
        pin
    }

    /// Ends the cycle if it is at a point where it can. Returns whether there is none now.
    pub(super) fn cancel(&mut self, journal: &mut Journal) -> bool {
        if matches!(self.step, Step::Measuring { .. } | Step::Shedding { .. } | Step::Writing { .. }) {
            journal.abandon();
            (self.step, self.freed_space) = (Step::Idle, true);
        }
        self.has_finished()
    }

    pub(super) fn has_finished(&self) -> bool {
        matches!(self.step, Step::Idle)
    }

    pub(super) fn deadline(&self, journal: &Journal, store: &Store) -> Option<u64> {
        match &self.step {
            Step::Idle => self.next_cycle_due(journal, store).map(|due| due.max(self.review_due)),
            Step::Measuring { .. } | Step::Shedding { .. } | Step::Freezing | Step::Writing { census: Some(_), .. } => {
                Some(0)
            }
            Step::Writing { pins, .. } if !pins.is_empty() => Some(0),
            Step::Copying { census: Some(_), .. } => self.can_start_copy().then_some(0),
            Step::Copying { census: None, .. } => (self.copying_bytes == 0).then_some(0),
            Step::Writing { slices: Some(_), .. } => journal.wants_slice().then_some(0),
            Step::Writing { .. } | Step::Publishing => None,
        }
    }

    pub(super) fn step(
        &mut self,
        journal: &mut Journal,
        store: &mut Store,
        consensus: &Consensus,
        context: &mut PartitionContext,
    ) -> Result<(), PartitionError> {
        let now = context.now.monotonic;
        let has_grown = journal.counters().bytes - self.estimated_at_bytes >= u64::from(journal.segment_bytes()) / 4;
        if has_grown || (now >= self.estimate_due && self.has_little_room(journal)) {
            self.estimate_due = now + ESTIMATE_NANOS;
            self.estimate(journal, store);
        }
        match &mut self.step {
            Step::Idle if now < self.review_due => {}
            Step::Idle => {
                self.review_due = now + REVIEW_NANOS;
                if self.next_cycle_due(journal, store).is_some_and(|due| due <= now) {
                    self.copies_overflowed &= self.has_little_room(journal);
                    self.began = CycleStart::of(journal, store, now, self.copies_overflowed);
                    self.step = Step::Measuring { census: store.census(), survey: Survey::default() };
                }
            }
            Step::Measuring { census, survey } => {
                if census.take(CENSUS_STEP).map(|(address, bytes)| survey.add(address, bytes)).count() < CENSUS_STEP {
                    let survey = std::mem::take(survey);
                    match self.must_shed(journal, store) {
                        true => self.step = Step::Shedding { shedding: store.shedding(), survey },
                        false => self.begin_copying(&survey, journal, store),
                    }
                }
            }
            Step::Shedding { .. } => self.go_on_shedding(journal, store, context),
            Step::Copying { census: None, .. } if self.copying_bytes == 0 => self.step = Step::Freezing,
            Step::Copying { .. } => self.start_copies(journal, store)?,
            Step::Freezing if self.is_finishing && journal.log_bytes_since_checkpoint() < STOP_LOG_BYTES_MIN => {
                self.step = Step::Idle;
            }
            Step::Freezing => {
                self.estimate(journal, store);
                let index = LogIndex(journal.last_index());
                let pins = self.pins.iter().filter_map(Weak::upgrade).map(|pin| pin.borrow().clone()).collect();
                journal.begin_checkpoint(consensus.end_of_log());
                let (slices, census) = (Some(store.freeze()), Some(store.census()));
                let (live, pinned) = Default::default();
                self.step = Step::Writing { slices, census, live, pins, pinned, index };
            }
            Step::Writing { slices, census, live, pins, pinned, index } => {
                if census.is_some() {
                    census.take_if(|batches| collect_segments(batches, live));
                } else if !pins.is_empty() {
                    pins.pop_if(|batches| collect_segments(batches, pinned));
                } else if let Some(checkpoint) = slices.as_mut().filter(|_| journal.wants_slice()) {
                    match checkpoint.next_slice() {
                        Some(slice) => journal.write_slice(slice),
                        None => *slices = None,
                    }
                }
                if slices.is_none() && consensus.committed() >= index.0 {
                    let (live, pinned) = (std::mem::take(live), std::mem::take(pinned));
                    self.publish(live, &pinned, journal);
                }
            }
            Step::Publishing => {}
        }
        Ok(())
    }

    pub(super) fn batch_read(
        &mut self,
        token: u64,
        bytes: &Bytes,
        journal: &mut Journal,
        store: &Store,
    ) -> Result<(), PartitionError> {
        let address = self.reads.remove((token & !OWN_TOKEN) as usize);
        let kept =
            store.repack(address, bytes).map_err(|cause| PartitionError::damaged(journal, address.place, cause))?;
        match kept {
            Some(kept) if journal.append_cold(kept.clone()).is_some() => {
                self.copies.push_back((address, kept));
                return Ok(());
            }
            // There is no room until the checkpoint frees what has been emptied so far.
            Some(_) => {
                self.copies_overflowed = true;
                self.step = Step::Copying { census: None, victims: BTreeSet::new() };
            }
            None => {}
        }
        self.copying_bytes -= u64::from(address.length);
        Ok(())
    }

    pub(super) fn copy_durable(&mut self, place: Place, store: &mut Store) {
        let (address, kept) = self.copies.pop_front().expect("each cold append is listed");
        store.relocate(address, &kept, place);
        self.copying_bytes -= u64::from(address.length);
    }

    pub(super) fn checkpoint_ended(&mut self, journal: &Journal) {
        let before = &self.began.segments;
        let freed = before.len() - journal.segments().filter(|segment| before.contains(&segment.id)).count();
        let taken = journal.segments().filter(|it| it.kind == SegmentKind::Cold && !before.contains(&it.id)).count();
        let segment_bytes = u64::from(journal.segment_bytes());
        let gained = (freed as u64 * segment_bytes + cold_room(journal))
            .saturating_sub(taken as u64 * segment_bytes + self.began.cold_room);
        // If the copies ran out of space for the first time, a cycle that copies less may still free some.
        self.freed_space = gained >= segment_bytes / 8 || (self.copies_overflowed && !self.began.had_overflowed);
        (self.step, self.is_checkpoint_oversized, self.is_hurried) = (Step::Idle, false, false);
    }

    /// The pins are given up if the journal would stay short of room, since a backup or a snapshot that has to start
    /// again is better than refusing producers.
    fn publish(&mut self, live: BTreeSet<SegmentId>, pinned: &BTreeSet<SegmentId>, journal: &mut Journal) {
        let kept = &live | pinned;
        let freed =
            journal.segments().filter(|it| !it.open && it.kind != SegmentKind::Checkpoint && !kept.contains(&it.id));
        let room_after = journal.room() + freed.count() as u64 * u64::from(journal.segment_bytes());
        self.has_kept_pinned = kept != live && (journal.room_is_coming() || room_after >= self.room_wanted(journal));
        journal.publish(if self.has_kept_pinned { kept } else { live });
        self.step = Step::Publishing;
    }

    fn next_cycle_due(&self, journal: &Journal, store: &Store) -> Option<u64> {
        let log_bytes_max = LOG_BYTES_MIN.max(LOG_TO_CHECKPOINT_RATIO * self.checkpoint_bytes);
        let may_wait =
            || journal.log_bytes_since_checkpoint() < POSTPONED_LOG_BYTES_MAX && !self.is_short_of_room(journal);
        if self.is_finishing || (self.is_postponed && may_wait()) {
            None
        } else if self.is_hurried
            || (journal.log_bytes_since_checkpoint() >= log_bytes_max && self.new_bytes(journal) >= LOG_BYTES_MIN)
        {
            Some(0)
        } else if self.has_garbage(journal, store) {
            Some(if self.is_short_of_room(journal) { 0 } else { self.began.at + IDLE_INTERVAL_NANOS })
        } else {
            None
        }
    }

    fn new_bytes(&self, journal: &Journal) -> u64 {
        journal.counters().bytes - self.began.written_bytes
    }

    /// Whether a cycle could free a segment. Whatever was written since the last and is not live is garbage.
    fn has_garbage(&self, journal: &Journal, store: &Store) -> bool {
        let kept = store.live_bytes() + store.retained_bytes();
        let garbage = (self.new_bytes(journal) + self.began.live_bytes).saturating_sub(kept);
        let is_unpinned = self.has_kept_pinned
            && (self.is_short_of_room(journal) || self.pins.iter().all(|pin| pin.strong_count() == 0));
        is_unpinned
            || self.freed_space
            || self.must_shed(journal, store)
            || self.is_checkpoint_oversized
            || garbage >= u64::from(journal.segment_bytes()) / 2
    }

    /// The room also dips while a segment is being allocated or recycled, which is no reason to start copying.
    fn is_short_of_room(&self, journal: &Journal) -> bool {
        self.has_little_room(journal) && !journal.room_is_coming()
    }

    fn has_little_room(&self, journal: &Journal) -> bool {
        journal.room() < self.room_wanted(journal)
    }

    fn room_wanted(&self, journal: &Journal) -> u64 {
        (self.budget_bytes / 6).max(3 * u64::from(journal.segment_bytes()))
    }

    /// The room below which retained messages give way. If pending ones have left little, it is shared between the two.
    fn room_before_retention(&self, journal: &Journal, store: &Store) -> u64 {
        let shared = (journal.room() + store.retained_bytes()) / 2;
        self.room_wanted(journal).min(shared).max(2 * u64::from(journal.segment_bytes()))
    }

    /// A few retained messages are not worth a cycle until a PUT could be refused for them.
    fn must_shed(&self, journal: &Journal, store: &Store) -> bool {
        let (retained, segment_bytes) = (store.retained_bytes(), u64::from(journal.segment_bytes()));
        let room_min = match retained >= segment_bytes / 2 {
            true => self.room_before_retention(journal, store),
            false => PUT_BYTES_USUAL_MAX.min(segment_bytes),
        };
        retained > 0 && journal.room() < room_min && !journal.room_is_coming()
    }

    fn choose_victims(&self, survey: &Survey, journal: &Journal, store: &Store) -> Victims {
        let (segment_bytes, is_urgent) = (u64::from(journal.segment_bytes()), self.is_short_of_room(journal));
        // After an overflow only the reserve counts, since the log may take the rest again. The same goes while retained
        // messages can give way, which is quicker than copying and so keeps PUTs from waiting.
        let is_frugal = self.copies_overflowed || (is_urgent && store.retained_bytes() >= segment_bytes);
        let allowance = copy_allowance(segment_bytes, cold_room(journal), if is_frugal { 0 } else { journal.room() });
        survey.choose_victims(is_urgent, allowance, journal)
    }

    fn go_on_shedding(&mut self, journal: &Journal, store: &mut Store, context: &mut PartitionContext) {
        let Step::Shedding { mut shedding, mut survey } = std::mem::replace(&mut self.step, Step::Idle) else { return };
        if !self.shed(&mut shedding, &mut survey, journal, store) {
            self.step = Step::Shedding { shedding, survey };
            return;
        }
        let alarm = shedding.finish(store).filter(|_| context.now.monotonic >= self.alarm_due);
        context.report(alarm.inspect(|_| self.alarm_due = context.now.monotonic + ALARM_NANOS));
        // What has been shed is not garbage for the next cycle too.
        self.began = CycleStart::of(journal, store, self.began.at, self.began.had_overflowed);
        self.begin_copying(&survey, journal, store);
    }

    /// Drops a turn's worth of retained messages. Returns whether the cycle will now free enough, or all that it can.
    fn shed(&self, shedding: &mut Shedding, survey: &mut Survey, journal: &Journal, store: &mut Store) -> bool {
        // Half as much again, so that the next cycle is not due at once.
        let room_wanted = self.room_before_retention(journal, store) * 3 / 2;
        // If the last cycle found no space for its copies and freed nothing, this one would repeat it for ever.
        let gain = match self.copies_overflowed && !self.freed_space {
            true => survey.choose_victims(true, 0, journal).gain,
            false => self.choose_victims(survey, journal, store).gain,
        };
        // No message is dropped for room that a few more cycles of copying would make, as long as each makes some.
        let is_gaining = gain >= u64::from(journal.segment_bytes()) / 2;
        let within_reach = if is_gaining { gain.max(survey.gain_by_copying(journal)) } else { gain };
        if journal.room() + within_reach >= room_wanted {
            return true;
        }
        let mut bytes_left = u64::from(journal.segment_bytes()) / 4;
        for _ in 0..CENSUS_STEP {
            let Some((address, bytes)) = shedding.drop_oldest(store) else { return true };
            survey.remove(address, bytes);
            bytes_left = bytes_left.saturating_sub(bytes);
            if bytes_left == 0 {
                break;
            }
        }
        false
    }

    fn begin_copying(&mut self, survey: &Survey, journal: &Journal, store: &Store) {
        let victims = self.choose_victims(survey, journal, store).segments;
        self.step = Step::Copying { census: (!victims.is_empty()).then(|| store.census()), victims };
    }

    fn can_start_copy(&self) -> bool {
        self.copying_bytes < COPYING_BYTES_MAX && self.reads.len() < COPYING_READS_MAX
    }

    fn start_copies(&mut self, journal: &mut Journal, store: &Store) -> Result<(), PartitionError> {
        for _ in 0..CENSUS_STEP {
            if !self.can_start_copy() {
                break;
            }
            let Step::Copying { census, victims } = &mut self.step else { break };
            let Some((address, _)) = census.as_mut().and_then(Iterator::next) else {
                *census = None;
                break;
            };
            if victims.contains(&segment_of(address)) && store.holds(address) {
                let (position, length) = (position_of(address.place), address.length as usize);
                // The end of a segment that has only just been closed may not have reached the disk yet.
                if journal.is_readable(position, length) {
                    let token = self.reads.insert(address) as u64 | OWN_TOKEN;
                    start_read(journal, address, token)
                        .map_err(|it| PartitionError::damaged(journal, address.place, it))?;
                    self.copying_bytes += u64::from(address.length);
                }
            }
        }
        Ok(())
    }

    fn estimate(&mut self, journal: &mut Journal, store: &Store) {
        self.checkpoint_bytes = store.checkpoint_bytes();
        self.estimated_at_bytes = journal.counters().bytes;
        let published = journal.segments().filter(|it| it.kind == SegmentKind::Checkpoint);
        let published_bytes: u64 = published.map(|it| u64::from(it.used_bytes)).sum();
        self.is_checkpoint_oversized = !journal.checkpoint_in_progress()
            && published_bytes > self.checkpoint_bytes * 5 / 4 + u64::from(journal.segment_bytes());
        // The store grows more slowly than the log, so this much stays ahead of it until the next estimate.
        journal.set_checkpoint_estimate(self.checkpoint_bytes + u64::from(journal.segment_bytes()) / 4);
    }
}

/// What is left of the cold segment that copies go to.
fn cold_room(journal: &Journal) -> u64 {
    let open = journal.segments().find(|segment| segment.kind == SegmentKind::Cold && segment.open);
    open.map_or(0, |segment| (journal.segment_bytes() - segment.used_bytes).into())
}

/// Adds the segments of a turn's worth of batches. Returns whether those were the last.
fn collect_segments(batches: &mut Census, segments: &mut BTreeSet<SegmentId>) -> bool {
    batches.take(CENSUS_STEP).map(|(address, _)| segments.insert(segment_of(address))).count() < CENSUS_STEP
}
