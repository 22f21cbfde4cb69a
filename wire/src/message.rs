//! What PUT and PUSH messages share: their outline, their first three words, and their faults.
//!
//! ```text
//! | header | options | application data | padding |
//!
//! 0  | flags (4 bits) | words in the whole message (28)                |
//! 4  | words of options (24)       | compression (3) | header words (5) |
//! 8  | queue id                                                        |
//! ```

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::checksum::crc32c;
use crate::event::unpad;
use crate::{Compression, DATA_BYTES_MAX, ExpandError, Format, FrameError, Properties, PropertyError, PropertyStyle};

const FLAG_PROPERTIES: u8 = 2;

/// A fault in one message. Its neighbours are unaffected.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MessageError {
    /// The header and options do not fit the message.
    #[error("the message's header and options do not fit its length")]
    Layout,
    /// The last byte is not a padding count.
    #[error("the message does not end in 1 to 4 bytes of padding")]
    Padding,
    /// There is no payload.
    #[error("the payload is empty; a message needs at least one byte")]
    Empty,
    /// The application data is over [`DATA_BYTES_MAX`].
    #[error("properties and payload take {0} bytes, over the limit of {DATA_BYTES_MAX}; split the message")]
    TooLarge(usize),
    /// The data changed after the producer summed it.
    #[error("the data has CRC-32C {actual:08x}, but its header says {stated:08x}")]
    Crc {
        /// The CRC in the header.
        stated: u32,
        /// The CRC of the data.
        actual: u32,
    },
    /// The compression type is unassigned.
    #[error("compression type {0} is unknown; use none, zlib or LZ4")]
    UnknownCompression(u8),
    /// LZ4 would hide old-style properties.
    #[error("LZ4 cannot be combined with old-style properties")]
    Lz4WithOldProperties,
    /// There is a schema id, yet no properties.
    #[error("the message has a schema id but no properties flag")]
    SchemaWithoutProperties,
    /// A property is marked as a decimal by a client that did not list the extension.
    #[error("a property is marked as a decimal, but the client did not list TICKSPOOL:DECIMAL")]
    DecimalNotNegotiated,
    /// The properties area is malformed.
    #[error(transparent)]
    Properties(#[from] PropertyError),
    /// The compressed data cannot be expanded.
    #[error(transparent)]
    Expand(#[from] ExpandError),
}

/// The first three words of a PUT or PUSH header.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct Prefix {
    flags_and_words: U32,
    layout: U32,
    pub(crate) queue_id: U32,
}

/// A message cut into its parts.
pub(crate) struct Parts<'a> {
    pub(crate) header: &'a [u8],
    pub(crate) options: &'a [u8],
    pub(crate) data: &'a [u8],
    pub(crate) fault: Option<MessageError>,
}

impl Prefix {
    #[inline]
    pub(crate) fn new(flags: u8, format: Format, queue_id: u32, header: usize, options: usize, data: usize) -> Self {
        let flags = flags | if format.style == PropertyStyle::None { 0 } else { FLAG_PROPERTIES };
        let words = (header + options + data) / 4 + 1;
        Self {
            flags_and_words: U32::new(u32::from(flags) << 28 | words as u32),
            layout: U32::new(((options / 4) << 8 | (format.compression as usize) << 5 | (header / 4)) as u32),
            queue_id: U32::new(queue_id),
        }
    }

    #[inline]
    pub(crate) fn flags(&self) -> u8 {
        (self.flags_and_words.get() >> 28) as u8
    }

    #[inline(always)]
    pub(crate) fn format(&self, schema_id: u16) -> Result<Format, MessageError> {
        let code = (self.layout.get() >> 5) as u8 & 7;
        let compression = Compression::from_code(code).ok_or(MessageError::UnknownCompression(code))?;
        let style = match (self.flags() & FLAG_PROPERTIES != 0, schema_id) {
            (false, 0) => PropertyStyle::None,
            (false, _) => return Err(MessageError::SchemaWithoutProperties),
            (true, 0) if compression == Compression::Lz4 => return Err(MessageError::Lz4WithOldProperties),
            (true, 0) => PropertyStyle::Old,
            (true, _) => PropertyStyle::New,
        };
        Ok(Format { style, compression })
    }
}

/// Wire id 1 means "new style, no schema". Any other id would have to be tracked for each consumer.
#[inline]
pub(crate) fn schema_id(format: Format) -> u16 {
    u16::from(format.style == PropertyStyle::New)
}

/// Takes the next message off the front of `rest`, which is left empty after an error.
#[inline(always)]
pub(crate) fn next_message<'a>(rest: &mut &'a [u8]) -> Option<Result<(&'a [u8], Parts<'a>), FrameError>> {
    if rest.is_empty() {
        return None;
    }
    let bytes = std::mem::take(rest);
    let length = bytes.first_chunk().map_or(0, |word| (u32::from_be_bytes(*word) & 0x0fff_ffff) as usize * 4);
    if let Some((raw, after)) = bytes.split_at_checked(length)
        && let Ok((prefix, _)) = Prefix::ref_from_prefix(raw)
    {
        *rest = after;
        return Some(Ok((raw, split(prefix, raw))));
    }
    Some(Err(FrameError::BadMessageLength { length, remaining: bytes.len() }))
}

#[inline(always)]
fn split<'a>(prefix: &Prefix, raw: &'a [u8]) -> Parts<'a> {
    let layout = prefix.layout.get() as usize;
    let (header_bytes, option_bytes) = ((layout & 0x1f) * 4, (layout >> 8) * 4);
    if header_bytes < size_of::<Prefix>() || header_bytes + option_bytes > raw.len() {
        // The header is passed on all the same, so that the NACK can name the message.
        return Parts { header: raw, options: &[], data: &[], fault: Some(MessageError::Layout) };
    }
    let (header, rest) = raw.split_at(header_bytes);
    let (options, padded) = rest.split_at(option_bytes);
    match unpad(padded) {
        Some(data) => Parts { header, options, data, fault: None },
        None => Parts { header, options, data: &[], fault: Some(MessageError::Padding) },
    }
}

/// Copies a header out. Fields beyond its stated size read as 0.
#[inline(always)]
pub(crate) fn read_header<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    #[cold]
    fn read_short<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
        let mut header = T::new_zeroed();
        header.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        header
    }
    T::read_from_prefix(bytes).map_or_else(|_| read_short(bytes), |(header, _)| header)
}

#[inline]
pub(crate) fn check_crc(stated: u32, data: &[u8]) -> Result<(), MessageError> {
    let actual = crc32c(data);
    if actual == stated { Ok(()) } else { Err(MessageError::Crc { stated, actual }) }
}

/// Checks that there is a payload, and the properties if they can be read without expanding anything. Returns whether
/// it saw a decimal.
#[inline(always)]
pub(crate) fn check_data(format: Format, data: &[u8]) -> Result<bool, MessageError> {
    let (mut payload, mut has_decimal) = (data, false);
    if format.style != PropertyStyle::None && !format.hides_properties() {
        let properties = Properties::parse(data, format.style)?;
        has_decimal = properties.check()?;
        payload = &data[properties.area_len()..];
    }
    if payload.is_empty() { Err(MessageError::Empty) } else { Ok(has_decimal) }
}
