//! The envelope of all that a mode saves.
//!
//! ```text
//! | 8 bytes that name kind and version | a header, in postcard's format | any bytes | CRC-32C of all that, LE |
//! ```

use serde::{Deserialize, Serialize};
use tickspool_wire::crc32c;

use crate::error::LogFault;

pub(crate) type Magic = [u8; 8];

pub(crate) fn seal(magic: Magic, header: &impl Serialize, rest: &[u8]) -> Vec<u8> {
    let mut bytes = postcard::to_extend(header, magic.to_vec()).expect("a header is plain data");
    bytes.extend_from_slice(rest);
    bytes.extend_from_slice(&crc32c(&bytes).to_le_bytes());
    bytes
}

pub(crate) fn unseal<'a, Header: Deserialize<'a>>(
    magic: Magic,
    bytes: &'a [u8],
) -> Result<(Header, &'a [u8]), LogFault> {
    let (sealed, crc) = bytes.split_last_chunk().ok_or(LogFault::Damaged)?;
    if sealed.len() < magic.len() || crc32c(sealed) != u32::from_le_bytes(*crc) {
        return Err(LogFault::Damaged);
    }
    postcard::take_from_bytes(sealed.strip_prefix(&magic).ok_or(LogFault::OtherFormat)?).map_err(|_| LogFault::Damaged)
}
