//! A line of `post --json`, in the form that `consume --json` and `inspect --dump --json` write.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Map, Number, Value as Json};
use tickspool_wire::printable;

use super::property::Property;

/// The keys with which other commands describe a stored message. They are ignored, since a new message gets its own.
const IGNORED_KEYS: [&str; 9] =
    ["guid", "epoch", "sequence", "arrival", "attempts", "queue", "bytes", "compression", "pending"];

#[derive(Debug)]
pub(super) struct Record {
    pub(super) payload: Vec<u8>,
    pub(super) properties: Vec<Property>,
}

impl Record {
    pub(super) fn parse(line: &[u8]) -> Result<Self, String> {
        let mut object: Map<String, Json> = serde_json::from_slice(line).map_err(|error| {
            format!("it is not one whole JSON object: {}", error.to_string().replace("at line 1 column", "at byte"))
        })?;
        let payload =
            object.remove("payload").ok_or("it has no `payload`; without --json, the line itself is posted")?;
        let payload = match &payload {
            Json::String(text) => text.clone().into_bytes(),
            other => match tagged(other) {
                Some(("base64", Json::String(text))) => decode(text)?,
                _ => return Err(r#"`payload` must be a string or {"base64": "…"}"#.to_owned()),
            },
        };
        let named = |(name, value): (&String, _)| {
            property(name, value).map_err(|cause| format!("in the property \"{}\", {cause}", printable(name)))
        };
        let properties = match object.remove("properties") {
            None | Some(Json::Null) => Vec::new(),
            Some(Json::Object(properties)) => properties.iter().map(named).collect::<Result<_, _>>()?,
            Some(_) => return Err("`properties` must be an object".to_owned()),
        };
        match object.keys().find(|key| !IGNORED_KEYS.contains(&key.as_str())) {
            Some(key) => Err(format!("the key \"{}\" is neither `payload` nor `properties`", printable(key))),
            None => Ok(Self { payload, properties }),
        }
    }
}

fn property(name: &str, value: &Json) -> Result<Property, String> {
    let (type_name, bytes) = match (value, tagged(value)) {
        (Json::Bool(_), _) => ("bool", value.to_string().into()),
        (Json::Number(number), _) => ("int64", integer(number)?),
        (Json::String(text), _) => ("string", text.clone().into()),
        (_, Some((width @ ("char" | "short" | "int32" | "int64"), Json::Number(number)))) => (width, integer(number)?),
        (_, Some(("base64", Json::String(text)))) => ("binary", decode(text)?),
        (_, Some(("string_base64", Json::String(text)))) => ("string", decode(text)?),
        _ => return Err(r#"give a boolean, an integer, a string, {"int32": 7} or {"base64": "…"}"#.to_owned()),
    };
    Property::new(name, type_name, bytes)
}

/// The digits of a whole number. Tools that hold every number as a double write `300.0`, which is exact below 2^53.
fn integer(number: &Number) -> Result<Vec<u8>, String> {
    let exact = || number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 2f64.powi(53)).map(|it| it as i64);
    let whole = number.as_i64().or_else(exact).ok_or("a number must be a 64-bit integer; scale it, or quote it")?;
    Ok(whole.to_string().into())
}

/// The key and value of an object that has only one.
fn tagged(value: &Json) -> Option<(&str, &Json)> {
    value.as_object().filter(|object| object.len() == 1)?.iter().next().map(|(key, value)| (key.as_str(), value))
}

fn decode(text: &str) -> Result<Vec<u8>, String> {
    BASE64.decode(text).map_err(|error| format!("the base64 is faulty: {error}"))
}
