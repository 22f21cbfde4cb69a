//! What stands in for TLS in a build without the `tls` feature. No layer can be made, so no caller needs a `cfg`.

#![expect(missing_docs, reason = "the real layer has the docs")]

use std::io::{self, IoSlice, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::Instant;

use bytes::BytesMut;

#[derive(Debug)]
pub enum TlsLayer {}

impl TlsLayer {
    pub(crate) fn for_client(_: &str, _: Option<&Path>, _: Option<(&Path, &Path)>) -> io::Result<Self> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "this client was built without its `tls` feature"))
    }

    pub fn advance_handshake(&mut self, _: &TcpStream) -> io::Result<()> {
        match *self {}
    }

    pub fn shake_hands_by(&mut self, _: &TcpStream, _: Instant) -> io::Result<()> {
        match *self {}
    }

    pub fn wants_write(&self) -> bool {
        match *self {}
    }

    pub fn read(&mut self, _: &TcpStream, _: &mut BytesMut, _: usize) -> io::Result<usize> {
        match *self {}
    }

    pub fn write(&mut self, _: &TcpStream, _: &[IoSlice<'_>]) -> io::Result<usize> {
        match *self {}
    }

    pub fn close(&mut self, _: &TcpStream) {
        match *self {}
    }

    pub fn over<'a>(&'a mut self, socket: &'a TcpStream) -> impl Read + Write + 'a {
        socket
    }
}
