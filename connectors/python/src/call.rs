//! Something that may wait, for Python to block on or to await.
//!
//! Its future is polled by the Python thread that wants the result, with the GIL held. A poll never blocks, and the GIL is
//! released for every wait between polls.

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::errors::{ClosedError, InvalidError, Result};
use crate::process::{Local, runtime};

/// How long Ctrl-C may go unnoticed.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

type Work = Pin<Box<dyn Future<Output = Result<Py<PyAny>>> + Send>>;

thread_local! {
    /// The call that this thread was waiting for when a signal's handler began. The handler may close that call's consumer,
    /// which must wait for the call to end. So the handler's own waits keep it going.
    static INTERRUPTED: Cell<Option<Call>> = const { Cell::new(None) };
}

#[pyclass(module = "tickspool._native", generic)]
#[derive(Default)]
pub(crate) struct Call {
    /// `None` once it has finished or been cancelled. The mutex only makes it `Sync`.
    work: Option<Mutex<Local<Work>>>,
}

impl Call {
    pub(crate) fn new<T: for<'py> IntoPyObject<'py>>(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        let work = async {
            let value = future.await?;
            Python::attach(|py| Ok(value.into_py_any(py)?))
        };
        Self { work: Some(Mutex::new(Local::new(Box::pin(work)))) }
    }

    /// A call that gives `None` in Python.
    pub(crate) fn unit(future: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        Self::new(async { future.await.map(|()| None::<bool>) })
    }

    fn poll_with(&mut self, waker: &Waker) -> Result<Poll<Py<PyAny>>> {
        let work = self.work.as_mut().ok_or_else(|| ClosedError::new_err("the call is over"))?;
        let work = work.get_mut().unwrap_or_else(PoisonError::into_inner).get_mut()?;
        let runtime = runtime()?;
        let _entered = runtime.enter();
        let Poll::Ready(outcome) = work.as_mut().poll(&mut Context::from_waker(waker)) else {
            return Ok(Poll::Pending);
        };
        self.work = None;
        outcome.map(Poll::Ready)
    }

    /// Polls it for somebody else, and keeps its outcome for them.
    fn advanced(mut self, waker: &Waker) -> Self {
        match self.poll_with(waker) {
            Ok(Poll::Pending) => self,
            Ok(Poll::Ready(value)) => Self::new(std::future::ready(Ok(value))),
            Err(error) => Self::unit(std::future::ready(Err(error))),
        }
    }

    /// An exception from a handler cancels the call.
    fn handle_signals(&mut self, py: Python<'_>) -> PyResult<()> {
        let outer = INTERRUPTED.replace(Some(std::mem::take(self)));
        let handled = py.check_signals();
        let this = INTERRUPTED.replace(outer);
        handled.map(|()| *self = this.unwrap_or_default())
    }
}

#[pymethods]
impl Call {
    /// Blocks until the result has come.
    fn wait(&mut self, py: Python<'_>) -> Result<Py<PyAny>> {
        let waker = Waker::from(Arc::new(Unparker(thread::current())));
        loop {
            INTERRUPTED.set(INTERRUPTED.take().map(|call| call.advanced(&waker)));
            if let Poll::Ready(value) = self.poll_with(&waker)? {
                return Ok(value);
            }
            py.detach(|| thread::park_timeout(SIGNAL_CHECK_INTERVAL));
            self.handle_signals(py)?;
        }
    }

    /// The result in a tuple, or `None` if `bell` will ring with `ticket` when it is worth asking again.
    fn poll(&mut self, bell: &Bell, ticket: u64) -> Result<Option<(Py<PyAny>,)>> {
        let waker = Waker::from(Arc::new(Ringer(Arc::clone(&bell.0), ticket)));
        Ok(if let Poll::Ready(value) = self.poll_with(&waker)? { Some((value,)) } else { None })
    }

    fn cancel(&mut self) {
        self.work = None;
    }
}

/// Gives `None` if `future` is not ready within this many seconds.
pub(crate) async fn within<T>(seconds: Option<f64>, future: impl Future<Output = Result<T>>) -> Result<Option<T>> {
    let Some(seconds) = seconds else { return future.await.map(Some) };
    tokio::time::timeout(duration("timeout", seconds)?, future).await.ok().transpose()
}

pub(crate) fn duration(name: &str, seconds: f64) -> Result<Duration> {
    if seconds >= 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    } else {
        Err(InvalidError::new_err(format!("{name} must be 0 seconds or more, not {seconds}")).into())
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Wakes an event loop for any number of calls, through one descriptor.
#[pyclass(module = "tickspool._native", frozen)]
pub(crate) struct Bell(Arc<Tickets>);

struct Tickets {
    descriptor: OwnedFd,
    due: Mutex<Vec<u64>>,
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Tickets { descriptor, due: Mutex::default() })))
    }

    fn fileno(&self) -> i32 {
        self.0.descriptor.as_raw_fd()
    }

    /// The tickets that it has rung for since the last call.
    fn take(&self) -> Vec<u64> {
        // This fails only if it has not rung.
        let _ = rustix::io::read(&self.0.descriptor, &mut [0; 8]);
        std::mem::take(&mut self.0.due.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

struct Ringer(Arc<Tickets>, u64);

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        let mut due = self.0.due.lock().unwrap_or_else(PoisonError::into_inner);
        due.push(self.1);
        if due.len() == 1 {
            // This fails only if the counter is full, and then the loop wakes anyway.
            let _ = rustix::io::write(&self.0.descriptor, &1u64.to_ne_bytes());
        }
    }
}
