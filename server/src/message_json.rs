//! A message as a line of JSON, in the form that `post --json` reads.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value as Json, json};
use tickspool_client::{Properties, Value};

use crate::exact_json::ExactJson;

/// Adds a message's properties and payload to an object that says where it is.
pub(crate) fn with_contents(line: Json, all_properties: Properties<'_>, payload: &[u8]) -> ExactJson {
    let property = |(name, value)| {
        let value = match value {
            Value::Bool(value) => json!(value),
            Value::Char(number) => json!({ "char": number }),
            Value::Short(number) => json!({ "short": number }),
            Value::Int32(number) => json!({ "int32": number }),
            Value::Int64(number) => json!(number),
            Value::String(bytes) => text_or("string_base64", bytes),
            Value::Binary(bytes) => json!({ "base64": BASE64.encode(bytes) }),
            Value::Decimal(number) => return (name, ExactJson::decimal(number)),
        };
        (name, ExactJson::Plain(value))
    };
    // A key of JSON must be text, and two names that are not could become one.
    let (mut properties, mut base64_properties) = (BTreeMap::new(), BTreeMap::new());
    for (name, value) in all_properties.iter().map(property) {
        match str::from_utf8(name) {
            Ok(name) => properties.insert(name.into(), value),
            Err(_) => base64_properties.insert(BASE64.encode(name), value),
        };
    }
    let contents =
        [("properties", ExactJson::Object(properties)), ("payload", ExactJson::Plain(text_or("base64", payload)))];
    let rare = (!base64_properties.is_empty()).then_some(("base64_properties", ExactJson::Object(base64_properties)));
    ExactJson::extend(line, contents.into_iter().chain(rare))
}

fn text_or(key: &str, bytes: &[u8]) -> Json {
    str::from_utf8(bytes).map_or_else(|_| json!({ key: BASE64.encode(bytes) }), Json::from)
}
