//! The forms of single settings, which are the same as flags and in the TOML file.

use std::fmt::Display;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser, ValueParser, ValueParserFactory};
use serde::{Deserialize, Deserializer};

/// Reads a value in the file as the flag's text. A number or a list of them may go without quotes.
pub(super) fn as_flag<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<Option<T>, D::Error> {
    fn text_of(value: &toml::Value) -> String {
        match value {
            toml::Value::String(text) => text.clone(),
            toml::Value::Array(items) => items.iter().map(text_of).collect::<Vec<_>>().join(","),
            other => other.to_string(),
        }
    }
    text_of(&toml::Value::deserialize(from)?).parse().map(Some).map_err(serde::de::Error::custom)
}

/// Reads a list, or a value alone, as a flag that is given once for each.
pub(super) fn as_flags<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<Vec<T>, D::Error> {
    let items = match toml::Value::deserialize(from)? {
        toml::Value::Array(items) => items,
        only => vec![only],
    };
    items
        .into_iter()
        .filter_map(|item| as_flag(item).map_err(|it| serde::de::Error::custom(it.message())).transpose())
        .collect()
}

/// Reads a list as [`as_flags`] does, and refuses an empty one, which would silently give the setting its default.
pub(super) fn as_some_flags<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<Vec<T>, D::Error> {
    Some(as_flags(from)?).filter(|items| !items.is_empty()).ok_or(serde::de::Error::custom("the list is empty"))
}

/// A path that is not blank. A blank one is what a template leaves of an unset variable, and it would mean the folder of
/// the configuration file.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Location(pub(super) PathBuf);

impl Location {
    fn new(path: PathBuf) -> Result<Self, &'static str> {
        let is_blank = path.to_string_lossy().trim().is_empty();
        if is_blank { Err("the path is empty; give one, or leave the setting out") } else { Ok(Self(path)) }
    }
}

impl FromStr for Location {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::new(text.into())
    }
}

/// A flag's path need not be UTF-8.
impl ValueParserFactory for Location {
    type Parser = ValueParser;

    fn value_parser() -> ValueParser {
        OsStringValueParser::new().try_map(|text| Self::new(text.into())).into()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Address(pub(super) SocketAddr);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = text.to_socket_addrs().map_err(|error| format!("{error}; write HOST:PORT"))?.next();
        found.map(Self).ok_or_else(|| "the name has no address".to_owned())
    }
}

/// An address to listen on, or `off`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct AddressOrOff(pub(super) Option<SocketAddr>);

impl FromStr for AddressOrOff {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("off") {
            return Ok(Self(None));
        }
        text.parse().map(|Address(address)| Self(Some(address))).map_err(|error| format!("{error}, or off"))
    }
}

/// The id of a group of users, from its name or its number.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Group(pub(super) u32);

impl FromStr for Group {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named =
            nix::unistd::Group::from_name(text).map_err(|error| format!("cannot look up the group: {error}"))?;
        let id = named.map(|group| group.gid.as_raw()).or_else(|| text.parse().ok());
        id.map(Self).ok_or_else(|| format!("this machine has no group {text:?}"))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct PartitionCount(pub(super) u16);

impl FromStr for PartitionCount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().ok().filter(|count| (1..=256).contains(count)).map(Self).ok_or("give a number from 1 to 256")
    }
}

/// A time such as `250us` or `30m`, within limits in milliseconds.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Span<const MIN: u64, const MAX: u64>(pub(super) Duration);

impl<const MIN: u64, const MAX: u64> FromStr for Span<MIN, MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span = humantime::parse_duration(text).map_err(|error| error.to_string())?;
        let limits = Duration::from_millis(MIN)..=Duration::from_millis(MAX);
        if limits.contains(&span) {
            Ok(Self(span))
        } else {
            Err(format!("give {:?} to {:?}", limits.start(), limits.end()))
        }
    }
}
