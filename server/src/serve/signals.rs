//! What the broker does with signals. None that an operator or a terminal commonly sends ends it as a crash would.

use std::sync::{Arc, OnceLock};

use anyhow::Context;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, signal_name};
use tickspool_core::{Code, Notice};
use tickspool_node::runtime::{LogSink, Stopper, avoid_cores};

use super::notify::notify;

const STOPPING: [i32; 3] = [SIGTERM, SIGINT, SIGQUIT];
/// Other servers reload or reopen their logs on the first three. With the last handled, a write beyond `ulimit -f` fails
/// with an error that the broker can report.
const HARMLESS: [i32; 4] = [SIGHUP, SIGUSR1, SIGUSR2, SIGXFSZ];

/// Handles signals from now on, on a thread that keeps off `shard_cores`. Set the result once the broker has started.
pub(super) fn watch(shard_cores: Vec<usize>, log: LogSink) -> anyhow::Result<Arc<OnceLock<Stopper>>> {
    let mut signals = Signals::new(STOPPING.iter().chain(&HARMLESS)).context("cannot handle signals")?;
    let stopper = Arc::new(OnceLock::<Stopper>::new());
    let shared = Arc::clone(&stopper);
    let handle = move || {
        // If the kernel refuses this, it also refuses the node thread, which reports that.
        let _ = avoid_cores(&shard_cores);
        for signal in signals.forever() {
            match shared.get() {
                _ if HARMLESS.contains(&signal) => {
                    let name = signal_name(signal).unwrap_or("a signal");
                    let text = format!(
                        "the broker goes on after {name}; SIGTERM stops it, and `tickspool domain reload` reads a domain's file again"
                    );
                    log(Notice::warning(Code::SignalIgnored, text));
                }
                Some(stopper) => {
                    notify("STOPPING=1", &log);
                    stopper.stop();
                }
                // No client has been served yet, so there is nothing to wait for, and a recovery can take minutes.
                None => drop(emulate_default_handler(signal)),
            }
        }
    };
    std::thread::Builder::new().name("signals".to_owned()).spawn(handle).context("cannot start a thread")?;
    Ok(stopper)
}
