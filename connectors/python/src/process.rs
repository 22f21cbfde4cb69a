//! What belongs to one process, and must not be touched by a child that `fork` has copied it into.

use std::sync::{Mutex, PoisonError};

use tokio::runtime::{Builder, Handle};

use crate::errors::{ClosedError, ConnectError, Result};

/// The runtime whose thread does this process's I/O. It never takes the GIL, so it cannot trouble the interpreter's exit.
pub(crate) fn runtime() -> Result<Handle> {
    // Only a thread with the GIL takes this lock, so no other has it at a fork.
    static RUNTIME: Mutex<Option<Local<Handle>>> = Mutex::new(None);
    let mut runtime = RUNTIME.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(Ok(handle)) = runtime.as_ref().map(Local::get) {
        return Ok(handle.clone());
    }
    let started = start().map_err(|error| ConnectError::new_err(format!("cannot start the I/O thread: {error}")))?;
    runtime.insert(Local::new(started)).get().cloned()
}

fn start() -> std::io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().thread_name("tickspool-work").build()?;
    let handle = runtime.handle().clone();
    let run = move || {
        stop_preempting();
        runtime.block_on(std::future::pending::<()>());
    };
    std::thread::Builder::new().name("tickspool-io".into()).spawn(run).map(|_| handle)
}

/// Where this thread shares a core with Python, it would otherwise take the core at each post or confirm, and write that one
/// alone. Now it runs when Python waits or has had its turn. With a core to spare, it runs at once as before.
fn stop_preempting() {
    // SAFETY: the call only reads the parameters, which outlive it. If it is refused, that costs only speed.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &libc::sched_param { sched_priority: 0 }) };
}

/// A value that only the process which made it may use or drop.
///
/// A child has the parent's sockets and none of its threads. Even dropping a connection there would write to the parent's
/// socket, and wait for a thread that does not exist.
pub(crate) struct Local<T> {
    /// `None` only while it is dropped.
    value: Option<T>,
    process: u32,
}

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), process: std::process::id() }
    }

    pub(crate) fn get(&self) -> Result<&T> {
        self.value.as_ref().filter(|_| self.process == std::process::id()).ok_or_else(|| forked(self.process))
    }

    pub(crate) fn get_mut(&mut self) -> Result<&mut T> {
        self.value.as_mut().filter(|_| self.process == std::process::id()).ok_or_else(|| forked(self.process))
    }
}

fn forked(process: u32) -> crate::errors::Raised {
    let text =
        format!("this was opened by process {process}, and cannot be used after a fork; connect again in the child");
    ClosedError::new_err(text).into()
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}
