//! Where a client finds a broker.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

/// Where a client finds a broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// `HOST:PORT`, or `tcp://HOST:PORT`.
    Tcp(String),
    /// `tls://HOST:PORT`.
    Tls(String),
    /// `ipc:PATH`, the socket at which a broker on this machine hands out shared memory.
    Ipc(PathBuf),
}

/// Text that is not an [`Address`].
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a broker address; write host:port, such as 127.0.0.1:30114, or tls://host:port or ipc:PATH")]
pub struct BadAddress(pub String);

impl FromStr for Address {
    type Err = BadAddress;

    fn from_str(text: &str) -> Result<Self, BadAddress> {
        match text.split_once(':') {
            // With a port after it, `ipc` is the name of a host.
            Some(("ipc", path)) if !path.is_empty() && path.parse::<u16>().is_err() => Some(Self::Ipc(path.into())),
            Some(("tls", name)) if name.starts_with("//") => host_and_port(&name[2..]).map(Self::Tls),
            _ => host_and_port(text.strip_prefix("tcp://").unwrap_or(text)).map(Self::Tcp),
        }
        .ok_or_else(|| BadAddress(text.to_owned()))
    }
}

fn host_and_port(text: &str) -> Option<String> {
    let (host, port) = text.rsplit_once(':')?;
    (!host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok()).then(|| text.to_owned())
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(name) => out.write_str(name),
            Self::Tls(name) => write!(out, "tls://{name}"),
            Self::Ipc(path) => write!(out, "ipc:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_with_a_port_or_a_path() {
        let (tcp, ipc) = (|name: &str| Some(Address::Tcp(name.into())), |path: &str| Some(Address::Ipc(path.into())));
        for (text, expected) in [
            ("tcp://[::1]:1", tcp("[::1]:1")),
            ("ipc:30114", tcp("ipc:30114")),
            ("ipc:./30114", ipc("./30114")),
            ("ipc:/run/a b:1", ipc("/run/a b:1")),
            ("ipc:///run/feed", ipc("/run/feed")),
            ("tls://feed.example:1", Some(Address::Tls("feed.example:1".into()))),
            ("tls:1", tcp("tls:1")),
            ("tls://feed.example", None),
            ("ipc:", None),
            ("/run/feed", None),
            ("udp://host:1", None),
            ("host:65536", None),
        ] {
            assert_eq!(text.parse().ok(), expected, "{text}");
        }
    }
}
