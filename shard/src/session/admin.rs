//! An admin session. The host carries out its commands, one at a time.

use std::sync::Arc;

use tickspool_wire::control::{AdminCommandResponse, Body};

use super::{Context, Phase, Session};
use crate::message::ToHost;

impl Session {
    pub(super) fn run_command(&mut self, id: i32, text: String, context: &mut Context) {
        self.phase = Phase::Admin { running: Some(id) };
        context.for_host.push_back(ToHost::Command { session: self.id.number, text, rights: Arc::clone(&self.rights) });
    }

    pub(crate) fn finish_command(&mut self, text: String) {
        if let Phase::Admin { running } = &mut self.phase
            && let Some(id) = running.take()
        {
            self.answer(id, Body::AdminCommandResponse(AdminCommandResponse { text }));
        }
    }
}
