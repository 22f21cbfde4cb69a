//! The consumer that folds micro-batches into a Python object, and pickles that at each checkpoint.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::OnceLock;

use pyo3::prelude::*;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tickspool_client::modes::{AsyncCheckpointed, BlockingLog, FileLog, Job, MicroBatch};

use crate::call::{Call, duration, within};
use crate::config::Settings;
use crate::errors::{LogError, Raised, Result};
use crate::exclusive::Exclusive;
use crate::message::Message;
use crate::reading::Reading;

#[derive(Default)]
struct State {
    /// What the checkpoint held, which is empty if there was none.
    saved: Vec<u8>,
    /// It is set once the queue is open.
    object: OnceLock<Py<PyAny>>,
}

thread_local! {
    /// Why the state could not be pickled. The checkpoint's format would drop the text of an error.
    static PICKLE_ERROR: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

impl Serialize for State {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let pickled = Python::attach(|py| py.import("pickle")?.call_method1("dumps", (self.object.get(),))?.extract());
        let pickled: Vec<u8> = pickled.map_err(|error| {
            PICKLE_ERROR.set(Some(error));
            serde::ser::Error::custom("")
        })?;
        serializer.serialize_bytes(&pickled)
    }
}

impl<'de> Deserialize<'de> for State {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        Ok(Self { saved: <&[u8]>::deserialize(deserializer)?.to_vec(), ..Self::default() })
    }
}

fn explained(error: impl Into<Raised>) -> Raised {
    let Some(cause) = PICKLE_ERROR.take() else { return error.into() };
    LogError::new_err(format!("cannot pickle the state: {cause}")).into()
}

#[pyclass(module = "tickspool._native", frozen)]
pub(crate) struct Checkpointed(Exclusive<AsyncCheckpointed<State>>);

#[pymethods]
impl Checkpointed {
    /// It gives the consumer and its state. The intervals are those of a batch and of a checkpoint.
    #[staticmethod]
    fn open(
        settings: &Settings,
        reading: Reading,
        path: PathBuf,
        job: String,
        initial: Py<PyAny>,
        intervals: (f64, f64),
    ) -> Result<Call> {
        let job = Job::new(job).batch_interval(duration("batch_interval", intervals.0)?);
        let job = job.checkpoint_interval(duration("checkpoint_interval", intervals.1)?);
        let config = settings.config.clone();
        Ok(Call::new(async move {
            let name = format!("{path:?}");
            let log = tokio::task::spawn_blocking(|| FileLog::open(path)).await.expect("it does not panic")?;
            let stream = AsyncCheckpointed::<State>::open(config, reading.source(), job, BlockingLog::new(log)).await?;
            let object = Python::attach(|py| {
                let State { saved, object } = stream.state();
                let loaded = match saved.is_empty() {
                    true => initial,
                    false => {
                        py.import("pickle")?.call_method1("loads", (saved,)).map(Bound::unbind).map_err(|error| {
                            LogError::new_err(format!("cannot use {name}: its state cannot be unpickled: {error}"))
                        })?
                    }
                };
                PyResult::Ok(object.get_or_init(|| loaded).clone_ref(py))
            })?;
            Ok((Self(Exclusive::new(stream)), object))
        }))
    }

    /// `fold` takes the state and a list of messages, and gives the new state. The call gives that in a tuple.
    fn process(&self, fold: Py<PyAny>, timeout: Option<f64>) -> Result<Call> {
        let processed = self.0.with(move |mut stream| async move {
            let steps = move |state: &mut State, batch: MicroBatch<'_>| {
                let messages = Vec::from_iter(batch.messages.iter().cloned().map(Message::of_mode));
                state.object = Python::attach(|py| fold.call1(py, (state.object.get(), messages)))?.into();
                Result::Ok(())
            };
            stream.process(steps).await.map_err(explained)?;
            Ok((Python::attach(|py| stream.state().object.get().map(|object| object.clone_ref(py))),))
        })?;
        Ok(Call::new(within(timeout, processed)))
    }

    fn checkpoint(&self) -> Result<Call> {
        Ok(Call::unit(self.0.with(|mut stream| async move { stream.checkpoint().await.map_err(explained) })?))
    }

    fn close(&self) -> Result<Call> {
        let stream = self.0.take()?;
        Ok(Call::unit(async move {
            let Some(stream) = stream.await? else { return Ok(()) };
            stream.close().await.map_err(explained)
        }))
    }
}
