//! A line of `post --json`, in the form that `consume --json` and `inspect --dump --json` write.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::value::RawValue;
use tickspool_wire::{parse_decimal, printable};

use crate::commands::property::Property;

/// The keys with which other commands describe a stored message. They are ignored, since a new message gets its own.
const IGNORED_KEYS: [&str; 12] = [
    "guid",
    "epoch",
    "sequence",
    "arrival",
    "attempts",
    "queue",
    "bytes",
    "compression",
    "pending",
    "snapshot",
    "conflated",
    "left",
];

/// What `consume --json` may print between the messages of a feed.
const FEED_EVENTS: [&str; 4] = ["snapshot-begin", "snapshot-end", "lost", "rewound"];

/// An object whose values are still text, since a number that has been through a double is no longer exact.
type Object<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Debug)]
pub(super) struct Record {
    pub(super) payload: Vec<u8>,
    pub(super) properties: Vec<Property>,
}

impl Record {
    /// `None` is the line of a feed's event, which holds no message.
    pub(super) fn parse(line: &[u8]) -> Result<Option<Self>, String> {
        let mut object: Object<'_> = serde_json::from_slice(line).map_err(|error| {
            format!("it is not one whole JSON object: {}", error.to_string().replace("at line 1 column", "at byte"))
        })?;
        let event = object.get("event").and_then(|name| string(name)?.ok());
        if event.is_some_and(|name| FEED_EVENTS.contains(&name.as_str())) && !object.contains_key("payload") {
            return Ok(None);
        }
        let payload =
            object.remove("payload").ok_or("it has no `payload`; without --json, the line itself is posted")?;
        let payload = match (string(payload), tagged(payload)) {
            (Some(text), _) => text?.into_bytes(),
            (_, Some((tag, value)))
                if tag == "base64"
                    && let Some(text) = string(value) =>
            {
                decode(&text?)?
            }
            _ => return Err(r#"`payload` must be a string or {"base64": "…"}"#.to_owned()),
        };
        let named = |(name, value): (String, _)| {
            property(&name, value).map_err(|cause| format!("in the property \"{}\", {cause}", printable(&name)))
        };
        let properties = object.remove("properties").map_or("null", RawValue::get);
        let properties: Option<Object<'_>> =
            serde_json::from_str(properties).map_err(|_| "`properties` must be an object")?;
        let properties = properties.into_iter().flatten().map(named).collect::<Result<_, _>>()?;
        match object.keys().find(|key| !IGNORED_KEYS.contains(&key.as_str())) {
            Some(key) => Err(format!("the key \"{}\" is neither `payload` nor `properties`", printable(key))),
            None => Ok(Some(Self { payload, properties })),
        }
    }
}

fn property(name: &str, value: &RawValue) -> Result<Property, String> {
    const FORMS: &str = r#"give a boolean, a number, a string, {"int32": 7} or {"base64": "…"}"#;
    let (type_name, bytes) = match (value.get(), string(value), tagged(value)) {
        (text @ ("true" | "false"), ..) => ("bool", text.into()),
        (_, Some(text), _) => ("string", text?.into()),
        (text, ..) if is_number(text) => match whole(text).filter(|_| !has_fixed_places(text)) {
            Some(digits) => ("int64", digits),
            None => ("decimal", text.into()),
        },
        (.., Some((tag, value))) => {
            let (type_name, bytes) = match (tag.as_str(), string(value).transpose()?) {
                (width @ ("char" | "short" | "int32" | "int64"), None) if is_number(value.get()) => {
                    (width, whole(value.get()).ok_or("the number must be a 64-bit integer")?)
                }
                ("decimal", text) => ("decimal", text.map_or_else(|| value.get().into(), String::into_bytes)),
                ("base64", Some(text)) => ("binary", decode(&text)?),
                ("string_base64", Some(text)) => ("string", decode(&text)?),
                _ => return Err(FORMS.to_owned()),
            };
            return Property::new(name, type_name, bytes);
        }
        _ => return Err(FORMS.to_owned()),
    };
    Property::new(name, type_name, bytes)
}

fn is_number(json: &str) -> bool {
    json.starts_with(|first: char| first == '-' || first.is_ascii_digit())
}

/// The digits of a number that is a 64-bit integer. Tools that hold every number as a double write `300.0` or `3e2`.
fn whole(number: &str) -> Option<Vec<u8>> {
    let decimal = parse_decimal(number.as_bytes())?.normalize();
    let whole = i64::try_from(decimal.mantissa()).ok().filter(|_| decimal.scale() == 0)?;
    Some(whole.to_string().into())
}

/// No double prints as `100.00` by itself, so such a number is a price, like the `100.01` before it.
fn has_fixed_places(number: &str) -> bool {
    number.split_once('.').is_some_and(|(_, places)| places.len() > 1 && !places.contains(['e', 'E']))
}

/// The text of a value that is a string.
fn string(value: &RawValue) -> Option<Result<String, String>> {
    let parse =
        || serde_json::from_str(value.get()).map_err(|_| "a string has half of a \\u surrogate pair".to_owned());
    value.get().starts_with('"').then(parse)
}

/// The key and value of an object that has only one.
fn tagged(value: &RawValue) -> Option<(String, &RawValue)> {
    let mut object: Object<'_> = value.get().starts_with('{').then(|| serde_json::from_str(value.get()).ok())??;
    object.pop_first().filter(|_| object.is_empty())
}

fn decode(text: &str) -> Result<Vec<u8>, String> {
    BASE64.decode(text).map_err(|error| format!("the base64 is faulty: {error}"))
}
