//! Reads one segment file from front to back, with read-ahead, and parses what it finds.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::{Bytes, BytesMut};

use crate::format::Geometry;
use crate::format::frame::{FRAME_HEADER_BYTES, FrameHeader, frame_offset};
use crate::format::segment::{SegmentHeader, SegmentKey};
use crate::task::{Io, PendingRequest};
use crate::{BLOCK_BYTES, Corruption, DiskOp, Entry, Fault, FileName, JournalError};

const CHUNK_BYTES: u32 = 1 << 20;
const READS_AHEAD: usize = 4;

/// A frame whose every checksum holds.
pub(crate) struct IntactFrame {
    pub(crate) header: FrameHeader,
    pub(crate) checksum: u32,
    /// Each entry with the offset of its data.
    pub(crate) entries: Vec<(Entry, u32)>,
    /// Where the next frame would start.
    pub(crate) end: u32,
}

/// Holds the bytes from the last offset asked for onward. Going back is allowed, and reads again.
pub(crate) struct Reader {
    io: Io,
    pub(crate) file: FileName,
    geometry: Geometry,
    /// Nothing at or after this offset is read.
    limit: u32,
    /// Whether a block that cannot be read counts as zeros, in place of an error.
    tolerant: bool,
    chunks: VecDeque<Bytes>,
    /// The offsets that `chunks` covers.
    held: Range<u32>,
    /// Reads in flight for the bytes after `held`, each with its length.
    ahead: VecDeque<(PendingRequest, u32)>,
}

impl Reader {
    pub(crate) fn new(io: &Io, file: FileName, geometry: Geometry, limit: u32) -> Self {
        let (chunks, ahead) = (VecDeque::new(), VecDeque::new());
        Self { io: io.clone(), file, geometry, limit, tolerant: false, chunks, held: 0..0, ahead }
    }

    pub(crate) fn tolerant(self) -> Self {
        Self { tolerant: true, ..self }
    }

    /// The bytes of a range that ends within the limit.
    pub(crate) async fn bytes(&mut self, offset: u32, length: u32) -> Result<Bytes, JournalError> {
        let end = offset + length;
        assert!(end <= self.limit);
        if offset < self.held.start || offset > self.held.end + CHUNK_BYTES {
            let start = offset - offset % BLOCK_BYTES;
            self.chunks.clear();
            self.ahead.clear();
            self.held = start..start;
        }
        while self.held.end < end {
            self.fetch().await?;
        }
        while let Some(passed) = self.chunks.pop_front_if(|chunk| self.held.start + chunk.len() as u32 <= offset) {
            self.held.start += passed.len() as u32;
        }
        let (mut skip, length) = ((offset - self.held.start) as usize, length as usize);
        if let Some(first) = self.chunks.front().filter(|first| skip + length <= first.len()) {
            return Ok(first.slice(skip..skip + length));
        }
        let mut joined = BytesMut::with_capacity(length);
        for chunk in &self.chunks {
            joined.extend_from_slice(&chunk[skip..chunk.len().min(skip + length - joined.len())]);
            skip = 0;
        }
        Ok(joined.freeze())
    }

    fn read(&self, offset: u32, length: u32) -> PendingRequest {
        self.io.submit(DiskOp::Read { file: self.file, offset: offset.into(), length: length as usize })
    }

    async fn fetch(&mut self) -> Result<(), JournalError> {
        let mut offset = self.held.end + self.ahead.iter().map(|(_, length)| length).sum::<u32>();
        while self.ahead.len() < READS_AHEAD && offset < self.limit {
            let length = CHUNK_BYTES.min(self.limit - offset);
            self.ahead.push_back((self.read(offset, length), length));
            offset += length;
        }
        let (request, length) = self.ahead.pop_front().expect("the range ends within the limit");
        let chunk = match request.reply().await.map(|reply| reply.into_data()) {
            Ok(data) if data.len() == length as usize => data,
            Ok(data) if self.tolerant => zero_filled(&data, length),
            Ok(data) => return Err(Fault::Short.at(self.file, self.held.end + data.len() as u32).into()),
            Err(_) if self.tolerant => self.read_by_block(self.held.end, length).await,
            Err(error) => return Err(error),
        };
        self.chunks.push_back(chunk);
        self.held.end += length;
        Ok(())
    }

    /// One bad sector fails a whole read. This saves the blocks around it.
    async fn read_by_block(&self, offset: u32, length: u32) -> Bytes {
        let mut chunk = BytesMut::with_capacity(length as usize);
        for block in (offset..offset + length).step_by(BLOCK_BYTES as usize) {
            let data = self.read(block, BLOCK_BYTES).outcome().await.map(|reply| reply.into_data());
            chunk.extend_from_slice(&zero_filled(&data.unwrap_or_default(), BLOCK_BYTES));
        }
        chunk.freeze()
    }

    pub(crate) async fn segment_header(&mut self) -> Result<Option<SegmentHeader>, JournalError> {
        let block = self.bytes(0, BLOCK_BYTES).await?;
        SegmentHeader::check_version(&block).map_err(|error| JournalError::Unsupported { file: self.file, error })?;
        Ok(SegmentHeader::decode(&block))
    }

    /// The frame header at a block boundary and its checksum, from whichever use of the file.
    pub(crate) async fn any_frame_header(&mut self, offset: u32) -> Result<Option<(FrameHeader, u32)>, JournalError> {
        if offset >= self.limit {
            return Ok(None);
        }
        let bytes = self.bytes(offset, FRAME_HEADER_BYTES).await?;
        Ok(FrameHeader::decode(&bytes, offset, self.geometry.segment_bytes))
    }

    /// The frame header at a block boundary and its checksum, if it belongs to the segment `key`.
    pub(crate) async fn frame_header(
        &mut self,
        key: SegmentKey,
        offset: u32,
    ) -> Result<Option<(FrameHeader, u32)>, JournalError> {
        Ok(self.any_frame_header(offset).await?.filter(|(header, _)| header.key == key))
    }

    /// Checks all of the write that starts at `offset`: one frame, after the segment header if `offset` is 0.
    ///
    /// The inner error is what would be wrong if that write had once been durable.
    pub(crate) async fn frame(
        &mut self,
        key: SegmentKey,
        offset: u32,
    ) -> Result<Result<IntactFrame, Corruption>, JournalError> {
        if offset == 0 && self.segment_header().await?.is_none_or(|header| header.key != key) {
            return Ok(Err(Fault::SegmentHeader.at(self.file, 0u32)));
        }
        let offset = frame_offset(offset);
        let found = self.frame_header(key, offset).await?;
        let Some((header, checksum)) = found.filter(|(header, _)| offset + header.length <= self.limit) else {
            return Ok(Err(Fault::Frame.at(self.file, offset)));
        };
        let entries = header.entries(&self.bytes(offset, header.length).await?, offset);
        Ok(entries
            .map(|entries| IntactFrame { header, checksum, entries, end: offset + header.padded_length() })
            .map_err(|damaged| Fault::Entry.at(self.file, damaged)))
    }
}

fn zero_filled(data: &[u8], length: u32) -> Bytes {
    let mut filled = data.to_vec();
    filled.resize(length as usize, 0);
    filled.into()
}
