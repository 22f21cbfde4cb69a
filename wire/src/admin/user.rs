//! Users and their rights.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The domains in which a client has each right. A pattern is a domain's name, or the start of one and `*`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rights {
    /// To consume.
    pub read: Vec<String>,
    /// To post.
    pub write: Vec<String>,
    /// To run admin commands. `*` also allows those about the whole broker, such as changing users.
    pub admin: Vec<String>,
}

impl Rights {
    /// Every right in every domain.
    pub fn all() -> Self {
        let every = || vec!["*".to_owned()];
        Self { read: every(), write: every(), admin: every() }
    }
}

/// What to do to a user. A password is given as an Argon2 hash in the PHC format, as `tickspool hash-password` prints it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant's doc covers its fields")]
pub enum UserChange {
    /// Creates the user. With an empty hash, it can log in only with a client certificate.
    Add { password_hash: String, rights: Rights },
    /// Removes the user, and ends its connections.
    Remove,
    /// Replaces the password, and ends the connections that were made with the old one.
    SetPassword { password_hash: String },
    /// Adds these patterns.
    Grant(Rights),
    /// Takes these patterns away, and ends the connections that depend on them.
    Revoke(Rights),
}

/// Who may do what.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UserList {
    /// The cluster's users, by name.
    pub users: BTreeMap<String, Rights>,
    /// What the answering node allows a client that has not authenticated.
    pub anonymous: Rights,
}
