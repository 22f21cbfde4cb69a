//! Quotas in messages and bytes, and the alarms as they fill.
//!
//! A queue's quota is exact. A domain's spans partitions, which tell each other their usage, so it can be overshot by
//! what the others admit before they hear.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tickspool_wire::AckCause;

use super::config::DispatchConfig;
use super::history_alarms::{AlarmLevel, HistoryAlarms};
use super::proposer::Proposer;
use super::usage_gossip::UsageGossip;
use crate::domain::Limits;
use crate::id::{DomainId, PartitionId, QueueId, Timestamp};
use crate::notice::{Code, Notice};
use crate::request::Output;
use crate::store::Store;
use crate::store::queue::{Queue, Usage};

/// Whose quota.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Queue,
    Domain,
}

/// What the queue's quota and then the domain's still have room for.
pub(super) struct Headroom {
    /// What may be added before either is reached.
    room: Usage,
    /// What the queue's quota alone has room for beyond that.
    queue_surplus: Usage,
    limits: [Usage; 2],
}

impl Headroom {
    const ENDLESS: Usage = Usage { messages: u64::MAX, bytes: u64::MAX };
    pub(super) const UNLIMITED: Self =
        Self { room: Self::ENDLESS, queue_surplus: Usage { messages: 0, bytes: 0 }, limits: [Self::ENDLESS; 2] };

    /// Each argument is a quota, and how much of it is used.
    fn new(queue: (&Limits, Usage), domain: (&Limits, Usage)) -> Self {
        let limits = [queue.0, domain.0].map(|it| Usage { messages: it.messages, bytes: it.bytes });
        let [mut in_queue, in_domain] = [queue, domain].map(|(limits, used)| Usage {
            messages: limits.messages.saturating_sub(used.messages),
            bytes: limits.bytes.saturating_sub(used.bytes),
        });
        let room =
            Usage { messages: in_queue.messages.min(in_domain.messages), bytes: in_queue.bytes.min(in_domain.bytes) };
        in_queue -= room;
        Self { room, queue_surplus: in_queue, limits }
    }

    /// Checks that what a message adds fits.
    #[inline]
    pub(super) fn check(&self, Usage { messages, bytes }: Usage) -> Result<(), AckCause> {
        let [queue, domain] = self.limits;
        if self.room.messages >= messages && self.room.bytes >= bytes {
            Ok(())
        } else if self.room.messages + self.queue_surplus.messages < messages {
            Err(AckCause::QueueMessages(queue.messages))
        } else if self.room.bytes + self.queue_surplus.bytes < bytes {
            Err(AckCause::QueueBytes(queue.bytes))
        } else if self.room.messages < messages {
            Err(AckCause::DomainMessages(domain.messages))
        } else {
            Err(AckCause::DomainBytes(domain.bytes))
        }
    }

    /// Counts a message that has passed [`check`](Self::check) and is stored.
    #[inline]
    pub(super) fn take(&mut self, cost: Usage) {
        self.room -= cost;
    }
}

impl Scope {
    /// The quota that a refusal blames, if it blames one.
    fn of(cause: AckCause) -> Option<Self> {
        match cause {
            AckCause::QueueMessages(_) | AckCause::QueueBytes(_) => Some(Self::Queue),
            AckCause::DomainMessages(_) | AckCause::DomainBytes(_) => Some(Self::Domain),
            _ => None,
        }
    }
}

impl AlarmLevel {
    /// Moves to the level for `usage`, and returns whether that is a change. The level falls only all the way, and well
    /// below the watermark, so that the alarm does not flap.
    fn update(&mut self, usage: Usage, limits: &Limits, has_refused: bool) -> bool {
        // This runs for every batch, and nearly always ends here.
        let is_below = |used: u64, limit: u64, watermark: f64| (used as f64) < limit as f64 * watermark;
        if *self == Self::Normal
            && !has_refused
            && is_below(usage.messages, limits.messages, limits.messages_watermark)
            && is_below(usage.bytes, limits.bytes, limits.bytes_watermark)
        {
            return false;
        }
        let reaches = |messages: f64, bytes: f64| {
            usage.messages > 0
                && (usage.messages as f64 >= limits.messages as f64 * messages
                    || usage.bytes as f64 >= limits.bytes as f64 * bytes)
        };
        let is_low = usage.messages as f64 <= limits.messages as f64 * limits.messages_watermark / 2.0
            && usage.bytes as f64 <= limits.bytes as f64 * limits.bytes_watermark / 2.0;
        // A byte quota is seldom met exactly, so a refusal counts as full, unless the usage is low and the message huge.
        let next = if reaches(1.0, 1.0) || (has_refused && !is_low) {
            Self::Full
        } else if reaches(limits.messages_watermark, limits.bytes_watermark) {
            Self::High.max(*self)
        } else if is_low {
            Self::Normal
        } else {
            *self
        };
        std::mem::replace(self, next) != next
    }

    fn notice(self, scope: Scope, name: &str, usage: Usage, limits: &Limits) -> Notice {
        let text = format!(
            "{name} holds {} of {} messages and {} of {} bytes",
            usage.messages, limits.messages, usage.bytes, limits.bytes
        );
        match (self, scope) {
            (Self::Normal, Scope::Queue) => Notice::info(Code::QueueQuotaNormal, text),
            (Self::High, Scope::Queue) => Notice::alarm(Code::QueueQuotaHighWatermark, text),
            (Self::Full, Scope::Queue) => Notice::alarm(Code::QueueQuotaFull, text),
            (Self::Normal, Scope::Domain) => Notice::info(Code::DomainQuotaNormal, text),
            (Self::High, Scope::Domain) => Notice::alarm(Code::DomainQuotaHighWatermark, text),
            (Self::Full, Scope::Domain) => Notice::alarm(Code::DomainQuotaFull, text),
        }
    }
}

/// Measures each queue and domain against its limits.
pub(super) struct Quotas {
    gossip: UsageGossip,
    /// The queues that have an alarm standing.
    queue_alarms: FxHashMap<QueueId, AlarmLevel>,
    /// Only the catalog's partition keeps these, so that each alarm is raised once.
    domain_alarms: BTreeMap<DomainId, AlarmLevel>,
    history_alarms: HistoryAlarms,
}

impl Quotas {
    pub(super) fn new(config: &DispatchConfig) -> Self {
        let (queue_alarms, domain_alarms, history_alarms) = Default::default();
        Self {
            gossip: UsageGossip::new(config.partition, config.partition_count),
            queue_alarms,
            domain_alarms,
            history_alarms,
        }
    }

    pub(super) fn headroom(&self, queue: &Queue, store: &Store) -> Headroom {
        let (settings, domain) = (queue.settings(), queue.domain.id);
        let in_domain = self.gossip.total(domain, store.domains[&domain].charged());
        Headroom::new((&settings.queue_limits, queue.charged()), (&settings.domain_limits, in_domain))
    }

    /// Raises or ends alarms after a queue's usage has changed, or after it has refused a message for this cause.
    pub(super) fn watch(&mut self, id: QueueId, domain: DomainId, refusal: Option<AckCause>, proposer: &mut Proposer) {
        let (full, mut level) = (refusal.and_then(Scope::of), self.queue_alarms.get(&id).copied().unwrap_or_default());
        match proposer.store.queues.get(&id) {
            Some(queue)
                if level.update(queue.charged(), &queue.settings().queue_limits, full == Some(Scope::Queue)) =>
            {
                proposer.notify(level.notice(
                    Scope::Queue,
                    &queue.uri(),
                    queue.charged(),
                    &queue.settings().queue_limits,
                ));
                match level {
                    AlarmLevel::Normal => self.queue_alarms.remove(&id),
                    _ => self.queue_alarms.insert(id, level),
                };
            }
            Some(_) => {}
            None => drop(self.queue_alarms.remove(&id)),
        }
        let (share, has_refused) = (&proposer.store.domains[&domain], full == Some(Scope::Domain));
        self.gossip.note(domain, share.charged(), &share.domain.settings.domain_limits, has_refused, proposer.now);
        self.watch_domain(domain, has_refused, proposer);
        if refusal.is_some() {
            let notice = self.history_alarms.watch(domain, &proposer.store, proposer.config.partition);
            proposer.outputs.extend(notice.map(Output::Notice));
        }
    }

    /// Raises or ends the alarms for every domain's room for deduplication.
    pub(super) fn watch_histories(&mut self, Proposer { store, config, outputs, .. }: &mut Proposer) {
        let notices = store.domains.keys().filter_map(|&id| self.history_alarms.watch(id, store, config.partition));
        outputs.extend(notices.map(Output::Notice));
    }

    pub(super) fn hear_usage(
        &mut self,
        from: PartitionId,
        domain: DomainId,
        usage: Usage,
        has_refused: bool,
        proposer: &mut Proposer,
    ) {
        self.gossip.hear(from, domain, usage);
        self.watch_domain(domain, has_refused, proposer);
    }

    pub(super) fn share_due(&self) -> Option<Timestamp> {
        self.gossip.due()
    }

    /// Tells the other partitions of each domain whose usage has changed here, or with `all` of every domain.
    pub(super) fn share_usage(&mut self, all: bool, Proposer { store, outputs, .. }: &mut Proposer) {
        self.gossip.share(store.domains.iter().map(|(&id, share)| (id, share.charged())), all, outputs);
    }

    fn watch_domain(&mut self, id: DomainId, has_refused: bool, proposer: &mut Proposer) {
        let is_catalog = proposer.config.partition == PartitionId::CATALOG;
        let Some(share) = proposer.store.domains.get(&id).filter(|_| is_catalog) else { return };
        let (usage, limits) = (self.gossip.total(id, share.charged()), &share.domain.settings.domain_limits);
        let level = self.domain_alarms.entry(id).or_default();
        if level.update(usage, limits, has_refused) {
            proposer.notify(level.notice(Scope::Domain, &share.domain.name, usage, limits));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { messages: 100, bytes: 1000, messages_watermark: 0.8, bytes_watermark: 0.8 };

    #[test]
    fn a_refusal_blames_the_queue_before_the_domain() {
        let check = |in_queue, in_domain| {
            let used = |(messages, bytes)| (&LIMITS, Usage { messages, bytes });
            Headroom::new(used(in_queue), used(in_domain)).check(Usage { messages: 1, bytes: 10 })
        };
        assert_eq!(check((99, 990), (99, 990)), Ok(()));
        assert_eq!(check((100, 0), (100, 0)), Err(AckCause::QueueMessages(100)));
        assert_eq!(check((0, 991), (100, 991)), Err(AckCause::QueueBytes(1000)));
        assert_eq!(check((0, 0), (100, 0)), Err(AckCause::DomainMessages(100)));
        assert_eq!(check((0, 0), (0, 991)), Err(AckCause::DomainBytes(1000)));
    }

    #[test]
    fn an_alarm_stands_until_the_usage_is_half_the_watermark() {
        let mut level = AlarmLevel::Normal;
        let changes =
            [79, 80, 100, 80, 41, 40].map(|messages| level.update(Usage { messages, bytes: 0 }, &LIMITS, false));
        assert_eq!((changes, level), ([false, true, true, false, false, true], AlarmLevel::Normal));
    }
}
