//! The start of a session: the exchange of identities.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use tickspool_core::{Code, Notice, Profile};
use tickspool_wire::control::{
    BrokerResponse, ClientIdentity, ClientLanguage, ClientType, DEVELOPMENT_VERSION, Negotiation, PROTOCOL_VERSION,
    Status,
};
use tickspool_wire::{Encoding, Features};

use super::{Context, MISSED_HEARTBEATS_MAX, Phase, Session};

/// How much of a client's own name goes into the log.
const PROCESS_NAME_CHARS_MAX: usize = 64;
/// Sessions are counted under this many names.
const CLIENT_NAMES_MAX: usize = 256;

/// The Java SDK gives its whole command line as its name, and arguments can hold secrets. The others give a path.
fn program_of(process_name: &str) -> String {
    let program = process_name.split_whitespace().next().unwrap_or_default();
    program.rsplit(['/', '\\']).next().unwrap_or_default().chars().take(PROCESS_NAME_CHARS_MAX).collect()
}

impl Session {
    pub(super) fn greet(&mut self, body: &[u8], encoding: Encoding, context: &mut Context) {
        self.encoding = encoding;
        let identity = match Negotiation::decode(body, encoding) {
            Ok(Negotiation::ClientIdentity(identity)) => identity,
            Ok(_) => return self.refuse("the first event must be the client's identity", context),
            Err(error) => return self.refuse(error, context),
        };
        let features = Features::parse(&identity.features);
        self.encoding = features.encoding();
        let (process, is_java) = (program_of(&identity.process_name), identity.sdk_language == ClientLanguage::Java);
        self.name = format!("{} ({process:?}, pid {})", self.name, identity.pid);
        (self.process, self.greeted_at) = (process.clone(), context.now);
        // An operator must be able to look into a broker whose clients have taken every place.
        let is_operator = identity.client_type == ClientType::Admin && !self.rights.admin.is_empty();
        if let Some(limit) = self.visitor.is_beyond.filter(|_| !is_operator) {
            let reason = format!(
                "the limit is {limit} connections; close some, or raise --max-connections and the broker's limit on \
                 open files"
            );
            self.turn_away(reason, context);
            // The Java SDK takes a refused identity as final, and tries again only if the connection just ends.
            if is_java {
                self.connection_lost(context);
            }
            return;
        }
        let client = format!("{process}@{}", self.visitor.address.ip());
        let is_listed = context.sessions.len() < CLIENT_NAMES_MAX || context.sessions.contains_key(&client);
        *context.sessions.entry(if is_listed { client } else { "others".to_owned() }).or_default() += 1;
        self.phase = match identity.client_type {
            ClientType::Client => Phase::Client,
            ClientType::Admin => Phase::Admin { running: None },
            ClientType::Broker | ClientType::Unknown => {
                return self
                    .refuse("only clients and admin sessions are served, not proxies or other brokers", context);
            }
        };
        self.takes_heartbeats = identity.client_type == ClientType::Client && !is_java;
        if is_java {
            self.puts.withhold_nacks();
        }
        self.silent_intervals = 0;

        let client_id = &identity.guid_info.client_id;
        if client_id.is_empty() {
            self.puts.make_guids();
        }
        let invented = || FxBuildHasher.hash_one((context.config.seed, self.id));
        let [_, _, producer @ ..] = u64::from_str_radix(client_id, 16).unwrap_or_else(|_| invented()).to_be_bytes();
        self.profile = Profile { features, producer, address: Some(self.visitor.address), pid: identity.pid };
        self.answer_identity(Status::default(), context);
    }

    /// Closes without an answer. The Java SDK can send a PUT ahead of its identity when it reconnects, and would take
    /// a refusal as final.
    pub(super) fn close_before_identity(&mut self, cause: &str, context: &mut Context) {
        let text = format!("{}: {cause}; the connection is closed", self.name);
        context.notices.push_back(Notice::warning(Code::ProtocolError, text));
        self.connection_lost(context);
    }

    pub(super) fn refuse_identity(&mut self, status: Status, context: &mut Context) {
        self.answer_identity(status, context);
        self.phase = Phase::Refused(None);
    }

    fn answer_identity(&mut self, result: Status, context: &Context) {
        let broker_identity = ClientIdentity {
            protocol_version: PROTOCOL_VERSION,
            client_type: ClientType::Broker,
            process_name: "tickspool".to_owned(),
            features: self.profile.features.answer().to_string(),
            user_agent: concat!("tickspool:", env!("CARGO_PKG_VERSION")).to_owned(),
            ..ClientIdentity::default()
        };
        let response = Negotiation::BrokerResponse(BrokerResponse {
            result,
            protocol_version: PROTOCOL_VERSION,
            broker_version: DEVELOPMENT_VERSION,
            is_deprecated_sdk: false,
            broker_identity,
            heartbeat_interval_ms: context.config.heartbeat_interval.as_millis().try_into().unwrap_or(i32::MAX),
            max_missed_heartbeats: MISSED_HEARTBEATS_MAX.into(),
        });
        self.outbox.write(|writer| writer.control(&response, self.encoding));
    }
}
