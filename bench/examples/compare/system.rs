//! Everything that can be measured, and what to call it.

use tickspool_bench::Durability;

use crate::drivers::Protocol;
use crate::rival;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum System {
    Tickspool {
        level: Durability,
        polls: bool,
    },
    TwoShards(Durability, Placement),
    /// A consumer that takes one message a call from a backlog, at most once.
    AtMostOnce,
    Redis,
    SyncedRedis,
    SyncedRedisInTransactions,
    JetStream,
    SyncedJetStream,
    CoreNats,
    StandIn(Protocol),
    Relay,
    SyncedWrite,
    SequentialWrite,
}

/// Where the clients are. The queue's shard has the server's core, and the other shares the generator's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Placement {
    Together,
    BothAway,
    ProducerAway,
    /// The queue's shard also carries another, at 50,000 a second.
    ProducerAwayBesideLoad,
}

impl Placement {
    fn label(self) -> &'static str {
        match self {
            Self::Together => "same shard",
            Self::BothAway => "both clients away",
            Self::ProducerAway => "producer away",
            Self::ProducerAwayBesideLoad => "producer away, busy shard",
        }
    }
}

impl System {
    pub(crate) fn label(self) -> String {
        match self {
            Self::Tickspool { level, polls } => {
                return format!("Tickspool, {}{}", level.name(), if polls { ", --poll" } else { "" });
            }
            Self::TwoShards(level, placement) => return format!("Tickspool, {}, {}", level.name(), placement.label()),
            Self::AtMostOnce => "Tickspool, at most once",
            Self::Redis => "Redis, no persistence",
            Self::SyncedRedis => "Redis, synced",
            Self::SyncedRedisInTransactions => "Redis, synced, MULTI",
            Self::JetStream => "JetStream, not synced",
            Self::SyncedJetStream => "JetStream, synced",
            Self::CoreNats => "core NATS",
            Self::StandIn(Protocol::Redis) => "the Redis driver",
            Self::StandIn(Protocol::JetStream) => "the JetStream driver",
            Self::StandIn(Protocol::CoreNats) => "the core NATS driver",
            Self::Relay => "bare TCP relay",
            Self::SyncedWrite => "synced 4 KiB write",
            Self::SequentialWrite => "synced sequential writes",
        }
        .into()
    }

    /// The rival's program that it needs.
    pub(crate) fn rival(self) -> Option<&'static str> {
        match self {
            Self::Redis | Self::SyncedRedis | Self::SyncedRedisInTransactions => Some(rival::REDIS),
            Self::JetStream | Self::SyncedJetStream | Self::CoreNats => Some(rival::NATS),
            _ => None,
        }
    }

    pub(crate) fn is_floor(self) -> bool {
        matches!(self, Self::Relay | Self::SyncedWrite | Self::SequentialWrite)
    }
}
