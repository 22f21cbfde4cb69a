//! Writes events, batching consecutive records of one type.

use bytes::{Buf, Bytes, BytesMut};
use zerocopy::IntoBytes;

use crate::cause::CauseLayout;
use crate::control::Message;
use crate::event::EVENT_HEADER_BYTES;
use crate::records::{PositionLayout, RecordLayout, WANTS_RECEIPT};
use crate::{Ack, Confirm, DATA_EVENT_BYTES_MAX, Encoding, EventType, Mark, PushHeader, Put, Receipt, padding};

/// Records share an event up to this size. A larger message gets an event of its own.
pub const BATCH_BYTES_MAX: usize = 1 << 20;

const RECORD_BYTES: usize = size_of::<RecordLayout>();

/// A buffer of outgoing events. Consecutive records of one type share an event.
///
/// It allocates nothing until first used, and it has no limit: the owner watches [`len`](Self::len).
#[derive(Debug, Default)]
pub struct EventWriter {
    buffer: BytesMut,
    /// The event that can still grow. Its length is filled in when it ends.
    open: Option<Batch>,
    open_start: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Batch {
    event_type: EventType,
    /// 0 for PUT and PUSH, whose messages state their own size.
    record_words: u8,
    flags: u8,
}

impl Batch {
    #[inline]
    fn of(event_type: EventType, record_bytes: usize) -> Self {
        Self { event_type, record_words: (record_bytes / 4) as u8, flags: 0 }
    }
}

impl EventWriter {
    /// An empty writer.
    pub fn new() -> Self {
        Self::default()
    }

    /// The bytes held, those of the open event included.
    #[inline]
    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Whether there is nothing to send.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// The bytes that can be appended without allocating.
    #[inline]
    pub fn spare(&self) -> usize {
        self.buffer.capacity() - self.buffer.len()
    }

    /// Makes room for `additional` bytes, reusing the buffer if all that was taken from it has been dropped.
    #[inline]
    pub fn reserve(&mut self, additional: usize) {
        self.buffer.reserve(additional);
    }

    /// Appends a PUT.
    ///
    /// # Panics
    /// If the data could not fit any event.
    #[inline(always)]
    pub fn put(&mut self, put: &Put<'_>) {
        self.make_room(Batch::of(EventType::Put, 0), put.header_len() + put.data.len() + 4);
        self.buffer.extend_from_slice(put.layout().as_bytes());
        if let Some(step) = &put.step {
            self.buffer.extend_from_slice(step.layout().as_bytes());
        }
        self.padded(put.data);
    }

    /// Appends a PUSH.
    ///
    /// # Panics
    /// If the data could not fit any event.
    #[inline(always)]
    pub fn push(&mut self, header: &PushHeader, data: &[u8]) {
        self.make_room(Batch::of(EventType::Push, 0), header.len() + data.len() + 4);
        self.push_front(header, data.len());
        self.padded(data);
    }

    /// Appends the front of an event of one PUSH, whose data is not copied, and returns its padding.
    ///
    /// Next, [`take`](Self::take) the buffer. Send that, then `data_len` bytes of data, then the padding.
    ///
    /// # Panics
    /// If the data could not fit any event.
    #[must_use = "the padding must follow the data"]
    pub fn push_header(&mut self, header: &PushHeader, data_len: usize) -> &'static [u8] {
        let padding = padding(data_len);
        let length = EVENT_HEADER_BYTES + header.len() + data_len + padding.len();
        let start = self.begin(EventType::Push, Encoding::Ber);
        self.push_front(header, data_len);
        self.set_length(start, length);
        padding
    }

    /// Appends an ACK.
    #[inline(always)]
    pub fn ack(&mut self, ack: &Ack) {
        let record_bytes = RECORD_BYTES + ack.cause.map_or(0, |_| size_of::<CauseLayout>());
        self.make_room(Batch::of(EventType::Ack, record_bytes), record_bytes);
        self.buffer.extend_from_slice(ack.layout().as_bytes());
        if let Some(cause) = ack.cause {
            self.buffer.extend_from_slice(cause.layout().as_bytes());
        }
    }

    /// Appends a CONFIRM.
    #[inline(always)]
    pub fn confirm(&mut self, confirm: &Confirm) {
        self.settle(EventType::Confirm, 0, confirm);
    }

    /// Appends a CONFIRM that asks for a [`Receipt`]. Only one with a position gets that.
    #[inline]
    pub fn confirm_for_receipt(&mut self, confirm: &Confirm) {
        self.settle(EventType::Confirm, WANTS_RECEIPT, confirm);
    }

    /// Appends a RECEIPT.
    pub fn receipt(&mut self, receipt: &Receipt) {
        let layout = receipt.layout();
        self.make_room(Batch::of(EventType::Receipt, size_of_val(&layout)), size_of_val(&layout));
        self.buffer.extend_from_slice(layout.as_bytes());
    }

    /// Appends a MARK.
    pub fn mark(&mut self, mark: &Mark) {
        let layout = mark.layout();
        self.make_room(Batch::of(EventType::Mark, size_of_val(&layout)), size_of_val(&layout));
        self.buffer.extend_from_slice(layout.as_bytes());
    }

    /// Appends a REJECT.
    #[inline]
    pub fn reject(&mut self, reject: &Confirm) {
        self.settle(EventType::Reject, 0, reject);
    }

    /// Appends a negotiation, authentication or control message, as an event of its own.
    pub fn control<M: Message>(&mut self, message: &M, encoding: Encoding) {
        let start = self.begin(M::EVENT_TYPE, encoding);
        self.padded(&message.encode(encoding));
        self.set_length(start, self.buffer.len() - start);
    }

    /// Appends a heartbeat request. The Java SDK stops reading for ever when it gets one.
    pub fn heartbeat_request(&mut self) {
        self.begin(EventType::HeartbeatRequest, Encoding::Ber);
    }

    /// Appends a heartbeat.
    pub fn heartbeat_response(&mut self) {
        self.begin(EventType::HeartbeatResponse, Encoding::Ber);
    }

    /// Appends the notice that this node has no leader for one of the client's queues.
    pub fn no_leader(&mut self) {
        self.begin(EventType::NoLeader, Encoding::Ber);
    }

    /// Closes the open event, if there is one, so that the next record starts another.
    #[inline]
    pub fn end_event(&mut self) {
        if self.open.take().is_some() {
            self.set_length(self.open_start, self.buffer.len() - self.open_start);
        }
    }

    /// Closes the open event and splits off everything written. The spare capacity stays.
    #[inline]
    pub fn take(&mut self) -> Bytes {
        self.end_event();
        self.buffer.split().freeze()
    }

    /// Closes the open event and lends everything written. Follow with [`advance`](Self::advance).
    #[inline]
    pub fn finished(&mut self) -> &[u8] {
        self.end_event();
        &self.buffer
    }

    /// Closes the open event and drops the first `count` bytes, which have been sent.
    ///
    /// # Panics
    /// If `count` is over [`len`](Self::len).
    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.end_event();
        self.buffer.advance(count);
    }

    #[inline(always)]
    fn settle(&mut self, event_type: EventType, flags: u8, record: &Confirm) {
        let record_bytes = RECORD_BYTES + record.position.map_or(0, |_| size_of::<PositionLayout>());
        self.make_room(Batch { flags, ..Batch::of(event_type, record_bytes) }, record_bytes);
        self.buffer.extend_from_slice(record.layout().as_bytes());
        if let Some(position) = record.position {
            self.buffer.extend_from_slice(position.layout().as_bytes());
        }
    }

    #[inline(always)]
    fn push_front(&mut self, header: &PushHeader, data_len: usize) {
        let (layout, option) = header.layout(data_len);
        self.buffer.extend_from_slice(layout.as_bytes());
        if let Some(stamp) = &header.stamp {
            self.buffer.extend_from_slice(stamp.layout().as_bytes());
            if let Some(crc) = header.crc {
                self.buffer.extend_from_slice(&crc.to_be_bytes());
            }
        }
        self.buffer.extend_from_slice(option.as_bytes());
    }

    #[inline(always)]
    fn padded(&mut self, content: &[u8]) {
        self.buffer.extend_from_slice(content);
        // A whole word, cut back, is one store; a copy of 1 to 4 bytes would be a call.
        let excess = content.len() % 4;
        self.buffer.extend_from_slice(&[4 - excess as u8; 4]);
        self.buffer.truncate(self.buffer.len() - excess);
    }

    /// Makes sure that an event of this kind is open and can take `bytes` more.
    #[inline(always)]
    fn make_room(&mut self, batch: Batch, bytes: usize) {
        if self.open != Some(batch) || self.buffer.len() - self.open_start + bytes > BATCH_BYTES_MAX {
            self.open_batch(batch, bytes);
        }
    }

    fn open_batch(&mut self, batch: Batch, bytes: usize) {
        // One reservation, or the padding after a huge message would double the buffer.
        self.buffer.reserve(EVENT_HEADER_BYTES + 4 + bytes);
        self.open_start = self.begin(batch.event_type, Encoding::Ber);
        self.open = Some(batch);
        if batch.record_words != 0 {
            self.buffer.extend_from_slice(&[0x10 | batch.record_words, batch.flags, 0, 0]);
        }
    }

    /// Appends an event header and returns where it starts.
    fn begin(&mut self, event_type: EventType, encoding: Encoding) -> usize {
        self.end_event();
        let start = self.buffer.len();
        self.buffer.extend_from_slice(&event_type.header(encoding));
        start
    }

    #[inline]
    fn set_length(&mut self, start: usize, length: usize) {
        assert!(length <= DATA_EVENT_BYTES_MAX, "an event of {length} bytes is over the limit");
        self.buffer[start..start + 4].copy_from_slice(&(length as u32).to_be_bytes());
    }
}
