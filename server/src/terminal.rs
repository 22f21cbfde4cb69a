//! Signals, descriptors and standard error, as the client commands use them.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::flag;

/// The longest that a command sleeps before it looks for a signal.
pub(crate) const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A flag that SIGINT, SIGTERM, SIGQUIT or SIGHUP sets. Once it is set, any of the first three ends the process.
pub(crate) fn stop_flag() -> anyhow::Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    let register = || {
        for signal in [SIGINT, SIGTERM, SIGQUIT] {
            // Handlers run in this order, so the first sees the flag as an earlier signal left it.
            flag::register_conditional_default(signal, stop.clone())?;
            flag::register(signal, stop.clone())?;
        }
        // A closing terminal sends this twice, so a second one does not end the process. Under `nohup` it stays ignored.
        if !is_ignored(SIGHUP) {
            flag::register(SIGHUP, stop.clone())?;
        }
        // By default each of these kills, which the broker would count against every message that is unconfirmed.
        [SIGUSR1, SIGUSR2, SIGXFSZ].into_iter().try_for_each(|signal| flag::register(signal, Arc::default()).map(drop))
    };
    register().context("cannot handle signals")?;
    Ok(stop)
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only writes the present one there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Whether the process was started without a standard output. Before `main`, Rust's runtime puts `/dev/null` in the
/// place of a closed one, and every write to that succeeds.
pub(crate) fn was_standard_output_closed() -> bool {
    static WAS_CLOSED: AtomicBool = AtomicBool::new(false);

    extern "C" fn look() {
        // SAFETY: this form of `fcntl` takes no pointer, and only fails on a descriptor that is not open.
        WAS_CLOSED.store(unsafe { libc::fcntl(libc::STDOUT_FILENO, libc::F_GETFD) } < 0, Relaxed);
    }

    // SAFETY: the loader calls each entry of this section as a C function before `main`, and `look` needs no runtime.
    #[unsafe(link_section = ".init_array")]
    #[used]
    static LOOK: extern "C" fn() = look;

    WAS_CLOSED.load(Relaxed)
}

/// Sleeps until a descriptor has one of its `poll` events, an error or a hang-up, and tells which have. A signal or the
/// timeout ends it early.
pub(crate) fn wait<const N: usize>(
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
pub(crate) fn warn(text: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("tickspool: {text}\n").as_bytes());
}

/// Prints an answer on standard output.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    writeln!(std::io::stdout(), "{}", text.trim_end()).or_else(unless_reader_left)
}

/// A reader that has closed its pipe has seen enough, which is no failure.
pub(crate) fn unless_reader_left(error: std::io::Error) -> anyhow::Result<()> {
    if error.kind() == std::io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error.into()) }
}
