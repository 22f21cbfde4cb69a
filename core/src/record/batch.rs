//! The put record: consecutive messages of one queue, which are stored, cached and read back together.
//!
//! A batch describes and checks itself, because it is read without the entry around it.
//!
//! ```text
//! header:  0 kind u32 | 4 length u32 | 8 checksum u32 | 12 count u16 | 14 producer [6] | 20 queue u64
//!          28 first sequence u64 | 36 epoch u64 | 44 arrival u64 | 52 GUIDs remembered for, in ms, u32
//! message: 0 GUID [16] | 16 length u32 | 20 producer's CRC u32 | 24 format u8 | 25 properties and payload, as sent
//! ```

use std::ops::Range;

use bytes::{BufMut, BytesMut};
use tickspool_wire::{Format, Guid, Properties};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::codec::Malformed;
use crate::id::{Epoch, QueueId, Sequence, Timestamp};

/// The most messages in a batch. It bounds the walk to any one of them.
pub const BATCH_MESSAGES_MAX: usize = 1024;
/// The size at which a batch takes no further message. It bounds what is read to deliver one.
pub const BATCH_BYTES_MAX: usize = 256 << 10;

/// The kind of record that a batch is.
pub(super) const PUT: u32 = 1;
pub(crate) const HEADER_BYTES: usize = size_of::<Header>();
pub(crate) const MESSAGE_HEADER_BYTES: usize = size_of::<MessageHeader>();
/// The checksum covers everything after itself.
const CHECKED_FROM: usize = 12;

/// The part of a GUID that names the client which made it.
pub(crate) type ProducerId = [u8; 6];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    kind: U32,
    length: U32,
    checksum: U32,
    count: U16,
    producer: ProducerId,
    queue: U64,
    first: U64,
    epoch: U64,
    arrival: U64,
    remembered_ms: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct MessageHeader {
    guid: [u8; 16],
    length: U32,
    crc: U32,
    format: u8,
}

const _: () = assert!(HEADER_BYTES == 56 && MESSAGE_HEADER_BYTES == 25);

/// What the messages of a batch have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp {
    pub(crate) queue: QueueId,
    pub(crate) first: Sequence,
    pub(crate) epoch: Epoch,
    pub(crate) arrival: Timestamp,
    pub(crate) producer: ProducerId,
    pub(crate) remembered_ms: u32,
}

/// A message as the broker keeps it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message<'a> {
    /// Its GUID.
    pub guid: Guid,
    /// Its property style and compression.
    pub format: Format,
    /// The CRC-32C of `data`.
    pub crc: u32,
    /// Its properties and payload, as they were sent.
    pub data: &'a [u8],
}

impl<'a> Message<'a> {
    /// Its properties. They were checked on arrival, and never stay compressed.
    pub fn properties(&self) -> Properties<'a> {
        Properties::parse(self.data, self.format.style).unwrap_or_default()
    }
}

/// A view of one put record.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a> {
    header: &'a Header,
    bytes: &'a [u8],
}

impl<'a> Batch<'a> {
    /// Views bytes that come from memory, or from an entry whose checksum holds.
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        match Header::ref_from_prefix(bytes) {
            Ok((header, _)) if header.kind == PUT && header.length.get() as usize == bytes.len() => {
                Ok(Self { header, bytes })
            }
            _ => Err(Malformed("a damaged batch header")),
        }
    }

    /// Views bytes that were read from disk on their own.
    pub(crate) fn verify(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let batch = Self::parse(bytes)?;
        let is_intact = batch.header.checksum == tickspool_wire::crc32c(&bytes[CHECKED_FROM..]);
        if is_intact { Ok(batch) } else { Err(Malformed("a batch whose checksum fails")) }
    }

    /// The batch at the front of some that lie back to back.
    #[inline]
    pub(crate) fn first_of(batches: &'a [u8]) -> Option<Self> {
        let (header, _) = Header::ref_from_prefix(batches).ok()?;
        Self::parse(batches.get(..header.length.get() as usize)?).ok()
    }

    pub(crate) fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The bytes of its messages' properties and payloads.
    pub(crate) fn data_bytes(&self) -> usize {
        self.bytes.len().saturating_sub(HEADER_BYTES + MESSAGE_HEADER_BYTES * usize::from(self.header.count.get()))
    }

    #[inline]
    pub(crate) fn stamp(&self) -> Stamp {
        Stamp {
            queue: QueueId(self.header.queue.get()),
            first: Sequence(self.header.first.get()),
            epoch: Epoch(self.header.epoch.get()),
            arrival: Timestamp(self.header.arrival.get()),
            producer: self.header.producer,
            remembered_ms: self.header.remembered_ms.get(),
        }
    }

    pub(crate) fn sequences(&self) -> Range<Sequence> {
        let first = Sequence(self.header.first.get());
        first..first + u64::from(self.header.count.get())
    }

    pub(crate) fn messages(&self) -> impl Iterator<Item = Message<'a>> + Clone + use<'a> {
        let (bytes, mut offset) = (self.bytes, HEADER_BYTES);
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let message;
                (message, offset) = message_at(bytes, offset)?;
                Some(message)
            },
        )
    }
}

/// The message at `offset` in a batch, and the offset of the next.
#[inline(always)]
pub(crate) fn message_at(batch: &[u8], offset: usize) -> Option<(Message<'_>, usize)> {
    let (header, rest) = MessageHeader::ref_from_prefix(batch.get(offset..)?).ok()?;
    let data = rest.get(..header.length.get() as usize)?;
    let message =
        Message { guid: Guid(header.guid), format: Format::from_byte(header.format)?, crc: header.crc.get(), data };
    Some((message, offset + MESSAGE_HEADER_BYTES + data.len()))
}

/// Builds a put record at the end of a buffer.
pub(crate) struct BatchWriter<'a> {
    out: &'a mut BytesMut,
    start: usize,
    count: u16,
}

impl<'a> BatchWriter<'a> {
    pub(crate) fn new(out: &'a mut BytesMut) -> Self {
        let start = out.len();
        out.put_bytes(0, HEADER_BYTES);
        Self { out, start, count: 0 }
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, message: &Message<'_>) {
        let header = MessageHeader {
            guid: message.guid.0,
            length: U32::new(message.data.len() as u32),
            crc: U32::new(message.crc),
            format: message.format.to_byte(),
        };
        self.out.extend_from_slice(header.as_bytes());
        self.out.extend_from_slice(message.data);
        self.count += 1;
    }

    pub(crate) fn count(&self) -> u64 {
        self.count.into()
    }

    /// Completes the record, or takes it back if it is empty. Only a batch bound for the disk needs a checksum.
    pub(crate) fn finish(self, stamp: Stamp, is_journaled: bool) -> Option<Batch<'a>> {
        if self.count == 0 {
            self.out.truncate(self.start);
            return None;
        }
        let bytes = &mut self.out[self.start..];
        let header = Header {
            kind: U32::new(PUT),
            length: U32::new(bytes.len() as u32),
            checksum: U32::ZERO,
            count: U16::new(self.count),
            producer: stamp.producer,
            queue: U64::new(stamp.queue.0),
            first: U64::new(stamp.first.0),
            epoch: U64::new(stamp.epoch.0),
            arrival: U64::new(stamp.arrival.0),
            remembered_ms: U32::new(stamp.remembered_ms),
        };
        bytes[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        if is_journaled {
            let checksum = tickspool_wire::crc32c(&bytes[CHECKED_FROM..]);
            bytes[CHECKED_FROM - 4..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
        }
        Batch::parse(bytes).ok()
    }
}
