//! The consumer that never repeats a message.

use pyo3::prelude::*;
use tickspool_client::modes::AsyncAtMostOnce;

use crate::call::{Call, within};
use crate::config::Settings;
use crate::errors::Result;
use crate::exclusive::Exclusive;
use crate::message::Message;
use crate::reading::Reading;

#[pyclass(module = "tickspool._native", frozen)]
pub(crate) struct AtMostOnce(Exclusive<AsyncAtMostOnce>);

#[pymethods]
impl AtMostOnce {
    #[staticmethod]
    fn open(settings: &Settings, reading: Reading) -> Call {
        let config = settings.config.clone();
        Call::new(async move { Ok(Self(Exclusive::new(AsyncAtMostOnce::open(config, reading.source()).await?))) })
    }

    /// It gives no message only if none has been confirmed, so a caller that stops at a timeout loses none.
    fn receive(&self, count: usize, timeout: Option<f64>) -> Result<Call> {
        Ok(Call::new(self.0.with(move |mut consumer| async move {
            let messages = match within(timeout, async { Ok(consumer.receive_batch(count).await?) }).await? {
                Some(messages) => messages,
                None if consumer.wait_for_claims().await? => consumer.receive_batch(count).await?,
                None => Vec::new(),
            };
            Ok(Vec::from_iter(messages.into_iter().map(Message::of_mode)))
        })?))
    }

    fn close(&self) -> Result<Call> {
        let consumer = self.0.take()?;
        Ok(Call::new(async move {
            let Some(consumer) = consumer.await? else { return Ok(Vec::new()) };
            Ok(Vec::from_iter(consumer.close().await?.into_iter().map(Message::of_mode)))
        }))
    }
}
