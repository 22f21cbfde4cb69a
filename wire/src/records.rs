//! The fixed-size records of ACK, CONFIRM and REJECT events.
//!
//! ```text
//! batch            | header words (4 bits) | record words (4) | flags (8) | reserved (16) | records ...
//! ACK              | status (8 bits) | correlation id (24) | GUID | queue id |       and perhaps a cause
//! CONFIRM, REJECT  | queue id | GUID | sub id |       and with SEQUENCE:  | epoch u64 | sequence u64 |
//! ```

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{AckCause, AckStatus, FrameError, Guid};

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct RecordLayout {
    first: U32,
    guid: Guid,
    last: U32,
}

pub(crate) type PositionLayout = [U64; 2];

/// The flag of a CONFIRM batch that asks for receipts.
pub(crate) const WANTS_RECEIPT: u8 = 1;

const _: () = assert!(size_of::<RecordLayout>() == 24);

/// One record of an ACK event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ack {
    /// The result.
    pub status: AckStatus,
    /// The PUT's 24-bit correlation id; 0 for a client that makes GUIDs.
    pub correlation_id: u32,
    /// The message's identity.
    pub guid: Guid,
    /// The client's number for the queue.
    pub queue_id: u32,
    /// Why the message was not stored. Only for a client that listed CAUSE.
    pub cause: Option<AckCause>,
}

impl Ack {
    #[inline]
    pub(crate) fn layout(&self) -> RecordLayout {
        let first = (self.status as u32) << 24 | self.correlation_id & 0xff_ffff;
        RecordLayout { first: U32::new(first), guid: self.guid, last: U32::new(self.queue_id) }
    }
}

/// A message's place in its queue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Position {
    /// Changes whenever the queue's sequence numbers could recur.
    pub epoch: u64,
    /// The message's number in its queue, from 1.
    pub sequence: u64,
}

impl Position {
    #[inline]
    pub(crate) fn layout(&self) -> PositionLayout {
        [U64::new(self.epoch), U64::new(self.sequence)]
    }
}

/// One record of a CONFIRM or REJECT event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Confirm {
    /// The client's number for the queue.
    pub queue_id: u32,
    /// The message's identity.
    pub guid: Guid,
    /// The client's number for the app, as given in its open. Not the subscription id.
    pub sub_id: u32,
    /// The SEQUENCE extension. A record with sequence 0 reads as `None`.
    pub position: Option<Position>,
}

impl Confirm {
    #[inline]
    pub(crate) fn layout(&self) -> RecordLayout {
        RecordLayout { first: U32::new(self.queue_id), guid: self.guid, last: U32::new(self.sub_id) }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Records<'a> {
    flags: u8,
    rest: &'a [u8],
    record_bytes: usize,
}

impl<'a> Records<'a> {
    #[inline]
    pub(crate) fn new<Layout>(body: &'a [u8]) -> Result<Self, FrameError> {
        let sizes = usize::from(body.first().copied().unwrap_or(0));
        let (header_bytes, record_bytes) = ((sizes >> 4) * 4, (sizes & 0xf) * 4);
        match body.get(header_bytes..) {
            Some(rest) if header_bytes > 0 && record_bytes >= size_of::<Layout>() && rest.len() % record_bytes == 0 => {
                Ok(Self { flags: body[1], rest, record_bytes })
            }
            _ => Err(FrameError::BadBatch { length: body.len() }),
        }
    }

    /// The next record's standard fields, and whatever follows them.
    #[inline(always)]
    pub(crate) fn next<Layout: FromBytes + KnownLayout + Immutable>(&mut self) -> Option<(&'a Layout, &'a [u8])> {
        Layout::ref_from_prefix(self.rest.split_off(..self.record_bytes)?).ok()
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        let count = self.rest.len() / self.record_bytes;
        (count, Some(count))
    }
}

/// The records of an ACK event.
#[derive(Debug, Clone)]
pub struct AckIter<'a>(Records<'a>);

impl<'a> AckIter<'a> {
    /// Reads an event's body.
    #[inline]
    pub fn new(body: &'a [u8]) -> Result<Self, FrameError> {
        Records::new::<RecordLayout>(body).map(Self)
    }
}

impl Iterator for AckIter<'_> {
    type Item = Ack;

    #[inline(always)]
    fn next(&mut self) -> Option<Ack> {
        let (record, extension) = self.0.next::<RecordLayout>()?;
        let status = match record.first.get() >> 24 & 0xf {
            0 => AckStatus::Success,
            1 => AckStatus::LimitMessages,
            2 => AckStatus::LimitBytes,
            6 => AckStatus::StorageFailure,
            7 => AckStatus::NotReady,
            _ => AckStatus::Unknown,
        };
        Some(Ack {
            status,
            correlation_id: record.first.get() & 0xff_ffff,
            guid: record.guid,
            queue_id: record.last.get(),
            cause: AckCause::read(extension),
        })
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl ExactSizeIterator for AckIter<'_> {}

/// The records of a CONFIRM or REJECT event.
#[derive(Debug, Clone)]
pub struct ConfirmIter<'a>(Records<'a>);

impl<'a> ConfirmIter<'a> {
    /// Reads an event's body.
    #[inline]
    pub fn new(body: &'a [u8]) -> Result<Self, FrameError> {
        Records::new::<RecordLayout>(body).map(Self)
    }

    /// Whether the batch asks for receipts, which means something only with the RECEIPT extension.
    #[inline]
    pub fn wants_receipt(&self) -> bool {
        self.0.flags & WANTS_RECEIPT != 0
    }
}

impl Iterator for ConfirmIter<'_> {
    type Item = Confirm;

    #[inline(always)]
    fn next(&mut self) -> Option<Confirm> {
        let (record, extension) = self.0.next::<RecordLayout>()?;
        let position = PositionLayout::ref_from_prefix(extension)
            .ok()
            .map(|([epoch, sequence], _)| Position { epoch: epoch.get(), sequence: sequence.get() })
            .filter(|position| position.sequence != 0);
        Some(Confirm { queue_id: record.first.get(), guid: record.guid, sub_id: record.last.get(), position })
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl ExactSizeIterator for ConfirmIter<'_> {}
