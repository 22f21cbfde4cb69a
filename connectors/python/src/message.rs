//! A message that Python has received.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use tickspool_client::Confirmer;

use crate::errors::{ClosedError, InvalidError, Result};
use crate::process::Local;
use crate::values::to_python;

/// A message, with its payload, its properties and its place in the queue.
#[pyclass(module = "tickspool", frozen)]
pub(crate) struct Message {
    pub(crate) message: tickspool_client::Message,
    /// `None` in a delivery mode, which does the confirming. The inner one is `None` once it is confirmed or rejected.
    debt: Option<Mutex<Option<Local<Debt>>>>,
}

/// The confirm that a message is owed.
pub(crate) struct Debt {
    confirmer: Option<Confirmer>,
    /// Shared with its consumer, which counts the shares.
    is_open: Arc<AtomicBool>,
}

impl Debt {
    pub(crate) fn new(confirmer: Confirmer, is_open: Arc<AtomicBool>) -> Self {
        Self { confirmer: Some(confirmer), is_open }
    }
}

/// Being collected is no verdict on a message, so it stays unconfirmed and is not rejected.
impl Drop for Debt {
    fn drop(&mut self) {
        self.confirmer.take().into_iter().for_each(Confirmer::hold);
    }
}

impl Message {
    pub(crate) fn owed(message: tickspool_client::Message, debt: Debt) -> Self {
        Self { message, debt: Some(Mutex::new(Some(Local::new(debt)))) }
    }

    pub(crate) fn of_mode(message: tickspool_client::Message) -> Self {
        Self { message, debt: None }
    }

    fn settle(&self, verdict: fn(Confirmer)) -> Result<()> {
        let debt =
            self.debt.as_ref().ok_or_else(|| InvalidError::new_err("this message's delivery mode confirms it"))?;
        let Some(mut debt) = debt.lock().unwrap_or_else(PoisonError::into_inner).take() else { return Ok(()) };
        let debt = debt.get_mut()?;
        if !debt.is_open.load(Ordering::Relaxed) {
            return Err(
                ClosedError::new_err("the message's consumer is closed, so the broker has taken it back").into()
            );
        }
        debt.confirmer.take().into_iter().for_each(verdict);
        Ok(())
    }
}

#[pymethods]
impl Message {
    /// Tells the broker that the message is done with. If the connection is lost first, the message comes again.
    fn confirm(&self) -> Result<()> {
        self.settle(Confirmer::confirm)
    }

    /// Gives the message back for another delivery, which counts as a failed attempt.
    fn reject(&self) -> Result<()> {
        self.settle(Confirmer::reject)
    }

    /// One property, or `None`. It is quicker than `properties`.
    fn get(&self, py: Python<'_>, name: &str) -> PyResult<Option<Py<PyAny>>> {
        self.message.properties().get(name).map(|value| to_python(py, value)).transpose()
    }

    /// The bytes that were posted.
    #[getter]
    fn payload(&self) -> &[u8] {
        self.message.payload()
    }

    /// A new dict of its properties.
    #[getter]
    fn properties<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let properties = PyDict::new(py);
        for (name, value) in self.message.properties() {
            properties.set_item(String::from_utf8_lossy(name), to_python(py, value)?)?;
        }
        Ok(properties)
    }

    /// The bytes of its payload and its properties.
    #[getter]
    fn size(&self) -> usize {
        self.message.payload().len() + self.message.properties().area_len()
    }

    /// Its identity, which a redelivery repeats.
    #[getter]
    fn guid<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.message.guid().0)
    }

    /// Its number in its queue, from 1.
    #[getter]
    fn sequence(&self) -> u64 {
        self.message.position().unwrap_or_default().sequence
    }

    /// It changes whenever the queue's sequence numbers could recur.
    #[getter]
    fn epoch(&self) -> u64 {
        self.message.position().unwrap_or_default().epoch
    }

    /// When it reached the broker, in UTC, to the microsecond.
    #[getter]
    fn arrival(&self) -> SystemTime {
        self.message.arrival().unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// The same, in nanoseconds since 1970.
    #[getter]
    fn arrival_ns(&self) -> u64 {
        arrival_ns(&self.message)
    }

    /// How many earlier deliveries failed.
    #[getter]
    fn failed_attempts(&self) -> u32 {
        self.message.failed_attempts().unwrap_or(0)
    }

    /// How many messages this listener is known to have missed just before this one.
    #[getter]
    fn lost(&self) -> u64 {
        self.message.lost()
    }

    /// Whether it is a last value, in a snapshot.
    #[getter]
    fn is_snapshot(&self) -> bool {
        self.message.is_snapshot()
    }

    /// Whether it may stand for older messages of its key.
    #[getter]
    fn is_conflated(&self) -> bool {
        self.message.is_conflated()
    }

    /// Whether it deletes its key.
    #[getter]
    fn is_delete(&self) -> bool {
        self.message.is_delete()
    }

    /// Whether it took its key out of the reader's filter, and comes only so that the reader can drop the key.
    #[getter]
    fn has_left_filter(&self) -> bool {
        self.message.has_left_filter()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let (payload, properties) = (self.payload(), self.properties(py)?.repr()?);
        let (shown, rest) = payload.split_at(payload.len().min(64));
        let (shown, more) = (PyBytes::new(py, shown).repr()?, if rest.is_empty() { "" } else { "..." });
        Ok(format!("Message(sequence={}, payload={shown}{more}, properties={properties})", self.sequence()))
    }
}

pub(crate) fn arrival_ns(message: &tickspool_client::Message) -> u64 {
    let since = message.arrival().and_then(|arrival| arrival.duration_since(SystemTime::UNIX_EPOCH).ok());
    since.map_or(0, |since| since.as_nanos() as u64)
}
