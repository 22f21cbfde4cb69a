//! A client's end of its connection.

use std::fmt;
use std::net::{AddrParseError, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A client's end of its connection. It is written as text, in JSON too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum ClientAddress {
    /// Over the network, such as `10.0.0.7:51234`.
    Tcp(SocketAddr),
    /// Through shared memory, such as `ipc:4711.2`.
    Ipc {
        /// Its process id, as the kernel gives it.
        pid: u32,
        /// Tells the connections of one process apart.
        number: u32,
    },
}

impl ClientAddress {
    /// The part that a client's connections have in common.
    pub fn host(&self) -> String {
        match self {
            Self::Tcp(address) => address.ip().to_string(),
            Self::Ipc { .. } => "ipc".to_owned(),
        }
    }
}

impl fmt::Display for ClientAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(out),
            Self::Ipc { pid, number } => write!(out, "ipc:{pid}.{number}"),
        }
    }
}

impl FromStr for ClientAddress {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ipc = || {
            let (pid, number) = text.strip_prefix("ipc:")?.split_once('.')?;
            Some(Self::Ipc { pid: pid.parse().ok()?, number: number.parse().ok()? })
        };
        ipc().map_or_else(|| text.parse().map(Self::Tcp), Ok)
    }
}

impl From<SocketAddr> for ClientAddress {
    fn from(address: SocketAddr) -> Self {
        Self::Tcp(address)
    }
}

impl From<ClientAddress> for String {
    fn from(address: ClientAddress) -> Self {
        address.to_string()
    }
}

impl TryFrom<String> for ClientAddress {
    type Error = AddrParseError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}
