//! The certificates of a server that a benchmark starts.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ECDSA_P256_SHA256};

use crate::Error;
use crate::error::cannot;

/// The PEM files of a new authority, and of a certificate that it has signed for 127.0.0.1. The keys are ECDSA P-256.
#[derive(Debug)]
#[non_exhaustive]
pub struct Certificates {
    /// What clients trust.
    pub authority: PathBuf,
    /// The server's certificate.
    pub certificate: PathBuf,
    /// The server's key.
    pub key: PathBuf,
}

impl Certificates {
    /// Makes the files in `folder`.
    pub fn create(folder: &Path) -> Result<Self, Error> {
        let texts = generate().map_err(io::Error::other).map_err(cannot("make a certificate"))?;
        let paths = ["ca.pem", "server.pem", "server.key"].map(|name| folder.join(name));
        for (path, text) in paths.iter().zip(texts) {
            fs::write(path, text).map_err(cannot(format!("write {path:?}")))?;
        }
        let [authority, certificate, key] = paths;
        Ok(Self { authority, certificate, key })
    }
}

/// The authority's certificate, the server's, and the server's key.
fn generate() -> Result<[String; 3], rcgen::Error> {
    let new_key = || KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256);
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "benchmark authority");
    let authority = CertifiedIssuer::self_signed(authority, new_key()?)?;
    let (mut server, key) = (CertificateParams::new(["127.0.0.1".to_owned()])?, new_key()?);
    server.distinguished_name.push(DnType::CommonName, "benchmark server");
    Ok([authority.pem(), server.signed_by(&key, &authority)?.pem(), key.serialize_pem()])
}
