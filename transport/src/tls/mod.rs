//! TLS 1.3, with `rustls`.

mod client;
mod failure;
mod layer;
pub mod pem;

use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, ring};

pub use self::failure::Failure;
pub use self::layer::TlsLayer;

/// The first byte that a TLS client sends. No event of the client protocol starts with it.
pub const HANDSHAKE_BYTE: u8 = 0x16;

/// The ciphers and signatures that every connection uses.
#[allow(deprecated, reason = "`ring` has no post-quantum key exchange, but builds in seconds with only a C compiler")]
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        use ring::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256};
        // The first is the one that TLS 1.3 requires of everyone, and the quickest.
        let cipher_suites = vec![TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256];
        // With P-384 too, a `rustls` server would ask for that in a second round trip, and it is far slower.
        let kx_groups = vec![ring::kx_group::X25519, ring::kx_group::SECP256R1];
        Arc::new(CryptoProvider { cipher_suites, kx_groups, ..ring::default_provider() })
    });
    Arc::clone(&PROVIDER)
}
