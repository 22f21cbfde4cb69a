//! What happened between two samples of a broker's totals.

use std::collections::HashMap;
use std::time::Instant;

use tickspool_client::admin::{Histogram, LeaderSample, QueueCounters, QueueSummary, ShardSample};

/// The times that are shown, in the order of [`histograms`]. The indented ones are the parts of an ACK's.
pub(super) const LATENCIES: [&str; 6] =
    ["PUT to ACK", "  queueing", "  sync", "  replication", "to PUSH", "to CONFIRM"];

pub(super) struct Sample {
    pub(super) at: Instant,
    pub(super) shards: Vec<ShardSample>,
    pub(super) queues: Vec<QueueSummary>,
}

#[derive(Default)]
pub(super) struct Figures {
    pub(super) queues: Vec<QueueRow>,
    pub(super) shards: Vec<ShardRow>,
    pub(super) latencies: [Histogram; LATENCIES.len()],
}

/// Rates are for each second.
pub(super) struct QueueRow {
    pub(super) summary: QueueSummary,
    pub(super) puts: f64,
    pub(super) pushes: f64,
    pub(super) nacks: f64,
}

pub(super) struct ShardRow {
    pub(super) name: String,
    pub(super) connections: u64,
    pub(super) busy_share: f64,
    pub(super) longest_turn_seconds: f64,
    pub(super) journal_share: f64,
}

impl Figures {
    /// Totals start again with a new leader or process. One that has fallen counts as no change.
    pub(super) fn between(old: &Sample, new: &Sample) -> Self {
        let seconds = new.at.duration_since(old.at).as_secs_f64();
        let rate = |change: f64| if seconds > 0.0 { change.max(0.0) / seconds } else { 0.0 };
        let counted: HashMap<_, _> = old.queues.iter().map(|it| ((&it.domain, &it.name), it.counters)).collect();
        let queue_row = |summary: &QueueSummary| {
            let before = counted.get(&(&summary.domain, &summary.name)).copied().unwrap_or_default();
            let of =
                |count: fn(&QueueCounters) -> u64| rate(count(&summary.counters).saturating_sub(count(&before)) as f64);
            QueueRow {
                summary: summary.clone(),
                puts: of(|it| it.puts),
                pushes: of(|it| it.pushes),
                nacks: of(|it| it.nacks),
            }
        };
        let mut figures = Self { queues: new.queues.iter().map(queue_row).collect(), ..Self::default() };
        for shard in &new.shards {
            let before = old.shards.iter().find(|it| (it.node, it.shard) == (shard.node, shard.shard)).unwrap_or(shard);
            let journal_shares = shard.partitions.iter().map(|it| it.live_bytes as f64 / it.budget_bytes.max(1) as f64);
            figures.shards.push(ShardRow {
                name: format!("{}/{}", shard.node, shard.shard),
                connections: shard.connections,
                busy_share: rate(shard.turns.sum_seconds - before.turns.sum_seconds).min(1.0),
                longest_turn_seconds: shard.longest_turn_seconds,
                journal_share: journal_shares.fold(0.0, f64::max),
            });
            for partition in &shard.partitions {
                let earlier = before.partitions.iter().find(|it| it.partition == partition.partition);
                if let Some((earlier, leader)) = earlier.and_then(|it| it.leader).zip(partition.leader) {
                    figures.add_latencies(&earlier, &leader);
                }
            }
        }
        figures
    }

    fn add_latencies(&mut self, old: &LeaderSample, new: &LeaderSample) {
        for ((total, old), new) in self.latencies.iter_mut().zip(histograms(old)).zip(histograms(new)) {
            for ((total, old), new) in total.counts.iter_mut().zip(old.counts).zip(new.counts) {
                *total += new.saturating_sub(old);
            }
        }
    }
}

fn histograms(LeaderSample { latencies, stages }: &LeaderSample) -> [&Histogram; LATENCIES.len()] {
    [&latencies.ack, &stages.queueing, &stages.sync, &stages.replication, &latencies.queue, &latencies.confirm]
}

/// The end, in seconds, of the bucket that holds this percentile. `None` if nothing was timed.
pub(super) fn percentile(histogram: &Histogram, percent: u64) -> Option<f64> {
    let (rank, mut passed) = ((histogram.counts.iter().sum::<u64>() * percent).div_ceil(100).max(1), 0);
    let reaches_rank = |count: &u64| {
        passed += count;
        passed >= rank
    };
    histogram.counts.iter().position(reaches_rank).map(Histogram::bound)
}
