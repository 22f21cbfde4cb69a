//! Loads the broker's certificates, and follows their files as they change.

use std::io;
use std::sync::{Arc, PoisonError, RwLock, Weak};
use std::time::{Duration, Instant};

use rustls::ServerConfig;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use tickspool_core::{Code, Notice};
use tickspool_transport::tls::pem::{self, PemFile};
use tickspool_transport::tls::provider;

use super::certificate::Validity;
use crate::config::TlsConfig;
use crate::error::BrokerError;
use crate::runtime::handle::LogSink;

/// The files' contents are compared, since a symbolic link that is swapped changes no time stamp of theirs.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const REMINDER_INTERVAL: Duration = Duration::from_secs(6 * 3600);

/// The contents of all the files at one moment.
#[derive(PartialEq)]
struct Files {
    certificate: PemFile,
    key: PemFile,
    client_ca: Option<PemFile>,
}

/// What a new connection is served with.
pub(in crate::runtime) struct Settings {
    files: Files,
    pub(in crate::runtime) server: Arc<ServerConfig>,
    /// The broker's own certificate, then the rest of its chain, then the clients' authorities.
    pub(in crate::runtime) validities: Vec<Validity>,
}

/// The latest good [`Settings`]. Connections keep those that they began with.
#[derive(Clone)]
pub(in crate::runtime) struct SettingsInForce(Arc<RwLock<Arc<Settings>>>);

/// Loads the files as a start would, and says when each certificate is valid.
///
/// # Errors
/// The reason for which a broker would refuse them.
pub fn check_certificates(config: &TlsConfig) -> Result<Vec<Validity>, BrokerError> {
    Settings::read(config).map(|settings| settings.validities)
}

impl Files {
    fn read(config: &TlsConfig) -> io::Result<Self> {
        Ok(Self {
            certificate: PemFile::read(&config.certificate)?,
            key: PemFile::read(&config.key)?,
            client_ca: config.client_ca.as_deref().map(PemFile::read).transpose()?,
        })
    }
}

impl Settings {
    pub(in crate::runtime) fn read(config: &TlsConfig) -> Result<Self, BrokerError> {
        Files::read(config).and_then(Self::load).map_err(BrokerError::TlsFiles)
    }

    fn load(files: Files) -> io::Result<Self> {
        let identity = pem::identity(&files.certificate, &files.key)?;
        let mut validities = Validity::of_each(&files.certificate)?;
        let verifier = match &files.client_ca {
            Some(file) => {
                validities.extend(Validity::of_each(file)?);
                let builder = WebPkiClientVerifier::builder_with_provider(file.authorities()?.into(), provider());
                builder.allow_unauthenticated().build().map_err(|error| file.fault(error))?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let mut server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(io::Error::other)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
        // A resumed session would skip the check of a client's certificate against today's authorities and date.
        (server.send_tls13_tickets, server.session_storage) = (0, Arc::new(NoServerSessionStorage {}));
        Ok(Self { files, server: Arc::new(server), validities })
    }

    /// What should take the place of these, if the files have changed.
    fn successor(&self, config: &TlsConfig) -> io::Result<Option<Self>> {
        let files = Files::read(config)?;
        if files == self.files {
            return Ok(None);
        }
        let next = Self::load(files)?;
        match &next.validities[0] {
            own if !own.is_current() && self.validities[0].is_current() => Err(io::Error::other(own.to_string())),
            _ => Ok(Some(next)),
        }
    }

    fn remind(&self, log: &LogSink) {
        for validity in self.validities.iter().filter(|validity| validity.needs_attention()) {
            let notice = if validity.is_current() { Notice::warning } else { Notice::alarm };
            log(notice(
                Code::CertificateExpiring,
                format!("{validity}; replace the file, and the broker will reload it"),
            ));
        }
    }
}

impl SettingsInForce {
    /// Follows the files on a thread of its own, for as long as anyone holds the result.
    pub(in crate::runtime) fn follow(first: Settings, config: TlsConfig, log: LogSink) -> io::Result<Self> {
        let in_force = Self(Arc::new(RwLock::new(Arc::new(first))));
        let shared = Arc::downgrade(&in_force.0);
        std::thread::Builder::new().name("tls-files".to_owned()).spawn(move || follow(&shared, &config, &log))?;
        Ok(in_force)
    }

    pub(in crate::runtime) fn get(&self) -> Arc<Settings> {
        Arc::clone(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }
}

fn follow(shared: &Weak<RwLock<Arc<Settings>>>, config: &TlsConfig, log: &LogSink) {
    let (mut reminder_due, mut fault, mut times_seen) = (Instant::now(), String::new(), 0u64);
    while let Some(in_force) = shared.upgrade().map(SettingsInForce) {
        match in_force.get().successor(config) {
            Ok(None) => times_seen = 0,
            Ok(Some(next)) => {
                let text = format!("new connections use the changed files: {}", next.validities[0]);
                *in_force.0.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(next);
                log(Notice::info(Code::CertificateReloaded, text));
                (reminder_due, times_seen) = (Instant::now(), 0);
            }
            Err(error) => {
                let is_same = std::mem::replace(&mut fault, error.to_string()) == fault;
                times_seen = if is_same { times_seen + 1 } else { 1 };
                // A certificate and its key are replaced one after the other, so a fault that is seen once is no news.
                if times_seen == 2 {
                    log(Notice::alarm(
                        Code::CertificateRefused,
                        format!("the old certificates stay in force: {fault}"),
                    ));
                }
            }
        }
        if Instant::now() >= reminder_due {
            reminder_due += REMINDER_INTERVAL;
            in_force.get().remind(log);
        }
        std::thread::sleep(CHECK_INTERVAL);
    }
}
