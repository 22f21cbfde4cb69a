//! Peer messages over sockets whose other end has proved that it knows the cluster's secret.
//!
//! A resumable stream outlives a broken connection. Each end keeps what it has sent until the other says that it has
//! received it. A new connection starts with a greeting from each end, which says how much of the stream that end has,
//! and the rest is then sent again. So a frame that was altered on its way costs a short pause and nothing else.
//!
//! An end offers to resume only a stream on which it has received something. That proves that the other end has left
//! every earlier stream, so two ends that both offer to resume mean the same one.

#[cfg(test)]
mod tests;

use std::io::{self, IoSlice};

use bytes::{Buf, BytesMut};
use serde::{Deserialize, Serialize};

use super::frame::{self, Parsed};
use super::message::PeerMessage;
use crate::network::Network;

const READ_BYTES: usize = 256 << 10;
/// A buffer that has grown beyond this is freed once it has nearly emptied.
const BUFFER_BYTES_KEPT: usize = 4 << 20;
/// The other end is told of what has been received after this many bytes, so that it can let go of them.
const UNREPORTED_BYTES_MAX: u64 = 64 << 10;
/// A frame of this size can take a noticeable time to arrive. No status or heartbeat is as large.
const LARGE_FRAME_BYTES: usize = 4 << 10;
/// A greeting is no part of the stream, so it is checksummed with an offset that no other frame has.
const GREETING_OFFSET: u64 = u64::MAX;
/// A connection is closed after this many checks without a byte.
const SILENT_CHECKS_MAX: u8 = 6;
/// A stream whose connection broke is given up after this many checks without being resumed.
const INTERRUPTED_CHECKS_MAX: u8 = 2;

/// The first frame on each connection: how many bytes of the stream its sender has, if it can resume one.
type Greeting = Option<u64>;

/// Every later frame.
#[derive(Serialize, Deserialize)]
enum Frame<Message> {
    Message(Message),
    /// The sender has this many bytes of the stream. This also shows that the connection is alive.
    Received(u64),
    /// The sender is stopping, and will not resume.
    Goodbye,
}

/// What reading a stream yields.
pub(super) enum StreamEvent {
    /// A new stream has begun. If one was open, what was on its way over that one may be lost.
    Began {
        replaces_open: bool,
    },
    Message(PeerMessage),
    /// More of a large frame has come, and it is not whole yet.
    Arriving,
}

/// Why a connection has ended.
#[derive(Debug, thiserror::Error)]
pub(super) enum StreamError {
    #[error(transparent)]
    Broken(#[from] io::Error),
    #[error("bytes were altered on their way")]
    Altered,
    #[error("a bad message: {0}")]
    Undecodable(#[from] postcard::Error),
    #[error("the other end claims to have bytes that were never sent")]
    Inconsistent,
    #[error("nothing has come over it for 3 s")]
    Silent,
    #[error("it could not be resumed in time")]
    NotResumed,
    #[error("the other end is stopping")]
    Goodbye,
}

pub(super) struct Stream<Socket> {
    connection: Option<Connection<Socket>>,
    is_resumable: bool,
    /// Whether greetings have begun a stream that has not ended.
    is_open: bool,
    /// The frames that the other end may lack. The first `written` bytes have gone to the present connection.
    output: BytesMut,
    written: usize,
    /// Where `output` starts in the stream.
    output_offset: u64,
    has_output_grown: bool,
    /// How much of the other end's stream has been taken, and how much of that it has been told of.
    received: u64,
    reported: u64,
    interrupted_checks: u8,
}

struct Connection<Socket> {
    socket: Socket,
    token: u64,
    input: BytesMut,
    unsent_greeting: BytesMut,
    awaits_greeting: bool,
    is_readable: bool,
    is_writable: bool,
    has_hung_up: bool,
    silent_checks: u8,
}

impl<Socket> Stream<Socket> {
    pub(super) fn new(is_resumable: bool) -> Self {
        Self {
            connection: None,
            is_resumable,
            is_open: false,
            output: BytesMut::new(),
            written: 0,
            output_offset: 0,
            has_output_grown: false,
            received: 0,
            reported: 0,
            interrupted_checks: 0,
        }
    }

    /// Takes a new connection in the place of any other.
    pub(super) fn connect(&mut self, token: u64, socket: Socket) {
        let mut unsent_greeting = BytesMut::new();
        let greeting: Greeting = self.can_resume().then_some(self.received);
        frame::write(&greeting, GREETING_OFFSET, &mut unsent_greeting);
        self.connection = Some(Connection {
            socket,
            token,
            input: BytesMut::new(),
            unsent_greeting,
            awaits_greeting: true,
            is_readable: true,
            is_writable: true,
            has_hung_up: false,
            silent_checks: 0,
        });
    }

    /// Closes the connection after an error. Returns whether the stream can go on over another.
    pub(super) fn survives(&mut self, error: &StreamError) -> bool {
        self.connection = None;
        self.can_resume() && matches!(error, StreamError::Broken(_) | StreamError::Altered)
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    pub(super) fn unsent_bytes(&self) -> usize {
        self.output.len() - self.written
    }

    /// Whether a read or a write could get further without news from the socket.
    pub(super) fn has_work(&self) -> bool {
        self.connection.as_ref().is_some_and(|it| {
            let has_output = !it.unsent_greeting.is_empty() || (!it.awaits_greeting && self.unsent_bytes() > 0);
            it.is_readable || (it.is_writable && has_output)
        })
    }

    pub(super) fn socket_ready(&mut self, token: u64, is_readable: bool, is_writable: bool, has_hung_up: bool) {
        if let Some(connection) = self.connection.as_mut().filter(|it| it.token == token) {
            connection.is_readable |= is_readable || has_hung_up;
            connection.is_writable |= is_writable || has_hung_up;
            connection.has_hung_up |= has_hung_up;
        }
    }

    /// A message is dropped unless the stream is open.
    pub(super) fn send(&mut self, message: &PeerMessage) {
        self.send_frame(&Frame::Message(message));
    }

    pub(super) fn say_goodbye(&mut self) {
        self.send_frame(&Frame::Goodbye);
    }

    /// Call this at a steady pace. Checks are counted rather than timed, so that the peer does not time
    /// out because this thread paused.
    pub(super) fn check(&mut self) -> Result<(), StreamError> {
        if self.is_open && self.connection.as_ref().is_none_or(|it| it.awaits_greeting) {
            self.interrupted_checks += 1;
            if self.interrupted_checks > INTERRUPTED_CHECKS_MAX {
                return Err(StreamError::NotResumed);
            }
        }
        if let Some(connection) = &mut self.connection {
            connection.silent_checks += 1;
            if connection.silent_checks > SILENT_CHECKS_MAX {
                return Err(StreamError::Silent);
            }
        }
        self.report_received();
        Ok(())
    }

    /// Reads once, and hands `take` what that completes. Nothing is decoded before its checksum has been checked.
    pub(super) fn read(
        &mut self,
        network: &mut impl Network<Socket = Socket>,
        mut take: impl FnMut(StreamEvent),
    ) -> Result<(), StreamError> {
        if !self.connection.as_mut().map_or(Ok(false), |connection| connection.read(network)).map_err(blame)? {
            return Ok(());
        }
        while let Some(connection) = &mut self.connection {
            let offset = if connection.awaits_greeting { GREETING_OFFSET } else { self.received };
            let body = match frame::parse(&connection.input, offset) {
                Parsed::Whole(body) => body,
                Parsed::Altered => return Err(StreamError::Altered),
                Parsed::Partial(length) => {
                    if length >= LARGE_FRAME_BYTES && !connection.awaits_greeting {
                        take(StreamEvent::Arriving);
                    }
                    break;
                }
            };
            let length = frame::HEADER_BYTES + body.len();
            if std::mem::take(&mut connection.awaits_greeting) {
                let greeting = postcard::from_bytes(body)?;
                connection.consume(length);
                self.take_greeting(greeting, &mut take)?;
                continue;
            }
            let frame = postcard::from_bytes(body)?;
            connection.consume(length);
            self.received += length as u64;
            match frame {
                Frame::Message(message) => take(StreamEvent::Message(message)),
                // After a resumption this can be older than the greeting was.
                Frame::Received(bytes) if !self.is_resumable || bytes < self.output_offset => {}
                Frame::Received(bytes) => self.release_through(bytes)?,
                Frame::Goodbye => return Err(StreamError::Goodbye),
            }
        }
        if self.is_resumable && self.received - self.reported >= UNREPORTED_BYTES_MAX {
            self.report_received();
        }
        Ok(())
    }

    pub(super) fn write(&mut self, network: &mut impl Network<Socket = Socket>) -> Result<(), StreamError> {
        let Some(connection) = self.connection.as_mut().filter(|it| it.is_writable) else { return Ok(()) };
        let greeting = &connection.unsent_greeting[..];
        let frames = if connection.awaits_greeting { &[] } else { &self.output[self.written..] };
        let wanted = greeting.len() + frames.len();
        if wanted == 0 {
            return Ok(());
        }
        let count = match network.write(&mut connection.socket, &[IoSlice::new(greeting), IoSlice::new(frames)]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            count => count?,
        };
        let of_greeting = count.min(greeting.len());
        connection.unsent_greeting.advance(of_greeting);
        connection.is_writable = count == wanted;
        self.written += count - of_greeting;
        if self.is_resumable { Ok(()) } else { self.release_through(self.output_offset + self.written as u64) }
    }

    fn can_resume(&self) -> bool {
        self.is_resumable && self.received > 0
    }

    fn take_greeting(&mut self, greeting: Greeting, take: &mut impl FnMut(StreamEvent)) -> Result<(), StreamError> {
        if let Some(bytes) = greeting.filter(|_| self.can_resume()) {
            self.release_through(bytes)?;
            (self.written, self.interrupted_checks) = (0, 0);
        } else {
            take(StreamEvent::Began { replaces_open: self.is_open });
            *self = Self { connection: self.connection.take(), is_open: true, ..Self::new(self.is_resumable) };
            // The other end can offer to resume from the moment that it has this.
            self.report_received();
        }
        Ok(())
    }

    fn report_received(&mut self) {
        self.reported = self.received;
        self.send_frame(&Frame::Received(self.received));
    }

    fn send_frame(&mut self, frame: &Frame<&PeerMessage>) {
        if self.is_open {
            frame::write(frame, self.output_offset + self.output.len() as u64, &mut self.output);
            self.has_output_grown |= self.output.len() > 2 * BUFFER_BYTES_KEPT;
        }
    }

    /// Lets go of the output before `offset`, which will not have to be sent again.
    fn release_through(&mut self, offset: u64) -> Result<(), StreamError> {
        let count = offset.checked_sub(self.output_offset).filter(|&count| count <= self.written as u64);
        let count = count.ok_or(StreamError::Inconsistent)? as usize;
        self.output.advance(count);
        (self.output_offset, self.written) = (offset, self.written - count);
        if self.has_output_grown && self.output.len() <= READ_BYTES {
            (self.output, self.has_output_grown) = (BytesMut::from(&self.output[..]), false);
        }
        Ok(())
    }
}

impl<Socket> Connection<Socket> {
    /// Returns whether anything came.
    fn read(&mut self, network: &mut impl Network<Socket = Socket>) -> io::Result<bool> {
        if !self.is_readable {
            return Ok(false);
        }
        self.input.reserve(READ_BYTES);
        match network.read(&mut self.socket, &mut self.input, READ_BYTES) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.is_readable = false;
                Ok(false)
            }
            Err(error) => Err(error),
            Ok(0) => Err(io::Error::other("the other end closed it")),
            Ok(count) => {
                (self.is_readable, self.silent_checks) = (count == READ_BYTES || self.has_hung_up, 0);
                Ok(true)
            }
        }
    }

    fn consume(&mut self, frame_bytes: usize) {
        self.input.advance(frame_bytes);
        if frame_bytes > BUFFER_BYTES_KEPT {
            self.input = BytesMut::from(&self.input[..]);
        }
    }
}

/// TLS finds an altered byte before a frame's checksum can.
fn blame(error: io::Error) -> StreamError {
    if error.kind() == io::ErrorKind::InvalidData { StreamError::Altered } else { error.into() }
}

/// For the fuzzer: reads a peer's stream until it ends, and writes its messages back as a stream of their own.
#[doc(hidden)]
pub fn echo_peer_messages<N: Network>(network: &mut N, socket: N::Socket) -> io::Result<()> {
    let (mut stream, mut events) = (Stream::new(false), Vec::new());
    stream.connect(0, socket);
    while stream.read(network, |event| events.push(event)).is_ok() {}
    for event in events {
        if let StreamEvent::Message(message) = event {
            stream.send(&message);
        }
    }
    stream.write(network).map_err(io::Error::other)
}
