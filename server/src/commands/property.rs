//! A property to post, from `--property` or a line of JSON.

use std::str::FromStr;

use tickspool_client::Value;
use tickspool_wire::{DecimalText, parse_decimal, printable};

#[derive(Debug, Clone)]
pub(super) struct Property {
    name: String,
    bytes: Vec<u8>,
    kind: Kind,
}

#[derive(Debug, Clone, Copy)]
enum Kind {
    Scalar(Value<'static>),
    String,
    Binary,
}

impl Property {
    /// A boolean or a number is given as its text.
    pub(super) fn new(name: &str, type_name: &str, bytes: Vec<u8>) -> Result<Self, String> {
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            return Err("a property's name must start with a letter or digit".into());
        }
        let text = String::from_utf8_lossy(&bytes);
        let scalar = |value: Option<_>| {
            value.map(Kind::Scalar).ok_or_else(|| format!("\"{}\" is not of type {type_name}", printable(&bytes)))
        };
        let kind = match type_name {
            "bool" => scalar(text.parse().ok().map(Value::Bool))?,
            "char" => scalar(text.parse().ok().map(Value::Char))?,
            "short" => scalar(text.parse().ok().map(Value::Short))?,
            "int32" => scalar(text.parse().ok().map(Value::Int32))?,
            "int64" => scalar(text.parse().ok().map(Value::Int64))?,
            "decimal" => Kind::Scalar(Value::Decimal(parse_decimal(&bytes).ok_or_else(|| {
                format!("\"{}\" is not a decimal of up to 28 digits, such as 101.25", printable(&bytes))
            })?)),
            "string" => Kind::String,
            "binary" => Kind::Binary,
            _ => {
                let name = printable(type_name);
                return Err(format!("\"{name}\" is not bool, char, short, int32, int64, decimal, string or binary"));
            }
        };
        Ok(Self { name: name.into(), bytes, kind })
    }

    pub(super) fn as_pair(&self) -> (&str, Value<'_>) {
        let value = match self.kind {
            Kind::Scalar(value) => value,
            Kind::String => Value::String(&self.bytes),
            Kind::Binary => Value::Binary(&self.bytes),
        };
        (&self.name, value)
    }
}

impl FromStr for Property {
    type Err = String;

    fn from_str(argument: &str) -> Result<Self, String> {
        let (key, text) = argument.split_once('=').ok_or("write NAME=VALUE, such as qty=300")?;
        let (name, type_name) = key.rsplit_once(':').unwrap_or((key, inferred_type(text)));
        Self::new(name, type_name, text.into())
    }
}

/// Text is a number only if that number prints as the same text, so `007`, `+44` and `.5` stay strings.
fn inferred_type(text: &str) -> &'static str {
    match text {
        "true" | "false" => "bool",
        _ if text.parse::<i64>().is_ok_and(|number| number.to_string() == text) => "int64",
        _ if text.contains('.') && DecimalText::parse(text.as_bytes()).is_some() => "decimal",
        _ => "string",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_inferred_only_where_nothing_is_lost() {
        let cases = [
            ("a=-12", Value::Int64(-12)),
            ("a=true", Value::Bool(true)),
            ("a=-99.50", Value::Decimal("-99.5".parse().unwrap())),
            ("a:decimal=1e-3", Value::Decimal("0.001".parse().unwrap())),
            ("a:string=1.10", Value::String(b"1.10")),
            ("a=01.5", Value::String(b"01.5")),
            ("a=1.2.3", Value::String(b"1.2.3")),
            ("a=1e5", Value::String(b"1e5")),
            ("a=007", Value::String(b"007")),
            ("a=99999999999999999999", Value::String(b"99999999999999999999")),
            ("a=x=y:z", Value::String(b"x=y:z")),
            ("a=", Value::String(b"")),
            ("a:string=12", Value::String(b"12")),
            ("a:short=12", Value::Short(12)),
            ("a:binary=12", Value::Binary(b"12")),
        ];
        for (argument, value) in cases {
            assert_eq!(argument.parse::<Property>().unwrap().as_pair(), ("a", value));
        }
        for argument in ["a", "=1", "_a=1", "a:float=1", "a:char=300", "a:bool=yes", "a:decimal=1,5", "a:decimal=1e-29"]
        {
            assert!(argument.parse::<Property>().is_err(), "{argument}");
        }
    }
}
