//! One partition's directory: the journal's fake disk, with time, and with a watch on what is asked of it.

mod damage;

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use tickspool_core::PartitionId;
use tickspool_journal::{
    BLOCK_BYTES, DiskError, DiskErrorKind, DiskOp, DiskRequest, DiskResult, FakeDisk, FileName, RequestId, SegmentKind,
};

use self::damage::Damage;
use crate::checks::bounds;
use crate::env::{Env, MILLISECOND, NEVER};
use crate::plan::{MemberPlan, pick};
use crate::tally::Count;

const STALL_NANOS_MAX: u64 = 60 * MILLISECOND;

/// What a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Recovery,
    Log,
    Checkpoint,
    /// The first update of the manifest after a checkpoint was written.
    Publication,
    Compaction,
    Manifest,
    Allocation,
    Read,
}

#[derive(Clone)]
struct Pending {
    done_at: u64,
    id: RequestId,
    activity: Activity,
}

#[derive(Clone)]
struct Write {
    at: u64,
    file: FileName,
    range: Range<u64>,
}

/// The present use of a segment file.
#[derive(Clone)]
struct Use {
    kind: SegmentKind,
    /// No write of this use has reached further.
    end: u64,
}

#[derive(Clone)]
pub(crate) struct Disk {
    pub(super) partition: PartitionId,
    fake: FakeDisk,
    pub(super) budget_bytes: u64,
    nanos_max: u64,
    stalled_until: u64,
    pending: Vec<Pending>,
    writes: Vec<Write>,
    uses: BTreeMap<FileName, Use>,
    log_head: Option<FileName>,
    has_new_checkpoint: bool,
    /// The reads that no compaction has claimed.
    read_backs: u64,
    fails_next_read: bool,
    has_failed_write: bool,
    damage: Option<Damage>,
    /// Whether the present process has been given an I/O error, and a lack of space.
    pub(crate) has_failed: bool,
    pub(crate) has_been_full: bool,
}

impl Disk {
    pub(super) fn new(partition: u16, plan: &MemberPlan, env: &mut Env) -> Self {
        Self {
            partition: PartitionId(partition),
            fake: FakeDisk::new(env.rng.u64(..)),
            budget_bytes: plan.budget_bytes,
            nanos_max: plan.disk_nanos_max,
            stalled_until: 0,
            pending: Vec::new(),
            writes: Vec::new(),
            uses: BTreeMap::new(),
            log_head: None,
            has_new_checkpoint: false,
            read_backs: 0,
            fails_next_read: false,
            has_failed_write: false,
            damage: None,
            has_failed: false,
            has_been_full: false,
        }
    }

    pub(super) fn due(&self) -> u64 {
        self.pending.iter().map(|pending| pending.done_at).min().unwrap_or(NEVER)
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.pending.is_empty()
    }

    pub(crate) fn is_doing(&self, activity: Activity) -> bool {
        self.pending.iter().any(|pending| pending.activity == activity)
    }

    /// Makes the latest request slow, so that others can overtake it. Returns when it now ends.
    pub(super) fn delay_latest(&mut self, env: &mut Env) -> u64 {
        let latest = self.pending.last_mut().expect("a request has just been submitted");
        let nanos_max = pick(&mut env.rng, &[self.nanos_max, STALL_NANOS_MAX]);
        latest.done_at = latest.done_at.max(env.within(nanos_max));
        latest.done_at
    }

    #[cfg(test)]
    pub(crate) fn writes_in_flight(&self) -> usize {
        let is_write = |it: &&DiskRequest| matches!(it.op, DiskOp::Write { .. } | DiskOp::WriteZeros { .. });
        self.fake.in_flight().iter().filter(is_write).count()
    }

    pub(super) fn submit(&mut self, request: DiskRequest, is_recovering: bool, env: &mut Env) -> Activity {
        assert!(!self.has_failed_write, "partition {} goes on using a disk after a failed write", self.partition);
        let activity = self.observe(&request.op, env);
        let activity = if is_recovering { Activity::Recovery } else { activity };
        self.read_backs += u64::from(activity == Activity::Read);
        env.trace([self.partition.0.into(), request.id.0, activity as u64]);
        env.say(format_args!("partition {} {activity:?}: {}", self.partition, Described(&request.op)));
        let stalls = env.is_stormy && env.one_in(200);
        let done_at = env.within(if stalls { STALL_NANOS_MAX } else { self.nanos_max }).max(self.stalled_until);
        self.pending.push(Pending { done_at, id: request.id, activity });
        self.fake.submit(request);
        bounds::check_requests(self.pending.len());
        activity
    }

    fn observe(&mut self, op: &DiskOp, env: &mut Env) -> Activity {
        let (file, offset, parts) = match op {
            DiskOp::Write { file, offset, parts } => (*file, *offset, parts),
            DiskOp::Read { .. } => return Activity::Read,
            _ => return Activity::Allocation,
        };
        let range = offset..offset + parts.iter().map(Bytes::len).sum::<usize>() as u64;
        self.writes.push(Write { at: env.now, file, range: range.clone() });
        if let Some(kind) = FakeDisk::segment_begun_by(op) {
            env.tally.add(Count::RecycledSegments, self.uses.insert(file, Use { kind, end: 0 }).is_some().into());
            env.tally.add(Count::Checkpoints, (kind == SegmentKind::Checkpoint).into());
        }
        let Some(segment) = self.uses.get_mut(&file) else {
            let publishes = self.has_new_checkpoint;
            self.has_new_checkpoint &= file != FileName::ManifestB;
            return if publishes { Activity::Publication } else { Activity::Manifest };
        };
        segment.end = segment.end.max(range.end.next_multiple_of(BLOCK_BYTES.into()));
        match segment.kind {
            SegmentKind::Log => {
                self.log_head = Some(file);
                Activity::Log
            }
            SegmentKind::Checkpoint => {
                self.has_new_checkpoint = true;
                Activity::Checkpoint
            }
            SegmentKind::Cold => {
                self.read_backs = 0;
                env.tally.note(Count::CompactionWrites);
                Activity::Compaction
            }
        }
    }

    pub(super) fn take_completion(&mut self, env: &mut Env) -> Option<(RequestId, DiskResult)> {
        let index = self.pending.iter().position(|pending| pending.done_at <= env.now)?;
        let Pending { id, activity, .. } = self.pending.remove(index);
        let overtakes = activity == Activity::Log && self.pending[..index].iter().any(|it| it.activity == activity);
        env.tally.add(Count::ReorderedWrites, overtakes.into());
        let is_read = |request: &DiskRequest| request.id == id && matches!(request.op, DiskOp::Read { .. });
        let fails = self.fails_next_read && self.fake.in_flight().iter().any(is_read);
        let mut result = self.fake.complete(id);
        self.has_failed_write |= result.as_ref().is_err_and(|error| error.kind == DiskErrorKind::Other);
        if fails {
            self.fails_next_read = false;
            result = Err(DiskError { kind: DiskErrorKind::Other, message: "Input/output error".to_owned() });
        }
        if let Err(error) = &result {
            env.say(format_args!("partition {}: {error}", self.partition));
            self.has_failed |= error.kind == DiskErrorKind::Other;
            self.has_been_full |= error.kind == DiskErrorKind::NoSpace;
        }
        bounds::check_disk_use(self.used_bytes(), self.budget_bytes);
        Some((id, result))
    }

    pub(super) fn process_ended(&mut self, loses_power: bool, env: &mut Env) {
        if loses_power {
            let log_writes = self.pending.iter().filter(|pending| pending.activity == Activity::Log).count();
            env.tally.add(Count::CutsInOverlappingWrites, (log_writes > 1).into());
            self.fake.power_cut()
        } else {
            self.fake.kill()
        }
        env.tally.add(Count::ReadBacks, std::mem::take(&mut self.read_backs));
        self.pending.clear();
        self.has_new_checkpoint = false;
        (self.has_failed, self.has_failed_write, self.has_been_full) = (false, false, false);
    }

    /// For a copy, which no request in flight will complete on.
    pub(super) fn end_requests(&mut self) {
        self.fake.kill();
        self.pending.clear();
    }

    pub(super) fn stall(&mut self, until: u64) {
        self.stalled_until = until;
    }

    pub(crate) fn used_bytes(&self) -> u64 {
        self.fake.used_bytes()
    }

    pub(crate) fn leave_free(&mut self, bytes: Option<u64>) {
        self.fake.set_capacity(bytes.map(|bytes| self.used_bytes() + bytes));
    }

    pub(crate) fn fail_write_after(&mut self, successes: u64) {
        self.fake.fail_write_after(Some(successes));
    }

    pub(crate) fn fail_next_read(&mut self) {
        self.fails_next_read = true;
    }

    pub(super) fn heal(&mut self) {
        self.fake.set_capacity(None);
        self.fake.fail_write_after(None);
        self.fails_next_read = false;
    }
}

/// A request without its data.
struct Described<'a>(&'a DiskOp);

impl std::fmt::Display for Described<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let DiskOp::Write { file, offset, parts } = self.0 else { return write!(f, "{:?}", self.0) };
        write!(f, "write {} bytes to {file} at {offset}", parts.iter().map(Bytes::len).sum::<usize>())
    }
}
