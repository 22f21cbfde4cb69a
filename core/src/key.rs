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
    Number([u8; 18]),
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

    fn number(digits: i128, scale: u8) -> Self {
        let mut bytes = [NOT_TEXT; 18];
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
            Value::Int64(value) => Self::number(value.into(), 0),
            Value::Decimal(value) => {
                let shortest = value.normalize();
                Self::number(shortest.mantissa(), shortest.scale() as u8)
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_numbers_have_one_key_and_no_other_value_has_it() {
        let decimal = |text: &str| Value::Decimal(text.parse().unwrap());
        let classes = [
            vec![Value::Char(100), Value::Short(100), Value::Int32(100), Value::Int64(100), decimal("100.00")],
            vec![Value::Int64(0), decimal("0.000"), decimal("-0.0")],
            vec![Value::Int64(1), decimal("1")],
            vec![decimal("99.5"), decimal("99.50")],
            vec![decimal("-99.5")],
            vec![decimal("9.95")],
            vec![decimal("18446744073709551617")],
            vec![Value::Bool(true)],
            vec![Value::String(b"99.5")],
        ];
        let keys =
            classes.iter().enumerate().flat_map(|(class, all)| all.iter().map(move |&it| (class, Key::from(it))));
        for (class, key) in keys.clone() {
            keys.clone().for_each(|(other_class, other)| assert_eq!(*key == *other, class == other_class, "{key:?}"));
        }
    }
}
