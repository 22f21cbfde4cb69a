//! A log whose effect is to append to a file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tickspool_wire::crc32c;

use super::file_log::{self, FileLog};
use super::{Log, LogError, LogFault};
use crate::Error;
use crate::protocol::modes::record::{self, Magic};

const MAGIC: Magic = *b"TSKOUT01";
/// How much of the output's end is checked, to tell it from a file that has taken its place.
const TAIL_BYTES: u64 = 4096;

/// What precedes the consumer's record in the state file.
#[derive(Serialize, Deserialize)]
struct Mark {
    length: u64,
    tail_crc: u32,
    /// Whether bytes beyond `length` are those of a commit that did not finish, and not someone else's.
    may_be_torn: bool,
}

/// A [`Log`] that commits bytes appended to a file.
///
/// `PATH.state` holds the record and the length of the output. A commit appends, syncs and then replaces the state, and
/// opening cuts off what a crash left beyond that length. So a reader that follows the file may see its end taken back
/// after a crash, and written again.
#[derive(Debug)]
pub struct OutputFile {
    file: File,
    state: FileLog,
    length: u64,
    record: Vec<u8>,
    appended: Vec<u8>,
    /// Whether the output is known to end where the state says.
    is_whole: bool,
}

/// The transaction of an [`OutputFile`].
#[derive(Debug)]
pub struct Appender<'a>(&'a mut OutputFile);

impl OutputFile {
    /// Takes over the file at `path`, creating it if need be. What it holds from before its first use stays.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let (file, path) = open_output(path.as_ref()).map_err(|fault| fault.of(&file_log::name_of(path.as_ref())))?;
        let state = FileLog::open(file_log::beside(&path, ".state"))?;
        let mut output = Self { file, state, length: 0, record: Vec::new(), appended: Vec::new(), is_whole: false };
        output.recover(path).map_err(|fault| fault.of(&output.name()))?;
        Ok(output)
    }

    /// The last byte of the output, if it has any.
    pub fn last_byte(&self) -> io::Result<Option<u8>> {
        Ok(self.tail(self.length)?.last().copied())
    }

    fn recover(&mut self, path: PathBuf) -> Result<(), LogFault> {
        self.length = self.file.metadata().map_err(LogFault::failed)?.len();
        if let Some(saved) = self.state.read().map_err(LogFault::failed)? {
            let (Mark { length, tail_crc, may_be_torn }, record) = record::unseal(MAGIC, &saved)?;
            if self.length < length || crc32c(&self.tail(length).map_err(LogFault::failed)?) != tail_crc {
                return Err(LogFault::OutputChanged(path));
            }
            self.record = record.into();
            if may_be_torn {
                self.length = length;
                self.file.set_len(length).map_err(LogFault::failed)?;
            }
        }
        // Saved before the first append, since a crash during that would leave bytes that pass for earlier content.
        self.save(true).map_err(LogFault::failed)
    }

    fn tail(&self, length: u64) -> io::Result<Vec<u8>> {
        let mut tail = vec![0; length.min(TAIL_BYTES) as usize];
        self.file.read_exact_at(&mut tail, length.saturating_sub(TAIL_BYTES)).map(|()| tail)
    }

    fn save(&mut self, may_be_torn: bool) -> io::Result<()> {
        self.file.sync_data()?;
        let mark = Mark { length: self.length, tail_crc: crc32c(&self.tail(self.length)?), may_be_torn };
        self.state.replace(&record::seal(MAGIC, &mark, &self.record))?;
        self.is_whole = true;
        Ok(())
    }
}

/// The file, locked, and its own name, so that every link to it leads to the same state.
fn open_output(path: &Path) -> Result<(File, PathBuf), LogFault> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(LogFault::failed("it is not a regular file, so a crash could not be undone"));
    }
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    let file = file.map_err(LogFault::failed)?;
    file_log::lock(&file)?;
    Ok((file, path.canonicalize().map_err(LogFault::failed)?))
}

impl Appender<'_> {
    /// Adds bytes to what the commit will append.
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) {
        self.0.appended.extend_from_slice(bytes);
    }
}

impl Log for OutputFile {
    type Transaction<'a> = Appender<'a>;

    fn name(&self) -> String {
        self.state.name()
    }

    fn load(&mut self) -> Result<Option<Vec<u8>>, LogError> {
        Ok((!self.record.is_empty()).then(|| self.record.clone()))
    }

    fn begin(&mut self) -> Result<Appender<'_>, LogError> {
        self.appended.clear();
        if self.is_whole { Ok(Appender(self)) } else { Err(LogFault::Interrupted.into()) }
    }

    fn commit(Appender(output): Appender<'_>, record: &[u8]) -> Result<(), LogError> {
        output.is_whole = false;
        output.file.write_all_at(&output.appended, output.length)?;
        output.length += output.appended.len() as u64;
        output.record = record.into();
        Ok(output.save(true)?)
    }
}

/// Notes that no commit is under way, so that the next open keeps what others may append meanwhile.
impl Drop for OutputFile {
    fn drop(&mut self) {
        if self.is_whole {
            let _ = self.save(false);
        }
    }
}
