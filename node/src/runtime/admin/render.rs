//! Turns answers into tables for people and JSON for scripts. Control characters from clients are escaped.

use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;
use serde_json::{Value as Json, json};
use tickspool_core::admin::{QueueDetail, QueueSummary};
use tickspool_core::{Settings, Usage};
use tickspool_wire::printable;

use crate::runtime::BrokerConfig;
use tickspool_shard::sample::ShardSample;

pub(super) struct Output {
    pub(super) text: String,
    pub(super) json: Json,
}

impl Output {
    pub(super) fn new(text: String, json: &impl Serialize) -> Self {
        Self { text, json: serde_json::to_value(json).expect("answers have text for keys") }
    }
}

pub(super) struct DomainView {
    pub(super) name: String,
    pub(super) settings: Settings,
    pub(super) queues: Vec<QueueSummary>,
}

impl DomainView {
    fn stored(&self) -> Usage {
        let mut total = Usage::default();
        self.queues.iter().for_each(|queue| total += queue.stored);
        total
    }

    fn json(&self) -> Json {
        json!({ "name": self.name, "settings": self.settings, "stored": self.stored(), "queue_count": self.queues.len() })
    }
}

/// Lines up columns under their headings.
pub(crate) fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = Vec::from_iter([headings.map(str::to_owned)].into_iter().chain(rows));
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ", width = width.min(200)));
        String::from_iter(cells).trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

macro_rules! row {
    ($($cell:expr),* $(,)?) => { [$($cell.to_string()),*] };
}

fn age(millis: Option<u64>) -> String {
    millis.map_or("-".to_owned(), |millis| humantime::format_duration(Duration::from_secs(millis / 1000)).to_string())
}

/// A setting as JSON would have it, but with its text as it was typed, since subscriptions often have quotes in them.
fn plain(value: &Json) -> String {
    match value {
        Json::String(text) => printable(text),
        Json::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(plain)).join(", ")),
        Json::Object(fields) => {
            let fields = fields.iter().map(|(name, value)| format!("{}: {}", printable(name), plain(value)));
            format!("{{{}}}", Vec::from_iter(fields).join(", "))
        }
        other => other.to_string(),
    }
}

fn word(value: &impl Serialize) -> String {
    json!(value).as_str().unwrap_or("none").to_owned()
}

pub(super) fn config(config: &BrokerConfig) -> Output {
    let json = json!({
        "listen": config.listen, "admin-listen": config.admin_listen, "data-dir": Vec::from_iter(config.data_dirs.iter().map(|it| it.to_string_lossy())),
        "domains": config.domains.as_ref().map(|it| it.to_string_lossy()), "cores": config.cores, "journal-bytes": config.journal_bytes,
        "preallocate": config.preallocate, "write-interval": format!("{:?}", config.write_interval_min),
        "cache-bytes": config.cache_bytes, "deduplication-bytes": config.deduplication_bytes, "poll": config.poll,
        "heartbeat-interval": format!("{:?}", config.heartbeat_interval), "queue-keepalive": format!("{:?}", config.queue_keepalive),
        "max-connections": config.connections_max, "shutdown-timeout": format!("{:?}", config.shutdown_timeout),
        "repair-rate": config.repair_rate, "node-id": config.cluster.as_ref().map(|it| it.node),
        "peer": config.cluster.as_ref().map(|it| &it.peers), "anonymous": config.access.anonymous,
        "users": Vec::from_iter(config.access.users.keys()),
    });
    let rows = json.as_object().into_iter().flatten().map(|(name, value)| row![name, plain(value)]);
    Output { text: table(["SETTING", "VALUE"], rows), json }
}

pub(super) fn shards(samples: &[ShardSample]) -> Output {
    let rows = samples.iter().map(|it| {
        let (turns, led) = (it.turns.counts.iter().sum::<u64>(), it.partitions.iter().filter(|it| it.leader.is_some()));
        let (busy, longest) =
            (format!("{:.1}s", it.turns.sum_seconds), format!("{:.2}ms", it.longest_turn_seconds * 1e3));
        row![it.node, it.shard, it.connections, led.count(), turns, busy, longest, it.hops]
    });
    let headings = ["NODE", "SHARD", "CLIENTS", "LEADS", "TURNS", "BUSY", "LONGEST TURN", "HOPS"];
    Output::new(table(headings, rows), &json!({ "shards": samples }))
}

pub(super) fn storage(samples: &[ShardSample]) -> Output {
    let partitions =
        || samples.iter().flat_map(|shard| shard.partitions.iter().map(|partition| (shard.node, partition)));
    let rows = partitions().map(|(node, it)| {
        let padding = format!("{}%", it.padding_bytes * 100 / it.written_bytes.max(1));
        row![
            node,
            it.partition,
            ByteSize(it.live_bytes),
            ByteSize(it.allocated_bytes),
            ByteSize(it.budget_bytes),
            padding
        ]
    });
    let json = partitions().map(|(node, it)| {
        json!({ "node": node, "partition": it.partition, "live_bytes": it.live_bytes, "allocated_bytes": it.allocated_bytes, "budget_bytes": it.budget_bytes })
    });
    Output::new(table(["NODE", "PARTITION", "LIVE", "ON DISK", "BUDGET", "PADDING"], rows), &Vec::from_iter(json))
}

pub(super) fn domains(domains: &[DomainView]) -> Output {
    let rows = domains.iter().map(|it| {
        row![
            it.name,
            word(&it.settings.mode),
            word(&it.settings.durability),
            it.queues.len(),
            it.stored().messages,
            ByteSize(it.stored().bytes)
        ]
    });
    Output::new(
        table(["DOMAIN", "MODE", "DURABILITY", "QUEUES", "MESSAGES", "BYTES"], rows),
        &Vec::from_iter(domains.iter().map(DomainView::json)),
    )
}

pub(super) fn domain(domain: &DomainView) -> Output {
    let (mut json, stored, limits) = (domain.json(), domain.stored(), domain.settings.domain_limits);
    let settings = json["settings"].as_object().into_iter().flatten().map(|(name, value)| row![name, plain(value)]);
    let (bytes, bytes_max) = (ByteSize(stored.bytes), ByteSize(limits.bytes));
    let use_ = format!(
        "{} holds {} of {} messages, and {bytes} of {bytes_max}\n",
        domain.name, stored.messages, limits.messages
    );
    let text = [use_, table(["SETTING", "VALUE"], settings), queues(&domain.queues).text].join("\n");
    json["queues"] = json!(domain.queues);
    Output { text, json }
}

pub(super) fn queues(queues: &[QueueSummary]) -> Output {
    let rows = queues.iter().map(|it| {
        let (uri, unconfirmed) =
            (format!("bmq://{}/{}", it.domain, it.name), it.apps.iter().map(|app| app.unconfirmed).sum::<u64>());
        row![
            uri,
            it.partition,
            it.stored.messages,
            ByteSize(it.stored.bytes),
            unconfirmed,
            age(it.oldest_age_ms),
            it.producers,
            it.consumers
        ]
    });
    let headings = ["QUEUE", "PARTITION", "MESSAGES", "BYTES", "UNCONFIRMED", "OLDEST", "PRODUCERS", "CONSUMERS"];
    Output::new(table(headings, rows), &queues)
}

pub(super) fn queue(detail: &QueueDetail) -> Output {
    let mut parts = vec![queues(std::slice::from_ref(&detail.summary)).text];
    let apps = detail.summary.apps.iter().map(|app| row![app.name, app.backlog, app.unconfirmed, app.consumers]);
    parts.extend((apps.len() > 0).then(|| table(["APP", "BACKLOG", "UNCONFIRMED", "CONSUMERS"], apps)));
    let windows = detail.consumers.iter().flat_map(|consumer| {
        let address = consumer.address.map_or("-".to_owned(), |address| address.to_string());
        let windows = consumer.subscriptions.iter().map(move |it| {
            let state = [(!consumer.is_reading, "not reading"), (it.is_full, "full"), (true, "ready")]
                .into_iter()
                .find(|it| it.0);
            let window = format!("{} of {}", it.used.messages, it.window.messages);
            row![it.priority, window, state.map_or("", |it| it.1), printable(&it.expression)]
        });
        let none = consumer.subscriptions.is_empty().then(|| row!["-", "-", "not configured", ""]);
        windows.chain(none).map(move |[priority, window, state, text]| {
            row![consumer.app, address, consumer.pid, priority, window, state, text]
        })
    });
    let headings = ["APP", "CONSUMER", "PID", "PRIORITY", "WINDOW", "STATE", "SUBSCRIPTION"];
    parts.extend((!detail.consumers.is_empty()).then(|| table(headings, windows)));
    let mut notes = String::new();
    let letters = (detail.dead_letters > 0)
        .then(|| format!("{} poison messages wait for their destination", detail.dead_letters));
    notes.extend(detail.findings.iter().chain(&letters).map(|finding| format!("! {finding}\n")));
    parts.extend((!notes.is_empty()).then_some(notes));
    Output::new(parts.join("\n"), detail)
}
