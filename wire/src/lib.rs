//! The BlazingMQ client protocol, as Tickspool speaks it: bytes to views and back.
//!
//! This crate keeps no connection state, does no I/O and reads no clock. No input makes it panic.
//!
//! - To read, cut the stream into events with [`frame`], then hand each body to [`PutIter`], [`PushIter`],
//!   [`AckIter`], [`ConfirmIter`], [`ReceiptIter`], [`MarkIter`] or a type in [`control`]. Messages borrow from the event.
//! - To write, append to an [`EventWriter`].
//! - A message's *application data* is an optional [`Properties`] area and then the payload. Its [`Format`] says how
//!   to read it, and a [`Transcoder`] rewrites it for a client or broker that cannot.
//!
//! ```
//! use tickspool_wire::{EventWriter, Guid, Put, PutIter, Format, frame};
//!
//! let mut writer = EventWriter::new();
//! writer.put(&Put::new(7, Guid::from_parts(0, 1, *b"client"), Format::PLAIN, b"hello"));
//! let bytes = writer.take();
//!
//! let event = frame(&bytes)?.expect("a whole event");
//! for put in PutIter::new(event.body(&bytes)) {
//!     let put = put?;
//!     put.validate()?;
//!     assert_eq!((put.queue_id, put.data), (7, &b"hello"[..]));
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Items that are hidden from this documentation serve Tickspool's own crates, and may change in any release.

#![forbid(unsafe_code)]

pub mod admin;
mod cause;
mod checksum;
mod compression;
pub mod control;
mod decimal;
mod event;
mod features;
mod feed;
mod format;
mod guid;
mod message;
mod printable;
mod properties;
mod push;
mod put;
mod receipt;
mod records;
mod transcoder;
mod uri;
mod writer;

pub use cause::{AckCause, AckStatus};
pub use compression::ExpandError;
pub use event::{Encoding, EventHeader, EventType, FrameError, frame};
pub use features::Features;
pub use feed::{
    DELETE_PROPERTY, FeedFlags, FeedRequest, LEFT_PROPERTY, Mark, MarkIter, MarkKind, SNAPSHOT_PROPERTY, Start, Until,
};
pub use format::{Compression, DATA_BYTES_MAX, Format, PropertyStyle};
pub use guid::Guid;
pub use message::MessageError;
pub use properties::{Properties, PropertyError, PropertyIter, Value, write_properties};
pub use push::{Push, PushHeader, PushIter, Stamp, SubscriptionIds};
pub use put::{Progress, Put, PutIter, Step};
pub use receipt::{ConfirmOutcome, Receipt, ReceiptIter};
pub use records::{Ack, AckIter, Confirm, ConfirmIter, Position};
pub use rust_decimal::Decimal;
pub use transcoder::Transcoder;
pub use uri::{Uri, UriError, UriErrorKind};
pub use writer::EventWriter;
// Only Tickspool's own crates need these.
#[doc(hidden)]
pub use {
    checksum::{crc32c, crc32c_append, crc32c_combine},
    compression::{Compressor, Decompressor},
    decimal::{DecimalText, exact_decimal, parse_decimal},
    event::{CONTROL_EVENT_BYTES_MAX, DATA_EVENT_BYTES_MAX, padding},
    printable::printable,
    properties::{PROPERTIES_MAX, turn_decimals_into_strings},
    uri::{is_valid_app_id, is_valid_domain},
    writer::BATCH_BYTES_MAX,
};
