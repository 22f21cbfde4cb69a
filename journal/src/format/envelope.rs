//! The start that member files, manifests and segment headers share, in every version.
//!
//! ```text
//! 0        8          12       16        20                  24
//! | magic  | checksum | length | version | required features | body ...
//! ```
//! The checksum covers bytes 12 to `length`. It is checked first, so damage is never taken for a newer version.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::FormatError;

const CHECKED_FROM: usize = 12;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Envelope {
    magic: [u8; 8],
    checksum: U32,
    length: U32,
    version: U32,
    required_features: U32,
}

const _: () = assert!(size_of::<Envelope>() == 24);

pub(super) fn wrap(magic: [u8; 8], version: u32, body: &[&[u8]]) -> Vec<u8> {
    let length = size_of::<Envelope>() + body.iter().map(|part| part.len()).sum::<usize>();
    let envelope = Envelope {
        magic,
        checksum: 0.into(),
        length: (length as u32).into(),
        version: version.into(),
        required_features: 0.into(),
    };
    let mut bytes = Vec::with_capacity(length);
    bytes.extend_from_slice(envelope.as_bytes());
    body.iter().for_each(|part| bytes.extend_from_slice(part));
    let checksum = crc_fast::crc32_iscsi(&bytes[CHECKED_FROM..]);
    bytes[magic.len()..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

/// Returns the version, which is at most `newest`, and the body. Bytes after the body are ignored.
pub(super) fn open(magic: [u8; 8], newest: u32, bytes: &[u8]) -> Result<(u32, &[u8]), FormatError> {
    if !bytes.starts_with(&magic) {
        return Err(FormatError::Magic);
    }
    let (envelope, _) = Envelope::ref_from_prefix(bytes).map_err(|_| FormatError::Damaged)?;
    let length = envelope.length.get() as usize;
    let body = bytes.get(size_of::<Envelope>()..length).ok_or(FormatError::Damaged)?;
    if crc_fast::crc32_iscsi(&bytes[CHECKED_FROM..length]) != envelope.checksum.get() {
        return Err(FormatError::Damaged);
    }
    match (envelope.version.get(), envelope.required_features.get()) {
        (0, _) => Err(FormatError::Damaged),
        (version, _) if version > newest => Err(FormatError::NewerVersion(version)),
        (version, 0) => Ok((version, body)),
        (_, features) => Err(FormatError::UnknownFeatures(features)),
    }
}
