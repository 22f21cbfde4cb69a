//! What the host may ask of a shard on an operator's behalf, and the figures that a shard keeps of itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tickspool_core::admin::{Answer, Query};
use tickspool_core::{Histogram, Latencies, PartitionId, QueueId, ShardId};

use crate::peer::message::NodeId;

/// The longest turn is that of the last one or two of these.
const WINDOW_NANOS: u64 = 30_000_000_000;

/// From the host.
#[derive(Debug)]
pub enum Inquiry {
    /// For the partition's leader, wherever that is.
    Query(PartitionId, Query),
    /// The next page of the queues, if this shard leads the partition.
    OwnQueues(PartitionId, QueueId),
    /// The shard's own figures.
    Sample,
}

/// The answer to an [`Inquiry`].
#[derive(Debug)]
pub enum Finding {
    /// To either of the first two.
    Answer(Answer),
    /// To the third.
    Sample(Box<ShardSample>),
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
    /// What its messages need.
    pub live_bytes: u64,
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

#[derive(Default)]
pub(crate) struct Turns {
    pub(crate) histogram: Histogram,
    /// In this window and the one before.
    longest: [u64; 2],
    window: u64,
}

impl Turns {
    pub(crate) fn record(&mut self, began: u64, ended: u64) {
        let (nanos, window) = (ended.saturating_sub(began), ended / WINDOW_NANOS);
        if std::mem::replace(&mut self.window, window) != window {
            self.longest = [0, self.longest[0]];
        }
        self.longest[0] = self.longest[0].max(nanos);
        self.histogram.record(nanos, 1);
    }

    pub(crate) fn longest_seconds(&self) -> f64 {
        self.longest[0].max(self.longest[1]) as f64 / 1e9
    }
}
