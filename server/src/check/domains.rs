//! Checks domain files, and what they say of each other, as a broker with an empty catalog would find them.

use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use tickspool_core::{DomainFile, Limits, Mode, Settings, dead_letter_origin, parse_domain_file};
use tickspool_node::runtime::Folder;
use tickspool_wire::{Uri, is_valid_domain};

use super::findings::Findings;

pub(super) fn check_folder(folder: &Path, findings: &mut Findings) {
    let entries = match folder.read_dir() {
        Ok(entries) => entries.chain(folder.join("domains").read_dir().into_iter().flatten()),
        Err(error) => return findings.error(folder, error),
    };
    let mut paths = Vec::from_iter(entries.flatten().map(|entry| entry.path()).filter(|path| !path.is_dir()));
    paths.retain(|path| file_name(path).to_lowercase().contains(".json") && !file_name(path).starts_with('.'));
    paths.sort();
    if paths.is_empty() {
        findings.warn(folder, "it has no <domain>.json, so it creates no domain");
    }
    for path in &paths {
        let name = file_name(path);
        let Some(domain) = name.strip_suffix(".json").filter(|domain| is_valid_domain(domain)) else {
            findings.warn(path, "it is never read: its name is not a domain's with .json after it");
            continue;
        };
        match Folder(folder.to_owned()).path_of(domain).filter(|first| first != path) {
            Some(first) => findings.warn(path, format!("it is never read: {first:?} comes first")),
            None => check_file(path, Some((folder, domain)), findings),
        }
    }
}

/// What a file says of other domains is checked only if its folder and its domain's name are given.
pub(super) fn check_file(path: &Path, place: Option<(&Path, &str)>, findings: &mut Findings) {
    let (file, warnings) = match read_domain_file(path) {
        Ok(read) => read,
        Err(cause) => return findings.error(path, cause),
    };
    match file {
        DomainFile::Redirect(target) => match place.map(|(folder, domain)| resolve(folder, domain)) {
            Some(Err(cause)) => findings.error(path, format!("it cannot be an alias of {target}: {cause}")),
            _ => findings.ok(path, format!("an alias of {target}")),
        },
        DomainFile::Definition(settings) => {
            findings.ok(path, summary(&settings));
            // An operator may mean it, to close a domain for a while.
            takes_nothing(&settings).into_iter().for_each(|cause| findings.warn(path, format!("it {cause}")));
            place.into_iter().for_each(|place| check_dead_letters(path, place, &settings, findings));
        }
    }
    warnings.iter().for_each(|warning| findings.warn(path, warning));
}

fn check_dead_letters(path: &Path, (folder, domain): (&Path, &str), source: &Settings, findings: &mut Findings) {
    let named = source.dead_letter_queue.as_deref().and_then(|uri| Uri::parse(uri).ok());
    let implicit = tickspool_core::dead_letter_domain(domain);
    let name = match &named {
        Some(uri) => uri.domain(),
        // The broker derives this domain from the source's own settings, unless it has a file.
        None if source.attempts_max > 0 && Folder(folder.to_owned()).path_of(&implicit).is_some() => &implicit,
        None => return,
    };
    let about = |text: &str| format!("its dead letters go to the domain {name}, {text}");
    let target = match resolve(folder, name) {
        Ok(target) => target,
        Err(cause) => return findings.error(path, about(&format!("which cannot be used: {cause}"))),
    };
    if target.mode == Mode::Broadcast {
        findings.error(path, about("which is broadcast, and would not keep them"));
    } else if let Some(cause) = takes_nothing(&target) {
        findings.error(path, about(&format!("which {cause}")));
    } else if source.is_journaled() && !target.is_journaled() {
        findings.warn(path, about("which is not on disk, so a restart loses them"));
    } else if target.apps.iter().all(|app| !app.subscriptions.is_empty()) {
        findings.warn(path, about("which refuses those that match none of its subscriptions"));
    }
}

fn read_domain_file(path: &Path) -> Result<(DomainFile, Vec<String>), String> {
    parse_domain_file(&Folder::read_file(path).map_err(|error| error.to_string())?).map_err(|error| error.to_string())
}

/// The settings that a name leads to, by way of an alias or as another domain's dead letters.
fn resolve(folder: &Path, name: &str) -> Result<Settings, String> {
    match file_for(folder, name)? {
        DomainFile::Definition(settings) => Ok(*settings),
        DomainFile::Redirect(target) => match file_for(folder, &target)? {
            DomainFile::Definition(settings) => Ok(*settings),
            DomainFile::Redirect(next) => {
                Err(format!("{name} redirects to {target}, which redirects again; point it at {next}"))
            }
        },
    }
}

/// A dead-letter domain without a file is as if it had one that follows its origin's.
fn file_for(folder: &Path, name: &str) -> Result<DomainFile, String> {
    match (Folder(folder.to_owned()).path_of(name), dead_letter_origin(name)) {
        (Some(path), _) => read_domain_file(&path)
            .map(|(file, _)| file)
            .map_err(|cause| format!("the domain file {name}.json is refused: {cause}")),
        (None, Some(origin)) => match file_for(folder, &origin)? {
            DomainFile::Definition(settings) => Ok(DomainFile::Definition(Box::new(settings.for_dead_letters()))),
            DomainFile::Redirect(target) => Ok(DomainFile::Redirect(tickspool_core::dead_letter_domain(&target))),
        },
        (None, None) => Err(format!("there is no domain {name}; add {name}.json to the folder")),
    }
}

/// Why a domain stores no message, if that is so.
fn takes_nothing(settings: &Settings) -> Option<&'static str> {
    let is_zero = |limits: &Limits| limits.messages == 0 || limits.bytes == 0;
    if settings.apps.is_empty() {
        Some("has no app in `appIDs`, and so keeps no message")
    } else if !is_zero(&settings.queue_limits) && !is_zero(&settings.domain_limits) {
        None
    } else if settings.mode != Mode::Broadcast {
        Some("has a quota of 0, and so refuses every message")
    } else {
        settings.keeps_last_values.then_some("has a quota of 0, and so refuses every message that has its key")
    }
}

/// The settings that are most costly to get wrong, as the broker understands them.
fn summary(settings: &Settings) -> String {
    let mut mode = format!("{:?}", settings.mode).to_lowercase();
    if settings.mode == Mode::Fanout {
        mode += &format!(" to {:?}", Vec::from_iter(settings.apps.iter().map(|app| &app.name)));
    }
    let level = settings.durability.map_or("not on disk".to_owned(), |level| format!("at {level:?}").to_lowercase());
    let ttl = match settings.ttl_seconds {
        0 => "no TTL".to_owned(),
        seconds => format!("TTL {}", humantime::format_duration(Duration::from_secs(seconds))),
    };
    let (messages, bytes) = (settings.queue_limits.messages, ByteSize(settings.queue_limits.bytes));
    let mut text = format!("{mode}, {level}, {ttl}, up to {messages} messages and {bytes} a queue");
    if let Some(retention) = settings.retention {
        let time = retention.seconds.map(|it| humantime::format_duration(Duration::from_secs(it)).to_string());
        let bounds = Vec::from_iter(time.into_iter().chain(retention.bytes.map(|it| ByteSize(it).to_string())));
        text += &match bounds.is_empty() {
            true => ", retains as much as fits".to_owned(),
            false => format!(", retains up to {}", bounds.join(" and ")),
        };
    }
    text.extend(settings.key.iter().map(|key| format!(", key {key:?}")));
    text.extend(settings.keeps_last_values.then_some(", last values"));
    text.extend(settings.orders_by_key.then_some(", order by key"));
    text
}

fn file_name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}
