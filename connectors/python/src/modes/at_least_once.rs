//! The consumer that never loses a message.

use pyo3::prelude::*;
use tickspool_client::modes::AsyncAtLeastOnce;

use crate::call::{Call, duration, within};
use crate::config::Settings;
use crate::errors::Result;
use crate::exclusive::Exclusive;
use crate::message::Message;
use crate::reading::Reading;

#[pyclass(module = "tickspool._native", frozen)]
pub(crate) struct AtLeastOnce(Exclusive<AsyncAtLeastOnce>);

#[pymethods]
impl AtLeastOnce {
    #[staticmethod]
    fn open(settings: &Settings, reading: Reading, duplicates_max: usize, delay: f64) -> Result<Call> {
        let (config, source, delay) = (settings.config.clone(), reading.source(), duration("delay", delay)?);
        Ok(Call::new(async move {
            Ok(Self(Exclusive::new(match duplicates_max {
                0 => AsyncAtLeastOnce::open(config, source).await?,
                _ => AsyncAtLeastOnce::with_duplicates_allowed(config, source, duplicates_max, delay).await?,
            })))
        }))
    }

    /// Confirms the message in hand, and gives the next.
    fn next(&self, timeout: Option<f64>) -> Result<Call> {
        let message = self.0.with(|mut consumer| async move {
            consumer.confirm();
            Ok(Message::of_mode(consumer.receive().await?.clone()))
        })?;
        Ok(Call::new(within(timeout, message)))
    }

    /// The verdict is on the message in hand: true confirms it, false rejects it, and none leaves it in the queue.
    fn close(&self, verdict: Option<bool>) -> Result<Call> {
        let consumer = self.0.take()?;
        Ok(Call::unit(async move {
            let Some(mut consumer) = consumer.await? else { return Ok(()) };
            match verdict {
                Some(true) => consumer.confirm(),
                Some(false) => consumer.reject(),
                None => {}
            }
            Ok(consumer.close().await?)
        }))
    }
}
