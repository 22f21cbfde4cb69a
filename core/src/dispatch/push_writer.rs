//! Writes one client's PUSH events, in a form that the client can read.
//!
//! These are the only bytes of the client protocol that this crate writes. Writing them here reads each message once,
//! while routing has it in the cache, and lets broadcast listeners share one buffer.

use bytes::Bytes;
use tickspool_wire::{
    Compression, EventWriter, Features, FeedFlags, LEFT_PROPERTY, Mark, MessageError, PushHeader, SNAPSHOT_PROPERTY,
    Stamp, Transcoder, Value, crc32c,
};

use crate::id::Sequence;
use crate::record::batch::Message;

/// From this size, a message's bytes are sent from where they lie. Below it, copying costs less than a longer write.
const SHARED_BYTES_MIN: usize = 32 << 10;

/// One message on its way to one subscription.
#[derive(Clone, Copy)]
pub(super) struct Push<'a> {
    pub(super) message: Message<'a>,
    /// The batch that `message` borrows from, if that can be shared.
    pub(super) batch: Option<&'a Bytes>,
    pub(super) subscription: u32,
    pub(super) stamp: Stamp,
    pub(super) is_out_of_order: bool,
    pub(super) exposes_sequence: bool,
    /// If sequences are exposed, the nearest older message that the app has yet to confirm. From it a consumer can tell
    /// whether a gap in the numbers will be filled later.
    pub(super) previous: Option<Sequence>,
}

/// What has become of a message's data.
pub(super) enum Written {
    Copied,
    /// The events end with the message's header. Send them, then the data, then this padding.
    HeaderOnly(&'static [u8]),
}

pub(super) struct PushWriter {
    features: Features,
    events: EventWriter,
}

impl PushWriter {
    pub(super) fn new(features: Features) -> Self {
        Self { features, events: EventWriter::new() }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.events.len()
    }

    pub(super) fn take(&mut self) -> Bytes {
        self.events.take()
    }

    /// # Errors
    /// The message had to be rewritten for this client, and its data is corrupt. Nothing is written.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        handle: u32,
        push: &Push<'_>,
        transcoder: &mut Transcoder,
    ) -> Result<Written, MessageError> {
        let Message { guid, format, crc, data } = push.message;
        let header = PushHeader {
            queue_id: handle,
            subscription_id: push.subscription,
            guid,
            format,
            out_of_order: push.is_out_of_order,
            stamp: self.features.sequence.then_some(push.stamp),
            crc: self.features.checksum.then_some(crc),
        };
        if push.exposes_sequence || self.label(push).is_some() || !format.is_readable_by(&self.features) {
            self.rewrite(header, *push, transcoder)?;
        } else if data.len() < SHARED_BYTES_MIN || push.batch.is_none() {
            self.copy(&header, data);
        } else {
            return Ok(Written::HeaderOnly(self.events.push_header(&{ header }, data.len())));
        }
        Ok(Written::Copied)
    }

    pub(super) fn mark(&mut self, mark: &Mark) {
        self.events.mark(mark);
    }

    /// The property that stands in for the feed's flags, for a client that does not know those.
    #[inline]
    fn label(&self, push: &Push<'_>) -> Option<&'static str> {
        match push.stamp.feed {
            _ if self.features.feed => None,
            FeedFlags { is_snapshot: true, .. } => Some(SNAPSHOT_PROPERTY),
            FeedFlags { has_left, .. } => has_left.then_some(LEFT_PROPERTY),
        }
    }

    #[inline(always)]
    fn copy(&mut self, header: &PushHeader, data: &[u8]) {
        // The official SDKs drop the rest of an event after a payload that will not expand, so each gets its own event.
        let stands_alone = header.format.compression != Compression::None && header.stamp.is_none();
        if stands_alone {
            self.events.end_event();
        }
        self.events.push(header, data);
        if stands_alone {
            self.events.end_event();
        }
    }

    /// It takes copies, since a reference would make the usual path keep its own in memory.
    #[cold]
    #[inline(never)]
    fn rewrite(&mut self, header: PushHeader, push: Push<'_>, transcoder: &mut Transcoder) -> Result<(), MessageError> {
        let (Message { format, crc, data, .. }, features) = (push.message, self.features);
        // The new CRC vouches for the data from here on, so the producer's must hold up to here.
        let actual = header.crc.map_or(crc, |_| crc32c(data));
        if actual != crc {
            return Err(MessageError::Crc { stated: crc, actual });
        }
        let rewritten = |format, data: &[u8]| PushHeader { format, crc: header.crc.map(|_| crc32c(data)), ..header };
        let label = self.label(&push);
        let added = [
            ("tickspool.epoch", Value::Int64(push.stamp.epoch as i64)),
            ("tickspool.sequence", Value::Int64(push.stamp.sequence as i64)),
            ("tickspool.arrival", Value::Int64(push.stamp.arrival_ns as i64)),
            ("tickspool.previous", Value::Int64(push.previous.map_or(0, |previous| previous.0 as i64))),
            (label.unwrap_or_default(), Value::Bool(true)),
        ];
        let added = &added[if push.exposes_sequence { 0 } else { 4 }..4 + usize::from(label.is_some())];
        // A message with no room for more properties is better delivered without them than not at all.
        if let Ok((format, data)) = transcoder.rewrite(format, data, &features, added) {
            self.copy(&rewritten(format, data), data);
            return Ok(());
        }
        let (format, data) = transcoder.rewrite(format, data, &features, &[])?;
        self.copy(&rewritten(format, data), data);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tickspool_wire::{Format, Guid, PushIter, frame};

    use super::*;

    #[inline(always)]
    fn write(data: &[u8], crc: u32, exposes_sequence: bool) -> (Result<Written, MessageError>, Bytes) {
        let message = Message { guid: Guid([1; 16]), format: Format::PLAIN, crc, data };
        let stamp = Stamp { epoch: 2, sequence: 9, arrival_ns: 3, ..Stamp::default() };
        let (batch, previous) = (Some(&Bytes::new()), None);
        let push = Push { message, batch, subscription: 5, stamp, is_out_of_order: false, exposes_sequence, previous };
        let mut writer = PushWriter::new(Features::ALL);
        (writer.write(7, &push, &mut Transcoder::new()), writer.take())
    }

    #[test]
    fn a_small_message_is_copied_and_a_large_one_is_not() {
        let (_, events) = write(b"small", crc32c(b"small"), false);
        let push = PushIter::new(frame(&events).unwrap().unwrap().body(&events)).next().unwrap().unwrap();
        assert_eq!((push.queue_id, push.data), (7, &b"small"[..]));
        let (written, events) = write(&[0; SHARED_BYTES_MIN], 0, false);
        assert!(matches!(written, Ok(Written::HeaderOnly(_))) && events.len() < 200);
    }

    #[test]
    fn corrupt_data_is_never_given_a_new_checksum() {
        let (written, events) = write(b"data", crc32c(b"other"), true);
        assert!(matches!(written, Err(MessageError::Crc { .. })) && events.is_empty());
    }
}
