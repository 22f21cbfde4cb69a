//! Cuts a byte stream into events.
//!
//! ```text
//! 0            4                5              6          7
//! | length u32 | 0x40 + type u8 | header words | encoding | reserved |
//! ```

/// The longest PUT, PUSH, ACK, CONFIRM, REJECT or RECEIPT event. SDKs build up to 66 MiB.
pub const DATA_EVENT_BYTES_MAX: usize = 67 << 20;
/// The longest event of any other type.
pub const CONTROL_EVENT_BYTES_MAX: usize = 1 << 20;

pub(crate) const EVENT_HEADER_BYTES: usize = 8;
const VERSION_BITS: u8 = 0x40;
const JSON_BITS: u8 = 0x20;

/// What an event holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventType {
    /// A negotiation message if it is the first in its direction, else a control message.
    Control,
    /// Messages from a producer.
    Put,
    /// Records of messages that a consumer has finished with.
    Confirm,
    /// Messages for a consumer.
    Push,
    /// Results of PUTs.
    Ack,
    /// Asks for a heartbeat.
    HeartbeatRequest,
    /// A heartbeat, which shows that its sender is alive.
    HeartbeatResponse,
    /// Records of messages that a consumer gives back.
    Reject,
    /// An authentication message.
    Authentication,
    /// Records of what became of confirms. A Tickspool extension.
    Receipt,
    /// The node has no leader for a queue that the client uses. A Tickspool extension, with no body.
    NoLeader,
    /// Records of what has happened to readers of feeds, in order with their PUSHes. A Tickspool extension.
    Mark,
    /// A type that is unassigned or passes between brokers only.
    Other(u8),
}

impl EventType {
    #[inline]
    fn from_code(code: u8) -> Self {
        match code {
            1 => Self::Control,
            2 => Self::Put,
            3 => Self::Confirm,
            4 => Self::Push,
            5 => Self::Ack,
            11 => Self::HeartbeatRequest,
            12 => Self::HeartbeatResponse,
            13 => Self::Reject,
            15 => Self::Authentication,
            48 => Self::Receipt,
            49 => Self::NoLeader,
            50 => Self::Mark,
            other => Self::Other(other),
        }
    }

    #[inline]
    fn code(self) -> u8 {
        match self {
            Self::Control => 1,
            Self::Put => 2,
            Self::Confirm => 3,
            Self::Push => 4,
            Self::Ack => 5,
            Self::HeartbeatRequest => 11,
            Self::HeartbeatResponse => 12,
            Self::Reject => 13,
            Self::Authentication => 15,
            Self::Receipt => 48,
            Self::NoLeader => 49,
            Self::Mark => 50,
            Self::Other(code) => code,
        }
    }

    #[inline]
    fn bytes_max(self) -> usize {
        match self {
            Self::Put | Self::Confirm | Self::Push | Self::Ack | Self::Reject | Self::Receipt => DATA_EVENT_BYTES_MAX,
            _ => CONTROL_EVENT_BYTES_MAX,
        }
    }

    /// The header of an event of this type with an empty body.
    #[inline]
    pub(crate) fn header(self, encoding: Encoding) -> [u8; EVENT_HEADER_BYTES] {
        let encoding = if encoding == Encoding::Json { JSON_BITS } else { 0 };
        [0, 0, 0, EVENT_HEADER_BYTES as u8, VERSION_BITS | self.code(), 2, encoding, 0]
    }
}

/// How a control or authentication event is written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Encoding {
    /// X.690 Basic Encoding Rules.
    #[default]
    Ber,
    /// JSON.
    Json,
}

/// The front of an event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EventHeader {
    /// What the event holds.
    pub event_type: EventType,
    /// Bytes in the whole event, this header included.
    pub length: usize,
    /// Bytes in this header; at most `length`.
    pub header_length: usize,
    /// Meaningful for control and authentication events only.
    pub encoding: Encoding,
}

impl EventHeader {
    /// Reads the header at the front of `bytes`, whether or not the body has arrived. `None` asks for more bytes.
    #[inline]
    pub fn peek(bytes: &[u8]) -> Result<Option<Self>, FrameError> {
        let Some(&[a, b, c, d, type_bits, header_words, encoding_bits, _]) = bytes.first_chunk() else {
            return Ok(None);
        };
        // The fragment bit is always clear, so a set one is simply over the limit.
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        let event_type = EventType::from_code(type_bits & 0x3f);
        let header_length = usize::from(header_words) * 4;
        if length > event_type.bytes_max() {
            return Err(FrameError::TooLong { length, limit: event_type.bytes_max() });
        }
        if header_length < EVENT_HEADER_BYTES || length < header_length {
            return Err(FrameError::BadLength { length, header_length });
        }
        let encoding = if encoding_bits & 0xe0 == JSON_BITS { Encoding::Json } else { Encoding::Ber };
        Ok(Some(Self { event_type, length, header_length, encoding }))
    }

    /// The body of this event within `bytes`, which [`frame`] was given.
    ///
    /// # Panics
    /// If `bytes` is shorter than the event.
    #[inline]
    pub fn body<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.header_length..self.length]
    }
}

/// The header of the event at the front of `bytes`, once the whole event is there. `None` asks for more bytes.
///
/// A bad length is reported as soon as the header has arrived.
#[inline]
pub fn frame(bytes: &[u8]) -> Result<Option<EventHeader>, FrameError> {
    Ok(EventHeader::peek(bytes)?.filter(|header| header.length <= bytes.len()))
}

/// Lengths that do not add up, so that what follows cannot be found.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// The event cannot hold its own header. Close the connection.
    #[error(
        "an event of {length} bytes has a header of {header_length}; does the other end speak the BlazingMQ protocol?"
    )]
    BadLength {
        /// The length announced.
        length: usize,
        /// The header length announced.
        header_length: usize,
    },
    /// The event is over the limit for its type. Close the connection.
    #[error(
        "an event of {length} bytes is over the limit of {limit}; does the other end speak the BlazingMQ protocol?"
    )]
    TooLong {
        /// The length announced.
        length: usize,
        /// The limit for this type of event.
        limit: usize,
    },
    /// A message is too short for a header, or runs past its event. The rest of that event is lost.
    #[error("a message announces {length} bytes where its event has {remaining} left")]
    BadMessageLength {
        /// The length announced.
        length: usize,
        /// The bytes left in the event.
        remaining: usize,
    },
    /// An ACK, CONFIRM, REJECT or RECEIPT event is not a whole number of records. That event is lost.
    #[error("a batch of {length} bytes is not a header and whole records")]
    BadBatch {
        /// The length of the event's body.
        length: usize,
    },
}

/// The 1 to 4 bytes that follow `length` bytes of content.
#[inline]
pub fn padding(length: usize) -> &'static [u8] {
    const PADDINGS: [&[u8]; 4] = [&[4; 4], &[3; 3], &[2; 2], &[1]];
    PADDINGS[length % 4]
}

/// Removes the padding, or gives `None` if the last byte cannot be padding.
#[inline]
pub(crate) fn unpad(bytes: &[u8]) -> Option<&[u8]> {
    let count @ 1..=4 = usize::from(*bytes.last()?) else { return None };
    bytes.get(..bytes.len().checked_sub(count)?)
}
