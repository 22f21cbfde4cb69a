//! The member file, which identifies a data directory and fixes its geometry.
//!
//! ```text
//! 0          24           40            56          64           68            72              76          80
//! | envelope | cluster id | incarnation | member id | partitions | block bytes | segment bytes | formatted |
//! ```

use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::envelope;
use super::geometry::Geometry;
use crate::{BLOCK_BYTES, FormatError};

const MAGIC: [u8; 8] = *b"TSPLMEMB";
const VERSION: u32 = 1;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Body {
    cluster_id: U128,
    incarnation: U128,
    member_id: U64,
    partition_count: U32,
    block_bytes: U32,
    segment_bytes: U32,
    formatted: U32,
}

const _: () = assert!(size_of::<Body>() == 56);

/// The contents of a data directory's member file. The caller stores it, by write, sync and rename.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberFile {
    /// The cluster's id, if the member began as a lone node. It is 0 for one made with peers, whose log has the id.
    pub cluster_id: u128,
    /// The member's id in the cluster.
    pub member_id: u64,
    /// Drawn at random for each new data directory. Every manifest and segment repeats it.
    pub incarnation: u128,
    /// The number of partitions; at least 1.
    pub partition_count: u32,
    /// The size of every segment, from [`segment_bytes_for`](crate::segment_bytes_for). A simulation may choose any
    /// multiple of 4 KiB from 64 KiB.
    pub segment_bytes: u32,
    /// Whether every partition has been formatted. Store `false` first, open the partitions with
    /// [`OpenMode::New`](crate::OpenMode::New), then store `true`: a first start can then be cut short anywhere.
    pub formatted: bool,
}

impl MemberFile {
    /// The file's bytes.
    pub fn encode(&self) -> Vec<u8> {
        let body = Body {
            cluster_id: self.cluster_id.into(),
            incarnation: self.incarnation.into(),
            member_id: self.member_id.into(),
            partition_count: self.partition_count.into(),
            block_bytes: BLOCK_BYTES.into(),
            segment_bytes: self.segment_bytes.into(),
            formatted: u32::from(self.formatted).into(),
        };
        envelope::wrap(MAGIC, VERSION, &[body.as_bytes()])
    }

    /// Parses a member file.
    ///
    /// # Errors
    /// If the bytes are damaged, or need a later release.
    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let body = Body::ref_from_bytes(envelope::open(MAGIC, VERSION, bytes)?.1).map_err(|_| FormatError::Damaged)?;
        let geometry = Geometry::new(body.segment_bytes.get()).ok_or(FormatError::Damaged)?;
        if body.block_bytes != BLOCK_BYTES || body.partition_count == 0 {
            return Err(FormatError::Damaged);
        }
        Ok(Self {
            cluster_id: body.cluster_id.get(),
            member_id: body.member_id.get(),
            incarnation: body.incarnation.get(),
            partition_count: body.partition_count.get(),
            segment_bytes: geometry.segment_bytes,
            formatted: body.formatted != 0,
        })
    }
}
