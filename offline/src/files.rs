//! One partition's files, and the loops that drive the journal's procedures over them.

use std::cell::RefCell;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use tickspool_core::{PartitionId, Store};
use tickspool_journal::{
    BLOCK_BYTES, DiskOp, DiskReply, DiskResult, FileName, Journal, Location, MemberFile, OpenMode, Options, Recovery,
    RecoveryEvent, Scan, ScanEvent,
};
use tickspool_shard::runtime::list_files;
use tickspool_shard::{PartitionError, names_peers, records_in, replay};

use crate::directory::partition_path;
use crate::error::DirectoryError;
use crate::finding::Finding;

/// No manifest is larger.
pub(crate) const MANIFEST_BYTES_MAX: usize = 2 << 20;

/// A partition as a broker would start with it.
pub(crate) struct Recovered {
    pub(crate) journal: Box<Journal>,
    pub(crate) store: Store,
    /// It is a replica that is waiting for its leader's data.
    pub(crate) lacks_data: bool,
    /// A directory that began alone shows only in its journal that it has had peers since.
    pub(crate) has_had_peers: bool,
}

/// Nothing here syncs. Only new journals are written, and the caller syncs all their files before they count.
pub(crate) struct Files {
    pub(crate) partition: PartitionId,
    path: PathBuf,
    /// Reads come in long stretches from one file.
    last_read: RefCell<Option<(FileName, File)>>,
}

impl Files {
    pub(crate) fn new(directory: &Path, partition: PartitionId) -> Self {
        Self { partition, path: partition_path(directory, partition), last_read: RefCell::default() }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn error(&self, cause: impl Into<PartitionError>) -> DirectoryError {
        DirectoryError::Partition { directory: self.path.clone(), cause: cause.into() }
    }

    pub(crate) fn finding(&self, Location { file, offset }: Location, cause: impl ToString) -> Finding {
        let file = partition_path(Path::new(""), self.partition).join(file.to_string());
        Finding { file, offset, cause: cause.to_string() }
    }

    /// Gives `take` each event of a scan, and stops at the first error of either.
    pub(crate) fn scan(
        &self,
        mut scan: Scan,
        mut take: impl FnMut(ScanEvent) -> Result<(), PartitionError>,
    ) -> Result<(), DirectoryError> {
        loop {
            match scan.poll_event() {
                Some(ScanEvent::Finished { .. }) => return Ok(()),
                Some(ScanEvent::Failed(error)) => return Err(self.error(error)),
                Some(event) => take(event).map_err(|cause| self.error(cause))?,
                None => {
                    let request = scan.poll_request().expect("a scan without an event waits for a request");
                    scan.handle_completion(request.id, self.carry_out(request.op));
                }
            }
        }
    }

    /// Replays the journal without changing it.
    pub(crate) fn recover(&self, member: &MemberFile) -> Result<Recovered, PartitionError> {
        let mut recovery = Recovery::new(Options::new(member, self.partition.0.into(), 0, 0), OpenMode::ReadOnly);
        let (mut store, mut lacks_data, mut has_had_peers) = (Store::without_cache(), member.cluster_id == 0, false);
        loop {
            let event = match self.next_event(&mut recovery) {
                RecoveryEvent::Ready { journal, .. } => {
                    return Ok(Recovered { journal, store, lacks_data, has_had_peers });
                }
                event => event,
            };
            lacks_data = matches!(event, RecoveryEvent::Checkpoint(_));
            has_had_peers |= match &event {
                RecoveryEvent::Checkpoint(meta) => names_peers(&meta.membership),
                RecoveryEvent::Entry { entry, .. } => records_in(entry)?.is_none(),
                _ => false,
            };
            replay(&mut store, event)?;
        }
    }

    pub(crate) fn next_event(&self, recovery: &mut Recovery) -> RecoveryEvent {
        loop {
            if let Some(event) = recovery.poll_event() {
                return event;
            }
            let request = recovery.poll_request().expect("a recovery without an event waits for a request");
            recovery.handle_completion(request.id, self.carry_out(request.op));
        }
    }

    /// The bytes of a range, or fewer at the end of the file.
    pub(crate) fn read(&self, name: FileName, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut last_read = self.last_read.borrow_mut();
        let (_, file) = match last_read.take().filter(|(open, _)| *open == name) {
            Some(open) => last_read.insert(open),
            None => last_read.insert((name, File::open(self.path_of(name))?)),
        };
        let (mut bytes, mut filled) = (vec![0; length], 0);
        while filled < length {
            match file.read_at(&mut bytes[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        bytes.truncate(filled);
        Ok(bytes)
    }

    /// The bytes of a range, with zeros for each block that is missing or cannot be read.
    pub(crate) fn read_around_faults(&self, name: FileName, offset: u64, length: usize) -> Vec<u8> {
        let mut bytes = self.read(name, offset, length).unwrap_or_else(|_| {
            let mut bytes = Vec::with_capacity(length);
            while bytes.len() < length {
                let at = offset + bytes.len() as u64;
                let end = length.min(bytes.len() + (BLOCK_BYTES - at as u32 % BLOCK_BYTES) as usize);
                bytes.extend(self.read(name, at, end - bytes.len()).unwrap_or_default());
                bytes.resize(end, 0);
            }
            bytes
        });
        bytes.resize(length, 0);
        bytes
    }

    pub(crate) fn carry_out(&self, op: DiskOp) -> DiskResult {
        match op {
            DiskOp::List => return Ok(DiskReply::Listing(list_files(&self.path)?)),
            DiskOp::Read { file, offset, length } => {
                return Ok(DiskReply::Data(self.read(file, offset, length)?.into()));
            }
            DiskOp::Create { file, size } => {
                fallocate(self.open_to_write(file)?, FallocateFlags::empty(), 0, size).map_err(io::Error::from)?;
            }
            DiskOp::Write { file, offset, parts } => {
                let mut bytes = parts.concat();
                bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES as usize), 0);
                self.open_to_write(file)?.write_all_at(&bytes, offset)?;
            }
            DiskOp::WriteZeros { file, offset, length } => {
                self.open_to_write(file)?.write_all_at(&vec![0; length], offset)?;
            }
            DiskOp::Remove { file } => fs::remove_file(self.path_of(file))?,
            DiskOp::Sync { .. } | DiskOp::SyncDirectory => {}
        }
        Ok(DiskReply::Done)
    }

    fn open_to_write(&self, name: FileName) -> io::Result<File> {
        OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(self.path_of(name))
    }

    fn path_of(&self, name: FileName) -> PathBuf {
        self.path.join(name.to_string())
    }
}
