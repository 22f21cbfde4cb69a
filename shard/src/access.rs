//! Who a client is, and what it may do.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tickspool_core::dead_letter_origin;

/// The domains in which a client has each right. A pattern is a name, or the start of one and `*`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rights {
    /// To consume.
    pub read: Vec<String>,
    /// To post.
    pub write: Vec<String>,
    /// To list, look into, purge, reload and remove. `*` also gives the commands about the whole broker.
    pub admin: Vec<String>,
}

impl Rights {
    /// Every right in every domain.
    pub fn all() -> Self {
        let every = || vec!["*".to_owned()];
        Self { read: every(), write: every(), admin: every() }
    }
}

/// A dead-letter domain holds its origin's messages, so it has its origin's rights, or can be named in full. A pattern
/// such as `orders.*` would match its name, and must not open the messages of `orders` for that.
pub fn covers(patterns: &[String], domain: &str) -> bool {
    let has_start = |pattern: &String| pattern.strip_suffix('*').is_some_and(|start| domain.starts_with(start));
    patterns.iter().any(|pattern| pattern == domain)
        || match dead_letter_origin(domain) {
            Some(origin) => covers(patterns, &origin),
            None => patterns.iter().any(has_start),
        }
}

/// Bytes that are never printed.
#[derive(Clone)]
pub struct Secret(pub Vec<u8>);

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret")
    }
}

/// A new client.
pub struct Visitor {
    /// Its end of the connection.
    pub address: SocketAddr,
    /// What it may do until it has authenticated. Each connection holds one reference, which is how they are counted.
    pub anonymous: Arc<Rights>,
    /// If it is one connection too many: the limit, which it is told once it has said who it is.
    pub is_beyond: Option<usize>,
}
