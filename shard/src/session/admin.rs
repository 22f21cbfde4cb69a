//! What operators need of a session: the commands of an admin session, and a description of a client.

use tickspool_wire::admin::{ANSWER_PART_BYTES_MAX, ClientInfo};
use tickspool_wire::control::{AdminCommandResponse, Body};

use super::{Context, Phase, Session};
use crate::message::ToNode;

const LISTED_QUEUES_MAX: usize = 10;

impl Session {
    /// The node carries out an admin session's commands, one at a time.
    pub(super) fn run_command(&mut self, id: i32, text: String, context: &mut Context) {
        self.phase = Phase::Admin { running: Some(id) };
        let (session, is_typed, login) = (self.id.number, self.profile.features.admin, self.login.clone());
        context.for_node.push_back(ToNode::Command { session, text, is_typed, login });
    }

    pub(crate) fn finish_command(&mut self, text: &str) {
        let Phase::Admin { running } = &mut self.phase else { return };
        let Some(id) = running.take() else { return };
        let part_bytes_max = if self.profile.features.admin { ANSWER_PART_BYTES_MAX } else { usize::MAX };
        let mut rest = Some(text);
        while let Some((part, after)) = rest.map(|rest| rest.split_at(rest.floor_char_boundary(part_bytes_max))) {
            self.answer(id, Body::AdminCommandResponse(AdminCommandResponse { text: part.to_owned() }));
            rest = Some(after).filter(|after| !after.is_empty());
        }
    }

    /// `None` unless it is a client that is being served.
    pub(crate) fn describe(&self, context: &Context) -> Option<ClientInfo> {
        let open =
            || self.handles.values().filter(|handle| handle.has_roles()).filter_map(|handle| handle.queue.as_ref());
        matches!(self.phase, Phase::Client).then(|| ClientInfo {
            node: context.config.node,
            address: self.visitor.address,
            process: self.process.clone(),
            pid: self.profile.pid,
            user: self.user.clone(),
            connected_seconds: context.now.saturating_sub(self.greeted_at) / 1_000_000_000,
            queue_count: open().count(),
            queues: open().take(LISTED_QUEUES_MAX).map(|(uri, _)| uri.to_string()).collect(),
        })
    }
}
