//! What a run sends, how fast, and between how many parties.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Serialize, Serializer};
use tickspool_client::Compression;
use tickspool_transport::Address;

use crate::{Error, PropertyPlan, payload};

/// The most messages from the oldest unfinished one to the newest. At this limit the generator waits.
pub(crate) const OPEN_MESSAGES_MAX: usize = 1 << 22;
/// The tracker keeps a bit for each app.
const APPS_MAX: usize = u64::BITS as usize;
const IN_FLIGHT_MESSAGES: usize = 8192;
/// Half of what a broadcast listener may lag by.
const IN_FLIGHT_BYTES: usize = 8 << 20;
const RATE_MAX: f64 = 1e9;
const TIME_MAX: Duration = Duration::from_secs(30 * 24 * 3600);

/// How messages reach consumers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Each message goes to one consumer
    Priority,
    /// Each message goes to one consumer of each app
    Fanout,
    /// Each message goes to every consumer of its queue
    Broadcast,
}

impl Mode {
    /// The name that domain files use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Priority => "priority",
            Self::Fanout => "fanout",
            Self::Broadcast => "broadcast",
        }
    }
}

/// What carries messages between the clients and the broker.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// TCP
    Tcp,
    /// TCP with TLS
    Tls,
    /// Shared memory
    Ipc,
}

impl Transport {
    /// The transport that a broker's address names. A malformed address is left for the client to explain.
    pub fn of_address(address: &str) -> Self {
        match address.parse() {
            Ok(Address::Ipc(_)) => Self::Ipc,
            Ok(Address::Tls(_)) => Self::Tls,
            _ => Self::Tcp,
        }
    }

    /// What the floor of this transport is called.
    pub fn floor_name(self) -> &'static str {
        match self {
            Self::Tcp => "bare TCP relay",
            Self::Tls => "bare TCP relay, no TLS",
            Self::Ipc => "bare polled ring",
        }
    }
}

/// When messages are due.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rate {
    /// At even intervals, whatever the target does. All producers share this rate.
    PerSecond(u64),
    /// Whenever fewer than [`Workload::in_flight`] are unfinished.
    Max,
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text == "max" {
            return Ok(Self::Max);
        }
        let scaled = |suffixes: [char; 2], scale: f64| text.strip_suffix(suffixes).map(|digits| (digits, scale));
        let (digits, scale) = scaled(['k', 'K'], 1e3).or(scaled(['m', 'M'], 1e6)).unwrap_or((text, 1.0));
        let rate = digits.replace('_', "").parse::<f64>().ok().map(|number| number * scale);
        let rate = rate.filter(|rate| (1.0..=RATE_MAX).contains(rate)).map(|rate| Self::PerSecond(rate.round() as u64));
        rate.ok_or(Error::Invalid("give 1 to 1000M messages a second, such as 10000, 50k or 1.5M, or else `max`"))
    }
}

impl Serialize for Rate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::PerSecond(rate) => serializer.serialize_u64(rate),
            Self::Max => serializer.serialize_str("max"),
        }
    }
}

/// What a run sends. Start from the default and set what differs.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Workload {
    /// How messages reach consumers. It must be the mode of the domain.
    pub mode: Mode,
    /// What carries the messages. It must be the transport of the broker's address.
    pub transport: Transport,
    /// When messages are due.
    pub rate: Rate,
    /// The bytes in each payload.
    pub size: usize,
    /// How long messages are sent and checked before any is measured.
    pub warmup: Duration,
    /// How long messages are measured.
    pub duration: Duration,
    /// The number of queues.
    pub queues: usize,
    /// The number of connections that post.
    pub producers: usize,
    /// The number of connections that receive; in fanout mode, for each app.
    pub consumers: usize,
    /// The apps of a fanout domain. Other modes ignore them.
    pub apps: Vec<String>,
    /// Overrides the default of [`in_flight`](Self::in_flight). At a fixed rate, which otherwise has no limit, a
    /// message that waits for room has that wait counted in its latency.
    pub in_flight_max: Option<usize>,
    /// The hint given with each message.
    pub compression: Compression,
    /// The messages' properties and keys, and the consumers' filter.
    pub properties: Arc<PropertyPlan>,
    /// Whether each message has a deduplication key of its own, which the broker must remember.
    pub has_deduplication_keys: bool,
    /// How long the target may answer nothing before the run gives up on what is missing.
    pub timeout: Duration,
    /// Whether to list each measured delivery in [`Outcome::samples`](crate::Outcome::samples), at 16 bytes each.
    pub keeps_samples: bool,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            mode: Mode::Priority,
            transport: Transport::Tcp,
            rate: Rate::PerSecond(10_000),
            size: 128,
            warmup: Duration::from_secs(1),
            duration: Duration::from_secs(5),
            queues: 1,
            producers: 1,
            consumers: 1,
            apps: ["a", "b", "c"].map(String::from).into(),
            in_flight_max: None,
            compression: Compression::None,
            properties: Arc::default(),
            has_deduplication_keys: false,
            timeout: Duration::from_secs(10),
            keeps_samples: false,
        }
    }
}

impl Workload {
    /// How many messages may await an ACK or a delivery at [`Rate::Max`]: by default 8,192, or as many as fit 8 MiB.
    pub fn in_flight(&self) -> usize {
        self.in_flight_max.unwrap_or((IN_FLIGHT_BYTES / self.size.max(1)).clamp(1, IN_FLIGHT_MESSAGES))
    }

    pub(crate) fn fault(&self) -> Option<&'static str> {
        let fanout = self.mode == Mode::Fanout;
        let apps = if fanout { self.apps.len() } else { 1 };
        let is_repeated = |(index, app)| self.apps[..index].contains(app);
        Some(if !(payload::STAMP_BYTES..=64 << 20).contains(&self.size) {
            "the size must lie between 16 bytes, which hold a message's number and due time, and 64 MiB"
        } else if !(1..=100_000).contains(&self.queues) {
            "the number of queues must lie between 1 and 100,000"
        } else if !(1..=APPS_MAX).contains(&apps) || (fanout && self.apps.iter().enumerate().any(is_repeated)) {
            "fanout needs 1 to 64 apps, each named once"
        } else if !(1..=4096).contains(&self.producers) || !(1..=4096 / apps).contains(&self.consumers) {
            "there must be 1 to 4,096 producers, and 1 to 4,096 consumers over all apps"
        } else if !(1..=OPEN_MESSAGES_MAX).contains(&self.in_flight()) {
            "the messages in flight must number 1 to 4,194,304"
        } else if self.has_deduplication_keys && self.mode == Mode::Broadcast {
            "deduplication keys need priority or fanout mode"
        } else if self.duration.is_zero() || self.timeout.is_zero() {
            "the duration and the timeout must be above zero"
        } else if self.duration.max(self.warmup).max(self.timeout) > TIME_MAX {
            "the duration, the warm-up and the timeout may each be 30 days at most"
        } else if matches!(self.rate, Rate::PerSecond(rate) if rate as f64 * self.duration.as_secs_f64() < 1.0) {
            "no message would be measured; raise the rate or the duration"
        } else {
            return None;
        })
    }

    pub(crate) fn compression_name(&self) -> &'static str {
        match self.compression {
            Compression::None => "none",
            Compression::Zlib => "zlib",
            Compression::Lz4 => "lz4",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_a_number_with_an_optional_scale_or_max() {
        for (text, rate) in [("1", 1), ("10_000", 10_000), ("50k", 50_000), ("1.5M", 1_500_000), ("1e6", 1_000_000)] {
            assert_eq!(text.parse::<Rate>().unwrap(), Rate::PerSecond(rate));
        }
        assert_eq!("max".parse::<Rate>().unwrap(), Rate::Max);
        for text in ["", "0", "-5", "k", "nan", "inf", "fast", "1e30", "0.2"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }

    #[test]
    fn settings_out_of_range_are_refused() {
        let changes: [fn(&mut Workload); 10] = [
            |w| w.size = 0,
            |w| w.size = 15,
            |w| w.queues = 0,
            |w| w.producers = 0,
            |w| w.consumers = usize::MAX,
            |w| w.in_flight_max = Some(0),
            |w| w.warmup = Duration::MAX,
            |w| w.duration = Duration::from_micros(1),
            |w| (w.mode, w.apps) = (Mode::Fanout, vec![]),
            |w| (w.mode, w.apps) = (Mode::Fanout, vec!["a".into(), "a".into()]),
        ];
        assert!(Workload::default().topology().is_ok());
        for change in changes {
            let mut workload = Workload::default();
            change(&mut workload);
            assert!(workload.topology().is_err(), "{workload:?}");
        }
    }
}
