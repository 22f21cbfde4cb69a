//! Describes queues, and works out why one is stuck.

use tickspool_wire::admin::{AppSummary, ConsumerDetail, QueueDetail, QueueSummary, WindowDetail};

use crate::dispatch::Dispatcher;
use crate::dispatch::app::App;
use crate::dispatch::clients::Outlet;
use crate::id::QueueId;
use crate::query::QUEUES_PER_PAGE;
use crate::request::Subscription;
use crate::store::queue::{Queue, Usage, count_of};

const CONSUMERS_MAX: usize = 1000;
const SUBSCRIPTIONS_MAX: usize = 10;

impl Dispatcher {
    /// The queues with the next ids, in one domain or all. A page that is not full is the last.
    pub fn list_queues(&self, domain: Option<&str>, after: QueueId) -> Vec<QueueSummary> {
        // The keys alone, where that is enough: following each queue's pointer would cost a cache miss.
        let mut ids = match domain {
            None => Vec::from_iter(self.queues.keys().copied().filter(|&id| id > after)),
            Some(_) => Vec::from_iter(self.queues_in(domain).map(|queue| queue.id).filter(|&id| id > after)),
        };
        if ids.len() > QUEUES_PER_PAGE {
            ids.select_nth_unstable(QUEUES_PER_PAGE);
            ids.truncate(QUEUES_PER_PAGE);
        }
        ids.sort_unstable();
        ids.into_iter().map(|id| self.summarise(id)).collect()
    }

    pub(super) fn describe(&self, id: QueueId) -> QueueDetail {
        let (queue, live) = (&self.store.queues[&id], &self.queues[&id]);
        let consumers = live.apps.iter().flat_map(|(_, app)| {
            app.consumers.iter().map(|(_, consumer)| {
                let windows = consumer.windows.iter().map(|it| window_detail(&it.subscription, it.used, it.is_full));
                self.consumer_detail(&app.name, consumer.outlet, consumer.held, windows)
            })
        });
        let listeners = live.feed.iter().flat_map(|feed| &feed.listeners).map(|(_, listener)| {
            let windows = listener.subscriptions.iter().map(|it| window_detail(it, Usage::default(), it.is_paused()));
            self.consumer_detail("", listener.outlet, 0, windows)
        });
        let limits = queue.settings().queue_limits;
        let is_full = queue.usage.messages >= limits.messages || queue.usage.bytes >= limits.bytes;
        let of_queue =
            (is_full && live.feed.is_none()).then(|| "the queue is at its quota, and refuses PUTs".to_owned());
        let of_apps = live
            .apps
            .iter()
            .filter_map(|(_, app)| Some(format!("the app {:?} {}", app.name, self.diagnose(app, queue)?)));
        QueueDetail {
            summary: self.summarise(id),
            dead_letters: queue.outbox.len() as u64,
            findings: of_queue.into_iter().chain(of_apps).collect(),
            consumers: consumers.chain(listeners).take(CONSUMERS_MAX).collect(),
        }
    }

    fn summarise(&self, id: QueueId) -> QueueSummary {
        let (queue, live) = (&self.store.queues[&id], &self.queues[&id]);
        let summarise_app = |(_, app): (usize, &App)| AppSummary {
            name: app.name.clone(),
            backlog: app.state(queue).map_or(0, |state| count_of(&state.pending)),
            unconfirmed: app.held(),
            consumers: app.consumers.len() as u32,
        };
        let (apps, limits) = (Vec::from_iter(live.apps.iter().map(summarise_app)), queue.settings().queue_limits);
        QueueSummary {
            domain: queue.domain.name.clone(),
            name: queue.name.clone(),
            partition: self.config.partition,
            id: id.0,
            mode: queue.settings().mode,
            stored: queue.usage,
            limit: Usage { messages: limits.messages, bytes: limits.bytes },
            oldest_age_ms: queue.runs.first().map(|run| self.now.since(run.arrival).as_millis() as u64),
            producers: live.writers,
            consumers: live
                .feed
                .as_ref()
                .map_or(apps.iter().map(|app| app.consumers).sum(), |feed| feed.listeners.len() as u32),
            apps,
            counters: live.counters,
        }
    }

    fn consumer_detail(
        &self,
        app: &str,
        outlet: Outlet,
        unconfirmed: u64,
        windows: impl Iterator<Item = WindowDetail>,
    ) -> ConsumerDetail {
        let client = &self.clients[outlet.client];
        ConsumerDetail {
            app: app.to_owned(),
            address: client.profile.address,
            pid: client.profile.pid,
            unconfirmed,
            is_reading: client.has_credit(),
            subscriptions: windows.take(SUBSCRIPTIONS_MAX).collect(),
        }
    }

    /// Why an app's messages are not going out, if they are not.
    fn diagnose(&self, app: &App, queue: &Queue) -> Option<String> {
        let Some(state) = app.state(queue) else {
            return Some("is not listed in the domain's settings, so it gets nothing".to_owned());
        };
        let (waiting, unmatched) =
            (count_of(&state.pending).checked_sub(app.held()).filter(|&it| it > 0)?, app.unmatched(state));
        let served =
            || app.served().map(|(consumer, window)| (self.clients[consumer.outlet.client].has_credit(), window));
        let reason = if app.consumers.is_empty() {
            "it has no consumer".to_owned()
        } else if served().all(|(_, window)| window.subscription.is_paused()) {
            "its consumers of the highest priority are paused".to_owned()
        } else if served().all(|(_, window)| window.is_full) {
            let confirms = match app.confirmed_at {
                Some(at) => format!("last confirmed one {} s ago", self.now.since(at).as_secs()),
                None => format!("has confirmed none in {} s", self.now.since(app.progress_at).as_secs()),
            };
            format!("its windows are full: it holds {} messages, and {confirms}", app.held())
        } else if served().all(|(has_credit, window)| window.is_full || !has_credit) {
            "its consumers are not reading their sockets".to_owned()
        } else if unmatched > 0 {
            format!("{unmatched} match no subscription")
        } else if !state.attempts.is_empty() {
            "some have failed before, and are delivered with pauses".to_owned()
        } else {
            return None;
        };
        Some(format!("has {waiting} messages waiting, and {reason}"))
    }
}

fn window_detail(subscription: &Subscription, used: Usage, is_full: bool) -> WindowDetail {
    let &Subscription { priority, window, .. } = subscription;
    WindowDetail { expression: subscription.expression.text().to_owned(), priority, window, used, is_full }
}
