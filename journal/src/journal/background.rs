//! Paces the writes that no ACK waits for: checkpoints, cold data and zeros.
//!
//! They share the disk with the log, and a log write that starts behind one waits for it. So one is in flight at a
//! time, it is about as small as the log's own frames, and a pause follows it.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use bytes::Bytes;

use super::event::Counters;
use super::log::{BUSY_FRAME_BYTES, LogActivity};
use super::segments::Segments;
use super::timer::{Phase, Timer};
use crate::format::manifest::SegmentFile;
use crate::format::segment::SegmentKey;
use crate::stream::Frame;
use crate::{BLOCK_BYTES, DiskOp, SegmentId, SegmentKind};

/// The size of checkpoint and cold frames. It bounds their padding, and is not the size of a write.
pub(super) const FRAME_BYTES_MAX: u32 = 256 << 10;

/// A synced write of this size takes little longer than one of a block.
const WRITE_BYTES_MIN: u32 = 32 << 10;
/// Zeros are not synced, and must stay ahead of a log that spends a whole block on each small frame.
const ZERO_BYTES_MIN: u32 = 64 << 10;
const WRITE_BYTES_MAX: u32 = 1 << 20;
const PAUSE: u64 = 1_000_000;
/// The log counts as active for this long after a frame.
const LOG_ACTIVE: u64 = 20_000_000;
/// Zeros in the head segment keep this far ahead of the log, so that it seldom has to wait for them.
const ZERO_LEAD_BYTES: u32 = 512 << 10;

#[derive(Debug, Default)]
pub(super) struct BackgroundWriter {
    segment_bytes: u32,
    preallocate: bool,
    /// The checkpoint or cold frame that is partly written.
    job: Option<Job>,
    in_flight: Option<Write>,
    /// Whether a write has completed since the last poll.
    pause_pending: bool,
    resume_at: u64,
    /// The log's [total](LogActivity::total_bytes) when zeros were last written.
    log_bytes_at_zeros: u64,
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
    Frame { key: SegmentKey, bytes: u32 },
    Zeros { slot: u32, segment: Option<SegmentId>, range: Range<u32> },
}

pub(super) enum Finished {
    /// The cold frame with this number is durable.
    ColdFrame(u64),
    /// A segment file has been written to its end.
    ZeroedFile,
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

/// Until when the log counts as active.
fn active_until(log: &LogActivity) -> u64 {
    log.last_write_at.map_or(0, |at| at.saturating_add(LOG_ACTIVE))
}

impl BackgroundWriter {
    pub(super) fn new(segment_bytes: u32, preallocate: bool) -> Self {
        Self { segment_bytes, preallocate, ..Self::default() }
    }

    /// Whether zeros are on their way to any of the range `wanted` in `file`.
    pub(super) fn is_zeroing(&self, file: SegmentFile, wanted: &Range<u32>) -> bool {
        matches!(&self.in_flight, Some(Write::Zeros { slot, range, .. })
            if *slot == file.slot && range.start < wanted.end && wanted.start < range.end)
    }

    /// Takes the next checkpoint or cold frame from `next`, unless a frame is partly written or a write is in flight.
    pub(super) fn refill(&mut self, next: impl FnOnce() -> Option<Frame>) {
        if self.in_flight.is_none() && self.job.is_none() {
            self.job =
                next().map(|mut frame| Job { parts: mem::take(&mut frame.parts).into(), offset: frame.offset, frame });
        }
    }

    /// Drops what is left of an abandoned checkpoint's frame.
    pub(super) fn cancel_checkpoint(&mut self) {
        self.job.take_if(|job| job.frame.header.key.kind == SegmentKind::Checkpoint);
    }

    /// `is_full` says that producers wait for the space that this work frees, so holding it back would help nobody.
    pub(super) fn poll(
        &mut self,
        phase: Phase,
        log: &LogActivity,
        is_full: bool,
        segments: &mut Segments,
        timer: &mut Timer,
    ) -> Option<DiskOp> {
        if self.in_flight.is_some() {
            return None;
        }
        if mem::take(&mut self.pause_pending) && phase == Phase::Running {
            self.resume_at = timer.now().saturating_add(PAUSE);
        }
        let Some(job) = &mut self.job else { return self.poll_zeros(phase, log, segments, timer) };
        let urgent = is_full || phase == Phase::Closing;
        if !urgent && !timer.is_due(self.resume_at) {
            return None;
        }
        // Matching the log's frames keeps this work's share of the disk as the load grows.
        let bytes_max = match (urgent, timer.now() < active_until(log)) {
            (false, true) => log.frame_bytes_mean.next_multiple_of(BLOCK_BYTES).max(WRITE_BYTES_MIN),
            (false, false) => FRAME_BYTES_MAX,
            (true, _) => WRITE_BYTES_MAX,
        };
        let (key, offset) = (job.frame.header.key, job.offset);
        let bytes = bytes_max.min(job.frame.end() - offset);
        job.offset += bytes;
        self.in_flight = Some(Write::Frame { key, bytes });
        let file = segments.hold(key.id).name();
        Some(DiskOp::Write { file, offset: offset.into(), parts: job.take_parts(bytes as usize) })
    }

    fn poll_zeros(
        &mut self,
        phase: Phase,
        log: &LogActivity,
        segments: &mut Segments,
        timer: &mut Timer,
    ) -> Option<DiskOp> {
        let (lead, bytes_max) = match phase {
            Phase::Starting if self.preallocate => (0, WRITE_BYTES_MAX),
            // Twice what the log has taken meanwhile, so that the zeros draw ahead of it.
            Phase::Running if timer.now() < active_until(log) => {
                let bytes = 2 * (log.total_bytes - self.log_bytes_at_zeros);
                (ZERO_LEAD_BYTES, bytes.clamp(ZERO_BYTES_MIN.into(), FRAME_BYTES_MAX.into()) as u32)
            }
            Phase::Running => (ZERO_LEAD_BYTES, FRAME_BYTES_MAX),
            _ => return None,
        };
        // Zeros go to the first place never written: in the head, in the next segment or, to preallocate, in a spare.
        // Everything before the log's end belongs to frames, written or not.
        let head_from = (log.end + lead.min(self.segment_bytes / 16)).next_multiple_of(BLOCK_BYTES);
        let in_log = |id: SegmentId, from| Some((segments[id].file?, Some(id), from));
        let spares = segments.spares().take_while(|_| phase == Phase::Starting).map(|file| (file, None, 0));
        let (file, segment, start) = (in_log(log.head, head_from).into_iter())
            .chain(segments.next_log().into_iter().filter_map(|id| in_log(id, 0)))
            .chain(spares)
            .map(|(file, segment, from)| (file, segment, file.written_bytes.max(from)))
            .find(|(_, _, start)| *start < self.segment_bytes)?;
        // A busy log wants the disk's whole rate, and gains little from a written segment.
        let is_busy = log.frame_bytes_mean >= BUSY_FRAME_BYTES;
        if !timer.is_due(self.resume_at.max(if is_busy { active_until(log) } else { 0 })) {
            return None;
        }
        let range = start..self.segment_bytes.min(start + bytes_max);
        let op = DiskOp::WriteZeros { file: file.name(), offset: start.into(), length: range.len() };
        if let Some(id) = segment {
            segments.hold(id);
        }
        self.in_flight = Some(Write::Zeros { slot: file.slot, segment, range });
        self.log_bytes_at_zeros = log.total_bytes;
        Some(op)
    }

    /// Takes the completion of the write in flight, and returns what that write finished, if anything.
    pub(super) fn complete(&mut self, segments: &mut Segments, counters: &mut Counters) -> Option<Finished> {
        self.pause_pending = true;
        match self.in_flight.take().expect("a background write was in flight") {
            Write::Frame { key, bytes } => {
                let is_cold = key.kind == SegmentKind::Cold;
                *(if is_cold { &mut counters.cold_bytes } else { &mut counters.checkpoint_bytes }) += u64::from(bytes);
                let job = self.job.take_if(|job| job.offset == job.frame.end());
                if let Some(job) = &job {
                    segments.written(key.id, job.frame.end());
                }
                segments.release(key.id);
                job.filter(|_| is_cold).map(|job| Finished::ColdFrame(job.frame.header.number))
            }
            Write::Zeros { slot, segment, range } => {
                segments.zeroed(slot, segment, range.end);
                counters.zero_bytes += range.len() as u64;
                if let Some(id) = segment {
                    segments.release(id);
                }
                (range.end == self.segment_bytes).then_some(Finished::ZeroedFile)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::segments::tests::with_spares;

    #[test]
    fn zeros_keep_ahead_of_the_log_and_pause_between_writes() {
        let (mut writer, (_, mut segments)) = (BackgroundWriter::new(1 << 20, false), with_spares(1));
        let head = segments.begin_log();
        let log = LogActivity { head, end: 8192, last_write_at: Some(0), frame_bytes_mean: 0, total_bytes: 8192 };
        let offsets = [0, 0, PAUSE].map(|now| {
            let op = writer.poll(Phase::Running, &log, false, &mut segments, &mut Timer::at(now))?;
            assert!(writer.complete(&mut segments, &mut Counters::default()).is_none());
            if let DiskOp::WriteZeros { offset, .. } = op { Some(offset >> 10) } else { None }
        });
        assert_eq!(offsets, [Some(8 + 64), None, Some(8 + 128)]);
    }
}
