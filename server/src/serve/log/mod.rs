//! The broker's log. A thread of its own writes it, so a reader that stalls costs lines and never service.

mod line;
mod repeats;

use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use serde::Deserialize;
use tickspool_node::runtime::avoid_cores;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use self::line::Line;
use self::repeats::Repeats;

const QUEUED_LINES_MAX: usize = 4096;
/// How long a stopping broker waits for its log's reader.
const CLOSE_PATIENCE: Duration = Duration::from_secs(2);
const CLOSE_POLL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    #[default]
    Text,
    Json,
}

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
}

impl Log {
    /// Takes over the events of `tracing`, for good. The thread keeps off `shard_cores`.
    pub(super) fn start(format: Format, level: Level, shard_cores: Vec<usize>) -> anyhow::Result<Self> {
        let (queue, lines) = mpsc::sync_channel(QUEUED_LINES_MAX);
        let intake = Intake { queue: queue.clone(), dropped: Arc::default() };
        let dropped = Arc::clone(&intake.dropped);
        let writer = std::thread::Builder::new().name("log".to_owned()).spawn(move || {
            // If this is refused, the host thread is refused too, and says so.
            let _ = avoid_cores(&shard_cores);
            write_all(&lines, &dropped, format);
        });
        let filter = match level {
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
        };
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(intake).with(filter))?;
        Ok(Self { queue, writer: writer.context("cannot start a thread")? })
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

struct Intake {
    queue: SyncSender<Option<Line>>,
    dropped: Arc<AtomicU64>,
}

impl<S: tracing::Subscriber> Layer<S> for Intake {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        if let Err(TrySendError::Full(_)) = self.queue.try_send(Some(Line::new(*event.metadata().level(), &text))) {
            self.dropped.fetch_add(1, Relaxed);
        }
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
            let text = format!("LOG_DROPPED: {count} lines were dropped, because standard error took them too slowly");
            write(Line::new(tracing::Level::ERROR, &text));
        }
        if is_over {
            return repeats.take_all().into_iter().for_each(write);
        }
    }
}
