//! What a client asks of its connections.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use crate::tls::TlsLayer;

/// What a client asks of its connections. The files are read for each one, so a renewed certificate needs no restart.
#[derive(Clone, Debug, Default)]
pub struct Security {
    /// The authorities that may sign a broker's certificate, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The client's own certificate and key.
    pub identity_files: Option<(PathBuf, PathBuf)>,
    /// Whether a password will be sent that must not cross a network in the clear.
    pub guards_password: bool,
}

impl Security {
    /// Says whether the client may connect to this address without TLS.
    pub fn check_plain(&self, address: SocketAddr) -> io::Result<()> {
        let host = address.ip().to_canonical();
        let cause = if self.ca_file.is_some() || self.identity_files.is_some() {
            "TLS files are given, but this address is not encrypted; write it as tls://HOST:PORT"
        } else if self.guards_password && !host.is_loopback() && !host.is_unspecified() {
            "the password would cross the network in the clear; use tls://, or allow that with \
             --allow-plain-password or Config::allow_plain_password"
        } else {
            return Ok(());
        };
        Err(io::Error::new(io::ErrorKind::PermissionDenied, cause))
    }

    /// The client's side of a new TLS connection to `HOST:PORT`.
    pub fn begin_tls(&self, name: &str) -> io::Result<TlsLayer> {
        let host = name.rsplit_once(':').map_or(name, |(host, _)| host).trim_matches(['[', ']']);
        let identity_files = self.identity_files.as_ref().map(|(certificate, key)| (&**certificate, &**key));
        TlsLayer::for_client(host, self.ca_file.as_deref(), identity_files)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOCAL: [&str; 5] = ["127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "[::ffff:127.0.0.1]:1", "0.0.0.0:1"];
    const REMOTE: [&str; 3] = ["192.0.2.1:1", "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1"];

    fn refusal(security: &Security, address: &str) -> Option<String> {
        security.check_plain(address.parse().unwrap()).err().map(|error| error.to_string())
    }

    #[test]
    fn a_guarded_password_goes_in_the_clear_only_to_this_machine() {
        let guarded = Security { guards_password: true, ..Security::default() };
        for address in LOCAL {
            assert_eq!(refusal(&guarded, address), None, "{address}");
        }
        for address in REMOTE {
            assert!(refusal(&guarded, address).is_some_and(|it| it.contains("--allow-plain-password")), "{address}");
            assert_eq!(refusal(&Security::default(), address), None, "{address}");
        }
    }

    #[test]
    fn tls_files_rule_out_every_plain_address() {
        let with_ca = Security { ca_file: Some("ca.pem".into()), ..Security::default() };
        let with_identity = Security { identity_files: Some(("a.pem".into(), "a.key".into())), ..Security::default() };
        for address in LOCAL.into_iter().chain(REMOTE) {
            for security in [&with_ca, &with_identity] {
                assert!(refusal(security, address).is_some_and(|it| it.contains("tls://")), "{address}");
            }
        }
    }
}
