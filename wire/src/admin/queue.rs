//! Queues, their consumers and their stored messages.

use std::collections::BTreeMap;
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::address::ClientAddress;
use super::domain::Mode;
use super::id::PartitionId;
use super::stats::QueueCounters;
use super::usage::Usage;
use crate::format::Format;
use crate::guid::Guid;

/// One line of a list of queues.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueSummary {
    /// Its domain.
    pub domain: String,
    /// Its name there.
    pub name: String,
    /// Where it lives.
    pub partition: PartitionId,
    /// Its number there.
    pub id: u64,
    /// Its domain's mode.
    pub mode: Mode,
    /// What it holds.
    pub stored: Usage,
    /// The most that it may hold.
    pub limit: Usage,
    /// How long ago its oldest message arrived.
    pub oldest_age_ms: Option<u64>,
    /// What a replay can read, if the domain has retention.
    pub retained: Option<Retained>,
    /// Its keys and their bytes, if the domain keeps last values. They count against the limit, beside `stored`.
    pub last_values: Option<Usage>,
    /// How many messages the slowest of its listeners and replaying readers is behind, if it has any.
    pub reader_lag_max: Option<u64>,
    /// Its writers.
    pub producers: u32,
    /// Its readers, in every app.
    pub consumers: u32,
    /// None in a broadcast queue.
    pub apps: Vec<AppSummary>,
    /// Since this leader took over.
    pub counters: QueueCounters,
}

impl QueueSummary {
    /// The queue's URI.
    pub fn uri(&self) -> String {
        format!("bmq://{}/{}", self.domain, self.name)
    }

    /// Whether it has any of a feed's figures: retained messages, last values or a reader's lag.
    pub fn is_feed(&self) -> bool {
        self.retained.is_some() || self.last_values.is_some() || self.reader_lag_max.is_some()
    }
}

/// The messages that a queue retains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retained {
    /// The sequence of the oldest, or of the next to be posted if there is none.
    pub oldest: u64,
    /// When that one arrived, or a little earlier, in nanoseconds since the Unix epoch.
    pub oldest_arrival_ns: Option<u64>,
    /// How many there are, and their bytes.
    pub usage: Usage,
}

/// One app's part in a queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AppSummary {
    /// Its id.
    pub name: String,
    /// The messages that it has yet to confirm.
    pub backlog: u64,
    /// Those of them that its consumers hold.
    pub unconfirmed: u64,
    /// Its readers.
    pub consumers: u32,
}

/// All that shows why a queue is stuck.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueDetail {
    /// As in a list.
    pub summary: QueueSummary,
    /// Poison messages that wait for their dead-letter queue.
    pub dead_letters: u64,
    /// Why messages are not moving, in a sentence for each app that has a reason.
    pub findings: Vec<String>,
    /// The first thousand.
    pub consumers: Vec<ConsumerDetail>,
}

/// One reader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsumerDetail {
    /// The app that it reads for.
    pub app: String,
    /// Its end of its connection.
    pub address: Option<ClientAddress>,
    /// As it gave it.
    pub pid: i32,
    /// The messages that it holds.
    pub unconfirmed: u64,
    /// For a listener or a replaying reader: how many of the queue's messages it has yet to pass.
    pub lag: Option<u64>,
    /// False while it leaves PUSHes unread in its socket.
    pub is_reading: bool,
    /// What it wants.
    pub subscriptions: Vec<WindowDetail>,
}

/// One subscription.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WindowDetail {
    /// Empty for every message.
    pub expression: String,
    /// Among those with the same expression, only the highest is served.
    pub priority: i32,
    /// The most that may be unconfirmed.
    pub window: Usage,
    /// What is.
    pub used: Usage,
    /// Whether it gets nothing more for now.
    pub is_full: bool,
}

/// The messages that one peek has found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MessagePage {
    /// Oldest first.
    pub messages: Vec<StoredMessage>,
    /// If a limit ended the page early: the sequence from which to ask for the rest.
    pub next: Option<u64>,
}

/// A message as its queue holds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredMessage {
    /// Its number in the queue.
    pub sequence: u64,
    /// Its GUID.
    pub guid: Guid,
    /// In nanoseconds since the Unix epoch.
    pub arrival_ns: u64,
    /// Of its properties and payload, as sent.
    pub bytes: u32,
    /// Those bytes, if they were asked for.
    pub data: Option<(Format, StoredData)>,
}

/// What a [`Command::Redrive`](super::Command::Redrive) has done.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RedriveReport {
    /// How many dead letters are back at their origins.
    pub returned: u64,
    /// How many stay where they are, for each reason.
    pub kept: BTreeMap<String, u64>,
    /// The sequences that have yet to be looked at. They end with the newest letter at the start of the redrive, so a
    /// message that fails again meanwhile is not returned again.
    pub rest: Option<Range<u64>>,
}

impl RedriveReport {
    /// Adds the outcome for some more letters.
    pub fn add(&mut self, returned: u64, kept: impl IntoIterator<Item = (String, u64)>) {
        self.returned += returned;
        kept.into_iter().for_each(|(reason, count)| *self.kept.entry(reason).or_default() += count);
    }
}

/// Bytes as the broker stores them. JSON has them as base64.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredData(pub Bytes);

impl Serialize for StoredData {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            BASE64.encode(&self.0).serialize(serializer)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for StoredData {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return Bytes::deserialize(deserializer).map(Self);
        }
        let bytes = BASE64.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)?;
        Ok(Self(bytes.into()))
    }
}
