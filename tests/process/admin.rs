//! The commands with which an operator finds out why a queue is stuck, and mends it.

use std::process::Output;

use serde_json::{Value, json};
use tickspool_tests::{Broker, Domain, Draft, QUEUE, Role, Setup, Want, host, run, tickspool, wait_until};
use tickspool_wire::{Compression, PropertyStyle};

use crate::assert_mentions;

fn try_cli(broker: &Broker, arguments: &str) -> Output {
    run(tickspool().args(arguments.split(' ')).arg("--broker").arg(broker.address().to_string()), b"")
}

#[track_caller]
fn cli(broker: &Broker, arguments: &str) -> String {
    let output = try_cli(broker, arguments);
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
/// The lines of a peek, as one array.
fn peeked(broker: &Broker, arguments: &str) -> Value {
    cli(broker, &format!("queue peek {QUEUE}{arguments} --json"))
        .lines()
        .map(|line| line.parse::<Value>().unwrap())
        .collect()
}

fn json_of(broker: &Broker, arguments: &str) -> Value {
    serde_json::from_str(&cli(broker, &format!("{arguments} --json"))).unwrap()
}

#[track_caller]
fn refusal(broker: &Broker, arguments: &str) -> String {
    let output = try_cli(broker, arguments);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{arguments}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn lists_show_every_domain_and_queue_with_its_depth_and_clients() {
    let broker = Setup::with(Domain::fanout(&["a", "b"])).domain("unused", Domain::broadcast()).start();
    let mut producer = broker.producer(QUEUE);
    producer.post_all(["one", "two", "three"]);
    let mut consumer = broker.subscriber("bmq://test/q?id=a", &[Want::all().window(2)]);
    consumer.expect(["one", "two"]);
    // More than a page on each partition.
    let mut session = broker.session(tickspool_tests::Dialect::Cpp);
    (0..300).for_each(|number| drop(session.open(&format!("bmq://test/r{number:03}"), Role::Writer)));

    let queues = json_of(&broker, "queue list");
    assert_eq!(queues.as_array().unwrap().len(), 301);
    assert_eq!(queues[0]["stored"], json!({ "messages": 3, "bytes": 11 }));
    assert_eq!(queues[0]["apps"][0], json!({ "name": "a", "backlog": 3, "unconfirmed": 2, "consumers": 1 }));
    assert!(queues[0]["oldest_age_ms"].is_u64() && queues[1]["oldest_age_ms"].is_null());
    assert_eq!((&queues[300]["name"], &queues[300]["producers"]), (&json!("r299"), &json!(1)));
    assert_eq!(cli(&broker, "queue list test").lines().count(), 302);

    let domains = json_of(&broker, "domain list");
    assert_eq!((&domains[0]["queue_count"], &domains[1]["name"]), (&json!(301), &json!("unused")));
    assert_mentions(&cli(&broker, "domain describe test"), &["holds 3 of", "fanout", QUEUE]);
    assert_mentions(&refusal(&broker, "domain describe nowhere"), &["no domain nowhere"]);
    assert_mentions(&refusal(&broker, "queue describe bmq://test/none --json"), &["no queue bmq://test/none"]);
}

#[test]
fn describing_a_queue_says_why_it_is_stuck() {
    let broker = Broker::with(Domain::priority().queue_messages(3));
    let describe = || cli(&broker, &format!("queue describe {QUEUE}"));
    broker.producer(QUEUE).post_all((0..3).map(|number| Draft::with("x", "qty", number)));
    assert_mentions(&describe(), &["at its quota", "3 messages waiting, and it has no consumer"]);

    let mut consumer = broker.subscriber(QUEUE, &[Want::matching("qty > 5 || note == \"\u{1b}[2J\"")]);
    assert_mentions(&describe(), &["3 match no subscription", "127.", r#"note == "\u{1b}[2J""#]);
    consumer.configure(&[Want::all().window(0)]);
    assert_mentions(&describe(), &["paused"]);
    consumer.configure(&[Want::all().window(1)]);
    let held = consumer.receive();
    assert_mentions(&describe(), &["2 messages waiting, and its windows are full", "1 of 1"]);

    consumer.confirm(&[held]);
    consumer.configure(&[Want::all()]);
    assert_eq!(json_of(&broker, &format!("queue describe {QUEUE}"))["findings"], json!([]));
}

#[test]
fn a_peek_reads_from_the_journal_and_consumes_nothing() {
    let mut broker = Broker::with(Domain::fanout(&["a", "b"]));
    let mut producer = broker.producer(QUEUE);
    producer.post_all((1..=3000).map(|number| Draft::with(format!("m{number}"), "n", number)));
    let guid = producer.post(Draft::new(b"\x1b\xff", &[]));
    let mut consumer = broker.subscriber("bmq://test/q?id=a", &[Want::all().window(2)]);
    consumer.consume(["m1", "m2"]);
    consumer.close();
    broker.crash_and_restart();

    let peek = |arguments: &str| peeked(&broker, arguments);
    let first = peek(" --count 1");
    assert_eq!((&first[0]["payload"], &first[0]["properties"]), (&json!("m1"), &json!({ "n": 1 })));
    assert_eq!(peek("?id=a --offset 1")[0]["payload"], "m4");
    let last = peek(" --offset -1");
    assert_eq!((&last[0]["guid"], &last[0]["payload"]), (&json!(guid.to_string()), &json!({ "base64": "G/8=" })));
    assert_eq!(peek(" --offset 5000"), json!([]));
    assert_mentions(&cli(&broker, &format!("queue peek {QUEUE} --offset -1")), &["3001", "\\u{1b}\\xff"]);
    assert_eq!(broker.admin("DOMAINS DOMAIN test QUEUE q LIST b 0 UNLIMITED").lines().count(), 3002);
    assert_eq!(broker.consumer("bmq://test/q?id=b").receive().text(), "m1");
}

#[test]
fn a_peek_beyond_one_answer_shows_every_message_whole_and_a_bare_command_says_where_it_ends() {
    let broker = Setup::with(Domain::priority()).small_journal("96MiB").start();
    // The first page ends at the partition's limit, a later one once messages are expanded, and one message needs two.
    let payload = |number: usize| format!("{number:02}{}", "x".repeat(if number == 21 { 6 << 20 } else { 1 << 18 }));
    let mut producer = broker.producer(QUEUE);
    for number in 1..=22 {
        let compression = if number > 17 { Compression::Lz4 } else { Compression::None };
        producer.post(Draft::encoded(payload(number), &[], PropertyStyle::New, compression));
    }

    let entries = peeked(&broker, " --count 100");
    assert_eq!(entries.as_array().unwrap().len(), 22);
    for (entry, number) in entries.as_array().unwrap().iter().zip(1..) {
        assert!(entry["payload"] == payload(number) && entry["continue_from"].is_null(), "message {number}");
    }
    let table = cli(&broker, &format!("queue peek {QUEUE} --offset 1 --count 17"));
    let previews = Vec::from_iter(table.lines().skip(1).map(|row| &row.rsplit(' ').next().unwrap()[..3]));
    assert_eq!(previews, Vec::from_iter((2..=18).map(|number| format!("{number:02}x"))));
    assert_mentions(&broker.admin("DOMAINS DOMAIN test QUEUE q PEEK @19 UNLIMITED"), &["19x", "20x", "with @21"]);
}

#[test]
fn quotes_are_shown_as_they_were_typed() {
    let broker = Broker::with(Domain::fanout(&["a"]).subscriptions(&[("a", r#"sym != "O'X""#)]));
    broker.producer(QUEUE).post(Draft::new(r#"{"note": "it's 5 €"}"#, &[("sym", "AMZN".into())]));
    let _consumer = broker.subscriber("bmq://test/q?id=a", &[Want::matching(r#"sym == "AMZN""#)]);
    assert_mentions(&cli(&broker, &format!("queue describe {QUEUE}")), &[r#"sym == "AMZN""#]);
    assert_mentions(&cli(&broker, "domain describe test"), &[r#"sym != "O'X""#]);
    assert_mentions(&cli(&broker, &format!("queue peek {QUEUE}")), &[r#"{"note": "it's 5 €"}"#]);
    assert_mentions(&refusal(&broker, "post bmq://nowhere/q"), &["the broker's --domains"]);
}

#[test]
fn every_command_finds_the_broker_that_the_environment_names() {
    let broker = Broker::with(Domain::priority());
    for (arguments, expected) in [
        (format!("post {QUEUE}"), ""),
        (format!("queue peek {QUEUE}"), "hello"),
        ("domain list".to_owned(), "test"),
        ("cluster status".to_owned(), "healthy"),
        ("admin QUEUES LIST".to_owned(), QUEUE),
        (format!("queue purge {QUEUE}"), "Purged 1"),
    ] {
        let mut command = tickspool();
        command.args(arguments.split(' ')).env("BMQ_BROKER_URI", format!("tcp://{}", broker.address()));
        let output = run(&mut command, b"hello\n");
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        assert_mentions(&String::from_utf8_lossy(&output.stdout), &[expected]);
    }
}

/// Leaves the queue empty and without clients, but kept for its exactly-once reader.
fn keep(broker: &Broker, uri: &str) {
    broker.producer(uri).post("read once");
    let output = broker.path(uri.rsplit('/').next().unwrap());
    cli(broker, &format!("consume {uri} --exactly-once --count 1 --output {}", output.display()));
    wait_until("its clients to be gone", || {
        let summary = &json_of(broker, &format!("queue describe {uri}"))["summary"];
        summary["producers"] == 0 && summary["consumers"] == 0
    });
}

#[test]
fn a_kept_queue_outlasts_a_collection_and_goes_when_it_or_its_domain_is_deleted() {
    let broker = Broker::with(Domain::priority());
    let mut producer = broker.producer("bmq://test/busy");
    assert_mentions(&refusal(&broker, "queue delete bmq://test/busy"), &["is open"]);
    producer.post("unread");
    producer.close();
    assert_mentions(&refusal(&broker, "queue delete bmq://test/busy"), &["holds 1 message"]);
    assert_mentions(&refusal(&broker, "queue delete bmq://test/none"), &["no queue"]);

    [QUEUE, "bmq://test/r"].iter().for_each(|uri| keep(&broker, uri));
    assert_eq!(cli(&broker, "admin CLUSTERS CLUSTER local FORCE_GC_QUEUES").trim(), "Collected 0 queue(s)");
    assert_eq!(json_of(&broker, &format!("queue delete {QUEUE}")), json!({ "deleted": QUEUE }));
    assert_eq!(json_of(&broker, "queue list").as_array().unwrap().len(), 2);
    cli(&broker, "domain remove test");
    assert_eq!(json_of(&broker, "queue list"), json!([]));
}

#[test]
fn the_commands_take_a_domain_of_dead_letters_that_has_no_file() {
    let domain = Domain::priority().set("maxDeliveryAttempts", 1);
    let broker = Setup::default().domain("test.~eu", domain).domain("alias", r#"{"redirect": "test.~eu"}"#).start();
    let (source, letters) = ("bmq://test.~eu/q", "bmq://test.dead-letters.~eu/q");
    assert_eq!(json_of(&broker, "queue list test.dead-letters.~eu"), json!([]));
    assert_eq!(json_of(&broker, "domain describe alias.dead-letters")["name"], "test.dead-letters.~eu");
    assert_mentions(&refusal(&broker, "domain describe other.dead-letters"), &["no domain"]);

    broker.producer(source).post("poison");
    let mut consumer = broker.native_consumer(source);
    let held = consumer.receive();
    consumer.reject(&held);
    wait_until("the letter", || {
        String::from_utf8_lossy(&try_cli(&broker, &format!("queue peek {letters}")).stdout).contains("poison")
    });
    assert_mentions(&cli(&broker, "domain list"), &["test.dead-letters.~eu"]);
    assert_eq!(cli(&broker, "domain reload test.dead-letters.~eu").trim(), "SUCCESS");
    assert_eq!(json_of(&broker, &format!("queue purge {letters}")), json!({ "purged": 1 }));
    cli(&broker, &format!("queue delete {letters}"));
}

#[test]
fn a_purge_of_a_domain_before_any_client_connects_holds_through_a_kill() {
    let mut broker = Setup::with(Domain::priority()).domain("other", Domain::priority()).start();
    ["test/q", "test/r", "other/q"].iter().for_each(|name| broker.producer(&format!("bmq://{name}")).post_all(0..50));
    broker.crash_and_restart();
    assert_eq!(json_of(&broker, "domain purge test"), json!({ "purged": 100 }));
    broker.crash_and_restart();
    ["bmq://test/q", "bmq://test/r"].iter().for_each(|uri| broker.consumer(uri).expect_nothing());
    broker.consumer("bmq://other/q").expect(0..50);
}

#[test]
fn on_a_terminal_a_purge_asks_first() {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post("kept");
    let purge = |answer| {
        let mut command = tickspool();
        command.args(["queue", "purge", QUEUE, "--broker"]).arg(broker.address().to_string());
        host::run_on_terminal(&mut command, answer)
    };
    let declined = purge("\n");
    assert_mentions(&String::from_utf8_lossy(&declined.stderr), &["Drop every message of", "nothing was changed"]);
    assert_eq!(String::from_utf8_lossy(&purge("y\n").stdout).trim(), "Purged 1 message(s)");
}

#[test]
fn a_domain_is_removed_in_two_steps_and_can_come_back_as_another_kind() {
    let mut broker = Broker::with(Domain::priority());
    let mut producer = broker.producer(QUEUE);
    producer.post_all(0..4);
    assert_mentions(&refusal(&broker, "domain remove test"), &[QUEUE, "is open"]);
    assert_mentions(&refusal(&broker, "domain remove test --finalize"), &["has not been removed"]);
    broker.producer("bmq://test/r").close();
    producer.close();

    assert_eq!(json_of(&broker, "domain remove test"), json!({ "purged": 4 }));
    assert_mentions(&broker.refusal(QUEUE, Role::Writer).message, &["was removed"]);
    std::fs::remove_file(broker.path("domains/test.json")).unwrap();
    assert_eq!(cli(&broker, "domain remove test --finalize").trim(), "SUCCESS");
    assert_eq!(json_of(&broker, "domain list"), json!([]));
    assert_mentions(&broker.refusal(QUEUE, Role::Writer).message, &["was removed"]);

    broker.stop();
    broker.start();
    broker.write_domain("test", Domain::fanout(&["a"]));
    broker.producer(QUEUE).post("new");
    broker.consumer("bmq://test/q?id=a").expect(["new"]);
}

#[test]
fn blazingmq_commands_answer_in_each_encoding() {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post("kept");
    broker.producer("bmq://test/empty").close();
    for (command, word) in [
        ("HELP", "RECONFIGURE"),
        ("BROKERCONFIG DUMP", "journal-bytes"),
        ("STAT SHOW", "shard"),
        ("DOMAINS DOMAIN test INFOS", "priority"),
        ("DOMAINS DOMAIN test QUEUE q INTERNALS", "no consumer"),
        ("DOMAINS DOMAIN test QUEUE q LIST -1 1", "guid"),
        ("DOMAINS RECONFIGURE test", "SUCCESS"),
        ("CLUSTERS LIST", "local"),
        ("CLUSTERS CLUSTER local STATUS", "healthy"),
        ("CLUSTERS CLUSTER local STORAGE SUMMARY", "budget"),
        ("CLUSTERS CLUSTER local STORAGE DOMAIN test QUEUE_STATUS", "empty"),
        ("DOMAINS DOMAIN test QUEUE q LIST x y", "error"),
    ] {
        for encoding in ["", "encoding text", "ENCODING JSON_COMPACT", "ENCODING JSON_PRETTY"] {
            let answer = broker.admin(&format!("{encoding} {command}"));
            assert_mentions(&answer.to_lowercase(), &[&word.to_lowercase()]);
            assert_eq!(serde_json::from_str::<Value>(&answer).is_ok(), encoding.contains("JSON"), "{answer}");
        }
    }
    assert_eq!(cli(&broker, "admin CLUSTERS CLUSTER local FORCE_GC_QUEUES").trim(), "Collected 1 queue(s)");
    broker.write_domain("test", "{");
    assert_mentions(&refusal(&broker, "domain reload test"), &["test.json"]);
}
