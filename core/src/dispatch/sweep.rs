//! The round that visits every queue about once a second, a few at a time: expiry, alarms and collection.

use std::time::Duration;

use super::Dispatcher;
use crate::id::{PartitionId, QueueId, Timestamp};
use crate::notice::{Code, Notice};
use crate::record::{QueueAddress, Structure};
use crate::request::{CatalogRequest, Output, PeerRequest};
use crate::store::queue::count_of;

const ROUND: Duration = Duration::from_secs(1);
const QUEUES_PER_STEP: usize = 128;

pub(super) struct Sweep {
    pub(super) due: Timestamp,
    pub(super) ignored_confirms: u64,
    unvisited: Vec<QueueId>,
    step: Duration,
}

impl Sweep {
    pub(super) fn new(now: Timestamp) -> Self {
        Self { due: now + ROUND, ignored_confirms: 0, unvisited: Vec::new(), step: ROUND }
    }
}

impl Dispatcher {
    pub(super) fn sweep_some(&mut self) {
        if self.sweep.unvisited.is_empty() {
            self.begin_round();
        }
        self.sweep.due = self.now + self.sweep.step;
        for _ in 0..QUEUES_PER_STEP {
            let Some(id) = self.sweep.unvisited.pop() else { break };
            self.expire(id);
            self.report(id);
            self.watch_apps(id);
            self.collect_if_unused_for(id, self.config.queue_keepalive);
        }
    }

    fn begin_round(&mut self) {
        self.sweep.unvisited.extend(self.queues.keys());
        self.sweep.step = ROUND / self.queues.len().div_ceil(QUEUES_PER_STEP).max(1) as u32;
        Vec::from_iter(self.store.domains.keys().copied()).into_iter().for_each(|id| self.watch_history_room(id));
        if self.config.is_replicated {
            self.share_usage(true);
            self.with_controller(Ok(()), |controller, transaction| controller.repeat_settings(transaction));
        }
        self.clients.release_buffers();
        self.loader.forget_cold_queues();
        if let count @ 1.. = std::mem::take(&mut self.sweep.ignored_confirms) {
            let text = format!("{count} confirms or rejects named a message that was not waiting for one");
            self.notify(Notice::info(Code::ConfirmsIgnored, text));
        }
    }

    /// Logs what would be too much to log as it happens.
    fn report(&mut self, id: QueueId) {
        let Some((queue, live)) = self.store.queues.get(&id).zip(self.queues.get_mut(&id)) else { return };
        let mut notify = |notice| self.outputs.push_back(Output::Notice(notice));
        if let count @ 1.. = std::mem::take(&mut live.expired) {
            let text = format!("{}: {count} messages outlived their TTL before they were confirmed", queue.uri());
            notify(Notice::alarm(Code::MessagesExpired, text));
        }
        if let count @ 2.. = std::mem::take(&mut live.postman.poisoned) {
            notify(Notice::alarm(Code::PoisonPill, format!("{}: gave up on {} more messages", queue.uri(), count - 1)));
        }
        if let Some(count @ 1..) = live.feed.as_mut().map(|feed| std::mem::take(&mut feed.lost)) {
            notify(Notice::warning(
                Code::BroadcastLoss,
                format!("{}: slow listeners lost {count} messages", queue.uri()),
            ));
        }
        // An outbox that was found at the start of the term has nothing else to set it going.
        if !queue.outbox.is_empty() {
            self.mark_ready(id);
        }
    }

    fn watch_apps(&mut self, id: QueueId) {
        let Some((queue, live)) = self.store.queues.get(&id).zip(self.queues.get_mut(&id)) else { return };
        let idle_max = Duration::from_secs(queue.settings().idle_seconds_max.into());
        for (_, app) in &mut live.apps {
            let state = app.state(queue);
            app.forget_below(state.and_then(|state| state.pending.first()).map_or(queue.next, |range| range.start));
            let watched = state.filter(|state| !idle_max.is_zero() && !state.pending.is_empty());
            let is_stuck = watched.is_some_and(|state| {
                let oldest = app.oldest_undelivered(state, live.visible).and_then(|sequence| queue.run_of(sequence));
                oldest.is_some_and(|run| self.now.since(run.arrival) >= idle_max)
                    || (app.held() > 0 && self.now.since(app.progress_at) >= idle_max)
            });
            if std::mem::replace(&mut app.is_stuck, is_stuck) == is_stuck {
                continue;
            }
            let backlog = state.map_or(0, |state| count_of(&state.pending));
            let (uri, name, consumers, held) = (queue.uri(), &app.name, app.consumers.len(), app.held());
            let text =
                format!("{uri}: the app {name:?} has {consumers} consumers, which hold {held} of {backlog} messages");
            let notice =
                if is_stuck { Notice::alarm(Code::QueueStuck, text) } else { Notice::info(Code::QueueUnstuck, text) };
            self.outputs.push_back(Output::Notice(notice));
        }
    }

    /// Returns whether the queue is collected.
    pub(super) fn collect_if_unused_for(&mut self, id: QueueId, keepalive: Duration) -> bool {
        let Some((queue, live)) = self.store.queues.get(&id).zip(self.queues.get_mut(&id)) else { return false };
        if queue.usage.messages > 0 || live.is_attached() {
            live.used_at = self.now;
        }
        self.now.since(live.used_at) >= keepalive && queue.is_replaceable() && self.delete_if_unused(id)
    }

    /// Deletes the queue if it is empty and has no client, whatever else it remembers. Returns whether it did.
    pub(super) fn delete_if_unused(&mut self, id: QueueId) -> bool {
        let Some((queue, live)) = self.store.queues.get(&id).zip(self.queues.get(&id)) else { return false };
        if queue.usage.messages > 0 || live.is_attached() {
            return false;
        }
        let address = QueueAddress { partition: self.config.partition, queue: id };
        let release = CatalogRequest::Release { domain: queue.domain.id, name: queue.name.clone(), address };
        self.notify(Notice::info(Code::QueueCollected, format!("{} was empty and unused, and is gone", queue.uri())));
        self.queues.remove(&id);
        self.restructure(Structure::Retire(id));
        self.after_commit(Output::Send(PartitionId::CATALOG, PeerRequest::Catalog(release)));
        true
    }
}
