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
    pending: Option<Pending>,
    /// The user that its certificate names, if there is no such user. Only a password can then let it in.
    unknown_user: Option<String>,
}

/// What the node is checking.
enum Pending {
    /// With the encoding of the request.
    Password(Encoding),
    Certificate(String),
}

impl Authenticator {
    pub(super) fn new(anonymous: Rights) -> Self {
        Self { user: None, login: None, rights: anonymous, pending: None, unknown_user: None }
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

    pub(super) fn begin_with_certificate(&mut self, user: String) {
        self.pending = Some(Pending::Certificate(user));
    }

    /// Why the client may not begin its session, if its certificate is the cause.
    pub(super) fn certificate_refusal(&self) -> Option<String> {
        let user = self.unknown_user.as_ref().filter(|_| self.login.is_none())?;
        Some(format!("the certificate names the user {user:?}, which does not exist"))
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
            ("ANONYMOUS", _)
                if self.user.is_none() || self.login.as_ref().is_some_and(|it| it.password_hash.is_none()) =>
            {
                Ok(None)
            }
            ("BASIC", Some((user, password))) if may_change_user || self.user() == Some(&user) => {
                (self.user, self.pending) = (Some(user.clone()), Some(Pending::Password(encoding)));
                Ok(Some((user, Secret(password.to_vec()))))
            }
            ("BASIC", None) => Err("BASIC takes user:password, in up to 1,024 bytes"),
            ("ANONYMOUS" | "BASIC", _) => Err("a connection cannot change its user"),
            _ => Err("the mechanisms here are ANONYMOUS and BASIC"),
        }
    }

    /// The node has made its check, and gives a login if that passed. Returns the encoding for the answer, if one is owed.
    pub(super) fn finish(&mut self, login: Option<Login>) -> Option<Encoding> {
        let (pending, has_passed) = (self.pending.take()?, login.is_some());
        self.login = login.or(self.login.take());
        match pending {
            Pending::Password(encoding) => return Some(encoding),
            Pending::Certificate(user) if has_passed => self.user = Some(user),
            Pending::Certificate(user) => self.unknown_user = Some(user),
        }
        None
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
