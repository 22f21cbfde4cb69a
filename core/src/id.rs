//! Identifiers, positions and times, each with a type of its own.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};
pub use tickspool_wire::admin::{NodeId, PartitionId, ShardId};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

number! {
    /// The number that a leader gives a member when it begins to serve that member's clients. Requests and replies
    /// with an older one are dropped. A broker without replicas has only the default one.
    Generation(u64)
}
number! {
    /// A domain, as the catalog numbers them.
    DomainId(u32)
}
number! {
    /// A queue within its partition. A queue that is collected and made anew gets another.
    QueueId(u64)
}
number! {
    /// A message's place in its queue, counted from 1.
    Sequence(u64)
}
number! {
    /// A consumer that owns keys, as the log names it. It outlasts the leader that gave it out. 0 is nobody.
    OwnerId(u64)
}
number! {
    /// An entry's place in a partition's log.
    LogIndex(u64)
}
number! {
    /// Where a batch lies on this member's disk. It is opaque here, except that adding to it moves within an entry.
    Place(u64)
}
number! {
    /// Nanoseconds since the Unix epoch, on a clock that never goes back.
    Timestamp(u64)
}
number! {
    /// Tells two uses of a sequence number apart.
    ///
    /// An even epoch holds messages that were committed before anyone saw them, so it may last for ever. An odd one
    /// holds messages that a crash could take back, and ends with its leader.
    Epoch(u64)
}

impl Sequence {
    /// The sequence of a queue's first message.
    pub const FIRST: Self = Self(1);
}

impl Add<u64> for Sequence {
    type Output = Self;

    fn add(self, count: u64) -> Self {
        Self(self.0 + count)
    }
}

impl AddAssign<u64> for Sequence {
    fn add_assign(&mut self, count: u64) {
        self.0 += count;
    }
}

impl Sub for Sequence {
    type Output = u64;

    fn sub(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }
}

impl Timestamp {
    /// The time that has passed since `earlier`, or zero.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// As a date and time in UTC, for people.
    pub(crate) fn date(self) -> impl fmt::Display {
        humantime::format_rfc3339_micros(std::time::UNIX_EPOCH + Duration::from_nanos(self.0))
    }

    pub(crate) fn millis(self) -> u64 {
        self.0 / 1_000_000
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)))
    }
}

impl Epoch {
    /// The epoch of a new batch, in a queue whose last batch had `latest`, and whose leader has had it since `began`.
    ///
    /// The time alone could recur: while the wall clock is behind the log, a term that logs no decision leaves the next
    /// one the same start. So `term_start`, the entry that began this term, is added to it.
    pub(crate) fn following(
        latest: Option<Self>,
        began: Timestamp,
        term_start: LogIndex,
        is_committed_first: bool,
    ) -> Self {
        let fresh = began.0 + 2 * term_start.0;
        match latest {
            Some(latest) if is_committed_first && latest.0.is_multiple_of(2) => latest,
            _ if is_committed_first => Self(fresh & !1),
            _ => Self(fresh | 1),
        }
    }
}

/// A client's connection, as a partition's leader knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClientId {
    /// The generation of the member that it is connected to.
    pub generation: Generation,
    /// The shard that holds the socket.
    pub shard: ShardId,
    /// The connection's number on that shard.
    pub number: u64,
}

/// Where a queue lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueueAddress {
    /// Its partition.
    pub partition: PartitionId,
    /// Its id there.
    pub queue: QueueId,
}
