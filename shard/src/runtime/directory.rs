//! The data directory: its lock, its member file and its partitions' folders.

#![expect(clippy::disallowed_types, clippy::disallowed_methods, reason = "the host owns these files")]

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tickspool_core::PartitionId;
use tickspool_journal::{BUDGET_BYTES_MIN, MemberFile, budget_bytes_min, segment_bytes_for};

use super::error::{BrokerError, Describe};
use super::machine;

pub(super) const MEMBER: &str = "member";
/// While a folder has one of these names, a salvage is exchanging the files around it.
pub(super) const MOVING_OUT: &str = "salvage-moving-out";
pub(super) const MOVING_IN: &str = "salvage-moving-in";

/// Whether others may hold a directory's lock too.
#[derive(Clone, Copy)]
pub(super) enum Access {
    Sole,
    Shared,
}

/// A data directory that this process has locked.
pub(super) struct DataDirectory {
    path: PathBuf,
    pub(super) member: MemberFile,
    _lock: File,
}

impl DataDirectory {
    /// Opens the directory, or makes a new one with `new_partitions`.
    pub(super) fn open_or_make(path: &Path, new_partitions: u16, journal_bytes: u64) -> Result<Self, BrokerError> {
        make_folder(path).about(path)?;
        let lock = lock(path, Access::Sole)?.ok_or_else(|| BrokerError::Locked(path.to_owned()))?;
        check_not_mid_salvage(path)?;
        check_direct_io(path)?;
        let member = match read_member(path)? {
            Some(member) => member,
            None => new_member(new_partitions.into(), journal_bytes)?,
        };
        let bytes_min = budget_bytes_min(member.segment_bytes) * u64::from(member.partition_count);
        if journal_bytes < bytes_min {
            return Err(BrokerError::Budget { partitions: member.partition_count, bytes_min });
        }
        let directory = Self { path: path.to_owned(), member, _lock: lock };
        if !member.formatted {
            directory.write_member()?;
            for partition in directory.partitions().map(|partition| directory.partition_path(partition)) {
                make_folder(&partition).about(&partition)?;
            }
        }
        Ok(directory)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn partitions(&self) -> impl Iterator<Item = PartitionId> + use<> {
        (0..self.member.partition_count as u16).map(PartitionId)
    }

    pub(super) fn partition_path(&self, partition: PartitionId) -> PathBuf {
        partition_path(&self.path, partition)
    }

    /// From here on, a partition without files has lost them. Call this before any client is served.
    pub(super) fn mark_formatted(&mut self) -> Result<(), BrokerError> {
        if std::mem::replace(&mut self.member.formatted, true) { Ok(()) } else { self.write_member() }
    }

    fn write_member(&self) -> Result<(), BrokerError> {
        let path = self.path.join(MEMBER);
        write_durably(&path, &self.member.encode()).about(&path)
    }
}

pub(super) fn partition_path(directory: &Path, partition: PartitionId) -> PathBuf {
    directory.join(format!("partition-{partition}"))
}

/// The partitions that have a folder, in order.
pub(super) fn partitions_in(directory: &Path) -> io::Result<Vec<PartitionId>> {
    let mut partitions = Vec::new();
    for entry in directory.read_dir()? {
        let path = entry?.path();
        let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix("partition-")?.parse::<u8>().ok());
        let partition = number.map(|number| PartitionId(number.into()));
        partitions.extend(partition.filter(|&partition| path == partition_path(directory, partition)));
    }
    partitions.sort_unstable();
    Ok(partitions)
}

pub(super) fn check_not_mid_salvage(directory: &Path) -> Result<(), BrokerError> {
    let is_mid_salvage = [MOVING_OUT, MOVING_IN].iter().any(|name| directory.join(name).exists());
    if is_mid_salvage { Err(BrokerError::SalvageUnfinished(directory.to_owned())) } else { Ok(()) }
}

/// Locks a directory for a tool.
pub(super) fn lock_stopped(path: &Path, access: Access) -> Result<File, BrokerError> {
    lock(path, access)?.ok_or_else(|| BrokerError::NotStopped(path.to_owned()))
}

/// The lock is on the directory itself, and ends with the process however that ends.
fn lock(path: &Path, access: Access) -> Result<Option<File>, BrokerError> {
    let directory = File::open(path).about(path)?;
    let locked = match access {
        Access::Sole => directory.try_lock(),
        Access::Shared => directory.try_lock_shared(),
    };
    match locked {
        Ok(()) => Ok(Some(directory)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(cause).about(path),
    }
}

fn check_direct_io(directory: &Path) -> Result<(), BrokerError> {
    let refuse = |cause: &str| Err(BrokerError::NoDirectIo { path: directory.to_owned(), cause: cause.to_owned() });
    // Recent kernels let tmpfs take the flag, and it means nothing there.
    if rustix::fs::statfs(directory).about(directory)?.f_type == libc::TMPFS_MAGIC {
        return refuse("tmpfs keeps nothing through a reboot");
    }
    let probe = directory.join("probe");
    let mut options = OpenOptions::new();
    match options.write(true).create(true).mode(0o600).custom_flags(libc::O_DIRECT).open(&probe) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => refuse("it refuses the flag"),
        opened => opened.and_then(|_| fs::remove_file(&probe)).about(&probe),
    }
}

fn read_member(directory: &Path) -> Result<Option<MemberFile>, BrokerError> {
    let path = directory.join(MEMBER);
    match fs::read(&path) {
        Ok(bytes) => MemberFile::decode(&bytes).map(Some).map_err(|cause| BrokerError::Member { path, cause }),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error).about(&path),
        Err(_) if partitions_in(directory).about(directory)?.is_empty() => Ok(None),
        Err(_) => Err(BrokerError::MemberMissing(path)),
    }
}

fn new_member(partition_count: u32, journal_bytes: u64) -> Result<MemberFile, BrokerError> {
    let too_small =
        BrokerError::Budget { partitions: partition_count, bytes_min: BUDGET_BYTES_MIN * u64::from(partition_count) };
    Ok(MemberFile {
        cluster_id: machine::random()?,
        member_id: 1,
        incarnation: machine::random()?,
        partition_count,
        segment_bytes: segment_bytes_for(journal_bytes / u64::from(partition_count)).map_err(|_| too_small)?,
        formatted: false,
    })
}

/// Makes a folder and any that it lies in, private and durable.
pub(super) fn make_folder(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing: Vec<_> = path.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    missing.into_iter().try_for_each(sync_parent)
}

/// Replaces a file, so that a crash leaves the old one or the new.
pub(super) fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(&draft, path)?;
    sync_parent(&std::path::absolute(path)?)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}
