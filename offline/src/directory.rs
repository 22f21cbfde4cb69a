//! The data directory: its lock, its member file and its partitions' folders.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tickspool_core::{Code, NodeId, Notice, PartitionId};
use tickspool_journal::{BUDGET_BYTES_MIN, FormatError, MemberFile, budget_bytes_min, segment_bytes_for};
use tickspool_shard::runtime;

use crate::durable::{make_folder, rename, write_durably};
use crate::error::{About, DirectoryError};

pub(crate) const MEMBER: &str = "member";
/// While a folder has one of these names, a salvage is exchanging the files around it.
pub(crate) const MOVING_OUT: &str = "salvage-moving-out";
pub(crate) const MOVING_IN: &str = "salvage-moving-in";
/// While a file has this name, a restore has not finished with the files around it.
pub(crate) const RESTORING: &str = "restore-unfinished";

/// Folders with this name and a number hold what a replica had before it was found damaged.
const DAMAGED: &str = "damaged-";
/// These hold what a replica had before its log was found to have diverged. Only an operator removes them.
const DIVERGED: &str = "diverged-";

/// What a directory must be, and what it is made as if it is new.
#[derive(Clone, Copy)]
pub struct DirectoryOptions {
    /// The node that owns it.
    pub node: NodeId,
    /// Whether it is one of several replicas.
    pub has_peers: bool,
    /// Its partitions, if it is new.
    pub partition_count: u16,
    /// The most that all its journals may take.
    pub journal_bytes: u64,
}

/// Whether others may hold a directory's lock too.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    Sole,
    Shared,
}

/// A data directory that this process has locked.
pub struct DataDirectory {
    path: PathBuf,
    /// Its member file.
    pub member: MemberFile,
    options: DirectoryOptions,
    keeps_damaged: bool,
    /// Whether its log has diverged. [`make_anew`](Self::make_anew) then keeps the old data until an operator removes it.
    pub has_diverged: bool,
    lock: Option<File>,
}

impl DataDirectory {
    /// Locks and opens the directory, or makes a new one.
    ///
    /// # Errors
    /// It is in use, belongs to another node, needs a tool first, or is on a file system that cannot hold a journal.
    pub fn open_or_make(path: &Path, options: DirectoryOptions, log: &dyn Fn(Notice)) -> Result<Self, DirectoryError> {
        make_folder(path).about(path)?;
        let lock = lock(path, Access::Sole)?.ok_or_else(|| DirectoryError::Locked(path.to_owned()))?;
        check_not_restoring(path)?;
        check_not_mid_salvage(path)?;
        check_direct_io(path)?;
        let member = match read_member(path) {
            Ok(Some(member)) => member,
            Ok(None) => new_member(options)?,
            Err(
                DirectoryError::MemberMissing(_)
                | DirectoryError::Member { cause: FormatError::Magic | FormatError::Damaged, .. },
            ) if options.has_peers => {
                let text =
                    format!("{path:?} has no sound member file; it is set aside, and rebuilt from the other replicas");
                log(Notice::alarm(Code::MemberDamaged, text));
                set_aside(path, DAMAGED).about(path)?;
                new_member(options)?
            }
            Err(error) => return Err(error),
        };
        if member.member_id != u64::from(options.node.0) {
            return Err(DirectoryError::OtherNode { path: path.to_owned(), made: member.member_id });
        }
        let bytes_min = budget_bytes_min(member.segment_bytes) * u64::from(member.partition_count);
        if options.journal_bytes < bytes_min {
            return Err(DirectoryError::Budget { partitions: member.partition_count, bytes_min });
        }
        for folder in numbered_folders(path, DIVERGED).about(path)? {
            let text = format!(
                "{folder:?} may hold ACKed messages that the cluster lacks; `tickspool inspect` \
                 lists them and `tickspool salvage --detach` makes it a broker's directory, or remove it"
            );
            log(Notice::alarm(Code::DivergedDataKept, text));
        }
        let keeps_damaged = !numbered_folders(path, DAMAGED).about(path)?.is_empty();
        let options = DirectoryOptions { partition_count: member.partition_count as u16, ..options };
        let directory =
            Self { path: path.to_owned(), member, options, keeps_damaged, has_diverged: false, lock: Some(lock) };
        if !member.formatted {
            directory.write_member()?;
            for partition in directory.partitions().map(|partition| directory.partition_path(partition)) {
                make_folder(&partition).about(&partition)?;
            }
        }
        Ok(directory)
    }

    /// Sets aside whatever it holds, and starts again as a new replica. No shard may have a file of it open.
    pub fn make_anew(&mut self, log: &dyn Fn(Notice)) -> Result<(), DirectoryError> {
        set_aside(&self.path, if self.has_diverged { DIVERGED } else { DAMAGED }).about(&self.path)?;
        // The path may lead to another drive by now.
        self.lock = None;
        *self = Self::open_or_make(&self.path, self.options, log)?;
        Ok(())
    }

    /// Whether it still has the damaged data that it was rebuilt from.
    pub fn keeps_damaged(&self) -> bool {
        self.keeps_damaged
    }

    /// Removes that damaged data on a thread of its own, since that can take many seconds. The next start finds what is left.
    pub fn remove_damaged(&mut self) {
        self.keeps_damaged = false;
        let path = self.path.clone();
        let remove = move || {
            numbered_folders(&path, DAMAGED).and_then(|folders| folders.iter().try_for_each(fs::remove_dir_all))
        };
        let _ = std::thread::Builder::new().name("remover".to_owned()).spawn(remove);
    }

    /// Whether it was removed or emptied while in use.
    pub fn has_lost_member_file(&self) -> bool {
        !self.path.join(MEMBER).exists()
    }

    /// Whether it exists and holds nothing. A missing directory does not count, since its drive may only be unmounted.
    pub fn is_empty(&self) -> bool {
        is_empty(&self.path)
    }

    /// The node that owns it.
    pub fn node(&self) -> NodeId {
        self.options.node
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its partitions, in order.
    pub fn partitions(&self) -> impl Iterator<Item = PartitionId> + use<> {
        (0..self.member.partition_count as u16).map(PartitionId)
    }

    /// The folder of one partition.
    pub fn partition_path(&self, partition: PartitionId) -> PathBuf {
        partition_path(&self.path, partition)
    }

    /// From here on, a partition without files has lost them. Call this before any client is served.
    pub fn mark_formatted(&mut self) -> Result<(), DirectoryError> {
        if std::mem::replace(&mut self.member.formatted, true) { Ok(()) } else { self.write_member() }
    }

    fn write_member(&self) -> Result<(), DirectoryError> {
        let path = self.path.join(MEMBER);
        write_durably(&path, &self.member.encode()).about(&path)
    }
}

/// The folder of one partition of a data directory.
pub fn partition_path(directory: &Path, partition: PartitionId) -> PathBuf {
    directory.join(format!("partition-{partition}"))
}

/// The folder that ext4 keeps at a mount point does not count.
pub(crate) fn is_empty(directory: &Path) -> bool {
    directory.read_dir().is_ok_and(|mut entries| entries.all(|it| it.is_ok_and(|it| it.file_name() == "lost+found")))
}

/// The partitions that have a folder, in order.
pub(crate) fn partitions_in(directory: &Path) -> io::Result<Vec<PartitionId>> {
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

pub(crate) fn check_not_mid_salvage(directory: &Path) -> Result<(), DirectoryError> {
    let is_mid_salvage = [MOVING_OUT, MOVING_IN].iter().any(|name| directory.join(name).exists());
    if is_mid_salvage { Err(DirectoryError::SalvageUnfinished(directory.to_owned())) } else { Ok(()) }
}

fn check_not_restoring(directory: &Path) -> Result<(), DirectoryError> {
    let is_restoring = directory.join(RESTORING).exists();
    if is_restoring { Err(DirectoryError::RestoreUnfinished(directory.to_owned())) } else { Ok(()) }
}

/// Locks a directory for a tool that reads what it holds.
pub(crate) fn lock_stopped(path: &Path, access: Access) -> Result<File, DirectoryError> {
    let lock = lock(path, access)?.ok_or_else(|| DirectoryError::NotStopped(path.to_owned()))?;
    check_not_restoring(path).map(|()| lock)
}

/// The lock is on the directory itself, and ends with the process however that ends. `None` if another holds it.
pub(crate) fn lock(path: &Path, access: Access) -> Result<Option<File>, DirectoryError> {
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

pub(crate) fn check_direct_io(directory: &Path) -> Result<(), DirectoryError> {
    let refuse = |cause: &str| Err(DirectoryError::NoDirectIo { path: directory.to_owned(), cause: cause.to_owned() });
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

fn numbered_folders(directory: &Path, prefix: &str) -> io::Result<Vec<PathBuf>> {
    let is_numbered = |entry: &fs::DirEntry| {
        entry.file_name().to_str().and_then(|name| name.strip_prefix(prefix)?.parse::<u32>().ok()).is_some()
    };
    let entries = directory.read_dir()?.collect::<io::Result<Vec<_>>>()?;
    Ok(entries.into_iter().filter(is_numbered).map(|entry| entry.path()).collect())
}

/// Moves the member file and the partitions into a folder. The member file goes first, so that a start after a crash
/// in between finds it missing, and moves the rest to the same place.
fn set_aside(directory: &Path, prefix: &str) -> io::Result<()> {
    let partitions = partitions_in(directory)?.into_iter().map(|partition| partition_path(Path::new(""), partition));
    let names =
        Vec::from_iter([PathBuf::from(MEMBER)].into_iter().chain(partitions).filter(|it| directory.join(it).exists()));
    let has_room = |folder: &PathBuf| !names.iter().any(|name| folder.join(name).exists());
    let unfinished = numbered_folders(directory, DIVERGED)?.into_iter().find(has_room);
    let mut folders = unfinished.into_iter().chain((1..).map(|number| directory.join(format!("{prefix}{number}"))));
    let folder = folders.find(has_room).expect("there is no end of numbers");
    for name in &names {
        make_folder(&folder)?;
        rename(&directory.join(name), &folder.join(name))?;
    }
    Ok(())
}

/// The member file, or `None` if the directory is new.
pub fn read_member(directory: &Path) -> Result<Option<MemberFile>, DirectoryError> {
    let path = directory.join(MEMBER);
    match fs::read(&path) {
        Ok(bytes) => MemberFile::decode(&bytes).map(Some).map_err(|cause| DirectoryError::Member { path, cause }),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error).about(&path),
        Err(_) if partitions_in(directory).about(directory)?.is_empty() => Ok(None),
        Err(_) => Err(DirectoryError::MemberMissing(path)),
    }
}

fn new_member(options: DirectoryOptions) -> Result<MemberFile, DirectoryError> {
    let (partition_count, journal_bytes) = (u32::from(options.partition_count), options.journal_bytes);
    let too_small = DirectoryError::Budget {
        partitions: partition_count,
        bytes_min: BUDGET_BYTES_MIN * u64::from(partition_count),
    };
    Ok(MemberFile {
        cluster_id: if options.has_peers { 0 } else { random()? },
        member_id: options.node.0.into(),
        incarnation: random()?,
        partition_count,
        segment_bytes: segment_bytes_for(journal_bytes / u64::from(partition_count)).map_err(|_| too_small)?,
        formatted: false,
    })
}

/// The member file of a lone broker with a new identity, whose partitions a tool has written.
pub(crate) fn new_lone_member(partition_count: u32, segment_bytes: u32) -> Result<MemberFile, DirectoryError> {
    let (cluster_id, incarnation) = (random()?, random()?);
    Ok(MemberFile { cluster_id, member_id: 1, incarnation, partition_count, segment_bytes, formatted: true })
}

pub(crate) fn random() -> Result<u128, DirectoryError> {
    runtime::random().map_err(DirectoryError::Random)
}
