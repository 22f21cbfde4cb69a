//! A connection whose reads and writes wait.

use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::retry_on_intr;

use crate::address::Address;
use crate::ipc::IpcStream;
use crate::security::Security;
use crate::tls::TlsLayer;

/// A connection to a broker at any kind of address. A read or a write that times out gives `WouldBlock`.
#[derive(Debug)]
pub struct BlockingStream {
    inner: Inner,
    timeout: Duration,
}

#[derive(Debug)]
enum Inner {
    Tcp(TcpStream),
    Tls(TcpStream, Box<TlsLayer>),
    Ipc(IpcStream),
}

impl BlockingStream {
    /// Connects. `timeout` holds for that, and for each read and write until it is [changed](Self::set_timeout).
    pub fn connect(address: &Address, security: &Security, timeout: Duration) -> io::Result<Self> {
        let inner = match address {
            Address::Tcp(name) => Inner::Tcp(connect_tcp(name, timeout, |address| security.check_plain(address))?),
            Address::Tls(name) => {
                let (mut layer, socket) = (security.begin_tls(name)?, connect_tcp(name, timeout, |_| Ok(()))?);
                socket.set_read_timeout(Some(timeout))?;
                layer.shake_hands_by(&socket, Instant::now() + timeout).map_err(|error| match error.kind() {
                    io::ErrorKind::WouldBlock => io::Error::other("it has not finished the TLS handshake in time"),
                    _ => error,
                })?;
                Inner::Tls(socket, Box::new(layer))
            }
            Address::Ipc(path) => {
                let stream = IpcStream::connect(path)?;
                wait_for(&stream, timeout, || stream.establish(), || false)?;
                Inner::Ipc(stream)
            }
        };
        let mut stream = Self { inner, timeout };
        stream.set_timeout(timeout).map(|()| stream)
    }

    /// Sets how long each read and write may wait.
    pub fn set_timeout(&mut self, timeout: Duration) -> io::Result<()> {
        self.timeout = timeout;
        match &self.inner {
            Inner::Tcp(socket) | Inner::Tls(socket, _) => {
                socket.set_read_timeout(Some(timeout)).and(socket.set_write_timeout(Some(timeout)))
            }
            Inner::Ipc(_) => Ok(()),
        }
    }

    /// Ends the outgoing stream. What the other side still sends can be read.
    pub fn finish(&self) -> io::Result<()> {
        match &self.inner {
            Inner::Tcp(socket) | Inner::Tls(socket, _) => socket.shutdown(Shutdown::Write),
            Inner::Ipc(stream) => Ok(rustix::net::shutdown(stream, rustix::net::Shutdown::Write)?),
        }
    }

    /// Ends the connection in both directions.
    pub fn shutdown(&self) -> io::Result<()> {
        match &self.inner {
            Inner::Tcp(socket) | Inner::Tls(socket, _) => socket.shutdown(Shutdown::Both),
            Inner::Ipc(stream) => Ok(rustix::net::shutdown(stream, rustix::net::Shutdown::Both)?),
        }
    }
}

impl Read for BlockingStream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match &mut self.inner {
            Inner::Tcp(socket) => socket.read(into),
            Inner::Tls(socket, layer) => layer.over(socket).read(into),
            Inner::Ipc(_) if into.is_empty() => Ok(0),
            Inner::Ipc(stream) => {
                let mut bytes = BytesMut::new();
                let read = || stream.read(&mut bytes, into.len());
                let count = wait_for(stream, self.timeout, read, || stream.ask_for_input())?;
                into[..count].copy_from_slice(&bytes);
                Ok(count)
            }
        }
    }
}

impl Write for BlockingStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.inner {
            Inner::Tcp(socket) => socket.write(bytes),
            Inner::Tls(socket, layer) => layer.over(socket).write(bytes),
            Inner::Ipc(_) if bytes.is_empty() => Ok(0),
            Inner::Ipc(stream) => {
                stream.take_wakeups();
                wait_for(stream, self.timeout, || stream.write(&[IoSlice::new(bytes)]), || stream.ask_for_room())
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn connect_tcp(name: &str, timeout: Duration, check: impl Fn(SocketAddr) -> io::Result<()>) -> io::Result<TcpStream> {
    let mut outcome = Err(io::Error::other("the name has no address"));
    for address in name.to_socket_addrs()? {
        outcome = outcome.or_else(|_| check(address).and_then(|()| TcpStream::connect_timeout(&address, timeout)));
    }
    outcome.and_then(|socket| socket.set_nodelay(true).map(|()| socket))
}

/// Repeats `attempt` while it would block. In between it sleeps, unless `ask` finds that there is no need.
fn wait_for<T>(
    stream: &IpcStream,
    timeout: Duration,
    mut attempt: impl FnMut() -> io::Result<T>,
    ask: impl Fn() -> bool,
) -> io::Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && began.elapsed() < timeout => {}
            outcome => return outcome,
        }
        stream.take_wakeups();
        if !ask() {
            let left = Timespec::try_from(timeout.saturating_sub(began.elapsed())).ok();
            retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(stream, PollFlags::IN)], left.as_ref()))?;
        }
    }
}
