//! What a dispatcher is told about the broker around it.

use std::time::Duration;

use tickspool_wire::AckCause;

use crate::id::PartitionId;

/// Whether the journals can take what a request would store, and if not, why.
pub type Space = Result<(), AckCause>;

/// A dispatcher's settings.
#[derive(Clone, Copy, Debug)]
pub struct DispatchConfig {
    /// The partition that it leads.
    pub partition: PartitionId,
    /// How many partitions there are.
    pub partition_count: u16,
    /// Whether leaders can change, so that what partitions tell each other can be lost and must be repeated.
    pub is_replicated: bool,
    /// How long a queue may be empty and unattached before it is collected.
    pub queue_keepalive: Duration,
    /// The size beyond which an entry takes no further decision. One decision alone can be larger.
    pub entry_bytes_target: usize,
    /// The most that the last values of all its queues may take.
    pub last_values_bytes_max: u64,
}
