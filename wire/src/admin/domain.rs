//! Domains, and changes to them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::usage::Usage;

/// How messages reach consumers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Each message goes to one consumer.
    Priority,
    /// Each message goes to one consumer of each app.
    Fanout,
    /// Each message goes to everyone who is listening, and is then forgotten.
    Broadcast,
}

/// What an ACK and a PUSH wait for. Each level is stronger than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// The leader's append. The write follows within a millisecond.
    Memory,
    /// The leader's synced write.
    Disk,
    /// A synced write on a majority of replicas.
    Quorum,
}

/// A domain, and what it holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DomainInfo {
    /// Its own name.
    pub name: String,
    /// Its other names.
    pub aliases: Vec<String>,
    /// Rises with each change of its settings.
    pub revision: u64,
    /// Whether its removal has begun and was cut short, so that it still has queues.
    pub is_removed: bool,
    /// How its messages reach consumers.
    pub mode: Mode,
    /// `None` if its messages are kept only in memory.
    pub durability: Option<Durability>,
    /// Every setting, with its default filled in.
    pub settings: serde_json::Value,
    /// What its queues have pending together.
    pub stored: Usage,
    /// What they retain.
    pub retained: Usage,
    /// Their keys that have a last value, and its bytes.
    pub last_values: Usage,
    /// The most that `stored` and `last_values` may come to.
    pub limit: Usage,
    /// How many queues it has.
    pub queue_count: usize,
}

/// What applying a domain file does. `Display` says why it needs consent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DomainChange {
    /// The name that the file is applied to.
    pub name: String,
    /// Whether that name was not in use.
    pub is_new: bool,
    /// The keys that change, if it was.
    pub settings: Vec<SettingChange>,
    /// The ways in which the change can lose messages.
    pub risks: Vec<Risk>,
    /// The stored messages that it drops at once, for one app or all.
    pub dropped: u64,
    /// What is doubtful in the file, such as an unknown key.
    pub warnings: Vec<String>,
    /// False after a dry run, and without the consent that it needs.
    pub is_applied: bool,
}

/// One key of a domain file that changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SettingChange {
    /// Its path, with dots.
    pub key: String,
    /// Its value as JSON, or `None` if it was not there.
    pub from: Option<String>,
    /// Likewise, after the change.
    pub to: Option<String>,
}

/// A way in which a change of settings can lose messages, now or later.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Risk {
    #[error("the app {0:?} is removed")]
    AppRemoved(String),
    #[error("the app {0:?} may no longer take messages that it takes now")]
    SubscriptionNarrowed(String),
    #[error("messages expire sooner")]
    ShorterTtl,
    #[error("messages are retained for less long, or not at all")]
    ShorterRetention,
    #[error("the last values are dropped")]
    LastValuesDropped,
    #[error("messages are ACKed when they are less safe")]
    WeakerDurability,
    #[error("messages are no longer kept for consumers that are away")]
    Broadcast,
    #[error("its clients no longer reach the messages in {0}")]
    AliasMoved(String),
}

impl fmt::Display for DomainChange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let risks = Vec::from_iter(self.risks.iter().map(Risk::to_string)).join(", and ");
        write!(formatter, "this change to {} can lose messages: {risks}. It drops {} now", self.name, self.dropped)
    }
}

impl fmt::Display for SettingChange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [from, to] = [&self.from, &self.to].map(|value| value.as_deref().unwrap_or("none"));
        write!(formatter, "{} from {from} to {to}", self.key)
    }
}
