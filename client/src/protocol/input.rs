//! Cuts the bytes from the broker into events.

use bytes::{Bytes, BytesMut};
use tickspool_wire::{EventHeader, FrameError, frame};

const BUFFER_BYTES: usize = 256 << 10;
const READ_BYTES_MIN: usize = 32 << 10;

#[derive(Debug, Default)]
pub(super) struct InputBuffer(BytesMut);

impl InputBuffer {
    /// The buffer, with room for a read. It grows only as bytes arrive.
    pub(super) fn for_reading(&mut self) -> &mut BytesMut {
        if self.0.capacity() - self.0.len() < READ_BYTES_MIN {
            self.0.reserve(BUFFER_BYTES.saturating_sub(self.0.len()).max(self.0.len()));
        }
        &mut self.0
    }

    /// Takes the next event, if all of it has arrived.
    pub(super) fn next_event(&mut self) -> Result<Option<(EventHeader, Bytes)>, FrameError> {
        let Some(header) = frame(&self.0)? else { return Ok(None) };
        let event = self.0.split_to(header.length).freeze();
        if header.length > 16 * BUFFER_BYTES {
            // With a new buffer here, the large one is freed together with its message.
            self.0 = BytesMut::from(&self.0[..]);
        }
        Ok(Some((header, event)))
    }
}
