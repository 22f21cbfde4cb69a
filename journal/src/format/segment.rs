//! The header in a segment's first block. It is written together with the first frame.
//!
//! ```text
//! 0          24            40          44     48        56     64            72                 80             84
//! | envelope | incarnation | partition | kind | segment | salt | first frame | previous segment | previous end |
//! ```

use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::envelope;
use crate::{FormatError, SegmentId};

const MAGIC: [u8; 8] = *b"TSPLSEGM";
const VERSION: u32 = 1;

/// Whose files these are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) incarnation: u128,
    pub(crate) partition: u32,
}

/// What a segment holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SegmentKind {
    /// Log entries.
    Log = 1,
    /// Data that compaction moved out of other segments.
    Cold = 2,
    /// The slices of a checkpoint.
    Checkpoint = 3,
}

impl SegmentKind {
    pub(super) fn from_code(code: u32) -> Option<Self> {
        [Self::Log, Self::Cold, Self::Checkpoint].into_iter().find(|kind| *kind as u32 == code)
    }
}

/// Tells one use of a segment file from every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SegmentKey {
    pub(crate) id: SegmentId,
    pub(crate) kind: SegmentKind,
    pub(crate) salt: u64,
}

impl SegmentKey {
    /// Refuses a number that a position cannot hold.
    pub(super) fn from_fields(id: U64, kind: U32, salt: U64) -> Option<Self> {
        let kind = SegmentKind::from_code(kind.get())?;
        (1..1 << 36).contains(&id.get()).then_some(Self { id: SegmentId(id.get()), kind, salt: salt.get() })
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Body {
    incarnation: U128,
    partition: U32,
    kind: U32,
    segment: U64,
    salt: U64,
    first_frame: U64,
    previous_segment: U64,
    previous_end: U32,
}

const _: () = assert!(size_of::<Body>() == 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SegmentHeader {
    pub(crate) identity: Identity,
    pub(crate) key: SegmentKey,
    pub(crate) first_frame: u64,
    /// The segment of the same kind that this one continues, and the offset at which that one ended.
    pub(crate) previous: Option<(SegmentId, u32)>,
}

impl SegmentHeader {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (previous_segment, previous_end) = self.previous.unwrap_or((SegmentId(0), 0));
        let body = Body {
            incarnation: self.identity.incarnation.into(),
            partition: self.identity.partition.into(),
            kind: (self.key.kind as u32).into(),
            segment: self.key.id.0.into(),
            salt: self.key.salt.into(),
            first_frame: self.first_frame.into(),
            previous_segment: previous_segment.0.into(),
            previous_end: previous_end.into(),
        };
        envelope::wrap(MAGIC, VERSION, &[body.as_bytes()])
    }

    /// What a later release wrote must not pass for damage, or for a torn write that may be erased.
    pub(crate) fn check_version(block: &[u8]) -> Result<(), FormatError> {
        match envelope::open(MAGIC, VERSION, block) {
            Err(error @ (FormatError::NewerVersion(_) | FormatError::UnknownFeatures(_))) => Err(error),
            _ => Ok(()),
        }
    }

    pub(crate) fn decode(block: &[u8]) -> Option<Self> {
        let body = Body::ref_from_bytes(envelope::open(MAGIC, VERSION, block).ok()?.1).ok()?;
        let previous = (SegmentId(body.previous_segment.get()), body.previous_end.get());
        Some(Self {
            identity: Identity { incarnation: body.incarnation.get(), partition: body.partition.get() },
            key: SegmentKey::from_fields(body.segment, body.kind, body.salt)?,
            first_frame: body.first_frame.get(),
            previous: (body.previous_segment != 0).then_some(previous),
        })
    }
}
