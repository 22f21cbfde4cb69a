//! The FEED extension: where a reader starts and ends, and the marks that the broker puts among its PUSHes.
//!
//! ```text
//! MARK | queue id u32 | sub id u32 | epoch u64 | sequence u64 | first lost u64 | kind u8 | reserved (24 bits) |
//! ```

use serde::{Deserialize, Serialize};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::control::{FeedParameters, FeedStart, FeedUntil, QueuePosition};
use crate::records::Records;
use crate::{FrameError, Position};

/// The boolean property that makes a message remove its key's last value.
pub const DELETE_PROPERTY: &str = "tickspool.delete";
/// The boolean property that marks a last value for a client without the extension.
pub const SNAPSHOT_PROPERTY: &str = "tickspool.snapshot";
/// The boolean property that tells such a client that the message's key has left its filter.
pub const LEFT_PROPERTY: &str = "tickspool.left";

/// Where a reader of a feed starts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    /// With the next message that is posted, as an ordinary listener of a broadcast queue.
    #[default]
    Live,
    /// With the oldest message that is kept.
    Oldest,
    /// With the message that has this sequence number.
    Sequence(u64),
    /// With the first message that arrived at this time or later, in nanoseconds since the Unix epoch.
    Time(u64),
    /// With the message after this one. The start is refused if the queue has another epoch at that place.
    After(Position),
    /// With the newest message of each key.
    LastValues,
}

/// Where a reader of a feed ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Until {
    /// With the newest message at the time of the open.
    Now,
    /// With the message that has this sequence number.
    Sequence(u64),
    /// With the last message that arrived at this time or earlier, in nanoseconds since the Unix epoch.
    Time(u64),
}

/// What a reader of a feed asks for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FeedRequest {
    /// Where it starts. It stays the same in a resumption, since it also says what kind of reader this is.
    pub start: Start,
    /// Where it ends, if it does.
    pub until: Option<Until>,
    /// Whether it wants only the newest message of each key while it is behind.
    pub conflates: bool,
    /// How far it had come on an earlier connection. A resumption is never refused for its position: the reader is
    /// told of a [loss](MarkKind::Lost) or a [rewind](MarkKind::Rewound) instead.
    pub resumes_after: Option<Position>,
    /// In a resumption, the newest conflated message that it was given. That may lie beyond its position, and the reader
    /// is told of a rewind if the queue has lost it.
    pub newest_conflated: Option<Position>,
}

/// Why a message is pushed to a reader of a feed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct FeedFlags {
    /// It is a last value, between the marks of a snapshot.
    pub is_snapshot: bool,
    /// It may have taken the place of older messages of its key, so its sequence says nothing of the reader's position.
    pub is_conflated: bool,
    /// It does not match the reader's filter, while the previous message of its key did.
    pub has_left: bool,
}

impl FeedFlags {
    #[inline]
    pub(crate) fn to_byte(self) -> u8 {
        u8::from(self.is_snapshot) | u8::from(self.is_conflated) << 1 | u8::from(self.has_left) << 2
    }

    #[inline]
    pub(crate) fn from_byte(byte: u8) -> Self {
        Self { is_snapshot: byte & 1 != 0, is_conflated: byte & 2 != 0, has_left: byte & 4 != 0 }
    }

    /// Whether the reader has had all that it wants up to this message, and so can resume after it.
    #[inline]
    pub fn is_in_sequence(self) -> bool {
        !self.is_snapshot && !self.is_conflated
    }
}

/// One record of a MARK event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mark {
    /// The client's number for the queue.
    pub queue_id: u32,
    /// The client's number for the reader.
    pub sub_id: u32,
    /// What has happened.
    pub kind: MarkKind,
    /// Where the reader would resume after this mark, unless its kind says otherwise.
    pub position: Position,
}

/// What a [`Mark`] says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MarkKind {
    /// The reader has come this far, past messages that it did not want.
    Progress,
    /// The last values follow, and replace all that the reader has. Until they end it has no position to resume from.
    SnapshotBegin,
    /// Those were the last values as of the position.
    SnapshotEnd,
    /// The reader has reached the queue's end for the first time.
    CaughtUp,
    /// The messages from `first` to the position were dropped before the reader reached them.
    Lost {
        /// The sequence of the first of them.
        first: u64,
    },
    /// The queue no longer has the reader's last messages, as after a crash below `quorum` or a restore. Sequence numbers
    /// after the position will recur, in a new epoch.
    Rewound,
    /// The reader has reached its [`Until`], and gets nothing more.
    End,
    /// Paces a conflating reader. Once the application has taken all that came before, send a CONFIRM with this
    /// position, which is only a token.
    Echo,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct MarkLayout {
    queue_id: U32,
    sub_id: U32,
    epoch: U64,
    sequence: U64,
    first_lost: U64,
    kind: u8,
    reserved: [u8; 3],
}

const _: () = assert!(size_of::<MarkLayout>() == 36);

impl Mark {
    pub(crate) fn layout(&self) -> MarkLayout {
        let (kind, first_lost) = match self.kind {
            MarkKind::Progress => (0, 0),
            MarkKind::SnapshotBegin => (1, 0),
            MarkKind::SnapshotEnd => (2, 0),
            MarkKind::CaughtUp => (3, 0),
            MarkKind::Lost { first } => (4, first),
            MarkKind::Rewound => (5, 0),
            MarkKind::End => (6, 0),
            MarkKind::Echo => (7, 0),
        };
        MarkLayout {
            queue_id: self.queue_id.into(),
            sub_id: self.sub_id.into(),
            epoch: self.position.epoch.into(),
            sequence: self.position.sequence.into(),
            first_lost: first_lost.into(),
            kind,
            reserved: [0; 3],
        }
    }
}

/// The records of a MARK event. One of a kind that is not known here is skipped.
#[derive(Debug, Clone)]
pub struct MarkIter<'a>(Records<'a>);

impl<'a> MarkIter<'a> {
    /// Reads an event's body.
    pub fn new(body: &'a [u8]) -> Result<Self, FrameError> {
        Records::new::<MarkLayout>(body).map(Self)
    }
}

impl Iterator for MarkIter<'_> {
    type Item = Mark;

    fn next(&mut self) -> Option<Mark> {
        std::iter::from_fn(|| self.0.next::<MarkLayout>()).find_map(|(record, _)| {
            let kind = match record.kind {
                0 => MarkKind::Progress,
                1 => MarkKind::SnapshotBegin,
                2 => MarkKind::SnapshotEnd,
                3 => MarkKind::CaughtUp,
                4 => MarkKind::Lost { first: record.first_lost.get() },
                5 => MarkKind::Rewound,
                6 => MarkKind::End,
                7 => MarkKind::Echo,
                _ => return None,
            };
            let position = Position { epoch: record.epoch.get(), sequence: record.sequence.get() };
            Some(Mark { queue_id: record.queue_id.get(), sub_id: record.sub_id.get(), kind, position })
        })
    }
}

impl From<Position> for QueuePosition {
    fn from(Position { epoch, sequence }: Position) -> Self {
        Self { epoch, sequence }
    }
}

impl From<&QueuePosition> for Position {
    fn from(&QueuePosition { epoch, sequence }: &QueuePosition) -> Self {
        Self { epoch, sequence }
    }
}

impl From<FeedRequest> for FeedParameters {
    fn from(request: FeedRequest) -> Self {
        let (start, start_at, start_epoch) = match request.start {
            Start::Live => (FeedStart::Live, 0, 0),
            Start::Oldest => (FeedStart::Oldest, 0, 0),
            Start::Sequence(sequence) => (FeedStart::Sequence, sequence, 0),
            Start::Time(time) => (FeedStart::Time, time, 0),
            Start::After(position) => (FeedStart::After, position.sequence, position.epoch),
            Start::LastValues => (FeedStart::LastValues, 0, 0),
        };
        let (until, until_at) = match request.until {
            None => (FeedUntil::Never, 0),
            Some(Until::Now) => (FeedUntil::Now, 0),
            Some(Until::Sequence(sequence)) => (FeedUntil::Sequence, sequence),
            Some(Until::Time(time)) => (FeedUntil::Time, time),
        };
        let (conflates, resumes_after) = (request.conflates, request.resumes_after.map(Into::into));
        let newest_conflated = request.newest_conflated.map(Into::into);
        Self { start, start_at, start_epoch, until, until_at, conflates, resumes_after, newest_conflated }
    }
}

impl From<&FeedParameters> for FeedRequest {
    fn from(parameters: &FeedParameters) -> Self {
        let &FeedParameters { start, start_at, start_epoch, until, until_at, conflates, .. } = parameters;
        let start = match start {
            FeedStart::Live => Start::Live,
            FeedStart::Oldest => Start::Oldest,
            FeedStart::Sequence => Start::Sequence(start_at),
            FeedStart::Time => Start::Time(start_at),
            FeedStart::After => Start::After(Position { epoch: start_epoch, sequence: start_at }),
            FeedStart::LastValues => Start::LastValues,
        };
        let until = match until {
            FeedUntil::Never => None,
            FeedUntil::Now => Some(Until::Now),
            FeedUntil::Sequence => Some(Until::Sequence(until_at)),
            FeedUntil::Time => Some(Until::Time(until_at)),
        };
        let [resumes_after, newest_conflated] =
            [&parameters.resumes_after, &parameters.newest_conflated].map(|position| position.as_ref().map(Into::into));
        Self { start, until, conflates, resumes_after, newest_conflated }
    }
}
