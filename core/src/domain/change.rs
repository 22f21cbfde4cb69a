//! Compares two domain files: which keys differ, and how going from one to the other can lose messages.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;
use tickspool_wire::admin::{Risk, SettingChange};

use super::export::parameters;
use super::file::DomainFile;
use super::{App, Mode, Settings};

impl DomainFile {
    /// The keys whose values differ in `next`.
    pub fn differences(&self, next: &Self) -> Vec<SettingChange> {
        let (mut from, mut to) = (self.values(), next.values());
        let keys = BTreeSet::from_iter(from.keys().chain(to.keys()).cloned());
        let changes = keys.into_iter().map(|key| SettingChange { from: from.remove(&key), to: to.remove(&key), key });
        changes.filter(|change| change.from != change.to).collect()
    }

    /// The ways in which changing to `next` can lose messages, at once or later.
    pub fn risks(&self, next: &Self) -> Vec<Risk> {
        match (self, next) {
            (Self::Definition(settings), Self::Definition(next)) => settings_risks(settings, next),
            (Self::Redirect(target), _) if self != next => vec![Risk::AliasMoved(target.clone())],
            // Only a domain without queues can become an alias.
            _ => Vec::new(),
        }
    }

    /// Each value as JSON, by its path.
    fn values(&self) -> BTreeMap<String, String> {
        let mut values = BTreeMap::new();
        match self {
            Self::Definition(settings) => flatten("", &parameters(settings), &mut values),
            Self::Redirect(target) => flatten("redirect", &target.as_str().into(), &mut values),
        }
        values
    }
}

fn flatten(path: &str, value: &Json, values: &mut BTreeMap<String, String>) {
    match value.as_object().filter(|fields| !fields.is_empty()) {
        Some(fields) => fields
            .iter()
            .for_each(|(key, value)| flatten(format!("{path}.{key}").trim_start_matches('.'), value, values)),
        None => drop(values.insert(path.to_owned(), value.to_string())),
    }
}

fn settings_risks(settings: &Settings, next: &Settings) -> Vec<Risk> {
    let of_app = |app: &App| match next.apps.iter().find(|kept| kept.name == app.name) {
        None => Some(Risk::AppRemoved(app.name.clone())),
        Some(kept) => (!takes_all_of(kept, app)).then(|| Risk::SubscriptionNarrowed(app.name.clone())),
    };
    let has_shorter_ttl = next.lifetime().is_some_and(|new| settings.lifetime().is_none_or(|old| new < old));
    let retains_less = settings.retention.is_some_and(|old| next.retention.is_none_or(|new| !new.covers(old)));
    let drops_values = settings.keeps_last_values && settings.last_value_key() != next.last_value_key();
    let of_domain = [
        has_shorter_ttl.then_some(Risk::ShorterTtl),
        retains_less.then_some(Risk::ShorterRetention),
        drops_values.then_some(Risk::LastValuesDropped),
        (next.durability < settings.durability).then_some(Risk::WeakerDurability),
        (next.mode == Mode::Broadcast && settings.mode != Mode::Broadcast).then_some(Risk::Broadcast),
    ];
    settings.apps.iter().filter_map(of_app).chain(of_domain.into_iter().flatten()).collect()
}

/// Whether `next` surely takes every message that `app` takes. Expressions are compared only by their text.
fn takes_all_of(next: &App, app: &App) -> bool {
    next.subscriptions.is_empty()
        || (!app.subscriptions.is_empty() && app.subscriptions.iter().all(|kept| next.subscriptions.contains(kept)))
}
