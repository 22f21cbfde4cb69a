//! A log in a file of its own.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Log, LogError, LogFault};
use crate::Error;

/// A process that was just killed keeps its locks until its last sync returns.
const LOCK_WAIT_MAX: Duration = Duration::from_secs(2);
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// A [`Log`] that is one file, and commits nothing but its record.
///
/// That suits a [`Checkpointed`](super::Checkpointed) consumer, whose state is in the record. An effect made elsewhere
/// is repeated if the process dies before the commit; [`OutputFile`](super::OutputFile) covers appending to a file.
///
/// A commit writes `PATH.new`, syncs it, renames it and syncs the folder. So a crash never leaves a torn file, and any
/// fault in one is damage. `PATH.lock` keeps other processes out.
#[derive(Debug)]
pub struct FileLog {
    path: PathBuf,
    folder: File,
    _lock: File,
}

impl FileLog {
    /// Takes over the log at `path`, whose folder must exist. A missing file is a fresh start.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let open = || {
            let guard = File::options().append(true).create(true).open(beside(path, ".lock"));
            let guard = guard.map_err(LogFault::failed)?;
            lock(&guard)?;
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
            let folder = File::open(folder).map_err(LogFault::failed)?;
            // The last process may have died between its rename and its sync.
            folder.sync_all().map_err(LogFault::failed)?;
            Ok(Self { path: path.into(), folder, _lock: guard })
        };
        open().map_err(|fault: LogFault| fault.of(&name_of(path)))
    }

    pub(super) fn read(&self) -> io::Result<Option<Vec<u8>>> {
        match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some),
        }
    }

    pub(super) fn replace(&mut self, bytes: &[u8]) -> io::Result<()> {
        let draft = beside(&self.path, ".new");
        let mut file = File::create(&draft)?;
        file.write_all(bytes)?;
        file.sync_data()?;
        fs::rename(draft, &self.path)?;
        self.folder.sync_all()
    }
}

impl Log for FileLog {
    type Transaction<'a> = &'a mut Self;

    fn name(&self) -> String {
        name_of(&self.path)
    }

    fn load(&mut self) -> Result<Option<Vec<u8>>, LogError> {
        Ok(self.read()?)
    }

    fn begin(&mut self) -> Result<&mut Self, LogError> {
        Ok(self)
    }

    fn commit(log: &mut Self, record: &[u8]) -> Result<(), LogError> {
        Ok(log.replace(record)?)
    }
}

pub(super) fn name_of(path: &Path) -> String {
    format!("{path:?}")
}

pub(super) fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Locks a file for as long as it is open.
pub(super) fn lock(file: &File) -> Result<(), LogFault> {
    let deadline = Instant::now() + LOCK_WAIT_MAX;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => std::thread::sleep(LOCK_PAUSE),
            Err(TryLockError::WouldBlock) => return Err(LogFault::InUse),
            Err(TryLockError::Error(error)) => return Err(LogFault::failed(error)),
        }
    }
}
