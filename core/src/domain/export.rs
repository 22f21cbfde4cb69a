//! Writes settings back as a domain file.

use serde_json::{Value as Json, json};

use super::file::{DOMAIN_FILE_BYTES_MAX, DomainFile};
use super::{Durability, Limits, Mode, Settings};

impl DomainFile {
    /// The text of a file that parses to this one. It is indented, unless that would make it too large.
    pub fn export(&self) -> String {
        let json = match self {
            Self::Definition(settings) => json!({ "definition": { "parameters": parameters(settings) } }),
            Self::Redirect(target) => json!({ "redirect": target }),
        };
        Some(format!("{json:#}\n"))
            .filter(|text| text.len() <= DOMAIN_FILE_BYTES_MAX)
            .unwrap_or_else(|| json.to_string())
    }
}

/// The `parameters` of a domain file, with every default filled in.
pub(super) fn parameters(settings: &Settings) -> Json {
    let Settings {
        mode,
        apps,
        durability,
        queue_limits,
        domain_limits,
        ttl_seconds,
        attempts_max,
        deduplication_ms,
        producers_max,
        consumers_max,
        queues_max,
        idle_seconds_max,
        confirm_timeout_ms,
        redelivery_delay_ms,
        dead_letter_queue,
        expose_sequence,
        retention,
        key,
        keeps_last_values,
        orders_by_key,
    } = settings;
    let subscriptions = apps.iter().flat_map(|app| {
        let id = if *mode == Mode::Fanout { app.name.as_str() } else { "" };
        app.subscriptions
            .iter()
            .map(move |it| json!({ "appId": id, "expression": { "version": "E_VERSION_1", "text": it.text() } }))
    });
    without_nulls(json!({
        "mode": match mode {
            Mode::Priority => json!({ "priority": {} }),
            Mode::Fanout => json!({ "fanout": { "appIDs": Vec::from_iter(apps.iter().map(|app| &app.name)) } }),
            Mode::Broadcast => json!({ "broadcast": {} }),
        },
        "storage": {
            "config": { if durability.is_some() { "fileBacked" } else { "inMemory" }: {} },
            "queueLimits": limits(queue_limits),
            "domainLimits": limits(domain_limits),
        },
        "consistency": { if *durability == Some(Durability::Quorum) { "strong" } else { "eventual" }: {} },
        "durability": durability,
        "messageTtl": ttl_seconds,
        "maxDeliveryAttempts": attempts_max,
        "deduplicationTimeMs": deduplication_ms,
        "maxProducers": producers_max,
        "maxConsumers": consumers_max,
        "maxQueues": queues_max,
        "maxIdleTime": idle_seconds_max,
        "confirmTimeoutMs": confirm_timeout_ms,
        "redeliveryDelayMs": redelivery_delay_ms,
        "deadLetterQueue": dead_letter_queue,
        "exposeSequence": expose_sequence,
        "retention": retention.map(|it| without_nulls(json!({ "seconds": it.seconds, "bytes": it.bytes }))),
        "key": key,
        "lastValue": keeps_last_values,
        "orderByKey": orders_by_key,
        "subscriptions": Vec::from_iter(subscriptions),
    }))
}

fn without_nulls(mut object: Json) -> Json {
    object.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
    object
}

fn limits(limits: &Limits) -> Json {
    json!({
        "messages": limits.messages,
        "bytes": limits.bytes,
        "messagesWatermarkRatio": limits.messages_watermark,
        "bytesWatermarkRatio": limits.bytes_watermark,
    })
}
