//! The flags that say which broker a command uses, and as whom.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::Context;
use tickspool_client::Config;
use tickspool_client::admin::{AdminClient, AdminError};

const PASSWORD_VARIABLE: &str = "TICKSPOOL_PASSWORD";

/// A password is never a flag, since anyone on the machine can read those.
#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct BrokerAddress {
    /// The broker, which may also be tls://HOST:PORT or ipc:PATH; repeat it to name several, which are tried in turn [default: $BMQ_BROKER_URI, or localhost:30114]
    #[arg(long = "broker", value_name = "HOST:PORT", global = true)]
    pub(crate) brokers: Vec<String>,
    /// Authenticate as this user, with the password in $TICKSPOOL_PASSWORD
    #[arg(long, value_name = "NAME", global = true)]
    user: Option<String>,
    /// Send the password even over plain TCP to an address that is not loopback
    #[arg(long, global = true, help_heading = "TLS")]
    allow_plain_password: bool,
    /// The authorities that may sign the broker's certificate, as PEM [default: the system's]
    #[arg(long, value_name = "FILE", global = true, help_heading = "TLS")]
    tls_ca: Option<PathBuf>,
    /// A client certificate, as PEM. It makes the command the user that it names
    #[arg(long, value_name = "FILE", global = true, help_heading = "TLS")]
    tls_cert: Option<PathBuf>,
    /// That certificate's key, as PEM
    #[arg(long, value_name = "FILE", global = true, help_heading = "TLS")]
    tls_key: Option<PathBuf>,
}

impl BrokerAddress {
    pub(crate) fn config(&self) -> anyhow::Result<Config> {
        let config = if self.brokers.is_empty() { Config::from_env() } else { Config::with_brokers(&self.brokers) };
        let config = self.tls_ca.iter().fold(config, Config::tls_ca).allow_plain_password(self.allow_plain_password);
        let config = match (&self.tls_cert, &self.tls_key) {
            (Some(certificate), Some(key)) => config.tls_certificate(certificate, key),
            (None, None) => config,
            _ => anyhow::bail!("a client certificate needs both --tls-cert and --tls-key"),
        };
        let Some(user) = &self.user else { return Ok(config) };
        let password =
            std::env::var_os(PASSWORD_VARIABLE).with_context(|| format!("--user needs ${PASSWORD_VARIABLE}"))?;
        Ok(config.credentials(user, password.into_vec()))
    }

    pub(crate) fn connect_admin(&self) -> anyhow::Result<AdminClient> {
        AdminClient::connect(&self.config()?).map_err(|error| match &error {
            AdminError::Connection { cause, .. } if cause.kind() == std::io::ErrorKind::ConnectionRefused => {
                anyhow::anyhow!("{error}; start one, or give --broker")
            }
            _ => error.into(),
        })
    }
}
