//! Creates segment files before they are needed, and removes those that no longer are.

use super::event::Event;
use super::segments::Segments;
use super::space::Space;
use super::timer::{Phase, Timer};
use crate::format::manifest::SegmentFile;
use crate::{DiskError, DiskErrorKind, DiskOp, FileName};

const RETRY_DELAY: u64 = 1_000_000_000;

/// Each step names the slot that it works on.
#[derive(Clone, Copy, Debug)]
enum Step {
    Create(u32),
    /// A manifest that listed the file before its name was durable could outlive it.
    SyncDirectory(u32),
    Remove(u32),
}

/// Creates or removes one file at a time.
#[derive(Debug, Default)]
pub(super) struct Allocator {
    segment_bytes: u32,
    preallocate: bool,
    spare_linger: u64,
    step: Option<Step>,
    in_flight: bool,
    /// When to try again, while the file system is full.
    retry_at: Option<u64>,
}

impl Allocator {
    pub(super) fn new(segment_bytes: u32, preallocate: bool, spare_linger: u64) -> Self {
        Self { segment_bytes, preallocate, spare_linger, ..Self::default() }
    }

    pub(super) fn is_disk_full(&self) -> bool {
        self.retry_at.is_some()
    }

    /// How many more files could be had, counting one that is being created.
    pub(super) fn obtainable(&self, files: usize, files_max: usize) -> usize {
        if self.is_disk_full() { 0 } else { files_max.saturating_sub(files - usize::from(self.step.is_some())) }
    }

    /// `is_needed` says that the log or a checkpoint is waiting for a file.
    pub(super) fn poll(
        &mut self,
        phase: Phase,
        space: &Space,
        is_needed: bool,
        segments: &mut Segments,
        timer: &mut Timer,
    ) -> Option<DiskOp> {
        if self.in_flight {
            return None;
        }
        // Only a creation that succeeds shows that a full disk has been freed.
        let is_wanted = space.free < space.free_wanted() || self.preallocate || self.is_disk_full();
        let creates = (is_needed || (is_wanted && phase != Phase::Closing)) && space.files < space.files_max;
        let step = match self.step {
            Some(step) => step,
            None if creates && timer.is_due(self.retry_at.unwrap_or(0)) => Step::Create(segments.claim_slot()?),
            None => Step::Remove(self.surplus_slot(phase, space, segments, timer)?),
        };
        (self.step, self.in_flight) = (Some(step), true);
        Some(match step {
            Step::Create(slot) => DiskOp::Create { file: FileName::Segment(slot), size: self.segment_bytes.into() },
            Step::SyncDirectory(_) => DiskOp::SyncDirectory,
            Step::Remove(slot) => DiskOp::Remove { file: FileName::Segment(slot) },
        })
    }

    fn surplus_slot(&self, phase: Phase, space: &Space, segments: &mut Segments, timer: &mut Timer) -> Option<u32> {
        let over_budget = space.over_budget() > 0;
        let kept = if over_budget { space.reserved() } else { space.free_wanted() + 1 };
        let shrinks = over_budget || (phase == Phase::Running && !self.preallocate);
        if !shrinks || space.free <= kept {
            return None;
        }
        // A busy log soon wants its spares back, and a written file is worth more than a new one.
        let idle_since = segments.mark_spares_idle(timer.now())?;
        if !over_budget && !timer.is_due(idle_since.saturating_add(self.spare_linger)) {
            return None;
        }
        segments.take_idle_spare()
    }

    /// Takes the outcome of the step in flight. An error that is returned is final.
    pub(super) fn complete(
        &mut self,
        error: Option<DiskError>,
        now: u64,
        segments: &mut Segments,
    ) -> Result<Option<Event>, DiskError> {
        self.in_flight = false;
        match (self.step.take().expect("a step was in flight"), error) {
            (Step::Create(slot), None) => self.step = Some(Step::SyncDirectory(slot)),
            (Step::Create(slot), Some(error)) if error.kind == DiskErrorKind::NoSpace => {
                // A failed allocation keeps whatever blocks it got.
                self.step = Some(Step::Remove(slot));
                let is_news = self.retry_at.replace(now.saturating_add(RETRY_DELAY)).is_none();
                return Ok(is_news.then_some(Event::DiskFull(error)));
            }
            (Step::SyncDirectory(slot), None) => {
                segments.add_spare(SegmentFile { slot, written_bytes: 0 });
                return Ok(self.retry_at.take().map(|_| Event::DiskFreed));
            }
            (Step::Remove(slot), None | Some(DiskError { kind: DiskErrorKind::NotFound, .. })) => {
                segments.release_slot(slot);
            }
            (_, Some(error)) => return Err(error),
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::segments::tests::with_spares;

    #[test]
    fn a_full_disk_is_reported_cleaned_up_and_tried_again_after_a_second() {
        let (mut allocator, (_, mut segments)) = (Allocator::new(4096, false, 0), with_spares(0));
        let full = DiskError { kind: DiskErrorKind::NoSpace, message: String::new() };
        let mut step = |now, error| {
            let space = Space { files_max: 9, ..Space::default() };
            let op = allocator.poll(Phase::Running, &space, true, &mut segments, &mut Timer::at(now))?;
            Some((op.verb(), allocator.complete(error, now, &mut segments).unwrap()))
        };
        assert_eq!(step(0, Some(full.clone())), Some(("create", Some(Event::DiskFull(full)))));
        assert_eq!([step(0, None), step(RETRY_DELAY - 1, None)], [Some(("remove", None)), None]);
        assert_eq!(step(RETRY_DELAY, None), Some(("create", None)));
        assert_eq!(step(RETRY_DELAY, None), Some(("sync", Some(Event::DiskFreed))));
    }
}
