//! The status of an ACK, and the CAUSE extension, which gives the exact reason for it.
//!
//! An ACK that has a cause is 12 bytes longer than the standard record:
//!
//! ```text
//! 0                 24          28
//! | standard record | cause u32 | limit u64 |
//! ```

use std::fmt;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The result of a PUT.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum AckStatus {
    /// Accepted, or a duplicate of one that was.
    Success = 0,
    /// The queue or its domain is at its message quota.
    LimitMessages = 1,
    /// The queue or its domain is at its byte quota.
    LimitBytes = 2,
    /// Any other failure. The message may have been stored.
    Unknown = 5,
    /// The write failed, or the store is full.
    StorageFailure = 6,
    /// Between brokers: try again.
    NotReady = 7,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct CauseLayout {
    code: U32,
    limit: U64,
}

const _: () = assert!(size_of::<CauseLayout>() == 12);

/// Why a post was not stored. A variant's number is the limit that the post met. `Display` says what to do about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum AckCause {
    /// The queue has accepted this GUID before, so the post is a success.
    Duplicate,
    /// The queue holds as many messages as its quota allows.
    QueueMessages(u64),
    /// The message would take the queue past its quota of bytes.
    QueueBytes(u64),
    /// The domain holds as many messages as its quota allows.
    DomainMessages(u64),
    /// The message would take the domain past its quota of bytes.
    DomainBytes(u64),
    /// The properties and payload take more bytes than this broker can store in one message.
    TooLarge(u64),
    /// The partition's journal is full.
    JournalFull,
    /// The file system of the data directory is full.
    DiskFull,
    /// Too few other replicas have room for the message.
    ReplicaFull,
    /// The domain remembers as many keys as it has room for.
    KeysFull(u64),
    /// The domain remembers as many producers as it has room for, counting each once for each of its queues.
    ProducersFull(u64),
    /// The GUID is older than what is left of its producer's history, so it may or may not have been stored before.
    Forgotten,
    /// The post was conditional, and its producer's progress is not what it expected.
    OutOfStep,
    /// The node had no leader for the queue for too long. The message may have been stored.
    NoLeader,
    /// The data does not match its CRC, so it was altered on its way to the broker.
    Checksum,
    /// The message's layout, properties or GUID are not valid.
    Malformed,
    /// The compressed data is corrupt.
    CorruptCompression,
    /// The compressed data expands to more bytes than a message may have.
    ExpandsTooFar(u64),
    /// The connection does not have the queue open for writing.
    NotOpen,
    /// The broker already holds as many bytes of expanded messages as it may.
    ExpansionsFull(u64),
    /// The property that is the domain's key has more bytes than a key may have.
    KeyTooLong(u64),
    /// The message has a new key, and the queue holds last values for as many keys as it may.
    TooManyKeys(u64),
    /// The message would take its partition's last values past the bytes that they may have.
    LastValuesFull(u64),
}

impl AckCause {
    /// The standard status that goes with it.
    #[inline]
    pub fn status(self) -> AckStatus {
        match self {
            Self::Duplicate => AckStatus::Success,
            Self::QueueMessages(_)
            | Self::DomainMessages(_)
            | Self::KeysFull(_)
            | Self::ProducersFull(_)
            | Self::TooManyKeys(_) => AckStatus::LimitMessages,
            Self::QueueBytes(_)
            | Self::DomainBytes(_)
            | Self::ExpandsTooFar(_)
            | Self::ExpansionsFull(_)
            | Self::KeyTooLong(_)
            | Self::LastValuesFull(_) => AckStatus::LimitBytes,
            Self::TooLarge(_) | Self::JournalFull | Self::DiskFull | Self::ReplicaFull => AckStatus::StorageFailure,
            Self::Forgotten
            | Self::OutOfStep
            | Self::NoLeader
            | Self::Checksum
            | Self::Malformed
            | Self::CorruptCompression
            | Self::NotOpen => AckStatus::Unknown,
        }
    }

    /// Whether the message may be in the queue although the post failed.
    pub fn is_in_doubt(self) -> bool {
        matches!(self, Self::Forgotten | Self::NoLeader)
    }

    pub(crate) fn layout(self) -> CauseLayout {
        let (code, limit) = match self {
            Self::Duplicate => (1, 0),
            Self::QueueMessages(limit) => (2, limit),
            Self::QueueBytes(limit) => (3, limit),
            Self::DomainMessages(limit) => (4, limit),
            Self::DomainBytes(limit) => (5, limit),
            Self::TooLarge(limit) => (6, limit),
            Self::JournalFull => (7, 0),
            Self::DiskFull => (8, 0),
            Self::ReplicaFull => (9, 0),
            Self::KeysFull(limit) => (10, limit),
            Self::ProducersFull(limit) => (11, limit),
            Self::Forgotten => (12, 0),
            Self::OutOfStep => (13, 0),
            Self::NoLeader => (14, 0),
            Self::Checksum => (15, 0),
            Self::Malformed => (16, 0),
            Self::CorruptCompression => (17, 0),
            Self::ExpandsTooFar(limit) => (18, limit),
            Self::NotOpen => (19, 0),
            Self::ExpansionsFull(limit) => (20, limit),
            Self::KeyTooLong(limit) => (21, limit),
            Self::TooManyKeys(limit) => (22, limit),
            Self::LastValuesFull(limit) => (23, limit),
        };
        CauseLayout { code: U32::new(code), limit: U64::new(limit) }
    }

    /// Reads what follows a standard record. An unknown cause gives `None`, and the status still applies.
    #[inline]
    pub(crate) fn read(extension: &[u8]) -> Option<Self> {
        let (layout, _) = CauseLayout::ref_from_prefix(extension).ok()?;
        let limit = layout.limit.get();
        Some(match layout.code.get() {
            1 => Self::Duplicate,
            2 => Self::QueueMessages(limit),
            3 => Self::QueueBytes(limit),
            4 => Self::DomainMessages(limit),
            5 => Self::DomainBytes(limit),
            6 => Self::TooLarge(limit),
            7 => Self::JournalFull,
            8 => Self::DiskFull,
            9 => Self::ReplicaFull,
            10 => Self::KeysFull(limit),
            11 => Self::ProducersFull(limit),
            12 => Self::Forgotten,
            13 => Self::OutOfStep,
            14 => Self::NoLeader,
            15 => Self::Checksum,
            16 => Self::Malformed,
            17 => Self::CorruptCompression,
            18 => Self::ExpandsTooFar(limit),
            19 => Self::NotOpen,
            20 => Self::ExpansionsFull(limit),
            21 => Self::KeyTooLong(limit),
            22 => Self::TooManyKeys(limit),
            23 => Self::LastValuesFull(limit),
            _ => return None,
        })
    }
}

impl fmt::Display for AckCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MORE_ROOM: &str = "wait for older ones to pass deduplicationTimeMs, or raise --deduplication-bytes";
        match self {
            Self::Duplicate => f.write_str("the queue had accepted it before"),
            Self::QueueMessages(limit) => write!(f, "the queue is at its quota of {limit} messages"),
            Self::QueueBytes(limit) => write!(f, "it would take the queue past its quota of {limit} bytes"),
            Self::DomainMessages(limit) => write!(f, "the domain is at its quota of {limit} messages"),
            Self::DomainBytes(limit) => write!(f, "it would take the domain past its quota of {limit} bytes"),
            Self::TooLarge(limit) => write!(
                f,
                "it is larger than the {limit} bytes that this broker stores in one message; split it, or make the \
                 data directory with a larger --journal-bytes"
            ),
            Self::JournalFull => {
                f.write_str("the broker's journal is full; consume messages, or raise --journal-bytes")
            }
            Self::DiskFull => f.write_str("the broker's file system is full"),
            Self::ReplicaFull => f.write_str("the journals of the broker's other replicas are full"),
            Self::KeysFull(limit) => write!(f, "the domain already remembers its limit of {limit} keys; {MORE_ROOM}"),
            Self::ProducersFull(limit) => {
                write!(f, "the domain already remembers its limit of {limit} producer-and-queue pairs; {MORE_ROOM}")
            }
            Self::Forgotten => f.write_str(
                "its GUID is older than what the broker still remembers of its producer, so it may have been stored \
                 before; it was not stored now",
            ),
            Self::OutOfStep => {
                f.write_str("the post before it was not stored, or another producer is using the same name")
            }
            Self::NoLeader => f.write_str("the node cannot reach a majority of its cluster; it may have been stored"),
            Self::Checksum => f.write_str("it was altered on its way to the broker"),
            Self::Malformed => f.write_str("its layout, properties or GUID are not valid"),
            Self::CorruptCompression => f.write_str("its compressed data is corrupt"),
            Self::ExpandsTooFar(limit) => write!(f, "it expands beyond the limit of {limit} bytes for a message"),
            Self::NotOpen => f.write_str("its queue is not open for writing"),
            Self::ExpansionsFull(limit) => {
                write!(f, "the broker holds its limit of {limit} bytes of expanded messages; post it again shortly")
            }
            Self::KeyTooLong(limit) => write!(f, "its key is longer than the limit of {limit} bytes"),
            Self::TooManyKeys(limit) => write!(
                f,
                "its key is new, and the queue holds last values for its limit of {limit} keys; remove some with \
                 tickspool.delete, or use more queues"
            ),
            Self::LastValuesFull(limit) => write!(
                f,
                "the last values of its partition are at their limit of {limit} bytes; remove some with \
                 tickspool.delete, or raise --journal-bytes"
            ),
        }
    }
}
