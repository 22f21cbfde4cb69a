//! What the broker reads from a certificate, beyond what TLS itself checks.

use std::fmt;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rustls::pki_types::CertificateDer;
use tickspool_transport::tls::pem::PemFile;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

/// The warning comes this long ahead, or with a quarter of the lifetime left if that is less. cert-manager and the like
/// renew with a third left.
const NOTICE_SECONDS_MAX: i64 = 30 * 24 * 3600;

/// When one of the broker's certificates is valid. It displays as a sentence about that.
#[derive(Clone, Debug)]
pub struct Validity {
    /// The file that holds it.
    pub file: PathBuf,
    /// Its subject, such as `CN=broker`.
    pub subject: String,
    /// Its serial number, which tells a renewed authority from the one that it replaces.
    pub serial: String,
    /// In seconds since the Unix epoch.
    pub not_before: i64,
    /// Likewise.
    pub not_after: i64,
}

impl Validity {
    pub(super) fn of_each(file: &PemFile) -> io::Result<Vec<Self>> {
        let read = |der: CertificateDer<'_>| {
            let (_, certificate) = X509Certificate::from_der(&der)
                .map_err(|error| file.fault(format!("one of its certificates is damaged: {error}")))?;
            Ok(Self {
                file: file.path().to_owned(),
                subject: certificate.subject().to_string(),
                serial: certificate.raw_serial_as_string(),
                not_before: certificate.validity().not_before.timestamp(),
                not_after: certificate.validity().not_after.timestamp(),
            })
        };
        file.certificates()?.into_iter().map(read).collect()
    }

    /// Whether it is valid now.
    pub fn is_current(&self) -> bool {
        (self.not_before..=self.not_after).contains(&now())
    }

    /// Whether it is not valid now, or soon will not be.
    pub fn needs_attention(&self) -> bool {
        !self.is_current() || self.not_after - now() < NOTICE_SECONDS_MAX.min((self.not_after - self.not_before) / 4)
    }
}

impl fmt::Display for Validity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (state, seconds) = match now() {
            now if now > self.not_after => ("expired at", self.not_after),
            now if now < self.not_before => ("is not valid until", self.not_before),
            _ => ("expires at", self.not_after),
        };
        let time =
            humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.max(0) as u64));
        write!(out, "the certificate {:?} in {:?} {state} {time}", self.subject, self.file)
    }
}

/// The user that a verified certificate stands for: its common name, or else its first DNS name.
///
/// It is empty, as no user's name is, if the certificate has neither, or has several common names.
pub(in crate::runtime) fn user_of(der: &CertificateDer<'_>) -> String {
    let find = || {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        match Vec::from_iter(certificate.subject().iter_common_name())[..] {
            [name] => name.as_str().ok().map(str::to_owned),
            [] => {
                certificate.subject_alternative_name().ok()??.value.general_names.iter().find_map(|name| match name {
                    GeneralName::DNSName(name) => Some((*name).to_owned()),
                    _ => None,
                })
            }
            _ => None,
        }
    };
    find().unwrap_or_default()
}

fn now() -> i64 {
    (tickspool_shard::runtime::wall_nanos() / 1_000_000_000) as i64
}
