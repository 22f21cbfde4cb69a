//! JSON in which a decimal keeps every digit. A `serde_json::Value` would hold it as a double.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use serde_json::Value as Json;
use serde_json::value::RawValue;
use tickspool_wire::{Decimal, DecimalText};

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub(crate) enum ExactJson {
    Plain(Json),
    Number(Box<RawValue>),
    Object(BTreeMap<String, ExactJson>),
}

impl ExactJson {
    pub(crate) fn decimal(decimal: Decimal) -> Self {
        let text = DecimalText::new(decimal).as_str().to_owned();
        Self::Number(RawValue::from_string(text).expect("a decimal's text is a JSON number"))
    }

    /// The members of `object`, and some more.
    pub(crate) fn extend(object: Json, more: impl IntoIterator<Item = (&'static str, Self)>) -> Self {
        let Json::Object(members) = object else { unreachable!("only an object has members") };
        let members = members.into_iter().map(|(key, value)| (key, Self::Plain(value)));
        Self::Object(members.chain(more.into_iter().map(|(key, value)| (key.to_owned(), value))).collect())
    }
}

impl From<Json> for ExactJson {
    fn from(json: Json) -> Self {
        Self::Plain(json)
    }
}

impl fmt::Display for ExactJson {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}
