//! Describes queues for an operator.

use tickspool_wire::admin::{
    AppSummary, ConsumerDetail, DeduplicationUsage, DomainCounters, QueueDetail, QueueSummary, WindowDetail,
};

use crate::dispatch::app::App;
use crate::dispatch::clients::{Clients, PushTarget};
use crate::dispatch::proposer::Proposer;
use crate::dispatch::queue::LiveQueue;
use crate::dispatch::queues::LiveQueues;
use crate::id::QueueId;
use crate::query::QUEUES_PER_PAGE;
use crate::request::{Profile, Subscription};
use crate::store::Store;
use crate::store::queue::{Usage, count_of};

const CONSUMERS_MAX: usize = 1000;
const SUBSCRIPTIONS_MAX: usize = 10;
/// An expression is shown up to this length, since the watch lists of many consumers would fill the answer.
const SHOWN_BYTES_MAX: usize = 4096;

pub(in crate::dispatch) fn list_queues(
    domain: Option<&str>,
    after: QueueId,
    queues: &LiveQueues,
    proposer: &Proposer,
) -> Vec<QueueSummary> {
    let id_of = |name| proposer.store.domains.iter().find(|(_, share)| share.domain.name == name).map(|(&id, _)| id);
    let wanted = domain.map(id_of);
    let listed = queues.ids_after(after).filter(|&(_, domain)| wanted.is_none_or(|wanted| wanted == Some(domain)));
    listed.take(QUEUES_PER_PAGE).map(|(id, _)| summarise(id, &queues[id], proposer)).collect()
}

pub(in crate::dispatch) fn domain_counters(queues: &LiveQueues, store: &Store) -> Vec<DomainCounters> {
    let shares = store.domains.iter();
    shares.map(|(&id, it)| DomainCounters { domain: it.domain.name.clone(), counters: queues.totals(id) }).collect()
}

pub(in crate::dispatch) fn deduplication_usage(store: &Store) -> Vec<DeduplicationUsage> {
    let usages = store.domains.values().map(|share| {
        let room = store.room_of(share);
        DeduplicationUsage {
            domain: share.domain.name.clone(),
            keys: share.history.keys as u64,
            keys_max: room.keys as u64,
            producers: share.history.all_producers() as u64,
            producers_max: room.producers as u64,
        }
    });
    usages.collect()
}

pub(super) fn describe(id: QueueId, live: &LiveQueue, clients: &Clients, proposer: &Proposer) -> QueueDetail {
    let queue = proposer.queue(id);
    let consumers = live.apps().flat_map(|app| {
        app.consumers().iter().map(|(_, consumer)| {
            let windows = consumer.windows.iter().map(|it| window_detail(&it.subscription, it.used, it.is_full));
            consumer_detail(app.name(), consumer.target, consumer.held, windows, clients)
        })
    });
    let listeners =
        live.feed().into_iter().flat_map(|it| it.readers(live.visible())).map(|(target, subscriptions, lag)| {
            let windows = subscriptions.iter().map(|it| window_detail(it, Usage::default(), it.is_paused()));
            ConsumerDetail { lag: Some(lag), ..consumer_detail("", target, 0, windows, clients) }
        });
    let (limits, charged) = (queue.settings().queue_limits, queue.charged());
    let is_full = charged.messages > 0 && (charged.messages >= limits.messages || charged.bytes >= limits.bytes);
    let of_queue = is_full.then(|| "the queue is at its quota, and refuses PUTs".to_owned());
    let of_apps = live
        .apps()
        .filter_map(|app| Some(format!("the app {:?} {}", app.name(), app.diagnose(queue, clients, proposer.now)?)));
    QueueDetail {
        summary: summarise(id, live, proposer),
        dead_letters: queue.outbox.len() as u64,
        findings: of_queue.into_iter().chain(of_apps).collect(),
        consumers: consumers.chain(listeners).take(CONSUMERS_MAX).collect(),
    }
}

fn summarise(id: QueueId, live: &LiveQueue, proposer: &Proposer) -> QueueSummary {
    let (queue, limits) = (proposer.queue(id), proposer.queue(id).settings().queue_limits);
    let summarise_app = |app: &App| AppSummary {
        name: app.name().to_owned(),
        backlog: app.state(queue).map_or(0, |state| count_of(&state.pending)),
        unconfirmed: app.held(),
        consumers: app.consumers().len() as u32,
    };
    QueueSummary {
        domain: queue.domain.name.clone(),
        name: queue.name.clone(),
        partition: proposer.config.partition,
        id: id.0,
        mode: queue.settings().mode,
        stored: queue.usage,
        limit: Usage { messages: limits.messages, bytes: limits.bytes },
        oldest_age_ms: queue.runs.first().map(|run| proposer.now.since(run.arrival).as_millis() as u64),
        retained: queue.archive.as_ref().map(|archive| archive.summary()),
        last_values: queue.settings().keeps_last_values.then_some(queue.values_usage),
        reader_lag_max: live.feed().filter(|feed| feed.reader_count() > 0).map(|feed| feed.lag_max(live.visible())),
        producers: live.writers(),
        consumers: live.readers(None) as u32,
        apps: live.apps().map(summarise_app).collect(),
        counters: live.counters(),
    }
}

fn consumer_detail(
    app: &str,
    target: PushTarget,
    unconfirmed: u64,
    windows: impl Iterator<Item = WindowDetail>,
    clients: &Clients,
) -> ConsumerDetail {
    let (&Profile { address, pid, .. }, is_reading) = (clients.profile(target), clients.has_credit(target));
    let subscriptions = windows.take(SUBSCRIPTIONS_MAX).collect();
    ConsumerDetail { app: app.to_owned(), address, pid, unconfirmed, lag: None, is_reading, subscriptions }
}

fn window_detail(subscription: &Subscription, used: Usage, is_full: bool) -> WindowDetail {
    let &Subscription { priority, window, .. } = subscription;
    let text = subscription.expression.text();
    let (shown, rest) = text.split_at(text.floor_char_boundary(SHOWN_BYTES_MAX));
    let expression = if rest.is_empty() { shown.to_owned() } else { format!("{shown}…") };
    WindowDetail { expression, priority, window, used, is_full }
}
