//! The users in the catalog, and what their rights cover.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tickspool_wire::admin::Rights;

use crate::domain::dead_letter_origin;

/// One user. The journal holds this as JSON, so the field names are part of the disk format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// An Argon2 hash in the PHC format. It is empty for a user that logs in only with a certificate.
    pub password_hash: String,
    /// What the user may do.
    pub rights: Rights,
}

/// Every user that a cluster has or has had.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Users {
    /// Rises with each change.
    pub revision: u64,
    /// A removed user stays as `None`, so that a stale `[access]` table cannot bring it back.
    pub by_name: BTreeMap<String, Option<User>>,
}

impl User {
    /// About what it takes as JSON.
    pub fn bytes(&self) -> usize {
        let patterns = self.rights.read.iter().chain(&self.rights.write).chain(&self.rights.admin);
        self.password_hash.len() + patterns.map(|pattern| pattern.len() + 3).sum::<usize>()
    }
}

impl Users {
    /// At most what they take in a checkpoint.
    pub(crate) fn bytes(&self) -> usize {
        self.by_name.iter().map(|(name, user)| 192 + 6 * name.len() + user.as_ref().map_or(0, User::bytes)).sum()
    }

    /// The user with this name, unless it has been removed.
    pub fn get(&self, name: &str) -> Option<&User> {
        self.by_name.get(name)?.as_ref()
    }

    /// The users that have not been removed, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &User)> {
        self.by_name.iter().filter_map(|(name, user)| Some((name, user.as_ref()?)))
    }
}

/// Whether any of the patterns gives its right in `domain`.
///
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
