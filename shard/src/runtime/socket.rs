//! A connection over any transport.

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bytes::BytesMut;
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use tickspool_transport::ipc::IpcStream;
use tickspool_transport::tls::TlsLayer;

/// A non-blocking connection to a client or a peer.
pub struct Socket(pub(super) Transport);

pub(super) enum Transport {
    Tcp(TcpStream),
    /// With the token under which it is watched.
    Tls(TcpStream, Box<TlsLayer>, u64),
    /// With its slot in the poller of the thread that watches it.
    Ipc(Arc<IpcStream>, usize),
}

/// A change in one socket.
#[derive(Clone, Copy)]
pub(super) struct Readiness {
    pub(super) token: u64,
    pub(super) is_readable: bool,
    pub(super) is_writable: bool,
    pub(super) has_hung_up: bool,
}

impl Socket {
    /// A non-blocking socket whose TLS handshake is over.
    pub fn tls(socket: TcpStream, layer: TlsLayer) -> Self {
        Self(Transport::Tls(socket, Box::new(layer), 0))
    }

    /// Appends at most `limit` bytes to `buffer`, and leaves them to be read. The next input makes the descriptor readable.
    ///
    /// # Errors
    /// As for [`Network::read`](crate::Network::read).
    pub fn peek(&mut self, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        buffer.reserve(limit);
        match &mut self.0 {
            Transport::Tcp(socket) => receive(socket, buffer, limit, RecvFlags::PEEK),
            Transport::Tls(socket, layer, _) => layer.peek(socket, buffer, limit).map_err(await_rest_of_record),
            Transport::Ipc(stream, _) => {
                stream.take_wakeups();
                stream.ask_for_input();
                stream.peek(buffer, limit)
            }
        }
    }

    #[inline]
    pub(super) fn read(&mut self, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        match &mut self.0 {
            Transport::Tcp(socket) => receive(socket, buffer, limit, RecvFlags::empty()),
            Transport::Tls(socket, layer, _) => layer.read(socket, buffer, limit).map_err(await_rest_of_record),
            Transport::Ipc(stream, _) => stream.read(buffer, limit),
        }
    }

    #[inline]
    pub(super) fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match &mut self.0 {
            Transport::Tcp(socket) => Ok(retry_on_intr(|| match slices {
                [only] => rustix::net::send(&*socket, only, SendFlags::NOSIGNAL),
                _ => rustix::net::sendmsg(&*socket, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL),
            })?),
            Transport::Tls(socket, layer, _) => layer.write(socket, slices),
            Transport::Ipc(stream, _) => stream.write(slices),
        }
    }
}

fn receive(socket: &TcpStream, buffer: &mut BytesMut, limit: usize, flags: RecvFlags) -> io::Result<usize> {
    let room = &mut buffer.spare_capacity_mut()[..limit];
    let count = retry_on_intr(|| rustix::net::recv(socket, &mut *room, flags).map(|((read, _), _)| read.len()))?;
    // SAFETY: `recv` has initialised the first `count` bytes of the spare capacity, and returned them as a slice.
    unsafe { buffer.set_len(buffer.len() + count) };
    Ok(count)
}

fn await_rest_of_record(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::Interrupted { io::ErrorKind::WouldBlock.into() } else { error }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Transport::Tls(socket, layer, _) = &mut self.0 {
            layer.close(socket);
        }
    }
}

impl From<TcpStream> for Socket {
    fn from(socket: TcpStream) -> Self {
        Self(Transport::Tcp(socket))
    }
}

impl From<IpcStream> for Socket {
    fn from(stream: IpcStream) -> Self {
        Self(Transport::Ipc(Arc::new(stream), usize::MAX))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Transport::Tcp(socket) | Transport::Tls(socket, ..) => socket.as_fd(),
            Transport::Ipc(stream, _) => stream.as_fd(),
        }
    }
}
