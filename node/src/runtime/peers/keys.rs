//! Turns the cluster's secret into TLS keys, so that nodes need no certificates.
//!
//! Each secret gives one Ed25519 key pair. A node presents the public key of its first secret, bare as in RFC 7250, and
//! demands that of any of its secrets from the other end.

use std::sync::Arc;

use argon2::{Algorithm, Argon2, Params, Version};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, ServerConnection, SignatureScheme,
};
use tickspool_shard::Secret;
use tickspool_transport::tls::{TlsLayer, provider};

/// Anyone who dials sees the public key, and can try secrets against it offline, so each try is made costly. Every node
/// must come to the same key, so these three are part of the peer protocol.
const SALT: &[u8] = b"tickspool cluster key";
const MEMORY_KIB: u32 = 19 << 10;
const PASSES: u32 = 2;
/// What comes before the 32 bytes of an Ed25519 key in PKCS#8 (RFC 8410).
const PKCS8_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

pub(super) struct ClusterKeys {
    dialling: Arc<ClientConfig>,
    listening: Arc<ServerConfig>,
}

/// The public keys that the other end may have.
#[derive(Debug)]
struct Accepted(Vec<CertificateDer<'static>>);

impl ClusterKeys {
    /// There must be a secret.
    pub(super) fn derive(secrets: &[Secret]) -> Result<Self, Error> {
        let keys = secrets.iter().map(derive_key).collect::<Result<Vec<_>, _>>()?;
        let (own, accepted) = (&keys[0], Arc::new(Accepted(keys.iter().map(|key| key.cert[0].clone()).collect())));
        let mut dialling = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(accepted.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(Arc::clone(own))));
        (dialling.resumption, dialling.enable_sni) = (Resumption::disabled(), false);
        let mut listening = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(accepted)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(Arc::clone(own))));
        (listening.send_tls13_tickets, listening.session_storage) = (0, Arc::new(NoServerSessionStorage {}));
        Ok(Self { dialling: Arc::new(dialling), listening: Arc::new(listening) })
    }

    pub(super) fn for_dialler(&self) -> Result<TlsLayer, Error> {
        let unused_name = ServerName::try_from("peer").expect("it is a valid name");
        ClientConnection::new(Arc::clone(&self.dialling), unused_name).map(TlsLayer::new)
    }

    pub(super) fn for_listener(&self) -> Result<TlsLayer, Error> {
        ServerConnection::new(Arc::clone(&self.listening)).map(TlsLayer::new)
    }
}

fn derive_key(secret: &Secret) -> Result<Arc<CertifiedKey>, Error> {
    let (mut seed, params) = ([0; 32], Params::new(MEMORY_KIB, PASSES, 1, None).expect("they are in range"));
    Argon2::new(Algorithm::Argon2id, Version::V0x13, params)
        .hash_password_into(&secret.0, SALT, &mut seed)
        .map_err(|error| Error::General(error.to_string()))?;
    let key =
        provider().key_provider.load_private_key(PrivateKeyDer::Pkcs8([&PKCS8_PREFIX[..], &seed].concat().into()))?;
    let public = key.public_key().expect("an Ed25519 key has one").to_vec();
    Ok(Arc::new(CertifiedKey::new(vec![public.into()], key)))
}

impl Accepted {
    fn check(&self, key: &CertificateDer<'_>) -> Result<(), Error> {
        if self.0.contains(key) { Ok(()) } else { Err(CertificateError::ApplicationVerificationFailure.into()) }
    }
}

/// Both of `rustls`'s verifiers need these, in the same words.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Accepted {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for Accepted {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    signature_methods!();
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::time::{Duration, Instant};

    use super::*;

    /// Whether the listener lets the dialler in.
    fn lets_in(listener: &ClusterKeys, dialler: &ClusterKeys) -> bool {
        let (port, deadline) = (TcpListener::bind("127.0.0.1:0").unwrap(), Instant::now() + Duration::from_secs(60));
        let dialled = TcpStream::connect(port.local_addr().unwrap()).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| dialler.for_dialler().unwrap().shake_hands_by(&dialled, deadline));
            listener.for_listener().unwrap().shake_hands_by(&port.accept().unwrap().0, deadline).is_ok()
        })
    }

    #[test]
    fn each_end_must_present_a_key_that_the_other_accepts() {
        let keys = |secrets: &[&str]| {
            ClusterKeys::derive(&Vec::from_iter(secrets.iter().map(|it| Secret(it.as_bytes().to_vec())))).unwrap()
        };
        let (old, both, swapped) = (keys(&["old"]), keys(&["old", "new"]), keys(&["new", "old"]));
        assert!(lets_in(&old, &both) && lets_in(&both, &old) && lets_in(&both, &swapped));
        assert!(!lets_in(&old, &swapped) && !lets_in(&swapped, &old));
    }
}
