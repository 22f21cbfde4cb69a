//! The parts of a backup, as a broker hands them out.

use serde::{Deserialize, Serialize};

use super::queue::StoredData;

/// A partition that has been frozen for a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrozenPartition {
    /// From the cluster's random id. It tells the backups of two brokers apart.
    pub cluster: u64,
    /// When it was frozen, in nanoseconds since the Unix epoch.
    pub time_ns: u64,
    /// The size of its leader's journal segments. No batch of messages is larger.
    pub segment_bytes: u32,
}

/// The next bytes of one partition's backup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupChunk {
    /// At most 256 KiB.
    pub data: StoredData,
    /// The CRC-32C of all the partition's chunks so far, this one included.
    pub checksum: u32,
    /// Whether the partition has no more.
    pub is_last: bool,
}
