//! The byte layouts on disk. All integers are little-endian, and all checksums are CRC-32C.

mod envelope;
pub(crate) mod frame;
mod geometry;
pub(crate) mod identify;
pub(crate) mod manifest;
pub(crate) mod member;
pub(crate) mod segment;

pub(crate) use self::geometry::Geometry;
pub(crate) use self::segment::Identity;
