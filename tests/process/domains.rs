//! Domain files, and the limits on what may be attached.

use tickspool_tests::{Broker, Dialect, Domain, QUEUE, Role, Setup, Want};
use tickspool_wire::AckStatus;
use tickspool_wire::control::StatusCategory;

use crate::assert_mentions;

#[test]
fn without_domain_files_there_is_a_built_in_domain_for_each_mode() {
    let broker = Setup::default().start();
    for (domain, apps) in [("priority", &[""][..]), ("fanout", &["?id=a", "?id=b", "?id=c"]), ("broadcast", &["", ""])]
    {
        let uri = format!("bmq://local.{domain}/q");
        let mut consumers: Vec<_> = apps.iter().map(|app| broker.consumer(&format!("{uri}{app}"))).collect();
        broker.producer(&uri).post("hello");
        consumers.iter_mut().for_each(|consumer| consumer.consume(["hello"]));
    }
    assert_mentions(&broker.refusal(QUEUE, Role::Writer).message, &["local.priority", "domain apply"]);
}

#[test]
fn a_new_domain_file_needs_no_restart() {
    let broker = Broker::with(Domain::priority());
    for (file, uri) in [("late", "bmq://late/q"), ("domains/nested", "bmq://nested/q")] {
        broker.refusal(uri, Role::Writer);
        broker.write_domain(file, Domain::priority());
        broker.producer(uri).post("hello");
    }
}

#[test]
fn an_ordinary_file_draws_no_warning() {
    let domain = Domain::fanout(&["a"]).set("name", "other").set("msgGroupIdConfig.maxGroups", 5);
    let mut broker = Broker::with(domain.set("mode.fanout.publishAppIdMetrics", true));
    broker.producer(QUEUE).post("hello");
    broker.stop();
    assert!(!broker.log().contains("DOMAIN_FILE"));
}

#[test]
fn a_misspelt_key_is_ignored_and_draws_a_hint() {
    let broker = Broker::with(Domain::priority().set("maxProducer", 1));
    let _first = broker.producer(QUEUE);
    broker.producer(QUEUE).post("hello");
    assert_mentions(&broker.wait_for_log("maxProducer"), &["test.json", "maxProducers"]);
}

#[test]
fn a_redirect_is_an_alias_and_a_second_hop_fails() {
    let broker = Setup::with(Domain::priority())
        .domain("alias", r#"{"redirect": "test"}"#)
        .domain("far", r#"{"redirect": "alias"}"#)
        .start();
    broker.producer("bmq://alias/q").post("hello");
    broker.consumer(QUEUE).expect(["hello"]);
    assert_mentions(&broker.refusal("bmq://far/q", Role::Writer).message, &["redirect"]);
}

#[test]
fn a_bad_file_is_refused_by_line_and_key_and_affects_no_other_domain() {
    let bad = Domain::priority().set("maxDeliveryAttempts", 64);
    let broker = Setup::with(Domain::priority()).domain("bad", bad).start();
    assert_mentions(
        &broker.refusal("bmq://bad/q", Role::Writer).message,
        &["bad.json", "line ", "maxDeliveryAttempts"],
    );
    broker.producer(QUEUE).post("hello");
    broker.write_domain("bad", Domain::priority());
    broker.producer("bmq://bad/q").post("mended");
}

#[test]
fn a_missing_or_bad_file_never_deletes_stored_messages() {
    let mut broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all(0..3);
    std::fs::remove_file(broker.path("domains/test.json")).unwrap();
    broker.crash_and_restart();
    for (file, alarm) in
        [("{ not JSON".to_owned(), "test.json is refused"), (Domain::broadcast().to_string(), "has queues")]
    {
        broker.consumer(QUEUE).expect(0..3);
        broker.write_domain("test", file);
        broker.crash_and_restart();
        broker.wait_for_log(alarm);
    }
    broker.consumer(QUEUE).expect(0..3);
}

#[test]
fn broadcast_with_strong_consistency_loads_with_a_warning() {
    let broker = Broker::with(Domain::broadcast().set("consistency", serde_json::json!({ "strong": {} })));
    broker.producer(QUEUE).post("hello");
    broker.wait_for_log("runs as `eventual`");
}

#[test]
fn max_producers_refuses_one_more_until_one_closes() {
    let broker = Broker::with(Domain::priority().set("maxProducers", 2));
    let (mut first, second) = (broker.producer(QUEUE), broker.producer(QUEUE));
    assert_mentions(&broker.refusal(QUEUE, Role::Writer).message, &["maxProducers"]);
    broker.producer("bmq://test/other").post("the limit is per queue");
    first.post("untouched");
    second.close();
    broker.producer(QUEUE).post("admitted");
}

#[test]
fn max_consumers_counts_each_app_apart_and_a_close_frees_the_slot() {
    let broker = Broker::with(Domain::fanout(&["a", "b"]).set("maxConsumers", 1));
    let (mut first, _other_app) = (broker.consumer("bmq://test/q?id=a"), broker.consumer("bmq://test/q?id=b"));
    assert_mentions(&broker.refusal("bmq://test/q?id=a", Role::Reader).message, &["maxConsumers"]);
    broker.producer(QUEUE).post("hello");
    first.expect(["hello"]);
    first.close();
    broker.consumer("bmq://test/q?id=a").expect(["hello"]);
}

#[test]
fn max_queues_is_exact_across_shards_and_restarts() {
    let mut broker = Broker::with(Domain::priority().set("maxQueues", 5));
    let mut sessions: Vec<_> = (0..10).map(|_| broker.session(Dialect::Cpp)).collect();
    let uri = |index| format!("bmq://test/q{index}");
    let mut requests = Vec::new();
    for (index, session) in sessions.iter_mut().enumerate() {
        let handle = session.handle(&uri(index), Role::Writer);
        requests.push(session.start_open(&handle));
        session.flush();
    }
    let outcomes: Vec<_> = sessions.iter_mut().zip(requests).map(|(session, id)| session.outcome(id)).collect();
    let refusals = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    assert_eq!(Vec::from_iter(refusals.map(|status| status.category)), [StatusCategory::Refused; 5]);
    broker.wait_for_log("DOMAIN_QUEUE_LIMIT_HIGH_WATERMARK");
    broker.wait_for_log("DOMAIN_QUEUE_LIMIT_FULL");

    broker.crash_and_restart();
    let mut session = broker.session(Dialect::Cpp);
    for (index, outcome) in outcomes.iter().enumerate() {
        assert_eq!(session.try_open(&uri(index), Role::Writer).is_ok(), outcome.is_ok());
    }
}

#[test]
fn a_queue_that_makes_no_progress_alarms_until_it_does_and_drops_nothing() {
    let idle = |domain: Domain| domain.set("maxIdleTime", 1);
    let broker = Setup::with(idle(Domain::priority())).domain("feed", idle(Domain::broadcast())).start();
    let _empty = broker.consumer("bmq://test/empty");
    let _paused = broker.subscriber("bmq://feed/q", &[Want::all().window(0)]);
    broker.producer("bmq://feed/q").post("missed");
    broker.producer("bmq://test/unread").post("waiting");
    broker.producer("bmq://test/unconfirmed").post("held");
    let mut holder = broker.consumer("bmq://test/unconfirmed");
    let held = holder.expect(["held"]);

    assert_mentions(&broker.wait_for_log("bmq://test/unread"), &["QUEUE_STUCK", "0 consumers", "0 of 1 messages"]);
    assert_mentions(&broker.wait_for_log("bmq://test/unconfirmed"), &["QUEUE_STUCK", "1 of 1 messages"]);
    holder.confirm(&held);
    assert_mentions(&broker.wait_for_log("QUEUE_UNSTUCK"), &["bmq://test/unconfirmed"]);
    assert_eq!(broker.log().matches("QUEUE_STUCK").count(), 2);
    broker.consumer("bmq://test/unread").expect(["waiting"]);
}

#[test]
fn a_reconfigure_that_is_invalid_or_changes_the_mode_leaves_the_old_settings() {
    let broker = Broker::with(Domain::priority().queue_messages(1));
    let mut producer = broker.producer(QUEUE);
    producer.post("fills it");
    for (file, reason) in [
        ("{".to_owned(), "test.json"),
        (Domain::fanout(&["a"]).to_string(), "mode"),
        (Domain::priority().in_memory().to_string(), "storage"),
    ] {
        broker.write_domain("test", file);
        assert_mentions(&broker.admin("DOMAINS RECONFIGURE test"), &[reason]);
        assert_eq!(producer.offer("over"), AckStatus::LimitMessages);
    }
}
