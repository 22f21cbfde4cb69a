//! Signals, descriptors and standard error, as the client commands use them.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Context;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// The longest that a command sleeps before it looks for a signal.
pub(crate) const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A flag that the first SIGINT or SIGTERM sets. The second ends the process.
pub(crate) fn stop_flag() -> anyhow::Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // Handlers run in this order, so the first sees the flag as an earlier signal left it.
        flag::register_conditional_default(signal, stop.clone())
            .and_then(|_| flag::register(signal, stop.clone()))
            .context("cannot handle signals")?;
    }
    Ok(stop)
}

/// Sleeps until a descriptor has one of its `poll` events, an error or a hang-up, and tells which have. A signal or the
/// timeout ends it early.
pub(super) fn wait<const N: usize>(
    watched: [(Option<BorrowedFd<'_>>, libc::c_short); N],
    timeout: Duration,
) -> io::Result<[bool; N]> {
    let mut entries =
        watched.map(|(fd, events)| libc::pollfd { fd: fd.map_or(-1, |fd| fd.as_raw_fd()), events, revents: 0 });
    let milliseconds = timeout.as_micros().div_ceil(1000).try_into().unwrap_or(libc::c_int::MAX);
    // SAFETY: the pointer and the length are those of one array, which outlives the call.
    if unsafe { libc::poll(entries.as_mut_ptr(), N as libc::nfds_t, milliseconds) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(entries.map(|entry| entry.revents != 0))
}

/// Writes a line to standard error. Unlike `eprintln!`, it carries on when that is closed.
pub(super) fn warn(text: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("tickspool: {text}\n").as_bytes());
}
