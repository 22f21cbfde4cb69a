//! One partition's directory in memory, with seeded faults.

mod file;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;

use bytes::Bytes;
use fastrand::Rng;

use self::file::{BLOCK, File, ZERO_BLOCK};
use crate::format::segment::SegmentHeader;
use crate::{DiskError, DiskErrorKind, DiskOp, DiskReply, DiskRequest, DiskResult, FileName, RequestId, SegmentKind};

/// One partition's directory in memory. The same seed and calls give the same results.
///
/// **Injected**
/// - Requests complete in any order.
/// - A killed process leaves each request in flight undone, partly done or done. What it did is visible but not durable.
/// - A power cut also drops or tears everything that is not durable, in 512-byte sectors and in any order. It may undo
///   each creation, removal and change of size that was not synced.
/// - A write fails, having changed any of its sectors. A sync fails. A block cannot be read.
/// - The file system fills up. A creation that fails keeps the space that it got.
/// - Bits flip; files are overwritten, truncated or removed from outside.
///
/// **Left out**
/// - A disk that acknowledges a sync and then loses the data, or that writes to the wrong place.
/// - A sector that is torn within itself, or a write that harms the blocks beside it.
/// - A lack of space inside an allocated file, as on a copy-on-write file system. Use a write error for that.
/// - Time: the caller decides when a request completes.
///
/// **Checked**, by a panic: alignment, writes beyond the allocated size, overlapping writes in flight, and removing a
/// file that has a request in flight.
#[derive(Clone, Debug)]
pub struct FakeDisk {
    rng: Rng,
    files: BTreeMap<Inode, File>,
    next_inode: Inode,
    names: BTreeMap<FileName, Inode>,
    durable_names: BTreeMap<FileName, Inode>,
    in_flight: Vec<DiskRequest>,
    capacity: Option<u64>,
    writes_before_error: Option<u64>,
    unreadable: BTreeSet<(FileName, u64)>,
}

type Inode = u64;

impl FakeDisk {
    /// An empty directory with no limit on space.
    pub fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            files: BTreeMap::new(),
            next_inode: 0,
            names: BTreeMap::new(),
            durable_names: BTreeMap::new(),
            in_flight: Vec::new(),
            capacity: None,
            writes_before_error: None,
            unreadable: BTreeSet::new(),
        }
    }

    /// Starts a request. It takes effect when it completes.
    pub fn submit(&mut self, request: DiskRequest) {
        if let DiskOp::Read { offset, length, .. } | DiskOp::WriteZeros { offset, length, .. } = request.op {
            assert!(offset.is_multiple_of(BLOCK as u64) && length.is_multiple_of(BLOCK), "unaligned: {:?}", request.op);
        }
        let range = written_range(&request.op);
        assert!(range.start.is_multiple_of(BLOCK as u64), "an unaligned write at {}", range.start);
        for other in self.in_flight.iter().filter(|other| other.op.file() == request.op.file()) {
            let theirs = written_range(&other.op);
            assert!(range.end <= theirs.start || theirs.end <= range.start, "{range:?} overlaps {theirs:?}");
            let removes = |op: &DiskOp| matches!(op, DiskOp::Remove { .. });
            assert!(!removes(&request.op) && !removes(&other.op), "{:?} is removed while in use", other.op.file());
        }
        self.in_flight.push(request);
    }

    /// The kind of segment that a request begins, if it does. With this a simulation can aim its faults.
    pub fn segment_begun_by(op: &DiskOp) -> Option<SegmentKind> {
        let DiskOp::Write { file: FileName::Segment(_), offset: 0, parts } = op else { return None };
        SegmentHeader::decode(parts.first()?).map(|header| header.key.kind)
    }

    /// The requests that have not completed, oldest first.
    pub fn in_flight(&self) -> &[DiskRequest] {
        &self.in_flight
    }

    /// Completes a request chosen by the seed, if any is in flight.
    pub fn complete_any(&mut self) -> Option<(RequestId, DiskResult)> {
        let id = self.in_flight.get(self.rng.usize(..self.in_flight.len().max(1)))?.id;
        Some((id, self.complete(id)))
    }

    /// Completes the given request, which must be in flight.
    pub fn complete(&mut self, id: RequestId) -> DiskResult {
        let at = self.in_flight.iter().position(|request| request.id == id).expect("the request is in flight");
        let op = self.in_flight.remove(at).op;
        if matches!(op, DiskOp::Write { .. } | DiskOp::WriteZeros { .. } | DiskOp::Sync { .. } | DiskOp::SyncDirectory)
        {
            let fails = self.writes_before_error == Some(0);
            self.writes_before_error = self.writes_before_error.and_then(|count| count.checked_sub(1));
            if fails {
                self.interrupt(&op);
                return Err(error(DiskErrorKind::Other));
            }
        }
        self.carry_out(&op)
    }

    /// Ends the process. The requests in flight never complete.
    pub fn kill(&mut self) {
        for request in mem::take(&mut self.in_flight) {
            self.interrupt(&request.op);
        }
    }

    /// Ends the process, and loses some of whatever is not durable.
    pub fn power_cut(&mut self) {
        self.kill();
        let names: BTreeSet<_> = self.names.keys().chain(self.durable_names.keys()).copied().collect();
        for name in names.into_iter().filter(|_| self.rng.bool()) {
            match self.durable_names.get(&name) {
                Some(inode) => self.names.insert(name, *inode),
                None => self.names.remove(&name),
            };
        }
        self.sync_directory();
        self.files.values_mut().for_each(|file| file.lose_power(&mut self.rng));
    }

    /// Limits the total size of the files, or lifts the limit. Files that exist keep their space.
    pub fn set_capacity(&mut self, bytes: Option<u64>) {
        self.capacity = bytes;
    }

    /// Lets this many writes and syncs succeed, and fails the next one. `None` cancels that.
    pub fn fail_write_after(&mut self, successes: Option<u64>) {
        self.writes_before_error = successes;
    }

    /// Fails every read that includes the block at `offset`.
    pub fn make_unreadable(&mut self, file: FileName, offset: u64) {
        self.unreadable.insert((file, offset - offset % BLOCK as u64));
    }

    /// Flips one bit (0 to 7) of a byte in a file that exists.
    pub fn flip_bit(&mut self, file: FileName, offset: u64, bit: u8) {
        let byte = self.contents(file, offset..offset + 1)[0];
        self.overwrite(file, offset, &[byte ^ (1 << bit)]);
    }

    /// Replaces bytes of a file that exists.
    pub fn overwrite(&mut self, file: FileName, offset: u64, bytes: &[u8]) {
        self.file(file).expect("the file exists").overwrite(offset, bytes);
    }

    /// Sets the size of a file, and makes the file if it is missing.
    pub fn truncate(&mut self, file: FileName, size: u64) {
        self.open_or_create(file).truncate(size);
        self.durable_names.insert(file, self.names[&file]);
    }

    /// Removes a file for good.
    pub fn remove(&mut self, file: FileName) {
        self.names.remove(&file);
        self.durable_names.remove(&file);
    }

    /// The files and their sizes, in order of name.
    pub fn files(&self) -> Vec<(FileName, u64)> {
        self.names.iter().map(|(name, inode)| (*name, self.files[inode].size)).collect()
    }

    /// The total size of the files.
    pub fn used_bytes(&self) -> u64 {
        self.names.values().map(|inode| self.files[inode].size).sum()
    }

    /// What a read of any range of a file that exists would see.
    pub fn contents(&self, file: FileName, range: Range<u64>) -> Bytes {
        let skip = range.start as usize % BLOCK;
        let start = range.start - skip as u64;
        let blocks = self.files[&self.names[&file]].read(start, (range.end - start) as usize);
        blocks.slice(skip.min(blocks.len())..)
    }

    fn carry_out(&mut self, op: &DiskOp) -> DiskResult {
        match *op {
            DiskOp::List => {
                let mut files = self.files();
                self.rng.shuffle(&mut files);
                return Ok(DiskReply::Listing(files));
            }
            DiskOp::Read { file, offset, length } => {
                if self.unreadable.range((file, offset)..(file, offset + length as u64)).next().is_some() {
                    return Err(error(DiskErrorKind::Other));
                }
                return Ok(DiskReply::Data(self.file(file)?.read(offset, length)));
            }
            DiskOp::Create { file, size } => self.allocate(file, size)?.sync(),
            DiskOp::Write { file, .. } => self.file_to_write(file, op)?.write_durably(blocks(op)),
            DiskOp::WriteZeros { file, .. } => self.file_to_write(file, op)?.write_to_cache(blocks(op)),
            DiskOp::Sync { file } => self.file(file)?.sync(),
            DiskOp::Remove { file } => drop(self.names.remove(&file).ok_or(error(DiskErrorKind::NotFound))?),
            DiskOp::SyncDirectory => self.sync_directory(),
        }
        Ok(DiskReply::Done)
    }

    /// Does some, all or none of a request, and makes none of it durable.
    fn interrupt(&mut self, op: &DiskOp) {
        let mut rng = self.rng.fork();
        match *op {
            DiskOp::Write { file, .. } | DiskOp::WriteZeros { file, .. } => {
                if let Ok(file) = self.file_to_write(file, op) {
                    file.write_in_part(blocks(op), &mut rng);
                }
            }
            DiskOp::Create { file, size } if rng.bool() => drop(self.allocate(file, size * rng.u64(..=2) / 2)),
            DiskOp::Remove { file } if rng.bool() => drop(self.names.remove(&file)),
            _ => {}
        }
    }

    fn file(&mut self, name: FileName) -> Result<&mut File, DiskError> {
        self.names.get(&name).and_then(|inode| self.files.get_mut(inode)).ok_or_else(|| error(DiskErrorKind::NotFound))
    }

    fn file_to_write(&mut self, name: FileName, op: &DiskOp) -> Result<&mut File, DiskError> {
        let file = self.file(name)?;
        assert!(written_range(op).end <= file.size, "a write beyond the allocated size of {name}");
        Ok(file)
    }

    fn open_or_create(&mut self, name: FileName) -> &mut File {
        self.next_inode += 1;
        self.files.entry(*self.names.entry(name).or_insert(self.next_inode)).or_default()
    }

    fn allocate(&mut self, name: FileName, size: u64) -> Result<&mut File, DiskError> {
        let free = self.capacity.map_or(u64::MAX, |capacity| capacity.saturating_sub(self.used_bytes()));
        let file = self.open_or_create(name);
        file.size += size.saturating_sub(file.size).min(free);
        if file.size < size { Err(error(DiskErrorKind::NoSpace)) } else { Ok(file) }
    }

    fn sync_directory(&mut self) {
        self.durable_names = self.names.clone();
        let linked: BTreeSet<_> = self.names.values().collect();
        self.files.retain(|inode, _| linked.contains(inode));
    }
}

fn error(kind: DiskErrorKind) -> DiskError {
    let message = match kind {
        DiskErrorKind::NoSpace => "No space left on device (os error 28)",
        DiskErrorKind::NotFound => "No such file or directory (os error 2)",
        DiskErrorKind::Other => "Input/output error (os error 5)",
    };
    DiskError { kind, message: message.to_owned() }
}

/// Empty for a request that writes no data.
fn written_range(op: &DiskOp) -> Range<u64> {
    match op {
        DiskOp::Write { offset, parts, .. } => {
            *offset..offset + parts.iter().map(Bytes::len).sum::<usize>().next_multiple_of(BLOCK) as u64
        }
        DiskOp::WriteZeros { offset, length, .. } => *offset..offset + *length as u64,
        _ => 0..0,
    }
}

/// The blocks that a request writes, each with its offset.
fn blocks(op: &DiskOp) -> Vec<(u64, Bytes)> {
    let offsets = written_range(op).step_by(BLOCK);
    let DiskOp::Write { parts, .. } = op else { return offsets.map(|offset| (offset, ZERO_BLOCK)).collect() };
    let mut joined = parts.concat();
    joined.resize(joined.len().next_multiple_of(BLOCK), 0);
    let mut joined = Bytes::from(joined);
    offsets.map(|offset| (offset, joined.split_to(BLOCK))).collect()
}
