//! Quotas in messages and bytes, and the alarms as they fill.
//!
//! A queue's quota is exact. A domain's spans partitions, which tell each other their usage, so it can be overshot by
//! what the others admit before they hear.

use std::collections::BTreeMap;
use std::time::Duration;

use tickspool_wire::AckCause;

use super::Dispatcher;
use crate::domain::Limits;
use crate::id::{DomainId, PartitionId, QueueId, Timestamp};
use crate::notice::{Code, Notice};
use crate::request::{Output, PeerRequest};
use crate::store::queue::{Queue, Usage};

/// A change of more than this fraction of a limit is told soon. Waking other cores for less is not worth it.
const SIGNIFICANT_FRACTION: u64 = 1024;
const SHARE_SOON: Duration = Duration::from_millis(1);
const SHARE_LATER: Duration = Duration::from_millis(100);

/// Whose quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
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

    /// Checks that a message of this size fits.
    #[inline]
    pub(super) fn check(&self, bytes: usize) -> Result<(), AckCause> {
        let (bytes, [queue, domain]) = (bytes as u64, self.limits);
        if self.room.messages > 0 && self.room.bytes >= bytes {
            Ok(())
        } else if self.room.messages + self.queue_surplus.messages == 0 {
            Err(AckCause::QueueMessages(queue.messages))
        } else if self.room.bytes + self.queue_surplus.bytes < bytes {
            Err(AckCause::QueueBytes(queue.bytes))
        } else if self.room.messages == 0 {
            Err(AckCause::DomainMessages(domain.messages))
        } else {
            Err(AckCause::DomainBytes(domain.bytes))
        }
    }

    /// Counts a message that has passed [`check`](Self::check) and is stored.
    #[inline]
    pub(super) fn take(&mut self, bytes: usize) {
        self.room -= Usage { messages: 1, bytes: bytes as u64 };
    }
}

impl Scope {
    /// The quota that a refusal blames, if it blames one.
    pub(super) fn of(cause: AckCause) -> Option<Self> {
        match cause {
            AckCause::QueueMessages(_) | AckCause::QueueBytes(_) => Some(Self::Queue),
            AckCause::DomainMessages(_) | AckCause::DomainBytes(_) => Some(Self::Domain),
            _ => None,
        }
    }
}

/// The alarm that stands. It falls only all the way, and well below the watermark, so that it does not flap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    #[default]
    Normal,
    High,
    Full,
}

impl Level {
    /// Moves to the level for `usage`, and returns whether that is a change.
    fn update(&mut self, usage: Usage, limits: &Limits, has_refused: bool) -> bool {
        let reaches = |messages: f64, bytes: f64| {
            usage.messages > 0
                && (usage.messages as f64 >= limits.messages as f64 * messages
                    || usage.bytes as f64 >= limits.bytes as f64 * bytes)
        };
        let is_low = usage.messages as f64 <= limits.messages as f64 * limits.messages_watermark / 2.0
            && usage.bytes as f64 <= limits.bytes as f64 * limits.bytes_watermark / 2.0;
        // A byte quota is seldom met exactly, so a refusal counts as full, unless it says more of the message.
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

#[derive(Default)]
pub(super) struct DomainQuotas {
    domains: BTreeMap<DomainId, DomainQuota>,
    pub(super) share_due: Option<Timestamp>,
}

#[derive(Default)]
struct DomainQuota {
    others: BTreeMap<PartitionId, Usage>,
    others_total: Usage,
    /// What the others were last told.
    told: Usage,
    has_refused: bool,
    /// Only the catalog's partition keeps this, so that each alarm is raised once.
    level: Level,
}

impl Dispatcher {
    pub(super) fn headroom(&self, queue: &Queue) -> Headroom {
        let room = |limits: &Limits, used: Usage| Usage {
            messages: limits.messages.saturating_sub(used.messages),
            bytes: limits.bytes.saturating_sub(used.bytes),
        };
        let (settings, domain_usage) = (queue.settings(), self.domain_usage(queue.domain.id));
        let (mut in_queue, in_domain) =
            (room(&settings.queue_limits, queue.usage), room(&settings.domain_limits, domain_usage));
        let room =
            Usage { messages: in_queue.messages.min(in_domain.messages), bytes: in_queue.bytes.min(in_domain.bytes) };
        in_queue -= room;
        let limits = [settings.queue_limits, settings.domain_limits];
        Headroom {
            room,
            queue_surplus: in_queue,
            limits: limits.map(|it| Usage { messages: it.messages, bytes: it.bytes }),
        }
    }

    pub(super) fn usage_changed(&mut self, queue: QueueId) {
        if let Some(domain) = self.watch_queue(queue, false) {
            self.watch_domain(domain, false);
            self.plan_sharing(domain);
        }
    }

    pub(super) fn quota_refused(&mut self, queue: QueueId, scope: Scope) {
        if let Some(domain) = self.watch_queue(queue, scope == Scope::Queue).filter(|_| scope == Scope::Domain) {
            self.quotas.domains.entry(domain).or_default().has_refused = true;
            self.watch_domain(domain, true);
            self.plan_sharing(domain);
        }
    }

    pub(super) fn hear_usage(&mut self, from: PartitionId, domain: DomainId, usage: Usage, has_refused: bool) {
        let quota = self.quotas.domains.entry(domain).or_default();
        quota.others_total += usage;
        quota.others_total -= quota.others.insert(from, usage).unwrap_or_default();
        self.watch_domain(domain, has_refused);
    }

    /// Tells the other partitions of each domain whose usage has changed here, or with `all` of every domain.
    pub(super) fn share_usage(&mut self, all: bool) {
        self.quotas.share_due = None;
        let from = self.config.partition;
        for (&domain, share) in &self.store.domains {
            let (quota, usage) = (self.quotas.domains.entry(domain).or_default(), share.usage);
            let has_refused = std::mem::take(&mut quota.has_refused);
            if std::mem::replace(&mut quota.told, usage) != usage || has_refused || all {
                let others = (0..self.config.partition_count).map(PartitionId).filter(|&other| other != from);
                let report = |other| Output::Send(other, PeerRequest::Usage { from, domain, usage, has_refused });
                self.outputs.extend(others.map(report));
            }
        }
    }

    fn domain_usage(&self, domain: DomainId) -> Usage {
        let mut usage = self.store.domains.get(&domain).map(|share| share.usage).unwrap_or_default();
        usage += self.quotas.domains.get(&domain).map(|quota| quota.others_total).unwrap_or_default();
        usage
    }

    /// Returns the queue's domain.
    fn watch_queue(&mut self, id: QueueId, has_refused: bool) -> Option<DomainId> {
        let (queue, level) = (self.store.queues.get(&id)?, &mut self.queues.get_mut(&id)?.quota_level);
        let limits = &queue.settings().queue_limits;
        if level.update(queue.usage, limits, has_refused) {
            self.outputs.push_back(Output::Notice(level.notice(Scope::Queue, &queue.uri(), queue.usage, limits)));
        }
        Some(queue.domain.id)
    }

    fn watch_domain(&mut self, id: DomainId, has_refused: bool) {
        let Some(share) = self.store.domains.get(&id).filter(|_| self.config.partition == PartitionId::CATALOG) else {
            return;
        };
        let (usage, limits) = (self.domain_usage(id), &share.domain.settings.domain_limits);
        let level = &mut self.quotas.domains.entry(id).or_default().level;
        if level.update(usage, limits, has_refused) {
            self.outputs.push_back(Output::Notice(level.notice(Scope::Domain, &share.domain.name, usage, limits)));
        }
    }

    fn plan_sharing(&mut self, id: DomainId) {
        let Some(share) = self.store.domains.get(&id).filter(|_| self.config.partition_count > 1) else { return };
        let (told, limits) = (self.quotas.domains.entry(id).or_default().told, &share.domain.settings.domain_limits);
        let is_significant = share.usage.messages.abs_diff(told.messages) > limits.messages / SIGNIFICANT_FRACTION
            || share.usage.bytes.abs_diff(told.bytes) > limits.bytes / SIGNIFICANT_FRACTION;
        let due = self.now + if is_significant { SHARE_SOON } else { SHARE_LATER };
        self.quotas.share_due = Some(self.quotas.share_due.map_or(due, |earlier| earlier.min(due)));
    }
}
