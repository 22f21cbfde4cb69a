//! What a shard is told: once at its start, and at each turn.

use std::time::Duration;

use tickspool_core::{NodeId, PartitionId, ShardId};

/// A shard's settings.
#[derive(Clone, Copy, Debug)]
pub struct ShardConfig {
    /// The member that it belongs to.
    pub node: NodeId,
    /// Whether there are other members, in this process or elsewhere.
    pub has_peers: bool,
    /// Which of the member's shards it is.
    pub shard: ShardId,
    /// How many shards there are.
    pub shard_count: u16,
    /// How many partitions there are. This is fixed when the data directory is made; the shards are not.
    pub partition_count: u16,
    /// How long a connection may be silent before it is probed.
    pub heartbeat_interval: Duration,
    /// How long a queue may be empty and unattached before it is collected.
    pub queue_keepalive: Duration,
    /// Different in every run. The GUIDs that the broker makes come from it.
    pub seed: u64,
}

impl ShardConfig {
    /// The shard that holds a partition.
    pub fn owner_of(&self, partition: PartitionId) -> ShardId {
        ShardId(partition.0 % self.shard_count)
    }
}

/// One reading of both clocks, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// From any origin. Deadlines are on this clock.
    pub monotonic: u64,
    /// Since the Unix epoch. It may jump either way.
    pub wall: u64,
}
