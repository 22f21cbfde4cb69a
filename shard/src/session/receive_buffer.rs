//! The bytes that have come from a client and are not yet parsed.

use bytes::{Buf, Bytes, BytesMut};
use tickspool_wire::{EventHeader, EventType, FrameError, PutIter, frame};

/// Reads start small, so that an idle connection costs little, and double while they come back full.
const READ_BYTES_MIN: usize = 4 << 10;
const READ_BYTES_MAX: usize = 256 << 10;
/// Moving a PUT event of this size takes less time than the batch that it would otherwise become.
const JOINED_EVENT_BYTES_MAX: usize = 16 << 10;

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

    /// The next event's header and body, once all of it has come. The bodies of small PUT events that have come
    /// together are given as one.
    pub(super) fn take_event(&mut self) -> Result<Option<(EventHeader, Bytes)>, FrameError> {
        let Some(header) = frame(&self.bytes)? else { return Ok(None) };
        let (body_end, events_end) = self.join_puts(header);
        self.bytes.advance(header.header_length);
        let body = self.bytes.split_to(body_end - header.header_length).freeze();
        self.bytes.advance(events_end - body_end);
        Ok(Some((header, body)))
    }

    /// Moves the bodies of the small PUT events that follow `first` up to its own. Returns where the joined body ends,
    /// and where the last event that it has taken ended.
    ///
    /// A client that sends each message at once makes an event of each. Without this a broker that has fallen behind
    /// would still pay for a batch each time, on every replica, and so could not catch up.
    fn join_puts(&mut self, first: EventHeader) -> (usize, usize) {
        let is_small_put = |it: &EventHeader| it.event_type == EventType::Put && it.length <= JOINED_EVENT_BYTES_MAX;
        let (mut last_body, mut events_end) = (first.header_length..first.length, first.length);
        while is_small_put(&first)
            && last_body.end < READ_BYTES_MAX
            && let Some(next) = frame(&self.bytes[events_end..]).ok().flatten().filter(is_small_put)
            // A message whose length overruns its event must not swallow the next one's bytes.
            && PutIter::new(&self.bytes[last_body.clone()]).all(|put| put.is_ok())
        {
            let body = events_end + next.header_length..events_end + next.length;
            self.bytes.copy_within(body.clone(), last_body.end);
            (last_body, events_end) = (last_body.end..last_body.end + body.len(), body.end);
        }
        (last_body.end, events_end)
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

#[cfg(test)]
mod tests {
    use tickspool_wire::{EventWriter, Format, Guid, Put};

    use super::*;

    fn put_event(data: &[u8]) -> Vec<u8> {
        let mut writer = EventWriter::new();
        writer.put(&Put::new(1, Guid([1; 16]), Format::PLAIN, data));
        writer.take().into()
    }

    /// The lengths of the messages in each event that is taken. 0 stands for one that is malformed.
    fn take_all(bytes: &[u8]) -> (Vec<Vec<usize>>, usize) {
        let mut buffer = ReceiveBuffer::new();
        buffer.space().0.extend_from_slice(bytes);
        let lengths = |body: Bytes| PutIter::new(&body).map(|put| put.map_or(0, |put| put.data.len())).collect();
        let events = std::iter::from_fn(|| buffer.take_event().unwrap()).map(|(_, body)| lengths(body)).collect();
        (events, buffer.len())
    }

    #[test]
    fn small_put_events_are_joined_up_to_any_other_event() {
        let mut heartbeat = EventWriter::new();
        heartbeat.heartbeat_response();
        let large = JOINED_EVENT_BYTES_MAX;
        let mut events = [1, 2, 3, 4, large, 5, 6, 7].map(|length| put_event(&vec![9; length])).to_vec();
        events.insert(3, heartbeat.take().into());
        events[8].truncate(20);
        let expected = vec![vec![1, 2, 3], vec![], vec![4], vec![large], vec![5, 6]];
        assert_eq!(take_all(&events.concat()), (expected, 20));
    }

    #[test]
    fn a_message_that_overruns_its_event_stays_malformed() {
        let mut events = [1, 2, 3].map(|length| put_event(&vec![9; length]));
        // The low byte of the message's length in words.
        events[1][11] += 1;
        assert_eq!(take_all(&events.concat()), (vec![vec![1, 0], vec![3]], 0));
    }
}
