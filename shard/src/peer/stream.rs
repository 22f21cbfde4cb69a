//! Peer messages over a socket whose other end has proved that it knows the cluster's secret.
//!
//! ```text
//! | length u32, little-endian | message, in postcard's encoding |
//! ```

#[cfg(test)]
mod tests;

use std::io::{self, IoSlice};

use bytes::{Buf, BufMut, BytesMut};

use super::message::PeerMessage;
use crate::connection::Network;

const LENGTH_BYTES: usize = 4;
/// The largest entry, and then some.
const MESSAGE_BYTES_MAX: usize = 80 << 20;
const READ_BYTES: usize = 256 << 10;
/// A buffer that has emptied is freed if it has grown beyond this.
const BUFFER_BYTES_KEPT: usize = 4 << 20;

pub(super) struct Stream<Socket> {
    socket: Socket,
    input: BytesMut,
    output: BytesMut,
    pub(super) is_readable: bool,
    pub(super) is_writable: bool,
    pub(super) has_hung_up: bool,
    pub(super) silent_checks: u8,
}

impl<Socket> Stream<Socket> {
    pub(super) fn new(socket: Socket) -> Self {
        let (input, output) = Default::default();
        Self { socket, input, output, is_readable: true, is_writable: true, has_hung_up: false, silent_checks: 0 }
    }

    pub(super) fn unsent_bytes(&self) -> usize {
        self.output.len()
    }

    pub(super) fn send(&mut self, message: &PeerMessage) {
        let start = self.output.len();
        self.output.put_u32_le(0);
        postcard::to_io(message, (&mut self.output).writer()).expect("peer messages are plain data");
        let length = (self.output.len() - start - LENGTH_BYTES) as u32;
        self.output[start..start + LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    }

    /// Reads once, and hands each whole message to `take`.
    pub(super) fn read(
        &mut self,
        network: &mut impl Network<Socket = Socket>,
        mut take: impl FnMut(PeerMessage),
    ) -> io::Result<()> {
        self.input.reserve(READ_BYTES);
        match network.read(&self.socket, &mut self.input, READ_BYTES) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_readable = false,
            Err(error) => return Err(error),
            Ok(0) => return Err(io::Error::other("the other end closed it")),
            Ok(count) => (self.is_readable, self.silent_checks) = (count == READ_BYTES || self.has_hung_up, 0),
        }
        while let Some((length, rest)) = self.input.split_first_chunk() {
            let length = u32::from_le_bytes(*length) as usize;
            if length > MESSAGE_BYTES_MAX {
                return Err(io::Error::other(format!("a message of {length} bytes is over the limit")));
            }
            let Some(body) = rest.get(..length) else { break };
            take(postcard::from_bytes(body).map_err(|error| io::Error::other(format!("a bad message: {error}")))?);
            self.input.advance(LENGTH_BYTES + length);
            if self.input.is_empty() && length > BUFFER_BYTES_KEPT {
                self.input = BytesMut::new();
            }
        }
        Ok(())
    }

    pub(super) fn write(&mut self, network: &mut impl Network<Socket = Socket>) -> io::Result<()> {
        if !self.is_writable || self.output.is_empty() {
            return Ok(());
        }
        match network.write(&self.socket, &[IoSlice::new(&self.output)]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            written => self.output.advance(written?),
        }
        self.is_writable = self.output.is_empty();
        if self.output.is_empty() && self.output.try_reclaim(BUFFER_BYTES_KEPT * 2) {
            self.output = BytesMut::new();
        }
        Ok(())
    }
}

/// For the fuzzer: reads a peer's messages until its stream ends, and writes each back.
#[doc(hidden)]
pub fn echo_peer_messages<N: Network>(network: &mut N, socket: N::Socket) -> io::Result<()> {
    let (mut stream, mut messages) = (Stream::new(socket), Vec::new());
    while stream.read(network, |message| messages.push(message)).is_ok() {}
    messages.iter().for_each(|message| stream.send(message));
    stream.write(network)
}
