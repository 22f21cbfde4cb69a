//! Creates segment files before they are needed, and removes those that no longer are.

use super::{Event, Journal, Phase};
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

/// One file is created or removed at a time.
#[derive(Debug, Default)]
pub(super) struct Allocation {
    step: Option<Step>,
    in_flight: bool,
    /// When to try again, while the file system is full.
    retry_at: Option<u64>,
}

impl Allocation {
    pub(super) fn is_busy(&self) -> bool {
        self.step.is_some()
    }

    pub(super) fn is_disk_full(&self) -> bool {
        self.retry_at.is_some()
    }
}

impl Journal {
    /// Lists the next log segment in the manifest before the head is full, so that changing to it costs nothing.
    pub(super) fn prepare_log_segments(&mut self) {
        let head = &self.segments[self.log.head()];
        // The head's first frame brings a manifest update anyway. Waiting for it lets one update serve both.
        let head_settled = head.end > 0 || self.log.is_idle();
        let spare = self.segments.spares.len() > self.checkpoint_reserve() + self.cold_reserve();
        if self.log.next.is_none() && head_settled && spare && self.phase != Phase::Closing {
            self.log.next = Some(self.segments.begin_log().id);
            self.manifest.request_update();
        }
    }

    pub(super) fn poll_allocation(&mut self) -> Option<DiskOp> {
        if self.allocation.in_flight {
            return None;
        }
        let step = self.allocation.step.or_else(|| self.plan_creation()).or_else(|| self.plan_removal())?;
        (self.allocation.step, self.allocation.in_flight) = (Some(step), true);
        Some(match step {
            Step::Create(slot) => DiskOp::Create { file: FileName::Segment(slot), size: self.segment_bytes().into() },
            Step::SyncDirectory(_) => DiskOp::SyncDirectory,
            Step::Remove(slot) => DiskOp::Remove { file: FileName::Segment(slot) },
        })
    }

    fn plan_creation(&mut self) -> Option<Step> {
        // Only a creation that succeeds shows that a full disk has been freed.
        let wanted = self.free_segments() < self.segments_wanted() || self.options.preallocate || self.is_disk_full();
        let needed = !self.segments.waiting.is_empty() || self.checkpoints.needs_segment();
        if !(needed || (wanted && self.phase != Phase::Closing))
            || self.segments.slots.len() >= self.files_max()
            || !self.is_due(self.allocation.retry_at.unwrap_or(0))
        {
            return None;
        }
        let slot = (0..).find(|slot| !self.segments.slots.contains(slot))?;
        self.segments.slots.insert(slot);
        Some(Step::Create(slot))
    }

    fn plan_removal(&mut self) -> Option<Step> {
        let over_budget = self.files_over_budget() > 0;
        let kept = if over_budget { self.reserved_segments() } else { self.segments_wanted() + 1 };
        let shrinks = over_budget || (self.phase == Phase::Running && !self.options.preallocate);
        if !shrinks || self.free_segments() <= kept {
            return None;
        }
        // A busy log soon wants its spares back, and a written file is worth more than a new one.
        let (now, spares) = (self.now, &mut self.segments.spares);
        let idle_since = spares.iter_mut().map(|spare| *spare.idle_since.get_or_insert(now)).min()?;
        if !over_budget && !self.is_due(idle_since.saturating_add(self.options.spare_linger)) {
            return None;
        }
        let spares = &mut self.segments.spares;
        let at = (0..spares.len()).min_by_key(|at| (spares[*at].idle_since, spares[*at].file.written_bytes))?;
        Some(Step::Remove(spares.remove(at).file.slot))
    }

    pub(super) fn allocation_step_done(&mut self) {
        self.allocation.in_flight = false;
        match self.allocation.step.take().expect("a step was in flight") {
            Step::Create(slot) => self.allocation.step = Some(Step::SyncDirectory(slot)),
            Step::SyncDirectory(slot) => {
                self.segments.add_spare(SegmentFile { slot, written_bytes: 0 });
                if self.allocation.retry_at.take().is_some() {
                    self.events.push_back(Event::DiskFreed);
                }
            }
            Step::Remove(slot) => drop(self.segments.slots.remove(&slot)),
        }
    }

    /// Handles a failed step. Returns false if the failure is final.
    pub(super) fn allocation_survives(&mut self, error: &DiskError) -> bool {
        match (self.allocation.step, error.kind) {
            (Some(Step::Create(slot)), DiskErrorKind::NoSpace) => {
                if self.allocation.retry_at.replace(self.now.saturating_add(RETRY_DELAY)).is_none() {
                    self.events.push_back(Event::DiskFull(error.clone()));
                }
                // A failed allocation keeps whatever blocks it got.
                (self.allocation.step, self.allocation.in_flight) = (Some(Step::Remove(slot)), false);
            }
            (Some(Step::Remove(_)), DiskErrorKind::NotFound) => self.allocation_step_done(),
            _ => return false,
        }
        true
    }
}
