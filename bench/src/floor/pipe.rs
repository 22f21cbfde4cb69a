//! The byte streams of a relay, over each transport, and the loop that copies from one to the other.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use bytes::{Buf, BytesMut};
use tickspool_transport::ipc::IpcStream;

use crate::Transport;

pub(super) const BUFFER_BYTES: usize = 256 << 10;
/// After this many fruitless polls in a row, the ring's relay checks that the generator is still there, and lets it
/// run in case they share a core. That takes far longer than the gaps of a busy feed.
const POLLS_PER_CHECK: u32 = 100_000;

/// The generator's end of a stream. It never blocks.
#[derive(Debug)]
pub(super) enum Pipe {
    Tcp(TcpStream),
    Ipc(IpcStream),
}

/// Copies what the producer writes to the consumer, until either is dropped.
pub(super) type Copier = Box<dyn FnOnce() -> io::Result<()> + Send>;

impl Pipe {
    /// A producer's end, a consumer's end, and the work of the thread between them.
    pub(super) fn relayed(transport: Transport) -> io::Result<(Self, Self, Copier)> {
        Ok(match transport {
            Transport::Tcp | Transport::Tls => {
                let ((producer, source), (consumer, sink)) = (socket_pair()?, socket_pair()?);
                (Self::Tcp(producer), Self::Tcp(consumer), Box::new(|| copy_blocking(source, sink)))
            }
            Transport::Ipc => {
                let ((producer, source), (consumer, sink)) = (IpcStream::pair()?, IpcStream::pair()?);
                (Self::Ipc(producer), Self::Ipc(consumer), Box::new(move || copy_polling(&source, &sink)))
            }
        })
    }

    #[inline]
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) => socket.write(bytes),
            Self::Ipc(stream) => stream.write(&[IoSlice::new(bytes)]),
        }
    }

    /// Appends to `buffer`, within its capacity.
    #[inline]
    pub(super) fn read(&mut self, buffer: &mut BytesMut) -> io::Result<usize> {
        match self {
            Self::Tcp(socket) => {
                let count = rustix::io::read(socket, buffer.spare_capacity_mut())?.0.len();
                // SAFETY: `read` returned the first `count` bytes of the spare capacity as an initialised slice.
                unsafe { buffer.set_len(buffer.len() + count) };
                Ok(count)
            }
            Self::Ipc(stream) => stream.read(buffer, buffer.capacity() - buffer.len()),
        }
    }
}

/// The generator's non-blocking end of a new connection, and the relay's blocking one.
fn socket_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    let (far, _) = listener.accept()?;
    near.set_nonblocking(true)?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    Ok((near, far))
}

fn copy_blocking(mut source: TcpStream, mut sink: TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(()),
            count => sink.write_all(&buffer[..count])?,
        }
    }
}

fn copy_polling(source: &IpcStream, sink: &IpcStream) -> io::Result<()> {
    let mut buffer = BytesMut::new();
    loop {
        // Asking for all the room again moves the buffer back to its start, which is still in the cache.
        buffer.reserve(BUFFER_BYTES);
        if poll(source, || source.read(&mut buffer, BUFFER_BYTES))? == 0 {
            return Ok(());
        }
        while !buffer.is_empty() {
            let count = poll(sink, || sink.write(&[IoSlice::new(&buffer)]))?;
            buffer.advance(count);
        }
    }
}

/// Repeats a read or a write on `stream` until it would not block.
#[inline]
fn poll(stream: &IpcStream, mut attempt: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        for _ in 0..POLLS_PER_CHECK {
            match attempt() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
        }
        stream.take_wakeups();
        std::thread::yield_now();
    }
}
