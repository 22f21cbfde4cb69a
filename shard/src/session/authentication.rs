//! Who a client has proved itself to be, and the rights that it has by that.
//!
//! A password's hash is slow on purpose, so the node has another thread check it.

use tickspool_wire::Encoding;
use tickspool_wire::admin::Rights;
use tickspool_wire::control::AuthenticationRequest;

use crate::access::{Login, Secret, UserTable};

const CREDENTIALS_BYTES_MAX: usize = 1024;

pub(super) struct Authenticator {
    /// Whom the client says that it is.
    user: Option<String>,
    login: Option<Login>,
    rights: Rights,
    /// The encoding of the request whose password the node is checking.
    pending: Option<Encoding>,
}

impl Authenticator {
    pub(super) fn new(anonymous: Rights) -> Self {
        Self { user: None, login: None, rights: anonymous, pending: None }
    }

    pub(super) fn user(&self) -> Option<&String> {
        self.user.as_ref()
    }

    pub(super) fn login(&self) -> Option<&Login> {
        self.login.as_ref()
    }

    pub(super) fn rights(&self) -> &Rights {
        &self.rights
    }

    pub(super) fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Returns the user and password that the node must check, or `None` if the client stays anonymous.
    pub(super) fn begin(
        &mut self,
        request: AuthenticationRequest,
        encoding: Encoding,
        may_change_user: bool,
    ) -> Result<Option<(String, Secret)>, &'static str> {
        let data =
            request.data.map(|data| data.0).filter(|data| data.len() <= CREDENTIALS_BYTES_MAX).unwrap_or_default();
        let colon = data.iter().position(|&byte| byte == b':');
        let credentials = colon.map(|colon| (String::from_utf8_lossy(&data[..colon]).into_owned(), &data[colon + 1..]));
        match (request.mechanism.to_ascii_uppercase().as_str(), credentials) {
            ("ANONYMOUS", _) if self.user.is_none() => Ok(None),
            ("BASIC", Some((user, password))) if may_change_user || self.user() == Some(&user) => {
                (self.user, self.pending) = (Some(user.clone()), Some(encoding));
                Ok(Some((user, Secret(password.to_vec()))))
            }
            ("BASIC", None) => Err("BASIC takes user:password, in up to 1,024 bytes"),
            ("ANONYMOUS" | "BASIC", _) => Err("a connection cannot change its user"),
            _ => Err("the mechanisms here are ANONYMOUS and BASIC"),
        }
    }

    /// The node has checked the password, and gives a login if it matched. Returns the encoding for the answer.
    pub(super) fn finish(&mut self, login: Option<Login>) -> Option<Encoding> {
        let encoding = self.pending.take()?;
        self.login = login.or(self.login.take());
        Some(encoding)
    }

    /// Takes up the rights that the user has now. An error says why the login is no longer valid.
    pub(super) fn follow(&mut self, users: &UserTable) -> Result<(), String> {
        let Some(login) = &self.login else { return Ok(()) };
        let rights = users.rights_of(login);
        self.rights = rights.cloned().unwrap_or_default();
        rights.map(drop).ok_or_else(|| format!("the user {:?} was removed, or has another password", login.user))
    }
}

#[cfg(test)]
mod tests {
    use tickspool_wire::control::Blob;

    use super::*;

    #[test]
    fn a_user_may_log_in_again_but_never_become_another() {
        let mut authenticator = Authenticator::new(Rights::default());
        let mut begin = |mechanism: &str, data: &str, is_first| {
            let request = AuthenticationRequest { mechanism: mechanism.to_owned(), data: Some(Blob(data.into())) };
            authenticator
                .begin(request, Encoding::Ber, is_first)
                .map(|check| check.map(|(user, secret)| (user, secret.0)))
        };
        assert_eq!(begin("anonymous", "", true), Ok(None));
        assert_eq!(begin("basic", "ann:a:b", true), Ok(Some(("ann".to_owned(), b"a:b".to_vec()))));
        assert!(begin("BASIC", "ann:c", false).is_ok());
        assert!(begin("BASIC", "bob:c", false).is_err() && begin("ANONYMOUS", "", false).is_err());
    }
}
