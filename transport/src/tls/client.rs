//! The client's side: whom it trusts, and who it says that it is.

use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use super::layer::TlsLayer;
use super::pem::{self, PemFile};

impl TlsLayer {
    /// The broker's chain and name are always checked.
    pub(crate) fn for_client(host: &str, ca: Option<&Path>, identity: Option<(&Path, &Path)>) -> io::Result<Self> {
        let name = ServerName::try_from(host.to_owned())
            .map_err(|_| io::Error::other(format!("no certificate can have the name {host:?}")))?;
        let authorities = match ca {
            Some(path) => Arc::new(PemFile::read(path)?.authorities()?),
            None => system_authorities()?,
        };
        let builder = ClientConfig::builder_with_provider(super::provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(io::Error::other)?
            .with_root_certificates(authorities);
        let mut config = match identity {
            Some((certificate, key)) => {
                let identity = pem::identity(&PemFile::read(certificate)?, &PemFile::read(key)?)?;
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
            }
            None => builder.with_no_client_auth(),
        };
        config.resumption = Resumption::disabled();
        Ok(Self::new(ClientConnection::new(Arc::new(config), name).map_err(io::Error::other)?))
    }
}

/// They are read once, since there are over a hundred.
fn system_authorities() -> io::Result<Arc<RootCertStore>> {
    static FOUND: OnceLock<Arc<RootCertStore>> = OnceLock::new();
    if let Some(found) = FOUND.get() {
        return Ok(Arc::clone(found));
    }
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if store.is_empty() {
        return Err(io::Error::other("this system trusts no authority; name one with --tls-ca or Config::tls_ca"));
    }
    Ok(Arc::clone(FOUND.get_or_init(|| Arc::new(store))))
}
