//! The control schema, stated once. A field reads `BER-tag "JSON key" name: Type = default`.

use super::ber::{Element, Field, NO_CHOICE, Sequence, constructed_field};
use super::define::{choices, enumerations, sequences};
use super::{Blob, DecodeError, Text};

/// The only version of the protocol.
pub const PROTOCOL_VERSION: i32 = 1;
/// The SDK or broker version of a development build, which passes every version check.
pub const DEVELOPMENT_VERSION: i32 = 999_999;
/// The app id of every reader that is not a fanout app.
pub const DEFAULT_APP_ID: &str = "__default";
/// The priority of a consumer that wants nothing.
pub const NO_PRIORITY: i32 = i32::MIN;

choices! {
    /// The first CONTROL event in each direction.
    Negotiation {
        0 "clientIdentity" ClientIdentity(ClientIdentity),
        1 "brokerResponse" BrokerResponse(BrokerResponse),
    }

    /// An AUTHENTICATION event.
    Authentication {
        0 "authenticationRequest" Request(AuthenticationRequest),
        1 "authenticationResponse" Response(AuthenticationResponse),
    }

    /// What a [`Control`](super::Control) asks or answers. Any failure is answered with `Status`.
    Body {
        0 "status" Status(Status),
        1 "disconnect" Disconnect(Empty),
        2 "disconnectResponse" DisconnectResponse(Empty),
        7 "adminCommand" AdminCommand(AdminCommand),
        8 "adminCommandResponse" AdminCommandResponse(AdminCommandResponse),
        10 "openQueue" OpenQueue(OpenQueue),
        11 "openQueueResponse" OpenQueueResponse(OpenQueueResponse),
        12 "closeQueue" CloseQueue(CloseQueue),
        13 "closeQueueResponse" CloseQueueResponse(Empty),
        14 "configureQueueStream" ConfigureQueueStream(ConfigureQueueStream),
        15 "configureQueueStreamResponse" ConfigureQueueStreamResponse(ConfigureQueueStreamResponse),
        16 "configureStream" ConfigureStream(ConfigureStream),
        17 "configureStreamResponse" ConfigureStreamResponse(ConfigureStreamResponse),
    }
}

// An unknown value fails the whole message in the official decoder, so none of these may ever grow.
enumerations! {
    /// The kind of a [`Status`]. A broker must not refuse with `Canceled`, `NotConnected` or `NotSupported`,
    /// which the C++ and Python SDKs take for their own signals.
    StatusCategory {
        #[default] "E_SUCCESS" Success = 0,
        "E_UNKNOWN" Unknown = -1,
        "E_TIMEOUT" Timeout = -2,
        "E_NOT_CONNECTED" NotConnected = -3,
        "E_CANCELED" Canceled = -4,
        "E_NOT_SUPPORTED" NotSupported = -5,
        "E_REFUSED" Refused = -6,
        "E_INVALID_ARGUMENT" InvalidArgument = -7,
        "E_NOT_READY" NotReady = -8,
    }

    /// The role of one end of a connection.
    ClientType {
        #[default] "E_UNKNOWN" Unknown = 0,
        "E_TCPCLIENT" Client = 1,
        "E_TCPBROKER" Broker = 2,
        "E_TCPADMIN" Admin = 3,
    }

    /// The family of SDK that one end of a connection behaves like.
    ClientLanguage {
        #[default] "E_UNKNOWN" Unknown = 0,
        "E_CPP" Cpp = 1,
        "E_JAVA" Java = 2,
    }

    /// The language of an [`Expression`]. An `Undefined` one matches everything, whatever its text.
    ExpressionVersion {
        #[default] "E_UNDEFINED" Undefined = 0,
        "E_VERSION_1" Version1 = 1,
    }

    /// What a queue's ACKs wait for. Only a client with the RECEIPT extension is told.
    DurabilityLevel {
        #[default] "none" None = 0,
        "memory" Memory = 1,
        "disk" Disk = 2,
        "quorum" Quorum = 3,
    }

    /// The kinds of [`Start`](crate::Start), with the FEED extension.
    FeedStart {
        #[default] "live" Live = 0,
        "oldest" Oldest = 1,
        "sequence" Sequence = 2,
        "time" Time = 3,
        "after" After = 4,
        "lastValues" LastValues = 5,
    }

    /// The kinds of [`Until`](crate::Until), likewise.
    FeedUntil {
        #[default] "never" Never = 0,
        "now" Now = 1,
        "sequence" Sequence = 2,
        "time" Time = 3,
    }
}

sequences! {
    /// A request or response with nothing to say.
    Empty {}

    /// The outcome of a negotiation, or the failure of a request.
    Status {
        0 "category" category: StatusCategory,
        1 "code" code: i32,
        2 "message" message: String,
    }

    /// Who one end of a connection is, and what it can do.
    ClientIdentity {
        0 "protocolVersion" protocol_version: i32,
        1 "sdkVersion" sdk_version: i32 = DEVELOPMENT_VERSION,
        2 "clientType" client_type: ClientType,
        3 "processName" process_name: String,
        4 "pid" pid: i32,
        5 "sessionId" session_id: i32 = 1,
        6 "hostName" host_name: String,
        7 "features" features: String,
        8 "clusterName" cluster_name: String,
        9 "clusterNodeId" cluster_node_id: i32 = -1,
        10 "sdkLanguage" sdk_language: ClientLanguage = ClientLanguage::Cpp,
        11 "guidInfo" guid_info: GuidInfo,
        12 "userAgent" user_agent: String,
    }

    /// A client's GUID generator. With an empty `client_id` it sends correlation ids, and the broker makes the GUIDs.
    GuidInfo {
        0 "clientId" client_id: String,
        1 "nanoSecondsFromEpoch" nanoseconds_from_epoch: i64,
    }

    /// The broker's answer to a [`ClientIdentity`].
    BrokerResponse {
        0 "result" result: Status,
        1 "protocolVersion" protocol_version: i32,
        2 "brokerVersion" broker_version: i32,
        3 "isDeprecatedSdk" is_deprecated_sdk: bool,
        4 "brokerIdentity" broker_identity: ClientIdentity,
        5 "heartbeatIntervalMs" heartbeat_interval_ms: i32 = 3000,
        6 "maxMissedHeartbeats" max_missed_heartbeats: i32 = 10,
    }

    /// Credentials, sent before the identity or to renew them.
    AuthenticationRequest {
        0 "mechanism" mechanism: String,
        1 "data" data: Option<Blob>,
    }

    /// The answer to an [`AuthenticationRequest`].
    AuthenticationResponse {
        0 "status" status: Status,
        1 "lifetimeMs" lifetime_ms: Option<u64>,
    }

    /// Attaches to a queue.
    OpenQueue {
        0 "handleParameters" handle_parameters: QueueHandleParameters,
    }

    /// The answer to an [`OpenQueue`].
    OpenQueueResponse {
        0 "originalRequest" original_request: OpenQueue,
        1 "routingConfiguration" routing_configuration: RoutingConfiguration,
        2 "deduplicationTimeMs" deduplication_time_ms: i32 = 300_000,
        30 "durability" durability: Option<DurabilityLevel>,
        29 "progress" progress: Option<Progress>,
        28 "feed" feed: Option<FeedOpened>,
        27 "backlog" backlog: Option<Backlog>,
    }

    /// What a consumer's app had yet to confirm at the open, with the FEED extension: the count of those messages, and the
    /// sequence of the newest or 0. `end` is the sequence of the queue's newest message, and `was_kept` tells whether an
    /// earlier open had asked for the queue to be kept.
    Backlog {
        0 "messages" messages: u64,
        1 "newest" newest: u64,
        2 "end" end: u64,
        3 "wasKept" was_kept: bool,
    }

    /// A [`FeedRequest`](crate::FeedRequest) as it travels.
    FeedParameters {
        0 "start" start: FeedStart,
        1 "startAt" start_at: u64,
        2 "startEpoch" start_epoch: u64,
        3 "until" until: FeedUntil,
        4 "untilAt" until_at: u64,
        5 "conflates" conflates: bool,
        6 "resumesAfter" resumes_after: Option<QueuePosition>,
        7 "newestConflated" newest_conflated: Option<QueuePosition>,
    }

    /// Where a reader of a feed has been put. `after` is absent if it has no position to resume from: the queue is not
    /// stored, or a snapshot comes first. `end` is the sequence of the queue's newest message, or 0.
    FeedOpened {
        0 "after" after: Option<QueuePosition>,
        1 "end" end: u64,
    }

    /// A [`Position`](crate::Position) as it travels.
    QueuePosition {
        0 "epoch" epoch: u64,
        1 "sequence" sequence: u64,
    }

    /// How far a named producer has come in one queue, with the RESUME extension. The producer chooses both numbers,
    /// and both are 0 until its first conditional post.
    Progress {
        0 "number" number: u64,
        1 "digest" digest: u64,
    }

    /// How a queue delivers.
    RoutingConfiguration {
        0 "flags" flags: u64,
    }

    /// Undoes an [`OpenQueue`].
    CloseQueue {
        0 "handleParameters" handle_parameters: QueueHandleParameters,
        1 "isFinal" is_final: bool,
    }

    /// A queue, the client's numbers for it, and the roles to take or give up.
    QueueHandleParameters {
        0 "uri" uri: String,
        1 "qId" queue_id: u32,
        2 "subIdInfo" sub_id_info: Option<SubQueueIdInfo>,
        3 "flags" flags: u64,
        4 "readCount" read_count: i32,
        5 "writeCount" write_count: i32,
        6 "adminCount" admin_count: i32,
        30 "producer" producer: Option<u64>,
        29 "feed" feed: Option<FeedParameters>,
    }

    /// A fanout app, and the client's number for it.
    SubQueueIdInfo {
        0 "subId" sub_id: u32,
        1 "appId" app_id: String = DEFAULT_APP_ID.into(),
    }

    /// Replaces all the subscriptions of one reader.
    ConfigureStream {
        0 "qId" queue_id: u32,
        1 "streamParameters" stream_parameters: StreamParameters,
    }

    /// The answer to a [`ConfigureStream`], which it must echo unchanged.
    ConfigureStreamResponse {
        0 "request" request: ConfigureStream,
    }

    /// The subscriptions of one app. None stops delivery.
    StreamParameters {
        0 "appId" app_id: String = DEFAULT_APP_ID.into(),
        1 "subscriptions" subscriptions: Vec<Subscription>,
    }

    /// A filter, and the id that PUSHes which match it carry.
    Subscription {
        0 "sId" id: u32,
        1 "expression" expression: Expression,
        2 "consumers" consumers: Vec<ConsumerInfo>,
    }

    /// A condition on a message's properties.
    Expression {
        0 "version" version: ExpressionVersion,
        1 "text" text: Text,
    }

    /// A window and a priority.
    ConsumerInfo {
        0 "maxUnconfirmedMessages" max_unconfirmed_messages: i64,
        1 "maxUnconfirmedBytes" max_unconfirmed_bytes: i64,
        2 "consumerPriority" consumer_priority: i32 = NO_PRIORITY,
        3 "consumerPriorityCount" consumer_priority_count: i32,
    }

    /// The older configure request: one subscription that matches everything, whose id is the sub id.
    ConfigureQueueStream {
        0 "qId" queue_id: u32,
        1 "streamParameters" stream_parameters: QueueStreamParameters,
    }

    /// The answer to a [`ConfigureQueueStream`], which it must echo unchanged.
    ConfigureQueueStreamResponse {
        0 "request" request: ConfigureQueueStream,
    }

    /// The window and priority of one app.
    QueueStreamParameters {
        0 "subIdInfo" sub_id_info: Option<SubQueueIdInfo>,
        1 "maxUnconfirmedMessages" max_unconfirmed_messages: i64,
        2 "maxUnconfirmedBytes" max_unconfirmed_bytes: i64,
        3 "consumerPriority" consumer_priority: i32 = NO_PRIORITY,
        4 "consumerPriorityCount" consumer_priority_count: i32,
    }

    /// A line of text from an admin session.
    AdminCommand {
        0 "command" command: String,
    }

    /// The answer to an [`AdminCommand`], errors included.
    AdminCommandResponse {
        0 "text" text: String,
    }
}

impl Copy for Progress {}

impl Status {
    /// The code of a refusal to start a feed at a message that is no longer kept, with the FEED extension.
    pub const NOT_KEPT: i32 = -101;
    /// The code of a refusal to start it at a position that this queue has never had.
    pub const UNKNOWN_POSITION: i32 = -102;

    /// A status with these fields.
    pub fn new(category: StatusCategory, code: i32, message: impl Into<String>) -> Self {
        Self { category, code, message: message.into() }
    }
}

impl QueueHandleParameters {
    /// The flag that is never valid.
    pub const ADMIN: u64 = 1;
    /// The flag of a reader.
    pub const READ: u64 = 2;
    /// The flag of a writer.
    pub const WRITE: u64 = 4;
    /// A flag without effect: each PUT says whether it wants an ACK.
    pub const ACK: u64 = 8;
    /// The flag of a reader that is its app's only one, with the EXCLUSIVE extension.
    pub const EXCLUSIVE: u64 = 1 << 32;
    /// The flag that has the queue kept however long it is empty and unused, with the RESUME extension.
    pub const KEEP: u64 = 1 << 33;
}

impl RoutingConfiguration {
    /// The flag of a queue that needs no confirms.
    pub const AT_MOST_ONCE: u64 = 1;
    /// The flag of a queue that serves only the highest priority.
    pub const DELIVER_CONSUMER_PRIORITY: u64 = 2;
    /// The flag of a queue that gives every message to each consumer served.
    pub const DELIVER_ALL: u64 = 4;
    /// The flag of a queue that has apps.
    pub const HAS_MULTIPLE_SUB_STREAMS: u64 = 8;

    /// A queue in priority mode.
    pub const PRIORITY: Self = Self { flags: Self::DELIVER_CONSUMER_PRIORITY };
    /// A queue in fanout mode.
    pub const FANOUT: Self = Self { flags: Self::DELIVER_CONSUMER_PRIORITY | Self::HAS_MULTIPLE_SUB_STREAMS };
    /// A queue in broadcast mode.
    pub const BROADCAST: Self =
        Self { flags: Self::AT_MOST_ONCE | Self::DELIVER_CONSUMER_PRIORITY | Self::DELIVER_ALL };
}
