//! Reads BlazingMQ's domain files.
//!
//! Every check runs inside a `Deserialize` implementation, because that is where the line and the key are known.

use serde::{Deserialize, Serialize};
use tickspool_wire::control::DEFAULT_APP_ID;
use tickspool_wire::{Uri, printable};

use super::text::{NotText, decode_text};
use super::{App, Durability, Limits, Mode, Retention, Settings};
use crate::expression::Expression;

/// A domain's settings must fit one entry of the smallest journal.
pub const DOMAIN_FILE_BYTES_MAX: usize = 256 << 10;
/// The most apps in a fanout domain. It bounds what one batch can add to a log entry.
const APPS_MAX: usize = 256;
const ATTEMPTS_MAX: u64 = 63;
const KEY_NAME_BYTES_MAX: usize = 255;
const EXCERPT_CHARS_MAX: usize = 20;
const KNOWN_KEYS: &str = "definition redirect location parameters name mode priority fanout broadcast appIDs \
    publishAppIdMetrics storage config fileBacked inMemory domainLimits queueLimits messages bytes \
    messagesWatermarkRatio bytesWatermarkRatio consistency strong eventual messageTtl maxDeliveryAttempts \
    deduplicationTimeMs maxProducers maxConsumers maxQueues maxIdleTime subscriptions appId expression version text \
    msgGroupIdConfig durability deadLetterQueue confirmTimeoutMs redeliveryDelayMs exposeSequence retention seconds key \
    lastValue orderByKey";

/// What a domain file says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DomainFile {
    /// It defines a domain.
    Definition(Box<Settings>),
    /// It is an alias of the named domain.
    Redirect(String),
}

/// Why a domain file is refused.
#[derive(Debug, thiserror::Error)]
pub enum DomainFileError {
    /// It is too large.
    #[error("it is larger than the limit of {} KiB", DOMAIN_FILE_BYTES_MAX >> 10)]
    TooLarge,
    /// It is not text.
    #[error(transparent)]
    Encoding(#[from] NotText),
    /// It is not JSON, or a value is missing or wrong.
    #[error("line {line}, at {key}: {cause}")]
    Invalid {
        /// The line, counted from 1.
        line: usize,
        /// The path of the key, with dots.
        key: String,
        /// What is wrong.
        cause: String,
    },
}

/// Parses a domain file, and returns it with the warnings that it draws.
///
/// # Errors
/// The file is not JSON, lacks a required key, or has a value out of range.
pub fn parse_domain_file(bytes: &[u8]) -> Result<(DomainFile, Vec<String>), DomainFileError> {
    if bytes.len() > DOMAIN_FILE_BYTES_MAX {
        return Err(DomainFileError::TooLarge);
    }
    let text = decode_text(bytes)?;
    let mut warnings = Vec::new();
    let mut json = serde_json::Deserializer::from_str(&text);
    let mut on_unknown = |path: serde_ignored::Path<'_>| warnings.push(unknown_key_warning(&path));
    let parsed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&mut json, &mut on_unknown));
    let Checked(file, more_warnings) =
        parsed.map_err(|error| invalid(&error.path().to_string(), error.inner(), &text))?;
    json.end().map_err(|error| invalid(".", &error, &text))?;
    warnings.extend(more_warnings);
    Ok((file, warnings))
}

fn invalid(path: &str, error: &serde_json::Error, text: &str) -> DomainFileError {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let cause = match text.lines().nth(error.line().wrapping_sub(1)) {
        _ if text.trim().is_empty() => "the file is empty".to_owned(),
        // The parser says only what it expected. Escapes show a no-break space for what it is.
        Some(line) if error.is_syntax() => {
            let start = line.floor_char_boundary(error.column().saturating_sub(1));
            let found: String = line[start..].chars().take(EXCERPT_CHARS_MAX).collect();
            format!("this is not JSON: {cause}, before `{}`", printable(found))
        }
        _ => cause.replace("missing field", "missing key"),
    };
    DomainFileError::Invalid {
        // A check of the whole file has no position of its own.
        line: if error.line() == 0 { text.lines().count() } else { error.line() },
        key: if matches!(path, "." | "?") { "the top level".to_owned() } else { printable(path) },
        cause,
    }
}

fn unknown_key_warning(path: &serde_ignored::Path<'_>) -> String {
    let key = match path {
        serde_ignored::Path::Map { key, .. } => key.as_str(),
        _ => "",
    };
    let distance = |known: &str| strsim::damerau_levenshtein(&known.to_lowercase(), &key.to_lowercase());
    let nearest = KNOWN_KEYS.split(' ').filter(|&known| known != key).min_by_key(|known| distance(known));
    let shown = path.to_string().replace(".?", "");
    match nearest {
        _ if KNOWN_KEYS.split(' ').any(|known| known == key) => format!("the key {shown:?} is ignored in this place"),
        Some(nearest) => format!("the unknown key {shown:?} is ignored; the nearest known key is {nearest:?}"),
        None => format!("the unknown key {shown:?} is ignored"),
    }
}

#[derive(Deserialize)]
#[serde(try_from = "File")]
struct Checked(DomainFile, Vec<String>);

#[derive(Deserialize)]
#[serde(expecting = "an object with `definition` or `redirect`")]
struct File {
    definition: Option<Definition>,
    redirect: Option<String>,
}

impl TryFrom<File> for Checked {
    type Error = String;

    fn try_from(file: File) -> Result<Self, String> {
        match (file.definition, file.redirect) {
            (Some(Definition { parameters: Resolved(settings, warnings), .. }), None) => {
                Ok(Self(DomainFile::Definition(Box::new(settings)), warnings))
            }
            (None, Some(target)) if tickspool_wire::is_valid_domain(&target) => {
                Ok(Self(DomainFile::Redirect(target), Vec::new()))
            }
            (None, Some(target)) => Err(format!("`redirect` names {target:?}, which is not a domain name")),
            _ => Err("give exactly one of the keys `definition` and `redirect`".to_owned()),
        }
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Definition {
    #[serde(rename = "location")]
    _location: Option<serde_json::Value>,
    parameters: Resolved,
}

#[derive(Deserialize)]
#[serde(try_from = "Parameters")]
struct Resolved(Settings, Vec<String>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct Parameters {
    #[serde(rename = "name")]
    _name: Option<serde_json::Value>,
    #[serde(rename = "msgGroupIdConfig")]
    _message_groups: Option<serde_json::Value>,
    mode: ModeChoice,
    storage: Storage,
    consistency: Consistency,
    #[serde(default)]
    message_ttl: UpTo<{ i64::MAX as u64 }>,
    #[serde(default)]
    max_delivery_attempts: UpTo<ATTEMPTS_MAX>,
    deduplication_time_ms: Option<Count>,
    #[serde(default)]
    max_producers: Count,
    #[serde(default)]
    max_consumers: Count,
    #[serde(default)]
    max_queues: Count,
    #[serde(default)]
    max_idle_time: Count,
    #[serde(default)]
    subscriptions: Vec<Subscription>,
    durability: Option<Durability>,
    dead_letter_queue: Option<QueueUri>,
    #[serde(default)]
    confirm_timeout_ms: Count,
    redelivery_delay_ms: Option<Count>,
    #[serde(default)]
    expose_sequence: bool,
    retention: Option<FileRetention>,
    key: Option<PropertyName>,
    #[serde(default)]
    last_value: bool,
    #[serde(default)]
    order_by_key: bool,
}

/// A misspelt bound would silently retain without end, so an unknown key is an error here and not a warning.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `seconds`, `bytes`, both or neither")]
struct FileRetention {
    seconds: Option<RetentionBound>,
    bytes: Option<RetentionBound>,
}

#[derive(Deserialize)]
#[serde(try_from = "UpTo<{ i64::MAX as u64 }>")]
struct RetentionBound(u64);

impl TryFrom<UpTo<{ i64::MAX as u64 }>> for RetentionBound {
    type Error = &'static str;

    fn try_from(UpTo(bound): UpTo<{ i64::MAX as u64 }>) -> Result<Self, Self::Error> {
        // Other keys take 0 for "no limit", so here it could mean either all or nothing.
        if bound > 0 { Ok(Self(bound)) } else { Err("0 is ambiguous; leave the key out for no bound") }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct PropertyName(String);

impl TryFrom<String> for PropertyName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if (1..=KEY_NAME_BYTES_MAX).contains(&name.len()) && name.trim() == name {
            Ok(Self(name))
        } else {
            Err(format!("give a property's name of 1 to {KEY_NAME_BYTES_MAX} bytes, with no space around it"))
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum ModeChoice {
    Priority {},
    Fanout {
        #[serde(rename = "appIDs", default)]
        apps: AppNames,
        #[serde(rename = "publishAppIdMetrics")]
        _publish_metrics: Option<bool>,
    },
    Broadcast {},
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct Storage {
    config: StorageKind,
    domain_limits: FileLimits,
    queue_limits: FileLimits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum StorageKind {
    FileBacked {},
    InMemory {},
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Consistency {
    Strong {},
    Eventual {},
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct FileLimits {
    messages: UpTo<{ i64::MAX as u64 }>,
    bytes: UpTo<{ i64::MAX as u64 }>,
    messages_watermark_ratio: Option<Ratio>,
    bytes_watermark_ratio: Option<Ratio>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct Subscription {
    #[serde(default)]
    app_id: String,
    expression: VersionedExpression,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct VersionedExpression {
    #[serde(rename = "version")]
    _version: ExpressionVersion,
    text: Expression,
}

#[derive(Deserialize)]
enum ExpressionVersion {
    #[serde(rename = "E_VERSION_1")]
    One,
}

#[derive(Default, Deserialize)]
#[serde(try_from = "serde_json::Value")]
struct UpTo<const MAX: u64>(u64);

/// BlazingMQ keeps these in signed 32-bit integers.
type Count = UpTo<{ i32::MAX as u64 }>;

impl<const MAX: u64> TryFrom<serde_json::Value> for UpTo<MAX> {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        // Tools that hold every number as a double write `1000.0` and `1e6`. Up to 2^53 those are exact.
        let exact = |number: &f64| number.fract() == 0.0 && (0.0..=2f64.powi(53)).contains(number);
        let whole = value.as_u64().or_else(|| value.as_f64().filter(exact).map(|number| number as u64));
        whole.filter(|&whole| whole <= MAX).map(Self).ok_or(format!("{value} is not a whole number from 0 to {MAX}"))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "f64")]
struct Ratio(f64);

impl TryFrom<f64> for Ratio {
    type Error = String;

    fn try_from(ratio: f64) -> Result<Self, String> {
        if (0.0..=1.0).contains(&ratio) { Ok(Self(ratio)) } else { Err(format!("{ratio} is not between 0 and 1")) }
    }
}

#[derive(Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
struct AppNames(Vec<String>);

impl TryFrom<Vec<String>> for AppNames {
    type Error = String;

    fn try_from(names: Vec<String>) -> Result<Self, String> {
        if names.len() > APPS_MAX {
            return Err(format!("{} apps are more than the limit of {APPS_MAX}", names.len()));
        }
        for (position, name) in names.iter().enumerate() {
            if !tickspool_wire::is_valid_app_id(name) || name == DEFAULT_APP_ID {
                return Err(format!("{name:?} is not an app id; use letters, digits, `-`, `.` and `_`"));
            }
            if names[..position].contains(name) {
                return Err(format!("the app {name:?} is listed twice"));
            }
        }
        Ok(Self(names))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct QueueUri(String);

impl TryFrom<String> for QueueUri {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse::<Uri>() {
            Ok(uri) if uri.app_id().is_none() => Ok(Self(text)),
            Ok(_) => Err("messages are posted to a queue, not to an app; remove `?id=`".to_owned()),
            Err(error) => Err(error.to_string()),
        }
    }
}

impl From<FileLimits> for Limits {
    fn from(limits: FileLimits) -> Self {
        let or_default = |ratio: Option<Ratio>| ratio.map_or(0.8, |ratio| ratio.0);
        Self {
            messages: limits.messages.0,
            bytes: limits.bytes.0,
            messages_watermark: or_default(limits.messages_watermark_ratio),
            bytes_watermark: or_default(limits.bytes_watermark_ratio),
        }
    }
}

impl Parameters {
    /// Whether messages go to the journal, or what is wrong with the keys for feeds.
    fn is_journaled(&self, warnings: &mut Vec<String>) -> Result<bool, &'static str> {
        let is_broadcast = matches!(self.mode, ModeChoice::Broadcast {});
        let is_file_backed = matches!(self.storage.config, StorageKind::FileBacked {});
        match self {
            Self { key: None, last_value: true, .. } => Err("`lastValue` needs `key`, the property to keep values by"),
            Self { key: None, order_by_key: true, .. } => Err("`orderByKey` needs `key`, the property to order by"),
            Self { order_by_key: true, .. } if is_broadcast => {
                Err("`orderByKey` is for priority and fanout; each broadcast listener gets every key in order")
            }
            Self { retention: Some(_), .. } if is_file_backed => Ok(true),
            // Broadcast domains that were written for BlazingMQ say `inMemory`, since it stores none of them.
            Self { retention: Some(_), .. } if is_broadcast => {
                warnings.push("a broadcast domain with `retention` is stored, so `inMemory` is ignored".to_owned());
                Ok(true)
            }
            Self { retention: Some(_), .. } => Err("`retention` needs the storage `fileBacked`"),
            _ => Ok(is_file_backed && (!is_broadcast || self.last_value)),
        }
    }
}

impl TryFrom<Parameters> for Resolved {
    type Error = &'static str;

    fn try_from(file: Parameters) -> Result<Self, Self::Error> {
        let mut warnings = Vec::new();
        let is_journaled = file.is_journaled(&mut warnings)?;
        let (mode, names) = match file.mode {
            ModeChoice::Priority {} => (Mode::Priority, vec![DEFAULT_APP_ID.to_owned()]),
            ModeChoice::Fanout { apps, .. } => (Mode::Fanout, apps.0),
            ModeChoice::Broadcast {} => (Mode::Broadcast, vec![DEFAULT_APP_ID.to_owned()]),
        };
        let mut apps: Vec<_> = names.into_iter().map(|name| App { name, subscriptions: Vec::new() }).collect();
        for Subscription { app_id, expression } in file.subscriptions {
            match apps.iter_mut().find(|app| mode != Mode::Fanout || app.name == app_id) {
                Some(app) => app.subscriptions.push(expression.text),
                None => warnings.push(format!("the subscription for {app_id:?} is ignored: `appIDs` does not list it")),
            }
        }

        let is_strong = matches!(file.consistency, Consistency::Strong {});
        if mode == Mode::Broadcast && is_strong && !is_journaled {
            warnings.push(
                "without `retention`, broadcast messages are never stored, so `strong` runs as `eventual`".to_owned(),
            );
        }
        if !is_journaled && file.durability.is_some() {
            warnings.push("`durability` is ignored: this domain's messages do not reach the journal".to_owned());
        }
        let by_consistency = if is_strong { Durability::Quorum } else { Durability::Disk };

        let settings = Settings {
            mode,
            apps,
            durability: is_journaled.then(|| file.durability.unwrap_or(by_consistency)),
            queue_limits: file.storage.queue_limits.into(),
            domain_limits: file.storage.domain_limits.into(),
            ttl_seconds: file.message_ttl.0,
            attempts_max: file.max_delivery_attempts.0 as u8,
            deduplication_ms: file.deduplication_time_ms.map_or(300_000, |time| time.0 as u32),
            producers_max: file.max_producers.0 as u32,
            consumers_max: file.max_consumers.0 as u32,
            queues_max: file.max_queues.0 as u32,
            idle_seconds_max: file.max_idle_time.0 as u32,
            confirm_timeout_ms: file.confirm_timeout_ms.0 as u32,
            redelivery_delay_ms: file
                .redelivery_delay_ms
                .map_or_else(super::default_redelivery_delay_ms, |ms| ms.0 as u32),
            dead_letter_queue: file.dead_letter_queue.map(|uri| uri.0),
            expose_sequence: file.expose_sequence,
            retention: file
                .retention
                .map(|it| Retention { seconds: it.seconds.map(|it| it.0), bytes: it.bytes.map(|it| it.0) }),
            key: file.key.map(|name| name.0),
            keeps_last_values: file.last_value,
            orders_by_key: file.order_by_key,
        };
        Ok(Self(settings, warnings))
    }
}
