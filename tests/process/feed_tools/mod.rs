//! What an operator's tools make of retained messages and last values.

mod admin;
mod backup;
mod inspect;
mod salvage;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde_json::json;
use tickspool_tests::{Broker, Domain, Draft, QUEUE, Setup};
use tickspool_wire::{DELETE_PROPERTY, Value};

/// Like `local.feed`.
fn feed() -> Domain {
    keyed(Domain::priority().set("mode", json!({ "broadcast": {} })).set("retention", json!({})))
}

fn keyed(domain: Domain) -> Domain {
    domain.set("key", "sym").set("lastValue", true)
}

fn setup(domain: Domain) -> Setup {
    Setup::with(domain).small_journal("24MiB")
}

fn text(key: &str, sequence: u64) -> String {
    format!("<{key} #{sequence}>")
}

fn quote(key: &str, sequence: u64) -> Draft {
    Draft::new(text(key, sequence), &[("sym", key.into())])
}

fn delete(key: &str, sequence: u64) -> Draft {
    Draft::new(text(key, sequence), &[("sym", key.into()), (DELETE_PROPERTY, Value::Bool(true))])
}

/// The keys A, B and C take turns.
fn key_of(sequence: u64) -> &'static str {
    ["C", "A", "B"][sequence as usize % 3]
}

fn texts(sequences: impl IntoIterator<Item = u64>) -> Vec<String> {
    sequences.into_iter().map(|sequence| text(key_of(sequence), sequence)).collect()
}

/// Posts each in a write of its own.
fn post(broker: &Broker, sequences: RangeInclusive<u64>) {
    let mut producer = broker.producer(QUEUE);
    sequences.for_each(|sequence| _ = producer.post(quote(key_of(sequence), sequence)));
}

#[track_caller]
fn replay(broker: &Broker, start: &str) -> Vec<String> {
    broker.command(&format!("consume {QUEUE} --from {start} --until now")).success().lines().map(Into::into).collect()
}

/// The sequence of each key's last value.
#[track_caller]
fn last_values(broker: &Broker) -> BTreeMap<String, u64> {
    let parse = |line: String| {
        let (key, sequence) = line.trim_matches(['<', '>']).split_once(" #").unwrap();
        (key.to_owned(), sequence.parse().unwrap())
    };
    replay(broker, "last-values").into_iter().map(parse).collect()
}

fn values<const N: usize>(pairs: [(&str, u64); N]) -> BTreeMap<String, u64> {
    pairs.into_iter().map(|(key, sequence)| (key.to_owned(), sequence)).collect()
}

/// A running copy of the broker, which has all that it holds in a checkpoint.
fn checkpointed(broker: &Broker) -> Broker {
    let setup = Setup::default().small_journal("24MiB");
    crate::backup::restore(&crate::backup::backup(broker), &setup.path("data")).success();
    setup.start()
}
