//! The byte layouts on disk. All integers are little-endian, and all checksums are CRC-32C.

mod envelope;
pub(crate) mod frame;
pub(crate) mod manifest;
pub(crate) mod member;
pub(crate) mod segment;
