//! The domains of a broker that was given no domain files.

use tickspool_wire::control::DEFAULT_APP_ID;

use super::{App, Durability, Limits, Mode, Retention, Settings};

/// Their names.
pub const BUILT_IN_DOMAINS: [&str; 4] = ["local.priority", "local.fanout", "local.broadcast", "local.feed"];

/// So roomy that the journal's budget is the limit that a user meets.
const LIMITS: Limits = Limits { messages: 1 << 32, bytes: 1 << 40, messages_watermark: 0.8, bytes_watermark: 0.8 };

/// The settings of the built-in domain `name`, if there is one.
pub fn built_in_domain(name: &str) -> Option<Settings> {
    let (mode, apps, durability): (_, &[&str], _) = match name {
        "local.priority" => (Mode::Priority, &[DEFAULT_APP_ID], Some(Durability::Quorum)),
        "local.fanout" => (Mode::Fanout, &["a", "b", "c"], Some(Durability::Quorum)),
        "local.broadcast" => (Mode::Broadcast, &[DEFAULT_APP_ID], None),
        "local.feed" => (Mode::Broadcast, &[DEFAULT_APP_ID], Some(Durability::Quorum)),
        _ => return None,
    };
    let is_feed = name == "local.feed";
    Some(Settings {
        mode,
        apps: apps.iter().map(|&name| App { name: name.to_owned(), subscriptions: Vec::new() }).collect(),
        durability,
        queue_limits: LIMITS,
        domain_limits: LIMITS,
        ttl_seconds: 0,
        attempts_max: 0,
        deduplication_ms: 300_000,
        producers_max: 0,
        consumers_max: 0,
        queues_max: 0,
        idle_seconds_max: 0,
        confirm_timeout_ms: 0,
        redelivery_delay_ms: super::default_redelivery_delay_ms(),
        dead_letter_queue: None,
        expose_sequence: false,
        retention: is_feed.then(Retention::default),
        key: is_feed.then(|| "sym".to_owned()),
        keeps_last_values: is_feed,
        orders_by_key: false,
    })
}
