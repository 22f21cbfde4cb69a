//! Writes messages as lines, and knows exactly which of them have arrived whole.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tickspool_client::{Delivery, FeedEvent, Message};

use super::format::{self, Format};
use crate::terminal::{self, SIGNAL_CHECK_INTERVAL};

/// A batch ends with the message that takes it past this size.
const BATCH_BYTES: usize = 1 << 20;
/// How long, after a signal, a reader may take to accept more of a line that was begun.
const STOP_PATIENCE: Duration = Duration::from_secs(1);
/// No event says that a pipe has been read, so it is looked at after this long, and then ever more seldom.
const PIPE_CHECK_INTERVAL_MIN: Duration = Duration::from_micros(100);

/// When a line that was written counts as having arrived.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// A line in a file has arrived once it is synced, since some write failures are reported only then.
    File,
    /// A line in a pipe has arrived once the reader has taken it, since the rest is lost if the reader ends.
    Pipe,
    /// Anywhere else, a line has arrived as soon as it is written.
    Other,
}

pub(super) struct Output {
    file: File,
    name: String,
    kind: Kind,
    batch: Vec<u8>,
    /// The offset at which each line in the batch ends, and the message to confirm for it.
    lines: Vec<(usize, Option<Delivery>)>,
    /// A replay confirms nothing, so it need not know what has arrived, and syncs a file only at its end.
    is_replay: bool,
    /// All the bytes that have been written.
    length: u64,
    /// Each message that was written and has yet to arrive, with the `length` at its end. The window bounds them.
    in_transit: VecDeque<(u64, Delivery)>,
    last_write: Instant,
}

impl Output {
    fn new(file: File, name: String) -> io::Result<Self> {
        let kind = match file.metadata()?.file_type() {
            found if found.is_file() => Kind::File,
            found if found.is_fifo() => Kind::Pipe,
            _ => Kind::Other,
        };
        let (batch, lines, in_transit) = Default::default();
        Ok(Self { file, name, kind, batch, lines, is_replay: false, length: 0, in_transit, last_write: Instant::now() })
    }

    pub(super) fn standard() -> anyhow::Result<Self> {
        ensure!(!terminal::was_standard_output_closed(), "cannot write to standard output, which is closed");
        // The standard library's handle has a buffer, which would hide how much was really written.
        let file = io::stdout().as_fd().try_clone_to_owned();
        file.and_then(|file| Self::new(file.into(), "standard output".into()))
            .context("cannot write to standard output")
    }

    pub(super) fn append_to(path: &Path, format: Format) -> anyhow::Result<Self> {
        let open = || {
            let mut file = OpenOptions::new().append(true).create(true).open(path)?;
            if file.metadata()?.is_file() {
                // A line that a crash cut short must not run into the next.
                if format.has_lines() && last_byte(path).is_some_and(|last| last != b'\n') {
                    file.write_all(b"\n")?;
                }
                // Syncing a new file keeps its contents through a power cut, and this keeps its name.
                if let Some(Ok(folder)) = path.canonicalize()?.parent().map(File::open) {
                    folder.sync_all()?;
                }
            }
            Self::new(file, format!("{path:?}"))
        };
        open().with_context(|| format!("cannot write to {path:?}"))
    }

    pub(super) fn set_replay(&mut self, is_replay: bool) {
        self.is_replay = is_replay;
    }

    pub(super) fn is_full(&self) -> bool {
        self.batch.len() >= BATCH_BYTES
    }

    pub(super) fn add(&mut self, message: &Message, format: Format) {
        format.print(message, |bytes| self.batch.extend_from_slice(bytes));
        self.lines.push((self.batch.len(), (!self.is_replay).then(|| message.delivery())));
    }

    pub(super) fn add_event(&mut self, event: FeedEvent) {
        if let Some(line) = format::event_line(event) {
            self.batch.extend_from_slice(line.as_bytes());
            self.lines.push((self.batch.len(), None));
        }
    }

    /// Writes the batch, or as much as a failure or `stop` allows, and adds the messages that have arrived to `written`.
    pub(super) fn flush(&mut self, stop: &AtomicBool, written: &mut VecDeque<Delivery>) -> anyhow::Result<()> {
        let mut offset = 0;
        let mut result = self.write(stop, &mut offset);
        if self.kind == Kind::File
            && !self.is_replay
            && offset > 0
            && let Err(error) = self.file.sync_data()
        {
            (offset, result) = (0, Err(error));
        }
        let whole = self.lines.drain(..).take_while(|&(end, _)| end <= offset);
        self.in_transit.extend(whole.filter_map(|(end, delivery)| Some((self.length + end as u64, delivery?))));
        if offset > 0 {
            (self.length, self.last_write) = (self.length + offset as u64, Instant::now());
        }
        self.batch.clear();
        let collected = self.collect_arrivals(written);
        self.explain(result.and(collected))
    }

    fn collect_arrivals(&mut self, written: &mut VecDeque<Delivery>) -> io::Result<()> {
        let is_watched = self.kind == Kind::Pipe && !self.in_transit.is_empty();
        let unread = if is_watched { rustix::io::ioctl_fionread(&self.file)? } else { 0 };
        let arrived = self.length.saturating_sub(unread);
        while let Some((_, delivery)) = self.in_transit.pop_front_if(|(end, _)| *end <= arrived) {
            written.push_back(delivery);
        }
        Ok(())
    }

    /// How long the caller may wait for messages before it calls [`flush`](Self::flush) again.
    pub(super) fn patience(&self) -> Duration {
        if self.in_transit.is_empty() {
            return SIGNAL_CHECK_INTERVAL;
        }
        self.last_write.elapsed().clamp(PIPE_CHECK_INTERVAL_MIN, SIGNAL_CHECK_INTERVAL)
    }

    /// Waits while the reader of a pipe takes what is in it, and adds the messages that have arrived to `written`. A
    /// reader that stays and takes nothing gets the rest on trust, since it may be waiting for this process to end.
    pub(super) fn finish(&mut self, written: &mut VecDeque<Delivery>) -> anyhow::Result<()> {
        if self.is_replay && self.kind == Kind::File {
            return self.explain(self.file.sync_data());
        }
        let (mut deadline, mut arrived) = (Instant::now() + STOP_PATIENCE, written.len());
        loop {
            // In this order, a reader that takes the last line and then ends is not thought to have missed it.
            let open = self.check_open();
            let collected = self.collect_arrivals(written);
            self.explain(collected)?;
            if self.in_transit.is_empty() {
                return Ok(());
            }
            open?;
            if written.len() > arrived {
                (deadline, arrived) = (Instant::now() + STOP_PATIENCE, written.len());
            } else if Instant::now() >= deadline {
                written.extend(self.in_transit.drain(..).map(|(_, delivery)| delivery));
                return Ok(());
            }
            std::thread::sleep(self.patience());
        }
    }

    /// Fails if the reader of a pipe has gone, which on a quiet queue no write would find out.
    pub(super) fn check_open(&self) -> anyhow::Result<()> {
        let [closed] = terminal::wait([(Some(self.file.as_fd()), 0)], Duration::ZERO)?;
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
            match terminal::wait([(Some(self.file.as_fd()), libc::POLLOUT)], timeout)? {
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
        let consequence = if self.is_replay { "" } else { ", so no more messages are confirmed" };
        result.with_context(|| format!("cannot write to {}{consequence}", self.name))
    }
}

fn last_byte(path: &Path) -> Option<u8> {
    let (file, mut byte) = (File::open(path).ok()?, [0]);
    file.read_exact_at(&mut byte, file.metadata().ok()?.len().checked_sub(1)?).ok()?;
    Some(byte[0])
}
