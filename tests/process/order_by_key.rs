//! Order by key: consumers share a queue, and each key is with one of them at a time.

use std::collections::BTreeMap;
use std::process::Command;

use tickspool_tests::{
    Broker, Cluster, Delivery, Dialect, Domain, Draft, Endpoint, QUEUE, Role, Setup, Want, run, texts, tickspool_path,
};

use crate::assert_mentions;

const CONCEPTS: &str = include_str!("../../docs/concepts.md");

fn keyed(domain: Domain) -> Domain {
    domain.set("key", "sym").set("orderByKey", true)
}

/// A message whose payload is its key and its number within that key.
fn update(key: i64, number: u32) -> Draft {
    Draft::with(format!("{key} {number}"), "sym", key)
}

fn updates(keys: i64, numbers: std::ops::Range<u32>) -> impl Iterator<Item = Draft> {
    numbers.flat_map(move |number| (0..keys).map(move |key| update(key, number)))
}

/// Fails unless each of `keys` is in one share alone, with the numbers below `count` in order, and no share is empty.
#[track_caller]
fn assert_shared(shares: &[Vec<String>], keys: usize, count: u32) {
    let mut seen = BTreeMap::<_, Vec<_>>::new();
    for (worker, share) in shares.iter().enumerate() {
        assert!(!share.is_empty(), "worker {worker} got nothing");
        for (key, number) in share.iter().map(|text| text.split_once(' ').unwrap()) {
            seen.entry(key).or_default().push((worker, number.parse::<u32>().unwrap()));
        }
    }
    assert_eq!(seen.len(), keys);
    for (key, got) in seen {
        assert_eq!(got, Vec::from_iter((got[0].1..got[0].1 + count).map(|number| (got[0].0, number))), "key {key}");
    }
}

#[test]
fn stock_sdks_and_our_own_share_the_keys_and_keep_their_order() {
    let broker = Broker::with(keyed(Domain::priority()));
    let dialects = [Dialect::Cpp, Dialect::Java, Dialect::OldJava, Dialect::Native];
    let mut workers = dialects.map(|dialect| broker.session(dialect).into_consumer(QUEUE, &[Want::all()]));
    broker.producer(QUEUE).post_all(updates(40, 0..5));
    assert_shared(&workers.each_mut().map(|worker| texts(&worker.arrived())), 40, 5);
}

#[test]
fn each_app_of_a_fanout_queue_has_its_own_order_also_in_memory() {
    let broker = Broker::with(keyed(Domain::fanout(&["a", "b"]).in_memory()));
    let mut apps = ["a", "b"].map(|app| [(); 2].map(|()| broker.consumer(&format!("{QUEUE}?id={app}"))));
    broker.producer(QUEUE).post_all(updates(20, 0..3));
    apps.iter_mut().for_each(|app| assert_shared(&app.each_mut().map(|worker| texts(&worker.arrived())), 20, 3));
}

#[test]
fn a_key_moves_once_a_stock_consumer_has_confirmed_it_and_describe_says_what_it_waits_for() {
    let broker = Broker::with(keyed(Domain::priority()));
    let (mut first, mut producer) = (broker.consumer(QUEUE), broker.producer(QUEUE));
    producer.post(update(1, 0));
    let held = first.expect(["1 0"]);
    let mut second = broker.subscriber(QUEUE, &[Want::all().priority(1)]);
    producer.post_all([update(1, 1), update(2, 0)]);
    second.expect(["2 0"]);
    let described = broker.command(&format!("queue describe {QUEUE}")).text;
    assert_mentions(&described, &["message 2 waits for its key's last consumer to confirm what it holds"]);
    first.confirm(&held);
    second.expect(["1 1"]);
    second.crash();
    first.expect(["1 1", "2 0"]);
}

#[test]
fn a_rejected_message_blocks_its_key_until_it_is_a_dead_letter() {
    let broker = Broker::with(keyed(Domain::priority()).set("maxDeliveryAttempts", 2).set("redeliveryDelayMs", 50));
    let (mut consumer, mut producer) = (broker.native_consumer(QUEUE), broker.producer(QUEUE));
    producer.post(update(1, 0));
    let poison = consumer.receive();
    consumer.reject(&poison);
    let again = consumer.expect(["1 0"]);
    producer.post_all([update(1, 1), update(2, 0)]);
    consumer.expect(["2 0"]);
    consumer.reject(&again[0]);
    consumer.expect(["1 1"]);
}

#[test]
fn a_reader_with_other_filters_is_told_why_and_can_go_on() {
    let broker = Broker::with(keyed(Domain::priority()));
    let _first = broker.subscriber(QUEUE, &[Want::matching("sym > 0")]);
    for (dialect, number) in [Dialect::Cpp, Dialect::Java, Dialect::Native].into_iter().zip(0..) {
        let mut session = broker.session(dialect);
        let mut reader = Endpoint { handle: session.open(QUEUE, Role::Reader), session };
        let refusal = reader.session.try_configure(&reader.handle, &[Want::all()]).unwrap_err();
        assert_mentions(&refusal.message, &["orderByKey", "same filters", "sym > 0"]);
        reader.configure(&[Want::matching("sym > 0").priority(1)]);
        broker.producer(QUEUE).post(update(1, number));
        reader.consume([format!("1 {number}")]);
        reader.close();
    }
    assert_mentions(&broker.command(&format!("consume {QUEUE}")).failure.unwrap(), &["same filters"]);
}

#[test]
fn the_order_can_be_turned_on_and_off_while_messages_are_out() {
    let broker = Broker::with(Domain::priority());
    let (mut workers, mut producer) = ([(); 2].map(|()| broker.consumer(QUEUE)), broker.producer(QUEUE));
    producer.post_all(updates(1, 0..2));
    let held = workers.each_mut().map(Endpoint::arrived);
    broker.reconfigure(keyed(Domain::priority()));
    producer.post_all(updates(1, 2..6));
    workers[0].confirm(&held[0]);
    workers.iter_mut().for_each(Endpoint::expect_nothing);
    workers[1].confirm(&held[1]);
    let counts = workers.each_mut().map(|worker| worker.arrived().len());
    assert!(counts == [4, 0] || counts == [0, 4], "{counts:?}");

    broker.reconfigure(Domain::priority());
    producer.post_all(updates(1, 6..8));
    assert_eq!(workers.each_mut().map(|worker| worker.arrived().len()), [1, 1]);
}

#[test]
fn stock_consumers_keep_their_keys_when_the_leader_is_killed() {
    let mut cluster = Cluster::start(3, 1, keyed(Domain::priority()));
    let mut workers = [2, 3, 3].map(|node| cluster[node].consumer(QUEUE));
    let mut producer = cluster[2].producer(QUEUE);
    producer.post_all(updates(30, 0..2));
    let mut held: [Vec<Delivery>; 3] = Default::default();
    while held.iter().map(Vec::len).sum::<usize>() < 60 {
        held.iter_mut().zip(&mut workers).for_each(|(held, worker)| held.extend(worker.arrived()));
    }
    assert_shared(&held.each_ref().map(|held| texts(held)), 30, 2);
    cluster[1].kill();
    for (worker, held) in workers.iter_mut().zip(&held) {
        let mut again = Vec::from_iter(held.iter().map(|_| worker.receive().text()));
        again.sort_by_key(|text| texts(held).iter().position(|it| it == text));
        assert_eq!(again, texts(held));
    }
}

#[test]
fn the_example_in_the_manual_runs() {
    let section = CONCEPTS.split_once("## Order by key").unwrap().1;
    let script = section.split("```").nth(1).unwrap().strip_prefix("sh").unwrap();
    let broker = Setup::default().start();
    let folder = broker.path("example");
    std::fs::create_dir_all(&folder).unwrap();
    let programs = tickspool_path().parent().unwrap().display().to_string();
    // The example's pauses suit a machine that is not busy, so here each waits for what it stands for.
    let pauses = r#"sleep() { $awaited; awaited=lines; }; awaited=workers
        workers() { until [ "$(tickspool queue describe bmq://fills/today --json | grep -o '"expression"' | wc -l)" = 2 ]; do :; done; }
        lines() { until [ "$(cat one.txt two.txt | wc -l)" = 15 ]; do :; done; }"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("PATH='{programs}':$PATH\n{pauses}{script}")]).current_dir(&folder);
    let output = run(shell.env("BMQ_BROKER_URI", broker.address().to_string()), b"");
    assert!(output.status.success(), "{output:?}");
    let lines = |file| Vec::from_iter(std::fs::read_to_string(folder.join(file)).unwrap().lines().map(str::to_owned));
    assert_shared(&["one.txt", "two.txt"].map(lines), 5, 3);
}
