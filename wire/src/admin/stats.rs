//! What shards and leaders count. Each keeps plain numbers on its own thread, and copies them out when it is asked.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::id::{NodeId, PartitionId, ShardId};

/// The first bucket ends at 2^10 ns, about a microsecond, and the last but one at about 34 s.
const FIRST_BOUND_BITS: u32 = 10;
const BUCKETS: usize = 27;

/// Times in buckets that each end at twice the one before.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Histogram {
    /// How many fell in each. The last has no end.
    pub counts: [u64; BUCKETS],
    /// Of all the times.
    pub sum_seconds: f64,
}

impl Histogram {
    /// Adds one time, `count` times over.
    #[inline]
    pub fn record(&mut self, nanos: u64, count: u64) {
        let bucket = u64::BITS - (nanos.saturating_sub(1) >> FIRST_BOUND_BITS).leading_zeros();
        self.counts[(bucket as usize).min(BUCKETS - 1)] += count;
        self.sum_seconds += nanos as f64 * count as f64 * 1e-9;
    }

    /// Where a bucket ends, in seconds.
    pub fn bound(bucket: usize) -> f64 {
        if bucket + 1 < BUCKETS { (1u64 << (FIRST_BOUND_BITS as usize + bucket)) as f64 / 1e9 } else { f64::INFINITY }
    }
}

/// One queue's totals.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is named for what it counts")]
pub struct QueueCounters {
    pub puts: u64,
    pub put_bytes: u64,
    pub acks: u64,
    pub nacks: u64,
    pub pushes: u64,
    pub push_bytes: u64,
    pub confirms: u64,
    pub poisoned: u64,
    pub expired: u64,
    /// The messages that were posted without the property that is their domain's key.
    pub keyless: u64,
    /// The sums of the three [`Latencies`].
    pub ack_seconds: f64,
    pub queue_seconds: f64,
    pub confirm_seconds: f64,
}

impl QueueCounters {
    /// Adds what a queue has counted between two moments.
    pub fn add_growth(&mut self, before: &Self, after: &Self) {
        self.puts += after.puts - before.puts;
        self.put_bytes += after.put_bytes - before.put_bytes;
        self.acks += after.acks - before.acks;
        self.nacks += after.nacks - before.nacks;
        self.pushes += after.pushes - before.pushes;
        self.push_bytes += after.push_bytes - before.push_bytes;
        self.confirms += after.confirms - before.confirms;
        self.poisoned += after.poisoned - before.poisoned;
        self.expired += after.expired - before.expired;
        self.keyless += after.keyless - before.keyless;
        self.ack_seconds += after.ack_seconds - before.ack_seconds;
        self.queue_seconds += after.queue_seconds - before.queue_seconds;
        self.confirm_seconds += after.confirm_seconds - before.confirm_seconds;
    }
}

/// The totals of one domain's queues on one partition, with those that have since been deleted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DomainCounters {
    /// The domain.
    pub domain: String,
    /// Since the partition's leader took over. They are up to a second behind the queues' own.
    pub counters: QueueCounters,
}

/// One partition's times, for each message.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Latencies {
    /// From a PUT's admission to its ACK.
    pub ack: Histogram,
    /// From its arrival to a PUSH.
    pub queue: Histogram,
    /// From that to its CONFIRM.
    pub confirm: Histogram,
}

/// One shard's figures, since it started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardSample {
    /// Its member.
    pub node: NodeId,
    /// Which of that member's it is.
    pub shard: ShardId,
    /// Its clients now.
    pub connections: u64,
    /// The sessions begun, by process name and host.
    pub sessions: BTreeMap<String, u64>,
    /// What it has sent to other shards of its member.
    pub hops: u64,
    /// How long its turns took. Their sum is the time that it was busy.
    pub turns: Histogram,
    /// In the last 30 to 60 s.
    pub longest_turn_seconds: f64,
    /// Those whose replicas are open.
    pub partitions: Vec<PartitionSample>,
}

/// One replica's figures, since it was opened.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartitionSample {
    /// Which one.
    pub partition: PartitionId,
    /// What its journal may take.
    pub budget_bytes: u64,
    /// What its files do take.
    pub allocated_bytes: u64,
    /// What its pending messages need.
    pub live_bytes: u64,
    /// What its retained messages take. They give way when room is short.
    pub retained_bytes: u64,
    /// Synced writes of its log.
    pub writes: u64,
    /// Their size.
    pub written_bytes: u64,
    /// The part of that which only fills a block.
    pub padding_bytes: u64,
    /// Checkpoints published.
    pub checkpoints: u64,
    /// PUTs from this member's clients that were answered `UNKNOWN` for want of a leader.
    pub no_quorum_nacks: u64,
    /// Each domain's use of its room for deduplication, if it leads.
    pub deduplication: Vec<DeduplicationUsage>,
    /// Each domain's totals, if it leads.
    pub domains: Vec<DomainCounters>,
    /// If it leads: since it took over.
    pub leader: Option<LeaderSample>,
}

/// A leader's times.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LeaderSample {
    /// For each message.
    pub latencies: Latencies,
    /// For each entry that an answer waited for.
    pub stages: Stages,
}

/// Where the time to an ACK goes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stages {
    /// From the append to the start of its write, which waits for the write before.
    pub queueing: Histogram,
    /// The write and its sync.
    pub sync: Histogram,
    /// From there until a majority has it.
    pub replication: Histogram,
}

/// What one domain remembers on one partition, against its room there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeduplicationUsage {
    /// The domain.
    pub domain: String,
    /// The keys that it remembers.
    pub keys: u64,
    /// At this many, a new key is refused.
    pub keys_max: u64,
    /// The pairs of a producer and a queue that it remembers.
    pub producers: u64,
    /// At this many, a new pair is refused.
    pub producers_max: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_falls_in_the_first_bucket_that_does_not_end_before_it() {
        for nanos in [0, 1, 1024, 1025, 2048, 2049, 1 << 35, (1 << 35) + 1, u64::MAX] {
            let mut histogram = Histogram::default();
            histogram.record(nanos, 2);
            let expected = (0..BUCKETS).find(|&bucket| Histogram::bound(bucket) >= nanos as f64 / 1e9);
            assert_eq!(histogram.counts.iter().position(|&count| count == 2), expected, "{nanos}");
        }
    }
}
