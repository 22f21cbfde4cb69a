//! One partition's directory: the journal's fake disk, with time, and with a watch on what is asked of it.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use tickspool_core::PartitionId;
use tickspool_journal::{
    BLOCK_BYTES, DiskError, DiskErrorKind, DiskOp, DiskRequest, DiskResult, FakeDisk, FileName, Location, RequestId,
    SegmentKind,
};

use crate::checks::bounds;
use crate::env::{Env, MILLISECOND, NEVER};
use crate::plan::MemberPlan;
use crate::tally::Count;

const STALL_NANOS_MAX: u64 = 60 * MILLISECOND;
const SECTOR_BYTES: u64 = 512;

/// What a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Recovery,
    Log,
    Checkpoint,
    Compaction,
    Manifest,
    Allocation,
    Read,
}

struct Pending {
    done_at: u64,
    id: RequestId,
    activity: Activity,
}

struct Write {
    at: u64,
    file: FileName,
    range: Range<u64>,
}

/// The present use of a segment file.
struct Use {
    kind: SegmentKind,
    /// No write of this use has reached further.
    end: u64,
}

struct Flip {
    location: Location,
    bit: u8,
    /// The sector as the flip left it. If it differs, it has been written since.
    sector: Bytes,
}

pub(crate) struct Disk {
    pub(super) partition: PartitionId,
    fake: FakeDisk,
    budget_bytes: u64,
    nanos_max: u64,
    pending: Vec<Pending>,
    writes: Vec<Write>,
    uses: BTreeMap<FileName, Use>,
    log_head: Option<FileName>,
    /// The reads that no compaction has claimed.
    read_backs: u64,
    fails_next_read: bool,
    has_failed_write: bool,
    flip: Option<Flip>,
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
            pending: Vec::new(),
            writes: Vec::new(),
            uses: BTreeMap::new(),
            log_head: None,
            read_backs: 0,
            fails_next_read: false,
            has_failed_write: false,
            flip: None,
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
        let done_at = env.within(if stalls { STALL_NANOS_MAX } else { self.nanos_max });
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
        let Some(segment) = self.uses.get_mut(&file) else { return Activity::Manifest };
        segment.end = segment.end.max(range.end.next_multiple_of(BLOCK_BYTES.into()));
        match segment.kind {
            SegmentKind::Log => {
                self.log_head = Some(file);
                Activity::Log
            }
            SegmentKind::Checkpoint => Activity::Checkpoint,
            SegmentKind::Cold => {
                self.read_backs = 0;
                env.tally.note(Count::CompactionWrites);
                Activity::Compaction
            }
        }
    }

    pub(super) fn take_completion(&mut self, env: &Env) -> Option<(RequestId, DiskResult)> {
        let id = self.pending.remove(self.pending.iter().position(|pending| pending.done_at <= env.now)?).id;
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
            self.fake.power_cut()
        } else {
            self.fake.kill()
        }
        env.tally.add(Count::ReadBacks, std::mem::take(&mut self.read_backs));
        self.pending.clear();
        (self.has_failed, self.has_failed_write, self.has_been_full) = (false, false, false);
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

    /// Flips a bit that was last written no later than `before`, unless there is damage already.
    pub(super) fn flip_bit(&mut self, before: u64, env: &mut Env) {
        let (old, new) = self.writes.split_at(self.writes.partition_point(|write| write.at <= before));
        let Some(write) = env.rng.choice(old).filter(|_| self.flip.is_none()) else { return };
        // Headers come first, and are few among the bytes.
        let end = if env.rng.bool() { write.range.end.min(write.range.start + 256) } else { write.range.end };
        let location = Location { file: write.file, offset: env.rng.u64(write.range.start..end) };
        let is_rewritten = new.iter().any(|it| it.file == location.file && it.range.contains(&location.offset));
        if let (Some(_), false) = (self.sector(location), is_rewritten) {
            let bit = env.rng.u8(..8);
            env.say(format_args!("partition {}: bit {bit} flips in {location}", self.partition));
            env.tally.note(Count::FlippedBits);
            self.fake.flip_bit(location.file, location.offset, bit);
            self.flip = self.sector(location).map(|sector| Flip { location, bit, sector });
        }
    }

    /// Where a bit has flipped.
    pub(crate) fn damage(&self) -> Option<Location> {
        self.flip.as_ref().map(|flip| flip.location)
    }

    /// Flips the bit back, as an operator with a good copy would, so that the run can go on.
    pub(crate) fn repair(&mut self, env: &Env) {
        if let Some(Flip { location, bit, sector }) = self.flip.take()
            && self.sector(location) == Some(sector)
        {
            env.say(format_args!("partition {}: {location} is repaired", self.partition));
            self.fake.flip_bit(location.file, location.offset, bit);
        }
    }

    /// Fills the rest of the log's last segment from the same file of another journal. Those bytes are undefined: a
    /// recycled segment holds old payloads there, and a payload can be anything, even a journal.
    pub(super) fn take_leftovers(&mut self, donor: &Self, env: &mut Env) {
        let Some(file) = self.log_head else { return };
        let (start, end) = (self.uses[&file].end, self.size(file).min(donor.size(file)));
        if start < end {
            env.tally.note(Count::Leftovers);
            self.fake.overwrite(file, start, &donor.fake.contents(file, start..end));
        }
    }

    fn size(&self, file: FileName) -> u64 {
        self.fake.files().into_iter().find(|&(name, _)| name == file).map_or(0, |(_, size)| size)
    }

    fn sector(&self, Location { file, offset }: Location) -> Option<Bytes> {
        let start = offset - offset % SECTOR_BYTES;
        (offset < self.size(file)).then(|| self.fake.contents(file, start..start + SECTOR_BYTES))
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
