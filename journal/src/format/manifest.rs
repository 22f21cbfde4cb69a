//! The manifest, which says what each segment file holds and where replay starts.
//!
//! ```text
//! 0          24            40          44              48           56     60             64             72
//! | envelope | incarnation | partition | segment bytes | generation | boot | record count | next segment |
//! 72     80     88              96              104           112            116
//! | term | vote | vouched frame | start segment | start frame | start offset |
//! 116              120                128               136           144
//! | has checkpoint | checkpoint index | checkpoint term | slice count |
//! 144              148            152
//! | checksums length | notes length | records ... | checksums | notes | membership
//!
//! record  0         8      16     20     24    28              32
//!         | segment | salt | kind | slot | end | written bytes |      A spare file has segment 0.
//! ```
//!
//! Version 1 has no log checksums, no notes and no lengths for them, so its records start at 144.

use std::collections::BTreeSet;

use bytes::Bytes;
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::envelope;
use super::geometry::{Geometry, RECORD_BYTES};
use super::segment::{Identity, SegmentKey};
use crate::{BLOCK_BYTES, CheckpointMeta, FileName, FormatError, SegmentId, SegmentKind};

const MAGIC: [u8; 8] = *b"TSPLMANI";
const VERSION: u32 = 2;
/// The limit on a journal's [notes](crate::Journal::set_notes).
pub const NOTES_BYTES_MAX: usize = 2816;
/// No journal counts this far, and one that started from here could overflow. Each is half of what its field can hold.
const SEGMENTS_MAX: u64 = 1 << 35;
const COUNT_MAX: u64 = 1 << 63;
const BOOTS_MAX: u32 = 1 << 31;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Head {
    incarnation: U128,
    partition: U32,
    segment_bytes: U32,
    generation: U64,
    boot: U32,
    record_count: U32,
    next_segment: U64,
    term: U64,
    vote: U64,
    vouched_frame: U64,
    start_segment: U64,
    start_frame: U64,
    start_offset: U32,
    has_checkpoint: U32,
    checkpoint_index: U64,
    checkpoint_term: U64,
    slice_count: U64,
}

#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Lengths {
    checksums: U32,
    notes: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Record {
    segment: U64,
    salt: U64,
    kind: U32,
    slot: U32,
    end: U32,
    written_bytes: U32,
}

const _: () = assert!(size_of::<Head>() == 120 && size_of::<Record>() == RECORD_BYTES as usize);
// A manifest's file has two blocks for everything but its records.
const _: () = assert!(
    152 + CheckpointMeta::CHECKSUMS_BYTES_MAX + NOTES_BYTES_MAX + CheckpointMeta::MEMBERSHIP_BYTES_MAX
        <= 2 * BLOCK_BYTES as usize
);

/// The [notes](crate::Journal::set_notes) in the bytes of one manifest file, or `None` if that is not intact.
pub fn notes_in_manifest(bytes: &[u8]) -> Option<Bytes> {
    Manifest::decode(bytes).ok().map(|manifest| manifest.notes)
}

/// The place of a frame in the log, whether or not it has been written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LogPoint {
    pub(crate) segment: SegmentId,
    /// 0 while the segment's header is still to be written. A frame that does not fit goes to the next segment.
    pub(crate) offset: u32,
    pub(crate) frame: u64,
}

/// An allocated segment file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SegmentFile {
    pub(crate) slot: u32,
    /// How far the file has ever been written. Only speed depends on it.
    pub(crate) written_bytes: u32,
}

impl SegmentFile {
    pub(crate) fn name(self) -> FileName {
        FileName::Segment(self.slot)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ListedSegment {
    pub(crate) key: SegmentKey,
    pub(crate) file: SegmentFile,
    /// Whole frames were durable up to here. The log may have gone further since.
    pub(crate) end: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ListedCheckpoint {
    pub(crate) meta: CheckpointMeta,
    pub(crate) slice_count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Manifest {
    pub(crate) identity: Identity,
    pub(crate) geometry: Geometry,
    pub(crate) generation: u64,
    pub(crate) boot: u32,
    pub(crate) next_segment: SegmentId,
    pub(crate) term: u64,
    pub(crate) vote: u64,
    /// This log frame was durable, so a log that ends before it is damaged.
    pub(crate) vouched_frame: u64,
    /// The first frame after the checkpoint.
    pub(crate) start: LogPoint,
    pub(crate) checkpoint: Option<ListedCheckpoint>,
    /// In order of number.
    pub(crate) segments: Vec<ListedSegment>,
    pub(crate) spares: Vec<SegmentFile>,
    pub(crate) notes: Bytes,
}

impl Manifest {
    pub(crate) fn empty(identity: Identity, geometry: Geometry) -> Self {
        Self {
            identity,
            geometry,
            generation: 0,
            boot: 0,
            next_segment: SegmentId(1),
            term: 0,
            vote: 0,
            vouched_frame: 0,
            start: LogPoint { segment: SegmentId(1), offset: 0, frame: 1 },
            checkpoint: None,
            segments: Vec::new(),
            spares: Vec::new(),
            notes: Bytes::new(),
        }
    }

    pub(crate) fn segments_of(&self, kind: SegmentKind) -> impl Iterator<Item = &ListedSegment> {
        self.segments.iter().filter(move |segment| segment.key.kind == kind)
    }

    /// The segments that replay reads, in order.
    pub(crate) fn log_from_start(&self) -> Vec<ListedSegment> {
        self.segments_of(SegmentKind::Log).filter(|segment| segment.key.id >= self.start.segment).copied().collect()
    }

    pub(crate) fn encode(&self) -> Bytes {
        let record = |key: Option<SegmentKey>, file: SegmentFile, end: u32| Record {
            segment: key.map_or(0, |key| key.id.0).into(),
            salt: key.map_or(0, |key| key.salt).into(),
            kind: key.map_or(0, |key| key.kind as u32).into(),
            slot: file.slot.into(),
            end: end.into(),
            written_bytes: file.written_bytes.into(),
        };
        let segments = self.segments.iter().map(|segment| record(Some(segment.key), segment.file, segment.end));
        let records: Vec<_> = segments.chain(self.spares.iter().map(|file| record(None, *file, 0))).collect();
        let meta = self.checkpoint.as_ref().map(|checkpoint| checkpoint.meta.clone()).unwrap_or_default();
        let head = Head {
            incarnation: self.identity.incarnation.into(),
            partition: self.identity.partition.into(),
            segment_bytes: self.geometry.segment_bytes.into(),
            generation: self.generation.into(),
            boot: self.boot.into(),
            record_count: (records.len() as u32).into(),
            next_segment: self.next_segment.0.into(),
            term: self.term.into(),
            vote: self.vote.into(),
            vouched_frame: self.vouched_frame.into(),
            start_segment: self.start.segment.0.into(),
            start_frame: self.start.frame.into(),
            start_offset: self.start.offset.into(),
            has_checkpoint: u32::from(self.checkpoint.is_some()).into(),
            checkpoint_index: meta.index.into(),
            checkpoint_term: meta.term.into(),
            slice_count: self.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.slice_count).into(),
        };
        let lengths =
            Lengths { checksums: (meta.checksums.len() as u32).into(), notes: (self.notes.len() as u32).into() };
        let body =
            [head.as_bytes(), lengths.as_bytes(), records.as_bytes(), &meta.checksums, &self.notes, &meta.membership];
        let bytes = envelope::wrap(MAGIC, VERSION, &body);
        assert!(bytes.len() <= self.geometry.manifest_bytes() as usize);
        bytes.into()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let (version, body) = envelope::open(MAGIC, VERSION, bytes)?;
        Self::parse(version, body).filter(Self::is_consistent).ok_or(FormatError::Damaged)
    }

    fn parse(version: u32, body: &[u8]) -> Option<Self> {
        let (head, rest) = Head::ref_from_prefix(body).ok()?;
        let (lengths, rest) =
            if version == 1 { (Lengths::default(), rest) } else { Lengths::read_from_prefix(rest).ok()? };
        let (records, rest) = <[Record]>::ref_from_prefix_with_elems(rest, head.record_count.get() as usize).ok()?;
        let (checksums, rest) = rest.split_at_checked(lengths.checksums.get() as usize)?;
        let (notes, membership) = rest.split_at_checked(lengths.notes.get() as usize)?;
        let (mut segments, mut spares) = (Vec::new(), Vec::new());
        for record in records {
            let file = SegmentFile { slot: record.slot.get(), written_bytes: record.written_bytes.get() };
            if record.segment == 0 {
                spares.push(file);
            } else {
                let key = SegmentKey::from_fields(record.segment, record.kind, record.salt)?;
                segments.push(ListedSegment { key, file, end: record.end.get() });
            }
        }
        let meta = CheckpointMeta {
            index: head.checkpoint_index.get(),
            term: head.checkpoint_term.get(),
            membership: Bytes::copy_from_slice(membership),
            checksums: Bytes::copy_from_slice(checksums),
        };
        Some(Self {
            identity: Identity { incarnation: head.incarnation.get(), partition: head.partition.get() },
            geometry: Geometry::new(head.segment_bytes.get())?,
            generation: head.generation.get(),
            boot: head.boot.get(),
            next_segment: SegmentId(head.next_segment.get()),
            term: head.term.get(),
            vote: head.vote.get(),
            vouched_frame: head.vouched_frame.get(),
            start: LogPoint {
                segment: SegmentId(head.start_segment.get()),
                offset: head.start_offset.get(),
                frame: head.start_frame.get(),
            },
            checkpoint: (head.has_checkpoint != 0)
                .then(|| ListedCheckpoint { meta, slice_count: head.slice_count.get() }),
            segments,
            spares,
            notes: Bytes::copy_from_slice(notes),
        })
    }

    fn is_consistent(&self) -> bool {
        let is_boundary = |offset: u32| offset.is_multiple_of(BLOCK_BYTES) && offset <= self.geometry.segment_bytes;
        let mut slots = BTreeSet::new();
        let mut files = self.segments.iter().map(|segment| &segment.file).chain(&self.spares);
        let has_start = match self.log_from_start().first() {
            Some(first) => first.key.id == self.start.segment,
            None => self.start.offset == 0 && self.vouched_frame == 0,
        };
        has_start
            && (1..SEGMENTS_MAX).contains(&self.next_segment.0)
            && (1..COUNT_MAX).contains(&self.start.frame)
            && self.generation < COUNT_MAX
            && self
                .checkpoint
                .as_ref()
                .is_none_or(|checkpoint| checkpoint.meta.index < COUNT_MAX && checkpoint.meta.is_within_limits())
            && self.notes.len() <= NOTES_BYTES_MAX
            && self.boot < BOOTS_MAX
            && is_boundary(self.start.offset)
            && self.segments.is_sorted_by(|before, after| before.key.id < after.key.id)
            && self.segments.iter().all(|segment| segment.key.id < self.next_segment && is_boundary(segment.end))
            && files.all(|file| {
                file.slot < self.geometry.slots_max() && is_boundary(file.written_bytes) && slots.insert(file.slot)
            })
    }
}
