//! The bytes of a message: its number and due time, then text that compresses as a feed of quotes does.
//!
//! ```text
//! | number: u64 LE | due, in ns since the run began: u64 LE | quotes ... |
//! ```

use std::io::Write;

pub(crate) const STAMP_BYTES: usize = 16;

/// A payload of `size` bytes, the same on every run, with room for a stamp.
pub(crate) fn template(size: usize) -> Vec<u8> {
    const SYMBOLS: [&str; 8] = ["VOD.L", "BP.L", "AAPL", "MSFT", "SAP.DE", "7203.T", "NESN.S", "RIO.AX"];
    let mut random = fastrand::Rng::with_seed(1);
    let mut bytes = vec![0; STAMP_BYTES];
    while bytes.len() < size {
        let (symbol, bid, lots) = (SYMBOLS[random.usize(..SYMBOLS.len())], random.u32(1000..99_999), random.u32(1..99));
        write!(bytes, r#"{{"sym":"{symbol}","bid":{bid},"ask":{},"qty":{lots}00}}"#, bid + random.u32(1..9))
            .expect("a vector takes any write");
    }
    bytes.truncate(size);
    bytes
}

#[inline]
pub(crate) fn write_stamp(payload: &mut [u8], number: u64, due_ns: u64) {
    payload[..STAMP_BYTES].copy_from_slice(&(u128::from(due_ns) << 64 | u128::from(number)).to_le_bytes());
}

/// The number and the due time.
#[inline]
pub(crate) fn read_stamp(payload: &[u8]) -> Option<(u64, u64)> {
    let stamp = u128::from_le_bytes(*payload.first_chunk()?);
    Some((stamp as u64, (stamp >> 64) as u64))
}
