//! Reusable zlib and LZ4 codecs.

use flate2::{FlushCompress, FlushDecompress, Status};
use lz4_flex::block::{CompressTable, DecompressError};

use crate::{Compression, DATA_BYTES_MAX};

/// Compresses payloads. Each algorithm's tables are allocated on first use and then reused.
#[derive(Default)]
pub struct Compressor {
    zlib: Option<flate2::Compress>,
    lz4: Option<Box<CompressTable>>,
}

impl Compressor {
    /// A compressor that holds no memory yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `input`, compressed, to `out` if that makes it smaller. Otherwise returns false and appends nothing.
    pub fn compress(&mut self, compression: Compression, input: &[u8], out: &mut Vec<u8>) -> bool {
        let start = out.len();
        let written = match compression {
            Compression::None => None,
            Compression::Zlib => self.zlib(input, out),
            Compression::Lz4 => self.lz4(input, out),
        };
        let written = written.filter(|&written| written < input.len());
        out.truncate(start + written.unwrap_or(0));
        written.is_some()
    }

    fn zlib(&mut self, input: &[u8], out: &mut Vec<u8>) -> Option<usize> {
        let stream = self.zlib.get_or_insert_with(|| flate2::Compress::new(flate2::Compression::default(), true));
        stream.reset();
        let start = out.len();
        // Room for the worst case, so that the stream always ends and is never reset halfway.
        out.resize(start + input.len() + input.len() / 8 + 64, 0);
        let status = stream.compress(input, &mut out[start..], FlushCompress::Finish).ok()?;
        (status == Status::StreamEnd).then(|| stream.total_out() as usize)
    }

    fn lz4(&mut self, input: &[u8], out: &mut Vec<u8>) -> Option<usize> {
        out.extend_from_slice(&u32::try_from(input.len()).ok()?.to_le_bytes());
        let start = out.len();
        out.resize(start + lz4_flex::block::get_maximum_output_size(input.len()), 0);
        let table = self.lz4.get_or_insert_default();
        Some(4 + lz4_flex::block::compress_into_with_table(input, &mut out[start..], table).ok()?)
    }
}

impl std::fmt::Debug for Compressor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Compressor").finish_non_exhaustive()
    }
}

/// Why compressed data cannot be expanded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ExpandError {
    /// It is damaged, cut short or followed by other bytes.
    #[error("the compressed data is corrupt")]
    Corrupt,
    /// The result would be over [`DATA_BYTES_MAX`].
    #[error("the compressed data expands beyond {DATA_BYTES_MAX} bytes")]
    TooLarge,
}

/// Expands payloads. Its memory follows the real output, never a size that is only announced.
#[derive(Debug, Default)]
pub struct Decompressor {
    zlib: Option<flate2::Decompress>,
}

impl Decompressor {
    /// A decompressor that holds no memory yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `input`, expanded to at most [`DATA_BYTES_MAX`], to `out`, which is left as it was on an error.
    pub fn expand(&mut self, compression: Compression, input: &[u8], out: &mut Vec<u8>) -> Result<(), ExpandError> {
        let start = out.len();
        let written = match compression {
            Compression::None => {
                out.extend_from_slice(input);
                Ok(input.len())
            }
            Compression::Zlib => self.zlib(input, out),
            Compression::Lz4 => lz4(input, out),
        };
        out.truncate(start + written.unwrap_or(0));
        written.map(drop)
    }

    fn zlib(&mut self, input: &[u8], out: &mut Vec<u8>) -> Result<usize, ExpandError> {
        let stream = self.zlib.get_or_insert_with(|| flate2::Decompress::new(true));
        stream.reset(true);
        let start = out.len();
        // One byte beyond the limit tells a result of exactly the limit from a larger one.
        for room in rooms(input.len(), DATA_BYTES_MAX + 1) {
            resize_exact(out, start + room);
            let (read, written) = (stream.total_in() as usize, stream.total_out() as usize);
            let status = stream.decompress(&input[read..], &mut out[start + written..], FlushDecompress::None);
            let (read, written) = (stream.total_in() as usize, stream.total_out() as usize);
            match status {
                Ok(Status::StreamEnd) if written > DATA_BYTES_MAX => break,
                Ok(Status::StreamEnd) if read == input.len() => return Ok(written),
                Ok(Status::Ok | Status::BufError) if written == room => {}
                _ => return Err(ExpandError::Corrupt),
            }
        }
        Err(ExpandError::TooLarge)
    }
}

fn lz4(input: &[u8], out: &mut Vec<u8>) -> Result<usize, ExpandError> {
    let (announced, block) = input.split_first_chunk().ok_or(ExpandError::Corrupt)?;
    let announced = u32::from_le_bytes(*announced) as usize;
    if announced > DATA_BYTES_MAX {
        return Err(ExpandError::TooLarge);
    }
    let start = out.len();
    // A block cannot be resumed, so each try starts again. Doubling keeps the total work within twice the last.
    for room in rooms(input.len(), announced) {
        resize_exact(out, start + room);
        match lz4_flex::block::decompress_into(block, &mut out[start..]) {
            Ok(written) if written == announced => return Ok(written),
            Err(DecompressError::OutputTooSmall { .. }) => {}
            _ => break,
        }
    }
    Err(ExpandError::Corrupt)
}

/// The output sizes to try: a guess from the input's size, doubled up to `limit`.
fn rooms(input_len: usize, limit: usize) -> impl Iterator<Item = usize> {
    let first = input_len.saturating_mul(4).max(4096).min(limit);
    std::iter::successors(Some(first), move |&room| (room < limit).then(|| (room * 2).min(limit)))
}

/// Grows `out` without the spare capacity that would double the limit.
fn resize_exact(out: &mut Vec<u8>, length: usize) {
    out.reserve_exact(length - out.len());
    out.resize(length, 0);
}
