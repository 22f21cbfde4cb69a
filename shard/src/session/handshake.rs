//! The start of a session: who the client says that it is, and the broker's answer.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use tickspool_core::{ClientId, Code, Notice, Profile};
use tickspool_wire::admin::ClientAddress;
use tickspool_wire::control::{
    BrokerResponse, ClientIdentity, ClientType, DEVELOPMENT_VERSION, Negotiation, PROTOCOL_VERSION, Status,
};
use tickspool_wire::{Encoding, Features};

use super::context::Context;
use super::liveness::MISSED_HEARTBEATS_MAX;
use crate::message::ToNode;

/// How much of a client's own name goes into the broker's log.
const PROCESS_NAME_CHARS_MAX: usize = 64;

/// What is known of a client. Until the handshake, that is only its address.
pub(super) struct Identity {
    /// How partitions know it. It changes when the connection moves to another shard.
    pub(super) id: ClientId,
    pub(super) address: ClientAddress,
    /// The name of its program, once it has said who it is.
    pub(super) process: Option<String>,
    /// When it said so, in monotonic nanoseconds.
    pub(super) since: u64,
    pub(super) profile: Profile,
    /// The encoding of the control messages that it is sent.
    pub(super) encoding: Encoding,
}

impl Identity {
    pub(super) fn new(address: ClientAddress) -> Self {
        let (id, profile) = Default::default();
        Self { id, address, process: None, since: 0, profile, encoding: Encoding::Ber }
    }

    /// Takes in what the client has said of itself. One that makes no GUIDs is given a client id for those that we make.
    pub(super) fn learn(&mut self, stated: &ClientIdentity, context: &Context) {
        let invented = |_| FxBuildHasher.hash_one((context.config.seed, self.id));
        let [_, _, producer @ ..] =
            u64::from_str_radix(&stated.guid_info.client_id, 16).unwrap_or_else(invented).to_be_bytes();
        let features = Features::parse(&stated.features);
        self.profile = Profile { features, producer, address: Some(self.address), pid: stated.pid };
        (self.process, self.since, self.encoding) =
            (Some(program_of(&stated.process_name)), context.now, features.encoding());
    }

    /// The broker's half of the handshake.
    pub(super) fn answer(&self, result: Status, context: &Context) -> Negotiation {
        let broker_identity = ClientIdentity {
            protocol_version: PROTOCOL_VERSION,
            client_type: ClientType::Broker,
            process_name: "tickspool".to_owned(),
            features: self.profile.features.answer().to_string(),
            user_agent: concat!("tickspool:", env!("CARGO_PKG_VERSION")).to_owned(),
            ..ClientIdentity::default()
        };
        Negotiation::BrokerResponse(BrokerResponse {
            result,
            protocol_version: PROTOCOL_VERSION,
            broker_version: DEVELOPMENT_VERSION,
            is_deprecated_sdk: false,
            broker_identity,
            heartbeat_interval_ms: context.config.heartbeat_interval.as_millis().try_into().unwrap_or(i32::MAX),
            max_missed_heartbeats: MISSED_HEARTBEATS_MAX.into(),
        })
    }

    /// Writes a line about this client to the broker's log. `kind` is a constructor of [`Notice`].
    pub(super) fn log(&self, kind: fn(Code, String) -> Notice, code: Code, text: &str, context: &mut Context) {
        let process = self.process.as_ref().map(|process| format!(" ({process:?}, pid {})", self.profile.pid));
        let text = format!("{}{}: {text}", self.address, process.unwrap_or_default());
        context.for_node.push_back(ToNode::Notice(kind(code, text)));
    }
}

/// The Java SDK gives its whole command line as its name, and arguments can hold secrets. The others give a path.
fn program_of(process_name: &str) -> String {
    let program = process_name.split_whitespace().next().unwrap_or_default();
    program.rsplit(['/', '\\']).next().unwrap_or_default().chars().take(PROCESS_NAME_CHARS_MAX).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_named_without_its_folder_and_its_arguments() {
        assert_eq!(
            ["/usr/bin/java -Dpassword=x/y Main", r"C:\apps\feed.exe", ""].map(program_of),
            ["java", "feed.exe", ""]
        );
    }
}
