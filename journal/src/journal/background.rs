//! Paces the writes that no ACK waits for: checkpoints, cold data and zeros.
//!
//! They share the disk with the log, and a log write that starts behind one waits for it. So one is in flight at a
//! time, it is about as small as the log's own frames, and a pause follows it.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use bytes::Bytes;

use super::{Journal, Phase};
use crate::format::manifest::SegmentFile;
use crate::stream::Frame;
use crate::{BLOCK_BYTES, DiskOp, SegmentId, SegmentKind};

/// The size of checkpoint and cold frames. It bounds their padding, and is not the size of a write.
pub(super) const FRAME_BYTES_MAX: u32 = 256 << 10;

/// A synced write of this size takes little longer than one of a block.
const WRITE_BYTES_MIN: u32 = 32 << 10;
/// Zeros are not synced, and have to outrun a log that gives each small frame a block.
const ZERO_BYTES_MIN: u32 = 64 << 10;
const WRITE_BYTES_MAX: u32 = 1 << 20;
const PAUSE: u64 = 1_000_000;
/// The log counts as active for this long after a frame.
const LOG_ACTIVE: u64 = 20_000_000;
/// Frames this large mean that the log wants the disk's whole rate, and gains little from a written segment.
const SATURATED_FRAME_BYTES: u32 = 48 << 10;
/// Zeros in the head segment keep this far ahead of the log, so that it seldom has to wait for them.
const ZERO_LEAD_BYTES: u32 = 512 << 10;

#[derive(Debug, Default)]
pub(super) struct Background {
    /// The checkpoint or cold frame that is partly written.
    job: Option<Job>,
    in_flight: Option<Write>,
    /// Whether a write has completed since the last poll.
    pause_pending: bool,
    resume_at: u64,
}

#[derive(Debug)]
struct Job {
    frame: Frame,
    parts: VecDeque<Bytes>,
    /// Where the next write starts.
    offset: u32,
}

#[derive(Debug)]
enum Write {
    Frame { segment: SegmentId },
    Zeros { slot: u32, segment: Option<SegmentId>, range: Range<u32> },
}

impl Background {
    pub(super) fn is_zeroing(&self, file: SegmentFile, wanted: &Range<u32>) -> bool {
        matches!(&self.in_flight, Some(Write::Zeros { slot, range, .. })
            if *slot == file.slot && range.start < wanted.end && wanted.start < range.end)
    }
}

impl Job {
    fn take_parts(&mut self, mut bytes: usize) -> Vec<Bytes> {
        let mut parts = Vec::new();
        while let Some(part) = self.parts.pop_front_if(|part| part.len() <= bytes) {
            bytes -= part.len();
            parts.push(part);
        }
        parts.extend(self.parts.front_mut().map(|part| part.split_to(bytes)));
        parts
    }
}

impl Journal {
    pub(super) fn poll_background(&mut self) -> Option<DiskOp> {
        if self.background.in_flight.is_some() {
            return None;
        }
        if mem::take(&mut self.background.pause_pending) && self.phase == Phase::Running {
            self.background.resume_at = self.now.saturating_add(PAUSE);
        }
        if self.background.job.is_none() {
            self.background.job = self.next_job();
        }
        if self.background.job.is_some() { self.poll_job() } else { self.poll_zeros() }
    }

    fn next_job(&mut self) -> Option<Job> {
        let draft = self.checkpoints.draft.as_mut().filter(|draft| draft.stream.has_sealed());
        let mut frame = draft.map_or(&mut self.cold.stream, |draft| &mut draft.stream).take()?;
        Some(Job { parts: mem::take(&mut frame.parts).into(), offset: frame.offset, frame })
    }

    fn log_active_until(&self) -> u64 {
        self.log.last_write_at.map_or(0, |at| at.saturating_add(LOG_ACTIVE))
    }

    fn poll_job(&mut self) -> Option<DiskOp> {
        // When producers wait for the space that this work frees, holding it back helps nobody.
        let urgent = self.phase == Phase::Closing || self.room() < self.entry_bytes_max() as u64;
        if !urgent && !self.is_due(self.background.resume_at) {
            return None;
        }
        // Matching the log's frames keeps this work's share of the disk as the load grows.
        let bytes_max = match (urgent, self.now < self.log_active_until()) {
            (false, true) => self.log.frame_bytes_mean.next_multiple_of(BLOCK_BYTES).max(WRITE_BYTES_MIN),
            (false, false) => FRAME_BYTES_MAX,
            (true, _) => WRITE_BYTES_MAX,
        };
        let job = self.background.job.as_mut()?;
        let (key, offset) = (job.frame.header.key, job.offset);
        let bytes = bytes_max.min(job.frame.end() - offset);
        job.offset += bytes;
        match key.kind {
            SegmentKind::Cold => self.counters.cold_bytes += u64::from(bytes),
            _ => self.counters.checkpoint_bytes += u64::from(bytes),
        }
        self.background.in_flight = Some(Write::Frame { segment: key.id });
        let file = self.segments.hold(key.id).name();
        Some(DiskOp::Write { file, offset: offset.into(), parts: job.take_parts(bytes as usize) })
    }

    fn poll_zeros(&mut self) -> Option<DiskOp> {
        let (lead, bytes_max) = match self.phase {
            Phase::Starting if self.options.preallocate => (0, WRITE_BYTES_MAX),
            Phase::Running if self.now < self.log_active_until() => (ZERO_LEAD_BYTES, ZERO_BYTES_MIN),
            Phase::Running => (ZERO_LEAD_BYTES, FRAME_BYTES_MAX),
            _ => return None,
        };
        let (file, segment, start) = self.unwritten_part(lead.min(self.segment_bytes() / 16))?;
        let saturated = self.log.frame_bytes_mean >= SATURATED_FRAME_BYTES;
        if !self.is_due(self.background.resume_at.max(if saturated { self.log_active_until() } else { 0 })) {
            return None;
        }
        let range = start..self.segment_bytes().min(start + bytes_max);
        let op = DiskOp::WriteZeros { file: file.name(), offset: start.into(), length: range.len() };
        if let Some(id) = segment {
            self.segments.hold(id);
        }
        self.background.in_flight = Some(Write::Zeros { slot: file.slot, segment, range });
        Some(op)
    }

    /// The next place that has never been written: in the head, in the segment after it or, to preallocate, in a spare.
    fn unwritten_part(&self, lead: u32) -> Option<(SegmentFile, Option<SegmentId>, u32)> {
        let log_part = |id: SegmentId, from: u32| {
            let file = self.segments[id].file?;
            Some((file, Some(id), file.written_bytes.max(from))).filter(|part| part.2 < self.segment_bytes())
        };
        // Everything before the stream's end belongs to frames, written or not.
        log_part(self.log.head(), (self.log.stream.end() + lead).next_multiple_of(BLOCK_BYTES))
            .or_else(|| log_part(self.log.next?, 0))
            .or_else(|| {
                let spares = if self.phase == Phase::Starting { &self.segments.spares[..] } else { &[] };
                let file = spares.iter().map(|spare| spare.file).find(|it| it.written_bytes < self.segment_bytes())?;
                Some((file, None, file.written_bytes))
            })
    }

    pub(super) fn background_written(&mut self) {
        self.background.pause_pending = true;
        match self.background.in_flight.take().expect("a background write was in flight") {
            Write::Frame { segment } => {
                if let Some(Job { frame, .. }) = self.background.job.take_if(|job| job.offset == job.frame.end()) {
                    self.segments.written(segment, frame.end());
                    if frame.header.key.kind == SegmentKind::Cold {
                        self.cold_frame_written(frame.header.number);
                    }
                }
                self.segments.release(segment);
            }
            Write::Zeros { slot, segment, range } => {
                let file = match segment {
                    Some(id) => self.segments[id].file.as_mut(),
                    None => self.segments.spares.iter_mut().map(|spare| &mut spare.file).find(|it| it.slot == slot),
                };
                let file = file.expect("recovery carries out one request at a time, so a spare is still one");
                file.written_bytes = file.written_bytes.max(range.end);
                self.counters.zero_bytes += range.len() as u64;
                if let Some(id) = segment {
                    self.segments.release(id);
                }
                // The manifest remembers that the file is written, so that a restart does not write it again.
                if range.end == self.segment_bytes() && (self.phase == Phase::Starting || self.log.is_idle()) {
                    self.manifest.request_update();
                }
            }
        }
    }

    /// Drops what is left of an abandoned checkpoint's frame.
    pub(super) fn cancel_checkpoint_write(&mut self) {
        self.background.job.take_if(|job| job.frame.header.key.kind == SegmentKind::Checkpoint);
    }
}
