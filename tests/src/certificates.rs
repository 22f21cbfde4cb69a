//! Authorities and certificates, which tests make as they run.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

const DAY_SECONDS: i64 = 24 * 3600;

/// A certificate authority.
#[derive(Debug)]
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key.
#[derive(Debug)]
pub struct Identity {
    /// As PEM.
    pub certificate: String,
    /// As PEM.
    pub key: String,
}

impl Authority {
    /// One that nobody trusts yet.
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// The one that the harness's clients trust.
    pub fn trusted() -> &'static Self {
        static TRUSTED: LazyLock<Authority> = LazyLock::new(|| Authority::new("trusted authority"));
        &TRUSTED
    }

    /// Its own certificate.
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for a host or a user, which is valid for a year.
    pub fn issue(&self, name: impl ToString) -> Identity {
        self.issue_for_days(name, -1..365)
    }

    /// A certificate for a host or a user, which is valid for these days, counted from now.
    pub fn issue_for_days(&self, name: impl ToString, days: Range<i64>) -> Identity {
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
        let time =
            |day| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(now.saturating_add_signed(day * DAY_SECONDS));
        let (mut params, key) = (CertificateParams::new([name.to_string()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name.to_string());
        (params.not_before, params.not_after) = (time(days.start), time(days.end));
        Identity { certificate: params.signed_by(&key, &self.0).unwrap().pem(), key: key.serialize_pem() }
    }
}

impl Identity {
    /// Writes `<stem>.pem` and `<stem>.key`, and returns their paths.
    pub fn write(&self, stem: &Path) -> (PathBuf, PathBuf) {
        let (certificate, key) = (stem.with_extension("pem"), stem.with_extension("key"));
        fs::write(&certificate, &self.certificate).and_then(|()| fs::write(&key, &self.key)).unwrap();
        (certificate, key)
    }
}
