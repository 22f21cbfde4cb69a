//! A message's key: the value of the property that its domain names.

use std::ops::Deref;

use tickspool_wire::{Properties, Value};
use xxhash_rust::xxh3::xxh3_64;

/// The longest key.
pub const KEY_BYTES_MAX: usize = 256;

/// No text begins with this byte, so the number 5 and the text "5" are different keys.
const NOT_TEXT: u8 = 0xff;

/// A key as bytes. Numbers that are equal have the same bytes, whatever their types.
#[derive(Clone, Copy, Debug)]
pub enum Key<'a> {
    /// A string or binary property.
    Text(&'a [u8]),
    /// Any other, behind a byte that says so.
    Number([u8; 10]),
}

impl<'a> Key<'a> {
    /// The key of a message with these properties, in a domain whose key is the property `name`.
    #[inline]
    pub fn of(properties: &Properties<'a>, name: &str) -> Option<Self> {
        properties.get(name).map(Self::from)
    }

    /// A hash that is the same on every node and in every release, since stored state depends on it.
    #[inline]
    pub fn stable_hash(&self) -> u64 {
        xxh3_64(self)
    }

    fn number(digits: i64, scale: u8) -> Self {
        let mut bytes = [NOT_TEXT; 10];
        bytes[1] = scale;
        bytes[2..].copy_from_slice(&digits.to_le_bytes());
        Self::Number(bytes)
    }
}

impl<'a> From<Value<'a>> for Key<'a> {
    #[inline]
    fn from(value: Value<'a>) -> Self {
        match value {
            Value::String(bytes) | Value::Binary(bytes) => Self::Text(bytes),
            Value::Bool(value) => Self::number(value.into(), u8::MAX),
            Value::Char(value) => Self::number(value.into(), 0),
            Value::Short(value) => Self::number(value.into(), 0),
            Value::Int32(value) => Self::number(value.into(), 0),
            Value::Int64(value) => Self::number(value, 0),
        }
    }
}

impl Deref for Key<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Text(bytes) => bytes,
            Self::Number(bytes) => bytes,
        }
    }
}
