//! Bounds: on the disk, on memory, and on what a consumer is sent.

use crate::plan::MemberPlan;

/// Two read-aheads for each queue, a compaction's reads and the writes fit well within this.
const REQUESTS_MAX: usize = 512;
/// Beside its cache: the log on its way to the disk, the buffers that entries are cut from, and a compaction's copies.
const PARTITION_BYTES_MAX: u64 = 8 << 20;
/// The log that is not yet committed, what was read back for a follower, and a snapshot's window.
const REPLICA_BYTES_MAX: u64 = 20 << 20;
/// Receive and send buffers. The credits allow more, which only a long stall would use.
const CONNECTION_BYTES_MAX: u64 = 1 << 20;

pub(crate) fn check_disk_use(used_bytes: u64, budget_bytes: u64) {
    assert!(used_bytes <= budget_bytes, "a journal takes {used_bytes} bytes of a budget of {budget_bytes}");
}

pub(crate) fn check_requests(in_flight: usize) {
    assert!(in_flight <= REQUESTS_MAX, "a journal has {in_flight} requests in flight");
}

pub(crate) fn check_heap(bytes: u64, plan: &MemberPlan, connections: u64, has_peers: bool) {
    let partition_bytes = plan.cache_bytes + PARTITION_BYTES_MAX + if has_peers { REPLICA_BYTES_MAX } else { 0 };
    let limit = u64::from(plan.partitions) * partition_bytes + connections * CONNECTION_BYTES_MAX;
    assert!(bytes <= limit, "the broker holds {bytes} bytes of memory, and its limits add up to {limit}");
}

pub(crate) fn check_window(unconfirmed: usize, window: u64) {
    assert!(unconfirmed as u64 <= window, "a consumer with a window of {window} holds {unconfirmed} messages");
}
