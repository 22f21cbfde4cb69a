//! The consumer whose effects are committed together with its progress.
//!
//! The log is a Python object, whose methods may be coroutines. So the Python part calls it, between the calls here.

use pyo3::prelude::*;
use tickspool_client::modes::{AsyncExactlyOnce, AsyncLog, LogError};

use crate::call::{Call, within};
use crate::config::Settings;
use crate::errors::Result;
use crate::exclusive::Exclusive;
use crate::message::Message;
use crate::reading::Reading;

/// Stands in for the Python log, which has been loaded before the open and committed before each commit here.
struct Proxy {
    name: String,
    record: Option<Vec<u8>>,
}

impl AsyncLog for Proxy {
    type Transaction = ();

    fn name(&self) -> String {
        self.name.clone()
    }

    async fn load(&mut self) -> std::result::Result<Option<Vec<u8>>, LogError> {
        Ok(self.record.take())
    }

    async fn begin(&mut self) -> std::result::Result<(), LogError> {
        Ok(())
    }

    async fn commit(&mut self, (): (), _: Vec<u8>) -> std::result::Result<(), LogError> {
        Ok(())
    }
}

#[pyclass(module = "tickspool._native", frozen)]
pub(crate) struct ExactlyOnce(Exclusive<AsyncExactlyOnce<Proxy>>);

#[pymethods]
impl ExactlyOnce {
    #[staticmethod]
    fn open(settings: &Settings, reading: Reading, name: String, record: Option<Vec<u8>>) -> Call {
        let (config, log) = (settings.config.clone(), Proxy { name, record });
        Call::new(async move { Ok(Self(Exclusive::new(AsyncExactlyOnce::open(config, reading.source(), log).await?))) })
    }

    /// It gives the messages, and the record to commit with their effects.
    fn receive(&self, count: usize, timeout: Option<f64>) -> Result<Call> {
        let batch = self.0.with(move |mut consumer| async move {
            let mut batch = consumer.receive(count).await?;
            Ok((Vec::from_iter(batch.messages.iter().cloned().map(Message::of_mode)), batch.record()))
        })?;
        Ok(Call::new(within(timeout, batch)))
    }

    /// Confirms the last batch, whose record has been committed.
    fn acknowledge(&self) -> Result<Call> {
        Ok(Call::unit(self.0.with(|mut consumer| async move {
            // A batch that has not been acknowledged is offered again as it was, and this count adds nothing to it.
            Ok(consumer.receive(1).await?.acknowledge().await?)
        })?))
    }

    fn close(&self) -> Result<Call> {
        let consumer = self.0.take()?;
        Ok(Call::unit(async move {
            let Some(consumer) = consumer.await? else { return Ok(()) };
            Ok(consumer.close().await?)
        }))
    }
}
