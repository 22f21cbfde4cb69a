//! Keeps the metrics, which name domains, queues and clients, from anyone on the network who is not an admin.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::StatusCode;
use hyper::header::HeaderValue;
use tickspool_shard::{Login, UserTable};

use crate::commands::Operator;
use crate::runtime::passwords::KnownPasswords;

/// The rule, and the ways to meet it.
pub(in crate::runtime) const GUARDED: &str = "off loopback, /metrics needs HTTPS, with the broker's --tls-cert, and a \
                                              user whose admin right is *; --open-metrics lets anyone read it";

/// A status that is not 200, with its reason.
pub(super) type Refusal = (StatusCode, String);

/// How a request has come.
#[derive(Clone)]
pub(super) enum Link {
    Plain,
    Tls { certified_user: Option<String> },
}

pub(in crate::runtime) struct Guard {
    passwords: Arc<KnownPasswords>,
}

impl Guard {
    pub(in crate::runtime) fn new(passwords: Arc<KnownPasswords>) -> Self {
        Self { passwords }
    }

    /// A password counts before a certificate, as for clients. Checking one is slow on purpose.
    pub(super) fn check(
        &self,
        link: Link,
        authorization: Option<&HeaderValue>,
        users: &UserTable,
    ) -> Result<(), Refusal> {
        // The status must not be one that invites a password in the clear.
        let Link::Tls { certified_user } = link else { return Err((StatusCode::FORBIDDEN, GUARDED.to_owned())) };
        let login = match authorization {
            Some(header) => self.log_in(header, users),
            None => certified_user.map(|user| Login { user, password_hash: None }),
        };
        let Some(rights) = login.and_then(|login| users.rights_of(&login)) else {
            return Err((StatusCode::UNAUTHORIZED, "give a user's name and password, or its certificate".to_owned()));
        };
        Operator(rights.admin.clone()).require_all().or(Err((StatusCode::FORBIDDEN, GUARDED.to_owned())))
    }

    fn log_in(&self, header: &HeaderValue, users: &UserTable) -> Option<Login> {
        let (_, encoded) =
            header.to_str().ok()?.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
        let credentials = BASE64_STANDARD.decode(encoded.trim()).ok()?;
        let (user, password) = credentials.split_at(credentials.iter().position(|&byte| byte == b':')?);
        let user = String::from_utf8_lossy(user).into_owned();
        let (hash, is_own) = users.hash_for(&user)?;
        (self.passwords.check(hash, is_own, &password[1..]) && is_own)
            .then(|| Login { user, password_hash: Some(hash.to_owned()) })
    }
}
