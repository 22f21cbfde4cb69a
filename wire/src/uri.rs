//! Queue URIs: `bmq://domain[.~tier]/queue[?id=app]`.

use std::fmt;
use std::str::FromStr;

const SCHEME: &str = "bmq://";
const TIER_MARK: &str = ".~";
const APP_MARK: &str = "?id=";

/// The longest queue name.
const QUEUE_NAME_BYTES_MAX: usize = 64;
/// The longest URI.
const URI_BYTES_MAX: usize = 1024;

/// A well-formed queue URI: `bmq://domain[.~tier]/queue[?id=app]`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uri {
    text: Box<str>,
    domain_end: usize,
    queue_end: usize,
}

/// Why a text is not a [`Uri`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("bad queue URI at byte {position}: {kind}; the form is bmq://domain/queue or bmq://domain/queue?id=app")]
#[non_exhaustive]
pub struct UriError {
    /// The offset of the fault, from 0.
    pub position: usize,
    /// The fault.
    pub kind: UriErrorKind,
}

/// The fault in a [`UriError`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum UriErrorKind {
    /// The scheme is missing or wrong.
    #[error("it does not start with {SCHEME}")]
    Scheme,
    /// The named part is absent or empty.
    #[error("the {0} is missing")]
    Missing(&'static str),
    /// The named part holds a character that it may not.
    #[error("the {0} may not contain {1:?}")]
    Character(&'static str, char),
    /// The queue name is over the limit that the message names.
    #[error("the queue name is longer than {QUEUE_NAME_BYTES_MAX} characters")]
    QueueTooLong,
    /// The query has a key other than `id`.
    #[error("the only query allowed is {APP_MARK}")]
    Query,
    /// The whole URI is over the limit that the message names.
    #[error("it is longer than {URI_BYTES_MAX} bytes")]
    TooLong,
}

impl Uri {
    /// Checks `text` and keeps a copy.
    pub fn parse(text: &str) -> Result<Self, UriError> {
        let fault = |position, kind| Err(UriError { position, kind });
        if text.len() > URI_BYTES_MAX {
            return fault(URI_BYTES_MAX, UriErrorKind::TooLong);
        }
        let Some(rest) = text.strip_prefix(SCHEME) else { return fault(0, UriErrorKind::Scheme) };
        let domain = &rest[..rest.find('/').unwrap_or(rest.len())];
        check_domain(domain, SCHEME.len())?;

        let domain_end = SCHEME.len() + domain.len();
        let Some(rest) = text.get(domain_end + 1..) else {
            return fault(domain_end, UriErrorKind::Missing("queue name"));
        };
        let (queue, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
        check_part("queue name", queue, domain_end + 1, NAME_PUNCTUATION)?;
        if queue.len() > QUEUE_NAME_BYTES_MAX {
            return fault(domain_end + 1 + QUEUE_NAME_BYTES_MAX, UriErrorKind::QueueTooLong);
        }

        let queue_end = domain_end + 1 + queue.len();
        if !query.is_empty() {
            let Some(app_id) = query.strip_prefix(APP_MARK) else { return fault(queue_end, UriErrorKind::Query) };
            check_part("app id", app_id, queue_end + APP_MARK.len(), NAME_PUNCTUATION)?;
        }
        Ok(Self { text: text.into(), domain_end, queue_end })
    }

    /// The domain, with its tier if it has one.
    pub fn domain(&self) -> &str {
        &self.text[SCHEME.len()..self.domain_end]
    }

    /// The queue's name within its domain.
    pub fn queue(&self) -> &str {
        &self.text[self.domain_end + 1..self.queue_end]
    }

    /// The fanout app named by `?id=`.
    pub fn app_id(&self) -> Option<&str> {
        self.text.get(self.queue_end + APP_MARK.len()..)
    }

    /// The URI without `?id=`, which identifies the queue.
    pub fn canonical(&self) -> &str {
        &self.text[..self.queue_end]
    }

    /// The whole URI.
    pub fn as_str(&self) -> &str {
        &self.text
    }
}

/// Whether `text` can follow `?id=`.
pub fn is_valid_app_id(text: &str) -> bool {
    text.len() <= URI_BYTES_MAX && check_part("app id", text, 0, NAME_PUNCTUATION).is_ok()
}

/// Whether `text` is a domain name, with or without a tier. It has no `/`, but it can be `..`.
pub fn is_valid_domain(text: &str) -> bool {
    text.len() <= URI_BYTES_MAX && check_domain(text, 0).is_ok()
}

const NAME_PUNCTUATION: &str = "-_.";

fn check_domain(text: &str, offset: usize) -> Result<(), UriError> {
    let Some((name, tier)) = text.split_once(TIER_MARK) else {
        return check_part("domain", text, offset, NAME_PUNCTUATION);
    };
    check_part("domain", name, offset, NAME_PUNCTUATION)?;
    check_part("tier", tier, offset + name.len() + TIER_MARK.len(), "-")
}

fn check_part(part: &'static str, text: &str, offset: usize, punctuation: &str) -> Result<(), UriError> {
    if text.is_empty() {
        return Err(UriError { position: offset, kind: UriErrorKind::Missing(part) });
    }
    match text.char_indices().find(|&(_, c)| !c.is_ascii_alphanumeric() && !punctuation.contains(c)) {
        Some((index, c)) => Err(UriError { position: offset + index, kind: UriErrorKind::Character(part, c) }),
        None => Ok(()),
    }
}

impl FromStr for Uri {
    type Err = UriError;

    fn from_str(text: &str) -> Result<Self, UriError> {
        Self::parse(text)
    }
}

impl AsRef<str> for Uri {
    fn as_ref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, f)
    }
}

impl serde::Serialize for Uri {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> serde::Deserialize<'de> for Uri {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
