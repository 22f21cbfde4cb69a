//! The records inside a log entry: each is one decision of the leader.
//!
//! `docs/format.md` gives their layouts.

pub(crate) mod batch;
pub(crate) mod codec;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use rangemap::RangeSet;
use tickspool_wire::Progress;

use self::batch::{Batch, PUT};
use self::codec::{Decoder, Encode, Malformed, framed};
use crate::catalog::CatalogRecord;
use crate::domain::Domain;
pub(crate) use crate::id::QueueAddress;
use crate::id::{DomainId, OwnerId, QueueId, Sequence};
use crate::key_slot::KeySlots;

/// The version of the records that this build writes, which each entry states.
pub const RECORD_VERSION: u8 = 2;

/// The most ranges in one record, so that no record outgrows an entry.
pub(crate) const RANGES_MAX: usize = 4096;

/// An app's position in its domain's list, as that list stands at this point in the log.
pub(crate) type AppSlot = u16;

// Kind 1 is a batch: see `batch::PUT`.
const CONFIRM: u32 = 2;
const ATTEMPT: u32 = 3;
const EXPIRE: u32 = 4;
const SETTINGS: u32 = 5;
const CREATE: u32 = 6;
const RETIRE: u32 = 7;
const DEAD_LETTER: u32 = 8;
const LETTER_SENT: u32 = 9;
const LETTER_RECEIVED: u32 = 10;
const CATALOG_DEFINE: u32 = 11;
const CATALOG_ASSIGN: u32 = 12;
const CATALOG_RELEASE: u32 = 13;
const HISTORY_ROOM: u32 = 14;
const KEEP: u32 = 15;
const PROGRESS: u32 = 16;
const CATALOG_SET: u32 = 17;
const REDRIVE_BEGUN: u32 = 18;
const REDRIVE_ENDED: u32 = 19;
const REDRIVE_RECEIVED: u32 = 20;
const TRIM: u32 = 21;
const DROP_VALUES: u32 = 22;
const KEY_OWNER: u32 = 30;

/// A record as it is read from an entry.
pub(crate) enum Record<'a> {
    Put(Batch<'a>),
    /// A change to the messages of one queue.
    Change(QueueId, Change<Vec<Range<Sequence>>>),
    /// A change to the set of domains and queues.
    Structure(Structure),
}

/// A change to the messages of one queue. An in-memory queue applies these without logging them.
#[derive(Debug, PartialEq)]
pub(crate) enum Change<Ranges> {
    /// The app is done with these messages.
    Confirm(AppSlot, Ranges),
    /// A delivery of each of these messages to the app has failed.
    Attempt(AppSlot, Ranges),
    /// Every message below this sequence has expired.
    Expire(Sequence),
    /// No message below this sequence is retained any longer.
    Trim(Sequence),
    /// Every last value is dropped.
    DropValues,
    /// The app gives up on a message, which moves to the queue's outbox.
    DeadLetter { app: AppSlot, sequence: Sequence, number: u64, failure: Failure },
    /// The oldest letter in the outbox has reached its destination.
    LetterSent,
    /// The queue has taken the letters of `source` up to this number.
    LetterReceived { source: QueueAddress, number: u64 },
    /// Some of the queue's dead letters are on their way back to their origin.
    RedriveBegun(Box<Redrive>),
    /// The origin has answered. The letters that it took are confirmed by the records before this one.
    RedriveEnded,
    /// The queue has taken the letters of this redrive from `source`, except those with the `refused` sequences there.
    RedriveReceived { source: QueueAddress, number: u64, refused: Ranges },
    /// These key slots of the app belong to this consumer from here on.
    KeyOwner(AppSlot, OwnerId, Box<KeySlots>),
    /// The queue is never to be collected for being idle.
    Keep,
    /// A named producer has come this far.
    Progress { producer: u64, progress: Progress },
}

/// Dead letters that are being returned to one app of the queue where they failed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Redrive {
    /// Rises with each redrive from the queue that holds the letters.
    pub(crate) number: u64,
    pub(crate) origin: QueueAddress,
    pub(crate) origin_uri: String,
    pub(crate) app: String,
    pub(crate) letters: RangeSet<Sequence>,
}

impl Redrive {
    pub(crate) fn encode(&self, out: &mut BytesMut) {
        out.put_u64_le(self.number);
        out.put_address(self.origin);
        out.put_text(&self.origin_uri);
        out.put_text(&self.app);
        self.letters.iter().for_each(|range| out.put_range(range));
    }

    pub(crate) fn decode(from: &mut Decoder<'_>) -> Result<Box<Self>, Malformed> {
        let (number, origin, origin_uri, app) = (from.u64()?, from.address()?, from.text()?, from.text()?);
        Ok(Box::new(Self {
            number,
            origin,
            origin_uri,
            app,
            letters: from.until_end(Decoder::range)?.into_iter().collect(),
        }))
    }
}

/// A change that the leader has just decided on, whose ranges it still owns.
pub(crate) type NewChange<'a> = Change<&'a [Range<Sequence>]>;

/// A change to the set of domains and queues.
#[derive(Debug, PartialEq)]
pub(crate) enum Structure {
    /// This partition's queues follow these settings from here on.
    Settings(Arc<Domain>),
    Create {
        queue: QueueId,
        domain: DomainId,
        name: String,
    },
    /// The queue is deleted, and its id may never be used again.
    Retire(QueueId),
    /// The memory that the domain's deduplication history may take on this partition.
    HistoryRoom {
        domain: DomainId,
        bytes: u64,
    },
    Catalog(CatalogRecord),
}

/// How a delivery failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The consumer's connection ended without a close.
    ConsumerLost = 1,
    /// The consumer rejected the message.
    Rejected = 2,
    /// The consumer held the message for longer than the domain allows.
    TimedOut = 3,
    /// The message had to be rewritten for its consumer, and its data would not allow that.
    Undeliverable = 4,
}

impl Failure {
    /// The word for it in a dead letter's properties.
    pub fn name(self) -> &'static str {
        match self {
            Self::ConsumerLost => "consumer-lost",
            Self::Rejected => "rejected",
            Self::TimedOut => "confirm-timeout",
            Self::Undeliverable => "undeliverable",
        }
    }

    pub(crate) fn decode(from: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let code = from.u8()?;
        let all = [Self::ConsumerLost, Self::Rejected, Self::TimedOut, Self::Undeliverable];
        all.into_iter().find(|&failure| failure as u8 == code).ok_or(Malformed("an unknown kind of failure"))
    }
}

impl<Ranges: AsRef<[Range<Sequence>]>> Change<Ranges> {
    pub(crate) fn encode(&self, queue: QueueId, out: &mut BytesMut) {
        let kind = match self {
            Self::Confirm(..) => CONFIRM,
            Self::Attempt(..) => ATTEMPT,
            Self::Expire(_) => EXPIRE,
            Self::Trim(_) => TRIM,
            Self::DropValues => DROP_VALUES,
            Self::DeadLetter { .. } => DEAD_LETTER,
            Self::LetterSent => LETTER_SENT,
            Self::LetterReceived { .. } => LETTER_RECEIVED,
            Self::RedriveBegun(_) => REDRIVE_BEGUN,
            Self::RedriveEnded => REDRIVE_ENDED,
            Self::RedriveReceived { .. } => REDRIVE_RECEIVED,
            Self::KeyOwner(..) => KEY_OWNER,
            Self::Keep => KEEP,
            Self::Progress { .. } => PROGRESS,
        };
        framed(out, kind, |out| {
            out.put_u64_le(queue.0);
            match self {
                Self::Confirm(app, ranges) | Self::Attempt(app, ranges) => {
                    out.put_u16_le(*app);
                    ranges.as_ref().iter().for_each(|range| out.put_range(range));
                }
                Self::Expire(below) | Self::Trim(below) => out.put_u64_le(below.0),
                Self::DeadLetter { app, sequence, number, failure } => {
                    out.put_u16_le(*app);
                    out.put_u64_le(sequence.0);
                    out.put_u64_le(*number);
                    out.put_u8(*failure as u8);
                }
                Self::LetterSent | Self::RedriveEnded | Self::Keep | Self::DropValues => {}
                Self::RedriveBegun(redrive) => redrive.encode(out),
                Self::KeyOwner(app, owner, slots) => {
                    out.put_u16_le(*app);
                    out.put_u64_le(owner.0);
                    slots.encode(out);
                }
                Self::RedriveReceived { source, number, refused } => {
                    out.put_address(*source);
                    out.put_u64_le(*number);
                    refused.as_ref().iter().for_each(|range| out.put_range(range));
                }
                Self::Progress { producer, progress } => {
                    [*producer, progress.number, progress.digest].into_iter().for_each(|field| out.put_u64_le(field));
                }
                Self::LetterReceived { source, number } => {
                    out.put_address(*source);
                    out.put_u64_le(*number);
                }
            }
        });
    }
}

impl Structure {
    pub(crate) fn encode(&self, out: &mut BytesMut) {
        match self {
            Self::Settings(domain) => framed(out, SETTINGS, |out| out.put_domain(domain)),
            Self::Create { queue, domain, name } => framed(out, CREATE, |out| {
                out.put_u64_le(queue.0);
                out.put_u32_le(domain.0);
                out.put_text(name);
            }),
            Self::Retire(queue) => framed(out, RETIRE, |out| out.put_u64_le(queue.0)),
            Self::HistoryRoom { domain, bytes } => framed(out, HISTORY_ROOM, |out| {
                out.put_u32_le(domain.0);
                out.put_u64_le(*bytes);
            }),
            Self::Catalog(record) => record.encode(out),
        }
    }
}

impl CatalogRecord {
    pub(crate) fn encode(&self, out: &mut BytesMut) {
        match self {
            Self::Define(domain) => framed(out, CATALOG_DEFINE, |out| out.put_domain(domain)),
            Self::Assign { domain, name, address } => framed(out, CATALOG_ASSIGN, |out| {
                out.put_u32_le(domain.0);
                out.put_text(name);
                out.put_address(*address);
            }),
            Self::Release { domain, name } => framed(out, CATALOG_RELEASE, |out| {
                out.put_u32_le(domain.0);
                out.put_text(name);
            }),
            Self::Set(setting) => framed(out, CATALOG_SET, |out| out.put_json(setting)),
        }
    }
}

/// Each record of `entry`, with the bytes of the entry that it covers.
pub(crate) fn records(entry: &[u8]) -> impl Iterator<Item = Result<(Range<usize>, Record<'_>), Malformed>> {
    codec::frames(entry).map(|frame| {
        let (span, kind, body) = frame?;
        let record = if kind == PUT { Record::Put(Batch::parse(&entry[span.clone()])?) } else { decode(kind, body)? };
        Ok((span, record))
    })
}

/// The batches of an entry that is known to be well formed.
pub(crate) fn batches(entry: &[u8]) -> impl Iterator<Item = (Range<usize>, Batch<'_>)> {
    let puts = codec::frames(entry).flatten().filter(|&(_, kind, _)| kind == PUT);
    puts.filter_map(|(span, ..)| Some((span.clone(), Batch::parse(&entry[span]).ok()?)))
}

fn decode(kind: u32, mut from: Decoder<'_>) -> Result<Record<'static>, Malformed> {
    let structure = match kind {
        SETTINGS => Structure::Settings(from.domain()?),
        CREATE => Structure::Create { queue: QueueId(from.u64()?), domain: DomainId(from.u32()?), name: from.text()? },
        RETIRE => Structure::Retire(QueueId(from.u64()?)),
        HISTORY_ROOM => Structure::HistoryRoom { domain: DomainId(from.u32()?), bytes: from.u64()? },
        CATALOG_DEFINE => Structure::Catalog(CatalogRecord::Define(from.domain()?)),
        CATALOG_ASSIGN => {
            let (domain, name) = (DomainId(from.u32()?), from.text()?);
            Structure::Catalog(CatalogRecord::Assign { domain, name, address: from.address()? })
        }
        CATALOG_RELEASE => {
            Structure::Catalog(CatalogRecord::Release { domain: DomainId(from.u32()?), name: from.text()? })
        }
        CATALOG_SET => Structure::Catalog(CatalogRecord::Set(from.json()?)),
        _ => return Ok(Record::Change(QueueId(from.u64()?), decode_change(kind, from)?)),
    };
    Ok(Record::Structure(structure))
}

fn decode_change(kind: u32, mut from: Decoder<'_>) -> Result<Change<Vec<Range<Sequence>>>, Malformed> {
    Ok(match kind {
        CONFIRM => Change::Confirm(from.u16()?, from.until_end(Decoder::range)?),
        ATTEMPT => Change::Attempt(from.u16()?, from.until_end(Decoder::range)?),
        EXPIRE => Change::Expire(Sequence(from.u64()?)),
        DEAD_LETTER => Change::DeadLetter {
            app: from.u16()?,
            sequence: Sequence(from.u64()?),
            number: from.u64()?,
            failure: Failure::decode(&mut from)?,
        },
        LETTER_SENT => Change::LetterSent,
        LETTER_RECEIVED => Change::LetterReceived { source: from.address()?, number: from.u64()? },
        REDRIVE_BEGUN => Change::RedriveBegun(Redrive::decode(&mut from)?),
        REDRIVE_ENDED => Change::RedriveEnded,
        REDRIVE_RECEIVED => Change::RedriveReceived {
            source: from.address()?,
            number: from.u64()?,
            refused: from.until_end(Decoder::range)?,
        },
        KEY_OWNER => Change::KeyOwner(from.u16()?, OwnerId(from.u64()?), KeySlots::from_bytes(from.array()?).into()),
        KEEP => Change::Keep,
        TRIM => Change::Trim(Sequence(from.u64()?)),
        DROP_VALUES => Change::DropValues,
        PROGRESS => {
            Change::Progress { producer: from.u64()?, progress: Progress { number: from.u64()?, digest: from.u64()? } }
        }
        _ => return Err(Malformed("a record of an unknown kind")),
    })
}
