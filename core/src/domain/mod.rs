//! Domains: the settings that a family of queues shares.

mod built_in;
mod change;
mod dead_letters;
mod export;
mod file;
#[cfg(test)]
mod tests;
mod text;

use std::time::Duration;

use serde::{Deserialize, Serialize};
pub use tickspool_wire::admin::{Durability, Mode};

pub use self::built_in::{BUILT_IN_DOMAINS, built_in_domain};
pub use self::dead_letters::{dead_letter_domain, dead_letter_origin};
pub use self::file::{DOMAIN_FILE_BYTES_MAX, DomainFile, DomainFileError, parse_domain_file};
pub use self::text::{NotText, decode_text};
use crate::expression::Expression;
use crate::id::DomainId;

/// A domain as the catalog recorded it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Domain {
    /// Its number.
    pub id: DomainId,
    /// Rises with each change, so that a partition can tell news from a late copy.
    pub revision: u64,
    /// Its name, with the tier if it has one.
    pub name: String,
    /// Its settings.
    pub settings: Settings,
}

/// Everything that a domain file decides.
///
/// The journal holds this as JSON, so the field names are part of the disk format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// How messages reach consumers.
    pub mode: Mode,
    /// The independent readers of each queue. Outside fanout mode there is exactly one.
    pub apps: Vec<App>,
    /// What an ACK waits for. `None` keeps messages out of the journal.
    pub durability: Option<Durability>,
    /// The quota of each queue.
    pub queue_limits: Limits,
    /// The quota of all queues together.
    pub domain_limits: Limits,
    /// The age, in whole seconds, beyond which a message expires; 0 for never.
    pub ttl_seconds: u64,
    /// The failed deliveries after which a message is poison; 0 for no limit.
    pub attempts_max: u8,
    /// How long a GUID is remembered.
    pub deduplication_ms: u32,
    /// Writers for each queue; 0 for no limit.
    pub producers_max: u32,
    /// Readers for each queue and app; 0 for no limit.
    pub consumers_max: u32,
    /// Queues in the domain; 0 for no limit.
    pub queues_max: u32,
    /// How long an app may make no progress before an alarm; 0 for no alarm.
    pub idle_seconds_max: u32,
    /// How long a consumer may hold a message; 0 for ever.
    pub confirm_timeout_ms: u32,
    /// How long a message waits after its first rejection before it is delivered again; 0 for no wait.
    #[serde(default = "default_redelivery_delay_ms")]
    pub redelivery_delay_ms: u32,
    /// The URI of the queue that takes poison messages.
    pub dead_letter_queue: Option<String>,
    /// Whether each delivery carries its epoch, sequence, arrival time and predecessor as properties.
    pub expose_sequence: bool,
    /// How much stays readable after every app has confirmed it. Only a journaled domain has this.
    pub retention: Option<Retention>,
    /// The property that is a message's key.
    pub key: Option<String>,
    /// Whether the newest message of each key is kept.
    #[serde(default)]
    pub keeps_last_values: bool,
    /// Whether one key's unconfirmed messages are all with one consumer.
    #[serde(default)]
    pub orders_by_key: bool,
}

/// The bounds on what each queue retains. With neither, it retains as much as fits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// The age beyond which a message is dropped.
    pub seconds: Option<u64>,
    /// The most bytes of properties and payload.
    pub bytes: Option<u64>,
}

impl Retention {
    pub(crate) fn lifetime(self) -> Option<Duration> {
        self.seconds.map(Duration::from_secs)
    }

    /// Whether it keeps all that `other` keeps.
    pub(crate) fn covers(self, other: Self) -> bool {
        let is_wider = |own: Option<u64>, other: Option<u64>| own.unwrap_or(u64::MAX) >= other.unwrap_or(u64::MAX);
        is_wider(self.seconds, other.seconds) && is_wider(self.bytes, other.bytes)
    }
}

/// An independent reader of a domain's queues.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct App {
    /// The id that its consumers give.
    pub name: String,
    /// The app takes a message if any of these matches, or if there are none.
    pub subscriptions: Vec<Expression>,
}

/// A quota, and the shares of it at which an alarm is raised.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// The most messages held at once.
    pub messages: u64,
    /// The most bytes of properties and payload held at once.
    pub bytes: u64,
    /// The share of `messages` that raises the alarm.
    pub messages_watermark: f64,
    /// The share of `bytes` that raises the alarm.
    pub bytes_watermark: f64,
}

/// The wait of a rejected message stops doubling here, unless the domain's first wait is longer.
const REDELIVERY_DELAY_MAX: Duration = Duration::from_secs(60);

/// Settings that were stored before there was such a delay get this too.
fn default_redelivery_delay_ms() -> u32 {
    1000
}

impl Settings {
    /// How long a rejected message waits, if `earlier_failures` of its deliveries had failed before.
    pub(crate) fn redelivery_delay(&self, earlier_failures: u8) -> Duration {
        let first = Duration::from_millis(self.redelivery_delay_ms.into());
        first.saturating_mul(2u32.saturating_pow(earlier_failures.into())).min(REDELIVERY_DELAY_MAX).max(first)
    }

    /// Whether messages survive a restart.
    pub fn is_journaled(&self) -> bool {
        self.durability.is_some()
    }

    /// Whether its queues remember nothing of a post, so that one which is sent again would go out twice.
    pub fn is_transient(&self) -> bool {
        self.mode == Mode::Broadcast && !self.is_journaled()
    }

    /// Whether its queues keep messages for readers that confirm nothing.
    pub(crate) fn is_feed(&self) -> bool {
        self.retention.is_some() || self.keeps_last_values
    }

    /// The key under which last values are kept, if they are.
    pub(crate) fn last_value_key(&self) -> Option<&str> {
        self.key.as_deref().filter(|_| self.keeps_last_values)
    }

    /// The key whose order competing consumers keep, if they do.
    pub(crate) fn order_key(&self) -> Option<&str> {
        self.key.as_deref().filter(|_| self.orders_by_key)
    }

    /// Whether queues that hold messages under these settings can go on under `next`.
    pub(crate) fn can_become(&self, next: &Self) -> bool {
        self.mode == next.mode && self.is_journaled() == next.is_journaled()
    }

    /// The age at which a message has expired: the first at which its whole seconds exceed the TTL.
    pub(crate) fn lifetime(&self) -> Option<Duration> {
        (self.ttl_seconds > 0).then(|| Duration::from_secs(self.ttl_seconds.saturating_add(1)))
    }

    pub(crate) fn confirm_timeout(&self) -> Option<Duration> {
        (self.confirm_timeout_ms > 0).then(|| Duration::from_millis(self.confirm_timeout_ms.into()))
    }
}
