//! Reads which directory a file belongs to, for a tool that has lost the member file.

use super::manifest::Manifest;
use super::segment::SegmentHeader;
use crate::disk::FileName;
use crate::error::FormatError;

/// The incarnation that a file names, and the segment size if it is a manifest. `bytes` are a whole manifest, or the
/// first block of a segment. It is `None` if they are damaged.
///
/// # Errors
/// A later release wrote the file.
pub fn identify(name: FileName, bytes: &[u8]) -> Result<Option<(u128, Option<u32>)>, FormatError> {
    if let FileName::Segment(_) = name {
        SegmentHeader::check_version(bytes)?;
        return Ok(SegmentHeader::decode(bytes).map(|header| (header.identity.incarnation, None)));
    }
    match Manifest::decode(bytes) {
        Ok(manifest) => Ok(Some((manifest.identity.incarnation, Some(manifest.geometry.segment_bytes)))),
        Err(error @ (FormatError::NewerVersion(_) | FormatError::UnknownFeatures(_))) => Err(error),
        Err(_) => Ok(None),
    }
}
