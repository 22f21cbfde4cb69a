//! What the leader keeps about one queue beside its stored state: who is attached, and how far each app has come.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use tickspool_wire::Step;
use tickspool_wire::admin::{Latencies, QueueCounters};
use tickspool_wire::control::{DEFAULT_APP_ID, Status, StatusCategory};

use super::app::App;
use super::clients::{Attachment, Clients, PushTarget, ReaderKey};
use super::feed::{Feed, Placement};
use super::intake::{Admitted, Intake, Offer};
use super::loader::Loader;
use super::meter::Meter;
use super::outlet::Pause;
use super::pace::Pace;
use super::proposals::{Milestone, Stored};
use super::proposer::Proposer;
use super::quota::Quotas;
use super::round::Round;
use super::settle::{ReaderRecords, Settlement};
use super::sweep::SweepTime;
use crate::domain::{Domain, Durability, Mode};
use crate::id::{QueueId, Sequence, Timestamp};
use crate::notice::{Code, Notice};
use crate::record::batch::Message;
use crate::record::{Change, Failure, RANGES_MAX};
use crate::request::{Output, Reader, Roles, Subscription};
use crate::store::queue::{Queue, clip};

/// The search for overdue messages looks at all that are held, so it runs at most this often in a timeout's length.
const TIMEOUT_CHECKS: u32 = 8;
const KEYLESS_WARNING_EVERY: Duration = Duration::from_secs(60);

pub(super) struct LiveQueue {
    id: QueueId,
    /// Messages below this are as durable as the domain asks, and may be pushed.
    visible: Sequence,
    writers: u32,
    /// Every app that the domain lists, and any other that has consumers. Empty in a broadcast queue.
    apps: Slab<App>,
    /// Its listeners and replaying readers, while it has any.
    feed: Option<Box<Feed>>,
    intake: Intake,
    /// When the queue last had a message or a client, if it has neither now.
    used_at: Timestamp,
    /// The last sweep found a message or a client, and no client has left since.
    was_in_use: bool,
    pub(super) sweep_time: SweepTime,
    /// When to look next for messages that have been held for too long.
    timeouts_due: Option<Timestamp>,
    /// The messages that have expired, and that were given up on, since the last sweep.
    expired: u64,
    poisoned: u64,
    /// The count of messages without a key when that was last warned of, and the time.
    keyless_warning: Option<(u64, Timestamp)>,
    counters: QueueCounters,
    /// As much of `counters` as has been added to the domain's totals.
    totalled: QueueCounters,
}

/// The outcome of [`LiveQueue::deliver`].
pub(super) struct Served {
    /// How many messages were looked at.
    pub(super) steps: usize,
    /// When to serve the queue again, if nothing else calls for it sooner.
    pub(super) due: Option<Timestamp>,
    pub(super) has_letters: bool,
}

impl LiveQueue {
    pub(super) fn new(queue: &Queue, now: Timestamp) -> Self {
        let mut live = Self {
            id: queue.id,
            visible: queue.next,
            writers: 0,
            apps: Slab::new(),
            feed: None,
            intake: Intake::new(now),
            used_at: now,
            was_in_use: false,
            sweep_time: SweepTime::NEVER,
            timeouts_due: None,
            expired: 0,
            poisoned: 0,
            keyless_warning: None,
            counters: QueueCounters::default(),
            totalled: QueueCounters::default(),
        };
        live.follow(queue, now);
        live
    }

    /// Brings the apps in line with the domain's list.
    pub(super) fn follow(&mut self, queue: &Queue, now: Timestamp) {
        self.apps.iter_mut().for_each(|(_, app)| app.follow(queue, now));
        self.apps.retain(|_, app| !app.is_obsolete());
        for listed in &queue.settings().apps {
            if queue.settings().mode != Mode::Broadcast && self.app_named(&listed.name).is_none() {
                self.apps.insert(App::new(listed.name.clone(), queue, now));
            }
        }
        self.feed.iter_mut().for_each(|feed| feed.follow(queue));
        self.timeouts_due = None;
    }

    pub(super) fn apps(&self) -> impl Iterator<Item = &App> {
        self.apps.iter().map(|(_, app)| app)
    }

    pub(super) fn feed(&self) -> Option<&Feed> {
        self.feed.as_deref()
    }

    pub(super) fn feed_mut(&mut self) -> Option<&mut Feed> {
        self.feed.as_deref_mut()
    }

    pub(super) fn visible(&self) -> Sequence {
        self.visible
    }

    pub(super) fn counters(&self) -> QueueCounters {
        self.counters
    }

    /// Adds what has been counted since the last call to its domain's totals.
    pub(super) fn add_to_totals(&mut self, totals: &mut QueueCounters) {
        totals.add_growth(&std::mem::replace(&mut self.totalled, self.counters), &self.counters);
    }

    pub(super) fn writers(&self) -> u32 {
        self.writers
    }

    /// How many readers it has, for one app or in all. A replay is no app's.
    pub(super) fn readers(&self, app: Option<&str>) -> usize {
        let apps = self.apps().filter(|it| app.is_none_or(|name| name == it.name()));
        let of_feed = self.feed().map_or(0, if app.is_some() { Feed::listener_count } else { Feed::reader_count });
        apps.map(|it| it.consumers().len()).sum::<usize>() + of_feed
    }

    pub(super) fn is_attached(&self) -> bool {
        self.writers > 0 || self.readers(None) > 0
    }

    pub(super) fn used_at(&self) -> Timestamp {
        self.used_at
    }

    pub(super) fn held_by(&self, readers: &[ReaderKey]) -> u64 {
        readers.iter().filter_map(|reader| Some(self.apps.get(reader.app)?.consumers()[reader.consumer].held)).sum()
    }

    /// Returns the settings under which the queue can be opened in these roles.
    pub(super) fn check_open(
        &self,
        roles: &Roles,
        placement: Option<&Placement>,
        queue: &Queue,
    ) -> Result<Arc<Domain>, Status> {
        let settings = queue.settings();
        let refuse = |category, reason: &str| Err(Status::new(category, -1, format!("{} {reason}", queue.uri())));
        let is_at = |count: usize, limit: u32| limit > 0 && count >= limit as usize;
        if roles.writer && is_at(self.writers as usize, settings.producers_max) {
            return refuse(
                StatusCategory::Unknown,
                &format!("already has its maxProducers of {}", settings.producers_max),
            );
        }
        let consumer = roles.reader.as_ref().filter(|_| placement.is_none_or(Placement::is_listener));
        let Some(Reader { app, is_exclusive, .. }) = consumer else { return Ok(Arc::clone(&queue.domain)) };
        let other = self.app_named(app).and_then(|key| self.apps[key].consumers().iter().next());
        let reason = match (settings.mode == Mode::Fanout, app == DEFAULT_APP_ID, other) {
            (true, true, _) => "is a fanout queue; to read it, name an app with ?id=",
            (false, false, _) => &format!("is not a fanout queue; remove ?id={app}"),
            _ if roles.needs_listed_app && queue.slot_of(app).is_none() => {
                let listed = Vec::from_iter(settings.apps.iter().map(|app| &app.name));
                &format!("has no app {app:?}; its domain lists {listed:?}")
            }
            _ if is_at(self.readers(Some(app)), settings.consumers_max) => {
                &format!("already has its maxConsumers of {}", settings.consumers_max)
            }
            // The other reader may be this one's own dead predecessor, so this status tells it to try again.
            (.., Some(_)) if *is_exclusive => {
                return refuse(StatusCategory::NotReady, "has another reader, and this one must be alone");
            }
            (.., Some((_, other))) if other.is_exclusive => "has an exclusive reader, which must be alone",
            _ => return Ok(Arc::clone(&queue.domain)),
        };
        refuse(StatusCategory::Unknown, reason)
    }

    /// Takes up roles that have passed [`check_open`](Self::check_open), and returns the new reader if there is one.
    pub(super) fn attach(
        &mut self,
        target: PushTarget,
        roles: &Roles,
        placement: Option<&Placement>,
        proposer: &mut Proposer,
    ) -> Option<ReaderKey> {
        let queue = proposer.queue(self.id);
        if roles.keeps_queue && !queue.is_kept && queue.settings().is_journaled() {
            proposer.change(self.id, &Change::Keep);
        }
        self.writers += u32::from(roles.writer);
        let reader @ &Reader { sub_id, app: ref name, .. } = roles.reader.as_ref()?;
        if let Some(placement) = placement {
            let queue = proposer.queue(self.id);
            let feed = self.feed.get_or_insert_with(|| Box::new(Feed::new(queue)));
            return Some(ReaderKey {
                sub_id,
                app: ReaderKey::FEED,
                consumer: feed.attach((target, sub_id), placement, queue, proposer),
            });
        }
        let app = self.app_named(name).unwrap_or_else(|| {
            let text = format!("{} does not list the app {name:?}, which gets nothing", proposer.queue(self.id).uri());
            proposer.notify(Notice::alarm(Code::FanoutUnregisteredAppid, text));
            self.apps.insert(App::new(name.clone(), proposer.queue(self.id), proposer.now))
        });
        Some(ReaderKey {
            sub_id,
            app,
            consumer: self.apps[app].attach(target, reader, proposer.queue(self.id), proposer.now),
        })
    }

    pub(super) fn check_filters(&self, reader: ReaderKey, subscriptions: &[Subscription]) -> Result<(), Status> {
        self.apps.get(reader.app).map_or(Ok(()), |app| app.check_filters(reader.consumer, subscriptions))
    }

    /// The way to these readers' node has broken, so they are about to leave through no wish of their own.
    pub(super) fn cut_off(&mut self, readers: &[ReaderKey], now: Timestamp) {
        for reader in readers {
            self.apps.get_mut(reader.app).into_iter().for_each(|app| app.cut_off(reader.consumer, now));
        }
    }

    pub(super) fn configure(&mut self, reader: ReaderKey, subscriptions: Vec<Subscription>, queue: &Queue) {
        match self.feed_of(reader) {
            Some(feed) => feed.configure(reader.consumer, subscriptions, queue),
            None => self.apps[reader.app].configure(reader.consumer, subscriptions),
        }
    }

    /// Ends a handle's roles. Unless that is orderly, each message that its readers held has failed an attempt.
    pub(super) fn leave(&mut self, attachment: &Attachment, is_orderly: bool, proposer: &mut Proposer) {
        self.writers -= u32::from(attachment.is_writer);
        (self.used_at, self.was_in_use) = (proposer.now, false);
        for &reader @ ReaderKey { app, consumer, .. } in &attachment.readers {
            if let Some(feed) = self.feed.as_mut().filter(|_| reader.app == ReaderKey::FEED) {
                feed.detach(consumer, proposer.queue(self.id));
                continue;
            }
            let held = self.apps[app].detach(consumer);
            if !is_orderly {
                self.count_failures(app, &Vec::from_iter(held), Failure::ConsumerLost, proposer);
            }
        }
        self.apps.retain(|_, app| !app.is_obsolete());
    }

    pub(super) fn admit<'a>(
        &mut self,
        offer: &Offer,
        messages: impl Iterator<Item = (Message<'a>, Option<Step>)>,
        quotas: &mut Quotas,
        proposer: &mut Proposer,
    ) -> Admitted {
        self.intake.admit(offer, messages, self.feed.as_deref_mut(), &mut self.counters, quotas, proposer)
    }

    /// Lets consumers see a batch that has become durable.
    pub(super) fn publish(&mut self, stored: &Stored, latencies: &mut Latencies, now: Timestamp) {
        Meter::new(&mut self.counters, latencies).acked(stored.successes, now.0 - stored.arrival.0);
        self.visible = self.visible.max(stored.end.unwrap_or_default());
    }

    /// Takes back the messages that have been held for too long, and gives each app or listener a round of deliveries.
    pub(super) fn deliver(
        &mut self,
        clients: &mut Clients,
        loader: &mut Loader,
        pace: &mut Pace,
        latencies: &mut Latencies,
        proposer: &mut Proposer,
    ) -> Served {
        if self.timeouts_due.take_if(|due| *due <= proposer.now).is_some() {
            self.take_back_overdue(proposer);
        }
        self.apps.iter_mut().for_each(|(_, app)| app.prepare(self.id, clients, proposer));
        let (queue, now) = (&*proposer.store.queues[&self.id], proposer.now);
        let mut round = Round {
            queue,
            visible: self.visible,
            payloads: &proposer.store.payloads,
            clients,
            loader,
            outputs: &mut proposer.outputs,
            meter: Meter::new(&mut self.counters, latencies),
            now,
            backlog_steps_max: pace.backlog_steps_max(now),
            steps: 0,
        };
        let mut due =
            self.feed.as_mut().and_then(|feed| feed.deliver(&mut round, proposer.store.last_values.get(&self.id)));
        let mut undeliverable = Vec::new();
        for (key, app) in &mut self.apps {
            let steps_before = round.steps;
            match app.deliver(&mut round, pace.steps_max()) {
                Pause::Idle => {}
                Pause::Yielded => due = Some(now),
                Pause::Until(time) => due = due.into_iter().chain([time]).min(),
                Pause::Undeliverable(sequence) => undeliverable.push((key, sequence)),
            }
            due = due.into_iter().chain(app.delay_due()).min();
            pace.taken(round.steps - steps_before);
        }
        let (steps, has_letters) = (round.steps, queue.has_letters_to_send());
        drop(round);
        if steps > 0 && self.timeouts_due.is_none() {
            self.timeouts_due = queue.settings().confirm_timeout().map(|timeout| now + timeout);
        }
        for (app, sequence) in undeliverable {
            self.give_up(app, sequence, Failure::Undeliverable, proposer);
        }
        Served { steps, due: due.into_iter().chain(self.timeouts_due).min(), has_letters }
    }

    /// Acts on one reader's confirms or rejects.
    pub(super) fn settle(
        &mut self,
        reader: ReaderKey,
        records: &mut ReaderRecords<'_, '_>,
        latencies: &mut Latencies,
        proposer: &mut Proposer,
    ) {
        if let Some(feed) = self.feed_of(reader) {
            records.positions().for_each(|position| feed.take_echo(reader.consumer, position));
            return proposer.note_changed(self.id, proposer.queue(self.id).domain.id);
        }
        let Some(app) = self.apps.get_mut(reader.app) else { return records.skip() };
        let (meter, settlement) = (Meter::new(&mut self.counters, latencies), records.settlement);
        let ranges = records.apply(app, reader.consumer, proposer.queue(self.id), self.visible, meter, proposer.now);
        if !ranges.is_empty() {
            app.note_progress(settlement == Settlement::Confirm, proposer.now);
            match (settlement, app.slot()) {
                (Settlement::Confirm, Some(slot)) => proposer.change(self.id, &Change::Confirm(slot, ranges)),
                (Settlement::Confirm, None) => {}
                (Settlement::Reject, _) => self.count_failures(reader.app, ranges, Failure::Rejected, proposer),
            }
        }
        if records.has_foreign() {
            proposer.prove_lead(self.id);
        }
    }

    /// Drops the pending messages below `below`, which have outlived their TTL.
    pub(super) fn expire(&mut self, below: Sequence, proposer: &mut Proposer) {
        let before = proposer.queue(self.id).usage.messages;
        proposer.change(self.id, &Change::Expire(below));
        let count = before - proposer.queue(self.id).usage.messages;
        self.expired += count;
        self.counters.expired += count;
    }

    /// Reports what would be too much to log as it happens, and watches for stuck apps. Returns when it has more of that
    /// to do, if nothing happens to the queue.
    pub(super) fn sweep(&mut self, Proposer { store, outputs, now, .. }: &mut Proposer) -> Option<Timestamp> {
        let queue = &store.queues[&self.id];
        let mut notify = |notice| outputs.push_back(Output::Notice(notice));
        if let count @ 1.. = std::mem::take(&mut self.expired) {
            let text = format!("{}: {count} messages outlived their TTL before they were confirmed", queue.uri());
            notify(Notice::alarm(Code::MessagesExpired, text));
        }
        if let count @ 2.. = std::mem::take(&mut self.poisoned) {
            notify(Notice::alarm(Code::PoisonPill, format!("{}: gave up on {} more messages", queue.uri(), count - 1)));
        }
        if let Some(count @ 1..) = self.feed.as_mut().map(|feed| feed.take_lost()) {
            notify(Notice::warning(
                Code::BroadcastLoss,
                format!("{}: slow listeners lost {count} messages", queue.uri()),
            ));
        }
        self.feed.take_if(|feed| feed.reader_count() == 0);
        let (warned, at) = self.keyless_warning.unzip();
        if let count @ 1.. = self.counters.keyless - warned.unwrap_or(0)
            && at.is_none_or(|at| now.since(at) >= KEYLESS_WARNING_EVERY)
        {
            self.keyless_warning = Some((self.counters.keyless, *now));
            let (uri, key) = (queue.uri(), queue.settings().key.as_deref().unwrap_or_default());
            notify(Notice::warning(
                Code::KeyMissing,
                format!("{uri}: {count} messages lack the property {key:?}, which is their key"),
            ));
        }
        self.apps.iter_mut().filter_map(|(_, app)| app.sweep(queue, self.visible, *now)).for_each(notify);
        let is_in_use = !queue.is_empty() || self.is_attached();
        if std::mem::replace(&mut self.was_in_use, is_in_use) || is_in_use {
            self.used_at = *now;
        }
        let unwarned = self.keyless_warning.filter(|&(warned, _)| warned < self.counters.keyless);
        let stuck = self.apps.iter_mut().filter_map(|(_, app)| app.sweep_due(queue, self.visible));
        stuck.chain(unwarned.map(|(_, at)| at + KEYLESS_WARNING_EVERY)).min()
    }

    fn feed_of(&mut self, reader: ReaderKey) -> Option<&mut Feed> {
        self.feed_mut().filter(|_| reader.app == ReaderKey::FEED)
    }

    fn app_named(&self, name: &str) -> Option<usize> {
        self.apps.iter().find(|(_, app)| app.name() == name).map(|(key, _)| key)
    }

    fn take_back_overdue(&mut self, proposer: &mut Proposer) {
        let Some(timeout) = proposer.queue(self.id).settings().confirm_timeout() else { return };
        let (now, mut overdue) = (proposer.now, Vec::new());
        let soonest = now + timeout / TIMEOUT_CHECKS;
        for (key, app) in &mut self.apps {
            let taken = app.take_back_overdue(|delivery| {
                let due = delivery.at + timeout;
                if due > now {
                    self.timeouts_due = Some(self.timeouts_due.map_or(due, |earlier| earlier.min(due)).max(soonest));
                }
                due <= now
            });
            overdue.push((key, Vec::from_iter(taken)));
        }
        overdue.into_iter().for_each(|(app, ranges)| self.count_failures(app, &ranges, Failure::TimedOut, proposer));
    }

    /// Counts a failed attempt against each message, and gives up on those that have had their last.
    fn count_failures(&mut self, app: usize, ranges: &[Range<Sequence>], failure: Failure, proposer: &mut Proposer) {
        let Some(slot) = self.apps[app].slot() else { return };
        ranges.chunks(RANGES_MAX).for_each(|ranges| proposer.change(self.id, &Change::Attempt(slot, ranges)));
        let queue = proposer.queue(self.id);
        let (attempts, limit) = (&queue.apps[usize::from(slot)].attempts, queue.settings().attempts_max);
        let spent = ranges.iter().filter(|_| limit > 0).flat_map(|range| {
            attempts.overlapping(range).filter(|&(_, &count)| count >= limit).map(|(spent, _)| clip(spent, range))
        });
        for range in spent.collect::<Vec<_>>() {
            (range.start.0..range.end.0).for_each(|sequence| self.give_up(app, Sequence(sequence), failure, proposer));
        }
    }

    /// Moves a poison message from the app to the queue's outbox.
    fn give_up(&mut self, app: usize, sequence: Sequence, failure: Failure, proposer: &mut Proposer) {
        let (app, queue) = (&mut self.apps[app], proposer.queue(self.id));
        let Some(slot) = app.slot() else { return };
        app.forget(sequence);
        self.poisoned += 1;
        self.counters.poisoned += 1;
        let (number, level) =
            (queue.next_letter(proposer.now), queue.settings().durability.map(|_| Durability::Quorum));
        if self.poisoned == 1 {
            let (uri, app, reason, target) = (queue.uri(), app.name(), failure.name(), queue.dead_letter_uri());
            let text = format!("{uri}: the app {app:?} gave up on message {sequence} ({reason}); it goes to {target}");
            proposer.notify(Notice::alarm(Code::PoisonPill, text));
        }
        proposer.change(self.id, &Change::DeadLetter { app: slot, sequence, number, failure });
        proposer.milestone_after(level, Milestone::LetterCommitted { queue: self.id, number });
    }
}
