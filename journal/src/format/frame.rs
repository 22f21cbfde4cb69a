//! Frames, and the entries inside them.
//!
//! ```text
//! frame   0       4          8         16     24       32     36     40       44         48
//!         | magic | checksum | segment | salt | number | kind | boot | length | previous |
//!         48                 52        56     64     72       80           88
//!         | entries checksum | overlap | term | vote | commit | last index | entries ... | zeros to 4 KiB
//!
//! entry   0          4       6      7         8        12              16      24     32     40
//!         | checksum | magic | kind | version | length | data checksum | index | term | time | data ...
//! ```
//! A header's checksum covers the segment's salt, the header's offset in the file, and the rest of the header. So bytes
//! from an earlier use of the file, or written to the wrong place, are never valid. The frame's `entries checksum`
//! covers its entries' checksums: data is summed once, yet two torn writes cannot combine into a frame.

use bytes::{Bytes, BytesMut};
use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi as crc32c};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::segment::SegmentKey;
use crate::{BLOCK_BYTES, Entry, HardState};

pub(crate) const FRAME_HEADER_BYTES: u32 = 88;
pub(crate) const ENTRY_HEADER_BYTES: u32 = 40;

/// In a checkpoint segment: one slice. `index` and `term` are the checkpoint's, and `time` counts the slices from 0.
pub(crate) const KIND_SLICE: u8 = 0;
/// In a checkpoint segment: the end. `time` is the number of slices and the data is the membership.
pub(crate) const KIND_CHECKPOINT_END: u8 = 1;

const FRAME_MAGIC: [u8; 4] = *b"TSFR";
const ENTRY_MAGIC: [u8; 2] = *b"\xE7\x5B";

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawFrame {
    magic: [u8; 4],
    checksum: U32,
    segment: U64,
    salt: U64,
    number: U64,
    kind: U32,
    boot: U32,
    length: U32,
    previous: U32,
    entries_checksum: U32,
    overlap: U32,
    term: U64,
    vote: U64,
    commit: U64,
    last_index: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawEntry {
    checksum: U32,
    magic: [u8; 2],
    kind: u8,
    version: u8,
    length: U32,
    data_checksum: U32,
    index: U64,
    term: U64,
    time: U64,
}

const _: () = assert!(size_of::<RawFrame>() == FRAME_HEADER_BYTES as usize);
const _: () = assert!(size_of::<RawEntry>() == ENTRY_HEADER_BYTES as usize);

fn crc32c_append(crc: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!crc).into());
    digest.update(bytes);
    digest.finalize() as u32
}

fn salted(salt: u64, offset: u32, bytes: &[u8]) -> u32 {
    crc32c_append(crc32c([U64::new(salt), U64::new(offset.into())].as_bytes()), bytes)
}

/// Adds an entry's checksum to a frame's `entries_checksum`, which starts at 0.
pub(crate) fn chain(entries_checksum: u32, entry_checksum: u32) -> u32 {
    crc32c_append(entries_checksum, &entry_checksum.to_le_bytes())
}

/// The offset of the frame in a write that starts at `offset`: the first write also holds the segment header.
pub(crate) fn frame_offset(offset: u32) -> u32 {
    offset.max(BLOCK_BYTES)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FrameHeader {
    pub(crate) key: SegmentKey,
    /// Counts the frames of one kind.
    pub(crate) number: u64,
    /// How many of the frames just before it may not have been durable yet when its write began.
    pub(crate) overlap: u32,
    pub(crate) boot: u32,
    /// This header and the entries, without the padding.
    pub(crate) length: u32,
    /// The checksum of the frame before.
    pub(crate) previous: u32,
    pub(crate) entries_checksum: u32,
    pub(crate) hard_state: HardState,
    /// The log's last index, once this frame's entries are in it.
    pub(crate) last_index: u64,
}

impl FrameHeader {
    /// The header's bytes and its checksum.
    pub(crate) fn encode(&self, offset: u32) -> ([u8; FRAME_HEADER_BYTES as usize], u32) {
        let mut raw = RawFrame {
            magic: FRAME_MAGIC,
            checksum: 0.into(),
            segment: self.key.id.0.into(),
            salt: self.key.salt.into(),
            number: self.number.into(),
            kind: (self.key.kind as u32).into(),
            boot: self.boot.into(),
            length: self.length.into(),
            previous: self.previous.into(),
            entries_checksum: self.entries_checksum.into(),
            overlap: self.overlap.into(),
            term: self.hard_state.term.into(),
            vote: self.hard_state.vote.into(),
            commit: self.hard_state.commit.into(),
            last_index: self.last_index.into(),
        };
        let checksum = salted(self.key.salt, offset, &raw.as_bytes()[8..]);
        raw.checksum = checksum.into();
        (zerocopy::transmute!(raw), checksum)
    }

    /// The header at the start of `bytes` and its checksum. The caller compares the key with the one it expects.
    pub(crate) fn decode(bytes: &[u8], offset: u32, segment_bytes: u32) -> Option<(Self, u32)> {
        let (raw, _) = RawFrame::ref_from_prefix(bytes).ok()?;
        if raw.magic != FRAME_MAGIC
            || raw.checksum != salted(raw.salt.get(), offset, &raw.as_bytes()[8..])
            || !(FRAME_HEADER_BYTES..=segment_bytes.checked_sub(offset)?).contains(&raw.length.get())
        {
            return None;
        }
        let header = Self {
            key: SegmentKey::from_fields(raw.segment, raw.kind, raw.salt)?,
            number: raw.number.get(),
            overlap: raw.overlap.get(),
            boot: raw.boot.get(),
            length: raw.length.get(),
            previous: raw.previous.get(),
            entries_checksum: raw.entries_checksum.get(),
            hard_state: HardState { term: raw.term.get(), vote: raw.vote.get(), commit: raw.commit.get() },
            last_index: raw.last_index.get(),
        };
        Some((header, raw.checksum.get()))
    }

    /// The newest frame that was durable, with all before it, when this one's write began.
    pub(crate) fn vouches_for(&self) -> u64 {
        self.number.saturating_sub(1 + u64::from(self.overlap))
    }

    pub(crate) fn padded_length(&self) -> u32 {
        self.length.next_multiple_of(BLOCK_BYTES)
    }

    /// Checks the entries of this frame, whose bytes start at `offset`. Yields each with the offset of its data, or
    /// fails with the offset of the first damage.
    pub(crate) fn entries(&self, frame: &Bytes, offset: u32) -> Result<Vec<(Entry, u32)>, u32> {
        let mut entries = Vec::new();
        let mut entries_checksum = 0;
        let mut at = FRAME_HEADER_BYTES;
        while at < self.length {
            let header = EntryHeader::decode(&frame[at as usize..], self.key.salt, offset + at).ok_or(offset + at)?;
            let data_at = at + ENTRY_HEADER_BYTES;
            let end = data_at.checked_add(header.length()).filter(|end| *end <= self.length).ok_or(offset + at)?;
            let entry = header.with_data(frame.slice(data_at as usize..end as usize)).ok_or(offset + at)?;
            entries.push((entry, offset + data_at));
            entries_checksum = chain(entries_checksum, header.checksum());
            at = end;
        }
        if entries_checksum == self.entries_checksum { Ok(entries) } else { Err(offset) }
    }
}

/// Joins the data of the entries of one `kind` in a stretch of a segment, leaving out headers and padding. The stretch
/// starts at `offset`, with `first_bytes` of an entry's data, and may end within an entry. The data is not checked.
///
/// Fails with the offset of a damaged header.
pub(crate) fn join_entries(bytes: Bytes, salt: u64, offset: u32, first_bytes: usize, kind: u8) -> Result<Bytes, u32> {
    if bytes.len() <= first_bytes {
        return Ok(bytes);
    }
    let mut joined = BytesMut::with_capacity(bytes.len());
    joined.extend_from_slice(&bytes[..first_bytes]);
    let mut at = first_bytes;
    while at < bytes.len() {
        let here = offset + at as u32;
        if let Some(header) = EntryHeader::decode(&bytes[at..], salt, here) {
            let start = at + ENTRY_HEADER_BYTES as usize;
            at = bytes.len().min(start + header.length() as usize);
            joined.extend_from_slice(if header.0.kind == kind { &bytes[start..at] } else { &[] });
            continue;
        }
        let frame = here.next_multiple_of(BLOCK_BYTES);
        at = (frame - offset) as usize;
        let header = bytes.get(at..).and_then(|rest| FrameHeader::decode(rest, frame, u32::MAX));
        header.filter(|(header, _)| header.key.salt == salt).ok_or(here)?;
        at += FRAME_HEADER_BYTES as usize;
    }
    Ok(joined.freeze())
}

/// What an entry's header says, although its own checksum may fail. A salvage reads damaged frames with it.
pub struct UncheckedEntry {
    /// Its place in the log.
    pub index: u64,
    /// Where its data lies among the bytes that it was read from.
    pub data: std::ops::Range<usize>,
    /// The CRC-32C of that data.
    pub data_checksum: u32,
}

impl UncheckedEntry {
    /// The entry at the start of `bytes`, if they are long enough to hold it.
    pub fn at(bytes: &[u8]) -> Option<Self> {
        let (raw, rest) = RawEntry::read_from_prefix(bytes).ok()?;
        let (start, length) = (size_of::<RawEntry>(), raw.length.get() as usize);
        let (index, data_checksum) = (raw.index.get(), raw.data_checksum.get());
        (length <= rest.len()).then_some(Self { index, data: start..start + length, data_checksum })
    }
}

/// An entry's header with a valid checksum.
pub(crate) struct EntryHeader(RawEntry);

impl EntryHeader {
    pub(crate) fn new(entry: &Entry, salt: u64, offset: u32) -> Self {
        let mut raw = RawEntry {
            checksum: 0.into(),
            magic: ENTRY_MAGIC,
            kind: entry.kind,
            version: entry.version,
            length: (entry.data.len() as u32).into(),
            data_checksum: crc32c(&entry.data).into(),
            index: entry.index.into(),
            term: entry.term.into(),
            time: entry.time.into(),
        };
        raw.checksum = salted(salt, offset, &raw.as_bytes()[4..]).into();
        Self(raw)
    }

    pub(crate) fn decode(bytes: &[u8], salt: u64, offset: u32) -> Option<Self> {
        let (raw, _) = RawEntry::read_from_prefix(bytes).ok()?;
        (raw.magic == ENTRY_MAGIC && raw.checksum == salted(salt, offset, &raw.as_bytes()[4..])).then_some(Self(raw))
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub(crate) fn checksum(&self) -> u32 {
        self.0.checksum.get()
    }

    pub(crate) fn length(&self) -> u32 {
        self.0.length.get()
    }

    /// The whole entry, if `data` is what was written.
    pub(crate) fn with_data(&self, data: Bytes) -> Option<Entry> {
        let raw = &self.0;
        (raw.data_checksum == crc32c(&data)).then(|| Entry {
            index: raw.index.get(),
            term: raw.term.get(),
            kind: raw.kind,
            version: raw.version,
            time: raw.time.get(),
            data,
        })
    }
}
