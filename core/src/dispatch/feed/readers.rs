//! All the readers of one queue's feed, and the order of their work within a round.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use slab::Slab;
use tickspool_wire::Position;

use super::encodings::Encodings;
use super::key_table::KeyTable;
use super::output::{Posted, ReaderOutput};
use super::ranking::Ranking;
use super::reader::{Log, Reader, Stop};
use super::snapshot::Snapshots;
use super::start::Placement;
use super::tail::Tail;
use crate::dispatch::clients::PushTarget;
use crate::dispatch::proposer::Proposer;
use crate::dispatch::round::Round;
use crate::expression::ExpressionIndex;
use crate::id::{Sequence, Timestamp};
use crate::request::{BatchAddress, Subscription};
use crate::store::last_values::LastValues;
use crate::store::queue::Queue;

/// How far a reader may fall behind before it loses its oldest messages, if the disk does not have them.
const LAG_BYTES_MAX: usize = 16 << 20;
/// How far it may before it reads them from the disk.
const RETAINED_LAG_BYTES_MAX: usize = 4 << 20;
const CHORES_EVERY: Duration = Duration::from_secs(1);
const STARVED_PAUSE: Duration = Duration::from_millis(1);

pub(in crate::dispatch) struct Feed {
    readers: Slab<Attached>,
    /// The readers that go by their own cursors, the one that has waited longest for old messages first.
    walking: Vec<usize>,
    index: ExpressionIndex<usize>,
    /// The index has found the other readers for all the messages below this.
    routed: Sequence,
    tail: Tail,
    ranking: Ranking,
    listeners: usize,
    snapshots: Snapshots,
    encodings: Encodings,
    key_table: Rc<RefCell<KeyTable>>,
    /// The key of the last values that its readers have.
    value_key: Option<String>,
    chores_due: Option<Timestamp>,
    /// Messages that slow listeners have lost since the last report.
    lost: u64,
}

struct Attached {
    reader: Reader,
    is_walking: bool,
    /// Its served subscriptions are in the index.
    is_indexed: bool,
}

impl Feed {
    pub(in crate::dispatch) fn new(queue: &Queue) -> Self {
        let (readers, walking, index, tail, ranking, snapshots, encodings, key_table) = Default::default();
        let value_key = queue.settings().last_value_key().map(str::to_owned);
        let (routed, listeners, chores_due) = (queue.next, 0, None);
        Self {
            readers,
            walking,
            index,
            routed,
            tail,
            ranking,
            listeners,
            snapshots,
            encodings,
            key_table,
            value_key,
            chores_due,
            lost: 0,
        }
    }

    pub(in crate::dispatch) fn reader_count(&self) -> usize {
        self.readers.len()
    }

    pub(in crate::dispatch) fn listener_count(&self) -> usize {
        self.listeners
    }

    /// Each reader, with how many of the messages below `visible` it has yet to pass.
    pub(in crate::dispatch) fn readers(
        &self,
        visible: Sequence,
    ) -> impl Iterator<Item = (PushTarget, &[Subscription], u64)> {
        self.readers.iter().map(move |(_, it)| (it.reader.target(), it.reader.subscriptions(), it.lag(visible)))
    }

    pub(in crate::dispatch) fn lag_max(&self, visible: Sequence) -> u64 {
        self.walking.iter().map(|&key| self.readers[key].lag(visible)).max().unwrap_or(0)
    }

    pub(in crate::dispatch) fn attach(
        &mut self,
        (target, sub_id): (PushTarget, u32),
        placement: &Placement,
        queue: &Queue,
        proposer: &Proposer,
    ) -> usize {
        let (has_relay, is_stored) = (proposer.config.is_replicated, queue.settings().is_journaled());
        let echo_token = placement.request.conflates.then_some(proposer.now.0);
        let reader = Reader::new(
            placement,
            ReaderOutput::new(target, sub_id, placement.takes_marks, has_relay, is_stored, echo_token),
            queue,
        );
        self.listeners += usize::from(reader.is_listener());
        let key = self.readers.insert(Attached { reader, is_walking: true, is_indexed: false });
        self.walking.push(key);
        self.rank(key, false, queue);
        key
    }

    pub(in crate::dispatch) fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }

    pub(in crate::dispatch) fn detach(&mut self, key: usize, queue: &Queue) {
        self.configure(key, Vec::new(), queue);
        self.unindex(key);
        self.walking.retain(|&other| other != key);
        let mut reader = self.readers.remove(key).reader;
        self.listeners -= usize::from(reader.is_listener());
        self.lost += reader.take_lost();
        drop(reader);
        self.key_table.borrow_mut().release_memory();
    }

    pub(in crate::dispatch) fn configure(&mut self, key: usize, subscriptions: Vec<Subscription>, queue: &Queue) {
        let reader = &mut self.readers[key].reader;
        let old = reader.subscribe(subscriptions);
        let affects_others = reader.is_listener() && self.ranking.replace(&old, reader.subscriptions());
        self.rank(key, true, queue);
        if affects_others {
            self.keys().into_iter().for_each(|other| self.rank(other, false, queue));
        }
    }

    /// The queue has new settings.
    pub(in crate::dispatch) fn follow(&mut self, queue: &Queue) {
        if self.value_key.as_deref() != queue.settings().last_value_key() {
            self.value_key = queue.settings().last_value_key().map(str::to_owned);
            self.restart_values(queue);
        }
    }

    /// The queue has dropped all that it retained, and its last values.
    pub(in crate::dispatch) fn purged(&mut self, queue: &Queue) {
        self.restart_values(queue);
        self.readers.iter_mut().for_each(|(_, it)| it.reader.forget_read_ahead());
        (self.tail, self.routed) = (Tail::default(), queue.next);
    }

    /// Takes the queue's next batch, which readers see once it is durable.
    pub(in crate::dispatch) fn push(&mut self, batch: Bytes) {
        self.tail.push(batch);
    }

    pub(in crate::dispatch) fn loaded(&mut self, address: BatchAddress, batches: &Bytes) {
        self.walking.iter().for_each(|&key| self.readers[key].reader.loaded(address, batches));
    }

    pub(in crate::dispatch) fn take_echo(&mut self, key: usize, position: Position) {
        self.readers[key].reader.take_echo(position);
    }

    /// Gives each reader what it can take. Returns when to serve the queue again, if nothing else calls for it sooner.
    pub(in crate::dispatch) fn deliver(
        &mut self,
        round: &mut Round<'_>,
        values: Option<&LastValues>,
    ) -> Option<Timestamp> {
        self.route(round);
        let due = self.walk(round, values);
        self.trim_tail(round);
        self.key_table.borrow_mut().end_round();
        if self.chores_due.take_if(|due| *due <= round.now).is_some() {
            self.do_chores(round);
        }
        if round.steps > 0 || self.tail.first().is_some() {
            self.chores_due.get_or_insert(round.now + CHORES_EVERY);
        }
        due.into_iter().chain(self.chores_due).min()
    }

    fn keys(&self) -> Vec<usize> {
        self.readers.iter().map(|(key, _)| key).collect()
    }

    fn restart_values(&mut self, queue: &Queue) {
        self.snapshots = Snapshots::default();
        for key in self.keys() {
            self.rank(key, false, queue);
            self.readers[key].reader.restart_values(queue);
        }
    }

    /// Has the reader walk, and works out anew what it is served and whether the index can find that.
    fn rank(&mut self, key: usize, has_new_subscriptions: bool, queue: &Queue) {
        self.unindex(key);
        let Attached { reader, is_walking, is_indexed } = &mut self.readers[key];
        if !std::mem::replace(is_walking, true) {
            reader.walk_from(self.routed);
            self.walking.push(key);
        }
        reader.rank(&self.ranking, has_new_subscriptions, queue);
        *is_indexed = reader.is_indexable(queue);
        for subscription in reader.served().iter().filter(|_| *is_indexed) {
            self.index.insert(&subscription.expression, key);
        }
    }

    fn unindex(&mut self, key: usize) {
        let Attached { reader, is_indexed, .. } = &mut self.readers[key];
        if std::mem::take(is_indexed) {
            reader.served().iter().for_each(|it| self.index.remove(&it.expression, key));
        }
    }

    /// Offers each new message to the readers that the index finds for it.
    fn route(&mut self, round: &mut Round<'_>) {
        let Self { readers, walking, index, routed, tail, .. } = self;
        while *routed < round.visible && walking.len() < readers.len() && !index.is_empty() {
            let Some((batch, buffer)) = tail.batch_of(*routed) else { break };
            let stamp = batch.stamp();
            for (message, sequence) in batch.messages().zip((stamp.first.0..).map(Sequence)) {
                let posted =
                    Posted { message, buffer: Some(buffer), sequence, epoch: stamp.epoch, arrival: stamp.arrival };
                index.candidates(&message.properties(), |key| {
                    let Attached { reader, is_walking, .. } = &mut readers[key];
                    if !*is_walking && !reader.offer(&posted, round) {
                        *is_walking = true;
                        walking.push(key);
                    }
                });
            }
            *routed = batch.sequences().end;
            round.steps += (*routed - stamp.first) as usize;
        }
        round.steps += usize::from(*routed < round.visible);
        *routed = round.visible.max(*routed);
    }

    /// Moves each walking reader on, and hands those that are at the end to the index.
    fn walk(&mut self, round: &mut Round<'_>, values: Option<&LastValues>) -> Option<Timestamp> {
        let Self { readers, walking, routed, tail, snapshots, encodings, key_table, .. } = self;
        let mut log = Log {
            tail,
            values,
            snapshots,
            key_table,
            encodings: (walking.len() > 1).then_some(&mut *encodings),
            old_steps: round.backlog_steps_max,
        };
        let (mut due, mut kept, mut first_unserved) = (None, 0, None);
        walking.retain(|&key| {
            let (Attached { reader, is_walking, is_indexed }, had_steps) = (&mut readers[key], log.old_steps > 0);
            let wake = match reader.deliver(&mut log, round) {
                Stop::Yielded => Some(round.now),
                Stop::Starved => Some(round.now + STARVED_PAUSE),
                Stop::AtEnd | Stop::Blocked => reader.ends_at().filter(|&end| end > round.now),
            };
            due = due.into_iter().chain(wake).min();
            *is_walking = !(reader.has_ended() || (*is_indexed && reader.is_idle_at(*routed)));
            kept += usize::from(*is_walking);
            if had_steps && log.old_steps == 0 {
                first_unserved = Some(kept);
            }
            *is_walking
        });
        walking.rotate_left(first_unserved.unwrap_or(0));
        encodings.clear();
        due
    }

    fn trim_tail(&mut self, round: &Round<'_>) {
        let (queue, is_journaled) = (round.queue, round.queue.settings().is_journaled());
        let wanted = self.walking.iter().filter_map(|&key| self.readers[key].reader.next());
        self.tail.drop_below(wanted.fold(round.visible, Sequence::min));
        let Some(first) = self.tail.first().filter(|&first| first < round.visible) else { return };
        let bytes_max = match &queue.archive {
            Some(archive) if archive.first_readable() <= first => RETAINED_LAG_BYTES_MAX,
            // A reader must be able to finish a snapshot before the messages that follow it are dropped.
            _ => LAG_BYTES_MAX.max(queue.values_usage.bytes as usize),
        };
        while let Some(batch) = self.tail.pop_excess(bytes_max, round.visible) {
            self.walking.iter().filter(|_| !is_journaled).for_each(|&key| self.readers[key].reader.miss(&batch, queue));
        }
        if is_journaled {
            self.tail.copy_below(round.visible);
        }
    }

    fn do_chores(&mut self, round: &mut Round<'_>) {
        let are_snapshots_scarce = self.snapshots.are_scarce();
        self.key_table.borrow_mut().release_memory();
        for (_, Attached { reader, is_walking, .. }) in &mut self.readers {
            if !*is_walking {
                reader.walk_from(self.routed);
            }
            self.lost += reader.take_lost();
            round.steps += usize::from(reader.do_chores(are_snapshots_scarce, round.queue, round.clients));
        }
    }
}

impl Attached {
    fn lag(&self, visible: Sequence) -> u64 {
        if self.is_walking { visible.0.saturating_sub(self.reader.oldest_owed().0) } else { 0 }
    }
}
