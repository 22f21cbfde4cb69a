//! The domain that takes another's dead letters when that names no `deadLetterQueue`. It needs no file.

use tickspool_wire::control::DEFAULT_APP_ID;

use super::{App, Durability, Mode, Settings};

const SUFFIX: &str = ".dead-letters";

/// A tier must stay at the end of a name, so the suffix goes before it.
fn split_tier(domain: &str) -> (&str, &str) {
    domain.split_at(domain.find(".~").unwrap_or(domain.len()))
}

/// The name of the domain that takes the dead letters of `domain`.
pub fn dead_letter_domain(domain: &str) -> String {
    let (name, tier) = split_tier(domain);
    format!("{name}{SUFFIX}{tier}")
}

/// The domain whose dead letters `domain` takes, if it has such a name.
pub fn dead_letter_origin(domain: &str) -> Option<String> {
    let (name, tier) = split_tier(domain);
    name.strip_suffix(SUFFIX).filter(|origin| !origin.is_empty()).map(|origin| format!("{origin}{tier}"))
}

impl Settings {
    /// The settings of the domain that takes this one's dead letters. It has a quota of the same size, and gives up on
    /// nothing: a dead letter neither expires nor becomes one again.
    pub fn for_dead_letters(&self) -> Self {
        Self {
            mode: Mode::Priority,
            apps: vec![App { name: DEFAULT_APP_ID.to_owned(), subscriptions: Vec::new() }],
            durability: Some(Durability::Quorum),
            queue_limits: self.queue_limits,
            domain_limits: self.domain_limits,
            ttl_seconds: 0,
            attempts_max: 0,
            deduplication_ms: self.deduplication_ms,
            producers_max: 0,
            consumers_max: 0,
            queues_max: 0,
            idle_seconds_max: 0,
            confirm_timeout_ms: 0,
            redelivery_delay_ms: self.redelivery_delay_ms,
            dead_letter_queue: None,
            expose_sequence: false,
            retention: None,
            key: None,
            keeps_last_values: false,
            orders_by_key: false,
        }
    }
}
