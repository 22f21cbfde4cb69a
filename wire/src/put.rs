//! PUT: a message on its way from a producer.
//!
//! ```text
//! 0        12                       28        32          34      36         44      52       60
//! | prefix | GUID or correlation id | CRC-32C | schema id | flags | producer | after | number | digest |
//! ```
//!
//! The flags belong to the RESUME extension, and one of them says whether the fields from byte 36 are there.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub use crate::control::Progress;
use crate::message::{Prefix, check_crc, check_data, next_message, read_header, schema_id};
use crate::{DATA_BYTES_MAX, Features, Format, FrameError, Guid, MessageError, crc32c};

const FLAG_ACK_REQUESTED: u8 = 1;
const RESUME_NUMBERED: u16 = 1;
const RESUME_STEP: u16 = 2;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct PutLayout {
    prefix: Prefix,
    guid: Guid,
    crc: U32,
    schema_id: U16,
    resume_flags: U16,
}

pub(crate) type StepLayout = [U64; 4];

const _: () = assert!(size_of::<PutLayout>() == 36);

/// What makes a post conditional, with the RESUME extension.
///
/// The queue stores the message only if the producer's digest there is `after`, and the producer's progress then
/// becomes `reaches`. So a post is never stored behind one that was refused, nor by two runs of one producer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Step {
    /// A hash of the producer's name.
    pub producer: u64,
    /// The digest that the producer expects to have reached, or 0 if it has posted nothing to the queue.
    pub after: u64,
    /// The producer's progress once this message is stored.
    pub reaches: Progress,
}

impl Step {
    #[inline(always)]
    pub(crate) fn layout(&self) -> StepLayout {
        [self.producer, self.after, self.reaches.number, self.reaches.digest].map(U64::new)
    }

    fn read(header: &[u8]) -> Option<Self> {
        let (layout, _) = StepLayout::read_from_prefix(header.get(size_of::<PutLayout>()..)?).ok()?;
        let [producer, after, number, digest] = layout.map(U64::get);
        Some(Self { producer, after, reaches: Progress { number, digest } })
    }
}

/// One message of a PUT event. Trust `format` and `data` only after [`validate`](Self::validate).
#[derive(Debug, Clone, Copy)]
pub struct Put<'a> {
    /// The client's number for the queue.
    pub queue_id: u32,
    /// The message's identity, if the client's identity says that it makes GUIDs.
    pub guid: Guid,
    /// Bytes 1 to 3 of `guid`: what a client that makes no GUIDs wants back in the ACK, or 0 for no ACK.
    /// Writing ignores it.
    pub correlation_id: u32,
    /// Whether the producer wants an ACK on success too.
    pub ack_requested: bool,
    /// Whether `guid` is made from a producer's name and a number, whatever client id the connection has announced.
    /// It means something only with RESUME.
    pub is_numbered: bool,
    /// The condition on which the message is stored. It means something only with RESUME.
    pub step: Option<Step>,
    /// The producer's CRC-32C of `data`.
    pub crc: u32,
    /// How to read `data`.
    pub format: Format,
    /// The application data, without padding.
    pub data: &'a [u8],
    /// The whole message, which [`PutIter`] can read again. Empty unless it came from there.
    pub raw: &'a [u8],
    fault: Option<MessageError>,
}

impl<'a> Put<'a> {
    /// A message to write, with its CRC computed and an ACK requested.
    #[inline(always)]
    pub fn new(queue_id: u32, guid: Guid, format: Format, data: &'a [u8]) -> Self {
        let (correlation_id, crc) = (correlation_id(guid), crc32c(data));
        Self {
            queue_id,
            guid,
            correlation_id,
            ack_requested: true,
            is_numbered: false,
            step: None,
            crc,
            format,
            data,
            raw: &[],
            fault: None,
        }
    }

    /// Checks the layout, size, CRC, compression type and properties, without allocating.
    ///
    /// Nothing is expanded, so corrupt compressed data passes, as do properties that
    /// [are compressed](Format::hides_properties). [`Transcoder::expand`](crate::Transcoder::expand) checks those.
    #[inline]
    pub fn validate(&self) -> Result<(), MessageError> {
        self.validate_from(&Features::ALL)
    }

    /// Does what [`validate`](Self::validate) does, and checks that a client with these features may send the message.
    #[inline(always)]
    pub fn validate_from(&self, client: &Features) -> Result<(), MessageError> {
        if let Some(fault) = self.fault {
            return Err(fault);
        }
        if self.data.len() > DATA_BYTES_MAX {
            return Err(MessageError::TooLarge(self.data.len()));
        }
        check_crc(self.crc, self.data)?;
        let has_decimal = check_data(self.format, self.data)?;
        if has_decimal && !client.decimal { Err(MessageError::DecimalNotNegotiated) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn header_len(&self) -> usize {
        size_of::<PutLayout>() + self.step.map_or(0, |_| size_of::<StepLayout>())
    }

    #[inline(always)]
    pub(crate) fn layout(&self) -> PutLayout {
        let numbered = if self.is_numbered { RESUME_NUMBERED } else { 0 };
        let flags = if self.ack_requested { FLAG_ACK_REQUESTED } else { 0 };
        PutLayout {
            prefix: Prefix::new(flags, self.format, self.queue_id, self.header_len(), 0, self.data.len()),
            guid: self.guid,
            crc: U32::new(self.crc),
            schema_id: U16::new(schema_id(self.format)),
            resume_flags: U16::new(numbered | self.step.map_or(0, |_| RESUME_STEP)),
        }
    }
}

#[inline]
fn correlation_id(Guid([_, a, b, c, ..]): Guid) -> u32 {
    u32::from_be_bytes([0, a, b, c])
}

/// The messages of a PUT event. An `Err` means that the next one cannot be found, and ends the iteration.
#[derive(Debug, Clone)]
pub struct PutIter<'a> {
    rest: &'a [u8],
}

impl<'a> PutIter<'a> {
    /// Reads an event's body, or any run of whole messages cut from one.
    #[inline(always)]
    pub fn new(body: &'a [u8]) -> Self {
        Self { rest: body }
    }

    /// The bytes not yet read.
    #[inline]
    pub fn remaining(&self) -> &'a [u8] {
        self.rest
    }
}

impl<'a> Iterator for PutIter<'a> {
    type Item = Result<Put<'a>, FrameError>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        Some(next_message(&mut self.rest)?.map(|(raw, parts)| {
            let header: PutLayout = read_header(parts.header);
            let format = header.prefix.format(header.schema_id.get());
            let has_step = header.resume_flags.get() & RESUME_STEP != 0 && parts.fault.is_none();
            Put {
                queue_id: header.prefix.queue_id.get(),
                guid: header.guid,
                correlation_id: correlation_id(header.guid),
                ack_requested: header.prefix.flags() & FLAG_ACK_REQUESTED != 0,
                is_numbered: header.resume_flags.get() & RESUME_NUMBERED != 0,
                step: if has_step { Step::read(parts.header) } else { None },
                crc: header.crc.get(),
                format: format.unwrap_or_default(),
                data: parts.data,
                raw,
                fault: parts.fault.or(format.err()),
            }
        }))
    }
}
