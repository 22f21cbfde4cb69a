//! Writes messages as lines, and knows exactly which of them were written whole.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use tickspool_client::{Delivery, Message};

use super::format::Format;
use crate::commands::system::{self, SIGNAL_CHECK_INTERVAL};

/// A batch ends with the message that takes it past this size.
const BATCH_BYTES: usize = 1 << 20;
/// How long, after a signal, a reader may take to accept more of a line that was begun.
const STOP_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Output {
    file: File,
    name: String,
    syncs: bool,
    batch: Vec<u8>,
    /// Each message in the batch, with the offset at which its line ends.
    lines: Vec<(usize, Delivery)>,
}

impl Output {
    pub(super) fn standard() -> anyhow::Result<Self> {
        // The standard library's handle has a buffer, which would hide how much was really written.
        let file = io::stdout().as_fd().try_clone_to_owned().context("cannot write to standard output")?.into();
        Ok(Self { file, name: "standard output".into(), syncs: false, batch: Vec::new(), lines: Vec::new() })
    }

    pub(super) fn append_to(path: &Path, format: Format) -> anyhow::Result<Self> {
        let open = || {
            let mut file = OpenOptions::new().append(true).create(true).open(path)?;
            let syncs = file.metadata()?.is_file();
            if syncs {
                // A line that a crash cut short must not run into the next.
                if format.has_lines() && last_byte(path).is_some_and(|last| last != b'\n') {
                    file.write_all(b"\n")?;
                }
                // Syncing a new file keeps its contents through a power cut, and this keeps its name.
                if let Some(Ok(folder)) = path.canonicalize()?.parent().map(File::open) {
                    folder.sync_all()?;
                }
            }
            io::Result::Ok(Self { file, name: format!("{path:?}"), syncs, batch: Vec::new(), lines: Vec::new() })
        };
        open().with_context(|| format!("cannot write to {path:?}"))
    }

    pub(super) fn is_full(&self) -> bool {
        self.batch.len() >= BATCH_BYTES
    }

    pub(super) fn add(&mut self, message: &Message, format: Format) {
        format.print(message, |bytes| self.batch.extend_from_slice(bytes));
        self.lines.push((self.batch.len(), message.delivery()));
    }

    /// Writes the batch, or as much as a failure or `stop` allows, and adds the messages that are safe to `written`.
    pub(super) fn flush(&mut self, stop: &AtomicBool, written: &mut VecDeque<Delivery>) -> anyhow::Result<()> {
        let mut offset = 0;
        let mut result = self.write(stop, &mut offset);
        if self.syncs
            && offset > 0
            && let Err(error) = self.file.sync_data()
        {
            (offset, result) = (0, Err(error));
        }
        written.extend(self.lines.drain(..).take_while(|&(end, _)| end <= offset).map(|(_, delivery)| delivery));
        self.batch.clear();
        self.explain(result)
    }

    /// Fails if the reader of a pipe has gone, which on a quiet queue no write would find out.
    pub(super) fn check_open(&self) -> anyhow::Result<()> {
        let [closed] = system::wait([(Some(self.file.as_fd()), 0)], Duration::ZERO)?;
        self.explain(if closed { Err(io::Error::from_raw_os_error(libc::EPIPE)) } else { Ok(()) })
    }

    fn write(&mut self, stop: &AtomicBool, offset: &mut usize) -> io::Result<()> {
        loop {
            let stopping = stop.load(Relaxed);
            // What is left to write after a signal goes in pieces that cannot block.
            let end =
                if stopping { self.line_boundary(*offset).min(*offset + libc::PIPE_BUF) } else { self.batch.len() };
            if *offset == end {
                return Ok(());
            }
            // A signal cuts a blocked write short only if some bytes have gone; otherwise the write starts again.
            let timeout = if stopping { STOP_PATIENCE } else { SIGNAL_CHECK_INTERVAL };
            match system::wait([(Some(self.file.as_fd()), libc::POLLOUT)], timeout)? {
                [false] if stopping => return Ok(()),
                [false] => continue,
                [true] => {}
            }
            match self.file.write(&self.batch[*offset..end]) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(count) => *offset += count,
                Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// The first offset from `offset` on that is not inside a line.
    fn line_boundary(&self, offset: usize) -> usize {
        let mut boundaries = [0].into_iter().chain(self.lines.iter().map(|&(end, _)| end));
        boundaries.find(|&boundary| boundary >= offset).unwrap_or(offset)
    }

    fn explain(&self, result: io::Result<()>) -> anyhow::Result<()> {
        result.with_context(|| format!("cannot write to {}, so no more messages are confirmed", self.name))
    }
}

fn last_byte(path: &Path) -> Option<u8> {
    let (file, mut byte) = (File::open(path).ok()?, [0]);
    file.read_exact_at(&mut byte, file.metadata().ok()?.len().checked_sub(1)?).ok()?;
    Some(byte[0])
}
