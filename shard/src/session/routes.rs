//! A session's accounts with the partitions that it has opened queues on.

use std::collections::BTreeMap;

use tickspool_core::{PUSH_CREDIT_BYTES, PartitionId};

/// Reading pauses while one partition has this much of a client's confirms still to work through.
const UNSETTLED_BYTES_MAX: usize = 1 << 20;
/// Credit for PUSHes goes back in amounts of this size, so that each PUSH does not cost a message in return.
const CREDIT_RETURN_BYTES: usize = PUSH_CREDIT_BYTES / 8;

#[derive(Default)]
pub(super) struct Routes {
    by_partition: BTreeMap<PartitionId, Route>,
    /// Whether any has reached [`UNSETTLED_BYTES_MAX`]. It is kept, since it is asked several times for each event.
    has_too_many_unsettled: bool,
}

#[derive(Default)]
struct Route {
    credit_owed: usize,
    unsettled_bytes: usize,
    /// The broker is stopping, and the partition has said that the client holds nothing.
    is_drained: bool,
}

impl Routes {
    pub(super) fn add(&mut self, partition: PartitionId) {
        self.by_partition.entry(partition).or_default();
    }

    pub(super) fn take_all(&mut self) -> impl ExactSizeIterator<Item = PartitionId> + use<> {
        std::mem::take(self).by_partition.into_keys()
    }

    /// Counts a CONFIRM or REJECT event of `bytes` against each partition that `is_named` in it, and yields those.
    pub(super) fn route_confirms(
        &mut self,
        bytes: usize,
        is_named: impl Fn(PartitionId) -> bool,
    ) -> impl Iterator<Item = PartitionId> {
        let Self { by_partition, has_too_many_unsettled } = self;
        let is_only = by_partition.len() == 1;
        by_partition.iter_mut().filter(move |&(&partition, _)| is_only || is_named(partition)).map(
            move |(&partition, route)| {
                route.unsettled_bytes += bytes;
                *has_too_many_unsettled |= route.unsettled_bytes >= UNSETTLED_BYTES_MAX;
                partition
            },
        )
    }

    pub(super) fn settled(&mut self, partition: PartitionId, bytes: usize) {
        self.by_partition.entry(partition).or_default().unsettled_bytes -= bytes;
        self.has_too_many_unsettled =
            self.by_partition.values().any(|route| route.unsettled_bytes >= UNSETTLED_BYTES_MAX);
    }

    pub(super) fn has_too_many_unsettled(&self) -> bool {
        self.has_too_many_unsettled
    }

    /// Some of a partition's PUSHes have left for the client. Returns the credit to give back now, if any.
    pub(super) fn pushes_sent(&mut self, partition: PartitionId, bytes: usize) -> Option<usize> {
        let route = self.by_partition.get_mut(&partition)?;
        route.credit_owed += bytes;
        (route.credit_owed >= CREDIT_RETURN_BYTES).then(|| std::mem::take(&mut route.credit_owed))
    }

    pub(super) fn set_drained(&mut self, partition: PartitionId, is_drained: bool) {
        self.by_partition.entry(partition).or_default().is_drained = is_drained;
    }

    pub(super) fn undrained(&self) -> impl Iterator<Item = PartitionId> {
        self.by_partition.iter().filter(|(_, route)| !route.is_drained).map(|(&partition, _)| partition)
    }
}
