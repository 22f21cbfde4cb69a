//! Carries out a journal's requests on O_DIRECT files, through io_uring.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use glommio::GlommioError;
use glommio::io::{Directory, DmaBuffer, DmaFile, OpenOptions};
use tickspool_journal::{BLOCK_BYTES, DiskOp, DiskReply, FileName};

/// How a write is made durable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Syncing {
    /// O_DSYNC: one request, and the faster on a core that sleeps.
    WithEachWrite,
    /// `fdatasync`. On a core that spins, an O_DSYNC write can wait a whole scheduler tick for a kernel worker.
    AfterEachWrite,
}

/// One partition's directory.
pub(super) struct Disk {
    path: PathBuf,
    syncing: Syncing,
    /// Files stay open, because opening one makes blocking calls.
    files: RefCell<BTreeMap<FileName, Rc<DmaFile>>>,
    /// A second handle on the file that is being zeroed, without O_DSYNC. Syncing zeros would keep the log waiting.
    zeroing: RefCell<Option<(FileName, Rc<DmaFile>)>>,
}

/// The system's own error, without glommio's account of the call around it.
pub(super) fn os_error(error: GlommioError<()>) -> io::Error {
    error.raw_os_error().map_or_else(|| error.into(), io::Error::from_raw_os_error)
}

impl Disk {
    pub(super) fn new(path: PathBuf, syncing: Syncing) -> Self {
        Self { path, syncing, files: RefCell::default(), zeroing: RefCell::default() }
    }

    pub(super) async fn carry_out(&self, op: DiskOp) -> io::Result<DiskReply> {
        match op {
            DiskOp::Write { file, offset, parts } => {
                let file = self.open(file, false).await?;
                write(&file, join(&file, parts), offset).await?;
                if self.syncing == Syncing::AfterEachWrite {
                    file.fdatasync().await.map_err(os_error)?;
                }
            }
            DiskOp::Read { file, offset, length } => {
                let read = self.open(file, false).await?.read_at_aligned(offset, length).await.map_err(os_error)?;
                return Ok(DiskReply::Data(Bytes::copy_from_slice(&read)));
            }
            DiskOp::WriteZeros { file, offset, length } => {
                let file = self.open_for_zeros(file).await?;
                let mut zeros = file.alloc_dma_buffer(length);
                zeros.as_bytes_mut().fill(0);
                write(&file, zeros, offset).await?;
            }
            DiskOp::Create { file, size } => {
                let file = self.open(file, true).await?;
                file.pre_allocate(size, false).await.map_err(os_error)?;
                file.fdatasync().await.map_err(os_error)?;
            }
            DiskOp::Sync { file } => self.open(file, false).await?.fdatasync().await.map_err(os_error)?,
            DiskOp::Remove { file } => {
                // Closing a file that is already unlinked frees its blocks on this thread, which takes milliseconds.
                let open = self.files.borrow_mut().remove(&file);
                let zeroing = self.zeroing.borrow_mut().take_if(|(name, _)| *name == file).map(|(_, open)| open);
                for open in open.into_iter().chain(zeroing) {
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
                return glommio::executor().spawn_blocking(move || list(&path)).await.map(DiskReply::Listing);
            }
        }
        Ok(DiskReply::Done)
    }

    pub(super) async fn close(&self) {
        for file in self.files.take().into_values().chain(self.zeroing.take().map(|(_, file)| file)) {
            // Every write that matters was durable when it completed, so there is nothing for a close to report.
            let _ = file.close_rc().await;
        }
    }

    async fn open_for_zeros(&self, name: FileName) -> io::Result<Rc<DmaFile>> {
        if let Some((_, file)) = self.zeroing.borrow().as_ref().filter(|(open, _)| *open == name) {
            return Ok(Rc::clone(file));
        }
        let path = self.path.join(name.to_string());
        let file = Rc::new(OpenOptions::new().write(true).dma_open(path).await.map_err(os_error)?);
        if let Some((_, previous)) = self.zeroing.replace(Some((name, Rc::clone(&file)))) {
            previous.close_rc().await.map_err(os_error)?;
        }
        Ok(file)
    }

    async fn open(&self, name: FileName, create: bool) -> io::Result<Rc<DmaFile>> {
        if let Some(file) = self.files.borrow().get(&name) {
            return Ok(Rc::clone(file));
        }
        let flags = if self.syncing == Syncing::WithEachWrite { libc::O_DSYNC } else { 0 };
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(create).custom_flags(flags).mode(0o600);
        let file = Rc::new(options.dma_open(self.path.join(name.to_string())).await.map_err(os_error)?);
        // Another request may have opened it meanwhile.
        let kept = Rc::clone(self.files.borrow_mut().entry(name).or_insert_with(|| Rc::clone(&file)));
        file.close_rc().await.map_err(os_error)?;
        Ok(kept)
    }
}

/// The journal's files in a directory, with their sizes.
pub(super) fn list(path: &Path) -> io::Result<Vec<(FileName, u64)>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(path)? {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
            files.push((name, entry.metadata()?.len()));
        }
    }
    Ok(files)
}

fn join(file: &DmaFile, parts: Vec<Bytes>) -> DmaBuffer {
    let length = parts.iter().map(Bytes::len).sum::<usize>().next_multiple_of(BLOCK_BYTES as usize);
    let mut buffer = file.alloc_dma_buffer(length);
    let mut rest = buffer.as_bytes_mut();
    for part in parts {
        let filled;
        (filled, rest) = rest.split_at_mut(part.len());
        filled.copy_from_slice(&part);
    }
    rest.fill(0);
    buffer
}

async fn write(file: &DmaFile, buffer: DmaBuffer, offset: u64) -> io::Result<()> {
    let length = buffer.len();
    match file.write_at(buffer, offset).await.map_err(os_error)? {
        written if written == length => Ok(()),
        written => Err(io::Error::other(format!("only {written} of {length} bytes were written"))),
    }
}
