//! The properties that a dead letter gains, which say where it comes from and why.

use tickspool_wire::{Format, Guid, Properties, PropertyStyle, Uri, Value, write_properties};

use crate::record::batch::Message;

/// Their names: the origin's URI, the app, the GUID and sequence there, the reason, and the failed attempts.
pub(crate) const LABELS: [&str; 6] = [
    "tickspool.origin",
    "tickspool.origin.app",
    "tickspool.origin.guid",
    "tickspool.origin.sequence",
    "tickspool.reason",
    "tickspool.attempts",
];

/// The queue and the app that a stored message names as its origin. Whoever posted it may have made them up.
pub fn origin_of(format: Format, data: &[u8]) -> Option<(Uri, &str)> {
    let (properties, [uri, app, ..]) = (Properties::parse(data, format.style).ok()?, LABELS);
    Some((Uri::parse(properties.get(uri)?.as_str()?).ok()?, properties.get(app)?.as_str()?))
}

/// The GUID that a dead letter had at its origin.
pub(crate) fn original_guid(letter: &Message<'_>) -> Option<Guid> {
    let [_, _, label, ..] = LABELS;
    let guid = u128::from_str_radix(letter.properties().get(label).and_then(Value::as_str)?, 16).ok()?;
    Some(Guid(guid.to_be_bytes())).filter(|guid| !guid.is_zero())
}

/// A dead letter's format and data without its labels. A compressed payload stays compressed.
pub(crate) fn strip(letter: &Message<'_>) -> Option<(Format, Vec<u8>)> {
    let (properties, mut data) = (letter.properties(), Vec::with_capacity(letter.data.len()));
    let own = properties.iter().filter(|(name, _)| LABELS.iter().all(|label| label.as_bytes() != *name));
    let style = write_properties(&mut data, PropertyStyle::New, own).ok()?;
    data.extend_from_slice(&letter.data[properties.area_len()..]);
    (!data.is_empty()).then_some((Format { style, ..letter.format }, data))
}
