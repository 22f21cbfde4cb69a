//! The settings that every connection of one Python client shares.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;
use tickspool_client::Config;

use crate::call::duration;
use crate::errors::{InvalidError, Result};

const CLOSE_TIMEOUT_MAX: Duration = Duration::from_secs(30);

#[pyclass(module = "tickspool._native", frozen)]
pub(crate) struct Settings {
    pub(crate) config: Config,
    /// How long the broker may be away during a call that cannot wait for ever.
    pub(crate) timeout: Duration,
}

#[pymethods]
impl Settings {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    #[pyo3(signature = (
        brokers, *, user=None, password=None, allow_plain_password=false, tls_ca=None, tls_cert=None, tls_key=None,
        producer=None, timeout=120.0, wait_for_broker=0.0, reconnect=true,
    ))]
    fn new(
        brokers: Vec<String>,
        user: Option<String>,
        password: Option<String>,
        allow_plain_password: bool,
        tls_ca: Option<PathBuf>,
        tls_cert: Option<PathBuf>,
        tls_key: Option<PathBuf>,
        producer: Option<String>,
        timeout: f64,
        wait_for_broker: f64,
        reconnect: bool,
    ) -> Result<Self> {
        let timeout = duration("timeout", timeout)?;
        let mut config = Config::with_brokers(brokers)
            .allow_plain_password(allow_plain_password)
            .request_timeout(timeout)
            .post_timeout(timeout)
            .close_timeout(timeout.min(CLOSE_TIMEOUT_MAX))
            .wait_for_broker(duration("wait_for_broker", wait_for_broker)?)
            .reconnect(reconnect);
        // A lone broker otherwise counts as lost only after about as long as a close may take.
        if timeout < CLOSE_TIMEOUT_MAX && config.brokers().len() == 1 {
            config = config.silence_timeout(timeout);
        }
        if let Some((user, password)) = both(("user", user), ("password", password))? {
            config = config.credentials(&user, password);
        }
        if let Some((certificate, key)) = both(("tls_cert", tls_cert), ("tls_key", tls_key))? {
            config = config.tls_certificate(certificate, key);
        }
        config = tls_ca.into_iter().fold(config, Config::tls_ca);
        Ok(Self { config: producer.into_iter().fold(config, Config::producer), timeout })
    }
}

fn both<T>((first_name, first): (&str, Option<T>), (second_name, second): (&str, Option<T>)) -> Result<Option<(T, T)>> {
    if first.is_some() != second.is_some() {
        return Err(InvalidError::new_err(format!("give both {first_name} and {second_name}, or neither")).into());
    }
    Ok(first.zip(second))
}
