//! Turns the messages of a peek into its answer. Each is shown whole, or in parts if it alone is too large, and an
//! answer that a limit ends says where to go on.

use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Map, Value as Json, json};
use tickspool_wire::admin::{MessagePage, StoredData, StoredMessage};
use tickspool_wire::{Format, Properties, Transcoder, Value, printable};

use super::output::{Output, table};

const PREVIEW_BYTES: usize = 60;
/// The most JSON in one answer that has contents. The partition counted stored bytes, which expansion and escapes can
/// multiply.
const JSON_BYTES_MAX: usize = 6 << 20;
/// A message with more JSON than one answer holds goes in parts of this size, before base64.
const PART_BYTES: usize = 4 << 20;
/// JSON spends six bytes on a control character, so text that has more of them than this goes as base64.
const CONTROL_CHARACTERS_MAX: usize = 1 << 20;

/// `received` names a message that is being sent in parts, and how many bytes of its JSON the asker has.
pub(super) fn answer(page: &MessagePage, received: Option<(u64, usize)>) -> Output {
    let (messages, mut next) = (&page.messages, page.next);
    let (mut transcoder, mut json_bytes) = (Transcoder::new(), 0);
    let (mut rows, mut entries, mut next_part) = (Vec::new(), Vec::new(), None);
    for message in messages {
        let (mut entry, row) = describe_message(message, &mut transcoder, with_plain_contents);
        let json = if message.data.is_some() { entry.to_string() } else { String::new() };
        json_bytes += json.len();
        if json_bytes > JSON_BYTES_MAX {
            if !entries.is_empty() {
                next = Some(message.sequence);
                break;
            }
            let start = received.filter(|it| it.0 == message.sequence).map_or(0, |it| it.1.min(json.len()));
            let end = json.len().min(start + PART_BYTES);
            let part =
                json!({ "offset": start, "total": json.len(), "base64": BASE64.encode(&json.as_bytes()[start..end]) });
            entry = json!({ "sequence": message.sequence, "part": part });
            next_part = (end < json.len()).then(|| format!("@{}+{end}", message.sequence));
        }
        rows.push(row);
        entries.push(entry);
    }
    let heading = if messages.iter().any(|message| message.data.is_some()) { "PAYLOAD" } else { "" };
    let mut text = table(["SEQUENCE", "GUID", "ARRIVAL", "BYTES", heading], rows);
    text.extend(
        next.map(|next| format!("\n! one answer holds no more; ask for the rest with @{next} as the offset\n")),
    );
    if let Some((offset, last)) = next_part.or(next.map(|next| format!("@{next}"))).zip(entries.last_mut()) {
        last["continue_from"] = offset.into();
    }
    Output { text, json: entries.into() }
}

/// One message as JSON, and as a row of the table. `with_contents` adds its properties and payload to the JSON.
pub fn describe_message<T: From<Json>>(
    message: &StoredMessage,
    transcoder: &mut Transcoder,
    with_contents: impl FnOnce(Json, Properties<'_>, &[u8]) -> T,
) -> (T, [String; 5]) {
    let arrival = humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_nanos(message.arrival_ns));
    let (sequence, guid, arrival) = (message.sequence, message.guid.to_string(), arrival.to_string());
    let mut entry = json!({ "sequence": sequence, "guid": guid, "arrival": arrival, "bytes": message.bytes });
    let (entry, shown) = match &message.data {
        None => (entry.into(), String::new()),
        Some((format, StoredData(data))) => match expand(transcoder, *format, data) {
            Ok((properties, payload)) => (with_contents(entry, properties, payload), preview(payload)),
            Err(cause) => {
                let shown = format!("(unreadable: {})", printable(&cause));
                (entry["unreadable"], entry["data"]) = (cause.into(), base64(data));
                (entry.into(), shown)
            }
        },
    };
    (entry, [sequence.to_string(), guid, arrival, message.bytes.to_string(), shown])
}

/// The start of a payload, as a table shows it.
fn preview(payload: &[u8]) -> String {
    if payload.len() <= PREVIEW_BYTES {
        return printable(payload);
    }
    let is_inside_character = |&end: &usize| payload[end] & 0xc0 == 0x80;
    let end = (PREVIEW_BYTES - 3..=PREVIEW_BYTES).rfind(|end| !is_inside_character(end)).unwrap_or(PREVIEW_BYTES);
    printable(&payload[..end]) + "…"
}

/// The properties and payload of stored data, or why it cannot be read.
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

/// Scripts that send `PEEK` expect every integer as a plain number, so this form does not keep an integer's width.
fn with_plain_contents(mut entry: Json, properties: Properties<'_>, payload: &[u8]) -> Json {
    let property = |(name, value)| {
        let value = match value {
            Value::Bool(value) => json!(value),
            Value::String(bytes) => text_or_base64(bytes),
            Value::Binary(bytes) => base64(bytes),
            Value::Decimal(decimal) => json!(decimal.to_string()),
            integer => json!(integer.as_i64()),
        };
        (String::from_utf8_lossy(name).into_owned(), value)
    };
    entry["properties"] = Map::from_iter(properties.into_iter().map(property)).into();
    entry["payload"] = text_or_base64(payload);
    entry
}

fn text_or_base64(bytes: &[u8]) -> Json {
    let fits = bytes.iter().filter(|&&byte| byte < b' ').count() <= CONTROL_CHARACTERS_MAX;
    str::from_utf8(bytes).ok().filter(|_| fits).map_or_else(|| base64(bytes), |text| json!(text))
}

fn base64(bytes: &[u8]) -> Json {
    json!({ "base64": BASE64.encode(bytes) })
}
