//! A socket that sends any bytes and reads whole events.

use std::io::{ErrorKind, Read, Write};

use bytes::{Bytes, BytesMut};
use tickspool_transport::{Address, BlockingStream, Security};
use tickspool_wire::{EventHeader, frame};

use crate::programs::scratch_root;
use crate::{Authority, PATIENCE};

/// One event, as it was sent.
#[derive(Clone, Debug)]
pub struct Event {
    /// What its first bytes say.
    pub header: EventHeader,
    /// All of it.
    pub bytes: Bytes,
}

impl Event {
    /// Splits off the event at the front of `buffer`, if all of it is there.
    pub fn take(buffer: &mut BytesMut) -> Option<Self> {
        let header = frame(buffer).expect("a well-framed event")?;
        Some(Self { header, bytes: buffer.split_to(header.length).freeze() })
    }

    /// What follows its header.
    pub fn body(&self) -> &[u8] {
        self.header.body(&self.bytes)
    }
}

/// A connection to a broker, over TCP, TLS or shared memory.
#[derive(Debug)]
pub struct Connection {
    stream: BlockingStream,
    input: BytesMut,
}

impl Connection {
    /// Connects, and says nothing yet.
    pub fn open(address: impl ToString) -> Self {
        let address = address.to_string().parse().unwrap();
        let ca_file = matches!(address, Address::Tls(_)).then(|| {
            let mut file = tempfile::NamedTempFile::new_in(scratch_root()).unwrap();
            file.write_all(Authority::trusted().pem().as_bytes()).unwrap();
            file
        });
        let security = Security { ca_file: ca_file.as_ref().map(|file| file.path().into()), ..Security::default() };
        let stream = BlockingStream::connect(&address, &security, PATIENCE).unwrap();
        Self { stream, input: BytesMut::new() }
    }

    /// Sends bytes. If the broker has closed the connection, the next read says so.
    #[track_caller]
    pub fn send(&mut self, bytes: &[u8]) {
        if let Err(error) = self.stream.write_all(bytes) {
            let is_closed = matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset);
            assert!(is_closed, "the broker takes no more bytes: {error}");
        }
    }

    /// The next event, or `None` once the broker has closed the connection.
    #[track_caller]
    pub fn receive(&mut self) -> Option<Event> {
        let mut chunk = [0; 16 << 10];
        loop {
            if let Some(event) = Event::take(&mut self.input) {
                return Some(event);
            }
            match self.stream.read(&mut chunk) {
                Ok(0) => return None,
                Ok(count) => self.input.extend_from_slice(&chunk[..count]),
                Err(error) if error.kind() == ErrorKind::ConnectionReset => return None,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => panic!("gave up waiting for the broker's next event: {error}"),
            }
        }
    }

    /// Reads and answers nothing until the broker closes the connection.
    #[track_caller]
    pub fn wait_for_close(&mut self) {
        crate::wait_until("the broker to close the connection", || self.receive().is_none());
    }

    /// Ends the outgoing stream.
    pub fn finish(&mut self) {
        // It fails if the broker got there first.
        let _ = self.stream.finish();
    }

    /// Ends the stream with no goodbye, as a dying process does, and waits until the broker has noticed.
    #[track_caller]
    pub fn cut(mut self) {
        self.finish();
        while self.receive().is_some() {}
    }
}
