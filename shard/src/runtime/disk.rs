//! Carries out a journal's requests on O_DIRECT files.
//!
//! glommio opens, creates, syncs and removes them. Reads and writes become transfers for the shard's own ring.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use glommio::GlommioError;
use glommio::io::{Directory, DmaFile, OpenOptions};
use rustix::fs::{Advice, FallocateFlags};
use rustix::io::{Errno, retry_on_intr};
use tickspool_journal::{DiskOp, DiskReply, FileName};

use super::ring::Transfer;

/// One partition's directory.
pub(super) struct Disk {
    path: PathBuf,
    /// Files stay open, because opening one makes blocking calls.
    files: RefCell<BTreeMap<FileName, Rc<DmaFile>>>,
}

/// How far a request has come.
pub(super) enum Progress {
    Done(DiskReply),
    /// Its file is open, and the rest is for the ring.
    Ready(Transfer<DmaFile>),
}

/// The system's own error, without glommio's account of the call around it.
pub(super) fn os_error(error: GlommioError<()>) -> io::Error {
    error.raw_os_error().map_or_else(|| error.into(), io::Error::from_raw_os_error)
}

impl Disk {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, files: RefCell::default() }
    }

    /// The transfer that `op` comes to, if it is a read or a write of a file that is open. Any other is handed back.
    pub(super) fn transfer(&self, op: DiskOp) -> Result<Transfer<DmaFile>, DiskOp> {
        let open = op.file().and_then(|file| self.opened(file));
        Ok(match (op, open) {
            (DiskOp::Read { offset, length, .. }, Some(file)) => Transfer::read(file, offset, length),
            (DiskOp::Write { offset, parts, .. }, Some(file)) => Transfer::write(file, offset, parts),
            (DiskOp::WriteZeros { offset, length, .. }, Some(file)) => Transfer::zeros(file, offset, length),
            (op, _) => return Err(op),
        })
    }

    /// Does the part of `op` that is glommio's.
    pub(super) async fn advance(&self, op: DiskOp) -> io::Result<Progress> {
        match op {
            DiskOp::Read { file, offset, length } => {
                return Ok(Progress::Ready(Transfer::read(self.open(file, false).await?, offset, length)));
            }
            DiskOp::Write { file, offset, parts } => {
                return Ok(Progress::Ready(Transfer::write(self.open(file, false).await?, offset, parts)));
            }
            DiskOp::WriteZeros { file, offset, length } => {
                return Ok(Progress::Ready(Transfer::zeros(self.open(file, false).await?, offset, length)));
            }
            DiskOp::Create { file, size } => {
                let (path, file) = (self.path.join(file.to_string()), self.open(file, true).await?);
                glommio::executor().spawn_blocking(move || allocate(&path, size)).await?;
                file.fdatasync().await.map_err(os_error)?;
            }
            DiskOp::Sync { file } => self.open(file, false).await?.fdatasync().await.map_err(os_error)?,
            DiskOp::Remove { file } => {
                // Closing a file that is already unlinked frees its blocks on this thread, which takes milliseconds.
                let open = self.files.borrow_mut().remove(&file);
                if let Some(open) = open {
                    open.close_rc().await.map_err(os_error)?;
                }
                glommio::io::remove(self.path.join(file.to_string())).await.map_err(os_error)?;
            }
            DiskOp::SyncDirectory => {
                // Unlike its files, glommio cannot open a directory by a relative path.
                let directory = Directory::open(std::path::absolute(&self.path)?).await.map_err(os_error)?;
                directory.sync().await.map_err(os_error)?;
                directory.close().await.map_err(os_error)?;
            }
            DiskOp::List => {
                let path = self.path.clone();
                let files = glommio::executor().spawn_blocking(move || list_files(&path)).await?;
                return Ok(Progress::Done(DiskReply::Listing(files)));
            }
        }
        Ok(Progress::Done(DiskReply::Done))
    }

    pub(super) async fn close(&self) {
        for file in self.files.take().into_values() {
            // Every write that matters was durable when it completed, so there is nothing for a close to report.
            let _ = file.close_rc().await;
        }
    }

    fn opened(&self, name: FileName) -> Option<Rc<DmaFile>> {
        self.files.borrow().get(&name).cloned()
    }

    async fn open(&self, name: FileName, create: bool) -> io::Result<Rc<DmaFile>> {
        if let Some(file) = self.opened(name) {
            return Ok(file);
        }
        let file = Rc::new(open_direct(&self.path.join(name.to_string()), create).await.map_err(os_error)?);
        // Another request may have opened it meanwhile.
        let kept = Rc::clone(self.files.borrow_mut().entry(name).or_insert_with(|| Rc::clone(&file)));
        file.close_rc().await.map_err(os_error)?;
        Ok(kept)
    }
}

/// glommio looks a direct file's path up again once it is open, and panics if the drive has gone meanwhile. So it gets the
/// path of a descriptor, which cannot go.
async fn open_direct(path: &Path, create: bool) -> glommio::Result<DmaFile, ()> {
    let held = OpenOptions::new().read(true).write(true).create(create).mode(0o600).buffered_open(path).await?;
    let direct =
        OpenOptions::new().read(true).write(true).dma_open(format!("/proc/self/fd/{}", held.as_raw_fd())).await;
    held.close().await?;
    direct
}

/// Gives a file its blocks up to `size`, and keeps what it holds. This blocks.
fn allocate(path: &Path, size: u64) -> io::Result<()> {
    let file = std::fs::OpenOptions::new().append(true).open(path)?;
    match retry_on_intr(|| rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size)) {
        Err(Errno::OPNOTSUPP | Errno::NOSYS) => {}
        allocated => return Ok(allocated?),
    }
    // A file system such as ext3 allocates only what is written. Setting the length alone would leave holes, and a full
    // disk would then fail a write of the log in place of this call, after which the journal can go on.
    let mut zeros = io::repeat(0).take(size.saturating_sub(file.metadata()?.len()));
    let mut writer = io::BufWriter::with_capacity(1 << 20, &file);
    io::copy(&mut zeros, &mut writer).and_then(|_| writer.flush())?;
    file.sync_data()?;
    // Nothing will read these pages, since the journal uses O_DIRECT.
    Ok(rustix::fs::fadvise(&file, 0, None, Advice::DontNeed)?)
}

/// The journal's files in a directory, with their sizes.
pub fn list_files(path: &Path) -> io::Result<Vec<(FileName, u64)>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(path)? {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
            files.push((name, entry.metadata()?.len()));
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

    use super::*;

    #[test]
    #[expect(clippy::disallowed_methods, reason = "the race needs a second thread, and this is no shard")]
    fn a_folder_that_goes_while_a_file_opens_is_an_error_and_no_panic() {
        let root = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let (here, away) = (root.path().join("here"), root.path().join("away"));
        fs::create_dir(&here).unwrap();
        let path = here.join("file");
        let opening = thread::spawn(move || {
            glommio::LocalExecutor::default().run(async {
                let (mut opened, mut missed) = (0, 0);
                while opened < 200 || missed < 200 {
                    match open_direct(&path, true).await {
                        Ok(file) => {
                            file.close().await.unwrap();
                            opened += 1;
                        }
                        Err(error) => {
                            assert_eq!(os_error(error).kind(), io::ErrorKind::NotFound);
                            missed += 1;
                        }
                    }
                }
            });
        });
        while !opening.is_finished() {
            for (from, to) in [(&here, &away), (&away, &here)] {
                fs::rename(from, to).unwrap();
                thread::sleep(std::time::Duration::from_micros(50));
            }
        }
        opening.join().unwrap();
    }
}
