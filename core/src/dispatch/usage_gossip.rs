//! Tells the other partitions what each domain holds on this one, and adds up what they hold.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tickspool_wire::admin::Usage;

use crate::domain::Limits;
use crate::id::{DomainId, PartitionId, Timestamp};
use crate::request::{Output, PartitionRequest};

/// A change of more than this fraction of a limit is shared soon. Waking other cores for less is not worth it.
const SIGNIFICANT_FRACTION: u64 = 1024;
const SHARE_SOON: Duration = Duration::from_millis(1);
const SHARE_LATER: Duration = Duration::from_millis(100);

pub(super) struct UsageGossip {
    partition: PartitionId,
    partition_count: u16,
    domains: BTreeMap<DomainId, DomainUsage>,
    due: Option<Timestamp>,
}

#[derive(Default)]
struct DomainUsage {
    others: BTreeMap<PartitionId, Usage>,
    others_total: Usage,
    /// This partition's usage, as the others last heard it.
    shared: Usage,
    has_refused: bool,
}

impl UsageGossip {
    pub(super) fn new(partition: PartitionId, partition_count: u16) -> Self {
        Self { partition, partition_count, domains: BTreeMap::new(), due: None }
    }

    /// When [`share`](Self::share) should be called next.
    pub(super) fn due(&self) -> Option<Timestamp> {
        self.due
    }

    /// What the domain holds on all partitions, given what it holds on this one.
    pub(super) fn total(&self, domain: DomainId, mut here: Usage) -> Usage {
        here += self.domains.get(&domain).map(|known| known.others_total).unwrap_or_default();
        here
    }

    pub(super) fn hear(&mut self, from: PartitionId, domain: DomainId, usage: Usage) {
        let known = self.domains.entry(domain).or_default();
        known.others_total += usage;
        known.others_total -= known.others.insert(from, usage).unwrap_or_default();
    }

    /// The domain's usage on this partition has changed, or its quota has refused a message here.
    pub(super) fn note(&mut self, domain: DomainId, usage: Usage, limits: &Limits, has_refused: bool, now: Timestamp) {
        if self.partition_count > 1 {
            let known = self.domains.entry(domain).or_default();
            known.has_refused |= has_refused;
            let is_significant = usage.messages.abs_diff(known.shared.messages)
                > limits.messages / SIGNIFICANT_FRACTION
                || usage.bytes.abs_diff(known.shared.bytes) > limits.bytes / SIGNIFICANT_FRACTION;
            let due = now + if is_significant { SHARE_SOON } else { SHARE_LATER };
            self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        }
    }

    /// Tells the other partitions of each usage that has changed, or with `all` of every one.
    pub(super) fn share(
        &mut self,
        usages: impl Iterator<Item = (DomainId, Usage)>,
        all: bool,
        outputs: &mut VecDeque<Output>,
    ) {
        self.due = None;
        let from = self.partition;
        for (domain, usage) in usages {
            let known = self.domains.entry(domain).or_default();
            let has_refused = std::mem::take(&mut known.has_refused);
            if std::mem::replace(&mut known.shared, usage) != usage || has_refused || all {
                let others = (0..self.partition_count).map(PartitionId).filter(|&other| other != from);
                let report = |other| Output::Send(other, PartitionRequest::Usage { from, domain, usage, has_refused });
                outputs.extend(others.map(report));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOMAIN: DomainId = DomainId(1);

    fn usage(messages: u64) -> Usage {
        Usage { messages, bytes: 0 }
    }

    #[test]
    fn each_partition_counts_with_its_latest_report() {
        let mut gossip = UsageGossip::new(PartitionId(0), 3);
        for (from, messages) in [(1, 50), (2, 7), (1, 30)] {
            gossip.hear(PartitionId(from), DOMAIN, usage(messages));
        }
        assert_eq!(gossip.total(DOMAIN, usage(100)), usage(137));
    }

    #[test]
    fn a_large_change_is_shared_sooner_than_a_small_one_and_only_once() {
        let (mut gossip, mut outputs) = (UsageGossip::new(PartitionId(0), 3), VecDeque::new());
        let limits = Limits { messages: 10_240, bytes: 1, messages_watermark: 0.8, bytes_watermark: 0.8 };
        for (messages, delay) in [(10, SHARE_LATER), (11, SHARE_SOON)] {
            gossip.note(DOMAIN, usage(messages), &limits, false, Timestamp(0));
            assert_eq!(gossip.due(), Some(Timestamp(0) + delay));
        }
        (0..2).for_each(|_| gossip.share([(DOMAIN, usage(11))].into_iter(), false, &mut outputs));
        assert_eq!((outputs.len(), gossip.due()), (2, None));
    }
}
