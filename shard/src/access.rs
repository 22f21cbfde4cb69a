//! Who a client is, and what it may do.

use std::fmt;
use std::sync::Arc;

use tickspool_core::Users;
use tickspool_wire::admin::{ClientAddress, Rights};

/// A node's copy of the catalog's users.
#[derive(Clone, Debug, Default)]
pub struct UserTable {
    /// The users.
    pub users: Arc<Users>,
    /// Whether it has come from the catalog's leader. Until then it is made of this node's own disk and `[access]`,
    /// which may be stale. That lets an operator look into a node without a leader, but opens no queue.
    pub is_confirmed: bool,
}

/// The user that a session has authenticated as.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Login {
    /// The user.
    pub user: String,
    /// The hash that its password matched, or `None` if it has shown a certificate.
    pub password_hash: Option<String>,
}

impl UserTable {
    /// The rights of a login, or `None` if its user has been removed or given another password.
    pub fn rights_of(&self, login: &Login) -> Option<&Rights> {
        let user = self.users.get(&login.user)?;
        login.password_hash.as_ref().is_none_or(|hash| *hash == user.password_hash).then_some(&user.rights)
    }

    /// The hash to check a password against, and whether it is this user's. An unknown user, or one without a password,
    /// gets another's, so that its refusal takes as long as any.
    pub fn hash_for(&self, name: &str) -> Option<(&str, bool)> {
        let own = self.users.get(name).map(|user| (user, true));
        let others = self.users.iter().map(|(_, user)| (user, false));
        let mut hashes = own.into_iter().chain(others).map(|(user, is_own)| (user.password_hash.as_str(), is_own));
        hashes.find(|(hash, _)| !hash.is_empty())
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
pub struct NewClient {
    /// Its end of the connection.
    pub address: ClientAddress,
    /// What it may do until it has authenticated. Each connection holds one reference, which is how they are counted.
    pub anonymous: Arc<Rights>,
    /// The user that its TLS certificate names, if it has shown one.
    pub certified_user: Option<String>,
    /// If it is one connection too many: the limit, which it is told once it has said who it is.
    pub is_beyond: Option<usize>,
}
