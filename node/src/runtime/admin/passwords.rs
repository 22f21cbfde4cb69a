//! Users, and the check of their passwords.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use argon2::password_hash::SaltString;
use argon2::{Algorithm, Argon2, Params, PasswordHash, PasswordHasher, PasswordVerifier};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::runtime::{BrokerError, machine};
use tickspool_shard::Rights;

/// Who may do what.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    /// The rights of a client that has not authenticated.
    pub anonymous: Rights,
    /// By name.
    pub users: BTreeMap<String, User>,
}

/// One user.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct User {
    /// From [`hash_password`].
    pub password: String,
    /// As in [`Rights`].
    #[serde(default)]
    pub read: Vec<String>,
    /// Likewise.
    #[serde(default)]
    pub write: Vec<String>,
    /// Likewise.
    #[serde(default)]
    pub admin: Vec<String>,
}

impl Access {
    /// # Errors
    /// A name, a hash or a pattern could never match.
    pub fn check(&self) -> Result<(), String> {
        for (name, user) in &self.users {
            if name.is_empty() || name.contains(':') {
                return Err(format!("the user {name:?} needs a name, without a colon"));
            }
            let is_usable = |hash: PasswordHash<'_>| {
                let has_parts = hash.hash.is_some() && hash.salt.is_some();
                has_parts && Algorithm::try_from(hash.algorithm).is_ok() && Params::try_from(&hash).is_ok()
            };
            if !PasswordHash::new(&user.password).is_ok_and(is_usable) {
                return Err(format!(
                    "the password of {name:?} is not an Argon2 hash; make one with `tickspool hash-password`"
                ));
            }
        }
        let Rights { read, write, admin } = &self.anonymous;
        let lists =
            self.users.values().flat_map(|user| [&user.read, &user.write, &user.admin]).chain([read, write, admin]);
        let is_bad = |pattern: &&String| {
            !tickspool_wire::is_valid_domain(
                &pattern.strip_suffix('*').map_or(pattern.to_string(), |start| format!("{start}x")),
            )
        };
        lists
            .flatten()
            .find(is_bad)
            .map_or(Ok(()), |bad| Err(format!("{bad:?} is neither a domain's name nor the start of one and *")))
    }
}

/// A salted Argon2id hash, in the PHC string format.
///
/// # Errors
/// The system has no random bytes.
pub fn hash_password(password: &[u8]) -> Result<String, BrokerError> {
    let salt = SaltString::encode_b64(&machine::random()?.to_le_bytes()).expect("16 bytes make a salt");
    Ok(Argon2::default().hash_password(password, &salt).expect("the default parameters are valid").to_string())
}

struct Account {
    hash: String,
    rights: Arc<Rights>,
    /// A quick digest of the password, once it has been seen. A thousand clients that reconnect then cost one slow hash.
    seen: OnceLock<[u8; 32]>,
}

pub(crate) struct Passwords {
    accounts: BTreeMap<String, Account>,
    pepper: u128,
}

impl Passwords {
    pub(crate) fn new(access: &Access) -> Result<Self, BrokerError> {
        let account = |(name, User { password, read, write, admin }): (String, User)| {
            (name, Account { hash: password, rights: Arc::new(Rights { read, write, admin }), seen: OnceLock::new() })
        };
        Ok(Self { accounts: access.users.clone().into_iter().map(account).collect(), pepper: machine::random()? })
    }

    /// Answers at once for a password that has been right before.
    pub(crate) fn recognise(&self, user: &str, password: &[u8]) -> Option<Arc<Rights>> {
        let digest = self.digest(password);
        self.accounts.get(user).filter(|account| account.seen.get() == Some(&digest)).map(|it| Arc::clone(&it.rights))
    }

    /// Takes tens of milliseconds, also for an unknown user, so that the time does not tell which users exist.
    pub(crate) fn verify(&self, user: &str, password: &[u8]) -> Option<Arc<Rights>> {
        if let Some(rights) = self.recognise(user, password) {
            return Some(rights);
        }
        let account = self.accounts.get(user);
        let hash = PasswordHash::new(&account.or(self.accounts.values().next())?.hash).ok()?;
        Argon2::default().verify_password(password, &hash).ok()?;
        account?.seen.get_or_init(|| self.digest(password));
        account.map(|account| Arc::clone(&account.rights))
    }

    fn digest(&self, password: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(self.pepper.to_le_bytes()).chain_update(password).finalize().into()
    }
}
