//! Tests of a real broker process, one module for each topic.

mod access;
mod acks;
mod admin;
mod aliases;
mod asynchronous;
mod backup;
mod bad_input;
mod broadcast;
mod clients;
mod cluster;
mod compression;
mod confirms;
mod damage;
mod dead_letters;
mod deduplication;
mod dialects;
mod domains;
mod durability;
mod examples;
mod exhaustion;
mod expiry;
mod failover;
mod fanout;
mod feed_tools;
mod feeds;
mod flow_control;
mod golden;
mod inspect;
mod ipc;
mod limits;
mod messages;
mod metrics;
mod mode_kills;
mod modes;
mod order_by_key;
mod prices;
mod priority;
mod promptness;
mod purge;
mod queues;
mod quotas;
mod redelivery;
mod redrive;
mod replay;
mod rust_client;
mod salvage;
mod sample;
mod settings;
mod shards;
mod space;
mod startup;
mod stopping;
mod subscriptions;
mod tls;
mod upgrade;
mod users;

/// Asserts that a text holds each of some others.
#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{text:?} should mention {part:?}");
    }
}
