//! The checksummed frame in which everything travels between two nodes.
//!
//! ```text
//! 0        4               8                 12
//! | length | body checksum | header checksum | body, in postcard's encoding |      (little-endian, CRC-32C)
//! ```
//!
//! The header has a checksum of its own, so that a changed length is noticed before anyone waits for that many bytes.
//! That checksum also covers the frame's offset in its stream, so a frame that is lost or repeated whole is noticed too.

use bytes::{BufMut, BytesMut};
use serde::Serialize;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(super) const HEADER_BYTES: usize = size_of::<Header>();
/// This leaves room for the largest log entry and the message around it.
pub(super) const BODY_BYTES_MAX: usize = 80 << 20;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    length: U32,
    body_checksum: U32,
    header_checksum: U32,
}

const _: () = assert!(HEADER_BYTES == 12);

impl Header {
    fn new(length: u32, body_checksum: u32, offset: u64) -> Self {
        let covered = u128::from(offset) << 64 | u128::from(body_checksum) << 32 | u128::from(length);
        let header_checksum = tickspool_wire::crc32c(&covered.to_le_bytes());
        Self { length: length.into(), body_checksum: body_checksum.into(), header_checksum: header_checksum.into() }
    }
}

/// What the front of the input holds.
pub(super) enum Parsed<'a> {
    /// The body of a whole frame whose checksums hold.
    Whole(&'a [u8]),
    /// The start of a frame. Its body has this length, or 0 while the header is incomplete.
    Partial(usize),
    /// These bytes are not the ones that were sent.
    Altered,
}

/// Appends a frame that will lie at `offset` in its stream.
pub(super) fn write(body: &impl Serialize, offset: u64, output: &mut BytesMut) {
    let start = output.len();
    output.put_bytes(0, HEADER_BYTES);
    postcard::to_io(body, output.writer()).expect("peer messages are plain data");
    let (header, body) = output[start..].split_at_mut(HEADER_BYTES);
    header.copy_from_slice(header_for(body, offset).as_slice());
}

pub(super) fn header_for(body: &[u8], offset: u64) -> [u8; HEADER_BYTES] {
    zerocopy::transmute!(Header::new(body.len() as u32, tickspool_wire::crc32c(body), offset))
}

/// Looks at the frame that starts `input`, and that should lie at `offset` in its stream.
pub(super) fn parse(input: &[u8], offset: u64) -> Parsed<'_> {
    let Ok((header, rest)) = Header::ref_from_prefix(input) else { return Parsed::Partial(0) };
    let (length, body_checksum) = (header.length.get(), header.body_checksum.get());
    if Header::new(length, body_checksum, offset).as_bytes() != header.as_bytes() || length as usize > BODY_BYTES_MAX {
        return Parsed::Altered;
    }
    match rest.get(..length as usize) {
        Some(body) if tickspool_wire::crc32c(body) == body_checksum => Parsed::Whole(body),
        Some(_) => Parsed::Altered,
        None => Parsed::Partial(length as usize),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_has_its_golden_bytes_and_is_whole_only_at_its_own_offset() {
        let mut bytes = BytesMut::new();
        write(b"123456789", 7, &mut bytes);
        // The body's checksum is CRC-32C's published check value.
        let fields = [9, 0, 0, 0, 0x83, 0x92, 0x06, 0xe3];
        let header_checksum = tickspool_wire::crc32c(&[fields, 7u64.to_le_bytes()].concat());
        assert_eq!(bytes, [&fields[..], &header_checksum.to_le_bytes(), b"123456789"].concat());
        assert!(matches!(parse(&bytes, 7), Parsed::Whole(b"123456789")));
        assert!(matches!(parse(&bytes, 8), Parsed::Altered));
    }

    #[test]
    fn a_length_over_the_limit_is_refused_before_its_bytes_come() {
        let header = |length: usize| Header::new(length as u32, 0, 0);
        assert!(matches!(parse(header(BODY_BYTES_MAX).as_bytes(), 0), Parsed::Partial(BODY_BYTES_MAX)));
        assert!(matches!(parse(header(BODY_BYTES_MAX + 1).as_bytes(), 0), Parsed::Altered));
    }
}
