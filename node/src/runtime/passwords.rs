//! Hashes passwords, and checks them on a thread of their own, since a hash is slow on purpose.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use argon2::password_hash::SaltString;
use argon2::{Argon2, PasswordHash, PasswordHasher, PasswordVerifier};
use sha2::{Digest, Sha256};
use tickspool_shard::runtime::random;

use super::handle::NodeHandle;
use super::workers::Workers;
use crate::node::PasswordCheck;

const WAITING_MAX: usize = 1024;
/// Beyond this many remembered passwords, all are forgotten, which costs each user one slow check.
const REMEMBERED_MAX: usize = 65_536;

/// A salted Argon2id hash, in the PHC string format.
///
/// # Errors
/// The system has no random bytes.
pub fn hash_password(password: &[u8]) -> io::Result<String> {
    let salt = SaltString::encode_b64(&random()?.to_le_bytes()).expect("16 bytes make a salt");
    Ok(Argon2::default().hash_password(password, &salt).expect("the default parameters are valid").to_string())
}

pub(super) struct PasswordChecker {
    thread: Workers<PasswordCheck>,
    pub(super) known: Arc<KnownPasswords>,
}

/// For each hash, a quick digest of the password that matched it. A thousand clients that reconnect then cost one slow
/// hash.
pub(super) struct KnownPasswords {
    digests: Mutex<HashMap<String, [u8; 32]>>,
    pepper: u128,
}

impl PasswordChecker {
    pub(super) fn start(node: NodeHandle) -> io::Result<Self> {
        let known = Arc::new(KnownPasswords { digests: Mutex::default(), pepper: random()? });
        let shared = Arc::clone(&known);
        let thread = Workers::start("passwords", 1, WAITING_MAX, move |check: PasswordCheck| {
            let is_right = shared.check(&check.password_hash, check.is_known, &check.password.0);
            node.tell(move |node| node.password_checked(check, Ok(is_right)));
        })?;
        Ok(Self { thread, known })
    }

    /// The node is told the outcome, at once for a password that has been right before.
    pub(super) fn check(&self, check: PasswordCheck, node: &NodeHandle) {
        if check.is_known && self.known.recognise(&check.password_hash, &check.password.0) {
            node.tell(|node| node.password_checked(check, Ok(true)));
        } else if let Err(check) = self.thread.offer(check) {
            node.tell(|node| node.password_checked(check, Err("the limit is 1,024 passwords waiting to be checked")));
        }
    }
}

impl KnownPasswords {
    /// Whether the password matches the hash. That is slow, unless it has matched before and the hash `is_own`.
    pub(super) fn check(&self, hash: &str, is_own: bool, password: &[u8]) -> bool {
        (is_own && self.recognise(hash, password)) || self.verify(hash, password)
    }

    fn recognise(&self, hash: &str, password: &[u8]) -> bool {
        self.digests.lock().is_ok_and(|digests| digests.get(hash) == Some(&self.digest(password)))
    }

    fn verify(&self, hash: &str, password: &[u8]) -> bool {
        let is_right = PasswordHash::new(hash).is_ok_and(|it| Argon2::default().verify_password(password, &it).is_ok());
        if let Ok(mut digests) = self.digests.lock()
            && is_right
        {
            if digests.len() >= REMEMBERED_MAX {
                digests.clear();
            }
            digests.insert(hash.to_owned(), self.digest(password));
        }
        is_right
    }

    fn digest(&self, password: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(self.pepper.to_le_bytes()).chain_update(password).finalize().into()
    }
}
