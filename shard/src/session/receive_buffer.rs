//! The bytes that have come from a client and are not yet parsed.

use bytes::{Buf, Bytes, BytesMut};
use tickspool_wire::{EventHeader, FrameError, frame};

/// Reads start small, so that an idle connection costs little, and double while they come back full.
const READ_BYTES_MIN: usize = 4 << 10;
const READ_BYTES_MAX: usize = 256 << 10;

pub(super) struct ReceiveBuffer {
    bytes: BytesMut,
    read_bytes: usize,
}

impl ReceiveBuffer {
    pub(super) fn new() -> Self {
        Self { bytes: BytesMut::new(), read_bytes: READ_BYTES_MIN }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Where to read into, and how much. The buffer grows with the bytes that arrive, whatever a header announces.
    pub(super) fn space(&mut self) -> (&mut BytesMut, usize) {
        if self.bytes.capacity() - self.bytes.len() < self.read_bytes {
            self.bytes.reserve(self.read_bytes * 2);
        }
        (&mut self.bytes, self.read_bytes)
    }

    pub(super) fn received(&mut self, count: usize) {
        if count == self.read_bytes {
            self.read_bytes = READ_BYTES_MAX.min(self.read_bytes * 2);
        }
    }

    /// Whether [`take_event`](Self::take_event) would give an event or an error.
    pub(super) fn has_event(&self) -> bool {
        !matches!(frame(&self.bytes), Ok(None))
    }

    /// The next event's header and body, once all of it has come.
    pub(super) fn take_event(&mut self) -> Result<Option<(EventHeader, Bytes)>, FrameError> {
        let Some(header) = frame(&self.bytes)? else { return Ok(None) };
        self.bytes.advance(header.header_length);
        Ok(Some((header, self.bytes.split_to(header.length - header.header_length).freeze())))
    }

    pub(super) fn starts_like_tls(&self) -> bool {
        self.bytes.starts_with(&[tickspool_transport::tls::HANDSHAKE_BYTE, 3])
    }

    pub(super) fn release_memory(&mut self) {
        if self.bytes.is_empty() {
            *self = Self { bytes: BytesMut::new(), read_bytes: READ_BYTES_MIN.max(self.read_bytes / 2) };
        }
    }
}
