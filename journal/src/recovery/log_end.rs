//! Decides what it means that the next frame of the log is not where the last one ended.

use crate::format::Geometry;
use crate::format::frame::{FrameHeader, frame_offset};
use crate::format::manifest::{ListedSegment, LogPoint, Manifest};
use crate::format::segment::SegmentHeader;
use crate::reader::Reader;
use crate::task::Io;
use crate::{BLOCK_BYTES, Corruption, Fault, JournalError, Location};

/// What the first two blocks of a segment show.
pub(super) struct SegmentStart {
    header: Option<SegmentHeader>,
    /// The number of the first frame, if the header or that frame's own header is intact.
    first_frame: Option<u64>,
}

impl SegmentStart {
    /// Reads two blocks only, so that a prepared segment costs a restart nothing. Damage to both goes unseen only in
    /// the moment before the manifest is rewritten, which happens after the first frame of every segment.
    pub(super) async fn read(io: &Io, geometry: Geometry, segment: &ListedSegment) -> Result<Self, JournalError> {
        let mut reader = Reader::new(io, segment.file.name(), geometry, 2 * BLOCK_BYTES);
        let header = reader.segment_header().await?.filter(|header| header.key == segment.key);
        let frame = reader.frame_header(segment.key, BLOCK_BYTES).await?;
        let first_frame = header.map(|header| header.first_frame).or(frame.map(|(frame, _)| frame.number));
        Ok(Self { header, first_frame })
    }

    /// Whether the log goes on in this segment from `end`.
    pub(super) fn continues(&self, end: LogPoint) -> bool {
        self.first_frame == Some(end.frame)
            && self.header.is_none_or(|header| header.previous == Some((end.segment, end.offset)))
    }
}

/// What unfinished writes have left after the end of the log.
pub(super) struct TornTail {
    /// Where they start, if they left a trace.
    pub(super) location: Option<Location>,
    /// The offsets of the frames that were written beside the missing one, and whose headers arrived.
    pub(super) stranded: Vec<u32>,
}

/// The log has no intact frame `frame`. Fails if anything vouches for that frame (cases L6 to L9); otherwise the log
/// ends before it (cases L1 to L4, and L10).
///
/// `reader` and `offset` are where the frame should be, in the first of `segments`; the others are the later ones.
pub(super) async fn classify(
    io: &Io,
    manifest: &Manifest,
    segments: &[ListedSegment],
    (mut reader, offset): (Reader, u32),
    frame: u64,
    mut damage: Corruption,
) -> Result<TornTail, JournalError> {
    let geometry = manifest.geometry;
    let mut location = (damage.fault == Fault::Entry).then_some(damage.location);
    let traces = frame_headers(&mut reader, &segments[0], offset, geometry).await?;
    if !traces.is_empty() || (offset == 0 && damage.fault != Fault::SegmentHeader) {
        location = Some(Location { file: reader.file, offset: offset.into() });
    }
    let mut vouched = manifest.vouched_frame.max(newest_vouched(&traces));
    for (distance, later) in segments[1..].iter().enumerate() {
        let start = SegmentStart::read(io, geometry, later).await?;
        if start.first_frame.is_none() && later.end == 0 {
            continue;
        }
        // The manifest saw this segment end here and the next one begun, so it is the next one's start that is gone.
        if distance == 0 && later.end > 0 && segments[0].end == offset {
            damage = Fault::SegmentHeader.at(later.file.name(), 0u32);
        }
        let mut reader = Reader::new(io, later.file.name(), geometry, geometry.segment_bytes);
        let later_traces = frame_headers(&mut reader, later, 0, geometry).await?;
        let before_segment = start.first_frame.map_or(0, |first| first.saturating_sub(1));
        vouched = vouched.max(before_segment).max(newest_vouched(&later_traces));
    }
    if vouched >= frame {
        return Err(damage.into());
    }
    let stranded = traces.into_iter().map(|(at, _)| at).filter(|&at| at > frame_offset(offset)).collect();
    Ok(TornTail { location, stranded })
}

/// The frame headers in a segment from `offset` on, with their offsets. Damage can be of any length, so every block is
/// tried.
async fn frame_headers(
    reader: &mut Reader,
    segment: &ListedSegment,
    offset: u32,
    geometry: Geometry,
) -> Result<Vec<(u32, FrameHeader)>, JournalError> {
    let mut headers = Vec::new();
    for block in (frame_offset(offset)..geometry.segment_bytes).step_by(BLOCK_BYTES as usize) {
        headers.extend(reader.frame_header(segment.key, block).await?.map(|(header, _)| (block, header)));
    }
    Ok(headers)
}

fn newest_vouched(headers: &[(u32, FrameHeader)]) -> u64 {
    headers.iter().map(|(_, header)| header.vouches_for()).max().unwrap_or(0)
}
