//! Domain files, built a setting at a time.

use std::fmt;

use serde_json::{Value, json};

/// A domain file. It starts as durable, with roomy quotas and nothing optional.
#[derive(Clone, Debug)]
pub struct Domain {
    parameters: Value,
}

impl Domain {
    /// Each message goes to one consumer.
    pub fn priority() -> Self {
        let limits = json!({ "messages": 1u64 << 32, "bytes": 1u64 << 40 });
        let parameters = json!({
            "mode": { "priority": {} },
            "storage": { "config": { "fileBacked": {} }, "domainLimits": limits, "queueLimits": limits },
            "consistency": { "strong": {} },
            "messageTtl": 3600,
        });
        Self { parameters }
    }

    /// Each message goes to each of `apps`.
    pub fn fanout(apps: &[&str]) -> Self {
        Self::priority().set("mode", json!({ "fanout": { "appIDs": apps } }))
    }

    /// Each message goes to whoever is listening.
    pub fn broadcast() -> Self {
        Self::priority().set("mode", json!({ "broadcast": {} })).in_memory().eventual()
    }

    /// Sets a parameter. A nested one is named with dots, as in `storage.queueLimits.bytes`.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        *key.split('.').fold(&mut self.parameters, |object, key| &mut object[key]) = value.into();
        self
    }

    /// Keeps messages out of the journal.
    pub fn in_memory(self) -> Self {
        self.set("storage.config", json!({ "inMemory": {} }))
    }

    /// Asks for eventual consistency, which is the durability level `disk`.
    pub fn eventual(self) -> Self {
        self.set("consistency", json!({ "eventual": {} }))
    }

    /// Limits the messages in each queue.
    pub fn queue_messages(self, limit: u64) -> Self {
        self.set("storage.queueLimits.messages", limit)
    }

    /// Limits the bytes in each queue.
    pub fn queue_bytes(self, limit: u64) -> Self {
        self.set("storage.queueLimits.bytes", limit)
    }

    /// Sets the app subscriptions, each an app and an expression.
    pub fn subscriptions(self, entries: &[(&str, &str)]) -> Self {
        let entry = |(app, text): &_| json!({ "appId": app, "expression": { "version": "E_VERSION_1", "text": text } });
        self.set("subscriptions", Value::from_iter(entries.iter().map(entry)))
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", json!({ "definition": { "location": "local", "parameters": self.parameters } }))
    }
}
