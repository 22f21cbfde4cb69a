//! The figures that Prometheus scrapes. They are copies that shards have sent, so there is no registry to keep.

mod selection;

use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};
use tickspool_wire::admin::{
    AppSummary, ClusterStatus, DeduplicationUsage, Histogram, LeaderSample, PartitionSample, PartitionStatus,
    QueueCounters, QueueSummary, Retained, ShardSample, Usage,
};

pub(crate) use self::selection::QueueSelection;

/// Something that has figures, with its labels.
type Subject<'a, T> = (Vec<LabelPair>, &'a T);
/// A family: its name, what it means, and its figure for one subject.
type Family<T, V> = (&'static str, &'static str, fn(&T) -> V);

/// When one of the certificates in force expires.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CertificateExpiry {
    pub(crate) file: String,
    pub(crate) subject: String,
    pub(crate) serial: String,
    pub(crate) not_after: i64,
}

impl CertificateExpiry {
    fn labels(&self) -> Vec<LabelPair> {
        vec![label("file", &self.file), label("subject", &self.subject), label("serial", &self.serial)]
    }
}

/// The sums and extremes over those of a domain's queues that this node leads.
#[derive(Default)]
struct DomainQueues {
    queues: usize,
    omitted: usize,
    stored: Usage,
    retained: Usage,
    last_values: Usage,
    unconfirmed: u64,
    producers: u64,
    consumers: u64,
    oldest_age_ms: u64,
    reader_lag_max: u64,
    quota_share_max: f64,
}

impl DomainQueues {
    fn of(queues: &[QueueSummary], shown: usize) -> Self {
        let mut all = Self { queues: queues.len(), omitted: queues.len() - shown, ..Self::default() };
        for queue in queues {
            let mut charged = queue.last_values.unwrap_or_default();
            all.last_values += charged;
            charged += queue.stored;
            all.stored += queue.stored;
            all.retained += queue.retained.map(|it| it.usage).unwrap_or_default();
            all.unconfirmed += queue.apps.iter().map(|app| app.unconfirmed).sum::<u64>();
            all.producers += u64::from(queue.producers);
            all.consumers += u64::from(queue.consumers);
            all.oldest_age_ms = all.oldest_age_ms.max(queue.oldest_age_ms.unwrap_or(0));
            all.reader_lag_max = all.reader_lag_max.max(queue.reader_lag_max.unwrap_or(0));
            for (used, limit) in [(charged.messages, queue.limit.messages), (charged.bytes, queue.limit.bytes)] {
                all.quota_share_max = all.quota_share_max.max(used as f64 / limit.max(1) as f64);
            }
        }
        all
    }
}

const CERTIFICATES: [Family<CertificateExpiry, f64>; 1] =
    [("certificate_expiry_timestamp_seconds", "When a certificate in force expires.", |it| it.not_after as f64)];
/// These and `TIMES` are shown for each queue and each domain, with `queue_` or `domain_` before their names.
#[rustfmt::skip]
const COUNTERS: [Family<QueueCounters, f64>; 10] = [
    ("put_messages_total", "PUTs received.", |it| it.puts as f64),
    ("put_bytes_total", "Their properties and payloads, as sent.", |it| it.put_bytes as f64),
    ("ack_messages_total", "PUTs accepted.", |it| it.acks as f64),
    ("nack_messages_total", "PUTs refused, for quota or space.", |it| it.nacks as f64),
    ("push_messages_total", "Deliveries, repeats included.", |it| it.pushes as f64),
    ("push_bytes_total", "Their properties and payloads.", |it| it.push_bytes as f64),
    ("confirm_messages_total", "Deliveries confirmed by their holders.", |it| it.confirms as f64),
    ("poison_messages_total", "Messages given up on.", |it| it.poisoned as f64),
    ("expired_messages_total", "Messages that outlived their TTL.", |it| it.expired as f64),
    ("keyless_messages_total", "Messages posted without their domain's key.", |it| it.keyless as f64),
];
#[rustfmt::skip]
const QUEUES: [Family<QueueSummary, f64>; 7] = [
    ("queue_messages", "Messages pending.", |it| it.stored.messages as f64),
    ("queue_bytes", "Their size against the quota.", |it| it.stored.bytes as f64),
    ("queue_limit_messages", "The quota in messages.", |it| it.limit.messages as f64),
    ("queue_limit_bytes", "The quota in bytes.", |it| it.limit.bytes as f64),
    ("queue_oldest_message_age_seconds", "The age of the oldest pending message.", |it| it.oldest_age_ms.unwrap_or(0) as f64 / 1e3),
    ("queue_producers", "Writers attached.", |it| it.producers.into()),
    ("queue_consumers", "Readers attached.", |it| it.consumers.into()),
];
#[rustfmt::skip]
const TIMES: [Family<QueueCounters, (f64, u64)>; 3] = [
    ("ack_time_seconds", "From a PUT's admission to its ACK.", |it| (it.ack_seconds, it.acks)),
    ("wait_time_seconds", "From arrival to a PUSH.", |it| (it.queue_seconds, it.pushes)),
    ("confirm_time_seconds", "From a PUSH to its CONFIRM.", |it| (it.confirm_seconds, it.confirms)),
];
#[rustfmt::skip]
const DOMAINS: [Family<DomainQueues, f64>; 13] = [
    ("domain_queues", "The domain's queues that this node leads.", |it| it.queues as f64),
    ("domain_queues_omitted", "Those of them that have no series of their own; see --metrics-queues.", |it| it.omitted as f64),
    ("domain_messages", "Messages pending in all of them.", |it| it.stored.messages as f64),
    ("domain_bytes", "Their size against the quota.", |it| it.stored.bytes as f64),
    ("domain_unconfirmed_messages", "Deliveries that consumers hold.", |it| it.unconfirmed as f64),
    ("domain_oldest_message_age_seconds", "The age of the oldest pending message.", |it| it.oldest_age_ms as f64 / 1e3),
    ("domain_producers", "Writers attached.", |it| it.producers as f64),
    ("domain_consumers", "Readers attached.", |it| it.consumers as f64),
    ("domain_retained_messages", "Messages that a replay can read.", |it| it.retained.messages as f64),
    ("domain_retained_bytes", "Their properties and payloads.", |it| it.retained.bytes as f64),
    ("domain_last_value_keys", "Keys that have a last value.", |it| it.last_values.messages as f64),
    ("domain_reader_lag_messages", "How far the slowest listener or replay is behind.", |it| it.reader_lag_max as f64),
    ("domain_fullest_queue_ratio", "The largest share of its quota that any queue uses.", |it| it.quota_share_max),
];
#[rustfmt::skip]
const RETAINED: [Family<Retained, f64>; 3] = [
    ("queue_retained_messages", "Messages that a replay can read.", |it| it.usage.messages as f64),
    ("queue_retained_bytes", "Their properties and payloads.", |it| it.usage.bytes as f64),
    ("queue_retained_oldest_sequence", "The first of them, or the next to be posted if there is none.", |it| it.oldest as f64),
];
const RETAINED_SINCE: [Family<u64, f64>; 1] =
    [("queue_retained_oldest_timestamp_seconds", "When the oldest retained message arrived.", |&nanos| {
        nanos as f64 / 1e9
    })];
const LAST_VALUES: [Family<Usage, f64>; 2] = [
    ("queue_last_value_keys", "Keys that have a last value. They count against the quota.", |it| it.messages as f64),
    ("queue_last_value_bytes", "The size of those values against the quota.", |it| it.bytes as f64),
];
const READER_LAG: [Family<u64, f64>; 1] =
    [("queue_reader_lag_messages", "How far the slowest listener or replay is behind.", |&lag| lag as f64)];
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
const PARTITIONS: [Family<PartitionSample, f64>; 10] = [
    ("partition_is_leader", "1 if this replica leads.", |it| u8::from(it.leader.is_some()).into()),
    ("partition_no_quorum_nacks_total", "PUTs answered UNKNOWN for want of a leader.", |it| it.no_quorum_nacks as f64),
    ("journal_budget_bytes", "What the journal may take.", |it| it.budget_bytes as f64),
    ("journal_allocated_bytes", "What its files take.", |it| it.allocated_bytes as f64),
    ("journal_live_bytes", "What its pending messages need.", |it| it.live_bytes as f64),
    ("journal_retained_bytes", "What its retained messages take, which give way to PUTs.", |it| it.retained_bytes as f64),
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
const GROUPS: [Family<PartitionStatus, f64>; 3] = [
    ("peer_bad_frames_total", "Frames from other nodes that failed their checksums.", |it| it.bad_frames as f64),
    ("partition_has_leader", "1 if a leader is within reach.", |it| u8::from(it.leader.is_some()).into()),
    ("partition_term", "It rises with each election.", |it| it.term as f64),
];

const REPLICAS: [Family<u64, f64>; 1] =
    [("replica_lag_entries", "Entries of the leader's log that the replica lacks, if it is within reach.", |&lag| {
        lag as f64
    })];

/// The page for `queues`, which this node leads, with series for those in `shown`. Both are in order of domain. `silent`
/// shards have sent no sample.
pub(crate) fn page(
    status: &ClusterStatus,
    samples: &[ShardSample],
    silent: usize,
    queues: &[QueueSummary],
    shown: &[&QueueSummary],
    mut certificates: Vec<CertificateExpiry>,
) -> String {
    let (mut page, unlabelled) = (Page::default(), [(Vec::new(), &(status.healthy, silent))]);
    page.add(
        &[(
            "cluster_healthy",
            "1 if every partition has a leader, and every member is up and votes.",
            |it: &(bool, _)| f64::from(u8::from(it.0)),
        )],
        &unlabelled,
    );
    page.add(
        &[("shards_silent", "Shards that did not answer this scrape within 2 s.", |it: &(_, usize)| it.1 as f64)],
        &unlabelled,
    );
    // A bundle may hold a certificate twice, and a scraper refuses a page that has a series twice.
    certificates.sort_unstable();
    certificates.dedup_by(|one, other| one.labels() == other.labels());
    page.add(&CERTIFICATES, &Vec::from_iter(certificates.iter().map(|it| (it.labels(), it))));

    let groups =
        Vec::from_iter(status.partitions.iter().enumerate().map(|(id, it)| (vec![label("partition", id)], it)));
    page.add(&GROUPS, &groups);
    let lags = Vec::from_iter(groups.iter().flat_map(|(labels, group)| {
        let leader_entry = group.nodes.iter().find(|it| Some(it.node) == group.leader).and_then(|it| it.last_entry);
        group
            .nodes
            .iter()
            .filter_map(move |it| Some((with(labels, "node", it.node), leader_entry?.saturating_sub(it.last_entry?))))
    }));
    page.add(&REPLICAS, &Vec::from_iter(lags.iter().map(|(labels, lag)| (labels.clone(), lag))));

    let shards = Vec::from_iter(samples.iter().map(|it| (vec![label("node", it.node), label("shard", it.shard)], it)));
    page.add(&SHARDS, &shards);
    page.add(&[("shard_turn_seconds", "The length of each turn.", |it: &ShardSample| it.turns)], &shards);
    let sessions = shards
        .iter()
        .flat_map(|(labels, it)| it.sessions.iter().map(|(name, count)| (with(labels, "client", name), count)));
    page.add(
        &[("sessions_total", "Sessions begun, by the client's process name and host.", |&count: &u64| count as f64)],
        &Vec::from_iter(sessions),
    );

    let replicas = samples.iter().flat_map(|shard| {
        shard.partitions.iter().map(|it| (vec![label("node", shard.node), label("partition", it.partition)], it))
    });
    let replicas = Vec::from_iter(replicas);
    page.add(&PARTITIONS, &replicas);
    page.add(
        &LEADERS,
        &Vec::from_iter(replicas.iter().filter_map(|(labels, it)| Some((labels.clone(), it.leader.as_ref()?)))),
    );
    let usages = replicas.iter().flat_map(|(_, replica)| {
        replica
            .deduplication
            .iter()
            .map(|it| (vec![label("domain", &it.domain), label("partition", replica.partition)], it))
    });
    page.add(&DEDUPLICATION, &Vec::from_iter(usages));

    let totals = Vec::from_iter(replicas.iter().flat_map(|(_, replica)| {
        let labels = |domain| vec![label("domain", domain), label("partition", replica.partition)];
        replica.domains.iter().map(move |it| (labels(&it.domain), &it.counters))
    }));
    page.add_counters("domain_", &totals);

    let domains = Vec::from_iter(queues.chunk_by(|a, b| a.domain == b.domain).map(|queues| {
        let name = &queues[0].domain;
        let shown = shown.partition_point(|it| it.domain <= *name) - shown.partition_point(|it| it.domain < *name);
        (name, DomainQueues::of(queues, shown))
    }));
    page.add(&DOMAINS, &Vec::from_iter(domains.iter().map(|(name, it)| (vec![label("domain", name)], it))));
    let queues =
        Vec::from_iter(shown.iter().map(|&it| (vec![label("domain", &it.domain), label("queue", &it.name)], it)));
    page.add_counters("queue_", &parts(&queues, |it| Some(&it.counters)));
    page.add(&QUEUES, &queues);
    page.add(&RETAINED, &parts(&queues, |it| it.retained.as_ref()));
    page.add(&RETAINED_SINCE, &parts(&queues, |it| it.retained.as_ref()?.oldest_arrival_ns.as_ref()));
    page.add(&LAST_VALUES, &parts(&queues, |it| it.last_values.as_ref()));
    page.add(&READER_LAG, &parts(&queues, |it| it.reader_lag_max.as_ref()));
    page.add(
        &APPS,
        &Vec::from_iter(
            queues.iter().flat_map(|(labels, it)| it.apps.iter().map(|app| (with(labels, "app", &app.name), app))),
        ),
    );
    page.0
}

/// A part of each subject that has it, under the subject's labels.
fn parts<'a, T, P>(subjects: &[Subject<'a, T>], part: fn(&T) -> Option<&P>) -> Vec<Subject<'a, P>> {
    subjects.iter().filter_map(|(labels, subject)| part(subject).map(|part| (labels.clone(), part))).collect()
}

fn label(name: &str, value: impl ToString) -> LabelPair {
    let mut label = LabelPair::default();
    label.set_name(name.to_owned());
    label.set_value(value.to_string());
    label
}

fn with(labels: &[LabelPair], name: &str, value: impl ToString) -> Vec<LabelPair> {
    [labels, &[label(name, value)]].concat()
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn add<T, V: Figure>(&mut self, families: &[Family<T, V>], subjects: &[Subject<'_, T>]) {
        self.add_prefixed("", families, subjects);
    }

    fn add_counters(&mut self, prefix: &str, subjects: &[Subject<'_, QueueCounters>]) {
        self.add_prefixed(prefix, &COUNTERS, subjects);
        self.add_prefixed(prefix, &TIMES, subjects);
    }

    fn add_prefixed<T, V: Figure>(&mut self, prefix: &str, families: &[Family<T, V>], subjects: &[Subject<'_, T>]) {
        for (name, help, figure) in families.iter().filter(|_| !subjects.is_empty()) {
            let mut family = MetricFamily::default();
            family.set_name(format!("tickspool_{prefix}{name}"));
            family.set_help((*help).to_owned());
            for (labels, subject) in subjects {
                let mut metric = Metric::from_label(labels.clone());
                family.set_field_type(figure(subject).write(name, &mut metric));
                family.mut_metric().push(metric);
            }
            TextEncoder.encode_utf8(&[family], &mut self.0).expect("the family has a name and a metric");
        }
    }
}

trait Figure {
    /// Puts the figure into a metric of the family `name`, and returns that family's type.
    fn write(self, name: &str, metric: &mut Metric) -> MetricType;
}

impl Figure for f64 {
    fn write(self, name: &str, metric: &mut Metric) -> MetricType {
        let (mut counter, mut gauge) = (proto::Counter::default(), proto::Gauge::default());
        counter.set_value(self);
        gauge.set_value(self);
        metric.set_counter(counter);
        metric.set_gauge(gauge);
        if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE }
    }
}

/// A sum and a count.
impl Figure for (f64, u64) {
    fn write(self, _: &str, metric: &mut Metric) -> MetricType {
        let mut summary = proto::Summary::default();
        summary.set_sample_sum(self.0);
        summary.set_sample_count(self.1);
        metric.set_summary(summary);
        MetricType::SUMMARY
    }
}

impl Figure for Histogram {
    fn write(self, _: &str, metric: &mut Metric) -> MetricType {
        let (mut histogram, mut total) = (proto::Histogram::default(), 0);
        let buckets = self.counts.into_iter().enumerate().map(|(index, count)| {
            let mut bucket = proto::Bucket::default();
            total += count;
            bucket.set_cumulative_count(total);
            bucket.set_upper_bound(Histogram::bound(index));
            bucket
        });
        // The encoder adds the bucket that has no end.
        histogram.set_bucket(buckets.filter(|bucket| bucket.upper_bound().is_finite()).collect());
        histogram.set_sample_count(total);
        histogram.set_sample_sum(self.sum_seconds);
        metric.set_histogram(histogram);
        MetricType::HISTOGRAM
    }
}
