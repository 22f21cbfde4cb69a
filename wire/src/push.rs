//! PUSH: a message on its way to a consumer.
//!
//! ```text
//! 0        12     28          30         31         32      40         48        56     60
//! | prefix | GUID | schema id | attempts |   feed   | epoch | sequence | arrival | lost | CRC-32C |
//! ```
//!
//! `attempts` and bytes 32 to 60 belong to the SEQUENCE extension, `feed` to FEED, and the CRC to CHECKSUM.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::message::{Prefix, check_crc, check_data, next_message, read_header, schema_id};
use crate::{FeedFlags, Format, FrameError, Guid, MessageError, Position};

const FLAG_OUT_OF_ORDER: u8 = 4;
const OPTION_IDS: u32 = 1;
const OPTION_INFOS: u32 = 3;
const OPTION_PACKED: u32 = 1 << 25;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct PushLayout {
    prefix: Prefix,
    guid: Guid,
    schema_id: U16,
    attempts: u8,
    feed: u8,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct StampLayout {
    epoch: U64,
    sequence: U64,
    arrival_ns: U64,
    lost: U32,
}

/// An option of type 1 with a single subscription id: the one form that every SDK reads.
pub(crate) type OptionLayout = [U32; 2];

const _: () = assert!(size_of::<PushLayout>() == 32 && size_of::<StampLayout>() == 28);

/// What the SEQUENCE extension adds to a PUSH.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stamp {
    /// Changes whenever the queue's sequence numbers could recur.
    pub epoch: u64,
    /// The message's number in its queue, from 1.
    pub sequence: u64,
    /// When the broker took the message, in nanoseconds since the Unix epoch.
    pub arrival_ns: u64,
    /// Broadcast messages dropped for this listener since its previous PUSH.
    pub lost: u32,
    /// Earlier attempts at delivery that failed.
    pub attempts: u8,
    /// With the FEED extension, why the message is pushed.
    pub feed: FeedFlags,
}

impl Stamp {
    /// What a CONFIRM or REJECT of this message names.
    #[inline]
    pub fn position(&self) -> Position {
        Position { epoch: self.epoch, sequence: self.sequence }
    }

    #[inline(always)]
    pub(crate) fn layout(&self) -> StampLayout {
        StampLayout {
            epoch: U64::new(self.epoch),
            sequence: U64::new(self.sequence),
            arrival_ns: U64::new(self.arrival_ns),
            lost: U32::new(self.lost),
        }
    }
}

/// All of a PUSH to write but its data.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PushHeader {
    /// The client's number for the queue.
    pub queue_id: u32,
    /// The subscription that the message matched.
    pub subscription_id: u32,
    /// The message's identity.
    pub guid: Guid,
    /// How to read the data.
    pub format: Format,
    /// Set for a redelivery, or a message that had been set aside.
    pub out_of_order: bool,
    /// Only for a client that listed SEQUENCE.
    pub stamp: Option<Stamp>,
    /// The CRC-32C of the data, only for a client that listed CHECKSUM. It is written only together with a stamp.
    pub crc: Option<u32>,
}

impl PushHeader {
    /// Bytes before the data.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        let extensions = self.stamp.map_or(0, |_| size_of::<StampLayout>() + self.crc.map_or(0, |_| size_of::<U32>()));
        size_of::<PushLayout>() + extensions + size_of::<OptionLayout>()
    }

    #[inline(always)]
    pub(crate) fn layout(&self, data_len: usize) -> (PushLayout, OptionLayout) {
        let flags = if self.out_of_order { FLAG_OUT_OF_ORDER } else { 0 };
        let options = size_of::<OptionLayout>();
        let layout = PushLayout {
            prefix: Prefix::new(flags, self.format, self.queue_id, self.len() - options, options, data_len),
            guid: self.guid,
            schema_id: U16::new(schema_id(self.format)),
            attempts: self.stamp.map_or(0, |stamp| stamp.attempts),
            feed: self.stamp.map_or(0, |stamp| stamp.feed.to_byte()),
        };
        (layout, [U32::new(OPTION_IDS << 26 | 2), U32::new(self.subscription_id)])
    }
}

/// One message of a PUSH event. Trust `format` and `data` only after [`validate`](Self::validate).
#[derive(Debug, Clone)]
pub struct Push<'a> {
    /// The client's number for the queue.
    pub queue_id: u32,
    /// The subscriptions that each get a copy. There is at least one.
    pub subscription_ids: SubscriptionIds<'a>,
    /// The message's identity.
    pub guid: Guid,
    /// How to read `data`.
    pub format: Format,
    /// Set for a redelivery, or a message that had been set aside.
    pub out_of_order: bool,
    /// Present if the header is long enough. It means something only if SEQUENCE was negotiated.
    pub stamp: Option<Stamp>,
    /// The CRC-32C of `data`, present if the header is long enough, as it is with CHECKSUM.
    pub crc: Option<u32>,
    /// The application data, without padding.
    pub data: &'a [u8],
    /// The whole message.
    pub raw: &'a [u8],
    fault: Option<MessageError>,
}

impl Push<'_> {
    /// Checks the layout, any CRC, the compression type and properties, without allocating or expanding anything.
    #[inline(always)]
    pub fn validate(&self) -> Result<(), MessageError> {
        self.fault.map_or(Ok(()), Err)?;
        self.crc.map_or(Ok(()), |crc| check_crc(crc, self.data))?;
        check_data(self.format, self.data).map(drop)
    }
}

/// The subscription ids of a [`Push`].
#[derive(Debug, Clone)]
pub struct SubscriptionIds<'a> {
    items: &'a [u8],
    item_bytes: usize,
}

impl<'a> SubscriptionIds<'a> {
    /// No option, and the packed one, both stand for id 0.
    const DEFAULT: Self = Self { items: &[0; 4], item_bytes: 4 };

    #[inline(always)]
    fn find(mut options: &'a [u8]) -> Option<Self> {
        while let Some(word) = options.first_chunk() {
            let word = u32::from_be_bytes(*word);
            let words = if word & OPTION_PACKED == 0 { word as usize & 0x1f_ffff } else { 1 };
            let items = options.get(4..words * 4)?;
            options = &options[words * 4..];
            let item_bytes = match word >> 26 {
                OPTION_IDS => 4,
                OPTION_INFOS => (word as usize >> 21 & 0xf).max(1) * 4,
                _ => continue,
            };
            if !items.is_empty() {
                return Some(Self { items, item_bytes });
            }
        }
        Some(Self::DEFAULT)
    }
}

impl Iterator for SubscriptionIds<'_> {
    type Item = u32;

    #[inline(always)]
    fn next(&mut self) -> Option<u32> {
        let id = u32::from_be_bytes(*self.items.first_chunk()?);
        self.items = self.items.get(self.item_bytes..).unwrap_or_default();
        Some(id)
    }
}

/// The messages of a PUSH event. An `Err` means that the next one cannot be found, and ends the iteration.
#[derive(Debug, Clone)]
pub struct PushIter<'a> {
    rest: &'a [u8],
}

impl<'a> PushIter<'a> {
    /// Reads an event's body, or any run of whole messages cut from one.
    #[inline]
    pub fn new(body: &'a [u8]) -> Self {
        Self { rest: body }
    }

    /// The bytes not yet read.
    #[inline]
    pub fn remaining(&self) -> &'a [u8] {
        self.rest
    }
}

impl<'a> Iterator for PushIter<'a> {
    type Item = Result<Push<'a>, FrameError>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        Some(next_message(&mut self.rest)?.map(|(raw, parts)| {
            let header: PushLayout = read_header(parts.header);
            let format = header.prefix.format(header.schema_id.get());
            let ids = SubscriptionIds::find(parts.options);
            let extension = parts.header.get(size_of::<PushLayout>()..).filter(|_| parts.fault.is_none());
            let extension = extension.and_then(|bytes| StampLayout::ref_from_prefix(bytes).ok());
            let stamp = extension.map(|(stamp, _)| Stamp {
                epoch: stamp.epoch.get(),
                sequence: stamp.sequence.get(),
                arrival_ns: stamp.arrival_ns.get(),
                lost: stamp.lost.get(),
                attempts: header.attempts,
                feed: FeedFlags::from_byte(header.feed),
            });
            Push {
                queue_id: header.prefix.queue_id.get(),
                fault: parts.fault.or(format.err()).or(ids.is_none().then_some(MessageError::Layout)),
                subscription_ids: ids.unwrap_or(SubscriptionIds::DEFAULT),
                guid: header.guid,
                format: format.unwrap_or_default(),
                out_of_order: header.prefix.flags() & FLAG_OUT_OF_ORDER != 0,
                stamp,
                crc: extension.and_then(|(_, rest)| rest.first_chunk()).copied().map(u32::from_be_bytes),
                data: parts.data,
                raw,
            }
        }))
    }
}
