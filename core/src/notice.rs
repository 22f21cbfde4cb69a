//! Events for the broker's log. A shard hands them on, and another thread logs them.

/// How much attention a notice needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Part of normal service, or the end of an alarm.
    Info,
    /// A client or a file is at fault, and service goes on.
    Warning,
    /// Someone should act.
    Alarm,
}

/// The kinds of event. The log shows each in capitals, such as `QUEUE_STUCK`, and operators alert on those names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[expect(missing_docs, reason = "the manual explains each")]
pub enum Code {
    AcceptFailed,
    AuthenticationFailed,
    BadFrame,
    BadPeerMessage,
    BroadcastLoss,
    CertificateExpiring,
    CertificateRefused,
    CertificateReloaded,
    CheckpointFailed,
    ClientDisconnected,
    ClientEvicted,
    ClientSentAway,
    ClientSilent,
    ClocksAgree,
    ClockSkew,
    ClusterFounded,
    ConfirmsIgnored,
    ConnectionRefused,
    DeadLetterRefused,
    DeduplicationFull,
    DeduplicationHighWatermark,
    DeduplicationNormal,
    DiskStalled,
    DivergedDataKept,
    DomainChangeHeldBack,
    DomainChanged,
    DomainFile,
    DomainFileDiffers,
    DomainQueueLimitFull,
    DomainQueueLimitHighWatermark,
    DomainQuotaFull,
    DomainQuotaHighWatermark,
    DomainQuotaNormal,
    DomainRemoved,
    FanoutUnregisteredAppid,
    Fatal,
    KeyMissing,
    Leading,
    LeadLost,
    LimitReached,
    LogDropped,
    LogOverflow,
    Membership,
    MemberDamaged,
    MemberDown,
    MemberRebuilding,
    MemberRebuilt,
    MessagesExpired,
    MessageTooLarge,
    NotifyFailed,
    NoAdmin,
    NoLeader,
    NoMetrics,
    OldCopy,
    PeerLost,
    PeerUnreachable,
    PoisonPill,
    PoorSetup,
    ProtocolError,
    PutRefused,
    QueueCollected,
    QueuePurged,
    QueueQuotaFull,
    QueueQuotaHighWatermark,
    QueueQuotaNormal,
    QueueStuck,
    QueueUnstuck,
    ReplicasDiverged,
    ReplicaEmptied,
    ReplicaFull,
    RetentionCut,
    RolledBack,
    SignalIgnored,
    SnapshotAbandoned,
    SnapshotProgress,
    SnapshotSent,
    Started,
    Stopping,
    StorageFreed,
    StorageFull,
    TlsHandshakeFailed,
    TornTail,
    UserChanged,
    UserFileDiffers,
}

/// One line for the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    /// How much attention it needs.
    pub severity: Severity,
    /// What kind of event it is.
    pub code: Code,
    /// What happened. Text from clients is quoted and escaped.
    pub text: String,
}

impl Notice {
    /// A notice of [`Severity::Info`].
    pub fn info(code: Code, text: String) -> Self {
        Self { severity: Severity::Info, code, text }
    }

    /// A notice of [`Severity::Warning`].
    pub fn warning(code: Code, text: String) -> Self {
        Self { severity: Severity::Warning, code, text }
    }

    /// A notice of [`Severity::Alarm`].
    pub fn alarm(code: Code, text: String) -> Self {
        Self { severity: Severity::Alarm, code, text }
    }
}
