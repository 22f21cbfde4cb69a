//! One side of a connection through shared memory.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::BytesMut;
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::greeting;
use super::region::{Direction, Region, RingMemory};
use super::ring::{Cursor, Reader, Writer};

/// More than the socket holds of single bytes, so one call takes every wake-up.
const WAKEUPS_MAX: usize = 1024;

/// A non-blocking byte stream through shared memory. One thread at a time may read, and one may write.
///
/// Reads and writes make a system call only to wake the other side. To sleep, call
/// [`take_wakeups`](Self::take_wakeups), then [`ask_for_input`](Self::ask_for_input) or
/// [`ask_for_room`](Self::ask_for_room), and unless they return true wait for the descriptor to be readable.
#[derive(Debug)]
pub struct IpcStream {
    socket: UnixStream,
    /// A client has none until the broker's greeting has come.
    rings: OnceLock<Rings>,
    has_hung_up: AtomicBool,
    /// The listener counts its clients by these.
    _place: Option<Arc<()>>,
}

#[derive(Debug)]
struct Rings {
    reader: Reader<RingMemory>,
    writer: Writer<RingMemory>,
}

impl Rings {
    fn new(region: &Arc<Region>, inbound: Direction, outbound: Direction) -> Self {
        Self { reader: Reader::new(region.ring(inbound)), writer: Writer::new(region.ring(outbound)) }
    }
}

impl IpcStream {
    /// Starts to connect to a broker, without waiting. Follow with [`establish`](Self::establish).
    ///
    /// A path at which there is nothing gives `ConnectionRefused`, as a socket that nobody listens on does.
    pub fn connect(path: &Path) -> io::Result<Self> {
        let socket = unix_socket()?;
        let failure = |kind, cause| Err(io::Error::new(kind, cause));
        match rustix::net::connect(&socket, &socket_address(path)?) {
            Ok(()) => Ok(Self::unestablished(socket)),
            Err(Errno::NOENT) => failure(io::ErrorKind::ConnectionRefused, "there is no socket at that path"),
            Err(Errno::ACCESS) => failure(
                io::ErrorKind::PermissionDenied,
                "this user may not use that socket; run as the broker's user, or join the group of its --ipc-group",
            ),
            Err(Errno::AGAIN) => failure(io::ErrorKind::ResourceBusy, "too many clients are waiting to be accepted"),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Maps the memory that the broker offers. It gives `WouldBlock` until the descriptor has become readable.
    pub fn establish(&self) -> io::Result<()> {
        if self.rings.get().is_none() {
            let region = Region::map(greeting::receive(&self.socket)?)?;
            self.rings.get_or_init(|| Rings::new(&region, Direction::ToClient, Direction::ToBroker));
        }
        Ok(())
    }

    /// A client's end and a broker's, connected to each other.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (client, broker) = UnixStream::pair()?;
        let (client, broker) = (Self::unestablished(client), Self::offer(broker, None)?);
        client.establish().map(|()| (client, broker))
    }

    /// Makes a region for a client that has connected. If that fails, the client is told why.
    pub(super) fn offer(socket: UnixStream, place: Option<Arc<()>>) -> io::Result<Self> {
        let made = Region::create_file().and_then(|file| Ok((Region::map(&file)?, file)));
        let (region, file) =
            made.inspect_err(|error| greeting::refuse(&socket, &format!("it cannot make shared memory: {error}")))?;
        greeting::offer(&socket, file.as_fd())?;
        let rings = Rings::new(&region, Direction::ToBroker, Direction::ToClient).into();
        Ok(Self { socket, rings, has_hung_up: false.into(), _place: place })
    }

    fn unestablished(socket: UnixStream) -> Self {
        Self { socket, rings: OnceLock::new(), has_hung_up: false.into(), _place: None }
    }

    /// Appends at most `limit` bytes to `buffer`. Zero means that the other side has gone, and that all it wrote is read.
    #[inline]
    pub fn read(&self, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        let (count, end) = self.copy_out(buffer, limit)?;
        self.rings()?.reader.consume(end, || self.wake());
        Ok(count)
    }

    /// Like [`read`](Self::read), but leaves the bytes to be read again.
    pub fn peek(&self, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        self.copy_out(buffer, limit).map(|(count, _)| count)
    }

    /// Writes as much of the front of `slices` as fits.
    #[inline]
    pub fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.has_hung_up() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        match self.rings()?.writer.write(slices, || self.wake())? {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }

    /// Whether a read would give anything but `WouldBlock`.
    #[inline]
    pub fn has_input(&self) -> bool {
        self.is_ready(|rings| rings.reader.has_input())
    }

    /// Whether a write would give anything but `WouldBlock`.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.is_ready(|rings| rings.writer.has_room())
    }

    /// Has the next input make the descriptor readable, and then returns [`has_input`](Self::has_input).
    pub fn ask_for_input(&self) -> bool {
        self.is_ready(|rings| rings.reader.ask_for_input())
    }

    /// Has new room make the descriptor readable, and then returns [`has_room`](Self::has_room).
    pub fn ask_for_room(&self) -> bool {
        self.is_ready(|rings| rings.writer.ask_for_room())
    }

    /// Empties the socket of wake-ups, and finds out whether the other side has gone. It is one system call.
    pub fn take_wakeups(&self) {
        if self.rings.get().is_some() {
            match rustix::net::recv(&self.socket, &mut [0; WAKEUPS_MAX], RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
                Ok((0, _)) | Err(_) => self.note_hang_up(),
            }
        }
    }

    /// Notes that the other side has gone, for a caller that has learnt it from the descriptor.
    pub fn note_hang_up(&self) {
        self.has_hung_up.store(true, Ordering::Release);
    }

    #[inline]
    fn has_hung_up(&self) -> bool {
        self.has_hung_up.load(Ordering::Acquire)
    }

    #[inline]
    fn rings(&self) -> io::Result<&Rings> {
        self.rings.get().ok_or_else(|| io::ErrorKind::WouldBlock.into())
    }

    #[inline]
    fn is_ready(&self, look: impl FnOnce(&Rings) -> bool) -> bool {
        self.rings.get().is_some_and(look) || self.has_hung_up()
    }

    #[inline]
    fn copy_out(&self, buffer: &mut BytesMut, limit: usize) -> io::Result<(usize, Cursor)> {
        // The hang-up is looked at first, so that what was written before it is not missed.
        let (has_hung_up, before) = (self.has_hung_up(), buffer.len());
        let end = self.rings()?.reader.peek(buffer, limit)?;
        match buffer.len() - before {
            0 if !has_hung_up => Err(io::ErrorKind::WouldBlock.into()),
            count => Ok((count, end)),
        }
    }

    fn wake(&self) {
        // A full socket holds wake-ups enough, and a closed one is noticed by whoever next waits on it.
        let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }
}

impl AsFd for IpcStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(super) fn unix_socket() -> io::Result<UnixStream> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?.into())
}

pub(super) fn socket_address(path: &Path) -> io::Result<SocketAddrUnix> {
    // The kernel's field has 108 bytes, and other programs need the last for a zero.
    match path.as_os_str().len() {
        ..108 => Ok(SocketAddrUnix::new(path)?),
        length => Err(io::Error::other(format!("the limit is 107 bytes for a socket's path, and this has {length}"))),
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec};

    use super::*;

    fn is_readable(stream: &IpcStream) -> bool {
        rustix::event::poll(&mut [PollFd::new(stream, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
    }

    #[test]
    fn only_a_side_that_has_asked_is_woken_and_only_once() {
        let (client, broker) = IpcStream::pair().unwrap();
        let mut received = BytesMut::new();
        client.write(&[IoSlice::new(b"quiet")]).unwrap();
        assert!(!is_readable(&broker) && broker.read(&mut received, 100).unwrap() == 5);

        assert!(!broker.ask_for_input());
        client.write(&[IoSlice::new(b", loud")]).unwrap();
        assert!(is_readable(&broker));
        broker.take_wakeups();
        client.write(&[IoSlice::new(b", quiet")]).unwrap();
        assert!(!is_readable(&broker));
        broker.read(&mut received, 100).unwrap();
        assert_eq!(received, "quiet, loud, quiet");
    }

    #[test]
    fn what_was_written_before_a_close_is_read_before_the_end() {
        let (client, broker) = IpcStream::pair().unwrap();
        client.write(&[IoSlice::new(b"last words")]).unwrap();
        drop(client);
        broker.take_wakeups();
        let mut received = BytesMut::new();
        assert_eq!([4, 100, 100].map(|limit| broker.read(&mut received, limit).unwrap()), [4, 6, 0]);
        assert_eq!(broker.write(&[IoSlice::new(b"!")]).unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }
}
