//! Turns the messages of a peek into its answer. Each is shown whole, and an answer that a limit ends says so.

use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Map, Value as Json, json};
use tickspool_core::admin::{PEEK_BYTES_MAX, StoredMessage};
use tickspool_wire::{Format, Properties, Transcoder, Value, printable};

use super::render::{Output, table};

const PREVIEW_BYTES: usize = 60;

/// `next` is the sequence at which the partition stopped, if it did not find all that was asked for.
pub(super) fn answer(messages: &[StoredMessage], mut next: Option<u64>) -> Output {
    let (mut transcoder, mut expanded_bytes) = (Transcoder::new(), 0);
    let (mut rows, mut entries) = (Vec::new(), Vec::new());
    for message in messages {
        let arrival = humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_nanos(message.arrival_ns));
        let (sequence, guid, arrival) = (message.sequence, message.guid.to_string(), arrival.to_string());
        let mut entry = json!({ "sequence": sequence, "guid": guid, "arrival": arrival, "bytes": message.bytes });
        let mut shown = String::new();
        if let Some((format, data)) = &message.data {
            let expanded = expand(&mut transcoder, *format, data);
            expanded_bytes += expanded.as_ref().map_or(data.len(), |(properties, it)| properties.area_len() + it.len());
            // The partition counted compressed bytes. The first message always goes, or no peek could get past it.
            if expanded_bytes > PEEK_BYTES_MAX && !entries.is_empty() {
                next = Some(sequence);
                break;
            }
            match expanded {
                Ok((properties, payload)) => {
                    let named = |(name, value)| (String::from_utf8_lossy(name).into_owned(), property(&value));
                    entry["properties"] = Map::from_iter(properties.into_iter().map(named)).into();
                    entry["payload"] = text_or_base64(payload);
                    shown = preview(payload);
                }
                Err(cause) => {
                    shown = format!("(unreadable: {cause})");
                    (entry["unreadable"], entry["data"]) = (cause.into(), base64(data));
                }
            }
        }
        rows.push([sequence.to_string(), guid, arrival, message.bytes.to_string(), shown]);
        entries.push(entry);
    }
    let heading = if messages.iter().any(|message| message.data.is_some()) { "PAYLOAD" } else { "" };
    let mut text = table(["SEQUENCE", "GUID", "ARRIVAL", "BYTES", heading], rows);
    if let Some((next, last)) = next.zip(entries.last_mut()) {
        last["continue_from"] = format!("@{next}").into();
        text += &format!("\n! one answer holds no more; ask for the rest with @{next} as the offset\n");
    }
    Output { text, json: entries.into() }
}

/// The start of a payload, as a table shows it.
pub fn preview(payload: &[u8]) -> String {
    if payload.len() <= PREVIEW_BYTES {
        return printable(payload);
    }
    let is_inside_character = |&end: &usize| payload[end] & 0xc0 == 0x80;
    let end = (PREVIEW_BYTES - 3..=PREVIEW_BYTES).rfind(|end| !is_inside_character(end)).unwrap_or(PREVIEW_BYTES);
    printable(&payload[..end]) + "…"
}

fn expand<'a>(
    transcoder: &'a mut Transcoder,
    format: Format,
    data: &'a [u8],
) -> Result<(Properties<'a>, &'a [u8]), String> {
    let (format, data) = transcoder.expand(format, data).map_err(|error| error.to_string())?;
    let properties = Properties::parse(data, format.style).map_err(|error| error.to_string())?;
    let payload = &data[properties.area_len()..];
    Ok((properties, payload))
}

fn property(value: &Value<'_>) -> Json {
    match value {
        Value::Bool(value) => json!(value),
        Value::String(bytes) => text_or_base64(bytes),
        Value::Binary(bytes) => base64(bytes),
        integer => json!(integer.as_i64()),
    }
}

/// JSON spends six bytes on a control character, which for the largest messages is more than an answer may hold.
fn text_or_base64(bytes: &[u8]) -> Json {
    let fits = bytes.len() <= PEEK_BYTES_MAX || bytes.iter().filter(|&&byte| byte < b' ').count() <= PEEK_BYTES_MAX;
    str::from_utf8(bytes).ok().filter(|_| fits).map_or_else(|| base64(bytes), |text| json!(text))
}

fn base64(bytes: &[u8]) -> Json {
    json!({ "base64": BASE64.encode(bytes) })
}
