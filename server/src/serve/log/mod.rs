//! The broker's log. A thread of its own writes it, so a reader that stalls costs lines and never service.

mod line;
mod repeats;

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use serde::Deserialize;
use tickspool_core::{Code, Notice, Severity};
use tickspool_node::runtime::{LogSink, avoid_cores};

pub(super) use self::line::Format;
use self::line::Line;
use self::repeats::Repeats;

const QUEUED_LINES_MAX: usize = 4096;
/// How long a stopping broker waits for its log's reader.
const CLOSE_PATIENCE: Duration = Duration::from_secs(2);
const CLOSE_POLL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    Error,
    Warn,
    #[default]
    Info,
}

pub(super) struct Log {
    /// `None` ends the log.
    queue: SyncSender<Option<Line>>,
    writer: JoinHandle<()>,
    dropped: Arc<AtomicU64>,
    least: Severity,
}

impl Log {
    /// Starts the thread that writes the log, which keeps off `shard_cores`.
    pub(super) fn start(format: Format, level: Level, shard_cores: Vec<usize>) -> anyhow::Result<Self> {
        let (queue, lines) = mpsc::sync_channel(QUEUED_LINES_MAX);
        let dropped = Arc::<AtomicU64>::default();
        let counted = Arc::clone(&dropped);
        let writer = std::thread::Builder::new().name("log".to_owned()).spawn(move || {
            // If the kernel refuses this, it also refuses the node thread, which reports that.
            let _ = avoid_cores(&shard_cores);
            write_all(&lines, &counted, format);
        });
        let least = match level {
            Level::Error => Severity::Alarm,
            Level::Warn => Severity::Warning,
            Level::Info => Severity::Info,
        };
        Ok(Self { queue, writer: writer.context("cannot start a thread")?, dropped, least })
    }

    pub(super) fn sink(&self) -> LogSink {
        let (queue, dropped, least) = (self.queue.clone(), Arc::clone(&self.dropped), self.least);
        Arc::new(move |notice| {
            if notice.severity >= least
                && let Err(TrySendError::Full(_)) = queue.try_send(Some(Line::new(notice)))
            {
                dropped.fetch_add(1, Relaxed);
            }
        })
    }

    /// Writes what is left. Returns false if standard error would not take it in time.
    pub(super) fn close(self) -> bool {
        let (deadline, mut is_told) = (Instant::now() + CLOSE_PATIENCE, false);
        while !self.writer.is_finished() && Instant::now() < deadline {
            is_told = is_told || self.queue.try_send(None).is_ok();
            std::thread::sleep(CLOSE_POLL);
        }
        self.writer.is_finished()
    }
}

fn write_all(lines: &Receiver<Option<Line>>, dropped: &AtomicU64, format: Format) {
    // One write for a line, so that it is not mixed with another process's. If that fails there is nowhere to say so.
    let write = |line: Line| drop(io::stderr().write_all(line.render(format).as_bytes()));
    let mut repeats = Repeats::default();
    loop {
        let patience = repeats.next_due().map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
        let (line, is_over) = match lines.recv_timeout(patience) {
            Ok(Some(line)) => (Some(line), false),
            Err(RecvTimeoutError::Timeout) => (None, false),
            Ok(None) | Err(RecvTimeoutError::Disconnected) => (None, true),
        };
        let now = Instant::now();
        repeats.take_due(now).into_iter().chain(line.and_then(|line| repeats.admit(line, now))).for_each(write);
        if let count @ 1.. = dropped.swap(0, Relaxed) {
            let text = format!("{count} lines were dropped, because standard error took them too slowly");
            write(Line::new(Notice::alarm(Code::LogDropped, text)));
        }
        if is_over {
            return repeats.take_all().into_iter().for_each(write);
        }
    }
}
