//! CRC-32C, which the `crc-fast` crate knows by its first use, iSCSI.

use crc_fast::CrcAlgorithm::Crc32Iscsi;
use crc_fast::Digest;

/// The CRC-32C that a PUT carries for its application data.
#[inline]
pub fn crc32c(data: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(data)
}

/// The CRC-32C of some bytes whose own is `crc`, followed by `data`.
pub fn crc32c_append(crc: u32, data: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(Crc32Iscsi, (!crc).into());
    digest.update(data);
    digest.finalize() as u32
}

/// The CRC-32C of two runs of bytes, one after the other, from that of each.
pub fn crc32c_combine(first: u32, second: u32, second_length: usize) -> u32 {
    crc_fast::checksum_combine(Crc32Iscsi, first.into(), second.into(), second_length as u64) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_check_value_comes_out_wherever_the_bytes_are_cut() {
        for (first, second) in (0..=9).map(|cut| b"123456789".split_at(cut)) {
            assert_eq!(crc32c_append(crc32c(first), second), 0xe306_9283);
            assert_eq!(crc32c_combine(crc32c(first), crc32c(second), second.len()), 0xe306_9283);
        }
    }
}
