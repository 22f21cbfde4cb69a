//! A non-blocking connection with its two buffers, and what both text protocols are parsed with.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use tickspool_transport::Security;
use tickspool_transport::tls::TlsLayer;

/// No frame may be longer.
const INPUT_BYTES: usize = 256 << 10;
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
pub(super) const PAUSE: Duration = Duration::from_micros(200);

/// Why a parser gave no value.
#[derive(Debug)]
pub(super) enum Stop {
    /// The rest has yet to arrive.
    Incomplete,
    Failed(io::Error),
}

impl Stop {
    #[cold]
    pub(super) fn unexpected(bytes: &[u8]) -> Self {
        let start = &bytes[..bytes.len().min(300)];
        Self::Failed(io::Error::new(ErrorKind::InvalidData, format!("the server sent \"{}\"", start.escape_ascii())))
    }
}

/// Takes a line, and returns it without its CR LF.
#[inline]
pub(super) fn line<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Stop> {
    let (line, rest) = input.split_at(memchr::memchr(b'\n', input).ok_or(Stop::Incomplete)? + 1);
    *input = rest;
    line.strip_suffix(b"\r\n").ok_or_else(|| Stop::unexpected(line))
}

/// Takes `length` bytes of any kind, and the CR LF that follows them.
#[inline]
pub(super) fn counted<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8], Stop> {
    let (bytes, rest) = input.split_at_checked(length.saturating_add(2)).ok_or(Stop::Incomplete)?;
    *input = rest;
    bytes.strip_suffix(b"\r\n").ok_or_else(|| Stop::unexpected(bytes))
}

#[inline]
pub(super) fn number(digits: &[u8]) -> Option<usize> {
    let push = |sum: usize, digit: &u8| sum.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)? as usize);
    digits.iter().try_fold(0, push).filter(|_| !digits.is_empty())
}

pub(super) struct Socket {
    stream: TcpStream,
    /// With the buffer that it decrypts into.
    tls: Option<(TlsLayer, BytesMut)>,
    pub(super) output: Vec<u8>,
    written: usize,
    input: Box<[u8]>,
    unparsed: Range<usize>,
}

impl Socket {
    pub(super) fn connect(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let input = vec![0; INPUT_BYTES].into();
        Ok(Self { stream, tls: None, output: Vec::new(), written: 0, input, unparsed: 0..0 })
    }

    /// Does a TLS handshake, and encrypts all that follows.
    pub(super) fn start_tls(&mut self, security: &Security) -> io::Result<()> {
        let mut layer = security.begin_tls(&self.stream.peer_addr()?.to_string())?;
        self.stream.set_nonblocking(false)?;
        self.stream.set_read_timeout(Some(TIMEOUT))?;
        layer.shake_hands_by(&self.stream, Instant::now() + TIMEOUT)?;
        self.tls = Some((layer, BytesMut::with_capacity(INPUT_BYTES)));
        self.stream.set_nonblocking(true)
    }

    /// Writes as much of the output as the kernel takes.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        if self.written < self.output.len() {
            let unwritten = &self.output[self.written..];
            self.written += moved(match &mut self.tls {
                Some((layer, _)) => layer.write(&self.stream, &[IoSlice::new(unwritten)]),
                None => self.stream.write(unwritten),
            })?;
            if self.written >= self.output.len() / 2 {
                self.output.drain(..std::mem::take(&mut self.written));
            }
        }
        Ok(())
    }

    /// Flushes and reads once. It tells whether anything came.
    pub(super) fn exchange(&mut self) -> io::Result<bool> {
        self.flush()?;
        self.input.copy_within(self.unparsed.clone(), 0);
        let kept = self.unparsed.len();
        if kept == INPUT_BYTES {
            return Err(io::Error::new(ErrorKind::InvalidData, "the server sent a frame of over 256 KiB"));
        }
        let room = &mut self.input[kept..];
        let read = match &mut self.tls {
            Some((layer, decrypted)) => layer.read(&self.stream, decrypted, room.len()).inspect(|&count| {
                room[..count].copy_from_slice(decrypted);
                decrypted.clear();
            }),
            None => self.stream.read(room),
        };
        self.unparsed = 0..kept + moved(read)?;
        Ok(self.unparsed.end > kept)
    }

    /// Gives `parser` the unparsed input, and the output to answer in. What an incomplete parse took is put back.
    #[inline]
    pub(super) fn parse<T>(
        &mut self,
        parser: impl FnOnce(&mut &[u8], &mut Vec<u8>) -> Result<T, Stop>,
    ) -> io::Result<Option<T>> {
        let mut input = &self.input[self.unparsed.clone()];
        match parser(&mut input, &mut self.output) {
            Ok(value) => {
                self.unparsed.start = self.unparsed.end - input.len();
                Ok(Some(value))
            }
            Err(Stop::Incomplete) => Ok(None),
            Err(Stop::Failed(error)) => Err(error),
        }
    }

    /// Applies `parser` until the input runs out.
    #[inline]
    pub(super) fn parse_all(
        &mut self,
        mut parser: impl FnMut(&mut &[u8], &mut Vec<u8>) -> Result<(), Stop>,
    ) -> io::Result<()> {
        while self.parse(&mut parser)?.is_some() {}
        Ok(())
    }

    /// Waits for `parser` to succeed. This is for before and after a run.
    pub(super) fn wait_for<T>(
        &mut self,
        mut parser: impl FnMut(&mut &[u8], &mut Vec<u8>) -> Result<T, Stop>,
    ) -> io::Result<T> {
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            match self.parse(&mut parser)? {
                Some(value) => return Ok(value),
                None if self.exchange()? => {}
                None => std::thread::sleep(PAUSE),
            }
        }
        Err(io::Error::new(ErrorKind::TimedOut, "the server did not answer"))
    }
}

fn moved(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the server closed the connection")),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        result => result,
    }
}

/// Checks that a parser takes all of `frame` and no more, waits at every shorter length, and survives any damage.
#[cfg(test)]
pub(super) fn check_framing(frame: &[u8], parser: impl Fn(&mut &[u8]) -> Result<(), Stop>) {
    let followed = [frame, b"next"].concat();
    let mut input = &followed[..];
    parser(&mut input).unwrap();
    assert_eq!(input, b"next");
    for length in 0..frame.len() {
        assert!(matches!(parser(&mut &frame[..length]), Err(Stop::Incomplete)), "{length} bytes");
    }
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut damaged = frame.to_vec();
        for _ in 0..random.usize(1..4) {
            damaged[random.usize(..frame.len())] = *random.choice(b"\r\n $*:-0919\xff").unwrap();
        }
        let mut input = &damaged[..];
        assert!(parser(&mut input).is_err() || input.len() < damaged.len(), "it would loop on {damaged:?}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_digits_that_fit() {
        assert_eq!([&b"0"[..], b"1024"].map(number), [Some(0), Some(1024)]);
        assert_eq!([&b""[..], b"-1", b"1a", b"99999999999999999999"].map(number), [None; 4]);
    }

    #[test]
    fn a_wrong_ending_fails_and_a_huge_length_waits() {
        assert!(matches!(line(&mut &b"+OK\n"[..]), Err(Stop::Failed(_))));
        assert!(matches!(counted(&mut &b"abcde"[..], 3), Err(Stop::Failed(_))));
        assert!(matches!(counted(&mut &b"abc\r\n"[..], usize::MAX), Err(Stop::Incomplete)));
    }
}
