//! Certificates and keys in PEM files, as tools and editors leave them.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{Error, RootCertStore};

/// Twenty times a system's whole list of authorities.
const FILE_BYTES_MAX: u64 = 4 << 20;
/// How DER starts, whether it holds a certificate, a key or a PKCS#12 bundle.
const DER_SEQUENCE: u8 = 0x30;

/// A file's contents at one moment. They may hold a key, so they are never printed.
#[derive(PartialEq, Eq)]
pub struct PemFile {
    path: PathBuf,
    bytes: Vec<u8>,
}

impl PemFile {
    /// Each error of this module names its file.
    pub fn read(path: &Path) -> io::Result<Self> {
        let mut file = Self { path: path.to_owned(), bytes: Vec::new() };
        match File::open(path).and_then(|opened| opened.take(FILE_BYTES_MAX + 1).read_to_end(&mut file.bytes)) {
            Err(error) => Err(file.fault(error)),
            Ok(count) if count as u64 > FILE_BYTES_MAX => Err(file.fault("it is over the limit of 4 MiB")),
            Ok(_) => Ok(file),
        }
    }

    /// Where it was read from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its certificates, in order. There is at least one.
    pub fn certificates(&self) -> io::Result<Vec<CertificateDer<'static>>> {
        match CertificateDer::pem_slice_iter(self.text().as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if certificates.is_empty() => Err(self.lacks("CERTIFICATE")),
            Ok(certificates) => Ok(certificates),
            Err(error) => Err(self.damaged(&error)),
        }
    }

    /// Its certificates, as authorities to trust.
    pub fn authorities(&self) -> io::Result<RootCertStore> {
        let mut store = RootCertStore::empty();
        for (certificate, number) in self.certificates()?.into_iter().zip(1..) {
            store.add(certificate).map_err(|error| self.fault(format!("certificate {number} is damaged: {error}")))?;
        }
        Ok(store)
    }

    /// An error about this file.
    pub fn fault(&self, cause: impl std::fmt::Display) -> io::Error {
        io::Error::other(format!("cannot use {:?}: {cause}", self.path))
    }

    fn key(&self) -> io::Result<PrivateKeyDer<'static>> {
        let text = self.text();
        if text.contains("BEGIN ENCRYPTED") || text.contains("Proc-Type: 4,ENCRYPTED") {
            return Err(self.fault("the key is encrypted; write it without a passphrase, with `openssl pkey`"));
        }
        match PrivateKeyDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(keys) if keys.iter().any(|key| *key != keys[0]) => Err(self.fault("it holds more than one key")),
            Ok(mut keys) => keys.pop().ok_or_else(|| self.lacks("PRIVATE KEY")),
            Err(error) => Err(self.damaged(&error)),
        }
    }

    /// Undoes what editors, YAML and `cat` do: another encoding, byte-order marks, indents, and files joined on one line.
    fn text(&self) -> String {
        let (text, ..) = encoding_rs::UTF_8.decode(&self.bytes);
        let text = text.replace('\u{feff}', "").replace("-----BEGIN", "\n-----BEGIN");
        text.split(['\n', '\r']).flat_map(|line| [line.trim(), "\n"]).collect()
    }

    fn lacks(&self, label: &str) -> io::Error {
        match self.bytes.first() {
            Some(&DER_SEQUENCE) => self.fault("it is DER or PKCS#12, and not PEM; convert it with `openssl`"),
            _ if self.text().contains('\0') => self.fault("it is not text, or is UTF-16 without a byte-order mark"),
            _ => self.fault(format!("it has no line -----BEGIN {label}-----")),
        }
    }

    /// The parser's own text can quote the file, which may be a key.
    fn damaged(&self, error: &rustls::pki_types::pem::Error) -> io::Error {
        self.fault(match error {
            rustls::pki_types::pem::Error::MissingSectionEnd { .. } => "it is cut short: a BEGIN line has no END line",
            _ => "it is not valid PEM: a BEGIN line, or the base64 after one, is damaged",
        })
    }
}

/// A chain, whose first certificate is its owner's, with the key of that one. The two may be in one file.
pub fn identity(chain: &PemFile, key: &PemFile) -> io::Result<CertifiedKey> {
    CertifiedKey::from_der(chain.certificates()?, key.key()?, &super::provider()).map_err(|error| match error {
        Error::InconsistentKeys(_) => {
            key.fault(format!("the key does not match the first certificate in {:?}", chain.path))
        }
        Error::InvalidCertificate(_) => chain.fault(super::Failure(error)),
        _ => key.fault("the key is damaged, or is not RSA of 2,048 to 4,096 bits, ECDSA on P-256 or P-384, or Ed25519"),
    })
}
