//! Quota and space: a queue never holds more than its limit, is refused only for cause, and gets all its room back.

use tickspool_client::AckStatus;

use super::Posting;
use crate::plan::{Plan, QueuePlan, Quota};
use crate::tally::{Count, Tally};

/// A journal may be full only if this share of its budget has been live. The promise is 60% for messages with their
/// headers; clients see neither those, nor which of their confirms a crash took back.
const FULL_PERCENT_MIN: u64 = 35;

pub(super) struct Accounts {
    queues: Vec<QueuePlan>,
    /// The messages and payload bytes that each queue is certain to hold: ACKed, and not yet confirmed.
    held: Vec<(u64, u64)>,
    /// The payload bytes that the broker may hold, and the most that this has been.
    offered_bytes: u64,
    offered_bytes_max: u64,
    budget_bytes: u64,
}

impl Accounts {
    pub(super) fn new(plan: &Plan) -> Self {
        Self {
            queues: plan.queues.clone(),
            held: vec![(0, 0); plan.queues.len()],
            offered_bytes: 0,
            offered_bytes_max: 0,
            budget_bytes: plan.member.budget_bytes,
        }
    }

    pub(super) fn offered(&mut self, posting: &Posting) {
        self.offered_bytes += posting.bytes as u64;
        self.offered_bytes_max = self.offered_bytes_max.max(self.offered_bytes);
    }

    pub(super) fn finished(&mut self, posting: &Posting) {
        self.offered_bytes = self.offered_bytes.saturating_sub(posting.bytes as u64);
    }

    pub(super) fn hold(&mut self, &Posting { queue, bytes, .. }: &Posting) {
        let held = &mut self.held[queue];
        *held = (held.0 + 1, held.1 + bytes as u64);
        if let Some(quota) = self.queues[queue].quota {
            let is_within = held.0 <= quota.messages && held.1 <= quota.bytes;
            assert!(is_within, "queue {queue} holds {} messages of {} bytes, beyond {quota:?}", held.0, held.1);
        }
    }

    pub(super) fn release(&mut self, &Posting { queue, bytes, .. }: &Posting) {
        let held = &mut self.held[queue];
        *held = (held.0 - 1, held.1 - bytes as u64);
    }

    pub(super) fn pending_bytes_max(&self, disk_has_filled: bool) -> u64 {
        if disk_has_filled { self.budget_bytes } else { self.offered_bytes_max }
    }

    pub(super) fn may_be_full(&self, disk_has_filled: bool) -> bool {
        disk_has_filled || self.live_percent_max() >= FULL_PERCENT_MIN
    }

    fn live_percent_max(&self) -> u64 {
        self.offered_bytes_max * 100 / self.budget_bytes
    }

    pub(super) fn refused(&mut self, posting: &Posting, status: AckStatus, disk_has_filled: bool, tally: &mut Tally) {
        self.finished(posting);
        let queue = &self.queues[posting.queue];
        match status {
            AckStatus::LimitMessages | AckStatus::LimitBytes if queue.quota.is_some() => {
                tally.note(Count::NacksForQuota);
            }
            AckStatus::StorageFailure if queue.durability.is_some() => {
                let (percent, has_cause) = (self.live_percent_max(), self.may_be_full(disk_has_filled));
                assert!(has_cause, "a journal is full, though no more than {percent}% of its budget was ever live");
                tally.note(Count::NacksForSpace);
            }
            _ => panic!("queue {} answered {status:?} for no reason", posting.queue),
        }
    }
}

/// Posts for an empty queue that nobody is reading, and how many of them it must take.
pub(crate) struct Probe {
    pub(crate) posts: u64,
    pub(crate) payload_bytes: usize,
    admitted: u64,
}

impl Probe {
    pub(crate) fn of(quota: Option<Quota>) -> Self {
        let Some(quota) = quota else { return Self { posts: 1, payload_bytes: 64, admitted: 1 } };
        // Ten fill a tight byte quota to the last byte, so that a leak of one shows.
        let payload_bytes = if quota.bytes < 1 << 20 { quota.bytes / 10 } else { 64 };
        let admitted = quota.messages.min(quota.bytes / payload_bytes);
        Self { posts: admitted + 2, payload_bytes: payload_bytes as usize, admitted }
    }

    pub(crate) fn check(&self, queue: usize, acked: u64, tally: &mut Tally) {
        let Self { posts, admitted, .. } = *self;
        assert!(acked == admitted, "queue {queue} is empty, and took {acked} of {posts} messages, not {admitted}");
        tally.add(Count::QuotaProbes, (posts > admitted).into());
    }
}
