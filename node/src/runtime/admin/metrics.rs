//! Prometheus's text format. The figures are copies that shards have sent, so there is no registry to keep.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};

use tickspool_core::admin::{AppSummary, DeduplicationUsage, QueueSummary};
use tickspool_core::{Histogram, PartitionId};

use super::Desk;
use tickspool_shard::Report;
use tickspool_shard::sample::{LeaderSample, PartitionSample, ShardSample};

/// Things that have figures, each with its labels.
type Subjects<'a, T> = [(String, &'a T)];
/// A family: its name, what it means, and its figure for one subject.
type Family<T, V> = (&'static str, &'static str, fn(&T) -> V);

#[rustfmt::skip]
const QUEUES: [Family<QueueSummary, f64>; 16] = [
    ("queue_put_messages_total", "PUTs received.", |it| it.counters.puts as f64),
    ("queue_put_bytes_total", "Their properties and payloads, as sent.", |it| it.counters.put_bytes as f64),
    ("queue_ack_messages_total", "PUTs accepted.", |it| it.counters.acks as f64),
    ("queue_nack_messages_total", "PUTs refused, for quota or space.", |it| it.counters.nacks as f64),
    ("queue_push_messages_total", "Deliveries, repeats included.", |it| it.counters.pushes as f64),
    ("queue_push_bytes_total", "Their properties and payloads.", |it| it.counters.push_bytes as f64),
    ("queue_confirm_messages_total", "Deliveries confirmed by their holders.", |it| it.counters.confirms as f64),
    ("queue_poison_messages_total", "Messages given up on.", |it| it.counters.poisoned as f64),
    ("queue_expired_messages_total", "Messages that outlived their TTL.", |it| it.counters.expired as f64),
    ("queue_messages", "Messages stored.", |it| it.stored.messages as f64),
    ("queue_bytes", "Their size against the quota.", |it| it.stored.bytes as f64),
    ("queue_limit_messages", "The quota in messages.", |it| it.limit.messages as f64),
    ("queue_limit_bytes", "The quota in bytes.", |it| it.limit.bytes as f64),
    ("queue_oldest_message_age_seconds", "The age of the oldest stored message.", |it| it.oldest_age_ms.unwrap_or(0) as f64 / 1e3),
    ("queue_producers", "Writers attached.", |it| it.producers.into()),
    ("queue_consumers", "Readers attached.", |it| it.consumers.into()),
];
#[rustfmt::skip]
const QUEUE_TIMES: [Family<QueueSummary, (f64, u64)>; 3] = [
    ("queue_ack_time_seconds", "From a PUT's admission to its ACK.", |it| (it.counters.ack_seconds, it.counters.acks)),
    ("queue_wait_time_seconds", "From arrival to a PUSH.", |it| (it.counters.queue_seconds, it.counters.pushes)),
    ("queue_confirm_time_seconds", "From a PUSH to its CONFIRM.", |it| (it.counters.confirm_seconds, it.counters.confirms)),
];
const APPS: [Family<AppSummary, f64>; 3] = [
    ("app_backlog_messages", "Messages that the app has yet to confirm.", |it| it.backlog as f64),
    ("app_unconfirmed_messages", "Those that its consumers hold.", |it| it.unconfirmed as f64),
    ("app_consumers", "Its readers.", |it| it.consumers.into()),
];
#[rustfmt::skip]
const DEDUPLICATION: [Family<DeduplicationUsage, f64>; 4] = [
    ("deduplication_keys", "Keys that the domain remembers on the partition.", |it| it.keys as f64),
    ("deduplication_limit_keys", "At this many, a new key is refused.", |it| it.keys_max as f64),
    ("deduplication_producers", "Pairs of a producer and a queue that it remembers.", |it| it.producers as f64),
    ("deduplication_limit_producers", "At this many, a new pair is refused.", |it| it.producers_max as f64),
];
const SHARDS: [Family<ShardSample, f64>; 3] = [
    ("shard_connections", "Clients connected.", |it| it.connections as f64),
    ("shard_hops_total", "Requests and replies sent to other shards.", |it| it.hops as f64),
    ("shard_longest_turn_seconds", "The longest turn in the last 30 to 60 s.", |it| it.longest_turn_seconds),
];
#[rustfmt::skip]
const PARTITIONS: [Family<PartitionSample, f64>; 9] = [
    ("partition_is_leader", "1 if this replica leads.", |it| u8::from(it.leader.is_some()).into()),
    ("partition_no_quorum_nacks_total", "PUTs answered UNKNOWN for want of a leader.", |it| it.no_quorum_nacks as f64),
    ("journal_budget_bytes", "What the journal may take.", |it| it.budget_bytes as f64),
    ("journal_allocated_bytes", "What its files take.", |it| it.allocated_bytes as f64),
    ("journal_live_bytes", "What its messages need.", |it| it.live_bytes as f64),
    ("journal_writes_total", "Synced writes of the log.", |it| it.writes as f64),
    ("journal_written_bytes_total", "Their size.", |it| it.written_bytes as f64),
    ("journal_padding_bytes_total", "The part of that which only fills a block.", |it| it.padding_bytes as f64),
    ("journal_checkpoints_total", "Checkpoints published.", |it| it.checkpoints as f64),
];
#[rustfmt::skip]
const LEADERS: [Family<LeaderSample, Histogram>; 6] = [
    ("ack_time_seconds", "From a PUT's admission to its ACK, for each message.", |it| it.latencies.ack),
    ("ack_queueing_seconds", "From an entry's append to the start of its write.", |it| it.stages.queueing),
    ("ack_sync_seconds", "An entry's write and sync.", |it| it.stages.sync),
    ("ack_replication_seconds", "From an entry's sync until a majority has it.", |it| it.stages.replication),
    ("wait_time_seconds", "From a message's arrival to a PUSH.", |it| it.latencies.queue),
    ("confirm_time_seconds", "From a PUSH to its CONFIRM.", |it| it.latencies.confirm),
];
#[rustfmt::skip]
const GROUPS: [Family<Report, f64>; 3] = [
    ("peer_bad_frames_total", "Frames from other nodes that failed their checksums.", |it| it.bad_frames as f64),
    ("partition_has_leader", "1 if a leader is within reach.", |it| u8::from(it.leader.is_some()).into()),
    ("partition_term", "It rises with each election.", |it| it.term as f64),
];

pub(super) fn scrape(desk: &Desk) -> Result<String, String> {
    let (reports, is_healthy) =
        desk.ask_host(|broker| (Vec::from_iter(broker.reports().cloned()), broker.is_healthy()))?;
    let ((samples, silent), queues, mut page) = (desk.samples()?, desk.own_queues()?, Page::default());
    page.figure(
        "cluster_healthy",
        "1 if every partition has a leader, and every member is up and votes.",
        [("", u8::from(is_healthy))],
    );
    page.figure("shards_silent", "Shards that did not answer this scrape within 2 s.", [("", silent)]);
    page.figures(
        &GROUPS,
        &Vec::from_iter((0..).map(PartitionId).zip(&reports).map(|(id, it)| (label("partition", id), it))),
    );

    let shards = Vec::from_iter(
        samples.iter().map(|it| (format!("{},{}", label("node", it.node), label("shard", it.shard)), it)),
    );
    page.figures(&SHARDS, &shards);
    page.histograms(&[("shard_turn_seconds", "The length of each turn.", |it: &ShardSample| it.turns)], &shards);
    let sessions = shards.iter().flat_map(|(labels, it)| {
        it.sessions.iter().map(move |(name, count)| (format!("{labels},{}", label("client", name)), count))
    });
    page.figure("sessions_total", "Sessions begun, by the client's process name and host.", sessions);

    let replicas = samples.iter().flat_map(|shard| shard.partitions.iter().map(|it| (shard.node, it)));
    let partitions = Vec::from_iter(
        replicas.map(|(node, it)| (format!("{},{}", label("node", node), label("partition", it.partition)), it)),
    );
    page.figures(&PARTITIONS, &partitions);
    page.histograms(
        &LEADERS,
        &Vec::from_iter(partitions.iter().filter_map(|(labels, it)| Some((labels.clone(), it.leader.as_ref()?)))),
    );

    let mut usages = Vec::new();
    for partition in
        BTreeSet::from_iter(partitions.iter().filter(|(_, it)| it.leader.is_some()).map(|(_, it)| it.partition))
    {
        let labels = |usage: &DeduplicationUsage| {
            format!("{},{}", label("domain", &usage.domain), label("partition", partition))
        };
        usages.extend(desk.deduplication(partition)?.into_iter().map(|usage| (labels(&usage), usage)));
    }
    page.figures(&DEDUPLICATION, &Vec::from_iter(usages.iter().map(|(labels, usage)| (labels.clone(), usage))));

    let domains =
        queues.chunk_by(|a, b| a.domain == b.domain).map(|queues| (label("domain", &queues[0].domain), queues.len()));
    page.figure("domain_queues", "The domain's queues that this node leads.", domains);
    let queues = Vec::from_iter(
        queues.iter().map(|it| (format!("{},{}", label("domain", &it.domain), label("queue", &it.name)), it)),
    );
    page.figures(&QUEUES, &queues);
    page.summaries(&QUEUE_TIMES, &queues);
    let apps = queues
        .iter()
        .flat_map(|(labels, it)| it.apps.iter().map(move |app| (format!("{labels},{}", label("app", &app.name)), app)));
    page.figures(&APPS, &Vec::from_iter(apps));
    Ok(page.0)
}

fn label(name: &str, value: impl Display) -> String {
    format!("{name}=\"{}\"", value.to_string().replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn begin(&mut self, name: &str, help: &str, kind: &str) {
        let _ = writeln!(self.0, "# HELP tickspool_{name} {help}\n# TYPE tickspool_{name} {kind}");
    }

    fn line(&mut self, name: &str, suffix: &str, labels: impl Display, value: impl Display) {
        let _ = writeln!(self.0, "tickspool_{name}{suffix}{{{labels}}} {value}");
    }

    fn figure(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (impl Display, impl Display)>) {
        self.begin(name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
        series.into_iter().for_each(|(labels, value)| self.line(name, "", labels, value));
    }

    fn figures<T>(&mut self, families: &[Family<T, f64>], subjects: &Subjects<'_, T>) {
        for (name, help, value) in families {
            self.figure(name, help, subjects.iter().map(|(labels, it)| (labels, value(it))));
        }
    }

    fn summaries<T>(&mut self, families: &[Family<T, (f64, u64)>], subjects: &Subjects<'_, T>) {
        for (name, help, value) in families {
            self.begin(name, help, "summary");
            subjects.iter().for_each(|(labels, it)| self.totals(name, labels, value(it)));
        }
    }

    fn histograms<T>(&mut self, families: &[Family<T, Histogram>], subjects: &Subjects<'_, T>) {
        for (name, help, value) in families {
            self.begin(name, help, "histogram");
            for (labels, it) in subjects {
                let (histogram, mut total) = (value(it), 0);
                for (bucket, count) in histogram.counts.into_iter().enumerate() {
                    total += count;
                    let bound = Histogram::bound(bucket).to_string().replace("inf", "+Inf");
                    self.line(name, "_bucket", format_args!("{labels},le=\"{bound}\""), total);
                }
                self.totals(name, labels, (histogram.sum_seconds, total));
            }
        }
    }

    fn totals(&mut self, name: &str, labels: &str, (sum, count): (f64, u64)) {
        self.line(name, "_sum", labels, sum);
        self.line(name, "_count", labels, count);
    }
}
