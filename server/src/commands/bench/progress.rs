//! The progress line of `tickspool bench`, drawn by a thread of its own so that the generator never waits for it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use tickspool_bench::Control;

/// The line is drawn seldom, because on a small machine each drawing takes a core from what is being measured.
const DRAW_INTERVAL: Duration = Duration::from_millis(500);

/// Does `work` under a line that names it, with a bar if its length is `expected`. Only a terminal gets one.
pub(super) fn show<T>(what: &str, expected: Option<Duration>, control: &Control, work: impl FnOnce() -> T) -> T {
    let (bar, template) = match expected {
        Some(expected) => (ProgressBar::new(expected.as_millis() as u64), "{prefix} {bar:32.cyan/blue} {msg}"),
        None => (ProgressBar::new_spinner(), "{prefix} {spinner}"),
    };
    if bar.is_hidden() {
        return work();
    }
    let style = ProgressStyle::with_template(template).expect("the template is valid").progress_chars("━╸─");
    let bar = bar.with_style(style).with_prefix(what.to_owned());
    control.sent.store(0, Relaxed);
    let (working, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            loop {
                bar.set_position(bar.elapsed().as_millis() as u64);
                bar.set_message(format!("{} sent", HumanCount(control.sent.load(Relaxed))));
                if finished.recv_timeout(DRAW_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    break bar.finish_and_clear();
                }
            }
        });
        let _working = working;
        work()
    })
}
