//! What one node reads from another. Each message that decodes must encode to bytes that decode to the same.

#![no_main]

use std::io::{self, IoSlice};

use bytes::BytesMut;
use tickspool_shard::{Network, echo_peer_messages};
use tickspool_wire::crc32c;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&piece, bytes)) = input.split_first() else { return };
    // The input is taken as a stream, and as the body of one frame, since the fuzzer cannot guess checksums.
    let framed = [frame(&[0], u64::MAX), frame(bytes, 0)].concat();
    for stream in [bytes, &framed] {
        let canonical = echo(&echo(stream, usize::from(piece) + 1), 4096);
        assert_eq!(echo(&canonical, 4096), canonical);
    }
});

/// A stream starts with a greeting, which is checksummed as if it lay at the greatest offset.
fn frame(body: &[u8], offset: u64) -> Vec<u8> {
    let fields = [(body.len() as u32).to_le_bytes(), crc32c(body).to_le_bytes()].concat();
    let header_checksum = crc32c(&[&fields[..], &offset.to_le_bytes()].concat());
    [&fields[..], &header_checksum.to_le_bytes(), body].concat()
}

fn echo(input: &[u8], piece: usize) -> Vec<u8> {
    let mut pipe = Pipe { input, piece, output: Vec::new() };
    echo_peer_messages(&mut pipe, ()).unwrap();
    pipe.output
}

/// Gives its input in pieces, and then ends.
struct Pipe<'a> {
    input: &'a [u8],
    piece: usize,
    output: Vec<u8>,
}

impl Network for Pipe<'_> {
    type Socket = ();

    fn watch(&mut self, (): &mut (), _: u64) -> io::Result<()> {
        Ok(())
    }

    fn unwatch(&mut self, (): &()) {}

    fn read(&mut self, (): &mut (), buffer: &mut BytesMut, _: usize) -> io::Result<usize> {
        let piece = self.input.split_off(..self.piece.min(self.input.len())).unwrap();
        buffer.extend_from_slice(piece);
        Ok(piece.len())
    }

    fn write(&mut self, (): &mut (), slices: &[IoSlice<'_>]) -> io::Result<usize> {
        io::Write::write_vectored(&mut self.output, slices)
    }
}
