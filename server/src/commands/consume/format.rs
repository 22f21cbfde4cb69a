//! How a message is printed.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Map, Value as Json, json};
use tickspool_client::{Message, Value};

#[derive(Debug, Clone, Copy, clap::Args)]
pub(super) struct Format {
    /// Print each message as a line of JSON, with its properties, in the form that `post --json` reads
    ///
    /// A property whose name is not UTF-8 goes into "base64_properties", under the base64 of its name.
    #[arg(long)]
    json: bool,

    /// Print payloads exactly, with no line feed after each
    #[arg(long, conflicts_with = "json")]
    raw: bool,
}

impl Format {
    pub(super) fn has_lines(self) -> bool {
        !self.raw
    }

    pub(super) fn print(self, message: &Message, mut append: impl FnMut(&[u8])) {
        if self.json {
            append(to_json(message).to_string().as_bytes());
        } else {
            append(message.payload());
        }
        if self.has_lines() {
            append(b"\n");
        }
    }
}

fn to_json(message: &Message) -> Json {
    let property = |(name, value)| {
        let value = match value {
            Value::Bool(value) => json!(value),
            Value::Char(number) => json!({ "char": number }),
            Value::Short(number) => json!({ "short": number }),
            Value::Int32(number) => json!({ "int32": number }),
            Value::Int64(number) => json!(number),
            Value::String(bytes) => text_or("string_base64", bytes),
            Value::Binary(bytes) => json!({ "base64": BASE64.encode(bytes) }),
        };
        (name, value)
    };
    // A key of JSON must be text, and two names that are not could become one.
    let (mut properties, mut base64_properties) = (Map::new(), Map::new());
    for (name, value) in message.properties().iter().map(property) {
        match str::from_utf8(name) {
            Ok(name) => properties.insert(name.into(), value),
            Err(_) => base64_properties.insert(BASE64.encode(name), value),
        };
    }
    let mut line = json!({
        "guid": message.guid().to_string(),
        // It has more digits than a reader that uses floats keeps.
        "epoch": message.position().map(|position| position.epoch.to_string()),
        "sequence": message.position().map(|position| position.sequence),
        "arrival": message.arrival().map(|time| humantime::format_rfc3339_nanos(time).to_string()),
        "attempts": message.failed_attempts(),
        "properties": properties,
        "payload": text_or("base64", message.payload()),
    });
    if !base64_properties.is_empty() {
        line["base64_properties"] = base64_properties.into();
    }
    line
}

fn text_or(key: &str, bytes: &[u8]) -> Json {
    str::from_utf8(bytes).map_or_else(|_| json!({ key: BASE64.encode(bytes) }), Json::from)
}
