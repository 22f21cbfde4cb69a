//! A message received, and what else a reader can be given in its place.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use tickspool_wire::{DELETE_PROPERTY, Format, Stamp};

use crate::{FeedEvent, Guid, Position, Properties, Queue, Value};

/// The next thing for a reader of a feed, to which the order of messages and events matters.
#[derive(Debug, Clone)]
pub enum Update {
    /// A message.
    Message(Message),
    /// An event of this queue, which comes after every message that was taken before it.
    Event(Queue, FeedEvent),
}

/// A message received, already expanded if it was compressed.
///
/// It is a slice of a receive buffer of about 256 KiB, which it keeps alive. To hold a few messages for long, copy
/// their payloads and keep their [`Delivery`].
#[derive(Debug, Clone)]
pub struct Message {
    pub(crate) data: Bytes,
    pub(crate) payload_start: u32,
    pub(crate) format: Format,
    pub(crate) queue: Queue,
    pub(crate) guid: Guid,
    pub(crate) subscription: u16,
    pub(crate) out_of_order: bool,
    /// All zeros without the SEQUENCE extension, but for `lost`.
    pub(crate) stamp: Stamp,
}

impl Message {
    /// The bytes that were posted.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.data[self.payload_start as usize..]
    }

    /// The payload, without a copy.
    #[inline]
    pub fn into_payload(mut self) -> Bytes {
        bytes::Buf::advance(&mut self.data, self.payload_start as usize);
        self.data
    }

    /// The properties, read in place.
    #[inline]
    pub fn properties(&self) -> Properties<'_> {
        // They were checked on arrival.
        Properties::parse(&self.data, self.format.style).unwrap_or_default()
    }

    /// The queue that it came from.
    #[inline]
    pub fn queue(&self) -> Queue {
        self.queue
    }

    /// Its identity, which a redelivery repeats.
    #[inline]
    pub fn guid(&self) -> Guid {
        self.guid
    }

    /// Which subscription it matched, counted from 0 in the list that was in force when the broker sent it.
    #[inline]
    pub fn subscription(&self) -> usize {
        self.subscription.into()
    }

    /// Whether it is a redelivery, or had been set aside because no subscription matched.
    #[inline]
    pub fn is_out_of_order(&self) -> bool {
        self.out_of_order
    }

    /// Its epoch and sequence number. Only a Tickspool broker gives them.
    #[inline]
    pub fn position(&self) -> Option<Position> {
        self.stamp().map(Stamp::position)
    }

    /// When it reached the broker, by the broker's clock. Only a Tickspool broker reports it.
    #[inline]
    pub fn arrival(&self) -> Option<SystemTime> {
        self.stamp().map(|stamp| SystemTime::UNIX_EPOCH + Duration::from_nanos(stamp.arrival_ns))
    }

    /// How many earlier deliveries failed. Only a Tickspool broker reports it.
    #[inline]
    pub fn failed_attempts(&self) -> Option<u32> {
        self.stamp().map(|stamp| stamp.attempts.into())
    }

    /// How many messages this listener or replaying reader is known to have missed just before this one.
    #[inline]
    pub fn lost(&self) -> u64 {
        self.stamp.lost.into()
    }

    /// Whether it is a last value, between [`FeedEvent::SnapshotBegin`] and [`FeedEvent::SnapshotEnd`].
    #[inline]
    pub fn is_snapshot(&self) -> bool {
        self.stamp.feed.is_snapshot
    }

    /// Whether it may stand for older messages of its key, which a [conflating](crate::QueueOptions::conflate) reader
    /// was spared. Such a message may come ahead of older ones of other keys.
    #[inline]
    pub fn is_conflated(&self) -> bool {
        self.stamp.feed.is_conflated
    }

    /// Whether it [deletes](crate::Post::delete) its key.
    #[inline]
    pub fn is_delete(&self) -> bool {
        self.properties().get(DELETE_PROPERTY) == Some(Value::Bool(true))
    }

    /// Whether it took its key out of the reader's filter. It does not match, and comes only so that the reader can
    /// drop the value that it has for the key.
    #[inline]
    pub fn has_left_filter(&self) -> bool {
        self.stamp.feed.has_left
    }

    /// All that is needed to confirm or reject it later.
    #[inline]
    pub fn delivery(&self) -> Delivery {
        Delivery::new(self.queue, self.guid, self.position())
    }

    #[inline]
    fn stamp(&self) -> Option<&Stamp> {
        (self.stamp.sequence != 0).then_some(&self.stamp)
    }
}

/// Names a message to confirm or reject, without keeping its bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Delivery {
    queue: Queue,
    guid: Guid,
    /// Sequence 0 stands for none.
    position: Position,
}

impl Delivery {
    /// Names a message from your own records, such as one that an earlier process received.
    #[inline]
    pub fn new(queue: Queue, guid: Guid, position: Option<Position>) -> Self {
        Self { queue, guid, position: position.unwrap_or_default() }
    }

    /// The queue.
    #[inline]
    pub fn queue(&self) -> Queue {
        self.queue
    }

    /// The message's identity.
    #[inline]
    pub fn guid(&self) -> Guid {
        self.guid
    }

    /// The message's epoch and sequence number, if the broker gave them.
    #[inline]
    pub fn position(&self) -> Option<Position> {
        (self.position.sequence != 0).then_some(self.position)
    }
}

impl From<&Message> for Delivery {
    #[inline]
    fn from(message: &Message) -> Self {
        message.delivery()
    }
}
