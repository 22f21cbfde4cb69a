//! A non-blocking connection to a broker, over any transport.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use bytes::BytesMut;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType};
use tickspool_transport::ipc::IpcStream;

/// One thread at a time may read, and one may write.
#[derive(Debug)]
pub(super) enum Socket {
    Tcp(TcpStream),
    Ipc(IpcStream),
}

/// What to wait for on a socket's descriptor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    /// There is something to do now.
    Nothing,
    Readable,
    ReadableOrWritable,
}

impl Socket {
    /// Starts to connect. Follow with [`establish`](Self::establish).
    pub(super) fn connect_tcp(address: SocketAddr) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket =
            rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)?;
        rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
        match rustix::net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(Self::Tcp(socket.into())),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Gives `WouldBlock` until the connection has been made.
    pub(super) fn establish(&self) -> io::Result<()> {
        match self {
            Self::Tcp(socket) => check_connected(socket),
            Self::Ipc(stream) => stream.establish(),
        }
    }

    #[inline]
    pub(super) fn as_ipc(&self) -> Option<&IpcStream> {
        if let Self::Ipc(stream) = self { Some(stream) } else { None }
    }

    /// Appends to `buffer`, which has room for a read. Zero means the end of the stream.
    #[inline]
    pub(super) fn read(&self, buffer: &mut BytesMut) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) => {
                let room = buffer.spare_capacity_mut();
                let receive = || rustix::net::recv(socket, &mut *room, RecvFlags::empty()).map(|((it, _), _)| it.len());
                let count = retry_on_intr(receive)?;
                // SAFETY: `recv` returned the first `count` bytes of the spare capacity as an initialised slice.
                unsafe { buffer.set_len(buffer.len() + count) };
                Ok(count)
            }
            Self::Ipc(stream) => stream.read(buffer, buffer.capacity() - buffer.len()),
        }
    }

    #[inline]
    pub(super) fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) => Ok(retry_on_intr(|| {
                rustix::net::sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
            })?),
            Self::Ipc(stream) => stream.write(slices),
        }
    }

    /// Sees to it that the descriptor will show input, and room or a new connection if the caller `wants_write`.
    pub(super) fn prepare_to_wait(&self, wants_write: bool) -> Wait {
        match self {
            // Reading stays wanted while a write is blocked: the broker may be waiting for us to read.
            Self::Tcp(_) if wants_write => Wait::ReadableOrWritable,
            Self::Tcp(_) => Wait::Readable,
            Self::Ipc(stream) => {
                stream.take_wakeups();
                let is_ready = stream.ask_for_input() || (wants_write && stream.ask_for_room());
                if is_ready { Wait::Nothing } else { Wait::Readable }
            }
        }
    }
}

fn check_connected(socket: &TcpStream) -> io::Result<()> {
    match (socket.take_error()?, socket.peer_addr()) {
        (Some(error), _) => Err(error),
        (None, Err(_)) => Err(io::ErrorKind::WouldBlock.into()),
        // Retrying a local port that nobody listens on can join a socket to itself, and keep the broker off it.
        (None, Ok(peer)) if socket.local_addr().is_ok_and(|local| local == peer) => {
            Err(io::ErrorKind::ConnectionRefused.into())
        }
        (None, Ok(_)) => Ok(()),
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(socket) => socket.as_fd(),
            Self::Ipc(stream) => stream.as_fd(),
        }
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
