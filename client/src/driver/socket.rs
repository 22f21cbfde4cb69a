//! A non-blocking connection to a broker, over any transport.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use bytes::BytesMut;
use crossbeam_utils::atomic::AtomicCell;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType};
use tickspool_transport::ipc::IpcStream;
use tickspool_transport::tls::TlsLayer;

/// One thread at a time may read, and one may write.
///
/// A call that gives `Interrupted` should be made again without a wait.
pub(super) enum Socket {
    Tcp(TcpStream),
    /// Reads and writes share the layer. Whichever thread swaps it out of its cell has it for one call.
    Tls(TcpStream, AtomicCell<Option<Box<TlsLayer>>>),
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
    pub(super) fn connect_tcp(address: SocketAddr, tls: Option<TlsLayer>) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket =
            rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)?;
        rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
        match rustix::net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(match tls {
                Some(layer) => Self::Tls(socket.into(), AtomicCell::new(Some(Box::new(layer)))),
                None => Self::Tcp(socket.into()),
            }),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Gives `WouldBlock` until the connection has been made.
    pub(super) fn establish(&self) -> io::Result<()> {
        match self {
            Self::Tcp(socket) => check_connected(socket),
            Self::Tls(socket, cell) => with_layer(cell, |layer| {
                if layer.wants_write() {
                    check_connected(socket)?;
                }
                layer.advance_handshake(socket)
            }),
            Self::Ipc(stream) => stream.establish(),
        }
    }

    /// For a connection that is being made: whether its next step is up to the broker.
    pub(super) fn awaits_answer(&self) -> bool {
        match self {
            Self::Tcp(_) => false,
            Self::Tls(_, cell) => with_layer(cell, |layer| Ok(!layer.wants_write())).unwrap_or(false),
            Self::Ipc(_) => true,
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
            // With no limit, nothing stays in the layer that the descriptor would not show.
            Self::Tls(socket, cell) => with_layer(cell, |layer| layer.read(socket, buffer, usize::MAX)),
            Self::Ipc(stream) => stream.read(buffer, buffer.capacity() - buffer.len()),
        }
    }

    #[inline]
    pub(super) fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) => Ok(retry_on_intr(|| {
                rustix::net::sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
            })?),
            Self::Tls(socket, cell) => with_layer(cell, |layer| layer.write(socket, slices)),
            Self::Ipc(stream) => stream.write(slices),
        }
    }

    /// Sees to it that the descriptor will show input, and room or a new connection if the caller `wants_write`.
    pub(super) fn prepare_to_wait(&self, wants_write: bool) -> Wait {
        match self {
            // Reading stays wanted while a write is blocked: the broker may be waiting for us to read.
            Self::Tcp(_) | Self::Tls(..) if wants_write => Wait::ReadableOrWritable,
            Self::Tcp(_) | Self::Tls(..) => Wait::Readable,
            Self::Ipc(stream) => {
                stream.take_wakeups();
                let is_ready = stream.ask_for_input() || (wants_write && stream.ask_for_room());
                if is_ready { Wait::Nothing } else { Wait::Readable }
            }
        }
    }
}

fn with_layer<T>(
    cell: &AtomicCell<Option<Box<TlsLayer>>>,
    call: impl FnOnce(&mut TlsLayer) -> io::Result<T>,
) -> io::Result<T> {
    let Some(mut layer) = cell.take() else {
        // The other thread has it, and may be waiting for this very core.
        std::thread::yield_now();
        return Err(io::ErrorKind::Interrupted.into());
    };
    let outcome = call(&mut layer);
    cell.store(Some(layer));
    outcome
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

impl Drop for Socket {
    fn drop(&mut self) {
        if let Self::Tls(socket, cell) = self {
            cell.take().into_iter().for_each(|mut layer| layer.close(socket));
        }
    }
}

impl std::fmt::Debug for Socket {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.as_fd().fmt(out)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(socket) | Self::Tls(socket, _) => socket.as_fd(),
            Self::Ipc(stream) => stream.as_fd(),
        }
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
