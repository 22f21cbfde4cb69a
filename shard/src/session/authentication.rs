//! Authentication. A password's hash is slow on purpose, so the node has another thread check it.

use tickspool_core::{Code, Notice};
use tickspool_wire::Encoding;
use tickspool_wire::control::{Authentication, AuthenticationResponse, Status, StatusCategory};

use super::{Context, Phase, Session};
use crate::access::{Login, Secret};
use crate::message::ToNode;

const CREDENTIALS_BYTES_MAX: usize = 1024;

impl Session {
    pub(super) fn authenticate(&mut self, body: &[u8], encoding: Encoding, context: &mut Context) {
        let request = match Authentication::decode(body, encoding) {
            Ok(Authentication::Request(request)) => request,
            Ok(_) => return self.refuse("an authentication event must be a request", context),
            Err(error) => return self.refuse(error, context),
        };
        let data =
            request.data.map(|data| data.0).filter(|data| data.len() <= CREDENTIALS_BYTES_MAX).unwrap_or_default();
        let colon = data.iter().position(|&byte| byte == b':');
        let user = colon.map(|colon| String::from_utf8_lossy(&data[..colon]).into_owned());
        let is_allowed = |user: &Option<String>| matches!(self.phase, Phase::Greeting) || *user == self.user;
        let outcome = match (request.mechanism.to_ascii_uppercase().as_str(), colon) {
            ("ANONYMOUS", _) if self.user.is_none() => Ok(()),
            ("BASIC", Some(colon)) if is_allowed(&user) => {
                let password = Secret(data[colon + 1..].to_vec());
                (self.user, self.authenticating) = (user.clone(), Some(encoding));
                return context.for_node.push_back(ToNode::Authenticate {
                    session: self.id.number,
                    user: user.unwrap_or_default(),
                    password,
                });
            }
            ("BASIC", None) => Err("BASIC takes user:password, in up to 1,024 bytes"),
            ("ANONYMOUS" | "BASIC", _) => Err("a connection cannot change its user"),
            _ => Err("the mechanisms here are ANONYMOUS and BASIC"),
        };
        self.answer_authentication(outcome, encoding, context);
    }

    pub(crate) fn authenticated(&mut self, outcome: Result<Login, &str>, context: &mut Context) {
        let Some(encoding) = self.authenticating.take() else { return };
        let outcome = outcome.map(|login| self.login = Some(login));
        self.answer_authentication(outcome, encoding, context);
        self.follow_users(context);
    }

    /// Takes up the rights that the user has now, and ends the session if it depends on one that is gone.
    pub(crate) fn follow_users(&mut self, context: &mut Context) {
        // The shard that it moves to does this again.
        if self.moving_to().is_some() {
            return;
        }
        if let Some(login) = &self.login {
            let rights = context.users.rights_of(login);
            let loss = match rights {
                Some(rights) => {
                    self.handles.values().find_map(|handle| handle.check_rights(rights).err()).map(|it| it.message)
                }
                None => Some(format!("the user {:?} was removed, or has another password", login.user)),
            };
            self.rights = rights.cloned().unwrap_or_default();
            // The node judges each command of an admin session anew.
            if let (Some(reason), Phase::Client | Phase::Greeting) = (loss, &self.phase) {
                return self.disconnect(&reason, context);
            }
        }
        for handle in Vec::from_iter(self.handles.keys().copied()) {
            self.work_on(handle, context);
        }
    }

    fn answer_authentication(&mut self, outcome: Result<(), &str>, encoding: Encoding, context: &mut Context) {
        if let Err(reason) = outcome {
            let user = self.user.as_ref().map(|user| format!(" as {user:?}")).unwrap_or_default();
            context
                .notices
                .push_back(Notice::warning(Code::AuthenticationFailed, format!("{}{user}: {reason}", self.name)));
            self.detach(false, context);
            self.phase = Phase::Refused(None);
        }
        let status =
            outcome.map_or_else(|reason| Status::new(StatusCategory::Refused, -1, reason), |()| Status::default());
        let response = Authentication::Response(AuthenticationResponse { status, lifetime_ms: None });
        self.outbox.write(|writer| writer.control(&response, encoding));
    }
}
