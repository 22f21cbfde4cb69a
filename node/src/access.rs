//! The `[access]` table of a configuration file, and the checks that any user must pass.

use std::collections::BTreeMap;

use argon2::{Algorithm, Params, PasswordHash};
use serde::Deserialize;
use tickspool_core::User;
use tickspool_wire::admin::Rights;

/// A user's name and password together must fit a client's credentials.
const NAME_BYTES_MAX: usize = 512;
/// A user must fit one entry of the smallest journal.
const USER_BYTES_MAX: usize = 64 << 10;
/// A hash says how much memory and how many passes its check takes. The defaults are 19 MiB and 2.
const HASH_KIB_MAX: u32 = 2 << 20;
const HASH_PASSES_MAX: u32 = 100;

/// Who may do what, by one node's configuration file.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    /// The rights of a client of this node that has not authenticated. They depend on who can reach its listener, so
    /// they are not shared with the cluster.
    pub anonymous: Rights,
    /// The users that the node submits to the catalog, by name.
    pub users: BTreeMap<String, AccessUser>,
    /// True if the file has no `[access]` table. A missing table changes no user, while a table that has lost a user
    /// removes it.
    #[serde(skip)]
    pub is_absent: bool,
}

/// One user of an `[access]` table.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AccessUser {
    /// An Argon2 hash. A user without one can log in only with a client certificate.
    pub password: Option<String>,
    /// The patterns of the domains in which the user may consume.
    #[serde(default)]
    pub read: Vec<String>,
    /// The patterns of the domains in which the user may post.
    #[serde(default)]
    pub write: Vec<String>,
    /// The patterns of the domains in which the user may run admin commands.
    #[serde(default)]
    pub admin: Vec<String>,
}

impl Access {
    /// Lets anyone on the machine do anything. A broker on loopback has this if its settings have no `[access]` table.
    pub fn open() -> Self {
        Self { anonymous: Rights::all(), users: BTreeMap::new(), is_absent: true }
    }

    /// # Errors
    /// A name, a hash or a pattern could never match.
    pub fn check(&self) -> Result<(), String> {
        // An empty one is what a template leaves of an unset variable.
        if let Some((name, _)) = self.users.iter().find(|(_, user)| user.password.as_deref() == Some("")) {
            return Err(format!("the password of {name:?} is empty; give a hash, or leave the key out"));
        }
        self.catalog_users().try_for_each(|(name, user)| check_user(name, &user)).and(check_patterns(&self.anonymous))
    }

    /// The table's users, as the catalog would hold them.
    pub(crate) fn catalog_users(&self) -> impl Iterator<Item = (&String, User)> {
        self.users.iter().map(|(name, user)| {
            let AccessUser { password, read, write, admin } = user.clone();
            (name, User { password_hash: password.unwrap_or_default(), rights: Rights { read, write, admin } })
        })
    }
}

pub(crate) fn check_user(name: &str, user: &User) -> Result<(), String> {
    if !(1..=NAME_BYTES_MAX).contains(&name.len()) || name.contains(':') {
        return Err(format!("the user {name:?} needs a name of up to {NAME_BYTES_MAX} bytes, without a colon"));
    }
    let is_usable = |hash: PasswordHash<'_>| {
        let is_bounded = |params: Params| params.m_cost() <= HASH_KIB_MAX && params.t_cost() <= HASH_PASSES_MAX;
        let has_parts = hash.hash.is_some() && hash.salt.is_some();
        has_parts && Algorithm::try_from(hash.algorithm).is_ok() && Params::try_from(&hash).is_ok_and(is_bounded)
    };
    if !user.password_hash.is_empty() && !PasswordHash::new(&user.password_hash).is_ok_and(is_usable) {
        return Err(format!(
            "the password of {name:?} is not an Argon2 hash that can be checked; make one with `tickspool hash-password`"
        ));
    }
    if user.bytes() > USER_BYTES_MAX {
        return Err(format!(
            "the rights of {name:?} are over the limit of {} KiB; use patterns with *",
            USER_BYTES_MAX >> 10
        ));
    }
    check_patterns(&user.rights)
}

pub(crate) fn check_patterns(rights: &Rights) -> Result<(), String> {
    let could_match = |pattern: &str| {
        tickspool_wire::is_valid_domain(
            &pattern.strip_suffix('*').map_or(pattern.to_owned(), |start| format!("{start}x")),
        )
    };
    let bad = rights.read.iter().chain(&rights.write).chain(&rights.admin).find(|pattern| !could_match(pattern));
    bad.map_or(Ok(()), |bad| Err(format!("{bad:?} is neither a domain's name nor the start of one and *")))
}
