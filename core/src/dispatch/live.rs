//! What the leader keeps about a queue beside its stored state, and the serving of one queue.

use bytes::BytesMut;
use slab::Slab;

use super::Dispatcher;
use super::app::{App, Pause, Round};
use super::feed::Feed;
use super::letters::Postman;
use super::quota::Level;
use crate::domain::Mode;
use crate::id::{QueueId, Sequence, Timestamp};
use crate::meter::Meter;
use crate::record::{Change, Failure};
use crate::store::queue::Queue;
use tickspool_wire::admin::QueueCounters;

pub(super) struct LiveQueue {
    /// Messages below this are as durable as the domain asks, and may be pushed.
    pub(super) visible: Sequence,
    /// When this leader took the queue over, or made it. New epochs come from it.
    pub(super) began: Timestamp,
    pub(super) writers: u32,
    /// Every app that the domain lists, and any other that has consumers. Empty in a broadcast queue.
    pub(super) apps: Slab<App>,
    pub(super) feed: Option<Box<Feed>>,
    /// What batches that bypass the journal are cut from. It is the queue's own, so they pin nothing of another's.
    pub(super) buffer: BytesMut,
    pub(super) postman: Postman,
    pub(super) quota_level: Level,
    /// When the queue last had a message or an attachment.
    pub(super) used_at: Timestamp,
    /// Messages that have expired since the last report.
    pub(super) expired: u64,
    /// When to look next for messages that have been held for too long.
    pub(super) timeouts_due: Option<Timestamp>,
    pub(super) wake_at: Option<Timestamp>,
    pub(super) is_ready: bool,
    pub(super) counters: QueueCounters,
}

impl LiveQueue {
    pub(super) fn new(queue: &Queue, now: Timestamp) -> Self {
        let mut live = Self {
            visible: queue.next,
            began: now,
            writers: 0,
            apps: Slab::new(),
            feed: (queue.settings().mode == Mode::Broadcast).then(|| Box::new(Feed::new())),
            buffer: BytesMut::new(),
            postman: Postman::new(queue.last_letter),
            quota_level: Level::Normal,
            used_at: now,
            expired: 0,
            timeouts_due: None,
            wake_at: None,
            is_ready: false,
            counters: QueueCounters::default(),
        };
        live.follow(queue, now);
        live
    }

    /// Brings the apps in line with the domain's list.
    pub(super) fn follow(&mut self, queue: &Queue, now: Timestamp) {
        self.apps.retain(|_, app| {
            app.slot = queue.slot_of(&app.name);
            app.slot.is_some() || !app.consumers.is_empty()
        });
        for listed in queue.settings().apps.iter().filter(|_| self.feed.is_none()) {
            if !self.apps.iter().any(|(_, app)| app.name == listed.name) {
                self.apps.insert(App::new(listed.name.clone(), queue.slot_of(&listed.name), now));
            }
        }
        self.timeouts_due = None;
    }

    pub(super) fn app_named(&self, name: &str) -> Option<usize> {
        self.apps.iter().find(|(_, app)| app.name == name).map(|(key, _)| key)
    }

    /// The consumers that read for `app`.
    pub(super) fn readers_of(&self, app: &str) -> usize {
        match &self.feed {
            Some(feed) => feed.listeners.len(),
            None => self.app_named(app).map_or(0, |key| self.apps[key].consumers.len()),
        }
    }

    pub(super) fn is_attached(&self) -> bool {
        self.writers > 0
            || self.feed.as_ref().is_some_and(|feed| !feed.listeners.is_empty())
            || self.apps.iter().any(|(_, app)| !app.consumers.is_empty())
    }
}

impl Dispatcher {
    /// Does what one queue has due, and returns how many messages that looked at.
    pub(super) fn serve(&mut self, id: QueueId) -> usize {
        self.expire(id);
        self.take_back_overdue(id);
        let (Some(live), Some(queue)) = (self.queues.get_mut(&id), self.store.queues.get(&id)) else { return 0 };
        live.is_ready = false;
        let mut round = Round {
            queue,
            visible: live.visible,
            payloads: &self.store.payloads,
            clients: &mut self.clients,
            loader: &mut self.loader,
            outputs: &mut self.outputs,
            meter: Meter { counters: &mut live.counters, latencies: &mut self.latencies },
            now: self.now,
            backlog_steps_max: self.pace.backlog_steps_max(self.now),
            steps: 0,
        };
        let (mut has_more, mut wake_at, mut undeliverable) = (false, None, Vec::new());
        if let Some(feed) = &mut live.feed {
            feed.deliver(&mut round);
        }
        for (key, app) in &mut live.apps {
            let steps_before = round.steps;
            match app.deliver(&mut round, self.pace.steps_max()) {
                Pause::Idle => {}
                Pause::Yielded => has_more = true,
                Pause::Until(due) => wake_at = Some(wake_at.map_or(due, |earlier: Timestamp| earlier.min(due))),
                Pause::Undeliverable(sequence) => undeliverable.push((key, sequence)),
            }
            self.pace.taken(round.steps - steps_before);
        }
        let steps = round.steps;
        if steps > 0 && live.timeouts_due.is_none() {
            live.timeouts_due = queue.settings().confirm_timeout().map(|timeout| self.now + timeout);
        }
        let (timeouts_due, has_letters) = (live.timeouts_due, !queue.outbox.is_empty());

        if has_more || !undeliverable.is_empty() {
            self.mark_ready(id);
        }
        for (app, sequence) in undeliverable {
            self.give_up(id, app, sequence, Failure::Undeliverable);
        }
        for due in [wake_at, timeouts_due].into_iter().flatten() {
            self.wake_at(id, due);
        }
        if has_letters {
            self.send_letter(id);
        }
        steps
    }

    /// Runs before every round of deliveries, so an expired message is never pushed.
    pub(super) fn expire(&mut self, id: QueueId) {
        // An empty queue's index is left alone, as reaching it costs several cache misses among many queues.
        let Some(queue) = self.store.queues.get(&id).filter(|queue| queue.usage.messages > 0) else { return };
        let Some(below) = queue.expired_below(self.now) else { return };
        if self.unconfirmed_domains.contains(&queue.domain.id) {
            return;
        }
        let before = queue.usage.messages;
        self.change(id, &Change::Expire(below));
        if let Some(live) = self.queues.get_mut(&id) {
            let count = before - self.store.queues[&id].usage.messages;
            live.expired += count;
            live.counters.expired += count;
        }
    }
}
