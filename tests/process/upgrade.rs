//! What the first release stored must open whole: data directories, stopped and killed, and the client's logs.
//!
//! `tests/golden/make-released.rs` has the story that these tests go on from. It posts the numbers 1 to 40 to each
//! queue. In a killed broker's directory the first twenty are in a checkpoint, and the rest only in the log.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;

use serde_json::{Value as Json, json};
use tickspool_client::modes::{Checkpointed, FileLog, Job};
use tickspool_client::{Client, Error, Post, QueueOptions};
use tickspool_tests::{Broker, Cluster, Data, Domain, Draft, PATIENCE, Setup, run, tickspool};
use tickspool_wire::{Guid, Value};

use crate::golden::extract;

const POSTED: RangeInclusive<u32> = 1..=40;

/// Gives a broker the data directory of one node, and the domain files. Returns the old files of dead letters.
fn install(fixture: &Path, node: u16, broker: &Broker) -> BTreeMap<String, (usize, u32)> {
    Data(fixture.join(format!("node-{node}"))).copy_to(&broker.path("data"));
    Data(fixture.join("domains")).copy_to(&broker.path("domains"));
    letter_files(broker)
}

fn letter_files(broker: &Broker) -> BTreeMap<String, (usize, u32)> {
    let mut files = broker.data().files();
    files.retain(|name, _| name.starts_with("dead-letters/"));
    files
}

fn assert_settings_are_stored(broker: &Broker) {
    let describe = |domain: &str| -> Json {
        serde_json::from_str(&broker.admin(&format!("ENCODING JSON_COMPACT DOMAINS DOMAIN {domain} INFOS"))).unwrap()
    };
    let (test, feed) = (&describe("test")["settings"], &describe("feed")["settings"]);
    assert_eq!((&test["attempts_max"], &test["queue_limits"]["messages"]), (&json!(9), &json!(5000)));
    assert_eq!((&test["deduplication_ms"], &test["ttl_seconds"]), (&json!(i32::MAX), &json!(100 * 365 * 86_400u64)));
    assert_eq!(feed["apps"][1], json!({ "name": "b", "subscriptions": ["number > 10"] }));
}

fn assert_unconfirmed_messages_wait(broker: &Broker) {
    for (uri, first, confirmed_every) in
        [("bmq://test/orders", 1, 3), ("bmq://feed/q?id=a", 1, 2), ("bmq://feed/q?id=b", 11, 5)]
    {
        let pending = (first..=*POSTED.end()).filter(|number| number % confirmed_every != 0);
        let mut consumer = broker.native_consumer(uri);
        let deliveries = consumer.expect(pending.clone());
        for (delivery, number) in deliveries.iter().zip(pending) {
            let rejections = if (uri, number) == ("bmq://test/orders", 1) { 2 } else { 0 };
            let stamp = delivery.stamp.unwrap();
            assert_eq!((stamp.sequence, stamp.attempts), (number.into(), rejections), "{uri}");
            assert_eq!(delivery.property("number"), Value::Int64(number.into()));
        }
        consumer.confirm(&deliveries);
    }
    broker.consumer("bmq://fragile/q").expect_nothing();
}

/// Posts the same keys, numbers and GUIDs again, and one more of each.
fn assert_repeats_are_known(broker: &Broker, new: u32) {
    let mut client = Client::connect(broker.config().producer("gateway")).unwrap();
    let [keyed, numbered] =
        ["keyed", "numbered"].map(|name| client.open(format!("bmq://test/{name}"), QueueOptions::writer()).unwrap());
    let mut sdk = broker.producer("bmq://test/sdk");
    for number in POSTED.chain([new]) {
        client.send(keyed, Post::new(&number.to_string()).key(format!("order-{number}"))).unwrap();
        client.send(numbered, Post::new(&number.to_string()).number(number.into())).unwrap();
        sdk.post(Draft::from(number).guid(Guid::from_parts(number, number.into(), *b"client")));
    }
    for name in ["keyed", "numbered", "sdk"] {
        broker.consumer(&format!("bmq://test/{name}")).consume([new]);
    }
}

/// Both had finished 35 messages. The killed ones had not confirmed all of those, and left half a commit in the output.
fn assert_consumers_go_on(broker: &Broker, fixture: &Path) {
    let numbers = Vec::from_iter((1..=47).map(|number| number.to_string()));
    for uri in ["bmq://test/once", "bmq://test/folded"] {
        broker.producer(uri).post_all(41..=47);
    }

    let (output, mut command) = (fixture.join("once.txt"), tickspool());
    command.args(["consume", "bmq://test/once", "--exactly-once", "--count", "47", "--output"]).arg(&output);
    let ended = run(command.args(["--broker", &broker.address().to_string()]), b"");
    assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
    assert_eq!(fs::read_to_string(output).unwrap(), numbers.join("\n") + "\n");

    // The checkpoint has an unfinished batch of five, and the job's pace, which is seven messages to a batch.
    let (job, log) = (Job::new("collect/1"), FileLog::open(fixture.join("folded.checkpoint")).unwrap());
    let mut stream: Checkpointed<Vec<String>> =
        Checkpointed::open(broker.config(), "bmq://test/folded", job, log).unwrap();
    assert_eq!(stream.state(), &numbers[..35]);
    for expected in [(5, 5), (6, 7)] {
        let processed = stream.process(PATIENCE, |state, batch| {
            assert_eq!((batch.number, batch.messages.len()), expected);
            state.extend(batch.messages.iter().map(|message| String::from_utf8_lossy(message.payload()).into_owned()));
            Ok::<_, Error>(())
        });
        assert!(processed.unwrap());
    }
    assert_eq!(stream.state(), &numbers);
    stream.close().unwrap();
}

fn upgrade_lone_broker(archive: &str) {
    let mut broker = Setup::with(Domain::priority()).flag("--journal-bytes", "96MiB").stopped();
    let fixture = extract(archive, &broker.path("fixture"));
    let letters = install(&fixture, 1, &broker);
    assert_eq!(letters.len(), 4);
    assert_eq!(broker.data().inspect(&["--json"]).json()["damage"], json!([]));

    // With no file to read, the settings that it shows can only be the stored ones.
    fs::rename(broker.path("domains"), broker.path("hidden"))
        .and_then(|()| fs::create_dir(broker.path("domains")))
        .unwrap();
    broker.start();
    assert_settings_are_stored(&broker);
    Data(broker.path("hidden")).copy_to(&broker.path("domains"));

    assert_repeats_are_known(&broker, 41);
    assert_consumers_go_on(&broker, &fixture);
    // What this build has added to the old log, and then its own checkpoint of all of it, must open too.
    broker.crash_and_restart();
    assert_repeats_are_known(&broker, 42);
    broker.stop();
    broker.start();
    assert_repeats_are_known(&broker, 43);
    assert_unconfirmed_messages_wait(&broker);
    assert_eq!(letter_files(&broker), letters);
}

fn upgrade_cluster(archive: &str) {
    let mut cluster = Cluster::stopped(3, 2, Domain::priority());
    let fixture = extract(archive, &cluster[1].path("fixture"));
    let letters = Vec::from_iter(cluster.ids().map(|node| install(&fixture, node, &cluster[node])));
    assert_eq!(letters.iter().map(BTreeMap::len).sum::<usize>(), 4);
    cluster.found();
    assert_settings_are_stored(&cluster[3]);
    assert_repeats_are_known(&cluster[3], 41);
    assert_consumers_go_on(&cluster[3], &fixture);

    // The followers' copies are whole as well, and none was taken for damaged and rebuilt from its leader's.
    cluster[1].kill();
    cluster.leader(0);
    assert_repeats_are_known(&cluster[3], 42);
    assert_unconfirmed_messages_wait(&cluster[3]);
    for (node, letters) in cluster.ids().zip(letters) {
        assert!(!cluster[node].log().contains("MEMBER_"), "{}", cluster[node].log());
        assert_eq!(letter_files(&cluster[node]), letters);
    }
}

#[test]
fn a_released_broker_that_was_stopped_opens_whole() {
    upgrade_lone_broker("released-lone-stopped.tar.gz");
}

#[test]
fn a_released_broker_that_was_killed_opens_whole() {
    upgrade_lone_broker("released-lone-killed.tar.gz");
}

#[test]
fn a_released_cluster_that_was_stopped_opens_whole() {
    upgrade_cluster("released-cluster-stopped.tar.gz");
}

#[test]
fn a_released_cluster_that_was_killed_opens_whole() {
    upgrade_cluster("released-cluster-killed.tar.gz");
}
