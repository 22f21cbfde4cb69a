//! Encrypts one TCP socket, whether that blocks or not.

use std::io::{self, BufRead, IoSlice, Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use bytes::{Buf, BytesMut};
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use rustls::Connection;
use rustls::pki_types::CertificateDer;

use super::failure::Failure;

const RECEIVE_BYTES_MIN: usize = 4 << 10;
const RECEIVE_BYTES_MAX: usize = 256 << 10;
/// The most that is encrypted before it is sent, and so the most that is held for a socket which is full.
const ENCRYPTED_BYTES_MAX: usize = 128 << 10;
/// The most slices that one write may have.
const SLICES_MAX: usize = 64;

/// The TLS state of one socket, which is lent to each call.
///
/// A call that gives `Interrupted` has taken bytes from the socket without finishing a step or a record.
#[derive(Debug)]
pub struct TlsLayer {
    connection: Connection,
    /// Bytes from the socket that `rustls` has yet to take. It would ask the kernel for 4 KiB at a time.
    received: BytesMut,
    /// What a peek has decrypted.
    peeked: BytesMut,
    /// The last write has encrypted one byte more than it reported.
    owes_byte: bool,
    was_receive_full: bool,
    has_ended: bool,
}

impl TlsLayer {
    /// Takes over a connection at any stage.
    pub fn new(connection: impl Into<Connection>) -> Self {
        let (mut connection, (received, peeked)) = (connection.into(), Default::default());
        connection.set_buffer_limit(Some(ENCRYPTED_BYTES_MAX));
        Self { connection, received, peeked, owes_byte: false, was_receive_full: false, has_ended: false }
    }

    /// Takes the next step of the handshake. `Ok` means that it is over.
    pub fn advance_handshake(&mut self, socket: &TcpStream) -> io::Result<()> {
        self.flush(socket)?;
        if self.connection.is_handshaking() {
            if self.receive(socket, RECEIVE_BYTES_MIN)? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up during the TLS handshake"));
            }
            while self.connection.is_handshaking() && self.decrypt_more(socket)? {}
            self.flush(socket)?;
        }
        if self.connection.is_handshaking() { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
    }

    /// Does the whole handshake on a blocking socket, whose own timeouts bound each step.
    pub fn shake_hands_by(&mut self, socket: &TcpStream, deadline: Instant) -> io::Result<()> {
        loop {
            match self.advance_handshake(socket) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                Err(_) if Instant::now() >= deadline => return Err(io::ErrorKind::WouldBlock.into()),
                Err(_) => {}
                Ok(()) => return Ok(()),
            }
        }
    }

    /// The certificate that the other end has proved to be its own.
    pub fn peer_certificate(&self) -> Option<&CertificateDer<'static>> {
        self.connection.peer_certificates()?.first()
    }

    /// Whether encrypted bytes are waiting for room in the socket.
    pub fn wants_write(&self) -> bool {
        self.connection.wants_write()
    }

    /// Appends at most `limit` bytes to `buffer`, and reads the socket at most once. Zero means the end of the stream.
    ///
    /// With fewer than `limit`, nothing that could be decrypted is left here.
    pub fn read(&mut self, socket: &TcpStream, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        let mut count = self.decrypt(socket, buffer, limit)?;
        self.was_receive_full = false;
        if count < limit && !self.has_ended {
            match self.receive(socket, limit.clamp(RECEIVE_BYTES_MIN, RECEIVE_BYTES_MAX)) {
                Ok(0) => self.has_ended = true,
                Ok(_) => count += self.decrypt(socket, buffer, limit - count)?,
                Err(error) if count == 0 => return Err(error),
                Err(error) => self.has_ended = error.kind() != io::ErrorKind::WouldBlock,
            }
        }
        if count == 0 && !self.has_ended { Err(io::ErrorKind::Interrupted.into()) } else { Ok(count) }
    }

    /// Like [`read`](Self::read), but leaves the bytes to be read again.
    pub fn peek(&mut self, socket: &TcpStream, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        let mut bytes = BytesMut::new();
        let count = self.read(socket, &mut bytes, limit)?;
        buffer.extend_from_slice(&bytes);
        bytes.extend_from_slice(&self.peeked);
        self.peeked = bytes;
        Ok(count)
    }

    /// Whether another read could give something, although the last was short and the socket has had no event since.
    pub fn may_have_more(&self) -> bool {
        self.was_receive_full || self.has_ended
    }

    /// Writes the front of `slices`. After a short count, the next call must start with the bytes that were left.
    ///
    /// While encrypted bytes wait for room, the count leaves out their last byte. The caller then waits for room, as for
    /// any short write, and the other end can never have received more than was counted.
    pub fn write(&mut self, socket: &TcpStream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush(socket)?;
        let mut copy = [IoSlice::new(&[]); SLICES_MAX];
        let mut rest = &mut copy[..slices.len()];
        rest.copy_from_slice(slices);
        let mut count = usize::from(std::mem::take(&mut self.owes_byte));
        IoSlice::advance_slices(&mut rest, count);
        while !rest.is_empty() {
            let encrypted = self.connection.writer().write_vectored(rest)?;
            if encrypted == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut rest, encrypted);
            count += encrypted;
            if let Err(error) = self.flush(socket) {
                self.owes_byte = true;
                return if count > 1 { Ok(count - 1) } else { Err(error) };
            }
        }
        Ok(count)
    }

    /// Tells the other end that the stream is whole, if the socket takes that at once.
    pub fn close(&mut self, socket: &TcpStream) {
        self.connection.send_close_notify();
        let _ = self.connection.write_tls(&mut Sender(socket, SendFlags::DONTWAIT));
    }

    /// The plain bytes of a blocking socket.
    pub fn over<'a>(&'a mut self, socket: &'a TcpStream) -> impl Read + Write + 'a {
        Blocking(self, socket)
    }

    fn receive(&mut self, socket: &TcpStream, bytes_max: usize) -> io::Result<usize> {
        self.received.reserve(bytes_max);
        let room = &mut self.received.spare_capacity_mut()[..bytes_max];
        let receive = || rustix::net::recv(socket, &mut *room, RecvFlags::empty()).map(|((read, _), _)| read.len());
        let count = retry_on_intr(receive)?;
        // SAFETY: `recv` has initialised the first `count` bytes of the spare capacity, and returned them as a slice.
        unsafe { self.received.set_len(self.received.len() + count) };
        self.was_receive_full = count == bytes_max;
        Ok(count)
    }

    /// Appends at most `limit` bytes of what has been received.
    fn decrypt(&mut self, socket: &TcpStream, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        let mut count = self.peeked.len().min(limit);
        buffer.extend_from_slice(&self.peeked[..count]);
        self.peeked.advance(count);
        while count < limit {
            let mut reader = self.connection.reader();
            let Ok(record) = reader.fill_buf() else { if self.decrypt_more(socket)? { continue } else { break } };
            let length = record.len().min(limit - count);
            if length == 0 {
                self.has_ended = true;
                break;
            }
            buffer.extend_from_slice(&record[..length]);
            reader.consume(length);
            count += length;
        }
        Ok(count)
    }

    /// Gives `rustls` some of what has been received. Returns false if there is nothing.
    fn decrypt_more(&mut self, socket: &TcpStream) -> io::Result<bool> {
        if self.received.is_empty() {
            return Ok(false);
        }
        let taken = self.connection.read_tls(&mut &self.received[..])?;
        self.received.advance(taken);
        if let Err(error) = self.connection.process_new_packets() {
            // The alert lets the other end name the cause too.
            let _ = self.connection.write_tls(&mut Sender(socket, SendFlags::DONTWAIT));
            return Err(Failure(error).into());
        }
        Ok(taken > 0)
    }

    fn flush(&mut self, socket: &TcpStream) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(&mut Sender(socket, SendFlags::empty()))?;
        }
        Ok(())
    }
}

/// The socket's own vectored write would raise SIGPIPE once the other end has gone.
struct Sender<'a>(&'a TcpStream, SendFlags);

impl Write for Sender<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let flags = self.1 | SendFlags::NOSIGNAL;
        Ok(retry_on_intr(|| rustix::net::sendmsg(self.0, slices, &mut SendAncillaryBuffer::default(), flags))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Blocking<'a>(&'a mut TlsLayer, &'a TcpStream);

impl Read for Blocking<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let (Self(layer, socket), mut bytes) = (self, BytesMut::new());
        // What is here already must not wait for the socket.
        if layer.decrypt(socket, &mut bytes, into.len())? == 0 && !into.is_empty() {
            while let Err(error) = layer.read(socket, &mut bytes, into.len()) {
                if error.kind() != io::ErrorKind::Interrupted {
                    return Err(error);
                }
            }
        }
        into[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }
}

impl Write for Blocking<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(self.1, &[IoSlice::new(bytes)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
