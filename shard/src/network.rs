//! What a shard needs of sockets. The runtime and the simulator each provide it.

use std::io::{self, IoSlice};
use std::time::Duration;

use bytes::BytesMut;

/// Non-blocking sockets whose readiness is reported on edges.
pub trait Network {
    /// A connected socket. Dropping it closes it.
    type Socket;

    /// From now on, reports the socket's readiness to [`Shard::socket_ready`](crate::Shard::socket_ready) as `token`.
    ///
    /// # Errors
    /// The system has no room for another.
    fn watch(&mut self, socket: &mut Self::Socket, token: u64) -> io::Result<()>;

    /// Stops reporting on a socket that is about to be closed, or to move to another shard.
    fn unwatch(&mut self, socket: &Self::Socket);

    /// Appends at most `limit` bytes to `buffer`, which has room for them. Zero means the end of the stream.
    ///
    /// # Errors
    /// [`io::ErrorKind::WouldBlock`] if there are none yet; any other means that the connection is lost.
    /// [`io::ErrorKind::InvalidData`] says that the bytes were tampered with, and is worth a line in the log.
    fn read(&mut self, socket: &mut Self::Socket, buffer: &mut BytesMut, limit: usize) -> io::Result<usize>;

    /// Writes the front of at most 64 `slices`. The next call must start with the bytes that this one left.
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    fn write(&mut self, socket: &mut Self::Socket, slices: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Whether the peer's machine has for `silence` answered nothing that TCP sent it. A peer that is alive and does not
    /// read its socket still answers.
    fn is_unreachable(&self, _socket: &Self::Socket, _silence: Duration) -> bool {
        false
    }
}
