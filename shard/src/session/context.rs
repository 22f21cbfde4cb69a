//! What the sessions of a shard share, and where they put what they have for partitions and for the node.

use std::collections::{BTreeMap, VecDeque};

use tickspool_core::{ClientId, ClientRequest, PartitionId, Request};
use tickspool_wire::Transcoder;

use super::expansions::Expansions;
use crate::access::UserTable;
use crate::config::ShardConfig;
use crate::message::ToNode;

/// Sessions are counted under at most this many names.
const CLIENT_NAMES_MAX: usize = 256;

pub(crate) struct Context {
    pub(crate) config: ShardConfig,
    pub(crate) requests: VecDeque<(PartitionId, Request)>,
    pub(crate) for_node: VecDeque<ToNode>,
    /// How many sessions have begun, by the client's process name and host.
    pub(crate) sessions: BTreeMap<String, u64>,
    pub(crate) users: UserTable,
    /// The broker is stopping.
    pub(crate) is_draining: bool,
    /// The start of this turn, in monotonic nanoseconds.
    pub(crate) now: u64,
    /// When the shard last ran again after it had been frozen.
    pub(crate) thawed_at: Option<u64>,
    pub(super) transcoder: Transcoder,
    pub(super) expansions: Expansions,
}

impl Context {
    pub(crate) fn new(config: ShardConfig, now: u64) -> Self {
        let (requests, for_node, sessions, users, transcoder, expansions) = Default::default();
        Self {
            config,
            requests,
            for_node,
            sessions,
            users,
            is_draining: false,
            now,
            thawed_at: None,
            transcoder,
            expansions,
        }
    }

    pub(super) fn send(&mut self, client: ClientId, partition: PartitionId, request: ClientRequest) {
        self.requests.push_back((partition, Request::Client(client, request)));
    }

    pub(super) fn count_session(&mut self, client: String) {
        let is_listed = self.sessions.len() < CLIENT_NAMES_MAX || self.sessions.contains_key(&client);
        *self.sessions.entry(if is_listed { client } else { "others".to_owned() }).or_default() += 1;
    }
}
