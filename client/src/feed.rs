//! Where a reader of a feed starts and ends, and what it is told among its messages.

use std::time::SystemTime;

use tickspool_wire as wire;

use crate::Position;

/// Where a reader of a feed [starts](crate::QueueOptions::start).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// With the oldest message that the queue keeps.
    Oldest,
    /// With the message that has this sequence number. They count from 1.
    Sequence(u64),
    /// With the first message that reached the broker at this time or later, by the broker's clock.
    Time(SystemTime),
    /// With the message after this one. Unlike a bare sequence number, a position is refused if the queue has since been
    /// replaced or rewound, so this is the start for a program that has saved its place.
    After(Position),
    /// With a snapshot: the newest message of each key.
    LastValues,
}

/// Where a reader of a feed [ends](crate::QueueOptions::until).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Until {
    /// With the newest message at the time of the open.
    Now,
    /// With the message that has this sequence number.
    Sequence(u64),
    /// With the last message that reached the broker at this time or earlier, by the broker's clock.
    Time(SystemTime),
}

/// What a reader of a feed is told, in order with its messages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FeedEvent {
    /// The last values follow, and replace all that the reader has. A new snapshot can begin at any time, even before
    /// the last has ended.
    SnapshotBegin,
    /// Those were the last values as of this position. Everything after it follows.
    SnapshotEnd(Position),
    /// The reader has reached the queue's end for the first time, so what follows is live.
    CaughtUp,
    /// The queue dropped these messages before the reader reached them. A filter may not have matched them all.
    Lost {
        /// The sequence number of the first.
        first: u64,
        /// The sequence number of the last.
        last: u64,
    },
    /// The queue no longer has the messages after this position, which the reader has been given. That follows a restore,
    /// or a crash below the durability level `quorum`. Their sequence numbers will recur in a new epoch.
    Rewound(Position),
    /// The reader has reached its [`Until`], and gets nothing more.
    End,
}

impl FeedEvent {
    /// How many messages it reports as lost.
    pub(crate) fn lost_count(self) -> u64 {
        if let Self::Lost { first, last } = self { last.saturating_sub(first).saturating_add(1) } else { 0 }
    }
}

/// A time that the protocol cannot express is before or after every message, and so is the nearest one that it can.
fn nanoseconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_nanos().try_into().unwrap_or(u64::MAX))
}

impl Start {
    pub(crate) fn to_wire(self) -> wire::Start {
        match self {
            Self::Oldest => wire::Start::Oldest,
            Self::Sequence(sequence) => wire::Start::Sequence(sequence),
            Self::Time(time) => wire::Start::Time(nanoseconds(time)),
            Self::After(position) => wire::Start::After(position),
            Self::LastValues => wire::Start::LastValues,
        }
    }
}

impl Until {
    pub(crate) fn to_wire(self) -> wire::Until {
        match self {
            Self::Now => wire::Until::Now,
            Self::Sequence(sequence) => wire::Until::Sequence(sequence),
            Self::Time(time) => wire::Until::Time(nanoseconds(time)),
        }
    }
}
